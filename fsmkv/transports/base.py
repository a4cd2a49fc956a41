"""What a transport must do. It moves bytes, and knows nothing of offers, leases or outcomes."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.copy_engine import CopyEngine


class UnreachableError(Exception):
    """Both ends of a meeting raise it, to say why they can have no path."""


class Negotiation(Protocol):
    """Two engines that have proved the secret to each other, and are looking for a transport.

    `link` is the number by which to report that the path has broken. One end is `dialing`, and `is_local`
    says that the connection stays on this host. Both ends see the same `ports` unless a relay lies between.
    With `checksum`, on which they also agree, a payload that crosses a network must be checked.
    """

    link: int
    dialing: bool
    is_local: bool
    ports: bytes
    checksum: bool

    async def say(self, words: bytes) -> None:
        """Send a short message to the other end."""

    async def hear(self) -> bytes:
        """The other end's next message."""

    async def another_connection(self) -> socket.socket:
        """One more authenticated TCP connection between the two. Both ends call this in step."""

    def move_to(self, connection: socket.socket) -> None:
        """Give the link a quicker connection for its messages. Both ends do so after their last word."""


class Connection(Protocol):
    """One link's way for bytes. No call blocks, and calls never overlap.

    Each job is reported once by `finished`, and `stop` ends it with no help from the peer. The
    host's workers see to both. A transport that moves bytes in some other way uses `run_elsewhere`.
    """

    def expose(self, cache: int) -> None:
        """Let the peer read a cache of this host's. It returns before the peer is told of the cache.

        It stays the engine's, and the peer may read it until its `detach`.
        """

    def attach(self, cache: Geometry) -> None:
        """The peer has exposed this cache. It stays the peer's, and may be read until `detach`."""

    def detach(self, cache: int) -> None:
        """The peer has closed this cache. Let go of any mapping, which was the transport's until now."""

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """Start filling the targets. True if the peer must `send` the sources, tagged with `job`.

        The targets are the transport's until the job is reported, and must not be touched after that.
        """

    def read_at_once(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """Fill the targets on this thread and say so, if that is quicker than starting a job.

        Either way, they are the transport's only until this returns.
        """
        return False

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        """Start sending to the peer's job `tag`. The sources are the transport's until `job` is reported."""

    def close(self) -> None:
        """Let go of the peer. Jobs that need it fail."""


class TransportContext:
    """What an engine lends to its transports."""

    def __init__(self, copy_engine: CopyEngine, *, loopback_only: bool, checksum: bool) -> None:
        self.copy_engine = copy_engine
        self.loopback_only = loopback_only
        self.checksum = checksum


class Transport(ABC):
    """One engine's instance of a way to move bytes."""

    name: str
    is_thread_safe = False
    maps_caches = False

    def __init__(self, context: TransportContext) -> None:
        self.context = context

    @abstractmethod
    async def connect(self, negotiation: Negotiation) -> Connection:
        """Both ends call it at once, and both get a connection or both raise `UnreachableError`."""

    def add_cache(self, cache: int) -> None:
        return

    def remove_cache(self, cache: int) -> None:
        return

    def statistics(self) -> dict[str, Any]:
        return {}

    async def close(self) -> None:
        return
