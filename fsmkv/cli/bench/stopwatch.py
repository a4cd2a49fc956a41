"""What the benchmark runs on a GPU with no engine around it: CUDA's own copy, fsmkv's kernel, and a model."""

import ctypes
import itertools
import time
from collections.abc import Callable

import numpy as np

import fsmkv
from fsmkv import native
from fsmkv.cli.bench.workloads import MIB, Transfer
from fsmkv.gpu import cuda, kernel
from fsmkv.gpu.memory import ROW, DeviceLayers, allocate_on_device, layers_of
from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.cache import physical_order

_SPACER_BYTES = 256 * MIB  # More than a GPU's cache holds, and longer to set than a launch takes.
# Each copies half of the spacer to the other. They touch 16 GiB, as a step of an 8B model does.
_KERNELS_A_STEP = 64


class Stopwatch:
    """Its stream has the usual priority, as a model's has."""

    def __init__(self, number: int) -> None:
        self._runtime, self._functions = cuda.runtime(), kernel.load(number)
        self._stream = cuda.new_stream()
        self._events = [self._runtime.eventCreateWithFlags(0) for _ in range(2)]
        self._spacer, self._table = allocate_on_device(number, _SPACER_BYTES), allocate_on_device(number, MIB)
        self._layer = self._launch_of(self._half_of_the_spacer_to_the_other())

    def on_the_device(self, enqueue: Callable[[], object], meanwhile: Callable[[], object] = tuple) -> float:
        """The seconds for which some work occupies the device, from cold caches."""
        runtime, (began, ended) = self._runtime, self._events
        runtime.memsetAsync(self._spacer.address, 1, _SPACER_BYTES, self._stream)
        runtime.eventRecord(began, self._stream)
        enqueue()
        runtime.eventRecord(ended, self._stream)
        meanwhile()
        runtime.streamSynchronize(self._stream)
        return float(runtime.eventElapsedTime(began, ended)) / 1000

    def to_the_end(self, enqueue: Callable[[], object], times: int = 1) -> float:
        """The seconds, for each time, from the first call until a spinning caller sees that all are done."""
        began = time.perf_counter()
        for _ in range(times):
            enqueue()
        self._runtime.streamSynchronize(self._stream)
        return (time.perf_counter() - began) / times

    def contiguous_copy(self, source: int, target: int, nbytes: int, count: int) -> Callable[[], object]:
        """Each call enqueues one, on the next of `count` stretches of two pools."""
        runtime, offsets = self._runtime, itertools.cycle(range(0, count * nbytes, nbytes))

        def enqueue() -> None:
            at = next(offsets)
            runtime.memcpyAsync(target + at, source + at, nbytes, runtime.memcpyDefault, self._stream)

        return enqueue

    def launch(self, source: fsmkv.Cache, target: fsmkv.Cache, transfer: Transfer) -> Callable[[], object]:
        """The launch that an engine would make, less any upload of its table."""
        layout, axes = target.layout, physical_order(target.layers[0])
        tokens, views = len(transfer.source) * layout.block_tokens, tuple(range(layout.layers))
        rows = 0, len(layout.own_heads), 0, tokens, layout.block_tokens, axes
        read, write = (
            kernel.Paged(_pool(cache), CopyPlan(0, views, ids.astype(BLOCK_ID).tobytes(), *rows))
            for cache, ids in ((source, transfer.source), (target, transfer.destination))
        )
        return self._launch_of(kernel.Move(read, write, 0, tokens * layout.token_bytes))

    def step(self) -> None:
        """Enqueues a stand-in for decoding: short kernels that want all the processors and bandwidth."""
        for _ in range(_KERNELS_A_STEP):
            self._layer()

    def _half_of_the_spacer_to_the_other(self) -> kernel.Move:
        read, write = self._spacer.split(2)
        row = ROW.pack(read.address, *[read.nbytes] * 4, 1)
        layers = DeviceLayers(read.device, (1, 1, 1, 1, read.nbytes), 1, row)
        plan = CopyPlan(0, (0,), bytes(4), 0, 1, 0, 1, 1, (0, 1, 2, 3))
        return kernel.Move(
            kernel.Paged(layers, plan), kernel.Flat(write.address, write.device), 0, read.nbytes
        )

    def _launch_of(self, move: kernel.Move) -> Callable[[], object]:
        table, runtime = kernel.pack([move]), self._runtime
        if not table.is_carried:
            packed = np.frombuffer(table.packed, np.uint8)
            runtime.memcpyAsync(
                self._table.address, packed.ctypes.data, len(packed), runtime.memcpyDefault, self._stream
            )
            runtime.streamSynchronize(self._stream)
        function, shape = self._functions[table.is_carried], (table.blocks, 1, 1, *kernel.BLOCK, 1)
        argument = ctypes.create_string_buffer(table.argument(self._table.address))

        def enqueue() -> None:
            listed = ctypes.c_void_p(ctypes.addressof(argument))
            cuda.call("cuLaunchKernel", function, *shape, 0, self._stream, ctypes.byref(listed), None)

        return enqueue


def _pool(cache: fsmkv.Cache) -> DeviceLayers:
    if cache.device != "cpu":
        return layers_of(cache.layers)
    first = cache.layers[0]
    return DeviceLayers(None, first.shape, first.itemsize, native.HostLayers(cache.layers).rows())
