"""The transfers that the doctor tries, what each needs, and what to do if it fails."""

from importlib.util import find_spec

import attrs

from fsmkv.cli.doctor import apart
from fsmkv.cli.doctor.findings import Finding
from fsmkv.cli.output import Grade
from fsmkv.cli.run.launching.mpi_job import find_mpiexec

_UNIX_SOCKETS = "Let processes of this user make Unix sockets, and connect to each other on 127.0.0.1."
_UCX = "Check the UCX_ variables, and run again with UCX_LOG_LEVEL=info. To reinstall: "


@attrs.frozen
class Trial:
    transport: str
    way: str  # how the bytes go
    remedy: str
    modules: tuple[str, ...] = ()  # it needs one of them
    install: str = ""
    is_registered: bool = False
    device: str = "cpu"


TRIALS = {
    "shm": Trial("shm", "from an allocated cache", _UNIX_SOCKETS),
    "shm-registered": Trial("shm", "from a registered cache", _UNIX_SOCKETS, is_registered=True),
    "tcp": Trial("tcp", "over TCP", "Bring the loopback interface up, and let the firewall pass 127.0.0.1."),
    "ucx": Trial("ucx", "through UCXX", _UCX, ("ucxx",), "pip install '.[ucx]'"),
    "nixl": Trial("nixl", "through NIXL", _UCX, ("nixl_cu12", "nixl_cu13"), "pip install '.[nixl]'"),
    "mpi": Trial(
        "mpi",
        "under mpiexec",
        "Use the mpiexec of the MPI library that mpi4py loads. To get a matching pair: ",
        ("mpi4py",),
        "pip install '.[mpi]' mpich",
    ),
    "gpu": Trial(
        "shm",
        "from cuda:0 to cuda:0",
        "Install the extra for the CUDA version that nvidia-smi shows, and only that one: ",
        ("cupy",),
        "pip install '.[cuda12]' or '.[cuda13]'",
        device="cuda:0",
    ),
}


async def attempt(name: str, timeout: float) -> Finding:
    trial = TRIALS[name]
    if trial.modules and not any(map(find_spec, trial.modules)):
        return Finding(name, Grade.ABSENT, f"{trial.modules[0]} is not installed.", trial.install)
    # The two are siblings, as a server's are: the kernel may let a parent read what a sibling cannot.
    commands = [apart.command(timeout, role, name) for role in ("receive", "send")]
    if trial.transport == "mpi":
        if not (mpiexec := find_mpiexec()):
            return Finding(name, Grade.ABSENT, "mpi4py is installed, but there is no mpiexec.", trial.install)
        commands = [[mpiexec, "-n", "2", *apart.command(timeout, "by-rank", name)]]
    return await apart.run(name, commands, timeout, trial.remedy + trial.install)
