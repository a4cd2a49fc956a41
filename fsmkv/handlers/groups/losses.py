"""What becomes of a group's requests when rank 0 and another rank lose each other."""

from fsmkv.entities.outcome import Status, Verdict
from fsmkv.entities.records import Link, Seat
from fsmkv.handlers import reasons
from fsmkv.handlers.groups import ballots, seats, tallies
from fsmkv.handlers.links import heartbeats
from fsmkv.handlers.turn import Turn


def on_link_lost(turn: Turn, link: Link, verdict: Verdict) -> None:
    for seat in list(link.seats.values()):
        lose(turn, seat, verdict)


def on_due(turn: Turn, seat: Seat) -> None:
    cause = f"it did not answer within {reasons.seconds(heartbeats.longest_silence(turn))}"
    lose(turn, seat, Verdict(Status.PEER_LOST, cause))


def lose(turn: Turn, seat: Seat, verdict: Verdict) -> None:
    verdict = seats.loss(seat, verdict)
    seats.vacate(turn, seat)
    if seat.group.rank == 0:
        tallies.on_rank_lost(turn, seat, verdict)
    else:
        ballots.on_rank_0_lost(turn, seat.group, verdict)
