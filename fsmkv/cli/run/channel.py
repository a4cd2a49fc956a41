"""The socket between two of a run's processes."""

import contextlib
import select
import socket
import struct
from collections.abc import Sequence
from typing import Protocol, Self, TypeVar

import msgspec

from fsmkv.cli.run.messages import AnyMessage, Message

MAX_MESSAGE_BYTES = 16 << 20

_LENGTH = struct.Struct("<I")
_DECODER: msgspec.msgpack.Decoder[AnyMessage] = msgspec.msgpack.Decoder(AnyMessage)


class Channel:
    """One end of it. Raises `EOFError` once the other end has gone, or makes no sense."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self.socket = connection

    def fileno(self) -> int:
        return self.socket.fileno()

    def has_message(self) -> bool:
        return bool(wait_for_any([self], 0))

    def send(self, message: Message) -> None:
        """If the other end has gone, `receive` will say so, after whatever it said last."""
        payload = msgspec.msgpack.encode(message)
        try:
            self.socket.sendall(_LENGTH.pack(len(payload)) + payload)
        except OSError:
            self.hang_up()

    def receive(self) -> AnyMessage:
        try:
            (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
            if size > MAX_MESSAGE_BYTES:
                raise EOFError
            return _DECODER.decode(self._read(size))
        except (OSError, msgspec.DecodeError) as error:
            raise EOFError from error

    def hang_up(self) -> None:
        """Unlike closing, this wakes whoever waits at this end too."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data))):
                raise EOFError
            data += more
        return data


class _HasDescriptor(Protocol):
    def fileno(self) -> int: ...


Speaker = TypeVar("Speaker", bound=_HasDescriptor)


def wait_for_any(speakers: Sequence[Speaker], seconds: float) -> list[Speaker]:
    """Those that have something to say, or have gone, within that time."""
    poll = select.poll()
    for speaker in speakers:
        poll.register(speaker, select.POLLIN)
    ready = dict(poll.poll(seconds * 1000))
    return [speaker for speaker in speakers if speaker.fileno() in ready]


def pair() -> tuple[Channel, Channel]:
    one, other = socket.socketpair()
    return Channel(one), Channel(other)
