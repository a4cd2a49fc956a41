"""Which tokens of which blocks the open operations read and write, so that none writes what another uses.

Taking and releasing cost a dictionary entry for each block, however many operations are open.
"""

import struct
import weakref
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
from msgspec.structs import replace

from fsmkv.errors import Error
from fsmkv.layout.extent import Extent, Progress
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.numbers import BLOCK_ID_BYTES

Owner = tuple[str, str]  # an operation's kind and key
Part = tuple[int, int, int]  # a block, and the offsets in it of a first token and of one past the last


class Hold:
    """The tokens from `start` to `end` of an extent, for the operation that `owner` names."""

    __slots__ = ("block_tokens", "memory", "owner", "parts", "whole", "writes")

    def __init__(
        self, owner: Owner, memory: Footprint, extent: Extent, start: int, end: int, *, writes: bool
    ) -> None:
        self.owner, self.memory, self.writes = owner, memory, writes
        size = self.block_tokens = extent.cache.layout.block_tokens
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
        self.whole = blocks[bool(head) : len(blocks) - (tail < size)]


class Reach(NamedTuple):
    """An operation's range in one cache: all that it may write, or what it has declared for reading."""

    memory: Footprint
    extent: Extent
    writes: bool

    @property
    def end(self) -> int:
        extent = self.extent
        if self.writes or extent.final:
            return min(extent.stop, extent.capacity)
        return min(max(extent.marks, default=extent.start), extent.capacity)

    def after(self, progress: Progress, final: bool) -> "Reach":
        """It takes a `ready()` on trust, since the core will check it. One mark stands for all the layers."""
        extent, end = self.extent, progress.end
        start = extent.start if progress.start is None else progress.start
        extent = replace(extent, blocks=extent.blocks + progress.blocks, start=start, final=final)
        if end is not None and (final or (not self.writes and end > extent.stop and extent.end is not None)):
            extent = replace(extent, end=end)
        if progress.layers != 0:
            extent = replace(extent, marks=(max(extent.stop if end is None else end, *extent.marks, 0),))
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
        if (hold, start, end) not in self.parts:  # a copy may read a block twice
            self.parts[hold, start, end] = None
            insort(self.starts, start)
            insort(self.ends, end)

    def remove(self, hold: Hold, start: int, end: int) -> None:
        if self.parts.pop((hold, start, end), True) is None:
            del self.starts[bisect_right(self.starts, start) - 1], self.ends[bisect_right(self.ends, end) - 1]


class _Blocks:
    """Those of one memory that are in use. Most have one user, of every token, and cost only an entry."""

    def __init__(self) -> None:
        self.sole: dict[int, Hold] = {}
        self.shared: dict[int, tuple[_Users, _Users]] = {}  # the readers, and the writers

    def require_free(self, hold: Hold) -> None:
        for block, start, end in self._contested(hold):
            if other := self.sole.get(block):
                rival = other if hold.writes or other.writes else None
            elif block in self.shared:
                readers, writers = self.shared[block]
                rival = writers.overlapping(start, end) or (
                    readers.overlapping(start, end) if hold.writes else None
                )
            else:
                continue
            if rival:
                raise Error(_conflict(hold, block, rival, block))

    def user_of(self, block: int | None, *, writers_only: bool) -> Hold | None:
        if block is None:
            found = (self.user_of(each, writers_only=writers_only) for each in (*self.sole, *self.shared))
            return next(filter(None, found), None)
        if hold := self.sole.get(block):
            return hold if hold.writes or not writers_only else None
        users = self.shared.get(block, ())[writers_only:]
        return next((hold for each in users for hold, _, _ in each.parts), None)

    def add(self, hold: Hold) -> None:
        contested = list(self._contested(hold))
        for block, start, end in contested:
            if block not in self.shared:
                self.shared[block] = _Users(), _Users()
            if other := self.sole.pop(block, None):
                self.shared[block][other.writes].add(other, 0, other.block_tokens)
            self.shared[block][hold.writes].add(hold, start, end)
        self.sole.update(dict.fromkeys(hold.whole, hold))
        for block, _, _ in contested:
            self.sole.pop(block, None)

    def remove(self, hold: Hold) -> None:
        """It need not have been added in full, as an interrupt may have come between."""
        sole = self.sole
        for block in hold.whole:
            if sole.get(block) is hold:
                del sole[block]
            else:
                self._leave(hold, block, 0, hold.block_tokens)
        for part in hold.parts:
            self._leave(hold, *part)

    def _contested(self, hold: Hold) -> Iterator[Part]:
        yield from hold.parts
        for used in self.sole, self.shared:
            if used and not used.keys().isdisjoint(hold.whole):
                yield from [(block, 0, hold.block_tokens) for block in hold.whole if block in used]

    def _leave(self, hold: Hold, block: int, start: int, end: int) -> None:
        if users := self.shared.get(block):
            users[hold.writes].remove(hold, start, end)
            if not (users[0].parts or users[1].parts):
                del self.shared[block]


class Holds:
    """Caches whose blocks are the same memory count as one. Others that overlap clash by whole blocks."""

    def __init__(self) -> None:
        self._by_memory: dict[bytes, _Blocks] = {}
        self._neighbours: weakref.WeakKeyDictionary[Footprint, weakref.WeakSet[Footprint]]
        self._neighbours = weakref.WeakKeyDictionary()

    def add_cache(self, memory: Footprint) -> None:
        ours: weakref.WeakSet[Footprint] = weakref.WeakSet()
        for other, theirs in list(self._neighbours.items()):
            is_near = other.span.start < memory.span.stop and memory.span.start < other.span.stop
            if is_near and other.identity != memory.identity:
                ours.add(other)
                theirs.add(memory)
        self._neighbours[memory] = ours

    def take(self, holds: Sequence[Hold], *, check: bool = True) -> None:
        """All of them, or none and it raises."""
        try:
            for hold in holds:
                if (blocks := self._by_memory.get(hold.memory.identity)) is None:
                    blocks = self._by_memory[hold.memory.identity] = _Blocks()
                if check:
                    blocks.require_free(hold)
                    if neighbours := self._neighbours[hold.memory]:
                        self._require_free_beside(hold, neighbours)
                blocks.add(hold)
        except BaseException:
            self.release(holds)
            raise

    def release(self, holds: Sequence[Hold]) -> None:
        for hold in holds:
            if blocks := self._by_memory.get(hold.memory.identity):
                blocks.remove(hold)
                if not (blocks.sole or blocks.shared):
                    del self._by_memory[hold.memory.identity]

    def _require_free_beside(self, hold: Hold, neighbours: Iterable[Footprint]) -> None:
        ours = [*hold.whole, *(block for block, _, _ in hold.parts)]
        for other in neighbours:
            if blocks := self._by_memory.get(other.identity):
                for block, theirs in hold.memory.blocks_under(ours, other):
                    if rival := blocks.user_of(theirs, writers_only=not hold.writes):
                        raise Error(_conflict(hold, block, rival, theirs))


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
