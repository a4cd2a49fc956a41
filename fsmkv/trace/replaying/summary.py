"""What a replay returns, and the choice of the few stories that it lists."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import attrs

from fsmkv.trace.checking.breach import Breach
from fsmkv.trace.replaying.rerun import Divergence
from fsmkv.trace.story import Story

MAX_LISTED_STORIES = 100
SLOWEST_LISTED = 5

Row = tuple[str, str, str]  # machine, state, trigger


@attrs.frozen
class Process:
    """One core's trace: its `name` in reports, its `kind`, `address` and `incarnation`, and its `files`.

    `events` were replayed, and `dropped` went before them, to keep within the size limit. `ending` is None if
    it was killed, or still runs. Adding `clock_offset` to its times gives seconds since 1970, on an axis that
    all processes share.
    """

    name: str
    address: str
    incarnation: str
    files: tuple[Path, ...]
    events: int
    dropped: int
    ending: str | None
    clock_offset: float
    kind: str = "engine"


@attrs.define
class Replay:
    """What some traces show: their `processes`, the first `divergence`, any `breaches`, and `notes`.

    `paired` counts the transfers that were seen from both sides, and `statuses` the operations, with OPEN for
    those that have no outcome yet. `failed` has the first hundred, `open` the hundred that have waited
    longest, and `slowest` a few of the pulls and expects that succeeded, or else of the offers. `stories` are
    those of the key that was asked for. `rows` counts the transitions by machine, state and trigger.
    """

    processes: list[Process] = attrs.Factory(list)
    divergence: Divergence | None = None
    breaches: list[Breach] = attrs.Factory(list)
    notes: list[str] = attrs.Factory(list)
    paired: int = 0
    statuses: Counter[str] = attrs.Factory(Counter)
    failed: list[Story] = attrs.Factory(list)
    open: list[Story] = attrs.Factory(list)
    slowest: list[Story] = attrs.Factory(list)
    stories: list[Story] = attrs.Factory(list)
    rows: Counter[Row] = attrs.Factory(Counter)

    @property
    def ok(self) -> bool:
        """Whether they replay and keep every invariant. A transfer that failed is no fault of theirs."""
        return self.divergence is None and not self.breaches


class _Longest:
    def __init__(self, size: int) -> None:
        self._size = size
        self._heap: list[tuple[float, int, Story]] = []
        self._arrivals = itertools.count()

    def add(self, story: Story) -> None:
        push = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
        push(self._heap, (story.seconds, -next(self._arrivals), story))

    def stories(self) -> list[Story]:
        return [story for _, _, story in sorted(self._heap, reverse=True)]


class Summary:
    def __init__(self, result: Replay, key: str | None, on_story: Callable[[Story], object] | None) -> None:
        self._result, self._key, self._on_story = result, key, on_story
        self._open = _Longest(MAX_LISTED_STORIES)
        self._received, self._sent = _Longest(SLOWEST_LISTED), _Longest(SLOWEST_LISTED)

    def add(self, story: Story) -> None:
        result, status = self._result, story.status
        if status != "NONE":
            result.statuses[status] += 1
        if status == "OPEN":
            self._open.add(story)
        elif status == "OK":
            if story.kind in ("pull", "expect", "offer", "push"):
                (self._received if story.kind in ("pull", "expect") else self._sent).add(story)
        elif story.outcome and len(result.failed) < MAX_LISTED_STORIES:
            result.failed.append(story)
        if story.key == self._key:
            result.stories.append(story)
        if self._on_story:
            self._on_story(story)

    def finish(self, offsets: dict[str, float]) -> None:
        result = self._result
        result.open, result.slowest = self._open.stories(), self._received.stories() or self._sent.stories()
        for stories in (result.failed, result.stories):
            stories.sort(key=lambda story: story.began_at + offsets[story.incarnation])
