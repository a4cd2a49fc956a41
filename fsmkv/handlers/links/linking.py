"""How a link comes up, at either end."""

import msgspec

from fsmkv.entities import limits
from fsmkv.entities.effects import Disconnect, Tell
from fsmkv.entities.events import Accepted, Connected, DialFailed, LinkBroke, LinkCalled, PathBroke, Peer
from fsmkv.entities.messages import Abandon, Decline, Motion, Seating, TurnAway, Welcome
from fsmkv.entities.outcome import SUCCESS, Status, Verdict
from fsmkv.entities.records import Link
from fsmkv.handlers import reasons
from fsmkv.handlers.groups import losses
from fsmkv.handlers.links import heartbeats, relinking, requests, routes, unlinking
from fsmkv.handlers.receiving import pull_endings
from fsmkv.handlers.sending import offers, readers
from fsmkv.handlers.turn import Turn
from fsmkv.machines.link import CLIENT_LINK, COMING_UP, SERVER_LINK, UNCONNECTED, LinkState, LinkTrigger
from fsmkv.machines.pull import PullTrigger


def on_link_called(turn: Turn, call: LinkCalled) -> None:
    request = requests.begin(turn, call, "link")
    for address in request.verdicts:
        link = routes.reach(turn, address)
        if isinstance(link, Verdict):
            request.verdicts[address] = link
        elif link.state in COMING_UP:
            requests.await_link(request, link, address)
    requests.end_if_settled(turn, request)


def on_dial_failed(turn: Turn, event: DialFailed) -> None:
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


def on_broken(turn: Turn, event: LinkBroke | PathBroke) -> None:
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


def on_due(turn: Turn, link: Link) -> None:
    if link.state is LinkState.RESTING:
        routes.dial(turn, link)
    elif link.state is LinkState.GREETING:
        turn.emit(Disconnect(link.id))
        cause = f"the peer was silent for {reasons.seconds(turn.now - link.heard_at)}"
        _try_again(turn, link, cause, may_be_there=True)
    else:
        unlinking.on_link_due(turn, link)


def on_connected(turn: Turn, event: Connected) -> None:
    link = turn.core.links.get(event.link)
    if link is None:
        turn.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.CONNECTED, event.link)
        turn.emit(Disconnect(event.link))
        return
    turn.advance(link, LinkTrigger.CONNECTED)
    link.peer, link.dial_failure, link.heard_at = event.peer, None, turn.now
    turn.core.timers.set(link, turn.now + limits.HANDSHAKE_SECONDS)


def on_welcome(turn: Turn, link: Link, _: Welcome) -> None:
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


def on_turn_away(turn: Turn, link: Link, message: TurnAway) -> None:
    verdict = Verdict(message.status, f"the peer refused the link: {reasons.printable(message.cause)}")
    turn.require_row(link, LinkTrigger.TURN_AWAY)
    unlinking.close(turn, link, LinkTrigger.TURN_AWAY, verdict)


def on_accepted(turn: Turn, event: Accepted) -> None:
    core = turn.core
    link = Link(event.link, SERVER_LINK, event.peer.address, peer=event.peer)
    if objection := _objection(turn, event.peer):
        turn.advance(link, LinkTrigger.TURN_AWAY)
        turn.emit(Tell(link.id, TurnAway(objection.status, objection.cause)))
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


def _try_again(turn: Turn, link: Link, cause: str, *, may_be_there: bool) -> None:
    routes.rest(turn, link, LinkTrigger.DIAL_FAILED)
    link.peer, link.dial_failure = None, cause
    if may_be_there:
        link.unanswered_at = turn.now
    relinking.stand_down(link)  # the quiet link dials another at its next ping
    _give_up_on_unsent(turn, link, _unmade(link, Status.PEER_LOST, cause), may_be_there=may_be_there)


def _unmade(link: Link, status: Status, cause: str) -> Verdict:
    return Verdict(status, reasons.after_loss(link, f"no link could be made: {cause}"))


def _give_up_on_unsent(turn: Turn, link: Link, verdict: Verdict, *, may_be_there: bool) -> None:
    """A link() goes on to its own deadline, but transfers do not wait long where nobody listens.

    There, news of transfers that have ended is dropped at once: whoever comes was no part of them.
    """

    def has_waited_enough(said_at: float, timeout: float) -> bool:
        refused_for = turn.now - max(said_at, link.unanswered_at)
        return refused_for >= limits.TRANSFER_REDIAL_SECONDS or turn.now - said_at >= timeout

    seatings = [said_at for said_at, message in link.unsent.values() if isinstance(message, Seating)]
    if seatings and has_waited_enough(seatings[0], heartbeats.longest_silence(turn)):
        losses.on_link_lost(turn, link, verdict)
    for number, (said_at, message) in list(link.unsent.items()):
        if isinstance(message, Seating | Motion) or number not in link.unsent:
            continue
        feed = link.feeds.get(number)
        matters = feed or number in link.pushes or isinstance(message, Decline) or may_be_there
        timeout = feed.pull.timeout if feed else max(turn.core.settings.timeout, turn.core.settings.lease)
        if matters and not has_waited_enough(said_at, timeout):
            continue
        del link.unsent[number]
        if feed:
            pull_endings.fail(turn, feed.pull, PullTrigger.LINK_LOST, verdict, feed)
        elif number in link.pushes:
            offers.on_destination_lost(turn, link.pushes[number], link, verdict)
    turn.release(link)


def _objection(turn: Turn, peer: Peer) -> Verdict | None:
    core = turn.core
    if core.shut_down:
        return Verdict(Status.PEER_LOST, "the engine was closed")
    if siblings := core.peers.get(peer.incarnation):
        crowded = len(siblings) >= limits.MAX_LINKS_TO_ONE_PEER
        return Verdict(Status.LIMIT, f"the two already have {len(siblings)} links") if crowded else None
    crossing = peer.address in core.routes and core.routes[peer.address].state in COMING_UP
    if routes.is_full(core) and not crossing:
        return Verdict(Status.LIMIT, f"the engine has its limit of {core.settings.max_links} links")
    return None


def _come_up(turn: Turn, link: Link) -> None:
    """It shows that the peer lives, which renews its leases on a link that a partition has left quiet."""
    if link.peer:
        siblings = turn.core.peers.setdefault(link.peer.incarnation, [])
        siblings.append(link)
        for each in siblings:
            each.heard_at, each.silent_for = turn.now, 0.0
    heartbeats.schedule(turn, link)
