"""One engine's device caches, and the way that each job which touches one takes."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from fsmkv import native
from fsmkv.gpu import buffers, ipc, moves, tensors
from fsmkv.gpu.buffers import Buffer
from fsmkv.gpu.workers import Workers
from fsmkv.jobs import Failure
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports import descriptors
from fsmkv.transports.devices.conveyor import SLOT_BYTES, BounceBuffers, Step
from fsmkv.transports.devices.landing import Landing
from fsmkv.transports.devices.stretches import BoundPlan, cut, device_between
from fsmkv.transports.devices.wholes import Start, run_together
from fsmkv.transports.memory import Checksum, Memory, flat

if TYPE_CHECKING:
    from fsmkv.transports.copy_engine import CopyEngine

MAX_LOCAL_SLOTS = 6


class Mover:
    """It loads nothing of CUDA until it is given a device cache."""

    def __init__(self, host: CopyEngine) -> None:
        self.pools: dict[int, moves.DevicePool] = {}  # the device caches, and the host caches that are pinned
        self.exports: dict[int, ipc.Export] = {}
        self.first_device: int | None = None
        self.landing: Landing | None = None
        self.workers = Workers(host.jobs.fileno())
        self.spare_slots: list[Buffer] = []  # never freed early, as that would wait for the whole device
        self._host = host
        self._local = BounceBuffers(host, MAX_LOCAL_SLOTS)
        self._unexamined: dict[int, tuple[Memory, native.Pool]] = {}
        self._adding = threading.RLock()
        descriptors.on_fork(self, lambda mover: mover._unexamined.clear())

    def open(self, device: int) -> None:
        with self._adding:
            self.workers.open(device)
            if self.first_device is None:
                self.landing, self.first_device = Landing(self._host, device), device

    def add(self, cache: int, memory: Memory) -> None:
        """It may wait for the device. CopyEngine caches are pinned once the engine has a device cache."""
        with self._adding:
            if memory.device is None:
                self._unexamined[cache] = memory, self._host.memory.pools[cache]
            else:
                self.pools[cache], self.exports[cache] = ipc.export(tensors.pool_of(memory.views))
            while self.first_device is not None and self._unexamined:
                number, host_cache = self._unexamined.popitem()
                self._pin(self.first_device, number, *host_cache)

    def remove(self, cache: int) -> None:
        with self._adding:
            for table in self._unexamined, self.pools, self.exports:
                table.pop(cache, None)

    def stretches(self, walks: Sequence[CopyPlan]) -> list[BoundPlan]:
        host = self._host
        return [
            BoundPlan(w, host.memory.nbytes(w), host.memory.pools.get(w.cache), self.pools.get(w.cache))
            for w in walks
        ]

    def copy(self, sources: Sequence[BoundPlan], targets: Sequence[BoundPlan], job: int) -> None:
        """Pairs that take the same way share one launch, or one job."""
        on_host, staged, launches = [], [], defaultdict(list)
        for source, target in zip(sources, targets, strict=True):
            if source.cpu and target.cpu:
                on_host.append((source, target))
            elif (device := device_between(source, target)) is None:
                staged.append((source, target))
            else:
                launches[device].append(moves.Move(source.leg, target.leg, 0, target.nbytes))
        starts: list[Start] = [partial(self.workers.copy, *launch) for launch in launches.items()]
        if on_host:
            starts.append(partial(self._copy_on_host, on_host))
        if staged:
            starts.append(partial(self._copy_staged, staged))
        run_together(self._host, job, starts)

    def send(self, conveyor: BounceBuffers, sources: Sequence[BoundPlan], drain: Step, job: int) -> None:
        conveyor.carry(sum(source.nbytes for source in sources), partial(self.pack, sources), drain, job)

    def receive(self, stream: int, targets: Sequence[BoundPlan], job: int) -> None:
        assert self.landing
        nbytes = sum(target.nbytes for target in targets)
        self.landing.receive(job, stream, nbytes, partial(self._exchange, False, targets))

    def pack(self, sources: Sequence[BoundPlan], offset: int, buffer: Buffer, number: int) -> None:
        """A buffer on a device must be on that of all the stretches."""
        self._exchange(True, sources, [(offset, buffer)], number)

    def unpack(self, targets: Sequence[BoundPlan], offset: int, buffer: Buffer, number: int) -> None:
        self._exchange(False, targets, [(offset, buffer)], number)

    def pack_unpinned(
        self,
        sources: Sequence[BoundPlan],
        offset: int,
        buffer: memoryview,
        number: int,
        checksum: Checksum | None,
    ) -> None:
        def fill(at: int, slot: Buffer, part: int) -> None:
            self.pack(sources, offset + at, slot, part)

        def drain(at: int, slot: Buffer, part: int) -> None:
            following = buffer.nbytes - at - slot.nbytes
            self._host.workers.copy_window(part, flat(slot.memory), flat(buffer), at, checksum, following)

        self._local.carry(buffer.nbytes, fill, drain, number)

    def unpack_unpinned(
        self,
        targets: Sequence[BoundPlan],
        offset: int,
        buffer: memoryview,
        number: int,
        checksum: Checksum | None,
    ) -> None:
        def fill(at: int, slot: Buffer, part: int) -> None:
            following = buffer.nbytes - at - slot.nbytes
            self._host.workers.copy_window(part, flat(buffer), flat(slot.memory), at, checksum, following)

        def drain(at: int, slot: Buffer, part: int) -> None:
            self.unpack(targets, offset + at, slot, part)

        self._local.carry(buffer.nbytes, fill, drain, number)

    def stop(self, job: int) -> None:
        self.workers.stop(job)

    def finished(self) -> list[tuple[int, Failure]]:
        news = self.workers.finished()
        if self.landing:
            self.landing.collect()
        return news

    def take_slot(self) -> Buffer:
        assert self.first_device is not None
        return self.spare_slots.pop() if self.spare_slots else buffers.pinned(self.first_device, SLOT_BYTES)

    def close(self) -> None:
        with self._adding:
            self.workers.close()
            self.landing, self._local = None, BounceBuffers(self._host, 0)
            for held in self._unexamined, self.pools, self.exports, self.spare_slots:
                held.clear()

    def _pin(self, device: int, cache: int, memory: Memory, on_host: native.Pool) -> None:
        """The caller's own memory is left as it is, and staged unless the caller has pinned it."""
        if memory.allocation is not None:
            buffers.pin(device, memory.allocation)
        first = memory.views[0]
        pool = moves.DevicePool(None, first.shape, first.itemsize, on_host.rows(), memory.views)
        if buffers.is_pinned(device, pool):
            self.pools[cache] = pool

    def _copy_on_host(self, pairs: list[tuple[BoundPlan, BoundPlan]], job: int) -> None:
        read, written = ([stretch.on_host for stretch in side] for side in zip(*pairs, strict=True))
        self._host.workers.copy(job, read, written)

    def _copy_staged(self, pairs: list[tuple[BoundPlan, BoundPlan]], job: int) -> None:
        sources, targets = zip(*pairs, strict=True)
        self.send(self._local, sources, partial(self.unpack, targets), job)

    def _exchange(
        self, packs: bool, stretches: Sequence[BoundPlan], windows: list[tuple[int, Buffer]], number: int
    ) -> None:
        starts: list[Start] = []
        launches = defaultdict(list)
        for offset, buffer in windows:
            for stretch, start, stop, place in cut(stretches, offset, buffer.nbytes):
                if stretch.cpu:
                    memory = buffer.memory[place : place + stop - start]
                    starts.append(partial(self._exchange_on_host, packs, stretch, start, memory))
                else:
                    leg, contiguous = stretch.leg, moves.Flat(buffer.address + place, buffer.device)
                    move = (
                        moves.Move(leg, contiguous, start, stop)
                        if packs
                        else moves.Move(contiguous, leg, start, stop)
                    )
                    launches[stretch.device].append(move)
        starts += [partial(self.workers.copy, *launch) for launch in launches.items()]
        run_together(self._host, number, starts)

    def _exchange_on_host(
        self, packs: bool, stretch: BoundPlan, start: int, memory: memoryview, job: int
    ) -> None:
        sides = [stretch.on_host], flat(memory)
        self._host.workers.copy_window(job, *(sides if packs else sides[::-1]), start)
