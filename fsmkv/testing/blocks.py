"""The caches of a simulated caller. Blocks are really reused, and each element shows where it came from.

What a block should hold is worked out here from the manual's rules, with no help from `fsmkv.layout.plan`.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.layout.layout import Layout, callers_shape
from fsmkv.runtime.engine import Engine
from fsmkv.testing.breach import BreachError

LAYERS, HEADS, TOKENS = 2, 2, 6
BLOCKS = 96
_JUNK = -1  # what a block holds while it is free. Contents are positive, and padding is zero.

# What a rank holds of the model. No source has the `foreign` one, so it can only be INCOMPATIBLE.
SHARES: dict[str, dict[str, Any]] = {
    "whole": {},
    "first head": {"tp": 2, "tp_rank": 0},
    "second head": {"tp": 2, "tp_rank": 1},
    "first layer": {"pp": 2, "pp_rank": 0},
    "second layer": {"pp": 2, "pp_rank": 1},
    "even rows": {"cp": 2, "cp_rank": 0},
    "odd rows": {"cp": 2, "cp_rank": 1},
    "foreign": {"model": "another"},
}

# The kinds of cache that one call may move.
MODELS = (("full",), ("full", "window"), ("full", "state"), ("state", "compressed", "window"))

_PLACES = np.arange(1, 1 + LAYERS * TOKENS * HEADS).reshape(LAYERS, TOKENS, HEADS)


class BlockAllocator:
    """A cache and its free blocks. The last blocks to be freed are the first to be taken again."""

    def __init__(self, engine: Engine, kind: str, share: dict[str, Any], block_tokens: int) -> None:
        self.kind, self.layout = kind, _layout(kind, block_tokens, **share)
        # Both orders in memory, and both ways to make a cache, without another thing to choose.
        if block_tokens % 2:
            self.cache = engine.allocate(self.layout, BLOCKS, order="HND" if kind == "state" else "NHD")
        else:
            shape = (len(self.layout.own_layers), *callers_shape(self.layout, BLOCKS))
            self.cache = engine.register(self.layout, np.empty(shape, np.int64))
        self.free = list(range(BLOCKS))
        views = [view if kind == "state" else view[:, 0, :, :, 0] for view in self.cache.layers]
        self.layers = [view.swapaxes(1, 2) for view in views]  # block, row, head
        for layer in self.layers:
            layer[...] = _JUNK

    @property
    def has_room(self) -> bool:
        return len(self.free) >= 2 * TOKENS

    def take(self, name: str, start: int) -> Allocation:
        """Blocks for the tokens from `start` on, of the content that has this name."""
        blocks = [self.free.pop() for _ in _listed(self.layout, start)]
        return Allocation(self, blocks, start, zlib.crc32(name.encode()) << 8)

    def require_untouched(self) -> None:
        if len(self.free) < BLOCKS or any((layer != _JUNK).any() for layer in self.layers):
            raise BreachError("a block is still held, or was written after its outcome")


@attrs.define
class Allocation:
    """The blocks that one operation has in one cache."""

    allocator: BlockAllocator
    blocks: list[int]
    start: int
    mark: int  # added to each element's place in the request

    def write(self, layers: int = LAYERS, end: int = TOKENS) -> None:
        """What is not yet written is junk or out of date, so a read that comes too early cannot pass."""
        for layer, image in zip(self.allocator.layers[:layers], self._image(end), strict=False):
            layer[self.blocks] = np.maximum(layer.take(self.blocks, axis=0), image)

    def require_filled(self, end: int, reason: str) -> None:
        """Exactly the range is written, and rightly."""
        if (found := self._read()).tobytes() != (expected := self._image(end)).tobytes():
            raise BreachError(f"{reason} But its blocks hold {found.tolist()}, not {expected.tolist()}")

    def require_untouched_outside(self, end: int, reason: str) -> None:
        if np.count_nonzero(self._read()[_places(self.allocator.layout, self.start, end) == 0] - _JUNK):
            raise BreachError(f"{reason} And it wrote outside its range.")

    def release(self) -> None:
        for layer in self.allocator.layers:
            for block in self.blocks:
                layer[block] = _JUNK
        self.allocator.free += self.blocks

    def _read(self) -> NDArray[np.int64]:
        return np.array([layer.take(self.blocks, axis=0) for layer in self.allocator.layers])

    def _image(self, end: int) -> NDArray[np.int64]:
        """What the blocks hold once the tokens up to `end` are written."""
        places = _places(self.allocator.layout, self.start, end)
        return np.where(places, places + self.mark, _JUNK)


def for_each_cache(held: Sequence[Allocation], values: Sequence[Any], *, named: bool) -> Any:
    """An argument that has a value for each of a call's caches."""
    if named:
        return {allocation.allocator.kind: value for allocation, value in zip(held, values, strict=True)}
    return values if len(held) > 1 else values[0]


def traits(held: Sequence[Allocation], *, named: bool) -> set[str]:
    """What is unusual about a call's caches."""
    layouts = [allocation.allocator.layout for allocation in held]
    found = {
        "with named caches": named,
        "with state": any(layout.shape for layout in layouts),
        "with compressed rows": any(layout.tokens_per_row > 1 for layout in layouts),
        "with context parallelism": any(layout.cp > 1 for layout in layouts),
    }
    return {trait for trait, holds in found.items() if holds}


@functools.cache
def _layout(kind: str, block_tokens: int, **share: Any) -> Layout:
    if kind == "state":
        return Layout.state(LAYERS, HEADS, (1,), "int64", **share)
    size = 2 if kind == "compressed" else 1
    rows = max(1, block_tokens // (size * share.get("cp", 1)))
    return Layout(LAYERS, HEADS, 1, "int64", rows * size, kv=1, tokens_per_row=size, interleave=size, **share)


def _listed(layout: Layout, start: int) -> range:
    """Which of a request's blocks a call lists."""
    span = layout.block_tokens * layout.cp
    return range(1) if layout.shape else range(start // span, -(-TOKENS // span))


@functools.cache
def _places(layout: Layout, start: int, end: int) -> NDArray[np.int64]:
    """By layer, block, row and head: the place of the last token that each has taken in, or zero."""
    size, end = layout.tokens_per_row, min(end, TOKENS)
    rows, listed = layout.block_tokens // size, _listed(layout, start)
    if layout.shape:
        last, is_written = np.array([end - 1]), np.array([end > 0])
    else:
        first = (np.arange(listed.start * rows, listed.stop * rows) * layout.cp + layout.cp_rank) * size
        last = np.minimum(first + size, end) - 1
        is_written = (first <= last) & (start <= last)
    places: NDArray[np.int64] = _PLACES[list(layout.own_layers)][:, last][:, :, layout.own_heads]
    places[:, ~is_written] = 0
    return places.reshape(len(layout.own_layers), len(listed), rows, len(layout.own_heads))
