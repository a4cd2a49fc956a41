"""A caller's device tensors as CuPy views of the same memory."""

import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from fsmkv.gpu import cuda
from fsmkv.gpu.memory import span

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for plain and managed memory
_READ_ONLY = 1
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_ONE_BYTE_FLOATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_NARROW_TYPES = {(code, 8, 1): f"float8_{name}" for code, name in enumerate(_ONE_BYTE_FLOATS, start=7)}
_NARROW_TYPES[17, 4, 2] = "float4_e2m1fn_x2"


class _Tensor(ctypes.Structure):
    """DLTensor, with which a capsule from before DLPack 1.0 begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_uint64, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(NamedTuple):
    """Read off the caller's object, since CuPy would refuse to import some types."""

    device: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    itemsize: int
    type_name: str
    writable: bool
    owner: object

    def view(self, dtype: np.dtype[Any]) -> Any:
        # CuPy's DLPack divides a negative stride as if it were unsigned, which wrapping around undoes.
        strides = tuple(ctypes.c_int64(step * self.itemsize).value for step in self.strides)
        cupy = cuda.cupy()
        extent = span(self.address, self.shape, strides, self.itemsize)
        memory = cupy.cuda.UnownedMemory(extent.start, len(extent), self.owner, self.device)
        pointer = cupy.cuda.MemoryPointer(memory, self.address - extent.start)
        return cupy.ndarray(self.shape, dtype, pointer, strides)


def describe(tensor: Any) -> Tensor | None:
    """None if it is not on a GPU."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        return _from_torch(tensor) if tensor.is_cuda else None
    if not hasattr(tensor, "__dlpack_device__"):
        return None
    kind, device = tensor.__dlpack_device__()
    return _from_dlpack(tensor, int(device)) if kind in _CUDA_DEVICE_TYPES else None


def _from_torch(tensor: Any) -> Tensor:
    """Not through DLPack, which PyTorch refuses for some types and for a tensor that wants gradients."""
    shape, name = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    address, owner = tensor.data_ptr(), tensor.detach()  # which keeps the storage even if `data` is replaced
    return Tensor(
        tensor.device.index, address, shape, tensor.stride(), tensor.element_size(), name, True, owner
    )


def _from_dlpack(tensor: Any, device: int) -> Tensor:
    """The capsule is never marked as used, so it holds the memory for as long as it lives."""
    try:
        capsule = tensor.__dlpack__(stream=-1, max_version=(1, 0))  # -1 asks for no synchronisation
    except TypeError:
        capsule = tensor.__dlpack__(stream=-1)
    name = _name_of(capsule)
    if name == b"dltensor":
        found, flags = _Tensor.from_address(_contents_of(capsule, name)), 0
    elif name == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_contents_of(capsule, name))
        found, flags = versioned.tensor, versioned.flags
    else:
        raise BufferError("its capsule holds no DLPack tensor")
    shape, bits = tuple(found.shape[: found.ndim]), found.bits * found.lanes
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = tuple(found.strides[: found.ndim]) if found.strides else dense
    family = _FAMILIES.get(found.code, f"code {found.code}, bits ")
    type_name = _NARROW_TYPES.get((found.code, found.bits, found.lanes), f"{family}{found.bits}")
    address, writable = found.data + found.byte_offset, not flags & _READ_ONLY
    return Tensor(device, address, shape, strides, bits // 8, type_name, writable, capsule)
