"""Lengths and times, as people and spreadsheets write them. A value that could mean two things is refused."""

import contextlib
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from fsmkv.workload.requests import WorkloadError

MAX_TIME_CHARACTERS = 100
QUOTED_CHARACTERS = 60
MAX_PROMPT_TOKENS = 10**15
"""Only a guard on arithmetic: memory is the real limit, and is checked when the run is planned."""

TOO_SHORT = "but a prompt has at least 1 token"
_NOT_A_TIME = "which is not a time like 61.5 or 2023-11-16 18:15:46.68"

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
_GROUPED = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}((?P=mark)\d{3})*(?P<fraction>(?!(?P=mark))[,.]\d+)?", re.ASCII
)


class Cell(NamedTuple):
    line: int
    name: str
    text: str

    def error(self, cause: str) -> WorkloadError:
        found = f"{quote(self.text)}, {cause}" if self.text else "empty"
        return WorkloadError(f"{self.name} is {found}", self.line)


def read_tokens(cell: Cell, decimal_mark: str) -> int:
    """A prompt's length, or 0. `decimal_mark` is the one that the file's dialect suggests."""
    grouped = _GROUPED.fullmatch(cell.text)
    if grouped and grouped["mark"] == decimal_mark and not grouped["fraction"]:
        raise cell.error("which could be thousands or a fraction: write plain digits")
    number = _parse_number(cell.text.replace(grouped["mark"], "") if grouped else cell.text)
    if number is None or number != number.to_integral_value():
        raise cell.error("which is not a whole number")
    if not 0 <= number <= MAX_PROMPT_TOKENS:
        raise cell.error(
            TOO_SHORT if number < 0 else f"but a prompt has at most {MAX_PROMPT_TOKENS:,} tokens"
        )
    return int(number)


def read_times(cells: Sequence[Cell], unit: float | None, decimal_mark: str) -> list[float]:
    """Each cell's time in seconds, from an arbitrary origin. The first cell shows the column's kind.

    A number counts units of so many seconds. Without a `unit`, its size must show that.
    """
    first = cells[0].text
    if _parse_number(first) is not None or _GROUPED.fullmatch(first):
        numbers = read_numbers(cells, decimal_mark)
        unit = unit or _unit_of(numbers[0])
        return [number * unit for number in numbers]
    # A spreadsheet that saves what it displays drops the date, and often the hour: such clocks wrap round.
    if _MINUTES_AND_SECONDS.fullmatch(first):
        return list(map(float, np.unwrap(_read_all(cells, _minutes_and_seconds), period=HOUR)))
    if _time_of_day(first) is not None:
        return list(map(float, np.unwrap(_read_all(cells, _time_of_day), period=DAY)))
    return _read_dates(cells)


def read_numbers(cells: Sequence[Cell], decimal_mark: str) -> list[float]:
    """Where the column does not show what 1,234 means, the dialect decides."""
    other_mark = "." if decimal_mark == "," else ","
    ways = [functools.partial(_number, decimal_mark=mark) for mark in (decimal_mark, other_mark)]
    return next(_readings(cells, ways, "which is not a number"))


def _readings(
    cells: Sequence[Cell], ways: Sequence[Callable[[str], float | None]], cause: str = _NOT_A_TIME
) -> Iterator[list[float]]:
    """Each way that suits the whole column. If none does, the one that got furthest names the fault."""
    errors = []
    for read in ways:
        try:
            yield _read_all(cells, read, cause)
        except WorkloadError as error:
            errors.append(error)
    if len(errors) == len(ways):
        raise max(errors, key=lambda error: error.line or 0)


def _read_all(
    cells: Sequence[Cell], read: Callable[[str], float | None], cause: str = _NOT_A_TIME
) -> list[float]:
    values = []
    for cell in cells:
        if (value := read(cell.text)) is None:
            raise cell.error(cause)
        values.append(value)
    return values


def _read_dates(cells: Sequence[Cell]) -> list[float]:
    """Read 01/02/2024 both ways round: the rest of the column decides, or the choice makes no difference."""
    ways = [functools.partial(_date_and_time, day_first=day_first) for day_first in (True, False)]
    readings = list(_readings(cells, ways))
    one, other = readings[0], readings[-1]
    for cell, this, that in zip(cells, one, other, strict=True):
        if abs((this - one[0]) - (that - other[0])) > 1:
            raise cell.error("which could have the day or the month first: write dates as 2023-11-16")
    return one


def _unit_of(first: float) -> float:
    """The seconds in one unit of a numeric column: a spreadsheet's day, or a unit of Unix time."""
    if _SPREADSHEET_DAYS[0] <= first < _SPREADSHEET_DAYS[1]:
        return DAY
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if first * unit > 1e8), 1.0)


def _number(text: str, decimal_mark: str) -> float | None:
    if (grouped := _GROUPED.fullmatch(text)) and grouped["mark"] != decimal_mark:
        text = text.replace(grouped["mark"], "")
    number = None if {",", "."}.intersection(text) - {decimal_mark} else _parse_number(text)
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


def quote(value: object) -> str:
    """A short, printable rendering of something from the file, for a message."""
    text = repr(value)
    return text if len(text) <= QUOTED_CHARACTERS else text[:QUOTED_CHARACTERS] + "..."


def tidy(text: str) -> str:
    """The text without padding, and with full-width digits and no-break spaces as their plain forms."""
    return unicodedata.normalize("NFKC", text).strip()


def _parse_number(text: str) -> Decimal | None:
    """A number with a decimal point or comma and perhaps an exponent, or `None` for anything else."""
    text = text.replace(",", ".")
    return Decimal(text) if _DECIMAL.fullmatch(text) else None
