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
        self._triggers = triggers = type(rows[0][0])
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
        self.exits: dict[State, dict[Trigger, State]] = {state: {} for state in states}
        for trigger_name, event in self.machine.events.items():
            for source_name, (row,) in event.transitions.items():
                self.exits[states[source_name]][triggers[trigger_name]] = states[str(row.dest)]

    @property
    def rows(self) -> dict[tuple[State, Trigger], State]:
        """In the order in which their triggers were listed."""
        return {
            (state, trigger): exits[trigger]
            for trigger in (self._triggers[name] for name in self.machine.events)
            for state, exits in self.exits.items()
            if trigger in exits
        }

    def next(self, state: State, trigger: Trigger, entity: int) -> State:
        try:
            return self.exits[state][trigger]
        except KeyError:
            problem = f"{self.name} {entity} has no row for {trigger.name} in state {state.name}"
            raise MissingRowError(problem) from None
