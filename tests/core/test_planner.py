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
from fsmkv.layout.dealing import UNDEALT, Dealing, common_rows
from fsmkv.native.plans import bind
from support.contents import PATIENCE
from support.frames import frame, next_header
from support.kernel_properties import packed_by_the_cursor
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
    expected, _ = expected_storages(source, target, part)
    pools = {SOURCE: native.HostLayers(source[3]), TARGET: native.HostLayers(target[3])}
    reads, writes = zip(*plan.plans_for(source[0], target[0], part), strict=True)
    for read in reads:
        span = read.views, read.head, read.heads, read.start, read.end, read.grain, read.axes, read.spacing
        assert plan.plan_within(source[0], *span) == read
    with closing(native.Workers(2)) as workers:
        copy(workers, bind(pools, reads), bind(pools, writes), chance)
    assert all(map(np.array_equal, target[2], expected))


@given(transfers())
def test_python_cuts_a_plan_as_the_cursor_does_and_moves_no_row_twice(transfer):
    source, target = transfer
    part = common_slice(source[0], target[0])
    expected, nbytes = expected_storages(source, target, part)

    def pieces(side, each):
        cuts = itertools.product(each.views, plan.segments(each, side[0].cache.block_rows))
        heads = slice(each.head, each.head + each.heads)
        return [side[3][view][block, :, heads, rows].transpose(each.axes) for view, (block, rows) in cuts]

    for read, write in plan.plans_for(source[0], target[0], part):
        for piece, room in zip(pieces(source, read), pieces(target, write), strict=True):
            room[...] = piece
            nbytes -= piece.nbytes
        stream = b"".join(piece.tobytes() for piece in pieces(source, read))
        assert packed_by_the_cursor(source[3], read, len(stream)).tobytes() == stream
    assert all(map(np.array_equal, target[2], expected))
    assert nbytes == 0


DEALINGS = [
    Dealing(ranks, rank, run) for ranks in (2, 3, 4, 6) for rank in range(ranks) for run in (1, 2, 3, 4, 8)
]


def test_two_ranks_meet_just_if_they_hold_a_row_in_common():
    rows = {
        each: {row for row in range(1200) if row // each.run % each.ranks == each.rank} for each in DEALINGS
    }
    for one, other in itertools.product(DEALINGS, repeat=2):
        assert one.meets(other) == bool(rows[one] & rows[other]), (one, other)


@pytest.mark.parametrize(
    ("source", "target", "most"),
    [
        (UNDEALT, Dealing(4, 1, 1), 1),
        (Dealing(8, 3, 1), UNDEALT, 1),
        (Dealing(2, 1, 1), Dealing(3, 2, 1), 1),
        (Dealing(4, 1, 1), Dealing(2, 1, 64), 2),
        (Dealing(4, 1, 16), Dealing(2, 0, 256), 5),
        (Dealing(4, 1, 16), Dealing(4, 1, 16), 1),
    ],
)
def test_the_plans_do_not_multiply_with_the_tokens(source, target, most):
    assert 1 <= len(common_rows(source, target, 21, 1 << 40)) <= most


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
