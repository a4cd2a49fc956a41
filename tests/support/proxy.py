"""A TCP proxy on loopback that stalls, loses and cuts what passes between two engines."""

import contextlib
import itertools
import socket
import threading

import msgspec

from support.contents import PATIENCE

_CHUNK_BYTES = 64 << 10


class Proxy:
    """The first connection is a link's control connection, as is the first after a cut. Data ones follow."""

    def __init__(self, *destinations):
        """Connections go to each destination in turn."""
        places = [each.rsplit(":", 1) for each in destinations]
        self._destinations = itertools.cycle([(host, int(port)) for host, port in places])
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.control_traffic, self.data_traffic = bytearray(), bytearray()
        self._changed = threading.Condition()
        self._marker = None
        self._data_allowance = None
        self._stalls = self._releases = 0
        self._ends = {"dialer": [], "listener": []}
        self._control = 0  # its place among the ends
        self._half_open = set()
        self._pumps = []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def stall_at(self, message_type):
        """Hold back the next such message, and all that follows it in that direction."""
        self._marker = msgspec.msgpack.encode(message_type.__struct_config__.tag)

    def stall_data_after(self, size):
        self._data_allowance = size

    def await_stall(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self._stalls, PATIENCE), "nothing came to be held back"

    def release(self):
        with self._changed:
            self._marker = self._data_allowance = None
            self._stalls = 0
            self._releases += 1
            self._changed.notify_all()

    def cut(self, only=None):
        """Drop every connection. With `only` ("dialer" or "listener"), the other end is not told."""
        self._control = len(self._ends["dialer"])
        if only:
            self._half_open.update(*self._ends.values())
        for side in [only] if only else self._ends:
            for end in self._ends[side]:
                _shut(end)

    def cut_data_connection(self):
        for ends in self._ends.values():
            _shut(ends[self._control + 1])

    def alter(self, chunk, is_control):
        return chunk

    def close(self):
        _shut(self._listener)
        self._acceptor.join()
        self.cut()
        self.release()
        for pump in self._pumps:
            pump.join()
        for end in (self._listener, *self._ends["dialer"], *self._ends["listener"]):
            end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(next(self._destinations))
                except ConnectionRefusedError:
                    near.close()
                    continue
                self._ends["dialer"].append(near)
                self._ends["listener"].append(far)
                for origin, goal in ((near, far), (far, near)):
                    goal.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    is_control = len(self._ends["dialer"]) == self._control + 1
                    pump = threading.Thread(target=self._pump, args=(origin, goal, is_control), daemon=True)
                    self._pumps.append(pump)
                    pump.start()

    def _pump(self, origin, goal, is_control):
        with contextlib.suppress(OSError):
            while chunk := origin.recv(_CHUNK_BYTES):
                with self._changed:
                    chunk = self.alter(chunk, is_control)
                    allowed = self._control_allowed(chunk) if is_control else self._data_allowed(chunk)
                    releases = self._releases
                goal.sendall(chunk[:allowed])
                if allowed < len(chunk):
                    self._stall(releases)
                    goal.sendall(chunk[allowed:])
        if goal not in self._half_open:
            _shut(goal)

    def _control_allowed(self, chunk):
        self.control_traffic += chunk
        if self._marker is None or self._marker not in chunk:
            return len(chunk)
        position, self._marker = chunk.index(self._marker), None
        return position

    def _data_allowed(self, chunk):
        self.data_traffic += chunk
        if self._data_allowance is None:
            return len(chunk)
        allowed = min(len(chunk), self._data_allowance)
        self._data_allowance -= allowed
        return allowed

    def _stall(self, releases):
        with self._changed:
            self._stalls += self._releases == releases
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._releases > releases)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
