"""Jobs, and how they end. Each is reported once, when nothing will touch its memory again.

Most jobs are one piece of work for the C threads or a GPU, and `JobQueue` only passes their reports on. The
rest are made of parts (`CompositeJob`), often because their bytes cross in chunks (`SlotPipeline`).
"""

import enum
import errno
import itertools
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from fsmkv.errors import Error

Failure = int | str  # an errno, 0 for none, or the reason for a fault on this host
Done = Callable[[Failure], object]  # hears how some work ended
Start = Callable[[int], object]  # starts some work, which is reported under this number
Slot = TypeVar("Slot")

_FIRST_PART = 1 << 62  # beyond the numbers of the engine's jobs and links
_UNREACHABLE = "a cache's memory could not be read or written, as when registered memory is freed"
_EXPLANATIONS = {
    errno.EAGAIN: "the system refused a new thread",  # a socket's is never reported
    errno.EMFILE: "too many open files: this process has run out of descriptors (ulimit -n)",
    errno.EBADMSG: "bytes were corrupted in transit, and failed their checksum",
}


def explain(failure: Failure) -> str:
    return failure if isinstance(failure, str) else _EXPLANATIONS.get(failure) or os.strerror(failure).lower()


class Runner(Protocol):
    """Threads or a device. It makes the queue's eventfd readable when some of its work has ended."""

    def stop(self, job: int, /) -> None:
        """It ignores a number that is not its own."""

    def finished(self) -> Sequence[tuple[int, Failure]]: ...


class JobQueue:
    """One engine's completion queue: jobs that have ended, events that have passed, links that have broken.

    All three go by number. Any thread may call it, but only one at a time calls `finished`.
    """

    def __init__(self, fileno: Callable[[], int]) -> None:
        self.fileno = fileno  # of an eventfd, which is readable while `finished` has something to say
        self.runners: list[Runner] = []
        self._stops: dict[int, Callable[[], object]] = {}
        self._reports: deque[tuple[int, Failure]] = deque()
        self._calls: deque[Callable[[], object]] = deque()
        self._listeners: dict[int, Done] = {}
        self._next_part = itertools.count(_FIRST_PART, 2).__next__

    def begin(self, job: int, stop: Callable[[], object]) -> None:
        """For a job that no runner has. `stop` must not block, and must lead to `report`."""
        self._stops[job] = stop

    def hand_over(self, job: int) -> bool:
        """Undo `begin`, so that a runner may have the job. False if it has been stopped."""
        return self._stops.pop(job, None) is not None

    def report(self, number: int, failure: Failure = 0) -> None:
        """Such a job will touch no more memory, or the link of that number has broken."""
        self._stops.pop(number, None)
        self._reports.append((number, failure))
        os.eventfd_write(self.fileno(), 1)

    def stop(self, job: int) -> None:
        if stop := self._stops.pop(job, None):
            stop()
        else:
            for runner in self.runners:
                runner.stop(job)

    def new_part(self, done: Done) -> int:
        """A number for some work whose end `finished` tells to `done`, and not to its caller."""
        self.intercept(part := self._next_part(), done)
        return part

    def intercept(self, number: int, done: Done) -> None:
        """The same, for the next report of a given number."""
        self._listeners[number] = done

    def call_soon(self, call: Callable[[], object]) -> None:
        """Have `finished` make this call."""
        self._calls.append(call)
        os.eventfd_write(self.fileno(), 1)

    def finished(self) -> list[tuple[int, Failure]]:
        ended: list[tuple[int, Failure]] = []
        for runner in self.runners:
            ended += runner.finished()
        while self._calls:
            self._calls.popleft()()
        news: list[tuple[int, Failure]] = []
        for number, code in itertools.chain(ended, self._take_reports()):
            failure = _UNREACHABLE if code == errno.EFAULT else code  # no link is at fault
            if done := self._listeners.pop(number, None):
                done(failure)
            else:
                news.append((number, failure))
        return news

    def run_together(self, job: int, starts: Sequence[Start]) -> None:
        """Report the job when all of these have ended."""
        if len(starts) == 1:
            starts[0](job)
            return
        composite = CompositeJob(self, job)

        def start_all() -> None:
            for start in starts:
                composite.start_part(start)
            composite.seal()

        self.call_soon(start_all)

    def close(self) -> None:
        for unfinished in self._stops, self._calls, self._listeners:
            unfinished.clear()

    def _take_reports(self) -> Iterator[tuple[int, Failure]]:
        while self._reports:
            yield self._reports.popleft()


class JobState(enum.Enum):
    STARTING = enum.auto()  # some of its work has not begun
    RUNNING = enum.auto()  # it ends with its last part
    STOPPING = enum.auto()  # it has failed, and waits for its parts to leave its memory
    REPORTED = enum.auto()


_NEXT_STATES = {
    JobState.STARTING: (JobState.RUNNING, JobState.STOPPING),
    JobState.RUNNING: (JobState.STOPPING, JobState.REPORTED),
    JobState.STOPPING: (JobState.REPORTED,),
    JobState.REPORTED: (),
}


class CompositeJob:
    """A job that is carried out in parts. If one fails, the others are stopped.

    It is made on any thread, and then used on the one that calls `JobQueue.finished`.
    """

    def __init__(
        self, queue: JobQueue, number: int, on_report: Callable[[int], object] | None = None
    ) -> None:
        self.number = number
        self.state = JobState.STARTING
        self.failure: Failure = 0
        self._queue = queue
        self._on_report = on_report
        self._parts: dict[object, Callable[[], object] | None] = {}  # and how each is stopped
        queue.begin(number, partial(queue.call_soon, partial(self.halt, errno.ECANCELED)))

    def start_part(self, start: Start, then: Done | None = None) -> None:
        """`then` runs when the part has ended, well or not, and may start another."""

        def on_end(failure: Failure) -> None:
            self.halt(failure)
            if then:
                then(failure)
            self.leave(part)

        part = self._queue.new_part(on_end)
        self.enter(part, partial(self._queue.stop, part))
        start(part)

    def enter(self, part: object, stop: Callable[[], object] | None = None) -> None:
        """Some work may touch the job's memory until it `leave`s. With no `stop`, it is waited for."""
        self._parts[part] = stop

    def leave(self, part: object, failure: Failure = 0) -> None:
        del self._parts[part]
        self.halt(failure)
        self._report_if_done()

    def seal(self) -> None:
        """All of its work has begun. From now on, only a part that is running may add another."""
        if self.state is JobState.STARTING:
            self._become(JobState.RUNNING)
            self._report_if_done()

    def halt(self, failure: Failure) -> None:
        """The first failure is the one that is reported."""
        if failure and self.state in (JobState.STARTING, JobState.RUNNING):
            self._become(JobState.STOPPING)
            self.failure = failure
            for stop in filter(None, self._parts.values()):
                stop()
            self._report_if_done()

    def _report_if_done(self) -> None:
        if self.state in (JobState.RUNNING, JobState.STOPPING) and not self._parts:
            self._become(JobState.REPORTED)
            if self._on_report:
                self._on_report(self.number)
            self._queue.report(self.number, self.failure)

    def _become(self, state: JobState) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise RuntimeError(f"job {self.number} cannot go from {self.state.name} to {state.name}")
        self.state = state


class Chunk(NamedTuple, Generic[Slot]):
    """Consecutive bytes of a job, and the slot that they pass through."""

    slot: Slot
    offset: int
    length: int


class ChunkedJob(CompositeJob, ABC, Generic[Slot]):
    """A job for a `SlotPipeline`."""

    nbytes: int
    chunk_bytes: int
    claimed = 0  # how many bytes have been given a slot
    on_device = False  # whether it would rather have slots on its GPU
    # Chunks that fill at once share the threads. So while none drains, one that fills alone leaves sooner.
    starts_alone = False

    @abstractmethod
    def fill(self, chunk: Chunk[Slot], part: int) -> None:
        """Start copying the chunk into its slot, as work of that number."""

    @abstractmethod
    def drain(self, chunk: Chunk[Slot], release: Callable[[], object]) -> None:
        """Start passing the chunk on, and call `release` when its slot may be used again."""


class SlotSource(Protocol[Slot]):
    def take(self, held: int, retry: Callable[[], object], *, on_device: bool) -> Slot | None:
        """A slot for one who holds some already, or else a call of `retry` later. It may raise `Error`."""

    def give_back(self, slot: Slot) -> None: ...


class SlotPipeline(Generic[Slot]):
    """Carries jobs through a few slots, so that one chunk fills while another drains.

    Its jobs take turns, a chunk at a time. Each link has its own, so a stalled peer holds up no other.
    """

    def __init__(self, slots: SlotSource[Slot], max_slots: int) -> None:
        self._slots, self._max_slots = slots, max_slots
        self._held = self._draining = 0
        self._queue: deque[ChunkedJob[Slot]] = deque()

    def add(self, job: ChunkedJob[Slot]) -> None:
        self._queue.append(job)
        self._advance()

    def _advance(self) -> None:
        while self._queue and self._held < self._max_slots:
            job = self._queue[0]
            if job.failure:
                self._queue.popleft()
                continue
            if job.starts_alone and self._held and not self._draining:
                return
            try:
                slot = self._slots.take(self._held, self._advance, on_device=job.on_device)
            except Error as problem:
                job.halt(str(problem))
                continue
            if slot is None:
                return
            self._fill(self._queue.popleft(), slot)

    def _fill(self, job: ChunkedJob[Slot], slot: Slot) -> None:
        chunk = Chunk(slot, job.claimed, min(job.chunk_bytes, job.nbytes - job.claimed))
        self._held += 1
        job.claimed += chunk.length
        job.start_part(partial(job.fill, chunk), lambda _: self._on_filled(job, chunk))
        if job.claimed < job.nbytes:
            self._queue.append(job)
        else:
            job.seal()

    def _on_filled(self, job: ChunkedJob[Slot], chunk: Chunk[Slot]) -> None:
        if job.failure:
            self._release(chunk.slot)
        else:
            self._draining += 1
            job.drain(chunk, partial(self._on_drained, chunk.slot))
            self._advance()

    def _on_drained(self, slot: Slot) -> None:
        self._draining -= 1
        self._release(slot)

    def _release(self, slot: Slot) -> None:
        self._held -= 1
        self._slots.give_back(slot)
        self._advance()
