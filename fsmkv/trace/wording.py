"""The words for stories and processes, which the terminal and the exports share."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from fsmkv.handlers.reasons import duration
from fsmkv.trace.format import closed
from fsmkv.trace.rerun import Process, Replay
from fsmkv.trace.story import Stay, Story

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


def heading(story: Story, delay: float) -> str:
    """What follows its process's name. It began that long after the first side of its attempt."""
    return f"{f', {duration(delay)} later' if delay else ''}: {action(story)}"


def peers(story: Story) -> set[str]:
    """The addresses that it names."""
    named = story.peer.partition(" and ")[0].split(", ")
    return {*named, *(part.peer for part in story.parts)} - {""}


def totals(states: Iterable[Stay]) -> dict[str, float]:
    """The seconds in each state, in the order in which they were first entered."""
    spent: dict[str, float] = {}
    for stay in states:
        spent[stay.state] = spent.get(stay.state, 0.0) + stay.seconds
    return spent


def details(story: Story) -> Iterator[str]:
    """The total of each state, the course of each source or reader, and the remarks."""
    if len(story.states) > 1:
        lasting = (f"{state} {duration(it)}" for state, it in totals(story.states).items() if it)
        yield f"Total: {', '.join(lasting) or duration(0)}"
    for part in story.parts:
        spent = totals(part.states)
        longest = max(spent, key=spent.__getitem__, default="none")
        yield f"{part.machine} {part.peer}: {', '.join(spent)}; longest in {longest}"
    yield from story.remarks


def length(story: Story) -> str:
    """What follows its status."""
    taken = duration(story.seconds)
    return f"for {taken} when its trace ends" if story.status == "OPEN" else f"after {taken}"


def explanation(story: Story) -> str:
    """Why it ended, or what it still waits for."""
    if story.outcome:
        return story.outcome.reason
    return f"It still waits for {story.waits_for}." if story.waits_for else ""


def fate(process: Process) -> str:
    was_closed = process.ending == closed(process.kind)
    ending = "closed" if was_closed else process.ending or "killed, or still running"
    if process.dropped:
        ending += f"; rotated, so its first {process.dropped:,} events are gone"
    return ending if process.is_whole else f"{ending}; replayed only in part"


def gaps(result: Replay) -> Iterator[str]:
    """A sentence for each reason why operations are missing from it."""
    for process in result.processes:
        if not process.is_whole:
            yield f"The replay of {process.name} stopped early, so its open and later operations are missing."
    if result.left_out:
        yield f"Operations that the filters leave out: {result.left_out:,}."


def moment(seconds_since_1970: float) -> str:
    try:
        time = datetime.fromtimestamp(seconds_since_1970, UTC)
    except (OverflowError, OSError, ValueError):
        return "an impossible time"
    return f"{time:%Y-%m-%d %H:%M:%S}.{time.microsecond // 1000:03} UTC"


def missing_sides(stories: Sequence[Story], processes: Sequence[Process]) -> Iterator[str]:
    """A sentence for each side that is missing from one key's stories."""
    processes = [process for process in processes if process.kind == "engine"]  # only they have sides
    stories = [story for story in stories if any(story.incarnation == each.incarnation for each in processes)]
    involved = {story.incarnation for story in stories}
    addresses = {address for story in stories for address in peers(story)}
    is_one_sided = len(involved) == 1
    if all(story.kind in ("copy", "link", "unlink") for story in stories):
        return
    silent = [process for process in processes if process.incarnation not in involved]
    named = [process for process in silent if process.address in addresses]
    if is_one_sided and not named and len(silent) == 1:
        named = silent
    elif is_one_sided and not named and silent:
        yield f"The other {len(silent):,} traces have nothing on this key."
    for process in named:
        yield f"The trace of {process.name} ({fate(process)}) has nothing on this key."
    if is_one_sided:
        for peer in sorted(addresses - {process.address for process in processes}):
            yield f"No trace of {peer} was given, so this is one side only."
