"""What a handler works with: the core, the time, and the steps and effects that one event has caused."""

from enum import StrEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fsmkv.entities.effects import Effect, Report, SendMessage
from fsmkv.entities.messages import AnyMessage, GroupMessage, ProtocolError
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Core, Link, Member
from fsmkv.machines.link import COMING_UP, UP, LinkState
from fsmkv.machines.table import MissingRowError, State, Table, Trigger

AnyCore = TypeVar("AnyCore")
AnyEffect = TypeVar("AnyEffect")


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


class StepContext(Generic[AnyCore, AnyEffect]):
    """For any kind of core: the engine's, the node daemon's, a worker's or a relay's."""

    __slots__ = ("_taken", "core", "effects", "now")

    def __init__(self, core: AnyCore, now: float) -> None:
        self.core, self.now = core, now
        self.effects: list[AnyEffect] = []
        self._taken: list[tuple[Table[Any, Any], int, Any, Any]] = []

    @property
    def steps(self) -> list[Step]:
        """Made on demand, as an engine that keeps no trace never asks."""
        return [
            Step(table.name, entity, source, trigger, table.exits[source][trigger])
            for table, entity, source, trigger in self._taken
        ]

    def advance(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        """The only place where a state changes."""
        table, source = record.table, record.state
        record.state = table.exits[source].get(trigger) or table.next(source, trigger, record.id)
        self._taken.append((table, record.id, source, trigger))

    def late(self, table: Table[Any, Trigger], final_state: StrEnum, trigger: Trigger, entity: int) -> None:
        """Take the row for an event whose record has ended and been dropped."""
        table.next(final_state, trigger, entity)
        self._taken.append((table, entity, final_state, trigger))

    def emit(self, effect: AnyEffect) -> None:
        self.effects.append(effect)


class EngineContext(StepContext[Core, Effect]):
    """It also holds the work that `dispatch.step` does once the handler has returned."""

    __slots__ = ("maybe_idle", "reports", "to_itself")

    def __init__(self, core: Core, now: float) -> None:
        self.core, self.now, self.effects, self._taken = core, now, [], []
        self.maybe_idle: dict[int, Link] = {}
        self.reports: list[Report] = []  # that a group may be waiting for
        self.to_itself: list[tuple[Member, GroupMessage]] = []  # what rank 0 says to rank 0

    def advance_for_peer(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        try:
            self.advance(record, trigger)
        except MissingRowError:
            self.require_row(record, trigger)

    def require_row(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        """For a trigger that a peer chose, a missing row is the peer's fault and not a bug."""
        if trigger not in record.table.exits[record.state]:
            raise ProtocolError(f"{trigger.name} to a {record.table.name} in state {record.state.name}")

    def send(self, link: Link, message: AnyMessage, operation: int = 0) -> None:
        """Send a message, as soon as the link is up. Until then, its operation can take it back."""
        if link.state in UP:
            self.effects.append(SendMessage(link.id, message))
        elif link.state in COMING_UP:
            link.unsent[operation or self.core.new_number()] = self.now, message

    def release(self, link: Link) -> None:
        """Note that something has stopped depending on a link, which may then be due to close."""
        if link.state is not LinkState.LINKED:
            self.maybe_idle[link.id] = link

    def report(self, operation: int, outcome: Outcome, peer_bytes: dict[str, int] | None = None) -> None:
        del self.core.operations[operation]
        report = Report(operation, outcome, peer_bytes if peer_bytes and len(peer_bytes) > 1 else {})
        self.effects.append(report)
        if self.core.groups:
            self.reports.append(report)
