"""Each process of an MPI job is one rank, prefill's first. The router shares a process with the first of all.

MPI carries only the router's address and a fresh secret. It has no descriptor to sleep on, so orders and
reports go by channels, as in any other run.
"""

import contextlib
import os
import secrets
import shutil
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any, NamedTuple, NoReturn

from fsmkv.cli import children, units
from fsmkv.cli.run import channel, display
from fsmkv.cli.run.launching import rendezvous
from fsmkv.cli.run.launching.rendezvous import RENDEZVOUS_SECONDS, Reception
from fsmkv.cli.run.messages import Joining, Site, narrow
from fsmkv.cli.run.plan import Options, PlanError
from fsmkv.cli.run.rank import worker
from fsmkv.cli.run.routing.ranks import Rank
from fsmkv.cli.run.serving import Invocation, serve
from fsmkv.cli.run.sides import Place, Role
from fsmkv.cli.run.summary import Summary
from fsmkv.runtime import addresses
from fsmkv.transports import mpi

_INSTALL = "pip install '.[mpi]'"
_OWN_SIZE_VARIABLE = "FSMKV_MPI_SIZE"  # for an mpiexec that sets none of the others
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", _OWN_SIZE_VARIABLE)


class _Invitation(NamedTuple):
    address: str
    secret: bytes
    places: Sequence[Place]


def launched_size() -> int:
    """How many processes mpiexec has started, this one among them, or 0. It does not load MPI."""
    names = (*_SIZE_VARIABLES, "SLURM_NTASKS") if "PMIX_RANK" in os.environ else _SIZE_VARIABLES
    return next((int(size) for name in names if (size := os.environ.get(name, "")).isdecimal()), 0)


def find_mpiexec() -> str | None:
    """One that pip has installed beside this Python comes first."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))


def start_again_under_mpiexec(options: Options) -> NoReturn:
    """Raises `PlanError`."""
    _require_mpi4py("--transport mpi")
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise PlanError("--transport mpi needs mpiexec, and there is none. To install one: pip install mpich")
    # MPICH's usual launcher listens on every interface. This one opens no port.
    mpiexec = shutil.which(f"{mpiexec}.gforker") or mpiexec
    size = str(len(options.places(*Role)))
    display.show_note(f"Starting again under {mpiexec} -n {size}")
    command = [mpiexec, "-n", size, *children.python("fsmkv"), *sys.argv[1:]]
    try:
        os.execve(mpiexec, command, children.environment() | {_OWN_SIZE_VARIABLE: size})
    except OSError as error:
        raise PlanError(f"{mpiexec} could not start: {error.strerror}") from None


def run(invocation: Invocation) -> Summary | None:
    """The result, in the first process. That one also speaks for all if the run is refused."""
    _require_mpi4py("running under mpiexec")
    from mpi4py.run import set_abort_status

    library = mpi.start(on_loopback=True)
    world = library.COMM_WORLD
    hosts = world.allgather(library.Get_processor_name())
    must_abort = True
    try:
        summary = (_follow if world.rank else _route)(invocation, world, hosts)
        must_abort = bool(summary and summary.error)
        return summary
    except PlanError:
        must_abort = False
        raise
    finally:
        if must_abort:  # Leaving MPI in good order waits for every process, and a lost one may never come.
            set_abort_status(1)


def _route(invocation: Invocation, world: Any, hosts: list[str]) -> Summary:
    places, secret = invocation.options.places(*Role), secrets.token_bytes(32)
    site = _site(invocation, hosts, 0, secret)
    with ExitStack() as stack:
        invitation = None
        try:
            _require_one_process_a_rank(invocation.options, world.size)
            here = [place for place, host in zip(places, hosts, strict=True) if host == hosts[0]]
            plan, requests = invocation.prepare(here, *Role)
            reception = stack.enter_context(contextlib.closing(Reception(site.listen, secret)))
            invitation = _Invitation(
                addresses.join(site.advertise or reception.host, reception.port), secret, places
            )
        finally:
            world.bcast(invitation)
        ranks = [stack.enter_context(_rank_on_a_thread(places[0], site))]
        while len(ranks) < len(places):
            if not (caller := reception.admit(RENDEZVOUS_SECONDS)):
                raise PlanError(f"only {len(ranks)} of the ranks reached the router at {invitation.address}")
            number = narrow(stack.enter_context(caller).receive(), Joining).number
            ranks.append(Rank(places[number], caller, f"MPI rank {number}"))
        reception.close()
        return serve(plan, requests, ranks)


def _follow(invocation: Invocation, world: Any, hosts: list[str]) -> None:
    invitation: _Invitation | None = world.bcast(None)
    if invitation:
        with rendezvous.call(invitation.address, invitation.secret) as to_router:
            to_router.send(Joining(world.rank))
            site = _site(invocation, hosts, world.rank, invitation.secret)
            worker.work(to_router, invitation.places[world.rank], site)


@contextlib.contextmanager
def _rank_on_a_thread(place: Place, site: Site) -> Iterator[Rank]:
    ours, theirs = channel.pair()
    thread = threading.Thread(target=worker.work, args=(theirs, place, site), name=str(place), daemon=True)
    thread.start()
    try:
        with ours:
            yield Rank(place, ours, "MPI rank 0")
    finally:
        thread.join(RENDEZVOUS_SECONDS)


def _site(invocation: Invocation, hosts: list[str], number: int, secret: bytes) -> Site:
    if len(set(hosts)) == 1:
        return invocation.site(secret=secret)
    # On its own host a name often stands for loopback, so it is good for dialling but not for listening.
    return invocation.site("0.0.0.0:0", hosts[number], secret)


def _require_mpi4py(purpose: str) -> None:
    if not find_spec("mpi4py"):
        raise PlanError(f"{purpose} needs mpi4py. To install it: {_INSTALL}")


def _require_one_process_a_rank(options: Options, size: int) -> None:
    if size != launched_size():
        raise PlanError(
            f"mpiexec started {launched_size()} processes, but mpi4py sees {size}: use the mpiexec of the "
            "MPI library that mpi4py loads"
        )
    prefill, decode = options.prefill, options.decode
    if size != (needed := prefill.ranks + decode.ranks):
        raise PlanError(
            f"this MPI job has {units.count(size, 'rank')}, but --prefill {prefill} and --decode {decode} "
            f"need {prefill.ranks} and {decode.ranks}: use mpiexec -n {needed}"
        )
