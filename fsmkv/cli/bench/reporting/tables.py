"""A report, for people."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fsmkv.cli import units
from fsmkv.cli.bench import workloads
from fsmkv.cli.bench.contenders import family_of
from fsmkv.cli.bench.reporting import chart, ratios
from fsmkv.cli.bench.reporting.figures import (
    Absence,
    Daemon,
    DeviceReport,
    DeviceSpeed,
    Layerwise,
    Ratio,
    Replaying,
    Report,
    Speed,
    Spread,
    TimingGoal,
    Timings,
)

_QUIET_CORES = 0.2


def show(report: Report | DeviceReport, console: Console, *, markdown: bool = False) -> None:
    machine = report.machine
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    console.out(
        f"{machine.processor}, {machine.cores} cores, Linux {machine.kernel}, Python {machine.python}"
    )
    if isinstance(report, DeviceReport):
        console.out(f"{report.gpu}, {versions}")
        tables, skipped = [_device_speeds(report.speed)], []
    else:
        console.out(versions)
        tables, skipped = _host_tables(report, markdown), report.skipped
    for table in tables:
        if table.rows:
            console.line()
            if markdown:
                console.out(_in_markdown(table))
            else:
                console.print(table)
    if isinstance(report, Report) and not markdown:
        for line in chart.as_text(report):
            console.print(line)
    if isinstance(report, Report) and report.other_work > _QUIET_CORES:
        console.out(
            f"\nOther processes kept {report.other_work:.1f} cores busy, so do not trust these figures."
        )
    if absences := [*_absences("Skipped", skipped), *_absences("FAILED", report.failed)]:
        console.out("", *absences, sep="\n")


def _in_markdown(table: Table) -> str:
    title, table.title = table.title, None
    table.box, table.show_edge, table.pad_edge, table.collapse_padding = box.MARKDOWN, True, True, False
    unwrapped = Console(width=1000, color_system=None)
    with unwrapped.capture() as rows:
        unwrapped.print(table)
    return f"{title}:\n\n{rows.get().strip()}"


def _host_tables(report: Report, by_columns: bool) -> list[Table]:
    """A page has room for a column to each workload, and a terminal has not."""
    return [
        *(_in_columns(report) if by_columns else [_speeds(report.speed), _ratios(report.ratios)]),
        _timings(report.timings),
        _timing_goals(report.timing_goals),
        _layerwise(report.layerwise),
        _replay(report.replay),
        _daemon(report.daemon),
    ]


def _in_columns(report: Report) -> Iterator[Table]:
    for names in list(chart.COLUMNS), list(workloads.SWEEP), ["delay"]:
        speeds: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for speed in report.speed:
            figure = (
                _duration(speed.median_seconds)
                if speed.workload == "C"
                else f"{speed.bytes_per_second / 1e9:.2f}"
            )
            speeds[(speed.contender,)][speed.workload] = figure
        yield _grid("GB/s, or the time of a transfer", ["contender"], names, speeds)

        compared: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        for each in report.ratios:
            goal = "" if each.met is None else f"; {_goal(f'{each.goal:g}', each.met)}"
            figure = f"{_number(each.ratio)} ({_range(each.spread)}){goal}"
            compared[each.contender, ratios.kind_of(each.against)][each.workload] = figure
        yield _grid("Times as fast (spread); goal", ["contender", "against"], names, compared)

    lost = [each for each in report.ratios if each.ratio < 1 and family_of(each.against) != "fsmkv"]
    yield _ratios(lost, "Where a peer wins")


def _grid(
    title: str, labels: list[str], names: list[str], rows: dict[tuple[str, ...], dict[str, str]]
) -> Table:
    names = [name for name in names if any(name in row for row in rows.values())]
    table = _table(title, labels, names)
    for label, row in rows.items():
        if any(name in row for name in names):
            table.add_row(*label, *(row.get(name, "") for name in names))
    return table


def _device_speeds(speeds: list[DeviceSpeed]) -> Table:
    numbers = ["GB/s", "fsmkv", "CUDA", "ratio", "goal"]
    table = _table("Against one contiguous copy", ["route", "", "timing"], numbers)
    for each in speeds:
        times = map(_duration, (each.median_seconds, each.baseline_seconds))
        goal = "" if each.met is None else _goal(f"{each.goal}", each.met)
        table.add_row(
            each.contender,
            each.workload,
            each.timing,
            f"{each.bytes_per_second / 1e9:.1f}",
            *times,
            f"{each.ratio:.2f}",
            goal,
        )
    return table


def _speeds(speeds: list[Speed]) -> Table:
    table = _table(
        "From the call to its outcome", ["workload", "contender"], ["GB/s", "median", "min", "p99"]
    )
    for speed in speeds:
        times = map(_duration, (speed.median_seconds, speed.min_seconds, speed.p99_seconds))
        table.add_row(speed.workload, speed.contender, f"{speed.bytes_per_second / 1e9:.2f}", *times)
    return table


def _ratios(results: list[Ratio], title: str = "Times as fast as each peer") -> Table:
    table = _table(title, ["workload", "contender", "against"], ["ratio", "spread", "goal"])
    for ratio in results:
        goal = "" if ratio.met is None else _goal(f"{ratio.goal}", ratio.met)
        table.add_row(
            ratio.workload,
            ratio.contender,
            ratio.against,
            _number(ratio.ratio),
            _range(ratio.spread),
            goal,
        )
    return table


def _layerwise(results: list[Layerwise]) -> Table:
    table = _table("Left after the last layer", ["contender"], ["compute", "serial", "left", "share", "goal"])
    for each in results:
        times = map(_duration, (each.compute_seconds, each.serial_seconds, each.left_seconds))
        table.add_row(each.contender, *times, f"{each.share:.1%}", _goal(f"{each.goal:.0%}", each.met))
    return table


def _timings(results: list[Timings]) -> Table:
    table = _table("Times that a scheduler feels", ["workload", "contender", "what"], ["samples", "time"])
    for each in results:
        for what, timing in each.times.items():
            label = what if timing.percentile == 50 else f"{what}, p{timing.percentile}"
            table.add_row(
                each.workload, each.contender, label, f"{timing.count:,}", _duration(timing.seconds)
            )
    return table


def _timing_goals(results: list[TimingGoal]) -> Table:
    table = _table("Goals for those times", ["what", "contender"], ["ratio", "spread", "goal"])
    for each in results:
        goal = _goal(f"{'>=' if each.goal_is_a_floor else '<='} {each.goal:g}", each.met)
        table.add_row(each.what, each.contender, _number(each.ratio), _range(each.spread), goal)
    return table


def _replay(results: list[Replaying]) -> Table:
    numbers = ["transfers", "traces", "memory", "recorded", "both", "one", "ratio", "goal"]
    table = _table("Replay of small transfers at full load", [], numbers)
    for each in results:
        sizes = map(units.size, (each.trace_bytes, each.peak_memory_bytes))
        durations = each.recording_seconds, each.joined_seconds, each.replay_seconds
        times = (f"{seconds:.2f} s" for seconds in durations)
        goal = _goal(f"{each.goal}", each.met)
        table.add_row(f"{each.transfers:,}", *sizes, *times, f"{each.ratio:.2f}", goal)
    return table


def _daemon(results: list[Daemon]) -> Table:
    table = _table("Taking turns under the daemon", ["what", "against"], ["median", "ratio", "goal"])
    for each in results:
        for what, against, figure in (
            ("registration", "a heartbeat period", each.registration),
            ("a plain worker's", "a heartbeat period", each.plain_registration),
            ("lock and release", f"flock's {each.lock.unit_seconds * 1e6:.1f} us", each.lock),
            ("a killed holder's lock", "the timeout", each.recovery),
            ("processor time, idle", "a second", each.idle),
        ):
            goal = _goal(f"{figure.goal:g}", figure.met)
            table.add_row(what, against, _duration(figure.seconds), f"{figure.ratio:.3g}", goal)
    return table


def _absences(heading: str, absences: list[Absence]) -> Iterator[str]:
    workloads = defaultdict(list)
    for absence in absences:
        workloads[absence.contender, absence.reason].append(absence.workload)
    for (contender, reason), names in workloads.items():
        yield f"{heading} {contender} on {', '.join(names)}: {reason}"


def _table(title: str, labels: Sequence[str], numbers: Sequence[str]) -> Table:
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


def _goal(goal: str, met: bool) -> str:
    return f"{goal} [green]met[/]" if met else f"{goal} [red]missed[/]"


def _number(ratio: float) -> str:
    return f"{ratio:.{2 if abs(ratio) < 10 else 1 if abs(ratio) < 100 else 0}f}"


def _range(spread: Spread) -> str:
    return ("-" if min(spread) >= 0 else " to ").join(map(_number, spread))


def _duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{seconds * 1e6:.2f} us"
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
