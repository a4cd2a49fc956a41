"""Memory that a kernel can reach: allocating it, pinning the host's, and sharing it between processes."""

import contextlib
import ctypes
import secrets
import struct
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs
import msgspec
import numpy as np
from numpy.typing import NDArray

from fsmkv.gpu import cuda

ROW = struct.Struct("=Q5q")  # a layer's address and strides, as `native.HostLayers.rows` gives them

_PORTABLE_AND_MAPPED = 3  # for cudaHostAlloc and cudaHostRegister alike: every device reaches it
_SLOW_RELEASE_SECONDS = 5.0
_TOKEN_BYTES = 16


@attrs.frozen(eq=False)
class DeviceLayers:
    """Where a cache's layers lie, at addresses that a kernel can use."""

    device: int | None  # None for pinned host memory, which every device reaches
    shape: tuple[int, ...]
    itemsize: int
    rows: bytes
    owner: object = None  # keeps the memory alive
    is_plain: bool = False  # from `cudaMalloc`, the only kind that peer access and IPC cover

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


class _Allocation:
    """Whichever thread drops the last reference does not wait for the memory to be freed."""

    def __init__(self, device: int, address: int, free: Callable[[int], object]) -> None:
        cuda.release_with(self, device, partial(free, address))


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
    cuda.wait_for_releases(_SLOW_RELEASE_SECONDS)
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
    """Pin an array made by `frombuffer`, for as long as any view of it lives. CUDA may refuse."""
    address, runtime = array.ctypes.data, cuda.runtime()
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        runtime.hostRegister(address, array.nbytes, _PORTABLE_AND_MAPPED)
        unpin = partial(lambda _still_mapped: runtime.hostUnregister(address), array.base)
        cuda.release_with(array, device, unpin)


def is_pinned(device: int, layers: DeviceLayers) -> bool:
    """Whether a kernel can use all of some host memory, at the host's own addresses."""
    with contextlib.suppress(cuda.CudaError), cuda.on(device):
        return all(
            cuda.runtime().pointerGetAttributes(span.start).devicePointer == span.start
            and span.stop <= cuda.allocation_holding(span.start).stop
            for span in layers.spans()
        )
    return False


# A process cannot open its own handles.
_exported_here: weakref.WeakValueDictionary[bytes, DeviceLayers] = weakref.WeakValueDictionary()


class Export(msgspec.Struct, frozen=True, array_like=True):
    """Lets another engine on this host read a device cache: by CUDA IPC, or directly in the same process.

    Each row's address is an offset into an allocation, which may be a caching allocator's larger block.
    """

    token: bytes
    handles: list[bytes]  # none if IPC cannot export the memory
    allocations: list[int]  # for each layer, an index into `handles`
    rows: bytes


def export(layers: DeviceLayers) -> tuple[DeviceLayers, Export]:
    """The layers, now knowing whether they are plain, and what to tell a peer for as long as they live."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    try:
        exported = _export(layers, token)
    except (cuda.CudaError, ValueError):
        exported = Export(token, [], [], b"")
    layers = _exported_here[token] = attrs.evolve(layers, is_plain=bool(exported.handles))
    return layers, exported


class Import:
    """A peer's cache. Its handles are opened when a device first reads it, and closed once nothing does."""

    def __init__(self, exported: Export, shape: tuple[int, ...], itemsize: int, count: int) -> None:
        self._exported, self._shape, self._itemsize, self._count = exported, shape, itemsize, count
        self._opened: dict[int, DeviceLayers | None] = {}

    def layers_for(self, device: int) -> DeviceLayers | None:
        """None if the peer must send the bytes instead."""
        if (here := _exported_here.get(self._exported.token)) is not None:
            return here  # which is held only by the jobs that read it
        if device not in self._opened:
            self._opened[device] = None
            with contextlib.suppress(cuda.CudaError, ValueError):
                self._opened[device] = self._open(device)
        return self._opened[device]

    def _open(self, device: int) -> DeviceLayers:
        _, handles, allocations, offsets = msgspec.structs.astuple(self._exported)
        if not len(handles) <= len(allocations) == self._count == len(offsets) / ROW.size:
            raise ValueError("the export does not describe each layer")
        if {len(handle) for handle in handles} != {cuda.HANDLE_BYTES}:
            raise ValueError("the export has no handles, or a broken one")
        if not all(0 <= index < len(handles) for index in allocations):
            raise ValueError("the export names a handle that it lacks")
        mappings = _Mappings(device)
        with cuda.on(device):
            opened = [mappings.open(handle) for handle in handles]
        regions = [opened[index] for index in allocations]
        rows = list(zip(regions, ROW.iter_unpack(offsets), strict=True))
        if any(offset >= len(region) for region, (offset, *_) in rows):
            raise ValueError("a layer starts outside its allocation")
        packed = b"".join(ROW.pack(region.start + offset, *strides) for region, (offset, *strides) in rows)
        layers = DeviceLayers(device, self._shape, self._itemsize, packed, mappings)
        _require_within(layers, regions)
        return layers


class _Mappings:
    def __init__(self, device: int) -> None:
        self._addresses: list[int] = []
        cuda.release_with(self, device, partial(_close, self._addresses))

    def open(self, handle: bytes) -> range:
        self._addresses.append(cuda.open_handle(handle))
        return cuda.allocation_holding(self._addresses[-1])


def _close(addresses: list[int]) -> None:
    for address in addresses:
        cuda.close_handle(address)


def _export(layers: DeviceLayers, token: bytes) -> Export:
    assert layers.device is not None
    with cuda.on(layers.device):
        regions = [cuda.allocation_holding(span.start) for span in layers.spans()]
        _require_within(layers, regions)
        indexes = {region.start: index for index, region in enumerate(dict.fromkeys(regions))}
        handles = [cuda.runtime().ipcGetMemHandle(start) for start in indexes]
    rows = zip(regions, ROW.iter_unpack(layers.rows), strict=True)
    offsets = b"".join(ROW.pack(address - region.start, *strides) for region, (address, *strides) in rows)
    return Export(token, handles, [indexes[region.start] for region in regions], offsets)


def _require_within(layers: DeviceLayers, regions: list[range]) -> None:
    """A stray access would end all CUDA work in this process."""
    for span, region in zip(layers.spans(), regions, strict=True):
        if span.start < region.start or span.stop > region.stop:
            raise ValueError("a layer reaches outside its allocation")
