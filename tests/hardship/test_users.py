"""Processes of a user who is not root, and of two such users."""

import contextlib
import os

import pytest

from fsmkv import Error, Status
from support import daemons, shortages
from support.nodes import Node
from support.pairs import Pair, ends
from support.proxy import Proxy

ONE, ANOTHER = 65534, 65533


@pytest.fixture
def process_of(other_users, new_child):
    def make(user, route="shm"):
        node = new_child(Node, route)
        node.run(shortages.become, user)
        return node

    return make


@pytest.mark.parametrize("route", ["shm", "shm-registered", "tcp"])
def test_one_users_engines_take_every_route(process_of, route):
    pair = Pair(process_of(ONE, route).start(), process_of(ONE, route).start())
    pair.assert_works()
    pair.decode.audit()
    pair.prefill.audit()


@pytest.mark.parametrize("users", [(ONE, ANOTHER), (0, ONE), (ONE, 0)])
def test_two_users_share_no_memory_and_are_left_with_tcp(process_of, users):
    pair = Pair(*(process_of(user).start(transport="auto", secret=False) for user in users))
    pair.assert_works()
    assert list(pair.decode.stats()["transports"].values()) == ["tcp"]
    assert pair.decode.holdings().segments == pair.prefill.holdings().segments == 1


def test_two_users_who_insist_on_shm_are_told_why_not(process_of):
    pair = Pair(*(process_of(user).start(secret=False) for user in (ONE, ANOTHER)))
    ends(pair.receive("key"), Status.INCOMPATIBLE, naming="one user")


def test_a_trace_in_anothers_folder_is_refused_and_nothing_is_held(process_of, tmp_path):
    node = process_of(ONE)
    before = node.holdings()
    with pytest.raises(Error, match=r"trace\.jsonl' cannot be written.*Permission denied"):
        node.start(record=tmp_path / "trace.jsonl")
    assert node.holdings() == before


def test_anothers_daemon_is_out_of_reach(process_of, daemon):
    with pytest.raises(Error, match=f"refused the shared memory {daemon.name}.*[Pp]ermission"):
        process_of(ONE).run(daemons.register, daemon.name)
    assert daemon.worker().slot == 0
    assert daemon.slots == {0: os.getpid()}


@pytest.mark.parametrize("users", [(ONE, ANOTHER), (0, ONE), (ONE, 0)])
@pytest.mark.parametrize("way", ["pull", "push"])
@pytest.mark.parametrize("is_relayed", [False, True])
def test_with_no_secret_another_user_is_denied(process_of, users, way, is_relayed):
    guarded, stranger = process_of(users[0], "tcp").start(), process_of(users[1], "tcp").start(secret=False)
    with contextlib.closing(Proxy(guarded.address)) as relay:
        via = relay.address if is_relayed else None
        pair = Pair(*((guarded, stranger) if way == "pull" else (stranger, guarded)), way, via=via)
        sending, receiving = pair.send("key", aux=b"private"), pair.receive("key")
        denied, untouched = (receiving, sending) if way == "pull" else (sending, receiving)
        assert ends(denied, Status.DENIED, naming="own user").nbytes == 0
    assert untouched.outcome is None
    assert pair.target.is_blank_outside()


def test_with_no_secret_its_own_user_is_served_through_a_relay_that_is_anothers(process_of):
    prefill = process_of(ONE, "tcp").start()
    with contextlib.closing(Proxy(prefill.address)) as relay:
        Pair(prefill, process_of(ONE, "tcp").start(), via=relay.address).assert_works()


def test_an_engine_may_pull_from_another_user_but_serves_nothing_on_that_link(process_of):
    guarded, stranger = process_of(ONE, "tcp").start(), process_of(ANOTHER, "tcp").start(secret=False)
    Pair(stranger, guarded).assert_works()
    back = Pair(guarded, stranger)
    offer = back.send("key")
    stranger.decline(guarded.address, "key")
    ends(back.receive("key"), Status.DENIED, naming="own user")
    assert (offer.outcome, guarded.stats()["links"]) == (None, 1)
    pushed = Pair(guarded, stranger, "push")
    for operation in pushed.send("pushed"), pushed.receive("pushed"):
        ends(operation, Status.DENIED, naming="own user")


def test_a_secret_lets_two_users_work_together(process_of):
    Pair(*(process_of(user, "tcp").start(secret="shared") for user in (ONE, ANOTHER))).assert_works()
