"""What some runs did, and which rows of the tables they never took."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs

from fsmkv.entities.outcome import Outcome
from fsmkv.machines import TABLES
from fsmkv.machines.table import Table

Row = tuple[str, str, str]  # the names of a machine, a state and a trigger


@attrs.define
class Coverage:
    runs: int = 0
    outcomes: Counter[str] = attrs.Factory(Counter)  # by role and status
    rows: set[Row] = attrs.Factory(set)
    traits: Counter[str] = attrs.Factory(Counter)  # faults that struck, and unusual operations that succeeded

    @classmethod
    def sum(cls, parts: Iterable["Coverage"]) -> "Coverage":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    @property
    def transfers(self) -> int:
        """Counted once each, at the side that is written."""
        return sum(count for name, count in self.outcomes.items() if name.startswith(("receive", "copy")))

    @property
    def successes(self) -> int:
        return self.outcomes["receive OK"] + self.outcomes["copy OK"]

    def count(self, role: str, outcome: Outcome, traits: Iterable[str]) -> None:
        self.outcomes[f"{role} {outcome.status}"] += 1
        if outcome.ok:
            self.traits.update(f"successes {trait}" for trait in traits)

    def add(self, other: "Coverage") -> None:
        self.runs += other.runs
        self.outcomes += other.outcomes
        self.rows |= other.rows
        self.traits += other.traits

    def __str__(self) -> str:
        return f"{self.transfers:,} transfers ({self.successes:,} succeeded) from {self.runs:,} runs"


def rows_taken(steps: Iterable[tuple[str, int, str, str, str]]) -> set[Row]:
    taken = {(machine, source, trigger) for machine, _, source, trigger, _ in steps}
    return {(machine, source.upper(), trigger.upper()) for machine, source, trigger in taken}


def rows_never_reached(reached: Iterable[Row], tables: Iterable[Table[Any, Any]] = TABLES) -> list[str]:
    taken = set(reached)
    return [
        f"{table.name}: {trigger.name} in {state.name}"
        for table in tables
        for state, trigger in table.rows
        if (table.name, state.name, trigger.name) not in taken
    ]
