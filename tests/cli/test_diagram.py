import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from fsmkv.cli.diagram import diagram
from fsmkv.machines import ALL_TABLES
from fsmkv.machines.drawing import draw

PAGE = Path(__file__).parents[2] / "specs" / "machines.md"
FENCED = re.compile(r"```mermaid\n(.*?)```", re.DOTALL)
each_table = pytest.mark.parametrize("table", ALL_TABLES, ids=lambda table: table.name)

app = typer.Typer(rich_markup_mode=None)
app.command()(diagram)


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def rows_of(table):
    return sorted((source.name, trigger.name, to.name) for (source, trigger), to in table.rows.items())


@each_table
def test_a_drawing_shows_each_row_once_and_nothing_else(table):
    drawing = draw(table)
    arrows = re.findall(r"(\w+) --> (\w+): (.*)", drawing)
    loops = [(state, state, label) for label, state in re.findall(r'stays on(.*)" as (\w+)', drawing)]
    shown = [(a, trigger, b) for a, b, label in arrows + loops for trigger in re.findall("[A-Z_]+", label)]
    assert sorted(shown) == rows_of(table)
    assert len({(a, b) for a, b, _ in arrows if a != b}) == len(arrows)
    assert set(re.findall(r'" as (\w+)', drawing)) == {state for a, _, b in shown for state in (a, b)}
    assert f"[*] --> {table.initial.name}\n" in drawing


def test_the_manual_shows_the_machines_as_they_are():
    assert sorted(FENCED.findall(PAGE.read_text())) == sorted(map(draw, ALL_TABLES)), "see `fsmkv diagram`"


def test_with_no_argument_it_prints_them_all_as_markdown():
    result = run()
    assert result.exit_code == 0
    assert FENCED.findall(result.stdout) == [draw(table) for table in ALL_TABLES]


@each_table
@pytest.mark.parametrize("space", [" ", "-", "_"])
def test_one_machine_is_printed_bare(table, space):
    assert run(table.name.replace(" ", space)).stdout == draw(table)


def test_json_is_one_object():
    machines = json.loads(run("--json").stdout)["machines"]
    for table, machine in zip(ALL_TABLES, machines.values(), strict=True):
        assert machine["mermaid"] == draw(table)
        assert sorted(tuple(row.values()) for row in machine["rows"]) == rows_of(table)
    assert json.loads(run("pull", "--json").stdout) == {"machines": {"pull": machines["pull"]}}


@pytest.mark.parametrize("name", ["pul", ""])
def test_an_unknown_machine_is_unusable_input(name):
    result = run(name, "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "offer, turn, reader, key, pull, pull-source" in result.stderr


def test_importing_the_package_does_not_load_the_drawing():
    check = "import fsmkv, sys; assert 'fsmkv.machines.drawing' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
