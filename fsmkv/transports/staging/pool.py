"""The staging pool: a fixed number of slots, and who may have the next."""

import contextlib
import mmap
from collections.abc import Callable
from typing import cast

import attrs
import numpy as np

from fsmkv.gpu.buffers import Buffer

SLOT_BYTES = 8 << 20
MAX_SLOTS = 24  # in each direction
MAX_SLOTS_A_LINK = 3
RESERVED_SLOTS = 16  # for links that hold none, so that stalled peers cannot starve them
MAX_RETIRED_SLOTS = 1024
MAX_DEVICE_SLOTS = 6  # in each direction, besides the others
DEVICE_POOL_BYTES = 2 * MAX_DEVICE_SLOTS * SLOT_BYTES

Parcel = memoryview | Buffer


@attrs.frozen(eq=False)
class Slot:
    place: int  # its offset in the pool, whose device memory counts as following its host memory
    memory: Parcel

    def parcel(self, length: int) -> Parcel:
        return self.memory.part(0, length) if isinstance(self.memory, Buffer) else self.memory[:length]


class Shelf:
    """The slots of one direction. The last one given back goes out first, as it is still in the cache."""

    def __init__(self, slots: list[Slot]) -> None:
        self.free = slots[::-1]
        self.free_on_device: list[Slot] = []
        self._waiting: dict[Callable[[], object], None] = {}

    def take(self, held: int, try_again: Callable[[], object], *, on_device: bool = False) -> Slot | None:
        """A slot for a link that holds some already, or else a call of `try_again` once there may be one."""
        if held >= MAX_SLOTS_A_LINK:
            return None  # it tries again by itself, when it gives one back
        if on_device and self.free_on_device:
            return self.free_on_device.pop()
        if len(self.free) > (RESERVED_SLOTS if held else 0):
            return self.free.pop()
        self._waiting[try_again] = None
        return None

    def give_back(self, slot: Slot) -> None:
        (self.free_on_device if isinstance(slot.memory, Buffer) else self.free).append(slot)
        for try_again in list(self._waiting):
            if self.free and try_again in self._waiting:
                del self._waiting[try_again]
                try_again()


class SlotPool:
    """An incoming slot is taken only for a parcel that is already packed, so it never waits for another.

    With a shelf for each direction, engines that send to each other therefore cannot deadlock.
    """

    def __init__(self) -> None:
        self.nbytes = 2 * MAX_SLOTS * SLOT_BYTES
        self._mappings = [_new_mapping(self.nbytes)]  # and then the spares
        self.memory = whole = memoryview(self._mappings[0])
        slots = [Slot(at, whole[at : at + SLOT_BYTES]) for at in range(0, self.nbytes, SLOT_BYTES)]
        self.outgoing, self.incoming = Shelf(slots[:MAX_SLOTS]), Shelf(slots[MAX_SLOTS:])
        self.on_device: Buffer | None = None

    def add_device_memory(self, memory: Buffer) -> None:
        slots = [
            Slot(self.nbytes + at, memory.part(at, SLOT_BYTES)) for at in range(0, memory.nbytes, SLOT_BYTES)
        ]
        self.outgoing.free_on_device += slots[:MAX_DEVICE_SLOTS]
        self.incoming.free_on_device += slots[MAX_DEVICE_SLOTS:]
        self.on_device = memory

    def slots(self) -> int:
        return 2 * (MAX_SLOTS + (MAX_DEVICE_SLOTS if self.on_device else 0))

    def in_use(self) -> int:
        shelves = self.outgoing, self.incoming
        return self.slots() - sum(len(shelf.free) + len(shelf.free_on_device) for shelf in shelves)

    def spare_for(self, retired: Slot) -> memoryview | None:
        """Host memory for a new incoming slot, in place of one that is left to the library for good."""
        if len(self._mappings) > MAX_RETIRED_SLOTS:
            return None
        if isinstance(retired.memory, memoryview):
            _drop_pages(cast(mmap.mmap, retired.memory.obj), retired.place, SLOT_BYTES)
        self._mappings.append(_new_mapping(SLOT_BYTES))
        return memoryview(self._mappings[-1])

    def drop_pages(self) -> None:
        for mapping in self._mappings:
            _drop_pages(mapping, 0, len(mapping))


def address_of(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def _new_mapping(size: int) -> mmap.mmap:
    """A slot takes no memory until it is first used."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    """Free the memory and keep the addresses, which a library may yet touch."""
    with contextlib.suppress(OSError):  # the pages may be locked
        mapping.madvise(mmap.MADV_DONTNEED, start, size)
