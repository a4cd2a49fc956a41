"""The ways to move a cache that are measured: a plain `memcpy`, and fsmkv on each of its transports.

A contender's sender and receiver are made in its trial's own processes, so only they load its library.
"""

import contextlib
import importlib
import math
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Protocol

import attrs
import numpy as np

import fsmkv
from fsmkv.cli.bench.workloads import (
    Pool,
    Transfer,
    TrialError,
    Workload,
    moved_part,
    pool_in,
    private_memory,
    source_in,
)
from fsmkv.native import Mapping as MappedMemory
from fsmkv.native import linux, memcpy_pieces

Medium = Literal["shm", "tcp", "ucx", "nixl", "mpi"]

UCX_ON_LOOPBACK = {"UCX_NET_DEVICES": "lo"}
_BLOCK_TOKENS = 16
_MOST_HEAD_DIM = 128


class UnavailableError(Exception):
    """This host cannot run a trial. It is skipped, and the run is none the worse."""


@attrs.frozen
class Package:
    """A distribution that a contender needs, and what to give `pip install` to get it."""

    name: str
    pip_arguments: tuple[str, ...]
    other_builds: tuple[str, ...] = ()  # that will do as well

    def require(self) -> str:
        """The name of the build that is installed."""
        for name in self.name, *self.other_builds:
            if any(metadata.distributions(name=name)):
                return name
        install = shlex.join([sys.executable, "-m", "pip", "install", *self.pip_arguments])
        raise UnavailableError(f"not installed; get it with: {install}")


class Launcher:
    """How a trial's processes are started. This one starts them as they are."""

    def command(self) -> tuple[str, ...]:
        """The words to put before theirs. Raises `UnavailableError`."""
        return ()

    def prepare(self) -> None:
        """Runs in the new process, before the trial does."""


class MpiLauncher(Launcher):
    """Two ranks under MPICH's launcher for one host, which unlike its usual one listens on no port."""

    def command(self) -> tuple[str, ...]:
        Package("mpich", ("mpich",)).require()
        (found,) = [file for file in metadata.files("mpich") or () if file.name == "mpiexec.gforker"]
        return str(found.locate()), "-n", "2"


@attrs.frozen(kw_only=True)
class Contender:
    """What a trial measures. It is compared with the others that use the same medium."""

    name: str
    medium: Medium
    package: Package | None = None
    environment: Mapping[str, str] = attrs.field(factory=dict)
    launcher: Launcher = attrs.field(factory=Launcher)

    def require(self) -> None:
        """Raise `UnavailableError` if it is plain, without starting it, that this host cannot run it."""
        if self.package:
            self.package.require()
        self.launcher.command()


@attrs.frozen(kw_only=True)
class CacheContender(Contender):
    """One that moves blocks between two pools, and so can run any workload."""

    sender: "Callable[[Workload], Sender]"
    receiver: "Callable[[Workload, Any], Receiver]"


class Sender(Protocol):
    """Owns the source pool, in the prefill process. The defaults suit memory that is read one-sidedly."""

    pool: Pool
    contact: Any  # What the receiver needs in order to reach the pool.

    def meet(self, contact: Any) -> None:
        """Learn the receiver's `contact`, before the first round."""
        return

    def offer(self, transfers: list[Transfer]) -> None:
        """Get ready for a round's transfers. This is not timed."""
        return

    def serve(self, decode: Connection) -> None:
        """Do the source's share of the round, which is over when `decode` is readable."""
        return

    def close(self) -> None:
        """Release whatever would outlive the process."""
        return


class Receiver(Protocol):
    """Owns the destination pool, in the decode process."""

    pool: Pool
    contact: Any = None  # Only a sender that writes needs one.

    def pull(self, transfer: Transfer) -> None:
        """Go from block ids to delivered bytes. This call is what is timed."""

    def close(self) -> None:
        """Release whatever would outlive the process."""
        return


def family_of(name: str) -> str:
    """The library behind a contender: `memcpy` for `memcpy-2`."""
    return name.partition("-")[0]


def load(module: str, advice: str) -> ModuleType:
    """Import a library. One that is installed but does not load is skipped."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"does not load ({error}); {advice}") from error


def start_mpi() -> Any:
    """mpi4py's `MPI`. The first call returns only when both ranks have made it."""
    return load("mpi4py.MPI", advice="get it with: pip install '.[mpi]' mpich")


class MemcpySender(Sender):
    def __init__(self, workload: Workload) -> None:
        descriptor, memory = _shared_pool(workload)
        self.pool = source_in(memoryview(memory), workload)
        self.contact = f"/proc/{os.getpid()}/fd/{descriptor}"


class MemcpyReceiver(Receiver):
    """A C loop of `memcpy` between two shared pools, with no protocol around it."""

    def __init__(self, workload: Workload, contact: str, *, threads: int) -> None:
        self._workload = workload
        with open(contact, "r+b") as file:  # Only a writable mapping is faulted in at once.
            self._source = MappedMemory(file.fileno(), workload.pool_bytes, True)
        self._destination = memoryview(_shared_pool(workload)[1])
        self.pool = pool_in(self._destination, workload)
        self._shares = [
            slice(workload.pieces * thread // threads, workload.pieces * (thread + 1) // threads)
            for thread in range(threads)
        ]
        self._helpers = ThreadPoolExecutor(threads)

    def pull(self, transfer: Transfer) -> None:
        written = self._workload.piece_indices(transfer.destination)
        read = self._workload.source_piece_indices(transfer.source)

        def copy(share: slice) -> None:
            memcpy_pieces(
                self._destination,
                written[share].data,
                self._source,
                read[share].data,
                self._workload.piece_bytes,
            )

        own, *others = self._shares
        helping = [self._helpers.submit(copy, share) for share in others]
        copy(own)
        for helper in helping:
            helper.result()


def _shared_pool(workload: Workload) -> tuple[int, MappedMemory]:
    """Mapped as a cache that fsmkv allocates is, so that it has huge pages just when that does."""
    descriptor = linux.memfd_create("pool")
    return descriptor, MappedMemory(descriptor, workload.pool_bytes, True)


class _EngineSide:
    """fsmkv itself, through the public API and with default settings."""

    def __init__(
        self, workload: Workload, *, registered: bool = False, recorded: bool = False, **options: Any
    ) -> None:
        self._resources = contextlib.ExitStack()
        self._trace = None
        if recorded:
            folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="fsmkv-bench-"))
            self._trace = Path(folder, "trace.jsonl")
        self.engine = self._resources.enter_context(fsmkv.Engine(record=self._trace, **options))
        self.cache = (register if registered else allocate)(self.engine, workload)
        self.pool = pool_of(self.cache)

    def close(self) -> None:
        self._resources.close()


class EngineSender(_EngineSide, Sender):
    def __init__(self, workload: Workload, **options: Any) -> None:
        super().__init__(workload.source, **options)
        self.pool = moved_part(self.pool, workload)
        self.contact = self.engine.address
        self._keep = workload.tp > 1  # Only one of the destination's ranks will come.
        self._offers: list[fsmkv.Operation] = []

    def offer(self, transfers: list[Transfer]) -> None:
        self._offers = [
            self.engine.offer(each.key, self.cache, each.source.tolist(), keep=self._keep)
            for each in transfers
        ]

    def serve(self, decode: Connection) -> None:
        decode.poll(None)  # The engine's own threads do the serving.
        if self._keep:
            cancel_all(self._offers)
        else:
            require_success(offer.wait() for offer in self._offers)
        if self._trace:
            require_recording(self.engine)


class EngineReceiver(_EngineSide, Receiver):
    def __init__(self, workload: Workload, contact: str, **options: Any) -> None:
        super().__init__(workload, **options)
        self.source = contact

    def start(self, transfer: Transfer) -> fsmkv.Operation:
        return self.engine.pull(self.source, transfer.key, self.cache, transfer.destination.tolist())

    def pull(self, transfer: Transfer) -> None:
        require_success([self.start(transfer).wait()])


def layout_of(workload: Workload) -> fsmkv.Layout:
    """K and V count as layers of their own: side by side in a block, they would merge into one piece."""
    if workload.dealt:
        elements = workload.piece_bytes // np.float16().itemsize
        return fsmkv.Layout(workload.layers, 1, elements, "float16", workload.rows, kv=1, cp=workload.tp)
    token_elements = workload.source.block_bytes // (_BLOCK_TOKENS * np.float16().itemsize)
    head_dim = math.gcd(token_elements, _MOST_HEAD_DIM)
    return fsmkv.Layout(
        layers=workload.layers,
        kv=1,
        kv_heads=token_elements // head_dim,
        head_dim=head_dim,
        dtype="float16",
        block_tokens=_BLOCK_TOKENS,
        tp=workload.tp,
    )


def allocate(engine: fsmkv.Engine, workload: Workload, device: str = "cpu") -> fsmkv.Cache:
    order = "HND" if workload.rows == 1 else "NHD"
    return engine.allocate(layout_of(workload), blocks=workload.pool_blocks, order=order, device=device)


def register(engine: fsmkv.Engine, workload: Workload) -> fsmkv.Cache:
    """A cache in the same kind of memory that other libraries are given."""
    layout = layout_of(workload)
    elements = np.frombuffer(private_memory(workload), np.float16)
    blocks = workload.layers, workload.pool_blocks, 1
    if workload.rows == 1:
        return engine.register(
            layout, list(elements.reshape(*blocks, -1, layout.block_tokens, layout.head_dim))
        )
    return engine.register(
        layout, list(elements.reshape(*blocks, layout.block_tokens, -1, layout.head_dim).swapaxes(3, 4))
    )


def pool_of(cache: fsmkv.Cache) -> Pool:
    return [layer.ravel("K").reshape(cache.blocks, -1).view(np.uint64) for layer in cache.layers]


def require_success(outcomes: Iterable[fsmkv.Outcome | None]) -> None:
    for outcome in outcomes:
        if outcome is None:
            raise TrialError("an operation gave no outcome")
        if not outcome.ok:
            raise TrialError(f"{outcome.status.name}: {outcome.reason}")


def require_recording(engine: fsmkv.Engine) -> None:
    """A trace that has stopped costs nothing, and would flatter the figures."""
    if (state := engine.stats()["trace"]) != "recording":
        raise TrialError(f"the trace has {state}")


def keep_busy(engine: fsmkv.Engine, count: int, in_flight: int, start: Callable[[int], object]) -> None:
    """See `count` operations through, starting the next as soon as one ends."""
    begun = ended = 0
    while ended < count:
        while begun < min(count, ended + in_flight):
            start(begun)
            begun += 1
        outcomes = engine.poll(None)
        require_success(outcomes)
        ended += len(outcomes)


def cancel_all(kept_offers: Iterable[fsmkv.Operation]) -> None:
    for offer in kept_offers:
        offer.cancel()
        offer.wait()


def _memcpy(threads: int) -> CacheContender:
    receiver = partial(MemcpyReceiver, threads=threads)
    return CacheContender(name=f"memcpy-{threads}", medium="shm", sender=MemcpySender, receiver=receiver)


def engine_contender(name: str, medium: Medium, **options: Any) -> CacheContender:
    """The options are `registered`, `recorded` and `Engine`'s. The transport defaults to the medium."""
    options = {"transport": medium} | options
    sender, receiver = partial(EngineSender, **options), partial(EngineReceiver, **options)
    return CacheContender(name=name, medium=medium, sender=sender, receiver=receiver)


def _over_a_library(transport: str, medium: Medium, distribution: str, *other_builds: str) -> CacheContender:
    return attrs.evolve(
        engine_contender(f"fsmkv-{transport}", medium, transport=transport),
        package=Package(distribution, (f".[{medium}]",), other_builds),
        environment=UCX_ON_LOOPBACK,
        launcher=MpiLauncher() if medium == "mpi" else Launcher(),
    )


FSMKV_SHM = engine_contender("fsmkv-shm", "shm")
FSMKV_RECORDED = engine_contender("fsmkv-recorded", "shm", recorded=True)
FSMKV_TCP = engine_contender("fsmkv-tcp", "tcp")
CONTENDERS = (
    _memcpy(threads=1),
    _memcpy(threads=2),
    FSMKV_SHM,
    engine_contender("fsmkv-registered", "shm", registered=True),
    FSMKV_RECORDED,
    FSMKV_TCP,
    _over_a_library("ucx", "ucx", "ucxx-cu12", "ucxx-cu13"),
    _over_a_library("nixl", "nixl", "nixl-cu12", "nixl-cu13"),
    _over_a_library("nixl-direct", "nixl", "nixl-cu12", "nixl-cu13"),
    _over_a_library("mpi", "mpi", "mpi4py"),
)
