"""Connections between simulated processes. Each keeps its order, and has a latency that the seed decides."""

from collections import deque
from collections.abc import Callable
from functools import partial

import attrs
import numpy as np

from fsmkv.entities import effects, messages
from fsmkv.entities.events import (
    Accepted,
    Connected,
    DialFailed,
    Event,
    LinkBroke,
    PathBroke,
    Peer,
    Received,
    SendNeeded,
)
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.outcome import Status
from fsmkv.runtime.addresses import HEAD_START_SECONDS
from fsmkv.runtime.handshake import CorruptionError
from fsmkv.testing.simulator.agenda import Process
from fsmkv.testing.simulator.faults import RETRANSMISSION_SECONDS, Chance
from fsmkv.testing.simulator.workers import Job, Piece, Workers, pieces
from fsmkv.transports.memory import Memory

LONGEST_BACKOFF_SECONDS = 120.0

_CLOSED = "the connection was closed"


@attrs.frozen
class Identity:
    incarnation: str
    address: str
    lease: float
    transports: tuple[str, ...]
    secret: bytes
    checksum: bool = True


@attrs.define(eq=False)
class End:
    """One end of a connection."""

    station: "Station"
    link: int
    streams: bool  # or else each side reads the other's memory in place
    checks: bool  # the payload; messages are always checked
    other: "End" = attrs.field(init=False)
    arriving: deque[Event] = attrs.Factory(deque)
    exposed: dict[int, Memory] = attrs.Factory(dict)  # by the other end
    is_broken: bool = False
    has_a_path: bool = True
    _backoff: float = 0.0  # while what arrives is held up by a partition

    @property
    def is_cut_off(self) -> bool:
        return self.station.is_cut_off_from(self.other.station)

    def tell(self, message: messages.AnyMessage) -> None:
        if not self.is_broken:
            self.other.expect(Received(self.other.link, messages.decode(messages.encode(message))))

    def expect(self, event: Event) -> None:
        self.arriving.append(event)
        self.station.process.after(self.station.chance.latency(), self._deliver)

    def forge(self, message: messages.AnyMessage) -> None:
        """Have this end hear something that the other did not say."""
        self.expect(Received(self.link, message))

    def carry(self, piece: Piece) -> Piece:
        arrived = piece.copy()
        if self.station.pieces_to_corrupt:
            self.station.pieces_to_corrupt -= 1
            bit = self.station.chance.randrange(8 * arrived.nbytes)
            arrived.reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
        return arrived

    def corrupt_a_message(self) -> None:
        """Its checksum gives it away, and nothing after it is read."""
        if not self.is_broken:
            self.expect(LinkBroke(self.link, str(CorruptionError()), is_corrupt=True))

    def break_path(self, cause: str = "its connection broke") -> None:
        """Messages still pass."""
        if self.has_a_path and not self.is_broken:
            for end, why in (self, cause), (self.other, "its connection broke"):
                end.has_a_path = False
                end.station.workers.break_stream(end, why)
                end.expect(PathBroke(end.link, why))

    def hang_up(self) -> None:
        """What has been said still arrives, even here: a driver may have read it already."""
        if not self.is_broken:
            for end in (self, self.other):
                end.is_broken = True
                if end is self or not self.is_cut_off:
                    end.station.workers.break_stream(end)
            self.other.expect(LinkBroke(self.other.link, _CLOSED))

    def cut(self) -> None:
        """What is on its way is lost."""
        if not self.is_broken:
            for end in (self, self.other):
                end.arriving = deque(event for event in end.arriving if not isinstance(event, Received))
            self.hang_up()
            self.expect(LinkBroke(self.link, _CLOSED))

    def _deliver(self) -> None:
        if not self.arriving or self._backoff:
            return
        if self.is_cut_off and isinstance(self.arriving[0], Received | LinkBroke):
            self._retransmit()
        else:
            self._submit(self.arriving.popleft())

    def _retransmit(self) -> None:
        """As TCP does, ever more rarely. So a connection stays quiet long after its partition has healed."""
        if not self.is_cut_off:
            self._backoff = 0.0
            while self.arriving:
                self._submit(self.arriving.popleft())
        elif self.station.ends.get(self.link) is self:
            self._backoff = min(2 * self._backoff or RETRANSMISSION_SECONDS, LONGEST_BACKOFF_SECONDS)
            self.station.process.after(self._backoff, self._retransmit)

    def _submit(self, event: Event) -> None:
        if isinstance(event, LinkBroke):
            self.station.workers.break_stream(self)
        if self.station.ends.get(self.link, self) is self:  # or else the link has been dialled again
            self.station.submit(event)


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
    partitions: int = 0  # that cut it off now
    pieces_to_corrupt: int = 0
    _dials: dict[int, object] = attrs.field(factory=dict, init=False)  # the attempt that each link waits for

    def is_cut_off_from(self, other: "Station") -> bool:
        return other is not self and bool(self.partitions or other.partitions)

    def mend(self) -> None:
        """A host that has vanished stays so."""
        if self.process.is_alive:
            self.partitions = self.pieces_to_corrupt = 0

    def dial(self, link: int, address: str) -> None:
        attempt = self._dials[link] = object()
        timeout = DialFailed(link, Status.PEER_LOST, "the handshake timed out", "silent")
        self.process.after(HANDSHAKE_SECONDS, partial(self._fail_dial, attempt, timeout))
        self._knock(link, attempt, address)

    def disconnect(self, link: int) -> None:
        if end := self.ends.pop(link, None):
            end.hang_up()

    def expose(self, expose: effects.Expose) -> None:
        self.ends[expose.link].other.exposed[expose.cache] = self.memories[expose.cache]

    def read(self, read: effects.Read) -> None:
        end, targets = self.ends[read.link], pieces(self.memories, read.targets)
        if end.streams:
            self._start_stream(Job(read.job, read.operation, deque(), targets, end), end)
            self.submit(SendNeeded(read.job))
        else:
            self.workers.start(Job(read.job, read.operation, pieces(end.exposed, read.sources), targets))

    def send(self, send: effects.Send) -> None:
        end, sources = self.ends[send.link], pieces(self.memories, send.sources)
        receiver = end.other.station.workers, send.tag
        self._start_stream(Job(send.job, send.operation, sources, deque(), end, receiver), end)

    def close(self) -> None:
        del self.directory[self.identity.address]
        self._dials.clear()
        for link in list(self.ends):
            self.disconnect(link)

    def _start_stream(self, job: Job, end: End) -> None:
        self.workers.start(job)
        if end.is_broken or not end.has_a_path:
            self.workers.break_stream(end)

    def _knock(self, link: int, attempt: object, address: str) -> None:
        if self._dials.get(link) is not attempt:
            return
        server = self.directory.get(address)
        if self.is_cut_off_from(server) if server else self.partitions:
            self.process.after(HEAD_START_SECONDS, partial(self._knock, link, attempt, address))
        elif server:
            server.process.after(self.chance.latency(), partial(self._meet, server, link, attempt))
        else:
            refusal = DialFailed(link, Status.PEER_LOST, "connection refused")
            self.process.after(self.chance.latency(), partial(self._fail_dial, attempt, refusal))

    def _meet(self, server: "Station", link: int, attempt: object) -> None:
        if self._dials.get(link) is not attempt:
            return
        ours, theirs = self.identity, server.identity
        common = [name for name in ours.transports if name in theirs.transports]
        if ours.secret != theirs.secret:
            refusal = DialFailed(link, Status.DENIED, "the secrets differ")
        elif not common:
            refusal = DialFailed(link, Status.INCOMPATIBLE, "the two engines have no transport in common")
        else:
            del self._dials[link]
            self._connect(server, link, common[0])
            return
        self.process.after(self.chance.latency(), partial(self._fail_dial, attempt, refusal))

    def _connect(self, server: "Station", link: int, transport: str) -> None:
        streams, checks = transport == "tcp", self.identity.checksum or server.identity.checksum
        near, far = End(self, link, streams, checks), End(server, server.new_number(), streams, checks)
        near.other, far.other = far, near
        self.ends[near.link], server.ends[far.link] = near, far
        near.expect(Connected(near.link, server._as_peer(transport)))
        far.expect(Accepted(far.link, self._as_peer(transport)))

    def _fail_dial(self, attempt: object, failure: DialFailed) -> None:
        if self._dials.get(failure.link) is attempt:
            del self._dials[failure.link]
            self.submit(failure)

    def _as_peer(self, transport: str) -> Peer:
        return Peer(self.identity.incarnation, self.identity.address, self.identity.lease, transport)
