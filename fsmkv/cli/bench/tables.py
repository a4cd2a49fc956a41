"""A report, for people."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fsmkv.cli.bench.figures import (
    Absence,
    Cost,
    Daemon,
    DeviceReport,
    DeviceSpeed,
    Layerwise,
    Ratio,
    Replaying,
    Report,
    Scale,
    Speed,
)
from fsmkv.cli.run import units


def show(report: Report | DeviceReport, console: Console) -> None:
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
        tables, skipped = _host_tables(report), report.skipped
    for table in tables:
        if table.rows:
            console.line()
            console.print(table)
    if absences := [*_absences("Skipped", skipped), *_absences("FAILED", report.failed)]:
        console.out("", *absences, sep="\n")


def _host_tables(report: Report) -> list[Table]:
    return [
        _speeds(report.speed),
        _ratios(report.ratios),
        _layerwise(report.layerwise),
        _scale(report.scale),
        _replay(report.replay),
        _daemon(report.daemon),
    ]


def _device_speeds(speeds: list[DeviceSpeed]) -> Table:
    numbers = ["GB/s", "fsmkv", "CUDA", "ratio", "goal"]
    table = _table("Against one contiguous copy", ["route", "", "timing"], numbers)
    for each in speeds:
        times = map(_duration, (each.median_seconds, each.baseline_seconds))
        goal = "" if each.met is None else _goal(f"{each.goal}", each.met)
        table.add_row(
            each.route,
            each.workload,
            each.timing,
            f"{each.gb_per_second:.1f}",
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
        table.add_row(speed.workload, speed.contender, f"{speed.gb_per_second:.2f}", *times)
    return table


def _ratios(ratios: list[Ratio]) -> Table:
    table = _table("Times as fast as each peer", ["workload", "contender", "against"], ["ratio", "goal"])
    for ratio in ratios:
        goal = "" if ratio.met is None else _goal(f"{ratio.goal}", ratio.met)
        table.add_row(ratio.workload, ratio.contender, ratio.against, f"{ratio.ratio:.2f}", goal)
    return table


def _layerwise(results: list[Layerwise]) -> Table:
    table = _table("Left after the last layer", ["contender"], ["compute", "serial", "left", "share", "goal"])
    for each in results:
        times = map(_duration, (each.compute_seconds, each.serial_seconds, each.left_seconds))
        table.add_row(each.contender, *times, f"{each.share:.1%}", _goal(f"{each.goal:.0%}", each.met))
    return table


def _scale(results: list[Scale]) -> Table:
    def cells(cost: Cost) -> list[str]:
        return [
            f"{cost.links:,}",
            f"{cost.operations:,}",
            *map(_duration, (cost.wall_seconds, cost.cpu_seconds)),
        ]

    table = _table("Cost of an operation", ["contender"], ["links", "open", "wall", "CPU", "growth", "goal"])
    for each in results:
        table.add_row(each.contender, *cells(each.small))
        table.add_row("", *cells(each.large), f"{each.growth:.2f}", _goal(f"{each.goal}", each.met))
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
        *columns, title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, show_edge=False
    )


def _goal(goal: str, met: bool) -> str:
    return f"{goal} [green]met[/]" if met else f"{goal} [red]missed[/]"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
