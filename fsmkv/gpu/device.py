"""One engine's streams on one device, and the launch of the kernel on them."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import attrs

from fsmkv import native
from fsmkv.gpu import buffers, cuda
from fsmkv.gpu.moves import Plan

MAX_COPY_STREAMS = 8
# A few blocks fill the bus, and a copy that crosses it should leave the rest of the device to the model.
MAX_BLOCKS_ACROSS_THE_BUS = 32
MAX_BLOCKS = (1 << 31) - 1
BLOCK = (32, 4)  # a warp for each tile

_PLAN_BYTES = 64 << 10
# Above the model's kernels, so that a copy starts as soon as any of their blocks ends.
_PRIORITY = -1


@attrs.define(eq=False)
class Lane:
    """A stream that runs one launch at a time, and the memory through which the plan reaches it."""

    ptr: int  # so named because CuPy takes any object with this attribute for a stream
    done: int  # an event
    outbound: buffers.Buffer
    plan: buffers.Buffer


class Device:
    """Making one may take a second, the first time that the kernel is compiled."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._held: list[buffers.Buffer] = []  # until the end, since freeing would wait for the whole device
        outbound, plans = self._allocate_plan_buffers(MAX_COPY_STREAMS * _PLAN_BYTES)
        with cuda.on_for_kernels(number):
            self._kernel = kernel().kernel
            parts = [
                (outbound.part(at, _PLAN_BYTES), plans.part(at, _PLAN_BYTES))
                for at in range(0, plans.nbytes, _PLAN_BYTES)
            ]
            self._lanes = [Lane(cuda.new_stream(_PRIORITY), cuda.new_event(), *pair) for pair in parts]
        self.idle = list(self._lanes)

    def launch(self, lane: Lane, plan: Plan, bell: native.CudaEventWaiter, job: int) -> None:
        """If this raises, the bell will not ring and the kernel is not running."""
        size, runtime = len(plan.packed), cuda.runtime()
        if size > lane.plan.nbytes:
            lane.outbound, lane.plan = self._allocate_plan_buffers(1 << size.bit_length())
        lane.outbound.memory[:size] = plan.packed
        with cuda.on_for_kernels(self.number):
            try:
                upload = runtime.memcpyHostToDevice
                runtime.memcpyAsync(lane.plan.address, lane.outbound.address, size, upload, lane.ptr)
                self._kernel(grid(plan), BLOCK, (lane.plan.address, plan.moves, plan.tiles), stream=lane)
                runtime.eventRecord(lane.done, lane.ptr)
                cuda.ring_after(self.number, lane.done, bell, job)
            except cuda.CudaError:
                runtime.streamSynchronize(lane.ptr)
                raise

    def close(self) -> None:
        """Call it once the bell has rung for every launch."""
        with contextlib.suppress(cuda.CudaError), cuda.on(self.number):
            for lane in self._lanes:
                cuda.runtime().eventDestroy(lane.done)
                cuda.runtime().streamDestroy(lane.ptr)

    def _allocate_plan_buffers(self, nbytes: int) -> tuple[buffers.Buffer, buffers.Buffer]:
        pair = buffers.pinned(self.number, nbytes), buffers.on_device(self.number, nbytes)
        self._held += pair
        return pair


def source() -> str:
    return Path(__file__).with_name("kernel.cu").read_text()


@functools.cache
def kernel() -> Any:
    return cuda.cupy().RawKernel(source(), "copy_moves")


def grid(plan: Plan) -> tuple[int]:
    most = MAX_BLOCKS_ACROSS_THE_BUS if plan.crosses_the_bus else MAX_BLOCKS
    return (min(-(-plan.tiles // BLOCK[1]), most),)
