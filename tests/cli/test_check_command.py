import json
import sys

import pytest
from typer.testing import CliRunner

from fsmkv.cli.main import app
from fsmkv.testing import BreachError, conformance


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)


def breach(seed):
    failure = BreachError("wrong bytes")
    failure.add_note(f"The simulation's seed was {seed}.")
    raise failure


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_check_passes_and_every_row_is_reached(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = check("--json")
    assert list(tmp_path.iterdir()) == []
    report = json.loads(result.stdout)
    assert [each["detail"] for each in report["checks"] if each["status"] != "ok"] == []
    assert [each["name"] for each in report["checks"]] == list(conformance.CHECKS)
    assert (result.exit_code, report["ok"], report["rows_never_reached"]) == (0, True, [])


def test_rows_never_reached_are_listed_and_are_no_failure(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", {"one row": lambda _: ("little", [("copy", "NEW", "COPY")])})
    result = check()
    assert result.exit_code == 0
    assert "\n  copy: MISMATCH in NEW\n" in result.stdout
    assert "copy: COPY in NEW" not in result.stdout


def test_a_failed_check_gives_its_seed_and_the_others_still_run(monkeypatch):
    monkeypatch.setattr(conformance, "CHECKS", {"first": breach, "second": lambda _: ("all is well", [])})
    result = check("--seed", "41")
    assert result.exit_code == 1
    for words in ("FAILED", "wrong bytes", "seed was 41", "all is well", "fsmkv check --seed 41"):
        assert words in result.stdout
    report = json.loads(check("--json").stdout)
    assert (report["ok"], "failed" in {each["status"] for each in report["checks"]}) == (False, True)


def test_without_the_extra_it_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    result = check()
    assert (result.exit_code, result.stdout) == (2, "")
    assert "needs hypothesis" in result.stderr
    assert "pip install '.[testing]'" in result.stderr


@pytest.mark.parametrize("seed", ["-1", "many", str(1 << 64)])
def test_an_unusable_seed_is_refused(seed):
    assert check("--seed", seed).exit_code == 2
