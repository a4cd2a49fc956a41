"""A transport in plain Python, and the contract pointed at it. Run `pytest examples/own_transport.py`.

The source sends a piece at a time over one connection. Each piece passes through a buffer, so no thread
waits on the socket while it is using a cache, and a job can stop between any two pieces.
"""

import contextlib
import errno
import socket
import struct
import threading
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fsmkv.layout.extent import Geometry
from fsmkv.layout.plan import CopyPlan
from fsmkv.testing.contract import TransportContract
from fsmkv.transports.base import Negotiation, Transport
from fsmkv.transports.copy_engine import CopyEngine

HEADER = struct.Struct("<QQ")  # tag and length


def pieces(host: CopyEngine, walks: Sequence[CopyPlan]) -> deque[np.ndarray]:
    """Views of a cache. The two ends' walks give pieces of the same shapes, in the same order."""
    found = deque()
    for walk in walks:
        views, blocks = host.memory.caches[walk.cache].views, np.frombuffer(walk.blocks, "<u4")
        size = views[0].shape[3]
        cuts = sorted({t for n in (size, walk.grain) for t in range((walk.start // n + 1) * n, walk.end, n)})
        for layer in walk.views:
            for start, end in pairwise([walk.start, *cuts, walk.end]):
                block = views[layer][blocks[start // size - walk.start // size]]
                piece = block[:, walk.head : walk.head + walk.heads, start % size :][:, :, : end - start]
                found.append(piece.transpose(walk.axes))
    return found


class PiecewisePath:
    def __init__(self, host: CopyEngine, connection: socket.socket) -> None:
        self.host, self.connection = host, connection
        self.lock = threading.Condition()  # held while a cache is in use
        self.reads: dict[int, deque[np.ndarray]] = {}
        self.sends: dict[int, tuple[int, deque[np.ndarray]]] = {}
        self.broken = False
        connection.setblocking(True)
        self.threads = [
            threading.Thread(target=self.run, args=[loop])
            for loop in (self.keep_sending, self.keep_receiving)
        ]
        for thread in self.threads:
            thread.start()

    def expose(self, cache: int) -> None:
        """No memory is shared."""

    def attach(self, cache: Geometry) -> None:
        """No memory is shared."""

    def detach(self, cache: int) -> None:
        """No memory is shared."""

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        self.start(job, self.reads, pieces(self.host, targets))
        return True  # the peer must send

    def send(self, job: int, tag: int, sources: Sequence[CopyPlan]) -> None:
        self.start(job, self.sends, (tag, pieces(self.host, sources)))

    def close(self) -> None:
        self.break_off()
        for thread in self.threads:
            thread.join()
        self.connection.close()

    def start(self, job: int, jobs: dict, work: object) -> None:
        self.host.jobs.begin(job, stop=lambda: self.end(job, errno.ECANCELED))
        with self.lock:
            jobs[job] = work
            self.lock.notify()
            if self.broken:
                self.end(job, errno.EPIPE)

    def end(self, job: int, error: int = 0) -> None:
        """Once a job is out of its table no thread can reach its blocks, and only then is it reported."""
        with self.lock:
            if self.reads.pop(job, None) is not None or self.sends.pop(job, None) is not None:
                self.host.jobs.report(job, error)

    def break_off(self) -> None:
        with self.lock:
            self.broken = True
            self.lock.notify()
            for job in [*self.reads, *self.sends]:
                self.end(job, errno.EPIPE)
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def run(self, loop) -> None:
        try:
            with contextlib.suppress(OSError, struct.error, ValueError):
                loop()
        finally:
            self.break_off()

    def keep_sending(self) -> None:
        while True:
            with self.lock:
                self.lock.wait_for(lambda: self.sends or self.broken)
                if self.broken:
                    return
                # The job goes to the back of the queue, so that a small one never waits for a large one.
                job = next(iter(self.sends))
                tag, left = self.sends[job] = self.sends.pop(job)
                payload = left.popleft().tobytes()
                if not left:
                    self.end(job)
            self.connection.sendall(HEADER.pack(tag, len(payload)) + payload)

    def keep_receiving(self) -> None:
        with self.connection.makefile("rb") as incoming:
            while True:
                job, length = HEADER.unpack(incoming.read(HEADER.size))
                self.deposit(job, incoming.read(length))

    def deposit(self, job: int, payload: bytes) -> None:
        with self.lock:
            if left := self.reads.get(job):  # else it has stopped, and the piece is discarded
                piece = left.popleft()
                piece[...] = np.frombuffer(payload, piece.dtype).reshape(piece.shape)
                if not left:
                    self.end(job)


class Piecewise(Transport):
    name = "piecewise"

    async def connect(self, meeting: Negotiation) -> PiecewisePath:
        return PiecewisePath(self.context.copy_engine, await meeting.another_connection())


class TestPiecewise(TransportContract):
    open_path = Piecewise
