"""One side backs out: before the transfer, during it, or just as it completes."""

import random
import time
from collections import Counter

import pytest

from fsmkv import Error, Status
from fsmkv.entities import messages
from support import resident
from support.contents import LAYOUT, blank, eventually, outcome_of, scramble, tokens
from support.marks import every_route, pull_only, push_only
from support.pairs import RECEIVED, SENT, ends, succeed


@pytest.mark.parametrize("fate", ["pause", "kill"])
def test_cancelling_needs_no_answer_from_the_source(pair, fate):
    sending, receiving = pair.matched("aborted")
    pair.prefill.pause()
    receiving.ready()
    receiving.cancel()
    ends(receiving, Status.CANCELLED)
    pair.target.blank()
    if fate == "kill":
        pair.prefill.kill()
        pair.decode.await_links(0)
    else:
        pair.prefill.resume()
        ends(sending, Status.CANCELLED, Status.OK)  # on shm the read may have been done by then
        pair.assert_works()
    assert pair.target.is_blank_outside()


def test_cancelling_needs_no_link(pair):
    pair.listener.pause()
    start = pair.receive if pair.way == "pull" else pair.send
    operation = start("aborted")
    operation.cancel()
    ends(operation, Status.CANCELLED)
    pair.listener.resume()
    pair.assert_works()
    assert pair.target.is_blank_outside()


@pytest.mark.parametrize("written", [True, False], ids=["written", "still-being-written"])
def test_declining_frees_the_source_at_once(pair, written):
    sending = pair.send("unwanted", ready=written)
    pair.decode.decline(pair.prefill.address, "unwanted")
    ends(sending, Status.DECLINED, naming=pair.decode.address)
    pair.source.close()
    assert pair.decode.poll() == []


def test_a_decline_that_comes_first_meets_the_offer_but_not_its_retry(pair):
    pair.link()
    pair.decode.decline(pair.prefill.address, "unwanted")
    pair.assert_works()  # behind the decline on the same link
    ends(pair.send("unwanted"), Status.DECLINED)
    succeed(pair.send("unwanted"), pair.receive("unwanted"))
    assert pair.has_arrived()


@pull_only
def test_a_decline_ends_the_decliners_own_queued_pull(pair):
    sending, receiving = pair.matched("unwanted")
    pair.decode.decline(pair.prefill.address, "unwanted")
    ends(sending, Status.DECLINED)
    ends(receiving, Status.DECLINED)


@pull_only
@pytest.mark.parametrize("refused", ["before the pull", "after the pull", "after the offer"])
def test_refusing_fails_the_pull_at_once(pair, refused):
    if refused == "before the pull":
        pair.prefill.refuse("rejected")
    receiving = pair.receive("rejected")
    if refused == "after the pull":
        eventually(lambda: pair.prefill.records())
        pair.prefill.refuse("rejected")
    if refused == "after the offer":
        sending = pair.send("rejected", ready=False)
        receiving.await_state("MATCHED")
        pair.prefill.refuse("rejected")
        ends(sending, Status.DECLINED)
    ends(receiving, Status.DECLINED, naming=["refused", pair.prefill.address])
    assert pair.target.is_blank_outside()


def decline_each(engine, source, keys):
    for key in keys:
        engine.decline(source, key)


def offer_each(engine, cache, keys):
    return [engine.offer(key, cache, SENT) for key in keys]


@pull_only
def test_a_thousand_declines_that_cross_their_offers_all_find_them(pair):
    keys = [f"unwanted-{number}" for number in range(1000)]
    pair.link()
    pair.decode.begin(resident.with_engine, decline_each, pair.prefill.address, keys[::-1])
    offers = pair.prefill.with_engine(offer_each, pair.source, keys)
    pair.decode.result()
    assert {outcome.status for outcome in pair.prefill.outcomes_of(offers)} == {Status.DECLINED}


@pytest.mark.parametrize("canceller", ["source", "receiver"])
@pytest.mark.parametrize(
    "held", [messages.Grant, messages.Confirm, messages.Confirmed], ids=lambda held: held.__name__
)
@pull_only
def test_a_cancel_that_crosses_a_message_gives_each_side_one_outcome(new_proxied_pair, canceller, held):
    pair, proxy = new_proxied_pair()
    proxy.stall_at(held)
    sending, receiving = pair.send("crossed"), pair.receive("crossed")
    proxy.await_stall()
    expected = pair.source.digest(SENT)
    cancelled = sending if canceller == "source" else receiving
    cancelled.cancel()
    outcome_of(cancelled)
    if canceller == "source":
        pair.source.scramble(2)
    proxy.release()

    # The source succeeds if the question reaches it first, and the receiver only if the answer does.
    confirmed = held is messages.Confirmed or (held is messages.Confirm and canceller == "receiver")
    ends(sending, Status.OK if confirmed else Status.CANCELLED)
    if ends(receiving, Status.OK if confirmed and canceller == "source" else Status.CANCELLED).ok:
        assert pair.target.digest(RECEIVED) == expected
    pair.assert_works()


@pull_only
def test_cancels_from_both_sides_that_cross_end_each_side_once(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    sending, receiving = pair.matched("crossed")
    proxy.stall_at(messages.PullFailed)
    receiving.cancel()
    proxy.await_stall()
    sending.cancel()
    proxy.release()
    for operation in (sending, receiving):
        ends(operation, Status.CANCELLED, naming="its caller cancelled it")
    pair.assert_works()


@pull_only
def test_cancel_and_ready_after_the_end_do_nothing(pair):
    sending, receiving = pair.matched("done")
    receiving.ready()
    outcomes = succeed(sending, receiving)
    again = pair.send("done"), pair.receive("done", ready=False)
    for operation in (sending, receiving, sending):
        operation.cancel()
        operation.ready()
    again[1].ready()
    succeed(*again)
    assert [sending.outcome, receiving.outcome] == outcomes


@pytest.mark.slow
@pytest.mark.parametrize("canceller", ["source", "receiver"])
def test_hundreds_of_cancels_around_the_moment_of_completion(prefill, decode, way, canceller):
    source, target = prefill.allocate(LAYOUT, 10), decode.allocate(LAYOUT, 10)
    expected = tokens(scramble(source), SENT)
    original = [view.copy() for view in source.layers]
    chance, delay, results = random.Random(0), 0.001, Counter()
    for number in range(500):
        key = f"raced-{number}"
        if way == "pull":
            sending = prefill.offer(key, source, SENT)
            receiving = decode.pull(prefill.address, key, blank(target), RECEIVED, ready=False)
        else:
            sending = prefill.push(decode.address, key, source, SENT)
            receiving = decode.expect(key, blank(target), RECEIVED, ready=False)
        while receiving.state in ("EXPECTING", "ASKING"):
            time.sleep(0)
        receiving.ready()
        time.sleep(delay * chance.random())
        (sending if canceller == "source" else receiving).cancel()
        sent = outcome_of(sending)
        blank(source)
        received = outcome_of(receiving)
        assert not received.ok or (sent.ok and (tokens(target, RECEIVED) == expected).all())
        results[received.status] += 1
        delay = min(delay * (0.9 if received.ok else 1.1), 0.02)  # stays near the moment, at any speed
        for view, saved in zip(source.layers, original, strict=True):
            view[...] = saved
    assert results.keys() <= {Status.OK, Status.CANCELLED}
    for engine in (prefill, decode):
        assert (engine.poll(), resident.live_records(engine)) == ([], {})
        assert sum(engine.stats()["statuses"].values()) == 500


@every_route
@pull_only
def test_a_source_that_gives_up_after_its_first_layers_fails_the_receiver_at_once(pair):
    sending, receiving = pair.send("broken", SENT[:2], ready=False), pair.receive("broken")
    sending.ready(layers=2)
    eventually(lambda: not pair.target.is_blank_outside())
    with pytest.raises(Error, match="block 99"):
        sending.ready(blocks=[99], last=True)
    assert receiving.outcome is None
    sending.cancel()
    ends(sending, Status.CANCELLED)
    ends(receiving, Status.CANCELLED, naming=["at the source", pair.prefill.address])


def no_rings(_):
    return None


@pytest.mark.parametrize("route", ["shm-registered", "shm-unreadable", "tcp"])
@pull_only
def test_a_second_write_that_the_kernel_refuses_fails_both_sides_at_once(pair):
    pair.decode.patch("fsmkv.transports.shm._new_rings", no_rings)  # a ring needs no kernel
    source = pair.prefill.apply(resident.new_cache, LAYOUT, 16, registered=True, seed=1)
    sending, receiving = pair.send("broken", cache=source, ready=False), pair.receive("broken")
    sending.ready(layers=2)
    eventually(lambda: not pair.target.is_blank_outside())
    pair.prefill.apply(resident.make_unreadable, source, 3)
    sending.ready()
    ends(receiving, Status.PEER_LOST, Status.FAILED)
    ends(sending, Status.PEER_LOST, Status.FAILED)
    pair.assert_works()


def run_out_of_memory(*_):
    raise MemoryError


@pull_only
@pytest.mark.parametrize("route", ["shm-unreadable", "tcp"])
def test_a_second_read_that_cannot_be_submitted_fails_both_sides_at_once(pair):
    sending, receiving = pair.send("broken", ready=False), pair.receive("broken")
    sending.ready(layers=2)
    eventually(lambda: not pair.target.is_blank_outside())
    pair.decode.patch("fsmkv.transports.tcp.StreamConnection.read", run_out_of_memory)
    pair.decode.expects_a_fault = True
    sending.ready()
    ends(receiving, Status.FAILED, naming="MemoryError")
    ends(sending, Status.PEER_LOST)


@push_only
def test_an_expect_that_comes_after_its_push_has_failed_fails_at_once(pair):
    pair.link()
    sending = pair.send("gone")
    sending.cancel()
    ends(sending, Status.CANCELLED)
    pair.assert_works()
    ends(pair.receive("gone"), Status.CANCELLED, naming="at the source")


@every_route
@pull_only
def test_cancelling_a_source_mid_copy_needs_no_answer_from_the_reader(pair):
    sending, receiving = pair.paused_mid_copy("aborted")
    sending.cancel()
    ends(sending, Status.CANCELLED)
    pair.source.scramble(2)
    pair.source.close()
    pair.resume_decode()
    ends(receiving, Status.CANCELLED, naming="at the source")
    pair.assert_works()
