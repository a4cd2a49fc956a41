"""A trace's file, written on a thread of its own so that no transfer waits for a disk."""

import contextlib
import fcntl
import io
import logging
import os
import stat
import threading
import time
from collections import deque
from pathlib import Path

from fsmkv.errors import Error

MAX_UNWRITTEN_BYTES = 64 << 20
GATHER_SECONDS = 0.02  # how much of its trace a killed process loses
BUSY_SECONDS = 0.5
FLUSH_SECONDS = 5.0

_NEW_FILE = b""
_TRACE_PREFIX = b'{"fsmkv_trace":'
# With no NullHandler: a trace was asked for, so its loss is told even to a program that set up no logging.
log = logging.getLogger("fsmkv.trace")


def earlier_part(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


class Writer:
    """The calls that add to the trace come one at a time."""

    def __init__(self, path: Path) -> None:
        self.fault: str | None = None  # why the trace stopped early
        self._path = path
        try:
            self._file = _open_afresh(path)
        except (OSError, ValueError) as problem:
            raise Error(f"record={str(path)!r} cannot be written: {problem}") from None
        self.can_rotate = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        self._lines: deque[bytes] = deque()
        self._added = self._written = 0
        self._busy = threading.Event()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fsmkv-trace", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as problem:
            self._file.close()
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
        """What has been added becomes the earlier part, in place of any before it."""
        self.add(_NEW_FILE)

    def flush(self) -> None:
        """Wait, though not for long, until what has been added is in the file."""
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._written < self._added and not self.fault and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        self._finish()
        self._thread.join(FLUSH_SECONDS)

    def close_descriptor(self) -> None:
        self._file.close()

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
            with contextlib.suppress(OSError):
                self._file.close()

    def _write_while_busy(self) -> None:
        """Waking this thread would cost a transfer more than its lines do, so it keeps its own time."""
        rest_at = time.monotonic() + BUSY_SECONDS
        while True:
            if self._lines:
                self._write_lines()
                rest_at = time.monotonic() + BUSY_SECONDS
            if self._finished.wait(GATHER_SECONDS):
                self._write_lines()
                return
            if time.monotonic() > rest_at:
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
                self._file.close()
                self._file = _open_afresh(self._path)
        self._write(batch)

    def _write(self, batch: bytearray) -> None:
        while batch:
            count = os.write(self._file.fileno(), batch)
            self._written += count
            del batch[:count]


def _open_afresh(path: Path) -> io.FileIO:
    """A trace that is there already is moved aside, as it may be all that is left of a crash."""
    file = _open_locked(path)
    if os.fstat(file.fileno()).st_size == 0:
        return file
    with file, path.open("rb") as existing:
        if not _TRACE_PREFIX.startswith(existing.read(len(_TRACE_PREFIX))):
            raise FileExistsError("it holds something other than a trace")
        path.replace(earlier_part(path))
    return _open_locked(path)


def _open_locked(path: Path) -> io.FileIO:
    # Without O_NONBLOCK, opening a pipe that nobody reads would wait for ever.
    file = io.FileIO(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_CLOEXEC, 0o666), "w")
    os.set_blocking(file.fileno(), True)
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise FileExistsError("another engine is recording there") from None
        except OSError:
            pass  # some file systems have no locks
    return file
