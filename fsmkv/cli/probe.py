"""The processes that `fsmkv doctor` runs: the two ends of a trial transfer, and the dialer of a peer.

They stand apart so that a library that hangs or crashes is only a finding. They speak in marked lines of JSON
on standard output, as that is all that every `mpiexec` passes on.
"""

import errno
import logging.handlers
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any

import attrs
import msgspec
import numpy as np
from numpy.typing import NDArray

from fsmkv import Cache, Engine, Error, Layout, Operation, Status, native
from fsmkv.cli import given_secret
from fsmkv.cli.output import Grade
from fsmkv.entities.limits import HANDSHAKE_SECONDS, MAX_LINKS
from fsmkv.gpu import cuda, obstacles
from fsmkv.layout.layout import view_shape
from fsmkv.runtime import addresses
from fsmkv.transports import mpi, rdma

MARK = b"fsmkv-doctor: "  # sets our lines apart from a library's or a launcher's

DESCRIPTORS_A_LINK = 4
AMPLE_DESCRIPTORS = 2 * DESCRIPTORS_A_LINK * MAX_LINKS  # half are left to the server
MORE_MEMORY = (
    "Make room for the caches that you allocate: stop other work, or raise the limit with docker run "
    "--memory, or with resources.limits.memory in Kubernetes."
)
MORE_DESCRIPTORS = (
    f"Raise the limit: ulimit -n {AMPLE_DESCRIPTORS}, docker run --ulimit nofile={AMPLE_DESCRIPTORS}, "
    "or LimitNOFILE under systemd."
)

_UNIX_SOCKETS = "Let processes of this user make Unix sockets, and connect to each other on 127.0.0.1."
_UCX = "Check the UCX_ variables, and run again with UCX_LOG_LEVEL=info. To reinstall: "
_CUDA = (
    "Install the extra for the CUDA version that nvidia-smi shows, and only that one: ",
    ("cupy",),
    "pip install '.[cuda12]' or '.[cuda13]'",
)
_UNLIKE_TRANSPORTS = 'Give both engines one transport, or "auto". To try another here, use --transport.'

KEY = "doctor"
LAYOUT = Layout(layers=4, kv_heads=4, head_dim=64, dtype="uint16", block_tokens=16)
BLOCKS = 64
SHAPE = view_shape(LAYOUT, BLOCKS)
NEVER = 1e6  # The doctor keeps the time.

_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
# What an error mentions, and the remedy for that.
_REMEDIES = {"of memory is": MORE_MEMORY, os.strerror(errno.EMFILE).lower(): MORE_DESCRIPTORS}


class Finding(msgspec.Struct, frozen=True):
    name: str
    status: Grade
    detail: str
    remedy: str = ""


@attrs.frozen
class Trial:
    """A transfer that the doctor tries, what it needs, and what to do if it fails."""

    transport: str
    way: str  # how the bytes go
    remedy: str
    modules: tuple[str, ...] = ()  # it needs one of them
    install: str = ""
    is_registered: bool = False
    device: str = "cpu"
    target_device: str = "cpu"
    is_over_rdma: bool = False


_UCXX = Trial("ucx", "through UCXX", _UCX, ("ucxx",), "pip install '.[ucx]'")
_NIXL = Trial("nixl", "through NIXL", _UCX, ("nixl_cu12", "nixl_cu13"), "pip install '.[nixl]'")
TRIALS = {
    "shm": Trial("shm", "from an allocated cache", _UNIX_SOCKETS),
    "shm-registered": Trial("shm", "from a registered cache", _UNIX_SOCKETS, is_registered=True),
    "tcp": Trial("tcp", "over TCP", "Bring the loopback interface up, and let the firewall pass 127.0.0.1."),
    "ucx": _UCXX,
    "nixl": _NIXL,
    "ucx-rdma": attrs.evolve(_UCXX, is_over_rdma=True),
    "nixl-rdma": attrs.evolve(_NIXL, is_over_rdma=True),
    "mpi": Trial(
        "mpi",
        "under mpiexec",
        "Use the mpiexec of the MPI library that mpi4py loads. To get a matching pair: ",
        ("mpi4py",),
        "pip install '.[mpi]' mpich",
    ),
    "gpu": Trial("shm", "from cuda:0 to cuda:0", *_CUDA, device="cuda:0", target_device="cuda:0"),
    "two-gpus": Trial("shm", "from cuda:0 to cuda:1", *_CUDA, device="cuda:0", target_device="cuda:1"),
}


class _Offered(msgspec.Struct, frozen=True):
    address: str
    pid: int
    rows: bytes  # where a registered cache lies


class _AbsentError(Exception):
    """With what is missing, and the remedy."""


def main(lifetime: str, role: str, name: str, *arguments: str) -> None:
    signal.alarm(int(lifetime))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    roles: dict[str, Any] = {"send": _send, "receive": _receive, "by-rank": _by_rank, "link": _link}
    try:
        finding = roles[role](name, *arguments)
    except _AbsentError as absent:
        finding = Finding(name, Grade.ABSENT, *absent.args)
    except Exception as problem:
        remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in str(problem).lower()), "")
        finding = Finding(name, Grade.FAILED, _sentence(problem), remedy)
    if finding:
        _say(finding)


def _send(name: str) -> None:
    trial = TRIALS[name]
    with _engine(trial) as engine:
        cache = _filled(engine, trial)
        offer = engine.offer(KEY, cache, range(BLOCKS))
        rows = native.HostLayers(cache.layers).rows() if trial.is_registered else b""
        _say(_Offered(engine.address, os.getpid(), rows))
        offer.wait()
        _outlast_the_link(engine)


def _outlast_the_link(engine: Engine) -> None:
    """The receiver can name its route only while they are linked."""
    while engine.stats()["links"]:
        time.sleep(0.01)


def _receive(name: str) -> Finding:
    trial = TRIALS[name]
    obstacles.log.addHandler(gpu_warnings := logging.handlers.BufferingHandler(len(obstacles.Cause) + 1))
    with _engine(trial) as engine:
        offered = msgspec.json.decode(sys.stdin.buffer.readline(), type=_Offered)
        obstacle = _why_unreadable(offered) if trial.is_registered else None
        cache = engine.register(LAYOUT, np.zeros_like(_pattern()))
        target = engine.allocate(LAYOUT, BLOCKS, device=trial.target_device)
        _finish(engine.pull(offered.address, KEY, target, range(BLOCKS)))
        route = engine.stats()["routes"].get(offered.address, "unknown")
        _finish(engine.copy(KEY, target, range(BLOCKS), cache, range(BLOCKS)))
        if not np.array_equal(cache.layers, _pattern()):
            raise Error("the bytes that arrived are not those that were sent")
    moved = f"{BLOCKS * LAYOUT.block_bytes >> 20} MiB went between two processes {trial.way} ({route})"
    if obstacle:
        detail = f"{moved}, but by two copies, which is slower: process_vm_readv fails ({obstacle})."
        return Finding(name, Grade.WARNING, detail, _how_to_allow_reading())
    if gpu_warnings.buffer:
        hindrance: obstacles.Obstacle = vars(gpu_warnings.buffer[0])["obstacle"]
        return Finding(
            name, Grade.WARNING, f"{moved}, which is slower: {hindrance.detail}.", hindrance.remedy
        )
    if trial.is_over_rdma and not route.startswith("rdma"):
        raise Error(f"{moved}, and not by RDMA")
    return Finding(name, Grade.OK, f"{moved}.")


def _by_rank(name: str) -> Finding | None:
    world = mpi.start(on_loopback=True).COMM_WORLD
    if world.size != 2:
        raise Error(f"mpiexec started 2 processes, but mpi4py sees {world.size}")
    if world.rank == 0:  # the one that is given mpiexec's standard input
        return _receive(name)
    _send(name)
    return None


def _link(name: str, address: str, transport: str, near: str) -> Finding:
    """`near` is this host's end of a connection to the engine."""
    is_local = addresses.is_loopback(near)  # if so, a library need open no other interface
    with Engine(transport=transport, secret=given_secret() or (None if is_local else False)) as engine:
        outcome = engine.link(address, timeout=HANDSHAKE_SECONDS).wait()
        stats = engine.stats()
        chosen = [f"{transport} ({stats['routes'][peer]})" for peer, transport in stats["transports"].items()]
        if outcome and not outcome.ok:
            remedy = _UNLIKE_TRANSPORTS if outcome.status is Status.INCOMPATIBLE else ""
            return Finding(name, Grade.FAILED, outcome.reason, remedy)
        if not chosen:
            return Finding(name, Grade.FAILED, "The peer closed the link as soon as it was made.")
        engine.unlink(address).wait()
    return Finding(name, Grade.OK, f"The two linked, and would use {', '.join(chosen)}.")


def _engine(trial: Trial) -> Engine:
    if trial.device != "cpu":
        _require_a_gpu()
        if trial.target_device != trial.device and cuda.runtime().getDeviceCount() < 2:
            raise _AbsentError(
                "CUDA sees only one GPU.", "If this host has more, check CUDA_VISIBLE_DEVICES."
            )
    if trial.is_over_rdma:  # though the two share a host
        os.environ.setdefault("UCX_NET_DEVICES", ",".join(rdma.active_ports()))
        os.environ["UCX_SHM_DEVICES"] = "none"
    return Engine(transport=trial.transport, lease=NEVER, timeout=NEVER)


def _filled(engine: Engine, trial: Trial) -> Cache:
    cache = engine.register(LAYOUT, _pattern())
    if trial.is_registered:
        return cache
    allocated = engine.allocate(LAYOUT, BLOCKS, device=trial.device)
    _finish(engine.copy(KEY, cache, range(BLOCKS), allocated, range(BLOCKS)))
    return allocated


def _pattern() -> NDArray[np.uint16]:
    return np.random.default_rng(0).integers(1 << 16, size=(LAYOUT.layers, *SHAPE), dtype=np.uint16)


def _finish(operation: Operation) -> None:
    if (outcome := operation.wait()) and not outcome.ok:
        raise Error(outcome.reason)


def _why_unreadable(offered: _Offered) -> str | None:
    """The engine makes the same attempt, and falls back in silence."""
    try:
        native.remote_layers(offered.pid, SHAPE, np.uint16().itemsize, offered.rows)
    except OSError as problem:
        return problem.strerror
    return None


def _how_to_allow_reading() -> str:
    if _YAMA.exists() and (scope := _YAMA.read_text().strip()) != "0":
        first = f"Yama's ptrace_scope is {scope}: sysctl kernel.yama.ptrace_scope=0, or add CAP_SYS_PTRACE."
    else:
        first = "Allow that call in the seccomp or security profile: docker run --cap-add SYS_PTRACE."
    return f"{first} Allocated caches do not need it."


def _require_a_gpu() -> None:
    """CUDA makes the same complaint of a driver that is missing as of one that is too old."""
    try:
        cuda.cupy()
    except Error as problem:
        if not _has_a_driver():
            remedy = "If this host has a GPU, install NVIDIA's driver. In a container: docker run --gpus all."
            raise _AbsentError("CuPy is installed, but the driver (libcuda.so.1) is not.", remedy) from None
        if any(sign in str(problem) for sign in ("cudaErrorNoDevice", "cudaErrorStubLibrary")):
            remedy = "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists one."
            raise _AbsentError("The driver is installed, but it sees no GPU.", remedy) from None
        raise


def _has_a_driver() -> bool:
    try:
        cuda.open_library(keep_gil=False)
    except OSError:
        return False
    return True


def _say(message: Finding | _Offered) -> None:
    os.write(sys.stdout.fileno(), MARK + msgspec.json.encode(message) + b"\n")


def _sentence(problem: Exception) -> str:
    text = str(problem) if isinstance(problem, Error) else f"It raised {problem!r}"
    return text.removesuffix(".") + "."


if __name__ == "__main__":
    main(*sys.argv[1:])
