"""What a handler works with: the core, the time, and the steps and effects that one event has caused."""

from enum import StrEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from fsmkv.entities.effects import Effect, Report, SendMessage
from fsmkv.entities.messages import AnyMessage, GroupMessage, ProtocolError
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Core, Link, Member
from fsmkv.machines.link import COMING_UP, LinkState
from fsmkv.machines.table import MissingRowError, State, Table, Trigger

AnyCore = TypeVar("AnyCore")
AnyEffect = TypeVar("AnyEffect")

_new = tuple.__new__  # a third of the cost of calling a NamedTuple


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


class EngineContext(StepContext[Core, Effect]):
    """It also holds the work that `dispatch.step` does once the handler has returned."""

    __slots__ = ("maybe_idle", "reports", "to_itself")

    def __init__(self, core: Core, now: float) -> None:
        StepContext.__init__(self, core, now)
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
        if (record.state, trigger) not in record.table.rows:
            raise ProtocolError(f"{trigger.name} to a {record.table.name} in state {record.state.name}")

    def send(self, link: Link, message: AnyMessage, operation: int = 0) -> None:
        """Send a message, as soon as the link is up. Until then, its operation can take it back."""
        if link.state in COMING_UP:
            link.unsent[operation or self.core.new_number()] = self.now, message
        elif link.state is not LinkState.CLOSED:
            self.effects.append(SendMessage(link.id, message))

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
