"""Where the caller's operations wait for their outcomes."""

import contextlib
import itertools
import logging
import os
import threading
import time
from _thread import LockType
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import attrs

from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.limits import MAX_OPEN_OPERATIONS, MAX_SECONDS, UNLINKS_PAST_THE_LIMIT
from fsmkv.entities.outcome import Kind, Outcome, Result, Status, topic
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.layout.footprint import Footprint
from fsmkv.runtime.holds import Hold, Holds, Owner
from fsmkv.runtime.stats import Statistics
from fsmkv.transports import descriptors

# How a caller waits for an outcome.


Arrival = LockType  # held until what is awaited has come


def awaited() -> Arrival:
    arrival = threading.Lock()
    arrival.acquire()
    return arrival


class Waiting:
    """The plain way. `Switchboard` has the caller work meanwhile."""

    def sleep(self, arrival: Arrival, timeout: float) -> None:
        arrival.acquire(timeout=timeout)

    def wake(self, arrival: Arrival) -> None:
        arrival.release()

    def glance(self) -> None:
        """For a caller that will not wait."""


# Outcomes that wait to be collected. An engine has one tray, and each of its groups another.


@attrs.define(eq=False)
class Completion:
    """The place of one operation's outcome."""

    number: int
    kind: Kind
    key: str
    caches: tuple[int, ...]
    group: str = ""
    is_asked: bool = True  # else the rest of the group made the call, and this rank has not
    holds: list[Hold] = attrs.Factory(list)
    has_begun: bool = False  # the core has taken the call, which therefore owes an outcome
    outcome: Outcome | None = None
    collected: bool = False
    # Those who wait for this very outcome. While there are any, `poll` does not get it.
    claims: list[Callable[[], object]] = attrs.Factory(list)
    place: int = attrs.Factory(lambda slot: slot.number, takes_self=True)  # in its tray
    arrival: int = 0
    owner: Owner = attrs.Factory(lambda slot: (slot.kind, slot.key), takes_self=True)  # of its holds


class CompletionQueue:
    """Its methods need the lock, except for `take_when`, which takes it."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock
        self._slots: OrderedDict[int, Completion] = OrderedDict()
        self._pollers: dict[Callable[[], object], int] = {}  # how to wake each, and how many it waits for
        self._eventfd: int | None = None
        self._closed = False
        descriptors.on_fork(self, CompletionQueue._close_eventfd)

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, slot: Completion) -> None:
        if not self._slots and self._eventfd is not None:
            os.eventfd_write(self._eventfd, 1)
        is_overtaken = bool(self._slots) and next(reversed(self._slots.values())).arrival > slot.arrival
        self._slots[slot.place] = slot
        if is_overtaken:  # while a waiter that has now given up had it
            self._slots = OrderedDict(sorted(self._slots.items(), key=lambda item: item[1].arrival))
        self._wake_pollers()

    def take(self, at_most: int | None) -> list[Completion]:
        count = len(self._slots) if at_most is None else min(at_most, len(self._slots))
        slots = [self._slots.popitem(last=False)[1] for _ in range(count)]
        for slot in slots:
            slot.collected = True
        if slots:
            self._note_taken()
        return slots

    def unasked(self) -> list[Completion]:
        return [slot for slot in self._slots.values() if not slot.is_asked]

    def remove(self, slot: Completion) -> None:
        if self._slots.pop(slot.place, None):
            self._note_taken()

    def replace(self, place: int, slot: Completion) -> None:
        """Put it where another waits in the order; or if that has gone, count it as collected."""
        slot.place, slot.collected = place, place not in self._slots
        if not slot.collected:
            slot.arrival, self._slots[place] = self._slots[place].arrival, slot

    def take_when(
        self, count: int, at_most: int | None, timeout: float | None, waiting: Waiting
    ) -> list[Completion]:
        """A poller that another has beaten to the outcomes goes on waiting."""
        deadline = time.monotonic() + (MAX_SECONDS if timeout is None else timeout)
        while True:
            with self._lock:
                if self._has(count) or (seconds_left := deadline - time.monotonic()) <= 0:
                    return self.take(at_most)
            self._sleep_until(count, seconds_left, waiting)

    def fileno(self) -> int:
        if self._closed:
            raise Error("the engine is closed")
        if self._eventfd is None:
            try:
                self._eventfd = os.eventfd(int(bool(self._slots)), os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            except OSError as problem:
                raise Error(f"fileno() needs a new descriptor: {problem.strerror}") from None
        return self._eventfd

    def close(self) -> None:
        self._closed = True
        self._close_eventfd()
        self._wake_pollers()

    def _has(self, count: int) -> bool:
        """That many, or all that it ever will."""
        return len(self._slots) >= count or self._closed

    def _sleep_until(self, count: int, timeout: float, waiting: Waiting) -> None:
        arrival = awaited()
        wake = partial(waiting.wake, arrival)
        try:
            with self._lock:
                if self._has(count):
                    return
                self._pollers[wake] = count
            waiting.sleep(arrival, timeout)
        finally:
            with self._lock:
                self._pollers.pop(wake, None)

    def _wake_pollers(self) -> None:
        for wake, count in list(self._pollers.items()):
            if self._has(count):
                del self._pollers[wake]
                wake()

    def _note_taken(self) -> None:
        if not self._slots and self._eventfd is not None:
            with contextlib.suppress(BlockingIOError):  # the caller may have read it
                os.eventfd_read(self._eventfd)

    def _close_eventfd(self) -> None:
        eventfd, self._eventfd = self._eventfd, None
        if eventfd is not None:
            os.close(eventfd)


log = logging.getLogger("fsmkv.runtime")

_BY_SOMEONES_CHOICE = (Status.CANCELLED, Status.DECLINED)


class Completions:
    def __init__(self) -> None:
        # Not a Condition, which takes its lock in Python: an interrupt there would leave it held for good.
        self.lock = threading.RLock()
        self.waiting = Waiting()
        self._open: dict[int, Completion] = {}
        self._trays: dict[str, CompletionQueue] = {}  # by group
        self._users: dict[int, int] = {}  # for each open cache, the operations that use it
        self._when_unused: dict[int, Callable[[], object]] = {}  # by cache
        self._holds = Holds()
        self._statistics = Statistics()
        self._arrivals = itertools.count()
        self._ending: Result | None = None  # once it is closed

    @property
    def open_caches(self) -> int:
        return len(self._users)

    @property
    def uncollected(self) -> int:
        return sum(map(len, self._trays.values()))

    def tray(self, group: str) -> CompletionQueue:
        with self.lock:
            if group not in self._trays:
                self._trays[group] = CompletionQueue(self.lock)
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

    def open(self, slot: Completion) -> None:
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

    def exchange(self, slot: Completion, old: list[Hold], new: list[Hold], *, check: bool = True) -> None:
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

    def begin(self, slot: Completion) -> None:
        """The core has taken the call, though the engine may have ended since."""
        slot.has_begun = True
        if self._ending:
            with self.lock:
                self._cut_short(slot, self._ending)

    def abandon(self, slot: Completion) -> None:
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
        outcome, number = announce.outcome, announce.operation or announce.request
        _log(outcome)
        with self.lock:
            if not announce.operation:
                self._open[number] = Completion(
                    number, outcome.kind, outcome.key, (), announce.group, is_asked=False
                )
            self._fill(number, outcome, announce.peer_bytes)

    def on_adopt(self, adopt: Adopt) -> None:
        with self.lock:
            if adopt.operation in self._open:
                slot = self._vacate(adopt.operation)
                slot.outcome = adopt.outcome
                self.tray(slot.group).replace(adopt.request, slot)
                for wake in slot.claims:
                    wake()

    def take(self, group: str, at_most: int | None) -> list[Completion]:
        with self.lock:
            return self.tray(group).take(at_most)

    def wait(self, slot: Completion, timeout: float | None) -> Outcome | None:
        arrival = awaited()
        wake = partial(self.waiting.wake, arrival)
        try:
            self.claim(slot, wake)
            self.waiting.sleep(arrival, MAX_SECONDS if timeout is None else timeout)
        except BaseException:
            self.release(slot, wake, collect=False)
            raise
        return self.release(slot, wake, collect=True)

    def claim(self, slot: Completion, wake: Callable[[], object]) -> None:
        """Have `wake` called when the outcome is there, which may be now. `release` must follow."""
        with self.lock:
            slot.claims.append(wake)
            if slot.outcome:
                wake()

    def release(self, slot: Completion, wake: Callable[[], object], *, collect: bool) -> Outcome | None:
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
            self._ending = Result(Status.FAILED, fault) if fault else reasons.SHUT_DOWN
            for slot in [slot for slot in self._open.values() if slot.has_begun]:
                self._cut_short(slot, self._ending)
            for tray in self._trays.values():
                tray.close()

    def _cut_short(self, slot: Completion, result: Result) -> None:
        if slot.number not in self._open:
            return
        for early in self.tray(slot.group).unasked() if slot.group else ():
            if early.outcome and topic(early.kind, early.key) == topic(slot.kind, slot.key):  # type: ignore[arg-type]
                self.on_adopt(Adopt(early.number, slot.number, early.outcome))  # as the core was about to
                return
        reason = reasons.sentence(slot.kind, slot.key, "", result)
        outcome = Outcome(key=slot.key, kind=slot.kind, status=result.status, reason=reason)
        _log(outcome)
        self._fill(slot.number, outcome, {})

    def _vacate(self, number: int) -> Completion:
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
