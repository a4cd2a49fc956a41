"""Scatter and gather straight between a cache and a few lasting TCP connections."""

import socket
from contextlib import ExitStack

from fsmkv.native import linux
from fsmkv.transports.base import Meeting, Path
from fsmkv.transports.host import Host
from fsmkv.transports.stream import LANES, StreamPath

# Within one host, small buffers keep the bytes in the processor's cache between the two copies.
LOCAL_BUFFER_BYTES = 256 << 10
# Between hosts the kernel sizes the buffers, and this bounds what a small transfer can queue behind.
UNSENT_BYTES = 512 << 10


async def open_path(meeting: Meeting, host: Host) -> Path:
    with ExitStack() as on_failure:
        lanes = [on_failure.enter_context(await meeting.another_connection()) for _ in range(LANES)]
        for lane in lanes:
            if meeting.is_local:
                lane.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, LOCAL_BUFFER_BYTES)
                lane.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, LOCAL_BUFFER_BYTES)
            else:
                lane.setsockopt(socket.IPPROTO_TCP, linux.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        path = StreamPath(host, meeting.link, lanes)
        on_failure.pop_all()
        return path
