"""What the turns of all cores share: a state changes through its table, and the step is kept."""

from enum import StrEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fsmkv.machines.table import State, Table, Trigger

AnyCore = TypeVar("AnyCore")
AnyEffect = TypeVar("AnyEffect")


class Step(NamedTuple):
    """A row that was taken."""

    machine: str
    entity: int
    source: StrEnum
    trigger: StrEnum
    destination: StrEnum


_new = tuple.__new__  # a third of the cost of calling a NamedTuple


class Stateful(Protocol[State, Trigger]):
    id: int
    state: State

    @property
    def table(self) -> Table[State, Trigger]: ...


class BaseTurn(Generic[AnyCore, AnyEffect]):
    """Collects the steps and effects that one event causes."""

    __slots__ = ("core", "effects", "now", "steps")

    def __init__(self, core: AnyCore, now: float) -> None:
        self.core = core
        self.now = now
        self.effects: list[AnyEffect] = []
        self.steps: list[Step] = []

    def advance(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        """The only place where a state changes."""
        table, source = record.table, record.state
        destination = table.rows.get((source, trigger)) or table.next(source, trigger, record.id)
        self.steps.append(_new(Step, (table.name, record.id, source, trigger, destination)))
        record.state = destination

    def late(self, table: Table[Any, Trigger], final_state: StrEnum, trigger: Trigger, entity: int) -> None:
        """Take the row for an event whose record has ended and been dropped."""
        destination = table.next(final_state, trigger, entity)
        self.steps.append(Step(table.name, entity, final_state, trigger, destination))

    def emit(self, effect: AnyEffect) -> None:
        self.effects.append(effect)
