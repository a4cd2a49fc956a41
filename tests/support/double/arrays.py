"""CuPy's memory objects, and as much of its array as fsmkv and the tests use. NumPy cannot read one."""

from types import SimpleNamespace

import numpy as np

from fsmkv.gpu import tensors
from support.double import machine


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner


class Memory(UnownedMemory):
    def __init__(self, size):
        device = machine.contexts()[-1] if machine.contexts() else 0
        super().__init__(machine.allocate(size, device), size, None, device)

    def __del__(self):
        machine.free(self.ptr)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def _forwarded(name):
    return property(lambda self: getattr(self._array, name))


def _viewing(name):
    return lambda self, *arguments: self._around(getattr(self._array, name)(*_on_host(arguments)))


class ndarray:  # noqa: N801
    shape, strides, ndim = map(_forwarded, ["shape", "strides", "ndim"])
    dtype, itemsize, nbytes = map(_forwarded, ["dtype", "itemsize", "nbytes"])
    __getitem__, __mul__, view = map(_viewing, ["__getitem__", "__mul__", "view"])
    reshape, swapaxes, transpose = map(_viewing, ["reshape", "swapaxes", "transpose"])

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        interface = {
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "strides": strides,
            "data": (memptr.ptr, False),
        }
        self._array = np.asarray(
            SimpleNamespace(__array_interface__=interface | {"version": 3}, memory=memptr)
        )
        self.data = memptr

    def get(self):
        return self._array.copy()

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(self._around, self._array)

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        self._array[_on_host(index)] = _on_host(value)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @property
    def __cuda_array_interface__(self):
        return self._array.__array_interface__

    def __dlpack__(self, *, stream=None, max_version=None):
        if stream != -1:
            machine.violations.append("a DLPack export that synchronises streams")
        capsule = self._array.__dlpack__(max_version=max_version) if max_version else self._array.__dlpack__()
        tensor = tensors._contents_of(capsule, tensors._name_of(capsule)) + (32 if max_version else 0)
        if exported := tensors._Tensor.from_address(tensor).strides:
            for axis, stride in enumerate(self.strides):
                exported[axis] = stride % 2**64 // self.itemsize  # unsigned, as CuPy's division is
        return capsule

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def _around(self, array):
        if machine.holding(array.ctypes.data) is None:  # it is a copy
            return asarray(array)
        pointer = MemoryPointer(self.data.mem, array.ctypes.data - self.data.mem.ptr)
        return ndarray(array.shape, array.dtype, pointer, array.strides)


def zeros(shape, dtype=float):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return ndarray(tuple(np.atleast_1d(shape).tolist()), dtype, MemoryPointer(Memory(max(size, 1)), 0))


def asarray(a):
    made = zeros(a.shape, a.dtype)
    made._array[...] = _on_host(a)
    return made


def arange(start, stop=None, step=1, dtype=None):
    return asarray(np.arange(start, stop, step, dtype))


def array_equal(a1, a2):
    return np.array_equal(a1._array, a2._array)


def _on_host(value):
    if isinstance(value, tuple):
        return tuple(map(_on_host, value))
    return value._array if isinstance(value, ndarray) else value
