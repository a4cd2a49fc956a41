"""Leases that run out, leases that must not, and clocks that have nothing in common."""

import time

import pytest

from fsmkv import Status
from fsmkv.entities import messages
from support import clock, resident
from support.contents import eventually
from support.marks import every_route, pull_only
from support.pairs import RECEIVED, SENT, Pair, ends, succeed

BRIEF_LEASE = 0.1  # where it is meant to run out
LEASE = 1.0  # where it must be renewed in time, even on a loaded machine
HOURS = 7 * 3600


def test_a_read_after_expiry_fails_at_once_and_writes_nothing(new_pair):
    pair = new_pair(lease=BRIEF_LEASE)
    pair.link()
    expired = ends(pair.send("stale"), Status.EXPIRED, naming="lease")
    assert expired.seconds >= BRIEF_LEASE * 0.99
    pair.source.scramble(2)
    ends(pair.receive("stale"), Status.EXPIRED, naming=["lease", pair.prefill.address])
    assert pair.target.is_blank_outside()


@pytest.mark.slow
@every_route
@pull_only
def test_an_expiry_mid_read_never_passes_off_the_next_tenants_bytes(new_pair):
    pair = new_pair(lease=LEASE)
    with clock.stopped(pair.prefill):
        sending, receiving = pair.paused_mid_copy("stale")
    ends(sending, Status.EXPIRED, naming="silent")
    pair.source.scramble(2)
    pair.resume_decode()
    ends(receiving, Status.EXPIRED, naming="lease")


@pull_only
def test_an_expiry_that_the_reader_has_not_heard_of_is_caught_by_its_confirmation(new_proxied_pair):
    pair, proxy = new_proxied_pair(lease=LEASE)
    with clock.stopped(pair.prefill):
        sending, receiving = pair.matched("stale")
        proxy.stall_at(messages.Ended)
        pair.decode.pause()
    ends(sending, Status.EXPIRED)
    pair.source.scramble(2)
    pair.decode.resume()
    receiving.ready()
    receiving.await_state("CONFIRMING" if pair.decode.route.startswith(("shm", "nixl")) else "COPYING")
    proxy.release()
    ends(receiving, Status.EXPIRED)


@pull_only
def test_a_confirmation_that_comes_late_is_not_answered_by_the_keys_next_offer(new_proxied_pair):
    pair, proxy = new_proxied_pair(lease=LEASE)
    with clock.stopped(pair.prefill):
        sending, receiving = pair.matched("stale")
        proxy.stall_at(messages.Confirm)
        receiving.ready()
        proxy.await_stall()
    ends(sending, Status.EXPIRED)
    with clock.stopped(pair.prefill):
        retry = pair.send("stale", ready=False)
        proxy.release()
        ends(receiving, Status.EXPIRED)
        second = pair.receive("stale")
        second.await_state("MATCHED")
        retry.ready()
        succeed(retry, second)
    assert pair.has_arrived()


@pull_only
def test_reads_that_straddle_their_expiry_get_the_original_bytes_or_expired(new_pair):
    pair = new_pair(lease=0.02)
    pair.link()
    for number in range(30):
        key, expected = f"close call-{number}", pair.source.digest(SENT)
        sending = pair.send(key)
        time.sleep(number / 1000)
        receiving = pair.receive(key)
        sent = ends(sending, Status.OK, Status.EXPIRED)
        pair.source.scramble(number)
        assert not ends(receiving, sent.status).ok or pair.target.digest(RECEIVED) == expected


@pytest.mark.slow
def test_requests_queued_on_a_healthy_receiver_outlive_five_leases(new_node):
    prefill = new_node(lease=LEASE)
    pairs = [Pair(prefill, new_node(), way) for way in ("pull", "push")]
    queued = [pair.matched(pair.way, timeout=4 * LEASE) for pair in pairs]
    # Its lease has not begun, though nobody has asked for it.
    unwritten = pairs[0].send("still computing", ready=False, timeout=60)
    # Renewals do not move a timeout.
    hoarded = pairs[0].matched("hoarded", [1], [1], timeout=60, sending_timeout=3 * LEASE)
    assert queued[0][0].wait(5 * LEASE) is None
    for pair, (sending, receiving) in zip(pairs, queued, strict=True):
        receiving.ready()
        succeed(sending, receiving)
        assert pair.has_arrived()
    for operation in hoarded:
        ends(operation, Status.TIMEOUT)
    last = pairs[0].receive("still computing")
    last.await_state("MATCHED")
    unwritten.ready()
    succeed(unwritten, last)


def test_a_killed_queued_reader_frees_the_source_without_waiting_for_the_lease(pair):
    sending, _ = pair.matched("queued")
    pair.decode.kill()
    ends(sending, Status.PEER_LOST)
    pair.source.close()


def test_a_frozen_queued_reader_loses_its_lease(new_node):
    prefill, decode = new_node(lease=LEASE), new_node()
    with clock.stopped(prefill):
        queued = [Pair(prefill, decode, way).matched(way) for way in ("pull", "push")]
        decode.pause()
    for sending, _ in queued:
        ends(sending, Status.EXPIRED, naming=["silent", decode.address])
    decode.resume()
    for _, receiving in queued:
        ends(receiving, Status.EXPIRED)


@pull_only
def test_a_source_that_was_itself_frozen_does_not_blame_its_healthy_reader(new_pair):
    pair = new_pair(lease=LEASE)
    sending, receiving = pair.matched("queued")
    pair.prefill.pause()
    assert receiving.wait(1.5 * LEASE) is None
    pair.prefill.resume()
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


@pull_only
def test_an_early_decline_or_refusal_is_forgotten_after_a_lease(new_pair):
    pair = new_pair(lease=BRIEF_LEASE)
    pair.prefill.refuse("refused")
    pair.decode.decline(pair.prefill.address, "declined")
    receiving = pair.receive("behind the decline")
    sending = pair.send("behind the decline", ready=False)
    receiving.await_state("MATCHED")
    eventually(lambda: pair.prefill.with_engine(remembered_keys) == 0)
    sending.cancel()
    ends(receiving, Status.CANCELLED)
    for key in ("refused", "declined"):
        waiting, offered = pair.receive(key), pair.send(key, ready=False)
        waiting.await_state("MATCHED")
        offered.cancel()
        ends(waiting, Status.CANCELLED)
    ends(receiving, Status.CANCELLED)


def remembered_keys(engine):
    return resident.look(engine, lambda core: len(core.remembered))


@pytest.mark.parametrize("ahead", ["prefill", "decode"])
def test_leases_and_timeouts_last_as_configured_when_clocks_are_hours_apart(new_process, ahead):
    nodes = {"prefill": new_process(), "decode": new_process()}
    nodes[ahead].run(clock.shift, HOURS)
    pair = Pair(nodes["prefill"].start(lease=LEASE), nodes["decode"].start())
    pushing = Pair(pair.prefill, pair.decode, "push")
    queued = pair.matched("queued"), pushing.matched("queued push")

    began = time.monotonic()
    lapsing = [
        (pair.receive("never offered", [], timeout=LEASE), Status.TIMEOUT),
        (pair.send("never pulled"), Status.EXPIRED),
        (pushing.send("never expected"), Status.EXPIRED),
        (pair.send("never written", ready=False, timeout=LEASE), Status.TIMEOUT),
    ]
    for operation, status in lapsing:
        assert LEASE * 0.99 <= ends(operation, status).seconds <= time.monotonic() - began
    for each, (sending, receiving) in zip((pair, pushing), queued, strict=True):
        receiving.ready()
        assert all(outcome.seconds < HOURS / 2 for outcome in succeed(sending, receiving))
        assert each.has_arrived()
