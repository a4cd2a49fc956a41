"""A path on which the source sends what the receiver asks for, as frames over a few sockets."""

import errno
import socket
import threading
from collections.abc import Sequence
from functools import partial

from fsmkv.gpu.buffers import Buffer
from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.base import Connection
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.devices.conveyor import BounceBuffers
from fsmkv.transports.memory import flat

LANES = 2
MAX_LANES = 8
MAX_PINNED_SLOTS_A_LINK = 3


class StreamPath(Connection):
    def __init__(
        self,
        host: CopyEngine,
        link: int,
        lanes: list[socket.socket],
        rings: int = -1,
        dialing: bool = False,
        *,
        checksum: bool,
    ) -> None:
        self._host = host
        self._lanes = lanes
        sockets = [lane.fileno() for lane in lanes]
        self._stream = host.workers.open_stream(link, sockets, rings, dialing, checksum)
        self._conveyor = BounceBuffers(host, MAX_PINNED_SLOTS_A_LINK)
        self._closing = threading.RLock()  # windows are sent from the progress thread, and handles are reused

    def expose(self, cache: int) -> None:
        """A stream shares no memory."""

    def attach(self, cache: Geometry) -> None:
        """A stream shares no memory."""

    def detach(self, cache: int) -> None:
        """A stream shares no memory."""

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        host = self._host
        if host.needs_gpu(targets):
            host.devices.receive(self._stream, host.devices.stretches(targets), job)
        else:
            host.workers.receive(job, self._stream, host.route(targets))
        return True

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        host = self._host
        if host.needs_gpu(sources):
            host.devices.send(
                self._conveyor, host.devices.stretches(sources), partial(self._send_window, tag), job
            )
        else:
            host.workers.send(job, self._stream, tag, host.route(sources))

    def close(self) -> None:
        with self._closing:
            if self._lanes:
                self._host.workers.close_stream(self._stream)
            while self._lanes:
                self._lanes.pop().close()

    def _send_window(self, tag: int, offset: int, window: Buffer, part: int) -> None:
        with self._closing:
            if self._lanes:
                self._host.workers.send(part, self._stream, tag, flat(window.memory), offset)
            else:
                self._host.jobs.report(part, errno.ECONNABORTED)
