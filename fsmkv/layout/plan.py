"""Who reads what from whom, and the order in which each side goes through the bytes.

A target's layers and heads are divided into *shares* among the sources that hold them. As tokens are written,
each share yields *slices*, and each slice a *copy plan* for either side.

Both plans take the same order: layer by layer; within a layer, through segments of tokens that end at either
side's block boundaries; within a segment, through the axes as the target stores them. A copy zips the two
plans, and a socket carries the bytes of one into the other.
"""

from itertools import cycle

from msgspec import Struct

from fsmkv.layout.extent import Axes, Extent, Geometry, Share
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import BLOCK_ID_BYTES

Frontier = tuple[int, ...]  # a token position for each of a share's layers, or one for them all


def divide(wanted: list[Share], held: Share) -> tuple[list[Share], list[Share]]:
    """The parts of `wanted` that are in what a source holds, and the rest."""
    if wanted == [held]:
        return wanted, []
    found, rest, layers = [], [], set(held.layers)
    for share in wanted:
        head, end = max(share.head, held.head), min(share.end, held.end)
        common = tuple(layer for layer in share.layers if layer in layers) if head < end else ()
        if not common:
            rest.append(share)
            continue
        found.append(Share(common, head, end - head))
        rest += [
            Share(tuple(layer for layer in share.layers if layer not in layers), share.head, share.heads),
            Share(common, share.head, head - share.head),
            Share(common, end, share.end - end),
        ]
    return found, [share for share in rest if share.layers and share.heads]


def is_first_choice(source: Layout, target: Layout, shift: int) -> bool:
    """Of the ranks that hold the same head, the target prefers one, which it can tell with no other in sight.

    Targets that need the same head prefer different ones, and `shift` moves them all along.
    """
    twins = _ranks_a_head(target)
    place = target.pp_rank * twins + target.tp_rank % twins
    return (place + shift - source.tp_rank) % _ranks_a_head(source) == 0


def _ranks_a_head(layout: Layout) -> int:
    return max(1, layout.tp // layout.kv_heads)


class Slice(Struct, frozen=True):
    """Layers, heads and tokens in the model's own numbering, whichever ranks hold them."""

    layers: tuple[int, ...]
    head: int
    heads: int
    start: int
    end: int


class CopyPlan(Struct, frozen=True):
    """A slice in one cache's numbering. The cache's strides turn it into addresses.

    It takes `heads` heads from `head`, and the tokens from `start` to `end`, in the listed `views` of
    `cache`. `blocks` are little-endian 32-bit ids. A piece ends where a block does, here or at the other
    side's `grain`, and is read in the order of `axes`.
    """

    cache: int
    views: tuple[int, ...]
    blocks: bytes  # from the one that holds `start`
    head: int
    heads: int
    start: int
    end: int
    grain: int  # the other side's block_tokens
    axes: Axes


def agreed_end(source: Extent, target: Extent) -> int:
    """Where the transfer ends, once the source is final."""
    return source.stop if target.end is None else target.end


def misfit(source: Extent, target: Extent) -> str | None:
    """Why the source's tokens cannot fill the target, as far as both have been declared."""
    if not ((source.final or source.marks) and (target.final or target.marks)):
        return shortfall(target, target.end or 0)
    start, end = target.start, target.end
    if source.final:
        stop = source.stop
        end = stop if end is None else end
        if start > stop or end > stop:
            return f"the range reaches token {max(start, end)}, but the source ends at {stop}"
    if start < source.start and end != start:
        return f"the range starts at token {start}, but the source starts at {source.start}"
    return shortfall(target, max(source.marks) if end is None else end)


def frontier(source: Extent, target: Extent, share: Share) -> Frontier:
    """How far both sides allow copying now."""
    if source.final and target.final:
        return (max(target.start, min(source.stop, target.stop)),)
    written, room = _usable_by_layer(source), _usable_by_layer(target)
    return tuple(max(target.start, min(written[layer], room[layer])) for layer in share.layers)


def slices_between(share: Share, copied: Frontier, goal: Frontier) -> list[Slice]:
    """What lies between two frontiers. Layers that need the same tokens share a slice."""
    if len(copied) == len(goal) == 1:
        return [Slice(share.layers, share.head, share.heads, copied[0], goal[0])] if copied < goal else []
    layers_by_range: dict[tuple[int, int], list[int]] = {}
    for layer, start, end in zip(share.layers, cycle(copied), cycle(goal)):
        if start < end:
            layers_by_range.setdefault((start, end), []).append(layer)
    return [Slice(tuple(layers), share.head, share.heads, *span) for span, layers in layers_by_range.items()]


def plan_within(
    source: Extent,
    views: tuple[int, ...],
    head: int,
    heads: int,
    start: int,
    end: int,
    grain: int,
    axes: Axes,
) -> CopyPlan | None:
    """The plan with these fields and the source's own blocks, if all of it is in the source, and written."""
    written = source.usable()
    if not (0 < len(views) <= len(written) and max(views) < len(written) and source.start <= start < end):
        return None
    if head + heads > len(source.cache.layout.own_heads) or any(end > written[view] for view in views):
        return None
    return CopyPlan(source.cache.id, views, _blocks(source, start, end), head, heads, start, end, grain, axes)


def plan_for(extent: Extent, part: Slice, grain: int, axes: Axes) -> CopyPlan:
    cache, start, end = extent.cache, part.start, part.end
    held, blocks = cache.share, _blocks(extent, start, end)
    views = cache.views if part.layers == held.layers else _views(cache, part.layers)
    return CopyPlan(cache.id, views, blocks, part.head - held.head, part.heads, start, end, grain, axes)


def _blocks(extent: Extent, start: int, end: int) -> bytes:
    size = extent.cache.layout.block_tokens
    origin = extent.start // size
    first, past = start // size - origin, (end - 1) // size + 1 - origin
    return bytes(extent.blocks[first * BLOCK_ID_BYTES : past * BLOCK_ID_BYTES])


def plans_for(source: Extent, target: Extent, part: Slice) -> tuple[CopyPlan, CopyPlan]:
    """The plan that reads a slice, and the one that writes it."""
    axes = target.cache.axes
    return (
        plan_for(source, part, target.cache.layout.block_tokens, axes),
        plan_for(target, part, source.cache.layout.block_tokens, axes),
    )


def shortfall(target: Extent, end: int) -> str | None:
    if target.final and end > target.capacity:
        return f"too few blocks: {target.block_count} reach token {target.capacity}, but {end} is needed"
    return None


def _views(cache: Geometry, layers: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(dict(zip(cache.layout.own_layers, cache.views, strict=True)).__getitem__, layers))


def _usable_by_layer(extent: Extent) -> dict[int, int]:
    return dict(zip(extent.cache.layout.own_layers, extent.usable(), strict=True))
