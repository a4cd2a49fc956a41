"""The operations that are open, and the outcomes that wait to be collected."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.outcome import ROLES, Kind, Outcome, Result, Status
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.native import OutcomeCell, OutcomeQueue
from fsmkv.runtime.holds import Reach
from fsmkv.runtime.stats import Statistics
from fsmkv.transports import descriptors

_BY_SOMEONES_CHOICE = Status.CANCELLED, Status.DECLINED

log = logging.getLogger("fsmkv.runtime")


class Completion:
    """One operation, and the `cell` in which its outcome arrives."""

    __slots__ = ("called_at", "cell", "group", "key", "kind", "number", "reaches", "readies", "topic")

    def __init__(self, number: int, kind: Kind, key: str, group: str, reaches: Sequence[Reach] = ()) -> None:
        self.number, self.kind, self.key, self.group = number, kind, key, group
        self.topic = ROLES.get(kind, kind), key  # The core takes one operation at a time on it.
        self.reaches = reaches  # as far as the core has heard
        self.called_at, self.readies = 0.0, 0
        self.cell = OutcomeCell()


class Completions:
    """It is the driver's. Callers use only `queues`, and `count_uncollected`.

    The number of each operation that ends goes into `ended`, before any caller can see the outcome. A poll
    that collects a group's outcome for a request that this rank never made calls `on_polled` with its number.
    """

    def __init__(self, ended: deque[int], on_polled: Callable[[int], object]) -> None:
        self.queues = {"": OutcomeQueue()}  # by group
        self.caches: set[int] = set()  # those that are open
        self._ended, self._on_polled = ended, on_polled
        self._open: dict[int, Completion] = {}
        self._unasked: dict[int, Completion] = {}  # by request
        self._users: dict[int, int] = {}  # for each cache, the operations that use it
        self._when_unused: dict[int, Callable[[], object]] = {}  # by cache
        self._statistics = Statistics()
        descriptors.on_fork(self, Completions._close_queues)

    def count_uncollected(self) -> int:
        return sum(map(len, self.queues.values()))

    def summary(self) -> dict[str, Any]:
        return {"open": len(self._open), "uncollected": self.count_uncollected()} | self._statistics.summary()

    def add_queue(self, group: str) -> OutcomeQueue:
        if group not in self.queues:
            self.queues[group] = OutcomeQueue()
        return self.queues[group]

    def remove_cache(self, cache: int) -> bool:
        """False if it was closed already."""
        if users := self._users.get(cache):
            raise Error(f"the cache is in use by {users:,} operation(s) with no outcome yet")
        was_open = cache in self.caches
        self.caches.discard(cache)
        self._users.pop(cache, None)
        return was_open

    def when_unused(self, cache: int, action: Callable[[], object]) -> None:
        if self._users.get(cache):
            self._when_unused[cache] = action
        else:
            action()

    def open(self, completion: Completion) -> bool:
        """Says whether its caches are all open."""
        self._open[completion.number] = completion
        users, are_open = self._users, True
        for reach in completion.reaches:
            cache = reach.extent.cache.id
            users[cache] = users.get(cache, 0) + 1
            are_open &= cache in self.caches
        return are_open

    def open_operations(self) -> list[Completion]:
        return list(self._open.values())

    def forget(self, completion: Completion) -> None:
        """The operation is no longer open."""
        del self._open[completion.number]
        self._ended.append(completion.number)
        for reach in completion.reaches:
            cache = reach.extent.cache.id
            self._users[cache] -= 1
            if cache in self._when_unused and not self._users[cache]:
                self._when_unused.pop(cache)()

    def forget_unasked(self, request: int) -> None:
        self._unasked.pop(request, None)

    def on_report(self, report: Report) -> None:
        completion = self._open.get(report.operation)
        if completion and not completion.group:
            self.forget(completion)
            self._deliver(completion, report.outcome, report.peer_bytes)

    def on_announce(self, announce: Announce) -> None:
        outcome = announce.outcome
        if announce.operation:
            self.forget(completion := self._open[announce.operation])
        else:
            completion = Completion(announce.request, outcome.kind, outcome.key, announce.group)
            completion.cell.when_polled = partial(self._on_polled, announce.request)
            self._unasked[announce.request] = completion
            self.add_queue(announce.group)
        self._deliver(completion, outcome, announce.peer_bytes)

    def on_adopt(self, adopt: Adopt) -> None:
        """The operation takes the earlier outcome's place in the queue, or counts as collected with it."""
        self.forget(completion := self._open[adopt.operation])
        earlier = self._unasked.pop(adopt.request).cell if adopt.request in self._unasked else OutcomeCell()
        for wake in self.queues[completion.group].replace(earlier, completion.cell, adopt.outcome):
            wake()

    def cut_short(self, completion: Completion, result: Result) -> None:
        """End an operation that the core will not."""
        for request, earlier in self._unasked.items():
            if (earlier.group, earlier.topic) == (
                completion.group,
                completion.topic,
            ) and earlier.cell.outcome:
                self.on_adopt(Adopt(request, completion.number, earlier.cell.outcome))  # as the core would
                return
        kind, key = completion.kind, completion.key
        outcome = Outcome(
            key=key, kind=kind, status=result.status, reason=reasons.sentence(kind, key, "", result)
        )
        self.forget(completion)
        self._deliver(completion, outcome, {})

    @staticmethod
    def ending(fault: str | None) -> Result:
        """That of an operation which is open when its engine ends."""
        return Result(Status.FAILED, fault) if fault else reasons.SHUT_DOWN

    def close(self, fault: str | None) -> None:
        """Only an engine that stopped on a fault has operations left, and they end here."""
        for completion in self.open_operations():
            self.cut_short(completion, self.ending(fault))
        for completion in self._unasked.values():
            completion.cell.when_polled = None  # It leads back here, by a way that the collector cannot see.
        self._statistics.summary()  # Callers will read them from now on, so nothing may be left to count.
        self._close_queues()

    def _deliver(self, completion: Completion, outcome: Outcome, peer_bytes: dict[str, int]) -> None:
        if outcome.status is not Status.OK:
            level = logging.DEBUG if outcome.status in _BY_SOMEONES_CHOICE else logging.WARNING
            log.log(level, "%s: %s", outcome.status.name, outcome.reason)
        self._statistics.add(outcome, peer_bytes)
        for wake in self.queues[completion.group].put(completion.cell, outcome):
            wake()

    def _close_queues(self) -> None:
        for queue in self.queues.values():
            queue.close()
