"""Who takes part, and with which settings."""

import shlex
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from typing import Any, Literal

import attrs

from fsmkv.cli.bench.drivers import (
    base,
    engine,
    memcpy,
    mooncake,
    mpi,
    nixl,
    nixl_packed,
    packed,
    scattered,
    sockets,
    ucx,
    ucxx,
)
from fsmkv.cli.bench.errors import UnavailableError
from fsmkv.cli.bench.running import isolation
from fsmkv.cli.bench.trials import long_link
from fsmkv.cli.bench.workloads import KIB, Workload

Medium = Literal["shm", "tcp", "ucx", "nixl", "mpi"]


@attrs.frozen
class Package:
    """A peer's package on PyPI, at the version that its settings were chosen for."""

    name: str
    version: str
    needs_its_dependencies: bool = False

    @property
    def requirement(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def pip_arguments(self) -> list[str]:
        """Some peers declare gigabytes of dependencies that a transfer between host pools never loads."""
        return [self.requirement] if self.needs_its_dependencies else ["--no-deps", self.requirement]

    def require(self) -> None:
        if not any(metadata.distributions(name=self.name)):
            install = shlex.join([sys.executable, "-m", "pip", "install", *self.pip_arguments])
            raise UnavailableError(f"not installed; get it with: {install}")


@attrs.frozen(kw_only=True)
class Entrant:
    """Who a trial measures. It is compared with the others that use the same medium."""

    name: str
    medium: Medium
    package: Package | None = None
    environment: Mapping[str, str] = attrs.field(factory=dict)
    isolated: bool = False

    def require(self) -> None:
        """Raise `UnavailableError` if it is plain, without starting it, that this host cannot run it."""
        if self.package:
            self.package.require()
        if self.isolated:
            isolation.launcher()
        if self.medium == "mpi":
            mpiexec()


@attrs.frozen(kw_only=True)
class Contender(Entrant):
    """One way to move a cache."""

    sender: Callable[[Workload], base.Sender]
    receiver: Callable[[Workload, Any], base.Receiver]


def mpiexec() -> tuple[str, ...]:
    """MPICH's launcher for one host, which unlike its usual one listens on no port."""
    MPICH.require()
    (found,) = [file for file in metadata.files(MPICH.name) or () if file.name == "mpiexec.gforker"]
    return str(found.locate()), "-n", "2"


def family_of(name: str) -> str:
    """The library behind a contender: `memcpy` for `memcpy-2`."""
    return name.partition("-")[0]


NIXL = Package("nixl-cu12", "1.5.1")
MOONCAKE = Package("mooncake-transfer-engine-non-cuda", "0.3.13.post1")
LIBUCX = Package("libucx-cu12", "1.21.0")  # The newest that UCXX takes.
UCXX = Package("ucxx-cu12", "0.52.0", needs_its_dependencies=True)
MPI4PY = Package("mpi4py", "4.1.2")
MPICH = Package("mpich", "5.0.2")
PACKAGES = (NIXL, MOONCAKE, LIBUCX, UCXX, MPI4PY, MPICH)


def _memcpy(threads: int) -> Contender:
    receiver = partial(memcpy.Receiver, threads=threads)
    return Contender(name=f"memcpy-{threads}", medium="shm", sender=memcpy.Sender, receiver=receiver)


def _fsmkv(name: str, medium: Medium, *, registered: bool = False, recorded: bool = False) -> Contender:
    return Contender(
        name=name,
        medium=medium,
        sender=partial(engine.Sender, transport=medium, registered=registered, recorded=recorded),
        receiver=partial(engine.Receiver, transport=medium, registered=registered, recorded=recorded),
    )


def _fsmkv_over(transport: str, medium: Medium, package: Package) -> Contender:
    return Contender(
        name=f"fsmkv-{transport}",
        medium=medium,
        sender=partial(engine.Sender, transport=transport),
        receiver=partial(engine.Receiver, transport=transport),
        package=package,
        environment={"UCX_NET_DEVICES": "lo"},
    )


def _messages(
    name: str,
    medium: Medium,
    package: Package,
    messenger: type[packed.Messenger],
    sides: tuple[type[packed.Sender], type[packed.Receiver]] = (packed.Sender, packed.Receiver),
) -> Contender:
    return Contender(
        name=name,
        medium=medium,
        sender=partial(sides[0], messenger=messenger),
        receiver=partial(sides[1], messenger=messenger),
        package=package,
        environment={"UCX_NET_DEVICES": "lo", "UCX_MM_ERROR_HANDLING": "y"},
    )


def _in_c(
    name: str, medium: Medium, carrier: Callable[[], scattered.Carrier], package: Package | None = None
) -> Contender:
    return Contender(
        name=name,
        medium=medium,
        sender=partial(scattered.Sender, carrier=carrier),
        receiver=partial(scattered.Receiver, carrier=carrier),
        package=package,
        environment={"UCX_NET_DEVICES": "lo"},
    )


def _nixl(name: str, medium: Medium) -> Contender:
    over_tcp = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "256k", "UCX_TCP_RX_SEG_SIZE": "256k"}
    return Contender(
        name=name,
        medium=medium,
        sender=nixl.Sender,
        receiver=partial(nixl.Receiver, asks_for_writes=medium == "tcp"),
        package=NIXL,
        environment={"NIXL_LOG_LEVEL": "ERROR", "UCX_NET_DEVICES": "lo"}
        | (over_tcp if medium == "tcp" else {}),
    )


def _nixl_packed(medium: Medium) -> Contender:
    return attrs.evolve(
        _nixl(f"nixl-packed-{medium}", medium),
        sender=partial(nixl_packed.Sender, writes=medium == "tcp"),
        receiver=partial(nixl_packed.Receiver, writes=medium == "tcp"),
    )


FSMKV_SHM = _fsmkv("fsmkv-shm", "shm")
FSMKV_RECORDED = _fsmkv("fsmkv-recorded", "shm", recorded=True)
FSMKV_TCP = _fsmkv("fsmkv-tcp", "tcp")

_FAR_OFF: dict[str, Any] = {
    "transport": "tcp",
    "listen": f"{long_link.NEAR}:0",
    "advertise": long_link.FAR,
    "secret": False,
}
FSMKV_TCP_FAR_OFF = attrs.evolve(
    FSMKV_TCP,
    sender=partial(engine.Sender, **_FAR_OFF),
    receiver=partial(engine.Receiver, **_FAR_OFF),
    isolated=True,
)
IPERF = tuple(Entrant(name=f"iperf3-{streams}", medium="tcp", isolated=True) for streams in (1, 8))

CONTENDERS = (
    _memcpy(threads=1),
    _memcpy(threads=2),
    FSMKV_SHM,
    _fsmkv("fsmkv-registered", "shm", registered=True),
    FSMKV_RECORDED,
    _in_c("ucx-c", "shm", ucx.Carrier, LIBUCX),
    _nixl("nixl-shm", "shm"),
    _nixl_packed("shm"),
    FSMKV_TCP,
    _in_c("sockets-auto", "tcp", partial(sockets.Carrier, buffer_bytes=None)),
    _in_c("sockets-256k", "tcp", partial(sockets.Carrier, buffer_bytes=256 * KIB)),
    _nixl("nixl-tcp", "tcp"),
    _nixl_packed("tcp"),
    Contender(
        name="mooncake-tcp",
        medium="tcp",
        sender=mooncake.Sender,
        receiver=mooncake.Receiver,
        package=MOONCAKE,
        environment={
            "MC_LOG_LEVEL": "ERROR",
            "MC_FORCE_TCP": "1",
            "MC_TCP_BIND_ADDRESS": "127.0.0.1",
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_LANES_PER_PEER": "16",
            "MC_TCP_PROTO": "1",  # The older framing, which is the faster.
            "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",  # The default refuses A's and B's batches.
        },
        isolated=True,  # It listens on every interface.
    ),
    _fsmkv_over("ucx", "ucx", UCXX),
    _messages("ucxx-packed", "ucx", UCXX, ucxx.Messenger),
    _fsmkv_over("nixl", "nixl", NIXL),
    _fsmkv_over("nixl-direct", "nixl", NIXL),
    _nixl("nixl-pieces", "nixl"),
    _fsmkv_over("mpi", "mpi", MPI4PY),
    _messages("mpi-packed", "mpi", MPI4PY, mpi.Messenger),
    _messages("mpi-datatypes", "mpi", MPI4PY, mpi.Messenger, (mpi.TypedSender, mpi.TypedReceiver)),
)
