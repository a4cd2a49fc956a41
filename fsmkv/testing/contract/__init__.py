"""The contract that every transport must keep, as a test suite, and the types with which to write one."""

from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import Walk
from fsmkv.testing.breach import BreachError
from fsmkv.testing.contract.suite import TransportContract, check_transport
from fsmkv.transports.base import Meeting, Path, Transport
from fsmkv.transports.host import Host

__all__ = [
    "BreachError",
    "Geometry",
    "Host",
    "Meeting",
    "Path",
    "Transport",
    "TransportContract",
    "Walk",
    "check_transport",
]
