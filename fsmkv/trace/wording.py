"""The words for stories and processes, which the terminal and the exports share."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from fsmkv.trace.format import closed
from fsmkv.trace.rerun import Process
from fsmkv.trace.story import AttemptName, Part, Story

_PREPOSITIONS = {
    "offer": "to",
    "push": "to",
    "pull": "from",
    "expect": "from",
    "decline": "to",
    "link": "to",
    "unlink": "from",
}


def action(story: Story) -> str:
    """Such as "pull from 10.0.0.1:7000"."""
    if story.kind == "unoffered":
        return f"never offered, though {story.peer or 'a peer'} named it"
    if story.kind == "unexpected":
        return f"never expected, though {story.peer or 'a peer'} pushed it"
    if story.peer and story.kind in _PREPOSITIONS:
        return f"{story.kind} {_PREPOSITIONS[story.kind]} {story.peer}"
    return story.kind


def course(part: Part) -> str:
    """The states that a source or a reader has been in, and the one in which it spent longest."""
    spent: dict[str, float] = {}
    for stay in part.states:
        spent[stay.state] = spent.get(stay.state, 0.0) + stay.seconds
    return f"{', '.join(spent)}; longest in {max(spent, key=spent.__getitem__, default='none')}"


def explanation(story: Story) -> str:
    """Why it ended, or what it still waits for."""
    if story.outcome:
        return story.outcome.reason
    return f"It still waits for {story.waits_for}." if story.waits_for else ""


def fate(process: Process) -> str:
    was_closed = process.ending == closed(process.kind)
    ending = "closed" if was_closed else process.ending or "killed, or still running"
    return (
        f"{ending}; rotated, so its first {process.dropped:,} events are gone" if process.dropped else ending
    )


def moment(seconds_since_1970: float) -> str:
    try:
        time = datetime.fromtimestamp(seconds_since_1970, UTC)
    except (OverflowError, OSError, ValueError):
        return "an impossible time"
    return f"{time:%Y-%m-%d %H:%M:%S}.{time.microsecond // 1000:03} UTC"


def attempts(stories: Iterable[Story]) -> list[list[Story]]:
    """Group one key's stories, given in order of time, so that the sides of an attempt are together.

    Stories that exchanged messages belong together. One that exchanged none goes with the latest attempt,
    unless its process has had its part in that.
    """
    stories = list(stories)
    by_attempt: dict[AttemptName, list[Story]] = {}
    for story in stories:
        for name in story.attempts:
            by_attempt.setdefault(name, []).append(story)

    groups: list[list[Story]] = []
    group_of: dict[Story, list[Story]] = {}
    for story in stories:
        partners = [other for name in story.attempts for other in by_attempt[name] if other is not story]
        group = next((group_of[partner] for partner in partners if partner in group_of), None)
        if group is None and not partners and groups and _can_join(groups[-1], story):
            group = groups[-1]
        if group is None:
            groups.append(group := [])
        group.append(story)
        group_of[story] = group
    return groups


def missing_sides(stories: Sequence[Story], processes: Sequence[Process]) -> Iterator[str]:
    """A sentence for each side that is missing from one key's stories."""
    processes = [process for process in processes if process.kind == "engine"]  # only they have sides
    stories = [story for story in stories if any(story.incarnation == each.incarnation for each in processes)]
    involved = {story.incarnation for story in stories}
    peers = {peer.partition(" and ")[0] for story in stories if story.peer for peer in story.peer.split(", ")}
    is_one_sided = len(involved) == 1
    if all(story.kind in ("copy", "link", "unlink") for story in stories):
        return
    silent = [process for process in processes if process.incarnation not in involved]
    named = [process for process in silent if process.address in peers]
    if is_one_sided and not named and len(silent) == 1:
        named = silent
    elif is_one_sided and not named and silent:
        yield f"The other {len(silent):,} traces have nothing on this key."
    for process in named:
        yield f"The trace of {process.name} ({fate(process)}) has nothing on this key."
    if is_one_sided:
        for peer in sorted(peers - {process.address for process in processes}):
            yield f"No trace of {peer} was given, so this is one side only."


def _can_join(group: list[Story], story: Story) -> bool:
    return story.kind in ("decline", "refuse") or all(each.incarnation != story.incarnation for each in group)
