"""The caller's objects that own a registered cache's memory, any of which may give that memory up.

A reference keeps a tensor alive, but not its memory in place. `share_memory_()` and `resize_()` free the
memory, and `set_()` and `.data =` leave it to the engine alone. No hook tells of that, so each call looks.

A result of `from_dlpack` or `torch.from_numpy` hides its owner, which is then sought by its address.
"""

import gc
import mmap
import struct
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu.tensors import describe

# What a tensor's own methods raise when it has no memory, or cannot show it.
REFUSALS = (TypeError, ValueError, RuntimeError, BufferError, AttributeError)

Reading = TypeVar("Reading")
Probe = Callable[[Any], object]  # says something of where an object's memory is

# By a storage's identity and its address, since several storages may be on the same memory.
_lenders: weakref.WeakValueDictionary[tuple[int, int], "Alias"] = weakref.WeakValueDictionary()
# Those seen to own their memory. Once NumPy has a view of one, it looks like one that borrows.
_owning_storages: weakref.WeakSet[Any] = weakref.WeakSet()


class Alias:
    """NumPy makes an array of it, which keeps `base` and `keeps` alive."""

    def __init__(self, interface: dict[str, Any], base: object, keeps: object = None) -> None:
        self.__array_interface__, self.base, self.keeps = interface, base, keeps


class Owners:
    """Layers often have one owner, which is then asked once. The usual probes are C, and keep the GIL."""

    def __init__(self, tensors: dict[str, Any], hidden: dict[str, list[Any]]) -> None:
        probes = [(name, *each) for name, tensor in tensors.items() for each in _probes(_owner_of(tensor))]
        for name, found in hidden.items():
            probes += [(name, *each) for owner in found for each in _probes_of_memory(owner)]
        names: dict[Probe, dict[int, tuple[str, Any]]] = {}
        for name, probe, owner in probes:
            if _read(probe, owner) is not None:
                names.setdefault(probe, {}).setdefault(id(owner), (name, owner))
        self._readings = []
        for probe, named in names.items():
            layers, owners = zip(*named.values(), strict=True)
            self._readings.append((probe, owners, list(map(probe, owners)), layers))

    def require_unmoved(self, name: str) -> None:
        for probe, owners, readings, layers in self._readings:
            try:
                if list(map(probe, owners)) == readings:
                    continue
            except REFUSALS:
                pass
            for owner, reading, layer in zip(owners, readings, layers, strict=True):
                if _read(probe, owner) != reading:
                    raise Error(
                        f"{name} has lost its memory: the tensor registered as {layer}, or one on the same "
                        "memory, has been moved, resized or freed, as by share_memory_(). "
                        "Close the cache, and register it again"
                    )

    def close(self) -> None:
        self._readings = []


def may_hide_its_owner(tensor: Any) -> bool:
    """Ask before NumPy has a view of it."""
    return not _read(_shows_its_owner, tensor)


def find_owners(spans: dict[str, range]) -> dict[str, list[Any]]:
    """For each span, the PyTorch tensor or the mapping that owns its memory, or else all that may.

    The collector knows them all, but for those under `gc.freeze()`. It knows no NumPy array, but an array
    that others refer to refuses to be resized.
    """
    if not spans:
        return {}
    torch = sys.modules.get("torch")
    kinds = (mmap.mmap, torch.Tensor, torch.nn.Parameter) if torch else (mmap.mmap,)
    holders = {}  # one tensor for each storage
    for each in gc.get_referrers(*kinds):  # An instance refers to its class.
        # The storage of a tensor on the device "meta" has a size, and the address 0.
        if type(each) in kinds and (memory := _read(_memory_of, each)) and memory.start:
            holders[each.untyped_storage() if is_torch(each) else each] = memory, each
    found = {}
    for name, span in spans.items():
        candidates = [each for memory, each in holders.values() if _covers(memory, span)]
        found[name] = [each for each in candidates if not may_hide_its_owner(each)] or candidates
    return found


def has_memory(tensor: Any, span: range) -> bool:
    """False if the tensor's owner had given those addresses up even before it was registered."""
    owner = _owner_of(tensor)
    if is_torch(owner) or (isinstance(owner, np.ndarray) and owner.flags.owndata):
        return _covers(_memory_of(owner), span)
    return True


def lasting(array: NDArray[Any], hidden: Sequence[Any]) -> NDArray[Any]:
    """A view that keeps a PyTorch tensor's present memory alive, even if the tensor's storage moves.

    A queue of `torch.multiprocessing` moves a tensor on another thread, and so perhaps during a copy.
    """
    tensors = filter(is_torch, (_owner_of(array), *hidden))
    lenders = list(filter(None, map(_lender_of, tensors)))
    return np.asarray(Alias(array.__array_interface__, array, lenders)) if lenders else array


def is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _owner_of(tensor: Any) -> Any:
    """Follows views back as far as they tell. A DLPack capsule does not, and a PyTorch tensor is the end."""
    if isinstance(tensor, memoryview):
        return _owner_of(tensor.obj)
    if (cupy := sys.modules.get("cupy")) and isinstance(tensor, cupy.ndarray):
        return _owner_of(getattr(tensor.data.mem, "_owner", None))  # CuPy's own memory never moves
    base = None if is_torch(tensor) else getattr(tensor, "base", None)
    return tensor if base is None else _owner_of(base)


def _shows_its_owner(tensor: Any) -> bool:
    owner = _owner_of(tensor)
    if is_torch(owner):
        if (storage := owner.untyped_storage()).resizable():
            _owning_storages.add(storage)
        return storage in _owning_storages
    return owner.flags.owndata if isinstance(owner, np.ndarray) else _read(native.locate, owner) is not None


def _memory_of(owner: Any) -> range:
    if is_torch(owner):
        start, size = owner.untyped_storage().data_ptr(), owner.untyped_storage().nbytes()
    else:
        start, size = struct.unpack("=2Q", native.locate(owner))
    return range(start, start + size)


def _covers(memory: range, span: range) -> bool:
    return memory.start <= span.start and span.stop <= memory.stop


def _lender_of(tensor: Any) -> Alias | None:
    """The storage hands its memory to a lender, and borrows it back as `torch.from_numpy` would."""
    storage = tensor.untyped_storage()
    address, size = storage.data_ptr(), storage.nbytes()
    if (lender := _lenders.get((id(storage), address))) is None:
        # PyTorch knows shared and pinned memory by who frees it, and its older releases cannot swap.
        if storage.is_shared() or tensor.is_pinned() or not hasattr(storage, "_swap_data_ptr_"):
            return None
        lender = Alias({"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, False)}, None)
        lender.keeps = sys.modules["torch"].from_numpy(np.asarray(lender)).untyped_storage()
        storage._swap_data_ptr_(lender.keeps)
        _lenders[id(storage), address] = lender
    return lender


def _probes_of_memory(owner: Any) -> Iterator[tuple[Probe, Any]]:
    """Nothing of a tensor but its storage: it may be any view, which is free to change."""
    if is_torch(owner):
        storage = owner.untyped_storage()
        yield type(storage).data_ptr, storage
        if storage.resizable():
            yield type(storage).nbytes, storage
    else:
        yield native.locate, owner


def _probes(owner: Any) -> Iterator[tuple[Probe, Any]]:
    if is_torch(owner):
        torch = sys.modules["torch"]
        yield torch.Tensor.data_ptr, owner
        yield torch.Tensor.stride, owner
        if owner._base is not None:
            yield torch.Tensor.data_ptr, owner._base
        if (storage := owner.untyped_storage()).resizable():  # a smaller one may get the old address
            yield torch.UntypedStorage.nbytes, storage
    elif _read(native.locate, owner):  # an array, an mmap or a bytearray
        yield native.locate, owner
    elif (place := _read(_exported, owner)) and place == _read(_exported, owner):  # some export only once
        yield _exported, owner


def _exported(tensor: Any) -> object:
    if on_device := describe(tensor):
        return on_device.address, on_device.shape, on_device.strides
    array = np.from_dlpack(tensor)
    return native.locate(array), array.strides


def _read(probe: Callable[[Any], Reading], owner: Any) -> Reading | None:
    try:
        return probe(owner)
    except REFUSALS:
        return None
