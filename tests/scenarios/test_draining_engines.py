"""An engine closes with work still open, and gives it time to finish."""

import threading

import pytest

from fsmkv import Error, Status
from support import resident
from support.contents import PATIENCE, eventually
from support.marks import every_route, pull_only, push_only
from support.nodes import FOREVER
from support.pairs import LARGE_BLOCKS, RECEIVED, SENT, ends, succeed


def begin_drain(engine, timeout):
    resident.here.closer = threading.Thread(target=engine.close, args=(timeout,))
    resident.here.closer.start()
    eventually(lambda: resident.look(engine, lambda core: core.is_closing))


def has_closed(timeout=PATIENCE):
    resident.here.closer.join(timeout)
    return not resident.here.closer.is_alive()


@pull_only
def test_a_draining_source_turns_away_stragglers_and_latecomers_and_finishes_the_rest(pair):
    sending, receiving = pair.matched("in flight")
    rejected, straggler = pair.receive("rejected", []), pair.receive("never offered", [])
    eventually(lambda: pair.prefill.records()["readers"] == 3)
    pair.prefill.refuse("rejected")
    pair.prefill.with_engine(begin_drain, FOREVER)
    ends(straggler, Status.PEER_LOST, naming="closing")
    ends(rejected, Status.DECLINED)

    with pytest.raises(Error, match="closed"):
        pair.send("late")
    ends(pair.receive("late", []), Status.PEER_LOST, naming="closing")
    assert not pair.prefill.run(has_closed, 0)
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()
    assert pair.prefill.run(has_closed)
    pair.decode.await_links(0)


@pull_only
def test_a_draining_receiver_learns_of_a_rejection_and_so_need_not_wait(pair):
    rejected = pair.receive("rejected")
    pair.decode.with_engine(begin_drain, FOREVER)
    with pytest.raises(Error, match="closed"):
        pair.receive("late", [1])
    pair.prefill.refuse("rejected")
    ends(rejected, Status.DECLINED)
    assert pair.decode.run(has_closed)


@pull_only
def test_a_rejection_from_before_the_drain_is_still_told_during_it(pair):
    sending, receiving = pair.matched("in flight")
    pair.prefill.refuse("rejected")
    pair.prefill.with_engine(begin_drain, FOREVER)
    ends(pair.receive("rejected", []), Status.DECLINED)
    receiving.ready()
    succeed(sending, receiving)
    assert pair.prefill.run(has_closed)


@push_only
def test_a_draining_receiver_turns_away_pushes_that_it_will_never_expect(pair):
    pair.link()
    early = pair.send("early")
    expected = pair.receive("expected")
    eventually(lambda: pair.decode.records().get("invitations"))
    pair.decode.with_engine(begin_drain, FOREVER)
    ends(early, Status.PEER_LOST, naming="closing")
    ends(pair.send("late"), Status.PEER_LOST, naming="closing")
    succeed(pair.send("expected"), expected)
    assert pair.has_arrived()
    assert pair.decode.run(has_closed)


@pull_only
def test_a_draining_source_still_serves_a_reader_that_has_yet_to_link(pair):
    sending = pair.send("owed")
    pair.prefill.with_engine(begin_drain, FOREVER)
    succeed(pair.receive("owed"), sending)
    assert pair.has_arrived()
    assert pair.prefill.run(has_closed)


@pull_only
def test_a_decline_just_before_closing_still_reaches_the_source(pair):
    sending = pair.send("unwanted")
    pair.decode.with_engine(decline_and_close, pair.prefill.address, "unwanted")
    ends(sending, Status.DECLINED)


def decline_and_close(engine, source, key):
    engine.decline(source, key)
    engine.close(PATIENCE)


@pytest.mark.parametrize("closer", ["prefill", "decode"])
@pytest.mark.parametrize("peer_is_paused", [False, True], ids=["peer-running", "peer-paused"])
@pull_only
def test_what_outlasts_the_drain_is_cancelled_on_both_sides(pair, closer, peer_is_paused):
    operations = pair.matched("straggler")
    own, other = operations if closer == "prefill" else operations[::-1]
    if peer_is_paused:
        other.node.pause()
    own.node.close(0.05)
    assert own.outcome.status is Status.CANCELLED
    other.node.resume()
    ends(other, Status.CANCELLED, naming="closed")


@every_route
@pull_only
def test_a_source_that_closes_mid_copy_never_waits_for_its_reader(pair):
    sending, receiving = pair.paused_mid_copy("cut short")
    pair.prefill.close()
    assert sending.outcome.status is Status.CANCELLED
    pair.source.close()
    pair.resume_decode()
    ends(receiving, Status.CANCELLED, naming="closed")


@every_route
@pull_only
def test_a_drain_lets_a_copy_finish_and_its_success_reaches_the_reader(pair):
    expected = pair.source.digest(SENT)
    small = pair.matched("small")
    small_target = pair.target
    large = pair.paused_mid_copy("large")
    pair.prefill.with_engine(begin_drain, FOREVER)
    pair.resume_decode()
    small[1].ready()
    succeed(*small, *large)
    assert pair.prefill.run(has_closed)
    assert pair.has_arrived(range(LARGE_BLOCKS), range(LARGE_BLOCKS))
    assert small_target.digest(RECEIVED) == expected
