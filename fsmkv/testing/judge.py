"""Keeps every step of a simulation, and has the checker of recorded runs judge them."""

from collections.abc import Callable
from pathlib import Path

from fsmkv.entities.events import Event
from fsmkv.handlers.turn import Turn
from fsmkv.testing.coverage import Row
from fsmkv.trace.checker import Checker
from fsmkv.trace.format import Entry, Header, entry_line, header_line

_BREACHES_SHOWN = 5


class BreachError(AssertionError):
    """An engine broke one of fsmkv's promises. It is a bug in fsmkv, and never the caller's mistake."""

    __module__ = "fsmkv.testing"


class Judge:
    def __init__(self) -> None:
        self._checker = Checker()
        self._traces: list[tuple[Header, list[Entry]]] = []

    def watch(self, header: Header) -> Callable[[Event, Turn], None]:
        """The function to call after each step of one incarnation."""
        entries: list[Entry] = []
        self._traces.append((header, entries))
        watch = self._checker.watch(header)

        def see(event: Event, turn: Turn) -> None:
            entries.append(Entry(len(entries), turn.now, event, turn.steps, turn.effects))
            watch.see(entries[-1])

        return see

    def finish(self) -> None:
        if breaches := self._checker.finish():
            raise BreachError("\n".join(map(str, breaches[:_BREACHES_SHOWN])))

    def rows(self) -> set[Row]:
        steps = (step for _, entries in self._traces for entry in entries for step in entry.steps)
        taken = {(machine, source, trigger) for machine, _, source, trigger, _ in steps}
        return {(machine, source.upper(), trigger.upper()) for machine, source, trigger in taken}

    def write_traces(self, folder: Path) -> list[Path]:
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{header.incarnation}.jsonl" for header, _ in self._traces]
        for path, (header, entries) in zip(paths, self._traces, strict=True):
            path.write_bytes(b"".join([header_line(header), *map(entry_line, entries)]))
        return paths
