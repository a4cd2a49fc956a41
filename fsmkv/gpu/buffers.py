"""Contiguous memory that a kernel can reach, and the pinning of host memory."""

import contextlib
import ctypes
import weakref
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fsmkv.gpu import cuda
from fsmkv.gpu.moves import Pool

_PORTABLE_AND_MAPPED = 3  # for cudaHostAlloc and cudaHostRegister alike: every device reaches it


class Buffer(NamedTuple):
    address: int
    nbytes: int
    device: int | None  # None for pinned memory
    memory: Any  # the same bytes: a memoryview if they are pinned, and otherwise a CuPy array

    def part(self, start: int, nbytes: int) -> "Buffer":
        return Buffer(self.address + start, nbytes, self.device, self.memory[start : start + nbytes])


class _Allocation:
    """Whichever thread drops the last reference does not wait for the memory to be freed."""

    def __init__(self, device: int, address: int, free: Any) -> None:
        weakref.finalize(self, cuda.in_background(device, partial(free, address))).atexit = False


def pinned(device: int, nbytes: int) -> Buffer:
    with cuda.on(device):
        address = cuda.runtime().hostAlloc(nbytes, _PORTABLE_AND_MAPPED)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    memory.owner = _Allocation(device, address, cuda.runtime().freeHost)
    return Buffer(address, nbytes, None, memoryview(memory).cast("B"))


def on_device(device: int, nbytes: int) -> Buffer:
    with cuda.on(device):
        address = cuda.runtime().malloc(nbytes)
    owner = _Allocation(device, address, cuda.runtime().free)
    cupy = cuda.cupy()
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, owner, device), 0)
    return Buffer(address, nbytes, device, cupy.ndarray((nbytes,), "uint8", pointer))


def pin(device: int, array: NDArray[Any]) -> None:
    """Pin an array made by `frombuffer`, for as long as any view of it lives. CUDA may refuse."""
    address, runtime = array.ctypes.data, cuda.runtime()
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        runtime.hostRegister(address, array.nbytes, _PORTABLE_AND_MAPPED)
        unpin = partial(lambda _still_mapped: runtime.hostUnregister(address), array.base)
        weakref.finalize(array, cuda.in_background(device, unpin)).atexit = False


def is_pinned(device: int, pool: Pool) -> bool:
    """Whether a kernel can use all of some host memory, at the host's own addresses."""
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        return all(
            cuda.runtime().pointerGetAttributes(span.start).devicePointer == span.start
            and span.stop <= cuda.allocation_holding(span.start).stop
            for span in pool.spans()
        )
    return False
