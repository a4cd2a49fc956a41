"""A core that is not an engine's is recorded, rotated, replayed and explained by the same code."""

import json
import shutil
import time
from pathlib import Path

import attrs
import msgspec
import pytest
from typer.testing import CliRunner

from fsmkv.cli.main import app
from fsmkv.handlers.context import StepContext
from fsmkv.machines.copy import COPY, CopyState, CopyTrigger
from fsmkv.node.recording import start_recording
from fsmkv.trace import NotATraceError, replay
from fsmkv.trace.format import Entry, Header
from fsmkv.trace.kinds import Kind
from fsmkv.trace.node import NODE_CHECKS, NodeCheck
from fsmkv.trace.reader import KINDS
from fsmkv.trace.record import MIN_TRACE_BYTES


@attrs.frozen
class Settings:
    unlucky: int


@attrs.define
class Job:
    id: int
    state: CopyState = CopyState.NEW
    table = COPY


@attrs.define
class Core:
    settings: Settings
    jobs: dict[int, Job] = attrs.Factory(dict)


class Event(msgspec.Struct, tag=True):
    job: int


class Begun(Event):
    pass


class Finished(Event):
    pass


class Effect(msgspec.Struct, tag=True):
    pass


class Count(Effect):
    left: int


def step(core, now, event):
    ctx = StepContext(core, now)
    if isinstance(event, Begun):
        ctx.advance(core.jobs.setdefault(event.job, Job(event.job)), CopyTrigger.COPY)
    else:
        ctx.advance(core.jobs.pop(event.job), CopyTrigger.COPIED)
        ctx.emit(Count(len(core.jobs)))
    return ctx


class Superstitious(NodeCheck):
    def check_entry(self, entry):
        if entry.event == Begun(self.header.settings.unlucky):
            self.breach("No unlucky job", "one began")


TOY = Kind(
    name="toy",
    revision=1,
    tables=(COPY,),
    core=Core,
    settings=Settings,
    event=Event,
    effect=Effect,
    step=step,
)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(KINDS, TOY.name, TOY)
    monkeypatch.setitem(NODE_CHECKS, TOY, Superstitious)


def record(folder, jobs, unlucky=-1):
    core = Core(Settings(unlucky))
    recorder = start_recording(TOY, core, "a toy", folder / "toy.jsonl", MIN_TRACE_BYTES)
    for event in [Begun(0), *(each for job in range(jobs) for each in (Begun(job + 1), Finished(job)))]:
        recorder.record(event, step(core, time.monotonic(), event))
    recorder.close()
    return folder / "toy.jsonl"


def test_a_rotated_trace_replays_from_its_snapshot(tmp_path):
    result = replay(record(tmp_path, 1000), key="copy 998")
    (process,) = result.processes
    assert (result.ok, result.notes, process.kind, process.ending) == (True, [], "toy", "the toy was closed")
    assert process.dropped > 0
    assert [[stay.state for stay in story.states] for story in result.stories] == [["COPYING"]]


def test_an_edit_diverges_and_its_own_invariants_are_checked(tmp_path):
    trace = record(tmp_path, 5, unlucky=3)
    assert [breach.invariant for breach in replay(trace).breaches] == ["No unlucky job"]
    trace.write_text(trace.read_text().replace('"left":1', '"left":2'))
    assert replay(trace).divergence.expected == "Count.left = 1"


def test_a_jump_between_states_is_named_in_plain_words():
    header = Header(core="", incarnation="", address="", settings=Settings(-1), time=0.0, wall_time=0.0)
    breaches = []
    check = NodeCheck(header, TOY.tables, "toy", lambda _: None, breaches.append)
    for number in range(2):
        ctx = step(Core(header.settings), 0.0, Begun(7))
        check.see(Entry(number, 0.0, Begun(7), ctx.steps, ctx.effects))
    assert [breach.detail for breach in breaches] == ["copy 7 stepped from NEW while it was in COPYING"]


def test_the_command_takes_a_folder_of_mixed_kinds(tmp_path, version_1):
    folder = Path(shutil.copytree(version_1, tmp_path / "traces"))
    record(folder, 5)
    exports = ["--html", str(tmp_path / "page.html"), "--perfetto", str(tmp_path / "timeline.json")]
    result = CliRunner().invoke(app, ["replay", str(folder), "--json", "--key", "copy 2", *exports])
    document = json.loads(result.stdout)
    assert [process["kind"] for process in document["processes"]] == ["engine", "engine", "toy"]
    assert (document["ok"], document["paired"]) == (True, replay(version_1).paired)
    assert [[side["process"] for side in attempt] for attempt in document["attempts"]] == [["toy"]]
    assert all("copy 2" in Path(path).read_text() for path in exports[1::2])
    told = CliRunner().invoke(app, ["replay", str(folder), "--key", "copy 2"]).stdout
    assert "COPYING" in told
    assert "nothing on this key" not in told


def test_an_unknown_kind_is_refused_by_name(tmp_path, monkeypatch):
    trace = record(tmp_path, 1)
    monkeypatch.delitem(KINDS, TOY.name)
    with pytest.raises(NotATraceError, match="called 'toy': upgrade"):
        replay(trace)
