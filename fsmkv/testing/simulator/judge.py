"""Keeps every step of a simulation, and has the checker of recorded runs judge them."""

from collections.abc import Callable
from pathlib import Path

from fsmkv.entities.events import Event
from fsmkv.entities.messages import Forget, TurnAway
from fsmkv.entities.outcome import Status
from fsmkv.handlers.context import EngineContext
from fsmkv.machines import TABLES_BY_NAME
from fsmkv.machines.link import LinkTrigger
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row, rows_taken
from fsmkv.trace.check import Checker
from fsmkv.trace.format import FINAL_STATES, Entry, Header, entry_line, header_line
from fsmkv.trace.record import create_private

# No engine says these, so a run may forge them to break the protocol.
ILLEGAL_MESSAGES = (Forget(cache=1), TurnAway(Status.LIMIT, ""))

_BREACHES_SHOWN = 5


class Judge:
    def __init__(self) -> None:
        self._checker = Checker()
        self._traces: list[tuple[Header, list[Entry]]] = []

    def watch(self, header: Header) -> Callable[[Event, EngineContext], None]:
        """The function to call after each step of one incarnation."""
        entries: list[Entry] = []
        self._traces.append((header, entries))
        check = self._checker.add_engine(header)

        def see(event: Event, turn: EngineContext) -> None:
            entries.append(Entry(len(entries), turn.now, event, turn.steps, turn.effects))
            check.see(entries[-1])

        return see

    def finish(self) -> None:
        if breaches := self._checker.finish():
            raise BreachError("\n".join(map(str, breaches[:_BREACHES_SHOWN])))
        for header, entries in self._traces:
            _require_steps_along_rows(header, entries)
            _require_no_false_accusation(header, entries)

    def rows(self) -> set[Row]:
        return rows_taken(step for _, entries in self._traces for entry in entries for step in entry.steps)

    def write_traces(self, folder: Path) -> list[Path]:
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{header.incarnation}.jsonl" for header, _ in self._traces]
        for path, (header, entries) in zip(paths, self._traces, strict=True):
            with create_private(path) as file:
                file.writelines([header_line(header), *map(entry_line, entries)])
        return paths


def _require_steps_along_rows(header: Header, entries: list[Entry]) -> None:
    """What the checker cannot ask, as it never consults a table and a trace may begin in mid-run."""
    begun = set()
    for entry in entries:
        for step in entry.steps:
            machine, entity, source, trigger, destination = step
            table, is_late = TABLES_BY_NAME[machine], source in FINAL_STATES
            has_skipped = not (is_late or entity in begun or source == table.initial)
            if has_skipped or table.rows.get((source, trigger)) != destination:
                raise BreachError(f"{header.address}, event {entry.number}: {step} is not along the rows")
            if not is_late:
                begun.add(entity)


def _require_no_false_accusation(header: Header, entries: list[Entry]) -> None:
    """Every peer is the production core. Else a missing row would pass for a peer's fault."""
    for entry in entries:
        accuses = entry.steps and any(step[3] is LinkTrigger.VIOLATION for step in entry.steps)
        has_cause = getattr(entry.event, "message", None) in ILLEGAL_MESSAGES
        if accuses and not (has_cause or getattr(entry.event, "is_corrupt", False)):
            raise BreachError(
                f"{header.address}, event {entry.number}: it took {entry.event} for a violation"
            )
