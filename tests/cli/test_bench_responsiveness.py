"""The benchmark's measurements of what a scheduler feels, at a small size. None of these asserts a speed."""

import attrs
import pytest

from fsmkv.cli.bench.contenders import CONTENDERS, FSMKV_SHM, FSMKV_TCP, FSMKV_TCP_FAR_OFF, IPERF
from fsmkv.cli.bench.reporting import figures, ratios
from fsmkv.cli.bench.running.heat import Findings, Heat
from fsmkv.cli.bench.trials import long_link
from fsmkv.cli.bench.trials.delay import DelayTrial, IperfTrial
from fsmkv.cli.bench.trials.responsiveness import goals
from fsmkv.cli.bench.trials.responsiveness.blocks import BlocksTrial
from fsmkv.cli.bench.trials.responsiveness.calls import CallsTrial, SubmitTrial
from fsmkv.cli.bench.trials.responsiveness.flight import FlightTrial
from fsmkv.cli.bench.trials.responsiveness.gil import GilTrial
from fsmkv.cli.bench.trials.responsiveness.idle import IdleTrial
from fsmkv.cli.bench.trials.responsiveness.scale import Load, ScaleTrial
from fsmkv.cli.bench.trials.responsiveness.tail import TailTrial
from fsmkv.cli.bench.workloads import KIB, MIB, Workload

SMALL = Workload(name="small", layers=2, blocks=20, piece_bytes=4 * KIB, pool_bytes=MIB, transfers_per_turn=2)
(NIXL,) = [each for each in CONTENDERS if each.name == "nixl-shm"]


def run(*trials):
    findings = Findings()
    Heat("small", list(trials), rounds=1).without_unavailable(findings).run(findings)
    assert findings.failed == []
    return findings


def figures_of(*trials):
    if (findings := run(*trials)).skipped:
        pytest.skip(findings.skipped[0].reason)
    return findings.figures


@pytest.mark.parametrize(
    ("trials", "counts"),
    [
        ([CallsTrial(FSMKV_SHM, SMALL), SubmitTrial(NIXL, SMALL)], {"offer": 2, "pull": 2}),
        ([FlightTrial(FSMKV_SHM, SMALL), FlightTrial(NIXL, SMALL)], {"transfer": 1}),
        ([GilTrial(FSMKV_SHM, SMALL)], {"Python": 2, "C": 2, "switch interval": 1}),
        ([TailTrial(FSMKV_TCP, SMALL, attrs.evolve(SMALL, name="stream"))], {"streaming": 1, "quiet": 1}),
        ([BlocksTrial(FSMKV_SHM, SMALL)], {"few": 1, "many": 1}),
        (
            [ScaleTrial(FSMKV_TCP, small=Load(links=2, operations=9), large=Load(links=5, operations=22))],
            {"base": 1, "more links": 1, "more of both": 1},
        ),
        ([IdleTrial(FSMKV_SHM, SMALL, seconds=0.01)], {"processor": 1, "1% of the wait": 1}),
    ],
    ids=lambda value: value[0].name if isinstance(value, list) else "",
)
def test_each_trial_takes_the_times_that_its_goals_need(trials, counts):
    timings = figures_of(*trials)
    assert {what: timing.count for what, timing in timings[0].times.items()} == counts
    wanted = [goal.what for goal in goals.GOALS if goal.workload == trials[0].name]
    assert [each.what for each in goals.judge(timings)] == wanted != []


def test_goals_are_judged_the_right_way_round():
    def timings(workload, contender, **seconds):
        times = {
            what.replace("_", " "): figures.Timing(
                count=2, percentile=50, seconds=each, round_seconds=[each] * 2
            )
            for what, each in seconds.items()
        }
        return figures.Timings(workload=workload, contender=contender, medium=contender[-3:], times=times)

    judged = goals.judge(
        [
            timings("calls", "fsmkv-shm", offer=1, pull=4),
            timings("calls", "nixl-shm", submit=800),
            timings("flight", "fsmkv-tcp", transfer=1),
            timings("flight", "nixl-shm", transfer=1),  # On another medium, so no peer.
            timings("gil", "fsmkv-shm", Python=50, C=20, switch_interval=5),
            timings("tail", "fsmkv-tcp", streaming=22, quiet=2),
        ]
    )
    assert [(each.workload, each.ratio, each.spread, each.met) for each in judged] == [
        ("calls", 800, (800, 800), True),
        ("calls", 200, (200, 200), False),
        ("gil", 6, (6, 6), True),
        ("tail", 11, (11, 11), False),
    ]


def test_a_load_beyond_the_limit_on_open_files_is_skipped():
    (skip,) = run(ScaleTrial(FSMKV_SHM, large=Load(links=10**9, operations=10**9))).skipped
    assert "open files" in skip.reason


def test_fsmkv_and_iperf3_cross_a_link_that_is_really_delayed():
    speeds = figures_of(DelayTrial(FSMKV_TCP_FAR_OFF, SMALL), IperfTrial(IPERF[0], SMALL, warm_up_seconds=0))
    assert speeds[0].min_seconds >= long_link.ROUND_TRIP_SECONDS
    assert [each.against for each in ratios.compare(speeds)] == ["iperf3-1"]
