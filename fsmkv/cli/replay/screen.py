"""Lines for a terminal. Every piece of text is made printable here, and none is wrapped or cut."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import typer

from fsmkv.cli import units
from fsmkv.handlers.reasons import printable

MAX_PADDED_CHARACTERS = 48  # one long key does not push every other row aside


class Cell(NamedTuple):
    text: str
    colour: str | None = None
    bold: bool = False
    is_number: bool = False


Line = Sequence[Cell | str]
BLANK: Line = ()


def heading(text: str) -> Cell:
    return Cell(text, bold=True)


def status(name: str) -> Cell:
    return Cell(name, {"OK": "green", "OPEN": "yellow"}.get(name, "red"), bold=True)


def duration(seconds: float) -> Cell:
    return Cell(units.duration(seconds), is_number=True)


def table(rows: Iterable[Line], indent: int = 2) -> Iterator[Line]:
    """Rows of equal length, with their columns lined up."""
    cells = [list(map(_cell, row)) for row in rows]
    widths = [
        min(max(len(cell.text) for cell in column), MAX_PADDED_CHARACTERS)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        line: list[Cell | str] = [" " * indent]
        for cell, width in zip(row, widths, strict=True):
            padding = " " * (width - len(cell.text))
            line += [padding, cell, "  "] if cell.is_number else [cell, padding, "  "]
        yield line


def show(lines: Iterable[Line]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = "".join(_styled(_cell(each)) for each in line).rstrip(" ")
        typer.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def _cell(item: Cell | str) -> Cell:
    return Cell(printable(item)) if isinstance(item, str) else item._replace(text=printable(item.text))


def _styled(cell: Cell) -> str:
    return typer.style(cell.text, fg=cell.colour, bold=cell.bold) if cell.colour or cell.bold else cell.text
