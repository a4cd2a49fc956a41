"""How bytes cross between engines. The names in `__all__` are all that a transport of your own needs."""

import pkgutil
from collections.abc import Callable
from typing import Any

from fsmkv.errors import Error
from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.base import Connection, Negotiation, Transport, TransportContext, UnreachableError
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.shm import ShmTransport
from fsmkv.transports.tcp import TcpTransport

__all__ = [
    "Connection",
    "CopyPlan",
    "Geometry",
    "Negotiation",
    "Transport",
    "TransportContext",
    "UnreachableError",
]

# Each is imported when an engine first asks for it.
TRANSPORTS = {
    "shm": "fsmkv.transports.shm:ShmTransport",
    "tcp": "fsmkv.transports.tcp:TcpTransport",
    "ucx": "fsmkv.transports.ucx:UcxTransport",
    "nixl": "fsmkv.transports.nixl:NixlTransport",
    "nixl-direct": "fsmkv.transports.nixl:DirectNixlTransport",
    "mpi": "fsmkv.transports.mpi:MpiTransport",
}
AUTO = ShmTransport, TcpTransport  # in the order in which they are tried

TransportFactory = Callable[[TransportContext], Transport]


def choices() -> tuple[str, ...]:
    """The names that `Engine(transport=...)` takes."""
    return "auto", *TRANSPORTS


def by_name(name: str) -> type[Transport]:
    kind: type[Transport] = pkgutil.resolve_name(TRANSPORTS[name])
    return kind


def resolve(option: Any) -> tuple[TransportFactory, ...]:
    """What `Engine(transport=option)` stands for."""
    if not isinstance(option, str) or option not in choices():
        raise Error(f"transport must be one of {', '.join(choices())}; not {option!r:.60}")
    return AUTO if option == "auto" else (by_name(option),)


def start(
    factories: tuple[TransportFactory, ...], copy_engine: CopyEngine, *, loopback_only: bool, checksum: bool
) -> list[Transport]:
    """One engine's transports. Raises `Error` if one cannot start."""
    context = TransportContext(copy_engine, loopback_only=loopback_only, checksum=checksum)
    return [make(context) for make in factories]
