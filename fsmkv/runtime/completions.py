"""The operations that are open, and the outcomes that wait to be collected."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.limits import MAX_OPEN_CACHES, MAX_OPEN_OPERATIONS, UNLINKS_PAST_THE_LIMIT
from fsmkv.entities.outcome import Kind, Outcome, Result, Status
from fsmkv.entities.records import Operation
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.layout.footprint import AddressMap, Footprint
from fsmkv.native import OutcomeCell, OutcomeQueue, Poller
from fsmkv.runtime.holds import Reach, Reservation, Reservations, count_blocks
from fsmkv.runtime.stats import Statistics
from fsmkv.transports import descriptors

_BY_SOMEONES_CHOICE = Status.CANCELLED, Status.DECLINED

log = logging.getLogger("fsmkv.runtime")


class Completion(Reservation):
    """One operation, and the `cell` in which its outcome arrives."""

    __slots__ = ("cell", "group", "key", "kind", "nbytes", "number", "record")

    def __init__(self, number: int, kind: Kind, key: str, group: str, reaches: Sequence[Reach] = ()) -> None:
        Reservation.__init__(self, (kind, key), reaches)
        self.number, self.kind, self.key, self.group = number, kind, key, group
        self.record: Operation | None = None  # the core's, which it keeps for questions after the end
        self.nbytes = 0  # the most that its caller has been told
        self.cell = OutcomeCell()


class Completions:
    """Only `queues` may be used without the service's lock.

    A poll that collects a group's outcome for a request that this rank never made calls `on_polled` with its
    number. Whoever waits for an outcome attends to the news of the `poller`.
    """

    def __init__(self, on_polled: Callable[[int], object], *poller: Poller) -> None:
        self._new_queue = partial(OutcomeQueue, *poller)
        self.queues = {"": self._new_queue()}  # by group
        self.caches: dict[int, int] = {}  # those that are open, with how many operations use each
        self.reservations = Reservations()
        self._address_map = AddressMap()
        self._on_polled = on_polled
        self._open: dict[int, Completion] = {}
        self._unasked: dict[int, Completion] = {}  # by request
        self._when_unused: dict[int, Callable[[], object]] = {}  # by cache
        self._statistics = Statistics()
        descriptors.on_fork(self, Completions._close_queues)

    def summary(self) -> dict[str, Any]:
        return {
            "open": len(self._open),
            "uncollected": sum(map(len, self.queues.values())),
            "held_blocks": count_blocks(self._open.values()),
            **self._statistics.summary(),
        }

    def oldest_of_each_kind(self) -> Iterable[Completion]:
        return {completion.kind: completion for completion in reversed(self._open.values())}.values()

    def add_queue(self, group: str) -> None:
        if group not in self.queues:
            self.queues[group] = self._new_queue()

    def add_cache(self, cache: int, footprint: Footprint) -> None:
        if len(self.caches) >= MAX_OPEN_CACHES:
            raise Error(f"the limit of {MAX_OPEN_CACHES:,} open caches is reached")
        self.caches[cache] = 0
        self._address_map.add(cache, footprint)

    def remove_cache(self, cache: int) -> bool:
        """False if it was closed already."""
        if (users := self.caches.get(cache)) is None:
            return False
        if users:
            raise Error(f"the cache is in use by {users:,} operation(s) with no outcome yet")
        del self.caches[cache]
        self._address_map.remove(cache)
        return True

    def when_unused(self, cache: int, action: Callable[[], object]) -> None:
        if self.caches.get(cache):
            self._when_unused[cache] = action
        else:
            action()

    def open(self, completion: Completion) -> None:
        """Raises `Error` if anything is in its way."""
        uncollected, caches = sum(map(len, self.queues.values())), self.caches
        # An unlink may be the very call that makes room.
        room = MAX_OPEN_OPERATIONS + (UNLINKS_PAST_THE_LIMIT if completion.kind == "unlink" else 0)
        if len(self._open) + uncollected >= room:
            raise Error(
                f"the limit of {MAX_OPEN_OPERATIONS:,} open operations is reached; "
                f"{uncollected:,} of them only wait for poll() to collect their outcomes"
            )
        for reach in completion.reaches:
            if reach.extent.cache.id not in caches:
                raise Error("cache is closed")
        self.reservations.add(completion)
        self._open[completion.number] = completion
        for reach in completion.reaches:
            caches[reach.extent.cache.id] += 1

    def forget(self, completion: Completion) -> None:
        """The operation is no longer open."""
        del self._open[completion.number]
        self.reservations.release(completion.holds)
        for reach in completion.reaches:
            cache = reach.extent.cache.id
            self.caches[cache] -= 1
            if cache in self._when_unused and not self.caches[cache]:
                self._when_unused.pop(cache)()
        completion.holds, completion.listed = [], None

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

    def close(self, fault: str | None) -> None:
        """Only an engine that stopped on a fault has operations left, and they end here."""
        result = Result(Status.FAILED, fault) if fault else reasons.SHUT_DOWN
        for completion in list(self._open.values()):
            kind, key = completion.kind, completion.key
            reason = reasons.sentence(kind, key, "", result)
            self.forget(completion)
            self._deliver(completion, Outcome(key=key, kind=kind, status=result.status, reason=reason), {})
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
