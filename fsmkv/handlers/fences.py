"""Holds back what a caller declares until the GPU event that came with it has passed.

A declaration is checked when it is made, so that a mistake raises in that call. They take effect in order.
"""

from msgspec.structs import replace

from fsmkv.entities import limits
from fsmkv.entities.effects import Stop
from fsmkv.entities.records import Declaration, Offer, Pull
from fsmkv.errors import Error
from fsmkv.handlers.context import EngineContext
from fsmkv.layout.extent import Extent


def declared(record: Offer | Pull) -> tuple[Extent, ...]:
    """The extents as the caller knows them."""
    return record.held[-1].extents if record.held else record.extents


def begin(turn: EngineContext, record: Offer | Pull, extents: tuple[Extent, ...], fence: int) -> None:
    record.extents = tuple(replace(extent, final=False) for extent in extents) if fence else extents
    declare(turn, record, extents, fence)


def require_room(record: Offer | Pull) -> None:
    if len(record.held) >= limits.MAX_HELD_READIES:
        raise Error(f"{limits.MAX_HELD_READIES:,} ready() calls already wait for their events")


def declare(turn: EngineContext, record: Offer | Pull, extents: tuple[Extent, ...], fence: int) -> bool:
    """Whether it takes effect now."""
    if not (fence or record.held):
        record.extents = extents
        return True
    record.held.append(Declaration(fence, extents))
    if fence:
        turn.core.fences[fence] = record
    return False


def pass_through(record: Offer | Pull, fence: int) -> bool:
    """Whether any declaration has taken effect."""
    first = record.held[0]
    next(each for each in record.held if each.fence == fence).fence = 0
    while record.held and not record.held[0].fence:
        record.extents = record.held.pop(0).extents
    return not first.fence


def abandon(turn: EngineContext, record: Offer | Pull) -> None:
    for declaration in record.held:
        if turn.core.fences.pop(declaration.fence, None):
            turn.emit(Stop(declaration.fence))
