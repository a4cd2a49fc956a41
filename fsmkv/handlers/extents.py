"""What offers, pulls and copies all do with their extents, one for each cache."""

from collections.abc import Sequence

import attrs
import msgspec

from fsmkv.entities.events import ReadyCalled
from fsmkv.entities.outcome import Status, Verdict
from fsmkv.errors import Error
from fsmkv.layout.extent import Extent
from fsmkv.layout.layout import disagreement
from fsmkv.layout.numbers import MAX_LISTED_BLOCKS
from fsmkv.layout.plan import agreed_end, misfit


def advanced(extents: Sequence[Extent], call: ReadyCalled) -> tuple[Extent, ...]:
    """The extents after a `ready()`. Raises, having changed nothing, if the call is a mistake."""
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
        each if each.end is None or target.end is None else attrs.evolve(each, end=min(each.end, target.end))
        for target, each in zip(targets, call.progress, strict=True)
    )
    return msgspec.structs.replace(call, progress=progress)


def repeats_the_last(extents: Sequence[Extent], call: ReadyCalled) -> bool:
    """Whether this is a bare `ready()` after the last one, which is harmless."""
    return extents[0].final and call.final and call.aux is None and all(p.is_empty for p in call.progress)


def mismatch(sources: Sequence[Extent], targets: Sequence[Extent]) -> Verdict | None:
    if len(sources) != len(targets):
        counts = f"the source lists {len(sources)} caches and the receiver {len(targets)}"
        return Verdict(Status.INCOMPATIBLE, counts)
    for position, (source, target) in enumerate(zip(sources, targets, strict=True)):
        which = f"in cache {position}, " if len(targets) > 1 else ""
        if cause := disagreement(source.cache.layout, target.cache.layout):
            return Verdict(Status.INCOMPATIBLE, which + cause)
        if cause := misfit(source, target):
            return Verdict(Status.INVALID, which + cause)
    return None


def moved(sources: Sequence[Extent], targets: Sequence[Extent]) -> tuple[tuple[int, int], ...]:
    """The range of each cache in a transfer that is complete."""
    return tuple(
        (target.start, agreed_end(source, target) or 0)
        for source, target in zip(sources, targets, strict=True)
    )


def asked(targets: Sequence[Extent]) -> tuple[tuple[int, int], ...]:
    """The range of each cache as far as the receiver alone knows it."""
    return tuple((target.start, target.start if target.end is None else target.end) for target in targets)


def payload_bytes(ranges: Sequence[tuple[int, int]], targets: Sequence[Extent]) -> int:
    return sum(
        (end - start) * target.cache.layout.token_bytes
        for (start, end), target in zip(ranges, targets, strict=True)
    )
