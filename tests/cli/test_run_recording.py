"""`fsmkv run --record`, and the replay of what it leaves."""

import json
import os
import stat
import subprocess
import sys

import pytest

import fsmkv
from fsmkv.cli.run import plan
from fsmkv.cli.run.plan import Role
from fsmkv.trace import replay


def run(folder, requests=5):
    options = ["--model=tiny", f"--requests={requests}", "--json", "--record", folder]
    return subprocess.run([sys.executable, "-m", "fsmkv", "run", *options], capture_output=True, text=True)


@pytest.mark.slow
def test_a_folder_replays_as_the_last_run_and_earlier_ones_are_kept(tmp_path):
    folder = tmp_path / "new" / os.fsdecode(b"traces \xff")
    first, second = run(folder, requests=3), run(folder, requests=5)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert json.loads(second.stdout)["transport"] == "shm"  # what the engines made of "auto"
    assert "earlier-1" in second.stderr
    assert sorted(os.listdir(folder)) == ["decode.jsonl", "earlier-1", "prefill.jsonl"]
    for traces, requests in (folder, 5), (folder / "earlier-1", 3):
        result = replay(traces)
        assert (result.ok, result.paired, set(result.statuses)) == (True, requests, {"OK"})
        assert all(process.ending for process in result.processes)
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*.jsonl")} == {0o600}


@pytest.mark.parametrize(("limit", "value"), [("MAX_TRACE_BYTES", 350), ("MAX_EARLIER_FILES", 3)])
def test_earlier_runs_are_bounded_and_lose_their_oldest_traces_only(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(plan, limit, value)
    (tmp_path / "decode.jsonl.2").write_text("mine")
    for _ in range(4):
        for name in "decode.jsonl", "decode.jsonl.3":
            (tmp_path / name).write_text('{"fsmkv_trace":1}'.ljust(100))
        if plan.prepare_trace_folder(tmp_path, [Role.DECODE]).name == "earlier-1":
            (tmp_path / "earlier-1" / "notes.txt").write_text("mine")
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == [
        "decode.jsonl.2",
        *("earlier-1", "earlier-1/notes.txt"),
        *("earlier-3", "earlier-3/decode.jsonl"),
        *("earlier-4", "earlier-4/decode.jsonl", "earlier-4/decode.jsonl.3"),
    ]


@pytest.mark.parametrize(
    ("file", "folder", "cause"),
    [
        ("file", "file", "it is not a folder"),
        ("file", "file/below", "Not a directory"),
        ("decode.jsonl", ".", "is not an fsmkv trace"),
    ],
)
def test_an_unusable_folder_is_refused_before_anything_starts(tmp_path, file, folder, cause):
    (tmp_path / file).write_text("precious")
    done = run(tmp_path / folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Error: --record")
    assert cause in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_folder_in_use_is_refused(tmp_path):
    with fsmkv.Engine(record=tmp_path / "decode.jsonl") as engine:
        engine.refuse("key")
        done = run(tmp_path)
    assert done.returncode == 2
    assert "another run is recording there" in done.stderr
