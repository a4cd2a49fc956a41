"""One side's share in a transfer: which blocks of which cache hold which tokens."""

from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from fsmkv.errors import Error
from fsmkv.layout.layout import Layout, head_bytes
from fsmkv.layout.numbers import BLOCK_ID_BYTES, MAX_LISTED_BLOCKS, appended

MAX_TOKEN = 1 << 48

Axes = tuple[int, int, int, int]


class Share(Struct, frozen=True):
    """Some heads of some layers, in the model's own numbering."""

    layers: tuple[int, ...]
    head: int
    heads: int

    def __str__(self) -> str:
        heads = f"head {self.head}" if self.heads == 1 else f"heads {self.head} to {self.end - 1}"
        return f"{heads} of layer {self.layers[0]}"

    @property
    def end(self) -> int:
        return self.head + self.heads


class Geometry(Struct, frozen=True, dict=True):
    """A cache without its memory: its `id` on its own host, its `layout`, `blocks` and `axes`."""

    id: int
    layout: Layout
    blocks: int
    axes: Axes  # kv (0), head (1), token (2) and dim (3), outermost in memory first

    # What every transfer needs of the layout.

    @cached_property
    def share(self) -> Share:
        """All that it holds of the model."""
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
        return layout.pp_rank * layout.tp + layout.tp_rank, layout.tp * layout.pp

    @cached_property
    def head_bytes(self) -> int:
        """The size of one token in one head of one layer."""
        return head_bytes(self.layout)


class Progress(Struct, frozen=True):
    """What one `ready()` call declares about one cache."""

    blocks: bytes = b""
    start: int | None = None
    layers: int | None = None
    end: int | None = None

    @property
    def is_empty(self) -> bool:
        return self == Progress()


class Extent(Struct, frozen=True):
    """Tokens from `start`, which lies at offset `start % block_tokens` of the first block.

    Until it is `final`, only what lies below `marks` may be read from a source or written to a target.
    """

    cache: Geometry
    blocks: bytes
    start: int
    end: int | None
    final: bool
    marks: tuple[int, ...] = ()  # a token position for each view, or none before the first declaration

    @property
    def begun(self) -> bool:
        return self.final or bool(self.marks)

    @property
    def block_count(self) -> int:
        return len(self.blocks) // BLOCK_ID_BYTES

    @property
    def capacity(self) -> int:
        """The token position at which the blocks run out."""
        size, count = self.cache.layout.block_tokens, len(self.blocks) // BLOCK_ID_BYTES
        return (self.start // size + count) * size if count else self.start

    @property
    def stop(self) -> int:
        return self.capacity if self.end is None else self.end

    def usable(self) -> tuple[int, ...]:
        """For each view, the token position up to which it may be used now."""
        views = len(self.cache.layout.own_layers)
        return (self.stop,) * views if self.final else self.marks or (self.start,) * views

    def require_room_for(self, end: int) -> None:
        if end > self.capacity:
            raise Error(
                f"end={end} is past the blocks: {self.block_count} from start={self.start} "
                f"reach token {self.capacity}"
            )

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
