"""MPI, through mpi4py: each chunk is a message between two ranks of one job.

Two ranks that link have a communicator of their own, so that the application's wildcard receives never take a
chunk. Only those two take part in making it, and their links share it, each with tags of its own.
"""

import asyncio
import ctypes
import functools
import itertools
import os
import secrets
import threading
from concurrent.futures import Future
from typing import Any

import msgspec

from fsmkv.errors import Error
from fsmkv.gpu.memory import Buffer
from fsmkv.native import threads
from fsmkv.transports.base import TransportContext, UnreachableError
from fsmkv.transports.library import Endpoint, Request, SlotMemory, default_variables, load
from fsmkv.transports.staging import StagedTransport

_LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "OMPI_MCA_btl_tcp_if_include": "lo"}
# How many ranks are on this host and in all, as the launchers of MPICH and Open MPI say.
_COUNTS = ("MPI_LOCALNRANKS", "PMI_SIZE"), ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")
_JOB_NAMES = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID"


class Address(msgspec.Struct, frozen=True, array_like=True):
    """What one end of a link tells the other."""

    job: str
    process: str
    is_published: bool
    rank: int
    ranks: int
    tag: int


class World:
    """This process's place in its job."""

    def __init__(self, mpi: Any) -> None:
        self.pid = os.getpid()
        self.rank, self.ranks = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
        self.tags = itertools.count()
        self._mpi = mpi
        self._pairs: dict[int, Future[Any]] = {}  # by the other's rank, which may be this one
        self._everyone = mpi.COMM_WORLD.Get_group()
        self.process = f"fsmkv-{secrets.token_hex(12)}"
        # MPI gives a job no name. Most launchers do; under MPICH's, only a job's own ranks see what one of
        # them publishes. That is not tried under others, as some never answer.
        self.job = " ".join(os.environ.get(name, "") for name in _JOB_NAMES)
        self.is_published = "MPI_LOCALNRANKS" in os.environ and self.ranks > 1
        if self.is_published:
            mpi.Publish_name(self.process, self.process)

    def pair_with(self, rank: int) -> Future[Any]:
        """MPI cannot stop making a communicator, so one that a link has left half made serves the next."""
        made: Future[Any] = Future()
        made.set_running_or_notify_cancel()
        if self._pairs.setdefault(rank, made) is made:
            maker = threading.Thread(target=self._make_pair, args=(rank, made), name="fsmkv-mpi", daemon=True)
            try:
                threads.start(maker)
            except RuntimeError as problem:
                del self._pairs[rank]  # so that the next link tries again
                made.set_exception(problem)
                return made
        return self._pairs[rank]

    def _make_pair(self, rank: int, made: Future[Any]) -> None:
        """It waits for the peer. Pairs that one rank makes at the same time must differ in their tags."""
        try:
            two = self._everyone.Incl(sorted({self.rank, rank}))
            communicator = self._mpi.COMM_WORLD.Create_group(two, self.rank + rank)
            two.Free()
            made.set_result(communicator)
        except self._mpi.Exception as problem:
            made.set_exception(problem)


_world_of = functools.cache(World)
_starting = threading.Lock()


def start(*, on_loopback: bool) -> Any:
    """Importing starts MPI for the whole process, which needs the network if its job spans hosts."""
    with default_variables(**(_LOOPBACK if on_loopback and _is_all_here() else {})):
        return load(MpiTransport.name, "mpi4py.MPI")


class MpiTransport(StagedTransport):
    name = "mpi"

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        with _starting:
            self._mpi = mpi = start(on_loopback=context.loopback_only)
            if not mpi.Is_initialized() or mpi.Is_finalized() or mpi.Query_thread() < mpi.THREAD_MULTIPLE:
                raise Error('transport="mpi" needs MPI to be running, with the thread level "multiple"')
            self._world = _world_of(mpi)
        if self._world.pid != os.getpid():
            raise Error('transport="mpi" cannot be used in a process that was forked after MPI started')

    def new_address(self) -> bytes:
        world = self._world
        tag = next(world.tags) % self._mpi.COMM_WORLD.Get_attr(self._mpi.TAG_UB)
        address = Address(world.job, world.process, world.is_published, world.rank, world.ranks, tag)
        return msgspec.msgpack.encode(address)

    async def open_endpoint(self, ours: bytes, theirs: bytes) -> Endpoint:
        we, they = (msgspec.msgpack.decode(address, type=Address) for address in (ours, theirs))
        if they.process != we.process and not self._is_in_our_job(we, they):
            places = f"rank {we.rank} of {we.ranks} and rank {they.rank} of {they.ranks}"
            raise UnreachableError(f"the two are {places} in different MPI jobs: start both with one mpiexec")
        communicator = await asyncio.wrap_future(self._world.pair_with(they.rank))
        return MpiEndpoint(self._mpi, communicator, we.tag, they.tag)

    def takes_device_memory(self) -> bool:
        """Open MPI and MPICH both say whether they are CUDA-aware, though mpi4py does not pass that on."""
        query = getattr(ctypes.CDLL(self._mpi.__file__), "MPIX_Query_cuda_support", None)
        return bool(query and query())

    def progress(self) -> None:
        """Testing a request does that."""

    def stop_library(self) -> None:
        """MPI belongs to the process."""

    def _is_in_our_job(self, we: Address, they: Address) -> bool:
        is_alike = (they.job, they.ranks, they.is_published) == (we.job, we.ranks, we.is_published)
        if not is_alike or they.rank == we.rank:
            return False
        try:
            return not they.is_published or bool(self._mpi.Lookup_name(they.process))
        except self._mpi.Exception:
            return False


class MpiEndpoint(Endpoint):
    def __init__(self, mpi: Any, communicator: Any, our_tag: int, their_tag: int) -> None:
        self._mpi, self._communicator = mpi, communicator
        self._peer = communicator.size - 1 - communicator.rank
        self._our_tag, self._their_tag = our_tag, their_tag
        self._receives: list[Any] = []

    def send(self, place: int, chunk: SlotMemory) -> Request:
        self._require_mpi()
        return functools.partial(
            self._test, self._communicator.Isend(self._wrap(chunk), self._peer, self._their_tag)
        )

    def receive(self, place: int, chunk: SlotMemory) -> Request:
        self._require_mpi()
        receive = self._communicator.Irecv(self._wrap(chunk), self._peer, self._our_tag)
        self._receives = [*filter(None, self._receives), receive]  # one that has ended is false
        return functools.partial(self._test, receive)

    def close(self) -> None:
        if not self._mpi.Is_finalized():
            for receive in filter(None, self._receives):
                receive.Cancel()

    def _wrap(self, chunk: SlotMemory) -> object:
        """By address, since mpi4py would have CuPy synchronise with the default stream."""
        return (
            self._mpi.buffer.fromaddress(chunk.address, chunk.nbytes) if isinstance(chunk, Buffer) else chunk
        )

    def _test(self, request: Any) -> bool:
        self._require_mpi()
        return bool(request.Test())

    def _require_mpi(self) -> None:
        """Any other call would abort the process."""
        if self._mpi.Is_finalized():
            raise RuntimeError("MPI was finalized before the engine was closed")


def _is_all_here() -> bool:
    is_under_slurm = os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1"
    counts = [(os.environ.get(here), os.environ.get(everywhere)) for here, everywhere in _COUNTS]
    return not is_under_slurm and all(here is None or here == everywhere for here, everywhere in counts)
