from pathlib import Path

from fsmkv.cli.bench.contenders import FSMKV_SHM
from fsmkv.cli.bench.running.heat import Findings, Heat
from fsmkv.cli.bench.trials.daemon import DaemonTrial
from support.contents import eventually


def test_the_benchmark_takes_every_figure_and_leaves_no_segment():
    before, findings = set(Path("/dev/shm").glob("fsmkv-bench-*")), Findings()
    Heat("daemon", [DaemonTrial(FSMKV_SHM, repeats=2, idle_seconds=0.05)], rounds=1).run(findings)
    assert findings.failed == []
    (figures,) = findings.figures
    for each in (getattr(figures, name) for name in figures.__struct_fields__):
        assert (each.ratio, each.met) == (each.seconds / each.unit_seconds, each.ratio < each.goal)
    assert figures.lock.unit_seconds > 0
    left = set(Path("/dev/shm").glob("fsmkv-bench-*")) - before
    eventually(lambda: not any(path.exists() for path in left))  # as another test's benchmark ends
