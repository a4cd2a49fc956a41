"""One event's passage through an engine's core."""

from fsmkv.entities.core import Core
from fsmkv.entities.effects import Effect, Report, Tell
from fsmkv.entities.messages import AnyMessage, Motion, ProtocolError
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Link, Seat
from fsmkv.handlers.stepping import BaseTurn, Stateful
from fsmkv.machines.link import COMING_UP, LinkState
from fsmkv.machines.table import MissingRowError, State, Trigger


class Turn(BaseTurn[Core, Effect]):
    __slots__ = ("maybe_idle", "reports", "to_itself")

    def __init__(self, core: Core, now: float) -> None:
        BaseTurn.__init__(self, core, now)
        self.maybe_idle: dict[int, Link] = {}
        self.reports: list[Report] = []  # that a group may be waiting for
        self.to_itself: list[tuple[Seat, Motion]] = []  # what rank 0 says to rank 0

    def advance_for_peer(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        try:
            self.advance(record, trigger)
        except MissingRowError:
            self.require_row(record, trigger)

    def require_row(self, record: Stateful[State, Trigger], trigger: Trigger) -> None:
        """For a trigger that a peer chose, a missing row is the peer's fault and not a bug."""
        if (record.state, trigger) not in record.table.rows:
            raise ProtocolError(f"{trigger.name} to a {record.table.name} in state {record.state.name}")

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

    def report(self, operation: int, outcome: Outcome, peer_bytes: dict[str, int] | None = None) -> None:
        del self.core.operations[operation]
        report = Report(operation, outcome, peer_bytes if peer_bytes and len(peer_bytes) > 1 else {})
        self.effects.append(report)
        if self.core.groups:
            self.reports.append(report)
