"""`make bench`: the rivals, their isolation, the delayed link and the goals. No test asserts a speed."""

import json
import os
import re
from functools import partial
from xml.etree import ElementTree

import attrs
import pytest
from typer.testing import CliRunner

from benchmarks import goals, network
from benchmarks.__main__ import app
from benchmarks.nixl import SubmitTrial
from benchmarks.scattered import compile_c
from benchmarks.suite import FSMKV_DELAYED, IPERF, NIXL_SHM, RIVALS, SUITE
from fsmkv.cli.bench.contenders import CONTENDERS, FSMKV_RECORDED, FSMKV_SHM, UnavailableError
from fsmkv.cli.bench.gpu import DeviceReport, DeviceSpeed
from fsmkv.cli.bench.runner import Measurement, Pair, ratios_of, speed_trials
from fsmkv.cli.bench.scheduler import CallsTrial, FlightTrial, Timing, Timings
from fsmkv.cli.bench.trials import Daemon, Replaying, Speed, summarise_speed
from fsmkv.cli.main import app as fsmkv_app
from support.bench import (
    MEMCPY,
    SMALL,
    Witness,
    check_a_quarter_of_the_heads,
    check_whole_blocks,
    figures_of,
    run,
    variant,
)

BY_NAME = {contender.name: contender for contender in (*CONTENDERS, *RIVALS)}

needs_rivals = pytest.mark.needs  # A trial itself says what it lacks, and is then skipped.


def bench(*arguments):
    return CliRunner().invoke(app, arguments)


def test_help_names_every_choice_that_fsmkv_bench_lacks():
    planned = SUITE.plan([], [])
    names = {each.workload for each in planned} | {
        it.contender.name for each in planned for it in each.trials
    }
    assert names == {*SUITE.measurements, *BY_NAME, *(each.name for each in IPERF)}
    helps = bench("--help").stdout + CliRunner().invoke(fsmkv_app, ["bench", "--help"]).stdout
    assert names <= set(re.findall(r"[\w-]+", helps))


def test_a_rival_joins_the_comparison_of_its_medium():
    (comparison,) = SUITE.plan(["2MiB"], ["fsmkv-shm,ucx"])
    assert [trial.contender.name for trial in comparison.trials] == ["fsmkv-shm", "ucx-c"]


@needs_rivals
@pytest.mark.parametrize("rival", RIVALS, ids=lambda rival: rival.name)
def test_every_rival_delivers_the_bytes(rival):
    check_whole_blocks(rival)


@needs_rivals
@pytest.mark.parametrize(
    "name", ["sockets-256k", "nixl-packed-shm", "mooncake-tcp", "nixl-pieces", "mpi-packed", "mpi-datatypes"]
)
def test_a_rival_delivers_a_quarter_of_the_heads_as_in_workload_d(name):
    check_a_quarter_of_the_heads(BY_NAME[name])


@needs_rivals
@pytest.mark.parametrize(
    "trials",
    [
        [CallsTrial(FSMKV_SHM, SMALL), SubmitTrial(NIXL_SHM, SMALL)],
        [FlightTrial(FSMKV_SHM, SMALL), FlightTrial(NIXL_SHM, SMALL)],
    ],
    ids=lambda trials: trials[0].name,
)
def test_nixl_gives_the_times_that_the_goals_against_it_need(trials):
    wanted = [goal.what for goal in goals.TIMING_GOALS if goal.workload == trials[0].name]
    assert [each.what for each in goals.judge_timings(figures_of(*trials))] == wanted != []


@needs_rivals
def test_fsmkv_and_iperf3_cross_a_link_that_is_really_delayed():
    speeds = figures_of(
        network.DelayTrial(FSMKV_DELAYED, SMALL), network.IperfTrial(IPERF[0], SMALL, warm_up_seconds=0)
    )
    assert speeds[0].min_seconds >= network.ROUND_TRIP_SECONDS
    assert [each.against for each in ratios_of(speeds)] == ["iperf3-1"]


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "needs a C compiler"), ("false", "not compile")]
)
def test_a_rival_in_c_is_skipped_without_a_compiler(monkeypatch, compiler, reason):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(UnavailableError, match=reason):
        compile_c("sockets.c")


def test_an_isolated_rival_gets_a_network_of_its_own(tmp_path):
    notes = tmp_path / "notes"
    results = run(variant(sender=partial(Witness, notes=notes), launcher=network.Namespace()))
    if results.skipped:
        pytest.skip(results.skipped[0].reason)
    assert results.failed == []
    assert notes.read_text().split()[-1] != os.readlink("/proc/self/ns/net")


@pytest.mark.parametrize(
    ("unshare", "cause"),
    [(None, "unshare is not installed"), ("#!/bin/sh\necho Not permitted >&2; exit 1", "Not permitted")],
)
def test_such_a_rival_never_starts_without_one(monkeypatch, tmp_path, unshare, cause):
    if unshare:
        (tmp_path / "unshare").write_text(unshare)
        (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    network._unshare.cache_clear()
    trial = variant(launcher=network.Namespace())

    (skip,) = run(trial).skipped
    assert "no network namespace can be made" in skip.reason
    assert cause in skip.reason
    with pytest.raises(UnavailableError):
        Pair(trial)


def test_ratios_are_to_the_best_of_each_kind_on_the_same_workload_and_medium():
    def speed(workload, name, seconds):
        times = dict.fromkeys(("median_seconds", "min_seconds", "p99_seconds", "max_seconds"), seconds)
        times["round_seconds"] = [seconds]
        sizes = dict.fromkeys(("pieces", "bytes", "transfers", "bytes_per_second"), 1)
        return Speed(workload=workload, contender=name, medium=BY_NAME[name].medium, **times, **sizes)

    on_a = {"memcpy-1": 4, "memcpy-2": 2, "fsmkv-shm": 4, "nixl-shm": 8, "fsmkv-tcp": 8, "mooncake-tcp": 32}
    on_a["nixl-packed-shm"] = 3
    on_c = {"memcpy-1": 1, "memcpy-2": 2, "fsmkv-shm": 4}
    speeds = [
        speed(workload, *each) for workload, times in (("A", on_a), ("C", on_c)) for each in times.items()
    ]
    assert [(each.workload, each.contender, each.against, each.ratio) for each in ratios_of(speeds)] == [
        ("A", "fsmkv-shm", "memcpy-2", 0.5),
        ("A", "fsmkv-shm", "nixl-shm", 2.0),
        ("A", "fsmkv-shm", "nixl-packed-shm", 0.75),
        ("A", "fsmkv-tcp", "mooncake-tcp", 4.0),
        ("C", "fsmkv-shm", "memcpy-1", 0.25),
    ]


def test_a_ratio_lies_within_its_spread():
    """The ratio of these medians is 1, and no round is near that."""
    own, rival = (
        summarise_speed(BY_NAME[name], SMALL, rounds)
        for name, rounds in [("fsmkv-shm", [[1], [1], [2], [4], [4]]), ("ucx-c", [[2], [2], [4], [2], [8]])]
    )
    (found,) = ratios_of([own, rival])
    assert (found.ratio, found.spread) == (2, pytest.approx((1.1, 2)))


def test_goals_are_judged_the_right_way_round():
    def timings(workload, contender, **seconds):
        times = {
            what.replace("_", " "): Timing(count=2, percentile=50, seconds=each, round_seconds=[each] * 2)
            for what, each in seconds.items()
        }
        return Timings(workload=workload, contender=contender, medium=contender[-3:], times=times)

    judged = goals.judge_timings(
        [
            timings("calls", "fsmkv-shm", offer=1, pull=4),
            timings("calls", "nixl-shm", submit=800),
            timings("flight", "fsmkv-tcp", transfer=1),
            timings("flight", "nixl-shm", transfer=1),  # On another medium, so no rival.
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


@pytest.mark.slow
def test_a_report_is_judged_in_json_in_a_table_and_in_the_chart(monkeypatch, tmp_path):
    trials = speed_trials(attrs.evolve(SMALL, name="B"), [MEMCPY, FSMKV_SHM, FSMKV_RECORDED])
    monkeypatch.setitem(SUITE.measurements, "B", Measurement(trials))
    document = json.loads(bench("-w", "B", "-r", "1", "--json").stdout)
    assert [(each["contender"], each["what"], each["goal"]) for each in document["goals"]] == [
        ("fsmkv-shm", "against memcpy-1", 1.0),
        ("fsmkv-recorded", "against fsmkv-shm", pytest.approx(1 / 1.05, abs=0.001)),
    ]

    report, saved, drawn = document["details"], tmp_path / "report.json", tmp_path / "chart.svg"
    report["ratios"][0] |= {"ratio": 0.5, "spread": [0.4, 0.6]}
    report["ratios"][1] |= {"contender": "fsmkv-registered", "against": "ucx-c", "ratio": 0.9}
    seconds = dict.fromkeys(("compute_seconds", "serial_seconds", "left_seconds"), 1)
    report["layerwise"] = [{"contender": "fsmkv-tcp", "layers": 1, "bytes": 1, "share": 0.2, **seconds}]
    report["replay"] = [dict.fromkeys(Replaying.__struct_fields__, 1) | {"contender": "it", "ratio": 0.9}]
    report["daemon"] = [
        {name: {"seconds": 3, "unit_seconds": 1, "ratio": 3} for name in Daemon.__struct_fields__}
    ]
    saved.write_text(json.dumps(document))
    judged = json.loads(bench("--from", str(saved), "--json").stdout)["goals"]
    assert [(each["workload"], each["goal"], each["met"]) for each in judged] == [
        *[("B", 1.0, False), ("B", 0.9, True), ("layerwise", 0.1, False), ("replay", 1.0, True)],
        *[("daemon", goal, goal > 3) for goal in (2, 2, 30, 2, 0.02)],
    ]

    page = bench("--from", str(saved), "--markdown", "--chart", str(drawn)).stdout
    assert "| fsmkv-shm | against memcpy-1 | 0.50 | 0.40-0.60 | >= 1 missed |" in page
    words = {text.text: text.get("class") for text in ElementTree.parse(drawn).iterfind("{*}text")}
    assert (words["0.50"], words["0.90"], words["shm, allocated"]) == ("head short", "head reached", "head")


def test_a_gpu_is_judged_by_route_and_workload():
    def speed(route, workload):
        sizes = dict.fromkeys(("bytes", "bytes_per_second", "median_seconds", "baseline_seconds"), 1)
        return DeviceSpeed(workload=workload, contender=route, timing="whole", ratio=0.6, **sizes)

    speeds = [speed("copy", "A"), speed("ipc", "D"), speed("to-host", "D"), speed("tcp", "A")]
    report = DeviceReport(ok=True, machine=None, gpu="", versions={}, rounds={}, speed=speeds, failed=[])
    assert [(each.goal, each.met) for each in goals.judge(report)] == [
        (0.8, False),
        (0.5, True),
        (0.9, False),
    ]
