"""Space or a limit runs out, or a request comes in very many pieces."""

import sys
import threading

import numpy as np
import pytest

from fsmkv import Error, Layout, Status
from support import contents, resident
from support.contents import LAYOUT
from support.marks import every_route, pull_only, push_only
from support.pairs import SENT, Pair, ends, succeed

TINY = Layout(layers=1, kv_heads=1, head_dim=8, dtype="bfloat16", block_tokens=4)
PIECES = 15_000


def test_chunked_requests_that_do_not_fit_together_finish_in_turn(pair):
    pool, keys = pair.decode.target(4), ["first", "second", "third"]
    sources = [pair.prefill.source(seed=seed) for seed in range(3)]
    sends = [pair.send(key, cache=source, ready=False) for key, source in zip(keys, sources, strict=True)]
    queued = [pair.receive(key, [], cache=pool, ready=False) for key in keys]
    queued[0].ready(blocks=[0, 1, 2])
    for end in (20, 40):
        for sending in sends:
            sending.ready(end=end)
    for sending in sends[::-1]:
        sending.ready()
    for turn, (source, sending, receiving) in enumerate(zip(sources, sends, queued, strict=True)):
        if turn:
            assert sending.outcome is receiving.outcome is None
            receiving.ready(blocks=[0, 1, 2])
        succeed(sending, receiving)
        assert pool.digest([0, 1, 2]) == source.digest(SENT)
        assert pool.is_blank_outside([0, 1, 2])


def test_a_request_that_could_never_fit_is_refused_at_once_and_the_queue_goes_on(pair):
    pool = pair.decode.target(4)
    sending, receiving = pair.matched("fits")
    oversized = pair.send("oversized", range(16), ready=False)
    with pytest.raises(Error, match="out of range"):
        pair.receive("oversized", range(16), cache=pool)
    ends(pair.receive("oversized", range(4), cache=pool, end=256), Status.INVALID)
    ends(oversized, Status.INVALID)
    receiving.ready()
    succeed(sending, receiving)
    assert pool.is_blank_outside()


@pull_only
def test_a_pool_that_could_never_fit_is_refused_with_its_size(pair):
    huge = Layout(layers=1024, kv_heads=64, head_dim=128, dtype="bfloat16", block_tokens=1024)
    with pytest.raises(Error, match="MiB"):
        pair.decode.target(1 << 20, huge)
    pair.assert_works()


@pull_only
def test_one_operation_past_the_limit_is_refused_until_an_outcome_is_collected(pair):
    pair.decode.patch("fsmkv.runtime.completions.MAX_OPEN_OPERATIONS", 4)
    waiting = [pair.receive(f"waiting-{number}", []) for number in range(4)]
    waiting[0].cancel()
    with pytest.raises(Error, match="limit of 4"):
        pair.receive("one more")
    assert len(pair.decode.poll()) == 1
    pair.assert_works("one more")
    for operation in waiting:
        operation.cancel()


@pull_only
@pytest.mark.parametrize("limit", ["MAX_READERS", "MAX_READERS_A_LINK"])
def test_a_source_with_too_many_waiting_readers_refuses_the_next_and_recovers(pair, limit):
    pair.prefill.patch(f"fsmkv.entities.limits.{limit}", 4)
    waiting = [pair.receive(f"waiting-{block}", [block]) for block in range(4)]
    ends(pair.receive("one more", [4]), Status.LIMIT)
    succeed(*(pair.send(f"waiting-{block}", [block]) for block in range(4)), *waiting)
    assert pair.has_arrived(range(4), range(4))
    pair.assert_works("one more")


@push_only
def test_a_receiver_with_too_many_unexpected_pushes_refuses_the_next_and_recovers(pair):
    pair.decode.patch("fsmkv.entities.limits.MAX_INVITATIONS", 4)
    waiting = [pair.send(f"waiting-{block}", [block]) for block in range(4)]
    ends(pair.send("one more"), Status.LIMIT)
    succeed(*(pair.receive(f"waiting-{block}", [block]) for block in range(4)), *waiting)
    assert pair.has_arrived(range(4), range(4))
    pair.assert_works("one more")


@every_route
@pull_only
def test_many_pieces_are_submitted_without_waiting_and_all_land(pair):
    source, target = pair.prefill.source(2 * PIECES, TINY), pair.decode.target(2 * PIECES, TINY)
    shuffled = np.random.default_rng(0).permutation(PIECES)
    pair.link()
    for sent, received in [(2 * shuffled, 2 * shuffled[::-1] + 1), (np.arange(PIECES), np.arange(PIECES))]:
        target.blank()
        sending = pair.send("pieces", sent, cache=source)
        pair.prefill.pause()
        receiving = pair.receive("pieces", received, cache=target)
        assert receiving.outcome is None
        pair.prefill.resume()
        succeed(sending, receiving)
        assert target.digest(received) == source.digest(sent)
        assert target.is_blank_outside(received)


def count_python_calls():
    """On every thread that starts from now on, the engine's included, and on this one."""

    def count(frame, *_):
        if frame.f_globals.get("__name__", "").startswith("fsmkv."):
            count_python_calls.total += 1

    count_python_calls.total = 0
    threading.setprofile(count)
    sys.setprofile(count)


def python_calls():
    return count_python_calls.total


def test_the_work_done_in_python_does_not_grow_with_the_pieces(new_process):
    nodes = new_process(), new_process()
    for node in nodes:
        node.run(count_python_calls)
    pair = Pair(*(node.start() for node in nodes))
    source, target = pair.prefill.source(2 * PIECES, TINY), pair.decode.target(2 * PIECES, TINY)
    pair.link()
    blocks = list(range(0, 2 * PIECES, 2))

    def calls_in_a_transfer(key):
        before = [node.run(python_calls) for node in nodes]
        succeed(pair.send(key, blocks, cache=source), pair.receive(key, blocks, cache=target))
        return [node.run(python_calls) - earlier for node, earlier in zip(nodes, before, strict=True)]

    # A library is polled for as long as a transfer takes, so a busy machine adds calls to some.
    for counts in zip(*map(calls_in_a_transfer, "abcde"), strict=True):
        assert 0 < min(counts) < PIECES / 5


def register_a_vast_pool(engine):
    """Two thousand million blocks, all on the memory of one."""
    one = contents.scramble(engine.allocate(LAYOUT, 1))
    views = [np.broadcast_to(view, ((1 << 31) - 1, *view.shape[1:])) for view in one.layers]
    return [one, engine.register(LAYOUT, views)]


def test_meeting_a_peer_with_a_vast_pool_takes_no_work_for_each_block(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    one, vast = pair.prefill.with_engine(register_a_vast_pool)
    pair.link()
    linking = len(proxy.control_traffic)  # which includes a library's addresses
    succeed(pair.send("far", [(1 << 31) - 2], cache=vast), pair.receive("far", [3]))
    assert pair.target.digest([3]) == one.digest()
    assert len(proxy.control_traffic) - linking < 1000


@pull_only
def test_reading_from_a_large_pool_does_not_make_it_resident_in_the_reader(pair):
    large = pair.prefill.target(16_384)  # 256 MiB
    pair.assert_works()
    before = pair.decode.run(resident.resident_bytes)
    succeed(pair.send("one", [9000], cache=large), pair.receive("one", [3]))
    assert pair.decode.run(resident.resident_bytes) - before < 32 << 20
