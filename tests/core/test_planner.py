"""The planner and the C cursor together, against an oracle that moves one element at a time."""

import itertools
import select
import socket
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsmkv import Layout, native
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.runtime.views import physical_order
from fsmkv.transports.routes import route
from support.contents import PATIENCE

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
def transfers(draw):
    """Two ranks of any parallelism that have some head and some layer in common."""
    model = {
        "layers": draw(st.integers(1, 3)),
        "kv_heads": draw(st.sampled_from([1, 2, 6])),
        "head_dim": draw(st.integers(1, 3)),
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


def expected_storages(source, target, part):
    layout, storages = target[0].cache.layout, target[2]
    before = [storage.copy() for storage in storages]
    heads, tokens = range(part.head, part.head + part.heads), range(part.start, part.end)
    for at in itertools.product(part.layers, range(layout.kv), heads, tokens, range(layout.head_dim)):
        (read, read_at), (written, written_at) = element(source, *at), element(target, *at)
        written[written_at] = read[read_at]
    after = [storage.copy() for storage in storages]
    for storage, saved in zip(storages, before, strict=True):
        storage[...] = saved
    return after


def finish(workers, jobs):
    ended = []
    while len(ended) < jobs:
        assert select.select([workers], [], [], PATIENCE)[0]
        ended += workers.finished()
    assert [error for _, error in ended] == [0] * jobs


def copy_directly(workers, sources, targets, chance):
    workers.copy(1, sources, targets)
    finish(workers, 1)


def copy_in_shuffled_frames(workers, sources, targets, chance):
    """Frames that start at any byte show that a cursor can seek to any byte."""
    near, far = socket.socketpair()
    with near, far:
        stream = workers.open_stream(0, [near.fileno()])
        workers.send(1, stream, 3, sources)
        size = int.from_bytes(far.recv(24, socket.MSG_WAITALL)[16:], "little")
        payload = far.recv(size, socket.MSG_WAITALL)
        workers.receive(3, stream, targets)
        cuts = sorted({0, size, *(chance.randrange(size) for _ in range(8))})
        spans = list(itertools.pairwise(cuts))
        chance.shuffle(spans)
        for start, end in spans:
            far.sendall(np.array([3, start, end - start], "<u8").tobytes() + payload[start:end])
        finish(workers, 2)
        workers.close_stream(stream)


@pytest.mark.parametrize("copy", [copy_directly, copy_in_shuffled_frames])
@given(transfers(), st.randoms(use_true_random=False))
def test_a_plan_writes_its_slice_and_nothing_else(copy, transfer, chance):
    source, target = transfer
    part = common_slice(source[0], target[0])
    assert plan.covers(source[0], part)
    expected = expected_storages(source, target, part)
    pools = {SOURCE: native.Pool(source[3]), TARGET: native.Pool(target[3])}
    read, write = plan.walks(source[0], target[0], part)
    with closing(native.Workers(2)) as workers:
        copy(workers, route(pools, [read]), route(pools, [write]), chance)
    assert all(map(np.array_equal, target[2], expected))


@pytest.mark.parametrize("misalignment", [0, 1, 33])
@pytest.mark.parametrize("piece", [2047, 2048, 4099, 70_001])
def test_a_large_copy_is_exact_at_any_alignment(piece, misalignment):
    blocks = (9 << 20) // piece
    size = blocks * piece
    source = np.random.default_rng(0).integers(0, 256, size, np.uint8).reshape(blocks, 1, 1, 1, piece)
    storage = np.zeros(size + 128, np.uint8)
    target = storage[misalignment : misalignment + size].reshape(source.shape)
    order = np.random.default_rng(1).permutation(blocks).astype("<u4")

    def walks(view, listed):
        return [(native.Pool([view]), (0,), listed.tobytes(), 0, 1, 0, blocks, 1, (0, 1, 2, 3))]

    with closing(native.Workers(2)) as workers:
        copy_directly(workers, walks(source, order), walks(target, np.sort(order)), None)
    assert np.array_equal(target, source[order])
    assert not storage[:misalignment].any()
    assert not storage[misalignment + size :].any()
