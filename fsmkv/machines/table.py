"""A `transitions` machine, and the lookup read off it for the hot path."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Generic, TypeVar

from transitions import Machine

State = TypeVar("State", bound=StrEnum)
Trigger = TypeVar("Trigger", bound=StrEnum)

STAY = "="  # how `transitions` spells a row that leads back to its source


class MissingRowError(Exception):
    """A trigger met a state that has no row for it."""


class Table(Generic[State, Trigger]):
    """Rows are `(trigger, sources, destination)`, with no guards and no callbacks."""

    def __init__(
        self, name: str, initial: State, rows: Sequence[tuple[Trigger, Sequence[State], State | str]]
    ) -> None:
        states = type(initial)
        triggers = type(rows[0][0])
        self.name = name
        self.initial = initial
        self.machine = Machine(
            model=None,
            states=[state.name for state in states],
            initial=initial.name,
            transitions=[
                [trigger.name, [source.name for source in sources], getattr(destination, "name", STAY)]
                for trigger, sources, destination in rows
            ],
            auto_transitions=False,
        )
        self.rows: dict[tuple[State, Trigger], State] = {}
        for trigger_name, event in self.machine.events.items():
            for source_name, (row,) in event.transitions.items():
                self.rows[states[source_name], triggers[trigger_name]] = states[str(row.dest)]
        self.exits = {state: {t: to for (s, t), to in self.rows.items() if s is state} for state in states}

    def next(self, state: State, trigger: Trigger, entity: int) -> State:
        try:
            return self.rows[state, trigger]
        except KeyError:
            problem = f"{self.name} {entity} has no row for {trigger.name} in state {state.name}"
            raise MissingRowError(problem) from None
