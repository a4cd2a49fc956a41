"""How a link ends: in good order, by force, or by the loss of its peer."""

from fsmkv.entities.effects import Disconnect, Tell
from fsmkv.entities.events import LinkBroke, UnlinkCalled
from fsmkv.entities.messages import Goodbye, Notice
from fsmkv.entities.outcome import SUCCESS, Status, Verdict
from fsmkv.entities.records import NEVER, Link, LinkRequest
from fsmkv.handlers import reasons
from fsmkv.handlers.groups import losses
from fsmkv.handlers.links import heartbeats, requests, routes
from fsmkv.handlers.receiving import invitations, pull_endings
from fsmkv.handlers.sending import offers, readers
from fsmkv.handlers.turn import Turn
from fsmkv.machines.link import CLIENT_LINK, COMING_UP, UP, LinkState, LinkTrigger
from fsmkv.machines.link_request import RequestTrigger
from fsmkv.machines.pull import PullTrigger

_UNLINKED = Verdict(Status.PEER_LOST, "the link was unlinked")
_FORCED = Verdict(Status.PEER_LOST, "the link was unlinked by force")
_PEER_IS_GONE = (LinkTrigger.LOST, LinkTrigger.GOODBYE)
_FAULTS = (LinkTrigger.LOST, LinkTrigger.SILENCE, LinkTrigger.VIOLATION)


def on_unlink_called(turn: Turn, call: UnlinkCalled) -> None:
    request = requests.begin(turn, call, "unlink")
    for address in request.verdicts:
        for link in routes.links_to(turn.core, address):
            requests.await_link(request, link, address)
    requests.end_if_settled(turn, request)
    for link in list(request.awaited):
        if call.force:
            close(turn, link, LinkTrigger.FORCE, _FORCED)
        elif link.state in COMING_UP and not link.unsent:
            close(turn, link, LinkTrigger.IDLE, _UNLINKED)
        else:
            routes.leave(turn, link)


def on_notice(turn: Turn, link: Link, _: Notice) -> None:
    turn.advance_for_peer(link, LinkTrigger.NOTICE)
    link.answer_due_at = NEVER
    if link.state is LinkState.NOTIFIED:
        turn.tell(link, Notice())
    turn.release(link)


def on_goodbye(turn: Turn, link: Link, goodbye: Goodbye) -> None:
    verdict = Verdict(
        Status.PEER_LOST, f"the peer closed the link, saying: {reasons.printable(goodbye.cause)}"
    )
    close(turn, link, LinkTrigger.GOODBYE, verdict)


def on_link_broke(turn: Turn, event: LinkBroke) -> None:
    link = turn.core.links.get(event.link)
    if link is None:
        turn.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.LOST, event.link)
    elif event.is_violation:
        on_violation(turn, link, event.cause)
    else:
        cause = f"the link was lost: {reasons.printable(event.cause)}"
        close(turn, link, LinkTrigger.LOST, Verdict(Status.PEER_LOST, cause))


def on_violation(turn: Turn, link: Link, offence: str) -> None:
    cause = f"the protocol was broken: the peer sent {reasons.printable(offence)}"
    close(turn, link, LinkTrigger.VIOLATION, Verdict(Status.PEER_LOST, cause))


def on_link_due(turn: Turn, link: Link) -> None:
    if link.state is LinkState.RESTING:
        routes.dial(turn, link)
    elif link.state is LinkState.GREETING or heartbeats.has_fallen_silent(turn, link):
        cause = f"the peer was silent for {reasons.seconds(turn.now - link.heard_at)}"
        close(turn, link, LinkTrigger.SILENCE, Verdict(Status.PEER_LOST, cause))
    else:
        if turn.now >= link.answer_due_at:
            link.answer_due_at = NEVER
            turn.advance(link, LinkTrigger.NO_ANSWER)
            turn.release(link)
        heartbeats.beat(turn, link)


def on_request_due(turn: Turn, request: LinkRequest) -> None:
    timeout = reasons.seconds(request.timeout)
    for link in list(request.awaited):
        if request.kind == "link":
            cause = f"no link was made within {timeout}: {link.dial_failure or 'the peer did not answer'}"
        elif _is_busy(link):
            cause = f"its transfers did not end within {timeout}, and were cut off"
        else:
            cause = ""
        requests.give_up_on(turn, request, link, Verdict(Status.TIMEOUT, cause) if cause else SUCCESS)
        if request.kind == "unlink":
            close(turn, link, LinkTrigger.FORCE, _FORCED)
    requests.end(turn, request, RequestTrigger.DEADLINE)


def close_if_idle(turn: Turn, link: Link) -> None:
    if link.state is LinkState.DRAINING:
        idle = not _is_busy(link)
    else:
        wanted = any(request.kind == "link" for request in link.requests.values())
        idle = link.state in COMING_UP and not (link.unsent or wanted)
    if idle:
        close(turn, link, LinkTrigger.IDLE, _UNLINKED)


def close(turn: Turn, link: Link, trigger: LinkTrigger, verdict: Verdict) -> None:
    """Close a link, and end with this verdict all that depends on it."""
    was = link.state
    turn.advance(link, trigger)
    _unlist(turn, link, was)
    if (was in UP or was is LinkState.GREETING) and trigger not in _PEER_IS_GONE:
        turn.emit(Tell(link.id, Goodbye(verdict.cause)))
    turn.emit(Disconnect(link.id, f"{link.address}: {verdict.cause}" if trigger in _FAULTS else None))
    _fail_transfers(turn, link, verdict)
    losses.on_link_lost(turn, link, verdict)
    for request in list(link.requests.values()):
        requests.settle(turn, request, link, verdict if request.kind == "link" else SUCCESS)


def _fail_transfers(turn: Turn, link: Link, verdict: Verdict) -> None:
    for feed in list(link.feeds.values()):
        pull_endings.fail(turn, feed.pull, PullTrigger.LINK_LOST, verdict, feed)
    # Ending one offer can drop others of these, so each is looked up afresh.
    for number in list(link.readers):
        if reader := link.readers.get(number):
            readers.fail(turn, reader, verdict)
    for offer in list(link.pushes.values()):
        offers.on_destination_lost(turn, offer, link, verdict)
    for invitation in list(link.invitations.values()):
        invitations.drop(turn, invitation)


def _is_busy(link: Link) -> bool:
    return (
        bool(link.feeds or link.readers or link.pushes)
        or any(not invitation.revoked for invitation in link.invitations.values())
        or any(seat.group.ballots or seat.group.tallies for seat in link.seats.values())
    )


def _unlist(turn: Turn, link: Link, was: LinkState) -> None:
    core = turn.core
    del core.links[link.id]
    core.timers.clear(link)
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
