"""Which tokens of which blocks the open operations read and write, so that none writes what another uses.

Taking and releasing cost a dictionary entry for each block, however many operations are open.
"""

import struct
import weakref
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import add, sub
from typing import NamedTuple

import attrs
from msgspec.structs import replace

from fsmkv.errors import Error
from fsmkv.layout.extent import Extent, Progress
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import MAX_AXIS
from fsmkv.layout.numbers import BLOCK_ID_BYTES

Owner = tuple[str, str]  # an operation's kind and key
Part = tuple[int, int, int]  # a block, and the offsets in it of a first token and of one past the last


class Hold:
    """The tokens from `start` to `end` of an extent, for the operation that `owner` names."""

    __slots__ = ("memory", "owner", "parts", "whole", "writes")

    def __init__(
        self, owner: Owner, memory: Footprint, extent: Extent, start: int, end: int, *, writes: bool
    ) -> None:
        self.owner, self.memory, self.writes = owner, memory, writes
        size = extent.cache.layout.block_tokens
        first, last = start // size, (end - 1) // size
        place = (first - extent.start // size) * BLOCK_ID_BYTES
        blocks = struct.unpack_from(f"<{last - first + 1}I", extent.blocks, place)
        head, tail = start - first * size, end - last * size
        self.parts: list[Part] = []
        if first == last and tail - head < size:
            self.parts.append((blocks[0], head, tail))
        else:
            self.parts += [(blocks[0], head, size)] if head else []
            self.parts += [(blocks[-1], 0, tail)] if tail < size else []
        whole = blocks[bool(head) : len(blocks) - (tail < size)]
        self.whole = whole if writes else tuple(set(whole))  # a copy may read a block twice


class Reach(NamedTuple):
    """An operation's range in one cache: all that it may write, or what it has declared for reading."""

    memory: Footprint
    extent: Extent
    writes: bool

    @property
    def end(self) -> int:
        extent = self.extent
        end = extent.end if self.writes or extent.final else max(extent.marks, default=extent.start)
        return extent.capacity if end is None else min(end, extent.capacity)

    def after(self, progress: Progress, final: bool) -> "Reach":
        """It takes a `ready()` on trust, since the core will check it. One mark stands for all the layers."""
        extent, end = self.extent, progress.end
        start = extent.start if progress.start is None else progress.start
        extent = replace(extent, blocks=extent.blocks + progress.blocks, start=start, final=final)
        if end is not None and (final or (not self.writes and end > extent.stop and extent.end is not None)):
            extent = replace(extent, end=end)
        if progress.layers != 0:
            extent = replace(
                extent,
                marks=(max(min(extent.stop, extent.capacity) if end is None else end, *extent.marks, 0),),
            )
        return Reach(self.memory, extent, self.writes)

    def extends(self, earlier: "Reach") -> bool:
        return self.extent.start == earlier.extent.start and self.end >= earlier.end

    def holds(self, owner: Owner, beyond: int = 0) -> list[Hold]:
        start, end = max(self.extent.start, beyond), self.end
        return [Hold(owner, self.memory, self.extent, start, end, writes=self.writes)] if start < end else []


@attrs.define
class _Users:
    """Those who read one block, or those who write it. The sorted edges say how many overlap any range."""

    parts: dict[tuple[Hold, int, int], None] = attrs.Factory(dict)
    starts: list[int] = attrs.Factory(list)
    ends: list[int] = attrs.Factory(list)

    def overlapping(self, start: int, end: int) -> Hold | None:
        if bisect_left(self.starts, end) == bisect_right(self.ends, start):
            return None
        return next((hold for hold, first, last in self.parts if first < end and start < last), None)

    def add(self, hold: Hold, start: int, end: int) -> None:
        if (hold, start, end) not in self.parts:
            self.parts[hold, start, end] = None
            insort(self.starts, start)
            insort(self.ends, end)

    def remove(self, hold: Hold, start: int, end: int) -> None:
        if self.parts.pop((hold, start, end), True) is None:
            del self.starts[bisect_right(self.starts, start) - 1], self.ends[bisect_right(self.ends, end) - 1]


class _Blocks:
    """Those of one memory that are in use. Whole blocks are handled in bulk, with no loop in Python."""

    def __init__(self) -> None:
        self.holds: dict[Hold, None] = {}
        self._written: dict[int, Hold] = {}
        self._readers: dict[int, int] = {}  # how many
        self._in_parts: dict[int, tuple[_Users, _Users]] = {}  # the readers, and the writers

    def require_free(self, hold: Hold) -> None:
        tables = self._written, self._in_parts, self._readers if hold.writes else {}
        used = {block for table in tables if table for block in table.keys() & hold.whole}
        for block, start, end in (*hold.parts, *((block, 0, MAX_AXIS) for block in used)):
            if rival := self.user_of(block, start, end, writers_only=not hold.writes):
                raise Error(_conflict(hold, block, rival, block))

    def user_of(self, block: int, start: int, end: int, *, writers_only: bool) -> Hold | None:
        if block in self._written:
            return self._written[block]
        if block in self._readers and not writers_only:
            return next((hold for hold in self.holds if block in hold.whole), None)
        for users in self._in_parts.get(block, ())[writers_only:]:
            if hold := users.overlapping(start, end):
                return hold
        return None

    def add(self, hold: Hold) -> None:
        if hold.writes:
            self._written.update(zip(hold.whole, repeat(hold)))
        else:
            counts = map(self._readers.get, hold.whole, repeat(0))
            self._readers.update(zip(hold.whole, map(add, counts, repeat(1)), strict=True))
        self.holds[hold] = None
        for block, start, end in hold.parts:
            if block not in self._in_parts:
                self._in_parts[block] = _Users(), _Users()
            self._in_parts[block][hold.writes].add(hold, start, end)

    def remove(self, hold: Hold) -> None:
        if self.holds.pop(hold, True) or not self.holds:
            return  # it was refused, or it was the last and these tables go with it
        blocks = hold.whole
        if hold.writes:
            _exhaust(map(self._written.pop, blocks, repeat(None)))
        else:
            others = list(map(sub, map(self._readers.pop, blocks), repeat(1)))
            self._readers.update(compress(zip(blocks, others, strict=True), others))
        for block, start, end in hold.parts:
            if users := self._in_parts.get(block):
                users[hold.writes].remove(hold, start, end)
                if not (users[0].parts or users[1].parts):
                    del self._in_parts[block]


class Holds:
    """Caches whose blocks are the same memory count as one. Others that overlap clash by whole blocks."""

    def __init__(self) -> None:
        self._by_memory: dict[bytes, _Blocks] = {}
        self._caches: weakref.WeakSet[Footprint] = weakref.WeakSet()
        self._leaving: list[Hold] = []
        self._is_busy = False

    def add_cache(self, memory: Footprint) -> None:
        for other in list(self._caches):
            memory.note_if_near(other)
        self._caches.add(memory)

    def take(self, holds: Sequence[Hold], *, check: bool = True) -> None:
        """All of them, or none and it raises."""
        if self._is_busy:
            raise Error("this call cannot be made from a signal handler or a finaliser")
        try:
            self._is_busy = True
            for hold in holds:
                blocks = self._by_memory.get(hold.memory.identity) or _Blocks()
                if check and blocks.holds:
                    blocks.require_free(hold)
                if check and hold.memory.neighbours is not None:
                    self._require_free_beside(hold, hold.memory.neighbours)
                self._by_memory[hold.memory.identity] = blocks
                blocks.add(hold)
        except BaseException:
            self._leaving += holds
            raise
        finally:
            self._is_busy = False
            if self._leaving:
                self.release(())

    def release(self, holds: Sequence[Hold]) -> None:
        """A finaliser may end an operation while its thread is in here. Its holds go a moment later."""
        self._leaving += holds
        while self._leaving and not self._is_busy:
            try:
                self._is_busy = True
                hold = self._leaving.pop()
                if blocks := self._by_memory.get(hold.memory.identity):
                    blocks.remove(hold)
                    if not blocks.holds:
                        del self._by_memory[hold.memory.identity]
            finally:
                self._is_busy = False

    def _require_free_beside(self, hold: Hold, neighbours: Iterable[Footprint]) -> None:
        ours = [*hold.whole, *(block for block, _, _ in hold.parts)]
        for other in neighbours:
            if blocks := self._by_memory.get(other.identity):
                for block, theirs in hold.memory.blocks_under(ours, other):
                    if theirs is None:
                        rival = next((each for each in blocks.holds if hold.writes or each.writes), None)
                    else:
                        rival = blocks.user_of(theirs, 0, MAX_AXIS, writers_only=not hold.writes)
                    if rival:
                        raise Error(_conflict(hold, block, rival, theirs))


def _exhaust(steps: Iterable[object]) -> None:
    deque(steps, maxlen=0)


def _conflict(hold: Hold, block: int, rival: Hold, rivals_block: int | None) -> str:
    ours, theirs = ("write" if each.writes else "read" for each in (hold, rival))
    kind, key = rival.owner
    if rival.owner is not hold.owner:
        tokens = f"tokens that this call would {ours} in block {block}"
        return f"key {key!r} is still open: its {kind} {theirs}s {tokens}"
    listed = f"{'to_blocks' if kind == 'copy' else 'blocks'} lists block {block}"
    if rival.memory is hold.memory:
        return f"{listed} twice"
    return f"{listed}, which shares memory with block {rivals_block or 0} of another cache that it {theirs}s"
