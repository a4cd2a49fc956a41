"""CuPy and the CUDA driver, loaded on first use.

CuPy makes every call that it can. The rest go to the driver, whose functions are listed here: CuPy lacks
some, holds the GIL through others that may wait for the device, and cannot be called from a C thread.
"""

import contextlib
import ctypes
import functools
import importlib
import struct
import threading
from collections.abc import Iterator
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

from fsmkv.errors import Error

HANDLE_BYTES = 64
NOT_READY = 600
BY_DESCRIPTOR = 1
ON_A_DEVICE = 1
READ_ONLY = 1
_UUID_BYTES = 16
_LAZY_PEER_ACCESS = 1
_RELAXED_CAPTURE_MODE = 2
_PEER_ACCESS_ALREADY_ENABLED = 704

CudaError = RuntimeError  # the only base that CuPy's runtime and driver errors share


class Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * HANDLE_BYTES),)


class Access(ctypes.Structure):
    """`CUmemAccessDesc`"""

    _fields_ = (("location_type", c_int), ("location", c_int), ("flags", c_int))


# The threads that are within `on`. One may be freeing memory, which holds up other calls until the device is
# idle. Those must then not keep the GIL, since the device may be waiting for Python.
threads_inside: list[int] = []

# Otherwise these keep it. They wait for no kernel, and beside busy Python it takes 5 ms to win it back.
QUICK_CALLS = {
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuStreamWriteValue32_v2": (c_void_p, c_uint64, c_uint32, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuMemRetainAllocationHandle": (POINTER(c_uint64), c_void_p),
    "cuMemExportToShareableHandle": (POINTER(c_int), c_uint64, c_int, c_uint64),
    "cuMemImportFromShareableHandle": (POINTER(c_uint64), c_void_p, c_int),
    "cuMemRelease": (c_uint64,),
    "cuMemMap": (c_uint64, c_size_t, c_size_t, c_uint64, c_uint64),
}
SLOW_CALLS = {
    "cuInit": (c_uint,),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), Handle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
    "cuMemAddressReserve": (POINTER(c_uint64), c_size_t, c_size_t, c_uint64, c_uint64),
    "cuMemSetAccess": (c_uint64, c_size_t, POINTER(Access), c_size_t),
    "cuMemUnmap": (c_uint64, c_size_t),
    "cuMemAddressFree": (c_uint64, c_size_t),
}
WAITER_CALLS = (  # as `Driver` in `cuda_wait.c` lists them
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuThreadExchangeStreamCaptureMode",
    "cuMemcpyHtoDAsync_v2",
    "cuLaunchKernel",
    "cuStreamWriteValue32_v2",
    "cuEventRecord",
    "cuEventSynchronize",
)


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
    call("cuCtxPushCurrent_v2", _context(device))
    _function("cuThreadExchangeStreamCaptureMode")(mode)
    threads_inside.append(thread := threading.get_ident())
    try:
        yield
    finally:
        threads_inside.remove(thread)
        _function("cuThreadExchangeStreamCaptureMode")(mode)
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


def on_for_kernels(device: int) -> contextlib.AbstractContextManager[None]:
    """As `on`, except that a thread with no context keeps that of device 0, which is its default anyway.

    CuPy checks for a context only at a thread's first kernel on a device, and would fail the caller's next.
    """
    if device == 0:
        context, current = _context(device), c_void_p()
        call("cuCtxGetCurrent", byref(current))
        if not current:
            call("cuCtxSetCurrent", context)
    return on(device)


def stay_on(device: int) -> None:
    """For a thread of the engine's own, on which some library will use the device."""
    call("cuCtxSetCurrent", _context(device))
    call("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED_CAPTURE_MODE)))


def new_stream(priority: int = 0) -> int:
    """One that never waits for the default stream."""
    return int(runtime().streamCreateWithPriority(runtime().streamNonBlocking, priority))


def new_event() -> int:
    """One that is waited for asleep, and not by spinning."""
    return int(runtime().eventCreateWithFlags(runtime().eventBlockingSync | runtime().eventDisableTiming))


@functools.cache
def for_the_waiter(device: int) -> tuple[bytes, int]:
    """What `native.CudaEventWaiter` needs in order to use a device: the driver's functions, and a context."""
    addresses = [ctypes.cast(_function(name), c_void_p).value for name in WAITER_CALLS]
    return struct.pack(f"{len(addresses)}P", *addresses), _context(device)


def explain(status: int) -> str:
    return failure(cupy().cuda.driver.CUDADriverError(status))


def failure(problem: Exception) -> str:
    return f"CUDA failed with {problem}"


def allocation_holding(address: int) -> range:
    start, size = c_uint64(), c_size_t()
    call("cuMemGetAddressRange_v2", byref(start), byref(size), address)
    return range(start.value, start.value + size.value)


@functools.cache
def uuid_of(device: int) -> bytes:
    uuid = ctypes.create_string_buffer(_UUID_BYTES)
    call("cuDeviceGetUuid_v2", uuid, _handle_of(device))
    return uuid.raw


def open_handle(handle: bytes) -> int:
    address = c_uint64()
    call("cuIpcOpenMemHandle_v2", byref(address), Handle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return address.value


def close_handle(address: int) -> None:
    call("cuIpcCloseMemHandle", address)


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


def open_library(*, keep_gil: bool) -> Any:
    return (ctypes.PyDLL if keep_gil else ctypes.CDLL)("libcuda.so.1")


@functools.cache
def _function(name: str, is_alone: bool = True) -> Any:
    function = getattr(open_library(keep_gil=is_alone and name in QUICK_CALLS), name)
    function.argtypes = (QUICK_CALLS | SLOW_CALLS)[name]
    return function


def call(name: str, *arguments: object) -> None:
    """One of the functions that are listed above. Raises `CudaError`."""
    is_alone = threads_inside.count(threading.get_ident()) == len(threads_inside)
    if status := _function(name, is_alone)(*arguments):
        raise cupy().cuda.driver.CUDADriverError(status)


@functools.cache
def _context(device: int) -> int:
    """The one that CuPy and PyTorch use."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), _handle_of(device))
    return context.value or 0


def _handle_of(device: int) -> int:
    handle = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(handle), device)
    return handle.value
