"""What `ucx`, `nixl` and `mpi` share: jobs cross in chunks, through one bounded pool of slots an engine.

    source:   cache ──pack──> slot ──┐                   ┌──> slot ──unpack──> cache   :receiver
                                     ├──── library ──────┤
                   "chunk ready" ──> └─ headers, by TCP ─┘ <── "chunk taken"

No library can abort a transfer without its peer, so none is given a cache here: stopping a job waits only for
this host's own copies, and leaves the library with a slot. All of it runs on the engine's progress thread.
"""

import asyncio
import contextlib
import enum
import errno
import logging
import os
import socket
import struct
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import attrs

from fsmkv import native
from fsmkv.gpu import cuda
from fsmkv.gpu.memory import Buffer, allocate_on_device
from fsmkv.jobs import Chunk, ChunkedJob, CompositeJob, Failure, SlotPipeline
from fsmkv.layout.plan import CopyPlan
from fsmkv.native.plans import Checksum
from fsmkv.transports import descriptors, rdma
from fsmkv.transports.base import (
    Connection,
    Negotiation,
    Transport,
    TransportContext,
    UnreachableError,
    copy_engine_of,
)
from fsmkv.transports.library import (
    DEVICE_POOL_BYTES,
    SLOT_BYTES,
    Endpoint,
    Request,
    StagingPool,
    StagingSlot,
    keep_for_ever,
)

MAX_SLOTS_A_LINK = 3  # in each direction
MAX_LIBRARY_ADDRESS_BYTES = 256 << 10
# Each chunk costs both ends some Python, and it takes a few for packing and sending to overlap.
CHUNKS_A_JOB = 4
MIN_CHUNK_BYTES = 1 << 20
# After something has moved, polling is unbroken for this long. Then it slows with the length of the stall.
SPIN_SECONDS = 0.002
LONGEST_SLEEP_SECONDS = 0.02
# A closed connection still receives what the peer had sent, since a send that nobody receives never ends.
LINGER_SECONDS = 1.0
QUARANTINE_SECONDS = 5.0
CLOSING_SECONDS = 0.25

_ADDRESS_PIECE_BYTES = 2048
_DESCRIPTORS_AN_ENDPOINT = 8

log = logging.getLogger("fsmkv.transports")


class StagedTransport(Transport):
    """A subclass starts its library in `__init__`, and supplies the abstract methods."""

    is_kept_to_loopback = False  # by fsmkv, as against by the user's own variables

    needs_the_loop = True

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self.copy_engine = copy_engine_of(context)
        self.pool = StagingPool()
        self.requests = PendingRequests(self.progress)
        self.connections: dict[StagedConnection, None] = {}  # those that are open or lingering
        self._first_device = threading.Lock()  # taken once, and for good
        # In a forked child, the library's destructors would tear down the parent's connections.
        descriptors.on_fork(self, keep_for_ever)

    @abstractmethod
    def new_address(self) -> bytes:
        """What one peer needs in order to connect."""

    @abstractmethod
    async def open_endpoint(self, ours: bytes, theirs: bytes) -> Endpoint:
        """Both ends call it at once, with the two addresses."""

    @abstractmethod
    def progress(self) -> None:
        """Let the library work. It is called only while chunks are on their way."""

    @abstractmethod
    def stop_library(self) -> None: ...

    def takes_device_memory(self) -> bool:
        """If not, a device cache's chunks go through host memory."""
        return False

    def register_host_memory(self, memory: memoryview) -> None:
        """The pool has grown by this."""

    def register_device_memory(self, memory: Buffer) -> None:
        """From any thread: the pool is about to have slots here too."""

    async def connect(self, negotiation: Negotiation) -> Connection:
        with ExitStack() as on_failure:
            header_socket = on_failure.enter_context(await negotiation.new_socket())
            require_descriptors()
            self._enter_device()
            ours = self.new_address()
            theirs = await _exchange(negotiation, ours)
            try:
                endpoint = await self.open_endpoint(ours, theirs)
            except Exception as problem:
                require_descriptors()
                await _exchange(negotiation, f"at the peer, {problem}".encode())
                raise self._unreachable(negotiation, str(problem)) from None
            on_failure.callback(endpoint.close)
            if complaint := await _exchange(negotiation, b""):
                raise self._unreachable(negotiation, repr(complaint[:200].decode(errors="replace"))[1:-1])
            connection = StagedConnection(self, negotiation, endpoint, header_socket)
            on_failure.pop_all()
            return connection

    def add_cache(self, cache: int) -> None:
        """The first device cache brings slots on its device, unless checksums keep links off them."""
        memory = self.copy_engine.memory.caches.get(cache)  # the engine may be closing meanwhile
        device = memory.device if memory else None
        if device is None or self.context.checksum or not self._first_device.acquire(blocking=False):
            return
        try:
            with cuda.on(device):
                if self.takes_device_memory():
                    slots = allocate_on_device(device, DEVICE_POOL_BYTES)
                    self.register_device_memory(slots)
                    self.pool.add_device_memory(slots)
        except Exception as problem:
            log.warning("The %s transport will stage in host memory: %s", self.name, problem)

    def statistics(self) -> dict[str, Any]:
        return {"staging": self.pool.statistics()}

    async def close(self) -> None:
        """Chunks on their way get a moment to arrive."""
        deadline = time.monotonic() + CLOSING_SECONDS
        while self.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        for connection in list(self.connections):
            connection.finish()
        may_be_touched = self.requests.close()
        self.stop_library()
        self.pool.close(may_be_touched=may_be_touched)

    def stages_on_device(self, plans: Sequence[CopyPlan]) -> bool:
        if not (slots := self.pool.device_memory):
            return False
        self._enter_device()
        return all(self.copy_engine.memory.caches[plan.cache].device == slots.device for plan in plans)

    def replace(self, slot: StagingSlot) -> StagingSlot | None:
        """A new slot in place of one that is left to the library, unless there have been too many."""
        if not (spare := self.pool.spare_for(slot)):
            return None
        self.register_host_memory(spare)
        return StagingSlot(0, spare)

    def _enter_device(self) -> None:
        """The libraries expect the thread that calls them to have the device's context."""
        if (slots := self.pool.device_memory) and slots.device is not None:
            cuda.stay_on(slots.device)

    def _unreachable(self, negotiation: Negotiation, problem: str) -> UnreachableError:
        """The library's own words never name the setting that is to blame."""
        if self.is_kept_to_loopback and not negotiation.is_local:
            remedy = "give both a secret, or secret=False"
            problem = f"an engine with no secret keeps {self.name} to loopback: {remedy} ({problem})"
        return UnreachableError(rdma.with_likely_cause(problem))


def require_descriptors() -> None:
    """Raises `OSError`. Ask before a library connects, and again if it fails, for it never names this cause.

    Once UCX has had no descriptor for a peer's call, it stops listening for good.
    """
    descriptors.require_spare(_DESCRIPTORS_AN_ENDPOINT)


async def _exchange(negotiation: Negotiation, ours: bytes) -> bytes:
    """On a host with many network cards, an address is longer than one message may be."""
    await negotiation.send(len(ours).to_bytes(4, "little"))
    for start in range(0, len(ours), _ADDRESS_PIECE_BYTES):
        await negotiation.send(ours[start : start + _ADDRESS_PIECE_BYTES])
    size, theirs = int.from_bytes(await negotiation.receive(), "little"), b""
    if size > MAX_LIBRARY_ADDRESS_BYTES:
        raise UnreachableError(f"the peer's address is over the limit of {MAX_LIBRARY_ADDRESS_BYTES:,} bytes")
    while len(theirs) < size:
        theirs += await negotiation.receive()
    return theirs


class PendingRequests:
    """Polls the library for as long as it has any."""

    def __init__(self, progress: Callable[[], object]) -> None:
        self._progress = progress
        self._pending: dict[Request, Callable[[str | None], object]] = {}
        self._has_abandoned = False
        self._moved_at = 0.0
        self._next_poll: asyncio.Handle | None = None

    def __contains__(self, request: Request) -> bool:
        return request in self._pending

    def add(self, request: Request, on_end: Callable[[str | None], object]) -> None:
        """`on_end` hears the library's complaint, or None."""
        self._pending[request] = on_end
        self.poll_soon()

    def abandon(self, request: Request) -> None:
        """The library may touch this one's slot at any later time."""
        self._has_abandoned = True
        self._pending.pop(request, None)

    def poll_soon(self) -> None:
        self._moved_at = time.monotonic()
        if isinstance(self._next_poll, asyncio.TimerHandle):
            self._next_poll.cancel()
            self._next_poll = None
        self._next_poll = self._next_poll or asyncio.get_running_loop().call_soon(self._keep_polling)

    def poll(self) -> None:
        self._progress()
        for request in list(self._pending):
            problem = None
            try:
                if request not in self._pending or not request():
                    continue
            except Exception as complaint:
                problem = describe(complaint)
                self._has_abandoned = True  # to fail is not to have stopped
            self._moved_at = time.monotonic()
            self._pending.pop(request)(problem)

    def close(self) -> bool:
        """Whether the library may yet touch a slot."""
        self.poll()
        if self._next_poll:
            self._next_poll.cancel()
        for request in list(self._pending):
            self.abandon(request)
        return self._has_abandoned

    def _keep_polling(self) -> None:
        self._next_poll = None
        self.poll()
        if self._next_poll or not self._pending:  # a request's end may have called `poll_soon`
            return
        loop, stall = asyncio.get_running_loop(), time.monotonic() - self._moved_at
        if stall < SPIN_SECONDS:
            os.sched_yield()  # to the threads that pack, or to the peer
            self._next_poll = loop.call_soon(self._keep_polling)
        else:
            self._next_poll = loop.call_later(min(stall / 8, LONGEST_SLEEP_SECONDS), self._keep_polling)


class State(enum.Enum):
    OPEN = enum.auto()
    BROKEN = enum.auto()  # its jobs have failed, and the peer may still be sending
    PEER_ENDED = enum.auto()  # its jobs have failed, and the peer will send no more
    LINGERING = enum.auto()  # the engine has closed it, and the peer may still be sending
    DRAINING = enum.auto()  # both ends are done, but for chunks on their way
    FINISHED = enum.auto()


class Trigger(enum.Enum):
    FAULT = enum.auto()
    PEER_END = enum.auto()
    CLOSE = enum.auto()  # by the engine, which does so once


# Any state leads to FINISHED, which ignores every trigger.
_TRANSITIONS = {
    State.OPEN: {
        Trigger.FAULT: State.BROKEN,
        Trigger.PEER_END: State.PEER_ENDED,
        Trigger.CLOSE: State.LINGERING,
    },
    State.BROKEN: {
        Trigger.FAULT: State.BROKEN,
        Trigger.PEER_END: State.PEER_ENDED,
        Trigger.CLOSE: State.LINGERING,
    },
    State.PEER_ENDED: {
        Trigger.FAULT: State.PEER_ENDED,
        Trigger.PEER_END: State.PEER_ENDED,
        Trigger.CLOSE: State.DRAINING,
    },
    State.LINGERING: {Trigger.FAULT: State.LINGERING, Trigger.PEER_END: State.DRAINING},
    State.DRAINING: {Trigger.FAULT: State.DRAINING, Trigger.PEER_END: State.DRAINING},
    State.FINISHED: dict.fromkeys(Trigger, State.FINISHED),
}


class StagedConnection(Connection):
    """`read`, `send` and `close` may come on any thread, and pass the work to the progress thread."""

    def __init__(
        self,
        transport: StagedTransport,
        negotiation: Negotiation,
        endpoint: Endpoint,
        header_socket: socket.socket,
    ) -> None:
        self.transport, self.endpoint = transport, endpoint
        self.route = endpoint.route
        self.is_checked = negotiation.checksum
        self.state = State.OPEN
        self.jobs: dict[int, _Read | _Send] = {}
        self.headers = _HeaderSocket(header_socket, self._on_header, self._on_peer_end)
        self.sender, self._receiver = _Sender(self), _Receiver(self)
        self._link = negotiation.link
        self._error = errno.ECONNABORTED  # with which jobs fail once it is not open
        self._loop = asyncio.get_running_loop()
        self._linger: asyncio.TimerHandle | None = None
        transport.connections[self] = None

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        self._submit(_Read(self, job, targets))
        return True

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        self._submit(_Send(self, job, tag, sources))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    def on_fault(self, problem: str) -> None:
        """The library has failed, or the peer has broken the protocol."""
        if self.state is State.OPEN:
            log.warning(
                "A link's %s transport has failed: %s", self.transport.name, rdma.with_likely_cause(problem)
            )
        self.fire(Trigger.FAULT, errno.EIO)

    def fire(self, trigger: Trigger, error: int) -> None:
        """Whatever ends the open state fails every job with its `error`, and tells the peer."""
        was_open, self.state = self.state is State.OPEN, _TRANSITIONS[self.state][trigger]
        if was_open:
            self._error = error
            for job in list(self.jobs.values()):
                job.halt(error)
            self.headers.send(_CORRUPTED if error == errno.EBADMSG else _GOODBYE)
            if trigger is not Trigger.CLOSE:
                self.transport.context.report(self._link, error)

    def finish_if_idle(self) -> None:
        if self.state is State.DRAINING and self._receiver.is_idle and self.sender.is_idle:
            self.finish()

    def finish(self) -> None:
        self.state = State.FINISHED
        if self._linger:
            self._linger.cancel()
        del self.transport.connections[self]
        self.headers.close()
        self.endpoint.close()
        self._receiver.finish()
        self.sender.finish()

    def _submit(self, job: "_Read | _Send") -> None:
        self.jobs[job.number] = job  # at once, as a chunk may come before `_start` has its turn
        self._loop.call_soon_threadsafe(self._start, job)

    def _start(self, job: "_Read | _Send") -> None:
        if self.state is not State.OPEN:
            job.halt(self._error)
        elif not job.failure:
            # Only a host's slots can be checked, since it is the processor that sums them.
            job.on_device = self.transport.stages_on_device(job.plans) and not self.is_checked
            if isinstance(job, _Send):
                job.on_device &= self.endpoint.can_send_device_memory
                self.sender.pipeline.add(job)

    def _on_header(self, header: "ChunkHeader") -> None:
        if self.state is State.FINISHED:
            return
        if header == _GOODBYE:
            self._on_peer_end(errno.ECONNRESET)
        elif header == _CORRUPTED:
            self._on_peer_end(errno.EBADMSG)
        elif header.length:
            self._receiver.on_ready(header)
            self.transport.requests.poll()  # so that this chunk is unpacked while the library copies the next
        else:
            self.sender.on_taken(header.place)

    def _on_peer_end(self, error: int) -> None:
        self.fire(Trigger.PEER_END, error)
        self.finish_if_idle()

    def _close(self) -> None:
        self.fire(Trigger.CLOSE, errno.ECONNABORTED)
        if self.state is not State.FINISHED:
            self._linger = self._loop.call_later(LINGER_SECONDS, self.finish)
            self.finish_if_idle()


class ChunkHeader(NamedTuple):
    """The slot at `place` holds part of the job `tag`. With no length: that slot has been taken."""

    place: int
    tag: int = 0
    offset: int = 0
    length: int = 0
    checksum: int = 0  # of the chunk


# No more chunks will be sent, though those of the peer will still be taken.
_GOODBYE = ChunkHeader(2**64 - 1)
# The same, because a checksum did not match. The peer may be the only end that has a transfer to fail.
_CORRUPTED = ChunkHeader(_GOODBYE.place, 1)

_HEADER = struct.Struct("<QQQQI")
_CHECKED_HEADER = struct.Struct(f"<{_HEADER.size}sI")  # with its own CRC
_READ_BYTES = 64 * _CHECKED_HEADER.size


class _HeaderSocket:
    """Headers wake the other end, so that an idle engine need not poll its library, and pace the source."""

    def __init__(
        self,
        opened: socket.socket,
        on_header: Callable[[ChunkHeader], object],
        on_end: Callable[[int], object],
    ) -> None:
        self._socket = opened
        self._on_header, self._on_end = on_header, on_end
        self._loop = asyncio.get_running_loop()
        self._unparsed = b""
        self._loop.add_reader(opened, self._read)

    def send(self, header: ChunkHeader) -> None:
        """So few are ever unanswered that they fit in any socket's buffer. The reader reports a failure."""
        packed = _HEADER.pack(*header)
        with contextlib.suppress(OSError):
            self._socket.send(_CHECKED_HEADER.pack(packed, native.crc32c(packed)), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _read(self) -> None:
        try:
            data, error = self._socket.recv(_READ_BYTES), errno.ECONNRESET
        except BlockingIOError:
            return
        except OSError as problem:
            data, error = b"", problem.errno or errno.EIO
        if not data:
            self._end(error)
            return
        data = self._unparsed + data
        complete = len(data) - len(data) % _CHECKED_HEADER.size
        self._unparsed = data[complete:]
        headers = list(_CHECKED_HEADER.iter_unpack(data[:complete]))
        if any(native.crc32c(packed) != crc for packed, crc in headers):
            self._end(errno.EBADMSG)
            return
        for packed, _ in headers:
            self._on_header(ChunkHeader(*_HEADER.unpack(packed)))

    def _end(self, error: int) -> None:
        self._loop.remove_reader(self._socket)
        self._on_end(error)


class _Send(ChunkedJob[StagingSlot]):
    """It ends when its last chunk is packed. The library has each slot until the peer has taken it."""

    def __init__(
        self, connection: StagedConnection, number: int, tag: int, plans: Sequence[CopyPlan]
    ) -> None:
        self._copy_engine = copy_engine = connection.transport.copy_engine
        super().__init__(copy_engine.jobs, number, connection.jobs.pop)
        self.plans = plans
        self.nbytes = sum(map(copy_engine.memory.nbytes, plans))
        self.chunk_bytes = min(max(-(-self.nbytes // CHUNKS_A_JOB), MIN_CHUNK_BYTES), SLOT_BYTES)
        self.starts_alone = self.chunk_bytes > MIN_CHUNK_BYTES and not copy_engine.needs_gpu(plans)
        self._connection, self._tag = connection, tag
        self._checksums: dict[StagingSlot, Checksum] = {}

    def fill(self, chunk: Chunk[StagingSlot], part: int) -> None:
        checksum = self._checksums[chunk.slot] = Checksum()
        memory, is_checked = chunk.slot.first(chunk.length), self._connection.is_checked
        self._copy_engine.pack(part, self.plans, chunk.offset, memory, checksum if is_checked else None)

    def drain(self, chunk: Chunk[StagingSlot], release: Callable[[], object]) -> None:
        checksum = self._checksums.pop(chunk.slot).value
        header = ChunkHeader(chunk.slot.place, self._tag, chunk.offset, chunk.length, checksum)
        self._connection.sender.send(chunk.slot, header, release)


@attrs.define(eq=False)
class _SentChunk:
    is_sent: Request
    release: Callable[[], object]
    is_taken: bool = False

    def is_done(self) -> bool:
        """Whether the library has finished with it, and the peer has taken it."""
        return self.is_sent() and self.is_taken


class _Sender:
    """The source's half of a connection."""

    def __init__(self, connection: StagedConnection) -> None:
        self.pipeline = SlotPipeline(connection.transport.pool.outgoing, MAX_SLOTS_A_LINK)
        self._connection, self._requests = connection, connection.transport.requests
        self._sent: dict[int, _SentChunk] = {}  # by place

    @property
    def is_idle(self) -> bool:
        return not self._sent

    def send(self, slot: StagingSlot, header: ChunkHeader, release: Callable[[], object]) -> None:
        try:
            request = self._connection.endpoint.send(slot.place, slot.first(header.length))
        except Exception as problem:
            self._connection.on_fault(describe(problem))
            release()
            return
        chunk = self._sent[slot.place] = _SentChunk(request, release)
        self._connection.headers.send(header)
        self._requests.add(chunk.is_done, partial(self._on_done, slot.place))

    def on_taken(self, place: int) -> None:
        if chunk := self._sent.get(place):
            chunk.is_taken = True
            self._requests.poll_soon()

    def finish(self) -> None:
        """The link has gone, so nothing that the peer still reads from a slot can be confirmed."""
        while self._sent:
            _, chunk = self._sent.popitem()
            self._requests.abandon(chunk.is_done)
            chunk.release()

    def _on_done(self, place: int, problem: str | None) -> None:
        if problem:
            self._connection.on_fault(problem)
        self._sent.pop(place).release()
        self._connection.finish_if_idle()


class _Read(CompositeJob):
    def __init__(self, connection: StagedConnection, number: int, plans: Sequence[CopyPlan]) -> None:
        copy_engine = connection.transport.copy_engine
        super().__init__(copy_engine.jobs, number, connection.jobs.pop)
        self.plans = plans
        self.nbytes = self._missing = sum(map(copy_engine.memory.nbytes, plans))
        self.on_device = False

    def count(self, length: int) -> None:
        """A part has begun to write so many of its bytes."""
        self._missing -= length
        if self._missing <= 0:
            self.seal()


class _Receiver:
    """The other half: it receives each chunk that is ready, and unpacks it if its job still runs."""

    def __init__(self, connection: StagedConnection) -> None:
        self._connection, self._transport = connection, connection.transport
        self._pool, self._requests = connection.transport.pool, connection.transport.requests
        self._held = 0
        self._ready: deque[ChunkHeader] = deque()
        self._receiving: dict[StagingSlot, Request] = {}  # the library may write to these

    @property
    def is_idle(self) -> bool:
        return not (self._ready or self._receiving)

    def on_ready(self, header: ChunkHeader) -> None:
        job = self._job_of(header)
        if len(self._ready) >= MAX_SLOTS_A_LINK or header.length > SLOT_BYTES:
            self._connection.on_fault("the peer sent more than it may")
        elif job and header.offset + header.length > job.nbytes:
            self._connection.on_fault("the peer sent a chunk that lies outside its job")
        else:
            self._ready.append(header)
            self._advance()

    def finish(self) -> None:
        """Call it once the endpoint is closed. Slots that the library still has stay in quarantine."""
        self._ready.clear()
        self._pool.quarantined += len(self._receiving)
        if self._receiving:
            asyncio.get_running_loop().call_later(QUARANTINE_SECONDS, self._retire_unfinished)

    def _job_of(self, header: ChunkHeader) -> _Read | None:
        job = self._connection.jobs.get(header.tag)
        return job if isinstance(job, _Read) and not job.failure else None

    def _advance(self) -> None:
        while self._ready and self._receive(self._ready[0]):
            self._ready.popleft()
        self._connection.finish_if_idle()

    def _receive(self, header: ChunkHeader) -> bool:
        """False if it must wait for a slot."""
        endpoint, job, place = self._connection.endpoint, self._job_of(header), header.place
        if job is None and endpoint.is_one_sided:
            self._acknowledge(header, None)
        elif slot := self._take_slot(
            on_device=bool(job and job.on_device) and endpoint.suits_device_memory(place)
        ):
            self._held += 1
            self._receiving[slot] = _post(endpoint.receive, place, slot.first(header.length))
            self._requests.add(self._receiving[slot], partial(self._on_received, slot, header))
        else:
            return False
        return True

    def _take_slot(self, *, on_device: bool) -> StagingSlot | None:
        if self._held >= MAX_SLOTS_A_LINK:
            return None  # it advances when it gives one back
        return self._pool.incoming.take(self._held, self._advance, on_device=on_device)

    def _on_received(self, slot: StagingSlot, header: ChunkHeader, problem: str | None) -> None:
        del self._receiving[slot]
        self._pool.quarantined -= self._connection.state is State.FINISHED
        self._acknowledge(header, problem)
        if problem:
            # Parts of a failed request may still be on their way, and the library will say no more of them.
            self._pool.quarantined += 1
            asyncio.get_running_loop().call_later(QUARANTINE_SECONDS, self._retire_failed, slot)
            self._advance()
        elif job := self._job_of(header):
            self._unpack(job, slot, header)
        else:
            self._give_back(slot)

    def _acknowledge(self, header: ChunkHeader, problem: str | None) -> None:
        if problem:
            self._connection.on_fault(problem)  # which halts every job
        else:
            self._connection.headers.send(ChunkHeader(header.place))

    def _unpack(self, job: _Read, slot: StagingSlot, header: ChunkHeader) -> None:
        checksum = Checksum() if self._connection.is_checked else None

        def start(part: int) -> None:
            self._transport.copy_engine.unpack(
                part, job.plans, header.offset, slot.first(header.length), checksum
            )

        def then(failure: Failure) -> None:
            if checksum is not None and not failure and checksum.value != header.checksum:
                self._connection.fire(Trigger.FAULT, errno.EBADMSG)
            self._give_back(slot)

        job.start_part(start, then)
        job.count(header.length)

    def _give_back(self, slot: StagingSlot) -> None:
        self._held -= 1
        self._pool.incoming.give_back(slot)
        self._advance()

    def _retire_unfinished(self) -> None:
        """A library may never let go of a chunk that a dead peer had begun."""
        for slot, request in list(self._receiving.items()):
            if request in self._requests and (spare := self._transport.replace(slot)):
                self._requests.abandon(request)
                keep_for_ever(request)
                del self._receiving[slot]
                self._end_quarantine(spare)

    def _retire_failed(self, slot: StagingSlot) -> None:
        """With no spare left it serves again, or else enough dead peers would leave the pool no slot."""
        self._end_quarantine(self._transport.replace(slot) or slot)

    def _end_quarantine(self, slot: StagingSlot) -> None:
        self._pool.quarantined -= 1
        self._give_back(slot)


def _post(start: Callable[..., Request], *arguments: object) -> Request:
    """A request that fails as it is posted is one that has failed, since some of it may have begun."""
    try:
        return start(*arguments)
    except Exception as problem:
        description = describe(problem)

    def has_failed() -> bool:
        raise ConnectionError(description)

    return has_failed


def describe(problem: Exception) -> str:
    """The exception itself is not passed on, as its frames would keep the library's objects alive."""
    return str(problem) or type(problem).__name__
