"""Sockets and UCX, from C with scatter lists: the receiver sends block ids, and the sender the pieces."""

import ctypes
import os
import shlex
import socket
import subprocess
import tempfile
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsmkv.cli.bench.contenders import Receiver, Sender, UnavailableError, load
from fsmkv.cli.bench.workloads import Transfer, TrialError, Workload, pool_in, private_memory, source_in

_SOURCES = Path(__file__).with_name("c")

Pieces = NDArray[np.int64]  # Laid out as C's `struct iovec[]`: an address and a length in each row.


class Channel:
    """One end of a connection."""

    contact: Any

    @abstractmethod
    def meet(self, contact: Any, *, is_source: bool) -> None: ...

    @abstractmethod
    def move(self, pieces: Pieces, *, sending: bool) -> None:
        """Return when all have moved. The list may be written over."""


class _ScatterSide:
    def __init__(self, workload: Workload, channel: Callable[[], Channel]) -> None:
        self._workload = workload
        self._memory = private_memory(workload)
        self._address = np.frombuffer(self._memory).ctypes.data
        self._channel = channel()
        self._list = np.zeros((workload.pieces, 2), np.int64)
        self._wanted = np.zeros(workload.blocks, np.int64)
        self.contact = self._channel.contact

    def _move_request(self, *, sending: bool) -> None:
        self._channel.move(np.array([[self._wanted.ctypes.data, self._wanted.nbytes]]), sending=sending)

    def _listed(self, indices: NDArray[np.int64], stride: int, length: int) -> Pieces:
        pieces = self._list[: len(indices)]
        indices *= stride
        np.add(indices, self._address, out=pieces[:, 0])
        pieces[:, 1] = length
        return pieces


class ScatterSender(_ScatterSide, Sender):
    def __init__(self, workload: Workload, *, channel: Callable[[], Channel]) -> None:
        super().__init__(workload, channel)
        self.pool = source_in(self._memory, workload)

    def meet(self, contact: Any) -> None:
        self._channel.meet(contact, is_source=True)

    def offer(self, transfers: list[Transfer]) -> None:
        self._expected = len(transfers)

    def serve(self, decode: Connection) -> None:
        source, length = self._workload.source, self._workload.piece_bytes
        for _ in range(self._expected):
            self._move_request(sending=False)
            pieces = self._listed(source.piece_indices(self._wanted), source.piece_bytes, length)
            self._channel.move(pieces, sending=True)


class ScatterReceiver(_ScatterSide, Receiver):
    def __init__(self, workload: Workload, contact: Any, *, channel: Callable[[], Channel]) -> None:
        super().__init__(workload, channel)
        self.pool = pool_in(self._memory, workload)
        self._channel.meet(contact, is_source=False)

    def pull(self, transfer: Transfer) -> None:
        self._wanted[:] = transfer.source
        self._move_request(sending=True)
        # Here a block's rows lie side by side, so it is one piece.
        blocks, size = self._workload.block_indices(transfer.destination), self._workload.block_bytes
        self._channel.move(self._listed(blocks, size, size), sending=False)


class SocketChannel(Channel):
    """A plain C loop of `sendmsg` and `recvmsg` on two connections, with a thread for each.

    Without `buffer_bytes` the kernel tunes the sockets' buffers.
    """

    def __init__(self, buffer_bytes: int | None) -> None:
        self._buffer_bytes = buffer_bytes
        self._library = compile_c("sockets.c")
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

    def move(self, pieces: Pieces, *, sending: bool) -> None:
        if (half := len(pieces) // 2) == 0:
            self._move_on(self._first, pieces, sending)
            return
        helping = self._helper.submit(self._move_on, self._second, pieces[half:], sending)
        self._move_on(self._first, pieces[:half], sending)
        helping.result()

    def _move_on(self, connection: socket.socket, pieces: Pieces, sending: bool) -> None:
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


class UcxChannel(Channel):
    """UCX called from C: one tagged message a transfer, with a scatter list at each end."""

    def __init__(self) -> None:
        wheel = Path(load("libucx", advice="try installing it again").__path__[0])
        paths = f"-I{wheel}/include", f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib"
        self._library = compile_c("ucx.c", *paths, "-lucp")
        address, size = ctypes.c_void_p(), ctypes.c_size_t()
        _require_ok(self._library.start(ctypes.byref(address), ctypes.byref(size)))
        self.contact = ctypes.string_at(address, size.value)

    def meet(self, contact: bytes, *, is_source: bool) -> None:
        _require_ok(self._library.meet(contact))

    def move(self, pieces: Pieces, *, sending: bool) -> None:
        _require_ok(self._library.move_pieces(ctypes.c_void_p(pieces.ctypes.data), len(pieces), sending))


def _require_ok(status: int) -> None:
    if status:
        raise TrialError(f"UCX gave status {status}")


def compile_c(name: str, *options: str) -> ctypes.CDLL:
    """Build and load a file of `c/`. A call into the library lets go of the GIL."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(prefix="fsmkv-bench-") as folder:
        library = Path(folder, name).with_suffix(".so")
        command = [*compiler, "-O2", "-shared", "-fPIC", "-o", str(library), str(_SOURCES / name), *options]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise UnavailableError(f"{name} does not compile: {done.stderr.strip()}")
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise UnavailableError(f"needs a C compiler (CC) and a TMPDIR to run from: {error}") from None
