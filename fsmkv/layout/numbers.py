"""Checks on the whole numbers that describe a cache: sizes, token positions and block ids."""

import operator
import struct
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.errors import Error

MAX_LISTED_BLOCKS = 1 << 21
BLOCK_ID = np.dtype("<u4")
BLOCK_ID_BYTES = BLOCK_ID.itemsize

# NumPy takes microseconds to get going, and lets go of the GIL, neither of which a short list repays.
_SHORT_LIST = 512


def whole(name: str, value: Any, least: int, most: int) -> int:
    """`value` as an int. NumPy's and PyTorch's integers count; floats and booleans do not."""
    if type(value) is not int:
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise Error(f"{name} must be an integer, not {value!r:.60}") from None
    if not least <= value <= most:
        raise Error(f"{name} must be from {least:,} to {most:,}, not {value:,}")
    return int(value)


def is_listing(value: Any) -> bool:
    """Text, and arrays of no dimensions, only claim to be iterable."""
    return (
        not isinstance(value, (str, bytes)) and isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
    )


def pack_blocks(name: str, blocks: Any, pool_size: int) -> bytes:
    """A caller's block list as an immutable array, every id of which is in the pool."""
    if _is_a_short_list(blocks) and 0 <= min(blocks) <= max(blocks) < pool_size:
        return struct.pack(f"<{len(blocks)}I", *blocks)
    ids = _as_array(name, blocks)
    if ids.size == 0:
        return b""
    if ids.size > MAX_LISTED_BLOCKS:
        raise Error(f"{name} lists {ids.size:,} blocks; the limit is {MAX_LISTED_BLOCKS:,}")
    lowest, highest = ids.min(), ids.max()
    if lowest < 0:
        raise Error(f"{name} lists block {lowest}, which is negative")
    if highest >= pool_size:
        raise Error(f"{name} lists block {highest}, out of range for a cache of {pool_size:,} blocks")
    return ids.astype(BLOCK_ID).tobytes()


def unpack_blocks(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, BLOCK_ID)


def highest_block(packed: bytes) -> int:
    ids = _unpack_if_short(packed)
    return int(unpack_blocks(packed).max()) if ids is None else max(ids, default=0)


def require_distinct(name: str, packed: bytes) -> None:
    if (short := _unpack_if_short(packed)) is not None and len(set(short)) == len(short):
        return
    ids = np.sort(unpack_blocks(packed))
    repeats = ids[1:] == ids[:-1]
    if repeats.any():
        raise Error(f"{name} lists block {ids[repeats.argmax()]} twice")


def _unpack_if_short(packed: bytes) -> tuple[int, ...] | None:
    count = len(packed) // BLOCK_ID_BYTES
    return struct.unpack(f"<{count}I", packed) if count <= _SHORT_LIST else None


def _is_a_short_list(blocks: Any) -> bool:
    return type(blocks) is list and 0 < len(blocks) <= _SHORT_LIST and {*map(type, blocks)} == {int}


def _as_array(name: str, blocks: Any) -> NDArray[Any]:
    if isinstance(blocks, Set | Mapping) or not is_listing(blocks):
        raise Error(f"{name} must be a sequence of block numbers, not {type(blocks).__name__}")
    if not hasattr(blocks, "__array__"):
        blocks = list(blocks)
        if not set(map(type, blocks)) <= {int}:
            blocks = [whole(f"each of {name}", block, -(2**63), 2**63 - 1) for block in blocks]
    try:
        ids = np.asarray(blocks)
    except (TypeError, ValueError, RuntimeError) as problem:
        raise Error(f"{name} cannot be read as block numbers: {problem}") from None
    # A list of Python integers has another kind only when some are too large for any pool.
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu" and not isinstance(blocks, list)):
        raise Error(f"{name} must be a flat sequence of integers, not {ids.dtype} of shape {ids.shape}")
    return ids
