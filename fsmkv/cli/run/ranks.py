"""The router's handles on the ranks, wherever they are, and how it makes them ready to serve."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import attrs

from fsmkv.cli.run import channel, processes
from fsmkv.cli.run.channel import Channel, wait_for_any
from fsmkv.cli.run.messages import (
    AnyMessage,
    Clock,
    Expected,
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
from fsmkv.cli.run.processes import Process
from fsmkv.cli.run.sides import Place, Role

CLOCK_READINGS = 8


class RankLostError(Exception):
    """A rank died, gave up or stopped answering."""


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
            if isinstance(self.home, str):
                raise RankLostError(f"{self} has ended, or can no longer be reached") from None
            raise RankLostError(self.home.obituary()) from None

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
    with contextlib.ExitStack() as stack:
        ours, theirs = {}, {}
        try:
            for place in places:
                ours[place], theirs[place] = map(stack.enter_context, channel.pair())
        except OSError as error:
            raise PlanError(f"the {place} process could not start: {error.strerror}") from None
        children = stack.enter_context(processes.start(theirs, site))
        yield [Rank(child.place, ours[child.place], child) for child in children]


def make_ready(plan: Plan, ranks: Sequence[Rank]) -> set[str]:
    """Have the ranks make their pools and link, and give the transports that they chose.

    Raises `PlanError` if one of them cannot.
    """
    for rank in ranks:
        rank.channel.socket.settimeout(plan.patience)  # so that a paused rank cannot block the router
    listening = _ask_all(plan, ranks, Start(plan), Listening)
    for rank in ranks:
        rank.compare_clocks()
    address_of = {rank.place: answer.address for rank, answer in listening.items()}
    sides = {role: [address_of[place] for place in plan.options.places(role)] for role in Role}
    ready = _ask_all(plan, ranks, Meet(sides[Role.PREFILL], sides[Role.DECODE]), Ready)
    return {transport for answer in ready.values() for transport in answer.transports}


def _ask_all(plan: Plan, ranks: Sequence[Rank], order: Message, kind: type[Expected]) -> dict[Rank, Expected]:
    for rank in ranks:
        rank.channel.send(order)
    answers: dict[Rank, Expected] = {}
    while silent := [rank for rank in ranks if rank not in answers]:
        # Those that have answered are watched too, as the rest may be waiting for one that has died.
        speakers = wait_for_any(ranks, plan.patience)
        if not speakers:
            raise RankLostError(f"{silent[0]} did not start within {plan.patience:.0f} s")
        for rank in speakers:
            answer = rank.receive()
            if isinstance(answer, Stopped):
                raise PlanError(f"the {rank.place} process could not start: {answer.cause}")
            answers[rank] = narrow(answer, kind)
    return answers
