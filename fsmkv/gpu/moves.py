"""Work for the kernel, checked against its pools and packed as the structures of `kernel.cu`."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan

TILE_BYTES = 8192
ROW = struct.Struct("=Q5q")  # a layer's address and strides, as `native.Pool.rows` gives them
MOVE = struct.Struct("=30Q")
_LARGEST_WORD = (1 << 64) - 1


@attrs.frozen(eq=False)
class DevicePool:
    """Where a cache's layers lie, at addresses that a kernel can use."""

    device: int | None  # None for pinned host memory, which every device reaches
    shape: tuple[int, ...]
    itemsize: int
    rows: bytes
    owner: object = None  # keeps the memory alive
    is_plain: bool = False  # from `cudaMalloc`, the only kind that peer access and IPC cover

    def spans(self) -> list[range]:
        rows = ROW.iter_unpack(self.rows)
        return [span(address, self.shape, strides, self.itemsize) for address, *strides in rows]


class Leg(NamedTuple):
    pool: DevicePool
    walk: CopyPlan

    @property
    def device(self) -> int | None:
        return self.pool.device


class Flat(NamedTuple):
    """Contiguous memory, for just the bytes of a window."""

    address: int
    device: int | None


class Move(NamedTuple):
    """Bytes `start` to `stop` of a walk. At most one side is flat."""

    source: Leg | Flat
    target: Leg | Flat
    start: int
    stop: int


class Plan(NamedTuple):
    packed: bytes
    moves: int
    tiles: int
    crosses_the_bus: bool


def span(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> range:
    """The addresses from a view's lowest byte to its highest."""
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return range(address + below, address + above + itemsize)


def pack(moves: Sequence[Move]) -> Plan:
    """Raises ValueError unless every move stays inside its pools."""
    headers, lists, tiles = [], bytearray(), 0

    def describe(side: Leg | Flat, walk: CopyPlan, start: int) -> tuple[int, ...]:
        if isinstance(side, Flat):
            origin = (side.address - start) & _LARGEST_WORD
            return 0, 0, *_divisor(walk.grain), walk.start % walk.grain, 0, origin
        layers = len(moves) * MOVE.size + len(lists)
        lists.extend(_rows(side))
        blocks, block_tokens = len(moves) * MOVE.size + len(lists), side.pool.shape[3]
        lists.extend(_blocks(side))
        return layers, blocks, *_divisor(block_tokens), walk.start % block_tokens, side.walk.head, 0

    for source, target, start, stop in moves:
        walk, (views, first, end, token_bytes, *shape) = _measure_both(source, target)
        if not 0 <= start < stop <= views * (end - first) * token_bytes:
            raise ValueError("a window is outside its walk")
        sides = *describe(source, walk, start), *describe(target, walk, start)
        headers.append(
            MOVE.pack(tiles, start, stop, *_divisor(end - first), *_divisor(token_bytes), *shape, *sides)
        )
        tiles += (stop - 1) // TILE_BYTES - start // TILE_BYTES + 1
    crosses = any(move.source.device is None or move.target.device is None for move in moves)
    return Plan(b"".join([*headers, lists]), len(moves), tiles, crosses)


def _divisor(value: int) -> tuple[int, int]:
    return value, _LARGEST_WORD // value


def _measure_both(source: Leg | Flat, target: Leg | Flat) -> tuple[CopyPlan, tuple[int, ...]]:
    first, *others = [side for side in (source, target) if isinstance(side, Leg)]
    measures = _measure(first)
    if others and _measure(others[0]) != measures:
        raise ValueError("the source and the target differ in shape")
    return first.walk, measures


def _measure(leg: Leg) -> tuple[int, ...]:
    pool, walk = leg
    _, kv, heads, _, dim = pool.shape
    if not 0 <= walk.head < walk.head + walk.heads <= heads:
        raise ValueError("the heads are outside the pool")
    if not 0 <= walk.start < walk.end or walk.grain < 1 or sorted(walk.axes) != [0, 1, 2, 3]:
        raise ValueError("a walk needs tokens, a grain and an order of axes")
    sizes, token_bytes = (kv, walk.heads, 1, dim), kv * walk.heads * dim * pool.itemsize
    nest = *walk.axes, *[sizes[axis] for axis in walk.axes]
    return len(walk.views), walk.start, walk.end, token_bytes, pool.itemsize, *nest


def _rows(leg: Leg) -> bytes:
    rows, views = leg.pool.rows, leg.walk.views
    layers = len(rows) // ROW.size
    if views == tuple(range(layers)):
        return rows
    if not all(0 <= view < layers for view in views):
        raise ValueError("a view is outside the pool")
    return b"".join([rows[view * ROW.size : (view + 1) * ROW.size] for view in views])


def _blocks(leg: Leg) -> bytes:
    """Padded, so that the rows that follow are aligned."""
    (blocks, _, _, block_tokens, _), walk = leg.pool.shape, leg.walk
    listed = np.frombuffer(walk.blocks, BLOCK_ID)
    if len(listed) != (walk.end - 1) // block_tokens - walk.start // block_tokens + 1:
        raise ValueError("the blocks do not match the tokens")
    if listed[listed.argmax()] >= blocks:
        raise ValueError("a block is outside the pool")
    return walk.blocks + bytes(len(walk.blocks) % 8)
