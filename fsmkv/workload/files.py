"""Reads a workload's file: a table or JSON lines, told apart by content.

However it was saved, it gives the same requests, or an error with the line and the cause.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import attrs
import msgspec

from fsmkv.trace.reader import has_header
from fsmkv.workload.cells import quote
from fsmkv.workload.formats import FORMATS, Format, Note, Record, fold, format_with, requests_of
from fsmkv.workload.recorded import recorded_requests
from fsmkv.workload.requests import MAX_REQUESTS, Request, WorkloadError

MAX_TITLE_LINES = 100
MAX_LINE_CHARACTERS = 1 << 20
SEPARATORS = ",;\t|"

_FILLER = re.compile(r"\s*($|#+(\s|$|[a-z])|//|```)")
_NOT_TEXT = {
    b"\x1f\x8b": "it is compressed with gzip: unpack it first",
    b"PK\x03\x04": "it is a workbook or a zip archive: save the table as CSV",
    b"PAR1": "it is a Parquet file: save the table as CSV",
}
_JSON_OPENING = re.compile(r"""(\[\s*)?\{\s*(["'}]|$)|\[$""")


class _Line(NamedTuple):
    number: int
    text: str

    @property
    def is_filler(self) -> bool:
        """Whether it is blank, a comment or a Markdown fence. A spreadsheet's `#REF!` is none of these."""
        return _FILLER.match(self.text) is not None


@attrs.frozen
class _Header:
    """A line that names at least one of a format's fields."""

    line: int
    separator: str
    names: list[str]  # folded
    form: Format

    @property
    def columns(self) -> dict[str, int]:
        return {name: self.names.index(name) for name in map(fold, self.form.fields) if name in self.names}

    @property
    def missing(self) -> list[str]:
        return [name for name in self.form.required if fold(name) not in self.names]


class _Content(NamedTuple):
    line: int  # where it begins
    records: Iterator[Record]
    form: Format
    decimal_mark: str = "."


def read_workload(
    path: Path, limit: int | None = None, *, needs_times: bool = False, note: Note = lambda _: None
) -> list[Request]:
    """The requests of a file, or of recorded traces, in order of arrival. Raises `WorkloadError`.

    It takes the first `limit`, and tells `note` of any that it leaves out for another reason.
    """
    most = limit or MAX_REQUESTS + 1
    try:
        if path.is_dir() or has_header(path):
            requests = recorded_requests(path, most, note)
        else:
            with contextlib.closing(_read_lines(path)) as lines:
                line, records, form, decimal_mark = _find_content(lines)
                requests = requests_of(records, form, decimal_mark, most, needs_times, note)
            if not requests:
                raise WorkloadError("there are no requests below this header", line)
    except OSError as error:
        raise WorkloadError(error.strerror or str(error)) from None
    if len(requests) > MAX_REQUESTS:
        raise WorkloadError(f"it has more than {MAX_REQUESTS:,} requests: take fewer with --requests")
    requests.sort(key=lambda request: request.arrival)
    origin = requests[0].arrival
    return [msgspec.structs.replace(request, arrival=request.arrival - origin) for request in requests]


def _find_content(lines: Iterator[_Line]) -> _Content:
    titles = []
    for line in itertools.islice((line for line in lines if line.text.strip()), MAX_TITLE_LINES + 1):
        if _looks_like_json(line) and not line.is_filler:
            first = _json_record(line)
            rest = (_json_record(each) for each in lines if not each.is_filler)
            form = format_with(first.fields) or FORMATS["Mooncake"]
            return _Content(line.number, itertools.chain([first], rest), form)
        header = _find_header(line)
        if header and not header.missing:
            # Spreadsheets separate with semicolons just where the comma is the decimal mark.
            decimal_mark = "," if header.separator == ";" else "."
            return _Content(line.number, _rows(header, lines), header.form, decimal_mark)
        titles.append(line)
    raise _unrecognised(titles)


def _unrecognised(lines: list[_Line]) -> WorkloadError:
    if not lines:
        return WorkloadError("the file is empty")
    if headers := list(filter(None, map(_find_header, lines))):
        header = max(headers, key=lambda header: len(header.columns))
        return WorkloadError(f"the header has no {' or '.join(header.missing)} column", header.line)
    *others, last = dict.fromkeys(form.tokens for form in FORMATS.values())
    expected = f"a header or a JSON object with {', '.join(others)} or {last}"
    return WorkloadError(f"expected {expected}, but found {quote(lines[0].text.strip())}", lines[0].number)


def _read_lines(path: Path) -> Generator[_Line, None, None]:
    """The lines of a file in UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends."""
    with path.open("rb") as file:
        opening = file.peek(4)[:4]
        for signature, cause in _NOT_TEXT.items():
            if opening.startswith(signature):
                raise WorkloadError(cause)
        # Whatever we need is ASCII, so a title or remark in a legacy code page can be left garbled.
        with io.TextIOWrapper(file, json.detect_encoding(opening), errors="replace") as decoded:
            for number, text in enumerate(iter(lambda: decoded.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if "\0\0" in text:
                    raise WorkloadError("it holds NUL bytes, so this is not a text file", number)
                if len(text) > MAX_LINE_CHARACTERS:
                    raise WorkloadError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters", number)
                # Files that were joined keep a BOM at each seam, and DOS ends one with Ctrl-Z.
                yield _Line(number, text.lstrip("\ufeff").rstrip("\x1a"))


def _looks_like_json(line: _Line) -> bool:
    text = line.text.strip()
    # The end of a record counts too, so that one whose start was cut off is reported, not taken for a title.
    return _JSON_OPENING.match(text) is not None or (text.endswith("}") and '":' in text)


def _json_record(line: _Line) -> Record:
    text = line.text.strip()
    if text.startswith("[") or text == "{":
        cause = "this is not a JSON object on a line of its own (jq -c '.[]' turns an array into those)"
        raise WorkloadError(cause, line.number)
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise WorkloadError(f"not valid JSON at column {error.colno} ({error.msg})", line.number) from None
    except (ValueError, RecursionError):
        raise WorkloadError("its JSON has too long a number or too deep a nesting", line.number) from None
    if not isinstance(record, dict):
        raise WorkloadError(f"expected a JSON object, but found {quote(record)}", line.number)
    return Record(line.number, {fold(name): value for name, value in record.items()})


def _find_header(line: _Line) -> _Header | None:
    """The line as a header, split by whichever separator reveals the most columns."""
    headers = []
    for separator in SEPARATORS:
        names = [fold(cell) for cell in line.text.rstrip().split(separator)]
        forms = [form] if (form := format_with(names)) else FORMATS.values()
        headers += [_Header(line.number, separator, names, each) for each in forms]
    best = max(headers, key=lambda header: (not header.missing, len(header.columns)))
    for name in best.form.fields if len(best.columns) > 1 else ():
        if best.names.count(fold(name)) > 1:
            raise WorkloadError(f"the header has more than one {name} column", line.number)
    return best if best.columns else None


def _rows(header: _Header, lines: Iterable[_Line]) -> Iterator[Record]:
    """The rows that hold a request, each with the number of its first line."""
    columns, width, tokens = header.columns, len(header.names), fold(header.form.tokens)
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
        if len(cells) <= max(columns.values()) or "".join(cells[width:]).strip():
            cause = f"the header on line {header.line} has {width} cells, but this row has"
            raise WorkloadError(f"{cause} {len(cells)}", number)
        # Files that were joined repeat their header.
        if fold(cells[columns[tokens]]) != tokens:
            yield Record(number, {name: cells[column] for name, column in columns.items()})
