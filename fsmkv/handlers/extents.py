"""What offers, pulls and copies all do with their extents, one for each cache.

A caller declares its extents at the call and with each `ready()`. A declaration is checked when it is made,
so that a mistake raises in that call. If it came with a GPU event, it is held behind that *fence*, and so are
those after it.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from fsmkv.entities import limits
from fsmkv.entities.effects import Stop
from fsmkv.entities.events import ReadyCalled
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import Declaration, Offer, Pull
from fsmkv.errors import Error
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import layout, plan
from fsmkv.layout.extent import Extent, Share
from fsmkv.layout.numbers import MAX_LISTED_BLOCKS

# Declaring.


def hold_back(ctx: EngineContext, record: Offer | Pull, fence: int) -> None:
    """The call itself came with a GPU event."""
    called_with = record.extents
    record.extents = tuple(replace(extent, final=False) for extent in called_with)
    declare(ctx, record, called_with, fence)


def declared(record: Offer | Pull) -> tuple[Extent, ...]:
    """The extents as the caller knows them."""
    return record.held[-1].extents if record.held else record.extents


def repeats_the_last(extents: Sequence[Extent], call: ReadyCalled) -> bool:
    """Whether this is a bare `ready()` after the last one, which is harmless."""
    is_bare = call.final and call.aux is None and not call.fence and all(p.is_empty for p in call.progress)
    return extents[0].final and is_bare


def require_room(record: Offer | Pull) -> None:
    if len(record.held) >= limits.MAX_HELD_READIES:
        raise Error(f"{limits.MAX_HELD_READIES:,} ready() calls already wait for their events")


def advanced(extents: Sequence[Extent], call: ReadyCalled) -> tuple[Extent, ...]:
    """The extents after a `ready()`. Raises if the call is a mistake."""
    if extents[0].final:
        raise Error("ready() was given arguments after the last ready(), which fixed the range")
    grown = tuple(
        extent.advanced(progress, call.final) for extent, progress in zip(extents, call.progress, strict=True)
    )
    if sum(extent.block_count for extent in grown) > MAX_LISTED_BLOCKS:
        raise Error(f"blocks would grow past the limit of {MAX_LISTED_BLOCKS:,} for one operation")
    return grown


def within(targets: Sequence[Extent], call: ReadyCalled) -> ReadyCalled:
    """Room that a receiver makes beyond its `end` does not move that end."""
    progress = tuple(
        each if each.end is None or target.end is None else replace(each, end=min(each.end, target.end))
        for target, each in zip(targets, call.progress, strict=True)
    )
    return replace(call, progress=progress)


def declare(ctx: EngineContext, record: Offer | Pull, extents: tuple[Extent, ...], fence: int) -> bool:
    """Whether it takes effect now."""
    if not (fence or record.held):
        record.extents = extents
        return True
    record.held.append(Declaration(fence, extents))
    if fence:
        ctx.core.fences[fence] = record
    return False


def pass_fence(record: Offer | Pull, fence: int) -> bool:
    """Whether any declaration has taken effect."""
    first = record.held[0]
    next(each for each in record.held if each.fence == fence).fence = 0
    while record.held and not record.held[0].fence:
        record.extents = record.held.pop(0).extents
    return not first.fence


def drop_fences(ctx: EngineContext, record: Offer | Pull) -> None:
    for declaration in record.held:
        if ctx.core.fences.pop(declaration.fence, None):
            ctx.emit(Stop(declaration.fence))


# Comparing a source's with a receiver's.


def disagreement(sources: Sequence[Extent], targets: Sequence[Extent]) -> Result | None:
    if len(sources) != len(targets):
        counts = f"the source lists {len(sources)} caches and the receiver {len(targets)}"
        return Result(Status.INCOMPATIBLE, counts)
    for position, source in enumerate(sources):
        if cause := layout.disagreement(source.cache.layout, targets[position].cache.layout):
            return Result(Status.INCOMPATIBLE, _which(targets, position) + cause)
    return None


def uncovered(targets: Sequence[Extent], position: int, gap: Share) -> Result:
    return Result(Status.INVALID, f"{_which(targets, position)}no source holds {gap}")


def misfit(sources: Sequence[Extent], targets: Sequence[Extent], position: int) -> Result | None:
    cause = plan.misfit(sources[position], targets[position])
    return Result(Status.INVALID, _which(targets, position) + cause) if cause else None


def asked(targets: Sequence[Extent]) -> tuple[tuple[int, int], ...]:
    """The range of each cache as far as the receiver alone knows it."""
    return tuple((target.start, target.start if target.end is None else target.end) for target in targets)


def _which(targets: Sequence[Extent], position: int) -> str:
    return f"in cache {position}, " if len(targets) > 1 else ""
