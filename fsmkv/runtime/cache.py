"""A pool of KV blocks that an engine can move, as a call lists it, and as a caller's tensors make it."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.entities.limits import MAX_CACHES_AN_OPERATION
from fsmkv.errors import Error
from fsmkv.gpu.memory import span
from fsmkv.gpu.tensors import describe
from fsmkv.layout.extent import MAX_TOKEN, Axes, Extent, Geometry, Progress
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import MAX_AXIS, MAX_LAYERS, VIEW_DTYPES, Layout, view_dtype, view_shape
from fsmkv.layout.numbers import (
    BLOCK_ID_BYTES,
    as_list,
    is_listing,
    pack_blocks,
    require_distinct,
    unpack_blocks,
    whole,
)
from fsmkv.runtime.holds import Reach
from fsmkv.runtime.owners import REFUSALS, Alias, Owners, has_memory, is_torch, lasting
from fsmkv.runtime.service import Service
from fsmkv.transports.memory import Memory


class Cache:
    """Made by `Engine.allocate` or `Engine.register`.

    Its blocks are the caller's, except those given to an operation, which are the engine's until its outcome.
    """

    def __init__(
        self, engine: object, service: Service, layout: Layout, memory: Memory, owners: Owners | None = None
    ) -> None:
        """Only registered memory has `owners`."""
        self._engine = engine  # which would otherwise close itself
        self._service = service
        self._views = memory.views
        self._owners = owners
        self._footprint = _footprint_of(memory)
        self._unwritable = _why_unwritable(memory, self._footprint) if owners else None
        self._device = "cpu" if memory.device is None else f"cuda:{memory.device}"
        first = memory.views[0]
        self._geometry = Geometry(service.new_number(), layout, len(first), physical_order(first))
        self._alone = {writes: CacheArgument([self], writes, is_list=False) for writes in (False, True)}
        service.add_cache(self, self._geometry.id, memory, self._footprint)

    @property
    def layout(self) -> Layout:
        """The `Layout` that it was made with."""
        return self._geometry.layout

    @property
    def blocks(self) -> int:
        """How many blocks it has, numbered from 0."""
        return self._geometry.blocks

    @property
    def device(self) -> str:
        """`"cpu"`, or a name such as `"cuda:0"`."""
        return self._device

    @property
    def layers(self) -> tuple[Any, ...]:
        """For each of this rank's layers, a strided view with the axes `[block, kv, head, token, dim]`.

        The views are NumPy's for host memory, and CuPy's on a GPU. They are the caller's, and keep the memory
        alive until they are dropped, even after `close`.
        """
        if not self._views:
            raise Error("the cache is closed")
        if self._owners:
            self._owners.require_unmoved("the cache")
        return self._views

    def close(self) -> None:
        """Have the engine let go of the memory. It raises while an operation uses the cache.

        The memory lasts until the caller's last view of it goes.
        """
        views = self._views  # Freeing may take long, and so is for this thread.
        self._service.close_cache(self._geometry.id, self._let_go)
        del views

    def _let_go(self) -> None:
        self._views = ()
        if self._owners:
            self._owners.close()

    def __repr__(self) -> str:
        return f"<fsmkv.Cache of {self.blocks:,} blocks, {self.layout.block_bytes:,} bytes each>"


def cache_argument(service: Service, name: str, value: Any, *, writes: bool) -> "CacheArgument":
    is_list = isinstance(value, (list, tuple))
    if is_list and not 1 <= len(value) <= MAX_CACHES_AN_OPERATION:
        raise Error(f"{name} must list from 1 to {MAX_CACHES_AN_OPERATION} caches, not {len(value):,}")
    for cache in value if is_list else (value,):
        if not isinstance(cache, Cache):
            raise Error(f"{name} must be a Cache or a list of them, not {type(cache).__name__}")
        if cache._service is not service:
            raise Error(f"{name} belongs to another engine")
        if not cache._views:
            raise Error(f"{name} is closed")
        if cache._owners:
            if writes and cache._unwritable:
                raise Error(f"{name} cannot receive: {cache._unwritable}")
            cache._owners.require_unmoved(name)
    return CacheArgument(value, writes, is_list=True) if is_list else cache._alone[writes]


class CacheArgument:
    """The `cache` of a call. When it is a list, the arguments that go with it are lists too."""

    __slots__ = ("_footprints", "_is_list", "_writes", "geometries", "owners")

    def __init__(self, caches: Sequence[Cache], writes: bool, *, is_list: bool) -> None:
        """It keeps none of them alive."""
        self._is_list, self._writes = is_list, writes
        self.geometries = [cache._geometry for cache in caches]
        self.owners = [cache._owners for cache in caches if cache._owners]
        self._footprints = [cache._footprint for cache in caches]

    def extents(
        self, blocks: Any, start: Any, end: Any, final: bool, name: str = "blocks", *, distinct: bool = True
    ) -> tuple[Extent, ...]:
        if not self._is_list:
            (cache,) = self.geometries
            packed = pack_blocks(name, blocks, cache.blocks)
            if distinct:
                require_distinct(name, packed)
            return (_extent(cache, packed, start, end, final),)
        each = self.geometries, self._blocks(name, blocks), self._each("start", start), self._each("end", end)
        extents = tuple(map(_extent, *each, itertools.repeat(final)))
        listed: dict[int, bytes] = {}  # A cache may come more than once.
        for extent in extents if distinct else ():
            listed[extent.cache.id] = listed.get(extent.cache.id, b"") + extent.blocks
            require_distinct(name, listed[extent.cache.id])
        return extents

    def progress(self, blocks: Any, start: Any, layers: Any, end: Any) -> tuple[Progress, ...]:
        if self._is_list and isinstance(blocks, list | tuple) and not blocks:
            blocks = [()] * len(self.geometries)
        return tuple(
            Progress(packed, _token("start", first), count, _token("end", last))
            for packed, first, count, last in zip(
                self._blocks("blocks", blocks),
                self._each("start", start),
                self._layer_counts(layers),
                self._each("end", end),
                strict=True,
            )
        )

    def reaches(self, extents: Sequence[Extent]) -> list[Reach]:
        return list(map(Reach, self._footprints, extents, itertools.repeat(self._writes)))

    def _blocks(self, name: str, blocks: Any) -> list[bytes]:
        if not self._is_list:
            return [pack_blocks(name, blocks, self.geometries[0].blocks)]
        if is_listing(blocks):
            blocks = as_list(name, blocks, MAX_CACHES_AN_OPERATION, "entries")
        if not (is_listing(blocks) and all(map(is_listing, blocks))):
            raise Error(f"{name} must hold a list of blocks for each cache, as cache is a list")
        packed: list[bytes] = []
        for cache, listed in zip(self.geometries, self._each(name, blocks), strict=True):
            packed.append(pack_blocks(name, listed, cache.blocks, sum(map(len, packed)) // BLOCK_ID_BYTES))
        return packed

    def _layer_counts(self, layers: Any) -> list[int | None]:
        """One count may serve several caches, of which the smaller ones are then wholly written."""
        sizes = [len(cache.layout.own_layers) for cache in self.geometries]
        return [
            None if count is None else min(size, whole("layers", count, 0, max(sizes)))
            for size, count in zip(sizes, self._each("layers", layers), strict=True)
        ]

    def _each(self, name: str, value: Any) -> list[Any]:
        if not (self._is_list and is_listing(value)):
            return [value] * len(self.geometries)
        listed = as_list(name, value, MAX_CACHES_AN_OPERATION, "entries")
        if len(listed) != len(self.geometries):
            raise Error(f"{name} has {len(listed)} entries, but there are {len(self.geometries)} caches")
        return listed


def _extent(cache: Geometry, blocks: bytes, start: Any, end: Any, final: bool) -> Extent:
    start = whole("start", start, 0, MAX_TOKEN)
    if end is not None and (end := whole("end", end, 0, MAX_TOKEN)) < start:
        raise Error(f"end={end} is before start={start}")
    return Extent(cache, blocks, start, end, final)


def _token(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value, 0, MAX_TOKEN)


def require_covered(sources: Sequence[Extent]) -> None:
    for source in sources:
        if source.end is not None:
            source.require_room_for(source.end)


def require_apart(sources: Sequence[Extent], targets: Sequence[Extent]) -> None:
    """A copy runs in no set order, so a block that it both reads and writes would end up as anything."""
    for source, target in itertools.product(sources, targets):
        if source.cache.id == target.cache.id:
            shared = np.intersect1d(unpack_blocks(source.blocks), unpack_blocks(target.blocks))
            if shared.size:
                raise Error(f"to_blocks lists block {shared[0]}, which the same copy also reads")


def as_memory(layout: Layout, layers: Any) -> tuple[Memory, Owners]:
    """A caller's tensors as NumPy or CuPy views of the same memory."""
    if not is_listing(layers) or isinstance(layers, dict):
        raise Error(f"layers must be a list with a tensor for each layer, not {type(layers).__name__}")
    tensors = as_list("layers", layers, MAX_LAYERS, "tensors")
    if len(tensors) != len(layout.own_layers):
        raise Error(f"layers has {len(tensors)} tensors, but this rank has {len(layout.own_layers)} layers")
    named = {f"layers[{index}]": tensor for index, tensor in enumerate(tensors)}
    found = [_examine(name, layout, tensor) for name, tensor in named.items()]
    views, devices, writable = zip(*found, strict=True)
    blocks = views[0].shape[0] if views[0].ndim else 0
    for index, (view, device) in enumerate(zip(views, devices, strict=True)):
        if device != devices[0]:
            raise Error(f"layers[{index}] is on {_named(device)}, but layers[0] is on {_named(devices[0])}")
        if view.shape != (expected := view_shape(layout, blocks)):
            raise Error(
                f"layers[{index}] has shape {view.shape}, but [block, kv, head, token, dim] is {expected}"
            )
    if not 1 <= blocks <= MAX_AXIS:
        raise Error(f"layers must have from 1 to {MAX_AXIS:,} blocks, not {blocks:,}")
    for (name, tensor), view in zip(named.items(), views, strict=True):
        if not has_memory(tensor, span(_address(view), view.shape, view.strides, view.itemsize)):
            raise Error(f"{name} is a view of memory that has been moved, resized or freed")
    if devices[0] is None:
        views = tuple(map(lasting, views))
    is_stacked = is_torch(layers) or isinstance(layers, np.ndarray)  # then nobody else has its slices
    owners = Owners({"layers": layers} if is_stacked else named)
    check = owners.require_unmoved if devices[0] is None else None  # to ask of a GPU's tensor may wait for it
    return Memory(views, device=devices[0], is_read_only=not all(writable), require_unmoved=check), owners


def physical_order(view: NDArray[Any]) -> Axes:
    """The axes inside a block, outermost in memory first."""
    first, second, third, fourth = sorted(range(4), key=lambda axis: -abs(view.strides[1 + axis]))
    return first, second, third, fourth


def _footprint_of(memory: Memory) -> Footprint:
    first = memory.views[0]
    return Footprint(first.shape, first.itemsize, [(_address(view), view.strides) for view in memory.views])


def _why_unwritable(memory: Memory, footprint: Footprint) -> str | None:
    """Such a cache can still be a source."""
    try:
        return "its memory is read-only" if memory.is_read_only else footprint.overlap()
    except Error as doubt:
        return str(doubt)


def _address(view: Any) -> int:
    return int(view.ctypes.data if isinstance(view, np.ndarray) else view.data.ptr)


def _examine(name: str, layout: Layout, tensor: Any) -> tuple[NDArray[Any], int | None, bool]:
    """Its view, its device, and whether it is writable."""
    try:
        if on_device := describe(tensor):
            _require_type(name, layout, on_device.type_name, on_device.itemsize)
            return on_device.view(view_dtype(layout)), on_device.device, on_device.writable
        array, type_name = _as_array(tensor)
    except REFUSALS as problem:
        kinds = "a NumPy, CuPy, PyTorch or DLPack tensor, in host memory or on a CUDA device"
        raise Error(f"{name} must be {kinds}, and this {type(tensor).__name__} is not: {problem}") from None
    _require_type(name, layout, type_name, array.itemsize)
    return array.view(view_dtype(layout)), None, array.flags.writeable


def _require_type(name: str, layout: Layout, type_name: str, itemsize: int) -> None:
    if not (itemsize == view_dtype(layout).itemsize and _may_stand_for(type_name, layout.dtype)):
        raise Error(f"{name} has dtype {type_name}, but the layout's is {layout.dtype}")


def _named(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


def _as_array(tensor: Any) -> tuple[NDArray[Any], str]:
    if is_torch(tensor):
        # NumPy lacks some of PyTorch's types, but has an integer of every size.
        integer = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return tensor.detach().view(integer).numpy(), str(tensor.dtype).removeprefix("torch.")
    array = np.asarray(tensor) if isinstance(tensor, np.ndarray) else _from_dlpack(tensor)
    return array, array.dtype.name if array.dtype.isnative else array.dtype.str


def _from_dlpack(tensor: Any) -> NDArray[Any]:
    """DLPack before 1.0 cannot mark memory read-only, and NumPy takes all such memory to be so."""
    array = np.from_dlpack(tensor)
    if array.flags.writeable or _has_versioned_dlpack(tensor):
        return array
    interface = array.__array_interface__
    return np.asarray(Alias(interface | {"data": (interface["data"][0], False)}, array))


def _has_versioned_dlpack(tensor: Any) -> bool:
    try:
        return "dltensor_versioned" in repr(tensor.__dlpack__(max_version=(1, 0)))
    except TypeError:
        return False


def _may_stand_for(actual: str, declared: str) -> bool:
    """A type that NumPy lacks may come as integers, and a loose name such as fp8 covers its variants."""
    if VIEW_DTYPES[declared] == declared:
        return actual == declared
    return actual.startswith(("int", "uint", declared.replace("fp8", "float8")))
