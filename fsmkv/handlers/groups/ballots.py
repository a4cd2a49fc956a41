"""Every rank's part: run its own transfer, vote when that has drained, and pass on rank 0's decision."""

from collections.abc import Callable, Collection
from typing import Any

import attrs

from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.events import BackedOut, Collected, TransferCall
from fsmkv.entities.messages import Abort, Decision, Halt, ProtocolError, Vote
from fsmkv.entities.outcome import Outcome, Result, Status, TransferKind
from fsmkv.entities.records import NEVER, UNDECIDED, Group, GroupRequest, LinkRequest, Member, Offer, Pull
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.handlers.cancelling import cancel
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import seats, tallies
from fsmkv.handlers.receiving import invitations, pull_endings
from fsmkv.handlers.sending import offers
from fsmkv.machines.group import BallotState, BallotTrigger, SeatState


def on_call(turn: EngineContext, call: TransferCall, start: Callable[[EngineContext, Any], None]) -> None:
    group = turn.core.groups[call.group]
    topic = seats.topic(call.kind, call.key)
    ballot = group.ballots.get(topic)
    if ballot and ballot.operation:
        raise Error(f"key {call.key!r} is still open: its group has not decided the {ballot.kind}")
    if topic in group.unclaimed:
        _claim(turn, group.unclaimed[topic][0], call.operation)
    elif ballot:
        _join(turn, ballot, call.operation, call.kind)
        ballot.outcome = _skip(turn, ballot, call.operation)
    else:
        start(turn, call)  # first, as it may raise
        ballot = _open(turn, group, call.kind, call.key)
        _join(turn, ballot, call.operation, call.kind)
        part = turn.core.operations.get(call.operation)
        ballot.part = None if isinstance(part, LinkRequest) else part
        _reach_rank_0(turn, ballot)


def on_reported(turn: EngineContext, ballot: GroupRequest, report: Report) -> None:
    deadline = ballot.part.deadline if isinstance(ballot.part, Offer | Pull) else NEVER
    turn.advance(ballot, BallotTrigger.DRAINED)
    outcome = report.outcome
    ballot.part, ballot.outcome, ballot.peer_bytes = None, outcome, report.peer_bytes
    if ballot.state is BallotState.ENDED:
        _announce(turn, ballot)
        return
    if outcome.ok:
        turn.core.timers.set(ballot, turn.now + turn.core.settings.timeout if deadline == NEVER else deadline)
    _vote(turn, ballot, outcome)


def can_vote_again(ballot: GroupRequest, since: float) -> bool:
    """Whether it began no earlier than that, and nobody has halted it or objected."""
    return ballot.began_at >= since and ballot.result == UNDECIDED


def vote_again(turn: EngineContext, ballot: GroupRequest) -> None:
    if ballot.outcome:
        _vote(turn, ballot, ballot.outcome)


def on_due(turn: EngineContext, ballot: GroupRequest) -> None:
    object_to(turn, ballot, Result(Status.TIMEOUT, "its time ran out"))


def object_to(turn: EngineContext, ballot: GroupRequest, result: Result) -> None:
    """This rank's part is over, but its caller will not wait for the rest."""
    turn.advance(ballot, BallotTrigger.OBJECT)
    ballot.result = result
    turn.core.timers.clear(ballot)
    _say(turn, ballot, Abort, result)


def on_backed_out(turn: EngineContext, event: BackedOut) -> None:
    group, verb = turn.core.groups[event.group], "declined" if event.kind == "pull" else "refused"
    seats.post(
        turn,
        group.seats[0],
        Abort(group.name, event.kind, event.key, Status.DECLINED, f"its caller {verb} it"),
    )


def on_halt(turn: EngineContext, seat: Member, halt: Halt) -> None:
    group = seat.group
    ballot = group.ballots.get(seats.topic(halt.kind, halt.key))
    if ballot is None:
        if group.rank:
            seats.require_room(turn, len(group.ballots))
        ballot = _open(turn, group, halt.kind, halt.key)
    turn.advance_for_peer(ballot, BallotTrigger.HALT)
    _stop(turn, ballot, Result(halt.status, reasons.printable(halt.cause)))
    if ballot.state is BallotState.ABSENT:
        if seats.receives(ballot.kind):
            invitations.give_up(turn, ballot.key)
        elif ballot.kind != "copy":
            offers.give_up(turn, ballot.key)
        _say(turn, ballot, Vote, Result(Status.CANCELLED, "its caller made no such call"))


def on_decision(turn: EngineContext, seat: Member, decision: Decision) -> None:
    ballot = seat.group.ballots.get(seats.topic(decision.kind, decision.key))
    if ballot is None or (decision.status is Status.OK and not (ballot.outcome and ballot.outcome.ok)):
        raise ProtocolError("a decision that this rank's vote does not allow")
    turn.advance_for_peer(ballot, BallotTrigger.DECIDED)
    ballot.result = Result(decision.status, reasons.printable(decision.cause))
    _announce(turn, ballot)


def on_rank_0_lost(
    turn: EngineContext, group: Group, result: Result, sparing: Collection[GroupRequest] = ()
) -> None:
    for ballot in [each for each in group.ballots.values() if each not in sparing]:
        turn.advance(ballot, BallotTrigger.LEADER_LOST)
        _stop(turn, ballot, result)
        if ballot.state is not BallotState.ORPHANED:
            _announce(turn, ballot)


def on_collected(turn: EngineContext, event: Collected) -> None:
    if ballot := turn.core.unclaimed.get(event.request):  # unless another thread has claimed it meanwhile
        _drop_unclaimed(turn, ballot, BallotTrigger.COLLECTED)


def _open(turn: EngineContext, group: Group, kind: TransferKind, key: str) -> GroupRequest:
    ballot = group.ballots[seats.topic(kind, key)] = GroupRequest(
        turn.core.new_number(), group, kind, key, turn.now
    )
    return ballot


def _join(turn: EngineContext, ballot: GroupRequest, operation: int, kind: TransferKind) -> None:
    turn.advance(ballot, BallotTrigger.CALL)
    ballot.operation, ballot.kind, ballot.began_at = operation, kind, turn.now
    turn.core.group_requests[operation] = ballot


def _reach_rank_0(turn: EngineContext, ballot: GroupRequest) -> None:
    group, seat = ballot.group, ballot.group.seats[0]
    if group.rank == 0:
        tallies.tally_of(turn, group, ballot.kind, ballot.key)
    elif seat.state is SeatState.EMPTY and (result := seats.enrol(turn, seat)):
        on_rank_0_lost(turn, group, seats.loss(seat, result))


def _claim(turn: EngineContext, ballot: GroupRequest, operation: int) -> None:
    """A call that comes before its caller could know of the outcome is that request, and no retry."""
    _drop_unclaimed(turn, ballot, BallotTrigger.CALL)
    turn.emit(Adopt(ballot.id, operation, _skip(turn, ballot, operation)))


def _skip(turn: EngineContext, ballot: GroupRequest, operation: int) -> Outcome:
    """The request has already failed, so this rank's part ends without beginning."""
    outcome = _failure(ballot)
    turn.emit(Report(operation, outcome))
    return outcome


def _drop_unclaimed(turn: EngineContext, ballot: GroupRequest, trigger: BallotTrigger) -> None:
    turn.advance(ballot, trigger)
    del turn.core.unclaimed[ballot.id]
    topic = seats.topic(ballot.kind, ballot.key)
    ballot.group.unclaimed[topic].remove(ballot)
    if not ballot.group.unclaimed[topic]:
        del ballot.group.unclaimed[topic]


def _stop(turn: EngineContext, ballot: GroupRequest, result: Result) -> None:
    ballot.result = result
    turn.core.timers.clear(ballot)
    if part := turn.core.operations.get(ballot.operation):
        cancel(turn, part, result)


def _vote(turn: EngineContext, ballot: GroupRequest, outcome: Outcome) -> None:
    _say(turn, ballot, Vote, Result(outcome.status, "" if outcome.ok else reasons.clause(outcome.reason)))


def _say(turn: EngineContext, ballot: GroupRequest, motion: type[Vote | Abort], result: Result) -> None:
    group = ballot.group
    seats.post(turn, group.seats[0], motion(group.name, ballot.kind, ballot.key, result.status, result.cause))


def _announce(turn: EngineContext, ballot: GroupRequest) -> None:
    core, group, topic = turn.core, ballot.group, seats.topic(ballot.kind, ballot.key)
    del group.ballots[topic]
    core.timers.clear(ballot)
    if ballot.operation:
        del core.group_requests[ballot.operation]
    else:
        core.unclaimed[ballot.id] = ballot
        group.unclaimed.setdefault(topic, []).append(ballot)
    ok = ballot.result.status is Status.OK
    if core.shut_down and not ok:
        ballot.result = reasons.SHUT_DOWN
    if not ok and seats.receives(ballot.kind):
        _release_the_sources(turn, ballot)
    seats.release_links(turn, group)
    outcome = ballot.outcome if ok and ballot.outcome else _failure(ballot)
    waited = max(0.0, turn.now - ballot.began_at - outcome.seconds)
    outcome = attrs.evolve(outcome, confirming=outcome.confirming + waited)
    turn.emit(Announce(group.name, ballot.id, ballot.operation, outcome, ballot.peer_bytes if ok else {}))


def _release_the_sources(turn: EngineContext, ballot: GroupRequest) -> None:
    """If this rank has had its share, they may be waiting for one that will now never come."""
    if ballot.outcome and ballot.outcome.ok:
        notice = pull_endings.abandonment(ballot.key, None, ballot.result)
        for address in ballot.peer_bytes or [ballot.outcome.peer]:
            if link := turn.core.routes.get(address):
                turn.tell(link, notice)


def _failure(ballot: GroupRequest) -> Outcome:
    """Whatever this rank's own part came to, it has received nothing that it may use."""
    status, reason = ballot.result.status, reasons.sentence(ballot.kind, ballot.key, "", ballot.result)
    if ballot.outcome is None:
        return Outcome(key=ballot.key, kind=ballot.kind, status=status, reason=reason)
    aux = ballot.outcome.aux if ballot.kind in ("offer", "push") else b""
    return attrs.evolve(ballot.outcome, status=status, reason=reason, aux=aux, nbytes=0)
