"""Every rank's part: run its own transfer, vote when that has drained, and pass on rank 0's decision."""

from collections.abc import Callable, Collection
from typing import Any

import attrs

from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.events import BackedOut, Collected, TransferCall
from fsmkv.entities.messages import Decision, Halt, ProtocolError, Veto, Vote
from fsmkv.entities.outcome import Outcome, Status, TransferKind, Verdict
from fsmkv.entities.records import NEVER, UNDECIDED, Ballot, Group, LinkRequest, Offer, Pull, Seat
from fsmkv.errors import Error
from fsmkv.handlers import reasons
from fsmkv.handlers.cancelling import cancel
from fsmkv.handlers.groups import seats, tallies
from fsmkv.handlers.receiving import invitations, pull_endings
from fsmkv.handlers.sending import offers
from fsmkv.handlers.turn import Turn
from fsmkv.machines.group import BallotState, BallotTrigger, SeatState


def on_call(turn: Turn, call: TransferCall, start: Callable[[Turn, Any], None]) -> None:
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


def on_reported(turn: Turn, ballot: Ballot, report: Report) -> None:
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


def can_vote_again(ballot: Ballot, since: float) -> bool:
    """Whether it began no earlier than that, and nobody has halted it or objected."""
    return ballot.began_at >= since and ballot.verdict == UNDECIDED


def vote_again(turn: Turn, ballot: Ballot) -> None:
    if ballot.outcome:
        _vote(turn, ballot, ballot.outcome)


def on_due(turn: Turn, ballot: Ballot) -> None:
    object_to(turn, ballot, Verdict(Status.TIMEOUT, "its time ran out"))


def object_to(turn: Turn, ballot: Ballot, verdict: Verdict) -> None:
    """This rank's part is over, but its caller will not wait for the rest."""
    turn.advance(ballot, BallotTrigger.OBJECT)
    ballot.verdict = verdict
    turn.core.timers.clear(ballot)
    _say(turn, ballot, Veto, verdict)


def on_backed_out(turn: Turn, event: BackedOut) -> None:
    group, verb = turn.core.groups[event.group], "declined" if event.kind == "pull" else "refused"
    seats.post(
        turn,
        group.seats[0],
        Veto(group.name, event.kind, event.key, Status.DECLINED, f"its caller {verb} it"),
    )


def on_halt(turn: Turn, seat: Seat, halt: Halt) -> None:
    group = seat.group
    ballot = group.ballots.get(seats.topic(halt.kind, halt.key))
    if ballot is None:
        if group.rank:
            seats.require_room(turn, len(group.ballots))
        ballot = _open(turn, group, halt.kind, halt.key)
    turn.advance_for_peer(ballot, BallotTrigger.HALT)
    _stop(turn, ballot, Verdict(halt.status, reasons.printable(halt.cause)))
    if ballot.state is BallotState.ABSENT:
        if seats.receives(ballot.kind):
            invitations.give_up(turn, ballot.key)
        elif ballot.kind != "copy":
            offers.give_up(turn, ballot.key)
        _say(turn, ballot, Vote, Verdict(Status.CANCELLED, "its caller made no such call"))


def on_decision(turn: Turn, seat: Seat, decision: Decision) -> None:
    ballot = seat.group.ballots.get(seats.topic(decision.kind, decision.key))
    if ballot is None or (decision.status is Status.OK and not (ballot.outcome and ballot.outcome.ok)):
        raise ProtocolError("a decision that this rank's vote does not allow")
    turn.advance_for_peer(ballot, BallotTrigger.DECIDED)
    ballot.verdict = Verdict(decision.status, reasons.printable(decision.cause))
    _announce(turn, ballot)


def on_rank_0_lost(turn: Turn, group: Group, verdict: Verdict, sparing: Collection[Ballot] = ()) -> None:
    for ballot in [each for each in group.ballots.values() if each not in sparing]:
        turn.advance(ballot, BallotTrigger.LEADER_LOST)
        _stop(turn, ballot, verdict)
        if ballot.state is not BallotState.ORPHANED:
            _announce(turn, ballot)


def on_collected(turn: Turn, event: Collected) -> None:
    if ballot := turn.core.unclaimed.get(event.ballot):  # unless another thread has claimed it meanwhile
        _drop_unclaimed(turn, ballot, BallotTrigger.COLLECTED)


def _open(turn: Turn, group: Group, kind: TransferKind, key: str) -> Ballot:
    ballot = group.ballots[seats.topic(kind, key)] = Ballot(
        turn.core.new_number(), group, kind, key, turn.now
    )
    return ballot


def _join(turn: Turn, ballot: Ballot, operation: int, kind: TransferKind) -> None:
    turn.advance(ballot, BallotTrigger.CALL)
    ballot.operation, ballot.kind, ballot.began_at = operation, kind, turn.now
    turn.core.ballots[operation] = ballot


def _reach_rank_0(turn: Turn, ballot: Ballot) -> None:
    group, seat = ballot.group, ballot.group.seats[0]
    if group.rank == 0:
        tallies.tally_of(turn, group, ballot.kind, ballot.key)
    elif seat.state is SeatState.EMPTY and (verdict := seats.enrol(turn, seat)):
        on_rank_0_lost(turn, group, seats.loss(seat, verdict))


def _claim(turn: Turn, ballot: Ballot, operation: int) -> None:
    """A call that comes before its caller could know of the outcome is that request, and no retry."""
    _drop_unclaimed(turn, ballot, BallotTrigger.CALL)
    turn.emit(Adopt(ballot.id, operation, _skip(turn, ballot, operation)))


def _skip(turn: Turn, ballot: Ballot, operation: int) -> Outcome:
    """The request has already failed, so this rank's part ends without beginning."""
    outcome = _failure(ballot)
    turn.emit(Report(operation, outcome))
    return outcome


def _drop_unclaimed(turn: Turn, ballot: Ballot, trigger: BallotTrigger) -> None:
    turn.advance(ballot, trigger)
    del turn.core.unclaimed[ballot.id]
    topic = seats.topic(ballot.kind, ballot.key)
    ballot.group.unclaimed[topic].remove(ballot)
    if not ballot.group.unclaimed[topic]:
        del ballot.group.unclaimed[topic]


def _stop(turn: Turn, ballot: Ballot, verdict: Verdict) -> None:
    ballot.verdict = verdict
    turn.core.timers.clear(ballot)
    if part := turn.core.operations.get(ballot.operation):
        cancel(turn, part, verdict)


def _vote(turn: Turn, ballot: Ballot, outcome: Outcome) -> None:
    _say(turn, ballot, Vote, Verdict(outcome.status, "" if outcome.ok else reasons.clause(outcome.reason)))


def _say(turn: Turn, ballot: Ballot, motion: type[Vote | Veto], verdict: Verdict) -> None:
    group = ballot.group
    seats.post(
        turn, group.seats[0], motion(group.name, ballot.kind, ballot.key, verdict.status, verdict.cause)
    )


def _announce(turn: Turn, ballot: Ballot) -> None:
    core, group, topic = turn.core, ballot.group, seats.topic(ballot.kind, ballot.key)
    del group.ballots[topic]
    core.timers.clear(ballot)
    if ballot.operation:
        del core.ballots[ballot.operation]
    else:
        core.unclaimed[ballot.id] = ballot
        group.unclaimed.setdefault(topic, []).append(ballot)
    ok = ballot.verdict.status is Status.OK
    if core.shut_down and not ok:
        ballot.verdict = reasons.SHUT_DOWN
    if not ok and seats.receives(ballot.kind):
        _release_the_sources(turn, ballot)
    seats.release_links(turn, group)
    outcome = ballot.outcome if ok and ballot.outcome else _failure(ballot)
    waited = max(0.0, turn.now - ballot.began_at - outcome.seconds)
    outcome = attrs.evolve(outcome, confirming=outcome.confirming + waited)
    turn.emit(Announce(group.name, ballot.id, ballot.operation, outcome, ballot.peer_bytes if ok else {}))


def _release_the_sources(turn: Turn, ballot: Ballot) -> None:
    """If this rank has had its share, they may be waiting for one that will now never come."""
    if ballot.outcome and ballot.outcome.ok:
        notice = pull_endings.abandonment(ballot.key, None, ballot.verdict)
        for address in ballot.peer_bytes or [ballot.outcome.peer]:
            if link := turn.core.routes.get(address):
                turn.tell(link, notice)


def _failure(ballot: Ballot) -> Outcome:
    """Whatever this rank's own part came to, it has received nothing that it may use."""
    status, reason = ballot.verdict.status, reasons.sentence(ballot.kind, ballot.key, "", ballot.verdict)
    if ballot.outcome is None:
        return Outcome(key=ballot.key, kind=ballot.kind, status=status, reason=reason)
    aux = ballot.outcome.aux if ballot.kind in ("offer", "push") else b""
    return attrs.evolve(ballot.outcome, status=status, reason=reason, aux=aux, nbytes=0)
