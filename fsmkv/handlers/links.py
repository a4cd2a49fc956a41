"""A link's life: how it comes up at either end, how it ends, and what then becomes of all that depends on it.

A transfer that its peer has not taken up outlives its link, and starts again on another. That happens when
the link is lost, or when it has gone quiet and a *replacement* comes up first. A quiet link may be only slow,
so nothing leaves it until there is somewhere better to go.
"""

from collections.abc import Callable
from typing import Literal

import msgspec

from fsmkv.entities import limits
from fsmkv.entities.effects import Disconnect, LookUp, SendMessage
from fsmkv.entities.events import (
    Accepted,
    Connected,
    DataConnectionBroke,
    DialFailed,
    LinkBroke,
    LinkCalled,
    LookedUp,
    Peer,
    UnlinkCalled,
)
from fsmkv.entities.messages import (
    Abandon,
    Decline,
    Goodbye,
    GroupMessage,
    Join,
    JoinRequest,
    Membership,
    Notice,
    TurnAway,
    Welcome,
)
from fsmkv.entities.outcome import SUCCESS, Outcome, Result, Status
from fsmkv.entities.records import NEVER, Link, LinkRequest, Offer
from fsmkv.handlers import groups, offers, pulls, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.link import (
    CLIENT_LINK,
    COMING_UP,
    SERVER_LINK,
    UNCONNECTED,
    UP,
    LinkRequestTrigger,
    LinkState,
    LinkTrigger,
)
from fsmkv.machines.pull import InvitationState, PullTrigger
from fsmkv.machines.shutdown import SHUT_DOWN

ENGINE_CLOSED = Result(Status.PEER_LOST, "the engine was closed")
_UNLINKED = Result(Status.PEER_LOST, "the link was unlinked")
_FORCED = Result(Status.PEER_LOST, "the link was unlinked by force")
_FAILURES_NAMED = 8


# Coming up, at the end that dials.


def on_connected(ctx: EngineContext, event: Connected) -> None:
    link = ctx.core.links.get(event.link)
    if link is None:
        ctx.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.CONNECTED, event.link)
        ctx.emit(Disconnect(event.link))
        return
    ctx.advance(link, LinkTrigger.CONNECTED)
    link.peer, link.dial_failure, link.heard_at = event.peer, None, ctx.now
    ctx.core.timers.set(link, ctx.now + limits.HANDSHAKE_SECONDS)
    if routes.is_stale(link.identity, link):
        close(ctx, link, LinkTrigger.TURN_AWAY, reasons.STALE_IDENTITY)


def on_welcome(ctx: EngineContext, link: Link, _: Welcome) -> None:
    ctx.advance_for_peer(link, LinkTrigger.WELCOME)
    ctx.core.links_coming_up -= 1
    link.loss = ""
    if link.identity:
        _forget_identity(ctx, link)
        _route_if_better(ctx, link)
    _come_up(ctx, link)
    pulls.on_link_up(ctx, link)
    for said_at, message in link.unsent.values():
        if isinstance(message, Abandon):
            message = msgspec.structs.replace(message, ago=message.ago + ctx.now - said_at)
        ctx.send(link, message)
    link.unsent.clear()
    for offer in list(link.pushes.values()):
        offers.on_destination_up(ctx, offer, link)
    for request in [request for request in link.requests.values() if request.kind == "link"]:
        _settle(ctx, request, link, SUCCESS)
    if link.unlink_when_up:
        routes.leave(ctx, link)
    elif quiet := link.replaces:
        _stand_down(link)
        ctx.core.routes[link.address] = link
        _replace(ctx, quiet, link)


def on_turn_away(ctx: EngineContext, link: Link, message: TurnAway) -> None:
    result = Result(message.status, f"the peer refused the link: {reasons.printable(message.cause)}")
    ctx.require_row(link, LinkTrigger.TURN_AWAY)
    close(ctx, link, LinkTrigger.TURN_AWAY, result)


def on_dial_failed(ctx: EngineContext, event: DialFailed) -> None:
    link = ctx.core.links.get(event.link)
    if link is None:
        ctx.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.DIAL_FAILED, event.link)
        return
    cause = reasons.printable(event.cause)
    if event.status is Status.PEER_LOST:
        may_be_there = event.symptom == "silent" or (event.symptom == "unreachable" and link.follows_silence)
        _try_again(ctx, link, cause, may_be_there=may_be_there)
    else:
        close(ctx, link, LinkTrigger.TURN_AWAY, _unmade(link, event.status, cause))


def _try_again(ctx: EngineContext, link: Link, cause: str, *, may_be_there: bool) -> None:
    routes.rest(ctx, link, LinkTrigger.DIAL_FAILED)
    link.peer, link.dial_failure = None, cause
    if may_be_there:
        link.unanswered_at = ctx.now
    _stand_down(link)  # the quiet link dials another at its next ping
    _give_up_on_unsent(ctx, link, _unmade(link, Status.PEER_LOST, cause), may_be_there=may_be_there)


def _unmade(link: Link, status: Status, cause: str) -> Result:
    return Result(status, reasons.after_loss(link, f"no link could be made: {cause}"))


def _give_up_on_unsent(ctx: EngineContext, link: Link, result: Result, *, may_be_there: bool) -> None:
    """A link() goes on to its own deadline, but transfers do not wait long where nobody listens.

    There, news of transfers that have ended is dropped at once: whoever comes was no part of them.
    """
    settings = ctx.core.settings

    def has_waited_enough(said_at: float, timeout: float) -> bool:
        refused_for = ctx.now - max(said_at, link.unanswered_at)
        return refused_for >= limits.TRANSFER_REDIAL_SECONDS or ctx.now - said_at >= timeout

    joining = [said_at for said_at, message in link.unsent.values() if isinstance(message, Membership)]
    if joining and has_waited_enough(joining[0], routes.longest_silence(ctx)):
        groups.on_link_lost(ctx, link, result)
    for number, (said_at, message) in list(link.unsent.items()):
        if isinstance(message, Membership | GroupMessage) or number not in link.unsent:
            continue
        source = link.sources.get(number)
        matters = source or number in link.pushes or isinstance(message, Decline) or may_be_there
        timeout = source.pull.timeout if source else max(settings.timeout, settings.lease)
        if matters and not has_waited_enough(said_at, timeout):
            continue
        del link.unsent[number]
        if source:
            pulls.fail(ctx, source.pull, PullTrigger.LINK_LOST, result, source)
        elif number in link.pushes:
            offers.on_destination_lost(ctx, link.pushes[number], link, result)
    ctx.release(link)


# Coming up, at the end that listens.


def on_accepted(ctx: EngineContext, event: Accepted) -> None:
    core = ctx.core
    link = Link(event.link, SERVER_LINK, event.peer.address, peer=event.peer)
    if objection := _objection(ctx, event.peer):
        ctx.advance(link, LinkTrigger.TURN_AWAY)
        ctx.emit(SendMessage(link.id, TurnAway(objection.status, objection.cause)))
        warning = f"{link.address} was refused a link: {objection.cause}"
        ctx.emit(Disconnect(link.id, None if objection is ENGINE_CLOSED else warning))
        return
    ctx.advance(link, LinkTrigger.ADMIT)
    core.links[link.id] = link
    _route_if_better(ctx, link)
    ctx.send(link, Welcome())
    _come_up(ctx, link)


def _route_if_better(ctx: EngineContext, link: Link) -> None:
    routed = ctx.core.routes.get(link.address)
    if routed is None or (routed.peer and not routed.leads_to_same(link)) or not routes.takes_work(routed):
        ctx.core.routes[link.address] = link


def _forget_identity(ctx: EngineContext, link: Link) -> None:
    if ctx.core.routes.get(link.identity) is link:
        del ctx.core.routes[link.identity]
    link.identity = ""


def _objection(ctx: EngineContext, peer: Peer) -> Result | None:
    core = ctx.core
    if core.shutdown.state in SHUT_DOWN:
        return ENGINE_CLOSED
    if siblings := core.peers.get(peer.incarnation):
        crowded = len(siblings) >= limits.MAX_LINKS_TO_ONE_PEER
        return Result(Status.LIMIT, f"the two already have {len(siblings)} links") if crowded else None
    crossing = peer.address in core.routes and core.routes[peer.address].state in COMING_UP
    if routes.is_full(core) and not crossing:
        return Result(Status.LIMIT, f"the engine has its limit of {core.settings.max_links} links")
    return None


def _come_up(ctx: EngineContext, link: Link) -> None:
    """It shows that the peer lives, which renews its leases on a link that a partition has left quiet."""
    if link.peer:
        siblings = ctx.core.peers.setdefault(link.peer.incarnation, [])
        siblings.append(link)
        for each in siblings:
            each.heard_at, each.silent_for = ctx.now, 0.0
    routes.schedule_beat(ctx, link)
    offers.on_link_up(ctx, link)


# Silence and faults.


def on_due(ctx: EngineContext, link: Link) -> None:
    if link.state is LinkState.RESTING:
        routes.dial(ctx, link)
    elif link.state is LinkState.GREETING:
        ctx.emit(Disconnect(link.id))
        _try_again(ctx, link, _silence(ctx, link), may_be_there=True)
    elif link.state is LinkState.FAILING:
        _lose(ctx, link, link.loss)
    else:
        _on_beat_due(ctx, link)


def on_broken(ctx: EngineContext, event: LinkBroke | DataConnectionBroke) -> None:
    link = ctx.core.links.get(event.link)
    cause = reasons.printable(event.cause)
    if link is None or link.state in UNCONNECTED:
        ctx.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.LOST, event.link)
    elif isinstance(event, LinkBroke) and event.is_corrupt:
        close(ctx, link, LinkTrigger.VIOLATION, Result(Status.PEER_LOST, cause))
    elif isinstance(event, LinkBroke) and event.is_violation:
        on_violation(ctx, link, cause)
    elif link.state is LinkState.GREETING:
        ctx.emit(Disconnect(link.id))
        _try_again(ctx, link, cause, may_be_there=False)
    elif isinstance(event, LinkBroke):
        _lose(ctx, link, reasons.after_loss(link, cause))
    elif link.state is not LinkState.FAILING:
        _lose_data(ctx, link, cause)


def on_violation(ctx: EngineContext, link: Link, offence: str) -> None:
    cause = f"the protocol was broken: the peer sent {reasons.printable(offence)}"
    close(ctx, link, LinkTrigger.VIOLATION, Result(Status.PEER_LOST, cause))


def _on_beat_due(ctx: EngineContext, link: Link) -> None:
    routes.count_silence(ctx, link)
    if link.silent_for >= routes.longest_silence(ctx):
        close(ctx, link, LinkTrigger.SILENCE, Result(Status.PEER_LOST, _silence(ctx, link)), is_fault=True)
        return
    if ctx.now >= link.answer_due_at:
        link.answer_due_at = NEVER
        ctx.advance(link, LinkTrigger.NO_ANSWER)
        ctx.release(link)
    if routes.is_in_doubt(ctx, link):
        _doubt(ctx, link)
    routes.beat(ctx, link)


def _silence(ctx: EngineContext, link: Link) -> str:
    return f"the peer was silent for {reasons.seconds(ctx.now - link.heard_at)}"


def _lose_data(ctx: EngineContext, link: Link, cause: str) -> None:
    """New transfers take a new link at once. The old ones wait to hear whether the peer meant it."""
    ctx.advance(link, LinkTrigger.DATA_LOST)
    link.loss = f"a data connection failed: {cause}"
    ctx.core.timers.set(link, ctx.now + limits.LAST_WORDS_SECONDS)
    pulls.retract(ctx, link)
    offers.on_data_lost(ctx, link)


def _lose(ctx: EngineContext, link: Link, cause: str) -> None:
    close(ctx, link, LinkTrigger.LOST, Result(Status.PEER_LOST, f"the link was lost: {cause}"), is_fault=True)


# Moving to another link.


def on_join_request(ctx: EngineContext, link: Link, message: JoinRequest) -> None:
    if old := groups.on_join_request(ctx, link, message):
        close(ctx, old, LinkTrigger.FORCE, groups.REPLACED, is_fault=True)


def on_join(ctx: EngineContext, link: Link, message: Join) -> None:
    if old := groups.on_join(ctx, link, message):
        close(ctx, old, LinkTrigger.FORCE, groups.JOINED_AGAIN)


def _doubt(ctx: EngineContext, link: Link) -> None:
    """A ping has gone unanswered. TCP's own retries grow too far apart to wait for."""
    if link.replacement or _is_being_unlinked(link):
        return
    routed = ctx.core.routes.get(link.address)
    if routed is None or routed is link or not routes.takes_work(routed):
        link.replacement = routes.open_link(ctx, link.address)
        link.replacement.replaces = link
    elif routed.state not in COMING_UP and not routes.is_in_doubt(ctx, routed):
        _replace(ctx, link, routed)


def _stand_down(replacement: Link) -> None:
    """From now on it is a link like any other, which closes if nothing waits for it."""
    if quiet := replacement.replaces:
        quiet.replacement = replacement.replaces = None


def _replace(ctx: EngineContext, quiet: Link, new: Link) -> None:
    """What the peer has taken up stays, and ends well if the quiet link recovers."""
    pulls.retract(ctx, quiet)
    _move(ctx, quiet, offers.movable(quiet), lambda identity: new)
    if quiet.state is LinkState.LINKED:
        routes.leave(ctx, quiet)
        if quiet.leads_to_same(new):
            # The peer lives, and may have begun transfers that are still to arrive.
            quiet.answer_due_at = NEVER


def _carry_over(ctx: EngineContext, lost: Link, cause: str, *, was_silent: bool) -> None:
    """A push goes too if the peer has not spoken since it was made, as it may have found the link dead."""
    pushes = [offer for offer in offers.movable(lost) if lost.heard_at <= offer.began_at]

    def next_link(identity: str) -> Link | Result:
        new = routes.reach(ctx, identity or lost.address, at_once=False)
        if isinstance(new, Link) and new.state in COMING_UP:
            new.loss, new.follows_silence = cause, was_silent
        return new

    _move(ctx, lost, pushes, next_link)


def _move(
    ctx: EngineContext, old: Link, pushes: list[Offer], next_link: Callable[[str], Link | Result]
) -> None:
    """Each goes to the link for its identity, if it has one. What has no link stays, and fails with `old`."""
    for source in pulls.movable(old):
        if isinstance(new := next_link(source.identity), Link):
            _hurry(ctx, new)
            pulls.move(ctx, source, new)
    for offer in pushes:
        if old in offer.destinations and isinstance(new := next_link(offer.destinations[old]), Link):
            _hurry(ctx, new)
            offers.move(ctx, offer, old, new)


def _hurry(ctx: EngineContext, link: Link) -> None:
    if link.state is LinkState.LINKED:
        routes.hurry_beats(ctx, link)


# Closing.


def on_notice(ctx: EngineContext, link: Link, _: Notice) -> None:
    ctx.advance_for_peer(link, LinkTrigger.NOTICE)
    link.answer_due_at = NEVER
    if link.state is LinkState.NOTIFIED:
        ctx.send(link, Notice())
    ctx.release(link)


def on_goodbye(ctx: EngineContext, link: Link, goodbye: Goodbye) -> None:
    cause = f"the peer closed the link, saying: {reasons.printable(goodbye.cause)}"
    close(ctx, link, LinkTrigger.GOODBYE, Result(Status.PEER_LOST, cause), is_fault=goodbye.is_fault)


def close_if_idle(ctx: EngineContext, link: Link) -> None:
    if link.state is LinkState.DRAINING:
        idle = not _is_busy(link)
    else:
        wanted = any(request.kind == "link" for request in link.requests.values())
        needed = link.replaces and routes.is_in_doubt(ctx, link.replaces)
        idle = link.state in COMING_UP and not (link.unsent or wanted or needed)
    if idle:
        close(ctx, link, LinkTrigger.IDLE, _UNLINKED)


def close(
    ctx: EngineContext, link: Link, trigger: LinkTrigger, result: Result, *, is_fault: bool = False
) -> None:
    """Close a link, and end with this result all that depends on it.

    After a fault that was neither end's doing, what the peer had not taken up starts again on another.
    """
    was = link.state
    starts_again = is_fault and was in UP and not _is_being_unlinked(link)
    is_gone = trigger is LinkTrigger.GOODBYE or (trigger is LinkTrigger.LOST and was is not LinkState.FAILING)
    if starts_again and not is_gone:
        pulls.retract(ctx, link)
    ctx.advance(link, trigger)
    _unlist(ctx, link, was)
    if not is_gone and was not in UNCONNECTED:
        ctx.emit(SendMessage(link.id, Goodbye(result.cause, starts_again)))
    is_worth_a_warning = is_fault or trigger is LinkTrigger.VIOLATION
    ctx.emit(Disconnect(link.id, f"{link.address}: {result.cause}" if is_worth_a_warning else None))
    if starts_again:
        _carry_over(ctx, link, result.cause, was_silent=trigger is LinkTrigger.SILENCE)
    _fail_transfers(ctx, link, result)
    groups.on_link_lost(ctx, link, result)
    for request in list(link.requests.values()):
        _settle(ctx, request, link, result if request.kind == "link" else SUCCESS)


def _fail_transfers(ctx: EngineContext, link: Link, result: Result) -> None:
    for source in list(link.sources.values()):
        pulls.fail(ctx, source.pull, PullTrigger.LINK_LOST, result, source)
    # Ending one offer can drop others of these, so each is looked up afresh.
    for number in list(link.readers):
        if reader := link.readers.get(number):
            offers.fail_reader(ctx, reader, result)
    for offer in list(link.pushes.values()):
        offers.on_destination_lost(ctx, offer, link, result)
    for invitation in list(link.invitations.values()):
        pulls.drop_invitation(ctx, invitation)


def _unlist(ctx: EngineContext, link: Link, was: LinkState) -> None:
    core = ctx.core
    del core.links[link.id]
    core.timers.clear(link)
    _stand_down(link)
    _forget_identity(ctx, link)
    if replacement := link.replacement:
        _stand_down(replacement)
        ctx.release(replacement)
    if was in COMING_UP:
        core.links_coming_up -= 1
    elif link.peer:
        siblings = core.peers[link.peer.incarnation]
        siblings.remove(link)
        if not siblings:
            del core.peers[link.peer.incarnation]
    if core.routes.get(link.address) is link:
        del core.routes[link.address]
        for other in core.links.values():
            if other.address == link.address and not other.identity:
                core.routes[link.address] = other


def _is_busy(link: Link) -> bool:
    return (
        bool(link.sources or link.readers or link.pushes)
        or any(invitation.state is not InvitationState.REVOKED for invitation in link.invitations.values())
        or link.carries_votes
    )


def _is_being_unlinked(link: Link) -> bool:
    return any(request.kind == "unlink" for request in link.requests.values())


# A caller's link() or unlink(): a result for each address, and one outcome.


def on_link_called(ctx: EngineContext, call: LinkCalled) -> None:
    request = _open_request(ctx, call, "link")
    for address in request.results:
        link = routes.reach(ctx, address)
        if isinstance(link, Result):
            request.results[address] = link
        elif link.state in COMING_UP:
            _await_link(request, link, address)
    _report_if_settled(ctx, request)


def on_unlink_called(ctx: EngineContext, call: UnlinkCalled) -> None:
    core, request = ctx.core, _open_request(ctx, call, "unlink")
    request.force = call.force
    found = routes.links_to(core, request.results, core.links.values(), {})
    named = {link for links in found.values() for link in links}
    others = [link for link in core.links.values() if link not in named]
    unsettled = [address for address, links in found.items() if not routes.any_is_up(links)]
    for identity in filter(routes.if_identity, unsettled):
        if (other := core.routes.get(routes.without_incarnation(identity))) and routes.is_stale(
            identity, other
        ):
            request.results[identity] = reasons.STALE_IDENTITY
    request.unresolved, candidates = routes.worth_looking_up(others, unsettled)
    if candidates:
        request.candidates = [link.id for link in candidates]
        ctx.emit(LookUp(request.id, routes.to_look_up(request.unresolved, candidates)))
    _unlink(ctx, request, found)


def on_looked_up(ctx: EngineContext, event: LookedUp) -> None:
    core = ctx.core
    if isinstance(request := core.operations.get(event.operation), LinkRequest):
        ctx.advance(request, LinkRequestTrigger.LOOKED_UP)
        candidates = [core.links[number] for number in request.candidates if number in core.links]
        addresses, request.unresolved = request.unresolved, []
        _unlink(ctx, request, routes.links_to(core, addresses, candidates, event.found))


def on_request_due(ctx: EngineContext, request: LinkRequest) -> None:
    timeout = reasons.seconds(request.timeout)
    for link in list(request.awaited):
        if request.kind == "link":
            cause = f"no link was made within {timeout}: {link.dial_failure or 'the peer did not answer'}"
        elif _is_busy(link):
            cause = f"its transfers did not end within {timeout}, and were cut off"
        else:
            cause = ""
        _stop_awaiting(ctx, request, link, Result(Status.TIMEOUT, cause) if cause else SUCCESS)
        if request.kind == "unlink":
            close(ctx, link, LinkTrigger.FORCE, _FORCED)
    unresolved = Result(Status.TIMEOUT, f"its name was not looked up within {timeout}")
    request.results |= dict.fromkeys(request.unresolved, unresolved)
    _report(ctx, request, LinkRequestTrigger.DEADLINE)


def cancel_request(ctx: EngineContext, request: LinkRequest, result: Result) -> None:
    """Links that are already made stay, and those that are already leaving still go."""
    for link in list(request.awaited):
        _stop_awaiting(ctx, request, link, result)
    request.results |= dict.fromkeys(request.unresolved, result)
    _report(ctx, request, LinkRequestTrigger.CANCEL)


def _open_request(
    ctx: EngineContext, call: LinkCalled | UnlinkCalled, kind: Literal["link", "unlink"]
) -> LinkRequest:
    results = dict.fromkeys(call.addresses, SUCCESS)
    request = LinkRequest(call.operation, call.key, kind, ctx.now, call.timeout, results)
    ctx.core.operations[request.id] = request
    ctx.core.timers.set(request, ctx.now + call.timeout)
    return request


def _unlink(ctx: EngineContext, request: LinkRequest, found: dict[str, list[Link]]) -> None:
    for address, links in found.items():
        for link in links:
            _await_link(request, link, address)
    _report_if_settled(ctx, request)
    for link in dict.fromkeys(link for links in found.values() for link in links):
        if request.force:
            close(ctx, link, LinkTrigger.FORCE, _FORCED)
        elif link.state in COMING_UP and not link.unsent:
            close(ctx, link, LinkTrigger.IDLE, _UNLINKED)
        else:
            routes.leave(ctx, link)


def _await_link(request: LinkRequest, link: Link, address: str) -> None:
    request.awaited.setdefault(link, []).append(address)
    link.requests[request.id] = request


def _settle(ctx: EngineContext, request: LinkRequest, link: Link, result: Result) -> None:
    ctx.advance(request, LinkRequestTrigger.PEER_SETTLED)
    _stop_awaiting(ctx, request, link, result)
    _report_if_settled(ctx, request)


def _stop_awaiting(ctx: EngineContext, request: LinkRequest, link: Link, result: Result) -> None:
    """The result goes to the addresses that the link answers for."""
    del link.requests[request.id]
    ctx.release(link)
    for address in request.awaited.pop(link):
        if request.results[address].status is Status.OK:
            request.results[address] = result


def _report_if_settled(ctx: EngineContext, request: LinkRequest) -> None:
    if not (request.awaited or request.unresolved):
        _report(ctx, request, LinkRequestTrigger.ALL_SETTLED)


def _report(ctx: EngineContext, request: LinkRequest, trigger: LinkRequestTrigger) -> None:
    ctx.advance(request, trigger)
    ctx.core.timers.clear(request)
    failures = [(address, each) for address, each in request.results.items() if each.status is not Status.OK]
    reason = f"The {request.kind} succeeded."
    if failures:
        causes = "; ".join(f"{address}: {each.cause}" for address, each in failures[:_FAILURES_NAMED])
        reason = f"The {request.kind} failed for {len(failures)} of {len(request.results)} peers. {causes}."
    outcome = Outcome(
        key=request.key,
        kind=request.kind,
        status=failures[0][1].status if failures else Status.OK,
        reason=reason,
        peers={address: result.status for address, result in request.results.items()},
        waiting=ctx.now - request.began_at,
    )
    ctx.report(request.id, outcome)
