"""A report as JSON, and as tables for a terminal or a page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fsmkv.cli import output
from fsmkv.cli.bench.contenders import family_of
from fsmkv.cli.bench.gpu import DeviceGoal, DeviceReport, DeviceSpeed
from fsmkv.cli.bench.runner import Absence, Machine, Ratio, Report, kind_of
from fsmkv.cli.bench.scale import Scaling
from fsmkv.cli.bench.scheduler import Timings
from fsmkv.cli.bench.trials import Daemon, Layerwise, Replaying, Speed, Spread
from fsmkv.cli.bench.workloads import SWEEP
from fsmkv.errors import Error

AnyReport = Report | DeviceReport
_Grid = dict[tuple[str, ...], dict[str, str]]  # By the labels of a row, then by column.

_QUIET_CORES = 0.2
MAIN_WORKLOADS = "A", "B", "D", "C"  # From large pieces to small, and then latency.


class _PromisedSpeed(msgspec.Struct, frozen=True):
    """From the call to its outcome, one transfer at a time."""

    workload: str
    contender: str
    bytes: int
    median_seconds: float
    bytes_per_second: float


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """What `--json` prints and `--from` reads: a few fields that are promised, and the whole report."""

    ok: bool
    machine: Machine
    versions: dict[str, str]
    speeds: list[_PromisedSpeed]
    skipped: list[Absence]
    failed: list[Absence]
    details: Any
    """The report, whose shape follows the measurements from one release to the next."""


class _Saved(msgspec.Struct):
    details: Report


def document(report: AnyReport) -> Document:
    speeds = (
        report.speed if isinstance(report, Report) else [it for it in report.speed if it.timing == "whole"]
    )
    return Document(
        ok=report.ok,
        machine=report.machine,
        versions=report.versions,
        speeds=msgspec.convert(speeds, list[_PromisedSpeed], from_attributes=True),
        skipped=report.skipped,
        failed=report.failed,
        details=report,
    )


def load(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Saved).details
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise Error(
            f"{str(path)!r} cannot be read as this version's --json report of a run on the CPU: {error}"
        ) from None


def show(report: AnyReport, *more: Table, markdown: bool = False) -> None:
    """Print the report, with any `more` tables after its own."""
    console = Console(highlight=False)
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    console.out(format_machine(report.machine))
    if isinstance(report, DeviceReport):
        console.out(f"{report.gpu}, {versions}")
        tables = [_device_speeds(report.speed), _device_steps(report.speed), _device_goals(report.goals)]
    else:
        console.out(versions)
        tables = _host_tables(report, markdown)
    for table in *tables, *more:
        if table.rows:
            console.line()
            if markdown:
                console.out(in_markdown(table))
            else:
                console.print(table)
    if lines := list(cautions(report)):
        console.out("", *lines, sep="\n")


def cautions(report: AnyReport) -> Iterator[str]:
    if isinstance(report, Report) and report.other_work > _QUIET_CORES:
        yield f"Other processes kept {report.other_work:.1f} cores busy, so do not trust these figures."
    yield from _absences("Skipped", report.skipped)
    yield from _absences("FAILED", report.failed)


def in_markdown(table: Table) -> str:
    columns = [[each.header, *each.cells] for each in table.columns]
    head, *rows = (
        f"| {' | '.join(Text.from_markup(str(cell)).plain for cell in row)} |"
        for row in zip(*columns, strict=True)
    )
    rule = "".join("|--:" if each.justify == "right" else "|---" for each in table.columns)
    return "\n".join([f"{table.title}:", "", head, f"{rule}|", *rows])


def _host_tables(report: Report, by_columns: bool) -> list[Table]:
    """A page has room for a column to each workload, and a terminal has not."""
    return [
        *(_in_columns(report) if by_columns else [_speeds(report.speed), _ratios(report.ratios)]),
        _timings(report.timings),
        scaling_table(report.scaling),
        _layerwise(report.layerwise),
        _replay(report.replay),
        _daemon(report.daemon),
    ]


def _in_columns(report: Report) -> Iterator[Table]:
    others = sorted({each.workload for each in report.speed} - {*MAIN_WORKLOADS, *SWEEP})
    for workloads in MAIN_WORKLOADS, list(SWEEP), others:
        yield speed_grid(report.speed, workloads)
        yield ratio_grid(report.ratios, workloads)
    lost = [each for each in report.ratios if each.ratio < 1 and family_of(each.against) != "fsmkv"]
    yield _ratios(lost, "Where fsmkv is slower")


def speed_grid(speeds: list[Speed], workloads: Sequence[str]) -> Table:
    rows: _Grid = defaultdict(dict)
    for each in speeds:
        rate = f"{each.bytes_per_second / 1e9:.2f}"
        figure = format_duration(each.median_seconds) if each.workload == "C" else rate
        rows[(f"`{each.contender}`",)][each.workload] = figure
    return _grid("GB/s, or the time of a transfer", ["contender"], workloads, rows)


def ratio_grid(ratios: list[Ratio], workloads: Sequence[str]) -> Table:
    rows: _Grid = defaultdict(dict)
    for each in ratios:
        rows[f"`{each.contender}`", kind_of(each.against)][each.workload] = format_lead(
            each.ratio, each.spread
        )
    return _grid("How many times as fast fsmkv is", ["contender", "against"], workloads, rows)


def scaling_table(results: list[Scaling]) -> Table:
    rows: _Grid = defaultdict(dict)
    columns = []
    for each in results:
        columns.append(column := f"{each.contender.removeprefix('fsmkv-')}, {each.quantity}")
        written = format_duration if each.quantity == "time" else output.size
        for it in each.growths:
            figure = f"{written(it.cost)}, then {format_with_spread(it.ratio, it.spread)}"
            rows[f"{it.usual:,} {it.dimension}", it.call][column] = figure
    title = "The cost of an operation, or of each of its blocks or named caches; then its ratio at ten times"
    return _grid(title, ["from", "call"], columns, rows)


def _grid(title: str, labels: list[str], names: Sequence[str], rows: _Grid) -> Table:
    names = [name for name in names if any(name in row for row in rows.values())]
    table = new_table(title, labels, names)
    for label, row in rows.items():
        if any(name in row for name in names):
            table.add_row(*label, *(row.get(name, "") for name in names))
    return table


def _device_speeds(speeds: list[DeviceSpeed]) -> Table:
    numbers = ["GB/s", "fsmkv", "CUDA", "ratio"]
    table = new_table("Against one contiguous copy", ["route", "", "timing"], numbers)
    for each in speeds:
        if each.timing == "step":
            continue
        times = map(format_duration, (each.median_seconds, each.baseline_seconds))
        table.add_row(
            each.contender,
            each.workload,
            each.timing,
            f"{each.bytes_per_second / 1e9:.1f}",
            *times,
            f"{each.ratio:.2f}",
        )
    return table


def _device_steps(speeds: list[DeviceSpeed]) -> Table:
    table = new_table("A model's step", ["route"], ["beside A", "alone"])
    for each in speeds:
        if each.timing == "step":
            table.add_row(
                each.contender, format_duration(each.median_seconds), format_duration(each.baseline_seconds)
            )
    return table


def _device_goals(goals: list[DeviceGoal]) -> Table:
    table = new_table("Goals", ["route", "what"], ["figure", "goal", ""])
    units = {"ratio": (">=", format_ratio), "seconds": ("<=", format_duration), "share": ("<", _share)}
    for each in goals:
        sign, written = units[each.unit]
        verdict = "met" if each.met else "missed"
        table.add_row(
            each.contender, each.what, written(each.figure), f"{sign} {written(each.goal)}", verdict
        )
    return table


def _share(share: float) -> str:
    return f"{share:.1%}"


def _speeds(speeds: list[Speed]) -> Table:
    table = new_table(
        "From the call to its outcome", ["workload", "contender"], ["GB/s", "median", "min", "p99"]
    )
    for speed in speeds:
        times = map(format_duration, (speed.median_seconds, speed.min_seconds, speed.p99_seconds))
        table.add_row(speed.workload, speed.contender, f"{speed.bytes_per_second / 1e9:.2f}", *times)
    return table


def _ratios(results: list[Ratio], title: str = "Times as fast as each other contender") -> Table:
    table = new_table(title, ["workload", "contender", "against"], ["ratio", "spread"])
    for ratio in results:
        table.add_row(
            ratio.workload,
            ratio.contender,
            ratio.against,
            format_ratio(ratio.ratio),
            format_spread(ratio.spread),
        )
    return table


def _timings(results: list[Timings]) -> Table:
    table = new_table("Times that a scheduler feels", ["workload", "contender", "what"], ["samples", "time"])
    for each in results:
        for what, timing in each.times.items():
            label = what if timing.percentile == 50 else f"{what}, p{timing.percentile}"
            table.add_row(
                each.workload, each.contender, label, f"{timing.count:,}", format_duration(timing.seconds)
            )
    return table


def _layerwise(results: list[Layerwise]) -> Table:
    table = new_table("Left after the last layer", ["contender"], ["compute", "serial", "left", "share"])
    for each in results:
        times = map(format_duration, (each.compute_seconds, each.serial_seconds, each.left_seconds))
        table.add_row(each.contender, *times, f"{each.share:.1%}")
    return table


def _replay(results: list[Replaying]) -> Table:
    numbers = ["transfers", "traces", "memory", "recorded", "both", "one", "ratio"]
    table = new_table("Replay of small transfers at full load", [], numbers)
    for each in results:
        sizes = map(output.size, (each.trace_bytes, each.peak_memory_bytes))
        durations = each.recording_seconds, each.joined_seconds, each.replay_seconds
        times = (f"{seconds:.2f} s" for seconds in durations)
        table.add_row(f"{each.transfers:,}", *sizes, *times, f"{each.ratio:.2f}")
    return table


def _daemon(results: list[Daemon]) -> Table:
    table = new_table("Sharing a device under the daemon", ["what", "against"], ["median", "ratio"])
    for each in results:
        for what, against, figure in (
            ("registration", "a heartbeat period", each.registration),
            ("a plain worker's", "a heartbeat period", each.plain_registration),
            ("lock and release", f"flock's {each.lock.unit_seconds * 1e6:.1f} us", each.lock),
            ("a killed holder's lock", "the timeout", each.recovery),
            ("processor time, idle", "a second", each.idle),
        ):
            table.add_row(what, against, format_duration(figure.seconds), f"{figure.ratio:.3g}")
    return table


def _absences(heading: str, absences: list[Absence]) -> Iterator[str]:
    missed = defaultdict(list)
    for absence in absences:
        missed[absence.contender, absence.reason].append(absence.workload)
    for (contender, reason), names in missed.items():
        yield f"{heading} {contender} on {', '.join(names)}: {reason}"


def new_table(title: str, labels: Sequence[str], numbers: Sequence[str]) -> Table:
    columns = [*map(Column, labels), *(Column(name, justify="right") for name in numbers)]
    return Table(
        *columns,
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        show_edge=False,
        collapse_padding=True,
    )


def format_ratio(ratio: float) -> str:
    return f"{ratio:.{2 if abs(ratio) < 10 else 1 if abs(ratio) < 100 else 0}f}"


def format_spread(spread: Spread) -> str:
    return ("-" if min(spread) >= 0 else " to ").join(map(format_ratio, spread))


def format_with_spread(ratio: float, spread: Spread | None, emphasis: str = "") -> str:
    """One round has no spread."""
    figure = f"{emphasis}{format_ratio(ratio)}{emphasis}"
    return f"{figure} ({format_spread(spread)})" if spread and spread[0] < spread[1] else figure


def format_lead(ratio: float, spread: Spread | None) -> str:
    """In Markdown, whose bold marks a win for the rival."""
    return format_with_spread(ratio, spread, "**" if ratio < 1 else "")


def format_machine(machine: Machine) -> str:
    return f"{machine.processor}, {machine.cores} cores, Linux {machine.kernel}, Python {machine.python}"


def format_duration(seconds: float) -> str:
    if seconds >= 0.1:
        return f"{seconds * 1e3:,.0f} ms"
    if seconds < 1e-5:
        return f"{seconds * 1e6:.2f} us"
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
