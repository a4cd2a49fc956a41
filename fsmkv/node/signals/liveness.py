"""How a relay learns that a producer has ended, which the signals themselves do not show."""

import contextlib
import fcntl
import io
import os
import select
import time
import weakref
from collections.abc import Iterator

from fsmkv.errors import Error
from fsmkv.native import linux
from fsmkv.transports import descriptors

CLAIM_SECONDS = 1.0


class Process:
    """Any producer, by its process id. A descriptor is not fooled by a reused id or an unreaped child."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._poll = select.poll()
        self._descriptor: int | None = None
        try:
            self._descriptor = linux.pidfd_open(pid)
        except ProcessLookupError:
            return
        except OSError as problem:
            raise Error(f"process {pid} cannot be watched: {problem.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._poll.register(self._descriptor, select.POLLIN)

    def has_ended(self) -> bool:
        return self._descriptor is None or bool(self._poll.poll(0))


class Lock:
    """One of our producers holds it for as long as it lives. It shows across PID namespaces."""

    def __init__(self, file: io.FileIO) -> None:
        """The file must not be mapped, as a mapping would keep the lock."""
        self._file = descriptors.on_fork(file, io.FileIO.close)

    def claim(self) -> bool:
        """A relay takes it too, for a moment at a time."""
        deadline = time.monotonic() + CLAIM_SECONDS
        while not self._try(fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    @contextlib.contextmanager
    def keeping_producers_out(self) -> Iterator[bool]:
        """False if one is in already."""
        try:
            yield self._try(fcntl.LOCK_SH)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def has_ended(self) -> bool:
        with self.keeping_producers_out() as is_free:
            return is_free

    def close(self) -> None:
        self._file.close()

    def _try(self, operation: int) -> bool:
        try:
            fcntl.flock(self._file, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
