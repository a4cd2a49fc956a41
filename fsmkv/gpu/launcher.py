"""The copy kernel's launches: their streams, their turns, and their ends."""

import contextlib
import errno
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import attrs

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import background, cuda, kernel
from fsmkv.gpu.kernel import BLOCK, Move, MoveTable
from fsmkv.gpu.memory import Buffer, allocate_on_device, allocate_pinned
from fsmkv.jobs import Failure

MAX_COPY_STREAMS = 6
# Launches that fill the bus have streams of their own, which bounds their blocks and lets others overtake.
MAX_STREAMS_FILLING_THE_BUS = 2

_TABLE_BYTES = 64 << 10
_MARK_BYTES = 64  # a cache line each
# Above the model's kernels, so that a copy starts as soon as any of their blocks ends.
_PRIORITY = -1


@attrs.define(eq=False)
class CopyStream:
    """A stream that runs one launch at a time."""

    ptr: int
    done: int  # an event
    mark: Buffer  # see `cuda_wait.c`
    outbound: Buffer  # from which a large table is uploaded
    table: Buffer


@attrs.define(eq=False)
class StreamPool:
    """Some streams, and the jobs that wait for one."""

    idle: list[CopyStream]
    queue: OrderedDict[int, "_Launch"] = attrs.field(factory=OrderedDict)


class Device:
    """One engine's streams on one GPU. Making the first may take seconds, to compile the kernel."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.functions, self.driver_and_context = kernel.load(number), cuda.for_the_waiter(number)
        self._held: list[Buffer] = []  # until the end, since freeing would wait for the whole device
        count = MAX_COPY_STREAMS + MAX_STREAMS_FILLING_THE_BUS
        buffers = allocate_pinned(number, count * _MARK_BYTES), *self.allocate_tables(count * _TABLE_BYTES)
        with cuda.on(number):
            self._streams = [
                CopyStream(cuda.new_stream(_PRIORITY), cuda.new_event(), *parts)
                for parts in zip(*(buffer.split(count) for buffer in buffers), strict=True)
            ]
        self.ordinary = StreamPool(self._streams[:MAX_COPY_STREAMS])
        self.filling_the_bus = StreamPool(self._streams[MAX_COPY_STREAMS:])

    def allocate_tables(self, nbytes: int) -> tuple[Buffer, Buffer]:
        pair = allocate_pinned(self.number, nbytes), allocate_on_device(self.number, nbytes)
        self._held += pair
        return pair

    def close(self) -> None:
        """Call it once every launch has ended."""
        with contextlib.suppress(cuda.CudaError), cuda.on(self.number):
            for stream in self._streams:
                cuda.runtime().eventDestroy(stream.done)
                cuda.runtime().streamDestroy(stream.ptr)


class _Launch(NamedTuple):
    device: Device
    table: MoveTable
    moves: Sequence[Move]  # which keep the memory alive

    @property
    def pool(self) -> StreamPool:
        return self.device.filling_the_bus if self.table.fills_the_bus else self.device.ordinary


class Launcher:
    """Runs jobs on the devices, a launch for each, and reports each exactly once. It is thread-safe.

    `news` is an eventfd, which it makes readable when `finished` has something to say.
    """

    def __init__(self, news: int) -> None:
        self.devices: dict[int, Device] = {}
        self.waiter = native.CudaEventWaiter(news)
        self._lock = threading.RLock()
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
                self.devices[number] = device

    def copy(self, device: int, moves: Sequence[Move], job: int) -> None:
        """All in one launch."""
        launch = _Launch(self.devices[device], kernel.pack(moves), moves)
        with self._lock:
            launch.pool.queue[job] = launch
            self._launch_queued(launch.pool)

    def ends_soon(self, job: int) -> bool:
        running = self._running.get(job)
        return running is not None and not running[0].table.fills_the_bus

    def stop(self, job: int) -> None:
        """A kernel cannot be stopped, so a job that has been launched is reported when it ends."""
        with self._lock:
            for device in self.devices.values():
                if device.ordinary.queue.pop(job, None) or device.filling_the_bus.queue.pop(job, None):
                    self._fail(job, errno.ECANCELED)

    def finished(self) -> list[tuple[int, Failure]]:
        news: list[tuple[int, Failure]] = []
        for job, status in self.waiter.finished():
            with self._lock:
                news.append((job, cuda.explain(status) if status else self._failures.pop(job, 0)))
                if job in self._running:
                    launch, stream = self._running.pop(job)
                    launch.pool.idle.append(stream)
                    self._launch_queued(launch.pool)
        return news

    def close(self) -> None:
        """No kernel touches any cache once this returns."""
        with self._lock:
            self._is_closed = True
            self.waiter.close(True)
            while self.devices:
                _, device = self.devices.popitem()
                device.ordinary.queue.clear()
                device.filling_the_bus.queue.clear()
                device.close()
            self._running.clear()

    def _launch_queued(self, pool: StreamPool) -> None:
        while pool.queue and pool.idle:
            (job, launch), stream = pool.queue.popitem(last=False), pool.idle.pop()
            self._running[job] = launch, stream
            if len(launch.table.packed) <= stream.table.nbytes:
                self._launch(job, launch, stream)
            else:
                background.run(partial(self._grow_and_launch, job, launch, stream), "pin")

    def _grow_and_launch(self, job: int, launch: _Launch, stream: CopyStream) -> None:
        try:
            size = 1 << len(launch.table.packed).bit_length()
            stream.outbound, stream.table = launch.device.allocate_tables(size)
            proceed = partial(self._launch, job, launch, stream)
        except cuda.CudaError as problem:
            proceed = partial(self._fail, job, cuda.failure(problem))
        with self._lock:
            if not self._is_closed:
                proceed()

    def _launch(self, job: int, launch: _Launch, stream: CopyStream) -> None:
        device, table, _ = launch
        if uploaded := 0 if table.is_carried else len(table.packed):
            stream.outbound.memory[:uploaded] = table.packed
        try:
            status = self.waiter.launch(
                job,
                *device.driver_and_context,
                (stream.ptr, stream.done, stream.mark.address),
                (
                    device.functions[table.is_carried],
                    table.blocks,
                    BLOCK,
                    table.argument(stream.table.address),
                ),
                (stream.table.address, stream.outbound.address, uploaded),
                cuda.threads_inside,
            )
            failure = cuda.explain(status) if status else None
        except OSError as problem:
            failure = f"there is no thread to wait for the GPU on: {problem}"
        if failure:
            with contextlib.suppress(cuda.CudaError), cuda.on(device.number):
                cuda.runtime().streamSynchronize(stream.ptr)  # the kernel may be running all the same
            self._fail(job, failure)

    def _fail(self, job: int, failure: Failure) -> None:
        self._failures[job] = failure
        self.waiter.post(job)
