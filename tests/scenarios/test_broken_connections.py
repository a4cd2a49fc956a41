"""Both processes live, but what joins them loses messages, breaks, or breaks at one end only."""

import pytest

from fsmkv import Status
from fsmkv.entities import messages
from support import clock
from support.marks import pull_only, tcp_only
from support.pairs import Pair, ends, succeed

each_acknowledgement = pytest.mark.parametrize(
    "lost", [messages.Confirm, messages.Confirmed], ids=lambda lost: lost.__name__
)


def side_of(pair, node):
    return "dialer" if node is pair.dialer else "listener"


@pytest.mark.slow
@each_acknowledgement
def test_a_lost_acknowledgement_that_only_the_source_notices(new_proxied_pair, lost):
    pair, proxy = new_proxied_pair()
    with clock.stopped(pair.prefill, pair.decode):
        sending, receiving = pair.matched("unacknowledged", timeout=1.0)
        proxy.stall_at(lost)
        receiving.ready()
        proxy.await_stall()
        assert pair.has_arrived()
        proxy.cut(only=side_of(pair, pair.prefill))

        ends(sending, Status.PEER_LOST if lost is messages.Confirm else Status.OK)
    ends(receiving, Status.TIMEOUT, Status.PEER_LOST)  # on shm the Unix sockets tell it too
    pair.source.close()
    pair.target.close()
    proxy.cut()
    pair.prefill.await_links(0)
    pair.decode.await_links(0)
    pair.assert_works()


@pull_only
def test_a_lost_acknowledgement_that_only_the_receiver_notices(new_proxied_pair):
    pair, proxy = new_proxied_pair(lease=1.0)
    with clock.stopped(pair.prefill):
        sending, receiving = pair.matched("unacknowledged")
        proxy.stall_at(messages.Confirm)
        receiving.ready()
        proxy.await_stall()
        proxy.cut(only="dialer")
        ends(receiving, Status.PEER_LOST)
    ends(sending, Status.EXPIRED, Status.PEER_LOST)
    with clock.stopped(pair.prefill):
        retry = pair.send("unacknowledged", ready=False), pair.receive("unacknowledged")
        retry[1].await_state("MATCHED")
        pair.target.blank()
        retry[0].ready()
        succeed(*retry)
    assert pair.has_arrived()


@pull_only
def test_a_lost_acknowledgement_that_nobody_notices_ends_by_each_sides_own_deadline(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    with clock.stopped(pair.prefill, pair.decode):
        sending, receiving = pair.matched("unacknowledged", timeout=1.0, sending_timeout=1.5)
        proxy.stall_at(messages.Confirm)
        receiving.ready()
        proxy.await_stall()
    ends(receiving, Status.TIMEOUT)
    ends(sending, Status.TIMEOUT)
    proxy.release()
    pair.assert_works()


@tcp_only
def test_a_half_open_link_is_given_up_for_its_silence_and_made_anew(new_node, new_proxy):
    prefill, decode = new_node(), new_node(lease=1.0)
    decode.patch("fsmkv.entities.limits.SILENCE_BEYOND_A_LEASE_SECONDS", 0.5)
    proxy = new_proxy(prefill)
    pair = Pair(prefill, decode, via=proxy.address)
    with clock.stopped(decode):
        sending, receiving = pair.matched("queued")
        proxy.cut(only="listener")
        ends(sending, Status.PEER_LOST)
    ends(receiving, Status.PEER_LOST)
    with clock.stopped(decode):
        pair.assert_works()


@pytest.mark.parametrize("lost", [messages.Want, messages.Grant], ids=lambda m: m.__name__)
def test_a_cut_part_way_through_a_message_fails_only_what_was_granted(new_proxied_pair, lost):
    pair, proxy = new_proxied_pair()
    proxy.stall_at(lost)
    sending, receiving = pair.send("cut"), pair.receive("cut")
    proxy.await_stall()
    proxy.cut()
    if (pair.way, lost) == ("pull", messages.Want):
        succeed(receiving, sending)
        assert pair.has_arrived()
    else:
        ends(receiving, Status.PEER_LOST)
        ends(sending, Status.PEER_LOST)
    pair.assert_works()


@tcp_only
@pytest.mark.parametrize("what", ["cut", "cut_data_connection"])
def test_a_cut_mid_frame_fails_both_sides_and_the_retry_starts_clean(new_proxied_pair, what):
    pair, proxy = new_proxied_pair()
    sending, receiving = pair.matched("cut")
    proxy.stall_data_after(5001)
    receiving.ready()
    proxy.await_stall()
    getattr(proxy, what)()
    ends(receiving, Status.PEER_LOST)
    proxy.release()
    ends(sending, Status.PEER_LOST)
    pair.prefill.await_links(0)
    pair.decode.await_links(0)
    pair.assert_works("cut")


@pull_only
def test_a_link_cut_again_and_again_leaves_nothing_behind(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    for number in range(25):
        sending, receiving = pair.matched(f"cut-{number}")
        receiving.ready()
        proxy.cut()
        sent = ends(sending, Status.OK, Status.PEER_LOST)
        assert not ends(receiving, Status.OK, Status.PEER_LOST).ok or (sent.ok and pair.has_arrived())
        pair.target.blank()
        pair.prefill.await_links(0)
        pair.decode.await_links(0)
    pair.assert_works()


def test_the_first_transfer_leaves_a_link_that_has_gone_dead_without_a_word(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    pair.assert_works()
    gone = "prefill" if pair.way == "pull" else "decode"
    proxy.cut(only="listener")
    getattr(pair, gone).await_links(0)
    pair.assert_works()


@pytest.mark.parametrize("route", ["tcp"])
def test_a_transfer_right_after_a_data_connection_has_broken_takes_a_new_link(new_proxied_pair):
    pair, proxy = new_proxied_pair()
    pair.link()
    with clock.stopped(pair.prefill, pair.decode):  # so that the broken link lingers
        proxy.stall_data_after(1000)
        sending, receiving = pair.send("broken"), pair.receive("broken")
        proxy.await_stall()
        proxy.cut_data_connection()
        ends(receiving, Status.PEER_LOST)
        ends(sending, Status.PEER_LOST)
        proxy.release()
        pair.assert_works()
