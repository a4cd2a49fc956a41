"""Outcomes that wait to be collected. An engine has one tray, and each of its groups another."""

import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import attrs

from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.entities.outcome import Kind, Outcome
from fsmkv.errors import Error
from fsmkv.runtime.outcomes.holds import Hold, Owner
from fsmkv.runtime.outcomes.waiting import Waiting, awaited
from fsmkv.transports import descriptors


@attrs.define(eq=False)
class Slot:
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


class Tray:
    """Its methods need the lock, except for `take_when`, which takes it."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock
        self._slots: OrderedDict[int, Slot] = OrderedDict()
        self._pollers: dict[Callable[[], object], int] = {}  # how to wake each, and how many it waits for
        self._eventfd: int | None = None
        self._closed = False
        descriptors.on_fork(self, Tray._close_eventfd)

    def __len__(self) -> int:
        return len(self._slots)

    def add(self, slot: Slot) -> None:
        if not self._slots and self._eventfd is not None:
            os.eventfd_write(self._eventfd, 1)
        is_overtaken = bool(self._slots) and next(reversed(self._slots.values())).arrival > slot.arrival
        self._slots[slot.place] = slot
        if is_overtaken:  # while a waiter that has now given up had it
            self._slots = OrderedDict(sorted(self._slots.items(), key=lambda item: item[1].arrival))
        self._wake_pollers()

    def take(self, at_most: int | None) -> list[Slot]:
        count = len(self._slots) if at_most is None else min(at_most, len(self._slots))
        slots = [self._slots.popitem(last=False)[1] for _ in range(count)]
        for slot in slots:
            slot.collected = True
        if slots:
            self._note_taken()
        return slots

    def unasked(self) -> list[Slot]:
        return [slot for slot in self._slots.values() if not slot.is_asked]

    def remove(self, slot: Slot) -> None:
        if self._slots.pop(slot.place, None):
            self._note_taken()

    def replace(self, place: int, slot: Slot) -> None:
        """Put it where another waits in the order; or if that has gone, count it as collected."""
        slot.place, slot.collected = place, place not in self._slots
        if not slot.collected:
            slot.arrival, self._slots[place] = self._slots[place].arrival, slot

    def take_when(
        self, count: int, at_most: int | None, timeout: float | None, waiting: Waiting
    ) -> list[Slot]:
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
