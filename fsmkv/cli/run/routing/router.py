"""Hands a workload's requests to the ranks, a bounded number at a time, and gathers their reports."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence

import attrs

from fsmkv.cli.run.channel import wait_for_any
from fsmkv.cli.run.messages import Message, Received, Sent, Serve, Stopped, narrow
from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.routing.ranks import OutcomeError, Rank
from fsmkv.cli.run.sides import Role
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

    @property
    def failure(self) -> str | None:
        return self.received.failure or self.sent.failure

    @property
    def status(self) -> str:
        """One word for how it ended."""
        status = self.sent.status if self.received.status == "OK" else self.received.status
        return "UNUSABLE" if status == "OK" and self.failure else status


@attrs.define
class _Flight:
    request: Request
    arrived_at: float
    in_flight: int
    sent: dict[Rank, Sent] = attrs.Factory(dict)
    received: dict[Rank, Received] = attrs.Factory(dict)

    def has_heard(self, rank: Rank) -> bool:
        return rank in self.sent or rank in self.received


class Router:
    """Sends each request to all ranks at once, so that bytes can move while prefill runs."""

    def __init__(self, plan: Plan, ranks: Sequence[Rank], requests: Sequence[Request]) -> None:
        self._plan = plan
        self._ranks = ranks
        self._requests = requests
        self._dispatched = 0
        self._flights: dict[int, _Flight] = {}
        self._started_at = time.monotonic()

    def serve(self, stop: int, timeout: float | None = None) -> Iterator[Served]:
        """Yield each request before number `stop` as it ends. Raises `RankLostError`."""
        yield from self.dispatch(stop, timeout)
        while self._flights:
            yield from self._listen(math.inf)

    def dispatch(self, stop: int, timeout: float | None = None) -> Iterator[Served]:
        """The same, but only until the last of them has been handed to the ranks."""
        while self._dispatched < stop:
            if seconds := self._seconds_to_next():
                yield from self._listen(seconds)
            else:
                self._dispatch_next(timeout)

    def write_off(self, rank: Rank) -> Iterator[Served]:
        """Hear what a rank said before it was killed, and fail its part in the rest."""
        with contextlib.suppress(EOFError):
            while True:
                if served := self._hear(rank, rank.channel.receive()):
                    yield served
        for number, flight in list(self._flights.items()):
            if not flight.has_heard(rank) and (served := self._hear(rank, _last_report(rank, number))):
                yield served

    def _listen(self, seconds: float) -> Iterator[Served]:
        # Every operation ends by its deadline, so only a stuck rank can outlast two of them.
        limit = 2 * self._plan.patience if self._flights else math.inf
        seconds = min(seconds, limit, MAX_SLEEP_SECONDS)
        speakers = wait_for_any(self._ranks, seconds)
        if not speakers and seconds == limit:
            number, oldest = next(iter(self._flights.items()))
            laggard = next(rank for rank in self._ranks if not oldest.has_heard(rank))
            raise OutcomeError(f"{laggard} has not answered for {limit:.0f} s, and owes request {number}")
        for rank in speakers:
            if served := self._hear(rank, rank.receive()):
                yield served

    def _seconds_to_next(self) -> float:
        if len(self._flights) >= self._plan.options.in_flight:
            return math.inf
        now = time.monotonic()
        return max(0.0, self._arrival_of(self._requests[self._dispatched], now) - now)

    def _arrival_of(self, request: Request, now: float) -> float:
        speed = self._plan.options.speed
        return now if speed is None else self._started_at + request.arrival / speed

    def _dispatch_next(self, timeout: float | None) -> None:
        number, request = self._dispatched, self._requests[self._dispatched]
        self._dispatched += 1
        arrived_at = self._arrival_of(request, time.monotonic())
        self._flights[number] = _Flight(request, arrived_at, len(self._flights) + 1)
        for rank in self._ranks:
            rank.channel.send(Serve(number, request, timeout))

    def _hear(self, rank: Rank, report: Message) -> Served | None:
        if isinstance(report, Stopped):
            raise rank.loss(report)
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


def _last_report(killed: Rank, number: int) -> Sent | Received:
    failure = f"{killed.place} was killed"
    if killed.place.role is Role.PREFILL:
        return Sent(number, failure, 0.0, 0.0, "KILLED")
    return Received(number, failure, 0, 0, 0.0, 0.0, 0.0, "KILLED")


def all_sent(reports: Mapping[Rank, Sent]) -> Sent:
    return Sent(
        number=next(iter(reports.values())).number,
        failure=_first_failure(reports),
        first_written_at=min(it.first_written_at - rank.clock_ahead for rank, it in reports.items()),
        last_written_at=max(it.last_written_at - rank.clock_ahead for rank, it in reports.items()),
        status=_first_bad_status(reports),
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
        status=_first_bad_status(reports),
        wrong=next((f"{it.wrong} [{rank.place}]" for rank, it in reports.items() if it.wrong), None),
    )


def _first_bad_status(reports: Mapping[Rank, Sent | Received]) -> str:
    return next((it.status for it in reports.values() if it.status != "OK"), "OK")


def _first_failure(reports: Mapping[Rank, Sent | Received]) -> str | None:
    for rank, report in reports.items():
        if report.failure:
            return report.failure if len(reports) == 1 else f"{report.failure} [{rank.place}]"
    return None
