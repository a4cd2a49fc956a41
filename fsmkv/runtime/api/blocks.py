"""From the `cache`, `blocks`, `start` and `end` of a call to the extents that the core takes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsmkv.entities.limits import MAX_CACHES_AN_OPERATION
from fsmkv.errors import Error
from fsmkv.layout.extent import MAX_TOKEN, Extent, Geometry, Progress
from fsmkv.layout.footprint import Footprint
from fsmkv.layout.numbers import (
    BLOCK_ID_BYTES,
    as_list,
    is_listing,
    pack_blocks,
    require_distinct,
    unpack_blocks,
    whole,
)
from fsmkv.runtime.api.owners import Owners
from fsmkv.runtime.outcomes.holds import Reach


def require_covered(sources: Sequence[Extent]) -> None:
    for source in sources:
        source.require_room_for(source.stop)


def require_apart(sources: Sequence[Extent], targets: Sequence[Extent]) -> None:
    """A copy runs in no set order, so a block that it both reads and writes would end up as anything."""
    for source, target in itertools.product(sources, targets):
        if source.cache.id == target.cache.id:
            shared = np.intersect1d(unpack_blocks(source.blocks), unpack_blocks(target.blocks))
            if shared.size:
                raise Error(f"to_blocks lists block {shared[0]}, which the same copy also reads")


class CacheArgument:
    """The `cache` of a call. When it is a list, the arguments that go with it are lists too."""

    def __init__(
        self,
        geometries: Sequence[Geometry],
        owners: Sequence[Owners],
        footprints: Sequence[Footprint],
        *,
        is_list: bool,
    ) -> None:
        self.geometries = geometries
        self.owners = owners
        self._footprints = footprints
        self._is_list = is_list

    def extents(
        self, blocks: Any, start: Any, end: Any, *, final: bool, name: str = "blocks", distinct: bool = True
    ) -> tuple[Extent, ...]:
        starts, ends = self._each("start", start), self._each("end", end)
        extents = []
        listed: dict[int, bytes] = {}  # a cache may come more than once
        for cache, packed, first, last in zip(
            self.geometries, self._blocks(name, blocks), starts, ends, strict=True
        ):
            if distinct:
                listed[cache.id] = listed.get(cache.id, b"") + packed
                require_distinct(name, listed[cache.id])
            extents.append(_extent(cache, packed, first, last, final))
        return tuple(extents)

    def progress(self, blocks: Any, start: Any, layers: Any, end: Any) -> tuple[Progress, ...]:
        if self._is_list and isinstance(blocks, list | tuple) and not blocks:
            blocks = [()] * len(self.geometries)
        return tuple(
            Progress(packed, _token("start", first), count, _token("end", last))
            for packed, first, count, last in zip(
                self._blocks("blocks", blocks),
                self._each("start", start),
                self._layer_counts(layers),
                self._each("end", end),
                strict=True,
            )
        )

    def reaches(self, extents: Sequence[Extent], *, writes: bool) -> list[Reach]:
        return [
            Reach(memory, extent, writes) for memory, extent in zip(self._footprints, extents, strict=True)
        ]

    def _blocks(self, name: str, blocks: Any) -> list[bytes]:
        if not self._is_list:
            return [pack_blocks(name, blocks, self.geometries[0].blocks)]
        if is_listing(blocks):
            blocks = as_list(name, blocks, MAX_CACHES_AN_OPERATION, "entries")
        if not (is_listing(blocks) and all(map(is_listing, blocks))):
            raise Error(f"{name} must hold a list of blocks for each cache, as cache is a list")
        packed: list[bytes] = []
        for cache, listed in zip(self.geometries, self._each(name, blocks), strict=True):
            packed.append(pack_blocks(name, listed, cache.blocks, sum(map(len, packed)) // BLOCK_ID_BYTES))
        return packed

    def _layer_counts(self, layers: Any) -> list[int | None]:
        """One count may serve several caches, of which the smaller ones are then wholly written."""
        sizes = [len(cache.layout.own_layers) for cache in self.geometries]
        return [
            None if count is None else min(size, whole("layers", count, 0, max(sizes)))
            for size, count in zip(sizes, self._each("layers", layers), strict=True)
        ]

    def _each(self, name: str, value: Any) -> list[Any]:
        if not (self._is_list and is_listing(value)):
            return [value] * len(self.geometries)
        listed = as_list(name, value, MAX_CACHES_AN_OPERATION, "entries")
        if len(listed) != len(self.geometries):
            raise Error(f"{name} has {len(listed)} entries, but there are {len(self.geometries)} caches")
        return listed


def _extent(cache: Geometry, blocks: bytes, start: Any, end: Any, final: bool) -> Extent:
    extent = Extent(cache, blocks, whole("start", start, 0, MAX_TOKEN), _token("end", end), final)
    if extent.end is not None and extent.end < extent.start:
        raise Error(f"end={extent.end} is before start={extent.start}")
    return extent


def _token(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value, 0, MAX_TOKEN)
