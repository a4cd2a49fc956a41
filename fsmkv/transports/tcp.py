"""Scatter and gather straight between a cache and a few lasting TCP connections."""

import socket
import struct
from contextlib import ExitStack

from fsmkv.native import linux
from fsmkv.transports.base import Meeting, Path
from fsmkv.transports.host import Host
from fsmkv.transports.stream import LANES, StreamPath

# Within one host, small buffers keep the bytes in the processor's cache between the two copies.
LOCAL_BUFFER_BYTES = 256 << 10
NEARBY_SECONDS = 0.0005  # with a longer round trip, as on a loopback that is made slow, they would starve it
# Between hosts the kernel sizes the buffers, and this bounds what a small transfer can queue behind.
UNSENT_BYTES = 512 << 10

_MIN_RTT = struct.Struct("=148xI")  # in `struct tcp_info`, in microseconds


async def open_path(meeting: Meeting, host: Host) -> Path:
    with ExitStack() as on_failure:
        lanes = [on_failure.enter_context(await meeting.another_connection()) for _ in range(LANES)]
        for lane in lanes:
            if meeting.is_local and _shortest_round_trip(lane) < NEARBY_SECONDS:
                lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LOCAL_BUFFER_BYTES)
                lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOCAL_BUFFER_BYTES)
            else:
                lane.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        path = StreamPath(host, meeting.link, lanes)
        on_failure.pop_all()
        return path


def _shortest_round_trip(lane: socket.socket) -> float:
    info = lane.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    return _MIN_RTT.unpack(info)[0] / 1e6 if len(info) == _MIN_RTT.size else 0.0
