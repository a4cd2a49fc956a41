"""One side's share in a transfer: which blocks of which cache hold which tokens."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from fsmkv.errors import Error
from fsmkv.layout.dealing import UNDEALT, Dealing
from fsmkv.layout.layout import Layout, head_bytes
from fsmkv.layout.numbers import BLOCK_ID_BYTES, MAX_LISTED_BLOCKS, appended

MAX_TOKEN = 1 << 48

Axes = tuple[int, int, int, int]


class Share(Struct, frozen=True):
    """Some heads of some layers, in the model's own numbering."""

    layers: tuple[int, ...]
    head: int
    heads: int
    dealing: Dealing = UNDEALT  # for only the tokens of one of the source's ranks

    def __str__(self) -> str:
        heads = f"head {self.head}" if self.heads == 1 else f"heads {self.head} to {self.end - 1}"
        tokens = f" for the tokens of cp_rank {self.dealing.rank}" if self.dealing.ranks > 1 else ""
        return f"{heads} of layer {self.layers[0]}{tokens}"

    @property
    def end(self) -> int:
        return self.head + self.heads


class Geometry(Struct, frozen=True, dict=True):
    """A cache without its memory: its `id` on its own host, its `layout`, `blocks` and `axes`."""

    id: int
    layout: Layout
    blocks: int
    axes: Axes  # kv (0), head (1), row (2) and dim (3), outermost in memory first

    # What every transfer needs of the layout.

    @cached_property
    def share(self) -> Share:
        """The layers and heads that it holds."""
        heads = self.layout.own_heads
        return Share(self.layout.own_layers, heads[0], len(heads))

    @cached_property
    def views(self) -> tuple[int, ...]:
        """Their numbers."""
        return tuple(range(len(self.layout.own_layers)))

    @cached_property
    def place(self) -> tuple[int, int]:
        """Its rank, and how many ranks its server has."""
        layout = self.layout
        rank = (layout.pp_rank * layout.tp + layout.tp_rank) * layout.cp + layout.cp_rank
        return rank, layout.pp * layout.tp * layout.cp

    @cached_property
    def head_bytes(self) -> int:
        """The size of one row in one head of one layer."""
        return head_bytes(self.layout)

    @cached_property
    def block_rows(self) -> int:
        """The rows in one block."""
        return self.layout.block_tokens // self.layout.tokens_per_row

    @cached_property
    def dealing(self) -> Dealing:
        """Which of a request's rows it holds."""
        layout = self.layout
        if layout.cp == 1 or layout.shape:
            return UNDEALT
        return Dealing(layout.cp, layout.cp_rank, layout.interleave // layout.tokens_per_row)


class Progress(Struct, frozen=True):
    """What one `ready()` call declares about one cache."""

    blocks: bytes = b""
    start: int | None = None
    layers: int | None = None
    end: int | None = None

    @property
    def is_empty(self) -> bool:
        return self == Progress()


class Extent(Struct, frozen=True, omit_defaults=True):
    """A request's tokens from `start`, which the first block covers; or for state, the slot as of `end`.

    Until it is `final`, only what lies below `marks` may be read from a source or written to a target.
    """

    cache: Geometry
    blocks: bytes
    start: int
    end: int | None
    final: bool
    marks: tuple[int, ...] = ()  # a token position for each view, or none before the first declaration
    name: str = ""  # if its call's caches have names

    @property
    def begun(self) -> bool:
        return self.final or bool(self.marks)

    @property
    def block_count(self) -> int:
        return len(self.blocks) // BLOCK_ID_BYTES

    @property
    def capacity(self) -> int:
        """The token position at which the blocks run out."""
        layout = self.cache.layout
        if layout.shape:
            return MAX_TOKEN
        size, count = layout.block_tokens * layout.cp, len(self.blocks) // BLOCK_ID_BYTES
        return (self.start // size + count) * size if count else self.start

    @property
    def stop(self) -> int:
        if self.end is None:
            return self.start if self.cache.layout.shape else self.capacity
        return self.end

    def usable(self) -> tuple[int, ...]:
        """For each view, the token position up to which it may be used now."""
        layout = self.cache.layout
        if self.final:
            return (self.stop,) * len(layout.own_layers)
        return self.marks or (0 if layout.shape else self.start,) * len(layout.own_layers)

    def written(self) -> tuple[int, ...]:
        """The same for a source, whose next chunk will write again to a row that is not yet full."""
        marks, size = self.usable(), self.cache.layout.tokens_per_row
        return marks if self.final or size == 1 else tuple(mark - mark % size for mark in marks)

    def rows(self, end: int) -> tuple[int, int, int]:
        """In this rank's numbers: the row that begins its blocks, its first, and one past that of `end`."""
        cache, start = self.cache, self.start
        layout = cache.layout
        if layout.shape:
            return 0, 0, self.block_count
        origin = start // (layout.block_tokens * layout.cp) * cache.block_rows
        first = start // layout.tokens_per_row
        past = -(-end // layout.tokens_per_row) if end > start else first
        if layout.cp == 1:
            return origin, first, past
        return origin, cache.dealing.before(first), cache.dealing.before(past)

    def readable(self) -> tuple[int, int, tuple[int, ...]]:
        """As `rows`, for all that may be sent now: with an end for each view, or one for them all."""
        origin, first, past = self.rows(self.stop if self.final else self.start)
        if self.final or not self.marks or self.cache.layout.shape:
            return origin, first, (past if self.begun else first,)
        written = self.written()
        ends = {mark: self.rows(mark)[2] for mark in set(written)}
        return origin, first, tuple(map(ends.__getitem__, written))

    def require_room_for(self, end: int) -> None:
        if end > self.capacity:
            reach = f"{self.block_count} from start={self.start} reach token {self.capacity}"
            raise Error(f"end={end} is past the blocks{self.of_which}: {reach}")

    @property
    def of_which(self) -> str:
        return f" of {self.name!r}" if self.name else ""

    def advanced(self, progress: Progress, final: bool) -> "Extent":
        """This extent after a `ready()` call. Raises if the call contradicts an earlier one."""
        grown = self._grown(progress)
        end = progress.end
        if final:
            grown = replace(grown, end=grown.end if end is None else end, final=True, marks=())
            declared = max((grown.start, *self.marks))
            if grown.end is not None and grown.end < declared:
                raise Error(f"end={grown.end} is before token {declared}, which was already declared")
            return grown
        if end is None:
            end = min(grown.stop, grown.capacity)
        grown.require_room_for(end)
        marks = grown.usable()
        layers = len(marks) if progress.layers is None else progress.layers
        marks = (*(max(mark, end) for mark in marks[:layers]), *marks[layers:])
        return replace(grown, end=None if grown.end is None else max(grown.end, *marks), marks=marks)

    def _grown(self, progress: Progress) -> "Extent":
        start = self.start if progress.start is None else progress.start
        if start != self.start and self.begun:
            raise Error(f"start={start} comes too late: an earlier ready() fixed it at {self.start}")
        grown = replace(self, blocks=appended(self.blocks, progress.blocks), start=start)
        if grown.block_count > MAX_LISTED_BLOCKS:
            raise Error(f"blocks would grow to {grown.block_count:,}; the limit is {MAX_LISTED_BLOCKS:,}")
        return grown


def checked(extents: tuple[Extent, ...], *, writes: bool) -> tuple[Extent, ...]:
    """A call's extents as a declaration leaves them. By default a source's state ends with its tokens."""
    lacks_an_end = False
    for extent in extents:
        is_sealed = extent.final and not writes
        if extent.cache.layout.shape:
            _require_one_slot(extent, writes)
            lacks_an_end |= is_sealed and extent.end is None
        elif is_sealed and extent.end is not None:
            extent.require_room_for(extent.end)
    stops = [extent.stop for extent in extents if not extent.cache.layout.shape] if lacks_an_end else ()
    if not stops:
        return extents
    end = min(stops)
    return tuple(
        replace(each, end=max(each.start, end)) if each.cache.layout.shape and each.end is None else each
        for each in extents
    )


def _require_one_slot(state: Extent, writes: bool) -> None:
    """It may come with a later `ready()`, and a receiver that needs no tokens may do without."""
    may_lack_one = not state.final or (writes and state.start == state.end)
    if state.block_count > 1 or not (state.blocks or may_lack_one):
        raise Error(f"blocks{state.of_which} must list one slot of state, not {state.block_count:,}")


def place(extents: Sequence[Extent]) -> tuple[int, int]:
    """A call's rank, and how many ranks its server has, from the cache that tells the most of them apart."""
    if len(extents) == 1:
        return extents[0].cache.place
    return max(
        (extent.cache for extent in extents), key=lambda cache: (cache.place[1], cache.layout.cp)
    ).place
