"""Jobs that move real bytes, a few pieces at a time, with other events in between."""

import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.entities.events import Event, JobEnded
from fsmkv.layout.numbers import unpack_blocks
from fsmkv.layout.plan import CopyPlan
from fsmkv.testing.simulator.agenda import Process
from fsmkv.testing.simulator.faults import RETRANSMISSION_SECONDS, Chance
from fsmkv.transports.memory import Memory

Piece = NDArray[Any]  # a view of one layer's tokens, within one block of either side

CORRUPTED = "bytes were corrupted in transit, and failed their checksum"


class Stream(Protocol):
    """One end of a connection, as its jobs see it."""

    link: int
    checks: bool
    has_a_path: bool

    @property
    def is_cut_off(self) -> bool: ...

    def carry(self, piece: Piece) -> Piece:
        """A copy, as it reaches this end."""

    def break_path(self, cause: str) -> None: ...


def pieces(memories: Mapping[int, Memory], walks: Sequence[CopyPlan]) -> deque[Piece]:
    """The two sides of a transfer cut their walks at the same tokens, so their pieces pair up."""
    found: deque[Piece] = deque()
    for walk in walks:
        views = memories[walk.cache].views
        size, blocks = views[0].shape[3], unpack_blocks(walk.blocks).tolist()
        edges = [at for at in range(walk.start + 1, walk.end) if at % size == 0 or at % walk.grain == 0]
        heads = slice(walk.head, walk.head + walk.heads)
        segments = [
            (blocks[start // size - walk.start // size], slice(start % size, start % size + end - start))
            for start, end in pairwise([walk.start, *edges, walk.end])
        ]
        found += [views[view][block, :, heads, tokens] for view in walk.views for block, tokens in segments]
    return found


def _checksum(frames: list[Piece]) -> int:
    return zlib.crc32(b"".join(frame.tobytes() for frame in frames))


@attrs.define(eq=False)
class Job:
    number: int
    operation: int
    sources: deque[Piece]  # for a job that receives, the frames that have arrived
    targets: deque[Piece]  # none for a job that sends
    stream: Stream | None = None  # whose loss fails it
    receiver: "tuple[Workers, int] | None" = None  # with the number of the job there
    failure: str | None = None
    is_spoilt: bool = False
    has_begun: bool = False
    has_ended: bool = False


class Workers:
    """One process's jobs. Each is reported once, some time after it last touched memory."""

    def __init__(self, process: Process, chance: Chance, submit: Callable[[Event], object]) -> None:
        self.jobs: dict[int, Job] = {}
        self.copies_to_fail = 0
        self._process = process
        self._chance = chance
        self._submit = submit

    def start(self, job: Job) -> None:
        self.jobs[job.number] = job
        if job.sources:
            self._go_on(job)

    def stop(self, number: int, why: str = "it was stopped") -> None:
        job = self.jobs[number]
        if not job.failure and not job.has_ended:
            job.failure = why
            self._go_on(job)

    def break_stream(self, stream: Stream, why: str = "its connection broke") -> None:
        for job in self.jobs.values():
            if job.stream is stream:
                self.stop(job.number, why)

    def _go_on(self, job: Job) -> None:
        self._process.after(self._chance.job_lag(), partial(self._work, job))

    def _work(self, job: Job) -> None:
        """A job that was told to stop may still move something before it notices."""
        if job.has_ended:
            return
        count = min(len(job.sources), int(self._chance.random() * 2 * len(job.targets or job.sources)) + 1)
        if job.receiver:
            self._send(job, count, *job.receiver)
        else:
            self._write(job, count)

    def _write(self, job: Job, count: int) -> None:
        if self.copies_to_fail and not job.failure:
            self.copies_to_fail -= 1
            job.failure, count = "a simulated fault", count // 2
        for _ in range(count):
            job.targets.popleft()[...] = job.sources.popleft()
        if job.failure or not job.targets:
            self._end(job, is_complete=not (job.targets or job.is_spoilt))
        elif job.sources:
            self._go_on(job)

    def _send(self, job: Job, count: int, peer: "Workers", tag: int) -> None:
        if not peer._process.is_running and not job.failure:
            # The socket's buffer is full, and stays so until the receiver reads again.
            peer._process.after(0, partial(self._go_on, job))
            return
        if job.stream and job.stream.is_cut_off:
            if not job.failure:
                self._process.after(RETRANSMISSION_SECONDS, partial(self._work, job))
                return
        elif not job.failure:
            job.has_begun = True
            peer._arrive(tag, [job.sources.popleft() for _ in range(count)])
        elif job.has_begun and job.stream and job.stream.has_a_path:
            peer._arrive(tag, [np.zeros_like(piece) for piece in job.sources])  # pads the open frame
        if job.failure or not job.sources:
            self._end(job, is_complete=not job.sources)
        else:
            self._go_on(job)

    def _arrive(self, tag: int, sent: list[Piece]) -> None:
        """Frames for a job that has ended are discarded."""
        job = self.jobs.get(tag)
        if job is None or job.stream is None:
            return
        frames = [job.stream.carry(piece) for piece in sent]
        if job.stream.checks and _checksum(frames) != _checksum(sent):
            job.stream.break_path(CORRUPTED)
            job.is_spoilt = True  # the bytes still land, as they do before a real checksum is compared
        if not job.sources:
            self._go_on(job)
        job.sources += frames

    def _end(self, job: Job, *, is_complete: bool) -> None:
        job.has_ended = True
        ending = JobEnded(job.number, None if is_complete else job.failure)
        self._process.after(self._chance.job_lag(), partial(self._report, ending))

    def _report(self, ending: JobEnded) -> None:
        del self.jobs[ending.job]
        self._submit(ending)
