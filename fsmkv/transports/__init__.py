"""One file a transport, behind the interface in `base`, and one row here."""

import pkgutil
from functools import partial
from typing import TYPE_CHECKING

from fsmkv.transports import shm, tcp
from fsmkv.transports.base import Transport

if TYPE_CHECKING:
    from fsmkv.transports.staging.library import Library

# Those that need no extra.
TRANSPORTS: dict[str, Transport] = {
    "shm": shm.open_path,
    "tcp": tcp.open_path,
}

# Those that stage their bytes for a library, which is loaded on demand. A peer hears only its `name`.
LIBRARIES = {
    "ucx": "fsmkv.transports.ucx:Ucx",
    "nixl": "fsmkv.transports.nixl:Nixl",
    "nixl-direct": "fsmkv.transports.nixl:DirectNixl",
    "mpi": "fsmkv.transports.mpi:Mpi",
}

AUTO = ("shm", "tcp")  # in the order in which they are tried


def choices() -> tuple[str, ...]:
    """What `Engine(transport=...)` takes."""
    return "auto", *TRANSPORTS, *LIBRARIES


def library_of(name: str) -> "type[Library] | None":
    return pkgutil.resolve_name(LIBRARIES[name]) if name in LIBRARIES else None


def by_name(name: str) -> Transport:
    if library := library_of(name):
        from fsmkv.transports.staging.path import open_path  # other engines never load staging

        return partial(open_path, library)
    return TRANSPORTS[name]
