"""A job that is carried out in parts, and reported once none of them can touch its memory."""

from __future__ import annotations

import errno
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fsmkv.jobs import Failure

if TYPE_CHECKING:
    from fsmkv.transports.copy_engine import CopyEngine

Start = Callable[[int], object]  # starts some work under this number


class CompositeJob:
    """Made on any thread, and then used on the progress thread."""

    def __init__(self, host: CopyEngine, number: int) -> None:
        self.number = number
        self.failure: Failure = 0
        self.has_all_parts = False
        self.is_reported = False
        self._host = host
        self._parts: set[int] = set()
        host.jobs.begin(number, partial(host.jobs.call_soon, partial(self.halt, errno.ECANCELED)))

    def add(self, start: Start, then: Callable[[], object] | None = None) -> None:
        """`then` runs when the part has ended, well or not, and may add another."""
        part = self._host.jobs.new_part(lambda failure: self.on_part_ended(part, then, failure))
        self._parts.add(part)
        start(part)

    def halt(self, failure: Failure) -> None:
        self._fail(failure)
        self._report_if_done()

    def on_part_ended(self, part: int, then: Callable[[], object] | None, failure: Failure) -> None:
        self._parts.remove(part)
        self._fail(failure)
        if then:
            then()
        self._report_if_done()

    def stop_part(self, part: int) -> None:
        self._host.jobs.stop(part)

    def _fail(self, failure: Failure) -> None:
        if failure and not self.failure:
            self.failure = failure
            for part in self._parts:
                self.stop_part(part)

    def _report_if_done(self) -> None:
        if (self.failure or self.has_all_parts) and not (self._parts or self.is_reported):
            self.is_reported = True
            self._host.jobs.report(self.number, self.failure)


def run_together(host: CopyEngine, number: int, starts: list[Start]) -> None:
    if len(starts) == 1:
        starts[0](number)
        return
    whole = CompositeJob(host, number)

    def begin() -> None:
        for start in starts:
            whole.add(start)
        whole.has_all_parts = True

    host.jobs.call_soon(begin)
