"""Ending links, in good order and by force, from either end."""

import concurrent.futures
import contextlib
import logging

import pytest

from fsmkv import Status
from fsmkv.entities import messages
from support import clock
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of
from support.peers import Transfer, links, mute_address, require_ok, vacant_address
from support.proxy import Proxy

either_way = pytest.mark.parametrize("force", [False, True], ids=["graceful", "forced"])


@pytest.fixture(params=["the dialer leaves", "the listener leaves"])
def ends(request, prefill, decode):
    """Two linked engines: the one that will unlink, and the other."""
    require_ok(decode.link(prefill.address, timeout=PATIENCE))
    return (decode, prefill) if request.param == "the dialer leaves" else (prefill, decode)


@either_way
def test_one_end_unlinks_both_and_nothing_is_logged(ends, force, caplog):
    leaver, stayer = ends
    (outcome,) = require_ok(leaver.unlink(stayer.address, force=force))
    assert (outcome.kind, outcome.peers, links(leaver)) == ("unlink", {stayer.address: Status.OK}, [0])
    eventually(lambda: links(stayer) == [0])
    assert stayer.poll() == []
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


@either_way
def test_the_next_transfer_links_anew(ends, force):
    leaver, stayer = ends
    for _ in range(20):
        require_ok(leaver.unlink(stayer.address, force=force))
        Transfer(stayer, leaver).finish()
    eventually(lambda: links(leaver, stayer) == [1, 1])


def test_a_graceful_unlink_waits_for_transfers_in_both_directions(ends):
    leaver, stayer = ends
    transfers = [Transfer(leaver, stayer), Transfer(stayer, leaver)]
    unlink = leaver.unlink(stayer.address)
    for transfer in transfers:
        assert unlink.wait(0.05) is None
        transfer.finish()
    require_ok(unlink)
    eventually(lambda: links(leaver, stayer) == [0, 0])


@pytest.mark.parametrize("pusher", [0, 1], ids=["from the leaver", "to the leaver"])
def test_a_graceful_unlink_waits_for_a_push_that_is_not_yet_expected(ends, pusher):
    sender, receiver = ends[pusher], ends[1 - pusher]
    push = sender.push(receiver.address, "key", sender.allocate(LAYOUT, 1), [0])
    unlink = ends[0].unlink(ends[1].address)
    assert unlink.wait(0.05) is None
    require_ok(receiver.expect("key", receiver.allocate(LAYOUT, 1), [0]), push, unlink)


def test_a_forced_unlink_ends_its_transfers_and_no_others(make_engine, ends, transport):
    leaver, stayer = ends
    cut = [Transfer(leaver, stayer), Transfer(stayer, leaver)]
    unmatched = stayer.pull(leaver.address, "unmatched", stayer.allocate(LAYOUT, 1), [0])
    unread = leaver.offer("unread", leaver.allocate(LAYOUT, 1), [0])
    spared = Transfer(make_engine(transport=transport), leaver)
    require_ok(leaver.unlink(stayer.address, force=True))
    assert [transfer.statuses() for transfer in cut] == [[Status.PEER_LOST] * 2] * 2
    assert outcome_of(unmatched).status is Status.PEER_LOST
    assert all("unlinked" in operation.outcome.reason for operation in (unmatched, cut[0].offer, cut[0].pull))
    spared.finish()
    require_ok(stayer.pull(leaver.address, "unread", stayer.allocate(LAYOUT, 1), [0]), unread)


def test_a_graceful_unlink_is_forced_at_its_deadline(ends):
    leaver, stayer = ends
    transfer = Transfer(leaver, stayer)
    assert outcome_of(leaver.unlink(stayer.address, timeout=0.1)).peers == {stayer.address: Status.TIMEOUT}
    assert transfer.statuses() == [Status.PEER_LOST] * 2
    eventually(lambda: links(leaver, stayer) == [0, 0])


@pytest.mark.parametrize("forcer", [0, 1], ids=["by the same end", "by the other"])
def test_force_overtakes_a_graceful_unlink(ends, forcer):
    transfer = Transfer(*ends)
    graceful = ends[0].unlink(ends[1].address)
    require_ok(ends[forcer].unlink(ends[1 - forcer].address, force=True), graceful)
    assert transfer.statuses() == [Status.PEER_LOST] * 2


@either_way
def test_both_ends_can_unlink_at_once(prefill, decode, force):
    for _ in range(20):
        require_ok(decode.link(prefill.address, timeout=PATIENCE))
        require_ok(decode.unlink(prefill.address, force=force), prefill.unlink(decode.address, force=force))
        assert links(prefill, decode) == [0, 0]


def test_a_cancelled_unlink_harms_no_transfer(ends):
    leaver, stayer = ends
    transfer = Transfer(stayer, leaver)
    unlink = leaver.unlink(stayer.address)
    unlink.cancel()
    assert outcome_of(unlink).peers == {stayer.address: Status.CANCELLED}
    transfer.finish()


def test_a_transfer_begun_during_an_unlink_does_not_hold_it_up(ends):
    leaver, stayer = ends
    earlier = Transfer(stayer, leaver)
    unlink = leaver.unlink(stayer.address)
    later = Transfer(stayer, leaver)
    earlier.finish()
    require_ok(unlink)
    later.finish()


def test_each_peer_of_an_unlink_has_its_own_result(make_engine, decode, transport):
    idle, busy, unlisted = (make_engine(transport=transport) for _ in range(3))
    require_ok(decode.link([idle.address, unlisted.address], timeout=PATIENCE))
    Transfer(busy, decode)
    with vacant_address() as never_linked:
        with clock.stopped():
            batch = decode.unlink([busy.address, idle.address, never_linked], timeout=0.3)
            eventually(lambda: links(decode) == [2])
        outcome = outcome_of(batch)
    assert outcome.peers == {busy.address: Status.TIMEOUT, idle.address: Status.OK, never_linked: Status.OK}
    assert not outcome.ok
    assert list(decode.stats()["transports"]) == [unlisted.address]


@either_way
def test_an_unlink_does_not_need_the_peer_to_answer(prefill, decode, force):
    with contextlib.closing(Proxy(prefill.address)) as proxy:
        require_ok(decode.link(proxy.address, timeout=PATIENCE))
        proxy.stall_at(messages.Goodbye if force else messages.Notice)
        require_ok(decode.unlink(proxy.address, force=force))
        assert links(decode, prefill) == [0, 1]


@either_way
def test_an_unlink_ends_a_link_that_is_still_being_made(decode, force):
    with mute_address() as mute:
        link = decode.link(mute, timeout=5 * PATIENCE)
        require_ok(decode.unlink(mute, force=force))
        assert outcome_of(link).peers == {mute: Status.PEER_LOST}


def test_a_pull_made_just_before_a_graceful_unlink_still_succeeds(prefill, decode):
    offer = prefill.offer("key", prefill.allocate(LAYOUT, 1), [0])
    pull = decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [0])
    require_ok(decode.unlink(prefill.address), pull, offer)
    eventually(lambda: links(prefill, decode) == [0, 0])


SPELLINGS = ["127.0.0.1:{}", "localhost:{}", "LOCALHOST:{}", "[::ffff:127.0.0.1]:{}"]


@pytest.mark.parametrize("unlinked_by", SPELLINGS)
@pytest.mark.parametrize("linked_by", [*SPELLINGS[:2], "the peer"])
@pytest.mark.parametrize("advertise", [None, "localhost"])
def test_any_name_of_a_peer_unlinks_it(make_engine, linked_by, unlinked_by, advertise):
    peer, engine, bystander = make_engine(advertise=advertise), make_engine(), make_engine()
    port = peer.address.rpartition(":")[2]
    linking = peer.link(engine.address) if linked_by == "the peer" else engine.link(linked_by.format(port))
    assert outcome_of(linking).ok
    assert outcome_of(engine.link(bystander.address)).ok
    assert outcome_of(engine.unlink(unlinked_by.format(port))).ok
    assert list(engine.stats()["transports"]) == [bystander.address]


@pytest.mark.parametrize("name", ["127.0.0.1", "LOCALHOST"])
def test_a_second_link_that_is_coming_up_does_not_hide_the_first(make_engine, name):
    peer, engine = make_engine(), make_engine()
    assert outcome_of(engine.link(peer.address.replace("127.0.0.1", "localhost"))).ok
    engine.link(address := peer.address.replace("127.0.0.1", name))
    assert outcome_of(engine.unlink(address)).ok
    assert engine.stats()["links"] == 0


@pytest.mark.parametrize("advertise", [None, "localhost"])
def test_a_link_through_a_relay_is_unlinked_by_the_peers_own_address(make_engine, advertise):
    peer, engine = make_engine(advertise=advertise), make_engine()
    with contextlib.closing(Proxy(peer.address)) as relay:
        assert outcome_of(engine.link(relay.address)).ok
        assert outcome_of(engine.unlink(peer.address.replace("localhost", "127.0.0.1"))).ok
        assert engine.stats()["links"] == 0


def test_another_host_with_the_same_port_is_another_peer(make_engine):
    peer, engine = make_engine(), make_engine()
    assert outcome_of(engine.link(peer.address)).ok
    assert outcome_of(engine.unlink(peer.address.replace("127.0.0.1", "127.0.0.2"))).ok
    assert engine.stats()["links"] == 1


def test_an_unlink_whose_name_is_not_looked_up_in_time_is_not_ok(make_engine, monkeypatch):
    peer, engine = make_engine(), make_engine()
    assert outcome_of(engine.link(peer.address)).ok
    monkeypatch.setattr("fsmkv.runtime.addresses._look_up", lambda host: concurrent.futures.Future())
    outcome = outcome_of(engine.unlink(peer.address.replace("127.0.0.1", "localhost"), timeout=0.05))
    assert (outcome.status, "not looked up" in outcome.reason) == (Status.TIMEOUT, True)
