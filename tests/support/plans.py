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
def sides(draw, number, model, tp, tp_rank, layers, start, end, shared_token):
    """It holds the `shared_token`."""
    rank = {"tp": tp, "tp_rank": tp_rank, "own_layers": draw(st.permutations(layers))}
    if "shape" in model:
        layout, needed = Layout.state(**model, **rank), 1
    else:
        cp = draw(st.sampled_from([1, 1, 2, 3, 4]))
        interleave = model["tokens_per_row"] * draw(st.sampled_from([1, 1, 2, 3, 4]))
        size = interleave * draw(st.integers(1, 7 if interleave == model["tokens_per_row"] else 3))
        dealing = {"cp": cp, "cp_rank": shared_token // interleave % cp, "interleave": interleave}
        layout = Layout(**model, block_tokens=size, **rank, **dealing)
        needed = -(-end // (size * cp)) - start // (size * cp)
    pool = needed + draw(st.integers(0, 2))
    blocks = draw(st.permutations(range(pool)))[: 1 if layout.shape else None]
    storages, views = draw(strided_views(layout, pool, number))
    geometry = Geometry(number, layout, pool, physical_order(views[0]))
    return Extent(geometry, np.array(blocks, "<u4").tobytes(), start, end, True), blocks, storages, views


@st.composite
def transfers(draw, head_dims=(1, 2, 3)):
    """Two ranks of any parallelism that have some head, some layer and some token in common."""
    heads, dim = draw(st.sampled_from([1, 2, 6])), draw(st.sampled_from(head_dims))
    model = {
        "layers": draw(st.integers(1, 3)),
        "dtype": draw(st.sampled_from(["uint8", "bfloat16", "float32"])),
    }
    if draw(st.integers(0, 7)):
        rows = draw(st.sampled_from([1, 1, 1, 2, 3]))
        model |= {"kv_heads": heads, "head_dim": dim, "kv": draw(st.integers(1, 2)), "tokens_per_row": rows}
    else:
        model |= {"heads": heads, "shape": draw(st.sampled_from([(dim,), (3, dim)]))}
    head, layer = draw(st.integers(0, heads - 1)), draw(st.integers(0, model["layers"] - 1))
    tps = st.sampled_from([tp for tp in (1, 2, 3, 6, 12) if heads % tp == 0 or tp % heads == 0])
    outer_start, start, token, end, outer_end = sorted(
        draw(st.lists(st.integers(0, 90), min_size=5, max_size=5))
    )
    ranks = []
    for number, span in ((SOURCE, (outer_start, outer_end + 1)), (TARGET, (start, end + 1))):
        tp, layers = draw(tps), sorted({layer} | draw(st.sets(st.integers(0, model["layers"] - 1))))
        ranks.append(draw(sides(number, model, tp, head * tp // heads, layers, *span, token)))
    return ranks


def common_slice(source, target):
    held, needed = source.cache.layout, target.cache.layout
    heads = sorted(set(held.own_heads) & set(needed.own_heads))
    layers = tuple(layer for layer in needed.own_layers if layer in held.own_layers)
    return plan.Slice(layers, heads[0], len(heads), target.start, target.end)


def row_of(side, layer, head, token):
    """The `[kv, dim]` view that holds a token, or None if another rank does. It counts tokens one by one."""
    extent, blocks, _, views = side
    layout = extent.cache.layout
    view, head = views[layout.own_layers.index(layer)], head - layout.own_heads[0]
    if layout.shape:
        return view[blocks[0], :, head, 0]
    own = [each for each in range(token + 1) if each // layout.interleave % layout.cp == layout.cp_rank]
    if token not in own:
        return None
    block, in_block = divmod(own.index(token), layout.block_tokens)
    first_listed = extent.start // (layout.block_tokens * layout.cp)
    return view[blocks[block - first_listed], :, head, in_block // layout.tokens_per_row]


def expected_storages(source, target, part):
    """And how many bytes move."""
    storages, moved = target[2], {}
    before = [storage.copy() for storage in storages]
    for at in itertools.product(
        part.layers, range(part.head, part.head + part.heads), range(part.start, part.end)
    ):
        read, written = row_of(source, *at), row_of(target, *at)
        if read is not None and written is not None:
            for element in np.ndindex(read.shape) if read.size < 16 else [...]:
                written[element] = read[element]
            moved[written.ctypes.data] = written.nbytes
    after = [storage.copy() for storage in storages]
    for storage, saved in zip(storages, before, strict=True):
        storage[...] = saved
    return after, sum(moved.values())
