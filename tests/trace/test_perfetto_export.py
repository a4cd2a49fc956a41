"""The Chrome JSON trace events, against the rules by which Perfetto draws them."""

import contextlib
import io
import json
import tracemalloc
from collections import defaultdict

import pytest

from fsmkv.trace import Replay, replay
from fsmkv.trace.export import PerfettoExport
from fsmkv.trace.story import Story
from support import eventful_run


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    return eventful_run.record(tmp_path_factory.mktemp("eventful_run"))


def events_of(traces):
    with contextlib.closing(PerfettoExport()) as export, io.BytesIO() as file:
        export.write(replay(traces, on_story=export.add), file)
        return json.loads(file.getvalue())["traceEvents"]


def only(events, **wanted):
    return [event for event in events if wanted.items() <= event.items()]


def end_of(event):
    return event["ts"] + event.get("dur", 0)


def operation_at(events, event):
    """The one operation that holds a state, or that an end of a flow binds to."""
    on_track = only(events, cat="operation", pid=event["pid"], tid=event["tid"])
    (operation,) = [each for each in on_track if each["ts"] <= event["ts"] and end_of(event) <= end_of(each)]
    return operation


def test_each_process_is_a_group_of_named_tracks(traces):
    events = events_of(traces)
    names = {event["pid"]: event["args"]["name"].split()[0] for event in only(events, name="process_name")}
    tracks = {event["tid"]: event["pid"] for event in only(events, name="thread_name")}
    assert sorted(names.values()) == ["decode", "prefill"]
    assert {(event["tid"], event["pid"]) for event in only(events, ph="X")} == set(tracks.items())
    assert min(event["ts"] for event in only(events, ph="X")) == 0


def test_operations_never_overlap_on_a_track_and_states_nest_in_them(traces):
    events = events_of(traces)
    free_at = defaultdict(lambda: -1)
    for operation in sorted(only(events, cat="operation"), key=lambda event: event["ts"]):
        assert operation["ts"] > free_at[operation["tid"]]
        free_at[operation["tid"]] = end_of(operation)
    assert len(free_at) <= 2 * (len(eventful_run.OVERLAPPING) + 1)
    states = {(operation_at(events, state)["name"], state["name"]) for state in only(events, cat="state")}
    assert {("pull hung [OPEN]", "MATCHED"), ("pull retried [TIMEOUT]", "ASKING")} <= states


def test_a_flow_joins_the_two_sides_of_each_transfer(traces):
    events = events_of(traces)
    joined = []
    for start in only(events, ph="s"):
        (finish,) = only(events, ph="f", id=start["id"])
        assert start["pid"] != finish["pid"]
        assert start["ts"] <= finish["ts"]
        (key,) = {operation_at(events, end)["args"]["key"] for end in (start, finish)}
        joined.append(key)
    assert len(joined) == replay(traces).paired
    assert {"hung", *eventful_run.AWKWARD_KEYS} <= set(joined)
    assert only(events_of(traces / "decode.jsonl"), cat="transfer") == []


def test_a_wrong_wall_clock_does_not_part_the_sides(traces, tmp_path):
    def events_with_prefill_off_by(seconds):
        header, rest = (traces / "prefill.jsonl").read_bytes().split(b"\n", 1)
        skewed = json.loads(header)
        skewed["wall_time"] += seconds
        (tmp_path / "prefill.jsonl").write_bytes(json.dumps(skewed).encode() + b"\n" + rest)
        return events_of([traces / "decode.jsonl", tmp_path / "prefill.jsonl"])

    events = events_with_prefill_off_by(3600)
    assert events == events_with_prefill_off_by(-86_400)
    # A true clock is left alone, and a wrong one is placed to within a round trip of it.
    times, true_times = ([each["ts"] for each in only(run, ph="X")] for run in (events, events_of(traces)))
    assert times == pytest.approx(true_times, abs=100_000)


def test_events_are_not_held_in_memory():
    with contextlib.closing(PerfettoExport()) as export:
        tracemalloc.start()
        for number in range(5000):
            export.add(Story("decode", "one", "copy", f"key-{number}", number, ended_at=number + 0.5))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 100_000


def test_an_empty_replay_is_still_a_document():
    with contextlib.closing(PerfettoExport()) as export, io.BytesIO() as file:
        export.write(Replay(), file)
        assert json.loads(file.getvalue()) == {"traceEvents": []}
