"""A path's jobs. Each is reported once, when nothing will touch its blocks again."""

from collections.abc import Sequence

import attrs

from fsmkv.jobs import Failure
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.copy_engine import CopyEngine


@attrs.define(eq=False)
class Job:
    number: int
    walks: Sequence[CopyPlan]
    tag: int | None = None  # only a send has one
    nbytes: int = 0
    on_device: bool = False  # whether it is staged there while there is room
    claimed: int = 0
    moved: int = 0
    error: Failure = 0
    busy: dict[object, int | None] = attrs.field(factory=dict)  # who is in its blocks, and the copy's number


class Jobs:
    def __init__(self, host: CopyEngine) -> None:
        self.running: dict[int, Job] = {}
        self._host = host

    def add(self, job: Job) -> None:
        job.nbytes = sum(map(self._host.memory.nbytes, job.walks))
        self.running[job.number] = job

    def leave(self, job: Job, user: object, moved: int, error: Failure) -> None:
        del job.busy[user]
        job.moved += moved
        if error:
            self.halt(job.number, error)
        self._report_if_done(job)

    def halt(self, number: int, error: Failure) -> None:
        if (job := self.running.get(number)) and not job.error:
            job.error = error
            for copy in filter(None, job.busy.values()):
                self._host.jobs.stop(copy)
            self._report_if_done(job)

    def halt_all(self, error: int) -> None:
        for number in list(self.running):
            self.halt(number, error)

    def _report_if_done(self, job: Job) -> None:
        if not job.busy and (job.error or job.moved >= job.nbytes) and job.number in self.running:
            del self.running[job.number]
            self._host.jobs.report(job.number, job.error)
