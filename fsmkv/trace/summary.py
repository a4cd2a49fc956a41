"""What a replay returns, and the choice of the few stories that it lists."""

import heapq
import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs

from fsmkv.trace.check import Breach, Checker, EngineCheck
from fsmkv.trace.node_check import NodeCheck
from fsmkv.trace.reader import NODE_CHECKS, Part, Trace, find_traces
from fsmkv.trace.rerun import Divergence, Rerun
from fsmkv.trace.story import Story, Storyteller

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


# Replays several traces together: reruns each, checks the promises across them, and sums up.


ENTRIES_A_TURN = 256

PathLike = str | os.PathLike[str]


def replay(
    traces: PathLike | Iterable[PathLike],
    *,
    key: str | None = None,
    on_story: Callable[[Story], object] | None = None,
) -> Replay:
    """Replay files or folders, up to the first divergence. Raises `NotATraceError` for unusable input.

    It streams: memory follows the open operations, and `on_story` is given each one as it ends.
    """
    result, checker = Replay(), Checker()
    found = find_traces([traces] if isinstance(traces, str | os.PathLike) else traces, result.notes.append)
    summary = Summary(result, key, on_story)
    runs = [_Run(trace, name, checker, summary) for trace, name in zip(found, _names(found), strict=True)]
    going = list(runs)
    while going and result.divergence is None:
        # The trace that the others are waiting for goes next, so few attempts are held unpaired.
        run = min(going, key=lambda run: (run.lead, run.rerun.count))
        if not run.advance(result.rows):
            going.remove(run)
            result.divergence = run.rerun.divergence
    result.breaches, result.paired = checker.finish(), checker.pairing.paired
    offsets = {t.header.incarnation: t.header.wall_time - t.header.time for t in found}
    offsets |= checker.pairing.clock_offsets()
    for run in runs:
        if result.divergence is None:  # else what looks open may only be unread
            run.finish_stories()
        result.notes += run.rerun.notes
        result.processes.append(run.process(offsets))
    summary.finish(offsets)
    for trace in found:
        for copy in trace.copies:
            _check_copy(result, copy)
    return result


def _check_copy(result: Replay, copy: Part) -> None:
    """Its events are counted already, but a file that was named is never vouched for unread."""
    rerun = Rerun(Trace((copy,)))
    deque(rerun, maxlen=0)
    result.divergence = result.divergence or rerun.divergence
    result.notes.append(
        f"{copy.path} covers the same events as another file, and was only compared with the core."
    )


class _Run:
    def __init__(self, trace: Trace, name: str, checker: Checker, summary: Summary) -> None:
        self.name = name
        self.rerun = Rerun(trace)
        self._entries = iter(self.rerun)
        self._summary = summary
        self._ended: list[Story] = []  # they wait here, so that the caller's errors are never the trace's
        self._check: EngineCheck | None = None
        self._teller: Storyteller | NodeCheck
        if node_check := NODE_CHECKS.get(trace.kind):
            self._teller = node_check(trace.header, trace.kind.tables, name, self._ended.append, checker.note)
        else:
            self._check = checker.add_engine(trace.header, name)
            self._teller = Storyteller(trace.header, name, self._ended.append)

    @property
    def lead(self) -> int:
        return self._check.side.lead if self._check else 0

    def advance(self, rows: Counter[Row]) -> bool:
        """False once the trace has ended."""
        count = 0
        taken: list[Row] = []
        for entry in itertools.islice(self._entries, ENTRIES_A_TURN):
            try:
                if self._check:
                    self._check.see(entry)
                self._teller.see(entry)
            except Exception as problem:
                self.rerun.reject(problem)
                break
            count += 1
            taken += [(step[0], step[2], step[3]) for step in entry.steps]
        rows.update(taken)
        self._hand_on_stories()
        if count < ENTRIES_A_TURN and self._check:
            self._check.side.finish(is_closed=self.rerun.was_closed)
        return count == ENTRIES_A_TURN

    def finish_stories(self) -> None:
        self._teller.finish()
        self._hand_on_stories()

    def process(self, offsets: dict[str, float]) -> Process:
        trace = self.rerun.trace
        return Process(
            name=self.name,
            address=trace.header.address,
            incarnation=trace.header.incarnation,
            files=tuple(part.path for part in trace.parts),
            events=self.rerun.count,
            dropped=trace.header.first,
            ending=self.rerun.ending,
            clock_offset=offsets[trace.header.incarnation],
            kind=trace.header.kind,
        )

    def _hand_on_stories(self) -> None:
        for story in self._ended:
            self._summary.add(story)
        self._ended.clear()


def _names(traces: list[Trace]) -> list[str]:
    counts = Counter(trace.name for trace in traces)
    return [t.name if counts[t.name] == 1 else f"{t.name} ({t.header.incarnation[:6]})" for t in traces]
