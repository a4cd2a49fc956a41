"""Writes stories as Chrome JSON trace events, which Perfetto opens.

The clocks can be aligned only once the replay is over, so the events wait in a temporary file until then.
"""

import bisect
import itertools
import tempfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec

from fsmkv.trace import wording
from fsmkv.trace.check import MAX_UNPAIRED_ATTEMPTS
from fsmkv.trace.story import AttemptName, Story
from fsmkv.trace.summary import Replay

_FARTHEST_SECONDS = 1e12  # an edited trace can hold any time

Event = dict[str, Any]


class _Place(msgspec.Struct, frozen=True, array_like=True):
    """Where an operation begins, in microseconds of its own process's clock."""

    process: int
    lane: int
    time: int


class _Slice(msgspec.Struct, frozen=True, array_like=True, tag=True):
    place: _Place
    microseconds: int
    name: str
    category: str
    details: dict[str, str | int]


class _Flow(msgspec.Struct, frozen=True, array_like=True, tag=True):
    sides: tuple[_Place, _Place]


_decode = msgspec.json.Decoder(_Slice | _Flow).decode
_encode = msgspec.json.Encoder().encode


class _Lanes:
    """One process's tracks. Slices that overlap cannot share one, unless they nest."""

    def __init__(self, process: int, first_time: int) -> None:
        self.process, self.first_time = process, first_time
        self._ends: list[tuple[int, int]] = []  # when each lane falls free, in order

    def __len__(self) -> int:
        return len(self._ends)

    def place(self, start: int, end: int) -> _Place:
        """Operations come as they end, so the lane that fell free last leaves the most room for the rest."""
        free = bisect.bisect_left(self._ends, (start, 0))
        lane = self._ends.pop(free - 1)[1] if free else len(self._ends)
        bisect.insort(self._ends, (end, lane))
        self.first_time = min(self.first_time, start)
        return _Place(self.process, lane, start)


class PerfettoExport:
    """Give `add` to `replay` as its `on_story`. Then `write`, and `close`."""

    def __init__(self) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        self._lanes: dict[str, _Lanes] = {}  # by incarnation
        self._unpaired: OrderedDict[AttemptName, _Place] = OrderedDict()

    def add(self, story: Story) -> None:
        start = _microseconds(story.began_at)
        end = max(_microseconds(story.ended_at), start + 1)
        if story.incarnation not in self._lanes:
            self._lanes[story.incarnation] = _Lanes(len(self._lanes), start)
        place = self._lanes[story.incarnation].place(start, end)
        records = [*_slices(story, place, end), *self._flows(story, place)]
        self._spool.writelines(_encode(record) + b"\n" for record in records)

    def write(self, result: Replay, file: BinaryIO) -> None:
        separator = b"\n"
        file.write(b'{"traceEvents":[')
        for event in self._events(result):
            file.write(separator + _encode(event))
            separator = b",\n"
        file.write(b"\n]}\n")

    def close(self) -> None:
        self._spool.close()

    def _flows(self, story: Story, place: _Place) -> Iterator[_Flow]:
        for attempt in story.attempts:
            if other := self._unpaired.pop(attempt, None):
                yield _Flow((other, place))
            else:
                self._unpaired[attempt] = place
                if len(self._unpaired) > MAX_UNPAIRED_ATTEMPTS:
                    self._unpaired.popitem(last=False)

    def _events(self, result: Replay) -> Iterator[Event]:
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

        def located(place: _Place) -> Event:
            time = place.time + offsets[place.process] - origin
            return {"pid": ids[place.process], "tid": ids[place.process] + 1 + place.lane, "ts": time}

        flow_ids = itertools.count(1)
        self._spool.seek(0)
        for record in map(_decode, self._spool):
            if isinstance(record, _Slice):
                labels = {"name": record.name, "cat": record.category, "args": record.details}
                yield {"ph": "X", **located(record.place), "dur": record.microseconds, **labels}
            else:  # a flow cannot run back in time, so it leaves the side that began first
                first, second = sorted(map(located, record.sides), key=lambda side: side["ts"])
                flow = {"name": "transfer", "cat": "transfer", "id": next(flow_ids)}
                yield {"ph": "s", **first, **flow}
                yield {"ph": "f", "bp": "e", **second, **flow}


def _slices(story: Story, place: _Place, end: int) -> Iterator[_Slice]:
    """The operation, and within it each state that lasted."""
    details: dict[str, str | int] = {"key": story.key, "status": story.status, "peer": story.peer}
    if story.outcome:
        details["bytes"] = story.outcome.nbytes
    if story.status != "OK":
        details["reason"] = wording.explanation(story)
    mark = "" if story.status in ("OK", "NONE") else f" [{story.status}]"
    yield _Slice(place, end - place.time, f"{story.kind} {story.key}{mark}", "operation", details)

    times = [*(stay.began_at for stay in story.states), story.ended_at]
    for stay, (start, stop) in zip(story.states, itertools.pairwise(map(_microseconds, times)), strict=True):
        if place.time <= start < stop <= end:
            within = _Place(place.process, place.lane, start)
            yield _Slice(within, stop - start, stay.state, "state", {"on": stay.trigger})


def _track_names(process_id: int, name: str, lanes: int) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": process_id, "args": {"name": name}}
    for thread_id in range(process_id + 1, process_id + 1 + lanes):
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": process_id,
            "tid": thread_id,
            "args": {"name": "lane"},
        }


def _microseconds(seconds: float) -> int:
    return round(max(-_FARTHEST_SECONDS, min(_FARTHEST_SECONDS, seconds)) * 1e6)
