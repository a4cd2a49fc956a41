"""What transfers and groups ask of links: one that leads to an address, and heartbeats while they wait on it.

Beats tell a peer that this engine lives, and their absence that the peer does not. While a call waits on the
peer, they are quicker and ask for an answer. So a link that has gone dead is doubted within seconds, and an
idle one costs little. `links` has the rest of a link's life, and stands above the transfers that it ends.
"""

from collections.abc import Iterable, Mapping, Sequence

from fsmkv.entities import limits
from fsmkv.entities.effects import Dial
from fsmkv.entities.messages import Beat, Notice, Ping
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import NEVER, Core, Link
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.link import CLIENT_LINK, COMING_UP, LinkState, LinkTrigger

# Finding a link, starting one, or ceasing to use one.


def reach(ctx: EngineContext, address: str, *, at_once: bool = True) -> Link | Result:
    """A link on which new work may start, though it may not be up yet; or why there can be none.

    Only a dial can show that an identity is stale. A link to another engine there may be the stale one.
    """
    core = ctx.core
    link = core.routes.get(address) or next(filter(takes_work, reversed(links_of(core, address))), None)
    if link is not None and link.is_suspect and not is_full(core):
        leave(ctx, link)  # the peer may have lost its end, which the heartbeat is slow to show
    if link is not None and takes_work(link):
        if len(link.unsent) >= limits.MAX_UNSENT_MESSAGES:
            return Result(Status.LIMIT, f"{len(link.unsent):,} messages already wait for the link")
        if link.state is LinkState.LINKED:
            hurry_beats(ctx, link)
        return link
    if is_full(core) and not (link and link.state is LinkState.FAILING):
        return Result(Status.LIMIT, f"this engine has its limit of {core.settings.max_links} links")
    link = core.routes[address] = open_link(ctx, without_incarnation(address), at_once=at_once)
    link.identity = if_identity(address)
    return link


def reach_all(
    ctx: EngineContext, addresses: tuple[str, ...]
) -> tuple[list[tuple[Link, str]], tuple[str, Result] | None]:
    """Each link with its identity, if it was given one; and an address that can have no link.

    The rest are reached even so, to hear of the failure.
    """
    links, unreached = [], None
    for address in addresses:
        found = reach(ctx, address)
        if isinstance(found, Link):
            links.append((found, if_identity(address)))
        elif unreached is None:
            unreached = without_incarnation(address), found
    return links, unreached


def open_link(ctx: EngineContext, address: str, *, at_once: bool = True) -> Link:
    """One that replaces a lost link rests first, so that a peer which drops every link is not hammered."""
    link = Link(ctx.core.new_number(), CLIENT_LINK, address)
    ctx.core.links[link.id] = link
    ctx.core.links_coming_up += 1
    if at_once:
        dial(ctx, link)
    else:
        rest(ctx, link, LinkTrigger.REST)
    return link


def dial(ctx: EngineContext, link: Link) -> None:
    ctx.advance(link, LinkTrigger.DIAL)
    ctx.emit(Dial(link.id, link.address))


def rest(ctx: EngineContext, link: Link, trigger: LinkTrigger) -> None:
    ctx.advance(link, trigger)
    ctx.core.timers.set(link, ctx.now + limits.REDIAL_PAUSE_SECONDS)


def leave(ctx: EngineContext, link: Link) -> None:
    was = link.state
    ctx.advance(link, LinkTrigger.UNLINK)
    if was in COMING_UP:
        link.unlink_when_up = True
    elif link.state is LinkState.LEAVING and link.answer_due_at == NEVER:
        if was is LinkState.LINKED:
            ctx.send(link, Notice())
        link.answer_due_at = ctx.now + limits.NOTICE_ANSWER_SECONDS
        schedule_beat(ctx, link)
    ctx.release(link)


def takes_work(link: Link) -> bool:
    return link.state is LinkState.LINKED or (link.state in COMING_UP and not link.unlink_when_up)


def is_full(core: Core) -> bool:
    return len(core.peers) + core.links_coming_up >= core.settings.max_links


# An identity is an address, a slash, and the incarnation of one run of an engine.


def if_identity(address: str) -> str:
    return address if "/" in address else ""


def without_incarnation(address: str) -> str:
    return address.partition("/")[0]


def links_of(core: Core, identity: str) -> Sequence[Link]:
    """Those that are up."""
    return core.peers.get(identity.partition("/")[2], ())


def is_stale(identity: str, link: Link) -> bool:
    """Whether the link has been found to lead to another engine."""
    return bool(identity and link.peer and link.peer.incarnation != identity.partition("/")[2])


# A peer may have several addresses: the one that it gives out, and any name for it.


def links_to(
    core: Core, addresses: Iterable[str], among: Iterable[Link], numeric: Mapping[str, Sequence[str]]
) -> dict[str, list[Link]]:
    """Every link to the engine at each address, given the `numeric` addresses for which names stand.

    One that is up at that very address settles which engine is meant.
    """
    made_to: dict[str, list[Link]] = {}
    known_as: dict[str, list[Link]] = {}
    for link in among:
        made_to.setdefault(link.address, []).append(link)
        if link.identity:
            made_to.setdefault(link.identity, []).append(link)
        for name in _names(link):
            for spelling in name, *numeric.get(name, ()):
                known_as.setdefault(spelling, []).append(link)
    found = {}
    for address in addresses:
        spellings = address, *numeric.get(address, ())
        links = [*made_to.get(address, ()), *links_of(core, address)]
        if not any_is_up(links):
            links = links + [link for each in spellings for link in known_as.get(each, ())]
        found[address] = list(dict.fromkeys(each for link in links for each in _with_siblings(core, link)))
    return found


def any_is_up(links: Iterable[Link]) -> bool:
    """If so, it is known which engine they lead to."""
    return any(link.state not in COMING_UP for link in links)


def worth_looking_up(among: Iterable[Link], addresses: Iterable[str]) -> tuple[list[str], list[Link]]:
    """Those that could be another name for some link, and those links. No name changes a port."""
    ports = {address: _port(address) for address in addresses if not if_identity(address)}
    wanted = set(ports.values())
    links = [link for link in among if not wanted.isdisjoint(map(_port, _names(link)))]
    linked = {_port(name) for link in links for name in _names(link)}
    return [address for address, port in ports.items() if port in linked], links


def to_look_up(addresses: Iterable[str], links: Iterable[Link]) -> tuple[str, ...]:
    """Where a dialled peer was found is known already, but not what its own address stands for."""
    return tuple(dict.fromkeys([*addresses, *(_names(link)[-1] for link in links)]))


def _names(link: Link) -> tuple[str, ...]:
    return link.address, *(link.peer.aliases if link.peer else ())


def _with_siblings(core: Core, link: Link) -> list[Link]:
    """Crossing dials and aliases can make several links to one engine."""
    links = core.peers[link.peer.incarnation] if link.peer and link.state not in COMING_UP else [link]
    return [*links, *(each.replacement for each in links if each.replacement)]


def _port(address: str) -> str:
    return address.rpartition(":")[2].lstrip("0")


# Heartbeats.


def schedule_beat(ctx: EngineContext, link: Link) -> None:
    interval = _ping_interval(ctx, link) if _is_watched(ctx, link) else _beat_interval(ctx, link)
    link.due_at = min(ctx.now + interval, link.answer_due_at)
    ctx.core.timers.set(link, link.due_at)


def hurry_beats(ctx: EngineContext, link: Link) -> None:
    """A call is about to wait on this link."""
    if (soon := ctx.now + _ping_interval(ctx, link)) < link.due_at:
        link.due_at = soon
        ctx.core.timers.set(link, soon)


def ask_for_renewals(ctx: EngineContext, link: Link, lease: float) -> None:
    """The peer paces its beats by the engine's lease, which would let a shorter one run out."""
    if lease < _shorter_lease(ctx, link):
        link.shortest_lease = lease
        link.due_at = min(link.due_at, ctx.now + _beat_interval(ctx, link))
        ctx.core.timers.set(link, link.due_at)


def beat(ctx: EngineContext, link: Link) -> None:
    if _is_watched(ctx, link):
        link.pinged_at = min(link.pinged_at, ctx.now)
        ctx.send(link, Ping())
    else:
        ctx.send(link, Beat() if link.shortest_lease == NEVER else Ping())
    schedule_beat(ctx, link)


def heard(ctx: EngineContext, link: Link) -> None:
    link.heard_at, link.silent_for, link.pinged_at, link.is_suspect = ctx.now, 0.0, NEVER, False
    if link.replacement:
        ctx.release(link.replacement)


def count_silence(ctx: EngineContext, link: Link) -> None:
    """At most a beat's worth at a time, so that a pause of this process is not held against the peer."""
    link.silent_for += min(ctx.now - max(link.counted_at, link.heard_at), _beat_interval(ctx, link))
    link.counted_at = ctx.now


def is_in_doubt(ctx: EngineContext, link: Link) -> bool:
    return ctx.now >= link.pinged_at + limits.PING_ANSWER_SECONDS


def longest_silence(ctx: EngineContext) -> float:
    return ctx.core.settings.lease + limits.SILENCE_BEYOND_A_LEASE_SECONDS


def _is_watched(ctx: EngineContext, link: Link) -> bool:
    """One that took over from a quiet link is watched on its behalf, as it is the next to be replaced."""
    if link.peer and link.table is CLIENT_LINK and link.state is LinkState.LINKED:
        return any(map(_is_awaited, ctx.core.peers[link.peer.incarnation]))
    return _is_awaited(link)


def _is_awaited(link: Link) -> bool:
    """By a call that gave the peer's address, so that this end could dial it."""
    return (
        bool(link.pushes)
        or any(source.pull.kind == "pull" for source in link.sources.values())
        or (link.table is CLIENT_LINK and link.carries_votes)
    )


def _beat_interval(ctx: EngineContext, link: Link) -> float:
    return _shorter_lease(ctx, link) / limits.BEATS_IN_A_LEASE


def _ping_interval(ctx: EngineContext, link: Link) -> float:
    return min(_shorter_lease(ctx, link) / limits.PINGS_IN_A_LEASE, limits.SECONDS_BETWEEN_PINGS)


def _shorter_lease(ctx: EngineContext, link: Link) -> float:
    return min(ctx.core.settings.lease, link.shortest_lease, link.peer.lease if link.peer else NEVER)
