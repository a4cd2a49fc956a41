"""One key's story: each attempt, each side's states, and why it ended or what it still waits for."""

from collections.abc import Iterator

from fsmkv.cli.replay import report, screen
from fsmkv.cli.replay.screen import BLANK, Line, heading
from fsmkv.trace import Replay, wording
from fsmkv.trace.story import Story


def lines(result: Replay, key: str) -> Iterator[Line]:
    yield from report.processes(result)
    offsets = {process.incarnation: process.clock_offset for process in result.processes}
    attempts = wording.attempts(result.stories)
    for number, attempt in enumerate(attempts, start=1):
        starts = [story.began_at + offsets[story.incarnation] for story in attempt]
        yield [heading(key), f", attempt {number} of {len(attempts)}, at {wording.moment(starts[0])}"]
        for story, start in zip(attempt, starts, strict=True):
            yield from _side(story, start - starts[0])
        yield BLANK

    if not result.stories:
        yield [f"What was replayed does not mention the key {key!r}."]
    elif result.divergence is None:  # else the other side may only be unread
        yield from ([sentence] for sentence in wording.missing_sides(result.stories, result.processes))
    yield from report.verdict(result)


def _side(story: Story, delay: float) -> Iterator[Line]:
    later = f", {screen.duration(delay).text} later" if delay else ""
    yield ["  ", heading(story.process), f"{later}: {wording.action(story)}"]
    yield from screen.table(
        ([stay.state, screen.duration(stay.seconds), f"entered on {stay.trigger}"] for stay in story.states),
        indent=4,
    )
    if story.status != "NONE":
        taken = screen.duration(story.seconds).text
        when = f"for {taken} when its trace ends" if story.status == "OPEN" else f"after {taken}"
        yield ["    ", screen.status(story.status), f" {when}. {wording.explanation(story)}"]
