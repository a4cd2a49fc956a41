"""The pages on embedding, caches, replay and troubleshooting, against the code."""

import re
import subprocess
import sys

import pytest

import fsmkv
from support import pages

CAUSES = pages.section("troubleshooting.md#from-a-status-to-its-cause")
ROWS = re.findall(r"^\| ?`?(\w*)`? \| ([^|]+) \|", CAUSES, re.M)[1:]


@pytest.mark.parametrize("section", ["embedding.md#in-a-loop", "embedding.md#with-asyncio"])
def test_each_program_prints_what_its_page_says(section):
    (program,), (printed,) = pages.code(section), pages.code(section, "text")
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout) == (0, printed)
    assert "Traceback" not in ran.stderr


@pytest.mark.parametrize("section", ["embedding.md#recipes", "caches.md"])
def test_the_recipes_run_one_after_another(section):
    recipes = pages.code(section)
    ran = subprocess.run(
        [sys.executable, "-c", "".join(recipes)], capture_output=True, text=True, check=False
    )
    assert (len(recipes), ran.returncode, ran.stderr) == (6, 0, "")


def test_the_replay_program_tells_a_requests_story(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "traces").mkdir()
    with fsmkv.Engine(record="traces/prefill.jsonl") as prefill:
        prefill.offer("request-17", prefill.allocate(fsmkv.Layout(1, 1, 8, "float16", 4), 1), [0])
    exec(*pages.code("replay.md#from-python"), {})
    assert capsys.readouterr().out.startswith("prefill CANCELLED ")


def test_every_failure_has_its_causes():
    assert ["OK", *(status for status, _ in ROWS if status)] == list(fsmkv.Status)


def test_every_quoted_reason_is_one_that_the_engine_gives():
    package = pages.ROOT / "fsmkv"
    files = [
        path
        for part in ("handlers", "layout", "runtime", "transports")
        for path in (package / part).rglob("*.py")
    ]
    source = "".join(path.read_text() for path in files)
    quoted = [words for _, reason in ROWS for words in re.findall("`([^`]+)`", reason)]
    assert len(quoted) > len(ROWS)
    assert [words for words in quoted if words not in source] == []
