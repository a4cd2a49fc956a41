"""What becomes of a group's requests when rank 0 and another rank lose each other."""

from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import Link, Member
from fsmkv.handlers import reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import ballots, seats, tallies
from fsmkv.handlers.links import heartbeats


def on_link_lost(turn: EngineContext, link: Link, result: Result) -> None:
    for seat in list(link.seats.values()):
        lose(turn, seat, result)


def on_due(turn: EngineContext, seat: Member) -> None:
    cause = f"it did not answer within {reasons.seconds(heartbeats.longest_silence(turn))}"
    lose(turn, seat, Result(Status.PEER_LOST, cause))


def lose(turn: EngineContext, seat: Member, result: Result) -> None:
    result = seats.loss(seat, result)
    seats.vacate(turn, seat)
    if seat.group.rank == 0:
        tallies.on_rank_lost(turn, seat, result)
    else:
        ballots.on_rank_0_lost(turn, seat.group, result)
