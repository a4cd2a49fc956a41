"""Turns a core's events into the lines of a trace, within a size limit."""

from pathlib import Path

from fsmkv.entities.core import Core
from fsmkv.entities.events import Event
from fsmkv.handlers.turn import Turn
from fsmkv.trace import snapshot
from fsmkv.trace.format import CLOSED, Entry, Header, core_version, entry_line, header_line, last_line
from fsmkv.trace.writer import Writer

MAX_TRACE_BYTES = 1 << 30
MIN_TRACE_BYTES = 64 << 10

_BEHIND = "its file fell too far behind"


class Recorder:
    """Two files, each of half the limit, take turns. Each starts with a snapshot, and so replays alone."""

    def __init__(self, path: Path, limit: int = MAX_TRACE_BYTES) -> None:
        self.writer = Writer(path)
        self._file_limit = limit // 2
        self._count = self._room = 0

    def begin(self, core: Core, incarnation: str, address: str, now: float, wall_time: float) -> None:
        self._identity = incarnation, address
        self._wall_offset = wall_time - now
        self._add_header(core, now)
        self.writer.flush()  # so that even a process that is killed at once leaves a trace

    def record(self, event: Event, turn: Turn) -> None:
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
        if self._room <= 0 and self.writer.can_rotate:
            self.writer.rotate()
            self._add_header(turn.core, turn.now)

    def close(self, fault: str | None = None) -> None:
        self.writer.add(last_line(self._count, fault or CLOSED))
        self.writer.close()

    def _add_header(self, core: Core, now: float) -> None:
        incarnation, address = self._identity
        header = Header(
            core=core_version(),
            incarnation=incarnation,
            address=address,
            settings=core.settings,
            time=now,
            wall_time=now + self._wall_offset,
            first=self._count,
            operations=snapshot.open_operations(core),
            links=snapshot.open_links(core),
            snapshot=snapshot.take(core) if self._count else None,
        )
        line = header_line(header)
        self.writer.add(line)
        # A tenth is kept for the line that crosses the mark. And however large a snapshot is, as many
        # bytes of events follow it, so that taking snapshots never becomes the engine's main work.
        self._room = max(self._file_limit * 9 // 10 - len(line), len(line))
