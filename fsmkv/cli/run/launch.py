"""The three ways to bring a router and its ranks together.

- On one host, every rank is a child of the router.
- On two hosts, each has one side, and both are given the same run. The host that listens has the router. The
  one that calls starts its own ranks, each with its own connection to the router, and is told the result.
- In an MPI job, each process is one rank, prefill's first, and the router shares a process with the first of
  all. MPI carries only the router's address and a fresh secret, as it has no descriptor to sleep on.

A process that is not the router's child proves a secret before it has a connection, as engines do.
"""

import asyncio
import contextlib
import hashlib
import os
import secrets
import shutil
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import attrs
import msgspec

from fsmkv.cli import SECRET_VARIABLE, children, given_secret, output
from fsmkv.cli.run.messages import (
    Finished,
    HostOptions,
    Joining,
    Proposal,
    Start,
    Stopped,
    Summary,
    narrow,
    receive,
    send,
    set_timeout,
)
from fsmkv.cli.run.plan import Options, Place, Plan, PlanError, Role, make_plan, prepare_trace_folder
from fsmkv.cli.run.rank import run_rank
from fsmkv.cli.run.report import Totals, show_note, show_plan, show_progress
from fsmkv.cli.run.router import Rank, RankLostError, RankProcess, Router, make_ready, start_here, stop_all
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.outcome import Status
from fsmkv.errors import Error
from fsmkv.runtime import addresses, handshake, negotiation
from fsmkv.runtime.handshake import Line, RefusedError, prove_as_dialer, prove_as_listener
from fsmkv.transports import mpi, room
from fsmkv.workload.files import read_workload
from fsmkv.workload.requests import MAX_REQUESTS, Request, WorkloadError, generate_workload

GENERATED_REQUESTS = 200

RENDEZVOUS_SECONDS = 60.0
REDIAL_SECONDS = 0.2
SILENCE_SECONDS = 30
"""A host that acknowledges nothing for this long has gone."""

_PURPOSE = b" for a router"  # so that an engine's port cannot be taken for a router's
_INSTALL_MPI = "pip install '.[mpi]'"
_OWN_SIZE_VARIABLE = "FSMKV_MPI_SIZE"  # for an mpiexec that sets none of the others
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", _OWN_SIZE_VARIABLE)


@attrs.frozen
class Invocation:
    """A command line."""

    options: Options
    workload: Path | None
    requests: int | None
    record: Path | None

    def host_options(
        self, listen: str = "127.0.0.1:0", advertise: str | None = None, secret: bytes = b""
    ) -> HostOptions:
        record = None if self.record is None else os.fsencode(self.record)
        return HostOptions(listen, advertise, secret, record)

    def prepare(self, here: Sequence[Place], *roles: Role) -> tuple[Plan, Sequence[Request]]:
        """Read the workload, fit the ranks that are `here` into this host, and show the plan.

        The traces of these `roles` are to be in this host's folder. Raises `PlanError`.
        """
        notes: list[str] = []
        source, requests = self._read_workload(notes)
        plan = make_plan(self.options, here, requests, room.free_memory())
        earlier = self.record and prepare_trace_folder(self.record, roles)
        show_plan(plan, source, len(requests), notes, self.record, earlier)
        return plan, requests

    def _read_workload(self, notes: list[str]) -> tuple[str, Sequence[Request]]:
        if self.workload is None:
            seed, enough = self.options.seed, min(self.options.fewest_requests, MAX_REQUESTS)
            count = self.requests or max(GENERATED_REQUESTS, enough)
            return f"from seed {seed}", generate_workload(count, seed)
        try:
            is_paced = self.options.speed is not None
            requests = read_workload(self.workload, self.requests, needs_times=is_paced, note=notes.append)
        except WorkloadError as error:
            raise PlanError(f"{self.workload}: {error}") from None
        return f"from {self.workload}", requests


def on_one_host(invocation: Invocation) -> Summary:
    places = invocation.options.places(*Role)
    plan, requests = invocation.prepare(places, *Role)
    with start_here(places, invocation.host_options()) as ranks:
        return _serve(plan, requests, ranks)


def _serve(plan: Plan, requests: Sequence[Request], ranks: Sequence[Rank]) -> Summary:
    """Raises `PlanError` if a rank cannot set itself up."""
    totals = Totals(plan, requests)
    try:
        with show_progress(totals, len(requests)) as update:
            totals.transport = "+".join(sorted(make_ready(plan, ranks)))
            totals.start_clock()
            for served in Router(plan, ranks, requests).serve(len(requests)):
                totals.add(served)
                update()
    except RankLostError as error:
        return totals.summary(str(error))
    return totals.summary()


class _RouterListener:
    """A router's listening socket. Raises `PlanError`."""

    def __init__(self, address: str, secret: bytes) -> None:
        try:
            self._socket = negotiation.listen(address, has_chosen_a_secret=bool(secret), advertises=True)
        except Error as error:
            raise PlanError(str(error)) from None
        self._secret = secret
        self.host, self.port = _host_and_port(self._socket.getsockname())

    def close(self) -> None:
        self._socket.close()

    def admit(self, seconds: float) -> Connection | None:
        """The next caller that knows the secret, if one comes within about that time."""
        deadline = time.monotonic() + seconds
        while wait([self._socket], max(0.0, deadline - time.monotonic())):
            try:
                return _authenticated(self._socket.accept()[0], _prove_as_router, self._secret)
            except RefusedError as refusal:
                show_note(f"A caller was turned away: {refusal}")
            except OSError:
                pass  # Port probes end this way.
            if time.monotonic() > deadline:
                break
        return None


def _call_router(address: str, secret: bytes) -> Connection:
    """Try for a while, as the router may be the later to start. Raises `PlanError`."""
    endpoint = addresses.split("address", address)
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    while True:
        try:
            return _authenticated(
                socket.create_connection(endpoint, HANDSHAKE_SECONDS), _prove_as_caller, secret
            )
        except (RefusedError, socket.gaierror, UnicodeError) as problem:
            raise PlanError(f"cannot join the run at {address}: {problem}") from None
        except OSError as problem:
            if time.monotonic() > deadline:
                cause = problem.strerror or "no answer"
                waited = f"{RENDEZVOUS_SECONDS:g} s"
                raise PlanError(f"no run was found at {address} in {waited}: {cause}") from None
        time.sleep(REDIAL_SECONDS)


def _near_host(connection: Connection) -> str:
    """This host's address, on the network that the other end is known to reach."""
    with children.as_socket(connection) as end:
        return _host_and_port(end.getsockname())[0]


def _far_end(connection: Connection) -> tuple[str, int]:
    with children.as_socket(connection) as end:
        return _host_and_port(end.getpeername())


def _host_and_port(endpoint: Any) -> tuple[str, int]:
    host, _ = socket.getnameinfo(endpoint, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return str(addresses.as_ip(host)), endpoint[1]


async def _prove_as_router(line: Line, secret: bytes) -> None:
    await prove_as_listener(line, secret + _PURPOSE)
    if not secret:
        await handshake.vouch_as_listener(line, trusts_all=False)


async def _prove_as_caller(line: Line, secret: bytes) -> None:
    await prove_as_dialer(line, secret + _PURPOSE)
    if not (secret or await handshake.vouch_as_dialer(line)):
        raise RefusedError(Status.DENIED, "it is another user's, and there is no secret")


def _authenticated(
    connection: socket.socket, prove: Callable[[Line, bytes], Awaitable[None]], secret: bytes
) -> Connection:
    async def prove_in_time() -> None:
        await asyncio.wait_for(prove(Line(connection), secret), HANDSHAKE_SECONDS)

    try:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            connection.setsockopt(socket.IPPROTO_TCP, option, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
        asyncio.run(prove_in_time())
    except BaseException:
        connection.close()
        raise
    connection.setblocking(True)
    return Connection(connection.detach())


def as_listening_host(invocation: Invocation, role: Role, address: str) -> Summary:
    secret = _secret(address)
    places = invocation.options.places(role)
    with ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(_RouterListener(address, secret)))
        plan, requests = invocation.prepare(places, role)
        show_note(f"Waiting for the other side at {addresses.join(listener.host, listener.port)}")
        while not (caller := listener.admit(RENDEZVOUS_SECONDS)):
            pass
        stack.enter_context(caller)
        try:
            plan, ranks = _welcome(listener, caller, _proposal(role, plan, requests), stack)
            listener.close()
            ranks += stack.enter_context(start_here(places, _two_host_options(invocation, caller, secret)))
            summary = _serve(plan, requests, ranks)
        except PlanError as error:
            send(caller, Stopped(str(error)))
            raise
        send(caller, Finished(summary))
        return summary


def as_calling_host(invocation: Invocation, role: Role, address: str) -> Summary:
    secret = _secret(address)
    places = invocation.options.places(role)
    plan, requests = invocation.prepare(places, role)
    show_note(f"Calling the other side at {address}")
    with ExitStack() as stack:
        router = stack.enter_context(_call_router(address, secret))
        host_options = _two_host_options(invocation, router, secret)
        endpoint = addresses.join(*_far_end(router))
        processes: list[RankProcess] = []
        stack.callback(stop_all, processes)
        send(router, _proposal(role, plan, requests))
        try:
            plan = narrow(_hear(router), Start).plan
            for place in places:
                processes.append(RankProcess(place, host_options, _call_router(endpoint, secret)))
            show_note("Serving. The other side shows the progress.")
            summary = narrow(_hear(router), Finished).summary
        except EOFError:
            lost = f"the other side, at {address}, has ended, or can no longer be reached"
            return Totals(plan, requests).summary(lost)
        # The router can tell only that a rank on this host has gone, and not why.
        crashed = next((process for process in processes if process.has_crashed), None)
        return msgspec.structs.replace(summary, error=crashed.describe_end()) if crashed else summary


def _welcome(
    listener: _RouterListener, caller: Connection, ours: Proposal, stack: ExitStack
) -> tuple[Plan, list[Rank]]:
    """Agree on a plan, and admit the caller's ranks, which come in order."""
    try:
        home = f"on {_far_end(caller)[0]}"
        set_timeout(caller, RENDEZVOUS_SECONDS)
        theirs = narrow(receive(caller), Proposal)
    except (EOFError, OSError):
        raise PlanError("the other side has ended, or has another version of fsmkv") from None
    plan = agree(ours, theirs)
    send(caller, Start(plan))
    ranks = []
    for place in plan.options.places(theirs.role):
        if not (connection := listener.admit(RENDEZVOUS_SECONDS)):
            raise PlanError(f"the {place} process ({home}) did not call within {RENDEZVOUS_SECONDS:g} s")
        ranks.append(Rank(place, stack.enter_context(connection), home))
    return plan, ranks


def agree(ours: Proposal, theirs: Proposal) -> Plan:
    """The plan that fits both hosts. Raises `PlanError`."""
    if ours.role is theirs.role:
        raise PlanError(f"both hosts have --side {ours.role}")
    differences = []
    for name in Options.__struct_fields__:
        one, other = (getattr(side.plan.options, name) for side in (ours, theirs))
        if one != other:
            option = "--" + name.replace("_", "-")
            differences.append(f"{option} is {one} for {ours.role} and {other} for {theirs.role}")
    if ours.workload != theirs.workload:
        differences.append("their requests differ")
    if differences:
        raise PlanError(f"both hosts must be given the same run, but {'; '.join(differences)}")
    blocks = min(ours.plan.pool_blocks, theirs.plan.pool_blocks)
    return msgspec.structs.replace(
        ours.plan, pool_blocks=blocks, slots=min(ours.plan.slots, theirs.plan.slots)
    )


def _proposal(role: Role, plan: Plan, requests: Sequence[Request]) -> Proposal:
    return Proposal(role, plan, hashlib.sha256(msgspec.msgpack.encode(requests)).digest())


def _hear(router: Connection) -> Start | Finished:
    message = receive(router)
    if isinstance(message, Stopped):
        raise PlanError(message.cause)
    return message if isinstance(message, Start) else narrow(message, Finished)


def _two_host_options(invocation: Invocation, to_other_host: Connection, secret: bytes) -> HostOptions:
    return invocation.host_options(addresses.join(_near_host(to_other_host), 0), secret=secret)


def _secret(address: str) -> bytes:
    secret = given_secret()
    host, _ = addresses.split("address", address, any_port=True)
    if not (secret or addresses.is_loopback(host)):
        raise PlanError(f"{host} is not loopback, so set {SECRET_VARIABLE} to the same secret on both hosts")
    return secret


class _RouterDetails(NamedTuple):
    address: str
    secret: bytes
    places: Sequence[Place]


def mpi_job_size() -> int:
    """How many processes mpiexec has started, this one among them, or 0. It does not load MPI."""
    names = (*_SIZE_VARIABLES, "SLURM_NTASKS") if "PMIX_RANK" in os.environ else _SIZE_VARIABLES
    return next((int(size) for name in names if (size := os.environ.get(name, "")).isdecimal()), 0)


def start_again_under_mpiexec(options: Options) -> NoReturn:
    """Raises `PlanError`."""
    _require_mpi4py("--transport mpi")
    mpiexec = children.find_mpiexec()
    if mpiexec is None:
        raise PlanError("--transport mpi needs mpiexec, and there is none. To install one: pip install mpich")
    # MPICH's usual launcher listens on every interface. This one opens no port.
    mpiexec = shutil.which(f"{mpiexec}.gforker") or mpiexec
    size = str(len(options.places(*Role)))
    show_note(f"Starting again under {mpiexec} -n {size}")
    command = [mpiexec, "-n", size, *children.python("fsmkv"), *sys.argv[1:]]
    try:
        os.execve(mpiexec, command, children.environment() | {_OWN_SIZE_VARIABLE: size})
    except OSError as error:
        raise PlanError(f"{mpiexec} could not start: {error.strerror}") from None


def as_mpi_job(invocation: Invocation) -> Summary | None:
    """The result, in the first process. That one also speaks for all if the run is refused."""
    _require_mpi4py("running under mpiexec")
    from mpi4py.run import set_abort_status

    library = mpi.start(on_loopback=True)
    world = library.COMM_WORLD
    hosts = world.allgather(library.Get_processor_name())
    must_abort = True
    try:
        summary = (_join_mpi_job if world.rank else _lead_mpi_job)(invocation, world, hosts)
        must_abort = bool(summary and summary.error)
        return summary
    except PlanError:
        must_abort = False
        raise
    finally:
        if must_abort:  # Leaving MPI in good order waits for every process, and a lost one may never come.
            set_abort_status(1)


def _lead_mpi_job(invocation: Invocation, world: Any, hosts: list[str]) -> Summary:
    places, secret = invocation.options.places(*Role), secrets.token_bytes(32)
    host_options = _mpi_host_options(invocation, hosts, 0, secret)
    with ExitStack() as stack:
        details = None
        try:
            _require_one_process_a_rank(invocation.options, world.size)
            here = [place for place, host in zip(places, hosts, strict=True) if host == hosts[0]]
            plan, requests = invocation.prepare(here, *Role)
            listener = stack.enter_context(contextlib.closing(_RouterListener(host_options.listen, secret)))
            address = addresses.join(host_options.advertise or listener.host, listener.port)
            details = _RouterDetails(address, secret, places)
        finally:
            world.bcast(details)
        ranks = [stack.enter_context(_rank_on_a_thread(places[0], host_options))]
        while len(ranks) < len(places):
            if not (caller := listener.admit(RENDEZVOUS_SECONDS)):
                raise PlanError(f"only {len(ranks)} of the ranks reached the router at {details.address}")
            number = narrow(receive(stack.enter_context(caller)), Joining).number
            ranks.append(Rank(places[number], caller, f"MPI rank {number}"))
        listener.close()
        return _serve(plan, requests, ranks)


def _join_mpi_job(invocation: Invocation, world: Any, hosts: list[str]) -> None:
    details: _RouterDetails | None = world.bcast(None)
    if details:
        with _call_router(details.address, details.secret) as to_router:
            send(to_router, Joining(world.rank))
            host_options = _mpi_host_options(invocation, hosts, world.rank, details.secret)
            run_rank(to_router, details.places[world.rank], host_options)


@contextlib.contextmanager
def _rank_on_a_thread(place: Place, host_options: HostOptions) -> Iterator[Rank]:
    ours, theirs = Pipe()
    thread = threading.Thread(
        target=run_rank, args=(theirs, place, host_options), name=str(place), daemon=True
    )
    thread.start()
    try:
        with ours:
            yield Rank(place, ours, "MPI rank 0")
    finally:
        thread.join(RENDEZVOUS_SECONDS)


def _mpi_host_options(invocation: Invocation, hosts: list[str], number: int, secret: bytes) -> HostOptions:
    if len(set(hosts)) == 1:
        return invocation.host_options(secret=secret)
    # On its own host a name often stands for loopback, so it is good for dialling but not for listening.
    return invocation.host_options("0.0.0.0:0", hosts[number], secret)


def _require_mpi4py(purpose: str) -> None:
    if not find_spec("mpi4py"):
        raise PlanError(f"{purpose} needs mpi4py. To install it: {_INSTALL_MPI}")


def _require_one_process_a_rank(options: Options, size: int) -> None:
    if size != mpi_job_size():
        raise PlanError(
            f"mpiexec started {mpi_job_size()} processes, but mpi4py sees {size}: use the mpiexec of the "
            "MPI library that mpi4py loads"
        )
    prefill, decode = options.prefill, options.decode
    if size != (needed := prefill.ranks + decode.ranks):
        raise PlanError(
            f"this MPI job has {output.count(size, 'rank')}, but --prefill {prefill} and --decode {decode} "
            f"need {prefill.ranks} and {decode.ranks}: use mpiexec -n {needed}"
        )
