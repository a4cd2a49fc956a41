"""The first exchange on every connection: the protocol's version, then proof of the secret both ways.

The dialer proves first, so whoever merely connects gets nothing to guess the secret against.
"""

import asyncio
import contextlib
import hmac
import secrets
import socket
import struct
from collections.abc import Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta

from fsmkv.entities import limits
from fsmkv.entities.outcome import Status
from fsmkv.handlers.reasons import ONLY_ITS_OWN_USER
from fsmkv.transports import unix
from fsmkv.transports.framing import HEADER_BYTES, framed, read_header, verify

PROTOCOL_VERSION = 2
MAGIC = b"fsmkv\0"
MAX_GREETING_BYTES = 4096
MAX_SECRETS = 8

# A feature is used on a link only if both ends list it, and one that an engine does not know is ignored.
UNCHECKED_PAYLOAD = "unchecked_payload"

_VERSION = struct.Struct("<H")
_NONCE_BYTES = 32
_PROOF_BYTES = 32
_NO_DESCRIPTORS = b"fsmkv: full\n"  # in place of the preamble, or of a packet's header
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


class PeerIsFullError(ConnectionError):
    def __init__(self) -> None:
        super().__init__("too many open files: the peer has run out of descriptors (ulimit -n)")


class Hello(msgspec.Struct, frozen=True, tag=True):
    """Opens a link, and answers the opening."""

    incarnation: Word
    address: Annotated[str, Meta(max_length=limits.MAX_ADDRESS_CHARACTERS)]
    lease: Annotated[float, Meta(ge=limits.MIN_LEASE_SECONDS, le=limits.MAX_SECONDS)]
    transports: Annotated[tuple[Word, ...], Meta(max_length=16)]
    ticket: bytes = b""  # from the listener
    features: Annotated[tuple[Word, ...], Meta(max_length=32)] = ()


class DataHello(msgspec.Struct, frozen=True, tag=True):
    """Opens a data connection of the link whose listener issued the ticket."""

    ticket: bytes
    place: int = 0  # among the link's, since they may overtake each other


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
        await self.write(framed(words))

    async def hear(self) -> bytes:
        if (header := await self.read(HEADER_BYTES)) == _NO_DESCRIPTORS:
            raise PeerIsFullError
        size, checksum = read_header(header)
        if size > MAX_GREETING_BYTES:
            raise RefusedError(Status.INCOMPATIBLE, f"a greeting of {size:,} bytes is over the limit")
        verify(words := await self.read(size), checksum)
        return words

    async def greet(self, greeting: Hello | DataHello) -> None:
        await self.say(msgspec.msgpack.encode(greeting))

    async def greeting(self, decoder: msgspec.msgpack.Decoder[Greeting]) -> Greeting:
        try:
            return decoder.decode(await self.hear())
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as problem:
            raise RefusedError(Status.INCOMPATIBLE, f"its greeting is malformed: {problem!r:.200}") from None


def tell_of_shortage(connection: socket.socket) -> None:
    """The last words of a listener that is out of descriptors, at any point of the handshake."""
    with contextlib.suppress(OSError):
        connection.send(_NO_DESCRIPTORS, socket.MSG_NOSIGNAL)


async def prove_as_dialer(line: Line, *held: bytes) -> bytes:
    """Prove each of these secrets. Returns the listener's name, which tells it from others at its address."""
    ours = await _open(line)
    _require_same_version(await _read_version(line))
    nonces = ours + await line.hear()
    await line.say(b"".join(_proof(secret, b"dialer", nonces) for secret in held or (b"",)))
    answer = await line.hear()
    if _proved_by(answer[:_PROOF_BYTES], held, b"listener", nonces) is None:
        raise RefusedError(Status.DENIED, _WRONG_SECRET)
    return answer[_PROOF_BYTES:]


async def prove_as_listener(line: Line, *held: bytes, name: bytes = b"") -> None:
    """Any one of these secrets admits the dialer, and is then proved in return."""
    version = await _read_version(line)
    ours = await _open(line)  # even to another version, which can then name both
    _require_same_version(version)
    nonces = await line.hear() + ours
    shared = _proved_by(await line.hear(), held, b"dialer", nonces)
    if shared is None:
        await line.say(b"")
        raise RefusedError(Status.DENIED, _WRONG_SECRET)
    await line.say(_proof(shared, b"listener", nonces) + name)


def _proved_by(proofs: bytes, held: Sequence[bytes], role: bytes, nonces: bytes) -> bytes | None:
    """Only so many count, or one connection could try a hundred guesses."""
    places = range(0, min(len(proofs), MAX_SECRETS * _PROOF_BYTES), _PROOF_BYTES)
    for secret in held or (b"",):
        expected = _proof(secret, role, nonces)
        if any(hmac.compare_digest(proofs[at : at + _PROOF_BYTES], expected) for at in places):
            return secret
    return None


async def _open(line: Line) -> bytes:
    """Send the preamble, and return its nonce."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    await line.write(MAGIC + _VERSION.pack(PROTOCOL_VERSION) + framed(nonce))
    return nonce


async def _read_version(line: Line) -> int:
    if _NO_DESCRIPTORS.startswith(magic := await line.read(len(MAGIC))):
        raise PeerIsFullError
    if magic != MAGIC:
        raise RefusedError(Status.INCOMPATIBLE, "it does not speak fsmkv's protocol")
    return int(_VERSION.unpack(await line.read(_VERSION.size))[0])


def _require_same_version(version: int) -> None:
    if version != PROTOCOL_VERSION:
        cause = f"its protocol version is {version}, and this engine's is {PROTOCOL_VERSION}"
        raise VersionError(Status.INCOMPATIBLE, cause)


def _proof(secret: bytes, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret, MAGIC + role + nonces, "sha256")


# Without a secret, the kernel vouches for a peer: both ends ask who is behind a Unix socket between them.

_SOCKET_PREFIX = b"fsmkv-user-"
_ADMITTED, _DENIED = b"y", b"n"


async def vouch_as_dialer(line: Line) -> bool:
    """Whether the listener is this user's."""
    challenge = await line.hear()
    with unix.new_socket() as caller:
        if is_ours := unix.connect(caller, _SOCKET_PREFIX, challenge):
            unix.answer(caller, challenge)
        await line.say(b"")
        if await line.hear() != _ADMITTED:
            raise RefusedError(Status.DENIED, ONLY_ITS_OWN_USER)
    return is_ours


async def vouch_as_listener(line: Line, *, trusts_all: bool) -> None:
    with contextlib.closing(unix.Listener(_SOCKET_PREFIX)) as listener:
        await line.say(listener.challenge)
        await line.hear()
        proved = [] if trusts_all else listener.accept()
    for caller in proved:
        caller.close()
    is_admitted = trusts_all or bool(proved)
    await line.say(_ADMITTED if is_admitted else _DENIED)
    if not is_admitted:
        raise RefusedError(Status.DENIED, ONLY_ITS_OWN_USER)
