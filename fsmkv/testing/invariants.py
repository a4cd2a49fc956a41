"""What the checks ask of a run's steps, and of a core's records. Nothing else in `testing` reads records."""

from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from fsmkv.entities.effects import Report
from fsmkv.entities.events import Event
from fsmkv.entities.messages import Forget, TurnAway
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.entities.records import Core, Offer, Pull, Settings
from fsmkv.handlers.context import EngineContext
from fsmkv.layout.extent import Extent
from fsmkv.machines import TABLES_BY_NAME
from fsmkv.machines.link import LinkTrigger
from fsmkv.machines.pull import InvitationState
from fsmkv.testing.board import Board
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row, rows_taken
from fsmkv.testing.world import is_corruption, message_in
from fsmkv.trace.check import Checker
from fsmkv.trace.format import FINAL_STATES, Entry, Header, LineEncoder, header_line
from fsmkv.trace.kinds import ENGINE
from fsmkv.trace.record import create_private

# No engine says these, so a run may forge them to break the protocol.
ILLEGAL_MESSAGES = (Forget(cache=1), TurnAway(Status.LIMIT, ""))

_BREACHES_SHOWN = 5
_CORE_VERSION = ENGINE.version

RecordId = tuple[str, int]  # its machine and its number


class History:
    """Every step of a simulation. The checker of recorded runs judges them."""

    def __init__(self) -> None:
        self.traces: list[tuple[Header, list[Entry]]] = []
        self._order: list[int] = []  # for each step, the place of its trace

    def add(
        self, incarnation: str, address: str, settings: Settings, time: float, wall_time: float
    ) -> Callable[[Event, EngineContext], None]:
        """Begin an engine's trace. Returns the function to call after each of its steps."""
        header = Header(
            core=_CORE_VERSION,
            incarnation=incarnation,
            address=address,
            settings=settings,
            time=time,
            wall_time=wall_time,
        )
        entries: list[Entry] = []
        place = len(self.traces)
        self.traces.append((header, entries))

        def record(event: Event, ctx: EngineContext) -> None:
            entries.append(Entry(len(entries), ctx.now, event, ctx.steps, ctx.effects))
            self._order.append(place)

        return record

    def check(self) -> None:
        """The run may go on afterwards, so each check begins afresh."""
        checker = Checker()
        unseen = [(checker.add_engine(header), iter(entries)) for header, entries in self.traces]
        for check, rest in map(unseen.__getitem__, self._order):
            check.see(next(rest))
        if breaches := checker.finish():
            raise BreachError("\n".join(map(str, breaches[:_BREACHES_SHOWN])))
        for header, entries in self.traces:
            _require_steps_along_rows(header, entries)

    def outcomes(self) -> list[Outcome]:
        effects = (effect for _, entries in self.traces for entry in entries for effect in entry.effects)
        return [effect.outcome for effect in effects if isinstance(effect, Report)]

    def rows(self) -> set[Row]:
        return rows_taken(step for _, entries in self.traces for entry in entries for step in entry.steps)

    def write_traces(self, folder: Path) -> list[Path]:
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{header.incarnation}.jsonl" for header, _ in self.traces]
        for path, (header, entries) in zip(paths, self.traces, strict=True):
            with create_private(path) as file:
                file.writelines([header_line(header), *map(LineEncoder().encode, entries)])
        return paths


def _require_steps_along_rows(header: Header, entries: list[Entry]) -> None:
    """What the checker cannot ask, as it never consults a table and a trace may begin in mid-run."""
    begun, violation = set(), LinkTrigger.VIOLATION
    for entry in entries:
        for step in entry.steps:
            machine, entity, source, trigger, destination = step
            table, is_late = TABLES_BY_NAME[machine], source in FINAL_STATES
            has_skipped = not (is_late or entity in begun or source == table.initial)
            if has_skipped or table.exits[source].get(trigger) != destination:
                raise BreachError(f"{header.address}, event {entry.number}: {step} is not along the rows")
            if not is_late:
                begun.add(entity)
            if trigger is violation:
                _require_a_true_accusation(header, entry)


def _require_a_true_accusation(header: Header, entry: Entry) -> None:
    """Every peer is the production core. Else a missing row would pass for a peer's fault."""
    if not (message_in(entry.event) in ILLEGAL_MESSAGES or is_corruption(entry.event)):
        raise BreachError(f"{header.address}, event {entry.number}: it took {entry.event} for a violation")


# A core's records.


def keys(core: Core) -> dict[RecordId, str]:
    """Of each record that has one."""
    return {(record.table.name, record.id): key for key, record in _keyed(core)}


def states(core: Core) -> dict[RecordId, StrEnum]:
    records: list[Any] = [core.shutdown, *core.links.values(), *[record for _, record in _keyed(core)]]
    return {(record.table.name, record.id): record.state for record in records}


def _keyed(core: Core) -> Iterator[tuple[str, Any]]:
    for by_key in core.offers, core.keys, core.pulls, core.copies:
        yield from by_key.items()
    for link in core.links.values():
        for reader in link.readers.values():
            yield reader.want.key, reader
        yield from link.invitations.items()
    for offer in core.offers.values():
        for turn in offer.turns.values():
            yield offer.key, turn
    for pull in core.pulls.values():
        for source in pull.sources.values():
            yield pull.key, source


def open_operations(core: Core) -> dict[int, str]:
    """Each one's key and state, by its number."""
    return {number: f"{each.key} is still {each.state.name}" for number, each in core.operations.items()}


def extents(core: Core, operation: int) -> tuple[Extent, ...]:
    """What the caller of an offer or a pull has declared so far."""
    record = core.operations[operation]
    return record.extents if isinstance(record, Offer | Pull) else ()


def count_peers(core: Core) -> int:
    return len(core.peers)


def times_only_links(core: Core) -> bool:
    return len(core.timers) <= len(core.links)


def longest_silence(core: Core) -> float:
    return max((link.silent_for for link in core.links.values()), default=0.0)


def held_for_work(core: Core) -> list[str]:
    """What a core holds beyond its links, their timers, and memories that will lapse."""
    invitations = [each for held in core.invitations.values() for each in held.values()]
    invitations = [each for each in invitations if each.state is not InvitationState.REVOKED]
    memories = len(core.remembered) + core.invited - len(invitations)
    links = core.links.values()
    return _present(
        {
            "an operation": core.operations,
            "a job": core.jobs,
            "a fence": core.fences,
            "an offer": core.offers,
            "an awaited key": core.keys.keys() != core.remembered.keys(),
            "a pull": core.pulls or any(link.sources for link in links),
            "a push": any(link.pushes for link in links),
            "a copy": core.copies,
            "a reader": core.readers or any(link.readers for link in links),
            "an invitation": invitations,
            "a group's request": core.group_requests,
            "a timer": not core.groups and len(core.timers) > len(core.links) + memories,
        }
    )


def held_on(board: Board) -> list[str]:
    return _present({"an offer on its board": board.offers, "a reader on its board": board.readers})


def held_for_peers(core: Core) -> list[str]:
    """What goes when the last link does."""
    has_a_link = core.links or core.routes or core.peers or core.links_coming_up
    return _present({"a link": has_a_link, "an invitation": core.invitations or core.invited})


def held_until_it_lapses(core: Core) -> list[str]:
    """What goes with time, once nothing is open and the links are sound."""
    has_requests = core.unclaimed or any(group.is_busy for group in core.groups.values())
    return _present(
        {
            "a memory": core.keys or core.remembered or core.invitations or core.invited,
            "a group's request": has_requests,
            "a link that is not up": core.links_coming_up,
            "other than one timer a link": len(core.timers) != len(core.links),
        }
    )


def _present(things: dict[str, object]) -> list[str]:
    return [name for name, thing in things.items() if thing]
