"""CUDA's virtual memory calls, with the rules that `cuda.h` gives them. A piece is a memfd."""

import ctypes
import itertools
import mmap
import os
import re
from dataclasses import dataclass

from support.double import arrays, machine
from support.double.machine import INVALID_VALUE, Refusal

GRANULARITY = 16 << 10  # really 2 MiB
_MAP_FIXED, _PROT_NONE = 0x10, 0

_libc = ctypes.PyDLL(None)
_libc.mmap.restype = ctypes.c_uint64
_libc.mmap.argtypes = ctypes.c_uint64, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mprotect.argtypes = ctypes.c_uint64, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_uint64, ctypes.c_size_t


@dataclass
class Piece:
    descriptor: int
    device: int
    can_be_exported: bool
    references: int = 1  # to its handle
    mappings: int = 0


def require(rule, words):
    if not rule:
        machine.violations.append(words)
        raise Refusal(INVALID_VALUE)


def create(size, device, *, can_be_exported):
    os.ftruncate(descriptor := os.memfd_create(f"double-{device}"), size)
    return _new_handle(Piece(descriptor, device, can_be_exported))


def retain(address):
    if not (allocation := machine.holding(address)) or allocation.piece is None:
        raise Refusal(INVALID_VALUE)
    machine.pieces[allocation.piece].references += 1
    return allocation.piece


def release(handle):
    _held(handle).references -= 1
    _free_if_unused(handle)


def export(handle, kind, flags):
    require((kind, flags) == (1, 0), "an export that is not of a plain descriptor")
    if not _held(handle).can_be_exported:
        raise Refusal(INVALID_VALUE)
    os.set_inheritable(descriptor := os.dup(_held(handle).descriptor), True)
    return descriptor


def import_from(descriptor, kind):
    found = re.search(r"memfd:double-(\d)", os.readlink(f"/proc/self/fd/{descriptor}"))
    require(found and kind == 1, "an import of what is not a piece's descriptor")
    return _new_handle(Piece(os.dup(descriptor), int(found[1]), can_be_exported=False))


def reserve(size, alignment, hint, flags):
    require(size % mmap.PAGESIZE == 0 and not (alignment or hint or flags), "an odd reservation")
    address = _libc.mmap(0, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    machine.reservations[address] = size
    return address


def unreserve(address, size):
    require(machine.reservations.get(address) == size, "the freeing of what is not one whole reservation")
    require(not _within(address, size), "the freeing of a reservation that is still mapped")
    del machine.reservations[address]
    _libc.munmap(address, size)


def map_at(address, size, offset, handle, flags):
    piece, reserved = _held(handle), list(machine.reservations.items())
    starts = [start for start, length in reserved if start <= address and address + size <= start + length]
    require(starts and not _within(address, size), "a mapping that is not in a free part of a reservation")
    require(not (offset or flags or (address - starts[0]) % GRANULARITY), "an odd mapping")
    if size != os.fstat(piece.descriptor).st_size:
        raise Refusal(INVALID_VALUE)
    _libc.mmap(address, size, _PROT_NONE, mmap.MAP_SHARED | _MAP_FIXED, piece.descriptor, 0)
    piece.mappings += 1
    machine.allocations[address] = machine.Allocation(range(address, address + size), -1, piece=handle)


def unmap(address, size):
    allocation = machine.allocations.get(address)
    require(
        allocation and len(allocation.addresses) == size, "the unmapping of what is not one whole mapping"
    )
    del machine.allocations[address]
    _libc.mmap(address, size, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
    machine.pieces[allocation.piece].mappings -= 1
    _free_if_unused(allocation.piece)


def set_access(address, size, device, protection):
    """CUDA's flags have the values of `mprotect`'s."""
    mapped = _within(address, size)
    require(sum(len(each.addresses) for each in mapped) == size, "access to a range that is not all mapped")
    if not machine.has_peer_access and any(machine.pieces[each.piece].device != device for each in mapped):
        raise Refusal(machine.INVALID_DEVICE)
    for allocation in mapped:
        allocation.device = device
    _libc.mprotect(address, size, protection)


class Segment(arrays.UnownedMemory):
    """A row of pieces, as PyTorch's expandable segments are. It can sleep, as vLLM's allocator does."""

    def __init__(self, count, device=0, *, can_be_exported=True):
        super().__init__(reserve(count * GRANULARITY, 0, 0, 0), count * GRANULARITY, None, device)
        self._can_be_exported = can_be_exported
        self.wake()

    def array(self, shape, dtype, offset=0):
        return arrays.ndarray(shape, dtype, arrays.MemoryPointer(self, offset))

    def wake(self):
        for address in range(self.ptr, self.ptr + self.size, GRANULARITY):
            handle = create(GRANULARITY, self.device_id, can_be_exported=self._can_be_exported)
            map_at(address, GRANULARITY, 0, handle, 0)
            release(handle)
        set_access(self.ptr, self.size, self.device_id, mmap.PROT_READ | mmap.PROT_WRITE)

    def sleep(self):
        for allocation in _within(self.ptr, self.size):
            unmap(allocation.addresses.start, GRANULARITY)

    def __del__(self):
        if self.ptr in machine.reservations:  # or else the machine has been reset
            self.sleep()
            unreserve(self.ptr, self.size)


def _new_handle(piece):
    """A handle is an address, so a released one is soon given again."""
    return next(each for each in itertools.count(1) if machine.pieces.setdefault(each, piece) is piece)


def _held(handle):
    piece = machine.pieces.get(handle)
    require(piece and piece.references, "the use of a handle that has been released")
    return piece


def _free_if_unused(handle):
    if not (machine.pieces[handle].references or machine.pieces[handle].mappings):
        os.close(machine.pieces.pop(handle).descriptor)


def _within(address, size):
    allocations = list(machine.allocations.values())
    return [
        each
        for each in allocations
        if address < each.addresses.stop and each.addresses.start < address + size
    ]
