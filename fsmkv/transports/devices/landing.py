"""Carries on the frames that a stream has left in pinned memory. `native/landing.h` is the other half."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fsmkv.gpu import buffers
from fsmkv.gpu.buffers import Buffer
from fsmkv.jobs import Failure
from fsmkv.transports.devices.wholes import CompositeJob

if TYPE_CHECKING:
    from fsmkv.transports.copy_engine import CopyEngine

MAX_LANDING_BYTES = 32 << 20

Scatter = Callable[[list[tuple[int, Buffer]], int], object]  # given windows, starts work under a number


class _Arrival(CompositeJob):
    """Its first part is the stream's job, whose number is its own since the frames carry that."""

    def __init__(self, host: CopyEngine, number: int, scatter: Scatter) -> None:
        super().__init__(host, number)
        self.scatter = scatter
        self.has_all_parts = True  # others come only while the first is running
        self._parts.add(number)

    def stop_part(self, part: int) -> None:
        (self._host.workers if part == self.number else self._host.jobs).stop(part)


class Landing:
    def __init__(self, host: CopyEngine, device: int) -> None:
        self._host = host
        self._berths = buffers.pinned(device, MAX_LANDING_BYTES)
        self._arrivals: dict[int, _Arrival] = {}
        host.workers.open_landing(self._berths.memory)

    def receive(self, job: int, stream: int, nbytes: int, scatter: Scatter) -> None:
        self._arrivals[job] = _Arrival(self._host, job, scatter)
        self._host.jobs.intercept(job, partial(self._on_received, job))
        self._host.workers.receive_into_landing(job, stream, nbytes)

    def collect(self) -> None:
        """One launch for each job. Call it between getting the workers' news and acting on it."""
        landed = defaultdict(list)
        for job, offset, length, place in self._host.workers.landed():
            landed[job].append((offset, self._berths.part(place, length)))
        for job, windows in landed.items():
            arrival = self._arrivals[job]
            if arrival.failure:
                self._vacate(windows)
            else:
                arrival.add(partial(arrival.scatter, windows), partial(self._vacate, windows))

    def _on_received(self, job: int, failure: Failure) -> None:
        self._arrivals.pop(job).on_part_ended(job, None, failure)

    def _vacate(self, windows: list[tuple[int, Buffer]]) -> None:
        for _, berth in windows:
            self._host.workers.vacate(berth.address - self._berths.address)
