"""Where a cache lies, in NIXL's terms, and the contiguous pieces that a job reads from one into another."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

import attrs
import msgspec
import numpy as np
from numpy.typing import NDArray

from fsmkv import native
from fsmkv.gpu.memory import ROW, span
from fsmkv.layout.plan import CopyPlan
from fsmkv.native.plans import NativePlan, native_plan

# A window is posted as one READ, and cannot be taken back. So it is small enough to wait for.
MAX_WINDOW_BYTES = 32 << 20
MAX_WINDOW_PIECES = 4096
FEW_PIECES = 128  # cost less to read one by one, however small, than the messages of a staged job

HOST_MEMORY, DEVICE_MEMORY = "DRAM", "VRAM"

PIECE = struct.Struct("=3Q")  # its address in the source, that in the target, and its length

_NUMBERS = 2**31 - 1  # that NIXL has for the pieces of one list
_NO_END = 2**64 - 1
_Number = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Area(msgspec.Struct, frozen=True, array_like=True, eq=False):
    """Memory that is registered together."""

    kind: str
    device: _Number
    regions: Annotated[list[tuple[_Number, _Number]], msgspec.Meta(min_length=1)]  # address and length


def area_of(
    cache: int, device: int | None, shape: Sequence[int], itemsize: int, rows: bytes, others: Iterable[Area]
) -> Area:
    """NIXL goes astray if regions with one device number overlap, and cannot forget just one of a peer's.

    In host memory that number means nothing, so each cache has its own there. On a GPU, where the caches of a
    hybrid model share their memory, a cache takes the regions that `others` have, and adds what they lack.
    """
    spans = (span(address, shape, strides, itemsize) for address, *strides in ROW.iter_unpack(rows))
    needed: list[range] = []
    for layer in sorted(spans, key=lambda layer: layer.start):
        # On a GPU, layers that only touch may be two allocations, which no one region can cover.
        if needed and layer.start < needed[-1].stop + (device is None):
            needed[-1] = range(needed[-1].start, max(layer.stop, needed[-1].stop))
        else:
            needed.append(layer)
    if device is None:
        return Area(HOST_MEMORY, cache, [(each.start, len(each)) for each in needed])
    beside = (other for other in others if (other.kind, other.device) == (DEVICE_MEMORY, device))
    taken = sorted({region for other in beside for region in other.regions})
    return Area(DEVICE_MEMORY, device, sorted({region for each in needed for region in _cover(each, taken)}))


def _cover(needed: range, taken: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    reached = needed.start
    for address, nbytes in taken:
        if address < needed.stop and address + nbytes > reached:
            if address > reached:
                yield reached, address - reached
            yield address, nbytes
            reached = address + nbytes
    if reached < needed.stop:
        yield reached, needed.stop - reached


def within_regions(pieces: bytes, source: Area, target: Area) -> NDArray[np.uint64]:
    """One row for each piece, or for each part of one that runs on from one region into the next."""
    rest = np.frombuffer(pieces, np.uint64).reshape(-1, 3)
    if len(source.regions) == len(target.regions) == 1:
        return rest
    ends = [np.array([*sorted(map(sum, area.regions)), _NO_END], np.uint64) for area in (source, target)]
    parts = []
    while len(rest):
        parts.append(part := rest.copy())
        for side, starts in zip(ends, rest.T, strict=False):
            part[:, 2] = np.minimum(part[:, 2], side[side.searchsorted(starts, "right")] - starts)
        rest = np.hstack([rest[:, :2] + part[:, 2:], rest[:, 2:] - part[:, 2:]])[part[:, 2] < rest[:, 2]]
    return np.concatenate(parts)


class Grid(NamedTuple):
    """An area cut into pieces of one length, which NIXL is told of once and then knows by number."""

    descriptors: NDArray[np.uint64]  # address, length, device, stride and count
    runs: bytes  # the same, for `native.number_pieces`


def grid_of(area: Area, length: int) -> Grid:
    descriptors, runs, numbered = [], [], 0
    for address, nbytes in area.regions:
        if count := min(nbytes // length, _NUMBERS - numbered):
            descriptors.append((address, length, area.device, length, count))
            runs.append((address, count, numbered))
            numbered += count
    return Grid(np.array(descriptors, np.uint64), np.array(runs, np.uint64).tobytes())


@attrs.frozen(eq=False)
class Place:
    """A cache that NIXL can reach: this engine's, or with `keys` a peer's."""

    cache: int
    area: Area
    layers: native.HostLayers  # whose addresses nothing here follows
    on_gpu: bool
    may_be_unmapped: bool  # it is host memory that the engine's caller has registered
    keys: bytes = b""


class Window(NamedTuple):
    source: Place
    target: Place
    pieces: bytes
    nbytes: int
    longest: int


@attrs.define(eq=False)
class Stretch:
    """A job's plans between one pair of caches."""

    source: Place
    target: Place
    nbytes: int = 0
    _sources: list[NativePlan] = attrs.Factory(list)
    _targets: list[NativePlan] = attrs.Factory(list)

    def add(self, source: CopyPlan, target: CopyPlan, nbytes: int) -> None:
        self._sources.append(native_plan(self.source.layers, source))
        self._targets.append(native_plan(self.target.layers, target))
        self.nbytes += nbytes

    def window(self, offset: int, most_pieces: int) -> Window:
        paired = native.pair_pieces(self._sources, self._targets, offset, MAX_WINDOW_BYTES, most_pieces)
        return Window(self.source, self.target, *paired)

    def windows(self) -> Iterator[Window]:
        offset = 0
        while offset < self.nbytes:
            yield (window := self.window(offset, MAX_WINDOW_PIECES))
            offset += window.nbytes

    def estimate_pieces(self) -> float:
        sample = self.window(0, FEW_PIECES)
        return len(sample.pieces) / PIECE.size * self.nbytes / sample.nbytes
