"""Recording: a core's events become lines, a thread writes them, and the files keep within a size limit.

This is all of `fsmkv.trace` that an engine loads, beside the format and its own kind.
"""

import contextlib
import fcntl
import io
import logging
import mmap
import os
import re
import stat
import sys
import threading
import time
from collections import Counter, deque
from pathlib import Path
from typing import Any

from fsmkv.errors import Error, shown
from fsmkv.handlers.context import StepContext
from fsmkv.layout.numbers import whole
from fsmkv.native import threads
from fsmkv.trace.format import FORMAT_VERSION, Entry, Header, LineEncoder, closed, header_line, last_line
from fsmkv.trace.kinds import ENGINE, Kind

MAX_TRACE_BYTES = 1 << 30
MIN_TRACE_BYTES = 64 << 10
MAX_OLDER_FILES = 15
MAX_UNWRITTEN_BYTES = 64 << 20

GATHER_SECONDS = 0.02  # how much of its trace a killed process loses
FLUSH_SECONDS = 5.0
_BUSY_SECONDS = 0.5

_PATH_MAX = 4096  # Linux's
PRIVATE = 0o600
HEADER_START = b'{"fsmkv_trace":'

_BEHIND = "its file fell too far behind"
_NEW_FILE = b""  # among the lines to write, it asks for a rotation

# With no NullHandler: a trace was asked for, so its loss is told even to a program that set up no logging.
log = logging.getLogger("fsmkv.trace")


def checked_options(path: Any, limit: Any) -> tuple[Path, int] | None:
    """A caller's `record` and `record_limit`."""
    size = whole("record_limit", limit, MIN_TRACE_BYTES, sys.maxsize)
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise Error(f"record must be the path of a file, not {shown(path)}")
    if len(os.fspath(path)) > _PATH_MAX:
        raise Error(f"record is too long for a path: {shown(path)}")
    return Path(os.fsdecode(path)).absolute(), size  # the process may change folder before a rotation


class Recorder:
    """Turns a core's events into lines. A run's later files start with a snapshot, so each replays alone."""

    def __init__(self, path: Path, limit: int = MAX_TRACE_BYTES, kind: Kind = ENGINE) -> None:
        self.writer = Writer(path, limit)
        self._kind = kind
        self._count = self._room = 0

    def begin(self, core: Any, incarnation: str, address: str, now: float, wall_time: float) -> None:
        self._identity = incarnation, address
        self._wall_offset = wall_time - now
        self._add_header(core, now)
        # A near-empty run stays in one file, so that it is kept or deleted whole.
        self._room = max(self._room - self.writer.file.inherited, _NEAR_EMPTY_BYTES)
        self.writer.flush()  # so that even a process that is killed at once leaves a trace

    def record(self, event: Any, ctx: StepContext[Any, Any]) -> None:
        """Call it before the core's next event."""
        if self.writer.fault:
            return
        if self.writer.is_too_far_behind:
            self.writer.add(last_line(self._count, f"the trace stopped early, as {_BEHIND}"))
            self.writer.stop(_BEHIND)
            return
        line = self._encoder.encode(Entry(self._count, ctx.now, event, ctx.steps, ctx.effects))
        self._count += 1
        self.writer.add(line)
        self._room -= len(line)
        if self._room <= 0 and self.writer.file.can_rotate:
            self.writer.rotate()
            self._add_header(ctx.core, ctx.now)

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
            is_watched=self._kind is ENGINE,
            operations=self._kind.open_operations(core),
            links=self._kind.open_links(core),
            snapshot=self._kind.take(core) if self._count else None,
        )
        line = header_line(header)
        self.writer.add(line)
        self._encoder = LineEncoder()
        # However large a snapshot is, as many bytes of events follow it, so that taking snapshots never
        # becomes the process's main work.
        self._room = max(self.writer.file.full_size - len(line), len(line))


class Writer:
    """Writes on a thread of its own, so that no transfer waits for a disk. Calls come one at a time."""

    def __init__(self, path: Path, limit: int) -> None:
        self.fault: str | None = None  # why the trace stopped early
        self._path = path
        try:
            self.file = RotatingFile(path, limit)
        except (OSError, ValueError) as problem:
            raise Error(f"record={str(path)!r} cannot be written: {problem}") from None
        self._lines: deque[bytes] = deque()
        self._added = self._written = 0
        self._progress = threading.Condition()
        self._busy = threading.Event()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fsmkv-trace", daemon=True)
        try:
            threads.start(self._thread)
        except RuntimeError as problem:
            self.file.close()
            raise Error(f"record={str(path)!r} cannot be written: {problem}") from None

    @property
    def is_too_far_behind(self) -> bool:
        return self._added - self._written > MAX_UNWRITTEN_BYTES

    def add(self, line: bytes) -> None:
        if self._finished.is_set():
            return
        self._added += len(line)
        self._lines.append(line)
        if not self._busy.is_set():
            self._busy.set()

    def rotate(self) -> None:
        """What has been added becomes an older file."""
        self.add(_NEW_FILE)

    def flush(self) -> None:
        """Wait, though not for long, until what has been added is in the file."""
        with self._progress:
            self._progress.wait_for(lambda: self._written >= self._added or self.fault, FLUSH_SECONDS)

    def close(self) -> None:
        self._finish()
        self._thread.join(FLUSH_SECONDS)

    def close_descriptor(self) -> None:
        """For a forked child, which has no thread, and would otherwise keep the file's lock."""
        self.file.close()

    def stop(self, cause: str) -> None:
        self._finish()
        if not self.fault:
            self.fault = cause
            log.warning("The trace %r has stopped, as %s. Transfers go on.", str(self._path), cause)

    def _finish(self) -> None:
        self._finished.set()
        self._busy.set()

    def _run(self) -> None:
        try:
            while self._lines or not self._finished.is_set():
                self._busy.wait()
                self._write_while_busy()
        except OSError as problem:
            self.stop(f"its file cannot be written ({problem.strerror or problem})")
            self._lines.clear()
        finally:
            self._notify()
            with contextlib.suppress(OSError):
                self.file.close()

    def _write_while_busy(self) -> None:
        """Waking this thread would cost a transfer more than its lines do, so it keeps its own time."""
        idle_at = time.monotonic() + _BUSY_SECONDS
        while True:
            if self._lines:
                self._write_lines()
                idle_at = time.monotonic() + _BUSY_SECONDS
            if self._finished.wait(GATHER_SECONDS):
                self._write_lines()
                return
            if time.monotonic() > idle_at:
                self._busy.clear()
                if not self._lines and not self._finished.is_set():
                    return
                self._busy.set()

    def _write_lines(self) -> None:
        batch = bytearray()
        for _ in range(len(self._lines)):
            line = self._lines.popleft()
            batch += line
            if line == _NEW_FILE:
                self._write(batch)
                self.file.rotate()
        self._write(batch)

    def _write(self, batch: bytearray) -> None:
        size = len(batch)
        self.file.write(batch)
        self._written += size
        self._notify()

    def _notify(self) -> None:
        with self._progress:
            self._progress.notify_all()


# The files of a trace: their names, and who may read them


def older_names(path: Path) -> list[Path]:
    """Where the older files of a trace may be, from the newest to the oldest."""
    return [path.with_name(f"{path.name}.{age}") for age in range(1, MAX_OLDER_FILES + 1)]


def older_files(path: Path) -> list[Path]:
    return list(filter(_is_older_file, older_names(path)))


def newest_name(path: Path) -> Path:
    """The name that was recorded to, if this may be one of its older files."""
    newest = path.parent / path.stem
    return newest if (newest.suffix or newest.is_file()) and path in older_names(newest) else path


def is_recorded(path: Path) -> bool:
    """Whether a regular file is as a recorder leaves one, however soon it was killed."""
    with path.open("rb") as file:
        return HEADER_START.startswith(file.read(len(HEADER_START)))


def create_private(path: Path) -> io.BufferedWriter:
    """An empty file that only its owner can read, as anything must be that has a trace's keys."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(os.open(path, os.O_WRONLY | os.O_CREAT, PRIVATE), "wb"))
        if _is_regular(file.fileno()):
            os.fchmod(file.fileno(), PRIVATE)
            file.truncate()
        on_failure.pop_all()
    return file


def _is_older_file(path: Path) -> bool:
    try:
        status = path.lstat()
        return stat.S_ISREG(status.st_mode) and status.st_size > len(HEADER_START) and is_recorded(path)
    except (FileNotFoundError, PermissionError):
        return False


def _open_locked(path: Path) -> io.FileIO:
    # Without O_NONBLOCK, opening a pipe that nobody reads would wait for ever.
    file = io.FileIO(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, PRIVATE), "w")
    os.set_blocking(file.fileno(), True)
    if _is_regular(file.fileno()) and not _lock(file, path):
        file.close()
        raise FileExistsError("another engine is recording there")
    return file


def _lock(file: io.FileIO, path: Path) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(file.fileno()), path.stat())  # else its holder has just rotated it
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError:
        return True  # some file systems have no locks


def _is_regular(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


# Rotation, and which file goes when a trace reaches its limit


_FILES_IN_THE_LIMIT = 8
_LEAST_SHARE_OF_EVENTS = 0.2
_NEAR_EMPTY_BYTES = 5 << 10  # a run with a link and a transfer or so
_FILES_IN_A_LONG_RUN = 3
_TIMES_AS_LONG = 4  # how much longer than each run of a crash loop the run before it must be

_CURRENT_HEADER = HEADER_START + b"%d," % FORMAT_VERSION
_START = re.compile(rb'"incarnation":"([^"]*)".*?"first":(\d+)')
_NO_SNAPSHOT = b'"snapshot":null}\n'


class RotatingFile:
    """Where one core's lines go, for one thread at a time. Raises `OSError`.

    They go to the file that the caller named, after those of earlier runs. Once it is full it becomes
    `NAME.1`, which becomes `NAME.2`, and so on. Each step is one rename, so a kill between two loses nothing.
    """

    def __init__(self, path: Path, limit: int) -> None:
        self.full_size = limit // _FILES_IN_THE_LIMIT
        self._limit = limit
        self._written = 0
        self._room = 0  # how much is known to fit within the limit
        self._file = _open_locked(path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.can_rotate = _is_regular(self._file.fileno())
            self._path = path.resolve() if self.can_rotate else path
            self.inherited = self._take_over() if self.can_rotate else 0  # the bytes of earlier runs
            on_failure.pop_all()

    def write(self, lines: bytearray) -> None:
        self._written += len(lines)
        # A longer run leaves room for a near-empty one, so that a restart costs it nothing.
        needed = len(lines) + (_NEAR_EMPTY_BYTES if self._written > _NEAR_EMPTY_BYTES else 0)
        if self.can_rotate and needed > self._room:
            self._make_room(needed)
        self._room -= len(lines)
        while lines:
            del lines[: os.write(self._file.fileno(), lines)]

    def rotate(self) -> None:
        """Names that hold something other than a trace are passed over."""
        names = [
            name for name in older_names(self._path) if _is_older_file(name) or not os.path.lexists(name)
        ]
        if not names:
            raise FileExistsError("the names for its older files are all taken")
        free = next((place for place, name in enumerate(names) if not name.exists()), len(names) - 1)
        for source, target in reversed(list(zip([self._path, *names], names[: free + 1], strict=False))):
            with contextlib.suppress(FileNotFoundError):  # its owner has cleared it away
                source.replace(target)
        with self._file:
            self._file = _open_locked(self._path)
        os.fchmod(self._file.fileno(), PRIVATE)

    def close(self) -> None:
        self._file.close()

    def _take_over(self) -> int:
        """Go on from what earlier runs have left, which may be all that is known of a crash."""
        if not is_recorded(self._path):
            raise FileExistsError("it holds something other than a trace")
        os.fchmod(self._file.fileno(), PRIVATE)
        for path in older_files(self._path):
            with contextlib.suppress(PermissionError):  # another user's
                path.chmod(PRIVATE)
        size = _size_of_whole_lines(self._path)
        if size >= self.full_size or (size and not _has_current_format(self._path)):
            self.rotate()
            return 0
        self._file.truncate(size)  # a kill may have cut the last line off
        return size

    def _make_room(self, size: int) -> None:
        older = older_files(self._path)
        self._room = self._limit - os.fstat(self._file.fileno()).st_size - sum(map(_size, older))
        while size > self._room and (victim := self._least_needed(older)):
            self._room += _size(victim)
            victim.unlink()
            older.remove(victim)

    def _least_needed(self, older: list[Path]) -> Path | None:
        """One from the middle of a crash loop, or else the oldest.

        But that stays while the others hold few events, as they do behind a snapshot that is large.
        """
        events = {path: _bytes_of_events(path) for path in (self._path, *older)}
        if idle := [path for path in older[1:] if events[path] is None]:
            return idle[-1]
        looping = _crash_loop(self._path, older)
        if len(looping) >= max(2, len(older) - len(looping)):
            return looping[-1]
        newer = sum(events[path] or 0 for path in [self._path, *older][:-1])
        return older[-1] if newer >= _LEAST_SHARE_OF_EVENTS * self._limit else None


def _crash_loop(newest: Path, older: list[Path]) -> list[Path]:
    """The older files that later runs begin, if those were all short, and far shorter than the oldest."""
    starts = {path: _start_of(path) for path in (newest, *older)}
    oldest, _ = starts[older[-1]] if older else starts[newest]
    later = [(run, events) for run, events in starts.values() if run != oldest]
    longest = max(events for run, events in starts.values() if run == oldest)
    files = Counter(run for run, _ in later)
    if any(files[run] >= _FILES_IN_A_LONG_RUN or _TIMES_AS_LONG * events >= longest for run, events in later):
        return []
    return [path for path in older if starts[path][0] != oldest]


def _start_of(path: Path) -> tuple[bytes, int]:
    """The run with which a file begins, and how many events that had had by then."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if found := _START.search(file.read(2048)):
            return found[1], int(found[2])
    return b"", 0


def _bytes_of_events(path: Path) -> int | None:
    """All but its first line, or None if it has nothing but near-empty runs."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        events = _size(path) - len(file.readline())
        file.seek(0)
        run = 0
        for line in file:
            is_header = line.startswith(HEADER_START)
            run = len(line) if is_header else run + len(line)
            if run >= _NEAR_EMPTY_BYTES or (is_header and not line.endswith(_NO_SNAPSHOT)):
                return events
    return None


def _has_current_format(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_CURRENT_HEADER)) == _CURRENT_HEADER


def _size_of_whole_lines(path: Path) -> int:
    if not _size(path):
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.rfind(b"\n") + 1


def _size(path: Path) -> int:
    return path.stat().st_size
