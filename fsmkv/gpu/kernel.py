"""The copy kernel's side in Python: its work, checked and packed for `kernel.cu`, and its launches."""

import contextlib
import errno
import functools
import struct
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.gpu.memory import ROW, Buffer, DeviceLayers, allocate_on_device, allocate_pinned
from fsmkv.jobs import Failure
from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan, spacing_of

MAX_COPY_STREAMS = 8
# A few blocks fill the bus, and a copy that crosses it should leave the rest of the device to the model.
MAX_BLOCKS_ACROSS_THE_BUS = 32
MAX_BLOCKS = (1 << 31) - 1
BLOCK = (32, 4)  # a warp for each tile

_TABLE_BYTES = 64 << 10
# Above the model's kernels, so that a copy starts as soon as any of their blocks ends.
_PRIORITY = -1

TILE_BYTES = 8192
MOVE = struct.Struct("=38Q")
_LARGEST_WORD = (1 << 64) - 1


class Paged(NamedTuple):
    """Some blocks of a cache."""

    layers: DeviceLayers
    plan: CopyPlan

    @property
    def device(self) -> int | None:
        return self.layers.device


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
    """The kernel's arguments."""

    packed: bytes
    moves: int
    tiles: int
    crosses_the_bus: bool


def pack(moves: Sequence[Move]) -> MoveTable:
    """Raises ValueError unless every move stays inside its caches."""
    headers, lists, tiles = [], bytearray(), 0

    def describe(side: Paged | Flat, plan: CopyPlan, start: int) -> tuple[int, ...]:
        if isinstance(side, Flat):
            other = spacing_of(plan)
            track = _track(plan.grain, other.other_start, other.other_stride, other.other_step)
            return 0, 0, *track, 0, (side.address - start) & _LARGEST_WORD
        rows = len(moves) * MOVE.size + len(lists)
        lists.extend(_rows(side))
        blocks, own = len(moves) * MOVE.size + len(lists), spacing_of(side.plan)
        lists.extend(_blocks(side))
        return (
            rows,
            blocks,
            *_track(side.layers.shape[3], side.plan.start, own.stride, own.step),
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
    crosses = any(move.source.device is None or move.target.device is None for move in moves)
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


def _rows(side: Paged) -> bytes:
    rows, views = side.layers.rows, side.plan.views
    count = len(rows) // ROW.size
    if views == tuple(range(count)):
        return rows
    if not all(0 <= view < count for view in views):
        raise ValueError("a view is outside the cache")
    return b"".join([rows[view * ROW.size : (view + 1) * ROW.size] for view in views])


def _blocks(side: Paged) -> bytes:
    """Padded, so that the rows that follow are aligned."""
    (blocks, _, _, block_tokens, _), plan = side.layers.shape, side.plan
    listed = np.frombuffer(plan.blocks, BLOCK_ID)
    if len(listed) != (plan.end - 1) // block_tokens - plan.start // block_tokens + 1:
        raise ValueError("the blocks do not match the tokens")
    if listed[listed.argmax()] >= blocks:
        raise ValueError("a block is outside the cache")
    return plan.blocks + bytes(len(plan.blocks) % 8)


@attrs.define(eq=False)
class CopyStream:
    """A stream that runs one launch at a time, and the memory through which the table reaches it."""

    ptr: int  # so named because CuPy takes any object with this attribute for a stream
    done: int  # an event
    outbound: Buffer
    table: Buffer


class Device:
    """One engine's streams on one GPU. Making the first may take a second, to compile the kernel."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._held: list[Buffer] = []  # until the end, since freeing would wait for the whole device
        outbound, tables = self._allocate_table_buffers(MAX_COPY_STREAMS * _TABLE_BYTES)
        with cuda.on_for_kernels(number):
            self._kernel = compiled().kernel
            parts = [
                (outbound.part(at, _TABLE_BYTES), tables.part(at, _TABLE_BYTES))
                for at in range(0, tables.nbytes, _TABLE_BYTES)
            ]
            self._streams = [
                CopyStream(cuda.new_stream(_PRIORITY), cuda.new_event(), *pair) for pair in parts
            ]
        self.idle = list(self._streams)

    def launch(self, stream: CopyStream, table: MoveTable, waiter: native.CudaEventWaiter, job: int) -> None:
        """If this raises, the waiter will not hear of the job, and the kernel is not running."""
        size, runtime = len(table.packed), cuda.runtime()
        if size > stream.table.nbytes:
            stream.outbound, stream.table = self._allocate_table_buffers(1 << size.bit_length())
        stream.outbound.memory[:size] = table.packed
        with cuda.on_for_kernels(self.number):
            try:
                upload = runtime.memcpyHostToDevice
                runtime.memcpyAsync(stream.table.address, stream.outbound.address, size, upload, stream.ptr)
                self._kernel(
                    grid(table), BLOCK, (stream.table.address, table.moves, table.tiles), stream=stream
                )
                runtime.eventRecord(stream.done, stream.ptr)
                cuda.post_after(self.number, stream.done, waiter, job)
            except cuda.CudaError:
                runtime.streamSynchronize(stream.ptr)
                raise

    def close(self) -> None:
        """Call it once every launch has ended."""
        with contextlib.suppress(cuda.CudaError), cuda.on(self.number):
            for stream in self._streams:
                cuda.runtime().eventDestroy(stream.done)
                cuda.runtime().streamDestroy(stream.ptr)

    def _allocate_table_buffers(self, nbytes: int) -> tuple[Buffer, Buffer]:
        pair = allocate_pinned(self.number, nbytes), allocate_on_device(self.number, nbytes)
        self._held += pair
        return pair


def source() -> str:
    return Path(__file__).with_name("kernel.cu").read_text()


@functools.cache
def compiled() -> Any:
    return cuda.cupy().RawKernel(source(), "copy_moves")


def grid(table: MoveTable) -> tuple[int]:
    most = MAX_BLOCKS_ACROSS_THE_BUS if table.crosses_the_bus else MAX_BLOCKS
    return (min(-(-table.tiles // BLOCK[1]), most),)


class _Launch(NamedTuple):
    device: Device
    table: MoveTable
    moves: Sequence[Move]  # which keep the memory alive


class Launcher:
    """Runs jobs on the devices, a launch for each, and reports each exactly once. It is thread-safe.

    `news` is an eventfd, which it makes readable when `finished` has something to say.
    """

    def __init__(self, news: int) -> None:
        self.devices: dict[int, Device] = {}
        self._waiter = native.CudaEventWaiter(news)
        self._lock = threading.RLock()
        self._queues: dict[Device, OrderedDict[int, _Launch]] = {}
        self._running: dict[int, tuple[_Launch, CopyStream]] = {}
        self._failures: dict[int, Failure] = {}
        self._is_closed = False

    def open(self, number: int) -> None:
        """It may wait for the device. Calls must not overlap."""
        if self._is_closed:
            raise Error("the engine is closed")
        if number not in self.devices:
            cuda.require_device(number)
            try:
                device = Device(number)
            except Exception as problem:  # CuPy has several kinds for a compiler that is missing or fails
                raise Error(f"cuda:{number} cannot be used: {problem}") from problem
            with self._lock:
                self._queues[device], self.devices[number] = OrderedDict(), device

    def copy(self, device: int, moves: Sequence[Move], job: int) -> None:
        """All in one launch."""
        launch = _Launch(self.devices[device], pack(moves), moves)
        with self._lock:
            self._queues[launch.device][job] = launch
            self._launch_queued(launch.device)

    def stop(self, job: int) -> None:
        """A kernel cannot be stopped, so a job that has been launched is reported when it ends."""
        with self._lock:
            if any(queue.pop(job, None) for queue in self._queues.values()):
                self._fail(job, errno.ECANCELED)

    def finished(self) -> list[tuple[int, Failure]]:
        news: list[tuple[int, Failure]] = []
        for job, status in self._waiter.finished():
            with self._lock:
                if job in self._failures:
                    news.append((job, self._failures.pop(job)))
                    continue
                launch, stream = self._running.pop(job)
                news.append((job, cuda.explain(status) if status else 0))
                launch.device.idle.append(stream)
                self._launch_queued(launch.device)
        return news

    def close(self) -> None:
        """No kernel touches any cache once this returns."""
        with self._lock:
            self._is_closed = True
            self._waiter.close(True)
            while self.devices:
                self.devices.popitem()[1].close()
            self._queues.clear()
            self._running.clear()

    def _launch_queued(self, device: Device) -> None:
        queue = self._queues[device]
        while queue and device.idle:
            job, launch = queue.popitem(last=False)
            try:
                device.launch(device.idle[-1], launch.table, self._waiter, job)
            except cuda.CudaError as problem:
                self._fail(job, cuda.failure(problem))
            else:
                self._running[job] = launch, device.idle.pop()

    def _fail(self, job: int, failure: Failure) -> None:
        self._failures[job] = failure
        self._waiter.post(job)
