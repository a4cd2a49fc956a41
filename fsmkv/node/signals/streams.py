"""Finds the CUDA driver's call that queues a C function on a stream.

CuPy's `launchHostFunc` will not do: it wraps a Python callable, which makes the stream wait for the GIL.
"""

import ctypes
import functools
from typing import Any, NamedTuple

from fsmkv.errors import Error
from fsmkv.layout.numbers import whole

DRIVER = "libcuda.so.1"


class Launch(NamedTuple):
    """The addresses of `cuLaunchHostFunc` and of a stream."""

    function: int
    stream: int


AT_ONCE = Launch(0, 0)


def launch_on(stream: Any) -> Launch:
    if stream is None:
        return AT_ONCE
    handle, driver, is_capturing = _handle(stream), _driver(DRIVER), ctypes.c_int()
    require_success(driver.cuStreamIsCapturing(ctypes.c_void_p(handle), ctypes.byref(is_capturing)))
    if is_capturing.value:
        raise Error("stream is being captured in a CUDA graph, which would repeat one step's signals")
    return Launch(ctypes.cast(driver.cuLaunchHostFunc, ctypes.c_void_p).value or 0, handle)


def require_success(result: int) -> None:
    if result:
        name = ctypes.c_char_p()
        _driver(DRIVER).cuGetErrorName(result, ctypes.byref(name))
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
