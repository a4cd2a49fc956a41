"""CuPy and the CUDA driver, loaded on first use.

CuPy makes every call that it can. The rest go to the driver, whose functions are listed here: CuPy lacks
some, holds the GIL through others that may wait for the device, and cannot be called from a C thread.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from fsmkv import native
from fsmkv.errors import Error

HANDLE_BYTES = 64
_LAZY_PEER_ACCESS = 1
_RELAXED_CAPTURE_MODE = 2
_PEER_ACCESS_ALREADY_ENABLED = 704

CudaError = RuntimeError  # the only base that CuPy's runtime and driver errors share


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


# These keep the GIL. They take a microsecond or two, and beside busy Python it takes 5 ms to win it back.
QUICK_CALLS = {
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
}
SLOW_CALLS = {
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), Handle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
}
WAITER_CALLS = "cuThreadExchangeStreamCaptureMode", "cuCtxSetCurrent", "cuEventSynchronize"

_releasing: set[threading.Thread] = set()


@functools.cache
def cupy() -> Any:
    """Raises `Error` unless CuPy is installed and has a GPU."""
    try:
        module = importlib.import_module("cupy")
    except ImportError as problem:
        remedy = "pip install '.[cuda12]' or '.[cuda13]'"
        raise Error(f"a GPU needs CuPy ({remedy}), which did not load: {problem}") from None
    try:
        module.cuda.runtime.getDeviceCount()
    except CudaError as problem:
        raise Error(f"CUDA finds no GPU that it can use: {problem}") from None
    return module


def runtime() -> Any:
    return cupy().cuda.runtime


def require_device(device: int) -> None:
    if device >= (count := runtime().getDeviceCount()):
        raise Error(f"there is no cuda:{device}: CUDA sees {count} GPU{'s' * (count != 1)}")


@contextlib.contextmanager
def on(device: int) -> Iterator[None]:
    """Leaves the thread as it was, where CuPy's own `with Device` would leave it a context on device 0.

    Calls made within it spoil no graph that some thread is capturing.
    """
    mode = byref(c_int(_RELAXED_CAPTURE_MODE))
    _call("cuCtxPushCurrent_v2", _context(device))
    _function("cuThreadExchangeStreamCaptureMode")(mode)
    try:
        yield
    finally:
        _function("cuThreadExchangeStreamCaptureMode")(mode)
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def on_for_kernels(device: int) -> contextlib.AbstractContextManager[None]:
    """As `on`, except that a thread with no context keeps that of device 0, which is its default anyway.

    CuPy checks for a context only at a thread's first kernel on a device, and would fail the caller's next.
    """
    if device == 0:
        context, current = _context(device), c_void_p()
        _call("cuCtxGetCurrent", byref(current))
        if not current:
            _call("cuCtxSetCurrent", context)
    return on(device)


def stay_on(device: int) -> None:
    """For a thread of the engine's own, on which some library will use the device."""
    _call("cuCtxSetCurrent", _context(device))
    _call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE_MODE)))


def new_stream(priority: int = 0) -> int:
    """One that never waits for the default stream."""
    return int(runtime().streamCreateWithPriority(runtime().streamNonBlocking, priority))


def new_event() -> int:
    """One that is waited for asleep, and not by spinning."""
    return int(runtime().eventCreateWithFlags(runtime().eventBlockingSync | runtime().eventDisableTiming))


def post_after(device: int, event: int, waiter: native.CudaEventWaiter, number: int) -> None:
    """A fault on the device ends the wait too, so the waiter always reports the number."""
    try:
        waiter.post_after(number, _context(device), event, _addresses(WAITER_CALLS))
    except OSError as problem:
        raise CudaError(f"no thread to wait on: {problem}") from None


def explain(status: int) -> str:
    return failure(cupy().cuda.driver.CUDADriverError(status))


def failure(problem: Exception) -> str:
    return f"CUDA failed with {problem}"


def allocation_holding(address: int) -> range:
    start, size = c_uint64(), c_size_t()
    _call("cuMemGetAddressRange_v2", byref(start), byref(size), address)
    return range(start.value, start.value + size.value)


def open_handle(handle: bytes) -> int:
    address = c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(address), Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return address.value


def close_handle(address: int) -> None:
    _call("cuIpcCloseMemHandle", address)


@functools.cache
def can_read(reader: int, owner: int) -> bool:
    """Whether one device reaches what `cudaMalloc` gave on another. It turns that access on."""
    try:
        with on(reader):
            if not runtime().deviceCanAccessPeer(reader, owner):
                return False
            runtime().deviceEnablePeerAccess(owner)
    except CudaError as problem:
        return getattr(problem, "status", None) == _PEER_ACCESS_ALREADY_ENABLED
    return True


def release_with(owner: object, device: int, release: Callable[[], object]) -> None:
    """Once `owner` is collected, give its memory back on a thread of its own.

    CUDA makes such calls wait for whatever the device is running.
    """
    process = os.getpid()

    def run() -> None:
        with contextlib.suppress(CudaError), on(device):  # after a fault, only an exit frees anything
            release()
        _releasing.discard(threading.current_thread())

    def start() -> None:
        if os.getpid() == process:
            thread = threading.Thread(target=run, name="fsmkv-release", daemon=False)
            _releasing.add(thread)
            try:
                thread.start()
            except RuntimeError:  # the interpreter is ending, or has no thread left
                _releasing.discard(thread)

    weakref.finalize(owner, start).atexit = False


def wait_for_releases(seconds: float) -> None:
    for thread in list(_releasing):
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(seconds)


def open_library(*, keep_gil: bool) -> Any:
    return (ctypes.PyDLL if keep_gil else ctypes.CDLL)("libcuda.so.1")


@functools.cache
def _function(name: str) -> Any:
    function = getattr(open_library(keep_gil=name in QUICK_CALLS), name)
    function.argtypes = (QUICK_CALLS | SLOW_CALLS)[name]
    return function


@functools.cache
def _addresses(names: tuple[str, ...]) -> tuple[int, ...]:
    return tuple(ctypes.cast(_function(name), c_void_p).value or 0 for name in names)


def _call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        raise cupy().cuda.driver.CUDADriverError(status)


@functools.cache
def _context(device: int) -> int:
    """The one that CuPy and PyTorch use."""
    handle, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(handle), device)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context.value or 0
