"""Processes of a user who is not root, and of two such users."""

import os

import pytest

from fsmkv import Error, Status
from support import sharing, shortages
from support.nodes import Node
from support.pairs import Pair, ends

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
        process_of(ONE).run(sharing.register, daemon.name)
    assert daemon.worker().slot == 0
    assert daemon.slots == {0: os.getpid()}
