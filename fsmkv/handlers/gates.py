"""Holds back what a caller declares until the GPU event that came with it has passed.

A declaration is checked when it is made, so that a mistake raises in that call. They take effect in order.
"""

from msgspec.structs import replace

from fsmkv.entities import limits
from fsmkv.entities.effects import Stop
from fsmkv.entities.records import Declaration, Offer, Pull
from fsmkv.errors import Error
from fsmkv.handlers.turn import Turn
from fsmkv.layout.extent import Extent


def declared(record: Offer | Pull) -> tuple[Extent, ...]:
    """The extents as the caller knows them."""
    return record.held[-1].extents if record.held else record.extents


def begin(turn: Turn, record: Offer | Pull, extents: tuple[Extent, ...], gate: int) -> None:
    record.extents = tuple(replace(extent, final=False) for extent in extents) if gate else extents
    declare(turn, record, extents, gate)


def require_room(record: Offer | Pull) -> None:
    if len(record.held) >= limits.MAX_HELD_READIES:
        raise Error(f"{limits.MAX_HELD_READIES:,} ready() calls already wait for their events")


def declare(turn: Turn, record: Offer | Pull, extents: tuple[Extent, ...], gate: int) -> bool:
    """Whether it takes effect now."""
    if not (gate or record.held):
        record.extents = extents
        return True
    record.held.append(Declaration(gate, extents))
    if gate:
        turn.core.gates[gate] = record
    return False


def pass_through(record: Offer | Pull, gate: int) -> bool:
    """Whether any declaration has taken effect."""
    first = record.held[0]
    next(each for each in record.held if each.gate == gate).gate = 0
    while record.held and not record.held[0].gate:
        record.extents = record.held.pop(0).extents
    return not first.gate


def abandon(turn: Turn, record: Offer | Pull) -> None:
    for declaration in record.held:
        if turn.core.gates.pop(declaration.gate, None):
            turn.emit(Stop(declaration.gate))
