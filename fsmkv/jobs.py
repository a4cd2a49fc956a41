"""Jobs, and how they end. Each is reported once, when nothing will touch its memory again."""

import errno
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

Failure = int | str  # an errno, 0 for none, or the reason for a fault on this host
Done = Callable[[Failure], object]  # hears how some work ended

_FIRST_PART = 1 << 62  # beyond the numbers of the engine's jobs and links
_UNREACHABLE = "a cache's memory could not be read or written, as when registered memory is freed"
_EXPLANATIONS = {
    errno.EAGAIN: "the system refused a new thread",  # a socket's is never reported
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

    def close(self) -> None:
        for unfinished in self._stops, self._calls, self._listeners:
            unfinished.clear()

    def _take_reports(self) -> Iterator[tuple[int, Failure]]:
        while self._reports:
            yield self._reports.popleft()
