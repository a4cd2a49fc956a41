"""Rank 0's part: count the votes, halt the rest at the first failure, and decide."""

from fsmkv.entities.messages import Abort, Decision, Halt, ProtocolError, Vote
from fsmkv.entities.outcome import Result, Status, TransferKind
from fsmkv.entities.records import Agreement, Group, Member
from fsmkv.handlers import reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import seats
from fsmkv.machines.group import SeatState, TallyState, TallyTrigger


def tally_of(turn: EngineContext, group: Group, kind: TransferKind, key: str) -> Agreement:
    """A new one seeks out the ranks that are not there, and so learns of any that has died."""
    topic = seats.topic(kind, key)
    if topic not in group.tallies:
        tally = group.tallies[topic] = Agreement(turn.core.new_number(), group, kind, key, set(group.seats))
        turn.advance(tally, TallyTrigger.OPEN)
        for seat in group.seats.values():
            if seat.rank and seat.state is SeatState.EMPTY and (result := seats.summon(turn, seat)):
                _write_off(turn, tally, seat, seats.loss(seat, result))
    return group.tallies[topic]


def on_vote(turn: EngineContext, seat: Member, vote: Vote) -> None:
    group = seat.group
    if seat.rank and seats.topic(vote.kind, vote.key) not in group.tallies:
        seats.require_room(turn, len(group.tallies))
    tally = tally_of(turn, group, vote.kind, vote.key)
    if seat.rank not in tally.awaited and seat.rank not in tally.lost:
        raise ProtocolError("a second vote on one request")
    turn.advance(tally, TallyTrigger.VOTE)
    tally.awaited.discard(seat.rank)
    tally.lost.discard(seat.rank)
    if vote.status is not Status.OK:
        cause = f"at rank {seat.rank} of its group, {reasons.printable(vote.cause)}"
        _fail(turn, tally, Result(vote.status, cause))
    _decide_if_all_in(turn, tally)


def on_veto(turn: EngineContext, seat: Member, veto: Abort) -> None:
    """One that crossed the decision finds no tally, or a later one in which that rank has not voted.

    A decline or a refusal names the key, and not an attempt.
    """
    tally = seat.group.tallies.get(seats.topic(veto.kind, veto.key))
    if tally is None or seat.rank in tally.lost:
        return
    if seat.rank in tally.awaited and veto.status is not Status.DECLINED:
        return
    cause = f"at rank {seat.rank} of its group, {reasons.printable(veto.cause)}"
    if veto.status is Status.TIMEOUT:
        cause += f" while rank {min(tally.awaited)} had not finished, or not made the call"
    _fail(turn, tally, Result(veto.status, cause))


def on_rank_seated(turn: EngineContext, seat: Member) -> None:
    for tally in seat.group.tallies.values():
        if tally.state is TallyState.HALTING and seat.rank in tally.awaited:
            _halt(turn, tally, seat)


def on_rank_lost(turn: EngineContext, seat: Member, result: Result) -> None:
    for tally in list(seat.group.tallies.values()):
        _write_off(turn, tally, seat, result)
        _decide_if_all_in(turn, tally)


def _write_off(turn: EngineContext, tally: Agreement, seat: Member, result: Result) -> None:
    """This outweighs any earlier failure, as it is all that the lost rank can know."""
    tally.awaited.discard(seat.rank)
    tally.lost.add(seat.rank)
    _fail(turn, tally, result)
    if tally.result.status is not Status.PEER_LOST:
        tally.result = result


def _fail(turn: EngineContext, tally: Agreement, result: Result) -> None:
    was = tally.state
    turn.advance(tally, TallyTrigger.FAIL)
    if was is TallyState.COUNTING:
        tally.result = result
        for rank in sorted(tally.awaited):
            _halt(turn, tally, tally.group.seats[rank])


def _halt(turn: EngineContext, tally: Agreement, seat: Member) -> None:
    seats.post(
        turn, seat, Halt(tally.group.name, tally.kind, tally.key, tally.result.status, tally.result.cause)
    )


def _decide_if_all_in(turn: EngineContext, tally: Agreement) -> None:
    if tally.awaited:
        return
    group = tally.group
    turn.advance(tally, TallyTrigger.ALL_IN)
    del group.tallies[seats.topic(tally.kind, tally.key)]
    decision = Decision(group.name, tally.kind, tally.key, tally.result.status, tally.result.cause)
    for seat in group.seats.values():
        if seat.rank not in tally.lost:
            seats.post(turn, seat, decision)
