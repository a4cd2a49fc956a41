"""What a pull takes from each of its sources: which layers and heads, and how much of them can move now."""

import zlib

from fsmkv.entities import limits
from fsmkv.entities.messages import Portion
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import Claim, Pull, PullSource
from fsmkv.handlers import extents
from fsmkv.layout import plan

Batch = list[tuple[Portion, plan.CopyPlan, plan.CopyPlan]]


def claim_first_choices(feed: PullSource) -> None:
    """A source is chosen as soon as it is seen, so an early pipeline stage need not wait for a late one."""
    pull = feed.pull
    for position in range(len(pull.extents)):
        if pull.sources == 1 or _is_first_choice(feed, position):
            _claim(feed, position)


def claim_the_rest(pull: Pull) -> Result | None:
    """Once every source has been seen, any holder will do."""
    for position in range(len(pull.gaps)):
        for feed in pull.feeds.values():
            _claim(feed, position)
        if pull.gaps[position]:
            return extents.uncovered(pull.extents, position, pull.gaps[position][0])
    return None


def misfit(feed: PullSource) -> Result | None:
    """A source's range matters only where it is read."""
    return extents.misfit(feed.extents, feed.pull.extents, [claim.position for claim in feed.claims])


def next_batch(feed: PullSource) -> Batch:
    """Move the frontiers forward, and return what they passed over."""
    batch: Batch = []
    for claim in feed.claims:
        source, target = feed.extents[claim.position], feed.pull.extents[claim.position]
        goal = plan.frontier(source, target, claim.share)
        slices = plan.slices_between(claim.share, claim.copied or (target.start,) * len(goal), goal)
        if len(batch) + len(slices) > limits.MAX_SLICES_A_FETCH:
            break
        for part in slices:
            read, write = plan.walks(source, target, part)
            span = part.layers, part.head, part.heads, part.start, part.end
            batch.append((Portion(claim.position, *span, read.grain, read.axes), read, write))
        claim.copied = goal
    return batch


def has_nothing_left(feed: PullSource) -> bool:
    return feed.extents[0].final and all(
        claim.copied and min(claim.copied) >= _end(feed, claim) for claim in feed.claims
    )


def ends_differ(pull: Pull) -> Result | None:
    """With no `end` of its own a pull takes its sources', so all must have the same, read or not."""
    first, *others = pull.feeds.values()
    for feed in others:
        for one, other, target in zip(first.extents, feed.extents, pull.extents, strict=True):
            if target.end is None and one.stop != other.stop:
                cause = (
                    f"{first.link.address} ends at token {one.stop}, and {feed.link.address} at {other.stop}"
                )
                return Result(Status.INVALID, cause)
    return None


def ranges(pull: Pull) -> tuple[tuple[int, int], ...]:
    """The range of each cache in a pull that is complete."""
    found = [(0, 0)] * len(pull.extents)
    for feed in pull.feeds.values():
        for claim in feed.claims:
            found[claim.position] = pull.extents[claim.position].start, _end(feed, claim)
    return tuple(found)


def payload_bytes(feed: PullSource) -> int:
    total = 0
    for claim in feed.claims:
        target = feed.pull.extents[claim.position]
        total += (_end(feed, claim) - target.start) * plan.token_bytes(claim.share, target.cache.layout)
    return total


def bytes_by_peer(pull: Pull) -> dict[str, int]:
    found: dict[str, int] = {}
    for feed in pull.feeds.values():
        found[feed.link.address] = found.get(feed.link.address, 0) + payload_bytes(feed)
    return found


def aux(pull: Pull) -> bytes:
    """That of the last stage's first rank that has any, so that every receiver gets the same."""

    def precedence(feed: PullSource) -> tuple[int, bool, int]:
        layout = feed.extents[0].cache.layout
        return layout.pp_rank, bool(feed.aux), -layout.tp_rank

    first, *others = pull.feeds.values()
    return (max(first, *others, key=precedence) if others else first).aux


def _is_first_choice(feed: PullSource, position: int) -> bool:
    source, target = feed.extents[position], feed.pull.extents[position]
    # The shift spreads requests over a slice's holders, as readers are spread.
    shift = zlib.crc32(feed.pull.key.encode())
    return plan.is_first_choice(source.cache.layout, target.cache.layout, shift)


def _claim(feed: PullSource, position: int) -> None:
    gaps = feed.pull.gaps
    found, gaps[position] = plan.divide(gaps[position], feed.extents[position].cache.layout)
    feed.claims += [Claim(position, share) for share in found]


def _end(feed: PullSource, claim: Claim) -> int:
    return plan.agreed_end(feed.extents[claim.position], feed.pull.extents[claim.position]) or 0
