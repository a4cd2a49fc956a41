"""What `after` holds back, with the simulator's events in place of a GPU's."""

import pytest

from fsmkv import Error, Status
from fsmkv.entities import limits
from fsmkv.testing import Simulation
from support.servers import Rank, server


@pytest.fixture
def simulation():
    with Simulation() as simulation:
        yield simulation


@pytest.fixture
def pair(simulation, transport):
    return [server(lambda: simulation.engine(transport=transport))[0] for _ in range(2)]


def test_f26_a_source_is_not_read_before_its_event(simulation, pair):
    (source, target), event = pair, simulation.event()
    offer = source.engine.offer(*source.arguments(), end=40, after=event)
    pull = target.engine.pull(source.address, *target.arguments())
    assert pull.wait(50) is None
    source.write()
    event.complete()
    assert (pull.wait().ok, offer.wait().ok, target.is_filled()) == (True, True, True)


def test_a_target_is_not_written_before_its_event(simulation, pair):
    (source, target), event = pair, simulation.event()
    source.write().engine.offer(*source.arguments(), end=40)
    pull = target.engine.pull(source.address, *target.arguments(), after=event)
    assert (pull.wait(50), target.is_blank()) == (None, True)
    event.complete()
    assert (pull.wait().ok, target.is_filled()) == (True, True)


def test_declarations_take_effect_in_order_and_mistakes_raise_at_once(simulation, pair):
    (source, target), events = pair, [simulation.event() for _ in range(2)]
    offer = source.write().engine.offer(*source.arguments(), end=40, ready=False)
    pull = target.engine.pull(source.address, *target.arguments())
    offer.ready(layers=1, after=events[0])
    offer.ready(layers=2, after=events[1])
    with pytest.raises(Error, match="already declared"):
        offer.ready(end=3, last=True)
    offer.ready(aux=b"last")
    with pytest.raises(Error, match="after the last"):
        offer.ready(after=events[0])
    events[1].complete()
    assert (pull.wait(1), target.is_blank()) == (None, True)
    events[0].complete()
    assert (pull.wait().aux, target.is_filled()) == (b"last", True)


def test_a_copy_waits_and_no_outcome_waits_for_an_event(simulation, pair):
    (source, target), event = pair, simulation.event()
    twin, spare = (Rank(source.engine, source.layout) for _ in range(2))
    copy = source.engine.copy(*source.arguments(), twin.cache, twin.blocks, end=40, after=event)
    never = simulation.event()
    cancelled = source.engine.copy(*source.arguments("other"), spare.cache, spare.blocks, after=never)
    cancelled.cancel()
    assert cancelled.wait().status is Status.CANCELLED
    assert (
        "its event did not pass"
        in source.engine.offer(*source.arguments(), after=never, timeout=1).wait().reason
    )
    assert target.engine.expect(*target.arguments(), after=never, timeout=1).wait().status is Status.TIMEOUT
    source.write()
    event.complete(), never.complete()
    assert (copy.wait().ok, twin.is_filled()) == (True, True)


def test_a_failed_event_fails_both_sides_with_its_reason(simulation, pair):
    (source, target), event = pair, simulation.event()
    operations = [source.engine.offer(*source.arguments(), after=event)]
    operations.append(target.engine.pull(source.address, *target.arguments()))
    event.complete("an illegal address")
    for outcome in (operation.wait() for operation in operations):
        assert (outcome.status, "an illegal address" in outcome.reason) == (Status.FAILED, True)


def test_held_declarations_are_limited(simulation, pair, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_READIES", 2)
    offer = pair[0].engine.offer(*pair[0].arguments(), ready=False, after=simulation.event())
    offer.ready(end=1)
    with pytest.raises(Error, match="2 ready"):
        offer.ready(end=2)
