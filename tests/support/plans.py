"""Random pairs of strided caches, and an oracle that moves one element at a time."""

import itertools

import numpy as np
from hypothesis import strategies as st

from fsmkv import Layout
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.runtime.cache import physical_order

SOURCE, TARGET = 1, 2


@st.composite
def strided_views(draw, layout, blocks, seed):
    """Each layer has its own order of axes, padding and directions. Returns the storages too."""
    random = np.random.default_rng(seed)
    shape = view_shape(layout, blocks)
    storages, views = [], []
    for layer in range(len(layout.own_layers)):
        if layer == 0 or draw(st.booleans()):
            order = draw(st.one_of(st.just(range(5)), st.permutations(range(5))))
            steps = draw(
                st.one_of(st.just([1] * 5), st.lists(st.sampled_from([1, 1, 2, -1]), min_size=5, max_size=5))
            )
        stored = [shape[axis] * abs(steps[axis]) for axis in order]
        storages.append(random.integers(0, 200, stored).astype(view_dtype(layout)))
        views.append(
            storages[-1].transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
        )
    return storages, views


@st.composite
def sides(draw, number, model, tp, tp_rank, layers, start, end):
    layout = Layout(
        **model,
        block_tokens=draw(st.integers(1, 7)),
        tp=tp,
        tp_rank=tp_rank,
        own_layers=draw(st.permutations(layers)),
    )
    needed = -(-end // layout.block_tokens) - start // layout.block_tokens
    pool = needed + draw(st.integers(0, 2))
    blocks = draw(st.permutations(range(pool)))
    storages, views = draw(strided_views(layout, pool, number))
    geometry = Geometry(number, layout, pool, physical_order(views[0]))
    return Extent(geometry, np.array(blocks, "<u4").tobytes(), start, end, True), blocks, storages, views


@st.composite
def transfers(draw, head_dims=(1, 2, 3)):
    """Two ranks of any parallelism that have some head and some layer in common."""
    model = {
        "layers": draw(st.integers(1, 3)),
        "kv_heads": draw(st.sampled_from([1, 2, 6])),
        "head_dim": draw(st.sampled_from(head_dims)),
        "dtype": draw(st.sampled_from(["uint8", "bfloat16", "float32"])),
        "kv": draw(st.integers(1, 2)),
    }
    heads, head = model["kv_heads"], draw(st.integers(0, model["kv_heads"] - 1))
    tps = st.sampled_from([tp for tp in (1, 2, 3, 6, 12) if heads % tp == 0 or tp % heads == 0])
    layer = draw(st.integers(0, model["layers"] - 1))
    outer_start, start, end, outer_end = sorted(draw(st.lists(st.integers(0, 20), min_size=4, max_size=4)))
    ranks = []
    for number, span in ((SOURCE, (outer_start, outer_end + 1)), (TARGET, (start, end + 1))):
        tp, layers = draw(tps), sorted({layer} | draw(st.sets(st.integers(0, model["layers"] - 1))))
        ranks.append(draw(sides(number, model, tp, head * tp // heads, layers, *span)))
    return ranks


def common_slice(source, target):
    held, needed = source.cache.layout, target.cache.layout
    heads = sorted(set(held.own_heads) & set(needed.own_heads))
    layers = tuple(layer for layer in needed.own_layers if layer in held.own_layers)
    return plan.Slice(layers, heads[0], len(heads), target.start, target.end)


def element(side, layer, kv, head, token, dim):
    extent, blocks, _, views = side
    layout = extent.cache.layout
    block = blocks[token // layout.block_tokens - extent.start // layout.block_tokens]
    view = views[layout.own_layers.index(layer)]
    return view, (block, kv, head - layout.own_heads[0], token % layout.block_tokens, dim)


def expected_storages(source, target, part, dims=None):
    layout, storages = target[0].cache.layout, target[2]
    before = [storage.copy() for storage in storages]
    heads, tokens = range(part.head, part.head + part.heads), range(part.start, part.end)
    for at in itertools.product(part.layers, range(layout.kv), heads, tokens, dims or range(layout.head_dim)):
        (read, read_at), (written, written_at) = element(source, *at), element(target, *at)
        written[written_at] = read[read_at]
    after = [storage.copy() for storage in storages]
    for storage, saved in zip(storages, before, strict=True):
        storage[...] = saved
    return after
