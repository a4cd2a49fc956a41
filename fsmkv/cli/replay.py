"""`fsmkv replay`: it replays traces, feeds the exports, and prints a report, one key's story, or JSON."""

import contextlib
import difflib
import errno
import functools
import heapq
import itertools
import os
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, NamedTuple

import attrs
import typer
from msgspec import UNSET, Struct, UnsetType

from fsmkv.cli import output
from fsmkv.errors import Error
from fsmkv.handlers.reasons import duration, printable
from fsmkv.trace import Divergence, NotATraceError, Process, Replay, Stay, Story, Wait, reader, wording
from fsmkv.trace import replay as replay_traces
from fsmkv.trace.causes import Causes, PlacedStall
from fsmkv.trace.check import Breach
from fsmkv.trace.export import PageExport, PerfettoExport
from fsmkv.trace.record import create_private
from fsmkv.trace.requests import STATUSES
from fsmkv.trace.summary import Moment

MAX_CANDIDATES = 2_000
MAX_COMPARED_CHARACTERS = 100  # comparing is quadratic
MAX_SUGGESTIONS = 3
MAX_PADDED_CHARACTERS = 48  # one long key does not push every other row aside
MAX_SHOWN_BREACHES = 20
MAX_SHOWN_STALLS = 10
MAX_SHOWN_STATES = 12

_SECONDS = re.compile(r"([+-]?\d+(?:\.\d*)?) ?(ms|s|m|h|)")
_UNITS = {"ms": 1e-3, "": 1, "s": 1, "m": 60, "h": 3600}
_IN_2001 = 1e9  # A bare number as large as this counts from 1970.


class _Exports:
    """The files that `--perfetto` and `--html` name.

    An unusable one is refused before a long replay, but none is touched until there is something to write.
    """

    def __init__(self, perfetto: Path | None, html: Path | None, key: str | None) -> None:
        for path in filter(None, (perfetto, html)):
            _require_writable(path)
        if perfetto and html and os.path.realpath(perfetto) == os.path.realpath(html):
            raise Error(f"--perfetto and --html both name {str(html)!r}")
        self._exports: dict[Path, PerfettoExport | PageExport] = {}
        if perfetto:
            self._exports[perfetto] = PerfettoExport()
        if html:
            self._exports[html] = PageExport(key)

    def add(self, story: Story) -> None:
        for export in self._exports.values():
            export.add(story)

    def write(self, result: Replay) -> None:
        for path, export in self._exports.items():
            try:
                with create_private(path) as file:
                    export.write(result, file)
            except OSError as problem:
                raise _unwritable(path, problem.strerror) from None

    def close(self) -> None:
        for export in self._exports.values():
            if isinstance(export, PerfettoExport):
                export.close()


def _require_writable(path: Path) -> None:
    if path.is_dir():
        raise _unwritable(path, "it is a folder")
    if not path.parent.is_dir():
        raise _unwritable(path, "its folder does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise _unwritable(path, os.strerror(errno.EACCES))
    # Any trace, given or not: in `--html a.jsonl b.jsonl` the page's name was forgotten.
    if reader.has_header(path):
        raise _unwritable(path, "it is a trace, which would be lost")


def _unwritable(path: Path, cause: str | None) -> Error:
    return Error(f"{str(path)!r} cannot be written: {cause}")


class _NearKeys:
    """Suggestions for a mistyped key: any that contains it, or else the most alike of the latest."""

    def __init__(self, wanted: str) -> None:
        self.wanted = wanted
        self._folded = wanted.strip().casefold()
        self._containing: set[str] = set()
        self._latest: deque[str] = deque(maxlen=MAX_CANDIDATES)

    def add(self, key: str) -> None:
        self._latest.append(key)
        if len(self._containing) < MAX_CANDIDATES and self._folded in key.casefold():
            self._containing.add(key)

    def best(self) -> list[str]:
        if self._containing:
            return sorted(self._containing, key=lambda key: (len(key), key))[:MAX_SUGGESTIONS]
        by_start = {key.casefold()[:MAX_COMPARED_CHARACTERS]: key for key in self._latest}
        matches = difflib.get_close_matches(self._folded[:MAX_COMPARED_CHARACTERS], by_start, MAX_SUGGESTIONS)
        return [by_start[match] for match in matches]


def replay(
    traces: Annotated[
        list[Path], typer.Argument(metavar="TRACE...", help="Trace files, or folders that hold them.")
    ],
    key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Tell the story of the request with this key.")
    ] = None,
    status: Annotated[
        list[str] | None,
        typer.Option(
            "--status",
            metavar="STATUS",
            help="Show only operations that ended so, or are OPEN. Several may be given.",
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Show only operations that were open at or after this time: a date and time, "
            "90s from the start, or -5m from the end.",
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Show only operations that had begun by this time.")
    ] = None,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """Replay recorded traces through the core, check them, and explain what they show.

    A divergence, missing lines or a broken invariant gives exit status 1; a transfer that failed does not.

    \b
    Examples:
      fsmkv replay traces/
      fsmkv replay prefill.jsonl decode.jsonl --key request-17
      fsmkv replay traces/ --status PEER_LOST,TIMEOUT --since -5m
      fsmkv replay traces/ --html night.html --perfetto night.json
    """
    with output.refusing_unusable_input(OSError):
        statuses = [name.strip().upper() for names in status or () for name in names.split(",")]
        start, end = _moment("--since", since), _moment("--until", until)
        run = functools.partial(replay_traces, traces, statuses=statuses, since=start, until=end)
        result = _replay_and_export(run, key, perfetto, html)

    if as_json:
        output.print_json(_document(result, key))
    else:
        _show(_report(result) if key is None else _story(result, key))
    output.finish(ok=result.ok)


def _moment(option: str, text: str | None) -> Moment | None:
    """As a report, its JSON or the page's axis gives one."""
    if text is None:
        return None
    try:
        if not (found := _SECONDS.fullmatch(text.strip())):
            return datetime.fromisoformat(text.strip().removesuffix("UTC").strip())
        seconds = float(found[1]) * _UNITS[found[2]]
        return datetime.fromtimestamp(seconds, UTC) if seconds >= _IN_2001 else timedelta(seconds=seconds)
    except (ValueError, OverflowError, OSError):
        forms = (
            "'2026-12-30 06:29:28' (in UTC unless it has an offset), 90s from the start, or -5m from the end"
        )
        raise Error(f"{option} {text!r:.60} is not a time: give one like {forms}") from None


def _replay_and_export(
    run: Callable[..., Replay], key: str | None, perfetto: Path | None, html: Path | None
) -> Replay:
    near_keys = None if key is None else _NearKeys(key)
    with contextlib.closing(_Exports(perfetto, html, key)) as exports:

        def on_story(each: Story) -> None:
            exports.add(each)
            if near_keys:
                near_keys.add(each.key)

        result = run(key=key, on_story=on_story)
        # A fault matters more, and the key may lie beyond it.
        if near_keys and not result.stories and result.ok:
            raise Error(_unknown_key(near_keys, result))
        exports.write(result)
    return result


def _unknown_key(near_keys: _NearKeys, result: Replay) -> str:
    among = " among what passes the filters" if result.left_out else ""
    message = f"no trace mentions the key {near_keys.wanted!r}{among}."
    if rotated := [process.name for process in result.processes if process.dropped]:
        message += f" Older events of {', '.join(rotated)} were dropped to keep within the size limit."
    if suggestions := near_keys.best():
        message += f" Did you mean {' or '.join(map(repr, suggestions))}?"
    return message


def _located_breaches(result: Replay) -> Iterator[tuple[Breach, Path, int | None]]:
    """Each with its file, and its line unless that has gone since. The checker knows only events' numbers."""
    for process in result.processes:
        breaches = [breach for breach in result.breaches if breach.process == process.name]
        places = _places(process, {breach.event for breach in breaches}) if breaches else {}
        for breach in breaches:
            yield breach, *places.get(breach.event, (process.files[-1], None))


def _places(process: Process, events: set[int]) -> dict[int, tuple[Path, int | None]]:
    places: dict[int, tuple[Path, int | None]] = {}
    for path in process.files:
        try:
            parts = [part for part in reader.parts_of(path) if part.header.incarnation == process.incarnation]
            for number, line in (each for part in parts for each in part.lines()):
                if isinstance(line, reader.Line) and line.n in events:
                    places[line.n] = path, number
                    if len(places) == len(events):
                        return places
        except (NotATraceError, OSError):
            continue  # an engine that still runs may have rotated it away
    return places


class _BreachEntry(Struct, frozen=True, kw_only=True):
    process: str
    event: int
    invariant: str
    detail: str
    path: Path
    line: int | None


class _StayEntry(Struct, frozen=True):
    state: str
    trigger: str
    seconds: float


class _PartEntry(Struct, frozen=True):
    machine: str
    peer: str
    states: list[_StayEntry]


class _OperationEntry(Struct, frozen=True, kw_only=True):
    key: str
    process: str
    kind: str
    peer: str
    status: str
    reason: str | None
    waits_for: str | None
    bytes: int
    began_at: float
    seconds: float
    states: list[_StayEntry]
    parts: list[_PartEntry]
    remarks: list[str]
    waits: list[Wait]
    causes: list[str]


class Document(Struct, frozen=True, kw_only=True):
    """What `--json` prints."""

    ok: bool
    divergence: Divergence | None
    breaches: list[_BreachEntry]
    notes: list[str]
    processes: list[Process]
    events: int
    paired: int
    statuses: dict[str, int]
    requests: int
    request_statuses: dict[str, int]
    left_out: int
    failed: list[_OperationEntry]
    slowest: list[_OperationEntry]
    open: list[_OperationEntry]
    key: str | UnsetType = UNSET
    attempts: list[list[_OperationEntry]] | UnsetType = UNSET


def _document(result: Replay, key: str | None) -> Document:
    causes = Causes(result.processes)

    def listed(stories: list[Story]) -> list[_OperationEntry]:
        return [_operation_entry(story, causes) for story in stories]

    return Document(
        ok=result.ok,
        divergence=result.divergence,
        breaches=[
            _BreachEntry(**attrs.asdict(breach), path=path, line=line)
            for breach, path, line in _located_breaches(result)
        ],
        notes=result.notes,
        processes=result.processes,
        events=sum(process.events for process in result.processes),
        paired=result.paired,
        statuses=dict(result.statuses.most_common()),
        requests=result.requests,
        request_statuses=dict(result.request_statuses.most_common()),
        left_out=result.left_out,
        failed=listed(result.failed),
        slowest=listed(result.slowest),
        open=listed(result.open),
        key=UNSET if key is None else key,
        attempts=UNSET if key is None else [listed(each) for each in result.attempts],
    )


def _operation_entry(story: Story, causes: Causes) -> _OperationEntry:
    return _OperationEntry(
        key=story.key,
        process=story.process,
        kind=story.kind,
        peer=story.peer,
        status=story.status,
        reason=story.outcome.reason if story.outcome else None,
        waits_for=story.waits_for,
        bytes=story.outcome.nbytes if story.outcome else 0,
        began_at=causes.start_of(story),
        seconds=story.seconds,
        states=_stay_entries(story.states),
        parts=[_PartEntry(part.machine, part.peer, _stay_entries(part.states)) for part in story.parts],
        remarks=story.remarks,
        waits=story.waits,
        causes=causes.of([story]),
    )


def _stay_entries(states: list[Stay]) -> list[_StayEntry]:
    return [_StayEntry(stay.state, stay.trigger, stay.seconds) for stay in states]


class _Cell(NamedTuple):
    text: str
    colour: str | None = None
    bold: bool = False
    is_number: bool = False


_Line = Sequence[_Cell | str]
_BLANK: _Line = ()


def _heading(text: str) -> _Cell:
    return _Cell(text, bold=True)


def _status(name: str) -> _Cell:
    return _Cell(name, {"OK": "green", "OPEN": "yellow", "NONE": None}.get(name, "red"), bold=True)


def _duration(seconds: float) -> _Cell:
    return _Cell(duration(seconds), is_number=True)


def _table(rows: Iterable[_Line], indent: int = 2) -> Iterator[_Line]:
    """Rows of equal length, with their columns lined up."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [
        min(max(len(cell.text) for cell in column), MAX_PADDED_CHARACTERS)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        line: list[_Cell | str] = [" " * indent]
        for cell, width in zip(row, widths, strict=True):
            padding = " " * (width - len(cell.text))
            line += [padding, cell, "  "] if cell.is_number else [cell, padding, "  "]
        yield line


def _show(lines: Iterable[_Line]) -> None:
    """Every piece of text is made printable here, and none is wrapped or cut."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = "".join(_styled(_cell(each)) for each in line).rstrip(" ")
        typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _cell(item: _Cell | str) -> _Cell:
    return _Cell(printable(item)) if isinstance(item, str) else item._replace(text=printable(item.text))


def _styled(cell: _Cell) -> str:
    return typer.style(cell.text, fg=cell.colour, bold=cell.bold) if cell.colour or cell.bold else cell.text


def _report(result: Replay) -> Iterator[_Line]:
    """The processes, what was slowest, what failed, what is still open, and whether all held."""
    yield from _processes(result)
    causes = Causes(result.processes)
    yield from _counts(result)
    yield from _stalls(causes.between(*result.period), causes)
    still_open = result.statuses["OPEN"]
    failed = result.statuses.total() - result.statuses["OK"] - still_open
    yield from _slowest(result.slowest, causes)
    yield from _troubles(
        "Failed", sorted(result.failed, key=lambda it: STATUSES.index(it.status)), failed, causes
    )
    yield from _troubles("Still open", result.open, still_open, causes)
    yield from _conclusion(result)
    if result.failed or result.open:
        yield ["Add --key K for one request's story, or --status, --since and --until for fewer operations."]


def _processes(result: Replay) -> Iterator[_Line]:
    yield [_heading("Processes")]
    yield from _table(
        [
            each.name,
            each.address,
            _Cell(output.count(each.events, "event"), is_number=True),
            wording.fate(each),
        ]
        for each in result.processes
    )
    yield _BLANK


def _conclusion(result: Replay) -> Iterator[_Line]:
    for note in result.notes:
        yield [_Cell("Note: ", "yellow", bold=True), note]
    if divergence := result.divergence:
        yield [_Cell("Diverged", "red", bold=True), f" at {divergence.path}, line {divergence.line}"]
        parts = {"entity": divergence.entity, "expected": divergence.expected, "found": divergence.found}
        yield from _table(parts.items())
    yield from ([sentence] for sentence in wording.gaps(result))
    for breach, path, line in itertools.islice(_located_breaches(result), MAX_SHOWN_BREACHES):
        place = f"{path}, line {line}" if line else str(path)
        yield [_Cell("Invariant breached", "red", bold=True), f" at {place}"]
        entity = f"{breach.process}, event {breach.event}"
        yield from _table({"entity": entity, "expected": breach.invariant, "found": breach.detail}.items())
    if len(result.breaches) > MAX_SHOWN_BREACHES:
        yield [f"--json lists {len(result.breaches) - MAX_SHOWN_BREACHES:,} more."]
    if result.ok:
        events = output.count(sum(process.events for process in result.processes), "event")
        yield [_Cell(f"Replayed {events}, and every invariant held.", "green", bold=True)]


def _counts(result: Replay) -> Iterator[_Line]:
    if result.requests:
        yield [_heading(output.count(result.requests, "request"))]
        yield from _by_status(result.request_statuses)
        yield _BLANK
    yield [_heading("Operations")]
    yield from _by_status(result.statuses)
    if not result.statuses:
        yield ["  none"]
    elif len(result.processes) > 1 and not result.left_out:
        yield [f"  {output.count(result.paired, 'transfer')} seen from both sides"]
    yield _BLANK


def _by_status(counts: Counter[str]) -> Iterator[_Line]:
    return _table(
        [_status(name), _Cell(f"{count:,}", is_number=True)] for name, count in counts.most_common()
    )


def _stalls(stalls: Sequence[PlacedStall], causes: Causes) -> Iterator[_Line]:
    if longest := heapq.nlargest(MAX_SHOWN_STALLS, stalls, key=lambda each: each.stall.seconds):
        yield _title("Stalls", len(longest), len(stalls))
        yield from (["  ", causes.sentence(each)] for each in longest)
        yield _BLANK


def _title(text: str, shown: int, total: int) -> _Line:
    return [_heading(text), f" ({shown:,} of {total:,})" if shown < total else ""]


def _slowest(stories: Sequence[Story], causes: Causes) -> Iterator[_Line]:
    if stories:
        yield [_heading("Slowest")]
        for story, row in zip(stories, _rows(stories, _longest_state), strict=True):
            yield row
            yield from (["    ", cause] for cause in causes.of([story]))
        yield _BLANK


def _longest_state(story: Story) -> str:
    totals = wording.totals(story.states)
    if not totals:
        return ""
    state = max(totals, key=totals.__getitem__)
    return f"of which {_duration(totals[state]).text} in {state}"


def _troubles(title: str, stories: Sequence[Story], total: int, causes: Causes) -> Iterator[_Line]:
    if stories:
        yield _title(title, len(stories), total)
        for story, row in zip(stories, _rows(stories, _condition), strict=True):
            yield row
            yield from (["    ", each] for each in (wording.explanation(story), *causes.of([story])))
        yield _BLANK


def _rows(stories: Sequence[Story], last: Callable[[Story], _Cell | str]) -> Iterator[_Line]:
    return _table(
        [each.key, each.process, each.kind, _duration(each.seconds), last(each)] for each in stories
    )


def _condition(story: Story) -> _Cell:
    if story.status == "OPEN" and story.states:
        return _Cell(f"in {story.states[-1].state}", "yellow", bold=True)
    return _status(story.status)


def _story(result: Replay, key: str) -> Iterator[_Line]:
    """Each attempt, each side's states, and why it ended or what it still waits for."""
    yield from _processes(result)
    causes = Causes(result.processes)
    for number, attempt in enumerate(result.attempts, start=1):
        start = causes.start_of(attempt[0])
        yield [_heading(key), f", attempt {number} of {len(result.attempts)}, at {wording.moment(start)}"]
        for story in attempt:
            yield from _side(story, causes.start_of(story) - start)
        yield from (("  ", _heading(cause)) for cause in causes.of(attempt))
        yield _BLANK

    if not result.stories:
        yield [f"What was replayed does not mention the key {key!r}."]
    elif not any(wording.gaps(result)):  # else the other side may only be missing from the replay
        yield from ([sentence] for sentence in wording.missing_sides(result.stories, result.processes))
    yield from _conclusion(result)


def _side(story: Story, delay: float) -> Iterator[_Line]:
    yield ["  ", _heading(story.process), wording.heading(story, delay)]
    stays = ((stay.state, _duration(stay.seconds), f"entered on {stay.trigger}") for stay in story.states)
    rows = list(_table(stays, indent=4))
    if len(rows) > MAX_SHOWN_STATES + 1:  # as when each layer is copied by itself
        half = MAX_SHOWN_STATES // 2
        rows[half:-half] = [[f"    ... {len(rows) - 2 * half:,} more, which --json lists"]]
    yield from rows
    yield from (["    ", detail] for detail in wording.details(story))
    if story.status != "NONE":
        yield ["    ", _status(story.status), f" {wording.length(story)}. {wording.explanation(story)}"]
