"""A pool of KV blocks that an engine can move, and how a caller's tensors make one."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.errors import Error
from fsmkv.gpu.memory import span
from fsmkv.gpu.tensors import describe
from fsmkv.layout.extent import Axes, Geometry
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import (
    MAX_AXIS,
    MAX_LAYERS,
    VIEW_DTYPES,
    Layout,
    callers_shape,
    from_callers_view,
    to_callers_view,
    view_dtype,
)
from fsmkv.layout.numbers import as_list, is_listing
from fsmkv.runtime import listing
from fsmkv.runtime.listing import CacheArgument
from fsmkv.runtime.owners import (
    REFUSALS,
    Alias,
    Owners,
    find_owners,
    has_memory,
    is_torch,
    lasting,
    may_hide_its_owner,
)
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
        self._views = tuple(to_callers_view(layout, view) for view in memory.views)
        self._owners = owners
        self._footprint = _footprint_of(memory)
        self._unwritable = _why_unwritable(memory, self._footprint) if owners else None
        self._device = "cpu" if memory.device is None else f"cuda:{memory.device}"
        first = memory.views[0]
        self._geometry = Geometry(service.new_number(), layout, len(first), physical_order(first))
        self._alone = {writes: CacheArgument([self], writes, names=None) for writes in (False, True)}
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

        For state they are `[slot, head, *shape]`. The views are NumPy's for host memory, and CuPy's on a GPU.
        They are the caller's, and keep the memory alive until they are dropped, even after `close`.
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


def cache_argument(service: Service, name: str, value: Any, *, writes: bool) -> CacheArgument:
    if isinstance(value, Cache):
        return _usable(service, name, value, writes)._alone[writes]
    caches, names = listing.entries(name, value)
    return CacheArgument([_usable(service, name, cache, writes) for cache in caches], writes, names)


def _usable(service: Service, name: str, cache: Any, writes: bool) -> Cache:
    if not isinstance(cache, Cache):
        raise Error(f"{name} must be a Cache, or a list or a dict of them, not {type(cache).__name__}")
    if cache._service is not service:
        raise Error(f"{name} belongs to another engine")
    if not cache._views:
        raise Error(f"{name} is closed")
    if cache._owners:
        if writes and cache._unwritable:
            raise Error(f"{name} cannot receive: {cache._unwritable}")
        cache._owners.require_unmoved(name)
        if cache._device != "cpu" and not writes:
            service.require_same_memory(cache._geometry.id, name)
    return cache


def as_memory(layout: Layout, layers: Any) -> tuple[Memory, Owners]:
    """A caller's tensors as NumPy or CuPy views of the same memory."""
    if not is_listing(layers) or isinstance(layers, dict):
        raise Error(f"layers must be a list with a tensor for each layer, not {type(layers).__name__}")
    tensors = as_list("layers", layers, MAX_LAYERS, "tensors")
    if len(tensors) != len(layout.own_layers):
        raise Error(f"layers has {len(tensors)} tensors, but this rank has {len(layout.own_layers)} layers")
    named = {f"layers[{index}]": tensor for index, tensor in enumerate(tensors)}
    borrowers = [name for name, tensor in named.items() if may_hide_its_owner(tensor)]
    found = [_examine(name, layout, tensor) for name, tensor in named.items()]
    views, devices, writable = zip(*found, strict=True)
    blocks = views[0].shape[0] if views[0].ndim else 0
    for index, (view, device) in enumerate(zip(views, devices, strict=True)):
        if device != devices[0]:
            raise Error(f"layers[{index}] is on {_named(device)}, but layers[0] is on {_named(devices[0])}")
        if view.shape != (expected := callers_shape(layout, blocks)):
            axes = "slot, head, *shape" if layout.shape else "block, kv, head, token, dim"
            raise Error(f"layers[{index}] has shape {view.shape}, but [{axes}] is {expected}")
    if not 1 <= blocks <= MAX_AXIS:
        raise Error(f"layers must have from 1 to {MAX_AXIS:,} blocks, not {blocks:,}")
    spans = dict(zip(named, map(_span_of, views), strict=True))
    for name, tensor in named.items():
        if not has_memory(tensor, spans[name]):
            raise Error(f"{name} is a view of memory that has been moved, resized or freed")
    hidden = find_owners({name: spans[name] for name in borrowers})
    if devices[0] is None:
        views = tuple(lasting(view, hidden.get(name, ())) for name, view in zip(named, views, strict=True))
    views = tuple(from_callers_view(layout, view) for view in views)
    is_stacked = is_torch(layers) or isinstance(layers, np.ndarray)  # then nobody else has its slices
    owners = Owners({"layers": layers} if is_stacked else named, hidden)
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


def _span_of(view: Any) -> range:
    return span(_address(view), view.shape, view.strides, view.itemsize)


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
