"""The cores under random calls, delays, late events and faults. `World` and `Callers` hold the checks."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsmkv.entities.effects import Wake
from fsmkv.entities.messages import Confirm, Confirmed
from fsmkv.handlers import dispatch, endings
from fsmkv.handlers.turn import Turn
from fsmkv.layout.extent import Extent
from fsmkv.machines.copy import COPY
from fsmkv.machines.link import CLIENT_LINK, SERVER_LINK
from fsmkv.machines.link_request import LINK_REQUEST
from fsmkv.machines.offer import OFFER, OfferState
from fsmkv.machines.pull import PULL, PullState, PullTrigger
from support.callers import Callers
from support.world import World

TABLES = (CLIENT_LINK, SERVER_LINK, LINK_REQUEST, OFFER, PULL, COPY)


def run(choose, steps):
    callers = Callers(World(choose, TABLES, streams=choose([False, True])))
    for _ in range(steps):
        callers.act()
    callers.finish()
    return callers


def seeded_runs():
    return [run(random.Random(seed).choice, 300) for seed in range(2000)]


def want_and_withdraw_while_a_send_lingers():
    """Too long a coincidence for chance: a key is pulled again before its finished offer has stopped."""
    callers = Callers(World(lambda options: options[0], TABLES, streams=True))
    world, source, reader = callers.world, *list(callers.world.nodes.values())[:2]

    def go_on():
        while actions := [action for action in world.pending() if not world.would_end_a_job(*action)]:
            actions[0][0](*actions[0][1:])

    callers.offer(source)
    callers.choose = lambda options: options[1] if options[0] is None and "a:1" in options else options[0]
    callers.pull(reader)
    go_on()
    callers.pull(reader)
    go_on()
    assert source.core.offers["x"].state is OfferState.STOPPING
    callers.cancel(reader)
    go_on()
    callers.finish()
    assert [outcome.status.name for outcome in reader.outcomes.values()] == ["OK", "CANCELLED"]
    assert [outcome.status.name for outcome in source.outcomes.values()] == ["OK"]
    return callers


@given(st.randoms(use_true_random=False), st.integers(0, 200))
def test_the_promises_hold_in_any_order_of_events(chance, steps):
    callers = run(chance.choice, steps)
    assert all(not node.callbacks for node in callers.world.nodes.values())


def test_seeded_runs_take_every_row_of_every_table():
    runs = seeded_runs()
    taken = set().union(
        *(callers.world.rows for callers in [*runs, want_and_withdraw_while_a_send_lingers()])
    )
    missed = [
        f"{table.name}: {trigger.name} in {state.name}"
        for table in TABLES
        for state, trigger in table.rows
        if (table.name, state, trigger) not in taken
    ]
    assert missed == []
    assert sum(callers.successes for callers in runs) > 500


def _without(effect_type):
    emit = Turn.emit
    return lambda turn, effect: None if isinstance(effect, effect_type) else emit(turn, effect)


def _confirm_anything(turn, link, confirm):
    turn.tell(link, Confirmed(confirm.pull))


BROKEN_RULES = {
    "an ended offer still confirms": lambda patch: (
        patch.setattr(endings, "dismiss", lambda turn, reader, verdict: endings.drop(turn, reader)),
        patch.setitem(dispatch._ON_MESSAGE, Confirm, _confirm_anything),
    ),
    "a pull ends before its copy has stopped": lambda patch: patch.setitem(
        PULL.rows, (PullState.COPYING, PullTrigger.CANCEL), PullState.ENDED
    ),
    "a pull ignores what is written": lambda patch: patch.setattr(
        Extent, "usable", lambda extent: (extent.stop,) * len(extent.cache.layout.own_layers)
    ),
    "nothing wakes the core": lambda patch: patch.setattr(Turn, "emit", _without(Wake)),
}


@pytest.mark.parametrize("break_rule", BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_the_checks_notice_a_broken_rule(monkeypatch, break_rule):
    break_rule(monkeypatch)
    with pytest.raises(AssertionError):
        seeded_runs()
