"""`fsmkv run` and `fsmkv bench` with `--device`, and `fsmkv doctor`."""

import json
import subprocess
import sys

import attrs
import pytest
from typer.testing import CliRunner

from fsmkv.cli.bench import gpu as benchmark
from fsmkv.cli.main import app
from fsmkv.gpu import kernel
from support import pages
from support.gpus import real_only, torch_with_cuda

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
    assert [check["status"] for check in json.loads(ran.stdout)["checks"]] == ["ok"], ran.stdout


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
    monkeypatch.setattr(benchmark, "_SPACER_BYTES", 4096)
    return lambda *options: CliRunner().invoke(app, ["bench", "--device", "cuda", "-r", "1", *options])


def test_the_benchmark_times_each_route_against_a_contiguous_copy(bench):
    result = bench("-w", "D", "--json")
    assert result.exit_code == 0, result.output
    document = json.loads(result.stdout)
    assert [each["contender"] for each in document["speeds"]] == [route.name for route in benchmark.ROUTES]
    speeds = document["details"]["speed"]
    assert [each["timing"] for each in speeds if each["contender"] == "copy"] == [
        "kernel",
        "whole",
        "in flight",
    ]
    for each in speeds:
        assert each["ratio"] == pytest.approx(each["baseline_seconds"] / each["median_seconds"])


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
