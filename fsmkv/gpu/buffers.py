"""Contiguous memory that a kernel can reach, and the pinning of host memory."""

import contextlib
import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fsmkv.gpu import cuda
from fsmkv.gpu.moves import DevicePool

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

    def __init__(self, device: int, address: int, free: Callable[[int], object]) -> None:
        cuda.release_with(self, device, partial(free, address))


def pinned(device: int, nbytes: int) -> Buffer:
    with cuda.on(device):
        address = cuda.runtime().hostAlloc(nbytes, _PORTABLE_AND_MAPPED)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    memory.owner = _Allocation(device, address, cuda.runtime().freeHost)
    return Buffer(address, nbytes, None, memoryview(memory).cast("B"))


def on_device(device: int, nbytes: int) -> Buffer:
    with cuda.on(device):
        address = cuda.runtime().malloc(nbytes)
    return adopt(device, address, nbytes, cuda.runtime().free)


def adopt(device: int, address: int, nbytes: int, free: Callable[[int], object]) -> Buffer:
    """Device memory that is given to `free` once no view of it is left."""
    cupy, owner = cuda.cupy(), _Allocation(device, address, free)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, owner, device), 0)
    return Buffer(address, nbytes, device, cupy.ndarray((nbytes,), "uint8", pointer))


def pin(device: int, array: NDArray[Any]) -> None:
    """Pin an array made by `frombuffer`, for as long as any view of it lives. CUDA may refuse."""
    address, runtime = array.ctypes.data, cuda.runtime()
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        runtime.hostRegister(address, array.nbytes, _PORTABLE_AND_MAPPED)
        unpin = partial(lambda _still_mapped: runtime.hostUnregister(address), array.base)
        cuda.release_with(array, device, unpin)


def is_pinned(device: int, pool: DevicePool) -> bool:
    """Whether a kernel can use all of some host memory, at the host's own addresses."""
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        return all(
            cuda.runtime().pointerGetAttributes(span.start).devicePointer == span.start
            and span.stop <= cuda.allocation_holding(span.start).stop
            for span in pool.spans()
        )
    return False
