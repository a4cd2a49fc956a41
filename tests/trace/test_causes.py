"""Whose `ready()` a story blames, and what it makes of stalls. `scenarios/` has real ones."""

import attrs
import pytest

from fsmkv.entities import effects, events, messages
from fsmkv.testing import Simulation
from fsmkv.trace import Process, Stall, Stay, Story, Wait, replay
from fsmkv.trace.causes import Causes
from fsmkv.trace.format import Entry, Header, OpenLink
from fsmkv.trace.stalls import MAX_STALLS, StallFinder
from fsmkv.trace.story import BEFORE_THE_TRACE
from support.contents import LAYOUT


@pytest.mark.parametrize("ending", ["ready", "timeout", "none"])
@pytest.mark.parametrize("late", [0, 1, 2])
def test_the_side_whose_ready_was_late_is_named(tmp_path, late, ending):
    with Simulation(seed=1) as simulation:
        *sources, receiver = engines = [simulation.engine() for _ in range(3)]
        caches = [it.allocate(attrs.evolve(LAYOUT, tp=2, tp_rank=rank), 1) for rank, it in enumerate(sources)]
        operations = [
            it.offer("k", cache, [0], ready=False) for it, cache in zip(sources, caches, strict=True)
        ]
        addresses, target = [each.address for each in sources], receiver.allocate(LAYOUT, 1)
        operations.append(receiver.pull(addresses, "k", target, [0], ready=False, timeout=5))
        for place, operation in enumerate(operations):
            operation.ready(**({"layers": 1} if place == late else {}))
        simulation.run(10 if ending == "timeout" else 3)
        if ending == "ready":
            operations[late].ready()
            assert operations[-1].wait().ok
        simulation.write_traces(tmp_path)
    result = replay(tmp_path, key="k")
    names = {process.address: process.name for process in result.processes}
    (pull,) = (story for story in result.stories if story.kind == "pull")
    (cause,) = Causes(result.processes).of([pull])
    whose = "its own caller" if engines[late] is receiver else names[engines[late].address]
    assert cause.endswith(f" s for {whose}'s ready().")
    assert len(result.attempts) == 1


@pytest.mark.parametrize("is_offered", [True, False])
def test_a_late_offer_is_named_beside_a_late_ready(tmp_path, is_offered):
    with Simulation(seed=1) as simulation:
        source, receiver = simulation.engine(), simulation.engine()
        pull = receiver.pull(source.address, "k", receiver.allocate(LAYOUT, 1), [0], timeout=9)
        simulation.run(5)
        if is_offered:
            offer = source.offer("k", source.allocate(LAYOUT, 1), [0], ready=False)
            simulation.run(2)
            offer.ready()
        pull.wait()
        simulation.write_traces(tmp_path)
    result = replay(tmp_path, key="k")
    watched = [attrs.evolve(each, is_watched=True) for each in result.processes]
    *waits, verdict = Causes(watched).of([story for story in result.stories if story.kind != "pull"])
    calls = [each.partition(" s for its own caller's ")[2] for each in waits]
    assert calls == (["offer().", "ready()."] if is_offered else ["offer()."])
    assert "ran normally" in verdict


PEER = events.Peer("prefill", "prefill:1", 30.0, "tcp")
PING = events.Tick(), [effects.SendMessage(1, messages.Ping())]
BEAT = events.Received(1, messages.Beat()), []


def stalls_in(timeline):
    links = (OpenLink(1, "client link", "linked", PEER.address, PEER),)
    finder = StallFinder(
        Header(core="", incarnation="", address="", settings=None, time=0, wall_time=0, links=links)
    )
    for time, (event, caused) in timeline:
        finder.see(Entry(0, time, event, [], caused))
    return [(each.kind, each.began_at, each.seconds) for each in finder.finish()]


def test_a_freeze_within_a_held_gil_is_told_apart():
    stalled = events.Stalled(seconds=6, frozen_after=1, frozen_for=2), []
    assert stalls_in([(10, stalled)]) == [("python", 4, 1), ("frozen", 5, 2), ("python", 7, 3)]


def test_a_peer_is_silent_from_the_first_ping_that_it_leaves_unanswered():
    assert stalls_in([(1, PING), (1.1, BEAT), (2, PING), (3, PING), (5, BEAT)]) == [("silent", 2, 3)]
    assert stalls_in([(1, PING), (2, PING)]) == [("silent", 1, 1)]


def test_an_engines_own_stall_is_not_held_against_its_peer():
    assert stalls_in([(1, PING), (4, (events.Stalled(3), [])), (4, BEAT)]) == [("python", 1, 3)]


def process(name, *stalls):
    return Process(name, f"{name}:1", name, (), 1, 0, None, 0.0, is_watched=True, stalls=stalls)


def test_a_story_has_only_the_stalls_of_its_own_processes_and_time():
    pull = Story("decode", "decode", "pull", "k", 10, "prefill:1", ended_at=20)
    decode = process(
        "decode", Stall("silent", 12, 2, "prefill:1", "prefill"), Stall("silent", 12, 2, "x:1", "x")
    )
    prefill = process("prefill", Stall("python", 1, 2), Stall("frozen", 11, 3), Stall("python", 21, 2))
    (cause,) = Causes([decode, prefill, process("other", Stall("frozen", 11, 3))]).of([pull])
    assert cause.startswith("prefill was frozen for 3.00 s from 1970-01-01 00:00:11.000 UTC")
    (cause,) = Causes([decode]).of([pull])
    assert cause.startswith("prefill:1 did not answer decode for at least 2.00 s")


@pytest.mark.parametrize(
    ("trigger", "stalls", "is_cleared"),
    [("OFFER", MAX_STALLS - 1, True), ("OFFER", MAX_STALLS, False), (BEFORE_THE_TRACE, 0, False)],
)
def test_no_process_ran_normally_if_its_stalls_may_be_lost(trigger, stalls, is_cleared):
    offer = Story("prefill", "prefill", "offer", "k", 10, ended_at=20)
    offer.states, offer.waits = [Stay("WRITING", trigger, 10, 10)], [Wait("prefill", seconds=10)]
    causes = Causes([process("prefill", *[Stall("python", 100, 60)] * stalls)]).of([offer])
    assert ("ran normally" in causes[-1]) == is_cleared
