"""The plain report: the processes, what failed, what was slowest, what is still open, and the verdict."""

import itertools
from collections.abc import Iterator, Sequence

from fsmkv.cli import units
from fsmkv.cli.replay import screen
from fsmkv.cli.replay.faults import located_breaches
from fsmkv.cli.replay.screen import BLANK, Cell, Line, heading
from fsmkv.trace import Replay, wording
from fsmkv.trace.story import Story

MAX_SHOWN_BREACHES = 20


def lines(result: Replay) -> Iterator[Line]:
    yield from processes(result)
    yield from _counts(result)
    still_open = result.statuses["OPEN"]
    failed = result.statuses.total() - result.statuses["OK"] - still_open
    yield from _slowest(result.slowest)
    yield from _troubles("Failed", result.failed, failed)
    yield from _troubles("Still open", result.open, still_open)
    yield from verdict(result)
    if result.failed or result.open:
        yield ["Add --key K for one request's story."]


def processes(result: Replay) -> Iterator[Line]:
    yield [heading("Processes")]
    yield from screen.table(
        [each.name, each.address, Cell(units.count(each.events, "event"), is_number=True), wording.fate(each)]
        for each in result.processes
    )
    yield BLANK


def verdict(result: Replay) -> Iterator[Line]:
    for note in result.notes:
        yield [Cell("Note: ", "yellow", bold=True), note]
    if divergence := result.divergence:
        yield [Cell("Diverged", "red", bold=True), f" at {divergence.path}, line {divergence.line}"]
        parts = {"entity": divergence.entity, "expected": divergence.expected, "found": divergence.found}
        yield from screen.table(parts.items())
        yield ["The replay stopped there, so what is above covers only the events before it."]
    for breach, path, line in itertools.islice(located_breaches(result), MAX_SHOWN_BREACHES):
        place = f"{path}, line {line}" if line else str(path)
        yield [Cell("Invariant breached", "red", bold=True), f" at {place}"]
        entity = f"{breach.process}, event {breach.event}"
        yield from screen.table(
            {"entity": entity, "expected": breach.invariant, "found": breach.detail}.items()
        )
    if len(result.breaches) > MAX_SHOWN_BREACHES:
        yield [f"--json lists {len(result.breaches) - MAX_SHOWN_BREACHES:,} more."]
    if result.ok:
        events = units.count(sum(process.events for process in result.processes), "event")
        yield [Cell(f"Replayed {events}, and every invariant held.", "green", bold=True)]


def _counts(result: Replay) -> Iterator[Line]:
    yield [heading("Operations")]
    yield from screen.table(
        [screen.status(name), Cell(f"{count:,}", is_number=True)]
        for name, count in result.statuses.most_common()
    )
    if not result.statuses:
        yield ["  none"]
    elif len(result.processes) > 1:
        yield [f"  {units.count(result.paired, 'transfer')} seen from both sides"]
    yield BLANK


def _slowest(stories: Sequence[Story]) -> Iterator[Line]:
    if stories:
        yield [heading("Slowest")]
        yield from screen.table(
            [story.key, story.process, story.kind, screen.duration(story.seconds), _longest_state(story)]
            for story in stories
        )
        yield BLANK


def _longest_state(story: Story) -> str:
    totals: dict[str, float] = {}
    for stay in story.states:
        totals[stay.state] = totals.get(stay.state, 0.0) + stay.seconds
    if not totals:
        return ""
    state = max(totals, key=totals.__getitem__)
    return f"of which {screen.duration(totals[state]).text} in {state}"


def _troubles(title: str, stories: Sequence[Story], total: int) -> Iterator[Line]:
    if not stories:
        return
    yield [heading(title), f" ({len(stories):,} of {total:,})" if len(stories) < total else ""]
    rows = screen.table(
        [story.key, story.process, story.kind, screen.duration(story.seconds), _condition(story)]
        for story in stories
    )
    for story, row in zip(stories, rows, strict=True):
        yield row
        yield ["    ", wording.explanation(story)]
    yield BLANK


def _condition(story: Story) -> Cell:
    if story.status == "OPEN" and story.states:
        return Cell(f"in {story.states[-1].state}", "yellow", bold=True)
    return screen.status(story.status)
