"""The goals for what a scheduler feels, each a ratio of two of the run's times."""

from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.cli.bench.contenders import family_of
from fsmkv.cli.bench.reporting.figures import Timing, TimingGoal, Timings
from fsmkv.cli.bench.reporting.ratios import spread_of


@attrs.frozen
class Goal:
    """Of the times so named, fsmkv's `own`, minus its `less`, is at most `bound` times its `against`.

    With `ahead_of`, `against` is that peer's, and must be at least `bound` times fsmkv's.
    """

    workload: str
    what: str
    own: str
    against: str
    bound: float
    less: str | None = None
    ahead_of: str | None = None


GOALS = (
    Goal("calls", "offer, to NIXL's submit", "offer", "submit", 400, ahead_of="nixl"),
    Goal("calls", "pull, to NIXL's submit", "pull", "submit", 400, ahead_of="nixl"),
    Goal("flight", "C in flight, to NIXL's", "transfer", "transfer", 2, ahead_of="nixl"),
    Goal("gil", "GIL intervals added", "Python", "switch interval", 6, less="C"),
    Goal("tail", "C's p99 beside A", "streaming", "quiet", 10),
    Goal("blocks", "10 times the blocks", "many", "few", 1.2),
    Goal("scale", "10 times the links", "more links", "base", 1.2),
    Goal("scale", "10 times the open pulls", "more of both", "more links", 1.2),
    Goal("idle", "idle, % of a core", "processor", "1% of the wait", 0.1),
)


def judge(timings: list[Timings]) -> Iterator[TimingGoal]:
    """A goal is left out unless both of its times were taken."""
    by_entry = {(each.workload, each.medium, family_of(each.contender)): each for each in timings}
    for goal in GOALS:
        for (workload, medium, family), ours in by_entry.items():
            other = by_entry.get((workload, medium, goal.ahead_of or family))
            if (workload, family) == (goal.workload, "fsmkv") and other:
                yield _judge(goal, ours, other)


def _judge(goal: Goal, ours: Timings, other: Timings) -> TimingGoal:
    own, against = (
        _overall_then_by_round(ours.times[goal.own]),
        _overall_then_by_round(other.times[goal.against]),
    )
    if goal.less:
        own -= _overall_then_by_round(ours.times[goal.less])
    ratio, *by_round = (against / own if goal.ahead_of else own / against).tolist()
    return TimingGoal(
        workload=goal.workload,
        contender=ours.contender,
        what=goal.what,
        seconds=float(own[0]),
        against_seconds=float(against[0]),
        ratio=ratio,
        spread=spread_of(by_round),
        goal=goal.bound,
        goal_is_a_floor=goal.ahead_of is not None,
        met=ratio >= goal.bound if goal.ahead_of else ratio <= goal.bound,
    )


def _overall_then_by_round(timing: Timing) -> NDArray[np.float64]:
    return np.array([timing.seconds, *timing.round_seconds])
