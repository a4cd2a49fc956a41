"""Where the caller's operations wait for their outcomes."""

import itertools
import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.limits import MAX_OPEN_OPERATIONS, MAX_SECONDS, UNLINKS_PAST_THE_LIMIT
from fsmkv.entities.outcome import Outcome, Status, Verdict
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.handlers.groups.seats import topic
from fsmkv.layout.footprint import Footprint
from fsmkv.runtime.outcomes.holds import Hold, Holds
from fsmkv.runtime.outcomes.statistics import Statistics
from fsmkv.runtime.outcomes.tray import Slot, Tray
from fsmkv.runtime.outcomes.waiting import Waiting, awaited

log = logging.getLogger("fsmkv.runtime")

_BY_SOMEONES_CHOICE = (Status.CANCELLED, Status.DECLINED)


class Inbox:
    def __init__(self) -> None:
        # Not a Condition, which takes its lock in Python: an interrupt there would leave it held for good.
        self.lock = threading.RLock()
        self.waiting = Waiting()
        self._open: dict[int, Slot] = {}
        self._trays: dict[str, Tray] = {}  # by group
        self._users: dict[int, int] = {}  # for each open cache, the operations that use it
        self._when_unused: dict[int, Callable[[], object]] = {}  # by cache
        self._holds = Holds()
        self._statistics = Statistics()
        self._arrivals = itertools.count()
        self._ending: Verdict | None = None  # once it is closed

    @property
    def open_caches(self) -> int:
        return len(self._users)

    @property
    def uncollected(self) -> int:
        return sum(map(len, self._trays.values()))

    def tray(self, group: str) -> Tray:
        with self.lock:
            if group not in self._trays:
                self._trays[group] = Tray(self.lock)
                if self._ending:
                    self._trays[group].close()
            return self._trays[group]

    def add_cache(self, cache: int, footprint: Footprint) -> None:
        with self.lock:
            self._users[cache] = 0
            self._holds.add_cache(footprint)

    def remove_cache(self, cache: int) -> bool:
        """False if it was closed already."""
        with self.lock:
            if self._users.get(cache):
                raise Error(f"the cache is in use by {self._users[cache]:,} operation(s) with no outcome yet")
            return self._users.pop(cache, None) is not None

    def when_unused(self, cache: int, action: Callable[[], object]) -> None:
        with self.lock:
            if self._users.get(cache):
                self._when_unused[cache] = action
            else:
                action()

    def open(self, slot: Slot) -> None:
        with self.lock:
            if self._ending:
                raise Error("the engine is closed")
            for cache in slot.caches:
                if cache not in self._users:
                    raise Error("cache is closed")
            # An unlink may be the very call that makes room.
            limit = MAX_OPEN_OPERATIONS + (UNLINKS_PAST_THE_LIMIT if slot.kind == "unlink" else 0)
            if len(self._open) + self.uncollected >= limit:
                raise Error(
                    f"the limit of {MAX_OPEN_OPERATIONS:,} open operations is reached; "
                    f"{self.uncollected:,} of them only wait for poll() to collect their outcomes"
                )
            self._open[slot.number] = slot
            for cache in slot.caches:
                self._users[cache] += 1
            self._holds.take(slot.holds)

    def exchange(self, slot: Slot, old: list[Hold], new: list[Hold], *, check: bool = True) -> None:
        """Have an open operation hold something else, or raise and leave it as it was."""
        with self.lock:
            if slot.number not in self._open:
                return
            self._holds.release(old)
            slot.holds += new
            try:
                self._holds.take(new, check=check)
            except BaseException:
                old, new = new, old
                self._holds.take(new, check=False)
                raise
            finally:
                if gone := set(old):
                    slot.holds = [hold for hold in slot.holds if hold not in gone]

    def begin(self, slot: Slot) -> None:
        """The core has taken the call, though the engine may have ended since."""
        slot.has_begun = True
        if self._ending:
            with self.lock:
                self._cut_short(slot, self._ending)

    def abandon(self, slot: Slot) -> None:
        """The operation did not start after all."""
        with self.lock:
            if slot.number in self._open:
                self._vacate(slot.number)

    def on_report(self, report: Report) -> None:
        slot = self._open.get(report.operation)
        if slot and not slot.group:
            _log(report.outcome)
            with self.lock:
                self._fill(report.operation, report.outcome, report.peer_bytes)

    def on_announce(self, announce: Announce) -> None:
        outcome, number = announce.outcome, announce.operation or announce.ballot
        _log(outcome)
        with self.lock:
            if not announce.operation:
                self._open[number] = Slot(
                    number, outcome.kind, outcome.key, (), announce.group, is_asked=False
                )
            self._fill(number, outcome, announce.peer_bytes)

    def on_adopt(self, adopt: Adopt) -> None:
        with self.lock:
            if adopt.operation in self._open:
                slot = self._vacate(adopt.operation)
                slot.outcome = adopt.outcome
                self.tray(slot.group).replace(adopt.ballot, slot)
                for wake in slot.claims:
                    wake()

    def take(self, group: str, at_most: int | None) -> list[Slot]:
        with self.lock:
            return self.tray(group).take(at_most)

    def wait(self, slot: Slot, timeout: float | None) -> Outcome | None:
        arrival = awaited()
        wake = partial(self.waiting.wake, arrival)
        try:
            self.claim(slot, wake)
            self.waiting.sleep(arrival, MAX_SECONDS if timeout is None else timeout)
        except BaseException:
            self.release(slot, wake, collect=False)
            raise
        return self.release(slot, wake, collect=True)

    def claim(self, slot: Slot, wake: Callable[[], object]) -> None:
        """Have `wake` called when the outcome is there, which may be now. `release` must follow."""
        with self.lock:
            slot.claims.append(wake)
            if slot.outcome:
                wake()

    def release(self, slot: Slot, wake: Callable[[], object], *, collect: bool) -> Outcome | None:
        """A waiter that gives up, or is cancelled, leaves the outcome to `poll`."""
        with self.lock:
            slot.claims = [claim for claim in slot.claims if claim != wake]
            if slot.outcome and collect:
                slot.collected = True
                self.tray(slot.group).remove(slot)
            elif slot.outcome and not (slot.collected or slot.claims):
                self.tray(slot.group).add(slot)
            return slot.outcome

    def fileno(self, group: str) -> int:
        with self.lock:
            return self.tray(group).fileno()

    def summary(self) -> dict[str, Any]:
        with self.lock:
            return {"open": len(self._open), "uncollected": self.uncollected} | self._statistics.summary()

    def close(self, fault: str | None) -> None:
        """Only an engine that stopped on a fault has operations left, and they end here.

        A call that is still on its way to the core will raise instead.
        """
        with self.lock:
            self._ending = Verdict(Status.FAILED, fault) if fault else reasons.SHUT_DOWN
            for slot in [slot for slot in self._open.values() if slot.has_begun]:
                self._cut_short(slot, self._ending)
            for tray in self._trays.values():
                tray.close()

    def _cut_short(self, slot: Slot, verdict: Verdict) -> None:
        if slot.number not in self._open:
            return
        for early in self.tray(slot.group).unasked() if slot.group else ():
            if early.outcome and topic(early.kind, early.key) == topic(slot.kind, slot.key):  # type: ignore[arg-type]
                self.on_adopt(Adopt(early.number, slot.number, early.outcome))  # as the core was about to
                return
        reason = reasons.sentence(slot.kind, slot.key, "", verdict)
        outcome = Outcome(key=slot.key, kind=slot.kind, status=verdict.status, reason=reason)
        _log(outcome)
        self._fill(slot.number, outcome, {})

    def _vacate(self, number: int) -> Slot:
        slot = self._open.pop(number)
        for cache in slot.caches:
            self._users[cache] -= 1
            if cache in self._when_unused and not self._users[cache]:
                self._when_unused.pop(cache)()
        self._holds.release(slot.holds)
        slot.holds = []
        return slot

    def _fill(self, number: int, outcome: Outcome, peer_bytes: dict[str, int]) -> None:
        if number not in self._open:  # its call was interrupted, and never returned it
            return
        slot = self._vacate(number)
        slot.outcome, slot.arrival = outcome, next(self._arrivals)
        self._statistics.add(outcome, peer_bytes)
        for wake in slot.claims:
            wake()
        if not slot.claims:
            self.tray(slot.group).add(slot)


def _log(outcome: Outcome) -> None:
    if not outcome.ok:
        level = logging.DEBUG if outcome.status in _BY_SOMEONES_CHOICE else logging.WARNING
        log.log(level, "%s: %s", outcome.status.name, outcome.reason)
