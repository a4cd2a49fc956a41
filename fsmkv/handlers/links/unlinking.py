"""How a link ends: in good order, by force, or by the loss of its peer."""

from fsmkv.entities import limits
from fsmkv.entities.effects import Disconnect, LookUp, SendMessage
from fsmkv.entities.events import LinkBroke, LookedUp, UnlinkCalled
from fsmkv.entities.messages import Goodbye, Notice
from fsmkv.entities.outcome import SUCCESS, Result, Status
from fsmkv.entities.records import NEVER, Link, LinkRequest
from fsmkv.handlers import reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import losses
from fsmkv.handlers.links import aliases, heartbeats, relinking, requests, routes
from fsmkv.handlers.receiving import invitations, pull_endings
from fsmkv.handlers.sending import offers, readers
from fsmkv.machines.link import COMING_UP, UNCONNECTED, UP, LinkState, LinkTrigger
from fsmkv.machines.link_request import RequestTrigger
from fsmkv.machines.pull import PullTrigger

_UNLINKED = Result(Status.PEER_LOST, "the link was unlinked")
_FORCED = Result(Status.PEER_LOST, "the link was unlinked by force")


def on_unlink_called(turn: EngineContext, call: UnlinkCalled) -> None:
    core, request = turn.core, requests.begin(turn, call, "unlink")
    request.force = call.force
    found = aliases.find(core, request.results, core.links.values(), {})
    named = {link for links in found.values() for link in links}
    others = [link for link in core.links.values() if link not in named]
    request.unresolved, candidates = aliases.worth_looking_up(
        others, [a for a in found if not aliases.is_up(found[a])]
    )
    if candidates:
        request.candidates = [link.id for link in candidates]
        turn.emit(LookUp(request.id, aliases.to_look_up(request.unresolved, candidates)))
    _unlink(turn, request, found)


def on_looked_up(turn: EngineContext, event: LookedUp) -> None:
    core = turn.core
    if isinstance(request := core.operations.get(event.operation), LinkRequest):
        turn.advance(request, RequestTrigger.LOOKED_UP)
        candidates = [core.links[number] for number in request.candidates if number in core.links]
        addresses, request.unresolved = request.unresolved, []
        _unlink(turn, request, aliases.find(core, addresses, candidates, event.found))


def _unlink(turn: EngineContext, request: LinkRequest, found: dict[str, list[Link]]) -> None:
    for address, links in found.items():
        for link in links:
            requests.await_link(request, link, address)
    requests.end_if_settled(turn, request)
    for link in dict.fromkeys(link for links in found.values() for link in links):
        if request.force:
            close(turn, link, LinkTrigger.FORCE, _FORCED)
        elif link.state in COMING_UP and not link.unsent:
            close(turn, link, LinkTrigger.IDLE, _UNLINKED)
        else:
            routes.leave(turn, link)


def on_notice(turn: EngineContext, link: Link, _: Notice) -> None:
    turn.advance_for_peer(link, LinkTrigger.NOTICE)
    link.answer_due_at = NEVER
    if link.state is LinkState.NOTIFIED:
        turn.tell(link, Notice())
    turn.release(link)


def on_goodbye(turn: EngineContext, link: Link, goodbye: Goodbye) -> None:
    cause = f"the peer closed the link, saying: {reasons.printable(goodbye.cause)}"
    close(turn, link, LinkTrigger.GOODBYE, Result(Status.PEER_LOST, cause), is_fault=goodbye.is_fault)


def on_path_broke(turn: EngineContext, link: Link, cause: str) -> None:
    """New transfers take a new link at once. The old ones wait to hear whether the peer meant it."""
    if link.state is LinkState.FAILING:
        return
    turn.advance(link, LinkTrigger.PATH_BROKE)
    link.loss = f"a data connection failed: {reasons.printable(cause)}"
    turn.core.timers.set(link, turn.now + limits.LAST_WORDS_SECONDS)
    relinking.retract(turn, link)
    for reader in [reader for reader in link.readers.values() if not reader.known]:
        readers.leave(turn, reader)  # it will ask again, and an offer granted to it here would be lost


def on_lost(turn: EngineContext, link: Link, cause: str) -> None:
    _lose(turn, link, reasons.after_loss(link, reasons.printable(cause)))


def _lose(turn: EngineContext, link: Link, cause: str) -> None:
    result = Result(Status.PEER_LOST, f"the link was lost: {cause}")
    close(turn, link, LinkTrigger.LOST, result, is_fault=True)


def on_nonsense(turn: EngineContext, link: Link, event: LinkBroke) -> None:
    if event.is_corrupt:
        close(turn, link, LinkTrigger.VIOLATION, Result(Status.PEER_LOST, reasons.printable(event.cause)))
    else:
        on_violation(turn, link, event.cause)


def on_violation(turn: EngineContext, link: Link, offence: str) -> None:
    cause = f"the protocol was broken: the peer sent {reasons.printable(offence)}"
    close(turn, link, LinkTrigger.VIOLATION, Result(Status.PEER_LOST, cause))


def on_link_due(turn: EngineContext, link: Link) -> None:
    heartbeats.count_silence(turn, link)
    if link.state is LinkState.FAILING:
        _lose(turn, link, link.loss)
    elif heartbeats.has_fallen_silent(turn, link):
        cause = f"the peer was silent for {reasons.seconds(turn.now - link.heard_at)}"
        close(turn, link, LinkTrigger.SILENCE, Result(Status.PEER_LOST, cause), is_fault=True)
    else:
        if turn.now >= link.answer_due_at:
            link.answer_due_at = NEVER
            turn.advance(link, LinkTrigger.NO_ANSWER)
            turn.release(link)
        if heartbeats.is_in_doubt(turn, link):
            relinking.doubt(turn, link)
        heartbeats.beat(turn, link)


def on_request_due(turn: EngineContext, request: LinkRequest) -> None:
    timeout = reasons.seconds(request.timeout)
    for link in list(request.awaited):
        if request.kind == "link":
            cause = f"no link was made within {timeout}: {link.dial_failure or 'the peer did not answer'}"
        elif _is_busy(link):
            cause = f"its transfers did not end within {timeout}, and were cut off"
        else:
            cause = ""
        requests.give_up_on(turn, request, link, Result(Status.TIMEOUT, cause) if cause else SUCCESS)
        if request.kind == "unlink":
            close(turn, link, LinkTrigger.FORCE, _FORCED)
    unresolved = Result(Status.TIMEOUT, f"its name was not looked up within {timeout}")
    request.results |= dict.fromkeys(request.unresolved, unresolved)
    requests.end(turn, request, RequestTrigger.DEADLINE)


def close_if_idle(turn: EngineContext, link: Link) -> None:
    if link.state is LinkState.DRAINING:
        idle = not _is_busy(link)
    else:
        wanted = any(request.kind == "link" for request in link.requests.values())
        needed = link.relieves and heartbeats.is_in_doubt(turn, link.relieves)
        idle = link.state in COMING_UP and not (link.unsent or wanted or needed)
    if idle:
        close(turn, link, LinkTrigger.IDLE, _UNLINKED)


def close(
    turn: EngineContext, link: Link, trigger: LinkTrigger, result: Result, *, is_fault: bool = False
) -> None:
    """Close a link, and end with this result all that depends on it.

    After a fault that was neither end's doing, what the peer had not taken up starts again on another.
    """
    was = link.state
    starts_again = is_fault and was in UP and not relinking.is_being_unlinked(link)
    is_heard = trigger is not LinkTrigger.GOODBYE and (
        trigger is not LinkTrigger.LOST or was is LinkState.FAILING
    )
    if starts_again and is_heard:
        relinking.retract(turn, link)
    turn.advance(link, trigger)
    _unlist(turn, link, was)
    if is_heard and was not in UNCONNECTED:
        turn.emit(SendMessage(link.id, Goodbye(result.cause, starts_again)))
    is_worth_a_warning = is_fault or trigger is LinkTrigger.VIOLATION
    turn.emit(Disconnect(link.id, f"{link.address}: {result.cause}" if is_worth_a_warning else None))
    if starts_again:
        relinking.carry_over(turn, link, result.cause, was_silent=trigger is LinkTrigger.SILENCE)
    _fail_transfers(turn, link, result)
    losses.on_link_lost(turn, link, result)
    for request in list(link.requests.values()):
        requests.settle(turn, request, link, result if request.kind == "link" else SUCCESS)


def _fail_transfers(turn: EngineContext, link: Link, result: Result) -> None:
    for feed in list(link.feeds.values()):
        pull_endings.fail(turn, feed.pull, PullTrigger.LINK_LOST, result, feed)
    # Ending one offer can drop others of these, so each is looked up afresh.
    for number in list(link.readers):
        if reader := link.readers.get(number):
            readers.fail(turn, reader, result)
    for offer in list(link.pushes.values()):
        offers.on_destination_lost(turn, offer, link, result)
    for invitation in list(link.invitations.values()):
        invitations.drop(turn, invitation)


def _is_busy(link: Link) -> bool:
    return (
        bool(link.feeds or link.readers or link.pushes)
        or any(not invitation.revoked for invitation in link.invitations.values())
        or link.carries_votes
    )


def _unlist(turn: EngineContext, link: Link, was: LinkState) -> None:
    core = turn.core
    del core.links[link.id]
    core.timers.clear(link)
    relinking.stand_down(link)
    if relief := link.relief:
        relinking.stand_down(relief)
        turn.release(relief)
    if was in COMING_UP:
        core.links_coming_up -= 1
    elif link.peer:
        siblings = core.peers[link.peer.incarnation]
        siblings.remove(link)
        if not siblings:
            del core.peers[link.peer.incarnation]
    if core.routes.get(link.address) is link:
        del core.routes[link.address]
        for heir in core.links.values():
            if heir.address == link.address:
                core.routes[link.address] = heir
