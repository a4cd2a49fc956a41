"""The table of goals as bars on a logarithmic scale, which start where fsmkv and the peer are equal."""

import math
import os
from collections.abc import Iterator
from html import escape
from pathlib import Path

from rich.text import Text

from fsmkv.cli.bench.errors import UnusableError
from fsmkv.cli.bench.reporting import ratios
from fsmkv.cli.bench.reporting.figures import Ratio, Report

COLUMNS = {"A": "32 KiB pieces", "B": "4 KiB pieces", "D": "512 B pieces", "C": "latency"}

_LEAST, _MOST = 1 / 4, 64  # A bar stops at these, and its label does not.
_CELLS = 32
_WIDTH, _LABEL_WIDTH, _COLUMN_WIDTH, _BAR_WIDTH = 840, 200, 160, 132
_ROW_HEIGHT, _TOP = 22, 74
# Each of these colours can be read on white and on near black.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #767d86 }
line { stroke: #767d86 }
.head { font-weight: 600 }
.small { font-size: 11px }
.met { fill: #3b8eda }
.missed { fill: #dd7a1f }
rect { opacity: .65 }
.axis { opacity: .45 }
.goal { stroke-width: 2 }
"""


def require_place(path: Path, *, on_a_gpu: bool) -> None:
    """Refuse before the run, and not minutes later."""
    if on_a_gpu:
        raise UnusableError("there is no chart of a run on a GPU")
    is_new = path.parent.is_dir() and not path.exists()
    if path.is_dir() or not os.access(path.parent if is_new else path, os.W_OK):
        raise UnusableError(f"the chart cannot be written to {str(path)!r}")


def _rows_of(report: Report) -> dict[tuple[str, str], dict[str, Ratio]]:
    """By contender and peer, then by workload: the ratios that have a goal in the main table."""
    found = {(each.contender, ratios.kind_of(each.against), each.workload): each for each in report.ratios}
    rows = {
        (contender, kind): {
            name: found[contender, kind, name] for name in goals if (contender, kind, name) in found
        }
        for (contender, kind), goals in ratios.MAIN_GOALS.items()
    }
    return {
        (ratios.TITLES[contender], ratios.TITLES[kind]): row for (contender, kind), row in rows.items() if row
    }


def as_text(report: Report) -> Iterator[Text]:
    if not (rows := _rows_of(report)):
        return
    yield Text("\nTimes as fast, on a logarithmic scale from equal (:), with each goal (|)", "bold")
    for (contender, peer), row in rows.items():
        yield Text(f" {contender}, against {peer}")
        for name, each in row.items():
            equal, end, goal = (round(_place(value) * _CELLS) for value in (1, each.ratio, each.goal or 1))
            cells = ["=" if min(equal, end) <= cell <= max(equal, end) else " " for cell in range(_CELLS + 1)]
            cells[equal], cells[goal] = ":", "|"
            verdict, colour = ("met", "green") if each.met else ("missed", "red")
            yield Text.assemble(
                f"   {name} ", ("".join(cells), colour), f" {each.ratio:6.2f} ", (verdict, colour)
            )


def as_svg(report: Report) -> str:
    machine = f"{report.machine.processor}, {report.machine.cores} cores"
    parts = [_text(0, 16, "How many times as fast fsmkv is", "head")]
    for column, (name, meaning) in enumerate(COLUMNS.items()):
        parts.append(_text(_x(column, 1), _TOP - 28, f"{name}: {meaning}", "head"))

    y, group = _TOP - _ROW_HEIGHT - 8, None
    for (contender, peer), row in _rows_of(report).items():
        if contender != group:
            y, group = y + _ROW_HEIGHT + 8, contender
            parts.append(_text(0, y, contender, "head"))
        y += _ROW_HEIGHT
        parts.append(_text(12, y, f"against {peer}"))
        for column, name in enumerate(COLUMNS):
            if name in row:
                parts += _bar(row[name], column, y - 4)

    y += _ROW_HEIGHT + 14
    for x, verdict in (0, "met"), (80, "missed"):
        parts += [_rectangle(x, x + 12, y - 4, verdict), _text(x + 17, y, f"goal {verdict}", "small")]
    key = f"Upright mark: the goal. Thin line: the spread. Logarithmic scale, from equal speed. {machine}."
    parts.append(_text(180, y, key, "small"))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 8}" width="{_WIDTH}">'
    return "\n".join([opening, f"<style>{_STYLE}</style>", *parts, "</svg>\n"])


def _bar(ratio: Ratio, column: int, y: int) -> list[str]:
    equal, end, goal, low, high = (
        _x(column, value) for value in (1, ratio.ratio, ratio.goal or 1, *ratio.spread)
    )
    verdict = "met" if ratio.met else "missed"
    label = f"{ratio.ratio:.2f}" if ratio.ratio < 9.995 else f"{ratio.ratio:.0f}"
    return [
        _line(equal, y - _ROW_HEIGHT / 2, equal, y + _ROW_HEIGHT / 2, "axis"),
        _rectangle(min(equal, end), max(equal, end), y, verdict),
        _line(low, y, high, y, "spread"),
        _line(goal, y - 8, goal, y + 8, "goal"),
        _text(max(equal, end, goal, high) + 5, y + 4, label, f"head {verdict}"),
    ]


def _place(ratio: float) -> float:
    """From 0 to 1."""
    return math.log(min(max(ratio, _LEAST), _MOST) / _LEAST, _MOST / _LEAST)


def _x(column: int, ratio: float) -> float:
    return _LABEL_WIDTH + column * _COLUMN_WIDTH + _place(ratio) * _BAR_WIDTH


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.0f}" x2="{x2:.1f}" y2="{y2:.0f}" class="{style}"/>'


def _rectangle(left: float, right: float, middle: float, style: str) -> str:
    return (
        f'<rect x="{left:.1f}" y="{middle - 6:.0f}" width="{right - left:.1f}" height="12" class="{style}"/>'
    )
