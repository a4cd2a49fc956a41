"""A peer stops reading, or never answers. A call that blocked would time its test out."""

import select
import socket

import pytest

from fsmkv import Status
from support import clock, resident
from support.contents import LAYOUT
from support.marks import every_route, pull_only
from support.pairs import LARGE_BLOCKS, RECEIVED, SENT, Pair, ends, succeed

# With keys near the limit on their size, this is several times what the sockets' buffers hold.
FLOOD = 3000
PADDING = "." * 4000


def flood(engine, call, address, cache, timeout):
    start = getattr(engine, call)
    return [
        start(address, f"{number}{PADDING}", cache, [], end=0, timeout=timeout) for number in range(FLOOD)
    ]


def is_a_buffer_full(engine):
    controls = list(engine._service._network._sockets.values())
    return select.select([], controls, [], 0)[1] != controls


def cancel_each(operations):
    for operation in operations:
        operation.cancel()


@pytest.mark.slow
def test_a_paused_peer_with_full_buffers_blocks_no_call_and_no_other_peer(pair, new_node):
    caller, stalled = pair.dialer, pair.listener
    healthy = Pair(new_node(), caller) if pair.way == "pull" else Pair(caller, new_node(), "push")
    cache = pair.target if pair.way == "pull" else pair.source
    pair.link()
    stalled.pause()
    flooded = caller.with_engine(flood, pair.way, stalled.address, cache, 0.5)
    assert caller.with_engine(is_a_buffer_full), "the buffers never filled"
    healthy.assert_works()
    assert {outcome.status for outcome in caller.outcomes_of(flooded)} == {Status.TIMEOUT}
    healthy.assert_works()
    stalled.resume()
    pair.assert_works()
    assert pair.target.is_blank_outside()


@pytest.mark.slow
def test_a_peer_that_leaves_too_much_unread_loses_its_link(new_process, new_node):
    decode = new_process()
    decode.patch("fsmkv.runtime.connection.MAX_BACKLOG_BYTES", 1 << 20)
    pair = Pair(new_node(), decode.start())
    _, receiving = pair.matched("queued")
    pair.prefill.pause()
    flooded = pair.decode.with_engine(flood, "pull", pair.prefill.address, pair.target, None)
    ends(receiving, Status.PEER_LOST, naming="unread")
    pair.decode.apply(cancel_each, flooded)
    assert {outcome.status for outcome in pair.decode.outcomes_of(flooded)} <= {
        Status.PEER_LOST,
        Status.CANCELLED,
    }
    pair.prefill.kill()


@every_route
@pull_only
def test_a_reader_paused_mid_copy_holds_up_no_other_reader_and_then_finishes(pair, new_node):
    operations = pair.paused_mid_copy("slow")
    Pair(pair.prefill, new_node()).assert_works()
    pair.resume_decode()
    succeed(*operations)
    assert pair.has_arrived(range(LARGE_BLOCKS), range(LARGE_BLOCKS))


@pull_only
def test_a_source_paused_mid_copy_fails_the_pull_by_its_deadline(pair, new_node):
    with clock.stopped(pair.decode):
        sending, receiving = pair.paused_mid_copy("slow", timeout=1.5)
        pair.prefill.pause()
        pair.resume_decode()
        Pair(new_node(), pair.decode).assert_works()
    assert ends(receiving, Status.TIMEOUT, naming=pair.prefill.address).seconds >= 1.49
    pair.target.blank()
    pair.prefill.resume()
    ends(sending, Status.CANCELLED, Status.OK)
    pair.assert_works()
    assert pair.target.is_blank_outside()


@pytest.mark.parametrize("frozen", ["prefill", "decode"])
def test_a_frozen_peer_is_noticed_by_heartbeat_where_no_deadline_runs(new_node, frozen):
    watcher, sleeper = new_node(lease=1.0), new_node()
    watcher.patch("fsmkv.entities.limits.SILENCE_BEYOND_A_LEASE_SECONDS", 0.0)
    pair = Pair(sleeper, watcher) if frozen == "prefill" else Pair(watcher, sleeper)
    with clock.stopped(watcher):
        operations = pair.send("waiting", ready=False, timeout=600), pair.receive("waiting", ready=False)
        operations[1].await_state("MATCHED")
        own, other = operations[::-1] if frozen == "prefill" else operations
        sleeper.pause()
    ends(own, Status.PEER_LOST, naming=["silent", sleeper.address])
    assert watcher.stats()["links"] == 0
    sleeper.resume()
    ends(other, Status.PEER_LOST)
    watcher.patch("fsmkv.entities.limits.SILENCE_BEYOND_A_LEASE_SECONDS", 600)
    pair.assert_works()


def test_a_peer_that_accepts_and_never_speaks_fails_transfers_by_their_deadlines(pair):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        pull = pair.decode.pull(address, "unanswered", pair.target, RECEIVED, timeout=0.2)
        push = pair.prefill.push(address, "unanswered", pair.source, SENT, timeout=0.2)
        pair.assert_works()
        for operation in (pull, push):
            ends(operation, Status.TIMEOUT, Status.PEER_LOST, naming=address)


def offer_from_new_caches(engine, count):
    caches = [resident.new_cache(LAYOUT, 1, registered=False, seed=seed) for seed in range(count)]
    return [caches, [engine.offer(f"own cache-{seed}", cache, [0]) for seed, cache in enumerate(caches)]]


def pull_each_into_its_block(engine, source, cache):
    return [engine.pull(source, f"own cache-{block}", cache, [block]) for block in range(cache.blocks)]


@pytest.mark.slow
@pull_only
def test_more_caches_than_a_paused_reader_can_be_handed_all_arrive(pair):
    target = pair.decode.target(400)
    pulls = pair.decode.with_engine(pull_each_into_its_block, pair.prefill.address, target)
    pair.assert_works()
    pair.decode.pause()
    caches, offers = pair.prefill.with_engine(offer_from_new_caches, 400)
    pair.decode.resume()
    assert all(outcome.ok for outcome in pair.decode.outcomes_of(pulls) + pair.prefill.outcomes_of(offers))
    for block in (0, 1, *range(19, 400, 20)):
        assert target.digest([block]) == caches[block].digest()
    pair.assert_works()


def test_a_first_transfer_outwaits_several_handshakes_with_a_frozen_peer(pair):
    pair.dialer.patch("fsmkv.runtime.connection.HANDSHAKE_SECONDS", 0.2)
    pair.dialer.patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.3)
    first, second = (pair.receive, pair.send) if pair.way == "pull" else (pair.send, pair.receive)
    pair.listener.pause()
    waiting = first("key")
    assert waiting.wait(1.0) is None
    pair.dialer.patch("fsmkv.runtime.connection.HANDSHAKE_SECONDS", 10.0)
    pair.listener.resume()
    succeed(second("key"), waiting)
