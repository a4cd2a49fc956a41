"""Making links: batches, deadlines, retries, crossing dials, and peers that are silent or restart."""

import contextlib
import threading

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.entities import limits, messages
from support import clock
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of
from support.peers import Transfer, links, mute_address, require_ok, vacant_address
from support.proxy import Proxy


def test_a_batch_links_every_peer_with_one_outcome(make_engine, decode, transport):
    peers = [make_engine(transport=transport) for _ in range(20)]
    operation = decode.link([peer.address for peer in peers], timeout=PATIENCE)
    (outcome,) = decode.poll(PATIENCE)
    assert (outcome.key, outcome.kind, outcome.ok) == (operation.key, "link", True)
    assert outcome.peers == {peer.address: Status.OK for peer in peers}
    assert links(decode, *peers) == [20] + [1] * 20
    assert set(decode.stats()["transports"].values()) == {transport}
    assert [peer.poll() for peer in [decode, *peers]] == [[]] * 21


def test_each_peer_of_a_batch_has_its_own_result(make_engine, prefill, decode, transport):
    stranger = make_engine(transport=transport, secret="another")
    with vacant_address() as vacant, mute_address() as mute:
        with clock.stopped():
            batch = decode.link([mute, vacant, stranger.address, prefill.address], timeout=3)
            eventually(lambda: links(decode) == [1])
        outcome = outcome_of(batch)
    assert outcome.peers == {
        mute: Status.TIMEOUT,
        vacant: Status.TIMEOUT,
        stranger.address: Status.DENIED,
        prefill.address: Status.OK,
    }
    assert not outcome.ok
    assert all(address in outcome.reason for address in (mute, vacant, stranger.address))
    assert "refused" in outcome.reason
    assert links(decode, prefill, stranger) == [1, 1, 0]


def test_a_batch_shares_one_deadline(decode):
    """A deadline for each peer in turn would outlast this test's patience."""
    with contextlib.ExitStack() as stack:
        mute = [stack.enter_context(mute_address()) for _ in range(int(4 * PATIENCE))]
        outcome = outcome_of(decode.link(mute, timeout=0.5))
    assert outcome.peers == dict.fromkeys(mute, Status.TIMEOUT)
    assert outcome.seconds >= 0.499
    assert (decode.stats()["open"], links(decode)) == (0, [0])


def test_a_peer_that_does_not_answer_holds_up_no_other(prefill, decode):
    with mute_address() as mute:
        batch = decode.link([mute, prefill.address], timeout=5 * PATIENCE)
        Transfer(prefill, decode).finish()
        assert batch.outcome is None
        batch.cancel()
        assert outcome_of(batch).peers == {mute: Status.CANCELLED, prefill.address: Status.OK}
    assert links(decode) == [1]


def test_an_empty_batch_succeeds(decode):
    assert [outcome.peers for outcome in require_ok(decode.link([]), decode.unlink([]))] == [{}, {}]


@pytest.mark.parametrize("call", ["link", "unlink"])
@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", "", None, 7])
def test_a_batch_with_a_malformed_address_starts_nothing(prefill, decode, call, address):
    with pytest.raises(fsmkv.Error, match="addresses"):
        getattr(decode, call)([prefill.address, address])
    assert (decode.stats()["open"], decode.poll(), links(decode)) == (0, [], [0])


def test_linking_again_or_from_the_other_end_adds_no_link(prefill, decode):
    together = [decode.link([prefill.address] * 2, timeout=PATIENCE) for _ in range(3)]
    require_ok(*together)
    require_ok(decode.link(prefill.address, timeout=PATIENCE), prefill.link(decode.address, timeout=PATIENCE))
    assert together[0].outcome.peers == {prefill.address: Status.OK}
    assert links(prefill, decode) == [1, 1]


def test_a_link_that_a_transfer_made_has_no_outcome(prefill, decode):
    Transfer(prefill, decode).finish()
    assert (prefill.poll(), decode.poll(), links(prefill, decode)) == ([], [], [1, 1])


def test_a_link_is_retried_until_its_peer_starts(make_engine, decode, transport):
    with vacant_address() as address:
        patient = decode.link(address, timeout=PATIENCE)
        hasty = outcome_of(decode.link(address, timeout=0.5))
        assert (hasty.status, patient.outcome) == (Status.TIMEOUT, None)
        late = make_engine(listen=address, transport=transport)
    require_ok(patient)
    Transfer(late, decode).finish()


def test_a_link_is_retried_after_a_broken_handshake(make_engine, decode, transport):
    with mute_address() as address:
        operation = decode.link(address, timeout=PATIENCE)
        assert operation.wait(0.2) is None
    late = make_engine(listen=address, transport=transport)
    require_ok(operation)
    assert links(late, decode) == [1, 1]


@pytest.mark.parametrize("ending", [Status.TIMEOUT, Status.CANCELLED])
def test_retries_end_with_the_request(make_engine, decode, transport, ending):
    with vacant_address() as address:
        operation = decode.link(address, timeout=0.2 if ending is Status.TIMEOUT else PATIENCE)
        if ending is Status.CANCELLED:
            operation.cancel()
        assert outcome_of(operation).peers == {address: ending}
        late = make_engine(listen=address, transport=transport)
    assert decode.poll(5 * limits.REDIAL_PAUSE_SECONDS) == []
    assert links(late, decode) == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("max_links", [1, 512])
def test_engines_that_dial_each_other_at_once_have_one_link(make_engine, transport, max_links):
    one, other = (make_engine(transport=transport, max_links=max_links) for _ in range(2))
    for round_number in range(20):
        require_ok(*_at_once(one, other))
        assert links(one, other) == [1, 1]
        for transfer in Transfer(one, other), Transfer(other, one):
            transfer.finish()
        leaver, stayer = (one, other) if round_number % 2 else (other, one)
        require_ok(leaver.unlink(stayer.address))
        eventually(lambda: links(one, other) == [0, 0])


def test_an_engine_can_link_to_itself(decode):
    require_ok(decode.link(decode.address, timeout=PATIENCE))
    Transfer(decode, decode).finish()
    require_ok(decode.unlink(decode.address))
    eventually(lambda: links(decode) == [0])


def test_engines_with_no_common_transport_are_told_so_without_retries(make_engine, decode, transport):
    other = make_engine(transport="tcp" if transport == "shm" else "shm")
    cache = decode.allocate(LAYOUT, 1)
    for start in (
        lambda: decode.link(other.address, timeout=5 * PATIENCE),
        lambda: decode.pull(other.address, "pulled", cache, [0]),
        lambda: decode.push(other.address, "pushed", cache, [0]),
    ):
        outcome = outcome_of(start())
        assert outcome.status is Status.INCOMPATIBLE
        assert all(word in outcome.reason for word in ("shm", "tcp", other.address))
    assert links(decode, other) == [0, 0]


@pytest.mark.parametrize("auto_dials", [True, False])
def test_auto_takes_the_transport_that_its_peer_has(make_engine, prefill, transport, auto_dials):
    auto = make_engine()
    Transfer(*((prefill, auto) if auto_dials else (auto, prefill))).finish()
    assert auto.stats()["transports"] == {prefill.address: transport}


@pytest.mark.slow
def test_heartbeats_keep_an_idle_link_and_their_absence_ends_one(make_engine, transport, caplog):
    lease = 0.5
    decode, idle, silent = (make_engine(transport=transport, lease=lease) for _ in range(3))
    cache = decode.allocate(LAYOUT, 2)
    # This link carries only heartbeats. Its loss would end the pull.
    idle.offer("later", idle.allocate(LAYOUT, 1), [0], keep=True)
    on_idle_link = decode.pull(idle.address, "later", cache, [0], ready=False)
    eventually(lambda: links(decode) == [1])
    with contextlib.closing(Proxy(silent.address)) as proxy:
        require_ok(decode.link(proxy.address, timeout=PATIENCE))
        proxy.stall_at(messages.Beat)
        eventually(lambda: links(decode, silent, idle) == [1, 0, 1])
    assert "the peer was silent for" in caplog.text
    assert on_idle_link.outcome is None


@pytest.mark.parametrize("restarted_end", ["listener", "dialer"])
def test_a_restarted_peer_inherits_nothing(make_engine, decode, transport, restarted_end):
    with vacant_address() as address:
        first = make_engine(listen=address, transport=transport)
        if restarted_end == "dialer":
            require_ok(first.link(decode.address, timeout=PATIENCE))
        Transfer(first, decode).finish()
        unmatched = decode.pull(address, "unmatched", decode.allocate(LAYOUT, 1), [0])
        first.close()
        second = make_engine(listen=address, transport=transport)
    offer = second.offer("unmatched", second.allocate(LAYOUT, 1), [0])
    assert outcome_of(unmatched).status is Status.PEER_LOST
    # Both incarnations number their caches alike, so a stale mapping would give the old bytes.
    Transfer(second, decode).finish()
    assert (offer.outcome, links(decode, second)) == (None, [1, 1])


def test_a_restarted_peer_that_links_is_used_before_the_old_link_is_missed(make_engine, decode, transport):
    """The proxy keeps the old control connection open, as a host that lost power would."""
    with vacant_address() as address, contextlib.closing(Proxy(decode.address)) as proxy:
        first = make_engine(listen=address, transport=transport)
        require_ok(first.link(proxy.address, timeout=PATIENCE))
        proxy.stall_at(messages.Goodbye)
        first.close()
        proxy.await_stall()
        second = make_engine(listen=address, transport=transport)
        require_ok(second.link(decode.address, timeout=PATIENCE))
        Transfer(second, decode).finish()
    eventually(lambda: links(decode, second) == [1, 1])


def _at_once(one, other):
    barrier, operations = threading.Barrier(2), []

    def link(engine, peer):
        barrier.wait()
        operations.append(engine.link(peer.address, timeout=PATIENCE))

    thread = threading.Thread(target=link, args=(one, other))
    thread.start()
    link(other, one)
    thread.join()
    return operations
