"""How bytes cross between engines. The names in `__all__` are all that a transport of your own needs."""

import pkgutil
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fsmkv.errors import Error, shown
from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports import rdma
from fsmkv.transports.base import Connection, Negotiation, Transport, TransportContext, UnreachableError
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.isolation import IsolatedTransport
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

# A library's is imported when an engine first asks for it. A peer hears only the class's `name`.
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
    """What `Engine(transport=option)` stands for. Raises `Error` if it is neither a name nor a transport."""
    if isinstance(option, str) and option in choices():
        return tuple(
            partial(_make, kind.name, kind) for kind in (AUTO if option == "auto" else [by_name(option)])
        )
    if not (isinstance(option, type) and issubclass(option, Transport)):
        kinds = f"one of {', '.join(choices())}, or a subclass of fsmkv.transports.Transport"
        raise Error(f"transport must be {kinds}; not {shown(option)}")
    name = getattr(option, "name", None)
    if not (isinstance(name, str) and re.fullmatch("[0-9a-z_]{1,64}", name)):
        raise Error(f"{option.__name__}.name must be 1 to 64 of a-z, 0-9 and _, not {shown(name)}")
    if name in choices():
        raise Error(f"{option.__name__}.name is {name!r}, which is taken by one of fsmkv's own transports")
    return (partial(_make, name, partial(IsolatedTransport, option)),)


def start(
    factories: tuple[TransportFactory, ...], copy_engine: CopyEngine, *, loopback_only: bool, checksum: bool
) -> list[Transport]:
    """One engine's transports. Raises `Error` if one cannot start."""
    context = TransportContext(copy_engine, loopback_only=loopback_only, checksum=checksum)
    return [make(context) for make in factories]


def _make(name: str, factory: TransportFactory, context: TransportContext) -> Transport:
    try:
        return factory(context)
    except Error:
        raise
    except Exception as problem:
        raise Error(f'transport="{name}" cannot start: {rdma.with_likely_cause(problem)}') from problem
