"""Two hosts in one process, joined by the transport under test and with no engine above them."""

import asyncio
import contextlib
import queue
import socket
import threading
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, TypeVar

import attrs

from fsmkv.jobs import Failure, explain
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.layout import Layout
from fsmkv.runtime.cache import physical_order
from fsmkv.testing.breach import BreachError
from fsmkv.testing.contract.specimens import Specimen
from fsmkv.transports import descriptors, memory
from fsmkv.transports.base import Connection, Transport, TransportContext
from fsmkv.transports.copy_engine import CopyEngine

LINK = 0

Result = TypeVar("Result")


def require(condition: object, otherwise: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise BreachError(otherwise)


@attrs.frozen
class Read:
    """A job of the receiver's, and what its peer would need in order to answer it."""

    job: int
    sources: Sequence[plan.CopyPlan]
    needs_send: bool


class End:
    """One host, and its end of the path."""

    path: Connection
    peer: "End"

    def __init__(
        self, kind: type[Transport], *, shared_memory: bool, patience: float, checksum: bool
    ) -> None:
        self.host = CopyEngine()
        self.transport = kind(TransportContext(self.host, loopback_only=True, checksum=checksum))
        self.ended: dict[int, Failure] = {}  # each job's errno, in the order of the reports
        self._shared_memory = shared_memory
        self._patience = patience
        self._last_number = LINK
        self._is_closed = False
        self._news: queue.SimpleQueue[tuple[int, Failure]] = queue.SimpleQueue()

    def cache(self, layout: Layout, blocks: int, order: memory.Order = "HND") -> Specimen:
        """A blank cache, which the peer does not know of."""
        return self._allocate(layout, blocks, order, shared=False).blank()

    def exposed_cache(self, layout: Layout, blocks: int, order: memory.Order = "HND") -> Specimen:
        """A cache of random bytes, which the peer may read."""
        cache = self._allocate(layout, blocks, order, shared=self._shared_memory).scramble()
        self.path.expose(cache.geometry.id)
        self.peer.path.attach(cache.geometry)
        return cache

    def ask(self, *moves: tuple[Extent, Extent]) -> Read:
        """Start one job that fills each target from its source, and leave the peer idle."""
        walks = [plan.walks(source, target, _whole(target)) for source, target in moves]
        job, sources = self._new_number(), [read for read, _ in walks]
        return Read(job, sources, self.path.read(job, sources, [write for _, write in walks]))

    def send(self, read: Read) -> int:
        job = self._new_number()
        self.path.send(job, read.job, read.sources)
        return job

    def answer(self, read: Read) -> None:
        if read.needs_send:
            self.send(read)

    def read(self, *moves: tuple[Extent, Extent]) -> Read:
        read = self.ask(*moves)
        self.peer.answer(read)
        return read

    def end_of(self, job: int) -> Failure:
        """Wait for a job's report, and return its errno."""
        while job not in self.ended:
            try:
                self._note(*self._news.get(timeout=self._patience))
            except queue.Empty:
                raise BreachError(f"a job was not reported within {self._patience:g} s") from None
        return self.ended[job]

    def complete(self, read: Read) -> None:
        error = self.end_of(read.job)
        require(not error, f"a read that nothing disturbed failed: {explain(error)}")

    def collect(self) -> None:
        while not self._news.empty():
            self._note(*self._news.get())

    def listen(self) -> None:
        """On the progress thread, as in an engine."""
        for report in self.host.jobs.finished():
            self._news.put(report)

    def close_path(self) -> None:
        """An engine closes a path only once."""
        if not self._is_closed:
            self._is_closed = True
            self.path.close()

    def _note(self, number: int, error: Failure) -> None:
        require(number == LINK or number not in self.ended, "a job was reported twice")
        require(number <= self._last_number, f"job {number} was reported, and never started")
        self.ended[number] = error

    def _allocate(self, layout: Layout, blocks: int, order: memory.Order, *, shared: bool) -> Specimen:
        allocated = memory.allocate(layout, blocks, order, shared=shared)
        geometry = Geometry(self._new_number(), layout, blocks, physical_order(allocated.views[0]))
        self.host.add_cache(geometry.id, allocated)
        self.transport.add_cache(geometry.id)
        return Specimen(geometry, allocated.views)

    def _new_number(self) -> int:
        self._last_number += 1
        return self._last_number


@attrs.define
class _Meeting:
    dialing: bool
    heard: asyncio.Queue[bytes]
    said: asyncio.Queue[bytes]
    connections: asyncio.Queue[socket.socket]
    checksum: bool
    link: int = LINK
    is_local: bool = True
    ports: bytes = b""

    async def say(self, words: bytes) -> None:
        self.said.put_nowait(words)

    async def hear(self) -> bytes:
        return await self.heard.get()

    async def another_connection(self) -> socket.socket:
        if not self.dialing:
            return await self.connections.get()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = descriptors.adopt(socket.create_connection(listener.getsockname()))
            far = descriptors.accept(listener)
        for connection in near, far:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connections.put_nowait(far)
        return near

    def move_to(self, connection: socket.socket) -> None:
        connection.close()  # these ends have no messages to exchange


class _Progress:
    """The progress thread of both ends."""

    def __init__(self, *ends: End) -> None:
        self.faults: list[object] = []
        self._ends = ends
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: self.faults.append(context.get("exception")))
        for end in ends:
            self._loop.add_reader(end.host.jobs.fileno(), end.listen)
        self._thread = threading.Thread(target=self._loop.run_forever, name="fsmkv-contract", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def catch_up(self) -> None:
        for end in self._ends:
            end.listen()

    def close(self) -> None:
        try:
            self.run(self._wind_up())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _wind_up(self) -> None:
        await asyncio.gather(*(end.transport.close() for end in self._ends))


@contextlib.contextmanager
def joined(
    open_path: type[Transport], *, shared_memory: bool, patience: float, checksum: bool = True
) -> Iterator[tuple[End, End]]:
    """The dialer's end and the listener's."""
    with contextlib.ExitStack() as cleanup:
        dialer, listener = (
            End(open_path, shared_memory=shared_memory, patience=patience, checksum=checksum)
            for _ in range(2)
        )
        dialer.peer, listener.peer = listener, dialer
        for end in dialer, listener:
            cleanup.callback(end.host.close)
        progress = cleanup.enter_context(contextlib.closing(_Progress(dialer, listener)))
        paths = progress.run(
            asyncio.wait_for(_meet(dialer.transport, listener.transport, checksum), patience)
        )
        for end, path in zip((dialer, listener), paths, strict=True):
            if path is not None:
                end.path = path
                cleanup.callback(end.close_path)
        require(None not in paths, "the transport gave no path between two hosts of one process")
        yield dialer, listener
        progress.run(progress.catch_up())
        require(not progress.faults, f"the progress thread raised {progress.faults}")
        for end in dialer, listener:
            end.collect()


async def _meet(dialer: Transport, listener: Transport, checksum: bool) -> Sequence[Connection | None]:
    forth, back = asyncio.Queue[bytes](), asyncio.Queue[bytes]()
    connections = asyncio.Queue[socket.socket]()
    return await asyncio.gather(
        dialer.connect(_Meeting(True, back, forth, connections, checksum)),
        listener.connect(_Meeting(False, forth, back, connections, checksum)),
    )


def _whole(target: Extent) -> plan.Slice:
    layout = target.cache.layout
    heads = layout.own_heads
    return plan.Slice(tuple(layout.own_layers), heads[0], len(heads), target.start, target.stop)
