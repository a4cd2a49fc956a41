"""A link's path through the staging pool, from the meeting to the last parcel."""

import asyncio
import errno
import logging
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.base import Connection, Negotiation, Transport, TransportContext, UnreachableError
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.staging.depot import StagingPool
from fsmkv.transports.staging.flow import Parts
from fsmkv.transports.staging.inflow import Inflow
from fsmkv.transports.staging.jobs import Job, Jobs
from fsmkv.transports.staging.library import Library, Wire
from fsmkv.transports.staging.notes import CORRUPTED, GOODBYE, ChunkHeader, ChunkHeaders
from fsmkv.transports.staging.outflow import Outflow

MAX_CARD_BYTES = 256 << 10
# A closed path still fetches what the peer had lent, since a send that nobody receives never ends.
LINGER_SECONDS = 1.0

_SAYING_BYTES = 2048

log = logging.getLogger("fsmkv.transports")


class StagedPath(Connection):
    """Its public methods may come on any thread, and pass the work to the progress thread."""

    def __init__(
        self,
        host: CopyEngine,
        depot: StagingPool,
        meeting: Negotiation,
        wire: Wire,
        connection: socket.socket,
    ) -> None:
        self._host, self._depot, self._link, self._wire = host, depot, meeting.link, wire
        self._is_checked = meeting.checksum
        self._loop = asyncio.get_running_loop()
        self._error = 0  # once it has broken or closed
        self._peer_has_ended = False
        self._linger: asyncio.TimerHandle | None = None
        self._jobs = Jobs(host)
        self._notes = ChunkHeaders(connection, self._on_note, self._on_peers_end)
        on_corruption = partial(self._break_off, errno.EBADMSG)
        parts = Parts(
            host,
            depot,
            wire,
            self._notes,
            self._jobs,
            self._is_checked,
            self._on_fault,
            on_corruption,
            self._finish_if_idle,
        )
        self._outflow, self._inflow = Outflow(parts), Inflow(parts)
        depot.paths[self._finish] = None

    def expose(self, cache: int) -> None:
        """Only the pool is shared."""

    def attach(self, cache: Geometry) -> None:
        """Only the pool is shared."""

    def detach(self, cache: int) -> None:
        """Only the pool is shared."""

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        self._submit(Job(job, targets))
        return True

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        self._submit(Job(job, sources, tag))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    def _submit(self, job: Job) -> None:
        stop = partial(self._loop.call_soon_threadsafe, self._jobs.halt, job.number, errno.ECANCELED)
        self._host.jobs.begin(job.number, stop)
        self._jobs.add(job)  # at once, as a parcel may come before `_start` has its turn
        self._loop.call_soon_threadsafe(self._start, job)

    def _start(self, job: Job) -> None:
        """Only a host's slots can be checked, since it is the processor that sums them."""
        can_be_reached = job.tag is None or self._wire.can_lend_device_memory
        job.on_device = self._depot.stages_on_device(job.walks) and can_be_reached and not self._is_checked
        if self._error:
            self._jobs.halt(job.number, self._error)
        elif job.tag is not None:
            self._outflow.add(job)

    def _on_note(self, note: ChunkHeader) -> None:
        if self._finish not in self._depot.paths:
            return
        if note == GOODBYE:
            self._on_peers_end(errno.ECONNRESET)
        elif note == CORRUPTED:
            self._on_peers_end(errno.EBADMSG)
        elif note.length:
            self._inflow.on_ready(note)
            self._depot.poll()  # so that this parcel is unpacked while the library copies the next
        else:
            self._outflow.on_taken(note.place)

    def _on_fault(self, problem: str) -> None:
        if not self._error:
            log.warning("A link's %s transport has failed: %s", self._depot.library.name, problem)
        self._break_off(errno.EIO)

    def _on_peers_end(self, error: int) -> None:
        self._peer_has_ended = True
        self._break_off(error)
        self._finish_if_idle()

    def _break_off(self, error: int) -> None:
        if not self._error:
            self._halt(error)
            self._host.jobs.report(self._link, error)

    def _halt(self, error: int) -> None:
        if not self._error:
            self._error = error
            self._jobs.halt_all(error)
            self._notes.send(CORRUPTED if error == errno.EBADMSG else GOODBYE)

    def _close(self) -> None:
        self._halt(errno.ECONNABORTED)
        self._linger = self._loop.call_later(LINGER_SECONDS, self._finish)
        self._finish_if_idle()

    def _finish_if_idle(self) -> None:
        if self._linger and self._peer_has_ended and self._inflow.is_idle and self._outflow.is_idle:
            self._finish()

    def _finish(self) -> None:
        if self._linger:
            self._linger.cancel()
            self._linger = None
        del self._depot.paths[self._finish]
        self._notes.close()
        self._wire.close()
        self._inflow.finish()
        self._outflow.finish()


class StagedTransport(Transport):
    library: type[Library]

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self.name = self.library.name
        self.depot = StagingPool(
            self.library, context.copy_engine, on_loopback=context.loopback_only, checksum=context.checksum
        )

    async def connect(self, meeting: Negotiation) -> Connection:
        return await _open(self.depot, meeting, self.context.copy_engine)

    def add_cache(self, cache: int) -> None:
        self.depot.add(cache, self.context.copy_engine.memory.caches[cache])

    def remove_cache(self, cache: int) -> None:
        self.depot.library.remove(cache)

    def statistics(self) -> dict[str, Any]:
        return {"staging": self.depot.statistics()}

    async def close(self) -> None:
        await self.depot.close()


async def _open(depot: StagingPool, meeting: Negotiation, host: CopyEngine) -> Connection:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(await meeting.another_connection())
        depot.enter_device()
        ours = depot.library.new_card()
        theirs = await _swap(meeting, ours)
        explain = partial(depot.library.explain, is_peer_local=meeting.is_local)
        try:
            wire = await depot.library.connect(ours, theirs)
        except Exception as problem:
            await _swap(meeting, f"at the peer, {problem}".encode())
            raise UnreachableError(explain(str(problem))) from None
        on_failure.callback(wire.close)
        if complaint := await _swap(meeting, b""):
            raise UnreachableError(explain(repr(complaint[:200].decode(errors="replace"))[1:-1]))
        path = StagedPath(host, depot, meeting, wire, connection)
        on_failure.pop_all()
        return path


async def _swap(meeting: Negotiation, ours: bytes) -> bytes:
    """On a host with many network cards, an address is longer than one greeting may be."""
    await meeting.say(len(ours).to_bytes(4, "little"))
    for start in range(0, len(ours), _SAYING_BYTES):
        await meeting.say(ours[start : start + _SAYING_BYTES])
    size, theirs = int.from_bytes(await meeting.hear(), "little"), b""
    if size > MAX_CARD_BYTES:
        raise UnreachableError(f"the peer's address is over the limit of {MAX_CARD_BYTES:,} bytes")
    while len(theirs) < size:
        theirs += await meeting.hear()
    return theirs
