"""`fsmkv run` and `fsmkv bench` with `--device`, and `fsmkv doctor`."""

import json
import re
import subprocess
import sys

import attrs
import pytest
from typer.testing import CliRunner

from fsmkv.cli.bench import gpu as benchmark
from fsmkv.cli.bench import stopwatch
from fsmkv.cli.main import app
from fsmkv.gpu import kernel
from support import pages
from support.double import machine
from support.gpus import double_only, real_only, torch_with_cuda

pytestmark = pytest.mark.slow


def fsmkv(*arguments):
    return subprocess.run([sys.executable, "-m", "fsmkv", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    "options",
    [
        "--model tiny --prefill tp=2 --layerwise --chunk-tokens 2048",
        pytest.param("--model tiny --transport tcp --push", marks=pytest.mark.long),
        pytest.param("--model llama3-8b --decode tp=2", marks=real_only),
    ],
)
def test_a_run_checks_every_byte(gpu, options):
    ran = fsmkv("run", "--device", "cuda", "--requests", "6", "--json", *options.split())
    assert ran.returncode == 0, ran.stderr
    summary = json.loads(ran.stdout)
    assert (summary["ok"], summary["bytes"] > 0) == (6, True)
    assert "on cuda" in ran.stderr


def test_the_doctor_finds_that_the_gpu_works(gpu):
    ran = fsmkv("doctor", "--only", "gpu", "--json")
    (check,) = json.loads(ran.stdout)["checks"]
    assert (check["status"], "(cuda-ipc: on one GPU)" in check["detail"]) == ("ok", True), ran.stdout


@double_only
@pytest.mark.parametrize(
    ("lacking", "status", "words"),
    [
        ("nothing", "ok", "(cuda-ipc: between GPUs)"),
        pytest.param("peer access", "warning", "nvidia-smi topo", marks=pytest.mark.long),
        pytest.param("a second GPU", "absent", "only one GPU", marks=pytest.mark.long),
    ],
)
def test_the_doctor_tries_two_gpus(gpu, monkeypatch, lacking, status, words):
    monkeypatch.setenv(machine.LACKING, lacking)
    ran = fsmkv("doctor", "--only", "two-gpus", "--json")
    (check,) = json.loads(ran.stdout)["checks"]
    assert (ran.returncode, check["status"], words in check["detail"] + check["remedy"]) == (
        0,
        status,
        True,
    ), check


@pytest.mark.parametrize("command", ["run", "bench"])
@pytest.mark.parametrize(("device", "words"), [("cuda:99", "there is no cuda:99"), ("gpu", "device must be")])
def test_a_device_that_is_not_there_is_unusable_input(gpu, command, device, words, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    result = CliRunner().invoke(app, [command, "--device", device])
    assert (result.exit_code, words in result.stderr) == (2, True)


@pytest.fixture
def bench(gpu, monkeypatch):
    small = {name: attrs.evolve(each, layers=2, blocks=2) for name, each in benchmark.WORKLOADS.items()}
    monkeypatch.setattr(benchmark, "WORKLOADS", small)
    monkeypatch.setattr(benchmark, "_REPEATS", 2)
    monkeypatch.setattr(stopwatch, "_SPACER_BYTES", 4096)
    monkeypatch.setattr(stopwatch, "_KERNELS_A_STEP", 2)
    return lambda *options: CliRunner().invoke(app, ["bench", "--device", "cuda", "-r", "1", *options])


def test_the_benchmark_times_each_route_against_a_contiguous_copy(bench):
    result = bench("-w", "D", "--json")
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    tried = [each["contender"] for each in document["speeds"] + document["skipped"]]
    assert sorted(tried) == sorted(route.name for route in benchmark.ROUTES)
    speeds = document["details"]["speed"]
    assert [each["timing"] for each in speeds if each["contender"] == "copy"] == [
        "kernel",
        "whole",
        "in flight",
    ]
    for each in speeds:
        assert each["ratio"] == pytest.approx(each["baseline_seconds"] / each["median_seconds"])


def test_the_benchmark_judges_its_three_goals(bench):
    result = bench("-w", "A,B", "-c", "ipc,copy", "--markdown")
    assert result.exit_code == 0, result.output
    rows = re.findall(
        r"^\| (\w+) +\| ([^|]*\w) +\|[^|]+\| +([^|]+) \| +(?:met|missed) \|", result.stdout, re.M
    )
    goals = [
        ("all of A, against a contiguous copy", ">= 0.60"),
        ("added to the kernel on B", "<= 150 us"),
        ("a model's step, slowed by A", "< 5.0%"),
    ]
    assert rows == [(route, *goal) for route in ("ipc", "copy") for goal in goals]


@pytest.mark.parametrize(("whole", "met"), [(1.04, True), (1.7, False)])
def test_a_goal_is_met_or_missed_by_its_figure(whole, met):
    def speed(workload, timing, seconds, baseline=1.0):
        times = {"median_seconds": seconds, "baseline_seconds": baseline, "ratio": baseline / seconds}
        return benchmark.DeviceSpeed(
            workload=workload, contender="copy", timing=timing, bytes=1, bytes_per_second=1, **times
        )

    speeds = [speed("A", "whole", whole), speed("A", "step", whole)]
    speeds += [speed("B", "whole", whole / 1000), speed("B", "kernel", 0.001)]
    judged = list(benchmark.judge(speeds))
    assert [each.figure for each in judged] == pytest.approx([1 / whole, (whole - 1) / 1000, whole - 1])
    assert [each.met for each in judged] == [met] * 3


@double_only
def test_the_benchmark_skips_what_needs_a_second_gpu(bench, monkeypatch):
    monkeypatch.setattr(machine, "DEVICES", 1)
    result = bench("-w", "A", "-c", "two-gpus")
    assert (result.exit_code, "Skipped two-gpus on A: CUDA sees only one GPU" in result.stdout) == (0, True)


def test_the_benchmark_fails_if_a_tile_is_missed(bench, monkeypatch):
    pack = kernel.pack
    monkeypatch.setattr(kernel, "pack", lambda moves: (table := pack(moves))._replace(tiles=table.tiles - 1))
    result = bench("-w", "A", "-c", "copy")
    assert result.exit_code == 1
    assert "FAILED copy on A: workload A left wrong bytes in layer 1" in result.stdout


def test_the_benchmark_names_what_a_gpu_can_run(bench):
    result = bench("-w", "C")
    assert (result.exit_code, "choose from A, B, D" in result.stderr) == (2, True)


@real_only
def test_the_example_in_the_docs(gpu):
    torch_with_cuda()
    (example,) = pages.code("transports.md#gpus")
    ran = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("OK\n", "")
