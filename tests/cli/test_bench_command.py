"""`fsmkv bench` from outside: options, output and exit status."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import attrs
import numpy as np
import pytest
from typer.testing import CliRunner

from fsmkv.cli.bench import plan
from fsmkv.cli.bench.contenders import CONTENDERS, IPERF, Package
from fsmkv.cli.bench.reporting import figures, ratios
from fsmkv.cli.bench.trials.speed import SpeedTrial
from fsmkv.cli.bench.workloads import KIB, MIB, SWEEP, Workload
from fsmkv.cli.main import app
from fsmkv.transports import room

SMALL = Workload(name="A", layers=4, blocks=8, piece_bytes=4 * KIB, pool_bytes=MIB)
BY_NAME = {contender.name: contender for contender in CONTENDERS}
CHOICES = {*plan.MEASUREMENTS, *BY_NAME, *(each.name for each in IPERF)}


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments])


def shrink_a(monkeypatch, contenders=CONTENDERS):
    monkeypatch.setitem(
        plan.MEASUREMENTS, "A", plan.Measurement(partial(SpeedTrial, workload=SMALL), contenders)
    )


def entrants(workloads, contenders):
    return [
        (heat.workload, *(trial.contender.name for trial in heat.trials))
        for heat in plan.plan(workloads, contenders)
    ]


def test_names_choose_the_heats():
    assert entrants(["c, a", "C"], ["fsmkv-tcp", "MEMCPY"]) == [
        ("C", "memcpy-1", "memcpy-2"),
        ("C", "fsmkv-tcp"),
        ("A", "memcpy-1", "memcpy-2"),
        ("A", "fsmkv-tcp"),
    ]
    assert entrants([], ["memcpy-2"]) == [(workload, "memcpy-2") for workload in [*"ABCD", *SWEEP]]
    assert entrants(["sweep"], ["ucx"]) == [(workload, "ucx-c") for workload in SWEEP]
    assert {name for heat in entrants([], []) for name in heat} == CHOICES


def test_help_names_every_choice():
    words = re.findall(r"[\w-]+", re.sub(r"-\s+", "-", bench("--help").stdout))
    assert set(words) >= CHOICES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "A,Z"], "there is no workload 'Z'; choose from A, B, C, D, 128B"),
        (["--workloads", ""], "there is no workload ''"),
        (["--contenders", "rdma"], "there is no contender 'rdma'; choose from memcpy, memcpy-1"),
        (["--workloads", "scale", "--contenders", "memcpy"], "scale needs fsmkv-shm or fsmkv-tcp"),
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
    shrink_a(monkeypatch)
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
    ratio = reference["median_seconds"] / own["median_seconds"]
    by_round = np.divide(reference["round_seconds"], own["round_seconds"])
    assert len(by_round) == 3
    assert report.pop("ratios") == [
        {
            "workload": "A",
            "contender": "fsmkv-shm",
            "against": "memcpy-1",
            "ratio": ratio,
            "spread": pytest.approx(np.percentile(by_round, [10, 90])),
            "goal": 1.0,
            "met": ratio >= 1.0,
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
        "timing_goals": [],
        "replay": [],
        "daemon": [],
        "skipped": [],
        "failed": [],
    }


def test_a_saved_report_is_shown_again_as_tables_and_charts(monkeypatch, tmp_path):
    shrink_a(monkeypatch)
    saved, drawn = tmp_path / "report.json", tmp_path / "chart.svg"
    report = json.loads(bench("-w", "A", "-c", "memcpy-1,fsmkv-shm", "-r", "1", "--json").stdout)["details"]
    report["machine"]["processor"] = "<b>[red]"
    report["other_work"] = 1.5
    report["speed"][0]["bytes_per_second"] = 12.34e9
    report["ratios"][0] |= {"ratio": 0.5, "spread": [0.4, 0.6], "met": False}
    saved.write_text(json.dumps({"details": report}))

    shown = bench("--from", str(saved), "--chart", str(drawn)).stdout
    assert re.search(r"A +fsmkv-shm +memcpy-1 +0.50 +0.40-0.60 +1.0 missed", shown)
    assert re.search(r"shm, allocated, against memcpy\n +A {5}====\| +0.50 missed", shown)
    assert re.search(r"GB/s.*\n.*\n +A +memcpy-1 +12.34 ", shown)
    assert "Other processes kept 1.5 cores busy" in shown
    page = bench("--from", str(saved), "--markdown").stdout
    assert re.search(r"\| fsmkv-shm +\| memcpy +\| 0.50 \(0.40-0.60\); 1 missed \|", page)
    assert "memcpy-1" in page.partition("Where a peer wins")[2].partition("Other")[0]

    chart = ElementTree.parse(drawn)
    words = {text.text: text.get("class") for text in chart.iterfind("{*}text")}
    assert words["0.50"] == "head missed"
    assert any("<b>[red]" in each for each in words)
    bar, goal = chart.find("{*}rect"), chart.find("{*}line[@class='goal']")
    assert float(bar.get("x")) + float(bar.get("width")) == pytest.approx(float(goal.get("x1")), abs=0.1)


def test_a_missing_peer_is_skipped_with_the_command_that_installs_it(monkeypatch):
    missing = attrs.evolve(BY_NAME["nixl-shm"], package=Package("no-such-peer", "1.0"))
    shrink_a(monkeypatch, [BY_NAME["memcpy-1"], missing])
    result = bench("-w", "A", "-r", "1")
    assert result.exit_code == 0
    assert re.search(r"A +memcpy-1 +\d+\.\d\d ", result.stdout)
    assert re.search(
        r"Skipped nixl-shm on A: not installed.* pip install --no-deps no-such-peer==1.0", result.stdout
    )


def test_a_failed_transfer_gives_status_1_and_still_a_report(monkeypatch):
    mismatched = attrs.evolve(BY_NAME["memcpy-1"], sender=BY_NAME["fsmkv-tcp"].sender)
    shrink_a(monkeypatch, [mismatched])
    result = bench("-w", "A", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["speeds"]) == (1, False, [])
    assert [failure["contender"] for failure in report["failed"]] == ["memcpy-1"]


def test_ratios_are_to_the_best_of_each_kind_on_the_same_workload_and_medium():
    def speed(workload, name, seconds):
        times = dict.fromkeys(("median_seconds", "min_seconds", "p99_seconds", "max_seconds"), seconds)
        times["round_seconds"] = [seconds]
        sizes = dict.fromkeys(("pieces", "bytes", "transfers", "bytes_per_second"), 1)
        return figures.Speed(workload=workload, contender=name, medium=BY_NAME[name].medium, **times, **sizes)

    on_a = {"memcpy-1": 4, "memcpy-2": 2, "fsmkv-shm": 4, "nixl-shm": 8, "fsmkv-tcp": 8, "mooncake-tcp": 32}
    on_a["nixl-packed-shm"] = 3
    on_c = {"memcpy-1": 1, "memcpy-2": 2, "fsmkv-shm": 4}
    speeds = [
        speed(workload, *each) for workload, times in (("A", on_a), ("C", on_c)) for each in times.items()
    ]
    assert [
        (each.workload, each.contender, each.against, each.ratio, each.met) for each in ratios.compare(speeds)
    ] == [
        ("A", "fsmkv-shm", "memcpy-2", 0.5, False),
        ("A", "fsmkv-shm", "nixl-shm", 2.0, True),
        ("A", "fsmkv-shm", "nixl-packed-shm", 0.75, False),
        ("A", "fsmkv-tcp", "mooncake-tcp", 4.0, True),
        ("C", "fsmkv-shm", "memcpy-1", 0.25, None),
    ]


# A run without end, on small pools. It counts memcpy as a peer, so that one pair is paused.
ENDLESS_RUN = """
import attrs, signal
from fsmkv.cli.bench import contenders, plan, workloads
from fsmkv.cli.bench.trials import speed
from fsmkv.cli.main import app

signal.signal(signal.SIGINT, signal.default_int_handler)
small = attrs.evolve(workloads.C, pool_bytes=workloads.MIB)
peer = attrs.evolve(contenders.CONTENDERS[0], package=contenders.Package("numpy", "2"))
entrants = [peer, contenders.FSMKV_SHM]
plan.MEASUREMENTS["C"] = plan.Measurement(lambda each: speed.SpeedTrial(each, small), entrants)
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
