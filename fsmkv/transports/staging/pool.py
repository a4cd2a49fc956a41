"""The staging pool: a fixed number of slots, and who may have the next."""

import contextlib
import mmap
from collections.abc import Callable

import attrs
import numpy as np

SLOT_BYTES = 8 << 20
MAX_SLOTS = 24  # in each direction
MAX_SLOTS_A_LINK = 3
RESERVED_SLOTS = 16  # for links that hold none, so that stalled peers cannot starve them


@attrs.frozen(eq=False)
class Slot:
    place: int  # its offset in the pool
    memory: memoryview


class Shelf:
    """The slots of one direction. The last one given back goes out first, as it is still in the cache."""

    def __init__(self, slots: list[Slot]) -> None:
        self.free = slots[::-1]
        self._waiting: dict[Callable[[], object], None] = {}

    def take(self, held: int, try_again: Callable[[], object]) -> Slot | None:
        """A slot for a link that holds some already, or else a call of `try_again` once there may be one."""
        if held >= MAX_SLOTS_A_LINK:
            return None  # it tries again by itself, when it gives one back
        if len(self.free) > (RESERVED_SLOTS if held else 0):
            return self.free.pop()
        self._waiting[try_again] = None
        return None

    def give_back(self, slot: Slot) -> None:
        self.free.append(slot)
        for try_again in list(self._waiting):
            if self.free and try_again in self._waiting:
                del self._waiting[try_again]
                try_again()


class Pool:
    """An incoming slot is taken only for a parcel that is already packed, so it never waits for another.

    With a shelf for each direction, engines that send to each other therefore cannot deadlock.
    """

    def __init__(self) -> None:
        self.nbytes = 2 * MAX_SLOTS * SLOT_BYTES
        # A slot takes no memory until it is first used.
        self._mapping = mmap.mmap(-1, self.nbytes, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.address = np.frombuffer(self._mapping, np.uint8).ctypes.data
        whole = memoryview(self._mapping)
        slots = [Slot(at, whole[at : at + SLOT_BYTES]) for at in range(0, self.nbytes, SLOT_BYTES)]
        self.outgoing, self.incoming = Shelf(slots[:MAX_SLOTS]), Shelf(slots[MAX_SLOTS:])

    def in_use(self) -> int:
        return 2 * MAX_SLOTS - len(self.outgoing.free) - len(self.incoming.free)

    def drop_pages(self) -> None:
        """Free the memory and keep the addresses, which a library may yet touch."""
        self._mapping.madvise(mmap.MADV_DONTNEED)
