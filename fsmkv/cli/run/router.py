"""Hands a workload's requests to the ranks, a bounded number at a time, and gathers their reports."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fsmkv.cli.run.channel import wait_for_any
from fsmkv.cli.run.messages import Received, Sent, Serve, Stopped, narrow
from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.ranks import Rank, RankLostError
from fsmkv.cli.workload import Request

MAX_SLEEP_SECONDS = 3600.0


@attrs.frozen
class Served:
    """A request that is over on every rank, with each side's reports as one, on the router's clock."""

    request: Request
    arrived_at: float
    in_flight: int
    """How many requests were with the ranks once this one had joined them."""
    sent: Sent
    received: Received


@attrs.define
class _Flight:
    request: Request
    arrived_at: float
    in_flight: int
    sent: dict[Rank, Sent] = attrs.Factory(dict)
    received: dict[Rank, Received] = attrs.Factory(dict)


class Router:
    """Sends each request to all ranks at once, so that bytes can move while prefill runs."""

    def __init__(self, plan: Plan, ranks: Sequence[Rank], requests: Sequence[Request]) -> None:
        self._plan = plan
        self._ranks = ranks
        self._pending = deque(enumerate(requests))
        self._flights: dict[int, _Flight] = {}
        self._started_at = time.monotonic()

    def serve(self) -> Iterator[Served]:
        """Yield each request as it ends. Raises `RankLostError`."""
        while self._pending or self._flights:
            while self._seconds_to_next() == 0:
                self._dispatch()
            # Every operation ends by its deadline, so only a stuck rank can outlast two of them.
            limit = 2 * self._plan.patience if self._flights else math.inf
            seconds = min(self._seconds_to_next(), limit, MAX_SLEEP_SECONDS)
            speakers = wait_for_any(self._ranks, seconds)
            if not speakers and seconds == limit:
                raise RankLostError(f"{self._laggard()} has not answered for {limit:.0f} s")
            yield from filter(None, map(self._hear, speakers))

    def _seconds_to_next(self) -> float:
        if not self._pending or len(self._flights) >= self._plan.options.in_flight:
            return math.inf
        _, request = self._pending[0]
        now = time.monotonic()
        return max(0.0, self._arrival_of(request, now) - now)

    def _arrival_of(self, request: Request, now: float) -> float:
        speed = self._plan.options.speed
        return now if speed is None else self._started_at + request.arrival / speed

    def _dispatch(self) -> None:
        number, request = self._pending.popleft()
        arrived_at = self._arrival_of(request, time.monotonic())
        self._flights[number] = _Flight(request, arrived_at, len(self._flights) + 1)
        for rank in self._ranks:
            rank.channel.send(Serve(number, request))

    def _hear(self, rank: Rank) -> Served | None:
        report = rank.receive()
        if isinstance(report, Stopped):
            raise RankLostError(f"{rank} gave up: {report.cause}")
        if isinstance(report, Sent):
            flight = self._flights[report.number]
            flight.sent[rank] = report
        else:
            report = narrow(report, Received)
            flight = self._flights[report.number]
            flight.received[rank] = report
        if len(flight.sent) + len(flight.received) < len(self._ranks):
            return None
        del self._flights[report.number]
        sent, received = all_sent(flight.sent), all_received(flight.received)
        return Served(flight.request, flight.arrived_at, flight.in_flight, sent, received)

    def _laggard(self) -> Rank:
        oldest = next(iter(self._flights.values()))
        return next(rank for rank in self._ranks if rank not in oldest.sent and rank not in oldest.received)


def all_sent(reports: Mapping[Rank, Sent]) -> Sent:
    return Sent(
        number=next(iter(reports.values())).number,
        failure=_first_failure(reports),
        first_written_at=min(it.first_written_at - rank.clock_ahead for rank, it in reports.items()),
        last_written_at=max(it.last_written_at - rank.clock_ahead for rank, it in reports.items()),
    )


def all_received(reports: Mapping[Rank, Received]) -> Received:
    return Received(
        number=next(iter(reports.values())).number,
        failure=_first_failure(reports),
        hit_tokens=min(it.hit_tokens for it in reports.values()),
        nbytes=sum(it.nbytes for it in reports.values()),
        asked_at=min(it.asked_at - rank.clock_ahead for rank, it in reports.items()),
        landed_at=max(it.landed_at - rank.clock_ahead for rank, it in reports.items()),
        # The ranks may have taken turns. Where they overlapped, the tally's other bound is the tighter.
        busy_seconds=sum(it.busy_seconds for it in reports.values()),
    )


def _first_failure(reports: Mapping[Rank, Sent | Received]) -> str | None:
    for rank, report in reports.items():
        if report.failure:
            return report.failure if len(reports) == 1 else f"{report.failure} [{rank.place}]"
    return None
