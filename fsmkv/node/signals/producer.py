"""Prefill's end, for the words and the queue alike, and the rules on who may use what the two ends share."""

import ctypes
import functools
import os
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

from fsmkv.entities.checks import seconds
from fsmkv.errors import Error, shown
from fsmkv.layout.layout import MAX_LAYERS
from fsmkv.layout.numbers import whole
from fsmkv.native import SignalWriter

MAX_UNSENT_SIGNALS = 8192
LARGEST_INT32 = 2**31 - 1
PRIVATE_MODE = 0o600
CUDA_DRIVER = "libcuda.so.1"


class Producer(ABC):
    """Its signals leave in the order of the calls, and no call waits for the GPU or the consumer.

    It is for one thread at a time.
    """

    def __init__(self, writer: SignalWriter) -> None:
        self._writer: SignalWriter | None = writer
        self._resources = ExitStack()  # released once no signal can leave
        self._pid = os.getpid()
        self._issued = 0

    def layer_done(self, layer: int, stream: Any = None) -> None:
        """Layers 0 to `layer` are written: now, or once `stream` has run all that is queued on it.

        From then on, what this step wrote in them is the sending engine's until the transfer's outcome.
        """
        self._issue(self._signal_for(whole("layer", layer, 0, MAX_LAYERS - 1)), stream)

    def close(self, timeout: float = 5.0) -> None:
        """Signals that have not left within `timeout` never will."""
        timeout = seconds("timeout", timeout)
        if self._writer is None or self._pid != os.getpid():
            return
        try:
            self._wait_for(self._issued, timeout)
        except Error:
            pass  # the queue is gone, and with it anyone to tell
        finally:
            self._writer.close()
            self._writer = None
            self._resources.close()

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
        launch = _launch_on(stream)
        self._issued += 1
        _require_success(self._open_writer().issue(signal, *launch))

    def _delivered(self) -> int:
        try:
            return self._open_writer().delivered()
        except OSError as problem:
            raise Error(f"the queue takes no more signals, and may have been removed: {problem}") from None

    def _wait_for(self, count: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while (delivered := self._delivered()) < count:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._open_writer().wait(delivered, left)
        return True

    def _open_writer(self) -> SignalWriter:
        if self._pid != os.getpid():
            raise Error("the producer belongs to the process that this one was forked from")
        if self._writer is None:
            raise Error("the producer is closed")
        return self._writer


def checked_mode(mode: Any) -> int:
    bits = whole("mode", mode, 0, LARGEST_INT32)
    if bits & ~0o666 or bits & PRIVATE_MODE != PRIVATE_MODE:
        raise Error(f"mode must be read and write permissions that include 0o600, not {bits:#o}")
    return bits


def require_own(what: str, owner: int, mode: int) -> None:
    """Whoever can write a signal can have unwritten blocks sent, and the names are easy to guess."""
    if mode == PRIVATE_MODE and owner != os.geteuid():
        raise Error(f"{what} belongs to user {owner}; to share signals between users, pass mode=0o666")


# A signal is queued on a CUDA stream as a C function, through the driver. CuPy's `launchHostFunc` will not
# do: it wraps a Python callable, which makes the stream wait for the GIL.


class _Launch(NamedTuple):
    """The addresses of `cuLaunchHostFunc` and of a stream."""

    function: int
    stream: int


_AT_ONCE = _Launch(0, 0)


def _launch_on(stream: Any) -> _Launch:
    if stream is None:
        return _AT_ONCE
    handle, driver, is_capturing = _stream_handle(stream), _load_driver(CUDA_DRIVER), ctypes.c_int()
    _require_success(driver.cuStreamIsCapturing(ctypes.c_void_p(handle), ctypes.byref(is_capturing)))
    if is_capturing.value:
        raise Error("stream is being captured in a CUDA graph, which would repeat one step's signals")
    return _Launch(ctypes.cast(driver.cuLaunchHostFunc, ctypes.c_void_p).value or 0, handle)


def _require_success(result: int) -> None:
    if result:
        name = ctypes.c_char_p()
        _load_driver(CUDA_DRIVER).cuGetErrorName(result, ctypes.byref(name))
        raise Error(f"the stream takes no signal: {(name.value or b'CUDA error %d' % result).decode()}")


def _stream_handle(stream: Any) -> int:
    for name in ("cuda_stream", "ptr"):  # PyTorch's, and CuPy's
        if hasattr(stream, name):
            return int(getattr(stream, name))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if not isinstance(stream, int):
        raise Error(f"stream must be a CuPy or PyTorch stream, or a CUDA handle, not {shown(stream)}")
    return whole("stream", stream, 0, 2**64 - 1)


@functools.cache
def _load_driver(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as problem:
        raise Error(f"stream needs NVIDIA's driver, which cannot be loaded: {problem}") from None
