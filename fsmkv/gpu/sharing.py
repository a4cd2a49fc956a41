"""Lets another engine on this host read a device cache in place.

A cache lies in *regions*, which may be a caching allocator's larger blocks. One from `cudaMalloc` is shared
by an IPC handle. Any other is taken for a row of *pieces* from `cuMemCreate`, such as PyTorch's expandable
segments and vLLM's own allocators make, and each piece is shared by a descriptor.
"""

import bisect
import contextlib
import ctypes
import os
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from ctypes import byref, c_int, c_uint64
from functools import partial
from itertools import accumulate
from typing import Annotated

import attrs
import msgspec

from fsmkv.errors import Error
from fsmkv.gpu import background, cuda
from fsmkv.gpu.memory import ROW, DeviceLayers
from fsmkv.gpu.obstacles import Cause, Obstacle

MAX_EXPORT_BYTES = 127 << 10  # it must fit in an exposure, and a piece takes five

_TOKEN_BYTES = 16
_close_keeping_gil = ctypes.PyDLL(None).close

Region = bytes | list[Annotated[int, msgspec.Meta(gt=0, lt=1 << 48)]]  # a handle, or its pieces' sizes

# A process cannot open its own handles.
_exported_here: weakref.WeakValueDictionary[bytes, DeviceLayers] = weakref.WeakValueDictionary()
_one_at_a_time = threading.Lock()  # two imports at once would give up the GIL for each piece


class Export(msgspec.Struct, frozen=True, array_like=True):
    """What a peer is told."""

    token: bytes  # by which an engine in the same process finds the cache
    gpu: bytes  # its UUID, since each process numbers its own
    regions: list[Region] = []
    indexes: list[int] = []  # of each layer's region
    rows: bytes = b""  # in which each address is an offset into that region
    obstacle: Obstacle | None = None

    @property
    def pieces(self) -> int:
        return sum(len(region) for region in self.regions if isinstance(region, list))

    def hindered_by(self, cause: Cause, detail: str) -> "Export":
        return Export(self.token, self.gpu, obstacle=Obstacle(cause, detail))


class Shareable:
    """One of this engine's device caches. Making it may be slow."""

    def __init__(self, layers: DeviceLayers) -> None:
        assert layers.device is not None
        self.device = layers.device
        self._pieces: list[int] = []  # their addresses
        self._handles: dict[int, int] = {}  # of the first and the last, once they have been shared
        self.export = Export(secrets.token_bytes(_TOKEN_BYTES), cuda.uuid_of(self.device))
        try:
            with cuda.on(self.device):
                self.export = self._describe(layers)
        except (cuda.CudaError, ValueError) as problem:
            self.export = self.export.hindered_by(Cause.MEMORY, cannot_be_shared(problem))
        is_plain = not (self.export.obstacle or self._pieces)
        self.layers = _exported_here[self.export.token] = attrs.evolve(layers, is_plain=is_plain)

    def descriptors(self) -> Iterator[int]:
        """A new one for each piece, which keeps its memory until it is closed. Raises `CudaError`."""
        with cuda.on(self.device):
            yield from map(_descriptor_of, self._pieces)
            for end in {*self._pieces[:1], *self._pieces[-1:]}:
                handle = self._handles[end] = _retain(end)  # so that no later piece is given its number
                background.release_with(self, self.device, partial(_release, [handle]))

    def require_same_memory(self, name: str) -> None:
        """An allocator that sleeps puts new memory at the old addresses, and peers would read the old."""
        if self._handles and (change := self._find_change()):
            raise Error(
                f"{name} has lost the memory that it shared with its peers ({change}). If its allocator "
                "sleeps, close the cache before that, and register it again afterwards"
            )

    def _find_change(self) -> str | None:
        try:
            with cuda.on(self.device):
                for address, shared in self._handles.items():
                    _release([handle := _retain(address)])
                    if handle != shared:
                        return "other memory is in its place"
        except cuda.CudaError as problem:
            return cuda.failure(problem)
        return None

    def _describe(self, layers: DeviceLayers) -> Export:
        spans = layers.spans()
        found = _allocations_under(spans)
        starts = [allocations[0].start for allocations in found]
        indexes = [bisect.bisect_right(starts, span.start) - 1 for span in spans]
        rows = zip(indexes, ROW.iter_unpack(layers.rows), strict=True)
        offsets = b"".join(ROW.pack(address - starts[index], *strides) for index, (address, *strides) in rows)
        regions = [self._region_of(allocations) for allocations in found]
        exported = Export(self.export.token, self.export.gpu, regions, indexes, offsets)
        if len(msgspec.msgpack.encode(exported)) > MAX_EXPORT_BYTES:
            raise ValueError(f"its {exported.pieces:,} pieces are too many to describe")
        return exported

    def _region_of(self, allocations: list[range]) -> Region:
        if len(allocations) == 1:
            with contextlib.suppress(cuda.CudaError):
                return bytes(cuda.runtime().ipcGetMemHandle(allocations[0].start))
        self._pieces += [allocation.start for allocation in allocations]
        return [len(allocation) for allocation in allocations]


def cannot_be_shared(problem: Exception) -> str:
    return f"the source's memory cannot be shared ({problem})"


def _allocations_under(spans: Sequence[range]) -> list[list[range]]:
    """By region, in the order of their addresses. CUDA takes each piece for an allocation."""
    regions: list[list[range]] = []
    for span in sorted(spans, key=lambda span: span.start):
        if not regions or span.start >= regions[-1][-1].stop:
            regions.append([cuda.allocation_holding(span.start)])
        while (end := regions[-1][-1].stop) < span.stop:
            regions[-1].append(cuda.allocation_holding(end))
    return regions


def _retain(address: int) -> int:
    """The very handle by which that piece was mapped."""
    handle = c_uint64()
    cuda.call("cuMemRetainAllocationHandle", byref(handle), address)
    return handle.value


def _release(handles: list[int]) -> None:
    for handle in handles:
        cuda.call("cuMemRelease", handle)


def _descriptor_of(address: int) -> int:
    handle, descriptor = _retain(address), c_int(-1)
    try:
        cuda.call("cuMemExportToShareableHandle", byref(descriptor), handle, cuda.BY_DESCRIPTOR, 0)
    finally:
        _release([handle])
    os.set_inheritable(descriptor.value, False)
    return descriptor.value


class Files:
    """Descriptors that are open until they are closed, or nothing refers to this.

    There may be thousands, and a file object would give up the GIL to open each, and again to close it.
    """

    def __init__(self) -> None:
        self.listed: list[int] = []
        self.close = weakref.finalize(self, _close_all, self.listed)
        self.close.atexit = False


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        _close_keeping_gil(descriptors.pop())


class Import:
    """A peer's device cache. It stays mapped, and the `receipt` open, until nothing reads it."""

    def __init__(
        self,
        exported: Export,
        shape: tuple[int, ...],
        itemsize: int,
        count: int,
        pieces: Files,
        receipt: Files,
    ) -> None:
        self._exported, self._shape, self._itemsize, self._count = exported, shape, itemsize, count
        self._pieces, self._receipt = pieces, receipt
        self._handles: list[int] | None = None  # in the place of `pieces`, as descriptors are scarce

    def map(self, device: int) -> DeviceLayers | Obstacle:
        """It may wait for the device."""
        here = _exported_here.get(self._exported.token)
        if here is not None and (here.device == device or here.is_plain):
            return obstacle_between(device, here) or here
        if self._exported.obstacle:
            return self._exported.obstacle
        is_remote = False
        try:
            is_remote = self._exported.gpu != cuda.uuid_of(device)
            with _one_at_a_time, cuda.on(device):
                return self._map(device, is_remote)
        except (cuda.CudaError, ValueError) as problem:
            cause = Cause.PEER_ACCESS if is_remote else Cause.MAPPING
            return Obstacle(cause, f"cuda:{device} cannot map the source's cache ({problem})")

    def _map(self, device: int, is_remote: bool) -> DeviceLayers:
        exported = self._exported
        self._require_sound()
        mappings, handles = _Mappings(device, self._receipt), iter(self._import_pieces(device))
        mapped = [
            mappings.open(region) if isinstance(region, bytes) else mappings.assemble(region, handles)
            for region in exported.regions
        ]
        regions = [mapped[index] for index in exported.indexes]
        rows = list(zip(regions, ROW.iter_unpack(exported.rows), strict=True))
        if any(offset >= len(region) for region, (offset, *_) in rows):
            raise ValueError("a layer starts outside its region")
        packed = b"".join(ROW.pack(region.start + offset, *strides) for region, (offset, *strides) in rows)
        layers = DeviceLayers(device, self._shape, self._itemsize, packed, mappings, is_remote=is_remote)
        for span, region in zip(layers.spans(), regions, strict=True):
            if span.start < region.start or span.stop > region.stop:  # which would end all CUDA work here
                raise ValueError("a layer reaches outside its region")
        return layers

    def _require_sound(self) -> None:
        exported = self._exported
        regions = exported.regions
        if not len(regions) <= len(exported.indexes) == self._count == len(exported.rows) / ROW.size:
            raise ValueError("the export does not describe each layer")
        if not all(len(each) == cuda.HANDLE_BYTES if isinstance(each, bytes) else each for each in regions):
            raise ValueError("the export has a broken region")
        if not all(0 <= index < len(regions) for index in exported.indexes):
            raise ValueError("the export names a region that it lacks")

    def _import_pieces(self, device: int) -> list[int]:
        if self._handles is None:
            self._handles = []
            if self._pieces.listed:
                background.release_with(self, device, partial(_release, self._handles))
            try:
                for descriptor in self._pieces.listed:
                    handle = c_uint64()
                    cuda.call("cuMemImportFromShareableHandle", byref(handle), descriptor, cuda.BY_DESCRIPTOR)
                    self._handles.append(handle.value)
            finally:
                self._pieces.close()
        if len(self._handles) != self._exported.pieces:
            raise ValueError("some of its pieces are missing")
        return self._handles


def obstacle_between(device: int, layers: DeviceLayers) -> Obstacle | None:
    """None if a kernel on that device can use this process's memory."""
    if layers.device is None or layers.device == device:
        return None
    if not layers.is_plain:
        return Obstacle(Cause.MEMORY, f"the memory on cuda:{layers.device} is not from cudaMalloc")
    if not cuda.can_read(device, layers.device):
        return Obstacle(Cause.PEER_ACCESS, f"cuda:{device} has no peer access to cuda:{layers.device}")
    return None


class _Mappings:
    """The regions that one device has mapped."""

    def __init__(self, device: int, receipt: Files) -> None:
        self._device, self._undo = device, ExitStack()
        self._undo.callback(lambda _held_until_now: None, receipt)
        background.release_with(self, device, self._undo.close)

    def open(self, handle: bytes) -> range:
        address = cuda.open_handle(handle)
        self._undo.callback(cuda.close_handle, address)
        return cuda.allocation_holding(address)

    def assemble(self, sizes: list[int], handles: Iterator[int]) -> range:
        """Side by side, as the source has them, and only for reading."""
        reserved, nbytes = c_uint64(), sum(sizes)
        cuda.call("cuMemAddressReserve", byref(reserved), nbytes, 0, 0, 0)
        start = reserved.value
        self._undo.callback(cuda.call, "cuMemAddressFree", start, nbytes)
        for size, address in zip(sizes, accumulate(sizes, initial=start), strict=False):
            cuda.call("cuMemMap", address, size, 0, next(handles), 0)
            self._undo.callback(cuda.call, "cuMemUnmap", address, size)
        access = cuda.Access(cuda.ON_A_DEVICE, self._device, cuda.READ_ONLY)
        cuda.call("cuMemSetAccess", start, nbytes, byref(access), 1)
        return range(start, start + nbytes)
