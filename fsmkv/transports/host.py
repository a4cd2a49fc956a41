"""What all of one engine's paths share: its caches' memory, and the threads that move it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fsmkv import native
from fsmkv.layout.plan import Walk
from fsmkv.transports import descriptors
from fsmkv.transports.memory import Memory

if TYPE_CHECKING:
    from fsmkv.native._native import _Walk

MAX_WORKER_THREADS = 4


class Host:
    def __init__(self) -> None:
        self.memories: dict[int, Memory] = {}
        self.pools: dict[int, native.Pool] = {}
        self.workers = native.Workers(min(len(os.sched_getaffinity(0)), MAX_WORKER_THREADS))
        descriptors.on_fork(self, Host.close)

    def add(self, cache: int, memory: Memory) -> None:
        self.memories[cache], self.pools[cache] = memory, native.Pool(memory.views)

    def remove(self, cache: int) -> None:
        self.pools.pop(cache, None)
        if memory := self.memories.pop(cache, None):
            memory.close()

    def route(self, walks: Sequence[Walk]) -> list[_Walk]:
        return route(self.pools, walks)

    def copy(self, job: int, sources: Sequence[Walk], targets: Sequence[Walk]) -> None:
        self.workers.copy(job, self.route(sources), self.route(targets))

    def close(self) -> None:
        """No thread touches any cache once this returns."""
        self.workers.close()
        for cache in list(self.memories):
            self.remove(cache)


def route(pools: Mapping[int, native.Pool], walks: Sequence[Walk]) -> list[_Walk]:
    """Walks as the C extension takes them."""
    return [
        (pools[w.cache], w.views, w.blocks, w.head, w.heads, w.start, w.end, w.grain, w.axes) for w in walks
    ]
