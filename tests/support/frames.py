"""The frames of a data connection, as specs/wire.md gives them."""

import select
import socket
import struct

from fsmkv.native import crc32c
from support.contents import PATIENCE

DELIMITER_BYTES = 64  # of a header, and of a trailer
_WORDS = struct.Struct("<QQQ36x")


def delimiter(*words):
    """A header's words are its tag, offset and length."""
    packed = _WORDS.pack(*words)
    return packed + crc32c(packed).to_bytes(4, "little")


def words_of(sealed):
    words = _WORDS.unpack(sealed[: _WORDS.size])
    assert sealed == delimiter(*words)
    return words


VOID = delimiter(0, 1, 0)  # the trailer of a frame that its sender gave up


def frame(tag, offset, payload, *, checked=True):
    header = delimiter(tag, offset, len(payload))
    return header + payload + delimiter(crc32c(header[: _WORDS.size] + payload * checked), 0, 0)


def next_header(connection):
    return words_of(connection.recv(DELIMITER_BYTES, socket.MSG_WAITALL))


def news(workers, count):
    heard = []
    while len(heard) < count:
        assert select.select([workers], [], [], PATIENCE)[0]
        heard += workers.finished()
    return sorted(heard)
