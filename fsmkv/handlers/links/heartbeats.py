"""Beats tell a peer that this engine lives, and their absence that the peer does not."""

from fsmkv.entities import limits
from fsmkv.entities.messages import Beat
from fsmkv.entities.records import Link
from fsmkv.handlers.turn import Turn


def schedule(turn: Turn, link: Link) -> None:
    turn.core.timers.set(link, min(turn.now + _interval(turn, link), link.answer_due_at))


def heard(turn: Turn, link: Link) -> None:
    link.heard_at, link.silent_for, link.is_suspect = turn.now, 0.0, False


def beat(turn: Turn, link: Link) -> None:
    link.silent_for += _interval(turn, link)
    turn.tell(link, Beat())
    schedule(turn, link)


def has_fallen_silent(turn: Turn, link: Link) -> bool:
    return link.silent_for >= longest_silence(turn)


def longest_silence(turn: Turn) -> float:
    return turn.core.settings.lease + limits.SILENCE_BEYOND_A_LEASE_SECONDS


def _interval(turn: Turn, link: Link) -> float:
    """Often enough for the shorter lease, whichever end has it."""
    lease = turn.core.settings.lease
    return (min(lease, link.peer.lease) if link.peer else lease) / limits.BEATS_IN_A_LEASE
