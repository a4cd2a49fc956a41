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
from fsmkv.runtime.control import packets

PROTOCOL_VERSION = 2
MAGIC = b"fsmkv\0"
MAX_GREETING_BYTES = 4096

# A feature is used on a link only if both ends list it, and one that an engine does not know is ignored.
UNCHECKED_PAYLOAD = "unchecked_payload"

_VERSION = struct.Struct("<H")
_NONCE_BYTES = 32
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
        await self.write(packets.header_for(words) + words)

    async def hear(self) -> bytes:
        size, checksum = packets.read_header(await self.read(packets.HEADER_BYTES))
        if size > MAX_GREETING_BYTES:
            raise RefusedError(Status.INCOMPATIBLE, f"a greeting of {size:,} bytes is over the limit")
        packets.verify(words := await self.read(size), checksum)
        return words

    async def greet(self, greeting: Hello | Join) -> None:
        await self.say(msgspec.msgpack.encode(greeting))

    async def greeting(self, decoder: msgspec.msgpack.Decoder[Greeting]) -> Greeting:
        try:
            return decoder.decode(await self.hear())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as problem:
            raise RefusedError(Status.INCOMPATIBLE, f"its greeting is malformed: {problem!r:.200}") from None


async def prove_as_dialer(line: Line, secret: bytes) -> None:
    ours = await _open(line)
    _require_same_version(await _read_version(line))
    nonces = ours + await line.hear()
    await line.say(_proof(secret, b"dialer", nonces))
    if not hmac.compare_digest(await line.hear(), _proof(secret, b"listener", nonces)):
        raise RefusedError(Status.DENIED, _WRONG_SECRET)


async def prove_as_listener(line: Line, secret: bytes) -> None:
    version = await _read_version(line)
    ours = await _open(line)  # even to another version, which can then name both
    _require_same_version(version)
    nonces = await line.hear() + ours
    if not hmac.compare_digest(await line.hear(), _proof(secret, b"dialer", nonces)):
        await line.say(b"")
        raise RefusedError(Status.DENIED, _WRONG_SECRET)
    await line.say(_proof(secret, b"listener", nonces))


async def _open(line: Line) -> bytes:
    """Send the preamble, and return its nonce."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    await line.write(MAGIC + _VERSION.pack(PROTOCOL_VERSION) + packets.header_for(nonce) + nonce)
    return nonce


async def _read_version(line: Line) -> int:
    if await line.read(len(MAGIC)) != MAGIC:
        raise RefusedError(Status.INCOMPATIBLE, "it does not speak fsmkv's protocol")
    return int(_VERSION.unpack(await line.read(_VERSION.size))[0])


def _require_same_version(version: int) -> None:
    if version != PROTOCOL_VERSION:
        cause = f"its protocol version is {version}, and this engine's is {PROTOCOL_VERSION}"
        raise VersionError(Status.INCOMPATIBLE, cause)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, MAGIC + role + nonces, "sha256")
