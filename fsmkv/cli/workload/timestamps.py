"""From a column of dates and times, in any common spelling, to seconds."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from fsmkv.cli.workload.fields import parse_number, quote
from fsmkv.cli.workload.request import WorkloadError

HOUR = 3600
DAY = 24 * HOUR

_SPREADSHEET_DAYS = (36_526, 73_051)  # The years 2000 to 2099, counted as spreadsheets do.
_CLOCK = r"(?P<hour>\d\d?)(:|\.(?=\d\d\.\d\d\b))(?P<minute>[0-5]\d)([:.](?P<second>[0-5]\d([.,]\d+)?))?"
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "bst": 1, "jst": 9}
_ZONES |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_ZONE = rf"(?P<zone>{'|'.join(_ZONES)})? ?((?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
_TIME = rf"{_CLOCK} ?((?P<half>[ap])\.?m\.?)? ?{_ZONE}"
_TIME_OF_DAY = re.compile(_TIME, re.IGNORECASE)
_DATE_AND_TIME = re.compile(rf"(?P<date>.{{6,40}}?)( at)?[ ,t_]+{_TIME}(?P<year> \d{{4}})?", re.IGNORECASE)
_MINUTES_AND_SECONDS = re.compile(r"([0-5]?\d):([0-5]\d[.,]\d+)")

_PLAIN_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", re.IGNORECASE)
_DAY_FIRST = (*_PLAIN_DATES, "%d %m %Y", "%d %m %y")
_MONTH_FIRST = (*_PLAIN_DATES, "%m %d %Y", "%m %d %y")


class Cell(NamedTuple):
    line: int
    text: str


def parse_timestamps(cells: Sequence[Cell]) -> list[float]:
    """Each cell's time in seconds, from an arbitrary origin. The first cell shows the column's kind."""
    first = cells[0].text
    if (number := parse_number(first)) is not None:
        unit = _unit_of(float(number))
        return [count * unit for count in _read_all(cells, _number)]
    # A spreadsheet that saves what it displays drops the date, and often the hour: such clocks wrap round.
    if _MINUTES_AND_SECONDS.fullmatch(first):
        return list(map(float, np.unwrap(_read_all(cells, _minutes_and_seconds), period=HOUR)))
    if _TIME_OF_DAY.fullmatch(first):
        return list(map(float, np.unwrap(_read_all(cells, _time_of_day), period=DAY)))
    return _read_dates(cells)


def _read_all(cells: Sequence[Cell], read: Callable[[str], float | None]) -> list[float]:
    times = []
    for cell in cells:
        if (time := read(cell.text)) is None:
            cause = f"is {quote(cell.text)}, which is not a time like 2023-11-16 18:15:46.68"
            raise WorkloadError(f"TIMESTAMP {cause if cell.text else 'is empty'}", cell.line)
        times.append(time)
    return times


def _read_dates(cells: Sequence[Cell]) -> list[float]:
    """Read 01/02/2024 both ways round: the rest of the column decides, or the choice makes no difference."""
    readings, errors = [], []
    for formats in _DAY_FIRST, _MONTH_FIRST:
        try:
            readings.append(_read_all(cells, functools.partial(_date_and_time, formats=formats)))
        except WorkloadError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: error.line or 0)
    one, other = readings[0], readings[-1]
    for cell, this, that in zip(cells, one, other, strict=True):
        if abs((this - one[0]) - (that - other[0])) > 1:
            cause = "could have the day or the month first: write dates as 2023-11-16"
            raise WorkloadError(f"TIMESTAMP is {quote(cell.text)}, which {cause}", cell.line)
    return one


def _unit_of(first: float) -> float:
    """The seconds in one unit of a numeric column: a spreadsheet's day, or a unit of Unix time."""
    if _SPREADSHEET_DAYS[0] <= first < _SPREADSHEET_DAYS[1]:
        return DAY
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if first * unit > 1e8), 1.0)


def _number(text: str) -> float | None:
    number = parse_number(text)
    return float(number) if number is not None and abs(number) < 2**64 else None


def _minutes_and_seconds(text: str) -> float | None:
    match = _MINUTES_AND_SECONDS.fullmatch(text)
    return int(match[1]) * 60 + float(match[2].replace(",", ".")) if match else None


def _time_of_day(text: str) -> float | None:
    match = _TIME_OF_DAY.fullmatch(text)
    return _since_midnight(match) if match else None


def _date_and_time(text: str, formats: tuple[str, ...]) -> float | None:
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    match = _DATE_AND_TIME.fullmatch(text)
    midnight = _midnight(match["date"] + (match["year"] or "") if match else text, formats)
    seconds = _since_midnight(match) if match else 0.0
    return None if midnight is None or seconds is None else midnight + seconds


@functools.lru_cache(maxsize=256)
def _midnight(date: str, formats: tuple[str, ...]) -> float | None:
    words = " ".join(re.findall(r"[^\W_]+", _WEEKDAY.sub("", date)))
    for form in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
    return None


def _since_midnight(time: re.Match[str]) -> float | None:
    hour = int(time["hour"])
    if hour > (12 if time["half"] else 23):
        return None
    if time["half"]:
        hour = hour % 12 + (12 if time["half"].lower() == "p" else 0)
    seconds = hour * HOUR + int(time["minute"]) * 60 + float((time["second"] or "0").replace(",", "."))
    seconds -= _ZONES[(time["zone"] or "z").lower()] * HOUR
    offset = int(time["hours"] or 0) * HOUR + int(time["minutes"] or 0) * 60
    return seconds + offset if time["sign"] == "-" else seconds - offset
