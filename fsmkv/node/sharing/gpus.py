"""Pools on GPUs, which CUDA IPC shares.

A record in the segment has the IPC handle and the GPU's PCI address, since a worker whose
CUDA_VISIBLE_DEVICES differs has another number for it.
"""

import struct
from typing import Any

import numpy as np

from fsmkv.entities.daemon import MAX_DEVICES
from fsmkv.errors import Error
from fsmkv.gpu import buffers, cuda, tensors

RECORD = struct.Struct(f"{cuda.HANDLE_BYTES}s64s")

_PAGE_BYTES = 2 << 20


def count() -> int:
    """Raises `Error` if there is none that CuPy can use."""
    return min(int(cuda.runtime().getDeviceCount()), MAX_DEVICES)


def allocate(device: int, size: int | None) -> tuple[Any, bytes]:
    """The memory, which lasts as long as the array does, and its record."""
    try:
        free = tensors.free_bytes(device)
        size = size or max(1, free // 2 // _PAGE_BYTES) * _PAGE_BYTES
        if size > free:
            raise Error(f"a pool of {size:,} bytes does not fit in the {free:,} free on cuda:{device}")
        memory = tensors.zeros(device, size, np.dtype(np.uint8))
        with cuda.on(device):
            handle = cuda.runtime().ipcGetMemHandle(memory.data.ptr)
        return memory, RECORD.pack(handle, cuda.runtime().deviceGetPCIBusId(device).encode())
    except cuda.CudaError as problem:
        raise Error(f"cuda:{device} cannot share a pool: {cuda.failure(problem)}") from None


def attach(record: bytes, size: int) -> Any:
    handle, padded = RECORD.unpack(record)
    pci_address = padded.rstrip(b"\0").decode(errors="replace")
    try:
        device = cuda.runtime().deviceGetByPCIBusId(pci_address)
        with cuda.on(device):
            address = cuda.open_handle(handle)
    except cuda.CudaError as problem:
        raise Error(
            f"the pool on the GPU at {pci_address} cannot be mapped: {cuda.failure(problem)}"
        ) from None
    return buffers.adopt(device, address, size, cuda.close_handle).memory
