"""Stands between an engine and a user's transport, whose mistakes then fail a link and not the engine."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from fsmkv.errors import Error, shown
from fsmkv.jobs import Failure
from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.base import (
    Connection,
    Negotiation,
    Transport,
    TransportContext,
    UnreachableError,
    copy_engine_of,
)

log = logging.getLogger("fsmkv.transports")


class IsolatedTransport(Transport):
    def __init__(self, kind: type[Transport], context: TransportContext) -> None:
        self.name, self.maps_caches, self.needs_the_loop = kind.name, kind.maps_caches, kind.needs_the_loop
        self._context = _CheckedContext(context)
        self._inner = kind(self._context)

    async def connect(self, negotiation: Negotiation) -> Connection:
        try:
            connection = await self._inner.connect(negotiation)
        except (OSError, UnreachableError):
            raise
        except Exception as problem:
            raise UnreachableError(_log_fault(self.name, problem)) from None
        if not isinstance(connection, Connection):
            raise UnreachableError(f"its connect() returned {shown(connection)}, which is not a Connection")
        return _IsolatedConnection(self.name, connection, negotiation.link, self._context)

    def add_cache(self, cache: int) -> None:
        try:
            self._inner.add_cache(cache)
        except Exception as problem:
            raise Error(f"the {self.name} transport cannot take this cache: {problem!r}") from problem

    def remove_cache(self, cache: int) -> None:
        with self._logging_faults():
            self._inner.remove_cache(cache)

    def statistics(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        with self._logging_faults():
            entries.update(self._inner.statistics())
        return entries

    async def close(self) -> None:
        with self._logging_faults():
            await self._inner.close()
        self._context.jobs.clear()  # nobody is left to hear of them

    @contextmanager
    def _logging_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            _log_fault(self.name, problem)


class _IsolatedConnection(Connection):
    """The first call that raises fails its job and the link with the reason. The engine then closes it."""

    def __init__(self, name: str, inner: Connection, link: int, context: "_CheckedContext") -> None:
        self.fault: str | None = None
        self._name, self._inner, self._link, self._context = name, inner, link, context
        context.links[link] = self

    @property
    def route(self) -> str:  # type: ignore[override]
        try:
            return str(self._inner.route)
        except Exception as problem:
            return f"unknown: {_log_fault(self._name, problem)}"

    def expose(self, cache: int) -> None:
        self._call(self._inner.expose, cache)

    def attach(self, cache: Geometry) -> None:
        self._call(self._inner.attach, cache)

    def detach(self, cache: int) -> None:
        self._call(self._inner.detach, cache)

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        return self._start(job, self._inner.read, sources, targets)

    def read_at_once(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        return self._call(self._inner.read_at_once, sources, targets)

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        self._start(job, self._inner.send, tag, sources)

    def stop(self, job: int, stop: Callable[[], object]) -> None:
        try:
            stop()
        except Exception as problem:
            self._break_off(problem)
            self.close()  # the only other way to have it leave the blocks
            self._context.report(job)

    def close(self) -> None:
        if self._context.links.pop(self._link, None):
            try:
                self._inner.close()
            except Exception as problem:
                self.fault = self.fault or _log_fault(self._name, problem)
                for job in [job for job, owner in self._context.jobs.copy().items() if owner is self]:
                    self._context.report(job)

    def _start(self, job: int, start: Callable[..., object], *arguments: object) -> bool:
        self._context.jobs[job] = self
        answer = self._call(start, job, *arguments)
        if self.fault:
            self._context.stops.get(job, partial(self._context.report, job))()
        return answer

    def _call(self, method: Callable[..., object], *arguments: object) -> bool:
        try:
            return not self.fault and bool(method(*arguments))
        except Exception as problem:
            self._break_off(problem)
            return False

    def _break_off(self, problem: Exception) -> None:
        self.fault = self.fault or _log_fault(self._name, problem)
        self._context.report(self._link)


class _CheckedContext(TransportContext):
    """It passes on one report for each of the transport's own jobs, and none for a link that is closed."""

    def __init__(self, context: TransportContext) -> None:
        super().__init__(
            copy_engine_of(context), loopback_only=context.loopback_only, checksum=context.checksum
        )
        self.jobs: dict[int, _IsolatedConnection] = {}
        self.stops: dict[int, Callable[[], object]] = {}  # of the jobs that have begun
        self.links: dict[int, _IsolatedConnection] = {}

    def begin(self, job: int, stop: Callable[[], object]) -> None:
        if connection := self.jobs.get(job):
            self.stops[job] = stop = partial(connection.stop, job, stop)
            super().begin(job, stop)

    def report(self, number: int, failure: Failure = 0) -> None:
        if failure and not isinstance(failure, int | str):
            failure = repr(failure)
        self.stops.pop(number, None)
        if connection := self.jobs.pop(number, None) or self.links.get(number):
            super().report(number, connection.fault or failure or 0)


def _log_fault(name: str, problem: Exception) -> str:
    log.warning("The %s transport has raised.", name, exc_info=problem)
    return f"the {name} transport raised {problem!r:.200}"
