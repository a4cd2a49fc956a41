"""The checks that `fsmkv check` runs, each sized to take seconds. This module needs the `testing` extra."""

import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial

import attrs
from hypothesis.configuration import set_hypothesis_home_dir

from fsmkv.testing.contract import check_transport
from fsmkv.testing.coverage import Coverage, Row, rows_taken
from fsmkv.testing.daemon import simulate_daemon
from fsmkv.testing.drills import run_drills
from fsmkv.testing.properties import MACHINES, run_machine
from fsmkv.testing.races import run_races
from fsmkv.testing.runs import run_seed
from fsmkv.testing.search import search
from fsmkv.testing.signals import run_signals
from fsmkv.transports import AUTO, Transport

SEEDS = 50
EXAMPLES = 40
SIGNAL_SEEDS = 300

Finding = tuple[str, Iterable[Row]]  # what was covered, in words and in rows


class CheckFailedError(Exception):
    """Its text is the whole report."""


@attrs.frozen
class Result:
    name: str
    ok: bool
    detail: str
    seconds: float
    rows: frozenset[Row]


def run_check(name: str, seed: int) -> Result:
    began_at = time.monotonic()
    try:
        detail, rows = CHECKS[name](seed)
    except CheckFailedError as failure:
        return Result(name, False, str(failure), time.monotonic() - began_at, frozenset())
    except Exception as failure:
        report = "".join(traceback.format_exception_only(failure)).rstrip()
        return Result(name, False, report, time.monotonic() - began_at, frozenset())
    return Result(name, True, detail, time.monotonic() - began_at, frozenset(rows))


def _simulation(seed: int) -> Finding:
    coverage = Coverage.sum(run_seed(each) for each in range(seed, seed + SEEDS))
    coverage.add(run_drills())
    return str(coverage), coverage.rows


def _state_machines(seed: int) -> Finding:
    with tempfile.TemporaryDirectory() as home:
        set_hypothesis_home_dir(home)  # else it leaves a folder wherever the command was run
        try:
            coverage = Coverage.sum(run_machine(each, seed=seed, examples=EXAMPLES) for each in MACHINES)
        finally:
            set_hypothesis_home_dir(None)
    return str(coverage), coverage.rows


def _races(_: int) -> Finding:
    playbacks = run_races()
    if not playbacks:
        raise CheckFailedError("this installation has no scripts of races")
    if problems := [playback.problem for playback in playbacks if playback.problem]:
        raise CheckFailedError("\n".join(problems))
    return f"{len(playbacks)} races", [row for playback in playbacks for row in playback.rows]


def _search(_: int) -> Finding:
    explorations = search()
    if violations := [str(exploration) for exploration in explorations if not exploration.ok]:
        raise CheckFailedError(violations[0])
    states = sum(exploration.states for exploration in explorations)
    return f"{states:,} states", [row for exploration in explorations for row in exploration.rows]


def _signals(seed: int) -> Finding:
    runs = [run_signals(each) for each in range(seed, seed + SIGNAL_SEEDS)]
    requests = sum(run.statuses.total() for run in runs)
    steps = (step for run in runs for entry in run.entries for step in entry.steps)
    return f"{requests:,} requests from {len(runs)} runs", rows_taken(steps)


def _contract(transport: type[Transport], _: int) -> Finding:
    results = check_transport(transport, shared_memory=transport.maps_caches)
    if breaches := [f"{clause}: {problem}" for clause, problem in results.items() if problem]:
        raise CheckFailedError("\n".join(breaches))
    return f"{len(results)} clauses", []


def _daemon(seed: int) -> Finding:
    simulated = simulate_daemon(seed)
    return str(simulated), simulated.rows


CHECKS: dict[str, Callable[[int], Finding]] = {
    "simulation": _simulation,
    "state machines": _state_machines,
    "races": _races,
    "search": _search,
    "layer signals": _signals,
    "daemon": _daemon,
    **{f"{transport.name} contract": partial(_contract, transport) for transport in AUTO},
}
