"""The planner and the C cursor together, against an oracle that moves one element at a time."""

import itertools
import select
import socket
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsmkv import native
from fsmkv.layout import plan
from fsmkv.native.plans import bind
from support.contents import PATIENCE
from support.frames import frame, next_header
from support.plans import SOURCE, TARGET, common_slice, expected_storages, transfers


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
        _, _, size = next_header(far)
        payload = far.recv(size, socket.MSG_WAITALL)
        workers.receive(3, stream, targets)
        cuts = sorted({0, size, *(chance.randrange(size) for _ in range(8))})
        spans = list(itertools.pairwise(cuts))
        chance.shuffle(spans)
        for start, end in spans:
            far.sendall(frame(3, start, payload[start:end]))
        finish(workers, 2)
        workers.close_stream(stream)


@pytest.mark.parametrize("copy", [copy_directly, copy_in_shuffled_frames])
@given(transfers(), st.randoms(use_true_random=False))
def test_a_plan_writes_its_slice_and_nothing_else(copy, transfer, chance):
    source, target = transfer
    part = common_slice(source[0], target[0])
    expected = expected_storages(source, target, part)
    pools = {SOURCE: native.HostLayers(source[3]), TARGET: native.HostLayers(target[3])}
    read, write = plan.plans_for(source[0], target[0], part)
    span = read.views, read.head, read.heads, read.start, read.end, read.grain, read.axes
    assert plan.plan_within(source[0], *span) == read
    with closing(native.Workers(2)) as workers:
        copy(workers, bind(pools, [read]), bind(pools, [write]), chance)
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

    def plans(view, listed):
        return [(native.HostLayers([view]), (0,), listed.tobytes(), 0, 1, 0, blocks, 1, (0, 1, 2, 3))]

    with closing(native.Workers(2)) as workers:
        copy_directly(workers, plans(source, order), plans(target, np.sort(order)), None)
    assert np.array_equal(target, source[order])
    assert not storage[:misalignment].any()
    assert not storage[misalignment + size :].any()
