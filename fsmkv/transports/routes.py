"""Walks and buffers as the C extension takes them."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from fsmkv import native
from fsmkv.layout.extent import Axes
from fsmkv.layout.plan import Walk

NativeWalk = tuple[native.Pool, tuple[int, ...], bytes, int, int, int, int, int, Axes]
Checksum = ctypes.c_uint32  # to which copies add the CRC of what they move


def route(pools: Mapping[int, native.Pool], walks: Sequence[Walk]) -> list[NativeWalk]:
    return [native_walk(pools[walk.cache], walk) for walk in walks]


def native_walk(pool: native.Pool, w: Walk) -> NativeWalk:
    return pool, w.views, w.blocks, w.head, w.heads, w.start, w.end, w.grain, w.axes


def flat(buffer: memoryview) -> list[NativeWalk]:
    """A buffer as one walk: a single block, with a byte for each token."""
    size = buffer.nbytes
    pool = native.Pool([np.frombuffer(buffer, np.uint8).reshape(1, 1, 1, size, 1)])
    return [(pool, (0,), bytes(4), 0, 1, 0, size, size, (0, 1, 2, 3))]
