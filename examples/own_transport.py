"""A transport in plain Python. Run it for a pull between two engines, or under pytest for the contract.

The source sends a piece at a time over one socket. Each piece passes through a buffer, so no thread waits on
the socket while it is using a cache, and a job can stop between any two pieces.
"""

import contextlib
import errno
import socket
import struct
import threading
import zlib
from collections import deque

import numpy as np

import fsmkv
from fsmkv.testing.contract import TransportContract
from fsmkv.transports import Connection, Negotiation, Transport, TransportContext

HEADER = struct.Struct("<QQI")  # the receiver's job, and the piece's length and CRC


class Piecewise(Transport):
    name = "piecewise"

    async def connect(self, negotiation: Negotiation) -> Connection:
        return PiecewiseConnection(self.context, negotiation.link, await negotiation.new_socket())


class PiecewiseConnection(Connection):
    def __init__(self, context: TransportContext, link: int, peer: socket.socket) -> None:
        self.context, self.link, self.peer = context, link, peer
        self.lock = threading.Condition()  # held while a cache is in use
        self.reads, self.sends = {}, {}  # by job: the pieces that are left, and a send's tag
        self.error = 0  # once it has broken
        peer.setblocking(True)
        loops = self.keep_sending, self.keep_receiving
        self.threads = [threading.Thread(target=self.run, args=[loop], daemon=True) for loop in loops]
        for thread in self.threads:
            thread.start()

    def read(self, job, sources, targets):
        self.start(job, self.reads, deque(self.context.pieces(targets)))
        return True  # the peer must send

    def send(self, job, tag, sources):
        self.start(job, self.sends, (tag, deque(self.context.pieces(sources))))

    def close(self):
        self.break_off(errno.ECONNABORTED)
        for thread in self.threads:
            thread.join()
        self.peer.close()

    def start(self, job, jobs, work):
        self.context.begin(job, stop=lambda: self.end(job, errno.ECANCELED))
        with self.lock:
            jobs[job] = work
            self.lock.notify()
            if self.error:
                self.end(job, self.error)

    def end(self, job, error=0):
        """Once a job is out of its table no thread can reach its blocks, and only then is it reported."""
        with self.lock:
            if self.reads.pop(job, None) is not None or self.sends.pop(job, None) is not None:
                self.context.report(job, error)

    def break_off(self, error):
        with self.lock:
            if self.error:
                return
            self.error = error
            self.lock.notify()
            for job in [*self.reads, *self.sends]:
                self.end(job, error)
            self.context.report(self.link, error)
        with contextlib.suppress(OSError):
            self.peer.shutdown(socket.SHUT_RDWR)

    def run(self, loop):
        try:
            with contextlib.suppress(OSError, struct.error):
                loop()
        finally:
            self.break_off(errno.ECONNRESET)

    def keep_sending(self):
        while True:
            with self.lock:
                self.lock.wait_for(lambda: self.sends or self.error)
                if self.error:
                    return
                # The job goes to the back of the queue, so that a small one never waits for a large one.
                job = next(iter(self.sends))
                tag, left = self.sends[job] = self.sends.pop(job)
                payload = left.popleft().tobytes()
                if not left:
                    self.end(job)
            self.peer.sendall(HEADER.pack(tag, len(payload), zlib.crc32(payload)) + payload)

    def keep_receiving(self):
        with self.peer.makefile("rb") as incoming:
            while not self.error:
                job, length, crc = HEADER.unpack(incoming.read(HEADER.size))
                payload = incoming.read(length)
                if zlib.crc32(payload) == crc:
                    self.deposit(job, payload)
                else:
                    self.break_off(errno.EBADMSG if len(payload) == length else errno.ECONNRESET)

    def deposit(self, job, payload):
        with self.lock:
            if left := self.reads.get(job):  # else it has stopped, and the piece is discarded
                piece = left.popleft()
                piece[...] = np.frombuffer(payload, piece.dtype).reshape(piece.shape)
                if not left:
                    self.end(job)


class TestPiecewise(TransportContract):
    transport = Piecewise


def main():
    layout = fsmkv.Layout(layers=2, kv_heads=4, head_dim=64, dtype="float16", block_tokens=16)
    with fsmkv.Engine(transport=Piecewise) as prefill, fsmkv.Engine(transport=Piecewise) as decode:
        source, target = prefill.allocate(layout, 8), decode.allocate(layout, 8)
        for layer in source.layers:
            layer[[5, 2]] = np.random.default_rng().random(layer[[5, 2]].shape)

        prefill.offer("request-1", source, [5, 2])
        outcome = decode.pull(prefill.address, "request-1", target, [0, 1]).wait()

        assert outcome.ok, outcome.reason
        assert all(
            (ours[[0, 1]] == theirs[[5, 2]]).all()
            for ours, theirs in zip(target.layers, source.layers, strict=True)
        )
        print(f"Pulled {outcome.nbytes:,} bytes over {decode.stats()['transports'][prefill.address]}.")


if __name__ == "__main__":
    main()
