"""Jobs that touch a GPU. One kernel moves whatever it can reach, and the rest passes through pinned memory.

copy:     cache ──kernel──> cache,  or  cache ──> slot ──> cache
send:     cache ──kernel──> slot ──> socket
receive:  socket ──> receive buffer ──kernel──> cache
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import background, cuda, kernel
from fsmkv.gpu.launcher import Launcher
from fsmkv.gpu.memory import Buffer, DeviceLayers, allocate_pinned, is_pinned, layers_of, pin
from fsmkv.gpu.obstacles import Cause, Obstacle, Warnings
from fsmkv.gpu.sharing import Shareable, obstacle_between
from fsmkv.jobs import Chunk, ChunkedJob, CompositeJob, Failure, JobQueue, SlotPipeline, Start
from fsmkv.layout.plan import CopyPlan
from fsmkv.native.plans import Checksum, NativePlan, flat, native_plan

SLOT_BYTES = 4 << 20
MAX_LOCAL_SLOTS = 6
MAX_RECEIVE_BUFFER_BYTES = 32 << 20

Window = tuple[int, Buffer]  # an offset in some plans' bytes, and memory for the bytes from there on
Step = Callable[[int, Buffer, int], object]  # given a window, starts work under a number


class BoundPlan(NamedTuple):
    """A plan, and its cache's layers as the processor and a kernel reach them. Pinned memory has both."""

    plan: CopyPlan
    nbytes: int
    cpu: native.HostLayers | None
    gpu: DeviceLayers | None

    @property
    def device(self) -> int:
        assert self.gpu
        assert self.gpu.device is not None
        return self.gpu.device

    @property
    def for_threads(self) -> NativePlan:
        assert self.cpu
        return native_plan(self.cpu, self.plan)

    @property
    def for_kernel(self) -> kernel.Paged:
        assert self.gpu
        return kernel.Paged(self.gpu, self.plan)


class DeviceRouter:
    """Chooses the way for each such job of one engine. It loads nothing of CUDA until it is given a device.

    Each method that takes a `job` starts work that the queue reports under that number.
    """

    def __init__(self, jobs: JobQueue, workers: native.Workers) -> None:
        self.layers: dict[int, DeviceLayers] = {}  # of device caches, and of host caches that are pinned
        self.device_caches: dict[int, Shareable] = {}
        self.launcher = Launcher(jobs.fileno())
        self.slots = _PinnedSlots(self.call_soon)
        self.warnings = Warnings()
        self._jobs, self._workers = jobs, workers
        self._local = SlotPipeline(self.slots, MAX_LOCAL_SLOTS)
        self._receive_buffers: _ReceiveBuffers | None = None
        self._to_pin: dict[int, tuple[DeviceLayers, NDArray[Any] | None]] = {}  # once there is a device
        self._lock = threading.RLock()
        self._closing = threading.RLock()  # never held for long
        self._is_closed = False

    def open(self, device: int) -> None:
        """It may wait for the device. The first one also serves to pin host memory."""
        with self._lock:
            self.launcher.open(device)
            for reader, owner in itertools.permutations(self.launcher.devices, 2):
                cuda.can_read(reader, owner)  # which is slow the first time
            if self.slots.device is None:
                self._receive_buffers = _ReceiveBuffers(self._jobs, self._workers, device)
                self.slots.device = device

    def add_device_cache(self, cache: int, views: Sequence[Any]) -> None:
        with self._lock:
            shareable = Shareable(layers_of(views))
            self.layers[cache], self.device_caches[cache] = shareable.layers, shareable
            self._pin_host_caches()

    def add_host_cache(
        self, cache: int, views: Sequence[NDArray[Any]], rows: bytes, allocation: NDArray[Any] | None
    ) -> None:
        """The engine's own `allocation` is pinned. A caller's memory is staged, unless it is pinned."""
        with self._lock:
            self._to_pin[cache] = (
                DeviceLayers(None, views[0].shape, views[0].itemsize, rows, views),
                allocation,
            )
            self._pin_host_caches()

    def remove_cache(self, cache: int) -> None:
        with self._lock:
            for table in self._to_pin, self.layers, self.device_caches:
                table.pop(cache, None)

    def copy(self, sources: Sequence[BoundPlan], targets: Sequence[BoundPlan], job: int) -> None:
        """Pairs that take the same way share one launch, or one job."""
        on_host, staged, launches = [], [], defaultdict(list)
        for source, target in zip(sources, targets, strict=True):
            if source.cpu and target.cpu:
                on_host.append((source, target))
            elif (device := self._device_between(source, target)) is None:
                staged.append((source, target))
            else:
                launches[device].append(kernel.Move(source.for_kernel, target.for_kernel, 0, target.nbytes))
        starts: list[Start] = [partial(self.launcher.copy, *launch) for launch in launches.items()]
        if on_host:
            starts.append(partial(self._copy_on_host, on_host))
        if staged:
            starts.append(partial(self._copy_staged, staged))
        self._jobs.run_together(job, starts)

    def send(
        self, pipeline: SlotPipeline[Buffer], sources: Sequence[BoundPlan], drain: Step, job: int
    ) -> None:
        """Pack the sources into the pipeline's slots, and give each to `drain`."""
        self._bounce(pipeline, _total_bytes(sources), partial(self.pack, sources), drain, job)

    def receive(self, stream: int, targets: Sequence[BoundPlan], job: int) -> None:
        """Fill the targets from the frames of a stream of the C threads."""
        assert self._receive_buffers
        unpack = partial(self._pack_or_unpack, False, targets)
        self._receive_buffers.receive(job, stream, _total_bytes(targets), unpack)

    def pack(self, sources: Sequence[BoundPlan], offset: int, buffer: Buffer, job: int) -> None:
        """A buffer on a device must be on that of all the sources."""
        self._pack_or_unpack(True, sources, [(offset, buffer)], job)

    def unpack(self, targets: Sequence[BoundPlan], offset: int, buffer: Buffer, job: int) -> None:
        self._pack_or_unpack(False, targets, [(offset, buffer)], job)

    def pack_unpinned(
        self,
        sources: Sequence[BoundPlan],
        offset: int,
        buffer: memoryview,
        checksum: Checksum | None,
        job: int,
    ) -> None:
        def fill(at: int, slot: Buffer, part: int) -> None:
            self.pack(sources, offset + at, slot, part)

        def drain(at: int, slot: Buffer, part: int) -> None:
            following = buffer.nbytes - at - slot.nbytes
            self._workers.copy_window(part, flat(slot.memory), flat(buffer), at, checksum, following)

        self._bounce(self._local, buffer.nbytes, fill, drain, job)

    def unpack_unpinned(
        self,
        targets: Sequence[BoundPlan],
        offset: int,
        buffer: memoryview,
        checksum: Checksum | None,
        job: int,
    ) -> None:
        def fill(at: int, slot: Buffer, part: int) -> None:
            following = buffer.nbytes - at - slot.nbytes
            self._workers.copy_window(part, flat(buffer), flat(slot.memory), at, checksum, following)

        def drain(at: int, slot: Buffer, part: int) -> None:
            self.unpack(targets, offset + at, slot, part)

        self._bounce(self._local, buffer.nbytes, fill, drain, job)

    def call_soon(self, call: Callable[[], object]) -> None:
        """As the queue's, for a thread in the background, which may outlast the engine."""
        with self._closing:
            if not self._is_closed:
                self._jobs.call_soon(call)

    def stop(self, job: int) -> None:
        self.launcher.stop(job)

    def finished(self) -> list[tuple[int, Failure]]:
        """Ask it after the C threads, so that a receive's last buffers are unpacked before it is reported."""
        news = self.launcher.finished()
        if self._receive_buffers:
            self._receive_buffers.unpack_filled()
        return news

    def close(self) -> None:
        """No kernel touches any cache once this returns."""
        with self._closing:
            self._is_closed = True
        with self._lock:
            self.launcher.close()
            self.slots.waiting.clear()
            self._receive_buffers, self._local = None, SlotPipeline(self.slots, 0)
            for held in self._to_pin, self.layers, self.device_caches, self.slots.spare:
                held.clear()

    def after_fork(self) -> None:
        """In the child, which can take no lock and cannot use CUDA: let go of host memory."""
        self._to_pin.clear()

    def _pin_host_caches(self) -> None:
        while (device := self.slots.device) is not None and self._to_pin:
            cache, (layers, allocation) = self._to_pin.popitem()
            try:
                if allocation is not None:
                    pin(device, allocation)
            except cuda.CudaError as problem:
                self.warnings.give(Obstacle(Cause.PINNING, f"a host cache cannot be pinned ({problem})"))
            if is_pinned(device, layers):
                self.layers[cache] = layers

    def _device_between(self, source: BoundPlan, target: BoundPlan) -> int | None:
        """One whose kernel reaches both. The target's comes first, so only an owner writes its memory."""
        for own, other in (target.gpu, source.gpu), (source.gpu, target.gpu):
            if own and other and own.device is not None:
                if obstacle := obstacle_between(own.device, other):
                    self.warnings.give(obstacle)
                    return None
                return own.device
        return None

    def _copy_on_host(self, pairs: list[tuple[BoundPlan, BoundPlan]], job: int) -> None:
        sources, targets = ([bound.for_threads for bound in side] for side in zip(*pairs, strict=True))
        self._workers.copy(job, sources, targets)

    def _copy_staged(self, pairs: list[tuple[BoundPlan, BoundPlan]], job: int) -> None:
        sources, targets = zip(*pairs, strict=True)
        self.send(self._local, sources, partial(self.unpack, targets), job)

    def _bounce(self, pipeline: SlotPipeline[Buffer], nbytes: int, fill: Step, drain: Step, job: int) -> None:
        self._jobs.call_soon(partial(pipeline.add, _BouncedJob(self._jobs, job, nbytes, fill, drain)))

    def _pack_or_unpack(
        self, packs: bool, plans: Sequence[BoundPlan], windows: list[Window], job: int
    ) -> None:
        starts: list[Start] = []
        launches = defaultdict(list)
        for offset, buffer in windows:
            for bound, start, stop, place in _cut(plans, offset, buffer.nbytes):
                if bound.cpu:
                    memory = buffer.memory[place : place + stop - start]
                    starts.append(partial(self._pack_or_unpack_on_host, packs, bound, start, memory))
                else:
                    sides = bound.for_kernel, kernel.Flat(buffer.address + place, buffer.device)
                    source, target = sides if packs else sides[::-1]
                    launches[bound.device].append(kernel.Move(source, target, start, stop))
        starts += [partial(self.launcher.copy, *launch) for launch in launches.items()]
        self._jobs.run_together(job, starts)

    def _pack_or_unpack_on_host(
        self, packs: bool, bound: BoundPlan, start: int, memory: memoryview, job: int
    ) -> None:
        sides = [bound.for_threads], flat(memory)
        self._workers.copy_window(job, *(sides if packs else sides[::-1]), start)


def _total_bytes(plans: Sequence[BoundPlan]) -> int:
    return sum(bound.nbytes for bound in plans)


def _cut(plans: Sequence[BoundPlan], offset: int, nbytes: int) -> Iterator[tuple[BoundPlan, int, int, int]]:
    """Each plan that a window touches: its first byte and its end there, and their place in the window."""
    if not 0 <= offset < offset + nbytes <= _total_bytes(plans):
        raise ValueError("the window is outside the plans")
    for bound in plans:
        start, stop = max(offset, 0), min(offset + nbytes, bound.nbytes)
        if start < stop:
            yield bound, start, stop, start - offset
        offset -= bound.nbytes


class _PinnedSlots:
    """Made in the background, and never freed early, as that would wait for the whole device."""

    def __init__(self, call_soon: Callable[[Callable[[], object]], None]) -> None:
        self.device: int | None = None  # through which host memory is pinned
        self.spare: list[Buffer] = []
        self.waiting: dict[Callable[[], object], None] = {}  # pipelines, in order
        self._call_soon = call_soon
        self._coming = 0
        self._refusal: str | None = None  # only while those that waited are told

    def stock(self, count: int) -> None:
        """Have that many to spare soon."""
        for _ in range(count - len(self.spare) - self._coming):
            self._coming += 1
            background.run(self._pin, "pin")

    def take(self, held: int, retry: Callable[[], object], *, on_device: bool) -> Buffer | None:
        if self.spare:
            return self.spare.pop()
        if self._refusal:
            raise Error(self._refusal)
        self.waiting[retry] = None
        self.stock(len(self.waiting))
        return None

    def give_back(self, slot: Buffer) -> None:
        self.spare.append(slot)

    def _pin(self) -> None:
        assert self.device is not None
        try:
            self._call_soon(partial(self._hand_out, [allocate_pinned(self.device, SLOT_BYTES)], None))
        except cuda.CudaError as problem:
            self._call_soon(partial(self._hand_out, [], cuda.failure(problem)))

    def _hand_out(self, made: list[Buffer], refusal: str | None) -> None:
        self._coming -= 1
        self.spare += made
        waited, self.waiting, self._refusal = self.waiting, {}, refusal
        for retry in waited:
            retry()
        self._refusal = None


class _BouncedJob(ChunkedJob[Buffer]):
    """It ends when its last slot has been drained."""

    def __init__(self, jobs: JobQueue, number: int, nbytes: int, fill: Step, drain: Step) -> None:
        super().__init__(jobs, number)
        self.nbytes, self.chunk_bytes = nbytes, SLOT_BYTES
        self._fill, self._drain = fill, drain

    def fill(self, chunk: Chunk[Buffer], part: int) -> None:
        self._fill(chunk.offset, chunk.slot.part(0, chunk.length), part)

    def drain(self, chunk: Chunk[Buffer], release: Callable[[], object]) -> None:
        self.start_part(
            partial(self._drain, chunk.offset, chunk.slot.part(0, chunk.length)), lambda _: release()
        )


class _ReceiveBuffers:
    """Unpacks the frames that streams have left in pinned memory. `receive_buffers.h` is the other half."""

    def __init__(self, jobs: JobQueue, workers: native.Workers, device: int) -> None:
        self._jobs, self._workers = jobs, workers
        self._memory = allocate_pinned(device, MAX_RECEIVE_BUFFER_BYTES)
        self._receives: dict[int, tuple[CompositeJob, Callable[[list[Window], int], object]]] = {}
        workers.set_receive_buffers(self._memory.memory)

    def receive(
        self, number: int, stream: int, nbytes: int, unpack: Callable[[list[Window], int], object]
    ) -> None:
        """Its first part is the stream's work, which has the job's own number as the frames carry that."""
        job = CompositeJob(self._jobs, number)
        job.enter(number, partial(self._workers.stop, number))
        job.seal()
        self._receives[number] = job, unpack
        self._jobs.intercept(number, partial(self._on_received, number))
        self._workers.receive_buffered(number, stream, nbytes)

    def unpack_filled(self) -> None:
        """One launch for each job."""
        filled = defaultdict(list)
        for number, offset, length, place in self._workers.filled_buffers():
            filled[number].append((offset, self._memory.part(place, length)))
        for number, windows in filled.items():
            job, unpack = self._receives[number]
            if job.failure:
                self._release(windows)
            else:
                job.start_part(partial(unpack, windows), partial(self._release, windows))

    def _on_received(self, number: int, failure: Failure) -> None:
        job, _ = self._receives.pop(number)
        job.leave(number, failure)

    def _release(self, windows: list[Window], _failure: Failure = 0) -> None:
        for _, buffer in windows:
            self._workers.release_buffer(buffer.address - self._memory.address)
