"""Carries jobs through a few slots of pinned memory, so that one window fills while another drains."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fsmkv.gpu import cuda
from fsmkv.gpu.buffers import Buffer
from fsmkv.transports.devices.wholes import CompositeJob

if TYPE_CHECKING:
    from fsmkv.transports.copy_engine import CopyEngine

SLOT_BYTES = 4 << 20

Step = Callable[[int, Buffer, int], object]  # given a window's offset and slot, starts work under a number


class _Load(CompositeJob):
    def __init__(self, host: CopyEngine, number: int, nbytes: int, fill: Step, drain: Step) -> None:
        super().__init__(host, number)
        self.nbytes, self.fill, self.drain = nbytes, fill, drain
        self.claimed = 0


class BounceBuffers:
    """Its jobs take turns, a window at a time. Each link has its own, so a stalled peer holds up no other."""

    def __init__(self, host: CopyEngine, most_slots: int) -> None:
        self._host = host
        self._room = most_slots
        self._queue: deque[_Load] = deque()

    def carry(self, nbytes: int, fill: Step, drain: Step, number: int) -> None:
        """From any thread."""
        self._host.jobs.call_soon(partial(self._admit, _Load(self._host, number, nbytes, fill, drain)))

    def _admit(self, load: _Load) -> None:
        self._queue.append(load)
        self._advance()

    def _advance(self) -> None:
        while self._queue and self._room:
            load = self._queue.popleft()
            if load.failure:
                continue
            try:
                slot = self._host.devices.take_slot()
            except cuda.CudaError as problem:
                load.halt(cuda.failure(problem))
                continue
            self._room -= 1
            offset, window = load.claimed, slot.part(0, min(SLOT_BYTES, load.nbytes - load.claimed))
            load.claimed += window.nbytes
            load.has_all_parts = load.claimed == load.nbytes
            if not load.has_all_parts:
                self._queue.append(load)
            load.add(partial(load.fill, offset, window), partial(self._drain, load, offset, window, slot))

    def _drain(self, load: _Load, offset: int, window: Buffer, slot: Buffer) -> None:
        if load.failure:
            self._give_back(slot)
        else:
            load.add(partial(load.drain, offset, window), partial(self._give_back, slot))

    def _give_back(self, slot: Buffer) -> None:
        self._host.devices.spare_slots.append(slot)
        self._room += 1
        self._advance()
