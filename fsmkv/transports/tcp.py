"""The source sends what the receiver asks for, as frames over a few lasting sockets: the link's *lanes*.

The C threads scatter and gather straight between a cache and the sockets. See `native/frames.c`.
"""

import asyncio
import contextlib
import errno
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from fsmkv.gpu.memory import Buffer
from fsmkv.jobs import SlotPipeline
from fsmkv.layout.plan import CopyPlan
from fsmkv.native import linux
from fsmkv.native.plans import flat
from fsmkv.transports.base import Connection, Negotiation, Transport, copy_engine_of
from fsmkv.transports.copy_engine import CopyEngine

LANES = 2
MAX_LANES = 8
MAX_PINNED_SLOTS_A_LINK = 3
# The kernel limits the window of each connection, so beyond this round trip a link opens all that it may.
NEAR_SECONDS = 0.001
# Within one host, buffers of this size keep the bytes in the processor's cache between the two copies.
LOCAL_BUFFER_BYTES = 1 << 20
# Between hosts the kernel sizes the buffers, and this bounds what a small transfer can queue behind.
UNSENT_BYTES = 512 << 10

_MIN_RTT = struct.Struct("=148xI")  # in `struct tcp_info`, in microseconds


class TcpTransport(Transport):
    name = "tcp"

    async def connect(self, negotiation: Negotiation) -> Connection:
        with ExitStack() as on_failure:

            async def new_lane() -> socket.socket:
                return on_failure.enter_context(await negotiation.new_socket())

            lanes = [await new_lane()]
            is_near = _shortest_round_trip(lanes[0]) < NEAR_SECONDS
            count = await _agree_on_lanes(negotiation, LANES if is_near else MAX_LANES)
            for lane in await asyncio.gather(*(new_lane() for _ in range(count - 1)), return_exceptions=True):
                if isinstance(lane, BaseException):
                    raise lane
                lanes.append(lane)
            for lane in lanes:
                if negotiation.is_local and is_near:
                    _suit_to_one_host(lane)
                else:
                    lane.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
            copy_engine = copy_engine_of(self.context)
            connection = StreamConnection(copy_engine, negotiation, lanes, checksum=negotiation.checksum)
            on_failure.pop_all()
            return connection


class StreamConnection(Connection):
    """With `rings`, a file that both ends map, the payload goes through that and not through the lanes."""

    route = "tcp"

    def __init__(
        self,
        copy_engine: CopyEngine,
        negotiation: Negotiation,
        lanes: list[socket.socket],
        *,
        checksum: bool,
        rings: int = -1,
    ) -> None:
        self._copy_engine = copy_engine
        self._lanes = lanes
        sockets = [lane.fileno() for lane in lanes]
        self.stream = copy_engine.workers.open_stream(
            negotiation.link, sockets, rings, negotiation.dialing, checksum
        )
        self._pipeline = SlotPipeline(copy_engine.gpu.slots, MAX_PINNED_SLOTS_A_LINK)
        self._closing = threading.RLock()  # chunks are sent from the progress thread, and handles are reused

    def expose(self, cache: int) -> None:
        gpu = self._copy_engine.gpu
        if cache in gpu.device_caches:
            gpu.slots.stock(MAX_PINNED_SLOTS_A_LINK)

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        engine = self._copy_engine
        if engine.needs_gpu(targets):
            self.route = "tcp: through pinned memory"
            engine.gpu.receive(self.stream, engine.bind_for_gpu(targets), job)
        else:
            self.route = "tcp"
            engine.workers.receive(job, self.stream, engine.memory.bind(targets))
        return True

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        engine = self._copy_engine
        if engine.needs_gpu(sources):
            engine.gpu.send(self._pipeline, engine.bind_for_gpu(sources), partial(self._send_chunk, tag), job)
        else:
            engine.workers.send(job, self.stream, tag, engine.memory.bind(sources))

    def close(self) -> None:
        with self._closing:
            if self._lanes:
                self._copy_engine.workers.close_stream(self.stream)
            while self._lanes:
                self._lanes.pop().close()

    def _send_chunk(self, tag: int, offset: int, slot: Buffer, part: int) -> None:
        with self._closing:
            if self._lanes:
                self._copy_engine.workers.send(part, self.stream, tag, flat(slot.memory), offset)
            else:
                self._copy_engine.jobs.report(part, errno.ECONNABORTED)


async def _agree_on_lanes(negotiation: Negotiation, wanted: int) -> int:
    """The dialer decides."""
    if negotiation.dialing:
        await negotiation.send(bytes([wanted]))
        return wanted
    message = await negotiation.receive()
    if len(message) != 1 or not 1 <= message[0] <= MAX_LANES:
        raise ConnectionError(f"the peer did not ask for 1 to {MAX_LANES} data connections")
    return message[0]


def _suit_to_one_host(lane: socket.socket) -> None:
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LOCAL_BUFFER_BYTES)
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOCAL_BUFFER_BYTES)
    # There is no congestion here, and BBR would pace each burst with timers. The host may forbid a change.
    with contextlib.suppress(OSError):
        lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _shortest_round_trip(lane: socket.socket) -> float:
    info = lane.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    return _MIN_RTT.unpack(info)[0] / 1e6 if len(info) == _MIN_RTT.size else 0.0
