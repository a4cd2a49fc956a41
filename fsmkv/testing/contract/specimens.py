"""Caches whose contents can be judged by indexing alone, with nothing borrowed from the planner."""

import itertools
from collections.abc import Iterable
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.numbers import BLOCK_ID, unpack_blocks

# For types of two bytes. Random contents stay below both, and above a stopped send's padding of zeros.
BLANK, REUSED = 0xEEEE, 0xDDDD

_seeds = itertools.count()


@attrs.frozen(eq=False)
class Specimen:
    geometry: Geometry
    layers: tuple[NDArray[Any], ...]

    def extent(self, blocks: Iterable[int] | None = None, start: int = 0, end: int | None = None) -> Extent:
        listed = range(self.geometry.blocks) if blocks is None else blocks
        return Extent(self.geometry, np.array(listed, BLOCK_ID).tobytes(), start, end, True)

    def scramble(self) -> Self:
        random = np.random.default_rng(next(_seeds))
        for layer in self.layers:
            layer[...] = random.integers(1, REUSED, layer.shape, np.uint16)
        return self

    def blank(self, value: int = BLANK) -> Self:
        for layer in self.layers:
            layer[...] = value
        return self

    def count(self, value: int) -> int:
        return sum(int(np.count_nonzero(layer == value)) for layer in self.layers)

    def is_blank(self) -> bool:
        return all((layer == BLANK).all() for layer in self.layers)

    def equals(self, other: Self) -> bool:
        return all(map(np.array_equal, self.layers, other.layers))

    def tokens(self, extent: Extent, start: int, end: int) -> NDArray[Any]:
        """A copy of a range, as `[layer, token, kv, head, dim]`."""
        size = self.geometry.layout.block_tokens
        positions = np.arange(start, end)
        blocks = unpack_blocks(extent.blocks)[positions // size - extent.start // size]
        return np.stack([layer[blocks, :, :, positions % size] for layer in self.layers])

    def written(self) -> int:
        """How many elements are not blank."""
        return sum(layer.size for layer in self.layers) - self.count(BLANK)
