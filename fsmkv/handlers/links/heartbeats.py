"""Beats tell a peer that this engine lives, and their absence that the peer does not.

While a call waits on the peer, the beats are quicker and ask for an answer. So a link that has gone dead is
doubted within seconds, and an idle one costs little.
"""

from fsmkv.entities import limits
from fsmkv.entities.messages import Beat, Ping
from fsmkv.entities.records import NEVER, Link
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.link import CLIENT_LINK, LinkState


def schedule(turn: EngineContext, link: Link) -> None:
    interval = _ping_interval(turn, link) if _is_watched(turn, link) else _beat_interval(turn, link)
    link.due_at = min(turn.now + interval, link.answer_due_at)
    turn.core.timers.set(link, link.due_at)


def hurry(turn: EngineContext, link: Link) -> None:
    """A call is about to wait on this link."""
    if (soon := turn.now + _ping_interval(turn, link)) < link.due_at:
        link.due_at = soon
        turn.core.timers.set(link, soon)


def heard(turn: EngineContext, link: Link) -> None:
    link.heard_at, link.silent_for, link.pinged_at, link.is_suspect = turn.now, 0.0, NEVER, False
    if link.relief:
        turn.release(link.relief)


def on_ping(turn: EngineContext, link: Link, _: Ping) -> None:
    turn.tell(link, Beat())


def beat(turn: EngineContext, link: Link) -> None:
    if _is_watched(turn, link):
        link.pinged_at = min(link.pinged_at, turn.now)
        turn.tell(link, Ping())
    else:
        turn.tell(link, Beat())
    schedule(turn, link)


def count_silence(turn: EngineContext, link: Link) -> None:
    """At most a beat's worth at a time, so that a pause of this process is not held against the peer."""
    link.silent_for += min(turn.now - max(link.counted_at, link.heard_at), _beat_interval(turn, link))
    link.counted_at = turn.now


def is_in_doubt(turn: EngineContext, link: Link) -> bool:
    return turn.now >= link.pinged_at + limits.PING_ANSWER_SECONDS


def has_fallen_silent(turn: EngineContext, link: Link) -> bool:
    return link.silent_for >= longest_silence(turn)


def longest_silence(turn: EngineContext) -> float:
    return turn.core.settings.lease + limits.SILENCE_BEYOND_A_LEASE_SECONDS


def _is_watched(turn: EngineContext, link: Link) -> bool:
    """One that took over from a quiet link is watched on its behalf, as it is the next to be relieved."""
    if link.peer and link.table is CLIENT_LINK and link.state is LinkState.LINKED:
        return any(map(_is_awaited, turn.core.peers[link.peer.incarnation]))
    return _is_awaited(link)


def _is_awaited(link: Link) -> bool:
    """By a call that gave the peer's address, so that this end could dial it."""
    return (
        bool(link.pushes)
        or any(feed.pull.kind == "pull" for feed in link.feeds.values())
        or (link.table is CLIENT_LINK and link.carries_votes)
    )


def _beat_interval(turn: EngineContext, link: Link) -> float:
    return _shorter_lease(turn, link) / limits.BEATS_IN_A_LEASE


def _ping_interval(turn: EngineContext, link: Link) -> float:
    return min(_shorter_lease(turn, link) / limits.PINGS_IN_A_LEASE, limits.SECONDS_BETWEEN_PINGS)


def _shorter_lease(turn: EngineContext, link: Link) -> float:
    lease = turn.core.settings.lease
    return min(lease, link.peer.lease) if link.peer else lease
