"""A group of real processes, one of which is stuck, paused or killed."""

import pytest

import fsmkv
from fsmkv import Status
from support import resident
from support.contents import PATIENCE

_group = None  # in each rank's process


def join(engine, ranks):
    global _group
    _group = fsmkv.Transceiver(engine, ranks)


def pull(source, key, cache, **options):
    return _group.pull(source, key, cache, [0, 1], **options)


def poll(timeout=PATIENCE):
    outcomes = _group.poll(timeout)
    resident.here.reported += outcomes
    return [(outcome.key, outcome.status, outcome.reason) for outcome in outcomes]


@pytest.fixture
def scene(new_node):
    source, *ranks = (new_node() for _ in range(4))
    caches = [rank.target() for rank in ranks]
    for rank in ranks:
        rank.with_engine(join, [each.address for each in ranks])
    kept = source.offer("kept", source.source(), [0, 1], keep=True)

    def pull_on(place, key, **options):
        return ranks[place].apply(pull, source.address, key, caches[place], **options)

    for place in range(3):
        pull_on(place, "kept")
    assert [rank.run(poll)[0][1] for rank in ranks] == [Status.OK] * 3
    yield ranks, pull_on
    kept.cancel()
    kept.wait(PATIENCE)


def test_f17_one_rank_is_stuck(scene):
    ranks, pull_on = scene
    pull_on(0, "kept", timeout=0.5), pull_on(2, "kept"), pull_on(1, "kept", ready=False)
    assert [rank.run(poll)[0][:2] for rank in ranks] == [("kept", Status.TIMEOUT)] * 3


def test_a_paused_rank_blocks_no_call_and_delays_the_outcome(scene):
    ranks, pull_on = scene
    pulls = [pull_on(place, "not offered") for place in range(3)]
    ranks[1].pause()
    pulls[2].cancel()
    assert [ranks[place].run(poll, 0.1) for place in (0, 2)] == [[], []]
    ranks[1].resume()
    assert [rank.run(poll)[0][:2] for rank in ranks] == [("not offered", Status.CANCELLED)] * 3


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_fails_what_is_open_and_is_named(scene, victim):
    ranks, pull_on = scene
    for place in range(3):
        pull_on(place, "not offered")
    ranks[victim].kill()
    for rank in ranks[:victim] + ranks[victim + 1 :]:
        ((_, status, reason),) = rank.run(poll)
        assert (status, f"rank {victim} of its group" in reason) == (Status.PEER_LOST, True)
