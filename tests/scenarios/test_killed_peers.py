"""A peer dies or restarts. Leases and timeouts are too long to help, so only noticing the death can."""

import functools
import os
import signal

import pytest

from fsmkv import Status
from fsmkv.entities import messages
from support import resident
from support.contents import eventually
from support.marks import every_route, every_route_and_some_pushes, pull_only
from support.pairs import RECEIVED, SENT, Pair, ends, succeed


@every_route_and_some_pushes
def test_killing_the_source_mid_copy_fails_the_receiver_which_goes_on_working(pair, new_node):
    _, receiving = pair.paused_mid_copy("doomed")
    pair.prefill.kill()
    pair.resume_decode()
    assert ends(receiving, Status.PEER_LOST, naming=pair.prefill.address).nbytes == 0
    pair.target.blank()
    Pair(new_node(), pair.decode, pair.way).assert_works("doomed")
    assert pair.target.is_blank_outside()


def kill(pid, *_):
    os.kill(pid, signal.SIGKILL)


@every_route
@pull_only
def test_killing_the_source_under_a_running_copy_fails_the_receiver(pair):
    _, receiving = pair.interrupted_mid_copy("doomed", functools.partial(kill, pair.prefill.pid))
    pair.prefill.kill()
    ends(receiving, Status.PEER_LOST, naming=pair.prefill.address)
    pair.target.blank()
    pair.decode.await_links(0)
    assert pair.target.is_blank_outside()


@every_route_and_some_pushes
def test_killing_the_receiver_mid_copy_frees_the_source_which_goes_on_working(pair, new_node):
    sending, _ = pair.paused_mid_copy("doomed")
    pair.decode.kill()
    ends(sending, Status.PEER_LOST, naming=pair.decode.address)
    pair.source.close()
    Pair(pair.prefill, new_node(), pair.way).assert_works("doomed")


@pytest.mark.slow
@pull_only
@pytest.mark.parametrize("victim", ["prefill", "decode"])
@pytest.mark.parametrize("held", [messages.Grant, messages.Confirm], ids=lambda held: held.__name__)
def test_a_death_between_two_messages_fails_the_survivor(new_proxied_pair, victim, held):
    pair, proxy = new_proxied_pair()
    proxy.stall_at(held)
    sending, receiving = pair.send("doomed"), pair.receive("doomed")
    proxy.await_stall()
    getattr(pair, victim).kill()
    proxy.cut()
    ends(receiving if victim == "prefill" else sending, Status.PEER_LOST)


@pull_only
def test_a_source_that_dies_between_layers_never_gives_a_success(pair):
    sending, receiving = pair.send("half", ready=False), pair.receive("half")
    sending.ready(layers=2)
    eventually(lambda: not pair.target.is_blank_outside())
    pair.prefill.kill()
    ends(receiving, Status.PEER_LOST)


@pytest.mark.slow
def test_a_dead_sources_pulls_all_fail_whether_matched_or_not(new_node):
    pair = Pair(new_node(), new_node())
    _, matched = pair.matched("matched")
    unmatched = [pair.receive(f"early-{number}", []) for number in range(300)]
    pair.prefill.kill()
    assert {outcome.status for outcome in pair.decode.outcomes_of([matched, *unmatched])} == {
        Status.PEER_LOST
    }


@pytest.mark.slow
def test_a_dead_destinations_pushes_all_fail_though_it_never_expected_them(new_node):
    pair = Pair(new_node(), new_node(), "push")
    pair.link()
    pushes = [pair.send(f"unexpected-{number}") for number in range(300)]
    pair.decode.kill()
    assert {outcome.status for outcome in pair.prefill.outcomes_of(pushes)} == {Status.PEER_LOST}


def test_a_readers_death_leaves_alone_what_it_had_not_asked_for_and_what_is_kept(new_node):
    pair = Pair(new_node(), new_node())
    unasked = pair.send("unasked")
    kept, _ = pair.matched("kept", keep=True)
    pair.receive("not offered yet", [1])
    eventually(lambda: pair.prefill.records()["readers"] == 2)
    pair.decode.kill()
    pair.prefill.await_links(0)

    heir = Pair(pair.prefill, new_node())
    for key in ("unasked", "kept"):
        heir.target.blank()
        succeed(heir.receive(key))
        assert heir.target.digest(RECEIVED) == pair.source.digest(SENT)
    heir.assert_works("not offered yet")
    succeed(unasked)
    kept.cancel()
    ends(kept, Status.CANCELLED)


@pull_only
def test_one_peers_death_does_not_touch_transfers_with_another(pair, new_node):
    healthy = Pair(new_node(), pair.decode, pair.way)
    _, doomed = pair.matched("doomed")
    sending, receiving = healthy.matched("healthy")
    pair.prefill.kill()
    ends(doomed, Status.PEER_LOST)
    receiving.ready()
    succeed(sending, receiving)
    assert healthy.has_arrived()


@pull_only
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_forked_child_does_not_hide_its_parents_death(pair, victim):
    sending, receiving = pair.matched("doomed")
    getattr(pair, victim).run(resident.fork_a_bystander)
    getattr(pair, victim).kill()
    ends(receiving if victim == "prefill" else sending, Status.PEER_LOST)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "shm-registered", "tcp"])
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_peer_restarted_at_its_address_is_a_stranger(new_node, reserved_address, way, victim):
    survivor = new_node()

    def restart():
        # Forked alike, each life has the same cache numbers and memory addresses, with other contents.
        reborn = new_node(listen=reserved_address)
        return Pair(reborn, survivor, way) if victim == "prefill" else Pair(survivor, reborn, way)

    pair = restart()
    for life in range(2):
        succeed(pair.send("first"), pair.receive("first"))
        assert pair.has_arrived()
        sending, receiving = pair.matched(f"second-{life}")
        getattr(pair, victim).kill()
        pair = restart()
        ends(receiving if victim == "prefill" else sending, Status.PEER_LOST)
    pair.assert_works("second-1")
    assert survivor.stats()["links"] == 1


@every_route
def test_a_restart_that_the_receiver_slept_through_does_not_mix_the_two_lives(new_node, reserved_address):
    pair = Pair(new_node(listen=reserved_address), new_node())
    _, receiving = pair.paused_mid_copy("same key")
    pair.prefill.kill()
    reborn = new_node(listen=reserved_address)
    source = reborn.source(seed=2)
    sending = reborn.offer("same key", source, SENT)
    pair.resume_decode()
    ends(receiving, Status.PEER_LOST)

    target = pair.decode.target()
    succeed(pair.decode.pull(reserved_address, "same key", target, RECEIVED), sending)
    assert target.digest(RECEIVED) == source.digest(SENT)


def test_a_transfer_begun_while_its_peer_restarts_waits_for_it(new_node, reserved_address, way):
    survivor = new_node()
    survivor.patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 60)
    if way == "pull":
        target = survivor.target()
        early = survivor.pull(reserved_address, "early", target, RECEIVED)
        source = new_node(listen=reserved_address).source()
        late = source.node.offer("early", source, SENT)
    else:
        source = survivor.source()
        early = survivor.push(reserved_address, "early", source, SENT)
        target = new_node(listen=reserved_address).target()
        late = target.node.expect("early", target, RECEIVED)
    succeed(early, late)
    assert target.digest(RECEIVED) == source.digest(SENT)


def test_transfers_with_a_peer_that_stays_dead_fail_long_before_their_timeouts(new_node, reserved_address):
    node = new_node()
    node.patch("fsmkv.entities.limits.TRANSFER_REDIAL_SECONDS", 0.2)
    pull = node.pull(reserved_address, "pulled", node.target(), RECEIVED)
    push = node.push(reserved_address, "pushed", node.source(), SENT)
    for operation in (pull, push):
        ends(operation, Status.PEER_LOST, naming=[reserved_address, "refused"])
