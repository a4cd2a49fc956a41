"""The rivals, with their versions and settings, and the workloads in which each takes part."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs

from benchmarks import mooncake, network, nixl, packed, scattered
from fsmkv.cli.bench import runner
from fsmkv.cli.bench.contenders import (
    UCX_ON_LOOPBACK,
    CacheContender,
    Contender,
    Launcher,
    Medium,
    MpiLauncher,
    Package,
    engine_contender,
)
from fsmkv.cli.bench.runner import Measurement, Suite, speed_trials
from fsmkv.cli.bench.scheduler import FlightTrial, ServerTrial
from fsmkv.cli.bench.trials import SpeedTrial, Trial
from fsmkv.cli.bench.workloads import KIB, SWEEP, A, B, C, D


def _pinned(name: str, version: str) -> Package:
    """Some rivals declare gigabytes of dependencies that a transfer between host pools never loads."""
    return Package(name, ("--no-deps", f"{name}=={version}"))


# The settings below were chosen for these versions, which `make rivals` installs.
_NIXL = _pinned("nixl-cu12", "1.5.1")
_MOONCAKE = _pinned("mooncake-transfer-engine-non-cuda", "0.3.13.post1")
# UCXX and the tests' CuPy share NVIDIA's bindings, so both must be built for one CUDA.
_LIBUCX = _pinned("libucx-cu13", "1.21.0")  # The newest that UCXX takes.
_UCXX = Package("ucxx-cu13", ("ucxx-cu13==0.52.0",))  # It does need its dependencies.
_MPI4PY = _pinned("mpi4py", "4.1.2")
PACKAGES = (_NIXL, _MOONCAKE, _LIBUCX, _UCXX, _MPI4PY, _pinned("mpich", "5.0.2"))


def _in_c(
    name: str, medium: Medium, channel: Callable[[], scattered.Channel], package: Package | None = None
) -> CacheContender:
    return CacheContender(
        name=name,
        medium=medium,
        sender=partial(scattered.ScatterSender, channel=channel),
        receiver=partial(scattered.ScatterReceiver, channel=channel),
        package=package,
        environment=UCX_ON_LOOPBACK,
    )


def _nixl(name: str, medium: Medium) -> CacheContender:
    over_tcp = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    return CacheContender(
        name=name,
        medium=medium,
        sender=nixl.DirectSender,
        receiver=partial(nixl.DirectReceiver, asks_for_writes=medium == "tcp"),
        package=_NIXL,
        environment=UCX_ON_LOOPBACK | {"NIXL_LOG_LEVEL": "ERROR"} | (over_tcp if medium == "tcp" else {}),
    )


def _nixl_packed(medium: Medium) -> CacheContender:
    return attrs.evolve(
        _nixl(f"nixl-packed-{medium}", medium),
        sender=partial(nixl.PackedSender, writes=medium == "tcp"),
        receiver=partial(nixl.PackedReceiver, writes=medium == "tcp"),
    )


def _by_messages(
    name: str,
    medium: Medium,
    package: Package,
    endpoint: type[packed.Endpoint],
    sender: type[packed.PackedSender] = packed.PackedSender,
    receiver: type[packed.PackedReceiver] = packed.PackedReceiver,
) -> CacheContender:
    return CacheContender(
        name=name,
        medium=medium,
        sender=partial(sender, endpoint=endpoint),
        receiver=partial(receiver, endpoint=endpoint),
        package=package,
        environment=UCX_ON_LOOPBACK | {"UCX_MM_ERROR_HANDLING": "y"},
        launcher=MpiLauncher() if medium == "mpi" else Launcher(),
    )


NIXL_SHM = _nixl("nixl-shm", "shm")
_NIXL_TCP = _nixl("nixl-tcp", "tcp")
_MOONCAKE_TCP = CacheContender(
    name="mooncake-tcp",
    medium="tcp",
    sender=mooncake.MooncakeSender,
    receiver=mooncake.MooncakeReceiver,
    package=_MOONCAKE,
    environment={
        "MC_LOG_LEVEL": "ERROR",
        "MC_FORCE_TCP": "1",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_LANES_PER_PEER": "16",
        "MC_TCP_PROTO": "1",  # The older framing, which is the faster.
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # The default refuses A's and B's batches.
    },
    launcher=network.Namespace(),  # It listens on every interface.
)
_IN_C = (
    _in_c("ucx-c", "shm", scattered.UcxChannel, _LIBUCX),
    _in_c("sockets-auto", "tcp", partial(scattered.SocketChannel, buffer_bytes=None)),
    _in_c("sockets-256k", "tcp", partial(scattered.SocketChannel, buffer_bytes=256 * KIB)),
)
RIVALS = (
    *_IN_C,
    NIXL_SHM,
    _nixl_packed("shm"),
    _NIXL_TCP,
    _nixl_packed("tcp"),
    _MOONCAKE_TCP,
    _by_messages("ucxx-packed", "ucx", _UCXX, packed.UcxxEndpoint),
    _nixl("nixl-pieces", "nixl"),
    _by_messages("mpi-packed", "mpi", _MPI4PY, packed.MpiEndpoint),
    _by_messages(
        "mpi-datatypes", "mpi", _MPI4PY, packed.MpiEndpoint, packed.DatatypeSender, packed.DatatypeReceiver
    ),
)

FSMKV_DELAYED = attrs.evolve(
    engine_contender("fsmkv-tcp", "tcp", listen=f"{network.NEAR}:0", advertise=network.FAR, secret=False),
    launcher=network.Namespace(),
)
IPERF = [
    Contender(name=f"iperf3-{streams}", medium="tcp", launcher=network.Namespace()) for streams in (1, 8)
]


def _with_its_thread(rival: CacheContender) -> CacheContender:
    reader = partial(nixl.DirectReceiver, asks_for_writes=False)
    return attrs.evolve(rival, sender=nixl.ThreadedSender, receiver=reader)


def _on_d(rival: CacheContender) -> SpeedTrial:
    takes_seconds = rival in (_NIXL_TCP, _MOONCAKE_TCP)
    return SpeedTrial(rival, attrs.evolve(D, transfers_per_round=1) if takes_seconds else D)


_RIVALS_TRIALS: dict[str, list[Trial[Any]]] = {
    **{each.name: speed_trials(each, RIVALS) for each in (A, B, C)},
    "D": [_on_d(rival) for rival in RIVALS],
    **{name: speed_trials(each, _IN_C) for name, each in SWEEP.items()},
    "calls": [nixl.SubmitTrial(NIXL_SHM)],
    "flight": [FlightTrial(NIXL_SHM), FlightTrial(_NIXL_TCP)],
    "server": [ServerTrial(_with_its_thread(each)) for each in (NIXL_SHM, _NIXL_TCP)],
}
SUITE = Suite(
    {
        name: attrs.evolve(own, trials=[*own.trials, *_RIVALS_TRIALS.get(name, [])])
        for name, own in runner.SUITE.measurements.items()
    }
    | {"delay": Measurement([network.DelayTrial(FSMKV_DELAYED), *map(network.IperfTrial, IPERF)], rounds=3)}
)
