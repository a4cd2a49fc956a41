"""How a transfer that its peer has not taken up outlives its link: it starts again on a new one.

That happens when the link is lost, or when it has gone quiet and a second link to its address, its *relief*,
comes up first. A quiet link may be only slow, so nothing leaves it until there is somewhere better to go.
"""

from fsmkv.entities.messages import Retract
from fsmkv.entities.outcome import Result
from fsmkv.entities.records import NEVER, Link, Offer, PullSource
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import heartbeats, routes
from fsmkv.handlers.receiving import pull_endings, pulls
from fsmkv.handlers.sending import offer_endings, offers, readers
from fsmkv.machines.link import COMING_UP, LinkState
from fsmkv.machines.pull import PullState


def doubt(turn: EngineContext, link: Link) -> None:
    """A ping has gone unanswered. TCP's own retries grow too far apart to wait for."""
    if link.relief or is_being_unlinked(link):
        return
    routed = turn.core.routes.get(link.address)
    if routed is None or routed is link or not routes.takes_work(routed):
        link.relief = routes.open_link(turn, link.address)
        link.relief.relieves = link
    elif routed.state not in COMING_UP and not heartbeats.is_in_doubt(turn, routed):
        _replace(turn, link, routed)


def on_relief_up(turn: EngineContext, relief: Link, quiet: Link) -> None:
    stand_down(relief)
    turn.core.routes[relief.address] = relief
    _replace(turn, quiet, relief)


def stand_down(relief: Link) -> None:
    """From now on it is a link like any other, which closes if nothing waits for it."""
    if quiet := relief.relieves:
        quiet.relief = relief.relieves = None


def retract(turn: EngineContext, link: Link) -> None:
    """Have the source let go of the pulls that will start again, so that their offers outlast this link."""
    for feed in _ungranted(link):
        turn.tell(link, Retract(feed.pull.id))


def carry_over(turn: EngineContext, lost: Link, cause: str, *, was_silent: bool) -> None:
    """A push goes too if the peer has not spoken since it was made, as it may have found the link dead."""
    pushes = [offer for offer in _unanswered(lost) if lost.heard_at <= offer.began_at]
    if not (_ungranted(lost) or pushes):
        return
    heir = routes.reach(turn, lost.address, at_once=False)
    if isinstance(heir, Result):
        return
    if heir.state in COMING_UP:
        heir.loss, heir.follows_silence = cause, was_silent
    _move(turn, lost, heir, pushes)


def is_being_unlinked(link: Link) -> bool:
    return any(request.kind == "unlink" for request in link.requests.values())


def _replace(turn: EngineContext, quiet: Link, heir: Link) -> None:
    """What the peer has taken up stays, and ends well if the quiet link recovers."""
    retract(turn, quiet)
    _move(turn, quiet, heir, _unanswered(quiet))
    if quiet.state is LinkState.LINKED:
        routes.leave(turn, quiet)
        if quiet.leads_to_same(heir):
            # The peer lives, and may have begun transfers that are still to arrive.
            quiet.answer_due_at = NEVER


def _move(turn: EngineContext, old: Link, new: Link, pushes: list[Offer]) -> None:
    for feed in _ungranted(old):
        pull_endings.let_go(turn, feed)
        pulls.ask_again(turn, feed, new)
    for offer in pushes:
        offer_endings.revoke(turn, offer, old, failed=False)
        offer.moves += 1
        offers.invite(turn, offer, new)
        readers.on_destination_up(turn, offer)
    if new.state is LinkState.LINKED:
        heartbeats.hurry(turn, new)


def _ungranted(link: Link) -> list[PullSource]:
    """An expect has no address to dial."""
    feeds = (feed for feed in link.feeds.values() if feed.pull.kind == "pull" and not feed.extents)
    return [feed for feed in feeds if feed.pull.state is not PullState.DRAINING]


def _unanswered(link: Link) -> list[Offer]:
    """The pushes that this peer has not asked for. A kept one may have been read long ago."""
    asked_for = {reader.offer for reader in link.readers.values()}
    pushes = (offer for offer in link.pushes.values() if offer not in asked_for)
    return [offer for offer in pushes if not (offer.keep and offer.granted_at != NEVER)]
