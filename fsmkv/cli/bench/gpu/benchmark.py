"""A whole run on a GPU."""

from collections.abc import Callable, Sequence
from importlib import metadata

import fsmkv
from fsmkv.cli.bench import host, plan, workloads
from fsmkv.cli.bench.errors import TrialError, UnusableError
from fsmkv.cli.bench.gpu import source
from fsmkv.cli.bench.gpu.stopwatch import Stopwatch
from fsmkv.cli.bench.gpu.trials import ROUTES, Trial
from fsmkv.cli.bench.reporting.figures import Absence, DeviceReport, DeviceSpeed
from fsmkv.gpu import cuda

DEFAULT_ROUNDS = 3
WORKLOADS = {workload.name: workload for workload in (workloads.A, workloads.B, workloads.D)}


def run(
    device: int,
    workload_names: Sequence[str],
    route_names: Sequence[str],
    rounds: int | None,
    progress: Callable[[str], None],
) -> DeviceReport:
    """Raises `UnusableError` for a name that it lacks, and `fsmkv.Error` if there is no such GPU."""
    names = plan.choose("workload on a GPU", workload_names, {name: [name] for name in WORKLOADS})
    routes = plan.choose("contender on a GPU", route_names, {route.name: [route.name] for route in ROUTES})
    cuda.require_device(device)
    cuda.runtime().setDevice(device)
    speeds: list[DeviceSpeed] = []
    failed = []
    stopwatch, rounds = Stopwatch(device), rounds or DEFAULT_ROUNDS
    trials = [(name, route) for route in ROUTES if route.name in routes for name in names]
    with source.started(device) as peer:
        for number, (name, route) in enumerate(trials, start=1):
            progress(f"[{number}/{len(trials)}] {name}: {route.name}")
            try:
                speeds += Trial(route, WORKLOADS[name], device, stopwatch, peer).run(rounds)
            except (TrialError, cuda.CudaError) as problem:
                failed.append(Absence(workload=name, contender=route.name, reason=str(problem)))
            except (fsmkv.Error, MemoryError) as problem:
                raise UnusableError(f"{route.name} on {name} cannot run: {problem}") from None
    cuda_version = cuda.runtime().driverGetVersion()
    return DeviceReport(
        ok=not failed,
        machine=host.describe(),
        gpu=cuda.runtime().getDeviceProperties(device)["name"].decode(),
        versions={
            "fsmkv": metadata.version("fsmkv"),
            "cupy": cuda.cupy().__version__,
            "CUDA": f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
        },
        rounds=dict.fromkeys(names, rounds),
        speed=speeds,
        failed=failed,
    )
