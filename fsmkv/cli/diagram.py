"""`fsmkv diagram`: the state machines, as Mermaid."""

from typing import Annotated

import msgspec
import typer

from fsmkv.cli import output
from fsmkv.machines import ALL_TABLES

_TABLES = {table.name.replace(" ", "-"): table for table in ALL_TABLES}


class Row(msgspec.Struct, frozen=True):
    source: str
    trigger: str
    destination: str


class Machine(msgspec.Struct, frozen=True):
    initial: str
    rows: list[Row]
    mermaid: str


class Report(msgspec.Struct, frozen=True):
    """What `--json` prints."""

    machines: dict[str, Machine]


def diagram(
    machine: Annotated[
        str | None, typer.Argument(metavar="[MACHINE]", help=f"One of {', '.join(_TABLES)}.")
    ] = None,
    as_json: output.AsJson = False,
) -> None:
    """Draw the state machines as Mermaid.

    One machine is printed bare, for a .mmd file. With no argument, all are printed as Markdown.
    The JSON also has each machine's rows.

    \b
    Examples:
      fsmkv diagram pull > pull.mmd
      fsmkv diagram > machines.md
    """
    from fsmkv.machines.drawing import draw  # the other commands need not load the drawing extensions

    names = list(_TABLES) if machine is None else [_recognised(machine)]
    drawings = {name: draw(_TABLES[name]) for name in names}
    if as_json:
        machines = {name: _as_data(name, drawing) for name, drawing in drawings.items()}
        output.print_json(Report(machines))
    elif machine is None:
        typer.echo("\n\n".join(f"```mermaid\n{drawing}```" for drawing in drawings.values()))
    else:
        typer.echo(drawings[names[0]], nl=False)


def _recognised(machine: str) -> str:
    name = machine.lower().replace(" ", "-").replace("_", "-")
    if name not in _TABLES:
        choices = ", ".join(_TABLES)
        raise typer.BadParameter(
            f"{machine!r} is not a machine. Choose from {choices}.", param_hint="MACHINE"
        )
    return name


def _as_data(name: str, drawing: str) -> Machine:
    table = _TABLES[name]
    rows = [
        Row(source.name, trigger.name, destination.name)
        for (source, trigger), destination in table.rows.items()
    ]
    return Machine(table.initial.name, rows, drawing)
