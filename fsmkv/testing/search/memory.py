"""The memory of a search: two tokens, each in a block of its own, and the jobs that move them."""

from collections.abc import Sequence

import attrs

from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import pack_blocks, unpack_blocks
from fsmkv.layout.plan import CopyPlan

TOKENS = ("token 0", "token 1")
UNWRITTEN = "unwritten bytes"
REUSED = "another request's bytes"
PADDING = "padding"

CACHE = Geometry(1, Layout(1, 1, 1, "int8", 1, kv=1), 3, (0, 1, 2, 3))
SOURCE_BLOCKS, TARGET_BLOCKS = (1, 0), (2, 1)

Frame = tuple[int, int, str]  # tag, offset and contents


@attrs.define
class Job:
    """A stop takes time: until a job is reported, it may go on."""

    blocks: tuple[int, ...]  # of its own engine
    left: tuple[int, ...]  # the offsets that it has not moved
    in_place: tuple[int, ...] = ()  # the peer's blocks, for a read that needs no frames
    tag: int | None = None  # for a send
    stopped: bool = False

    def moved(self, offset: int) -> None:
        self.left = tuple(other for other in self.left if other != offset)


def new_job(own: Sequence[CopyPlan], in_place: Sequence[CopyPlan] = (), tag: int | None = None) -> Job:
    blocks = _blocks(own)
    return Job(blocks, tuple(range(len(blocks))), _blocks(in_place), tag)


def extent(blocks: Sequence[int], *, final: bool) -> Extent:
    return Extent(CACHE, pack_blocks("blocks", list(blocks), CACHE.blocks), 0, len(blocks), final)


def _blocks(walks: Sequence[CopyPlan]) -> tuple[int, ...]:
    return tuple(block for walk in walks for block in unpack_blocks(walk.blocks).tolist())
