"""What all of one engine's paths share: its caches' memory, and the threads and streams that move it."""

from __future__ import annotations

import errno
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.gpu.buffers import Buffer
from fsmkv.gpu.events import Event, Watches
from fsmkv.gpu.workers import Failure
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports import descriptors
from fsmkv.transports.devices.mover import Mover
from fsmkv.transports.memory import Checksum, Memory, NativeWalk, flat, route

if TYPE_CHECKING:
    from fsmkv.transports.staging.depot import StagingPool

MAX_WORKER_THREADS = 4
_FIRST_PART = 1 << 62  # beyond the numbers of the engine's jobs and links
_UNREACHABLE = "a cache's memory could not be read or written, as when registered memory is freed"
_WORDS = {
    errno.EAGAIN: "the system refused a new thread",  # a socket's is never reported
    errno.EBADMSG: "bytes were corrupted in transit, and failed their checksum",
}

# Hears how a part of a job ended.
Done = Callable[[Failure], object]


class CopyEngine:
    """One engine's memory and workers. A job's blocks are the transport's until the job is reported.

    `memories[cache].views` are a cache's layers. With `run_elsewhere` and `report`, that is all that a
    transport in plain Python needs.
    """

    def __init__(self) -> None:
        self.memories: dict[int, Memory] = {}
        self.pools: dict[int, native.Pool] = {}  # of the caches in host memory
        self.workers = native.Workers(min(len(os.sched_getaffinity(0)), MAX_WORKER_THREADS))
        self.devices = Mover(self)
        self.depot: StagingPool | None = None  # for a transport that stages its bytes
        self._watches = Watches(self.fileno())
        self._stops: dict[int, Callable[[], object]] = {}
        self._reports: deque[tuple[int, Failure]] = deque()
        self._calls: deque[Callable[[], object]] = deque()
        self._listeners: dict[int, Done] = {}
        self._new_part = itertools.count(_FIRST_PART, 2).__next__
        descriptors.on_fork(self, CopyEngine._close_descriptors)

    def add(self, cache: int, memory: Memory) -> None:
        """With a GPU it may wait, and may raise `Error`."""
        if memory.device is None:
            if memory.allocation is None:  # the engine's own cannot go away
                native.catch_faults()
            self.pools[cache] = native.Pool(memory.views)
        else:
            self._prepare(memory.device)
        self.devices.add(cache, memory)
        self.memories[cache] = memory
        if depot := self.depot:
            depot.add(cache, memory)

    def remove(self, cache: int) -> None:
        if depot := self.depot:
            depot.library.remove(cache)
        self.devices.remove(cache)
        self._let_go(cache)

    def route(self, walks: Sequence[CopyPlan]) -> list[NativeWalk]:
        return route(self.pools, walks)

    def measure(self, walk: CopyPlan) -> int:
        view = self.memories[walk.cache].views[0]
        _, kv, _, _, dim = view.shape
        return int(len(walk.views) * kv * walk.heads * (walk.end - walk.start) * dim * view.itemsize)

    def needs_gpu(self, walks: Sequence[CopyPlan]) -> bool:
        return bool(self.devices.exports) and any(walk.cache not in self.pools for walk in walks)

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
        part, devices = self.new_part(done), self.devices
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
        part, devices = self.new_part(done), self.devices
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

    def run_elsewhere(self, job: int, stop: Callable[[], object]) -> None:
        """For a job that runs without the workers. `stop` must not block, and must lead to `report`."""
        self._stops[job] = stop

    def report(self, number: int, error: Failure = 0) -> None:
        """From any thread: such a job will touch no more memory, or the link of that number has broken."""
        self._stops.pop(number, None)
        self._reports.append((number, error))
        os.eventfd_write(self.fileno(), 1)

    def new_part(self, done: Done) -> int:
        """A number for some work whose end `finished` tells to `done`, and not to its caller."""
        self.intercept(part := self._new_part(), done)
        return part

    def intercept(self, number: int, done: Done) -> None:
        """The same, for the next report of a given number."""
        self._listeners[number] = done

    def soon(self, call: Callable[[], object]) -> None:
        """From any thread: have `finished` make this call."""
        self._calls.append(call)
        os.eventfd_write(self.fileno(), 1)

    def stop(self, job: int) -> None:
        if stop := self._stops.pop(job, None):
            stop()
        else:
            self.workers.stop(job)
            self.devices.workers.stop(job)
            self._watches.abandon(job)

    def fileno(self) -> int:
        """Readable while `finished` has something to say."""
        return self.workers.fileno()

    def finished(self) -> list[tuple[int, Failure]]:
        """Each job that has ended, each event that has passed, and each link whose path has broken."""
        news: list[tuple[int, Failure]] = []
        ended = [*self.workers.finished(), *self.devices.workers.finished(), *self._watches.finished()]
        if self.devices.landing:
            self.devices.landing.collect()
        while self._calls:
            self._calls.popleft()()
        for number, code in itertools.chain(ended, self._take_reports()):
            error = _UNREACHABLE if code == errno.EFAULT else code  # no link is at fault
            if done := self._listeners.pop(number, None):
                done(error)
            else:
                news.append((number, error))
        return news

    def close(self) -> None:
        """No thread or kernel touches any cache once this returns."""
        self._watches.close()
        self.devices.close()
        self._close_descriptors()
        for unfinished in self._stops, self._calls, self._listeners:
            unfinished.clear()

    def _prepare(self, device: int) -> None:
        """All that could otherwise make a later call wait for the device."""
        try:
            self.devices.open(device)
            self._watches.open(device)
        except cuda.CudaError as problem:
            raise Error(f"cuda:{device} cannot be used: {problem}") from problem

    def _take_reports(self) -> Iterator[tuple[int, Failure]]:
        while self._reports:
            yield self._reports.popleft()

    def _let_go(self, cache: int) -> None:
        self.pools.pop(cache, None)
        if memory := self.memories.pop(cache, None):
            memory.close()

    def _close_descriptors(self) -> None:
        """All that a forked child does: it must take no lock, and cannot use CUDA."""
        self.depot = None
        self.workers.close()
        for cache in list(self.memories):
            self._let_go(cache)


def explain(failure: Failure) -> str:
    return failure if isinstance(failure, str) else _WORDS.get(failure) or os.strerror(failure).lower()
