"""Shows that a side can finish from where it stands, with no help from its peer.

A job that has not been told to stop is taken to be stuck for ever, as it would be behind a paused peer.
"""

from collections.abc import Callable

from fsmkv.entities.records import NEVER, Core
from fsmkv.machines.offer import OfferState
from fsmkv.testing.search import moves
from fsmkv.testing.search.side import BrokenPromiseError, Side

_MOST_TICKS = 64
_MEMORIES = (OfferState.DECLINED, OfferState.REMEMBERED)


def check(copy: Callable[[], Side]) -> None:
    _a_cancel_is_enough(copy())
    _beats_do_not_hold_off_the_deadline(copy())
    _silence_leaves_nothing(copy())


def leftovers(core: Core) -> list[str]:
    """What a core holds beyond its links, their timers, and memories that will lapse."""
    offers = [offer for offer in core.offers.values() if offer.state not in _MEMORIES]
    invitations = [each for held in core.invitations.values() for each in held.values() if not each.revoked]
    memories = len(core.offers) - len(offers) + core.invited - len(invitations)
    held = {
        "an operation": core.operations,
        "a job": core.jobs,
        "an offer": offers,
        "a pull": core.pulls or any(link.feeds for link in core.links.values()),
        "a push": any(link.pushes for link in core.links.values()),
        "a reader": core.readers or any(link.readers for link in core.links.values()),
        "an invitation": invitations,
        "a timer": len(core.timers) > len(core.links) + memories,
    }
    return [what for what, present in held.items() if present]


def _a_cancel_is_enough(side: Side) -> None:
    if side.operation is not None:
        moves.cancel(side)
        _end_stopped_jobs(side)
    if side.operation is not None:
        raise BrokenPromiseError(4, "if cancelled now, it would get no outcome without its peer")


def _beats_do_not_hold_off_the_deadline(side: Side) -> None:
    _end_stopped_jobs(side)
    if side.deadline == NEVER:
        return
    while side.operation is not None and side.wake_at <= side.deadline:
        side.tick(beats=True)
        _end_stopped_jobs(side)
    if side.operation is not None:
        raise BrokenPromiseError(1, "if its peer sent only beats from now on, it would miss its deadline")


def _silence_leaves_nothing(side: Side) -> None:
    if side.operation is not None and side.deadline == NEVER:
        moves.cancel(side)
    for _ in range(_MOST_TICKS):
        _end_stopped_jobs(side)
        if side.wake_at == NEVER:
            break
        side.tick(beats=False)
    core = side.core
    lasting = {"a link": core.links or core.routes or core.peers, "a memory": core.offers or core.invitations}
    if held := leftovers(core) or [what for what, present in lasting.items() if present]:
        raise BrokenPromiseError(7, f"if its peer were silent from now on, it would keep {held[0]} for ever")


def _end_stopped_jobs(side: Side) -> None:
    while stopped := [number for number, job in side.jobs.items() if job.stopped]:
        side.end_job(stopped[0])
