"""Keeps the books on one set of workers: what each job was asked to do, and whether it did just that."""

import select
import time

import attrs

from support.contents import PATIENCE

REFUSALS = (ValueError, TypeError, OverflowError)


@attrs.define
class Job:
    sources: list
    targets: list
    expected: bytes | None = None  # what the targets hold if it succeeds, where that can be known
    ends_alone: bool = True
    may_fail: bool = False


class Jobs:
    def __init__(self, workers):
        self.workers = workers
        self.running = {}
        self.stream_numbers = set()
        self._erased = []

    def start(self, number, job, call, *, spoiled):
        """Whether the extension took the job. It must take a sound one, and no plan that leaves its pool."""
        try:
            call()
        except REFUSALS:
            if not spoiled:
                raise
            return False
        assert number not in self.running, "a number was given to two jobs"
        assert all(side.is_inside_its_pool() for side in job.sources + job.targets)
        self.running[number] = job
        return True

    def stop(self, number):
        self.workers.stop(number)
        if job := self.running.get(number):
            job.ends_alone = job.may_fail = True

    def collect(self):
        for number, error in self.workers.finished():
            if number in self.stream_numbers:
                assert error, "a stream broke without a cause"
                self.stream_numbers.remove(number)
            else:
                self._check(self.running.pop(number), error)

    def settle(self):
        """Wait for every job that needs nothing more from this thread."""
        deadline = time.monotonic() + PATIENCE
        poller = select.poll()
        poller.register(self.workers.fileno(), select.POLLIN)
        while any(job.ends_alone for job in self.running.values()):
            assert poller.poll(max(0, deadline - time.monotonic()) * 1000), "a job was never reported"
            self.collect()

    def require_no_late_writes(self):
        assert all(side.is_blank() for side in self._erased), "a job wrote after it was reported"

    def _check(self, job, error):
        assert job.may_fail or not error, f"a sound job failed with errno {error}"
        if not error and job.expected is not None and all(s.visits_nothing_twice() for s in job.targets):
            assert b"".join(side.read() for side in job.targets) == job.expected, "the wrong bytes arrived"
        for side in job.targets:
            side.erase()
            assert side.is_blank(), "a job wrote outside its plan"
        # The sources are freed here, so ASan reports a late read.
        self._erased += job.targets
