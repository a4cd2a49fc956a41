"""Which bytes a cache's views cover, and whether any is covered twice. It is exact, for any strides.

A view covers its lowest address plus every sum of steps along its axes. So two views meet just if the
distance from the lowest byte of one to the highest of the other is a sum of steps along the axes of both.
"""

import functools
import hashlib
import itertools
import math
import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fsmkv.errors import Error

MAX_OVERLAP_STEPS = 1 << 22  # the problem is NP-complete, though strides that nest take a step for each axis

_BEYOND_ANY_ADDRESS = 1 << 62

Axes = tuple[tuple[int, int], ...]  # the stride and the size of each
Span = tuple[int, int]  # the lowest address, and one past the highest


class _Layer(NamedTuple):
    start: int  # the lowest address in block 0
    block_stride: int
    block: Axes  # those within a block, of which an element's bytes are one
    blocks: int

    @property
    def lowest(self) -> int:
        return self.start + min(0, self.block_stride * (self.blocks - 1))

    @property
    def axes(self) -> Axes:
        return (abs(self.block_stride), self.blocks), *self.block


class Footprint:
    """Made from the address and the strides of each layer. The shape is `[block, kv, head, token, dim]`.

    `identity` is equal for two caches in which each token of each block has the same bytes, in any order.
    """

    def __init__(
        self, shape: Sequence[int], itemsize: int, layers: Iterable[tuple[int, Sequence[int]]]
    ) -> None:
        self._layers, cells = [], []
        for address, strides in layers:
            axes = [(stride * (size > 1), size) for stride, size in zip(strides, shape, strict=True)]
            block, kv, head, token, dim = axes
            first_token, in_a_token = _upright(address, (kv, head, dim, (1, itemsize)))
            start, in_a_block = _upright(first_token, (*in_a_token, token))
            self._layers.append(_Layer(start, block[0], in_a_block, block[1]))
            cells.append((first_token, block, token, _merged(in_a_token)))
        self.identity = hashlib.sha256(repr(sorted(cells)).encode()).digest()
        self.spans = _joined((layer.lowest, layer.lowest + _reach(layer.axes) + 1) for layer in self._layers)
        self.neighbours: dict[Footprint, None] = {}  # that may have some of its bytes, but are not the same
        self._clashes: weakref.WeakKeyDictionary[Footprint, dict[tuple[int, int], set[int]]]
        self._clashes = weakref.WeakKeyDictionary()

    def overlap(self) -> str | None:
        """Where it covers a byte twice."""
        search, layers = _Search(), self._layers
        for axes, index in {layer.axes: index for index, layer in reversed([*enumerate(layers)])}.items():
            if search.overlaps_itself(axes):
                cause = "a stride of 0 makes" if any(n > 1 and not s for s, n in axes) else "its strides make"
                return f"layers[{index}] overlaps itself, as {cause} its elements share memory"
        for one, other in _suspects(layers, layers):
            if search.meet(layers[one].lowest, layers[one].axes, layers[other].lowest, layers[other].axes):
                return f"two of its layers share memory: layers[{one}] and layers[{other}]"
        return None

    def part_from(self, other: "Footprint") -> None:
        self.neighbours.pop(other, None)
        other.neighbours.pop(self, None)

    def blocks_under(self, blocks: Sequence[int], other: "Footprint") -> Iterator[tuple[int, int | None]]:
        """Each of these blocks with each of the other's that it meets. None is all, as they are one."""
        for (stride, other_stride), distances in self._clashes_with(other).items():
            for distance, block in itertools.product(distances, blocks):
                offset = block * stride + distance
                if other_stride and offset % other_stride == 0:
                    yield block, offset // other_stride
                elif offset == 0:
                    yield block, None

    def _clashes_with(self, other: "Footprint") -> dict[tuple[int, int], set[int]]:
        """By block strides, how much further into its layer the other's block is when it meets one here."""
        if (clashes := self._clashes.get(other)) is None:
            search, clashes = _Search(), defaultdict(set)
            for index, other_index in _suspects(self._layers, other._layers):
                mine, theirs = self._layers[index], other._layers[other_index]
                for distance in search.clashes(mine, theirs):
                    clashes[mine.block_stride, theirs.block_stride].add(distance)
            self._clashes[other] = clashes
            if not clashes:  # They are only interleaved.
                self.part_from(other)
        return clashes


class AddressMap:
    """Where an engine's caches lie. It gives each its neighbours, without a look at those that lie elsewhere.

    Spans are kept in order, in a list for each power of two of their length. That bounds how far before an
    address one that covers it can start.
    """

    def __init__(self) -> None:
        self._footprints: dict[int, Footprint] = {}  # by cache
        self._spans: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)  # each with its cache

    def add(self, cache: int, footprint: Footprint) -> None:
        for start, stop in footprint.spans:
            for other in self._meeting(start, stop):
                if other.identity != footprint.identity:
                    footprint.neighbours[other] = other.neighbours[footprint] = None
        for start, stop in footprint.spans:
            insort(self._spans[(stop - start).bit_length()], (start, stop, cache))
        self._footprints[cache] = footprint

    def remove(self, cache: int) -> None:
        footprint = self._footprints.pop(cache)
        for other in list(footprint.neighbours):
            footprint.part_from(other)
        for start, stop in footprint.spans:
            spans = self._spans[(stop - start).bit_length()]
            del spans[bisect_left(spans, (start, stop, cache))]

    def _meeting(self, start: int, stop: int) -> Iterator[Footprint]:
        for bits, spans in self._spans.items():
            near = spans[bisect_left(spans, (start - (1 << bits),)) : bisect_left(spans, (stop,))]
            yield from (self._footprints[cache] for _, end, cache in near if end > start)


class _Search:
    """Tries the longest stride first, and only the steps after which the shorter ones can cover the rest."""

    def __init__(self) -> None:
        self._steps_left = MAX_OVERLAP_STEPS

    def meet(self, lowest: int, axes: Axes, other_lowest: int, other_axes: Axes) -> bool:
        both = _merged(axes + other_axes)
        return self._is_a_sum(other_lowest + _reach(other_axes) - lowest, both, _reach(both))

    def overlaps_itself(self, axes: Axes) -> bool:
        """If it does, then on some axis the first slice meets the later ones."""
        ordered = tuple(sorted((axis for axis in axes if axis[1] > 1), reverse=True))
        return any(
            self.meet(0, ordered[index + 1 :], stride, ((stride, size - 1), *ordered[index + 1 :]))
            for index, (stride, size) in enumerate(ordered)
        )

    def clashes(self, one: _Layer, other: _Layer) -> Iterator[int]:
        """Halves the range of distances, and drops each half in which the two blocks never meet."""
        step = math.gcd(one.block_stride, other.block_stride) or 1
        most = (abs(one.block_stride) * one.blocks + abs(other.block_stride) * other.blocks) // step
        untried = [(-most * step, 2 * most + 1)]
        while untried:
            first, count = untried.pop()
            if self.meet(one.start, one.block, other.start + first, ((step, count), *other.block)):
                if half := count // 2:
                    untried += (first, half), (first + half * step, count - half)
                else:
                    yield first

    def _is_a_sum(self, distance: int, axes: Axes, reach: int) -> bool:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise Error(
                f"the strides are too irregular to rule out an overlap in {MAX_OVERLAP_STEPS:,} steps"
            )
        if not axes:
            return distance == 0
        (stride, size), shorter = axes[0], axes[1:]
        reach -= stride * (size - 1)
        counts = range(max(0, -((reach - distance) // stride)), min(size, distance // stride + 1))
        return any(self._is_a_sum(distance - count * stride, shorter, reach) for count in counts)


def _suspects(these: Sequence[_Layer], those: Sequence[_Layer]) -> Iterator[tuple[int, int]]:
    """The pairs of layers that may meet, but only one of those that lie alike.

    Layers are apart if their spans are. Interleaved ones are if their spans are, modulo some stride.
    """
    is_close = np.ones((len(these), len(those)), bool)
    ones, others = np.nonzero(np.triu(is_close, 1) if these is those else is_close)
    for period in (
        _BEYOND_ANY_ADDRESS,
        *sorted({stride for stride, _ in these[0].axes if stride}, reverse=True),
    ):
        (starts, reaches), (other_starts, other_reaches) = _modulo(these, period), _modulo(those, period)
        gaps = (other_starts[others] - starts[ones]) % period
        may_meet = (gaps <= reaches[ones]) | (period - gaps <= other_reaches[others])
        ones, others = ones[may_meet], others[may_meet]
        if not ones.size:
            return
    seen = set()
    for one, other in zip(ones.tolist(), others.tolist(), strict=True):
        if (lie := (those[other].start - these[one].start, these[one][1:], those[other][1:])) not in seen:
            seen.add(lie)
            yield one, other


def _modulo(layers: Sequence[_Layer], period: int) -> tuple[np.ndarray, np.ndarray]:
    reaches = [sum(stride % period * (size - 1) for stride, size in layer.axes) for layer in layers]
    return np.array([layer.lowest % period for layer in layers]), np.array([min(period, r) for r in reaches])


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, stop in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], stop)
        else:
            joined.append((start, stop))
    return joined


def _upright(address: int, axes: Axes) -> tuple[int, Axes]:
    """The same bytes, from the lowest of them and with no negative stride."""
    lowest = address + sum(stride * (size - 1) for stride, size in axes if stride < 0)
    return lowest, tuple((abs(stride), size) for stride, size in axes)


def _reach(axes: Axes) -> int:
    return sum(stride * (size - 1) for stride, size in axes)


@functools.lru_cache(maxsize=256)
def _merged(axes: Axes) -> Axes:
    """The same sums, longest stride first. An axis that only prolongs a shorter one becomes part of it."""
    merged: list[tuple[int, int]] = []
    for stride, size in sorted(axis for axis in axes if axis[0] and axis[1] > 1):
        if merged and stride % (inner := merged[-1][0]) == 0 and stride <= inner * merged[-1][1]:
            merged[-1] = inner, merged[-1][1] + stride // inner * (size - 1)
        else:
            merged.append((stride, size))
    return tuple(reversed(merged))
