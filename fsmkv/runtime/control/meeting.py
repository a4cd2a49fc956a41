"""From a proved connection to a link: the two engines introduce themselves and agree on a transport."""

import asyncio
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack

import attrs
import msgspec

from fsmkv import transports
from fsmkv.entities.events import Peer
from fsmkv.entities.outcome import Status
from fsmkv.errors import Error
from fsmkv.runtime.control import addresses, users
from fsmkv.runtime.control.dialing import Endpoint, connect, resolve
from fsmkv.runtime.control.handshake import (
    UNCHECKED_PAYLOAD,
    Hello,
    Join,
    Line,
    RefusedError,
    prove_as_dialer,
)
from fsmkv.transports.base import Path, UnreachableError
from fsmkv.transports.host import Host

_HELLO = msgspec.msgpack.Decoder(Hello)
_PORTS = struct.Struct("<HH")


@attrs.frozen
class Identity:
    """What this engine brings to every meeting."""

    hello: Hello
    secret: bytes = attrs.field(repr=False)
    host: Host
    trusts_all: bool = False  # or else, without a secret, only its own user


@attrs.frozen
class Met:
    control: socket.socket
    path: Path
    peer: Peer


class Meeting:
    """The `transports.base.Meeting` of a real connection."""

    def __init__(
        self, link: int, line: Line, another: Callable[[], Awaitable[socket.socket]], *, dialing: bool
    ) -> None:
        self.link = link
        self.dialing = dialing
        self.checksum = True
        (far, far_port, *_), (near, near_port, *_) = line.socket.getpeername(), line.socket.getsockname()
        self.is_local = addresses.is_loopback(far) or far == near
        self.ports = _PORTS.pack(near_port, far_port) if dialing else _PORTS.pack(far_port, near_port)
        self._line = line
        self._another = another

    async def say(self, words: bytes) -> None:
        await self._line.say(words)

    async def hear(self) -> bytes:
        return await self._line.hear()

    async def another_connection(self) -> socket.socket:
        return await self._another()

    def move_to(self, connection: socket.socket) -> None:
        self._line.socket.close()
        self._line.socket = connection

    def address_of(self, theirs: Hello) -> str:
        """What the peer calls itself, unless here that would mean someone else."""
        try:
            host, _ = addresses.split("its address", theirs.address)
        except Error as problem:
            raise RefusedError(Status.INCOMPATIBLE, str(problem)) from None
        if addresses.is_loopback(host) and not self.is_local:
            return f"{theirs.address} on {self._line.socket.getpeername()[0]}"
        return theirs.address

    async def conclude(
        self,
        identity: Identity,
        theirs: Hello,
        address: str,
        aliases: tuple[str, ...] = (),
        *,
        is_stranger: bool = False,
    ) -> Met:
        """Try the transports that both have, in the dialer's order."""
        ours = identity.hello
        self.checksum = not (UNCHECKED_PAYLOAD in ours.features and UNCHECKED_PAYLOAD in theirs.features)
        first, second = (ours, theirs) if self.dialing else (theirs, ours)
        common = [name for name in dict.fromkeys(first.transports) if name in second.transports]
        obstacle = "shm needs both on one host, in one network namespace and under one user"
        for name in common:
            try:
                if path := await transports.by_name(name)(self, identity.host):
                    peer = Peer(theirs.incarnation, address, theirs.lease, name, aliases, is_stranger)
                    return Met(self._line.socket, path, peer)
            except UnreachableError as problem:
                obstacle = str(problem)
        here, there = "/".join(ours.transports), "/".join(theirs.transports)
        cause = f"this engine has transport {here} and the peer has {there}"
        if common:
            cause += f", but {obstacle}"
        raise RefusedError(Status.INCOMPATIBLE, cause)


async def dial(identity: Identity, link: int, address: str) -> Met:
    line = await _open_line(identity, await resolve(address))
    with ExitStack() as on_failure:
        on_failure.enter_context(line.socket)
        await line.greet(identity.hello)
        is_trusted = bool(identity.secret) or await users.vouch_as_dialer(line) or identity.trusts_all
        theirs = await line.greeting(_HELLO)
        door = line.socket.family, line.socket.getpeername()

        async def join() -> socket.socket:
            lane = await _open_line(identity, [door])
            with ExitStack() as lane_on_failure:
                lane_on_failure.enter_context(lane.socket)
                await lane.greet(Join(theirs.ticket))
                lane_on_failure.pop_all()
            return lane.socket

        meeting = Meeting(link, line, join, dialing=True)
        aliases = addresses.numeric(door[1]), meeting.address_of(theirs)
        met = await meeting.conclude(identity, theirs, address, aliases, is_stranger=not is_trusted)
        on_failure.pop_all()
        return met


async def answer(
    identity: Identity,
    link: int,
    line: Line,
    theirs: Hello,
    ticket: bytes,
    joined: asyncio.Queue[socket.socket],
) -> Met:
    meeting = Meeting(link, line, joined.get, dialing=False)
    address = meeting.address_of(theirs)
    await line.greet(msgspec.structs.replace(identity.hello, ticket=ticket))
    return await meeting.conclude(identity, theirs, address)


async def _open_line(identity: Identity, endpoints: Sequence[Endpoint]) -> Line:
    """A proved connection to the first endpoint that takes one."""
    with ExitStack() as on_failure:
        line = Line(on_failure.enter_context(await connect(endpoints)))
        await prove_as_dialer(line, identity.secret)
        on_failure.pop_all()
        return line
