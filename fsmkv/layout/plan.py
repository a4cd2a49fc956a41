"""Who reads what from whom, and the order in which each side goes through the bytes.

A target's layers, heads and tokens are divided into *shares* among the sources that hold them. As tokens are
written, each share yields *slices*, and each slice a *copy plan* for either side: one pair, or with context
parallelism a pair for each pattern of rows that the two ranks have in common.

Both plans take the same order: layer by layer; within a layer, through segments of rows that end where a run
or either side's block does; within a segment, through the axes as the target stores them. A copy zips the two
plans, and a socket carries the bytes of one into the other.
"""

from collections.abc import Iterator
from itertools import cycle

from msgspec import Struct
from msgspec.structs import replace

from fsmkv.layout.dealing import UNDEALT, Dealing, Rows, Spacing, common_rows
from fsmkv.layout.extent import Axes, Extent, Geometry, Share
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import BLOCK_ID_BYTES, block_ids

Frontier = tuple[int, ...]  # a token position for each of a share's layers, or one for them all

NO_STATE = -1  # in a frontier of state, which otherwise has the `end` as of which each layer was copied


def divide(wanted: list[Share], source: Geometry, target: Geometry) -> tuple[list[Share], list[Share]]:
    """The parts of `wanted` that a source holds, and the rest."""
    held, dealing = source.share, source.dealing
    if dealing is UNDEALT and wanted == [held]:
        return wanted, []
    found: list[Share] = []
    rest, layers = [], set(held.layers)
    for share in wanted:
        head, end = max(share.head, held.head), min(share.end, held.end)
        may_hold_some = head < end and share.dealing in (UNDEALT, dealing)
        common = tuple(layer for layer in share.layers if layer in layers) if may_hold_some else ()
        if not common:
            rest.append(share)
            continue
        for tokens in [dealing] if share.dealing == dealing else _ranks_needed(dealing, target.dealing):
            (found if tokens == dealing else rest).append(Share(common, head, end - head, tokens))
        rest += [
            replace(share, layers=tuple(layer for layer in share.layers if layer not in layers)),
            Share(common, share.head, head - share.head, share.dealing),
            Share(common, end, share.end - end, share.dealing),
        ]
    return found, [share for share in rest if share.layers and share.heads]


def _ranks_needed(source: Dealing, target: Dealing) -> Iterator[Dealing]:
    """Of all that deal as this source does."""
    return filter(target.meets, (replace(source, rank=rank) for rank in range(source.ranks)))


def is_first_choice(source: Layout, target: Layout, shift: int) -> bool:
    """Of the ranks that hold the same rows, the target prefers one, which it can tell with no other in sight.

    Targets that need the same head prefer different ones, and `shift` moves them all along.
    """
    twins, copies = _ranks_a_head(target), source.cp if source.shape else 1
    place = (target.pp_rank * twins + target.tp_rank % twins) * target.cp + target.cp_rank
    holder = source.tp_rank * copies + source.cp_rank % copies
    return (place + shift - holder) % (_ranks_a_head(source) * copies) == 0


def _ranks_a_head(layout: Layout) -> int:
    return max(1, layout.tp // layout.kv_heads)


class Slice(Struct, frozen=True):
    """Layers, heads and tokens in the model's own numbering, whichever ranks hold them."""

    layers: tuple[int, ...]
    head: int
    heads: int
    start: int
    end: int


class CopyPlan(Struct, frozen=True, omit_defaults=True):
    """A slice in one cache's numbering. The cache's strides turn it into addresses.

    It takes `heads` heads from `head` in the listed `views` of `cache`, and the rows from `start` to `end`:
    all of them, or those that `spacing` picks. `blocks` are little-endian 32-bit ids. A piece ends where a
    block does, here or at the other side's `grain`, and is read in the order of `axes`.
    """

    cache: int
    views: tuple[int, ...]
    blocks: bytes  # from the one that holds `start`
    head: int
    heads: int
    start: int
    end: int
    grain: int  # the rows in one of the other side's blocks
    axes: Axes
    spacing: Spacing | None = None


def row_count(start: int, end: int, spacing: Spacing | None) -> int:
    return spacing.rows_within(end - start) if spacing else end - start


def spacing_of(plan: CopyPlan) -> Spacing:
    """Rows with none between them are one run."""
    length = plan.end - plan.start
    return plan.spacing or Spacing(length, 1, length, plan.start, 1, length)


def segments(plan: CopyPlan, block_rows: int) -> Iterator[tuple[int, slice]]:
    """Each one's block and its rows there, for those who copy in Python. `native/cursor.c` does the same."""
    spacing, blocks = spacing_of(plan), block_ids(plan.blocks)
    taken, count = 0, spacing.rows_within(plan.end - plan.start)
    while taken < count:
        runs, in_run = divmod(taken, spacing.run)
        listed, row = divmod(
            plan.start % block_rows + runs * spacing.step + in_run * spacing.stride, block_rows
        )
        other_row = (
            spacing.other_start + runs * spacing.other_step + in_run * spacing.other_stride
        ) % plan.grain
        here, there = (
            range(row, block_rows, spacing.stride),
            range(other_row, plan.grain, spacing.other_stride),
        )
        rows = min(len(here), len(there), spacing.run - in_run, count - taken)
        yield blocks[listed], slice(row, here[rows - 1] + 1, spacing.stride)
        taken += rows


def agreed_end(source: Extent, target: Extent) -> int:
    """Where the transfer ends, once the source is final."""
    return source.stop if target.end is None else target.end


def misfit(source: Extent, target: Extent) -> str | None:
    """Why the source's tokens cannot fill the target, as far as both have been declared."""
    if not ((source.final or source.marks) and (target.final or target.marks)):
        return shortfall(target, target.end or 0)
    start, end = target.start, target.end
    if source.cache.layout.shape:
        return _misfit_of_state(source, target) if source.final and end is not None else None
    if source.final:
        stop = source.stop
        end = stop if end is None else end
        if start > stop or end > stop:
            return f"the range reaches token {max(start, end)}, but the source ends at {stop}"
    if start < source.start and end != start:
        return f"the range starts at token {start}, but the source starts at {source.start}"
    return shortfall(target, max(source.marks) if end is None else end)


def _misfit_of_state(source: Extent, target: Extent) -> str | None:
    takes_none = target.final and not target.blocks
    if source.end is None:
        return (
            None
            if takes_none
            else f"the offer gave no end, so its state may not be that of {target.end} tokens"
        )
    if target.end == source.end or (takes_none and target.stop < source.end):
        return None
    return f"the state is valid for exactly {source.end} tokens, and not for {target.end}"


def frontier(source: Extent, target: Extent, share: Share, copied: Frontier) -> Frontier:
    """How far both sides allow copying now."""
    if source.cache.layout.shape:
        return _state_frontier(source, target, share, copied)
    if source.final and target.final:
        return (max(target.start, min(source.stop, target.stop)),)
    written, room = _by_layer(source, source.written()), _by_layer(target, target.usable())
    return tuple(max(target.start, min(written[layer], room[layer])) for layer in share.layers)


def _state_frontier(source: Extent, target: Extent, share: Share, copied: Frontier) -> Frontier:
    """Every chunk rewrites the slot, so a layer moves only when it has reached the offer's end."""
    if not (source.blocks and target.blocks):
        return copied
    written, room = _by_layer(source, source.usable()), _by_layer(target, target.usable())

    def can_move(layer: int) -> bool:
        is_written = source.final or 0 < written[layer] == source.end
        return is_written and (target.final or room[layer] >= max(1, source.stop))

    return tuple(source.stop if can_move(layer) else was for layer, was in zip(share.layers, cycle(copied)))


def nothing_copied(target: Extent) -> Frontier:
    return (NO_STATE if target.cache.layout.shape else target.start,)


def has_more(source: Extent, target: Extent, copied: Frontier) -> bool:
    """Whether a final source has anything beyond this frontier that the target wants, or may come to want."""
    if target.cache.layout.shape and target.final and not target.blocks:
        return False
    return min(copied) < agreed_end(source, target)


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
    spacing: Spacing | None,
) -> CopyPlan | None:
    """The plan with these fields and the source's own blocks, if all of it is in the source, and written."""
    cache, (origin, first, ends) = source.cache, source.readable()
    if not (0 < len(views) <= len(cache.views) and max(views) < len(cache.views) and first <= start < end):
        return None
    if head + heads > cache.share.heads or any(end > ends[view % len(ends)] for view in views):
        return None
    if spacing and not spacing.is_sound(end - start):
        return None
    return CopyPlan(
        cache.id, views, _blocks(source, origin, start, end), head, heads, start, end, grain, axes, spacing
    )


def plans_for(source: Extent, target: Extent, part: Slice) -> list[tuple[CopyPlan, CopyPlan]]:
    """The plans that read a slice, each with the one that writes it. There may be none."""
    held, wanted, size = source.cache, target.cache, target.cache.layout.tokens_per_row
    if wanted.layout.shape:
        first, past = 0, 1
    else:
        # A row that straddles two slices goes with the first.
        first, past = (
            part.start // size if part.start == target.start else -(-part.start // size),
            -(-part.end // size),
        )
    pairs = []
    for read, written in common_rows(held.dealing, wanted.dealing, first, past) if first < past else ():
        reading = _plan(source, part, read, wanted.block_rows, wanted.axes)
        pairs.append((reading, _plan(target, part, written, held.block_rows, wanted.axes)))
    return pairs


def _plan(extent: Extent, part: Slice, rows: Rows, grain: int, axes: Axes) -> CopyPlan:
    cache, (start, end, spacing) = extent.cache, rows
    held, blocks = cache.share, _blocks(extent, extent.rows(0)[0], start, end)
    views = cache.views if part.layers == held.layers else _views(cache, part.layers)
    return CopyPlan(
        cache.id, views, blocks, part.head - held.head, part.heads, start, end, grain, axes, spacing
    )


def _blocks(extent: Extent, origin: int, start: int, end: int) -> bytes:
    size = extent.cache.block_rows
    first, past = (start - origin) // size, (end - 1 - origin) // size + 1
    return bytes(extent.blocks[first * BLOCK_ID_BYTES : past * BLOCK_ID_BYTES])


def shortfall(target: Extent, end: int) -> str | None:
    if target.final and end > target.capacity:
        return f"too few blocks: {target.block_count} reach token {target.capacity}, but {end} is needed"
    return None


def _views(cache: Geometry, layers: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(dict(zip(cache.layout.own_layers, cache.views, strict=True)).__getitem__, layers))


def _by_layer(extent: Extent, marks: tuple[int, ...]) -> dict[int, int]:
    return dict(zip(extent.cache.layout.own_layers, marks, strict=True))
