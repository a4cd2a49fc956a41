"""The router starts the ranks, hands them a bounded number of requests at a time, and hears their reports."""

import contextlib
import math
import select
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import attrs

from fsmkv.cli import children
from fsmkv.cli.run.messages import (
    Addresses,
    AnyMessage,
    Assignment,
    Clock,
    Expected,
    HostOptions,
    Listening,
    Message,
    Ready,
    Received,
    Sent,
    Serve,
    Start,
    Stopped,
    UnlinkAll,
    narrow,
    receive,
    send,
    set_timeout,
)
from fsmkv.cli.run.plan import Place, Plan, PlanError, Role
from fsmkv.workload.requests import Request

EXIT_GRACE_SECONDS = 3.0
EXIT_GRACE_SECONDS_A_RANK = 0.25
CLOCK_READINGS = 8
REQUESTS_A_WITHDRAWAL = 50
MAX_SLEEP_SECONDS = 3600.0


class RankLostError(Exception):
    """A rank died, gave up or stopped answering."""


class OutcomeError(RankLostError):
    """An operation has had no outcome long after its deadline, or has had two."""


class RankProcess:
    """A rank that is this process's child. It takes over `to_router`. Raises `PlanError`."""

    def __init__(self, place: Place, host_options: HostOptions, to_router: Connection) -> None:
        self.place = place
        command = [*children.python("fsmkv.cli.run.rank"), str(place)]  # named for whoever reads `ps`
        with to_router, _starting(place):
            self._to_child, to_parent = Pipe()
            self.child = children.Child(command, connections=[to_router, to_parent])
        send(self._to_child, Assignment(place, host_options))

    def __str__(self) -> str:
        return f"the {self.place} process (pid {self.child.pid})"

    @property
    def has_crashed(self) -> bool:
        return bool(self.child.poll())

    def dismiss(self) -> None:
        self._to_child.close()

    def describe_end(self) -> str:
        """For a process that has fallen silent."""
        children.wait([self.child], EXIT_GRACE_SECONDS)
        status = self.child.returncode
        if status is None:
            return f"{self} has stopped answering"
        hint = "; the kernel does that when memory runs out" if -status == signal.SIGKILL else ""
        return f"{self} {children.ending(status)}{hint}"


@attrs.define(eq=False)
class Rank:
    place: Place
    connection: Connection
    home: RankProcess | str
    """Its process, if that is a child of this one, or else where it is."""
    clock_ahead: float = 0.0

    def __str__(self) -> str:
        return f"the {self.place} process ({self.home})" if isinstance(self.home, str) else str(self.home)

    def send(self, message: Message) -> None:
        send(self.connection, message)

    def receive(self) -> AnyMessage:
        try:
            return receive(self.connection)
        except EOFError:
            raise RankLostError(self.describe_end()) from None

    def loss(self, last_word: Stopped) -> RankLostError:
        kind = OutcomeError if last_word.by_surplus_outcome else RankLostError
        return kind(f"{self} gave up: {last_word.cause}")

    def describe_end(self) -> str:
        if isinstance(self.home, str):
            return f"{self} has ended, or can no longer be reached"
        return self.home.describe_end()

    def compare_clocks(self) -> None:
        """As NTP does, by the quickest of a few round trips. Each host's clock starts at its own boot."""
        trips = []
        for _ in range(CLOCK_READINGS):
            asked_at = time.monotonic()
            self.send(Clock(asked_at))
            theirs = narrow(self.receive(), Clock).now
            answered_at = time.monotonic()
            if asked_at <= theirs <= answered_at:
                return  # It is the same clock.
            trips.append((answered_at - asked_at, theirs - (asked_at + answered_at) / 2))
        self.clock_ahead = min(trips)[1]


@contextlib.contextmanager
def start_here(places: Sequence[Place], host_options: HostOptions) -> Iterator[list[Rank]]:
    """Ranks in child processes. Raises `PlanError`."""
    processes: list[RankProcess] = []
    ranks = []
    with contextlib.ExitStack() as stack:
        try:
            for place in places:
                process, connection = start_one(place, host_options)
                processes.append(process)
                ranks.append(Rank(place, stack.enter_context(connection), process))
            yield ranks
        finally:
            stop_all(processes)


def start_one(place: Place, host_options: HostOptions) -> tuple[RankProcess, Connection]:
    """The caller must stop the process, and close the connection to it. Raises `PlanError`."""
    with _starting(place):
        ours, theirs = Pipe()
    return RankProcess(place, host_options, theirs), ours


def stop_all(processes: Sequence[RankProcess], grace: float = EXIT_GRACE_SECONDS) -> None:
    for process in processes:
        process.dismiss()
    grace += EXIT_GRACE_SECONDS_A_RANK * len(processes)
    children.stop([process.child for process in processes], grace)


@contextlib.contextmanager
def _starting(place: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlanError(f"the {place} process could not start: {error.strerror}") from None


def make_ready(plan: Plan, ranks: Sequence[Rank]) -> set[str]:
    """Have the ranks make their pools and link, and give the transports that they chose.

    Raises `PlanError` if one of them cannot.
    """
    for rank in ranks:
        set_timeout(rank.connection, plan.timeout)  # so that a paused rank cannot block the router
    listening = ask_all(plan, ranks, Start(plan), Listening)
    for rank in ranks:
        rank.compare_clocks()
    address_of = {rank.place: answer.address for rank, answer in listening.items()}
    sides = {role: [address_of[place] for place in plan.options.places(role)] for role in Role}
    ready = ask_all(plan, ranks, Addresses(sides[Role.PREFILL], sides[Role.DECODE]), Ready)
    return {transport for answer in ready.values() for transport in answer.transports}


def rejoin(plan: Plan, rank: Rank, addresses: Addresses) -> None:
    """As `make_ready`, for a new process on this host that takes a dead one's place."""
    set_timeout(rank.connection, plan.timeout)
    ask_all(plan, [rank], Start(plan), Listening)
    ask_all(plan, [rank], addresses, Ready)


def ask_all(plan: Plan, ranks: Sequence[Rank], order: Message, kind: type[Expected]) -> dict[Rank, Expected]:
    for rank in ranks:
        rank.send(order)
    answers: dict[Rank, Expected] = {}
    while silent := [rank for rank in ranks if rank not in answers]:
        # Those that have answered are watched too, as the rest may be waiting for one that has died.
        speakers = _wait_for_any(ranks, plan.timeout)
        if not speakers:
            raise RankLostError(f"{silent[0]} did not answer within {plan.timeout:.0f} s")
        for rank in speakers:
            answer = rank.receive()
            if isinstance(answer, Stopped) and isinstance(order, UnlinkAll):
                raise rank.loss(answer)
            if isinstance(answer, Stopped):
                raise PlanError(f"the {rank.place} process could not start: {answer.cause}")
            answers[rank] = narrow(answer, kind)
    return answers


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
class _InFlight:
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
        self._in_flight: dict[int, _InFlight] = {}
        self._started_at = time.monotonic()

    def serve(self, stop: int, timeout: float | None = None) -> Iterator[Served]:
        """Yield each request before number `stop` as it ends. Raises `RankLostError`."""
        yield from self.dispatch(stop, timeout)
        while self._in_flight:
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
                if served := self._hear(rank, receive(rank.connection)):
                    yield served
        for number, entry in list(self._in_flight.items()):
            if not entry.has_heard(rank) and (served := self._hear(rank, _last_report(rank, number))):
                yield served

    def _listen(self, seconds: float) -> Iterator[Served]:
        # Every operation ends by its deadline, so only a stuck rank can outlast two of them.
        limit = 2 * self._plan.timeout if self._in_flight else math.inf
        seconds = min(seconds, limit, MAX_SLEEP_SECONDS)
        speakers = _wait_for_any(self._ranks, seconds)
        if not speakers and seconds == limit:
            number, oldest = next(iter(self._in_flight.items()))
            laggard = next(rank for rank in self._ranks if not oldest.has_heard(rank))
            raise OutcomeError(f"{laggard} has not answered for {limit:.0f} s, and owes request {number}")
        for rank in speakers:
            if served := self._hear(rank, rank.receive()):
                yield served

    def _seconds_to_next(self) -> float:
        if len(self._in_flight) >= self._plan.options.in_flight:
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
        self._in_flight[number] = _InFlight(request, arrived_at, len(self._in_flight) + 1)
        withdraws = timeout is not None and number % REQUESTS_A_WITHDRAWAL == 0  # only while faults strike
        for rank in self._ranks:
            rank.send(Serve(number, request, timeout, withdraws))

    def _hear(self, rank: Rank, report: Message) -> Served | None:
        if isinstance(report, Stopped):
            raise rank.loss(report)
        if isinstance(report, Sent):
            entry = self._in_flight[report.number]
            entry.sent[rank] = report
        else:
            report = narrow(report, Received)
            entry = self._in_flight[report.number]
            entry.received[rank] = report
        if len(entry.sent) + len(entry.received) < len(self._ranks):
            return None
        del self._in_flight[report.number]
        sent, received = _all_sent(entry.sent), _all_received(entry.received)
        return Served(entry.request, entry.arrived_at, entry.in_flight, sent, received)


def _last_report(killed: Rank, number: int) -> Sent | Received:
    failure = f"{killed.place} was killed"
    if killed.place.role is Role.PREFILL:
        return Sent(number, failure, 0.0, 0.0, "KILLED")
    return Received(number, failure, 0, 0, 0.0, 0.0, 0.0, "KILLED")


def _all_sent(reports: Mapping[Rank, Sent]) -> Sent:
    return Sent(
        number=next(iter(reports.values())).number,
        failure=_first_failure(reports),
        first_written_at=min(it.first_written_at - rank.clock_ahead for rank, it in reports.items()),
        last_written_at=max(it.last_written_at - rank.clock_ahead for rank, it in reports.items()),
        status=_first_bad_status(reports),
    )


def _all_received(reports: Mapping[Rank, Received]) -> Received:
    return Received(
        number=next(iter(reports.values())).number,
        failure=_first_failure(reports),
        hit_tokens=min(it.hit_tokens for it in reports.values()),
        nbytes=sum(it.nbytes for it in reports.values()),
        asked_at=min(it.asked_at - rank.clock_ahead for rank, it in reports.items()),
        landed_at=max(it.landed_at - rank.clock_ahead for rank, it in reports.items()),
        # The ranks may have taken turns. Where they overlapped, the other bound in `Totals` is the tighter.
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


def _wait_for_any(ranks: Sequence[Rank], seconds: float) -> list[Rank]:
    """Those that have something to say, or have gone, within that time."""
    poller = select.poll()
    for rank in ranks:
        poller.register(rank.connection, select.POLLIN)
    ready = dict(poller.poll(seconds * 1000))
    return [rank for rank in ranks if rank.connection.fileno() in ready]
