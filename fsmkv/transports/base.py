"""What a transport must do. It moves bytes, and knows nothing of offers, leases or outcomes.

An engine makes one `Transport`, and asks it for one `Connection` for each link. A *job* moves the bytes of
some `CopyPlan`s over a connection. Its blocks are the transport's until the job is reported.
"""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, Protocol

from numpy.typing import NDArray

from fsmkv.jobs import Failure
from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan, segments
from fsmkv.transports.copy_engine import CopyEngine


class UnreachableError(Exception):
    """Both ends of a negotiation raise it, to say why this transport cannot join them."""


class Negotiation(Protocol):
    """Two engines that have proved the secret to each other, and are setting up a link.

    `link` is the number by which to report that the connection has broken. One end is `dialing`, and
    `is_local` says that both are on this host. Both see the same `ports` unless a relay lies between them.
    With `checksum`, on which they also agree, a payload that crosses a network must be checked.
    """

    link: int
    dialing: bool
    is_local: bool
    ports: bytes
    checksum: bool

    async def send(self, message: bytes) -> None:
        """Send up to 4 KiB to the other end."""

    async def receive(self) -> bytes:
        """The other end's next message."""

    async def new_socket(self) -> socket.socket:
        """One more authenticated, non-blocking TCP connection between the two. Both ends call it in step.

        Sockets pair up in the order of the calls only if each end hears from the other between them.
        """

    def move_control(self, quicker: socket.socket) -> None:
        """Give the link another socket for its own messages. Both ends do so after their last message."""


class Connection(ABC):
    """One link's way for bytes. Calls may come on any thread, never overlap, and must not wait for the peer.

    A two-sided transport answers `read` with True, and the peer's engine then calls `send`. A one-sided one
    learns of the peer's memory through `expose` and `attach`, and answers False.

    `route` says how the bytes really go, for `Engine.stats()`: a fabric, and then perhaps a colon and a few
    words, as in `"shm: mapped"`. Keep it current. The metrics know `shm`, `cuda-ipc`, `rdma` and `tcp`.
    """

    route = "unknown"

    def expose(self, cache: int) -> None:
        """Let the peer read one of this engine's caches. It returns before the peer is told of the cache.

        The memory stays the engine's, and the peer may read it until its `detach`.
        """
        return

    def attach(self, cache: Geometry) -> None:
        """The peer has exposed this cache. It stays the peer's, and may be read until `detach`."""
        return

    def detach(self, cache: int) -> None:
        """The peer has closed this cache. Let go of any mapping, which was the transport's until now."""
        return

    @abstractmethod
    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """Start filling the targets. True if the peer must `send` the sources, tagged with `job`.

        The targets are the transport's until the job is reported, and must not be touched after that.
        """

    def read_at_once(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """Fill the targets on this thread and say so, if that is quicker than starting a job.

        Either way, they are the transport's only until this returns.
        """
        return False

    @abstractmethod
    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        """Start sending to the peer's job `tag`. The sources are the transport's until `job` is reported."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the peer. Jobs that need it fail."""


class TransportContext:
    """What an engine lends to a transport. Any thread may call it.

    With `loopback_only`, the engine has no secret, and a transport must open no other interface. `checksum`
    is the engine's option of that name.
    """

    def __init__(self, copy_engine: CopyEngine, *, loopback_only: bool, checksum: bool) -> None:
        self.loopback_only = loopback_only
        self.checksum = checksum
        self._copy_engine = copy_engine

    def layers(self, cache: int) -> tuple[NDArray[Any], ...]:
        """A cache's `[block, kv, head, token, dim]` views: NumPy's, or CuPy's if it is on a GPU.

        A slot of state is a block of one token. The memory is the engine's until `remove_cache`, and only a
        job's own blocks may be touched.
        """
        return self._copy_engine.memory.caches[cache].views

    def pieces(self, plans: Sequence[CopyPlan]) -> list[NDArray[Any]]:
        """Views of a job's bytes, which are the transport's until it reports the job.

        The sources at one end and the targets at the other give pieces of the same shapes, in the same order.
        """
        found = []
        for plan in plans:
            layers, heads = self.layers(plan.cache), slice(plan.head, plan.head + plan.heads)
            for view, (block, rows) in product(plan.views, segments(plan, layers[0].shape[3])):
                found.append(layers[view][block, :, heads, rows].transpose(plan.axes))
        return found

    def begin(self, job: int, stop: Callable[[], object]) -> None:
        """Say how a job is stopped. `stop` must not block, and must lead to `report` with no peer's help."""
        self._copy_engine.jobs.begin(job, stop)

    def report(self, number: int, failure: Failure = 0) -> None:
        """A job will touch its blocks no more, or the connection of that link has broken.

        `failure` is an errno if the connection is to blame, or a sentence if this host is. A job that was
        stopped reports `ECANCELED`.
        """
        self._copy_engine.jobs.report(number, failure)


def copy_engine_of(context: TransportContext) -> CopyEngine:
    """For the package's own transports, which leave their copying to its threads and kernels."""
    return context._copy_engine


class Transport(ABC):
    """A way to move bytes. Each engine makes its own instance, and two engines link if the `name`s agree.

    `context` is its way to the engine. With `maps_caches`, the engine allocates caches as shared memory, for
    peers on its host to map. With `needs_the_loop`, only the engine's own thread hears that a job has ended.
    """

    name: str
    maps_caches = False
    needs_the_loop = False

    def __init__(self, context: TransportContext) -> None:
        self.context = context

    @abstractmethod
    async def connect(self, negotiation: Negotiation) -> Connection:
        """Both ends call it at once, on their engines' threads. Both get a connection, or both raise."""

    def add_cache(self, cache: int) -> None:
        """The engine has a new cache, whose memory is the engine's until `remove_cache` or `close`."""
        return

    def remove_cache(self, cache: int) -> None:
        """The memory is the engine's until this returns. It is also called if `add_cache` has raised."""
        return

    def statistics(self) -> dict[str, Any]:
        """Entries for `Engine.stats()`."""
        return {}

    async def close(self) -> None:
        """Every connection has been closed. The caches are the engine's until this returns."""
        return
