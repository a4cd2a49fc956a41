"""What a transport must do. It moves bytes, and knows nothing of offers, leases or outcomes."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import Walk
from fsmkv.transports.host import Host


class UnreachableError(Exception):
    """Both ends of a meeting raise it, to say why they can have no path."""


class Meeting(Protocol):
    """Two engines that have proved the secret to each other, and are looking for a transport."""

    link: int
    dialing: bool
    is_local: bool  # whether the connection stays on this host

    async def say(self, words: bytes) -> None: ...

    async def hear(self) -> bytes: ...

    async def another_connection(self) -> socket.socket:
        """One more authenticated TCP connection between the two. Both ends call this in step."""


class Path(Protocol):
    """One link's way for bytes. No call blocks, and calls never overlap.

    Each job is reported once by `Host.finished`, and `Host.stop` ends it with no help from the peer. The
    host's workers see to both. A transport that moves bytes in some other way uses `Host.run_elsewhere`.
    """

    def expose(self, cache: int) -> None:
        """Let the peer read a cache of this host's. It returns before the peer is told of the cache."""

    def attach(self, cache: Geometry) -> None:
        """The peer has exposed this cache."""

    def detach(self, cache: int) -> None: ...

    def read(self, job: int, sources: Sequence[Walk], targets: Sequence[Walk]) -> bool:
        """Start filling the targets. True if the peer must `send` the sources, tagged with `job`."""

    def send(self, job: int, tag: int, sources: Sequence[Walk]) -> None: ...

    def close(self) -> None:
        """Let go of the peer. Jobs that need it fail."""


# Both ends call it at once, and both get a path or both get None.
Transport = Callable[[Meeting, Host], Awaitable[Path | None]]
