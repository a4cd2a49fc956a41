"""Traces of every format open whole, for ever. `support.stored_traces` says how they are kept."""

import json
import re
import shutil
from collections import Counter

import pytest
from typer.testing import CliRunner

from fsmkv.cli.main import app
from fsmkv.trace import replay
from fsmkv.trace.format import _RENAMED_SINCE_1, FORMAT_VERSION
from fsmkv.trace.reader import KINDS, find_traces
from support.stored_traces import EXPECTED, account_of

# By format: each run's stories and events.
RUNS = {
    1: {
        "daemon": (4, 87),  # a holder is paused, and then killed
        "fenced": (3, 20),  # simulated GPU events, of which one fails
        "grouped": (40, 228),  # a group's requests are open at each rotation
        "killed": (32, 149),  # rotated, with a last line that is cut off
        "node": (10, 74),  # each kind but an engine, rotated
        "plain": (9, 37),
        "pushed": (8, 129),  # layer by layer
        "relayed": (9, 91),
        "resharded": (14, 160),
        "seed3": (130, 1633),  # simulated groups, under faults
        "seed6": (136, 520),  # simulated faults
        "varied": (42, 188),
    },
    2: {
        "daemon": (4, 90),
        "grouped": (27, 156),
        "hybrid": (10, 113),  # state, context parallelism and two receivers
        "killed": (25, 133),
        "plain": (9, 39),
        "pushed": (8, 131),
        "relayed": (9, 90),
        "resharded": (14, 174),
        "simulated": (92, 655),  # under faults
        "stalled": (2, 25),
        "turns": (25, 172),
        "varied": (19, 72),
    },
}

every_run = pytest.mark.parametrize(("version", "run"), [(v, run) for v in RUNS for run in RUNS[v]])


@pytest.fixture(scope="module")
def accounts(stored):
    return {version: json.loads((folder / EXPECTED).read_text()) for version, folder in stored.items()}


@pytest.fixture
def folder(stored, version, run):
    return stored[version] / run


@pytest.fixture
def expected(accounts, version, run):
    return accounts[version][run]


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_each_format_is_stored_with_every_kind_of_core(stored, accounts, version):
    sizes = {
        run: (len(account["stories"]), sum(each["events"] for each in account["processes"].values()))
        for run, account in accounts[version].items()
    }
    assert sizes == RUNS[version]
    headers = [trace.header for trace in find_traces(stored[version] / run for run in sizes)]
    assert {each.fsmkv_trace for each in headers} == {version}
    assert {each.kind for each in headers} == {"engine", "relay", "daemon", "worker"}


def test_the_first_format_is_stored_with_each_name_that_has_changed(stored):
    text = "".join(path.read_text() for path in stored[1].rglob("*.jsonl*"))
    assert [name for name in _RENAMED_SINCE_1 if f'"{name}"' not in text] == []


@every_run
def test_it_has_all_that_its_own_release_found(folder, expected):
    """If a handler's new answer makes this diverge, raise the revision of its core: `HANDLERS_REVISION`."""
    assert account_of(folder) == expected
    assert expected["faults"] == []


@every_run
def test_it_has_as_much_for_a_later_core_that_agrees_with_none_of_it(monkeypatch, folder, expected):
    for kind in KINDS.values():
        monkeypatch.setattr(kind, "revision", kind.revision + 1)
        monkeypatch.setattr(kind, "step", None)
    assert account_of(folder) == expected


@every_run
def test_both_exports_have_every_story(tmp_path, folder, expected):
    page, timeline = tmp_path / "page.html", tmp_path / "timeline.json"
    arguments = ["replay", str(folder), "--html", str(page), "--perfetto", str(timeline)]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    stories = expected["stories"]

    rows = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])["rows"]
    sides = [(row["key"], side) for row in rows for each in row["attempts"] for side in each["sides"]]
    assert sorted((key, side["status"], [stage[:2] for stage in side["stages"]]) for key, side in sides) == (
        sorted((each["key"], each["status"], [stay[:2] for stay in each["states"]]) for each in stories)
    )

    events = json.loads(timeline.read_text())["traceEvents"]
    operations = [event["args"] for event in events if event.get("cat") == "operation"]
    assert Counter((each["key"], each["status"]) for each in operations) == (
        Counter((each["key"], each["status"]) for each in stories)
    )
    lasting = {
        state
        for story in stories
        for (state, _, start), end in zip(story["states"], ends_of_states(story), strict=False)
        if end - start > 2e-6
    }
    recorded = {stay[0] for story in stories for stay in story["states"]}
    assert lasting <= {event["name"] for event in events if event.get("cat") == "state"} <= recorded


def ends_of_states(story):
    return [*(stay[2] for stay in story["states"][1:]), story["ended_at"]]


@pytest.mark.parametrize(("name", "dropped"), [("daemon", 7), ("worker", 4), ("words", 4), ("queue", 4)])
def test_the_first_releases_node_traces_agree_with_the_core_from_either_file(stored, tmp_path, name, dropped):
    trace = stored[1] / "node" / f"{name}.jsonl"
    whole, from_snapshot = replay(trace), replay(shutil.copy(trace, tmp_path))
    assert [(each.ok, each.notes) for each in (whole, from_snapshot)] == [(True, [])] * 2
    (process,) = from_snapshot.processes
    assert (process.events, process.dropped) == (whole.processes[0].events - dropped, dropped)
