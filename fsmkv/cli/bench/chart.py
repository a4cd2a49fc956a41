"""The ratios on workloads A to D, as an SVG of bars."""

import math
from collections import defaultdict
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import NamedTuple

from fsmkv.cli.bench.runner import Machine, Ratio, Report, kind_of

_COLUMNS = {"A": "32 KiB pieces", "B": "4 KiB pieces", "D": "512 B pieces", "C": "latency"}
_LEAST, _MOST = 1 / 4, 64  # A bar stops at these, and its label does not.
_WIDTH, _LABEL_WIDTH, _COLUMN_WIDTH, _BAR_WIDTH = 840, 200, 160, 132
_ROW_HEIGHT, _TOP = 22, 74
# Each of these colours can be read on white and on near black.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #767d86 }
line { stroke: #767d86 }
.head { font-weight: 600 }
.small { font-size: 11px }
.reached { fill: #3b8eda }
.short { fill: #dd7a1f }
rect { opacity: .65 }
.axis { opacity: .45 }
.mark { stroke-width: 2 }
"""


class Bar(NamedTuple):
    """A ratio in the chart. Its colour says whether it reaches the mark."""

    ratio: Ratio
    mark: float = 1.0


# By contender and what it is set against, then by workload.
Bars = Mapping[tuple[str, str], Mapping[str, Bar]]


def bars(report: Report) -> Bars:
    rows: dict[tuple[str, str], dict[str, Bar]] = defaultdict(dict)
    for each in report.ratios:
        if each.workload in _COLUMNS:
            rows[each.contender, kind_of(each.against)][each.workload] = Bar(each)
    return rows


def draw(path: Path, rows: Bars, machine: Machine, mark: str = "equal speed") -> None:
    """Write an SVG of bars on a logarithmic scale, which start at equal speed. `mark` names their marks."""
    parts = [_text(0, 16, "How many times as fast fsmkv is", "head")]
    for column, (name, meaning) in enumerate(_COLUMNS.items()):
        parts.append(_text(_x(column, 1), _TOP - 28, f"{name}: {meaning}", "head"))

    y, group = _TOP - _ROW_HEIGHT - 8, None
    for (contender, against), row in rows.items():
        if contender != group:
            y, group = y + _ROW_HEIGHT + 8, contender
            parts.append(_text(0, y, contender, "head"))
        y += _ROW_HEIGHT
        parts.append(_text(12, y, f"against {against}"))
        for column, name in enumerate(_COLUMNS):
            if name in row:
                parts += _bar(row[name], column, y - 4)

    y += _ROW_HEIGHT + 14
    for x, style in (0, "reached"), (80, "short"):
        parts += [_rectangle(x, x + 12, y - 4, style), _text(x + 17, y, style, "small")]
    host = f"{machine.processor}, {machine.cores} cores"
    key = f"Upright mark: {mark}. Thin line: the spread. Logarithmic scale. {host}."
    parts.append(_text(180, y, key, "small"))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 8}" width="{_WIDTH}">'
    path.write_text("\n".join([opening, f"<style>{_STYLE}</style>", *parts, "</svg>\n"]), encoding="utf-8")


def _bar(bar: Bar, column: int, y: int) -> list[str]:
    ratio = bar.ratio.ratio
    equal, end, mark, low, high = (_x(column, value) for value in (1, ratio, bar.mark, *bar.ratio.spread))
    style = "reached" if ratio >= bar.mark else "short"
    label = f"{ratio:.2f}" if ratio < 9.995 else f"{ratio:.0f}"
    return [
        _line(equal, y - _ROW_HEIGHT / 2, equal, y + _ROW_HEIGHT / 2, "axis"),
        _rectangle(min(equal, end), max(equal, end), y, style),
        _line(low, y, high, y, "spread"),
        _line(mark, y - 8, mark, y + 8, "mark"),
        _text(max(equal, end, mark, high) + 5, y + 4, label, f"head {style}"),
    ]


def _x(column: int, ratio: float) -> float:
    place = math.log(min(max(ratio, _LEAST), _MOST) / _LEAST, _MOST / _LEAST)
    return _LABEL_WIDTH + column * _COLUMN_WIDTH + place * _BAR_WIDTH


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.0f}" x2="{x2:.1f}" y2="{y2:.0f}" class="{style}"/>'


def _rectangle(left: float, right: float, middle: float, style: str) -> str:
    return (
        f'<rect x="{left:.1f}" y="{middle - 6:.0f}" width="{right - left:.1f}" height="12" class="{style}"/>'
    )
