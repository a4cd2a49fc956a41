"""What all of one engine's paths share: its caches' memory, and the threads that move it."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fsmkv import native
from fsmkv.layout.plan import Walk
from fsmkv.transports import descriptors
from fsmkv.transports.memory import Memory

if TYPE_CHECKING:
    from fsmkv.native._native import _Walk
    from fsmkv.transports.staging.depot import Depot

MAX_WORKER_THREADS = 4
_FIRST_WINDOW = 1 << 62  # beyond the numbers of the engine's jobs and links

# Hears how a window ended: an errno, or 0.
Done = Callable[[int], object]


class Host:
    def __init__(self) -> None:
        self.memories: dict[int, Memory] = {}
        self.pools: dict[int, native.Pool] = {}
        self.workers = native.Workers(min(len(os.sched_getaffinity(0)), MAX_WORKER_THREADS))
        self.depot: Depot | None = None  # for a transport that stages its bytes
        self._stops: dict[int, Callable[[], object]] = {}
        self._reports: deque[tuple[int, int]] = deque()
        self._windows: dict[int, Done] = {}
        self._new_window = itertools.count(_FIRST_WINDOW, 2).__next__
        descriptors.on_fork(self, Host.close)

    def add(self, cache: int, memory: Memory) -> None:
        self.memories[cache], self.pools[cache] = memory, native.Pool(memory.views)
        if self.depot:
            self.depot.library.add(cache)

    def remove(self, cache: int) -> None:
        if self.depot:
            self.depot.library.remove(cache)
        self.pools.pop(cache, None)
        if memory := self.memories.pop(cache, None):
            memory.close()

    def route(self, walks: Sequence[Walk]) -> list[_Walk]:
        return route(self.pools, walks)

    def copy(self, job: int, sources: Sequence[Walk], targets: Sequence[Walk]) -> None:
        self.workers.copy(job, self.route(sources), self.route(targets))

    def pack(self, sources: Sequence[Walk], offset: int, buffer: memoryview, done: Done) -> int:
        """Fill the buffer with the walks' bytes from `offset` on. Returns a number that `stop` takes.

        `finished` calls `done` once, when no thread will touch the buffer or the cache again.
        """
        return self._move_window(self.route(sources), _flat(buffer), offset, done)

    def unpack(self, targets: Sequence[Walk], offset: int, buffer: memoryview, done: Done) -> int:
        """The reverse of `pack`."""
        return self._move_window(_flat(buffer), self.route(targets), offset, done)

    def run_elsewhere(self, job: int, stop: Callable[[], object]) -> None:
        """For a job that runs without the workers. `stop` must not block, and must lead to `report`."""
        self._stops[job] = stop

    def report(self, number: int, error: int = 0) -> None:
        """From any thread: such a job will touch no more memory, or the link of that number has broken."""
        self._stops.pop(number, None)
        self._reports.append((number, error))
        os.eventfd_write(self.fileno(), 1)

    def stop(self, job: int) -> None:
        if stop := self._stops.pop(job, None):
            stop()
        else:
            self.workers.stop(job)

    def fileno(self) -> int:
        """Readable while `finished` has something to say."""
        return self.workers.fileno()

    def finished(self) -> list[tuple[int, int]]:
        """The number and errno (or 0) of each job that has ended, and of each link whose path has broken."""
        news = []
        for number, error in self.workers.finished():
            if done := self._windows.pop(number, None):
                done(error)
            else:
                news.append((number, error))
        while self._reports:
            news.append(self._reports.popleft())
        return news

    def close(self) -> None:
        """No thread touches any cache once this returns."""
        self.depot = None
        self.workers.close()
        for cache in list(self.memories):
            self.remove(cache)

    def _move_window(self, sources: list[_Walk], targets: list[_Walk], offset: int, done: Done) -> int:
        number = self._new_window()
        self._windows[number] = done
        self.workers.copy_window(number, sources, targets, offset)
        return number


def route(pools: Mapping[int, native.Pool], walks: Sequence[Walk]) -> list[_Walk]:
    """Walks as the C extension takes them."""
    return [
        (pools[w.cache], w.views, w.blocks, w.head, w.heads, w.start, w.end, w.grain, w.axes) for w in walks
    ]


def _flat(buffer: memoryview) -> list[_Walk]:
    """A buffer as one walk: a single block, with a byte for each token."""
    size = buffer.nbytes
    pool = native.Pool([np.frombuffer(buffer, np.uint8).reshape(1, 1, 1, size, 1)])
    return [(pool, (0,), bytes(4), 0, 1, 0, size, size, (0, 1, 2, 3))]
