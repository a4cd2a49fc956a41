"""The memory that workers take turns on: the daemon's side of it, and theirs.

A handle is 48 random bits, which tell a pool from the one that it replaced, above an offset into the
segment. Offset 0 means host memory. Any other leads to a GPU's record, which has its CUDA IPC handle and
its PCI address, since a worker whose CUDA_VISIBLE_DEVICES differs has another number for the GPU.
"""

import os
import secrets
import struct
from typing import Any

import numpy as np
import posix_ipc

from fsmkv import native
from fsmkv.entities.daemon import MAX_DEVICES
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.gpu.memory import adopt, free_bytes, zeros
from fsmkv.layout.layout import Layout, to_callers_view, view_dtype
from fsmkv.layout.numbers import whole
from fsmkv.node import offsets
from fsmkv.node.segment import EvictedError, Segment, open_file, require_own, system_errors, unlink
from fsmkv.transports import room
from fsmkv.transports.memory import Order, checked_order, lay_out

HOST_POOL_BYTES = 64 << 20

_OFFSET_BITS = 16
_GPU_PAGE_BYTES = 2 << 20
_GPU_RECORD = struct.Struct(f"{cuda.HANDLE_BYTES}s64s")
_RECORD_WORDS = struct.Struct(f"{_GPU_RECORD.size // 8}Q")


def record_of(handle: int) -> int:
    """The offset of a pool's record in the segment, or 0 for host memory."""
    return handle % (1 << _OFFSET_BITS)


def _host_pool_name(segment_name: str) -> str:
    return f"{segment_name}.pool"


# A worker's side


class Pool:
    """Made by `Worker.pool`. The memory is the daemon's: touch it only while holding the device's lock.

    It is `nbytes` bytes on `device`. `handle` is the word that the daemon published for it.
    """

    def __init__(self, segment: Segment, device: int, handle: int) -> None:
        self.device = device
        self.handle = handle
        self.nbytes = segment.words.load64(offsets.POOL_SIZES[device])
        self._memory = self._map(segment) if segment.is_ours else None
        if segment.words.load64(offsets.POOL_HANDLES[device]) != handle:
            raise EvictedError(f"a restarted daemon has replaced the pool of device {device}")

    @property
    def memory(self) -> Any:
        """Every byte, as a NumPy or, on a GPU, a CuPy array.

        It is the daemon's, and this worker's only while it holds the lock. It stays mapped while a view
        lives.
        """
        if self._memory is None:
            raise Error("the daemon is not fsmkv's, so import its memory from `handle` in that daemon's way")
        return self._memory

    def layers(
        self,
        layout: Layout,
        blocks: int | None = None,
        *,
        offset: int = 0,
        order: Order = "HND",
    ) -> list[Any]:
        """Views for `Engine.register`, from `offset` bytes in. By default, of as many blocks as fit.

        They are this worker's only while it holds the lock, so keep that until its transfers' outcomes.
        """
        if not isinstance(layout, Layout):
            raise Error(f"layout must be a Layout, not {type(layout).__name__}")
        order = checked_order(order)
        dtype, offset = view_dtype(layout), whole("offset", offset, 0, self.nbytes)
        if offset % dtype.itemsize:
            raise Error(f"offset must be a multiple of {dtype.itemsize}, the size of {layout.dtype}")
        fit = (self.nbytes - offset) // layout.block_bytes
        blocks = max(fit, 1) if blocks is None else whole("blocks", blocks, 1, offsets.ALL_BITS)
        if blocks > fit:
            raise Error(f"the pool has room for {fit:,} blocks from offset {offset:,}, not {blocks:,}")
        elements = self.memory[offset : offset + blocks * layout.block_bytes].view(dtype)
        return [to_callers_view(layout, view) for view in lay_out(elements, layout, blocks, order)]

    def __repr__(self) -> str:
        return f"<fsmkv.node.Pool of {self.nbytes:,} bytes on device {self.device}>"

    def _map(self, segment: Segment) -> Any:
        segment.require_own()
        if record := record_of(self.handle):
            words = map(segment.words.load64, range(record, record + _RECORD_WORDS.size, 8))
            return _attach_to_gpu(_RECORD_WORDS.pack(*words), self.nbytes)
        name = _host_pool_name(segment.name)
        with open_file(name) as file, system_errors(name):
            require_own(name, file)
            return np.frombuffer(native.Mapping(file.fileno(), self.nbytes, True), np.uint8)  # type: ignore[call-overload]


def _attach_to_gpu(record: bytes, size: int) -> Any:
    handle, padded = _GPU_RECORD.unpack(record)
    pci_address = padded.rstrip(b"\0").decode(errors="replace")
    try:
        device = cuda.runtime().deviceGetByPCIBusId(pci_address)
        with cuda.on(device):
            address = cuda.open_handle(handle)
    except cuda.CudaError as problem:
        raise Error(
            f"the pool on the GPU at {pci_address} cannot be mapped: {cuda.failure(problem)}"
        ) from None
    return adopt(device, address, size, cuda.close_handle).memory


# The daemon's side


def count_gpus() -> int:
    """Raises `Error` if there is none that CuPy can use."""
    return min(int(cuda.runtime().getDeviceCount()), MAX_DEVICES)


def provide_on_host(segment: Segment, size: int | None) -> None:
    """As device 0. A killed daemon's pool is kept, with its contents, unless another size is asked for."""
    name, words = _host_pool_name(segment.name), segment.words
    left, handle = words.load64(offsets.POOL_SIZES[0]), words.load64(offsets.POOL_HANDLES[0])
    present = _file_size(name)
    if left and handle and not record_of(handle) and left == present and size in (None, left):
        return
    free = min(room.free_shared_memory(), room.free_memory(), key=lambda each: each.size)
    size = size or max(1, min(HOST_POOL_BYTES, free.size // 2))
    if size > free.size + present:
        raise Error(f"a pool of {size:,} bytes does not fit in the {free.size + present:,} {free.source}")
    withdraw(segment)
    with open_file(name, posix_ipc.O_CREX) as file, system_errors(name):
        os.posix_fallocate(file.fileno(), 0, size)
    _publish(segment, 0, size, record=0)


def provide_on_gpus(segment: Segment, count: int, size: int | None) -> list[Any]:
    """The pools last as long as the list does. Those of a killed daemon went with it."""
    allocations = [_allocate_on_gpu(device, size) for device in range(count)]
    withdraw(segment)
    for device, (memory, record) in enumerate(allocations):
        for index, word in enumerate(_RECORD_WORDS.unpack(record)):
            segment.words.store64(offsets.CUDA_RECORDS[device] + 8 * index, word)
        _publish(segment, device, len(memory), offsets.CUDA_RECORDS[device])
    return [memory for memory, _ in allocations]


def withdraw(segment: Segment) -> None:
    words = segment.words
    for device in range(MAX_DEVICES):
        words.store64(offsets.POOL_SIZES[device], 0)
        words.store64(offsets.POOL_HANDLES[device], 0)
        # Its last holder must not think that its contents are still there.
        if (lock := words.load64(offsets.LOCKS[device])) <= offsets.LOW_HALF:
            words.compare_and_swap64(offsets.LOCKS[device], lock, 0)
    unlink(_host_pool_name(segment.name))


def _publish(segment: Segment, device: int, size: int, record: int) -> None:
    generation = 1 + secrets.randbelow((1 << 64 - _OFFSET_BITS) - 1)
    segment.words.store64(offsets.POOL_HANDLES[device], generation << _OFFSET_BITS | record)
    segment.words.store64(offsets.POOL_SIZES[device], size)


def _allocate_on_gpu(device: int, size: int | None) -> tuple[Any, bytes]:
    """The memory, which lasts as long as the array does, and its record."""
    try:
        free = free_bytes(device)
        size = size or max(1, free // 2 // _GPU_PAGE_BYTES) * _GPU_PAGE_BYTES
        if size > free:
            raise Error(f"a pool of {size:,} bytes does not fit in the {free:,} free on cuda:{device}")
        memory = zeros(device, size, np.dtype(np.uint8))
        with cuda.on(device):
            handle = cuda.runtime().ipcGetMemHandle(memory.data.ptr)
        return memory, _GPU_RECORD.pack(handle, cuda.runtime().deviceGetPCIBusId(device).encode())
    except cuda.CudaError as problem:
        raise Error(f"cuda:{device} cannot share a pool: {cuda.failure(problem)}") from None


def _file_size(name: str) -> int:
    try:
        with open_file(name) as file:
            return os.fstat(file.fileno()).st_size
    except Error:
        return 0
