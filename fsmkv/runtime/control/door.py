"""The listening socket. Until it has proved the secret, a connection gets nothing and costs little."""

import asyncio
import logging
import resource
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack

import msgspec

from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.errors import Error
from fsmkv.runtime.control import addresses, meeting, users
from fsmkv.runtime.control.handshake import Hello, Join, Line, RefusedError, prove_as_listener
from fsmkv.runtime.control.meeting import Identity, Met
from fsmkv.transports import descriptors
from fsmkv.transports.stream import MAX_LANES

MAX_UNPROVED_CONNECTIONS = 1024
MAX_MEETINGS = 1024
ACCEPTS_A_TURN = 16
PAUSE_SECONDS = 0.1
SECONDS_BETWEEN_WARNINGS = 1.0

_GREETING = msgspec.msgpack.Decoder(Hello | Join)
log = logging.getLogger("fsmkv.runtime")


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


class Door:
    """Lives on the progress thread."""

    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        on_met: Callable[[int, Met], None],
    ) -> None:
        self._listener = listener
        self._identity = identity
        self._new_number = new_number
        self._on_met = on_met
        self._loop = asyncio.get_running_loop()
        self._visits: set[asyncio.Task[None]] = set()
        self._unproved: dict[socket.socket, asyncio.Task[None]] = {}  # oldest first
        self._tickets: dict[bytes, asyncio.Queue[socket.socket]] = {}
        self._quiet_until = 0.0
        self._resume()

    async def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for visit in self._visits:
            visit.cancel()
        await asyncio.gather(*self._visits, return_exceptions=True)
        for connection in self._unproved:  # those whose visit had not begun
            connection.close()

    def _resume(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(ACCEPTS_A_TURN):
            try:
                connection = descriptors.accept(self._listener)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as problem:
                self._warn(f"No connection can be accepted for now: {problem}")
                self._evict_oldest()
                self._loop.remove_reader(self._listener)
                self._loop.call_later(PAUSE_SECONDS, self._resume)
                return
            if len(self._unproved) >= _room_for_strangers():
                self._evict_oldest()  # refusing the newest would let stalled connections lock peers out
            visit = self._unproved[connection] = self._loop.create_task(self._visit(connection))
            self._visits.add(visit)
            visit.add_done_callback(self._visits.discard)

    def _evict_oldest(self) -> None:
        if self._unproved:
            self._unproved.pop(next(iter(self._unproved))).cancel()

    async def _visit(self, connection: socket.socket) -> None:
        visitor = "a peer"
        with ExitStack() as on_failure:
            on_failure.enter_context(connection)
            on_failure.callback(self._unproved.pop, connection, None)
            try:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    visitor = addresses.join(*connection.getpeername()[:2])
                    line = Line(connection)
                    await prove_as_listener(line, self._identity.secret)
                    greeting = await line.greeting(_GREETING)
                    if isinstance(greeting, Hello) and not self._identity.secret:
                        await users.vouch_as_listener(line, trusts_all=self._identity.trusts_all)
                    del self._unproved[connection]
                    if isinstance(greeting, Join):
                        kept = self._join(line, greeting)
                    else:
                        kept = await self._meet(line, greeting)
            except RefusedError as refusal:
                self._warn(f"A connection from {visitor} was refused: {refusal}")
            except OSError as problem:  # port probes and abandoned dials end this way
                log.debug("A connection from %s ended before it was a link: %r", visitor, problem)
            else:
                if kept:
                    on_failure.pop_all()

    def _join(self, line: Line, join: Join) -> bool:
        joined = self._tickets.get(join.ticket)
        if joined is None or joined.full():
            return False
        joined.put_nowait(line.socket)
        return True

    async def _meet(self, line: Line, theirs: Hello) -> bool:
        if len(self._tickets) >= MAX_MEETINGS:
            return False  # the peer dials again
        link, ticket = self._new_number(), secrets.token_bytes(16)
        joined = self._tickets[ticket] = asyncio.Queue(MAX_LANES)
        try:
            met = await meeting.answer(self._identity, link, line, theirs, ticket, joined)
        finally:
            del self._tickets[ticket]
            while not joined.empty():
                joined.get_nowait().close()
        self._on_met(link, met)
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
