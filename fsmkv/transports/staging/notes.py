"""A link's notes about parcels, on a TCP connection of their own.

They wake the other end, so an idle engine need not poll its library, and they pace the source.
"""

import asyncio
import contextlib
import errno
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

from fsmkv import native

_NOTE = struct.Struct("<QQQQI")
_SEALED = struct.Struct(f"<{_NOTE.size}sI")  # with its own CRC
_READ_BYTES = 64 * _SEALED.size


class ChunkHeader(NamedTuple):
    """The slot at `place` holds part of the job `tag`. With no length: that slot has been taken."""

    place: int
    tag: int = 0
    offset: int = 0
    length: int = 0
    checksum: int = 0  # of the parcel


# No more parcels will be lent, though those of the peer will still be taken.
GOODBYE = ChunkHeader(2**64 - 1)
# The same, because a checksum did not match. The peer may be the only end that has a transfer to fail.
CORRUPTED = ChunkHeader(GOODBYE.place, 1)


class ChunkHeaders:
    def __init__(
        self,
        connection: socket.socket,
        on_note: Callable[[ChunkHeader], object],
        on_end: Callable[[int], object],
    ) -> None:
        self._socket = connection
        self._on_note, self._on_end = on_note, on_end
        self._loop = asyncio.get_running_loop()
        self._unparsed = b""
        self._loop.add_reader(connection, self._read)

    def send(self, note: ChunkHeader) -> None:
        """So few are ever unanswered that they fit in any socket's buffer. The reader reports a failure."""
        packed = _NOTE.pack(*note)
        with contextlib.suppress(OSError):
            self._socket.send(_SEALED.pack(packed, native.crc32c(packed)), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _read(self) -> None:
        try:
            data, error = self._socket.recv(_READ_BYTES), errno.ECONNRESET
        except BlockingIOError:
            return
        except OSError as problem:
            data, error = b"", problem.errno or errno.EIO
        if not data:
            self._end(error)
            return
        data = self._unparsed + data
        whole = len(data) - len(data) % _SEALED.size
        self._unparsed = data[whole:]
        sealed = list(_SEALED.iter_unpack(data[:whole]))
        if any(native.crc32c(packed) != crc for packed, crc in sealed):
            self._end(errno.EBADMSG)
            return
        for packed, _ in sealed:
            self._on_note(ChunkHeader(*_NOTE.unpack(packed)))

    def _end(self, error: int) -> None:
        self._loop.remove_reader(self._socket)
        self._on_end(error)
