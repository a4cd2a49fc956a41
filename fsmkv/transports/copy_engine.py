"""Copies between one engine's caches and buffers: on the C threads, or on a GPU if either side needs one."""

import os
from collections import deque
from collections.abc import Sequence

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.gpu.events import Event, EventWatcher
from fsmkv.gpu.memory import Buffer
from fsmkv.gpu.router import BoundPlan, DeviceRouter
from fsmkv.jobs import JobQueue
from fsmkv.layout.plan import CopyPlan
from fsmkv.native.plans import Checksum, flat
from fsmkv.transports import descriptors
from fsmkv.transports.memory import Memory, MemoryRegistry

MAX_WORKER_THREADS = 4


class CopyEngine:
    """It owns the four parts that the engine and its transports share, none of which knows of it.

    `memory` says where each cache lies. `workers` and `gpu` move bytes, and `jobs` reports what they have
    done. Each method that takes a `job` returns at once, and `jobs` reports that number later.
    """

    def __init__(self) -> None:
        self.memory = MemoryRegistry()
        self.workers = native.Workers(min(len(os.sched_getaffinity(0)), MAX_WORKER_THREADS))
        self.jobs = JobQueue(self.workers.fileno)
        self.gpu = DeviceRouter(self.jobs, self.workers)
        self.sends_needed: deque[int] = deque()  # reads that `jobs.finished` found they cannot make in place
        self._events = EventWatcher(self.jobs.fileno())
        self.jobs.runners += self.workers, self.gpu, self._events
        descriptors.on_fork(self, CopyEngine._after_fork)

    def add_cache(self, cache: int, memory: Memory) -> None:
        """With a GPU it may wait, and may raise `Error`."""
        if layers := self.memory.add(cache, memory):
            self.gpu.add_host_cache(cache, memory.views, layers.rows(), memory.allocation)
        else:
            assert memory.device is not None
            self._add_device_cache(cache, memory.device, memory)

    def remove_cache(self, cache: int) -> None:
        self.gpu.remove_cache(cache)
        self.memory.remove(cache)

    def needs_gpu(self, plans: Sequence[CopyPlan]) -> bool:
        return bool(self.gpu.device_caches) and any(
            plan.cache not in self.memory.host_layers for plan in plans
        )

    def bind_for_gpu(self, plans: Sequence[CopyPlan]) -> list[BoundPlan]:
        nbytes, on_host, on_gpu = self.memory.nbytes, self.memory.host_layers, self.gpu.layers
        return [
            BoundPlan(plan, nbytes(plan), on_host.get(plan.cache), on_gpu.get(plan.cache)) for plan in plans
        ]

    def copy(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> None:
        if self.needs_gpu(sources) or self.needs_gpu(targets):
            self.gpu.copy(self.bind_for_gpu(sources), self.bind_for_gpu(targets), job)
        else:
            self.workers.copy(job, self.memory.bind(sources), self.memory.bind(targets))

    def pack(
        self,
        job: int,
        sources: Sequence[CopyPlan],
        offset: int,
        buffer: memoryview | Buffer,
        checksum: Checksum | None = None,
    ) -> None:
        """Fill the buffer with the plans' bytes from `offset` on.

        By the time of the report, a new `checksum` holds the buffer's CRC, if the buffer is a memoryview.
        """
        if isinstance(buffer, Buffer):
            self.gpu.pack(self.bind_for_gpu(sources), offset, buffer, job)
        elif self.needs_gpu(sources):
            self.gpu.pack_unpinned(self.bind_for_gpu(sources), offset, buffer, checksum, job)
        else:
            self.workers.copy_window(job, self.memory.bind(sources), flat(buffer), offset, checksum)

    def unpack(
        self,
        job: int,
        targets: Sequence[CopyPlan],
        offset: int,
        buffer: memoryview | Buffer,
        checksum: Checksum | None = None,
    ) -> None:
        """The reverse of `pack`."""
        if isinstance(buffer, Buffer):
            self.gpu.unpack(self.bind_for_gpu(targets), offset, buffer, job)
        elif self.needs_gpu(targets):
            self.gpu.unpack_unpinned(self.bind_for_gpu(targets), offset, buffer, checksum, job)
        else:
            self.workers.copy_window(job, flat(buffer), self.memory.bind(targets), offset, checksum)

    def watch(self, number: int, event: Event) -> None:
        """Report `number` once the event, as it is recorded now, has passed. After a stop, it may not be."""
        self._events.add(number, event)

    def close(self) -> None:
        """No thread or kernel touches any cache once this returns."""
        self._events.close()
        self.gpu.close()
        self._close_descriptors()
        self.jobs.close()

    def _add_device_cache(self, cache: int, device: int, memory: Memory) -> None:
        """It does all that could otherwise make a later call wait for the device."""
        try:
            self.gpu.open(device)
            self._events.open(device)
            self.gpu.add_device_cache(cache, memory.views)
        except cuda.CudaError as problem:
            raise Error(f"cuda:{device} cannot be used: {problem}") from problem

    def _after_fork(self) -> None:
        self.gpu.after_fork()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        self.workers.close()
        for cache in list(self.memory.caches):
            self.memory.remove(cache)
