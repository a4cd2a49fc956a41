"""What a request is, for the command and the page alike: its statuses, its slowness and its attempts.

A request is every operation on one key, in every process. Links, and the entities of the node daemon and its
workers, have keys too, but are no requests.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from fsmkv.entities.outcome import ROLES, Status
from fsmkv.machines.signals import LAYER_SIGNAL
from fsmkv.trace.story import Story

# From the most pressing. The statuses that callers bring about themselves come after the faults.
_ROUTINE = (Status.CANCELLED, Status.DECLINED, Status.NOT_FOUND, Status.OK)
STATUSES = (
    "OPEN",
    *(each.name for each in (*(it for it in Status if it not in _ROUTINE), *_ROUTINE)),
    "NONE",
)
UNTROUBLED = ("OK", "NONE")

_KINDS = {*ROLES, "decline", "refuse", "unoffered", "unexpected", LAYER_SIGNAL.name}


def is_of_a_request(story: Story) -> bool:
    return story.kind in _KINDS


def statuses_of(found: Collection[str]) -> list[str]:
    """A request's, from those of its operations: each trouble, or else the one that says there was none."""
    ordered = sorted(set(found), key=STATUSES.index)
    return [status for status in ordered if status not in UNTROUBLED] or ordered[:1]


def slowness(story: Story) -> tuple[int, float, str]:
    """A request is as slow as the operation for which this is greatest.

    That is a receiver's that succeeded, since an offer may stand long before it is wanted; or else a
    sender's; or else any. So no time between two uses of a key counts.
    """
    role = ROLES.get(story.kind) if story.status == "OK" else None
    return (2 if role == "receive" else 1 if role == "send" else 0), story.seconds, story.key


class RequestCounter:
    """It keeps eight bytes for each operation, and no key."""

    def __init__(self) -> None:
        self._hashes: dict[str, array[int]] = defaultdict(lambda: array("q"))  # of keys, by status

    def add(self, story: Story) -> None:
        if is_of_a_request(story):
            self._hashes[story.status].append(hash(story.key))

    def finish(self) -> tuple[int, Counter[str]]:
        """How many requests there are, and how many have each status."""
        hashes = self._hashes.values()
        keys, places = np.unique(np.concatenate([array("q"), *hashes]), return_inverse=True)
        masks = np.zeros(len(keys), np.int64)  # of each key's statuses
        np.bitwise_or.at(masks, places, np.repeat(1 << np.arange(len(hashes)), list(map(len, hashes))))
        counts: Counter[str] = Counter()
        for mask, count in zip(*np.unique(masks, return_counts=True), strict=True):
            found = [status for bit, status in enumerate(self._hashes) if mask >> bit & 1]
            counts.update(dict.fromkeys(statuses_of(found), int(count)))
        return len(keys), counts


def attempts(stories: Iterable[Story]) -> list[list[Story]]:
    """Group one key's stories, given in order of time, so that the sides of an attempt are together.

    Stories that exchanged messages belong together. One that exchanged none goes with the latest attempt,
    unless its process has had its part in that.
    """
    places = {story: place for place, story in enumerate(stories)}
    groups: list[list[Story]] = []
    for story, *partners in _joined(places):
        if not partners and groups and _can_join(groups[-1], story):
            groups[-1].append(story)
        else:
            groups.append([story, *partners])
    return [sorted(group, key=places.__getitem__) for group in groups]


def _joined(stories: Collection[Story]) -> Iterator[list[Story]]:
    """Those that messages connect, even by way of other ranks."""
    by_pull = defaultdict(list)
    for story in stories:
        for name in story.attempts:
            by_pull[name].append(story)
    seen: set[Story] = set()
    for first in stories:
        if first not in seen:
            seen.add(first)
            group = [first]
            for story in group:  # grows as it is read
                for other in (other for name in story.attempts for other in by_pull.pop(name, ())):
                    if other not in seen:
                        seen.add(other)
                        group.append(other)
            yield group


def _can_join(group: list[Story], story: Story) -> bool:
    if not (is_of_a_request(story) and is_of_a_request(group[0])):
        return False
    return story.kind in ("decline", "refuse") or all(each.incarnation != story.incarnation for each in group)
