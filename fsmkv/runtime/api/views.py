"""A caller's tensors as NumPy or CuPy views of the same memory, and what their strides say."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.errors import Error
from fsmkv.gpu.moves import span
from fsmkv.gpu.tensors import describe
from fsmkv.layout.dtypes import VIEW_DTYPES
from fsmkv.layout.extent import Axes
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import MAX_AXIS, MAX_LAYERS, Layout, view_dtype, view_shape
from fsmkv.layout.numbers import as_list, is_listing
from fsmkv.runtime.api.owners import REFUSALS, Alias, Owners, has_memory, is_torch, lasting
from fsmkv.transports.memory import Memory


def as_memory(layout: Layout, layers: Any) -> tuple[Memory, Owners]:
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


def footprint_of(memory: Memory) -> Footprint:
    first = memory.views[0]
    return Footprint(first.shape, first.itemsize, [(_address(view), view.strides) for view in memory.views])


def why_unwritable(memory: Memory, footprint: Footprint) -> str | None:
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
