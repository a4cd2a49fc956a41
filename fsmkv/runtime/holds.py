"""What the open operations have reserved, so that a call that would clash with one can raise at once.

No operation may write tokens of a block that another reads or writes. Taking and releasing cost a few
nanoseconds for each block, however many operations are open.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Sequence

import attrs
import numpy as np
from msgspec import Struct

from fsmkv.entities.events import ReadyCalled
from fsmkv.errors import Error
from fsmkv.handlers import extents
from fsmkv.layout.extent import Extent
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.layout import MAX_AXIS
from fsmkv.layout.numbers import BLOCK_ID, BLOCK_ID_BYTES, block_at, block_ids, one_block, require_distinct
from fsmkv.native import BlockCounts

Owner = tuple[str, str]  # an operation's kind and key
Part = tuple[int, int, int]  # a block, and the offsets in it of a first row and of one past the last


class Hold:
    """Some rows of an extent, counted from the start of its blocks, for the operation that `owner` names."""

    __slots__ = ("memory", "owner", "parts", "whole", "writes")

    def __init__(self, owner: Owner, reach: "Reach", start: int, end: int) -> None:
        extent, self.owner, self.memory, self.writes = reach.extent, owner, reach.memory, reach.writes
        size = extent.cache.block_rows
        (first, head), (last, tail) = divmod(start, size), divmod(end, size)
        self.whole = bytes(extent.blocks[(first + bool(head)) * BLOCK_ID_BYTES : last * BLOCK_ID_BYTES])
        self.parts: list[Part] = []
        if head or first == last:
            self.parts.append((block_at(extent.blocks, first), head, tail if first == last else size))
        if tail and first < last:
            self.parts.append((block_at(extent.blocks, last), 0, tail))


class Reach(Struct, frozen=True):
    """An operation's range in one cache: all that it may write, or what it has declared for reading."""

    memory: Footprint
    extent: Extent
    writes: bool

    @property
    def rows(self) -> tuple[int, int]:
        """Counted from the start of its blocks."""
        extent = self.extent
        if not (self.writes or extent.begun):
            return 0, 0
        end = extent.end if self.writes or extent.final else max(extent.written())
        origin, first, past = extent.rows(extent.capacity if end is None else min(end, extent.capacity))
        return first - origin, past - origin

    def extends(self, earlier: "Reach") -> bool:
        return self.extent.start == earlier.extent.start and self.rows[1] >= earlier.rows[1]

    def holds(self, owner: Owner, beyond: int = 0) -> list[Hold]:
        first, past = self.rows
        return [Hold(owner, self, max(first, beyond), past)] if first < past > beyond else []


def _after_ready(reaches: Sequence[Reach], call: ReadyCalled) -> Sequence[Reach]:
    """Raises `Error` for what the core would."""
    before, writes = [reach.extent for reach in reaches], reaches[0].writes
    if extents.repeats_the_last(before, call):
        return reaches
    after = extents.advanced(before, call, writes=writes)
    return [Reach(reach.memory, extent, writes) for reach, extent in zip(reaches, after, strict=True)]


def _added_blocks(reservation: "Reservation", call: ReadyCalled) -> list[tuple[set[int], set[int]]]:
    """For each cache that grows, the blocks that it lists and those that it gains. None may come twice."""
    gained: dict[int, bytes] = {}
    for reach, progress in zip(reservation.reaches, call.progress, strict=True):
        if progress.blocks:
            gained[reach.extent.cache.id] = gained.get(reach.extent.cache.id, b"") + progress.blocks
    if gained and reservation.listed is None:
        reservation.listed = {}
        for extent in (reach.extent for reach in reservation.reaches):
            reservation.listed.setdefault(extent.cache.id, set()).update(block_ids(extent.blocks))
    changes = []
    for cache, listed in (reservation.listed or {}).items():
        require_distinct("blocks", packed := gained.get(cache, b""))
        if again := listed & (blocks := set(block_ids(packed))):
            raise Error(f"blocks lists block {min(again)} twice")
        changes.append((listed, blocks))
    return changes


class Reservation:
    """What one operation reaches, and the holds that it has for that."""

    __slots__ = ("holds", "listed", "owner", "reaches")

    def __init__(self, owner: Owner, reaches: Sequence[Reach]) -> None:
        self.owner, self.reaches = owner, reaches
        self.holds: list[Hold] = []
        self.listed: dict[int, set[int]] | None = None  # each cache's blocks, once `ready()` has added any


def count_blocks(reservations: Iterable[Reservation]) -> int:
    """Those that are listed, whether or not they are declared yet. One that is shared counts once."""
    listed: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for reservation in reservations:
        for reach in reservation.reaches:
            listed[reach.memory.identity].append(reach.extent.blocks)
    # `np.unique` would import a module at its first call, under the engine's lock.
    ordered = [np.sort(np.frombuffer(b"".join(packed), BLOCK_ID)) for packed in listed.values()]
    return sum(ids.size - int(np.count_nonzero(ids[1:] == ids[:-1])) for ids in ordered)


class Reservations:
    """A method that raises `Error` has changed nothing."""

    def __init__(self) -> None:
        self._by_memory: dict[bytes, _Blocks] = {}  # Caches whose blocks are the same memory count as one.

    def add(self, reservation: Reservation) -> None:
        for reach in reservation.reaches:
            reservation.holds += reach.holds(reservation.owner)
        self._take(reservation.holds)

    def extend(self, reservation: Reservation, call: ReadyCalled) -> None:
        owner, before = reservation.owner, reservation.reaches
        reaches, added = _after_ready(before, call), _added_blocks(reservation, call)
        if all(map(Reach.extends, reaches, before)):
            changes = zip(reaches, before, strict=True)
            old, new = [], [hold for now, then in changes for hold in now.holds(owner, then.rows[1])]
        else:
            old, new = reservation.holds, [hold for reach in reaches for hold in reach.holds(owner)]
        self.release(old)
        try:
            self._take(new)
        except Error:
            self._take(old, check=False)
            raise
        old.clear()
        reservation.holds += new
        reservation.reaches = reaches
        for listed, blocks in added:
            listed |= blocks

    def release(self, holds: Iterable[Hold]) -> None:
        for hold in holds:
            blocks = self._by_memory[hold.memory.identity]
            if len(blocks.holds) == 1:
                del self._by_memory[hold.memory.identity]
            else:
                blocks.remove(hold)

    def _take(self, holds: Sequence[Hold], *, check: bool = True) -> None:
        """All of them, or none."""
        for taken, hold in enumerate(holds):
            blocks = self._by_memory.get(hold.memory.identity) or _Blocks()
            try:
                if check and blocks.holds:
                    blocks.require_free(hold)
                if check and hold.memory.neighbours:
                    self._require_free_beside(hold)
            except Error:
                self.release(holds[:taken])
                raise
            self._by_memory[hold.memory.identity] = blocks
            blocks.add(hold)

    def _require_free_beside(self, hold: Hold) -> None:
        """Caches that overlap in some other way clash by whole blocks."""
        ours = [*block_ids(hold.whole), *(block for block, _, _ in hold.parts)]
        for other in list(hold.memory.neighbours):
            if blocks := self._by_memory.get(other.identity):
                for block, theirs in hold.memory.blocks_under(ours, other):
                    if theirs is None:
                        rival = next(
                            (each for each in blocks.holds.values() if hold.writes or each.writes), None
                        )
                    else:
                        rival = blocks.user_of(theirs, 0, MAX_AXIS, writers_only=not hold.writes)
                    if rival:
                        raise Error(_conflict(hold, block, rival, theirs))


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
    """Those of one memory that are in use."""

    def __init__(self) -> None:
        self.holds: dict[int, Hold] = {}  # by `id`
        self._writers, self._readers = BlockCounts(), BlockCounts()  # of whole blocks: which, and how many
        self._in_parts: dict[int, tuple[_Users, _Users]] = {}  # the readers, and the writers
        self._parted = BlockCounts()  # the same blocks

    def require_free(self, hold: Hold) -> None:
        used = self._writers.among(hold.whole) + self._parted.among(hold.whole)
        if hold.writes:
            used += self._readers.among(hold.whole)
        if used or hold.parts:
            for block, start, end in (*hold.parts, *((block, 0, MAX_AXIS) for block in used)):
                if rival := self.user_of(block, start, end, writers_only=not hold.writes):
                    raise Error(_conflict(hold, block, rival, block))

    def user_of(self, block: int, start: int, end: int, *, writers_only: bool) -> Hold | None:
        if writer := self._writers[block]:
            return self.holds[writer]
        if self._readers[block] and not writers_only:
            return next(hold for hold in self.holds.values() if block in block_ids(hold.whole))
        for users in self._in_parts.get(block, ())[writers_only:]:
            if hold := users.overlapping(start, end):
                return hold
        return None

    def add(self, hold: Hold) -> None:
        self.holds[id(hold)] = hold
        self._count(hold, 1)
        for block, start, end in hold.parts:
            if block not in self._in_parts:
                self._in_parts[block] = _Users(), _Users()
                self._parted.add(one_block(block), 1)
            self._in_parts[block][hold.writes].add(hold, start, end)

    def remove(self, hold: Hold) -> None:
        del self.holds[id(hold)]
        self._count(hold, -1)
        for block, start, end in hold.parts:
            if users := self._in_parts.get(block):
                users[hold.writes].remove(hold, start, end)
                if not (users[0].parts or users[1].parts):
                    del self._in_parts[block]
                    self._parted.add(one_block(block), -1)

    def _count(self, hold: Hold, sign: int) -> None:
        if hold.writes:
            self._writers.add(hold.whole, sign * id(hold))
        else:
            self._readers.add(hold.whole, sign)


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
