"""`fsmkv diagram`: the state machines, as Mermaid."""

import json
from typing import Annotated

import typer

from fsmkv.machines import ALL_TABLES

_TABLES = {table.name.replace(" ", "-"): table for table in ALL_TABLES}


def diagram(
    machine: Annotated[
        str | None, typer.Argument(metavar="[MACHINE]", help=f"One of {', '.join(_TABLES)}.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one object, with each machine's rows.")
    ] = False,
) -> None:
    """Draw the state machines as Mermaid.

    One machine is printed bare, for a .mmd file. With no argument, all are printed as Markdown.

    \b
    Examples:
      fsmkv diagram pull > pull.mmd
      fsmkv diagram > machines.md
    """
    from fsmkv.machines.drawing import draw  # the other commands need not load the drawing extensions

    names = list(_TABLES) if machine is None else [_recognised(machine)]
    drawings = {name: draw(_TABLES[name]) for name in names}
    if as_json:
        machines = {name: {**_as_data(name), "mermaid": drawing} for name, drawing in drawings.items()}
        typer.echo(json.dumps({"machines": machines}))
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


def _as_data(name: str) -> dict[str, object]:
    table = _TABLES[name]
    rows = [
        {"source": source.name, "trigger": trigger.name, "destination": destination.name}
        for (source, trigger), destination in table.rows.items()
    ]
    return {"initial": table.initial.name, "rows": rows}
