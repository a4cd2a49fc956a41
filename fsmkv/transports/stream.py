"""A path on which the source sends what the receiver asks for, as frames over a few sockets."""

import socket
from collections.abc import Sequence

from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import Walk
from fsmkv.transports.host import Host

LANES = 2


class StreamPath:
    def __init__(self, host: Host, link: int, lanes: list[socket.socket]) -> None:
        self._host = host
        self._lanes = lanes
        self._stream = host.workers.open_stream(link, [lane.fileno() for lane in lanes])

    def expose(self, cache: int) -> None:
        """A stream shares no memory."""

    def attach(self, cache: Geometry) -> None:
        """A stream shares no memory."""

    def detach(self, cache: int) -> None:
        """A stream shares no memory."""

    def read(self, job: int, sources: Sequence[Walk], targets: Sequence[Walk]) -> bool:
        self._host.workers.receive(job, self._stream, self._host.route(targets))
        return True

    def send(self, job: int, tag: int, sources: Sequence[Walk]) -> None:
        self._host.workers.send(job, self._stream, tag, self._host.route(sources))

    def close(self) -> None:
        if self._lanes:
            self._host.workers.close_stream(self._stream)
        while self._lanes:
            self._lanes.pop().close()
