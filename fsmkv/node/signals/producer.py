"""What prefill's end is like, for the words and the queue alike."""

import contextlib
import ctypes
import fcntl
import functools
import io
import os
import select
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from fsmkv.entities.checks import seconds
from fsmkv.errors import Error
from fsmkv.layout.layout import MAX_LAYERS
from fsmkv.layout.numbers import whole
from fsmkv.native import Outlet, linux
from fsmkv.transports import descriptors

# Finds the CUDA driver's call that queues a C function on a stream.
#
# CuPy's `launchHostFunc` will not do: it wraps a Python callable, which makes the stream wait for the GIL.


CUDA_DRIVER = "libcuda.so.1"


class Launch(NamedTuple):
    """The addresses of `cuLaunchHostFunc` and of a stream."""

    function: int
    stream: int


AT_ONCE = Launch(0, 0)


def launch_on(stream: Any) -> Launch:
    if stream is None:
        return AT_ONCE
    handle, driver, is_capturing = _handle(stream), _driver(CUDA_DRIVER), ctypes.c_int()
    require_success(driver.cuStreamIsCapturing(ctypes.c_void_p(handle), ctypes.byref(is_capturing)))
    if is_capturing.value:
        raise Error("stream is being captured in a CUDA graph, which would repeat one step's signals")
    return Launch(ctypes.cast(driver.cuLaunchHostFunc, ctypes.c_void_p).value or 0, handle)


def require_success(result: int) -> None:
    if result:
        name = ctypes.c_char_p()
        _driver(CUDA_DRIVER).cuGetErrorName(result, ctypes.byref(name))
        raise Error(f"the stream takes no signal: {(name.value or b'CUDA error %d' % result).decode()}")


def _handle(stream: Any) -> int:
    for name in ("cuda_stream", "ptr"):  # PyTorch's, and CuPy's
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if not isinstance(stream, int):
        raise Error(f"stream must be a CuPy or PyTorch stream, or a CUDA handle, not {stream!r:.60}")
    return whole("stream", stream, 0, 2**64 - 1)


@functools.cache
def _driver(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as problem:
        raise Error(f"stream needs NVIDIA's driver, which cannot be loaded: {problem}") from None


MAX_UNSENT_SIGNALS = 8192

_PAUSE_SECONDS = 0.0005


class Producer(ABC):
    """Its signals leave in the order of the calls, and no call waits for the GPU or the consumer.

    It is for one thread at a time.
    """

    def __init__(self, outlet: Outlet) -> None:
        self._outlet: Outlet | None = outlet
        self._held = ExitStack()  # given up once no signal can leave
        self._process = os.getpid()
        self._issued = 0

    def layer_done(self, layer: int, stream: Any = None) -> None:
        """Layers 0 to `layer` are written: now, or once `stream` has run all that is queued on it.

        From then on, what this step wrote in them is the sending engine's until the transfer's outcome.
        """
        self._issue(self._signal_for(whole("layer", layer, 0, MAX_LAYERS - 1)), stream)

    def close(self, timeout: float = 5.0) -> None:
        """Signals that have not left within `timeout` never will."""
        patience = seconds("timeout", timeout)
        if self._outlet is None or self._process != os.getpid():
            return
        try:
            self._wait_for(self._issued, patience)
        except Error:
            pass  # the queue is gone, and with it anyone to tell
        finally:
            self._outlet.close()
            self._outlet = None
            self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _signal_for(self, layer: int) -> bytes: ...

    def _issue(self, signal: bytes, stream: Any) -> None:
        if self._issued - self._delivered() >= MAX_UNSENT_SIGNALS:
            raise Error(
                f"{MAX_UNSENT_SIGNALS:,} signals wait for the stream or the consumer, which is the limit"
            )
        launch = launch_on(stream)
        self._issued += 1
        require_success(self._open_outlet().issue(signal, *launch))

    def _delivered(self) -> int:
        try:
            return self._open_outlet().delivered()
        except OSError as problem:
            raise Error(f"the queue takes no more signals, and may have been removed: {problem}") from None

    def _wait_for(self, count: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self._delivered() < count:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_PAUSE_SECONDS)
        return True

    def _open_outlet(self) -> Outlet:
        if self._process != os.getpid():
            raise Error("the producer belongs to the process that this one was forked from")
        if self._outlet is None:
            raise Error("the producer is closed")
        return self._outlet


# Who may use what the two ends share. Whoever can write a signal can have unwritten blocks sent.


PRIVATE = 0o600
LARGEST_INT32 = 2**31 - 1


def checked_mode(mode: Any) -> int:
    bits = whole("mode", mode, 0, LARGEST_INT32)
    if bits & ~0o666 or bits & PRIVATE != PRIVATE:
        raise Error(f"mode must be read and write permissions that include 0o600, not {bits:#o}")
    return bits


def require_own(what: str, owner: int, mode: int) -> None:
    """Names are easy to guess, so another user may have been there first."""
    if mode == PRIVATE and owner != os.geteuid():
        raise Error(f"{what} belongs to user {owner}; to share signals between users, pass mode=0o666")


# How a relay learns that a producer has ended, which the signals themselves do not show.


CLAIM_SECONDS = 1.0


class ProducerProcess:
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


class ProducerLock:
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
