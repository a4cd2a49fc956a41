"""The copy kernel's side in Python: its work, checked and packed for `kernel.cu`."""

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsmkv.gpu import cuda
from fsmkv.gpu.memory import ROW, DeviceLayers
from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan, spacing_of

MAX_BLOCKS = (1 << 31) - 1
# To the host or another GPU, a few blocks fill the bus. More would only wait for it, in the model's place.
MAX_BLOCKS_ACROSS_THE_BUS = 32
MAX_BLOCKS_OF_A_SHORT_CROSSING = 4
SHORT_CROSSING_TILES = 128
MAX_CARRIED_TABLE_BYTES = 4080  # what the kernel's argument has room for
BLOCK = (32, 4)  # a warp for each tile

TILE_BYTES = 8192
MOVE = struct.Struct("=42Q")
_CARRIED = struct.Struct(f"=2Q{MAX_CARRIED_TABLE_BYTES}s")
_UPLOADED = struct.Struct("=3Q")
_ADDRESS_BYTES = 8
_LARGEST_WORD = (1 << 64) - 1


class Paged(NamedTuple):
    """Some blocks of a cache."""

    layers: DeviceLayers
    plan: CopyPlan

    @property
    def device(self) -> int | None:
        """None unless the memory is on the device that has its address."""
        return None if self.layers.is_remote else self.layers.device


class Flat(NamedTuple):
    """Contiguous memory, for just the bytes of a window."""

    address: int
    device: int | None


class Move(NamedTuple):
    """Bytes `start` to `stop` of a plan. At most one side is flat."""

    source: Paged | Flat
    target: Paged | Flat
    start: int
    stop: int


class MoveTable(NamedTuple):
    """The work of one launch."""

    packed: bytes
    moves: int
    tiles: int
    crosses_the_bus: bool

    @property
    def is_carried(self) -> bool:
        """Whether it goes in the kernel's argument, or must be uploaded first."""
        return len(self.packed) <= MAX_CARRIED_TABLE_BYTES

    @property
    def fills_the_bus(self) -> bool:
        return self.crosses_the_bus and self.tiles > SHORT_CROSSING_TILES

    @property
    def blocks(self) -> int:
        across = MAX_BLOCKS_ACROSS_THE_BUS if self.fills_the_bus else MAX_BLOCKS_OF_A_SHORT_CROSSING
        return min(-(-self.tiles // BLOCK[1]), across if self.crosses_the_bus else MAX_BLOCKS)

    def argument(self, uploaded_at: int) -> bytes:
        if self.is_carried:
            return _CARRIED.pack(self.moves, self.tiles, self.packed)
        return _UPLOADED.pack(self.moves, self.tiles, uploaded_at)


def pack(moves: Sequence[Move]) -> MoveTable:
    """Raises ValueError unless every move stays inside its caches."""
    headers, lists, tiles = [], bytearray(), 0
    places: dict[bytes, int] = {}  # the windows of one plan share its lists

    def place(listed: bytes) -> int:
        if listed not in places:
            places[listed] = len(moves) * MOVE.size + len(lists)
            lists.extend(listed)
        return places[listed]

    def describe(side: Paged | Flat, plan: CopyPlan, start: int) -> tuple[int, ...]:
        if isinstance(side, Flat):
            other = spacing_of(plan)
            track = _track(plan.grain, other.other_start, other.other_stride, other.other_step)
            return 0, 0, 0, 0, *track, 0, (side.address - start) & _LARGEST_WORD
        (addresses, strides), own = _list_layers(side.layers.rows, side.plan.views), spacing_of(side.plan)
        strides_differ = len(strides) > ROW.size
        track = _track(side.layers.shape[3], side.plan.start, own.stride, own.step)
        return (
            place(addresses),
            place(strides),
            place(_blocks(side)),
            strides_differ,
            *track,
            side.plan.head,
            0,
        )

    for source, target, start, stop in moves:
        plan, (views, rows, run, row_bytes, *shape) = _measure_both(source, target)
        if not 0 <= start < stop <= views * rows * row_bytes:
            raise ValueError("a window is outside its plan")
        sides = *describe(source, plan, start), *describe(target, plan, start)
        headers.append(
            MOVE.pack(
                tiles, start, stop, *_divisor(rows), *_divisor(run), *_divisor(row_bytes), *shape, *sides
            )
        )
        tiles += (stop - 1) // TILE_BYTES - start // TILE_BYTES + 1
    crosses = any(move.source.device is None or move.source.device != move.target.device for move in moves)
    return MoveTable(b"".join([*headers, lists]), len(moves), tiles, crosses)


def _divisor(value: int) -> tuple[int, int]:
    return value, _LARGEST_WORD // value


def _track(block_rows: int, start: int, stride: int, step: int) -> tuple[int, ...]:
    return *_divisor(block_rows), *_divisor(stride), step, start % block_rows


def _measure_both(source: Paged | Flat, target: Paged | Flat) -> tuple[CopyPlan, tuple[int, ...]]:
    first, *others = [side for side in (source, target) if isinstance(side, Paged)]
    measures = _measure(first)
    if others and _measure(others[0]) != measures:
        raise ValueError("the source and the target differ in shape")
    return first.plan, measures


def _measure(side: Paged) -> tuple[int, ...]:
    layers, plan = side
    _, kv, heads, _, dim = layers.shape
    if not 0 <= plan.head < plan.head + plan.heads <= heads:
        raise ValueError("the heads are outside the cache")
    if not 0 <= plan.start < plan.end or plan.grain < 1 or sorted(plan.axes) != [0, 1, 2, 3]:
        raise ValueError("a plan needs tokens, a grain and an order of axes")
    spacing, length = spacing_of(plan), plan.end - plan.start
    if not spacing.is_sound(length):
        raise ValueError("the rows are not soundly spaced")
    sizes, row_bytes = (kv, plan.heads, 1, dim), kv * plan.heads * dim * layers.itemsize
    nest = *plan.axes, *[sizes[axis] for axis in plan.axes]
    return len(plan.views), spacing.rows_within(length), spacing.run, row_bytes, layers.itemsize, *nest


@functools.lru_cache(maxsize=1024)
def _list_layers(rows: bytes, views: tuple[int, ...]) -> tuple[bytes, bytes]:
    """Their addresses, and their strides: just once if all agree, so that the table stays small."""
    if not all(0 <= view < len(rows) // ROW.size for view in views):
        raise ValueError("a view is outside the cache")
    chosen = [rows[view * ROW.size : (view + 1) * ROW.size] for view in views]
    addresses, strides = [row[:_ADDRESS_BYTES] for row in chosen], [row[_ADDRESS_BYTES:] for row in chosen]
    return b"".join(addresses), strides[0] if len(set(strides)) == 1 else b"".join(strides)


def _blocks(side: Paged) -> bytes:
    """Padded, so that the lists that follow are aligned."""
    (blocks, _, _, block_tokens, _), plan = side.layers.shape, side.plan
    listed = np.frombuffer(plan.blocks, BLOCK_ID)
    if len(listed) != (plan.end - 1) // block_tokens - plan.start // block_tokens + 1:
        raise ValueError("the blocks do not match the tokens")
    if listed[listed.argmax()] >= blocks:
        raise ValueError("a block is outside the cache")
    return plan.blocks + bytes(len(plan.blocks) % 8)


def source() -> str:
    return Path(__file__).with_name("kernel.cu").read_text()


def load(device: int) -> dict[bool, int]:
    """The kernel's functions, by whether the table `is_carried`. The first call may take seconds."""
    with cuda.on_for_kernels(device):
        return {True: _compiled("copy_carried").kernel.ptr, False: _compiled("copy_uploaded").kernel.ptr}


@functools.cache
def _compiled(name: str) -> Any:
    """It keeps each device's module loaded."""
    return cuda.cupy().RawKernel(source(), name)
