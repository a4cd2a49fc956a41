"""Blocks that are really reused, and contents that show where every element came from."""

import zlib
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.layout.layout import Layout, view_shape
from fsmkv.runtime.engine import Engine
from fsmkv.testing.breach import BreachError

LAYERS, HEADS, TOKENS = 2, 2, 6
BLOCKS = 96
JUNK = -1  # what a block holds while it is free. Contents are positive, and padding is zero.

# What a rank holds of the model. No source has the `foreign` one, so it can only be INCOMPATIBLE.
SHARES: dict[str, dict[str, Any]] = {
    "whole": {},
    "first head": {"tp": 2, "tp_rank": 0},
    "second head": {"tp": 2, "tp_rank": 1},
    "first layer": {"pp": 2, "pp_rank": 0},
    "second layer": {"pp": 2, "pp_rank": 1},
    "foreign": {"model": "another"},
}

_PLACES = np.arange(1, 1 + LAYERS * TOKENS * HEADS).reshape(LAYERS, TOKENS, HEADS)


class Pool:
    """A cache and its allocator. The last blocks to be freed are the first to be taken again."""

    def __init__(self, engine: Engine, share: dict[str, Any], block_tokens: int) -> None:
        layout = Layout(LAYERS, HEADS, 1, "int64", block_tokens, kv=1, **share)
        # Both orders in memory, and both ways to make a cache, without another thing to choose.
        if block_tokens % 2:
            self.cache = engine.allocate(layout, BLOCKS, order="NHD")
        else:
            shape = (len(layout.own_layers), *view_shape(layout, BLOCKS))
            self.cache = engine.register(layout, np.empty(shape, np.int64))
        self.block_tokens, self.is_foreign = block_tokens, "model" in share
        self.free = list(range(BLOCKS))
        self.layers = [view[:, 0, :, :, 0].swapaxes(1, 2) for view in self.cache.layers]  # block, token, head
        self.places = _PLACES[list(layout.own_layers)][:, :, layout.own_heads]
        for layer in self.layers:
            layer[...] = JUNK

    @property
    def has_room(self) -> bool:
        return len(self.free) >= 2 * TOKENS

    def take(self, name: str, start: int) -> "Holding":
        """Blocks for the tokens from `start` on, of the content that has this name."""
        first, last = start // self.block_tokens, -(-TOKENS // self.block_tokens)
        blocks = [self.free.pop() for _ in range(first, last)]
        return Holding(self, blocks, start, self.places + (zlib.crc32(name.encode()) << 8))

    def require_untouched(self) -> None:
        if len(self.free) < BLOCKS or any((layer != JUNK).any() for layer in self.layers):
            raise BreachError("a block is still held, or was written after its outcome")


@attrs.define
class Holding:
    """The blocks that one operation has in one pool."""

    pool: Pool
    blocks: list[int]
    start: int
    content: NDArray[np.int64]  # layer, token, head

    def write(self, layers: int = LAYERS, end: int = TOKENS) -> None:
        """What is not yet written stays junk, so a read that comes too early cannot pass."""
        for layer, image in zip(self.pool.layers[:layers], self._image(end), strict=False):
            layer[self.blocks] = np.maximum(layer.take(self.blocks, axis=0), image)

    def require_filled(self, end: int, reason: str) -> None:
        """Exactly the range is written, and rightly."""
        if (found := self._read()).tobytes() != (expected := self._image(end)).tobytes():
            raise BreachError(f"{reason} But its blocks hold {found.tolist()}, not {expected.tolist()}")

    def require_untouched_outside(self, end: int, reason: str) -> None:
        if (self._read()[self._image(end) == JUNK] != JUNK).any():
            raise BreachError(f"{reason} And it wrote outside its range.")

    def release(self) -> None:
        for layer in self.pool.layers:
            for block in self.blocks:
                layer[block] = JUNK
        self.pool.free += self.blocks

    def _read(self) -> NDArray[np.int64]:
        return np.array([layer.take(self.blocks, axis=0) for layer in self.pool.layers])

    def _image(self, end: int) -> NDArray[np.int64]:
        """What the blocks hold once the tokens up to `end` are written."""
        layers, _, heads = self.content.shape
        size, tokens = self.pool.block_tokens, self.content[:, self.start : end]
        image = np.empty((layers, len(self.blocks) * size, heads), np.int64)
        image.fill(JUNK)
        image[:, self.start % size : self.start % size + tokens.shape[1]] = tokens
        return image.reshape(layers, len(self.blocks), size, heads)
