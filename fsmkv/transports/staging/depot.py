"""One engine's pool and library, and the polling that the library needs while parcels are on their way."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence

from fsmkv.errors import Error
from fsmkv.gpu import buffers, cuda
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports import descriptors
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.memory import Memory
from fsmkv.transports.staging.library import Library, Request, keep_for_ever, words_of
from fsmkv.transports.staging.pool import DEVICE_POOL_BYTES, Slot, SlotPool

# After something has moved, polling is unbroken for this long. Then it slows with the length of the stall.
SPIN_SECONDS = 0.002
LONGEST_NAP_SECONDS = 0.02
CLOSING_SECONDS = 0.25

# Hears how a request ended: with the library's complaint, or None.
Ending = Callable[[str | None], object]

log = logging.getLogger("fsmkv.transports")


class StagingPool:
    """Made on any thread, and then used on the progress thread."""

    def __init__(
        self, library: type[Library], host: CopyEngine, *, on_loopback: bool, checksum: bool
    ) -> None:
        self.pool = SlotPool()
        try:
            self.library = library(host, self.pool, on_loopback=on_loopback)
        except Error:
            raise
        except Exception as problem:
            raise Error(f'transport="{library.name}" cannot start: {problem}') from problem
        self.paths: dict[Callable[[], object], None] = {}  # how to finish each that is open or lingering
        self.quarantined = 0
        self._host = host
        self._checks_every_link = checksum  # so that none would use a slot on a device
        self._has_seen_a_device = threading.Lock()  # taken once, and for good
        self._requests: dict[Request, Ending] = {}
        self._has_abandoned = False
        self._moved_at = 0.0
        self._next_poll: asyncio.Handle | None = None
        # In a forked child, the library's destructors would tear down the parent's connections.
        descriptors.on_fork(self, keep_for_ever)

    def add(self, cache: int, memory: Memory) -> None:
        """From any thread. The first device cache brings slots on its device, if the library can use them."""
        self.library.add(cache, memory)
        device = memory.device
        if device is None or self._checks_every_link or not self._has_seen_a_device.acquire(blocking=False):
            return
        try:
            with cuda.on(device):
                if self.library.takes_device_memory():
                    slots = buffers.on_device(device, DEVICE_POOL_BYTES)
                    self.library.add_device_memory(slots)
                    self.pool.add_device_memory(slots)
        except Exception as problem:
            log.warning("The %s transport will stage in host memory: %s", self.library.name, problem)

    def enter_device(self) -> None:
        """The libraries expect the thread that calls them to have the device's context."""
        if self.pool.on_device and self.pool.on_device.device is not None:
            cuda.stay_on(self.pool.on_device.device)

    def stages_on_device(self, walks: Sequence[CopyPlan]) -> bool:
        if not (memory := self.pool.on_device):
            return False
        self.enter_device()
        return all(self._host.memory.caches[walk.cache].device == memory.device for walk in walks)

    def watch(self, request: Request, ending: Ending) -> None:
        self._requests[request] = ending
        self.hurry()

    def is_watching(self, request: Request) -> bool:
        return request in self._requests

    def abandon(self, request: Request) -> None:
        """The library may touch this one's slot at any later time, so the pool must stay mapped."""
        self._has_abandoned = True
        self._requests.pop(request, None)

    def replace(self, slot: Slot) -> Slot | None:
        """A new slot in place of one that is left to the library, unless there have been too many."""
        if not (spare := self.pool.spare_for(slot)):
            return None
        self.library.add_host_memory(spare)
        return Slot(0, spare)

    def hurry(self) -> None:
        self._moved_at = time.monotonic()
        if isinstance(self._next_poll, asyncio.TimerHandle):
            self._next_poll.cancel()
            self._next_poll = None
        self._next_poll = self._next_poll or asyncio.get_running_loop().call_soon(self._keep_polling)

    def poll(self) -> None:
        self.library.progress()
        for request in list(self._requests):
            problem = None
            try:
                if request not in self._requests or not request():
                    continue
            except Exception as complaint:
                problem = words_of(complaint)
                self._has_abandoned = True  # to fail is not to have stopped
            self._moved_at = time.monotonic()
            self._requests.pop(request)(problem)

    def statistics(self) -> dict[str, int]:
        return {"slots": self.pool.slots(), "in_use": self.pool.in_use(), "quarantined": self.quarantined}

    async def close(self) -> None:
        """Call it once every path is closed. Parcels on their way get a moment to arrive."""
        deadline = time.monotonic() + CLOSING_SECONDS
        while self.paths and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        for finish in list(self.paths):
            finish()
        self.poll()
        if self._requests or self._has_abandoned:
            keep_for_ever(self.pool)
        if self._next_poll:
            self._next_poll.cancel()
        self._requests.clear()
        self.library.close()
        self.pool.drop_pages()

    def _keep_polling(self) -> None:
        self._next_poll = None
        self.poll()
        if self._next_poll or not self._requests:  # an ending may have called `hurry`
            return
        loop, stall = asyncio.get_running_loop(), time.monotonic() - self._moved_at
        if stall < SPIN_SECONDS:
            os.sched_yield()  # to the threads that pack, or to the peer
            self._next_poll = loop.call_soon(self._keep_polling)
        else:
            self._next_poll = loop.call_later(min(stall / 8, LONGEST_NAP_SECONDS), self._keep_polling)
