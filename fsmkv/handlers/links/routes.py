"""Finding the link to an address, starting one, or ceasing to use one."""

from fsmkv.entities import limits
from fsmkv.entities.effects import Dial
from fsmkv.entities.messages import Notice
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import NEVER, Core, Link
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import heartbeats
from fsmkv.machines.link import CLIENT_LINK, COMING_UP, LinkState, LinkTrigger


def reach(turn: EngineContext, address: str, *, at_once: bool = True) -> Link | Result:
    """A link on which new work may start, though it may not be up yet; or why there can be none."""
    core = turn.core
    link = core.routes.get(address)
    if link is not None and link.is_suspect and not is_full(core):
        leave(turn, link)  # the peer may have lost its end, which the heartbeat is slow to show
    if link is not None and takes_work(link):
        if len(link.unsent) >= limits.MAX_UNSENT_MESSAGES:
            return Result(Status.LIMIT, f"{len(link.unsent):,} messages already wait for the link")
        if link.state is LinkState.LINKED:
            heartbeats.hurry(turn, link)
        return link
    if is_full(core) and not (link and link.state is LinkState.FAILING):
        return Result(Status.LIMIT, f"this engine has its limit of {core.settings.max_links} links")
    link = core.routes[address] = open_link(turn, address, at_once=at_once)
    return link


def open_link(turn: EngineContext, address: str, *, at_once: bool = True) -> Link:
    """One that replaces a lost link rests first, so that a peer which drops every link is not hammered."""
    link = Link(turn.core.new_number(), CLIENT_LINK, address)
    turn.core.links[link.id] = link
    turn.core.links_coming_up += 1
    if at_once:
        dial(turn, link)
    else:
        rest(turn, link, LinkTrigger.REST)
    return link


def reach_all(
    turn: EngineContext, addresses: tuple[str, ...]
) -> tuple[list[Link], tuple[str, Result] | None]:
    """The links, and an address that can have none. The rest are reached even so, to hear of the failure."""
    links, unreached = [], None
    for address in addresses:
        found = reach(turn, address)
        if isinstance(found, Link):
            links.append(found)
        elif unreached is None:
            unreached = address, found
    return links, unreached


def dial(turn: EngineContext, link: Link) -> None:
    turn.advance(link, LinkTrigger.DIAL)
    turn.emit(Dial(link.id, link.address))


def rest(turn: EngineContext, link: Link, trigger: LinkTrigger) -> None:
    turn.advance(link, trigger)
    turn.core.timers.set(link, turn.now + limits.REDIAL_PAUSE_SECONDS)


def leave(turn: EngineContext, link: Link) -> None:
    was = link.state
    turn.advance(link, LinkTrigger.UNLINK)
    if was in COMING_UP:
        link.unlink_when_up = True
    elif link.state is LinkState.LEAVING and link.answer_due_at == NEVER:
        if was is LinkState.LINKED:
            turn.tell(link, Notice())
        link.answer_due_at = turn.now + limits.NOTICE_ANSWER_SECONDS
        heartbeats.schedule(turn, link)
    turn.release(link)


def takes_work(link: Link) -> bool:
    return link.state is LinkState.LINKED or (link.state in COMING_UP and not link.unlink_when_up)


def is_full(core: Core) -> bool:
    return len(core.peers) + core.links_coming_up >= core.settings.max_links
