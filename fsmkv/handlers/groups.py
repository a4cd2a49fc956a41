"""The ranks of one server acting as one. `machines/group.py` explains the protocol.

Each rank makes its `Transceiver` when it likes, and waits for no other. It talks with rank 0 on one link of
its own choosing, and stays a member until that link closes. So the two ends always come to agree that it is
lost, and what is said between them arrives in order or not at all.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import attrs

from fsmkv.entities import limits
from fsmkv.entities.effects import Adopt, Announce, Report
from fsmkv.entities.events import BackedOut, Collected, GroupCalled, TransferCall
from fsmkv.entities.messages import (
    Abort,
    Decision,
    GroupFailed,
    GroupMessage,
    Halt,
    Join,
    JoinRequest,
    Membership,
    ProtocolError,
    Vote,
)
from fsmkv.entities.outcome import ROLES, SUCCESS, Outcome, Result, Status, TransferKind, topic
from fsmkv.entities.records import (
    NEVER,
    UNDECIDED,
    Copy,
    Group,
    GroupRequest,
    Link,
    LinkRequest,
    Member,
    Offer,
    Pull,
    Tally,
    Transfer,
)
from fsmkv.errors import Error
from fsmkv.handlers import copies, offers, pulls, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.copy import CopyTrigger
from fsmkv.machines.group import (
    MemberState,
    MemberTrigger,
    RequestState,
    RequestTrigger,
    TallyState,
    TallyTrigger,
)
from fsmkv.machines.link import UP
from fsmkv.machines.offer import OfferTrigger
from fsmkv.machines.pull import PullTrigger
from fsmkv.machines.shutdown import SHUT_DOWN

Said = TypeVar("Said", bound=GroupMessage)

JOINED_AGAIN = Result(Status.PEER_LOST, "the rank joined again, on another link")
REPLACED = Result(Status.PEER_LOST, "another engine has taken its place")


# Every rank's part: run its own transfer, vote when that has drained, and pass on rank 0's decision.


def on_call(ctx: EngineContext, call: TransferCall, start: Callable[[EngineContext, Any], None]) -> None:
    group, name = ctx.core.groups[call.group], topic(call.kind, call.key)
    request = group.requests.get(name)
    if request and request.operation:
        raise Error(f"key {call.key!r} is still open: its group has not decided the {request.kind}")
    if name in group.unclaimed:
        # A call that comes before its caller could know of the outcome is that request, and no retry.
        request = group.unclaimed[name][0]
        _drop_unclaimed(ctx, request, RequestTrigger.CALL)
        ctx.emit(Adopt(request.id, call.operation, _skip(ctx, request, call.operation)))
    elif request:
        _note_call(ctx, request, call)
        request.outcome = _skip(ctx, request, call.operation)
    else:
        start(ctx, call)  # first, as it may raise
        request = _open(ctx, group, call.kind, call.key)
        _note_call(ctx, request, call)
        part = ctx.core.operations.get(call.operation)
        request.part = None if isinstance(part, LinkRequest) else part
        _reach_leader(ctx, request)


def on_reported(ctx: EngineContext, request: GroupRequest, report: Report) -> None:
    deadline = request.part.deadline if isinstance(request.part, Offer | Pull) else NEVER
    spares_offers = isinstance(request.part, Offer | Pull) and request.part.result.spares_offers
    ctx.advance(request, RequestTrigger.DRAINED)
    outcome = report.outcome
    request.part, request.outcome, request.peer_bytes = None, outcome, report.peer_bytes
    if request.state is RequestState.ENDED:
        _announce(ctx, request)
        return
    if outcome.ok:
        ctx.core.timers.set(request, ctx.now + ctx.core.settings.timeout if deadline == NEVER else deadline)
    _vote(ctx, request, outcome, spares_offers=spares_offers)
    if outcome.ok and request.result == reasons.WITHDRAWN:
        _tell_leader(ctx, request, Abort, reasons.WITHDRAWN)


def withdraw(ctx: EngineContext, request: GroupRequest) -> None:
    """If it is too late for this rank's part, the others may still be in time. They hear after its vote."""
    if request.result == UNDECIDED:
        request.result = reasons.WITHDRAWN
        if isinstance(request.part, Pull):
            pulls.withdraw(ctx, request.part, reasons.WITHDRAWN)
        else:
            _tell_leader(ctx, request, Abort, reasons.WITHDRAWN)


def on_request_due(ctx: EngineContext, request: GroupRequest) -> None:
    abort(ctx, request, Result(Status.TIMEOUT, "its time ran out"))


def abort(ctx: EngineContext, request: GroupRequest, result: Result) -> None:
    """This rank's part is over, but its caller will not wait for the rest."""
    ctx.advance(request, RequestTrigger.ABORT)
    request.result = result
    ctx.core.timers.clear(request)
    _tell_leader(ctx, request, Abort, result)


def on_backed_out(ctx: EngineContext, event: BackedOut) -> None:
    group = ctx.core.groups[event.group]
    cause = f"its caller {'declined' if event.kind == 'pull' else 'refused'} it"
    _post(ctx, group.members[0], Abort(group.name, event.kind, event.key, Status.DECLINED, cause))


def on_collected(ctx: EngineContext, event: Collected) -> None:
    if request := ctx.core.unclaimed.get(event.request):  # unless another thread has claimed it meanwhile
        _drop_unclaimed(ctx, request, RequestTrigger.COLLECTED)


def cancel_transfer(ctx: EngineContext, transfer: Transfer, result: Result) -> None:
    match transfer:
        case Offer() if result.spares_offers:
            offers.end_with_its_readers(ctx, transfer, result)
        case Offer():
            offers.end(ctx, transfer, OfferTrigger.CANCEL, result)
        case Pull() if result.spares_offers:
            pulls.withdraw(ctx, transfer, result)
        case Pull():
            pulls.fail(ctx, transfer, PullTrigger.CANCEL, result)
        case Copy():
            copies.fail(ctx, transfer, CopyTrigger.CANCEL, result)


def _on_halt(ctx: EngineContext, leader: Member, halt: Halt) -> None:
    group = leader.group
    request = group.requests.get(topic(halt.kind, halt.key))
    if request is None:
        if group.rank:
            _require_room(ctx, len(group.requests))
        request = _open(ctx, group, halt.kind, halt.key)
    ctx.advance_for_peer(request, RequestTrigger.HALT)
    _stop(ctx, request, _result_of(halt))
    if request.state is RequestState.ABSENT:
        if ROLES[request.kind] == "receive":
            pulls.on_group_failed(ctx, request.key)
        elif ROLES[request.kind] == "send":
            offers.on_group_failed(ctx, request.key)
        _tell_leader(ctx, request, Vote, Result(Status.CANCELLED, "its caller made no such call"))


def _on_decision(ctx: EngineContext, leader: Member, decision: Decision) -> None:
    request = leader.group.requests.get(topic(decision.kind, decision.key))
    if request is None or (decision.status is Status.OK and not (request.outcome and request.outcome.ok)):
        raise ProtocolError("a decision that this rank's vote does not allow")
    ctx.advance_for_peer(request, RequestTrigger.DECIDED)
    request.result = _result_of(decision)
    _announce(ctx, request)


def _result_of(message: GroupMessage, preface: str = "") -> Result:
    cause = preface + reasons.printable(message.cause)
    return Result(message.status, cause, spares_offers=message.spares_offers)


def _fail_alone(ctx: EngineContext, group: Group, result: Result, sparing: Collection[GroupRequest]) -> None:
    for request in [each for each in group.requests.values() if each not in sparing]:
        ctx.advance(request, RequestTrigger.LEADER_LOST)
        _stop(ctx, request, result)
        if request.state is not RequestState.ORPHANED:
            _announce(ctx, request)


def _open(ctx: EngineContext, group: Group, kind: TransferKind, key: str) -> GroupRequest:
    request = GroupRequest(ctx.core.new_number(), group, kind, key, ctx.now)
    group.requests[topic(kind, key)] = request
    return request


def _note_call(ctx: EngineContext, request: GroupRequest, call: TransferCall) -> None:
    ctx.advance(request, RequestTrigger.CALL)
    request.operation, request.kind, request.began_at = call.operation, call.kind, ctx.now
    ctx.core.group_requests[call.operation] = request


def _reach_leader(ctx: EngineContext, request: GroupRequest) -> None:
    group, leader = request.group, request.group.members[0]
    if group.rank == 0:
        _tally_of(ctx, group, request.kind, request.key)
    elif leader.state is MemberState.UNJOINED and (result := _join(ctx, leader)):
        _fail_alone(ctx, group, _loss(leader, result), sparing=())


def _skip(ctx: EngineContext, request: GroupRequest, operation: int) -> Outcome:
    """The request has already failed, so this rank's part ends without beginning."""
    outcome = _failure(request)
    ctx.emit(Report(operation, outcome))
    return outcome


def _stop(ctx: EngineContext, request: GroupRequest, result: Result) -> None:
    request.result = result
    ctx.core.timers.clear(request)
    if request.part and request.operation in ctx.core.operations:
        cancel_transfer(ctx, request.part, result)


def _vote(
    ctx: EngineContext, request: GroupRequest, outcome: Outcome, *, spares_offers: bool = False
) -> None:
    cause = "" if outcome.ok else reasons.clause(outcome.reason)
    _tell_leader(ctx, request, Vote, Result(outcome.status, cause, spares_offers=spares_offers))


def _tell_leader(ctx: EngineContext, request: GroupRequest, kind: type[Vote | Abort], result: Result) -> None:
    _post(ctx, request.group.members[0], _message(kind, request, result))


def _message(kind: type[Said], about: GroupRequest | Tally, result: Result) -> Said:
    return kind(about.group.name, about.kind, about.key, result.status, result.cause, result.spares_offers)


def _announce(ctx: EngineContext, request: GroupRequest) -> None:
    core, group, name = ctx.core, request.group, topic(request.kind, request.key)
    del group.requests[name]
    core.timers.clear(request)
    if request.operation:
        del core.group_requests[request.operation]
    else:
        core.unclaimed[request.id] = request
        group.unclaimed.setdefault(name, []).append(request)
    ok = request.result.status is Status.OK
    if not ok and core.shutdown.state in SHUT_DOWN:
        request.result = reasons.SHUT_DOWN
    if not ok and ROLES[request.kind] == "receive":
        _tell_the_sources(ctx, request)
    if not group.is_busy:  # an unlink waits for the group's requests, as it does for transfers
        for member in group.members.values():
            if member.link:
                ctx.release(member.link)
    outcome = request.outcome if ok and request.outcome else _failure(request)
    waited = max(0.0, ctx.now - request.began_at - outcome.seconds)
    outcome = attrs.evolve(outcome, confirming=outcome.confirming + waited)
    ctx.emit(Announce(group.name, request.id, request.operation, outcome, request.peer_bytes if ok else {}))


def _tell_the_sources(ctx: EngineContext, request: GroupRequest) -> None:
    """If this rank has had its share, they may be waiting for one that will now never come."""
    if request.outcome and request.outcome.ok:
        result = request.result
        news = GroupFailed(
            request.key, reasons.without_decline(result.status), result.cause, result.spares_offers
        )
        for address in request.peer_bytes or [request.outcome.peer]:
            if link := ctx.core.routes.get(address):
                ctx.send(link, news)


def _failure(request: GroupRequest) -> Outcome:
    """Whatever this rank's own part came to, it has received nothing that it may use."""
    status, reason = request.result.status, reasons.sentence(request.kind, request.key, "", request.result)
    if request.outcome is None:
        return Outcome(key=request.key, kind=request.kind, status=status, reason=reason)
    aux = request.outcome.aux if ROLES[request.kind] == "send" else b""
    return attrs.evolve(request.outcome, status=status, reason=reason, aux=aux, nbytes=0)


def _drop_unclaimed(ctx: EngineContext, request: GroupRequest, trigger: RequestTrigger) -> None:
    ctx.advance(request, trigger)
    del ctx.core.unclaimed[request.id]
    unclaimed, name = request.group.unclaimed, topic(request.kind, request.key)
    unclaimed[name].remove(request)
    if not unclaimed[name]:
        del unclaimed[name]


# Rank 0's part: count the votes, halt the rest at the first failure, and decide.


def _on_vote(ctx: EngineContext, member: Member, vote: Vote) -> None:
    group = member.group
    if member.rank and topic(vote.kind, vote.key) not in group.tallies:
        _require_room(ctx, len(group.tallies))
    tally = _tally_of(ctx, group, vote.kind, vote.key)
    if member.rank not in tally.awaited and member.rank not in tally.lost:
        raise ProtocolError("a second vote on one request")
    ctx.advance(tally, TallyTrigger.VOTE)
    tally.awaited.discard(member.rank)
    tally.lost.discard(member.rank)
    if vote.status is Status.OK:
        tally.successes += 1
    else:
        _fail(ctx, tally, _result_of(vote, f"at rank {member.rank} of its group, "))
    _decide_if_all_in(ctx, tally)


def _on_abort(ctx: EngineContext, member: Member, message: Abort) -> None:
    """One that crossed the decision finds no tally, or a later one in which that rank has not voted.

    A decline or a refusal names the key, and not an attempt.
    """
    tally = member.group.tallies.get(topic(message.kind, message.key))
    if tally is None or member.rank in tally.lost:
        return
    if member.rank in tally.awaited and message.status is not Status.DECLINED:
        return
    result = _result_of(message, f"at rank {member.rank} of its group, ")
    if message.status is Status.TIMEOUT:
        lack = f"while rank {min(tally.awaited)} had not finished, or not made the call"
        result = Result(Status.TIMEOUT, f"{result.cause} {lack}")
    _fail(ctx, tally, result)


def _tally_of(ctx: EngineContext, group: Group, kind: TransferKind, key: str) -> Tally:
    """A new one seeks out the ranks that are not there, and so learns of any that has died."""
    name = topic(kind, key)
    if name not in group.tallies:
        tally = group.tallies[name] = Tally(ctx.core.new_number(), group, kind, key, set(group.members))
        ctx.advance(tally, TallyTrigger.OPEN)
        for member in group.members.values():
            if member.rank and member.state is MemberState.UNJOINED and (result := _ask_to_join(ctx, member)):
                _write_off(ctx, tally, member, _loss(member, result))
    return group.tallies[name]


def _write_off(ctx: EngineContext, tally: Tally, member: Member, result: Result) -> None:
    """This outweighs any earlier failure, as it is all that the lost rank can know."""
    tally.awaited.discard(member.rank)
    tally.lost.add(member.rank)
    _fail(ctx, tally, result)
    if tally.result.status is not Status.PEER_LOST:
        tally.result = result


def _fail(ctx: EngineContext, tally: Tally, result: Result) -> None:
    was = tally.state
    ctx.advance(tally, TallyTrigger.FAIL)
    if was is TallyState.COUNTING:
        tally.result = result
        for rank in sorted(tally.awaited):
            _tell_member(ctx, tally, tally.group.members[rank], Halt)
    elif _is_an_echo(tally.result) and result.spares_offers and not _is_an_echo(result):
        tally.result = result


def _is_an_echo(result: Result) -> bool:
    """A source may tell one rank that its turn is gone before the rank that gave it back has said why."""
    return result.spares_offers and result.cause.endswith(reasons.GIVEN_BACK.cause)


def _decide_if_all_in(ctx: EngineContext, tally: Tally) -> None:
    if tally.awaited:
        return
    ctx.advance(tally, TallyTrigger.ALL_IN)
    if tally.result.spares_offers and tally.successes == tally.group.size:
        tally.result = SUCCESS  # The withdrawal came too late for every rank, and the offers are used up.
    del tally.group.tallies[topic(tally.kind, tally.key)]
    for member in tally.group.members.values():
        if member.rank not in tally.lost:
            _tell_member(ctx, tally, member, Decision)


def _tell_member(ctx: EngineContext, tally: Tally, member: Member, kind: type[Halt | Decision]) -> None:
    _post(ctx, member, _message(kind, tally, tally.result))


# Messages between members.


def on_message(ctx: EngineContext, link: Link, message: GroupMessage) -> None:
    member = link.members.get(message.group)
    is_for_leader = isinstance(message, Vote | Abort)
    if member is None or member.state is not MemberState.JOINED or is_for_leader != (member.group.rank == 0):
        raise ProtocolError(f"a {type(message).__name__} from outside its place in the group")
    deliver(ctx, member, message)


def deliver(ctx: EngineContext, sender: Member, message: GroupMessage) -> None:
    match message:
        case Vote():
            _on_vote(ctx, sender, message)
        case Abort():
            _on_abort(ctx, sender, message)
        case Halt():
            _on_halt(ctx, sender, message)
        case Decision():
            _on_decision(ctx, sender, message)


def _post(ctx: EngineContext, member: Member, message: Vote | Abort | Halt | Decision) -> None:
    if member.rank == member.group.rank:
        ctx.to_itself.append((member, message))
    elif member.link and member.state is MemberState.JOINED:
        ctx.send(member.link, message)


def _require_room(ctx: EngineContext, open_requests: int) -> None:
    """For a request that another rank brings up."""
    if open_requests + len(ctx.core.unclaimed) >= limits.MAX_GROUP_REQUESTS:
        raise ProtocolError(f"a request beyond the {limits.MAX_GROUP_REQUESTS:,} undecided or uncollected")


# Joining.


def on_group_called(ctx: EngineContext, call: GroupCalled) -> None:
    group = _group(ctx, call.group, call.rank, len(call.addresses))
    if isinstance(group, str):
        raise Error(f"the engine cannot join {group}")
    group.addresses = call.addresses
    for member in group.members.values():
        if group.rank and member.state is MemberState.UNJOINED:
            _join(ctx, member)  # if it cannot, the first call tries again and says why
        elif member.state is MemberState.ASKED and not member.link and (result := _ask_to_join(ctx, member)):
            _lose(ctx, member, result)


def on_join_request(ctx: EngineContext, link: Link, message: JoinRequest) -> Link | None:
    """If it is from a new rank 0, the old one has gone without a word. Returns the link to that, to close."""
    group = _named_by_a_peer(ctx, message, message.rank)
    leader = group.members[0]
    if not ((old := leader.link) and old.state in UP and not old.leads_to_same(link)):
        if leader.state is MemberState.UNJOINED:
            _join(ctx, leader, link)
        return None
    # Calls made since the old one was last heard may be the new one's, unless they have already failed.
    recent = [each for each in group.requests.values() if each.began_at >= old.heard_at]
    unheard = [request for request in recent if request.result == UNDECIDED]
    _lose(ctx, leader, REPLACED, sparing=unheard)
    _join(ctx, leader, link)
    for request in unheard:
        if request.outcome:
            _vote(ctx, request, request.outcome)
    return old


def on_join(ctx: EngineContext, link: Link, message: Join) -> Link | None:
    """Returns any link on which that rank had joined before, to close."""
    member = _named_by_a_peer(ctx, message, 0).members[message.rank]
    holder = link.members.get(message.group)
    if holder and (holder is not member or member.state is MemberState.JOINED):
        raise ProtocolError("a second Join for one group")
    if old := member.link if member.state is MemberState.JOINED else None:
        _lose(ctx, member, JOINED_AGAIN)
    _note_joined(ctx, member, link)
    for tally in member.group.tallies.values():
        if tally.state is TallyState.HALTING and member.rank in tally.awaited:
            _tell_member(ctx, tally, member, Halt)
    return old


def _named_by_a_peer(ctx: EngineContext, message: Membership, rank: int) -> Group:
    group = _group(ctx, message.group, rank, message.ranks)
    if isinstance(group, str):
        raise ProtocolError(f"a call to {group}")
    return group


def _group(ctx: EngineContext, name: str, rank: int, size: int) -> Group | str:
    """The group, or what is wrong with it."""
    core = ctx.core
    if name not in core.groups:
        if len(core.groups) >= limits.MAX_GROUPS:
            return f"a group beyond the limit of {limits.MAX_GROUPS:,}"
        group = core.groups[name] = Group(name, rank, size)
        group.members = {each: Member(core.new_number(), group, each) for each in range(1 if rank else size)}
    group = core.groups[name]
    if (group.rank, group.size) != (rank, size):
        return f"a group as rank {rank} of {size}, in which it is rank {group.rank} of {group.size}"
    return group


def _join(ctx: EngineContext, leader: Member, link: Link | None = None) -> Result | None:
    """Join rank 0, or say why it cannot be reached."""
    group = leader.group
    reached = link or _reach(ctx, leader)
    if isinstance(reached, Result):
        return reached
    _note_joined(ctx, leader, reached)
    ctx.send(reached, Join(group.name, group.rank, group.size))
    return None


def _ask_to_join(ctx: EngineContext, member: Member) -> Result | None:
    """Until rank 0 has its `Transceiver` it knows no addresses, and can only wait."""
    group = member.group
    if group.addresses:
        link = _reach(ctx, member)
        if isinstance(link, Result):
            return link
        member.link, link.members[group.name] = link, member
        ctx.send(link, JoinRequest(group.name, member.rank, group.size))
    if member.state is MemberState.UNJOINED:
        ctx.advance(member, MemberTrigger.ASK)
        ctx.core.timers.set(member, ctx.now + routes.longest_silence(ctx))
    return None


def _reach(ctx: EngineContext, member: Member) -> Link | Result:
    link = routes.reach(ctx, member.group.addresses[member.rank])
    if isinstance(link, Link) and member.group.name in link.members:
        return Result(Status.INVALID, "another rank of the group is at its address")
    return link


def _note_joined(ctx: EngineContext, member: Member, link: Link) -> None:
    ctx.advance(member, MemberTrigger.JOIN)
    _leave_link(ctx, member)
    member.link, link.members[member.group.name] = link, member


# When rank 0 and another rank lose each other.


def on_link_lost(ctx: EngineContext, link: Link, result: Result) -> None:
    for member in list(link.members.values()):
        _lose(ctx, member, result)


def on_member_due(ctx: EngineContext, member: Member) -> None:
    cause = f"it did not answer within {reasons.seconds(routes.longest_silence(ctx))}"
    _lose(ctx, member, Result(Status.PEER_LOST, cause))


def _lose(ctx: EngineContext, member: Member, result: Result, sparing: Collection[GroupRequest] = ()) -> None:
    group, result = member.group, _loss(member, result)
    ctx.advance(member, MemberTrigger.LOST)
    _leave_link(ctx, member)
    if group.rank:
        _fail_alone(ctx, group, result, sparing)
    for tally in list(group.tallies.values()):
        _write_off(ctx, tally, member, result)
        _decide_if_all_in(ctx, tally)


def _loss(member: Member, result: Result) -> Result:
    """The same status on either side, so that a rank that was only cut off agrees with the rest."""
    addresses = member.group.addresses
    address = addresses[member.rank] if addresses else member.link and member.link.address
    where = f" ({address})" if address else ""
    cause = f"rank {member.rank} of its group{where} was lost: {result.cause}"
    return Result(Status.PEER_LOST, cause, spares_offers=result.spares_offers)


def _leave_link(ctx: EngineContext, member: Member) -> None:
    ctx.core.timers.clear(member)
    if link := member.link:
        del link.members[member.group.name]
        for number, (_, message) in list(link.unsent.items()):
            if isinstance(message, Membership | GroupMessage) and message.group == member.group.name:
                del link.unsent[number]
        ctx.release(link)
        member.link = None
