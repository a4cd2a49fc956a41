"""A TCP relay on loopback that flips one bit of a link's data."""

import contextlib
import socket
import threading


class FlippingRelay:
    """The first connection is the control connection, which it leaves alone."""

    def __init__(self, destination):
        host, port = destination.rsplit(":", 1)
        self._destination = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._countdowns = {}
        self._ends, self._pumps = [], []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def flip(self, offset, *, towards):
        """The byte that comes so many from now, on its way to the "dialer" or the "listener"."""
        self._countdowns[towards] = offset

    def close(self):
        _shut(self._listener)
        self._acceptor.join()
        for end in self._ends:
            _shut(end)
        for pump in self._pumps:
            pump.join()
        for end in (self._listener, *self._ends):
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                is_data = bool(self._ends)
                self._ends.append(near := self._listener.accept()[0])
                self._ends.append(far := socket.create_connection(self._destination))
                for origin, goal, towards in (near, far, "listener"), (far, near, "dialer"):
                    goal.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = origin, goal, towards if is_data else None
                    self._pumps.append(threading.Thread(target=self._pump, args=arguments, daemon=True))
                    self._pumps[-1].start()

    def _pump(self, origin, goal, towards):
        with contextlib.suppress(OSError):
            while chunk := bytearray(origin.recv(1 << 16)):
                with self._lock:
                    offset = self._countdowns.pop(towards, None)
                    if offset is not None and offset < len(chunk):
                        chunk[offset] ^= 1 << offset % 8
                    elif offset is not None:
                        self._countdowns[towards] = offset - len(chunk)
                goal.sendall(chunk)
        _shut(goal)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
