"""Counts a replay's stories, and chooses the few that it lists."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import attrs

from fsmkv.errors import Error, shown
from fsmkv.trace import requests
from fsmkv.trace.story import Story

MAX_LISTED_STORIES = 100
SLOWEST_LISTED = 5

Moment = datetime | timedelta


@attrs.frozen
class Filter:
    """It passes an operation that has one of the `statuses`, and was open between `since` and `until`."""

    statuses: frozenset[str]
    since: float = -math.inf
    until: float = math.inf
    offsets: dict[str, float] = attrs.Factory(dict)  # from each engine's clock to that of those two

    def passes(self, story: Story) -> bool:
        offset = self.offsets.get(story.incarnation, 0.0)
        is_outside = story.ended_at + offset < self.since or story.began_at + offset > self.until
        return story.status in self.statuses and not is_outside


def checked_statuses(statuses: str | Iterable[str]) -> frozenset[str]:
    """An empty list stands for all."""
    names = [statuses] if isinstance(statuses, str) else list(statuses)
    for name in names:
        if name not in requests.STATUSES:
            raise Error(f"{shown(name)} is not a status: give one of {', '.join(requests.STATUSES)}")
    return frozenset(names or requests.STATUSES)


def seconds_since_1970(moment: Moment, first: float, last: float) -> float:
    """A `timedelta` counts from the `first` time, or if it is negative from the `last`."""
    if isinstance(moment, timedelta):
        return moment.total_seconds() + (last if moment < timedelta() else first)
    if not isinstance(moment, datetime):
        raise Error(f"since and until must each be a datetime or a timedelta, not {shown(moment)}")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


class Summary:
    """Of the stories that pass a filter. Its memory hardly grows with their number."""

    def __init__(self) -> None:
        self.statuses: Counter[str] = Counter()
        self.requests = requests.RequestCounter()
        self._failed: dict[str, list[Story]] = defaultdict(list)  # by status
        self._open: list[tuple[float, int, Story]] = []  # a heap
        self._slowest: dict[str, Story] = {}  # by key
        self._arrivals = itertools.count()

    def add(self, story: Story) -> None:
        status = story.status
        self.requests.add(story)
        if status != "NONE":
            self.statuses[status] += 1
        if status == "OPEN":
            push = heapq.heappush if len(self._open) < MAX_LISTED_STORIES else heapq.heappushpop
            push(self._open, (story.seconds, -next(self._arrivals), story))
        elif status == "OK":
            self._add_success(story)
        elif story.outcome and len(self._failed[status]) < MAX_LISTED_STORIES:
            self._failed[status].append(story)

    def failed(self) -> list[Story]:
        """The statuses take turns, so that no rare one is crowded out."""
        turns = itertools.chain.from_iterable(itertools.zip_longest(*self._failed.values()))
        return list(itertools.islice(filter(None, turns), MAX_LISTED_STORIES))

    def open(self) -> list[Story]:
        return [story for _, _, story in sorted(self._open, reverse=True)]

    def slowest(self) -> list[Story]:
        """Senders are listed only if no receiver is."""
        stories = sorted(self._slowest.values(), key=requests.slowness, reverse=True)
        return [story for story in stories if requests.slowness(story)[0] == requests.slowness(stories[0])[0]]

    def _add_success(self, story: Story) -> None:
        if requests.slowness(story)[0]:
            self._slowest[story.key] = max(self._slowest.get(story.key, story), story, key=requests.slowness)
            if len(self._slowest) > SLOWEST_LISTED:
                del self._slowest[min(self._slowest.values(), key=requests.slowness).key]
