"""One outcome for the ranks of a server, on the simulator, whose clock makes every wait exact."""

import asyncio

import pytest

from fsmkv import Error, Status, Transceiver
from fsmkv.entities import limits
from fsmkv.testing import Simulation
from fsmkv.trace import replay
from support.contents import eventually
from support.resident import progress_held_up
from support.servers import Rank, addresses, server, transceivers

LEASE = 30.0
SILENCE = LEASE + limits.SILENCE_BEYOND_A_LEASE_SECONDS


class Scene:
    """One source, which keeps what it offers, and three ranks that pull from it."""

    def __init__(self, simulation):
        self.simulation = simulation
        (self.source,) = server(simulation.engine, kv_heads=3)
        self.ranks = server(simulation.engine, tp=3, kv_heads=3)
        self.groups = transceivers(self.ranks)
        simulation.run(0.01)

    def offer(self, key="k"):
        return self.source.write().engine.offer(*self.source.arguments(key), end=40, aux=b"aux", keep=True)

    def pull(self, *ranks, key="k", **options):
        arguments = Rank.arguments if key == "k" else Rank.apart
        return [
            self.groups[n].pull(self.source.address, *arguments(self.ranks[n], key), **options) for n in ranks
        ]

    def heard(self, *ranks, after=0.1):
        self.simulation.run(after)
        return [
            [(outcome.key, outcome.status) for outcome in self.groups[n].poll()] for n in ranks or (0, 1, 2)
        ]


@pytest.fixture
def scene():
    with Simulation() as simulation:
        yield Scene(simulation)


def test_no_rank_succeeds_until_all_have(scene):
    scene.offer()
    early = scene.pull(0, 2)
    assert scene.heard() == [[], [], []]
    assert [pull.state for pull in early] == ["VOTED"] * 2
    scene.pull(1)
    assert scene.heard() == [[("k", Status.OK)]] * 3
    assert all(rank.is_filled() for rank in scene.ranks)
    assert [(pull.outcome.aux, pull.outcome.end, pull.state) for pull in early] == [(b"aux", 40, "ENDED")] * 2
    assert [rank.engine.poll() for rank in scene.ranks] == [[], [], []]


def test_f18_ranks_out_of_step_hear_the_same_order(scene):
    for rank, keys in enumerate(["abc", "cab", "bca"]):
        for key in keys:
            scene.offer(key) if rank == 0 else None
            scene.pull(rank, key=key)
            scene.simulation.run(0.1)
    first = scene.groups[0].poll()
    assert [outcome.key for outcome in first] == ["b", "c", "a"]
    for group in scene.groups[1:]:
        assert [group.poll(at_most=1)[0].key for _ in first] == ["b", "c", "a"]


@pytest.mark.parametrize("stuck", [0, 1])
def test_f17_a_rank_whose_shard_never_comes_fails_all(scene, stuck):
    scene.offer()
    others = scene.pull(*{0, 1, 2} - {stuck}, timeout=50)
    scene.groups[stuck].pull(scene.simulation.engine().address, *scene.ranks[stuck].arguments(), timeout=5)
    assert scene.heard(after=4) == [[], [], []]
    assert scene.heard(after=2) == [[("k", Status.TIMEOUT)]] * 3
    assert all(f"at rank {stuck} of its group" in pull.outcome.reason for pull in others)
    assert [(pull.outcome.aux, pull.outcome.nbytes) for pull in others] == [(b"", 0)] * 2


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_calls_fails_the_request_and_hears_of_it_and_the_group_goes_on(scene, absent):
    scene.offer()
    pulls = scene.pull(*{0, 1, 2} - {absent}, timeout=5)
    assert scene.heard(after=6) == [[("k", Status.TIMEOUT)]] * 3
    assert f"rank {absent} had not finished, or not made the call" in pulls[0].outcome.reason
    scene.pull(0, 1, 2)
    assert scene.heard() == [[("k", Status.OK)]] * 3


def test_a_late_call_takes_the_outcome_that_waits_for_it_in_its_place(scene):
    scene.offer(), scene.offer("next")
    scene.pull(0, 1, timeout=5)
    scene.simulation.run(6)
    scene.pull(0, 1, 2, key="next")
    scene.simulation.run(1)
    (late,) = scene.pull(2)
    assert late.outcome.status is Status.TIMEOUT
    assert scene.heard(after=100) == [[("k", Status.TIMEOUT), ("next", Status.OK)]] * 3
    assert [rank.engine.stats()["open"] for rank in scene.ranks] == [0, 0, 0]


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_makes_its_transceiver_late_misses_nothing(late):
    with Simulation() as simulation:
        ranks = server(simulation.engine, tp=2)
        early = Transceiver(ranks[1 - late].engine, addresses(ranks))
        failed = early.offer(*ranks[1 - late].arguments(), timeout=1).wait()
        simulation.run(1)
        (heard,) = Transceiver(ranks[late].engine, addresses(ranks)).poll()
        assert (heard.key, heard.kind, heard.status) == ("k", "offer", failed.status)


@pytest.mark.parametrize("has_finished", [False, True])
def test_one_ranks_cancel_ends_it_for_all_at_once(scene, has_finished):
    scene.offer()
    (pull,) = scene.pull(2, ready=has_finished)
    scene.pull(0, 1, ready=False)
    scene.simulation.run(0.1)
    pull.cancel()
    assert scene.heard() == [[("k", Status.CANCELLED)]] * 3


@pytest.mark.parametrize(
    ("blow", "status"),
    [
        (lambda scene, pull: pull.cancel(), Status.CANCELLED),
        (lambda scene, pull: scene.simulation.run(5), Status.CANCELLED),
        (lambda scene, pull: scene.simulation.crash(scene.ranks[2].engine), Status.PEER_LOST),
    ],
)
def test_a_failure_frees_a_source_that_waits_for_a_rank_that_will_not_come(scene, blow, status):
    offer = scene.source.engine.offer(*scene.source.arguments())
    pull, _ = scene.pull(0, 1, timeout=5)
    scene.simulation.run(0.5)
    blow(scene, pull)
    assert offer.wait(0.5).status is status


def test_one_ranks_decline_or_refusal_ends_it_for_all(scene):
    scene.offer()
    scene.pull(0, 2)
    scene.groups[2].offer(*scene.ranks[2].apart("mine"))
    scene.groups[0].offer(*scene.ranks[0].apart("mine"))
    scene.simulation.run(0.1)
    scene.groups[1].decline(scene.source.address, "k")
    assert scene.heard() == [[("k", Status.DECLINED)]] * 3
    scene.groups[1].refuse("mine")
    assert scene.heard() == [[("mine", Status.DECLINED)]] * 3
    for group in scene.groups:
        group.decline(scene.source.address, "wanted by none")
    assert scene.heard() == [[], [], []]


@pytest.mark.parametrize("is_early", [False, True])
def test_a_decline_by_every_rank_ends_one_offer_and_not_the_next(scene, is_early):
    def offer():
        return scene.source.engine.offer(*scene.source.arguments())

    first = None if is_early else offer()
    for group in scene.groups:
        group.decline(scene.source.address, "k")
    scene.simulation.run(0.1)
    assert (first or offer()).wait().status is Status.DECLINED
    retry = offer()
    scene.pull(0, 1, 2)
    assert retry.wait().ok


def test_a_rank_that_missed_a_declined_offer_does_not_spoil_the_retry(scene):
    scene.source.engine.decline(addresses(scene.ranks), "k")
    scene.simulation.run(0.1)
    scene.groups[0].offer(*scene.ranks[0].arguments())
    assert scene.heard() == [[("k", Status.DECLINED)]] * 3
    for group, rank in zip(scene.groups, scene.ranks, strict=True):
        group.offer(*rank.arguments())
    assert scene.source.engine.pull(addresses(scene.ranks), *scene.source.arguments()).wait().ok


def test_a_rank_that_missed_an_expect_does_not_spoil_the_retry(scene):
    def push():
        return scene.source.engine.push(addresses(scene.ranks), *scene.source.arguments(), end=40)

    push()
    expect = scene.groups[0].expect(*scene.ranks[0].arguments(), ready=False)
    scene.simulation.run(0.1)
    expect.cancel()
    assert scene.heard() == [[("k", Status.CANCELLED)]] * 3
    for group, rank in zip(scene.groups, scene.ranks, strict=True):
        group.expect(*rank.arguments())
    scene.simulation.run(0.1)
    assert push().wait().ok
    assert scene.heard() == [[("k", Status.OK)]] * 3


@pytest.mark.parametrize(("leaver", "left"), [(0, 1), (1, 0)])
def test_an_unlink_waits_for_the_groups_requests(scene, leaver, left):
    scene.pull(0, 1, 2)
    unlink = scene.ranks[leaver].engine.unlink(scene.ranks[left].address)
    assert unlink.wait(5) is None
    scene.offer()
    assert scene.heard() == [[("k", Status.OK)]] * 3
    assert unlink.outcome.ok


def test_an_outcome_keeps_its_place_when_its_waiter_gives_up(scene):
    async def give_up(operation):
        waiter = asyncio.ensure_future(operation)
        await asyncio.sleep(0)
        for key in "ab":
            scene.offer(key)
            scene.simulation.run(0.1)
        waiter.cancel()
        await asyncio.gather(waiter, return_exceptions=True)

    scene.pull(0, 1, 2, key="b")
    asyncio.run(give_up(scene.pull(0, 1, 2, key="a")[1]))
    assert scene.heard() == [[("a", Status.OK), ("b", Status.OK)]] * 3


def test_a_paused_rank_delays_the_outcome_as_it_may_still_write(scene):
    pulls = scene.pull(0, 1, 2, timeout=2)
    scene.simulation.pause(scene.ranks[1].engine, 10)
    assert scene.heard(0, 2, after=9) == [[], []]
    with pytest.raises(Error, match="in use"):
        scene.ranks[0].cache.close()
    with pytest.raises(Error, match="its group has not decided"):
        scene.groups[0].pull(scene.source.address, *scene.ranks[0].apart("k"))
    assert scene.heard(after=2) == [[("k", Status.TIMEOUT)]] * 3
    assert all(pull.outcome.seconds > 9 for pull in pulls)


def test_a_rank_that_is_silent_too_long_fails_it_alike_everywhere_and_then_rejoins(scene):
    scene.pull(0, 1, 2, timeout=2)
    scene.simulation.pause(scene.ranks[1].engine, 2 * SILENCE)
    assert scene.heard(after=2 * SILENCE + 1) == [[("k", Status.PEER_LOST)]] * 3
    scene.offer()
    scene.pull(0, 1, 2)
    assert scene.heard() == [[("k", Status.OK)]] * 3


@pytest.mark.parametrize("dead", [0, 1])
def test_a_death_fails_what_is_open_and_what_follows_and_says_whose(scene, dead):
    living = sorted({0, 1, 2} - {dead})
    pulls = scene.pull(*living)
    scene.simulation.crash(scene.ranks[dead].engine)
    assert scene.heard(*living) == [[("k", Status.PEER_LOST)]] * 2
    scene.offer("later")
    pulls += scene.pull(*living, key="later")
    assert scene.heard(*living, after=4) == [[("later", Status.PEER_LOST)]] * 2
    blame = f"rank {dead} of its group ({scene.ranks[dead].address}) was lost"
    assert all(blame in pull.outcome.reason for pull in pulls)


def test_a_copy_and_a_group_of_one_and_a_second_group_on_the_same_engine(scene):
    rank = scene.ranks[0]
    alone = Transceiver(rank.engine, [rank.address])
    assert (alone.rank, alone.ranks) == (0, (rank.address,))
    alone.copy("k", rank.cache, [0], rank.cache, [1])
    assert scene.heard() == [[], [], []]
    assert [(outcome.kind, outcome.ok) for outcome in alone.poll()] == [("copy", True)]


def test_closing_waits_for_the_verdict_and_then_cancels(scene):
    scene.offer(), scene.offer("unfinished")
    pulls = scene.pull(0, 1, 2) + scene.pull(1, key="unfinished")
    scene.ranks[1].engine.close(timeout=5)
    assert [pull.wait().status for pull in pulls] == [Status.OK] * 3 + [Status.CANCELLED]


def test_a_rank_that_never_polls_is_dropped_at_the_limit(monkeypatch, scene):
    monkeypatch.setattr(limits, "MAX_GROUP_REQUESTS", 2)
    monkeypatch.setattr("fsmkv.testing.invariants._require_a_true_accusation", lambda *_: None)
    heard = []
    for key in "abc":
        scene.pull(0, 1, key=key, timeout=1)
        heard += scene.heard(0, 1, after=2)[0]
    assert heard == [("a", Status.TIMEOUT), ("b", Status.TIMEOUT), ("c", Status.PEER_LOST)]


def test_a_groups_run_replays_with_its_verdicts(scene, tmp_path):
    scene.offer()
    scene.pull(0, 1, timeout=1)
    scene.heard(after=2)
    scene.simulation.write_traces(tmp_path)
    result = replay(tmp_path, key="k")
    pulls = [story for story in result.stories if story.kind == "pull"]
    assert (result.ok, [story.status for story in pulls]) == (True, ["TIMEOUT"] * 3)
    assert [story.states[-1].state for story in pulls if story.states] == ["VOTED"] * 2


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        (lambda own: own, "must be a list"),
        (lambda own: {own}, "same order everywhere"),
        (lambda own: [], "lists no address"),
        (lambda own: ["other:1"], "this engine's own address"),
        (lambda own: [own, "other:1", "other:1"], "other:1 twice"),
        (lambda own: [own, 7], "host:port"),
        (lambda own: [own, *(f"other:{n + 1}" for n in range(limits.MAX_GROUP_RANKS))], "the limit is 4,096"),
    ],
)
def test_a_bad_list_is_a_mistake(scene, ranks, words):
    with pytest.raises(Error, match=words):
        Transceiver(scene.source.engine, ranks(scene.source.address))


def test_it_needs_an_open_engine(scene):
    with pytest.raises(Error, match="must be an Engine"):
        Transceiver(scene.groups[0], addresses(scene.ranks))
    scene.source.engine.close()
    with pytest.raises(Error, match="closed"):
        Transceiver(scene.source.engine, [scene.source.address])


def test_a_late_call_has_its_outcome_as_soon_as_a_poll_has_given_it(make_engine):
    ranks = server(make_engine, tp=2)
    late, early = transceivers(ranks)
    early.offer(*ranks[1].arguments()).cancel()
    eventually(lambda: ranks[0].engine.stats()["uncollected"])
    with progress_held_up(ranks[0].engine):
        operation = late.offer(*ranks[0].arguments())
        (outcome,) = late.poll()
    assert (operation.outcome, late.poll()) == (outcome, [])
    assert (outcome.status, ranks[0].engine.stats()["open"]) == (Status.CANCELLED, 0)
