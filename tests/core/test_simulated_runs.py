"""The cores under seeded and Hypothesis-made calls and faults. `fsmkv.testing` holds the checks."""

import os
import subprocess
import sys
import tempfile

import pytest
from hypothesis import settings

from fsmkv.entities.effects import Wake
from fsmkv.entities.messages import Confirm, Confirmed
from fsmkv.handlers import dispatch, offers
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.machines.copy import COPY, CopyState, CopyTrigger
from fsmkv.machines.pull import PULL, PullState, PullTrigger
from fsmkv.testing import BreachError, Simulation
from fsmkv.testing.coverage import Coverage, rows_never_reached
from fsmkv.testing.drills import run_drills
from fsmkv.testing.properties import MACHINES, Calls, run_machine
from fsmkv.testing.races import run_races
from fsmkv.testing.runs import EngineWorkload, run_seed
from fsmkv.trace.reader import find_traces
from fsmkv.trace.rerun import Rerun

SEEDS = range(100, 400)  # not those of `fsmkv check`, which has a test of its own
TRAITS = {
    *("corrupted messages", "corrupted payloads", "stalls", "withdrawals", "successes for several receivers"),
    *(
        f"successes with {each}"
        for each in ("named caches", "state", "compressed rows", "context parallelism")
    ),
}


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """Where the failures that a test provokes leave their traces."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_promises_hold_and_every_row_is_taken():
    """It takes as many seeds as it needs, so that a change in the core need not find lucky ones again."""
    coverage = run_drills()
    coverage.rows.update(*(playback.rows for playback in run_races()))
    for seed in SEEDS:
        coverage.add(run_seed(seed))
        if coverage.successes > 3000 and not rows_never_reached(coverage.rows):
            break
    assert rows_never_reached(coverage.rows) == []
    assert coverage.successes > 3000
    assert set(+coverage.traits) == TRAITS


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_the_promises_hold_in_any_order_of_calls(machine):
    assert run_machine(machine, examples=settings().max_examples // 4).successes > 50


def test_a_seed_gives_the_same_run_in_any_process(tmp_path):
    program = (
        "import sys; from fsmkv.testing.runs import Simulation, EngineWorkload\n"
        "simulation = Simulation(int(sys.argv[1])); EngineWorkload(simulation).run()\n"
        "simulation.write_traces(sys.argv[2])"
    )

    def traces_of(seed, hash_seed):
        folder, environment = tmp_path / hash_seed, os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, "-c", program, seed, folder], env=environment, check=True)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert traces_of("5", hash_seed="1") == traces_of("5", hash_seed="2") != traces_of("6", hash_seed="3")


@pytest.mark.parametrize("seed", range(4))
def test_a_simulated_run_replays(seed, tmp_path):
    simulation = Simulation(seed)
    EngineWorkload(simulation).run()
    paths = simulation.write_traces(tmp_path)
    reruns = [Rerun(trace) for trace in find_traces(paths)]
    assert sum(len(list(rerun)) for rerun in reruns) == sum(
        path.read_text().count("\n") - 1 for path in paths
    )
    assert [(rerun.divergence, rerun.notes) for rerun in reruns] == [(None, [])] * len(paths)


def _without(effect_type):
    emit = EngineContext.emit
    return lambda ctx, effect: None if isinstance(effect, effect_type) else emit(ctx, effect)


def _confirm_anything(ctx, link, confirm):
    ctx.send(link, Confirmed(confirm.pull))


# A quick sample. `make mutants` plants many more.
BROKEN_RULES = {
    "an ended offer still confirms": lambda patch: (
        patch.setattr(offers, "_tell_ended", lambda *_: None),
        patch.setitem(dispatch._ON_MESSAGE, Confirm, _confirm_anything),
    ),
    "a pull ends before its copy has stopped": lambda patch: patch.setitem(
        PULL.exits[PullState.COPYING], PullTrigger.CANCEL, PullState.ENDED
    ),
    "a pull ignores what is written": lambda patch: patch.setattr(
        plan, "frontier", lambda source, target, *_: (max(target.start, min(source.stop, target.stop)),)
    ),
    "nothing wakes the core": lambda patch: patch.setattr(EngineContext, "emit", _without(Wake)),
}


@pytest.mark.slow
@pytest.mark.parametrize("break_rule", BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_a_broken_rule_is_reported_with_its_seed_and_traces(monkeypatch, traces, break_rule):
    break_rule(monkeypatch)
    with pytest.raises(BreachError, match=rf"seed was \d+. Its traces are in {traces}"):
        Coverage.sum(map(run_seed, SEEDS))
    assert len(list(traces.glob("*/*.jsonl"))) >= 3


@pytest.mark.long
def test_hypothesis_reports_a_broken_rule_in_one_call(monkeypatch, traces):
    monkeypatch.delitem(COPY.exits[CopyState.NEW], CopyTrigger.COPY)
    with pytest.raises(BreachError, match="no row for COPY") as failure:
        run_machine(Calls, seed=0)
    assert "\n".join(failure.value.__notes__).count("state.copy(") == 1
    assert len(list(traces.iterdir())) == 1
