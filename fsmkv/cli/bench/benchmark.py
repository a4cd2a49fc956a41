"""A whole run: see that it fits, run its heats, and gather the report."""

from collections.abc import Callable
from importlib import metadata

from fsmkv.cli.bench import host
from fsmkv.cli.bench.reporting import ratios
from fsmkv.cli.bench.reporting.figures import Daemon, Layerwise, Replaying, Report, Speed, Timings
from fsmkv.cli.bench.running.heat import Findings, Heat
from fsmkv.cli.bench.trials.responsiveness import goals


def run(planned: list[Heat], progress: Callable[[str], None]) -> Report:
    """Raises `UnusableError`, before anything starts, if a heat cannot fit in memory."""
    findings = Findings()
    heats = [heat for each in planned if (heat := each.without_unavailable(findings)).trials]
    for heat in heats:
        host.require_room(heat)

    other_work = host.watch_other_work()
    for number, heat in enumerate(heats, start=1):
        names = ", ".join(trial.contender.name for trial in heat.trials)
        progress(f"[{number}/{len(heats)}] {heat.workload}: {names}")
        heat.run(findings)

    packages = {trial.contender.package for heat in heats for trial in heat.trials}
    speeds = [each for each in findings.figures if isinstance(each, Speed)]
    timings = [each for each in findings.figures if isinstance(each, Timings)]
    return Report(
        ok=not findings.failed,
        machine=host.describe(),
        other_work=other_work(),
        versions={
            name: metadata.version(name)
            for name in ["fsmkv", *sorted(each.name for each in packages if each)]
        },
        rounds={heat.workload: heat.rounds for heat in heats},
        speed=speeds,
        ratios=list(ratios.compare(speeds)),
        timings=timings,
        timing_goals=list(goals.judge(timings)),
        layerwise=[each for each in findings.figures if isinstance(each, Layerwise)],
        replay=[each for each in findings.figures if isinstance(each, Replaying)],
        daemon=[each for each in findings.figures if isinstance(each, Daemon)],
        skipped=findings.skipped,
        failed=findings.failed,
    )
