"""Where the caller's operations wait for their outcomes, and outcomes wait to be collected."""

import contextlib
import logging
import os
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import attrs

from fsmkv.entities.limits import MAX_OPEN_OPERATIONS, MAX_SECONDS, UNLINKS_PAST_THE_LIMIT
from fsmkv.entities.outcome import Kind, Outcome, Status, Verdict
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.runtime.statistics import Statistics
from fsmkv.transports import descriptors

log = logging.getLogger("fsmkv.runtime")

_BY_SOMEONES_CHOICE = (Status.CANCELLED, Status.DECLINED)


@attrs.define(eq=False)
class Slot:
    """The place of one operation's outcome."""

    number: int
    kind: Kind
    key: str
    caches: tuple[int, ...]
    outcome: Outcome | None = None
    collected: bool = False
    # Those who wait for this very outcome. While there are any, `poll` does not get it.
    claims: list[Callable[[], object]] = attrs.Factory(list)


class Inbox:
    def __init__(self) -> None:
        # Not a Condition, which takes its lock in Python: an interrupt there would leave it held for good.
        self.lock = threading.RLock()
        self._pollers: dict[Callable[[], object], int] = {}  # how to wake each, and how many it waits for
        self._open: dict[int, Slot] = {}
        self._fresh: OrderedDict[int, Slot] = OrderedDict()
        self._users: Counter[int] = Counter()  # for each open cache, the operations that use it
        self._statistics = Statistics()
        self._eventfd: int | None = None
        self._closed = False
        descriptors.on_fork(self, Inbox._close_eventfd)

    @property
    def open_caches(self) -> int:
        return len(self._users)

    @property
    def uncollected(self) -> int:
        return len(self._fresh)

    def add_cache(self, cache: int) -> None:
        with self.lock:
            self._users[cache] = 0

    def remove_cache(self, cache: int) -> bool:
        """False if it was closed already."""
        with self.lock:
            if self._users[cache]:
                raise Error(f"the cache is in use by {self._users[cache]:,} operation(s) with no outcome yet")
            return self._users.pop(cache, None) is not None

    def open(self, slot: Slot) -> None:
        with self.lock:
            if self._closed:
                raise Error("the engine is closed")
            if not all(cache in self._users for cache in slot.caches):
                raise Error("cache is closed")
            # An unlink may be the very call that makes room.
            limit = MAX_OPEN_OPERATIONS + (UNLINKS_PAST_THE_LIMIT if slot.kind == "unlink" else 0)
            if len(self._open) + len(self._fresh) >= limit:
                raise Error(
                    f"the limit of {MAX_OPEN_OPERATIONS:,} open operations is reached; "
                    f"{len(self._fresh):,} of them only wait for poll() to collect their outcomes"
                )
            self._open[slot.number] = slot
            for cache in slot.caches:
                self._users[cache] += 1

    def abandon(self, slot: Slot) -> None:
        """The operation did not start after all."""
        with self.lock:
            if slot.number in self._open:
                self._vacate(slot.number)

    def deliver(self, number: int, outcome: Outcome, peer_bytes: dict[str, int] | None = None) -> None:
        if not outcome.ok:
            level = logging.DEBUG if outcome.status in _BY_SOMEONES_CHOICE else logging.WARNING
            log.log(level, "%s: %s", outcome.status.name, outcome.reason)
        with self.lock:
            if number not in self._open:  # its call was interrupted, and never returned it
                return
            slot = self._vacate(number)
            slot.outcome = outcome
            self._statistics.add(outcome, peer_bytes)
            for wake in slot.claims:
                wake()
            if not slot.claims:
                self._add_fresh(slot)

    def poll(self, timeout: float | None, at_least: int, at_most: int | None) -> list[Outcome]:
        if timeout != 0:
            self._await_fresh(at_least, time.monotonic() + (MAX_SECONDS if timeout is None else timeout))
        with self.lock:
            count = len(self._fresh) if at_most is None else min(at_most, len(self._fresh))
            slots = [self._fresh.popitem(last=False)[1] for _ in range(count)]
            for slot in slots:
                slot.collected = True
            if slots:
                self._note_taken()
            return [slot.outcome for slot in slots if slot.outcome]

    def wait(self, slot: Slot, timeout: float | None) -> Outcome | None:
        arrival = _unreleased_lock()
        try:
            self.claim(slot, arrival.release)
            arrival.acquire(timeout=-1 if timeout is None else timeout)
        except BaseException:
            self.release(slot, arrival.release, collect=False)
            raise
        return self.release(slot, arrival.release, collect=True)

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
                if self._fresh.pop(slot.number, None):
                    self._note_taken()
            elif slot.outcome and not (slot.collected or slot.claims):
                self._add_fresh(slot)
            return slot.outcome

    def fileno(self) -> int:
        with self.lock:
            if self._closed:
                raise Error("the engine is closed")
            if self._eventfd is None:
                try:
                    self._eventfd = os.eventfd(int(bool(self._fresh)), os.EFD_CLOEXEC | os.EFD_NONBLOCK)
                except OSError as problem:
                    raise Error(f"fileno() needs a new descriptor: {problem.strerror}") from None
            return self._eventfd

    def summary(self) -> dict[str, Any]:
        with self.lock:
            return {"open": len(self._open), "uncollected": len(self._fresh)} | self._statistics.summary()

    def close(self, fault: str | None) -> None:
        """Only an engine that stopped on a fault has operations left, and they end here."""
        verdict = Verdict(Status.FAILED, fault) if fault else reasons.SHUT_DOWN
        with self.lock:
            self._closed = True
            for slot in list(self._open.values()):
                reason = reasons.sentence(slot.kind, slot.key, "", verdict)
                self.deliver(
                    slot.number, Outcome(key=slot.key, kind=slot.kind, status=verdict.status, reason=reason)
                )
            self._close_eventfd()
            self._wake_pollers()

    def _await_fresh(self, count: int, deadline: float) -> None:
        while (seconds_left := deadline - time.monotonic()) > 0:
            arrival = _unreleased_lock()
            try:
                with self.lock:
                    if len(self._fresh) >= count or self._closed:
                        return
                    self._pollers[arrival.release] = count
                arrival.acquire(timeout=seconds_left)
            finally:
                with self.lock:
                    self._pollers.pop(arrival.release, None)

    def _wake_pollers(self) -> None:
        for wake, count in list(self._pollers.items()):
            if len(self._fresh) >= count or self._closed:
                del self._pollers[wake]
                wake()

    def _vacate(self, number: int) -> Slot:
        slot = self._open.pop(number)
        for cache in slot.caches:
            self._users[cache] -= 1
        return slot

    def _add_fresh(self, slot: Slot) -> None:
        if not self._fresh and self._eventfd is not None:
            os.eventfd_write(self._eventfd, 1)
        self._fresh[slot.number] = slot
        self._wake_pollers()

    def _note_taken(self) -> None:
        if not self._fresh and self._eventfd is not None:
            with contextlib.suppress(BlockingIOError):  # the caller may have read it
                os.eventfd_read(self._eventfd)

    def _close_eventfd(self) -> None:
        eventfd, self._eventfd = self._eventfd, None
        if eventfd is not None:
            os.close(eventfd)


def _unreleased_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock
