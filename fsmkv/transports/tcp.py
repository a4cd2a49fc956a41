"""Scatter and gather straight between a cache and a few lasting TCP connections."""

import asyncio
import contextlib
import socket
import struct
from contextlib import ExitStack

from fsmkv.native import linux
from fsmkv.transports.base import Connection, Negotiation, Transport
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.stream import LANES, MAX_LANES, StreamPath

# The kernel limits the window of each connection, so beyond this round trip a link opens all that it may.
NEAR_SECONDS = 0.001
# Within one host, buffers of this size keep the bytes in the processor's cache between the two copies.
LOCAL_BUFFER_BYTES = 1 << 20
# Between hosts the kernel sizes the buffers, and this bounds what a small transfer can queue behind.
UNSENT_BYTES = 512 << 10

_MIN_RTT = struct.Struct("=148xI")  # in `struct tcp_info`, in microseconds


class TcpTransport(Transport):
    name = "tcp"
    is_thread_safe = True

    async def connect(self, meeting: Negotiation) -> Connection:
        return await _open(meeting, self.context.copy_engine)


async def _open(meeting: Negotiation, host: CopyEngine) -> Connection:
    with ExitStack() as on_failure:

        async def new_lane() -> socket.socket:
            return on_failure.enter_context(await meeting.another_connection())

        lanes = [await new_lane()]
        is_near = _shortest_round_trip(lanes[0]) < NEAR_SECONDS
        count = await _agree_on_lanes(meeting, LANES if is_near else MAX_LANES)
        for lane in await asyncio.gather(*(new_lane() for _ in range(count - 1)), return_exceptions=True):
            if isinstance(lane, BaseException):
                raise lane
            lanes.append(lane)
        for lane in lanes:
            if meeting.is_local and is_near:
                _suit_to_one_host(lane)
            else:
                lane.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        path = StreamPath(host, meeting.link, lanes, checksum=meeting.checksum)
        on_failure.pop_all()
        return path


async def _agree_on_lanes(meeting: Negotiation, wanted: int) -> int:
    """The dialer decides."""
    if meeting.dialing:
        await meeting.say(bytes([wanted]))
        return wanted
    word = await meeting.hear()
    if len(word) != 1 or not 1 <= word[0] <= MAX_LANES:
        raise ConnectionError(f"the peer did not ask for 1 to {MAX_LANES} data connections")
    return word[0]


def _suit_to_one_host(lane: socket.socket) -> None:
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LOCAL_BUFFER_BYTES)
    lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOCAL_BUFFER_BYTES)
    # There is no congestion here, and BBR would pace each burst with timers. The host may forbid a change.
    with contextlib.suppress(OSError):
        lane.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _shortest_round_trip(lane: socket.socket) -> float:
    info = lane.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    return _MIN_RTT.unpack(info)[0] / 1e6 if len(info) == _MIN_RTT.size else 0.0
