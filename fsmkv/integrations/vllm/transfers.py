"""A worker's open offers and pulls.

A ticket is a client's text, so an `Error` from the engine fails one request and never the server.
`settle` gives the outcomes that count, which leaves out the end of a stream's wait in P's queue.
"""

import contextlib
import enum
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

import fsmkv
from fsmkv.integrations.vllm import tickets
from fsmkv.integrations.vllm.caches import Part
from fsmkv.integrations.vllm.orders import Extend, Finish, Hold, Load, Offer, Open, Span

logger = init_logger("vllm.fsmkv")

# A stream lasts while its prompt is queued and computed, which the usual timeouts do not allow for.
MAX_STREAM_SECONDS = 3600
MAX_DECLINED_BATCHES = 256


def _caches(parts: dict[str, Part]) -> dict[str, fsmkv.Cache]:
    return {name: part.cache for name, part in parts.items()}


def _no_blocks(parts: dict[str, Part]) -> dict[str, list[int]]:
    return {name: [] for name in parts}


def _extents(parts: dict[str, Part], spans: list[Span]) -> dict[str, Any]:
    """The arguments `start`, `end` and `blocks`."""
    extents = {name: part.extent(spans) for name, part in parts.items()}
    return {field: {name: getattr(each, field) for name, each in extents.items()} for field in Span._fields}


class Sender:
    """`finished` has the requests whose offers have all ended. An idle rank offers nothing."""

    def __init__(self, engine: fsmkv.Engine, parts: dict[str, Part], is_idle: bool) -> None:
        self.finished: set[str] = set()
        self._engine, self._parts, self._is_idle = engine, parts, is_idle
        self._open: dict[str, fsmkv.Operation] = {}
        self._awaited: dict[str, list[fsmkv.Operation]] = {}
        self._queued: set[str] = set()
        self._unique: set[str] = set()  # no later offer has these keys, as one may have a stream's
        self._declined: deque[str] = deque(maxlen=MAX_DECLINED_BATCHES)

    @property
    def operations(self) -> list[fsmkv.Operation]:
        return list(self._open.values())

    def offer(self, order: Offer, after: object) -> None:
        extents = _extents(self._parts, order.spans)
        for key in order.keys:
            self._start(key, aux=order.aux, lease=order.lease, after=after, **extents)
        self._unique.update(key for key in order.keys if key in self._open)
        self._await(order.request, order.keys)

    def open(self, order: Open) -> None:
        starts = {name: order.starts[part.group] for name, part in self._parts.items()}
        blocks = _no_blocks(self._parts)
        self._start(
            order.key, blocks=blocks, start=starts, aux=order.aux, ready=False, timeout=MAX_STREAM_SECONDS
        )
        if not order.aux and order.key in self._open:
            self._queued.add(order.key)

    def extend(self, order: Extend, after: object) -> None:
        if grown := {name: part for name, part in self._parts.items() if order.spans[part.group].blocks}:
            self._declare(order.key, _extents(grown, order.spans), after, is_last=False)

    def finish(self, order: Finish, after: object) -> None:
        for key, spans in order.rests.items():
            self._declare(key, _extents(self._parts, spans), after, is_last=True)
        self._await(order.request, list(order.rests))

    def retract(self, key: str) -> None:
        if operation := self._open.get(key):
            operation.cancel()

    def cancel_all(self) -> None:
        for key in self._open:
            self.retract(key)

    def refuse(self, key: str) -> None:
        with contextlib.suppress(fsmkv.Error):  # the engine has stopped, and the receiver will hear of that
            self._engine.refuse(key)

    def settle(self) -> list[fsmkv.Outcome]:
        """A server that rejects a batch knows only one of its keys, so that one's decline ends them all."""
        outcomes = []
        for key, operation in list(self._open.items()):
            if outcome := operation.outcome:
                del self._open[key]
                if key not in self._queued or outcome.status is not fsmkv.Status.CANCELLED:
                    outcomes.append(outcome)
                if outcome.ok and key in self._unique:
                    self.refuse(key)  # or a second use of its ticket would wait for another offer
                self._queued.discard(key)
                self._unique.discard(key)
                if outcome.status is fsmkv.Status.DECLINED:
                    self._declined.append(batch := tickets.batch_of(key))
                    for other in [each for each in self._open if tickets.batch_of(each) == batch]:
                        self.retract(other)
        for request, operations in list(self._awaited.items()):
            if not any(self._open.get(operation.key) is operation for operation in operations):
                del self._awaited[request]
                self.finished.add(request)
        return outcomes

    def _start(self, key: str, **arguments: Any) -> None:
        if self._is_idle:
            return
        if tickets.batch_of(key) in self._declined:
            self.refuse(key)
            return
        try:
            self._open[key] = self._engine.offer(key, _caches(self._parts), **arguments)
        except fsmkv.Error as problem:
            logger.warning("fsmkv could not offer: %s", problem)
            self.refuse(key)  # the receiver would otherwise wait out its timeout

    def _declare(self, key: str, extents: dict[str, Any], after: object, is_last: bool) -> None:
        if operation := self._open.get(key):
            try:
                operation.ready(blocks=extents["blocks"], end=extents["end"], last=is_last, after=after)
            except fsmkv.Error as problem:
                logger.warning("fsmkv could not offer: %s", problem)
                operation.cancel()

    def _await(self, request: str, keys: list[str]) -> None:
        if operations := [self._open[key] for key in keys if key in self._open]:
            self._awaited[request] = operations
        else:
            self.finished.add(request)


class _Stage(enum.Enum):
    LOOKING_UP = enum.auto()
    OPEN = enum.auto()
    CANCELLING = enum.auto()


@dataclass
class _Pull:
    """`aux` is what the first look-up found, and `load` is kept for a stream's further attempts.

    If it `is_asked_about`, the scheduler is to hear if it ends before it has blocks.
    """

    hold: Hold
    operation: fsmkv.Operation
    stage: _Stage
    since: float
    is_asked_about: bool
    attempt: int = 0
    aux: bytes | None = None
    load: Load | None = None
    after: object = None

    def cancel(self) -> None:
        self.stage = _Stage.CANCELLING
        self.operation.cancel()

    def is_queued(self, offered: fsmkv.Offered | None) -> bool:
        return bool(self.hold.is_stream and offered and not offered.aux)

    def is_overdue(self, is_queued: bool) -> bool:
        """A prompt may stay in P's queue for as long as its stream lasts, unless it has blocks here."""
        if is_queued and not (self.load and self.load.is_awaited):
            return False
        return time.monotonic() > self.since + (self.hold.patience or 0)


class Receiver:
    def __init__(self, engine: fsmkv.Engine, parts: dict[str, Part]) -> None:
        self.results = KVConnectorTransferResults()
        self.findings: list[tuple[str, bytes | None]] = []
        self._engine, self._parts = engine, parts
        self._pulls: dict[str, _Pull] = {}
        self._missing: set[str] = set()  # whose loads may cross the finding that there is no offer

    @property
    def operations(self) -> list[fsmkv.Operation]:
        return [pull.operation for pull in self._pulls.values()]

    def hold(self, order: Hold) -> None:
        if not self._parts:  # the server is asleep
            self.decline(order.sources, order.key)
            self._report_missing(order.request)
        elif operation := self._start(order, attempt=0):
            stage = _Stage.LOOKING_UP if order.patience else _Stage.OPEN
            self._pulls[order.request] = _Pull(
                order, operation, stage, time.monotonic(), bool(order.patience)
            )
        elif order.patience:
            self._report_missing(order.request)

    def load(self, order: Load, after: object) -> None:
        if pull := self._pulls.get(order.request):
            pull.load, pull.after = order, after
            if pull.stage is _Stage.OPEN:
                self._declare(pull)
        elif order.is_awaited:
            self._report_load(order, is_ok=False)
        self._missing.discard(order.request)

    def cancel(self, request: str) -> None:
        self._missing.discard(request)
        if pull := self._pulls.get(request):
            if pull.is_queued(pull.operation.offered):  # only a decline reaches the attempts to come
                self.decline(pull.hold.sources, pull.operation.key)
            pull.is_asked_about = False
            pull.cancel()

    def give_up_all(self) -> None:
        """No load has failed, so the server is to compute these prompts."""
        for pull in self._pulls.values():
            pull.is_asked_about |= pull.stage is not _Stage.CANCELLING
            pull.cancel()

    def decline(self, sources: list[str], key: str) -> None:
        try:
            self._engine.decline(sources, key)
        except fsmkv.Error as problem:
            logger.warning("fsmkv could not decline: %s", problem)

    def look_up(self) -> None:
        for pull in self._pulls.values():
            if pull.stage is _Stage.LOOKING_UP:
                self._look_up(pull)

    def settle(self) -> list[fsmkv.Outcome]:
        outcomes = []
        for request, pull in list(self._pulls.items()):
            if (outcome := pull.operation.outcome) and not self._try_again(pull, outcome):
                del self._pulls[request]
                outcomes.append(outcome)
                if pull.load and pull.load.is_awaited:
                    self._report_load(pull.load, outcome.ok)
                elif pull.is_asked_about and not pull.load:
                    self._report_missing(request)
        return outcomes

    def _start(self, hold: Hold, attempt: int) -> fsmkv.Operation | None:
        """It waits for the offer, which the source's workers may make a step after the ticket has left."""
        key, timeout = tickets.attempt_key(hold.key, attempt), MAX_STREAM_SECONDS if hold.is_stream else None
        try:
            caches, blocks = _caches(self._parts), _no_blocks(self._parts)
            return self._engine.pull(hold.sources, key, caches, blocks, ready=False, timeout=timeout)
        except fsmkv.Error as problem:
            logger.warning("fsmkv could not pull: %s", problem)
            return None

    def _look_up(self, pull: _Pull) -> None:
        offered = pull.operation.offered
        if not offered or pull.is_queued(offered):
            if pull.is_overdue(is_queued=bool(offered)):
                pull.cancel()
        elif pull.aux is None:
            pull.stage, pull.aux = _Stage.OPEN, offered.aux
            self.findings.append((pull.hold.request, offered.aux))
        elif offered.aux == pull.aux:
            pull.stage = _Stage.OPEN
            self._declare(pull)
        else:
            pull.cancel()

    def _declare(self, pull: _Pull) -> None:
        if pull.load:
            try:
                pull.operation.ready(**_extents(self._parts, pull.load.spans), last=True, after=pull.after)
            except fsmkv.Error as problem:
                logger.warning("fsmkv could not load: %s", problem)
                pull.cancel()

    def _try_again(self, pull: _Pull, outcome: fsmkv.Outcome) -> bool:
        """P cancels a stream's attempt when it opens the next."""
        is_retracted = outcome.status is fsmkv.Status.CANCELLED and pull.stage is not _Stage.CANCELLING
        if not (
            pull.hold.is_stream and is_retracted and (operation := self._start(pull.hold, pull.attempt + 1))
        ):
            return False
        pull.operation, pull.attempt = operation, pull.attempt + 1
        pull.stage, pull.since = _Stage.LOOKING_UP, time.monotonic()
        return True

    def _report_missing(self, request: str) -> None:
        self._missing.add(request)
        self.findings.append((request, None))

    def _report_load(self, load: Load, is_ok: bool) -> None:
        self.results.finished_recving.add(load.request)
        if is_ok:
            return
        if load.is_optional or load.request in self._missing:
            self.findings.append((load.request, None))
        else:
            self.results.failed_recving.add(load.request)
