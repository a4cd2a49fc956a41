"""`fsmkv bench` from outside: options, output and exit status."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import attrs
import numpy as np
import pytest
from typer.testing import CliRunner

from fsmkv.cli.bench import runner
from fsmkv.cli.bench.contenders import CONTENDERS, FSMKV_RECORDED, FSMKV_SHM, Package
from fsmkv.cli.bench.runner import Measurement, speed_trials
from fsmkv.cli.bench.trials import ReplayTrial
from fsmkv.cli.bench.workloads import KIB, MIB, SWEEP, Workload
from fsmkv.cli.main import app
from fsmkv.transports import room

pytestmark = pytest.mark.slow

BY_NAME = {contender.name: contender for contender in CONTENDERS}


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments])


def shrink(monkeypatch, name, contenders=CONTENDERS):
    small = Workload(name=name, layers=4, blocks=8, piece_bytes=4 * KIB, pool_bytes=MIB)
    monkeypatch.setitem(runner.SUITE.measurements, name, Measurement(speed_trials(small, contenders)))


def planned(workloads, contenders):
    return [
        (each.workload, *(trial.contender.name for trial in each.trials))
        for each in runner.SUITE.plan(workloads, contenders)
    ]


def test_names_choose_the_comparisons():
    assert planned(["c, a", "C"], ["fsmkv-tcp", "MEMCPY"]) == [
        ("C", "memcpy-1", "memcpy-2"),
        ("C", "fsmkv-tcp"),
        ("A", "memcpy-1", "memcpy-2"),
        ("A", "fsmkv-tcp"),
    ]
    assert planned([], ["memcpy-2"]) == [(workload, "memcpy-2") for workload in [*"ABCD", "dealt", *SWEEP]]
    assert planned(["sweep"], ["fsmkv-tcp"]) == [(workload, "fsmkv-tcp") for workload in SWEEP]


def test_help_names_every_choice():
    everything = {name for comparison in planned([], []) for name in comparison}
    assert everything == {*runner.SUITE.measurements, *BY_NAME}
    assert everything <= set(re.findall(r"[\w-]+", bench("--help").stdout))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "A,Z"], "there is no workload 'Z'; choose from A, B, C, D, dealt, 128B"),
        (["--workloads", ""], "there is no workload ''"),
        (["--contenders", "rdma"], "there is no contender 'rdma'; choose from memcpy, memcpy-1"),
        (["--workloads", "scale", "--contenders", "memcpy"], "scale needs fsmkv-shm or fsmkv-tcp"),
        (
            ["--contenders", "fsmkv,nixl"],
            "To measure other libraries, or the workload delay, run `make bench`",
        ),
        (["--workloads", "delay"], "run `make bench` in a checkout"),
        (["--rounds", "0"], "--rounds"),
        (["--markdown"], "choose one of --json and --markdown"),
        (["--chart", "no/such/folder.svg"], "cannot be written to 'no/such/folder.svg'"),
        (["--chart", "."], "cannot be written to '.'"),
        (["--chart", "chart.svg", "--device", "cuda"], "no chart of a run on a GPU"),
        (["--from", "missing.json"], "No such file"),
        (["--from", __file__], "cannot be read as this version's --json report"),
        (["--from", __file__, "-w", "A"], "takes no choice"),
    ],
)
def test_unusable_options_are_refused(arguments, message):
    result = bench(*arguments, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_run_that_cannot_fit_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda: room.Room(64 * MIB, "left"))
    message = "needs 2.8 GiB (1.4 GiB for memcpy-1, 1.4 GiB for fsmkv-shm), but 64 MiB is left"
    result = bench("-c", "memcpy-1,fsmkv-shm")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_json_is_one_object_with_figures_and_ratios(monkeypatch):
    shrink(monkeypatch, "A")
    result = bench("-w", "A", "-c", "memcpy-1,fsmkv-shm", "-r", "3", "--json")
    assert result.exit_code == 0
    assert result.stderr == "[1/1] A: memcpy-1, fsmkv-shm\n"

    document = json.loads(result.stdout)
    report = document.pop("details")
    reference, own = report.pop("speed")
    assert document.pop("speeds")[1] == {
        "workload": "A",
        "contender": "fsmkv-shm",
        "bytes": 128 * KIB,
        "median_seconds": own["median_seconds"],
        "bytes_per_second": pytest.approx(128 * KIB / own["median_seconds"]),
    }
    assert document == {name: report[name] for name in ("ok", "machine", "versions", "skipped", "failed")}
    assert (own["workload"], own["contender"], own["bytes"], own["transfers"]) == (
        "A",
        "fsmkv-shm",
        128 * KIB,
        3,
    )
    assert own["min_seconds"] <= own["median_seconds"] <= own["p99_seconds"] <= own["max_seconds"]
    by_round = np.divide(reference["round_seconds"], own["round_seconds"])
    assert len(by_round) == 3
    assert report.pop("ratios") == [
        {
            "workload": "A",
            "contender": "fsmkv-shm",
            "against": "memcpy-1",
            "ratio": pytest.approx(np.median(by_round)),
            "spread": pytest.approx(np.percentile(by_round, [10, 90])),
        }
    ]
    assert set(report.pop("machine")) == {"processor", "cores", "kernel", "python"}
    assert report.pop("other_work") >= 0
    assert set(report.pop("versions")) == {"fsmkv"}
    assert report == {
        "ok": True,
        "rounds": {"A": 3},
        "layerwise": [],
        "timings": [],
        "scaling": [],
        "replay": [],
        "daemon": [],
        "skipped": [],
        "failed": [],
    }


def test_a_saved_report_is_shown_again_as_tables_and_charts(monkeypatch, tmp_path):
    shrink(monkeypatch, "A")
    saved, drawn = tmp_path / "report.json", tmp_path / "chart.svg"
    report = json.loads(bench("-w", "A", "-c", "memcpy-1,fsmkv-shm", "-r", "1", "--json").stdout)["details"]
    report["machine"]["processor"] = "<b>[red]"
    report["other_work"] = 1.5
    report["speed"][0]["bytes_per_second"] = 12.34e9
    report["ratios"][0] |= {"ratio": 0.5, "spread": [0.4, 0.6]}
    saved.write_text(json.dumps({"details": report}))

    shown = bench("--from", str(saved), "--chart", str(drawn)).stdout
    assert re.search(r"A +fsmkv-shm +memcpy-1 +0.50 +0.40-0.60", shown)
    assert re.search(r"GB/s.*\n.*\n +A +memcpy-1 +12.34 ", shown)
    assert "Other processes kept 1.5 cores busy" in shown
    page = bench("--from", str(saved), "--markdown").stdout
    assert "|---|---|--:|\n| `fsmkv-shm` | memcpy | **0.50** (0.40-0.60) |\n" in page
    assert "memcpy-1" in page.partition("Where fsmkv is slower")[2].partition("Other")[0]

    chart = ElementTree.parse(drawn)
    words = {text.text: text.get("class") for text in chart.iterfind("{*}text")}
    assert words["0.50"] == "head short"
    assert any("<b>[red]" in each for each in words)
    bar, mark = chart.find("{*}rect"), chart.find("{*}line[@class='mark']")
    assert float(bar.get("x")) + float(bar.get("width")) == pytest.approx(float(mark.get("x1")), abs=0.1)


def test_a_missing_library_is_skipped_with_the_command_that_installs_it(monkeypatch):
    missing = attrs.evolve(
        FSMKV_SHM, package=Package("no-such-library", ("--no-deps", "no-such-library==1.0"))
    )
    shrink(monkeypatch, "A", [BY_NAME["memcpy-1"], missing])
    result = bench("-w", "A", "-r", "1")
    assert result.exit_code == 0
    assert re.search(r"A +memcpy-1 +\d+\.\d\d ", result.stdout)
    assert re.search(
        r"Skipped fsmkv-shm on A: not installed.* pip install --no-deps no-such-library==1.0", result.stdout
    )


def test_another_build_of_a_library_will_do_and_is_the_one_reported(monkeypatch):
    built = attrs.evolve(BY_NAME["memcpy-1"], package=Package("no-such-build", (), other_builds=("numpy",)))
    shrink(monkeypatch, "A", [built])
    report = json.loads(bench("-w", "A", "-r", "1", "--json").stdout)
    assert report["skipped"] == []
    assert report["versions"].keys() == {"fsmkv", "numpy"}


def test_a_failed_transfer_gives_status_1_and_still_a_report(monkeypatch):
    mismatched = attrs.evolve(BY_NAME["memcpy-1"], sender=BY_NAME["fsmkv-tcp"].sender)
    shrink(monkeypatch, "A", [mismatched])
    result = bench("-w", "A", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["speeds"]) == (1, False, [])
    assert [failure["contender"] for failure in report["failed"]] == ["memcpy-1"]


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Runs the benchmark, and checks that it leaves no trace behind."""
    shrink(monkeypatch, "B")
    replay = ReplayTrial(FSMKV_RECORDED, transfers=200, in_flight=16)
    monkeypatch.setitem(runner.SUITE.measurements, "replay", Measurement([replay]))
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(*arguments):
        result = bench("--rounds=1", *arguments)
        assert result.exit_code == 0, result.output
        assert list(tmp_path.iterdir()) == []
        return result.stdout

    return run


def test_recording_is_set_against_the_same_engine_without_it(recorded):
    report = json.loads(recorded("-w", "B", "-c", "memcpy-1,fsmkv-shm,fsmkv-recorded", "--json"))
    medians = {speed["contender"]: speed["median_seconds"] for speed in report["speeds"]}
    (ratio,) = [ratio for ratio in report["details"]["ratios"] if ratio["contender"] == "fsmkv-recorded"]
    assert ratio["against"] == "fsmkv-shm"
    assert ratio["ratio"] == medians["fsmkv-shm"] / medians["fsmkv-recorded"]


def test_replay_is_set_against_the_time_of_recording(recorded):
    (figures,) = json.loads(recorded("-w", "replay", "--json"))["details"]["replay"]
    assert figures["events"] > 4 * figures["transfers"] == 800
    assert figures["ratio"] == figures["replay_seconds"] / figures["recording_seconds"]
    assert figures["peak_memory_bytes"] >= figures["idle_memory_bytes"] > 0
    assert re.search(r"200 .* MiB .* s .* s +\d+\.\d\d", recorded("-w", "replay"))


# A run without end, on small pools. It counts memcpy as a library, so that one pair is paused.
ENDLESS_RUN = """
import attrs, signal
from fsmkv.cli.bench import contenders, runner, workloads
from fsmkv.cli.main import app

signal.signal(signal.SIGINT, signal.default_int_handler)
small = attrs.evolve(workloads.C, pool_bytes=workloads.MIB)
paused = attrs.evolve(contenders.CONTENDERS[0], package=contenders.Package("numpy", ()))
trials = runner.speed_trials(small, [paused, contenders.FSMKV_SHM])
runner.SUITE.measurements["C"] = runner.Measurement(trials)
app(["bench", "--workloads", "C", "--rounds", "1000000"])
"""


def read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def processes_in(session):
    """The state of each live process."""
    stats = {
        pid: read_proc(pid, "stat").rpartition(")")[2].split() for pid in os.listdir("/proc") if pid.isdigit()
    }
    return {
        pid: stat[0] for pid, stat in stats.items() if stat and stat[3] == str(session) and stat[0] != "Z"
    }


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)])
def test_an_interrupted_run_leaves_nothing_behind(number, status):
    def segments():
        maps = "".join(read_proc(pid, "maps") for pid in processes_in(run.pid))
        return set(re.findall(r"(\d+) +/memfd:fsmkv-cache", maps))

    command = [sys.executable, "-c", ENDLESS_RUN]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        try:
            wait_until(lambda: len(segments()) >= 2 and "T" in processes_in(run.pid).values())
        finally:
            os.killpg(run.pid, number)
        assert run.wait() == status
        assert "Traceback" not in run.stderr.read()
    wait_until(lambda: not processes_in(run.pid))
