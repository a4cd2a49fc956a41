"""The pages on embedding and troubleshooting, against the code."""

import re
import subprocess
import sys

import pytest

import fsmkv
from support import pages

PROGRAMS = list(zip(pages.code("embedding.md"), pages.code("embedding.md", "text"), strict=True))
CAUSES = (pages.DOCS / "troubleshooting.md").read_text().split("## From a status")[1].split("\n## ")[0]
ROWS = re.findall(r"^\| ?`?(\w*)`? \| ([^|]+) \|", CAUSES, re.M)[1:]


@pytest.mark.parametrize(("program", "printed"), PROGRAMS, ids=["loop", "asyncio"])
def test_each_program_prints_what_its_page_says(program, printed):
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout) == (0, printed)
    assert "Traceback" not in ran.stderr


def test_every_failure_has_its_causes():
    assert ["OK", *(status for status, _ in ROWS if status)] == list(fsmkv.Status)


def test_every_quoted_reason_is_one_that_the_engine_gives():
    package = pages.DOCS.parent / "fsmkv"
    files = [
        path
        for part in ("handlers", "layout", "runtime", "transports")
        for path in (package / part).rglob("*.py")
    ]
    source = "".join(path.read_text() for path in files)
    quoted = [words for _, reason in ROWS for words in re.findall("`([^`]+)`", reason)]
    assert len(quoted) > len(ROWS)
    assert [words for words in quoted if words not in source] == []
