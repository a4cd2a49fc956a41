"""One file a transport, behind the interface in `base`."""

import pkgutil
from functools import partial
from typing import TYPE_CHECKING

from fsmkv.transports import shm, tcp
from fsmkv.transports.base import Meeting, Path, Transport
from fsmkv.transports.host import Host

if TYPE_CHECKING:
    from fsmkv.transports.staging.library import Library


async def _open_once_loaded(module: str, meeting: Meeting, host: Host) -> Path | None:
    open_path: Transport = pkgutil.resolve_name(f"{__name__}.{module}:open_path")
    return await open_path(meeting, host)


TRANSPORTS: dict[str, Transport] = {
    "shm": shm.open_path,
    "tcp": tcp.open_path,
    "ucx": partial(_open_once_loaded, "ucx"),
    "nixl": partial(_open_once_loaded, "nixl"),
    "mpi": partial(_open_once_loaded, "mpi"),
}

# Those that need no extra, in the order in which `auto` tries them.
AUTO = ("shm", "tcp")

# What an engine loads and starts for each of the others. A peer hears only the library's name.
LIBRARIES = {
    "ucx": "fsmkv.transports.ucx:Ucx",
    "nixl": "fsmkv.transports.nixl:Nixl",
    "nixl-direct": "fsmkv.transports.nixl:DirectNixl",
    "mpi": "fsmkv.transports.mpi:Mpi",
}


def library_of(transport: str) -> "type[Library] | None":
    return pkgutil.resolve_name(LIBRARIES[transport]) if transport in LIBRARIES else None


def choices() -> tuple[str, ...]:
    """What `Engine(transport=...)` takes."""
    return "auto", *(TRANSPORTS | LIBRARIES)
