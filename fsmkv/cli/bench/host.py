"""The machine that the benchmark runs on: what it is, what else it does, and whether a heat fits in it."""

import os
import platform
import time
from collections.abc import Callable
from pathlib import Path

from fsmkv.cli import units
from fsmkv.cli.bench.errors import UnusableError
from fsmkv.cli.bench.reporting.figures import Machine
from fsmkv.cli.bench.running.heat import Heat
from fsmkv.cli.bench.workloads import MIB
from fsmkv.transports import room

_PAIR_BYTES = 384 * MIB  # What two interpreters and a library take beyond the pools.


def describe() -> Machine:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return Machine(
        processor=next(models, platform.machine()),
        cores=len(os.sched_getaffinity(0)),
        kernel=platform.release(),
        python=platform.python_version(),
    )


def watch_other_work() -> Callable[[], float]:
    """Gives a call that says how many of our cores other processes have kept busy since, on average."""
    started, spent = time.monotonic(), _others_seconds()
    return lambda: max(0.0, _others_seconds() - spent) / (time.monotonic() - started)


def _others_seconds() -> float:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    busy_ticks = sum(int(ticks) for name, *fields in lines if name in ours for ticks in fields[:3])
    return busy_ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def require_room(heat: Heat) -> None:
    needs = {trial.contender.name: trial.pool_bytes + _PAIR_BYTES for trial in heat.trials}
    if (total := sum(needs.values())) > (free := room.free_memory()).size:
        shares = ", ".join(f"{units.size(size)} for {name}" for name, size in needs.items())
        raise UnusableError(
            f"workload {heat.workload} needs {units.size(total)} ({shares}), but {units.size(free.size)} "
            f"is {free.source}; make room, or leave some out with --contenders"
        )
