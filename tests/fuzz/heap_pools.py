"""Pools and plans for the C extension, and a second reading of a plan, in NumPy, to check it against."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from fsmkv import native

BLANK = 0xEE
NOISE = np.frombuffer(np.random.default_rng(0).bytes(1 << 20), np.uint8)[:-3]  # no period of a power of two


class Cargo(NamedTuple):
    """What the two sides of a move must agree on for their lengths to match."""

    layers: int
    kv: int
    heads: int
    tokens: int
    dim: int
    itemsize: int

    @classmethod
    def choose(cls, choices):
        # The extension changes its method at runs of 1 and 2 KiB, and at jobs of 0.5, 1 and 4 MiB.
        if choices.below(128) == 77:  # seldom, as these are slow
            return cls(1, 2, 1, choices.pick((4, 1)), 131_072 + choices.below(16), 4)
        counts = [choices.between(1, most) for most in (3, 2, 3, 9)]
        return cls(*counts, choices.pick((1, 2, 3, 8, 16, 5, 4, 520)), choices.pick((1, 2, 4, 8)))


class HeapPool:
    """Each layer is an allocation of exactly its own size, so that ASan sees one byte too many."""

    def __init__(self, shape, itemsize, layers, order=range(5), reversed_axes=(), *, noisy=False):
        size = math.prod(shape) * itemsize
        self.allocations = [np.full(size, BLANK, np.uint8) for _ in range(layers)]
        self.views = []
        for layer, allocation in enumerate(self.allocations):
            if noisy:
                allocation[:] = np.resize(NOISE[layer * 7919 :][:size], size)
            stored = allocation.view(f"u{itemsize}").reshape([shape[axis] for axis in order])
            self.views.append(np.flip(stored.transpose(np.argsort(order)), reversed_axes))
        self.native = native.HostLayers(self.views)


class Side:
    """A pool of its own and one plan over it, whose `fields` the caller may spoil."""

    def __init__(self, choices, cargo, *, noisy):
        block_tokens, head = choices.between(1, 4), choices.below(2)
        start = choices.below(8) + choices.pick((0, 0, 0, 1 << 48, (1 << 63) - 32))
        spacing = _choose_spacing(choices) if start < 1 << 62 and cargo.dim < 1024 else None
        run, stride, step = spacing[:3] if spacing else (cargo.tokens, 1, cargo.tokens)
        runs, in_run = divmod(cargo.tokens - 1, run)
        end = start + runs * step + in_run * stride + 1
        count = (end - 1) // block_tokens - start // block_tokens + 1
        shape = (count + choices.below(2), cargo.kv, head + cargo.heads, block_tokens, cargo.dim)
        layers = cargo.layers + choices.below(2)
        # A large pool and its plan keep `dim` innermost, or one input would take seconds.
        free = 5 if cargo.dim < 1024 and choices.one_in(2) else 4
        order = [*choices.sample(range(free), free), *range(free, 5)]
        reversed_axes = (choices.below(free),) if choices.one_in(4) else ()
        self.pool = HeapPool(shape, cargo.itemsize, layers, order, reversed_axes, noisy=noisy)
        views = tuple(choices.sample(range(layers), cargo.layers))
        blocks = np.array(choices.sample(range(shape[0]), count), "<u4").tobytes()
        axes = (*choices.sample(range(free - 1), free - 1), *range(free - 1, 4))
        self.fields = (views, blocks, head, cargo.heads, start, end, choices.between(1, 5), axes, spacing)

    def plan(self):
        return (self.pool.native, *self.fields)

    def overstep(self, choices):
        """Go just one past a bound, where a check that is off by one would let it through."""
        views, blocks, head, heads, *_ = fields = list(self.fields)
        beyond = len(self.pool.views[0]).to_bytes(4, "little")
        position, value = choices.pick(
            (
                (0, (*views[:-1], len(self.pool.views))),
                *((1, listed) for listed in (beyond + blocks[4:], blocks[:-4] + beyond, blocks[:-4])),
                *((2, head + 1), (2, -1), (3, heads + 1), (6, 0), (7, (0, 1, 2, 4)), (7, (0, 1, 2, 2))),
            )
        )
        fields[position] = value
        self.fields = tuple(fields)

    def read(self):
        return b"".join(segment.tobytes() for segment in self._segments())

    def is_inside_its_pool(self):
        views, blocks, head, heads, start, end, grain, axes, *_ = self.fields
        pool_blocks, _, pool_heads, block_tokens, _ = self.pool.views[0].shape
        return (
            all(0 <= view < len(self.pool.views) for view in views)
            and 0 <= head < head + heads <= pool_heads
            and 0 <= start < end
            and len(blocks) == 4 * ((end - 1) // block_tokens - start // block_tokens + 1)
            and np.frombuffer(blocks, "<u4").max() < pool_blocks
            and grain > 0
            and sorted(axes) == [0, 1, 2, 3]
        )

    def visits_nothing_twice(self):
        views, blocks = self.fields[0], np.frombuffer(self.fields[1], "<u4")
        return len(set(views)) == len(views) and len(set(blocks)) == len(blocks)

    def erase(self):
        for segment in self._segments():
            segment[...] = int.from_bytes(bytes([BLANK]) * segment.itemsize)

    def is_blank(self):
        return all((allocation == BLANK).all() for allocation in self.pool.allocations)

    def _segments(self):
        views, packed, head, heads, start, end, grain, axes, spacing = (*self.fields, None)[:9]
        blocks, block_tokens = np.frombuffer(packed, "<u4"), self.pool.views[0].shape[3]
        axes = [int(axis) for axis in axes]  # the extension takes True for 1
        spacing = [number % (1 << 64) for number in spacing or (end - start, 1, end - start, start, 1, 1)]
        segments = [
            (blocks[block - start // block_tokens], [row % block_tokens for _, row, _ in rows])
            for (_, block, _), rows in itertools.groupby(
                _rows(start, end, *spacing), lambda row: (row[0], row[1] // block_tokens, row[2] // grain)
            )
        ]
        for view, (block, rows) in itertools.product(views, segments):
            picked = slice(rows[0], rows[-1] + 1, spacing[1])
            yield self.pool.views[view][block][:, head : head + heads, picked].transpose(axes)


def _choose_spacing(choices):
    """As context parallelism makes them."""
    if not choices.one_in(3):
        return None
    run, stride, other_stride = (choices.between(1, 3) for _ in range(3))
    step, other_step = ((run - 1) * each + choices.between(1, 4) for each in (stride, other_stride))
    return run, stride, step, choices.below(9), other_stride, other_step


def _rows(start, end, run, stride, step, other_start, other_stride, other_step):
    """Each one's run, its number here, and its number on the other side."""
    for taken in itertools.count():
        runs, in_run = divmod(taken, run)
        if (row := start + runs * step + in_run * stride) >= end:
            return
        yield runs, row, other_start + runs * other_step + in_run * other_stride
