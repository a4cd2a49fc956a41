"""The source's side of a path: pack a parcel, lend it, and have the slot back once it is taken."""

from collections import deque
from functools import partial

import attrs

from fsmkv.jobs import Failure
from fsmkv.transports.memory import Checksum
from fsmkv.transports.staging.flow import Parts
from fsmkv.transports.staging.jobs import Job
from fsmkv.transports.staging.library import Request, words_of
from fsmkv.transports.staging.notes import ChunkHeader
from fsmkv.transports.staging.pool import SLOT_BYTES, Slot

# Each parcel costs both ends some Python, and it takes a few for packing and sending to overlap.
PARCELS_A_JOB = 4
MIN_PARCEL_BYTES = 1 << 20


@attrs.define(eq=False)
class Loan:
    """A parcel is back when the peer has taken it and the library has finished with it."""

    slot: Slot
    is_sent: Request
    is_taken: bool = False

    def is_back(self) -> bool:
        return self.is_sent() and self.is_taken


class Outflow:
    def __init__(self, parts: Parts) -> None:
        self._held = 0
        self._parts = parts
        self._shelf = parts.depot.pool.outgoing
        self._packing = 0  # bytes
        self._queue: deque[Job] = deque()
        self._loans: dict[int, Loan] = {}

    @property
    def is_idle(self) -> bool:
        return not self._loans

    def add(self, job: Job) -> None:
        self._queue.append(job)
        self._advance()

    def on_taken(self, place: int) -> None:
        if loan := self._loans.get(place):
            loan.is_taken = True
            self._parts.depot.hurry()

    def finish(self) -> None:
        """The link has gone, so nothing that the peer still reads from a slot can be confirmed."""
        self._queue.clear()
        for loan in list(self._loans.values()):
            self._parts.depot.abandon(loan.is_back)
            self._give_back(loan.slot)

    def _advance(self) -> None:
        """Jobs take turns, a parcel at a time. A large one has all the threads, and so leaves sooner."""
        while self._queue and self._packing <= MIN_PARCEL_BYTES:
            if self._queue[0].error:
                self._queue.popleft()
            elif slot := self._shelf.take(self._held, self._advance, on_device=self._queue[0].on_device):
                self._pack(self._queue.popleft(), slot)
            else:
                return

    def _pack(self, job: Job, slot: Slot) -> None:
        size = min(max(-(-job.nbytes // PARCELS_A_JOB), MIN_PARCEL_BYTES), SLOT_BYTES)
        note = ChunkHeader(slot.place, job.tag or 0, job.claimed, min(size, job.nbytes - job.claimed))
        self._held += 1
        self._packing += note.length
        job.claimed += note.length
        if job.claimed < job.nbytes:
            self._queue.append(job)
        checksum = Checksum() if self._parts.is_checked else None
        done = partial(self._on_packed, job, slot, note, checksum)
        parcel = slot.parcel(note.length)
        job.busy[slot] = self._parts.host.pack(job.walks, note.offset, parcel, done, checksum)

    def _on_packed(
        self, job: Job, slot: Slot, note: ChunkHeader, checksum: Checksum | None, error: Failure
    ) -> None:
        if checksum is not None:
            note = note._replace(checksum=checksum.value)
        is_lent = not (error or job.error) and self._lend(slot, note)
        self._parts.jobs.leave(job, slot, note.length, error)
        self._packing -= note.length
        if is_lent:
            self._advance()
        else:
            self._give_back(slot)

    def _lend(self, slot: Slot, note: ChunkHeader) -> bool:
        try:
            loan = Loan(slot, self._parts.wire.lend(slot.place, slot.parcel(note.length)))
        except Exception as problem:
            self._parts.break_off(words_of(problem))
            return False
        self._loans[slot.place] = loan
        self._parts.notes.send(note)
        self._parts.depot.watch(loan.is_back, partial(self._on_back, loan))
        return True

    def _on_back(self, loan: Loan, problem: str | None) -> None:
        if problem:
            self._parts.break_off(problem)
        self._give_back(loan.slot)

    def _give_back(self, slot: Slot) -> None:
        self._loans.pop(slot.place, None)
        self._held -= 1
        self._shelf.give_back(slot)
        self._advance()
        self._parts.on_idle()
