"""The router's handles on the ranks, wherever they are, and how it makes them ready to serve."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import attrs

from fsmkv.cli.run import channel
from fsmkv.cli.run.channel import Channel, wait_for_any
from fsmkv.cli.run.messages import (
    AnyMessage,
    Clock,
    Expected,
    LetGo,
    Listening,
    Meet,
    Message,
    Ready,
    Site,
    Start,
    Stopped,
    narrow,
)
from fsmkv.cli.run.plan import Plan, PlanError
from fsmkv.cli.run.routing import processes
from fsmkv.cli.run.routing.processes import Process
from fsmkv.cli.run.sides import Place, Role

CLOCK_READINGS = 8


class RankLostError(Exception):
    """A rank died, gave up or stopped answering."""


class OutcomeError(RankLostError):
    """An operation has had no outcome long after its deadline, or has had two."""


@attrs.define(eq=False)
class Rank:
    place: Place
    channel: Channel
    home: Process | str
    """Its process, if that is a child of this one, or else where it is."""
    clock_ahead: float = 0.0

    def __str__(self) -> str:
        return f"the {self.place} process ({self.home})" if isinstance(self.home, str) else str(self.home)

    def fileno(self) -> int:
        return self.channel.fileno()

    def receive(self) -> AnyMessage:
        try:
            return self.channel.receive()
        except EOFError:
            raise RankLostError(self.obituary()) from None

    def loss(self, last_word: Stopped) -> RankLostError:
        kind = OutcomeError if last_word.by_surplus_outcome else RankLostError
        return kind(f"{self} gave up: {last_word.cause}")

    def obituary(self) -> str:
        if isinstance(self.home, str):
            return f"{self} has ended, or can no longer be reached"
        return self.home.obituary()

    def compare_clocks(self) -> None:
        """As NTP does, by the quickest of a few round trips. Each host's clock starts at its own boot."""
        trips = []
        for _ in range(CLOCK_READINGS):
            asked_at = time.monotonic()
            self.channel.send(Clock(asked_at))
            theirs = narrow(self.receive(), Clock).now
            answered_at = time.monotonic()
            if asked_at <= theirs <= answered_at:
                return  # It is the same clock.
            trips.append((answered_at - asked_at, theirs - (asked_at + answered_at) / 2))
        self.clock_ahead = min(trips)[1]


@contextlib.contextmanager
def start_here(places: Sequence[Place], site: Site) -> Iterator[list[Rank]]:
    """Ranks in child processes. Raises `PlanError`."""
    children: list[Process] = []
    ranks = []
    with contextlib.ExitStack() as stack:
        try:
            for place in places:
                child, to_child = start_one(place, site)
                children.append(child)
                ranks.append(Rank(place, stack.enter_context(to_child), child))
            yield ranks
        finally:
            processes.stop(children)


def start_one(place: Place, site: Site) -> tuple[Process, Channel]:
    """The caller must stop the process, and close the channel to it. Raises `PlanError`."""
    try:
        with contextlib.ExitStack() as on_failure:
            ours, theirs = map(on_failure.enter_context, channel.pair())
            child = Process(place, site, theirs)
            on_failure.pop_all()
    except OSError as error:
        raise PlanError(f"the {place} process could not start: {error.strerror}") from None
    return child, ours


def make_ready(plan: Plan, ranks: Sequence[Rank]) -> set[str]:
    """Have the ranks make their pools and link, and give the transports that they chose.

    Raises `PlanError` if one of them cannot.
    """
    for rank in ranks:
        rank.channel.socket.settimeout(plan.patience)  # so that a paused rank cannot block the router
    listening = ask_all(plan, ranks, Start(plan), Listening)
    for rank in ranks:
        rank.compare_clocks()
    address_of = {rank.place: answer.address for rank, answer in listening.items()}
    sides = {role: [address_of[place] for place in plan.options.places(role)] for role in Role}
    ready = ask_all(plan, ranks, Meet(sides[Role.PREFILL], sides[Role.DECODE]), Ready)
    return {transport for answer in ready.values() for transport in answer.transports}


def rejoin(plan: Plan, rank: Rank, meet: Meet) -> None:
    """As `make_ready`, for a new process on this host that takes a dead one's place."""
    rank.channel.socket.settimeout(plan.patience)
    ask_all(plan, [rank], Start(plan), Listening)
    ask_all(plan, [rank], meet, Ready)


def ask_all(plan: Plan, ranks: Sequence[Rank], order: Message, kind: type[Expected]) -> dict[Rank, Expected]:
    for rank in ranks:
        rank.channel.send(order)
    answers: dict[Rank, Expected] = {}
    while silent := [rank for rank in ranks if rank not in answers]:
        # Those that have answered are watched too, as the rest may be waiting for one that has died.
        speakers = wait_for_any(ranks, plan.patience)
        if not speakers:
            raise RankLostError(f"{silent[0]} did not answer within {plan.patience:.0f} s")
        for rank in speakers:
            answer = rank.receive()
            if isinstance(answer, Stopped) and isinstance(order, LetGo):
                raise rank.loss(answer)
            if isinstance(answer, Stopped):
                raise PlanError(f"the {rank.place} process could not start: {answer.cause}")
            answers[rank] = narrow(answer, kind)
    return answers
