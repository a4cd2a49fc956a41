"""The first exchange on every connection: the protocol's version, then proof of the secret both ways.

The dialer proves first, so whoever merely connects gets nothing to guess the secret against.
"""

import asyncio
import hmac
import secrets
import socket
import struct
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from fsmkv.entities import limits
from fsmkv.entities.outcome import Status

PROTOCOL_VERSION = 2
MAGIC = b"fsmkv\0"
MAX_GREETING_BYTES = 4096

# A feature is used on a link only if both ends list it, and one that an engine does not know is ignored.
UNCHECKED_PAYLOAD = "unchecked_payload"

_VERSION = struct.Struct("<H")
_LENGTH = struct.Struct("<I")
_NONCE_BYTES = _PROOF_BYTES = 32
_ADMITTED, _DENIED = b"\1", b"\0"
_WRONG_SECRET = "the two engines do not have the same secret"

Greeting = TypeVar("Greeting")
Word = Annotated[str, Meta(max_length=64, pattern=r"\A[0-9a-z_]+\Z")]


class RefusedError(Exception):
    """The other end cannot be linked to, and trying again would not help."""

    def __init__(self, status: Status, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class VersionError(RefusedError):
    """It is an fsmkv engine, of another protocol version."""


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Opens a link, and answers the opening."""

    incarnation: Word
    address: Annotated[str, Meta(max_length=limits.MAX_ADDRESS_CHARACTERS)]
    lease: Annotated[float, Meta(ge=limits.MIN_LEASE_SECONDS, le=limits.MAX_SECONDS)]
    transports: Annotated[tuple[Word, ...], Meta(max_length=16)]
    ticket: bytes = b""  # from the listener
    features: Annotated[tuple[Word, ...], Meta(max_length=32)] = ()


class Join(msgspec.Struct, frozen=True, tag=True):
    """Opens a data connection of the link whose listener issued the ticket."""

    ticket: bytes


class Line:
    """A connection that is still being set up. It never reads ahead, so it can be handed on at any point."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._loop = asyncio.get_running_loop()

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self.socket, data)

    async def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await self._loop.sock_recv(self.socket, size - len(data))):
                raise ConnectionError("the connection closed during the handshake")
            data += more
        return data

    async def say(self, words: bytes) -> None:
        await self.write(_LENGTH.pack(len(words)) + words)

    async def hear(self) -> bytes:
        (size,) = _LENGTH.unpack(await self.read(_LENGTH.size))
        if size > MAX_GREETING_BYTES:
            raise RefusedError(Status.INCOMPATIBLE, f"a greeting of {size:,} bytes is over the limit")
        return await self.read(size)

    async def greet(self, greeting: Hello | Join) -> None:
        await self.say(msgspec.msgpack.encode(greeting))

    async def greeting(self, decoder: msgspec.msgpack.Decoder[Greeting]) -> Greeting:
        try:
            return decoder.decode(await self.hear())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as problem:
            raise RefusedError(Status.INCOMPATIBLE, f"its greeting is malformed: {problem!r:.200}") from None


async def prove_as_dialer(line: Line, secret: bytes) -> None:
    ours = _preamble()
    await line.write(ours)
    theirs = await _read_magic_and_version(line)
    _require_same_version(theirs)
    theirs += await line.read(_NONCE_BYTES)
    await line.write(_proof(secret, b"dialer", ours + theirs))
    if await line.read(1) != _ADMITTED:
        raise RefusedError(Status.DENIED, _WRONG_SECRET)
    if not hmac.compare_digest(await line.read(_PROOF_BYTES), _proof(secret, b"listener", ours + theirs)):
        raise RefusedError(Status.DENIED, _WRONG_SECRET)


async def prove_as_listener(line: Line, secret: bytes) -> None:
    theirs = await _read_magic_and_version(line)
    ours = _preamble()
    await line.write(ours)
    _require_same_version(theirs)
    theirs += await line.read(_NONCE_BYTES)
    if not hmac.compare_digest(await line.read(_PROOF_BYTES), _proof(secret, b"dialer", theirs + ours)):
        await line.write(_DENIED)
        raise RefusedError(Status.DENIED, _WRONG_SECRET)
    await line.write(_ADMITTED + _proof(secret, b"listener", theirs + ours))


def _preamble() -> bytes:
    return MAGIC + _VERSION.pack(PROTOCOL_VERSION) + secrets.token_bytes(_NONCE_BYTES)


async def _read_magic_and_version(line: Line) -> bytes:
    if await line.read(len(MAGIC)) != MAGIC:
        raise RefusedError(Status.INCOMPATIBLE, "it does not speak fsmkv's protocol")
    return MAGIC + await line.read(_VERSION.size)


def _require_same_version(preamble: bytes) -> None:
    (version,) = _VERSION.unpack_from(preamble, len(MAGIC))
    if version != PROTOCOL_VERSION:
        cause = f"its protocol version is {version}, and this engine's is {PROTOCOL_VERSION}"
        raise VersionError(Status.INCOMPATIBLE, cause)


def _proof(secret: bytes, role: bytes, preambles: bytes) -> bytes:
    return hmac.digest(secret, role + preambles, "sha256")
