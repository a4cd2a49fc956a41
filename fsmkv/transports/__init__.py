"""One file a transport, behind the interface in `base`."""

from fsmkv.transports import mpi, nixl, shm, tcp, ucx
from fsmkv.transports.base import Transport
from fsmkv.transports.staging.library import Library

TRANSPORTS: dict[str, Transport] = {
    "shm": shm.open_path,
    "tcp": tcp.open_path,
    "ucx": ucx.open_path,
    "nixl": nixl.open_path,
    "mpi": mpi.open_path,
}

# Those that need no extra, in the order in which `auto` tries them.
AUTO = ("shm", "tcp")

# What an engine starts for each of the others. A peer hears only the library's name.
LIBRARIES: dict[str, type[Library]] = {
    "ucx": ucx.Ucx,
    "nixl": nixl.Nixl,
    "nixl-direct": nixl.DirectNixl,
    "mpi": mpi.Mpi,
}


def choices() -> tuple[str, ...]:
    """What `Engine(transport=...)` takes."""
    return "auto", *(TRANSPORTS | LIBRARIES)
