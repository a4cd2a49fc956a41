"""How a link comes up, at either end."""

import msgspec

from fsmkv.entities import limits
from fsmkv.entities.effects import Disconnect, SendMessage
from fsmkv.entities.events import Accepted, Connected, DialFailed, LinkBroke, LinkCalled, PathBroke, Peer
from fsmkv.entities.messages import Abandon, Decline, GroupMessage, Membership, TurnAway, Welcome
from fsmkv.entities.outcome import SUCCESS, Result, Status
from fsmkv.entities.records import Link
from fsmkv.handlers import reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import losses
from fsmkv.handlers.links import heartbeats, relinking, requests, routes, unlinking
from fsmkv.handlers.receiving import pull_endings
from fsmkv.handlers.sending import offers, readers
from fsmkv.machines.link import CLIENT_LINK, COMING_UP, SERVER_LINK, UNCONNECTED, LinkState, LinkTrigger
from fsmkv.machines.pull import PullTrigger


def on_link_called(turn: EngineContext, call: LinkCalled) -> None:
    request = requests.begin(turn, call, "link")
    for address in request.results:
        link = routes.reach(turn, address)
        if isinstance(link, Result):
            request.results[address] = link
        elif link.state in COMING_UP:
            requests.await_link(request, link, address)
    requests.end_if_settled(turn, request)


def on_dial_failed(turn: EngineContext, event: DialFailed) -> None:
    link = turn.core.links.get(event.link)
    if link is None:
        turn.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.DIAL_FAILED, event.link)
        return
    cause = reasons.printable(event.cause)
    if event.status is Status.PEER_LOST:
        may_be_there = event.symptom == "silent" or (event.symptom == "unreachable" and link.follows_silence)
        _try_again(turn, link, cause, may_be_there=may_be_there)
    else:
        unlinking.close(turn, link, LinkTrigger.TURN_AWAY, _unmade(link, event.status, cause))


def on_broken(turn: EngineContext, event: LinkBroke | PathBroke) -> None:
    link = turn.core.links.get(event.link)
    if link is None or link.state in UNCONNECTED:
        turn.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.LOST, event.link)
    elif isinstance(event, LinkBroke) and (event.is_violation or event.is_corrupt):
        unlinking.on_nonsense(turn, link, event)
    elif link.state is LinkState.GREETING:
        turn.emit(Disconnect(link.id))
        _try_again(turn, link, reasons.printable(event.cause), may_be_there=False)
    elif isinstance(event, PathBroke):
        unlinking.on_path_broke(turn, link, event.cause)
    else:
        unlinking.on_lost(turn, link, event.cause)


def on_due(turn: EngineContext, link: Link) -> None:
    if link.state is LinkState.RESTING:
        routes.dial(turn, link)
    elif link.state is LinkState.GREETING:
        turn.emit(Disconnect(link.id))
        cause = f"the peer was silent for {reasons.seconds(turn.now - link.heard_at)}"
        _try_again(turn, link, cause, may_be_there=True)
    else:
        unlinking.on_link_due(turn, link)


def on_connected(turn: EngineContext, event: Connected) -> None:
    link = turn.core.links.get(event.link)
    if link is None:
        turn.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.CONNECTED, event.link)
        turn.emit(Disconnect(event.link))
        return
    turn.advance(link, LinkTrigger.CONNECTED)
    link.peer, link.dial_failure, link.heard_at = event.peer, None, turn.now
    turn.core.timers.set(link, turn.now + limits.HANDSHAKE_SECONDS)


def on_welcome(turn: EngineContext, link: Link, _: Welcome) -> None:
    turn.advance_for_peer(link, LinkTrigger.WELCOME)
    turn.core.links_coming_up -= 1
    link.loss = ""
    _come_up(turn, link)
    for said_at, message in link.unsent.values():
        if isinstance(message, Abandon):
            message = msgspec.structs.replace(message, ago=message.ago + turn.now - said_at)
        turn.tell(link, message)
    link.unsent.clear()
    for offer in list(link.pushes.values()):
        readers.on_destination_up(turn, offer)
    for request in [request for request in link.requests.values() if request.kind == "link"]:
        requests.settle(turn, request, link, SUCCESS)
    if link.unlink_when_up:
        routes.leave(turn, link)
    elif link.relieves:
        relinking.on_relief_up(turn, link, link.relieves)


def on_turn_away(turn: EngineContext, link: Link, message: TurnAway) -> None:
    result = Result(message.status, f"the peer refused the link: {reasons.printable(message.cause)}")
    turn.require_row(link, LinkTrigger.TURN_AWAY)
    unlinking.close(turn, link, LinkTrigger.TURN_AWAY, result)


def on_accepted(turn: EngineContext, event: Accepted) -> None:
    core = turn.core
    link = Link(event.link, SERVER_LINK, event.peer.address, peer=event.peer)
    if objection := _objection(turn, event.peer):
        turn.advance(link, LinkTrigger.TURN_AWAY)
        turn.emit(SendMessage(link.id, TurnAway(objection.status, objection.cause)))
        warning = f"{link.address} was refused a link: {objection.cause}"
        turn.emit(Disconnect(link.id, None if core.shut_down else warning))
        return
    turn.advance(link, LinkTrigger.ADMIT)
    core.links[link.id] = link
    routed = core.routes.get(link.address)
    restarted = routed and routed.peer and routed.peer.incarnation != event.peer.incarnation
    if routed is None or restarted or not routes.takes_work(routed):
        core.routes[link.address] = link
    _come_up(turn, link)
    turn.tell(link, Welcome())


def _try_again(turn: EngineContext, link: Link, cause: str, *, may_be_there: bool) -> None:
    routes.rest(turn, link, LinkTrigger.DIAL_FAILED)
    link.peer, link.dial_failure = None, cause
    if may_be_there:
        link.unanswered_at = turn.now
    relinking.stand_down(link)  # the quiet link dials another at its next ping
    _give_up_on_unsent(turn, link, _unmade(link, Status.PEER_LOST, cause), may_be_there=may_be_there)


def _unmade(link: Link, status: Status, cause: str) -> Result:
    return Result(status, reasons.after_loss(link, f"no link could be made: {cause}"))


def _give_up_on_unsent(turn: EngineContext, link: Link, result: Result, *, may_be_there: bool) -> None:
    """A link() goes on to its own deadline, but transfers do not wait long where nobody listens.

    There, news of transfers that have ended is dropped at once: whoever comes was no part of them.
    """

    def has_waited_enough(said_at: float, timeout: float) -> bool:
        refused_for = turn.now - max(said_at, link.unanswered_at)
        return refused_for >= limits.TRANSFER_REDIAL_SECONDS or turn.now - said_at >= timeout

    seatings = [said_at for said_at, message in link.unsent.values() if isinstance(message, Membership)]
    if seatings and has_waited_enough(seatings[0], heartbeats.longest_silence(turn)):
        losses.on_link_lost(turn, link, result)
    for number, (said_at, message) in list(link.unsent.items()):
        if isinstance(message, Membership | GroupMessage) or number not in link.unsent:
            continue
        feed = link.feeds.get(number)
        matters = feed or number in link.pushes or isinstance(message, Decline) or may_be_there
        timeout = feed.pull.timeout if feed else max(turn.core.settings.timeout, turn.core.settings.lease)
        if matters and not has_waited_enough(said_at, timeout):
            continue
        del link.unsent[number]
        if feed:
            pull_endings.fail(turn, feed.pull, PullTrigger.LINK_LOST, result, feed)
        elif number in link.pushes:
            offers.on_destination_lost(turn, link.pushes[number], link, result)
    turn.release(link)


def _objection(turn: EngineContext, peer: Peer) -> Result | None:
    core = turn.core
    if core.shut_down:
        return Result(Status.PEER_LOST, "the engine was closed")
    if siblings := core.peers.get(peer.incarnation):
        crowded = len(siblings) >= limits.MAX_LINKS_TO_ONE_PEER
        return Result(Status.LIMIT, f"the two already have {len(siblings)} links") if crowded else None
    crossing = peer.address in core.routes and core.routes[peer.address].state in COMING_UP
    if routes.is_full(core) and not crossing:
        return Result(Status.LIMIT, f"the engine has its limit of {core.settings.max_links} links")
    return None


def _come_up(turn: EngineContext, link: Link) -> None:
    """It shows that the peer lives, which renews its leases on a link that a partition has left quiet."""
    if link.peer:
        siblings = turn.core.peers.setdefault(link.peer.incarnation, [])
        siblings.append(link)
        for each in siblings:
            each.heard_at, each.silent_for = turn.now, 0.0
    heartbeats.schedule(turn, link)
