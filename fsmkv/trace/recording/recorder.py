"""Turns a core's events into the lines of a trace, within a size limit."""

import os
import sys
from pathlib import Path
from typing import Any

from fsmkv.errors import Error
from fsmkv.handlers.stepping import BaseTurn
from fsmkv.layout.numbers import whole
from fsmkv.trace.format import Entry, Header, closed, entry_line, header_line, last_line
from fsmkv.trace.recording.files import NEAR_EMPTY_BYTES
from fsmkv.trace.recording.kind import ENGINE, Kind
from fsmkv.trace.recording.writer import Writer

MAX_TRACE_BYTES = 1 << 30
MIN_TRACE_BYTES = 64 << 10

_BEHIND = "its file fell too far behind"


class Recorder:
    """A run that goes on in a new file starts it with a snapshot, so each file replays alone."""

    def __init__(self, path: Path, limit: int = MAX_TRACE_BYTES, kind: Kind = ENGINE) -> None:
        self.writer = Writer(path, limit)
        self._kind = kind
        self._count = self._room = 0

    def begin(self, core: Any, incarnation: str, address: str, now: float, wall_time: float) -> None:
        self._identity = incarnation, address
        self._wall_offset = wall_time - now
        self._add_header(core, now)
        # A near-empty run stays in one file, so that it is kept or deleted whole.
        self._room = max(self._room - self.writer.files.inherited, NEAR_EMPTY_BYTES)
        self.writer.flush()  # so that even a process that is killed at once leaves a trace

    def record(self, event: Any, turn: BaseTurn[Any, Any]) -> None:
        """Call it before the core's next event."""
        if self.writer.fault:
            return
        if self.writer.is_too_far_behind:
            self.writer.add(last_line(self._count, f"the trace stopped early, as {_BEHIND}"))
            self.writer.stop(_BEHIND)
            return
        line = entry_line(Entry(self._count, turn.now, event, turn.steps, turn.effects))
        self._count += 1
        self.writer.add(line)
        self._room -= len(line)
        if self._room <= 0 and self.writer.files.can_rotate:
            self.writer.rotate()
            self._add_header(turn.core, turn.now)

    def close(self, fault: str | None = None) -> None:
        self.writer.add(last_line(self._count, fault or closed(self._kind.name)))
        self.writer.close()

    def _add_header(self, core: Any, now: float) -> None:
        incarnation, address = self._identity
        header = Header(
            kind=self._kind.name,
            core=self._kind.version,
            incarnation=incarnation,
            address=address,
            settings=core.settings,
            time=now,
            wall_time=now + self._wall_offset,
            first=self._count,
            operations=self._kind.open_operations(core),
            links=self._kind.open_links(core),
            snapshot=self._kind.take(core) if self._count else None,
        )
        line = header_line(header)
        self.writer.add(line)
        # However large a snapshot is, as many bytes of events follow it, so that taking snapshots never
        # becomes the process's main work.
        self._room = max(self.writer.files.full_size - len(line), len(line))


def checked_options(path: Any, limit: Any) -> tuple[Path, int] | None:
    """A caller's `record` and `record_limit`."""
    size = whole("record_limit", limit, MIN_TRACE_BYTES, sys.maxsize)
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise Error(f"record must be the path of a file, not {path!r:.60}")
    return Path(os.fsdecode(path)).absolute(), size  # the process may change folder before a rotation
