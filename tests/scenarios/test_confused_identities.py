"""Keys that do not match, keys that are used again, and news that comes twice."""

import pytest

from fsmkv import Error, Status
from fsmkv.entities import messages
from support import resident
from support.contents import LAYOUT, blank, eventually, outcome_of, scramble, tokens
from support.marks import every_route_and_some_pushes, pull_only
from support.pairs import LARGE_BLOCKS, RECEIVED, SENT, Pair, ends, succeed


def test_only_the_key_need_be_shared(pair):
    # Each side numbers its operations in its own order, and one has many more behind it.
    for number in range(5):
        ends(pair.receive(f"earlier-{number}", timeout=0.001), Status.TIMEOUT, Status.PEER_LOST)
    keys = ["req-1", "req-10", "REQ-1", "req-1 ", "", "ключ/🔑\0"]
    sends = [pair.send(key, [block]) for block, key in enumerate(keys)]
    receives = [pair.receive(key, [15 - block]) for block, key in reversed(list(enumerate(keys)))]
    assert [outcome.key for outcome in pair.prefill.outcomes_of(sends) if outcome.ok] == keys
    assert [outcome.key for outcome in pair.decode.outcomes_of(receives) if outcome.ok] == keys[::-1]
    assert pair.has_arrived(range(6), range(15, 9, -1))


def test_keys_that_differ_time_out_on_both_sides_and_each_is_named(pair):
    pair.link()
    sending, receiving = pair.send("req-1", timeout=0.2), pair.receive("req-1-a7", timeout=0.2)
    assert ends(sending, Status.TIMEOUT, naming="'req-1'").seconds >= 0.199
    assert ends(receiving, Status.TIMEOUT, naming="'req-1-a7'").seconds >= 0.199
    assert pair.target.is_blank_outside()


def cancel(operation, _):
    operation.cancel()


@pytest.mark.slow
@every_route_and_some_pushes
def test_a_retry_after_a_failure_mid_copy_starts_clean(pair):
    first = pair.interrupted_mid_copy("retried", cancel)
    for operation in first:
        ends(operation, Status.CANCELLED)
    shifted = [*range(1, LARGE_BLOCKS), 0]
    succeed(pair.send("retried", range(LARGE_BLOCKS)), pair.receive("retried", shifted))
    assert pair.has_arrived(range(LARGE_BLOCKS), shifted)


def test_a_retry_remembers_no_layer_or_aux_of_the_first_attempt(pair):
    sending, receiving = pair.send("retried", ready=False, aux=b"first"), pair.receive("retried")
    sending.ready(layers=3)
    eventually(lambda: not pair.target.is_blank_outside())
    sending.cancel()
    ends(sending, Status.CANCELLED)
    assert ends(receiving, Status.CANCELLED).aux == b""
    pair.target.blank()
    _, received = succeed(pair.send("retried", [1]), pair.receive("retried", [4]))
    assert (received.aux, received.end) == (b"", 16)
    assert pair.has_arrived([1], [4])
    assert pair.target.is_blank_outside([4])


def test_a_late_failure_of_the_first_attempt_does_not_end_the_second(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    sending, receiving = pair.matched("retried")
    proxy.stall_at(messages.PullFailed)
    receiving.cancel()
    proxy.await_stall()
    sending.cancel()
    ends(sending, Status.CANCELLED)
    second = pair.send("retried"), pair.receive("retried")
    proxy.release()
    succeed(*second)
    assert pair.has_arrived()


def test_a_late_ending_of_the_first_attempt_does_not_end_the_second(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    sending, receiving = pair.matched("retried")
    proxy.stall_at(messages.Ended)
    sending.cancel()
    proxy.await_stall()
    receiving.cancel()
    ends(receiving, Status.CANCELLED)
    second = pair.send("retried"), pair.receive("retried")
    proxy.release()
    succeed(*second)
    assert pair.has_arrived()


def test_a_live_duplicate_is_refused_and_the_original_is_unharmed(pair):
    sending, receiving = pair.matched("live")
    duplicates = [
        lambda: pair.prefill.offer("live", pair.source, [1]),
        lambda: pair.prefill.push(pair.decode.address, "live", pair.source, [1]),
        lambda: pair.decode.pull(pair.prefill.address, "live", pair.target, [1]),
        lambda: pair.decode.expect("live", pair.target, [1]),
    ]
    for duplicate in duplicates:
        with pytest.raises(Error, match="'live' is still open"):
            duplicate()
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()
    assert pair.target.is_blank_outside(RECEIVED)


def test_a_second_reader_of_a_taken_offer_fails_alone(pair, new_node):
    sending, receiving = pair.matched("taken")
    rival = Pair(pair.prefill, new_node())
    waiting = rival.receive("taken")
    eventually(lambda: pair.prefill.records()["readers"] == 2)
    receiving.ready()
    succeed(sending, receiving)
    ends(waiting, Status.EXPIRED, naming="another reader")
    assert pair.has_arrived()
    assert rival.target.is_blank_outside()


@pytest.mark.slow
def test_one_key_fails_and_is_retried_a_thousand_times(prefill, decode, way):
    source, target = scramble(prefill.allocate(LAYOUT, 10)), decode.allocate(LAYOUT, 1)
    for attempt in range(1000):
        block, doomed = attempt % 10, attempt % 3 != 2
        if way == "pull":
            sending = prefill.offer("same", source, [block], ready=not doomed)
            receiving = decode.pull(prefill.address, "same", blank(target), [0])
        else:
            sending = prefill.push(decode.address, "same", source, [block], ready=not doomed)
            receiving = decode.expect("same", blank(target), [0])
        if doomed:
            sending.ready(layers=2)
            while receiving.state in ("EXPECTING", "ASKING"):
                receiving.wait(0.0001)
            (sending, receiving)[attempt % 3].cancel()
        statuses = {outcome_of(sending).status, outcome_of(receiving).status}
        assert statuses == {Status.CANCELLED if doomed else Status.OK}
        assert doomed or (tokens(target, [0]) == tokens(source, [block])).all()
    for engine in (prefill, decode):
        assert (engine.poll(), resident.live_records(engine)) == ([], {})


def test_a_failure_that_the_source_tells_twice_is_heard_once(pair, scripted_peer):
    sending, receiving = pair.matched("bystander")
    peer = scripted_peer(pair.decode)
    pair.decode.poll()
    failing, other = (pair.decode.pull(peer.address, key, pair.target, []) for key in ("failing", "other"))
    first, second = peer.hear(messages.Want), peer.hear(messages.Want)
    peer.say(messages.Ended(first.pull, Status.EXPIRED, "first telling"))
    ends(failing, Status.EXPIRED, naming="first telling")
    retry = pair.decode.pull(peer.address, "failing", pair.target, [])
    pair.decode.poll()

    peer.say(messages.Ended(first.pull, Status.FAILED, "second telling"), messages.Confirmed(first.pull))
    peer.say(messages.Ended(second.pull, Status.DECLINED, "behind the second telling"))
    eventually(lambda: other.outcome)
    assert [outcome.key for outcome in pair.decode.poll()] == ["other"]
    assert retry.outcome is None
    retry.cancel()
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


def test_a_failure_that_the_receiver_tells_twice_is_heard_once(pair, scripted_peer):
    sending, receiving = pair.matched("bystander")
    peer = scripted_peer(pair.prefill)
    failing = pair.prefill.offer("failing", pair.source, SENT)
    withdrawal = messages.PullFailed(1, Status.CANCELLED, "it gave up")
    peer.say(messages.Want(1, "failing", 0, 1), withdrawal)
    ends(failing, Status.CANCELLED, naming="it gave up")
    retry = pair.prefill.offer("failing", pair.source, SENT)
    pair.prefill.poll()

    peer.hear(messages.Grant)
    peer.say(withdrawal, messages.Confirm(1, 0), messages.Want(2, "failing", 0, 1))
    assert peer.hear(messages.Grant | messages.Confirmed).pull == 2
    assert pair.prefill.poll() == []
    retry.cancel()
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


@pull_only
def test_failures_of_every_kind_on_one_request_are_heard_once(pair):
    bystander = pair.matched("bystander", [1], [1])
    sending, receiving = pair.matched("unlucky")
    pair.prefill.poll()
    pair.decode.poll()
    for _ in range(2):
        receiving.cancel()
        pair.decode.decline(pair.prefill.address, "unlucky")
        sending.cancel()
        pair.prefill.refuse("unlucky")
    eventually(lambda: sending.outcome and receiving.outcome)
    bystander[1].ready()
    for operation in bystander:
        eventually(lambda operation=operation: operation.outcome)
        heard = [(outcome.key, outcome.ok) for outcome in operation.node.poll()]
        assert heard == [("unlucky", False), ("bystander", True)]
    assert pair.has_arrived([1], [1])
