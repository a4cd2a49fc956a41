"""One event's passage through the core."""

from enum import StrEnum
from typing import Any, NamedTuple, Protocol

from fsmkv.entities.core import Core
from fsmkv.entities.effects import Effect, Report, Tell
from fsmkv.entities.messages import AnyMessage, ProtocolError
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Link
from fsmkv.machines.link import COMING_UP, LinkState
from fsmkv.machines.table import State, Table, Trigger


class Step(NamedTuple):
    """A row that was taken."""

    machine: str
    entity: int
    source: StrEnum
    trigger: StrEnum
    destination: StrEnum


class Stateful(Protocol[State, Trigger]):
    id: int
    state: State

    @property
    def table(self) -> Table[State, Trigger]: ...


class Turn:
    """Collects the steps and effects that one event causes."""

    __slots__ = ("core", "effects", "maybe_idle", "now", "steps")

    def __init__(self, core: Core, now: float) -> None:
        self.core = core
        self.now = now
        self.effects: list[Effect] = []
        self.steps: list[Step] = []
        self.maybe_idle: dict[int, Link] = {}

    def advance(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        """The only place where a state changes."""
        table = record.table
        destination = table.next(record.state, trigger, record.id)
        self.steps.append(Step(table.name, record.id, record.state, trigger, destination))
        record.state = destination

    def advance_for_peer(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        self.require_row(record, trigger)
        self.advance(record, trigger)

    def require_row(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        """For a trigger that a peer chose, a missing row is the peer's fault and not a bug."""
        if (record.state, trigger) not in record.table.rows:
            raise ProtocolError(f"{trigger.name} to a {record.table.name} in state {record.state.name}")

    def late(self, table: Table[Any, Trigger], final_state: StrEnum, trigger: Trigger, entity: int) -> None:
        """Take the row for an event whose record has ended and been dropped."""
        destination = table.next(final_state, trigger, entity)
        self.steps.append(Step(table.name, entity, final_state, trigger, destination))

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def tell(self, link: Link, message: AnyMessage, operation: int = 0) -> None:
        """Send a message, as soon as the link is up. Until then, its operation can take it back."""
        if link.state in COMING_UP:
            link.unsent[operation or self.core.new_number()] = self.now, message
        elif link.state is not LinkState.CLOSED:
            self.effects.append(Tell(link.id, message))

    def release(self, link: Link) -> None:
        """Note that something has stopped depending on a link, which may then be due to close."""
        if link.state is not LinkState.LINKED:
            self.maybe_idle[link.id] = link

    def report(self, operation: int, outcome: Outcome) -> None:
        del self.core.operations[operation]
        self.effects.append(Report(operation, outcome))
