"""`fsmkv run --record`, and the replay of what it leaves."""

import json
import os
import subprocess
import sys

import pytest

import fsmkv
from fsmkv.trace import replay


def run(folder, requests=5):
    options = ["--model=tiny", f"--requests={requests}", "--json", "--record", folder]
    return subprocess.run([sys.executable, "-m", "fsmkv", "run", *options], capture_output=True, text=True)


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
