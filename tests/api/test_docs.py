"""The docs against the code."""

import importlib
import re
import shlex
import subprocess
import sys
from typing import get_args

import typer

import fsmkv
from fsmkv import node
from fsmkv.cli.main import app
from fsmkv.entities.messages import AnyMessage
from fsmkv.node import signals
from fsmkv.runtime.handshake import PROTOCOL_VERSION
from fsmkv.trace.format import FORMAT_VERSION
from support import pages

ROOT = pages.ROOT
ENGINE_SOURCES = [
    path
    for path in (ROOT / "fsmkv").rglob("*.py")
    if not {"cli", "testing"} & set(path.relative_to(ROOT).parts)
]
UNITS = {"KiB": 1 << 10, "MiB": 1 << 20}
SOURCE_PATH = re.compile(r"[a-z.][\w./-]*(/|\.(py|c|h|cu|md|txt|pml))|\.ci/\w+")
FILES_FROM_ELSEWHERE = {"server.py", "cuda.h"}
FLAGS_OF_OTHER_PROGRAMS = {
    *("--disable-hybrid-kv-cache-manager", "--kv-connector", "--kv-transfer-config"),  # vLLM
    *("--dcp-size", "--disaggregation-enable-kv-checksum"),  # SGLang
    *("--enable-memory-saver", "--enable-metrics", "--host", "--optimistic-prefill-attempts"),
    *("-n", "--rewrite"),  # mpiexec and the scripted races
}


def test_the_readme_example_prints_what_the_readme_says():
    example, printed = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", read("README.md"), re.S).groups()
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == (printed, "")
    assert len(example.splitlines()) <= 15


def test_the_table_of_limits_has_every_limit_at_its_value():
    rows = re.findall(r"^\|[^|]+\| ([\d,.]+) ?(\w*) \|[^|]*\| `(\w+)` \|$", read("specs/limits.md"), re.M)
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
    specified = set(re.findall(r"^\| `([A-Z][\w ]+)` \|", read("specs/wire.md"), re.M))
    assert specified == {
        " ".join([message.__struct_config__.tag, *message.__struct_fields__])
        for message in get_args(AnyMessage)
    }


def test_the_manual_covers_every_public_name():
    page = read("docs/api.md") + read("docs/troubleshooting.md") + read("docs/node.md")
    kinds = fsmkv.Engine, fsmkv.Transceiver, fsmkv.Cache, fsmkv.Operation, fsmkv.Outcome
    members = [name for kind in kinds for name in dir(kind)]
    names = [*fsmkv.__all__, *fsmkv.Status, *(name for name in members if not name.startswith("_"))]
    names += [*node.__all__, *signals.__all__]
    assert [name for name in names if not re.search(rf"[`. ]{name}\b", page)] == []


def test_the_versions_of_the_formats_are_the_codes():
    stated = dict(re.findall(r"^\| \[(\w+) \w+\]\S+ \| (\d+) \|", read("docs/deployment.md"), re.M))
    assert stated == {"Trace": str(FORMAT_VERSION), "Wire": str(PROTOCOL_VERSION)}
    assert read("specs/trace.md").startswith(f"# Trace format, version {FORMAT_VERSION}\n")
    assert read("specs/wire.md").startswith(f"# Wire protocol, version {PROTOCOL_VERSION}\n")


def test_every_link_leads_to_a_file_and_to_a_heading_in_it():
    links = [(page, link) for page in pages.ALL for link in pages.links(page)]
    assert any("#" in link for _, link in links)
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_every_page_that_the_code_names_exists():
    named = {
        (path.name, page)
        for path in [ROOT / "Makefile", *tree()]
        if path.suffix in {"", ".py", ".c", ".h", ".mk"}
        for page in re.findall(r"\b(?:docs|specs)/[\w-]+\.md", path.read_text())
    }
    assert ("check.py", "specs/invariants.md") in named
    assert [(name, page) for name, page in named if not (ROOT / page).exists()] == []


def test_every_page_is_in_a_table_of_contents():
    manual = read("README.md").partition("\n## Documentation")[2]
    assert [page for page in pages.DOCS.glob("*.md") if f"(docs/{page.name})" not in manual] == []
    specs = {"README.md", *pages.links(pages.SPECS / "README.md")}
    assert specs == {page.name for page in pages.SPECS.glob("*.md")}


def test_the_readme_quotes_the_benchmarks_figures():
    def ratios(contender, rival):
        """In the first table, and then in the sweep if it is there."""
        rows = re.findall(rf"^\| `{contender}` \| {rival} (\|.*)", read("docs/benchmarks.md"), re.M)
        return [re.findall(r"\| \**([\d.]+)", row) for row in rows]

    speed = pages.section("../README.md#speed")
    pairs = [("fsmkv-shm", "nixl"), ("fsmkv-shm", "ucx"), ("fsmkv-tcp", "nixl"), ("fsmkv-tcp", "mooncake")]
    quoted = re.findall(r"\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", speed, re.M)
    assert quoted == [tuple(ratios(*pair)[0][:3]) for pair in pairs]
    _, sweep = ratios("fsmkv-shm", "memcpy")
    assert f"{min(sweep, key=float)} to {max(sweep, key=float)} of the speed of `memcpy`" in speed
    times = r"\| \**([\d,.]+ [mu]s)\** \| \**([\d,.]+ [mu]s)\** \|"
    in_a_server = set(re.findall(times, pages.section("benchmarks.md#inside-a-server")))
    assert set() < set(re.findall(times, speed)) <= in_a_server


def test_every_make_target_and_variable_exists():
    makefile = read("Makefile") + read("tests/long.mk")
    rules = re.findall(r"^([a-z][\w -]*):", makefile, re.M)
    known = {*" ".join(rules).split(), *re.findall(r"\$\((\w+)\)", makefile)}
    named = {
        (page, word.partition("=")[0])
        for page, words in command_lines("make")
        for word in words
        if not word.startswith("-")
    }
    assert ("README.md", "demo") in named
    assert [(page, name) for page, name in named if name not in known] == []


def test_every_fsmkv_command_has_the_flags_that_it_is_given():
    given = {
        (page, command_in(words), word.strip("[]"))
        for page, words in command_lines("fsmkv")
        for word in words
        if word.lstrip("[").startswith("-")
    }
    assert ("testing.md", "run", "--model") in given
    assert [(page, command, flag) for page, command, flag in given if flag not in FLAGS[command]] == []
    assert [(page, words) for page, words in command_lines("fsmkv") if command_in(words) not in FLAGS] == []


def test_the_flags_in_the_text_are_the_commands():
    quoted = [code for page in pages.ALL for code in pages.quoted(page)]
    alone = {code.split()[0] for code in quoted if re.match("--?[a-z]", code)}
    ours = {"--help", *(flag for flags in FLAGS.values() for flag in flags)}
    assert alone - ours == FLAGS_OF_OTHER_PROGRAMS


def test_every_path_in_the_source_tree_exists():
    """A page may give only the end of a path, as in `pulls.py`."""
    files = "".join(f"/{path.relative_to(ROOT)}/\n" for path in [*tree(), ROOT / "specs/races"])
    named = {
        (page.name, word)
        for page in pages.ALL
        for code in pages.quoted(page)
        for word in code.split()
        if SOURCE_PATH.fullmatch(word) and word not in FILES_FROM_ELSEWHERE
    }
    assert ("architecture.md", "handlers/") in named
    assert [(page, path) for page, path in named if f"/{path.rstrip('/')}/" not in files] == []


def tree():
    return [
        path
        for folder in (".ci", "benchmarks", "docs", "examples", "fsmkv", "specs", "tests")
        for path in (ROOT / folder).rglob("*")
        if "__pycache__" not in path.parts and path.is_file()
    ]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in pages.anchors(target))


def command_lines(program):
    """The page and the arguments of each use of the program, alone or behind a variable or `mpiexec`."""
    return [
        (page.name, shlex.split(found[1].partition(" > ")[0], comments=True))
        for page in pages.ALL
        for code in pages.quoted(page)
        if (found := re.match(rf"(?:\$ |\w+=\S+ |mpiexec -n \d+ )?{program} (.*)", code))
    ]


def command_in(words):
    if words[0].startswith("-"):
        return ""
    return both if (both := " ".join(words[:2])) in FLAGS else words[0]


def flags_of(command, name=""):
    """By the name of each command, those of its subcommands included."""
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    found = {name: {flag for option in options for flag in option.opts}}
    for word, subcommand in getattr(command, "commands", {}).items():
        found |= flags_of(subcommand, f"{name} {word}".strip())
    return found


FLAGS = flags_of(typer.main.get_command(app))


def read(name):
    return (ROOT / name).read_text()
