"""Lets another engine on this host read a device cache: by CUDA IPC, or directly if it shares the process."""

import contextlib
import secrets
import weakref
from functools import partial

import attrs
import msgspec

from fsmkv.gpu import cuda
from fsmkv.gpu.moves import ROW, DevicePool

_TOKEN_BYTES = 16

# A process cannot open its own handles.
_exported_here: weakref.WeakValueDictionary[bytes, DevicePool] = weakref.WeakValueDictionary()


class Export(msgspec.Struct, frozen=True, array_like=True):
    """Each row's address is an offset into an allocation, which may be a caching allocator's larger block."""

    token: bytes
    handles: list[bytes]  # none if IPC cannot export the memory
    allocations: list[int]  # for each layer, an index into `handles`
    rows: bytes


def export(pool: DevicePool) -> tuple[DevicePool, Export]:
    """The pool, now knowing whether it is plain, and what to tell a peer for as long as that pool lives."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    try:
        exported = _export(pool, token)
    except (cuda.CudaError, ValueError):
        exported = Export(token, [], [], b"")
    pool = _exported_here[token] = attrs.evolve(pool, is_plain=bool(exported.handles))
    return pool, exported


class Import:
    """A peer's cache. Its handles are opened when a device first reads it, and closed once nothing does."""

    def __init__(self, exported: Export, shape: tuple[int, ...], itemsize: int, layers: int) -> None:
        self._exported, self._shape, self._itemsize, self._layers = exported, shape, itemsize, layers
        self._pools: dict[int, DevicePool | None] = {}

    def pool_for(self, device: int) -> DevicePool | None:
        """None if the peer must send the bytes instead."""
        if (here := _exported_here.get(self._exported.token)) is not None:
            return here  # which is held only by the jobs that read it
        if device not in self._pools:
            self._pools[device] = None
            with contextlib.suppress(cuda.CudaError, ValueError):
                self._pools[device] = self._open(device)
        return self._pools[device]

    def _open(self, device: int) -> DevicePool:
        _, handles, allocations, offsets = msgspec.structs.astuple(self._exported)
        if not len(handles) <= len(allocations) == self._layers == len(offsets) / ROW.size:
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
        pool = DevicePool(device, self._shape, self._itemsize, packed, mappings)
        _require_within(pool, regions)
        return pool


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


def _export(pool: DevicePool, token: bytes) -> Export:
    assert pool.device is not None
    with cuda.on(pool.device):
        regions = [cuda.allocation_holding(span.start) for span in pool.spans()]
        _require_within(pool, regions)
        indexes = {region.start: index for index, region in enumerate(dict.fromkeys(regions))}
        handles = [cuda.runtime().ipcGetMemHandle(start) for start in indexes]
    rows = zip(regions, ROW.iter_unpack(pool.rows), strict=True)
    offsets = b"".join(ROW.pack(address - region.start, *strides) for region, (address, *strides) in rows)
    return Export(token, handles, [indexes[region.start] for region in regions], offsets)


def _require_within(pool: DevicePool, regions: list[range]) -> None:
    """A stray access would end all CUDA work in this process."""
    for span, region in zip(pool.spans(), regions, strict=True):
        if span.start < region.start or span.stop > region.stop:
            raise ValueError("a layer reaches outside its allocation")
