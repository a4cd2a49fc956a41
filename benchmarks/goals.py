"""The goals that the project has set itself, and how a report stands against them."""

from collections.abc import Iterator

import attrs
import numpy as np
from msgspec import Struct
from rich.table import Table

from fsmkv.cli.bench.chart import Bar, Bars
from fsmkv.cli.bench.contenders import family_of
from fsmkv.cli.bench.gpu import DeviceReport
from fsmkv.cli.bench.report import AnyReport, format_ratio, format_spread, new_table
from fsmkv.cli.bench.runner import Report, kind_of
from fsmkv.cli.bench.scheduler import Timings
from fsmkv.cli.bench.trials import Spread, median_and_spread

# How many times as fast fsmkv is to be: by contender and kind of rival, then by workload.
_CHARTED = {
    ("fsmkv-shm", "memcpy"): {"A": 1.0, "B": 1.0, "D": 1.0},
    ("fsmkv-shm", "ucx"): {"A": 1.0, "B": 1.0, "D": 1.0},
    ("fsmkv-shm", "nixl"): {"A": 2.0, "B": 5.0, "D": 20.0, "C": 1.0},
    ("fsmkv-shm", "nixl-packed"): {"A": 1.0, "B": 1.0, "D": 1.0, "C": 1.0},
    ("fsmkv-registered", "ucx"): {"A": 0.9, "B": 0.9, "D": 0.9},
    ("fsmkv-registered", "nixl"): {"A": 1.5, "B": 1.5, "D": 1.5},
    ("fsmkv-registered", "nixl-packed"): {"A": 1.0, "B": 1.0, "D": 1.0},
    ("fsmkv-tcp", "sockets"): {"A": 0.9, "B": 0.9, "D": 0.9},
    ("fsmkv-tcp", "nixl"): {"A": 1.5, "B": 1.5, "D": 1.5, "C": 1.0},
    ("fsmkv-tcp", "nixl-packed"): {"A": 1.0, "B": 1.0, "D": 1.0, "C": 1.0},
    ("fsmkv-tcp", "mooncake"): {"A": 4.0, "B": 4.0, "D": 4.0, "C": 2.0},
}
_SPEED = _CHARTED | {
    ("fsmkv-shm", "memcpy"): _CHARTED["fsmkv-shm", "memcpy"] | {"dealt": 0.7},
    ("fsmkv-tcp", "iperf3"): {"delay": 0.8},
    ("fsmkv-recorded", "fsmkv"): {"B": 0.953},  # Under 5% more time.
    ("fsmkv-ucx", "ucxx"): {"B": 0.9, "D": 0.9},
    ("fsmkv-nixl", "nixl"): {"A": 0.95, "B": 2.0, "D": 11.0, "C": 0.7},
    ("fsmkv-mpi", "mpi"): {"B": 0.9, "D": 0.9},
}
_TITLES = {
    "fsmkv-shm": "shm, allocated",
    "fsmkv-registered": "shm, registered",
    "fsmkv-tcp": "tcp",
    "memcpy": "memcpy",
    "ucx": "UCX from C",
    "nixl": "NIXL",
    "nixl-packed": "NIXL, packed",
    "sockets": "a C socket loop",
    "mooncake": "Mooncake",
}

# The least share of a contiguous copy's speed on a GPU: by route, then by workload.
_ON_A_DEVICE = {"A": 0.8, "B": 0.8, "D": 0.5}
_ACROSS_THE_BUS = dict.fromkeys("ABD", 0.9)
_GPU = {"ipc": _ON_A_DEVICE, "copy": _ON_A_DEVICE, "to-device": _ACROSS_THE_BUS, "to-host": _ACROSS_THE_BUS}


@attrs.frozen
class TimingGoal:
    """Of the times so named, fsmkv's `own`, minus its `less`, is at most `bound` times its `against`.

    With `ahead_of`, `against` is that rival's, and must be at least `bound` times fsmkv's.
    """

    workload: str
    what: str
    own: str
    against: str
    bound: float
    less: str | None = None
    ahead_of: str | None = None


TIMING_GOALS = (
    TimingGoal("calls", "offer, to NIXL's submit", "offer", "submit", 400, ahead_of="nixl"),
    TimingGoal("calls", "pull, to NIXL's submit", "pull", "submit", 400, ahead_of="nixl"),
    TimingGoal("flight", "C in flight, to NIXL's", "transfer", "transfer", 2, ahead_of="nixl"),
    TimingGoal("server", "idle, to NIXL's", "idle", "idle", 1.5, ahead_of="nixl"),
    TimingGoal("server", "busy source, to NIXL's", "busy source", "busy source", 1.5, ahead_of="nixl"),
    TimingGoal("server", "cold, to NIXL's", "cold", "cold", 1, ahead_of="nixl"),
    TimingGoal("server", "busy source, to idle", "busy source", "idle", 1.5),
    TimingGoal("gil", "GIL intervals added", "Python", "switch interval", 6, less="C"),
    TimingGoal("tail", "C's p99 beside A", "streaming", "quiet", 10),
    TimingGoal("idle", "idle, % of a core", "processor", "1% of the wait", 0.1),
)


_MOST_GROWTH = 1.2  # In the cost of an operation, at ten times the load.


class Result(Struct, frozen=True, kw_only=True):
    """A ratio of the run, beside its goal."""

    workload: str
    contender: str
    what: str
    ratio: float
    spread: Spread | None
    goal: float
    is_a_floor: bool
    met: bool


def judge(report: AnyReport) -> list[Result]:
    """A goal is left out unless the run measured both of the things that it compares."""
    if isinstance(report, DeviceReport):
        return [
            _result(each.workload, each.contender, each.timing, each.ratio, goal, is_a_floor=True)
            for each in report.speed
            if each.timing != "step" and (goal := _GPU.get(each.contender, {}).get(each.workload))
        ]
    return [*_judge_speeds(report), *judge_timings(report.timings), *_judge_others(report)]


def _judge_speeds(report: Report) -> Iterator[Result]:
    for each in report.ratios:
        if goal := _SPEED.get((each.contender, kind_of(each.against)), {}).get(each.workload):
            what = f"against {each.against}"
            yield _result(each.workload, each.contender, what, each.ratio, goal, each.spread, is_a_floor=True)


def judge_timings(timings: list[Timings]) -> Iterator[Result]:
    by_entry = {(each.workload, each.medium, family_of(each.contender)): each for each in timings}
    for goal in TIMING_GOALS:
        for (workload, medium, family), ours in by_entry.items():
            other = by_entry.get((workload, medium, goal.ahead_of or family))
            if (workload, family) == (goal.workload, "fsmkv") and other:
                yield _judge_timing(goal, ours, other)


def _judge_timing(goal: TimingGoal, ours: Timings, other: Timings) -> Result:
    own, against = np.array(ours.times[goal.own].round_seconds), other.times[goal.against].round_seconds
    if goal.less:
        own -= ours.times[goal.less].round_seconds
    is_a_floor = goal.ahead_of is not None
    ratio, spread = median_and_spread(against / own if is_a_floor else own / against)
    return _result(goal.workload, ours.contender, goal.what, ratio, goal.bound, spread, is_a_floor)


def _judge_others(report: Report) -> Iterator[Result]:
    for each in report.scaling:
        workload = "scale" if each.quantity == "time" else "memory"
        for it in each.growths:
            what = f"{it.call}, 10 times the {it.dimension}"
            yield _result(workload, each.contender, what, it.ratio, _MOST_GROWTH, it.spread)
    for layerwise in report.layerwise:
        yield _result("layerwise", layerwise.contender, "share left", layerwise.share, 0.1)
    for replay in report.replay:
        yield _result("replay", replay.contender, "to the time of recording", replay.ratio, 1.0)
    for daemon in report.daemon:
        for what, multiple, goal in (
            ("registration, in heartbeats", daemon.registration, 2),
            ("a plain worker's", daemon.plain_registration, 2),
            ("lock, to flock", daemon.lock, 30),
            ("recovery, in timeouts", daemon.recovery, 2),
            ("idle, share of a core", daemon.idle, 0.02),
        ):
            yield _result("daemon", "fsmkv-shm", what, multiple.ratio, goal)


def _result(
    workload: str,
    contender: str,
    what: str,
    ratio: float,
    goal: float,
    spread: Spread | None = None,
    is_a_floor: bool = False,
) -> Result:
    met = ratio >= goal if is_a_floor else ratio <= goal
    return Result(
        workload=workload,
        contender=contender,
        what=what,
        ratio=ratio,
        spread=spread,
        goal=goal,
        is_a_floor=is_a_floor,
        met=met,
    )


def table(results: list[Result]) -> Table:
    goals = new_table("Goals", ["workload", "contender", "what"], ["ratio", "spread", "goal"])
    for each in results:
        spread = format_spread(each.spread) if each.spread else ""
        verdict = "[green]met[/]" if each.met else "[red]missed[/]"
        goal = f"{'>=' if each.is_a_floor else '<='} {each.goal:g} {verdict}"
        goals.add_row(each.workload, each.contender, each.what, format_ratio(each.ratio), spread, goal)
    return goals


def bars(report: Report) -> Bars:
    """The chart's rows: the main goals, with each as its bar's mark."""
    found = {(each.contender, kind_of(each.against), each.workload): each for each in report.ratios}
    rows = {
        (_TITLES[contender], _TITLES[kind]): {
            name: Bar(ratio, goal)
            for name, goal in goals.items()
            if (ratio := found.get((contender, kind, name)))
        }
        for (contender, kind), goals in _CHARTED.items()
    }
    return {titles: row for titles, row in rows.items() if row}
