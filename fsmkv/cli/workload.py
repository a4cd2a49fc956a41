"""Workloads for `fsmkv run`: generated from a seed, or read from a request trace.

A trace is Mooncake's JSON lines or Azure's table, told apart by content. However it was saved, it gives the
same requests, or an error with the line and the cause.
"""

import contextlib
import csv
import functools
import io
import itertools
import json
import math
import random
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import attrs
import msgspec
import numpy as np

SEGMENT_TOKENS = 512
"""The tokens that one of a trace's hash ids stands for."""

MAX_REQUESTS = 2_000_000

REQUESTS_A_SECOND = 20
MEDIAN_QUESTION_TOKENS = 256
MAX_QUESTION_TOKENS = 1536
SYSTEM_PROMPTS = 3
SYSTEM_PROMPT_SHARE = 0.4
REPEAT_SHARE = 0.05

MAX_TITLE_LINES = 100
MAX_LINE_CHARACTERS = 1 << 20
MAX_TIME_CHARACTERS = 100
MAX_QUOTED_CHARACTERS = 60
MAX_PROMPT_TOKENS = 10**15
"""Only a guard on arithmetic: memory is the real limit, and is checked when the run is planned."""

_FILLER = re.compile(r"\s*($|#+(\s|$|[a-z])|//|```)")
_NOT_TEXT = {
    b"\x1f\x8b": "it is compressed with gzip: unpack it first",
    b"PK\x03\x04": "it is a workbook or a zip archive: save the table as CSV",
    b"PAR1": "it is a Parquet file: save the table as CSV",
}
_JSON_OPENING = re.compile(r"""(\[\s*)?\{\s*(["'}]|$)|\[$""")

TIME, TOKENS, GENERATED = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
SEPARATORS = ",;\t|"

HOUR = 3600
DAY = 24 * HOUR
_SPREADSHEET_DAYS = (36_526, 73_051)  # The years 2000 to 2099, counted as spreadsheets do.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "bst": 1, "jst": 9}
_ZONES |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONE = re.compile(rf"(?<![a-z])(?P<name>{'|'.join(_ZONES)})\b(?P<offset> ?[+-])?")
# 18:15, 18:15:46.68 or 18.15.46. It is the last that fits, as a date with dots can look like one.
_CLOCK = re.compile(
    r"(?P<before>.*[ ,t])?(?P<hour>\d\d?)(:|\.(?=\d\d\.\d\d\b))(?P<minute>[0-5]\d)"
    r"([:.](?P<second>[0-5]\d([.,]\d+)?))?(?!\d)(?P<after>.*)"
)
_YEAR_FIRST = re.compile(r"[a-z,. ]*\d{4}(\d{4})?(?!\d)")
_DAY_OR_MONTH_FIRST = re.compile(r"[a-z,. ]*(\d\d?)[./ -]+\d\d?[./ -]+\d")
_MINUTES_AND_SECONDS = re.compile(r"([0-5]?\d):([0-5]\d[.,]\d+)")

_DECIMAL = re.compile(r"[+-]?\d+(\.\d*)?(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}((?P=mark)\d{3})*", re.ASCII)


class Request(msgspec.Struct, frozen=True):
    """One prompt to serve."""

    arrival: float
    """Seconds since the workload's first request."""

    tokens: int

    hash_ids: tuple[int, ...] = ()
    """An unsigned 64-bit id for each leading segment. Prompts that open with the same ids share a prefix."""


class WorkloadError(Exception):
    """A workload that cannot be used. The message gives the cause, and the line where there is one."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause if line is None else f"line {line}: {cause}")
        self.line = line


class _Line(NamedTuple):
    number: int
    text: str

    @property
    def is_filler(self) -> bool:
        """Whether it is blank, a comment or a Markdown fence. A spreadsheet's `#REF!` is none of these."""
        return _FILLER.match(self.text) is not None


@attrs.frozen
class _Header:
    """A line that names at least one of the format's columns."""

    line: int
    separator: str
    width: int
    columns: dict[str, int]

    @property
    def missing(self) -> list[str]:
        return [name for name in (TIME, TOKENS) if name not in self.columns]


class _Cell(NamedTuple):
    line: int
    text: str


def generate_workload(count: int, seed: int) -> list[Request]:
    """Questions of varied length. Some follow a shared system prompt, and a few repeat the last request."""
    chance = random.Random(seed)
    fresh_ids = itertools.count(SYSTEM_PROMPTS)
    requests: list[Request] = []
    arrival = 0.0
    while len(requests) < count:
        if requests and chance.random() < REPEAT_SHARE:
            tokens, hash_ids = requests[-1].tokens, requests[-1].hash_ids
        else:
            shared = (chance.randrange(SYSTEM_PROMPTS),) if chance.random() < SYSTEM_PROMPT_SHARE else ()
            question = math.ceil(MEDIAN_QUESTION_TOKENS * chance.lognormvariate(0, 0.8))
            question = min(question, MAX_QUESTION_TOKENS)
            tokens = len(shared) * SEGMENT_TOKENS + question
            hash_ids = (*shared, *itertools.islice(fresh_ids, math.ceil(question / SEGMENT_TOKENS)))
        requests.append(Request(arrival, tokens, hash_ids))
        arrival += chance.expovariate(REQUESTS_A_SECOND)
    return requests


def read_workload(path: Path, limit: int | None = None) -> list[Request]:
    """The file's requests, or its first `limit`, in order of arrival. Raises `WorkloadError`."""
    try:
        with contextlib.closing(_read_lines(path)) as lines:
            requests = _read_either_format(lines, limit or MAX_REQUESTS + 1)
    except OSError as error:
        raise WorkloadError(error.strerror or str(error)) from None
    if len(requests) > MAX_REQUESTS:
        raise WorkloadError(f"it has more than {MAX_REQUESTS:,} requests: take fewer with --requests")
    requests.sort(key=lambda request: request.arrival)
    origin = requests[0].arrival
    return [msgspec.structs.replace(request, arrival=request.arrival - origin) for request in requests]


def _read_either_format(lines: Iterator[_Line], limit: int) -> list[Request]:
    titles = []
    for line in itertools.islice((line for line in lines if line.text.strip()), MAX_TITLE_LINES + 1):
        if _looks_like_json(line) and not line.is_filler:
            return _read_jsonl(itertools.chain([line], lines), limit)
        header = _find_header(line)
        if header and not header.missing:
            return _read_table(header, lines, limit)
        titles.append(line)
    raise _unrecognised(titles)


def _unrecognised(lines: list[_Line]) -> WorkloadError:
    if not lines:
        return WorkloadError("the file is empty")
    if headers := list(filter(None, map(_find_header, lines))):
        header = max(headers, key=lambda header: len(header.columns))
        return WorkloadError(f"the header has no {' or '.join(header.missing)} column", header.line)
    expected = f"a header with {TIME} and {TOKENS}, or a JSON object with timestamp and input_length"
    return WorkloadError(f"expected {expected}, but found {_quote(lines[0].text.strip())}", lines[0].number)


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


def _read_jsonl(lines: Iterable[_Line], limit: int) -> list[Request]:
    """Up to `limit` requests, one from each line, with timestamp, input_length and hash_ids."""
    records = (line for line in lines if not line.is_filler)
    return [_json_request(_json_fields(line), line.number) for line in itertools.islice(records, limit)]


def _json_fields(line: _Line) -> dict[str, object]:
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
        raise WorkloadError(f"expected a JSON object, but found {_quote(record)}", line.number)
    return {_fold_name(name): value for name, value in record.items()}


def _json_request(fields: dict[str, object], line: int) -> Request:
    def required(name: str) -> str:
        value = fields.get(_fold_name(name))
        if value is None:
            raise WorkloadError(f"{name} is missing", line)
        return str(value)

    tokens = _parse_tokens(required("input_length"), "input_length", line)
    stamp = required("timestamp")
    milliseconds = _parse_number(_tidy(stamp))
    if milliseconds is None or abs(milliseconds) >= 2**64:
        raise WorkloadError(f"timestamp is {_quote(stamp)}, which is not a number of milliseconds", line)
    return Request(float(milliseconds) / 1000, tokens, _hash_ids(fields.get("hashids"), tokens, line))


def _hash_ids(value: object, tokens: int, line: int) -> tuple[int, ...]:
    try:
        ids = msgspec.convert(value, list[int] | None, strict=False) or []
    except msgspec.ValidationError:
        raise WorkloadError(f"hash_ids is {_quote(value)}, which is not a list of integers", line) from None
    segments = math.ceil(tokens / SEGMENT_TOKENS)
    if len(ids) > segments:
        cause = f"at one id for {SEGMENT_TOKENS} tokens, an input_length of {tokens} takes {segments}"
        raise WorkloadError(f"hash_ids has {len(ids)} ids, but {cause}", line)
    return tuple(hash_id % 2**64 for hash_id in ids)


def _find_header(line: _Line) -> _Header | None:
    """The line as a header, split by whichever separator reveals the most columns."""
    best = max((_as_header(line, separator) for separator in SEPARATORS), key=lambda it: len(it.columns))
    return best if best.columns else None


def _read_table(header: _Header, lines: Iterable[_Line], limit: int) -> list[Request]:
    """Up to `limit` requests from the lines below `header`."""
    # Spreadsheets separate with semicolons just where the comma is the decimal mark.
    decimal_mark = "," if header.separator == ";" else "."
    stamps, lengths = [], []
    for number, cells in itertools.islice(_rows(header, lines), limit):
        stamps.append(_Cell(number, _tidy(cells[header.columns[TIME]])))
        lengths.append(_parse_tokens(cells[header.columns[TOKENS]], TOKENS, number, decimal_mark))
    if not stamps:
        raise WorkloadError("there are no requests below this header", header.line)
    return list(map(Request, _parse_timestamps(stamps), lengths))


def _as_header(line: _Line, separator: str) -> _Header:
    names = [_fold_name(cell) for cell in line.text.rstrip().split(separator)]
    known = [name for name in (TIME, TOKENS, GENERATED) if _fold_name(name) in names]
    if len(known) > 1:
        for name in known:
            if names.count(_fold_name(name)) > 1:
                raise WorkloadError(f"the header has more than one {name} column", line.number)
    return _Header(
        line.number, separator, len(names), {name: names.index(_fold_name(name)) for name in known}
    )


def _rows(header: _Header, lines: Iterable[_Line]) -> Iterator[tuple[int, list[str]]]:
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
        if _fold_name(cells[header.columns[TOKENS]]) != _fold_name(TOKENS):
            yield number, cells


def _parse_timestamps(cells: Sequence[_Cell]) -> list[float]:
    """Each cell's time in seconds, from an arbitrary origin. The first cell shows the column's kind."""
    first = cells[0].text
    if (number := _parse_number(first)) is not None:
        unit = _unit_of(float(number))
        return [count * unit for count in _read_all(cells, _number)]
    # A spreadsheet that saves what it displays drops the date, and often the hour: such clocks wrap round.
    if _MINUTES_AND_SECONDS.fullmatch(first):
        return list(map(float, np.unwrap(_read_all(cells, _minutes_and_seconds), period=HOUR)))
    if _time_of_day(first) is not None:
        return list(map(float, np.unwrap(_read_all(cells, _time_of_day), period=DAY)))
    return _read_dates(cells)


def _read_all(cells: Sequence[_Cell], read: Callable[[str], float | None]) -> list[float]:
    times = []
    for cell in cells:
        if (time := read(cell.text)) is None:
            cause = f"is {_quote(cell.text)}, which is not a time like 2023-11-16 18:15:46.68"
            raise WorkloadError(f"TIMESTAMP {cause if cell.text else 'is empty'}", cell.line)
        times.append(time)
    return times


def _read_dates(cells: Sequence[_Cell]) -> list[float]:
    """Read 01/02/2024 both ways round: the rest of the column decides, or the choice makes no difference."""
    readings, errors = [], []
    for day_first in True, False:
        try:
            readings.append(_read_all(cells, functools.partial(_date_and_time, day_first=day_first)))
        except WorkloadError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line or 0)
    one, other = readings[0], readings[-1]
    for cell, this, that in zip(cells, one, other, strict=True):
        if abs((this - one[0]) - (that - other[0])) > 1:
            cause = "could have the day or the month first: write dates as 2023-11-16"
            raise WorkloadError(f"TIMESTAMP is {_quote(cell.text)}, which {cause}", cell.line)
    return one


def _unit_of(first: float) -> float:
    """The seconds in one unit of a numeric column: a spreadsheet's day, or a unit of Unix time."""
    if _SPREADSHEET_DAYS[0] <= first < _SPREADSHEET_DAYS[1]:
        return DAY
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if first * unit > 1e8), 1.0)


def _number(text: str) -> float | None:
    number = _parse_number(text)
    return float(number) if number is not None and abs(number) < 2**64 else None


def _minutes_and_seconds(text: str) -> float | None:
    match = _MINUTES_AND_SECONDS.fullmatch(text)
    return int(match[1]) * 60 + float(match[2].replace(",", ".")) if match else None


def _time_of_day(text: str) -> float | None:
    clock = _CLOCK.fullmatch(text)
    return _date_and_time(f"2000-01-01 {text}", day_first=False) if clock and not clock["before"] else None


def _date_and_time(text: str, *, day_first: bool) -> float | None:
    with contextlib.suppress(ValueError):
        return _unix_time(datetime.fromisoformat(text))
    if len(text) > MAX_TIME_CHARACTERS:
        return None
    text = text.lower().replace("_", " ")
    clock = _CLOCK.fullmatch(text)
    if not (clock and (clock["before"] or clock["after"])):  # By itself, 12.03.24 is a date.
        return _parse_date(text, "", "", day_first)
    before = (clock["before"] or "").replace(":", " ")
    # dateutil is far too slow to ask about every row, so it is asked once for each hour.
    hour = _parse_date(before, f"{clock['hour']}:00", clock["after"], day_first)
    seconds = int(clock["minute"]) * 60 + float((clock["second"] or "0").replace(",", "."))
    return None if hour is None else hour + seconds


@functools.lru_cache(maxsize=256)
def _parse_date(before: str, clock: str, after: str, day_first: bool) -> float | None:
    """What dateutil reads, unless it had to fill a part in, or to exchange the day and the month."""
    from dateutil.parser import parse  # Ranks import this module, and read no file.

    # It knows few zones by name, and reads GMT+1 as POSIX does, with the other sign.
    after = _ZONE.sub(lambda zone: zone["offset"] or f" {_ZONES[zone['name']]:+03}00", after)
    date = before or after.strip()
    try:
        moment, with_other_defaults = (
            parse(before + clock + after, default=default, dayfirst=day_first and not _YEAR_FIRST.match(date))
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 15))
        )
        leading = _DAY_OR_MONTH_FIRST.match(date)
        is_exchanged = leading and int(leading[1]) != (moment.day if day_first else moment.month)
        return None if is_exchanged or moment != with_other_defaults else _unix_time(moment)
    except (ValueError, ArithmeticError):
        return None


def _unix_time(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _quote(value: object) -> str:
    """A short, printable rendering of something from the file, for a message."""
    text = repr(value)
    return text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + "..."


def _tidy(text: str) -> str:
    """The text without padding, and with full-width digits and no-break spaces as their plain forms."""
    return unicodedata.normalize("NFKC", text).strip()


@functools.lru_cache(maxsize=256)
def _fold_name(name: str) -> str:
    """One spelling for `ContextTokens`, `context_tokens` and `Context Tokens`."""
    return "".join(filter(str.isalnum, _tidy(name).casefold()))


def _parse_number(text: str) -> Decimal | None:
    """A number with a decimal point or comma and perhaps an exponent, or `None` for anything else."""
    text = text.replace(",", ".")
    return Decimal(text) if _DECIMAL.fullmatch(text) else None


def _parse_tokens(text: str, field: str, line: int, decimal_mark: str = ".") -> int:
    """A prompt's length. `decimal_mark` is the one that the file's dialect suggests."""
    digits = _tidy(text)
    if not digits:
        raise WorkloadError(f"{field} is empty", line)
    if grouped := _GROUPED.fullmatch(digits):
        if grouped["mark"] == decimal_mark:
            cause = "could be thousands or a fraction: write plain digits"
            raise WorkloadError(f"{field} is {_quote(text)}, which {cause}", line)
        digits = digits.replace(grouped["mark"], "")
    number = _parse_number(digits)
    if number is None or number != number.to_integral_value():
        raise WorkloadError(f"{field} is {_quote(text)}, which is not a whole number", line)
    if not 1 <= number <= MAX_PROMPT_TOKENS:
        bound = "at least 1 token" if number < 1 else f"at most {MAX_PROMPT_TOKENS:,} tokens"
        raise WorkloadError(f"{field} is {_quote(text)}, but a prompt has {bound}", line)
    return int(number)
