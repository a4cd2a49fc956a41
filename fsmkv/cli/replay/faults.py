"""Finds the lines at which invariants were breached. The checker knows only the events' numbers."""

from collections.abc import Iterator
from pathlib import Path

from fsmkv.trace import NotATraceError, Replay
from fsmkv.trace.check import Breach
from fsmkv.trace.reader import Line, parts_of
from fsmkv.trace.rerun import Process


def located_breaches(result: Replay) -> Iterator[tuple[Breach, Path, int | None]]:
    """Each with its file, and its line unless that has gone since the replay."""
    for process in result.processes:
        breaches = [breach for breach in result.breaches if breach.process == process.name]
        places = _places(process, {breach.event for breach in breaches}) if breaches else {}
        for breach in breaches:
            yield breach, *places.get(breach.event, (process.files[-1], None))


def _places(process: Process, events: set[int]) -> dict[int, tuple[Path, int | None]]:
    places: dict[int, tuple[Path, int | None]] = {}
    for path in process.files:
        try:
            parts = [part for part in parts_of(path) if part.header.incarnation == process.incarnation]
            for number, line in (each for part in parts for each in part.lines()):
                if isinstance(line, Line) and line.n in events:
                    places[line.n] = path, number
                    if len(places) == len(events):
                        return places
        except (NotATraceError, OSError):
            continue  # an engine that still runs may have rotated it away
    return places
