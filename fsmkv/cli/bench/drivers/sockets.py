"""A plain C loop of `sendmsg` and `recvmsg` on two connections, with a thread for each."""

import ctypes
import os
import socket
from concurrent.futures import ThreadPoolExecutor

from fsmkv.cli.bench import compiled
from fsmkv.cli.bench.drivers import scattered


class Carrier(scattered.Carrier):
    """Without `buffer_bytes` the kernel tunes the sockets' buffers."""

    def __init__(self, buffer_bytes: int | None) -> None:
        self._buffer_bytes = buffer_bytes
        self._library = compiled.load("sockets.c")
        self._helper = ThreadPoolExecutor(1)
        self._listener = self._new_socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.contact = self._listener.getsockname()

    def meet(self, contact: tuple[str, int], *, is_source: bool) -> None:
        with self._listener:
            self._first, self._second = (
                self._listener.accept()[0] if is_source else self._connect(contact) for _ in range(2)
            )

    def move(self, pieces: scattered.Pieces, *, sending: bool) -> None:
        if (half := len(pieces) // 2) == 0:
            self._move_on(self._first, pieces, sending)
            return
        helping = self._helper.submit(self._move_on, self._second, pieces[half:], sending)
        self._move_on(self._first, pieces[:half], sending)
        helping.result()

    def _move_on(self, connection: socket.socket, pieces: scattered.Pieces, sending: bool) -> None:
        address = ctypes.c_void_p(pieces.ctypes.data)
        if error := self._library.move_pieces(connection.fileno(), address, len(pieces), sending):
            raise OSError(error, os.strerror(error))

    def _connect(self, address: tuple[str, int]) -> socket.socket:
        connection = self._new_socket()
        connection.connect(address)
        return connection

    def _new_socket(self) -> socket.socket:
        new = socket.socket()
        new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._buffer_bytes:
            new.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self._buffer_bytes)
            new.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._buffer_bytes)
        return new
