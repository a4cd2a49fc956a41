"""What offers, pulls and copies all do with their extents, one for each cache.

A caller declares its extents at the call and with each `ready()`. A declaration is checked when it is made,
so that a mistake raises in that call. If it came with a GPU event, it is held behind that *fence*, and so are
those after it.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fsmkv.entities import limits
from fsmkv.entities.effects import Stop
from fsmkv.entities.events import ReadyCalled
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import Declaration, Offer, Pull
from fsmkv.errors import Error
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import layout, plan
from fsmkv.layout.extent import MAX_TOKEN, Extent, Progress, Share, checked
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


def advanced(extents: Sequence[Extent], call: ReadyCalled, *, writes: bool) -> tuple[Extent, ...]:
    """The extents after a `ready()`. Raises if the call is a mistake."""
    if extents[0].final:
        raise Error("ready() was given arguments after the last ready(), which fixed the range")
    progress = map(_within, extents, call.progress) if writes and not call.final else call.progress
    changes = list(zip(extents, progress, strict=True))
    grown = [old if old.cache.layout.shape else old.advanced(said, call.final) for old, said in changes]
    tokens = [(old, new) for old, new in zip(extents, grown, strict=True) if not old.cache.layout.shape]
    for position, (state, said) in enumerate(changes) if len(tokens) < len(extents) else ():
        if state.cache.layout.shape:
            grown[position] = _advanced_state(state, said, tokens, final=call.final, writes=writes)
    if sum(extent.block_count for extent in grown) > MAX_LISTED_BLOCKS:
        raise Error(f"blocks would grow past the limit of {MAX_LISTED_BLOCKS:,} for one operation")
    return checked(tuple(grown), writes=writes)


def _within(target: Extent, progress: Progress) -> Progress:
    """Room that a receiver makes beyond its `end` does not move that end."""
    if progress.end is None or target.end is None:
        return progress
    return replace(progress, end=min(progress.end, target.end))


def _advanced_state(
    state: Extent, said: Progress, tokens: list[tuple[Extent, Extent]], *, final: bool, writes: bool
) -> Extent:
    """Unless it is given an `end`, it keeps step with its call's tokens, each before and after."""
    if writes and final:
        state = replace(state, marks=())  # Room for a slot says nothing of where the request ends.
    if said.end is not None:
        return state.advanced(said, final)
    if state.end is not None:
        ends = [new.stop for old, new in tokens if state.end == old.end != new.end]
        state = replace(state, end=min(ends, default=state.end))
    if not final:
        reach = (new.capacity for _, new in tokens if new.blocks)  # Beyond that, more chunks must follow.
        return state.advanced(
            replace(said, end=min([MAX_TOKEN if writes and state.end is None else state.stop, *reach])), final
        )
    declared = max(state.marks, default=0)
    was_the_last_chunk = all(
        declared > new.stop - new.cache.layout.block_tokens * new.cache.layout.cp for _, new in tokens
    )
    is_known = state.end is None and declared > state.start and was_the_last_chunk
    return state.advanced(replace(said, end=declared) if is_known else said, final)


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


def pair(sources: Sequence[Extent], targets: Sequence[Extent]) -> dict[int, int] | Result:
    """Each target's position with its source's, by name or else by position; or why they disagree."""
    if targets[0].name:
        held = {source.name: index for index, source in enumerate(sources)}
        pairs = {position: held[each.name] for position, each in enumerate(targets) if each.name in held}
    elif sources[0].name:
        return Result(Status.INCOMPATIBLE, "the source's caches have names, and the receiver's do not")
    elif len(sources) != len(targets):
        counts = f"the source lists {len(sources)} caches and the receiver {len(targets)}"
        return Result(Status.INCOMPATIBLE, counts)
    else:
        pairs = dict(enumerate(range(len(sources))))
    for position, index in pairs.items():
        if cause := layout.disagreement(sources[index].cache.layout, targets[position].cache.layout):
            return Result(Status.INCOMPATIBLE, _which(targets, position) + cause)
    return pairs


def uncovered(sources: Iterable[Extent], targets: Sequence[Extent], position: int, gap: Share) -> Result:
    names, name = {source.name: None for source in sources}, targets[position].name
    if name not in names:
        others = "theirs have no names" if "" in names else f"only {', '.join(map(repr, names))}"
        return Result(Status.INVALID, f"no source has a cache named {name!r}: {others}")
    return Result(Status.INVALID, f"{_which(targets, position)}no source holds {gap}")


def misfit(source: Extent, targets: Sequence[Extent], position: int) -> Result | None:
    cause = plan.misfit(source, targets[position])
    return Result(Status.INVALID, _which(targets, position) + cause) if cause else None


def agreed(source: Extent, target: Extent) -> tuple[int, int]:
    """The range of a cache that has moved. State moves even if its `start` is beyond its end."""
    end = plan.agreed_end(source, target)
    return min(target.start, end), end


def asked(targets: Sequence[Extent]) -> tuple[tuple[int, int], ...]:
    """The range of each cache as far as the receiver alone knows it."""
    return tuple((target.start, target.start if target.end is None else target.end) for target in targets)


def _which(targets: Sequence[Extent], position: int) -> str:
    if name := targets[position].name:
        return f"in cache {name!r}, "
    return f"in cache {position}, " if len(targets) > 1 else ""
