"""The docs against the code."""

import importlib
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import fsmkv
from fsmkv import node
from fsmkv.entities.messages import AnyMessage
from fsmkv.node import signals

ROOT = Path(__file__).parents[2]
ENGINE_SOURCES = [
    path
    for path in (ROOT / "fsmkv").rglob("*.py")
    if not {"cli", "testing"} & set(path.relative_to(ROOT).parts)
]
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20}


def test_the_readme_example_prints_what_the_readme_says():
    example, printed = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", read("README.md"), re.S).groups()
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == (printed, "")
    assert len(example.splitlines()) <= 15


def test_the_table_of_limits_has_every_limit_at_its_value():
    rows = re.findall(r"^\|[^|]+\| ([\d,.]+) ?(\w*) \|[^|]*\| `(\w+)` \|$", read("docs/limits.md"), re.M)
    listed = {name: float(number.replace(",", "")) * UNITS.get(unit, 1) for number, unit, name in rows}
    actual = {
        "MAX_FRAME_BYTES": int(re.search(r"MAX_FRAME_BYTES = (\d+) << 20", read("fsmkv/native/frames.c"))[1])
        << 20
    }
    for path in ENGINE_SOURCES:
        for name, value in re.findall(r"^([A-Z]\w+) = (.*)", path.read_text(), re.M):
            if not (name.startswith("MAX_") or name in listed):
                continue
            if value.isdecimal():  # its module may need vLLM
                actual[name] = int(value)
            else:
                module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
                actual[name] = getattr(module, name)
    assert listed == actual


def test_the_wire_protocol_gives_every_message_with_its_fields_in_order():
    specified = set(
        re.findall(
            r"^\| `([A-Z][\w ]+)` \|", read("specs/wire.md").replace("Forget id", "Forget cache"), re.M
        )
    )
    assert specified == {
        " ".join([message.__name__, *message.__struct_fields__]) for message in get_args(AnyMessage)
    }


def test_the_api_page_covers_every_public_name():
    page = read("docs/api.md")
    kinds = fsmkv.Engine, fsmkv.Transceiver, fsmkv.Cache, fsmkv.Operation, fsmkv.Outcome
    members = [name for kind in kinds for name in dir(kind)]
    names = [*fsmkv.__all__, *fsmkv.Status, *(name for name in members if not name.startswith("_"))]
    names += [*node.__all__, *signals.__all__]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", page)] == []


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("specs/*.md")]
    targets = [
        page.parent / link for page in pages for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []


def read(name):
    return (ROOT / name).read_text()
