"""The benchmark's measurements of recording and replay, at a small size."""

import json
import re
from functools import partial

import pytest
from typer.testing import CliRunner

from fsmkv.cli.bench import plan
from fsmkv.cli.bench.contenders import CONTENDERS, FSMKV_RECORDED
from fsmkv.cli.bench.trials.replaying import ReplayTrial
from fsmkv.cli.bench.trials.speed import SpeedTrial
from fsmkv.cli.bench.workloads import KIB, MIB, Workload
from fsmkv.cli.main import app

SMALL = Workload(name="B", layers=4, blocks=8, piece_bytes=4 * KIB, pool_bytes=MIB)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the benchmark, and checks that it leaves no trace behind."""
    speed, replay = partial(SpeedTrial, workload=SMALL), partial(ReplayTrial, transfers=200, in_flight=16)
    monkeypatch.setitem(plan.MEASUREMENTS, "B", plan.Measurement(speed, CONTENDERS))
    monkeypatch.setitem(plan.MEASUREMENTS, "replay", plan.Measurement(replay, [FSMKV_RECORDED]))
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(*arguments):
        result = CliRunner().invoke(app, ["bench", "--rounds=1", *arguments])
        assert result.exit_code == 0, result.output
        assert list(tmp_path.iterdir()) == []
        return result.stdout

    return run


def test_recording_is_set_against_the_same_engine_without_it(bench):
    report = json.loads(bench("-w", "B", "-c", "memcpy-1,fsmkv-shm,fsmkv-recorded", "--json"))
    medians = {speed["contender"]: speed["median_seconds"] for speed in report["speeds"]}
    (ratio,) = [ratio for ratio in report["details"]["ratios"] if ratio["contender"] == "fsmkv-recorded"]
    assert ratio["against"] == "fsmkv-shm"
    assert ratio["ratio"] == medians["fsmkv-shm"] / medians["fsmkv-recorded"]
    assert 1 / ratio["goal"] == pytest.approx(1.05, abs=0.001)


def test_replay_is_set_against_the_time_of_recording(bench):
    (figures,) = json.loads(bench("-w", "replay", "--json"))["details"]["replay"]
    assert figures["events"] > 4 * figures["transfers"] == 800
    assert figures["ratio"] == figures["replay_seconds"] / figures["recording_seconds"]
    assert figures["met"] == (figures["ratio"] < 1)
    assert figures["peak_memory_bytes"] >= figures["idle_memory_bytes"] > 0
    assert re.search(r"200 .* MiB .* s .* s .* 1.0 (met|missed)", bench("-w", "replay"))
