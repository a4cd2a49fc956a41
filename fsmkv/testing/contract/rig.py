"""Two copy engines in one process, joined by the transport under test, with no lifecycle above them."""

import asyncio
import contextlib
import itertools
import queue
import socket
import threading
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from fsmkv.jobs import Failure, explain
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import BLOCK_ID, unpack_blocks
from fsmkv.runtime.cache import physical_order
from fsmkv.testing import BreachError
from fsmkv.transports import Connection, Transport, TransportContext, descriptors, memory
from fsmkv.transports.copy_engine import CopyEngine

LINK = 0
# For types of two bytes. Random contents stay below both, and above a stopped send's padding of zeros.
BLANK, REUSED = 0xEEEE, 0xDDDD

_seeds = itertools.count()

Result = TypeVar("Result")


def require(condition: object, otherwise: str) -> None:
    __tracebackhide__ = True
    if not condition:
        raise BreachError(otherwise)


@attrs.frozen(eq=False)
class Specimen:
    """A cache whose contents are judged by indexing alone, with nothing borrowed from the planner."""

    geometry: Geometry
    layers: tuple[NDArray[Any], ...]

    def extent(self, blocks: Iterable[int] | None = None, start: int = 0, end: int | None = None) -> Extent:
        listed = range(self.geometry.blocks) if blocks is None else blocks
        return Extent(self.geometry, np.array(listed, BLOCK_ID).tobytes(), start, end, True)

    def scramble(self) -> Self:
        random = np.random.default_rng(next(_seeds))
        for layer in self.layers:
            layer[...] = random.integers(1, REUSED, layer.shape, np.uint16)
        return self

    def blank(self, value: int = BLANK) -> Self:
        for layer in self.layers:
            layer[...] = value
        return self

    def count(self, value: int) -> int:
        return sum(int(np.count_nonzero(layer == value)) for layer in self.layers)

    def is_blank(self) -> bool:
        return all((layer == BLANK).all() for layer in self.layers)

    def equals(self, other: Self) -> bool:
        return all(map(np.array_equal, self.layers, other.layers))

    def tokens(self, extent: Extent, start: int, end: int) -> NDArray[Any]:
        """A copy of a range, as `[layer, token, kv, head, dim]`."""
        size = self.geometry.layout.block_tokens
        positions = np.arange(start, end)
        blocks = unpack_blocks(extent.blocks)[positions // size - extent.start // size]
        return np.stack([layer[blocks, :, :, positions % size] for layer in self.layers])

    def written(self) -> int:
        """How many elements are not blank."""
        return sum(layer.size for layer in self.layers) - self.count(BLANK)


@attrs.frozen
class Read:
    """A job of the receiver's, and what its peer would need in order to answer it."""

    job: int
    sources: Sequence[plan.CopyPlan]
    needs_send: bool


class End:
    """One copy engine, and its end of the connection."""

    connection: Connection
    peer: "End"

    def __init__(
        self, kind: type[Transport], *, shared_memory: bool, patience: float, checksum: bool
    ) -> None:
        self.copy_engine = CopyEngine()
        self.transport = kind(TransportContext(self.copy_engine, loopback_only=True, checksum=checksum))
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
        self.connection.expose(cache.geometry.id)
        self.peer.connection.attach(cache.geometry)
        return cache

    def remove_cache(self, cache: Specimen) -> None:
        self.transport.remove_cache(cache.geometry.id)
        self.copy_engine.remove_cache(cache.geometry.id)

    def ask(self, *moves: tuple[Extent, Extent]) -> Read:
        """Start one job that fills each target from its source, and leave the peer idle."""
        pairs = [pair for source, target in moves for pair in plan.plans_for(source, target, _all_of(target))]
        job, sources = self._new_number(), [read for read, _ in pairs]
        return Read(job, sources, self.connection.read(job, sources, [write for _, write in pairs]))

    def send(self, read: Read) -> int:
        job = self._new_number()
        self.connection.send(job, read.job, read.sources)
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
                self._record(*self._news.get(timeout=self._patience))
            except queue.Empty:
                raise BreachError(f"a job was not reported within {self._patience:g} s") from None
        return self.ended[job]

    def complete(self, read: Read) -> None:
        error = self.end_of(read.job)
        require(not error, f"a read that nothing disturbed failed: {explain(error)}")

    def collect(self) -> None:
        while not self._news.empty():
            self._record(*self._news.get())

    def listen(self) -> None:
        """On the progress thread, as in an engine."""
        for report in self.copy_engine.jobs.finished():
            self._news.put(report)

    def close_connection(self) -> None:
        """An engine closes a connection only once."""
        if not self._is_closed:
            self._is_closed = True
            self.connection.close()

    def _record(self, number: int, error: Failure) -> None:
        require(number == LINK or number not in self.ended, "a job was reported twice")
        require(number <= self._last_number, f"job {number} was reported, and never started")
        self.ended[number] = error

    def _allocate(self, layout: Layout, blocks: int, order: memory.Order, *, shared: bool) -> Specimen:
        allocated = memory.allocate(layout, blocks, order, shared=shared)
        geometry = Geometry(self._new_number(), layout, blocks, physical_order(allocated.views[0]))
        self.copy_engine.add_cache(geometry.id, allocated)
        self.transport.add_cache(geometry.id)
        return Specimen(geometry, allocated.views)

    def _new_number(self) -> int:
        self._last_number += 1
        return self._last_number


@attrs.define
class _Negotiation:
    dialing: bool
    inbox: asyncio.Queue[bytes]
    outbox: asyncio.Queue[bytes]
    sockets: asyncio.Queue[socket.socket]
    checksum: bool
    link: int = LINK
    is_local: bool = True
    ports: bytes = b""

    async def send(self, message: bytes) -> None:
        self.outbox.put_nowait(message)

    async def receive(self) -> bytes:
        return await self.inbox.get()

    async def new_socket(self) -> socket.socket:
        if not self.dialing:
            return await self.sockets.get()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = descriptors.adopt(socket.create_connection(listener.getsockname()))
            far = descriptors.accept(listener)
        for opened in near, far:
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sockets.put_nowait(far)
        return near

    def move_control(self, quicker: socket.socket) -> None:
        quicker.close()  # these ends have no messages to exchange


class _Progress:
    """The progress thread of both ends."""

    def __init__(self, *ends: End) -> None:
        self.faults: list[object] = []
        self._ends = ends
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(lambda _, context: self.faults.append(context.get("exception")))
        for end in ends:
            self._loop.add_reader(end.copy_engine.jobs.fileno(), end.listen)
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
    kind: type[Transport], *, shared_memory: bool, patience: float, checksum: bool = True
) -> Iterator[tuple[End, End]]:
    """The dialer's end and the listener's."""
    with contextlib.ExitStack() as cleanup:
        dialer, listener = (
            End(kind, shared_memory=shared_memory, patience=patience, checksum=checksum) for _ in range(2)
        )
        dialer.peer, listener.peer = listener, dialer
        for end in dialer, listener:
            cleanup.callback(end.copy_engine.close)
        progress = cleanup.enter_context(contextlib.closing(_Progress(dialer, listener)))
        connections = progress.run(
            asyncio.wait_for(_connect(dialer.transport, listener.transport, checksum), patience)
        )
        for end, connection in zip((dialer, listener), connections, strict=True):
            end.connection = connection
            if isinstance(connection, Connection):
                cleanup.callback(end.close_connection)
        require(all(isinstance(each, Connection) for each in connections), "connect() gave no Connection")
        yield dialer, listener
        progress.run(progress.catch_up())
        require(not progress.faults, f"the progress thread raised {progress.faults}")
        for end in dialer, listener:
            end.collect()


async def _connect(dialer: Transport, listener: Transport, checksum: bool) -> Sequence[Connection]:
    forth, back = asyncio.Queue[bytes](), asyncio.Queue[bytes]()
    sockets = asyncio.Queue[socket.socket]()
    return await asyncio.gather(
        dialer.connect(_Negotiation(True, back, forth, sockets, checksum)),
        listener.connect(_Negotiation(False, forth, back, sockets, checksum)),
    )


def _all_of(target: Extent) -> plan.Slice:
    layout = target.cache.layout
    heads = layout.own_heads
    return plan.Slice(tuple(layout.own_layers), heads[0], len(heads), target.start, target.stop)
