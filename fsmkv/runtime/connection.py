"""An engine's links on the network: each has a channel on the board, and a transport's connection for bytes.

Dialling, accepting and lingering run on the progress thread. The rest needs the engine's lock.
"""

import asyncio
import contextlib
import errno
import fcntl
import logging
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal

from fsmkv import native
from fsmkv.entities import events, messages
from fsmkv.entities.events import Accepted, Connected, DialFailed, Event, LinkBroke, LookedUp, Peer
from fsmkv.entities.limits import HANDSHAKE_SECONDS, MAX_MESSAGE_BYTES, MAX_READERS, MIB
from fsmkv.entities.outcome import Status
from fsmkv.jobs import explain
from fsmkv.runtime import addresses, negotiation
from fsmkv.runtime.handshake import RefusedError
from fsmkv.runtime.negotiation import Acceptor, Identity, Negotiated
from fsmkv.runtime.service import Service
from fsmkv.transports import descriptors, rdma
from fsmkv.transports.base import Connection
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.framing import CorruptionError
from fsmkv.transports.tcp import StreamConnection

MAX_BACKLOG_BYTES = 256 * MIB  # for a peer that has read nothing for STALL_SECONDS
MAX_UNHEARD_BYTES = 16 * MIB  # of one link's news, beyond which the board reads no more from it
STALL_SECONDS = 1.0
LINGER_SECONDS = 1.0

_LINGER_POLL_SECONDS = 0.002
_READ_BYTES = 64 << 10

log = logging.getLogger("fsmkv.runtime")


def new_board(copy_engine: CopyEngine, seed: int, patience: float) -> native.Board:
    try:
        with descriptors.no_fork:
            return native.Board(
                copy_engine.workers,
                copy_engine.memory.host_layers,
                seed=seed,
                patience=patience,
                max_readers=MAX_READERS,
                max_message_bytes=MAX_MESSAGE_BYTES,
                max_backlog_bytes=MAX_BACKLOG_BYTES,
                max_unheard_bytes=MAX_UNHEARD_BYTES,
                stall_seconds=STALL_SECONDS,
            )
    except BlockingIOError:
        raise RuntimeError(explain(errno.EAGAIN)) from None


class Network:
    """It dials and accepts, and holds what comes of that by link."""

    def __init__(
        self, listener: socket.socket, identity: Identity, board: native.Board, service: Service
    ) -> None:
        self.connections: dict[int, Connection] = {}
        self._identity, self._board, self._service = identity, board, service
        self._sockets: dict[int, socket.socket] = {}
        self._parting: deque[tuple[socket.socket, bytes]] = deque()  # with what is still to be sent
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._look_ups: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_warned = False
        self._acceptor = Acceptor(listener, identity, service.new_number, self._on_accepted, self._on_refusal)

    def disconnect(self, link: int) -> None:
        if control := self._sockets.pop(link, None):
            self._parting.append((control, self._board.disconnect(link)))
            self.connections.pop(link).close()
        self._service.later(self._let_go, link)

    def _keep(self, negotiated: Negotiated, event: Connected | Accepted) -> None:
        link, connection = event.link, negotiated.connection
        self._sockets[link], self.connections[link] = negotiated.control, connection
        stream = connection.stream if isinstance(connection, StreamConnection) else -1
        self._board.connect(link, negotiated.control.fileno(), stream)
        self._service.feed(event)
        if not negotiated.is_local and connection.route.partition(":")[0] == "tcp":
            self._warn_if_rdma_lies_idle(negotiated.peer)

    def _warn_if_rdma_lies_idle(self, peer: Peer) -> None:
        """Once, and not if TCP is what the user asked for."""
        is_by_choice = self._identity.hello.transports == ("tcp",)
        if not (self._has_warned or is_by_choice) and (warning := rdma.why_unused(peer.transport)):
            self._has_warned = True
            log.warning("The link to %s takes TCP. %s. The peer needs RDMA too.", peer.address, warning)

    # On the progress thread.

    def dial(self, link: int, address: str) -> None:
        self._dials[link] = self._start(self._dial(link, address))

    def look_up(self, operation: int, names: Sequence[str]) -> None:
        async def look_up() -> None:
            self._submit(LookedUp(operation, await addresses.spell_out(names)))

        self._look_ups.add(task := self._start(look_up()))
        task.add_done_callback(self._look_ups.discard)

    async def close(self) -> None:
        """The core has stopped. The one turn of the loop takes the last calls that it posted."""
        await asyncio.sleep(0)
        await self._acceptor.close()
        for link in [*self._dials, *self._sockets]:
            self._service.locked(self.disconnect, link)
        for look_up in self._look_ups:
            look_up.cancel()
        await asyncio.sleep(0)
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _let_go(self, link: int) -> None:
        while self._parting:
            self._start(_linger(*self._parting.popleft()))
        if dial := self._dials.pop(link, None):
            dial.cancel()

    def _submit(self, event: Event) -> None:
        self._service.locked(self._service.feed, event)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _dial(self, link: int, address: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                negotiated = await negotiation.dial(self._identity, link, address)
        except RefusedError as refusal:
            failure = DialFailed(link, refusal.status, str(refusal))
        except (OSError, UnicodeError) as problem:
            failure = DialFailed(link, Status.PEER_LOST, _describe(problem), _symptom(problem))
        except Exception as problem:  # such as having no thread to look a name up on
            failure = DialFailed(link, Status.FAILED, repr(problem))
        else:
            self._dials.pop(link, None)
            self._service.locked(self._keep, negotiated, Connected(link, negotiated.peer))
            return
        self._dials.pop(link, None)
        self._submit(failure)

    def _on_accepted(self, link: int, negotiated: Negotiated) -> None:
        self._service.locked(self._keep, negotiated, Accepted(link, negotiated.peer))

    def _on_refusal(self, status: Status) -> None:
        self._service.locked(self._service.count_refusal, status)


async def _linger(control: socket.socket, unsent: bytes) -> None:
    """Closing with unread input resets the connection, which would drop what is not yet delivered."""

    async def drain() -> None:
        with contextlib.suppress(BlockingIOError):
            if not control.recv(_READ_BYTES):
                raise ConnectionError("the peer has closed its end")
        await asyncio.sleep(_LINGER_POLL_SECONDS)

    rest = memoryview(unsent)
    with control, contextlib.suppress(OSError):
        async with asyncio.timeout(LINGER_SECONDS):
            while rest:
                try:
                    rest = rest[control.send(rest) :]
                except BlockingIOError:
                    await drain()
            control.shutdown(socket.SHUT_WR)
            while _undelivered_bytes(control):
                await drain()


def _undelivered_bytes(control: socket.socket) -> int:
    if control.family == socket.AF_UNIX:
        return 0  # what was sent is in the peer's queue already
    (count,) = struct.unpack("i", fcntl.ioctl(control, termios.TIOCOUTQ, bytes(4)))
    return int(count) - 1 if count else 0  # the end of the stream counts as one


# The board's notices, as events.


def _received(link: int, payload: bytes) -> Event:
    try:
        return events.Received(link, messages.decode(payload))
    except messages.ProtocolError as violation:
        return LinkBroke(link, str(violation), is_violation=True)


def _broke(link: int, error: int, size: int) -> Event:
    match error:
        case 0:
            return LinkBroke(link, "the peer's process has ended, or its connection was cut")
        case errno.EBADMSG:
            return LinkBroke(link, str(CorruptionError()), is_corrupt=True)
        case errno.EMSGSIZE:
            return LinkBroke(link, f"a message of {size:,} bytes, over the limit", is_violation=True)
        case errno.ENOBUFS:
            return LinkBroke(link, f"the peer has left {size:,} bytes of messages unread")
    return LinkBroke(link, f"the peer's process has ended, or its connection failed ({explain(error)})")


EVENT_FOR_A_NOTICE: tuple[Callable[..., Event], ...] = (  # in the order of `NoticeKind`, in `channels.h`
    _received,
    _broke,
    events.Found,
    events.Sending,
    events.Committed,
    events.Forfeited,
    events.Unpublished,
    events.Stalled,
)


def _symptom(problem: Exception) -> Literal["refused", "unreachable", "silent"]:
    if isinstance(problem, TimeoutError):
        return "silent"
    return "refused" if isinstance(problem, ConnectionError) else "unreachable"


def _describe(problem: Exception) -> str:
    number = getattr(problem, "errno", None)
    if number and number > 0:
        return explain(number)
    return str(problem) or f"the peer did not finish the handshake within {HANDSHAKE_SECONDS:.0f} s"
