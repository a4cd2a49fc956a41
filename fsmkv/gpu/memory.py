"""Memory that a kernel can reach: allocating it, and pinning the host's."""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.gpu import background, cuda

ROW = struct.Struct("=Q5q")  # a layer's address and strides, as `native.HostLayers.rows` gives them

_PORTABLE_AND_MAPPED = 3  # for cudaHostAlloc and cudaHostRegister alike: every device reaches it
_SLOW_RELEASE_SECONDS = 5.0


@attrs.frozen(eq=False)
class DeviceLayers:
    """Where a cache's layers lie, at addresses that a kernel can use."""

    device: int | None  # None for pinned host memory, which every device reaches
    shape: tuple[int, ...]
    itemsize: int
    rows: bytes
    owner: object = None  # keeps the memory alive
    is_plain: bool = False  # from `cudaMalloc`, the only kind that peer access and IPC handles cover
    is_remote: bool = False  # mapped for `device`, but in another GPU's memory

    def spans(self) -> list[range]:
        rows = ROW.iter_unpack(self.rows)
        return [span(address, self.shape, strides, self.itemsize) for address, *strides in rows]


def layers_of(views: Sequence[Any]) -> DeviceLayers:
    rows = b"".join(ROW.pack(view.data.ptr, *view.strides) for view in views)
    return DeviceLayers(views[0].data.device_id, views[0].shape, views[0].itemsize, rows, views)


def span(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> range:
    """The addresses from a view's lowest byte to its highest."""
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return range(address + below, address + above + itemsize)


class Buffer(NamedTuple):
    address: int
    nbytes: int
    device: int | None  # None for pinned memory
    memory: Any  # the same bytes: a memoryview if they are pinned, and otherwise a CuPy array

    def part(self, start: int, nbytes: int) -> "Buffer":
        return Buffer(self.address + start, nbytes, self.device, self.memory[start : start + nbytes])

    def split(self, count: int) -> list["Buffer"]:
        size = self.nbytes // count
        return [self.part(index * size, size) for index in range(count)]


class _Allocation:
    """Whichever thread drops the last reference does not wait for the memory to be freed."""

    def __init__(self, device: int, address: int, free: Callable[[int], object]) -> None:
        background.release_with(self, device, partial(free, address))


def allocate_pinned(device: int, nbytes: int) -> Buffer:
    with cuda.on(device):
        address = cuda.runtime().hostAlloc(nbytes, _PORTABLE_AND_MAPPED)
    memory: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    memory.owner = _Allocation(device, address, cuda.runtime().freeHost)
    return Buffer(address, nbytes, None, memoryview(memory).cast("B"))


def allocate_on_device(device: int, nbytes: int) -> Buffer:
    with cuda.on(device):
        address = cuda.runtime().malloc(nbytes)
    return adopt(device, address, nbytes, cuda.runtime().free)


def adopt(device: int, address: int, nbytes: int, free: Callable[[int], object]) -> Buffer:
    """Device memory that is given to `free` once no view of it is left."""
    cupy, owner = cuda.cupy(), _Allocation(device, address, free)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, owner, device), 0)
    return Buffer(address, nbytes, device, cupy.ndarray((nbytes,), "uint8", pointer))


def free_bytes(device: int) -> int:
    cuda.require_device(device)
    background.wait(_SLOW_RELEASE_SECONDS)
    with cuda.on(device):
        return int(cuda.runtime().memGetInfo()[0])


def zeros(device: int, count: int, dtype: np.dtype[Any]) -> Any:
    """An allocation of its own, which CUDA IPC can export whatever allocator the process has chosen."""
    buffer, runtime = allocate_on_device(device, count * dtype.itemsize), cuda.runtime()
    with cuda.on(device):
        stream = cuda.new_stream()
        try:
            runtime.memsetAsync(buffer.address, 0, buffer.nbytes, stream)
            runtime.streamSynchronize(stream)
        finally:
            runtime.streamDestroy(stream)
    return cuda.cupy().ndarray((count,), dtype, buffer.memory.data)


def pin(device: int, array: NDArray[Any]) -> None:
    """Pin an array made by `frombuffer`, for as long as any view of it lives. Raises `CudaError`."""
    address, runtime = array.ctypes.data, cuda.runtime()
    with cuda.on(device):
        runtime.hostRegister(address, array.nbytes, _PORTABLE_AND_MAPPED)
        unpin = partial(lambda _still_mapped: runtime.hostUnregister(address), array.base)
        background.release_with(array, device, unpin)


def is_pinned(device: int, layers: DeviceLayers) -> bool:
    """Whether a kernel can use all of some host memory, at the host's own addresses."""
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        return all(
            cuda.runtime().pointerGetAttributes(span.start).devicePointer == span.start
            and span.stop <= cuda.allocation_holding(span.start).stop
            for span in layers.spans()
        )
    return False
