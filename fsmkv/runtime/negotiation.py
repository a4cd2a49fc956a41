"""From a socket to a link: one engine dials and one accepts, they say hello, and agree on a transport."""

import asyncio
import errno
import itertools
import logging
import resource
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress

import attrs
import msgspec

from fsmkv.entities.events import Peer
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.outcome import Status
from fsmkv.errors import Error
from fsmkv.jobs import explain
from fsmkv.runtime import addresses, handshake
from fsmkv.runtime.addresses import Endpoint, connect, resolve
from fsmkv.runtime.handshake import (
    UNCHECKED_PAYLOAD,
    DataHello,
    Hello,
    Line,
    RefusedError,
    prove_as_dialer,
    prove_as_listener,
)
from fsmkv.transports import descriptors
from fsmkv.transports.base import Connection, Transport, UnreachableError
from fsmkv.transports.tcp import MAX_LANES

MAX_UNPROVED_CONNECTIONS = 1024
MAX_NEGOTIATIONS = 1024
ACCEPTS_A_TURN = 16
PAUSE_SECONDS = 0.1
SECONDS_BETWEEN_WARNINGS = 1.0

_HELLO = msgspec.msgpack.Decoder(Hello)
_GREETING = msgspec.msgpack.Decoder(Hello | DataHello)
_OUT_OF_DESCRIPTORS = errno.EMFILE, errno.ENFILE
_PORTS = struct.Struct("<HH")
_SEVERAL_ENGINES = (
    "more than one engine answers at that address, as behind a round-robin proxy or a load balancer, "
    "but all of a link's connections must reach the same one: give each engine an address of its own"
)

log = logging.getLogger("fsmkv.runtime")


@attrs.frozen
class Identity:
    """What this engine brings to every negotiation."""

    hello: Hello
    secrets: Sequence[bytes] = attrs.field(repr=False)
    transports: Sequence[Transport]
    trusts_all: bool = False  # or else, without a secret, only its own user


@attrs.frozen
class Negotiated:
    """A link that is ready: the socket for its messages, and its transport's way for bytes."""

    control: socket.socket
    connection: Connection
    peer: Peer
    is_local: bool


class Joined:
    """The data connections that have come for one link, each of which is taken once, by its place."""

    def __init__(self) -> None:
        self._places = {place: asyncio.Queue[socket.socket](1) for place in range(MAX_LANES)}

    def put(self, place: int, connection: socket.socket) -> bool:
        if is_vacant := place in self._places and self._places[place].empty():
            self._places[place].put_nowait(connection)
        return is_vacant

    async def take(self, place: int) -> socket.socket:
        if place not in self._places:
            raise UnreachableError(f"a link may have only {MAX_LANES} data connections")
        connection = await self._places[place].get()
        del self._places[place]
        return connection

    def close(self) -> None:
        for untaken in self._places.values():
            if untaken.full():
                untaken.get_nowait().close()


class TcpNegotiation:
    """The `transports.base.Negotiation` of a real connection."""

    def __init__(
        self, link: int, line: Line, new_socket: Callable[[int], Awaitable[socket.socket]], *, dialing: bool
    ) -> None:
        self.link = link
        self.dialing = dialing
        self.checksum = True
        (far, far_port, *_), (near, near_port, *_) = line.socket.getpeername(), line.socket.getsockname()
        self.is_local = addresses.is_loopback(far) or far == near
        self.ports = _PORTS.pack(near_port, far_port) if dialing else _PORTS.pack(far_port, near_port)
        self._line = line
        self._new_socket, self._places = new_socket, itertools.count()

    async def send(self, message: bytes) -> None:
        await self._line.say(message)

    async def receive(self) -> bytes:
        return await self._line.hear()

    async def new_socket(self) -> socket.socket:
        return await self._new_socket(next(self._places))

    def move_control(self, quicker: socket.socket) -> None:
        self._line.socket.close()
        self._line.socket = quicker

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
    ) -> Negotiated:
        """Try the transports that both have, in the dialer's order."""
        ours = identity.hello
        self.checksum = not (UNCHECKED_PAYLOAD in ours.features and UNCHECKED_PAYLOAD in theirs.features)
        first, second = (ours, theirs) if self.dialing else (theirs, ours)
        common = [name for name in dict.fromkeys(first.transports) if name in second.transports]
        available = {transport.name: transport for transport in identity.transports}
        for name in common:
            try:
                connection = await available[name].connect(self)
                peer = Peer(theirs.incarnation, address, theirs.lease, name, aliases, is_stranger)
                return Negotiated(self._line.socket, connection, peer, self.is_local)
            except UnreachableError as problem:
                obstacle = str(problem)
        here, there = "/".join(ours.transports), "/".join(theirs.transports)
        cause = f"this engine has transport {here} and the peer has {there}"
        if common:
            cause += f", but {obstacle}"
        raise RefusedError(Status.INCOMPATIBLE, cause)


async def dial(identity: Identity, link: int, address: str) -> Negotiated:
    line, listener = await _open_line(identity, await resolve(address))
    with ExitStack() as on_failure:
        on_failure.enter_context(line.socket)
        await line.greet(identity.hello)
        is_trusted = bool(identity.secrets) or await handshake.vouch_as_dialer(line) or identity.trusts_all
        theirs = await line.greeting(_HELLO)
        endpoint = line.socket.family, line.socket.getpeername()

        async def join(place: int) -> socket.socket:
            lane, reached = await _open_line(identity, [endpoint])
            with ExitStack() as lane_on_failure:
                lane_on_failure.enter_context(lane.socket)
                if reached != listener:  # It is worth another dial, as the engine may just have restarted.
                    raise ConnectionError(_SEVERAL_ENGINES)
                await lane.greet(DataHello(theirs.ticket, place))
                lane_on_failure.pop_all()
            return lane.socket

        negotiation = TcpNegotiation(link, line, join, dialing=True)
        aliases = addresses.numeric(endpoint[1]), negotiation.address_of(theirs)
        negotiated = await negotiation.conclude(
            identity, theirs, address, aliases, is_stranger=not is_trusted
        )
        on_failure.pop_all()
        return negotiated


async def answer(
    identity: Identity,
    link: int,
    line: Line,
    theirs: Hello,
    ticket: bytes,
    joined: Joined,
) -> Negotiated:
    negotiation = TcpNegotiation(link, line, joined.take, dialing=False)
    address = negotiation.address_of(theirs)
    await line.greet(msgspec.structs.replace(identity.hello, ticket=ticket))
    return await negotiation.conclude(identity, theirs, address)


async def _open_line(identity: Identity, endpoints: Sequence[Endpoint]) -> tuple[Line, bytes]:
    """A proved connection to the first endpoint that takes one, and the name of the engine there."""
    with ExitStack() as on_failure:
        line = Line(on_failure.enter_context(await connect(endpoints)))
        listener = await prove_as_dialer(line, *identity.secrets)
        on_failure.pop_all()
        return line, listener


def listen(address: str, *, has_chosen_a_secret: bool, advertises: bool) -> socket.socket:
    host, port = addresses.split("listen", address, any_port=True)
    with ExitStack() as on_failure:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, _, _, _, endpoint = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            ip = str(endpoint[0])
            if not (has_chosen_a_secret or addresses.is_loopback(ip)):
                raise Error(f"listen={address!r} is not loopback, so it needs a secret, or secret=False")
            if addresses.is_wildcard(ip) and not advertises:
                raise Error(f"listen={address!r} is a wildcard, so advertise must give the address for peers")
            listener = on_failure.enter_context(descriptors.new_socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(endpoint)
            listener.listen(MAX_UNPROVED_CONNECTIONS)
        except (OSError, UnicodeError) as problem:
            raise Error(f"listen={address!r} cannot be used: {problem}") from None
        on_failure.pop_all()
        return listener


class Acceptor:
    """The listening socket. Until it has proved the secret, a connection gets nothing and costs little.

    It lives on the progress thread. With a spare descriptor, it can tell callers that it has no more.
    """

    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        on_link: Callable[[int, Negotiated], None],
        on_refusal: Callable[[Status], None],
    ) -> None:
        self._listener = listener
        self._identity = identity
        self._new_number = new_number
        self._on_link, self._on_refusal = on_link, on_refusal
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._unproved: dict[socket.socket, asyncio.Task[None]] = {}  # oldest first
        self._tickets: dict[bytes, Joined] = {}
        self._quiet_until = 0.0
        self._spare: socket.socket | None = None
        self._resume()

    async def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        self._free_the_spare()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for connection in self._unproved:  # those whose task had not begun
            connection.close()

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._keep_a_spare()
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_A_TURN):
            try:
                connection = descriptors.accept(self._listener)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as problem:
                self._warn(f"No connection can be accepted for now: {explain(problem.errno or 0)}")
                if problem.errno in _OUT_OF_DESCRIPTORS:
                    self._turn_callers_away()
                else:
                    self._evict_oldest()
                self._loop.remove_reader(self._listener)
                self._loop.call_later(PAUSE_SECONDS, self._resume)
                return
            if len(self._unproved) >= _room_for_strangers():
                self._evict_oldest()  # refusing the newest would let stalled connections lock peers out
            task = self._unproved[connection] = self._loop.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _evict_oldest(self) -> None:
        if self._unproved:
            task = self._unproved.pop(connection := next(iter(self._unproved)))
            task.add_done_callback(lambda _: connection.close())  # It may not have begun.
            task.cancel()
            self._on_refusal(Status.LIMIT)

    def _turn_callers_away(self) -> None:
        """If any was waiting, the oldest unproved connection goes too, to make room for its next try."""
        self._free_the_spare()
        callers = 0
        with suppress(OSError):
            while callers < MAX_UNPROVED_CONNECTIONS:
                with descriptors.accept(self._listener) as caller:
                    handshake.tell_of_shortage(caller)
                self._on_refusal(Status.LIMIT)
                callers += 1
        self._keep_a_spare()
        if callers and self._unproved:
            handshake.tell_of_shortage(next(iter(self._unproved)))
            self._evict_oldest()

    def _keep_a_spare(self) -> None:
        with suppress(OSError):
            self._spare = self._spare or descriptors.new_socket(socket.AF_UNIX)

    def _free_the_spare(self) -> None:
        if self._spare:
            self._spare.close()
            self._spare = None

    async def _serve(self, connection: socket.socket) -> None:
        origin, identity = "a peer", self._identity
        with ExitStack() as on_failure:
            on_failure.enter_context(connection)
            on_failure.callback(self._unproved.pop, connection, None)
            try:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    origin = addresses.join(*connection.getpeername()[:2])
                    line = Line(connection)
                    await prove_as_listener(line, *identity.secrets, name=identity.hello.incarnation.encode())
                    greeting = await line.greeting(_GREETING)
                    if isinstance(greeting, Hello) and not identity.secrets:
                        await handshake.vouch_as_listener(line, trusts_all=identity.trusts_all)
                    del self._unproved[connection]
                    if isinstance(greeting, DataHello):
                        kept = self._join(line, greeting)
                    else:
                        kept = await self._negotiate(line, greeting)
            except RefusedError as refusal:
                self._on_refusal(refusal.status)
                self._warn(f"A connection from {origin} was refused: {refusal}")
            except OSError as problem:
                if problem.errno in _OUT_OF_DESCRIPTORS:
                    handshake.tell_of_shortage(connection)
                    self._on_refusal(Status.LIMIT)
                    self._warn(f"A connection from {origin} was refused: {explain(problem.errno)}")
                else:  # as port probes and abandoned dials do
                    log.debug("A connection from %s ended before it was a link: %r", origin, problem)
            else:
                if kept:
                    on_failure.pop_all()

    def _join(self, line: Line, join: DataHello) -> bool:
        joined = self._tickets.get(join.ticket)
        return joined is not None and joined.put(join.place, line.socket)

    async def _negotiate(self, line: Line, theirs: Hello) -> bool:
        if len(self._tickets) >= MAX_NEGOTIATIONS:
            self._on_refusal(Status.LIMIT)
            return False  # the peer dials again
        link, ticket = self._new_number(), secrets.token_bytes(16)
        joined = self._tickets[ticket] = Joined()
        try:
            negotiated = await answer(self._identity, link, line, theirs, ticket, joined)
        finally:
            del self._tickets[ticket]
            joined.close()
        self._on_link(link, negotiated)
        return True

    def _warn(self, warning: str) -> None:
        """Strangers must not be able to flood the log."""
        now = self._loop.time()
        log.log(logging.WARNING if now >= self._quiet_until else logging.DEBUG, "%s", warning)
        if now >= self._quiet_until:
            self._quiet_until = now + SECONDS_BETWEEN_WARNINGS


def _room_for_strangers() -> int:
    """They must not be able to use up the descriptors of the process that the engine lives in."""
    return min(MAX_UNPROVED_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
