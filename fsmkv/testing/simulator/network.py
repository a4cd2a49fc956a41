"""Connections between simulated processes. Each keeps its order, and has a latency that the seed decides."""

from collections import deque
from collections.abc import Callable
from functools import partial

import attrs

from fsmkv.entities import effects, messages
from fsmkv.entities.events import (
    Accepted,
    Connected,
    DialFailed,
    Event,
    LinkBroke,
    Peer,
    Received,
    SendNeeded,
)
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.outcome import Status
from fsmkv.testing.simulator.agenda import Process
from fsmkv.testing.simulator.faults import Chance
from fsmkv.testing.simulator.workers import Job, Workers, pieces
from fsmkv.transports.memory import Memory


@attrs.frozen
class Identity:
    incarnation: str
    address: str
    lease: float
    transports: tuple[str, ...]
    secret: bytes


@attrs.define(eq=False)
class End:
    """One end of a connection."""

    station: "Station"
    link: int
    streams: bool  # or else each side reads the other's memory in place
    other: "End" = attrs.field(init=False)
    arriving: deque[Event] = attrs.Factory(deque)
    exposed: dict[int, Memory] = attrs.Factory(dict)  # by the other end
    is_broken: bool = False

    def tell(self, message: messages.AnyMessage) -> None:
        if not self.is_broken:
            self.other.expect(Received(self.other.link, messages.decode(messages.encode(message))))

    def expect(self, event: Event) -> None:
        self.arriving.append(event)
        self.station.process.after(self.station.chance.latency(), self._deliver)

    def forge(self, message: messages.AnyMessage) -> None:
        """Have this end hear something that the other did not say."""
        self.expect(Received(self.link, message))

    def hang_up(self) -> None:
        """What has been said still arrives, even here: a driver may have read it already."""
        if not self.is_broken:
            for end in (self, self.other):
                end.is_broken = True
                end.station.workers.break_stream(end.link)
            self.other.expect(LinkBroke(self.other.link, "the connection was closed"))

    def cut(self) -> None:
        """What is on its way is lost."""
        if not self.is_broken:
            for end in (self, self.other):
                end.arriving = deque(event for event in end.arriving if not isinstance(event, Received))
            self.hang_up()
            self.expect(LinkBroke(self.link, "the connection was closed"))

    def _deliver(self) -> None:
        if self.arriving:
            self.station.submit(self.arriving.popleft())


@attrs.define(eq=False)
class Station:
    """One process's place on the network: it dials, and moves bytes over its links."""

    identity: Identity
    process: Process
    workers: Workers
    memories: dict[int, Memory]
    chance: Chance
    directory: dict[str, "Station"]  # who listens at each address
    new_number: Callable[[], int]
    submit: Callable[[Event], object]
    ends: dict[int, End] = attrs.Factory(dict)
    _dials: dict[int, object] = attrs.field(factory=dict, init=False)  # the attempt that each link waits for

    def dial(self, link: int, address: str) -> None:
        attempt = self._dials[link] = object()
        fail = partial(self._fail_dial, link, attempt)
        server = self.directory.get(address)
        if server is None:
            self.process.after(self.chance.latency(), partial(fail, Status.PEER_LOST, "connection refused"))
            return
        server.process.after(self.chance.latency(), partial(self._meet, server, link, attempt))
        self.process.after(HANDSHAKE_SECONDS, partial(fail, Status.PEER_LOST, "the handshake timed out"))

    def disconnect(self, link: int) -> None:
        if end := self.ends.pop(link, None):
            end.hang_up()

    def expose(self, expose: effects.Expose) -> None:
        self.ends[expose.link].other.exposed[expose.cache] = self.memories[expose.cache]

    def read(self, read: effects.Read) -> None:
        end, targets = self.ends[read.link], pieces(self.memories, read.targets)
        if end.streams:
            self._start_stream(Job(read.job, read.operation, deque(), targets, read.link))
            self.submit(SendNeeded(read.job))
        else:
            self.workers.start(Job(read.job, read.operation, pieces(end.exposed, read.sources), targets))

    def send(self, send: effects.Send) -> None:
        receiver = self.ends[send.link].other.station.workers, send.tag
        sources = pieces(self.memories, send.sources)
        self._start_stream(Job(send.job, send.operation, sources, deque(), send.link, receiver))

    def close(self) -> None:
        del self.directory[self.identity.address]
        self._dials.clear()
        for link in list(self.ends):
            self.disconnect(link)

    def _start_stream(self, job: Job) -> None:
        self.workers.start(job)
        if job.stream and self.ends[job.stream].is_broken:
            self.workers.break_stream(job.stream)

    def _meet(self, server: "Station", link: int, attempt: object) -> None:
        if self._dials.get(link) is not attempt:
            return
        ours, theirs = self.identity, server.identity
        common = [name for name in ours.transports if name in theirs.transports]
        if ours.secret != theirs.secret:
            refusal = Status.DENIED, "the secrets differ"
        elif not common:
            refusal = Status.INCOMPATIBLE, "the two engines have no transport in common"
        else:
            del self._dials[link]
            self._connect(server, link, common[0])
            return
        self.process.after(self.chance.latency(), partial(self._fail_dial, link, attempt, *refusal))

    def _connect(self, server: "Station", link: int, transport: str) -> None:
        near, far = End(self, link, transport == "tcp"), End(server, server.new_number(), transport == "tcp")
        near.other, far.other = far, near
        self.ends[near.link], server.ends[far.link] = near, far
        near.expect(Connected(near.link, server._as_peer(transport)))
        far.expect(Accepted(far.link, self._as_peer(transport)))

    def _fail_dial(self, link: int, attempt: object, status: Status, cause: str) -> None:
        if self._dials.get(link) is attempt:
            del self._dials[link]
            self.submit(DialFailed(link, status, cause))

    def _as_peer(self, transport: str) -> Peer:
        return Peer(self.identity.incarnation, self.identity.address, self.identity.lease, transport)
