"""The receiver's side of a path: fetch each parcel that is ready, and unpack it if its job still runs."""

import asyncio
from collections import deque
from functools import partial

from fsmkv.gpu.workers import Failure
from fsmkv.transports.staging.flow import Parts
from fsmkv.transports.staging.jobs import Job
from fsmkv.transports.staging.library import Request, words_of
from fsmkv.transports.staging.notes import Note
from fsmkv.transports.staging.pool import MAX_SLOTS_A_LINK, SLOT_BYTES, Slot

QUARANTINE_SECONDS = 5.0


class Inflow:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._shelf = parts.depot.pool.incoming
        self._held = 0
        self._ready: deque[Note] = deque()
        self._fetching: dict[Slot, Request] = {}  # the library may write to these
        self._is_finished = False

    @property
    def is_idle(self) -> bool:
        return not (self._ready or self._fetching)

    def on_ready(self, note: Note) -> None:
        job = self._job_of(note)
        if len(self._ready) >= MAX_SLOTS_A_LINK or note.length > SLOT_BYTES:
            self._parts.break_off("the peer lent more than it may")
        elif job and note.offset + note.length > job.nbytes:
            self._parts.break_off("the peer lent a parcel that lies outside its job")
        else:
            self._ready.append(note)
            self._advance()

    def finish(self) -> None:
        """Slots that the library still has stay in quarantine until it lets go of them."""
        self._is_finished = True
        self._ready.clear()
        self._parts.depot.quarantined += len(self._fetching)
        if self._fetching:
            asyncio.get_running_loop().call_later(QUARANTINE_SECONDS, self._retire)

    def _retire(self) -> None:
        """A library may never let go of a parcel that a dead peer had begun."""
        for slot, request in list(self._fetching.items()):
            if spare := self._parts.depot.replace(slot, request):
                del self._fetching[slot]
                self._parts.depot.quarantined -= 1
                self._give_back(spare)

    def _job_of(self, note: Note) -> Job | None:
        job = self._parts.jobs.running.get(note.tag)
        return job if job and job.tag is None and not job.error else None

    def _advance(self) -> None:
        try:
            while self._ready and self._fetch(self._ready[0]):
                self._ready.popleft()
        except Exception as problem:
            self._ready.clear()
            self._parts.break_off(words_of(problem))
        self._parts.on_idle()

    def _fetch(self, note: Note) -> bool:
        """False if it must wait for a slot."""
        wire, depot, job = self._parts.wire, self._parts.depot, self._job_of(note)
        on_device = bool(job and job.on_device) and wire.suits_device_memory(note.place)
        if job is None and wire.is_one_sided:
            self._parts.notes.send(Note(note.place))
        elif job and (request := wire.fetch_directly(note.place, job.walks, note.offset, note.length)):
            job.busy[request] = None
            depot.watch(request, partial(self._on_landed, job, request, note))
        elif slot := self._shelf.take(self._held, self._advance, on_device=on_device):
            try:
                request = wire.fetch(note.place, slot.parcel(note.length))
            except Exception:
                self._shelf.give_back(slot)
                raise
            self._held += 1
            self._fetching[slot] = request
            depot.watch(request, partial(self._on_fetched, slot, note))
        else:
            return False
        return True

    def _on_landed(self, job: Job, request: object, note: Note, problem: str | None) -> None:
        self._acknowledge(note, problem)
        self._parts.jobs.leave(job, request, note.length, 0)

    def _on_fetched(self, slot: Slot, note: Note, problem: str | None) -> None:
        del self._fetching[slot]
        self._parts.depot.quarantined -= self._is_finished
        self._acknowledge(note, problem)
        if job := self._job_of(note):
            done = partial(self._on_unpacked, job, slot, note)
            job.busy[slot] = self._parts.host.unpack(job.walks, note.offset, slot.parcel(note.length), done)
        else:
            self._give_back(slot)

    def _acknowledge(self, note: Note, problem: str | None) -> None:
        if problem:
            self._parts.break_off(problem)  # which halts every job
        else:
            self._parts.notes.send(Note(note.place))

    def _on_unpacked(self, job: Job, slot: Slot, note: Note, error: Failure) -> None:
        self._parts.jobs.leave(job, slot, note.length, error)
        self._give_back(slot)

    def _give_back(self, slot: Slot) -> None:
        self._held -= 1
        self._shelf.give_back(slot)
        self._advance()
