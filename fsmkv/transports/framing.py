"""How messages are framed on a socket, so that no change to one goes unseen.

The handshake and NIXL's notes use it, and `native/channels.c` does the same for the control connection.
"""

import struct

from fsmkv.native import crc32c

# The length has a checksum of its own: were it wrong, the reader would wait for bytes that never come.
_FIELDS = struct.Struct("<II")  # the payload's length and checksum
_HEADER = struct.Struct("<III")
HEADER_BYTES = _HEADER.size

Bytes = bytes | bytearray


class CorruptionError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("a control message was corrupted in transit, and failed its checksum")


def framed(payload: bytes) -> bytes:
    return header_for(payload) + payload


def header_for(payload: Bytes) -> bytes:
    size, checksum = len(payload), crc32c(payload)
    return _HEADER.pack(size, checksum, crc32c(_FIELDS.pack(size, checksum)))


def read_header(data: Bytes) -> tuple[int, int]:
    """The length and the checksum of the payload that follows."""
    size, checksum, own = _HEADER.unpack_from(data)
    if own != crc32c(data[: _FIELDS.size]):
        raise CorruptionError
    return size, checksum


def verify(payload: Bytes, checksum: int) -> None:
    if crc32c(payload) != checksum:
        raise CorruptionError
