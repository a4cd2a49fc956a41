"""What the router and its ranks tell each other. Times are `time.monotonic()`, which one host shares."""

import enum
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec

from fsmkv.cli.run.plan import Plan
from fsmkv.cli.workload import Request


class Role(enum.StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Start(Message, frozen=True):
    """To a rank, first: make an engine and a pool."""

    role: Role
    plan: Plan


class Listening(Message, frozen=True):
    """A rank's answer to `Start`."""

    address: str


class Meet(Message, frozen=True):
    """To a rank, second: where the other side is."""

    peer: str


class Ready(Message, frozen=True):
    """A rank's answer to `Meet`."""

    transport: str | None
    """The one that its link took, if it has a link yet."""


class Serve(Message, frozen=True):
    """To every rank, in the same order: a request."""

    number: int
    request: Request

    @property
    def key(self) -> str:
        return f"request-{self.number}"


class Sent(Message, frozen=True):
    """A prefill rank has its blocks back."""

    number: int
    failure: str | None
    first_written_at: float
    last_written_at: float


class Received(Message, frozen=True):
    """A decode rank has checked a request's blocks, or given up on them."""

    number: int
    failure: str | None
    hit_tokens: int
    nbytes: int
    asked_at: float
    landed_at: float
    busy_seconds: float
    """Copying and confirming, without the waits for prefill that lie between a streamed transfer's pieces."""


class Stopped(Message, frozen=True):
    """A rank cannot go on."""

    cause: str


AnyMessage = Start | Listening | Meet | Ready | Serve | Sent | Received | Stopped
Expected = TypeVar("Expected", bound=Message)

_DECODER: msgspec.msgpack.Decoder[AnyMessage] = msgspec.msgpack.Decoder(AnyMessage)


class Channel:
    """One end of the socket between the router and a rank. Raises `EOFError` once the other end has gone."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def has_message(self) -> bool:
        return self._connection.poll()

    def send(self, message: Message) -> None:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(message))
        except OSError as error:
            raise EOFError from error

    def receive(self) -> AnyMessage:
        try:
            return _DECODER.decode(self._connection.recv_bytes())
        except OSError as error:
            raise EOFError from error


def narrow(message: Message, kind: type[Expected]) -> Expected:
    """The message, which the order of the conversation says is of this kind."""
    if not isinstance(message, kind):
        raise TypeError(f"expected {kind.__name__}, but got {message!r}")
    return message
