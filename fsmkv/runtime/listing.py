"""How a call lists its caches, and the blocks and ranges that go with them: alone, in lists, or by name."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fsmkv.entities.limits import MAX_CACHE_NAME_BYTES, MAX_CACHES_AN_OPERATION
from fsmkv.errors import Error, shown
from fsmkv.layout.extent import MAX_TOKEN, Extent, Geometry, Progress, checked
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
from fsmkv.runtime import arguments
from fsmkv.runtime.holds import Reach
from fsmkv.runtime.owners import Owners


class Listed(Protocol):
    """What a call needs of a `Cache`."""

    _geometry: Geometry
    _owners: Owners | None
    _footprint: Footprint


def entries(name: str, value: Any) -> tuple[list[Any], list[str]]:
    """What should be caches, and their names, which in a list are empty."""
    if not isinstance(value, list | tuple | Mapping):
        return [value], [""]
    if not 1 <= len(value) <= MAX_CACHES_AN_OPERATION:
        raise Error(f"{name} must list from 1 to {MAX_CACHES_AN_OPERATION} caches, not {len(value):,}")
    if not isinstance(value, Mapping):
        return list(value), [""] * len(value)
    names = [arguments.text(f"a name in {name}", each, MAX_CACHE_NAME_BYTES) for each in value]
    if not all(names):
        raise Error(f"a name in {name} is empty")
    return list(value.values()), names


class CacheArgument:
    """The `cache` of a call. When it is a list or a dict, so are the arguments that go with it."""

    __slots__ = ("_footprints", "_names", "_writes", "geometries", "owners")

    def __init__(self, caches: Sequence[Listed], writes: bool, names: list[str] | None) -> None:
        """It keeps none of them alive. One that came alone has no `names`."""
        self._names, self._writes = names or [], writes
        self.geometries = [cache._geometry for cache in caches]
        self.owners = [cache._owners for cache in caches if cache._owners]
        self._footprints = [cache._footprint for cache in caches]

    def extents(
        self, blocks: Any, start: Any, end: Any, final: bool, name: str = "blocks", *, distinct: bool = True
    ) -> tuple[Extent, ...]:
        if not self._names:
            (cache,) = self.geometries
            packed = pack_blocks(name, blocks, cache.blocks)
            if distinct:
                require_distinct(name, packed)
            return checked((_extent(cache, packed, start, end, final),), writes=self._writes)
        packs = self._blocks(name, blocks, may_omit=not final)
        ranges = self._each("start", start, 0), self._each("end", end)
        extents = tuple(map(_extent, self.geometries, packs, *ranges, itertools.repeat(final), self._names))
        listed: dict[int, bytes] = {}  # A cache may come more than once.
        for extent in extents if distinct else ():
            listed[extent.cache.id] = listed.get(extent.cache.id, b"") + extent.blocks
            require_distinct(name + extent.of_which, listed[extent.cache.id])
        return checked(extents, writes=self._writes)

    def progress(self, blocks: Any, start: Any, layers: Any, end: Any) -> tuple[Progress, ...]:
        each = self._each("start", start), self._layer_counts(layers, end), self._each("end", end)
        return tuple(
            Progress(packed, _token("start", first), count, _token("end", last))
            for packed, first, count, last in zip(
                self._blocks("blocks", blocks, may_omit=True), *each, strict=True
            )
        )

    def reaches(self, extents: Sequence[Extent]) -> list[Reach]:
        return list(map(Reach, self._footprints, extents, itertools.repeat(self._writes)))

    @property
    def _are_named(self) -> bool:
        return bool(self._names and self._names[0])

    def _blocks(self, name: str, blocks: Any, *, may_omit: bool) -> list[bytes]:
        if not self._names:
            return [pack_blocks(name, blocks, self.geometries[0].blocks)]
        if may_omit and isinstance(blocks, list | tuple) and not blocks:
            return [b""] * len(self._names)
        if self._are_named:
            if not isinstance(blocks, Mapping):
                raise Error(f"{name} must be a dict with a list of blocks for each name, as cache is a dict")
            if not may_omit and (missing := [each for each in self._names if each not in blocks]):
                raise Error(f"{name} has no entry for the cache {missing[0]!r}")
        else:
            if is_listing(blocks) and not isinstance(blocks, Mapping):
                blocks = as_list(name, blocks, MAX_CACHES_AN_OPERATION, "entries")
            if not (isinstance(blocks, list) and all(map(is_listing, blocks))):
                raise Error(f"{name} must hold a list of blocks for each cache, as cache is a list")
        packed: list[bytes] = []
        earlier = 0
        for cache, which, listed in zip(
            self.geometries, self._names, self._each(name, blocks, []), strict=True
        ):
            packed.append(pack_blocks(f"{name}[{which!r}]" if which else name, listed, cache.blocks, earlier))
            earlier += len(packed[-1]) // BLOCK_ID_BYTES
        return packed

    def _layer_counts(self, layers: Any, end: Any) -> list[int | None]:
        """One count may serve several caches, of which the smaller ones are then wholly written.

        Nothing is declared of a cache that a dict leaves out, unless a dict of `layers` names it.
        """
        sizes, counts = [len(cache.views) for cache in self.geometries], self._each("layers", layers, 0)
        if self._are_named and isinstance(end, Mapping) and not isinstance(layers, Mapping):
            counts = [count if name in end else 0 for name, count in zip(self._names, counts, strict=True)]
        return [
            None
            if count is None
            else min(size, whole("layers", count, 0, size if isinstance(layers, Mapping) else max(sizes)))
            for size, count in zip(sizes, counts, strict=True)
        ]

    def _each(self, name: str, value: Any, default: Any = None) -> list[Any]:
        if not (self._names and is_listing(value)):
            return [value] * len(self.geometries)
        if isinstance(value, Mapping) != self._are_named:
            kind = "a dict" if self._are_named else "a list"
            raise Error(f"{name} must be one value or {kind}, as cache is {kind}")
        if isinstance(value, Mapping):
            if unknown := [each for each in value if each not in self._names]:
                raise Error(f"{name} has an entry for {shown(unknown[0])}, but no cache has that name")
            return [value.get(each, default) for each in self._names]
        listed = as_list(name, value, MAX_CACHES_AN_OPERATION, "entries")
        if len(listed) != len(self.geometries):
            raise Error(f"{name} has {len(listed)} entries, but there are {len(self.geometries)} caches")
        return listed


def _extent(cache: Geometry, blocks: bytes, start: Any, end: Any, final: bool, name: str = "") -> Extent:
    start = whole("start", start, 0, MAX_TOKEN)
    if end is not None and (end := whole("end", end, 0, MAX_TOKEN)) < start:
        raise Error(f"end={end} is before start={start}")
    return Extent(cache, blocks, start, end, final, (), name)


def _token(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value, 0, MAX_TOKEN)


def narrowed(value: Any, caches: Any) -> Any:
    """A copy's `start` or `end`, for a target that takes only some of the names."""
    if isinstance(value, Mapping) and isinstance(caches, Mapping):
        return {name: each for name, each in value.items() if name in caches}
    return value


def require_apart(sources: Sequence[Extent], targets: Sequence[Extent]) -> None:
    """A copy runs in no set order, so a block that it both reads and writes would end up as anything."""
    for source, target in itertools.product(sources, targets):
        if source.cache.id == target.cache.id:
            shared = np.intersect1d(unpack_blocks(source.blocks), unpack_blocks(target.blocks))
            if shared.size:
                raise Error(f"to_blocks lists block {shared[0]}, which the same copy also reads")
