"""`make figures`: its parts, its tables, and the turns that servers take."""

import json
import signal
import sys

import pytest
from typer.testing import CliRunner

from benchmarks import figures, first_token
from benchmarks.suite import SUITE

SECONDS = {
    "fsmkv": [[0.1, 0.1], [0.2, 0.2], [0.4, 0.4]],
    "NIXL": [[0.2, 0.2], [0.6, 0.6], [0.8, 0.8]],
    "Mooncake": [[0.05, 0.05], [0.1, 0.1], [0.4, 0.4]],
}


def run(folder, *arguments):
    return CliRunner().invoke(figures.app, ["--folder", str(folder), *arguments])


def keep_first_tokens(file):
    file.write_text(json.dumps({"version": "1.0", "model": "maker/model", "seconds": {"short": SECONDS}}))


def test_every_workload_is_in_one_part():
    planned = [
        name for each in figures.WORKLOADS.values() for name in {it.workload for it in SUITE.plan([each], [])}
    ]
    assert sorted(planned) == sorted(SUITE.measurements)


def test_saved_parts_are_printed_and_a_missing_one_is_named(tmp_path):
    keep_first_tokens(tmp_path / "sglang.json")
    result = run(tmp_path, "--saved", "vllm", "sglang")
    assert result.exit_code == 1
    assert "| SGLang 1.0 | short | NIXL | 200 ms | 600 ms | 2.00 (2.00-2.80) |" in result.stdout
    assert "| SGLang 1.0 | short | Mooncake | 200 ms | 100 ms | **0.50** (0.50-0.90) |" in result.stdout
    assert "FAILED: the part vLLM has no figures" in result.stdout
    assert run(tmp_path, "--saved", "sglang").exit_code == 0


@pytest.mark.slow
def test_a_part_that_fails_loses_no_other_and_leaves_no_older_figures(monkeypatch, tmp_path):
    monkeypatch.setitem(figures.WORKLOADS, "tools", "import")
    keep_first_tokens(tmp_path / "vllm.json")
    result = run(tmp_path, "vllm", "tools", "--rounds", "1", "--vllm", str(tmp_path / "no-python"))
    assert result.exit_code == 1
    assert "| `import fsmkv` | " in result.stdout
    assert "first token" not in result.stdout
    assert run(tmp_path, "--saved", "vllm", "tools").stdout == result.stdout


class Server:
    def __init__(self, token):
        self.token, self.is_running = token, False

    def send(self, number):
        self.is_running = number == signal.SIGCONT


def compare(monkeypatch, file, **backends):
    def case(servers, requests):
        assert [each for each in backends.values() if each.is_running] == servers
        return [(servers[0].token, float(number)) for number in range(requests)]

    monkeypatch.setattr(sys, "argv", ["", str(file), "2"])
    first_token.compare("fsmkv", "model", {name: [each] for name, each in backends.items()}, {"short": case})


def test_backends_run_one_at_a_time_and_the_first_request_is_not_counted(monkeypatch, tmp_path):
    compare(monkeypatch, tmp_path / "kept", fsmkv=Server(7), NIXL=Server(7))
    seconds = json.loads((tmp_path / "kept").read_text())["seconds"]
    assert seconds == {"short": dict.fromkeys(["fsmkv", "NIXL"], [[1, 2, 3, 4]] * 2)}


def test_backends_whose_tokens_differ_give_no_figures(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="different tokens"):
        compare(monkeypatch, tmp_path / "kept", fsmkv=Server(7), NIXL=Server(8))
    assert not (tmp_path / "kept").exists()
