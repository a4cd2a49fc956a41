"""The Azure LLM inference trace's format: a table with TIMESTAMP and ContextTokens columns."""

import csv
import itertools
from collections.abc import Iterable, Iterator

import attrs

from fsmkv.cli.workload.fields import fold_name, parse_tokens, tidy
from fsmkv.cli.workload.request import Request, WorkloadError
from fsmkv.cli.workload.text import Line
from fsmkv.cli.workload.timestamps import Cell, parse_timestamps

TIME, TOKENS, GENERATED = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
SEPARATORS = ",;\t|"


@attrs.frozen
class Header:
    """A line that names at least one of the format's columns."""

    line: int
    separator: str
    width: int
    columns: dict[str, int]

    @property
    def missing(self) -> list[str]:
        return [name for name in (TIME, TOKENS) if name not in self.columns]


def find_header(line: Line) -> Header | None:
    """The line as a header, split by whichever separator reveals the most columns."""
    best = max((_as_header(line, separator) for separator in SEPARATORS), key=lambda it: len(it.columns))
    return best if best.columns else None


def read_table(header: Header, lines: Iterable[Line], limit: int) -> list[Request]:
    """Up to `limit` requests from the lines below `header`."""
    # Spreadsheets separate with semicolons just where the comma is the decimal mark.
    decimal_mark = "," if header.separator == ";" else "."
    stamps, lengths = [], []
    for number, cells in itertools.islice(_rows(header, lines), limit):
        stamps.append(Cell(number, tidy(cells[header.columns[TIME]])))
        lengths.append(parse_tokens(cells[header.columns[TOKENS]], TOKENS, number, decimal_mark))
    if not stamps:
        raise WorkloadError("there are no requests below this header", header.line)
    return list(map(Request, parse_timestamps(stamps), lengths))


def _as_header(line: Line, separator: str) -> Header:
    names = [fold_name(cell) for cell in line.text.rstrip().split(separator)]
    known = [name for name in (TIME, TOKENS, GENERATED) if fold_name(name) in names]
    if len(known) > 1:
        for name in known:
            if names.count(fold_name(name)) > 1:
                raise WorkloadError(f"the header has more than one {name} column", line.number)
    return Header(line.number, separator, len(names), {name: names.index(fold_name(name)) for name in known})


def _rows(header: Header, lines: Iterable[Line]) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold a request, each with the number of its first line."""
    texts = ("\n" if line.is_filler else line.text.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(texts, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise WorkloadError(f"a cell is too long or wrongly quoted ({error})", number) from None
        if not "".join(cells).strip():
            continue
        # Either way the cells may have slipped, and a length read from them would be a guess.
        if len(cells) <= max(header.columns.values()) or "".join(cells[header.width :]).strip():
            cause = f"the header on line {header.line} has {header.width} cells, but this row has"
            raise WorkloadError(f"{cause} {len(cells)}", number)
        # Files that were joined repeat their header.
        if fold_name(cells[header.columns[TOKENS]]) != fold_name(TOKENS):
            yield number, cells
