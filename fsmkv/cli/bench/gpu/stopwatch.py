"""Times CUDA's own copy, and fsmkv's kernel with no engine around it."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import fsmkv
from fsmkv import native
from fsmkv.cli.bench.gpu.contents import IN_FLIGHT
from fsmkv.cli.bench.workloads import MIB, Transfer
from fsmkv.gpu import buffers, cuda, device, moves, tensors
from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.cache import physical_order

_SPACER_BYTES = 256 * MIB  # More than a GPU's cache holds, and longer to set than a launch takes.


class Stopwatch:
    def __init__(self, number: int) -> None:
        self._runtime = cuda.runtime()
        self.ptr = cuda.new_stream()
        self._events = [self._runtime.eventCreateWithFlags(0) for _ in range(2)]
        self._spacer, self._plan = buffers.on_device(number, _SPACER_BYTES), buffers.on_device(number, MIB)

    def on_the_device(self, enqueue: Callable[[], object]) -> float:
        """The seconds for which some work occupies the device, from cold caches."""
        runtime, (began, ended) = self._runtime, self._events
        runtime.memsetAsync(self._spacer.address, 1, _SPACER_BYTES, self.ptr)
        runtime.eventRecord(began, self.ptr)
        enqueue()
        runtime.eventRecord(ended, self.ptr)
        runtime.streamSynchronize(self.ptr)
        return float(runtime.eventElapsedTime(began, ended)) / 1000

    def to_the_end(self, enqueue: Callable[[], object], times: int = 1) -> float:
        """The seconds, for each time, from the first call until a spinning caller sees that all are done."""
        began = time.perf_counter()
        for _ in range(times):
            enqueue()
        self._runtime.streamSynchronize(self.ptr)
        return (time.perf_counter() - began) / times

    def contiguous_copy(self, source: int, target: int, nbytes: int) -> Callable[[], object]:
        """Each call enqueues one, on the next stretch of two pools."""
        runtime, offsets = self._runtime, itertools.cycle(range(0, IN_FLIGHT * nbytes, nbytes))

        def enqueue() -> None:
            at = next(offsets)
            runtime.memcpyAsync(target + at, source + at, nbytes, runtime.memcpyDefault, self.ptr)

        return enqueue

    def kernel(self, source: fsmkv.Cache, target: fsmkv.Cache, transfer: Transfer) -> Callable[[], object]:
        """The launch that an engine would make, with its plan already on the device."""
        layout, axes = target.layout, physical_order(target.layers[0])
        tokens, views = len(transfer.source) * layout.block_tokens, tuple(range(layout.layers))
        read, write = (
            moves.Leg(
                _pool(cache),
                CopyPlan(
                    0,
                    views,
                    ids.astype(BLOCK_ID).tobytes(),
                    0,
                    len(layout.own_heads),
                    0,
                    tokens,
                    layout.block_tokens,
                    axes,
                ),
            )
            for cache, ids in ((source, transfer.source), (target, transfer.destination))
        )
        plan = moves.pack([moves.Move(read, write, 0, tokens * layout.token_bytes)])
        packed, runtime = np.frombuffer(plan.packed, np.uint8), self._runtime
        runtime.memcpyAsync(
            self._plan.address, packed.ctypes.data, len(packed), runtime.memcpyDefault, self.ptr
        )
        runtime.streamSynchronize(self.ptr)
        arguments = self._plan.address, plan.moves, plan.tiles
        return partial(device.kernel().kernel, device.grid(plan), device.BLOCK, arguments, stream=self)


def _pool(cache: fsmkv.Cache) -> moves.DevicePool:
    if cache.device != "cpu":
        return tensors.pool_of(cache.layers)
    return moves.DevicePool(
        None, cache.layers[0].shape, cache.layers[0].itemsize, native.Pool(cache.layers).rows()
    )
