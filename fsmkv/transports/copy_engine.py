"""What all of one engine's paths share: its caches' memory, and the threads and streams that move it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.gpu.buffers import Buffer
from fsmkv.gpu.events import Event, Watches
from fsmkv.jobs import Done, JobQueue
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports import descriptors
from fsmkv.transports.devices.mover import Mover
from fsmkv.transports.memory import Checksum, Memory, MemoryRegistry, NativeWalk, flat, route

MAX_WORKER_THREADS = 4


class CopyEngine:
    """One engine's memory and workers. A job's blocks are the transport's until the job is reported.

    `memories[cache].views` are a cache's layers. With `run_elsewhere` and `report`, that is all that a
    transport in plain Python needs.
    """

    def __init__(self) -> None:
        self.memory = MemoryRegistry()
        self.workers = native.Workers(min(len(os.sched_getaffinity(0)), MAX_WORKER_THREADS))
        self.jobs = JobQueue(self.workers.fileno)
        self.devices = Mover(self)
        self._watches = Watches(self.jobs.fileno())
        self.jobs.runners += self.workers, self.devices, self._watches
        descriptors.on_fork(self, CopyEngine._close_descriptors)

    def add_cache(self, cache: int, memory: Memory) -> None:
        """With a GPU it may wait, and may raise `Error`."""
        if memory.device is None:
            if memory.allocation is None:  # the engine's own cannot go away
                native.catch_faults()
            self.memory.pools[cache] = native.Pool(memory.views)
        else:
            self._prepare(memory.device)
        self.devices.add(cache, memory)
        self.memory.caches[cache] = memory

    def remove_cache(self, cache: int) -> None:
        self.devices.remove(cache)
        self.memory.remove(cache)

    def route(self, walks: Sequence[CopyPlan]) -> list[NativeWalk]:
        return route(self.memory.pools, walks)

    def needs_gpu(self, walks: Sequence[CopyPlan]) -> bool:
        return bool(self.devices.exports) and any(walk.cache not in self.memory.pools for walk in walks)

    def copy(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> None:
        if self.needs_gpu(sources) or self.needs_gpu(targets):
            self.devices.copy(self.devices.stretches(sources), self.devices.stretches(targets), job)
        else:
            self.workers.copy(job, self.route(sources), self.route(targets))

    def pack(
        self,
        sources: Sequence[CopyPlan],
        offset: int,
        buffer: memoryview | Buffer,
        done: Done,
        checksum: Checksum | None = None,
    ) -> int:
        """Fill the buffer with the walks' bytes from `offset` on. Returns a number that `stop` takes.

        `finished` calls `done` once, when nothing will touch the buffer or the cache again. By then a new
        `checksum` holds the buffer's CRC, if the buffer is a memoryview.
        """
        part, devices = self.jobs.new_part(done), self.devices
        if isinstance(buffer, Buffer):
            devices.pack(devices.stretches(sources), offset, buffer, part)
        elif self.needs_gpu(sources):
            devices.pack_unpinned(devices.stretches(sources), offset, buffer, part, checksum)
        else:
            self.workers.copy_window(part, self.route(sources), flat(buffer), offset, checksum)
        return part

    def unpack(
        self,
        targets: Sequence[CopyPlan],
        offset: int,
        buffer: memoryview | Buffer,
        done: Done,
        checksum: Checksum | None = None,
    ) -> int:
        """The reverse of `pack`."""
        part, devices = self.jobs.new_part(done), self.devices
        if isinstance(buffer, Buffer):
            devices.unpack(devices.stretches(targets), offset, buffer, part)
        elif self.needs_gpu(targets):
            devices.unpack_unpinned(devices.stretches(targets), offset, buffer, part, checksum)
        else:
            self.workers.copy_window(part, flat(buffer), self.route(targets), offset, checksum)
        return part

    def watch(self, number: int, event: Event) -> None:
        """Report `number` once the event, as it is recorded now, has passed. After `stop`, it may not be."""
        self._watches.add(number, event)

    def close(self) -> None:
        """No thread or kernel touches any cache once this returns."""
        self._watches.close()
        self.devices.close()
        self._close_descriptors()
        self.jobs.close()

    def _prepare(self, device: int) -> None:
        """All that could otherwise make a later call wait for the device."""
        try:
            self.devices.open(device)
            self._watches.open(device)
        except cuda.CudaError as problem:
            raise Error(f"cuda:{device} cannot be used: {problem}") from problem

    def _close_descriptors(self) -> None:
        """All that a forked child does: it must take no lock, and cannot use CUDA."""
        self.workers.close()
        for cache in list(self.memory.caches):
            self.memory.remove(cache)
