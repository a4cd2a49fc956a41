"""The requests that engines have recorded, so that their traffic can be served again.

A trace shows when each came, its length, how much decode already had, and whether it was called off.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import attrs

from fsmkv import trace
from fsmkv.entities.outcome import Status
from fsmkv.trace.requests import attempts
from fsmkv.workload.formats import Note
from fsmkv.workload.requests import HASH_TOKENS, Request, WorkloadError

FINEST_HASH_TOKENS = 16  # so a hit is rounded down to a multiple of this

_RECEIVING = "pull", "expect"
_CALLED_OFF = Status.CANCELLED, Status.DECLINED


class _Use(NamedTuple):
    """What the operations of one attempt show of it, whichever side or rank made them."""

    began_at: float
    tokens: int
    hit: int
    patience: float | None


def recorded_requests(path: Path, limit: int, note: Note) -> list[Request]:
    """The first so many. Raises `WorkloadError`."""
    uses = sorted(_uses_in(path), key=lambda use: use.began_at)
    sized = [use for use in uses if use.tokens]
    if not sized:
        raise WorkloadError("it records no transfer that ended with a known length")
    if unsized := len(uses) - len(sized):
        note(f"Transfers of no known length were left out: {unsized:,}.")
    del sized[limit:]
    hits = (use.hit for use in sized if use.hit < use.tokens)
    size = max(math.gcd(HASH_TOKENS, *hits), FINEST_HASH_TOKENS)
    return [
        Request(use.began_at, use.tokens, ids, size, use.patience)
        for use, ids in zip(sized, _hash_ids(sized, size), strict=True)
    ]


def _uses_in(path: Path) -> Iterator[_Use]:
    by_key: defaultdict[str, list[trace.Story]] = defaultdict(list)

    def add(story: trace.Story) -> None:
        if story.kind in ("offer", "push", *_RECEIVING):
            by_key[story.key].append(attrs.evolve(story, states=[], parts=[], remarks=[]))

    try:
        replayed = trace.replay(path, on_story=add)
    except trace.NotATraceError as problem:
        raise WorkloadError(str(problem)) from None
    if replayed.divergence:
        raise WorkloadError(f"it does not replay to its end: {replayed.divergence}")
    offsets = {process.incarnation: process.clock_offset for process in replayed.processes}
    for stories in by_key.values():
        for story in stories:
            story.began_at += offsets[story.incarnation]
            story.ended_at += offsets[story.incarnation]
        yield from map(_use_of, attempts(sorted(stories, key=lambda story: story.began_at)))


def _use_of(stories: Sequence[trace.Story]) -> _Use:
    """A window may begin after a prefix hit ends, so the earliest start of all the caches counts."""
    began_at = stories[0].began_at
    ranges = [(it.kind, *each) for it in stories if it.outcome for each in it.outcome.ranges]
    return _Use(
        began_at,
        tokens=max((end for _, _, end in ranges), default=0),
        hit=min((start for kind, start, _ in ranges if kind in _RECEIVING), default=0),
        patience=min((it.ended_at - began_at for it in stories if it.status in _CALLED_OFF), default=None),
    )


def _hash_ids(uses: Sequence[_Use], size: int) -> list[tuple[int, ...]]:
    """A trace does not say whose prefix a hit was, so it is taken from the latest prompt that is long enough.

    A segment's id is the number of the request that first had it. Only those that are shared need one.
    """
    parents: list[int] = []
    shared, needed = [0] * len(uses), [0] * len(uses)  # segments that each takes, and that others take of it
    longest: list[int] = []  # the requests that no later one is as long as, from the longest
    latest_of_length: dict[int, int] = {}
    for number, use in enumerate(uses):
        count, parent = use.hit // size, number
        if use.hit == use.tokens and use.tokens in latest_of_length:
            count, parent = -(-use.tokens // size), latest_of_length[use.tokens]
        elif place := bisect.bisect_right(longest, -count * size, key=lambda each: -uses[each].tokens):
            parent = longest[place - 1]
        parents.append(parent)
        if parent != number:
            shared[number], needed[parent] = count, max(needed[parent], count)
        if use.patience is None:  # else decode may never have had it
            while longest and uses[longest[-1]].tokens <= use.tokens:
                longest.pop()
            longest.append(number)
            latest_of_length[use.tokens] = number
    ids: list[tuple[int, ...]] = []
    for number, parent in enumerate(parents):
        taken = ids[parent][: shared[number]] if shared[number] else ()
        ids.append(taken + (number,) * (needed[number] - len(taken)))
    return ids
