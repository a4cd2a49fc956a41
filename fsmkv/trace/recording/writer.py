"""Writes a trace on a thread of its own, so that no transfer waits for a disk."""

import contextlib
import logging
import threading
import time
from collections import deque
from pathlib import Path

from fsmkv.errors import Error
from fsmkv.trace.recording.files import Files

MAX_UNWRITTEN_BYTES = 64 << 20
GATHER_SECONDS = 0.02  # how much of its trace a killed process loses
BUSY_SECONDS = 0.5
FLUSH_SECONDS = 5.0

_NEW_FILE = b""
# With no NullHandler: a trace was asked for, so its loss is told even to a program that set up no logging.
log = logging.getLogger("fsmkv.trace")


class Writer:
    """The calls that add to the trace come one at a time."""

    def __init__(self, path: Path, limit: int) -> None:
        self.fault: str | None = None  # why the trace stopped early
        self._path = path
        try:
            self.files = Files(path, limit)
        except (OSError, ValueError) as problem:
            raise Error(f"record={str(path)!r} cannot be written: {problem}") from None
        self._lines: deque[bytes] = deque()
        self._added = self._written = 0
        self._busy = threading.Event()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fsmkv-trace", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as problem:
            self.files.close()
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
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._written < self._added and not self.fault and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        self._finish()
        self._thread.join(FLUSH_SECONDS)

    def close_descriptor(self) -> None:
        self.files.close()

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
                self.files.close()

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
                self.files.rotate()
        self._write(batch)

    def _write(self, batch: bytearray) -> None:
        size = len(batch)
        self.files.write(batch)
        self._written += size
