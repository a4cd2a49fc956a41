"""The receiver's side of a path: fetch each parcel that is ready, and unpack it if its job still runs."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from fsmkv.jobs import Failure
from fsmkv.transports.memory import Checksum
from fsmkv.transports.staging.flow import Parts
from fsmkv.transports.staging.jobs import Job
from fsmkv.transports.staging.library import Request, keep_for_ever, words_of
from fsmkv.transports.staging.notes import ChunkHeader
from fsmkv.transports.staging.pool import MAX_SLOTS_A_LINK, SLOT_BYTES, Slot

QUARANTINE_SECONDS = 5.0

Posted = TypeVar("Posted")


class Inflow:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._shelf = parts.depot.pool.incoming
        self._held = 0
        self._ready: deque[ChunkHeader] = deque()
        self._fetching: dict[Slot, Request] = {}  # the library may write to these
        # Direct reads that have failed. Until the wire is closed, parts of them may still reach the cache.
        self._failed_landings: list[tuple[Job, Request]] = []
        self._is_finished = False

    @property
    def is_idle(self) -> bool:
        return not (self._ready or self._fetching)

    def on_ready(self, note: ChunkHeader) -> None:
        job = self._job_of(note)
        if len(self._ready) >= MAX_SLOTS_A_LINK or note.length > SLOT_BYTES:
            self._parts.break_off("the peer lent more than it may")
        elif job and note.offset + note.length > job.nbytes:
            self._parts.break_off("the peer lent a parcel that lies outside its job")
        else:
            self._ready.append(note)
            self._advance()

    def finish(self) -> None:
        """Call it once the wire is closed. Slots that the library still has stay in quarantine."""
        self._is_finished = True
        self._ready.clear()
        self._parts.depot.quarantined += len(self._fetching)
        if self._fetching:
            asyncio.get_running_loop().call_later(QUARANTINE_SECONDS, self._retire)
        while self._failed_landings:
            self._parts.jobs.leave(*self._failed_landings.pop(), 0, 0)

    def _retire(self) -> None:
        """A library may never let go of a parcel that a dead peer had begun."""
        depot = self._parts.depot
        for slot, request in list(self._fetching.items()):
            if depot.is_watching(request) and (spare := depot.replace(slot)):
                depot.abandon(request)
                keep_for_ever(request)
                del self._fetching[slot]
                self._end_quarantine(spare)

    def _retire_failed(self, slot: Slot) -> None:
        """With no spare left it serves again, or else enough dead peers would leave the pool no slot."""
        self._end_quarantine(self._parts.depot.replace(slot) or slot)

    def _end_quarantine(self, slot: Slot) -> None:
        self._parts.depot.quarantined -= 1
        self._give_back(slot)

    def _job_of(self, note: ChunkHeader) -> Job | None:
        job = self._parts.jobs.running.get(note.tag)
        return job if job and job.tag is None and not job.error else None

    def _advance(self) -> None:
        while self._ready and self._fetch(self._ready[0]):
            self._ready.popleft()
        self._parts.on_idle()

    def _fetch(self, note: ChunkHeader) -> bool:
        """False if it must wait for a slot."""
        wire, depot, job = self._parts.wire, self._parts.depot, self._job_of(note)
        on_device = bool(job and job.on_device) and wire.suits_device_memory(note.place)
        if job is None and wire.is_one_sided:
            self._parts.notes.send(ChunkHeader(note.place))
        elif job and (request := _post(wire.fetch_directly, note.place, job.walks, note.offset, note.length)):
            job.busy[request] = None
            depot.watch(request, partial(self._on_landed, job, request, note))
        elif slot := self._shelf.take(self._held, self._advance, on_device=on_device):
            self._held += 1
            self._fetching[slot] = _post(wire.fetch, note.place, slot.parcel(note.length))
            depot.watch(self._fetching[slot], partial(self._on_fetched, slot, note))
        else:
            return False
        return True

    def _on_landed(self, job: Job, request: Request, note: ChunkHeader, problem: str | None) -> None:
        self._acknowledge(note, problem)
        if problem and not self._is_finished:
            self._failed_landings.append((job, request))
        else:
            self._parts.jobs.leave(job, request, note.length, 0)

    def _on_fetched(self, slot: Slot, note: ChunkHeader, problem: str | None) -> None:
        del self._fetching[slot]
        self._parts.depot.quarantined -= self._is_finished
        self._acknowledge(note, problem)
        if problem:
            # Parts of a failed request may still be on their way, and the library will say no more of them.
            self._parts.depot.quarantined += 1
            asyncio.get_running_loop().call_later(QUARANTINE_SECONDS, self._retire_failed, slot)
            self._advance()
        elif job := self._job_of(note):
            checksum = Checksum() if self._parts.is_checked else None
            done = partial(self._on_unpacked, job, slot, note, checksum)
            parcel = slot.parcel(note.length)
            job.busy[slot] = self._parts.host.unpack(job.walks, note.offset, parcel, done, checksum)
        else:
            self._give_back(slot)

    def _acknowledge(self, note: ChunkHeader, problem: str | None) -> None:
        if problem:
            self._parts.break_off(problem)  # which halts every job
        else:
            self._parts.notes.send(ChunkHeader(note.place))

    def _on_unpacked(
        self, job: Job, slot: Slot, note: ChunkHeader, checksum: Checksum | None, error: Failure
    ) -> None:
        if checksum is not None and not error and checksum.value != note.checksum:
            self._parts.on_corruption()
        self._parts.jobs.leave(job, slot, note.length, error)
        self._give_back(slot)

    def _give_back(self, slot: Slot) -> None:
        self._held -= 1
        self._shelf.give_back(slot)
        self._advance()


def _post(start: Callable[..., Posted], *arguments: object) -> Posted | Request:
    """A request that fails as it is posted is one that has failed, since some of it may have begun."""
    try:
        return start(*arguments)
    except Exception as problem:
        words = words_of(problem)

    def has_failed() -> bool:
        raise ConnectionError(words)

    return has_failed
