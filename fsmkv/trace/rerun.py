"""`replay`: reruns each trace through the production core, and checks the promises across them."""

import functools
import itertools
import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import GenericAlias
from typing import Any, Union

import attrs
import msgspec
from msgspec.structs import replace

from fsmkv.errors import Error
from fsmkv.trace.check import Breach, Checker, EngineCheck
from fsmkv.trace.format import Entry, Header, Line, Step, abridged, closed, encode, from_version_1, unabridged
from fsmkv.trace.kinds import ENGINE, Kind
from fsmkv.trace.node import NODE_CHECKS, NodeCheck
from fsmkv.trace.reader import DamagedLine, Trace, TracePart, find_traces
from fsmkv.trace.requests import attempts
from fsmkv.trace.stalls import Stall, StallFinder
from fsmkv.trace.story import Story, Storyteller
from fsmkv.trace.summary import Filter, Moment, Summary, checked_statuses, seconds_since_1970

_BATCH_ENTRIES = 256
_SHOWN_CHARACTERS = 400

Row = tuple[str, str, str]  # machine, state, trigger
_Path = str | os.PathLike[str]

_decode_steps = msgspec.json.Decoder(list[Step]).decode


@attrs.frozen
class Process:
    """One core's trace: its `name` in reports, its `kind`, `address` and `incarnation`, and its `files`.

    `events` were replayed, and `dropped` went before them, to keep within the size limit. `ending` is None if
    it was killed, or still runs. Adding `clock_offset` to its times gives seconds since 1970, on an axis that
    all processes share. It `is_whole` unless a divergence stopped its replay. `stalls` are the longest of its
    own and its peers', if it `is_watched` for them, as a live engine is.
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
    is_whole: bool = True
    is_watched: bool = False
    stalls: tuple[Stall, ...] = ()


@attrs.frozen
class Divergence:
    """The first place where a trace is not what the core would have written.

    At that `line` of `path`, the core `expected` one thing of an `entity`, and `found` another in the trace.
    """

    path: Path
    line: int
    entity: str
    expected: str
    found: str

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}, {self.entity}: expected {self.expected}, found {self.found}"


@attrs.define
class Replay:
    """What some traces show: their `processes`, the first `divergence`, any `breaches`, and `notes`.

    `paired` counts the transfers that were seen from both sides, and `statuses` the operations, with OPEN for
    those that have no outcome yet. `requests` counts their keys, and `request_statuses` those that had each
    trouble, or none. `failed` has up to a hundred, the first of each status; `open` has the hundred that have
    waited longest; and `slowest` has a few requests' pulls and expects that succeeded, or else their offers.

    `stories` are those of the key that was asked for, and `attempts` groups them. `rows` counts the
    transitions by machine, state and trigger. `span` is from the first operation's start to the last one's
    end, in seconds since 1970. `left_out` counts the operations that did not pass the filters, and `period`
    has the times that those chose, on the same axis.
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
    requests: int = 0
    request_statuses: Counter[str] = attrs.Factory(Counter)
    attempts: list[list[Story]] = attrs.Factory(list)
    span: tuple[float, float] | None = None
    left_out: int = 0
    period: tuple[float, float] = (-math.inf, math.inf)

    @property
    def ok(self) -> bool:
        """Whether they replay and keep every invariant. A transfer that failed is no fault of theirs."""
        return self.divergence is None and not self.breaches


def replay(
    traces: _Path | Iterable[_Path],
    *,
    key: str | None = None,
    on_story: Callable[[Story], object] | None = None,
    statuses: str | Iterable[str] = (),
    since: Moment | None = None,
    until: Moment | None = None,
) -> Replay:
    """Replay files or folders, each up to any divergence. Raises `NotATraceError` for unusable input.

    It streams: memory follows the open operations, and `on_story` is given each one as it ends.

    All is checked, but only those operations are counted, listed and given that have one of the `statuses`,
    and were open between `since` and `until`. Each is a `datetime`, by default in UTC; or a `timedelta` from
    the first operation's start, or if it is negative from the last one's end.
    """
    chosen = Filter(checked_statuses(statuses))
    notes: list[str] = []
    found = find_traces([traces] if isinstance(traces, str | os.PathLike) else traces, notes.append)
    if since is not None or until is not None:
        chosen = _between(found, chosen, since, until)
    result = _replay(found, key, on_story, chosen)
    result.notes[:0] = notes
    for trace in found:
        for copy in trace.copies:
            _check_copy(result, copy)
    return result


def _between(found: list[Trace], chosen: Filter, since: Moment | None, until: Moment | None) -> Filter:
    """Only a whole replay can put the processes on one time axis."""
    whole = _replay(found, None, None, chosen)
    first, last = whole.span or (0.0, 0.0)
    start = -math.inf if since is None else seconds_since_1970(since, first, last)
    end = math.inf if until is None else seconds_since_1970(until, first, last)
    if start > end:
        raise Error(f"since is {start - end:,.3f} s after until")
    return Filter(
        chosen.statuses, start, end, {each.incarnation: each.clock_offset for each in whole.processes}
    )


def _replay(
    found: list[Trace], key: str | None, on_story: Callable[[Story], object] | None, chosen: Filter
) -> Replay:
    result, checker, summary = Replay(period=(chosen.since, chosen.until)), Checker(), Summary()

    def take(story: Story) -> None:
        if story.key == key:
            result.stories.append(story)
        if chosen.passes(story):
            summary.add(story)
            if on_story:
                on_story(story)
        else:
            result.left_out += 1

    runs = [
        _ProcessReplay(each, name, checker, take) for each, name in zip(found, _names(found), strict=True)
    ]
    unfinished = list(runs)
    while unfinished:
        # The trace that the others are waiting for goes next, so few attempts are held unpaired.
        run = min(unfinished, key=lambda run: (run.lead, run.rerun.count))
        if not run.advance(result.rows):
            unfinished.remove(run)
            if result.divergence and run.rerun.divergence:
                result.notes.append(f"Another trace diverged, at {run.rerun.divergence}.")
            result.divergence = result.divergence or run.rerun.divergence
    result.breaches, result.paired = checker.finish(), checker.pairing.paired
    offsets = {t.header.incarnation: t.header.wall_time - t.header.time for t in found}
    offsets |= checker.pairing.clock_offsets()
    for run in runs:
        run.finish_stories()
        result.notes += run.rerun.notes
        result.processes.append(run.process(offsets))
    times = [time + offsets[run.rerun.trace.header.incarnation] for run in runs for time in run.span]
    result.span = (min(times), max(times)) if times else None

    def start_of(story: Story) -> float:
        return story.began_at + offsets[story.incarnation]

    result.statuses = summary.statuses
    result.requests, result.request_statuses = summary.requests.finish()
    result.failed = sorted(summary.failed(), key=start_of)
    result.open, result.slowest = summary.open(), summary.slowest()
    result.attempts = [
        sides for sides in attempts(sorted(result.stories, key=start_of)) if any(map(chosen.passes, sides))
    ]
    result.stories = sorted(itertools.chain.from_iterable(result.attempts), key=start_of)
    return result


def _names(traces: list[Trace]) -> list[str]:
    counts = Counter(trace.name for trace in traces)
    return [t.name if counts[t.name] == 1 else f"{t.name} ({t.header.incarnation[:6]})" for t in traces]


def _check_copy(result: Replay, copy: TracePart) -> None:
    """Its events are counted already, but a file that was named is never vouched for unread."""
    rerun = Rerun(Trace((copy,)))
    deque(rerun, maxlen=0)
    result.divergence = result.divergence or rerun.divergence
    result.notes.append(
        f"{copy.path} covers the same events as another file, and was only compared with the core."
    )


class _ProcessReplay:
    """Takes one trace's entries, a batch at a time, to its checker and its storyteller."""

    def __init__(self, trace: Trace, name: str, checker: Checker, on_story: Callable[[Story], None]) -> None:
        self.name = name
        self.rerun = Rerun(trace)
        self._entries = iter(self.rerun)
        self.span: tuple[float, ...] = ()  # from its first story's start to its last one's end
        self._on_story = on_story
        self._stalls = StallFinder(trace.header) if trace.header.is_watched else None
        self._ended: list[Story] = []  # they wait here, so that the caller's errors are never the trace's
        self._check: EngineCheck | None = None
        self._storyteller: Storyteller | NodeCheck
        if node_check := NODE_CHECKS.get(trace.kind):
            self._storyteller = node_check(
                trace.header, trace.kind.tables, name, self._ended.append, checker.note
            )
        else:
            self._check = checker.add_engine(trace.header, name)
            self._storyteller = Storyteller(trace.header, name, self._ended.append)

    @property
    def lead(self) -> int:
        return self._check.side.lead if self._check else 0

    def advance(self, rows: Counter[Row]) -> bool:
        """False once the trace has ended."""
        count = 0
        taken: list[Row] = []
        for entry in itertools.islice(self._entries, _BATCH_ENTRIES):
            try:
                if self._check:
                    self._check.see(entry)
                if self._stalls:
                    self._stalls.see(entry)
                self._storyteller.see(entry)
            except Exception as problem:
                self.rerun.reject(problem)
                break
            count += 1
            taken += [(step[0], step[2], step[3]) for step in entry.steps]
        rows.update(taken)
        self._deliver_stories()
        if count < _BATCH_ENTRIES and self._check:
            self._check.side.finish(is_closed=self.rerun.was_closed)
        return count == _BATCH_ENTRIES

    def finish_stories(self) -> None:
        if self.rerun.divergence is None:  # else what looks open may only be unread
            self._storyteller.finish()
            self._deliver_stories()

    def process(self, offsets: dict[str, float]) -> Process:
        trace, is_whole = self.rerun.trace, self.rerun.divergence is None
        return Process(
            name=self.name,
            address=trace.header.address,
            incarnation=trace.header.incarnation,
            files=tuple(part.path for part in trace.parts),
            events=self.rerun.count,
            dropped=trace.header.first,
            ending=self.rerun.ending if is_whole else trace.parts[-1].ending(),
            clock_offset=offsets[trace.header.incarnation],
            kind=trace.header.kind,
            is_whole=is_whole,
            is_watched=trace.header.is_watched,
            stalls=self._stalls.finish() if self._stalls else (),
        )

    def _deliver_stories(self) -> None:
        for story in self._ended:
            times = (*self.span, story.began_at, story.ended_at)
            self.span = min(times), max(times)
            self._on_story(story)
        self._ended.clear()


# One trace: its events go to the core, whose answers are compared with the recorded ones


class _DivergedError(Exception):
    """Carries the entity, and what was expected and found."""


class Rerun:
    """Iterate over it once for a trace's entries. Afterwards its attributes say how that went.

    A trace from another version of the core is compared for as long as the two agree. From there on its
    entries are given as they were recorded, so it can still be checked and explained.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.count = 0
        self.divergence: Divergence | None = None
        self.ending: str | None = None  # None if the process was killed, or still runs
        self.notes: list[str] = []
        self._kind = trace.kind
        self._decode_event, self._decode_effects = _decoders(self._kind)
        self._core: Any = None
        self._time = -math.inf
        self._path, self._line = trace.parts[0].path, trace.parts[0].line  # that is being read

    @property
    def was_closed(self) -> bool:
        """Whether the trace shows all that the core went on to do."""
        return self.ending == closed(self._kind.name) and self.divergence is None

    def reject(self, problem: Exception) -> None:
        """The latest entry makes no sense to a check, as an edited one that is taken as recorded may not."""
        found = f"something else ({problem!r})"
        self.divergence = Divergence(
            self._path, self._line, "the line itself", "an event that fits those before it", found
        )

    def __iter__(self) -> Iterator[Entry]:
        next_number = self.trace.header.first
        try:
            self._start(self.trace.header)
            for part in self.trace.parts:
                self._path, self._line = part.path, part.line
                _require_number(next_number, part.header.first)
                for self._line, line in part.lines():
                    if isinstance(line, DamagedLine):
                        self._note_damage(line)
                    elif self.ending is not None:
                        raise _DivergedError("the order of events", "nothing after the last line", "more")
                    elif line.end is not None:
                        _require_number(next_number, line.n)
                        self.ending = line.end
                    else:
                        _require_number(next_number, line.n)
                        yield self._entry(part.header, line)
                        next_number += 1
                        self.count += 1
        except _DivergedError as problem:
            self.divergence = Divergence(self._path, self._line, *problem.args)

    def _start(self, header: Header) -> None:
        kind = self._kind
        try:
            self._core = kind.core(header.settings) if header.first == 0 else kind.restore(header.snapshot)
        except ValueError as problem:
            self._stop_comparing(header, _DivergedError("the header", "a snapshot of the core", str(problem)))

    def _entry(self, header: Header, line: Line) -> Entry:
        if line.t < self._time:
            raise _DivergedError("the clock", f"a time of {self._time} or later", f"{line.t}")
        self._time = line.t
        if header.fsmkv_trace == 1 and self._kind is ENGINE:
            line = replace(
                line,
                event=_decoded(from_version_1, line.event, "an event"),
                effects=_decoded(from_version_1, line.effects, "a list of effects"),
            )
        event = _decoded(self._decode_event, line.event, "an event")
        if self._core is not None:
            try:
                return _compared(self._kind, self._core, line, event)
            except _DivergedError as problem:
                self._stop_comparing(header, problem)
        steps = _decoded(_decode_steps, line.steps, "a list of steps")
        effects = _decoded(self._decode_effects, line.effects, "a list of effects")
        return Entry(line.n, line.t, event, steps, effects)

    def _stop_comparing(self, header: Header, problem: _DivergedError) -> None:
        if header.core == self._kind.version:
            raise problem
        self._core = None
        self.notes.append(
            f"{self._path} was recorded by core {header.core!r}, and this is {self._kind.version!r}. "
            f"They differ at line {self._line} ({problem.args[0]}); the rest is explained as recorded."
        )

    def _note_damage(self, damage: DamagedLine) -> None:
        if not damage.is_cut:
            raise _DivergedError("the line itself", "a line of a trace", f"something else ({damage.cause})")
        self.notes.append(f"{self._path} is cut off in line {self._line}. What comes before it was replayed.")


@functools.cache
def _decoders(kind: Kind) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """For one of its events, and for a list of its effects."""
    event, effect = (Union[tuple(base.__subclasses__())] for base in (kind.event, kind.effect))  # noqa: UP007
    decode_effects = msgspec.json.Decoder(GenericAlias(list, effect)).decode
    return msgspec.json.Decoder(event).decode, lambda raw: decode_effects(unabridged(bytes(raw)))


def _require_number(expected: int, found: int) -> None:
    if found != expected:
        problem = "lines are missing" if found > expected else "a line is repeated, moved or not an event"
        raise _DivergedError("the order of events", f"event {expected}", f"event {found}: {problem}")


def _decoded(decode: Any, raw: msgspec.Raw, expected: str) -> Any:
    try:
        return decode(raw)
    except (msgspec.DecodeError, RecursionError) as problem:
        raise _DivergedError("the line itself", expected, f"something else ({problem})") from None


def _compared(kind: Kind, core: Any, line: Line, event: Any) -> Entry:
    try:
        ctx = kind.step(core, line.t, event)
    except Exception as problem:  # an edited event can break any assumption that the core makes
        raise _DivergedError(_subject(event), "an event that the core can take", repr(problem)) from None
    for produced, recorded in ((ctx.steps, line.steps), (list(map(abridged, ctx.effects)), line.effects)):
        if (text := encode(produced)) != bytes(recorded):
            _require_same_meaning(event, text, recorded)
    return Entry(line.n, line.t, event, ctx.steps, ctx.effects)


def _require_same_meaning(event: Any, produced: bytes, recorded: msgspec.Raw) -> None:
    """Another JSON writer may have spelt the same thing differently."""
    found_items = _decoded(msgspec.json.Decoder(list).decode, recorded, "a list")
    for expected, found in itertools.zip_longest(msgspec.json.decode(produced), found_items):
        if expected != found:
            entity = f"{expected[0]} {expected[1]}" if isinstance(expected, list) else _subject(event)
            raise _DivergedError(entity, *_difference(expected, found))


def _difference(expected: Any, found: Any, where: str = "") -> tuple[str, str]:
    """The innermost field in which two effects differ, or else both in full."""
    if isinstance(expected, dict) and isinstance(found, dict) and expected.get("type") == found.get("type"):
        for name in expected:
            if name in found and expected[name] != found[name]:
                return _difference(expected[name], found[name], f"{where or expected.get('type')}.{name}")
    prefix = f"{where} = " if where else ""
    return prefix + _shown(expected), prefix + _shown(found)


def _shown(item: Any) -> str:
    match item:
        case None:
            return "nothing"
        case [str(machine), int(entity), str(source), str(trigger), str(destination)] if str(item).islower():
            text = f"{machine} {entity} {source.upper()} -> {destination.upper()} on {trigger.upper()}"
        case _:
            text = encode(item).decode()
    return repr(text[:_SHOWN_CHARACTERS])[1:-1]


def _subject(event: Any) -> str:
    for field in ("operation", "job", "link"):
        if hasattr(event, field):
            return f"{field} {getattr(event, field)}"
    return f"the event {type(event).__name__}"
