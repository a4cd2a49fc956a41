"""Writes a replay as one HTML page that needs no network, or as a timeline for Perfetto."""

import base64
import bisect
import hashlib
import itertools
import json
import math
import tempfile
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from importlib import resources
from string import Template
from typing import Any, BinaryIO

import msgspec

from fsmkv.handlers.reasons import duration
from fsmkv.machines.offer import OFFER
from fsmkv.machines.pull import PULL
from fsmkv.trace import wording
from fsmkv.trace.causes import Causes
from fsmkv.trace.pairing import MAX_UNPAIRED_ATTEMPTS
from fsmkv.trace.reader import KINDS
from fsmkv.trace.requests import STATUSES, UNTROUBLED, attempts, is_of_a_request, slowness, statuses_of
from fsmkv.trace.rerun import Replay
from fsmkv.trace.story import AttemptName, Story

MAX_PAGE_OPERATIONS = 50_000
MAX_PAGE_STAGES = 1_000_000

_SCRIPTS = ("text.js", "timeline.js", "story.js", "machines.js", "page.js")
_FARTHEST_SECONDS = 1e12  # an edited trace can hold any time

_Json = dict[str, Any]


# The page


class PageExport:
    """Give `add` to `replay` as its `on_story`, then `write`. The page opens at `key`, if there is one.

    Past its limits it drops the oldest stories: first those that went well, then failed ones, then open ones.
    The traces' text reaches the page only as JSON, which its scripts put on the screen only as text nodes.
    """

    def __init__(self, key: str | None = None) -> None:
        self._key = key
        self._good: deque[Story] = deque()
        self._failed: deque[Story] = deque()
        self._open: deque[Story] = deque()
        self._troubled_keys: Counter[str] = Counter()
        self._seen = self._stages = 0

    def add(self, story: Story) -> None:
        self._seen += 1
        self._stages += _stages(story)
        if story.status in UNTROUBLED and story.key != self._key:
            self._good.append(story)
        else:
            self._keep_longer(story)
        while self._count() > MAX_PAGE_OPERATIONS or self._stages > MAX_PAGE_STAGES:
            self._make_room()

    def write(self, result: Replay, file: BinaryIO) -> None:
        style, script = _page_file("page.css"), "\n".join(map(_page_file, _SCRIPTS))
        # In ASCII and without "<", no text can end the element that holds it.
        data = json.dumps(self._data(result), separators=(",", ":")).replace("<", "\\u003c")
        allowed = f"style-src {_policy_hash(style)}; script-src {_policy_hash(script)}"
        policy = f"default-src 'none'; img-src data:; {allowed}"
        page = Template(_page_file("page.html")).substitute(
            policy=policy, style=style, script=script, data=data
        )
        file.write(page.encode())

    def _count(self) -> int:
        return len(self._good) + len(self._failed) + len(self._open)

    def _keep_longer(self, story: Story) -> None:
        (self._open if story.status == "OPEN" or story.key == self._key else self._failed).append(story)
        self._troubled_keys[story.key] += 1

    def _make_room(self) -> None:
        if self._good:
            story = self._good.popleft()
            if story.key in self._troubled_keys:  # it helps to explain the trouble
                self._keep_longer(story)
                return
        else:
            story = (self._failed or self._open).popleft()
            self._troubled_keys[story.key] -= 1
            if not self._troubled_keys[story.key]:
                del self._troubled_keys[story.key]
        self._stages -= _stages(story)

    def _data(self, result: Replay) -> _Json:
        causes = Causes(result.processes)
        kept = dict.fromkeys([*self._good, *self._failed, *self._open, *result.slowest, *result.stories])
        origin = min([*map(causes.start_of, kept), *(result.span or ())], default=0.0)
        rows: dict[tuple[str, str | None], list[Story]] = {}
        for story in sorted(kept, key=causes.start_of):
            owner = None if is_of_a_request(story) else story.incarnation  # which made that key up
            rows.setdefault((story.key, owner), []).append(story)
        gaps = [*wording.gaps(result), *self._omissions(len(kept))]
        return {
            "key": self._key,
            "origin": wording.moment(origin) if kept else None,
            "faults": [str(fault) for fault in (result.divergence, *result.breaches) if fault],
            "notes": [*gaps, *result.notes],
            "processes": [
                {
                    "name": each.name,
                    "address": each.address,
                    "events": each.events,
                    "fate": wording.fate(each),
                }
                for each in result.processes
            ],
            "stalls": [
                {
                    "process": each.process.name,
                    "kind": each.stall.kind,
                    "start": _rounded(each.start - origin),
                    "seconds": _rounded(each.stall.seconds),
                    "sentence": causes.sentence(each),
                }
                for each in causes.between(*result.period)
            ],
            "counts": {
                "requests": result.requests,
                "ofRequests": result.request_statuses.most_common(),
                "ofOperations": result.statuses.most_common(),
            },
            "statuses": STATUSES,
            "rows": [
                # A side that is missing from the page is not one on which its trace is silent.
                _page_row(
                    stories, causes, origin, () if gaps else wording.missing_sides(stories, result.processes)
                )
                for stories in sorted(rows.values(), key=lambda each: max(map(slowness, each)), reverse=True)
            ],
            "machines": _page_machines(result),
        }

    def _omissions(self, kept: int) -> Iterator[str]:
        if kept < self._seen:
            yield (
                f"This page is full: it leaves out {self._seen - kept:,} of {self._seen:,} operations. "
                "It keeps open and failed requests first, then the latest. "
                "fsmkv replay --key tells the story of any other."
            )


def _stages(story: Story) -> int:
    return len(story.states) + len(story.parts) + len(story.remarks)


def _page_row(stories: list[Story], causes: Causes, origin: float, silences: Iterable[str]) -> _Json:
    return {
        "key": stories[0].key,
        "isRequest": is_of_a_request(stories[0]),
        "statuses": statuses_of([story.status for story in stories]),
        "took": duration(max(stories, key=slowness).seconds),
        "attempts": [_page_attempt(sides, causes, origin) for sides in attempts(stories)],
        "silences": list(silences),
    }


def _page_attempt(sides: list[Story], causes: Causes, origin: float) -> _Json:
    start = causes.start_of(sides[0])
    return {
        "moment": wording.moment(start),
        "causes": causes.of(sides),
        "sides": [
            {
                "process": story.process,
                "heading": wording.heading(story, causes.start_of(story) - start),
                "status": story.status,
                "length": wording.length(story),
                "why": wording.explanation(story),
                "details": list(wording.details(story)),
                "start": _rounded(causes.start_of(story) - origin),
                "seconds": _rounded(story.seconds),
                "stages": [[each.state, each.trigger, _rounded(each.seconds)] for each in story.states],
            }
            for story in sides
        ],
    }


def _page_machines(result: Replay) -> list[_Json]:
    present = {process.kind for process in result.processes}
    tables = {table: None for kind in KINDS.values() if kind.name in present for table in kind.tables}
    return [
        {
            "name": table.name,
            "states": [state.name for state in type(table.initial)],
            "rows": [
                [state.name, trigger.name, destination.name, result.rows[table.name, state, trigger]]
                for (state, trigger), destination in table.rows.items()
            ],
        }
        for table in sorted(tables, key=lambda table: table not in (PULL, OFFER))
    ]


def _rounded(seconds: float) -> float:
    return round(seconds, 6) if math.isfinite(seconds) else 0.0  # JSON has no word for infinity


def _page_file(name: str) -> str:
    return resources.files(__package__).joinpath("page_files", name).read_text(encoding="utf-8")


def _policy_hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# The timeline, as Chrome's JSON trace events


class _Position(msgspec.Struct, frozen=True, array_like=True):
    """Where an operation begins, in microseconds of its own process's clock."""

    process: int
    lane: int
    time: int


class _Slice(msgspec.Struct, frozen=True, array_like=True, tag=True):
    position: _Position
    microseconds: int
    name: str
    category: str
    details: dict[str, str | int]


class _Flow(msgspec.Struct, frozen=True, array_like=True, tag=True):
    sides: tuple[_Position, _Position]


_decode = msgspec.json.Decoder(_Slice | _Flow).decode
_encode = msgspec.json.Encoder().encode


class _Lanes:
    """One process's tracks. Slices that overlap cannot share one, unless they nest."""

    def __init__(self, process: int, first_time: int) -> None:
        self.process, self.first_time = process, first_time
        self._ends: list[tuple[int, int]] = []  # when each lane falls free, in order

    def __len__(self) -> int:
        return len(self._ends)

    def assign(self, start: int, end: int) -> _Position:
        """Operations come as they end, so the lane that fell free last leaves the most room for the rest."""
        free = bisect.bisect_left(self._ends, (start, 0))
        lane = self._ends.pop(free - 1)[1] if free else len(self._ends)
        bisect.insort(self._ends, (end, lane))
        self.first_time = min(self.first_time, start)
        return _Position(self.process, lane, start)


class PerfettoExport:
    """Give `add` to `replay` as its `on_story`. Then `write`, and `close`.

    The clocks can be aligned only once the replay is over, so until then the events wait in a temporary file.
    """

    def __init__(self) -> None:
        self._buffer = tempfile.TemporaryFile()  # noqa: SIM115
        self._lanes: dict[str, _Lanes] = {}  # by incarnation
        self._unpaired: OrderedDict[AttemptName, _Position] = OrderedDict()

    def add(self, story: Story) -> None:
        start = _microseconds(story.began_at)
        end = max(_microseconds(story.ended_at), start + 1)
        if story.incarnation not in self._lanes:
            self._lanes[story.incarnation] = _Lanes(len(self._lanes), start)
        position = self._lanes[story.incarnation].assign(start, end)
        records = [*_slices(story, position, end), *self._flows(story, position)]
        self._buffer.writelines(_encode(record) + b"\n" for record in records)

    def write(self, result: Replay, file: BinaryIO) -> None:
        separator = b"\n"
        file.write(b'{"traceEvents":[')
        for event in self._events(result):
            file.write(separator + _encode(event))
            separator = b",\n"
        file.write(b"\n]}\n")

    def close(self) -> None:
        self._buffer.close()

    def _flows(self, story: Story, position: _Position) -> Iterator[_Flow]:
        for attempt in story.attempts:
            if other := self._unpaired.pop(attempt, None):
                yield _Flow((other, position))
            else:
                self._unpaired[attempt] = position
                if len(self._unpaired) > MAX_UNPAIRED_ATTEMPTS:
                    self._unpaired.popitem(last=False)

    def _events(self, result: Replay) -> Iterator[_Json]:
        # Perfetto wants a thread's id to be unique across processes, and its first to be the process's.
        ids: dict[int, int] = {}
        offsets: dict[int, int] = {}
        next_id = 1
        for process in result.processes:
            lanes = self._lanes.get(process.incarnation)
            name = f"{process.name} ({process.address})".encode(errors="backslashreplace").decode()
            yield from _track_names(next_id, name, len(lanes or ()))
            if lanes:
                ids[lanes.process], offsets[lanes.process] = next_id, _microseconds(process.clock_offset)
            next_id += 1 + len(lanes or ())
        origin = min((each.first_time + offsets[each.process] for each in self._lanes.values()), default=0)

        def located(position: _Position) -> _Json:
            time = position.time + offsets[position.process] - origin
            return {
                "pid": ids[position.process],
                "tid": ids[position.process] + 1 + position.lane,
                "ts": time,
            }

        flow_ids = itertools.count(1)
        self._buffer.seek(0)
        for record in map(_decode, self._buffer):
            if isinstance(record, _Slice):
                labels = {"name": record.name, "cat": record.category, "args": record.details}
                yield {"ph": "X", **located(record.position), "dur": record.microseconds, **labels}
            else:  # a flow cannot run back in time, so it leaves the side that began first
                first, second = sorted(map(located, record.sides), key=lambda side: side["ts"])
                flow = {"name": "transfer", "cat": "transfer", "id": next(flow_ids)}
                yield {"ph": "s", **first, **flow}
                yield {"ph": "f", "bp": "e", **second, **flow}


def _slices(story: Story, position: _Position, end: int) -> Iterator[_Slice]:
    """The operation, and within it each state that lasted."""
    details: dict[str, str | int] = {"key": story.key, "status": story.status, "peer": story.peer}
    if story.outcome:
        details["bytes"] = story.outcome.nbytes
    if story.status != "OK":
        details["reason"] = wording.explanation(story)
    if story.remarks:
        details["remarks"] = " ".join(story.remarks)
    mark = "" if story.status in UNTROUBLED else f" [{story.status}]"
    yield _Slice(position, end - position.time, f"{story.kind} {story.key}{mark}", "operation", details)

    times = [*(stay.began_at for stay in story.states), story.ended_at]
    for stay, (start, stop) in zip(story.states, itertools.pairwise(map(_microseconds, times)), strict=True):
        if position.time <= start < stop <= end:
            within = _Position(position.process, position.lane, start)
            yield _Slice(within, stop - start, stay.state, "state", {"on": stay.trigger})


def _track_names(process_id: int, name: str, lanes: int) -> Iterator[_Json]:
    yield {"ph": "M", "name": "process_name", "pid": process_id, "args": {"name": name}}
    for thread_id in range(process_id + 1, process_id + 1 + lanes):
        track = {"pid": process_id, "tid": thread_id}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": "lane"}}


def _microseconds(seconds: float) -> int:
    return round(max(-_FARTHEST_SECONDS, min(_FARTHEST_SECONDS, seconds)) * 1e6)
