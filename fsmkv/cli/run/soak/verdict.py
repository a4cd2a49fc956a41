"""The score of a run with faults: what was done to it, and which promises it broke."""

from collections import Counter

from fsmkv.cli.run.routing.router import Served
from fsmkv.cli.run.summary import Check

LEAST_OK_SHARE = 0.9


class BreachError(Exception):
    """The run stops at once, while its traces still show why."""


class Verdict:
    def __init__(self) -> None:
        self.breaches: dict[Check, str] = {}
        self.statuses: Counter[str] = Counter()
        self.calm_requests = 0

    def note(self, check: Check, breach: str) -> None:
        self.breaches.setdefault(check, breach)

    def judge(self, served: Served, *, is_calm: bool) -> None:
        """Raises `BreachError`."""
        number, failure = served.received.number, served.failure
        self.statuses[served.status] += 1
        self.calm_requests += is_calm
        if served.received.wrong:
            self.note(Check.BYTES, f"request {number}: {served.received.wrong}")
        elif failure and is_calm:
            self.note(Check.RECOVERY, f"request {number} failed with no fault about: {failure}")
        self.stop_if_breached()

    def judge_the_whole(self) -> None:
        ok, served = self.statuses["OK"], self.statuses.total()
        if ok < served * LEAST_OK_SHARE:
            self.note(Check.SUCCESS, f"only {ok:,} of {served:,} requests were OK")

    def stop_if_breached(self) -> None:
        if self.breaches:
            raise BreachError
