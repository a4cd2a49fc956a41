"""Checks on the whole numbers that describe a cache: sizes, token positions and block ids."""

import itertools
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fsmkv.errors import Error, shown

MAX_LISTED_BLOCKS = 1 << 21
BLOCK_ID = np.dtype("<u4")
BLOCK_ID_BYTES = BLOCK_ID.itemsize

# NumPy takes microseconds to get going, and lets go of the GIL, neither of which a short list repays.
_SHORT_LIST = 512
_BLOCKS_A_BATCH = 1 << 14  # as Python objects, ids take ten times the room


def whole(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int. NumPy's and PyTorch's integers count; floats and booleans do not."""
    if type(value) is not int:
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise Error(f"{name} must be an integer, not {shown(value)}") from None
    if not least <= value <= most:
        raise Error(f"{name} must be from {least:,} to {most:,}, not {shown(value)}")
    return int(value)


def is_listing(value: Any) -> bool:
    """Text, and arrays of no dimensions, only claim to be iterable."""
    return (
        not isinstance(value, (str, bytes)) and isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    )


def as_list(name: str, values: Iterable[Any], most: int, noun: str) -> list[Any]:
    """`values` may be endless, or far larger as a list than it is now, so no more than `most` are taken."""
    _require_at_most(name, _claimed_length(values), most, noun)
    listed = list(itertools.islice(values, most + 1))
    if len(listed) > most:
        raise Error(f"{name} lists too many {noun}; the limit is {most:,}")
    return listed


def pack_blocks(name: str, blocks: Any, pool_size: int, earlier: int = 0) -> bytes:
    """A caller's block list as an immutable array, every id of which is in the pool.

    The limit on its length includes the `earlier` blocks of the same call.
    """
    if type(blocks) is list and earlier + len(blocks) <= MAX_LISTED_BLOCKS:
        for block in blocks:
            if type(block) is not int or not 0 <= block < pool_size:
                break
        else:
            return struct.pack(f"<{len(blocks)}I", *blocks)
    if isinstance(blocks, Set | Mapping) or not is_listing(blocks):
        raise Error(f"{name} must be a sequence of block numbers, not {type(blocks).__name__}")
    _require_at_most(name, earlier + _claimed_length(blocks), MAX_LISTED_BLOCKS, "blocks")
    packed = bytearray()
    for ids in _batches(name, blocks):
        if earlier + len(packed) // BLOCK_ID_BYTES + ids.size > MAX_LISTED_BLOCKS:
            raise Error(f"{name} lists too many blocks; the limit is {MAX_LISTED_BLOCKS:,}")
        if (lowest := ids.min()) < 0:
            raise Error(f"{name} lists block {lowest}, which is negative")
        if (highest := ids.max()) >= pool_size:
            raise Error(f"{name} lists block {highest}, out of range for a cache of {pool_size:,} blocks")
        packed += ids.astype(BLOCK_ID).tobytes()
    return bytes(packed)


def appended(packed: bytes, more: bytes) -> bytes:
    """`packed + more`, at a cost that does not grow with `packed`.

    A long list is a view of the start of a larger array. Only the longest view may grow there, so none
    changes.
    """
    size = len(packed) + len(more)
    if size <= _SHORT_LIST * BLOCK_ID_BYTES or not (packed and more):
        return packed + more if packed and more else packed or more
    array = getattr(packed, "obj", None)
    if not (isinstance(array, _GrowingArray) and array.used == len(packed) and size <= len(array)):
        array = _GrowingArray(2 * size)
        array[: len(packed)] = packed
    array[len(packed) : size], array.used = more, size
    return cast(bytes, memoryview(array)[:size].toreadonly())


class _GrowingArray(bytearray):
    used = 0


def unpack_blocks(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, BLOCK_ID)


def block_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // BLOCK_ID_BYTES}I", packed)


def block_at(packed: bytes, place: int) -> int:
    return int.from_bytes(packed[place * BLOCK_ID_BYTES : (place + 1) * BLOCK_ID_BYTES], "little")


def one_block(block: int) -> bytes:
    return block.to_bytes(BLOCK_ID_BYTES, "little")


def highest_block(packed: bytes) -> int:
    if len(packed) > _SHORT_LIST * BLOCK_ID_BYTES:
        return int(unpack_blocks(packed).max())
    return max(block_ids(packed)) if packed else 0


def require_distinct(name: str, packed: bytes) -> None:
    count = len(packed) // BLOCK_ID_BYTES
    if count < 2 or (count <= _SHORT_LIST and len(set(block_ids(packed))) == count):
        return
    ids = np.sort(unpack_blocks(packed))
    repeats = ids[1:] == ids[:-1]
    if repeats.any():
        raise Error(f"{name} lists block {ids[repeats.argmax()]} twice")


def _claimed_length(values: Any) -> int:
    """0 if it does not say."""
    try:
        return len(values)
    except (TypeError, OverflowError):
        return 0


def _require_at_most(name: str, count: int, most: int, noun: str) -> None:
    if count > most:
        raise Error(f"{name} lists {count:,} {noun}; the limit is {most:,}")


def _batches(name: str, blocks: Any) -> Iterator[NDArray[Any]]:
    if hasattr(blocks, "__array__"):
        if (ids := _as_array(name, blocks)).size:
            yield ids
        return
    rest = iter(blocks)
    while batch := list(itertools.islice(rest, _BLOCKS_A_BATCH)):
        if not set(map(type, batch)) <= {int}:
            batch = [whole(f"each of {name}", block, -(2**63), 2**63 - 1) for block in batch]
        yield np.asarray(batch)  # of another kind than integers only if some are too large for any pool


def _as_array(name: str, blocks: Any) -> NDArray[Any]:
    try:
        ids = np.asarray(blocks)
    except (TypeError, ValueError, RuntimeError) as problem:
        raise Error(f"{name} cannot be read as block numbers: {problem}") from None
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise Error(f"{name} must be a flat sequence of integers, not {ids.dtype} of shape {ids.shape}")
    return ids
