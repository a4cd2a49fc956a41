"""An engine's connections: it dials, answers the door, and holds each link's channel and path."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal, Protocol

import attrs

from fsmkv.entities import messages
from fsmkv.entities.events import Accepted, Connected, DialFailed, Event, LinkBroke, LookedUp, Received
from fsmkv.entities.limits import HANDSHAKE_SECONDS, MAX_MESSAGE_BYTES, MIB
from fsmkv.entities.messages import AnyMessage
from fsmkv.entities.outcome import Status
from fsmkv.jobs import explain
from fsmkv.runtime import addresses, handshake, negotiation
from fsmkv.runtime.handshake import RefusedError
from fsmkv.runtime.negotiation import Acceptor, Identity, Negotiated
from fsmkv.runtime.reactor import Reactor
from fsmkv.transports.base import Connection

# A link's control connection: length-prefixed messages, and the first news of a peer's death.


MAX_BACKLOG_BYTES = 256 * MIB
MAX_BACKLOG_MESSAGES = 1 << 20
STALL_SECONDS = 1.0
LINGER_SECONDS = 1.0
READ_BYTES = 64 << 10
READS_TO_CATCH_UP = 256
MESSAGES_A_BATCH = 32

_LINGER_POLL_SECONDS = 0.002


class Submit(Protocol):
    def __call__(self, *batch: Event) -> object: ...


class Channel:
    """Any thread may `send`, and the switchboard has it read. The progress thread makes and closes it."""

    def __init__(self, link: int, connection: socket.socket, board: Reactor, submit: Submit) -> None:
        self._link = link
        self._socket = connection
        self._descriptor = connection.fileno()
        self._board = board
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._unparsed = bytearray()
        # Messages are encoded as their turn comes. Until then a grant shares its offer's blocks and aux.
        self._backlog: deque[messages.AnyMessage] = deque()
        self._backlog_bytes = 0
        self._encoded = bytearray()
        self._has_had_room = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._backlog_lock: Any = threading.RLock()
        self._reading = self._sending = True
        board.listen(self._descriptor, self._read)

    def send(self, batch: Sequence[messages.AnyMessage]) -> None:
        """Never blocks: what the kernel will not take now waits in the backlog."""
        is_in_a_finaliser = self._backlog_lock._is_owned()  # which must leave the encoded bytes alone
        with self._backlog_lock:
            if not self._sending:
                return
            was_clear = not self._encoded
            for message in batch:
                if len(self._encoded) < READ_BYTES and not (self._backlog or is_in_a_finaliser):
                    self._encode(message)
                else:
                    self._backlog.append(message)
                    self._backlog_bytes += _rough_size(message)
            if is_in_a_finaliser or (was_clear and not self._flush()):
                self._loop.call_soon_threadsafe(self._await_room)
            elif len(self._backlog) > MAX_BACKLOG_MESSAGES:
                self._cut_off_for_not_reading()

    def catch_up(self) -> None:
        """Hear all that has arrived, which may explain a failure that came by another way."""
        for _ in range(READS_TO_CATCH_UP):
            if not (self._reading and self._read()):
                return

    def break_off(self, cause: str, *, is_violation: bool = False, is_corrupt: bool = False) -> None:
        with self._board.lock:
            if self._reading:
                self._stop_reading()
                self._submit(LinkBroke(self._link, cause, is_violation, is_corrupt))

    async def close(self) -> None:
        """Closing with unread input resets the connection, which would drop what is not yet delivered."""
        self._stop_reading()
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while self._encoded or self._backlog:
                        await self._linger()
                    self._socket.shutdown(socket.SHUT_WR)
                    while self._undelivered_bytes():
                        await self._linger()
        finally:
            with self._backlog_lock:
                self._give_up_sending()
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def _read(self) -> bool:
        try:
            data = self._board.poller.receive(self._descriptor)
        except OSError as problem:
            self.break_off(f"the peer's process has ended, or its connection failed ({problem.strerror})")
            return False
        if data:
            self._unparsed += data
            self._parse()
        elif data is not None:
            self.break_off("the peer's process has ended, or its connection was cut")
        return bool(data)

    def _parse(self) -> None:
        """Messages that came together are stepped together, so that their answers go together."""
        unparsed, batch = self._unparsed, []
        flaw: Exception | None = None
        try:
            while len(unparsed) >= handshake.HEADER_BYTES:
                size, checksum = handshake.read_header(unparsed)
                if size > MAX_MESSAGE_BYTES:
                    raise messages.ProtocolError(f"a message of {size:,} bytes, over the limit")
                end = handshake.HEADER_BYTES + size
                if len(unparsed) < end:
                    break
                handshake.verify(payload := unparsed[handshake.HEADER_BYTES : end], checksum)
                batch.append(Received(self._link, messages.decode(payload)))
                del unparsed[:end]
        except (messages.ProtocolError, handshake.CorruptionError) as problem:
            flaw = problem
        for first in range(0, len(batch), MESSAGES_A_BATCH):
            self._submit(*batch[first : first + MESSAGES_A_BATCH])
        if flaw:
            is_corrupt = isinstance(flaw, handshake.CorruptionError)
            self.break_off(str(flaw), is_violation=not is_corrupt, is_corrupt=is_corrupt)

    def _stop_reading(self) -> None:
        with self._board.lock:
            if self._reading:
                self._reading = False
                self._board.ignore(self._descriptor)

    def _cut_off_for_not_reading(self) -> None:
        cause = f"the peer has left {len(self._backlog):,} messages unread"
        self._give_up_sending()
        self._loop.call_soon_threadsafe(self.break_off, cause)

    def _flush(self) -> bool:
        """Needs the lock. Says whether all has been sent; if not, some of the rest is encoded."""
        try:
            del self._encoded[: self._board.poller.send(self._descriptor, self._encoded)]
        except OSError:
            self._give_up_sending()  # the reader finds the same fault, after the peer's last words
        while self._backlog and len(self._encoded) < READ_BYTES:
            message = self._backlog.popleft()
            self._backlog_bytes -= _rough_size(message)
            self._encode(message)
        return not self._encoded

    def _encode(self, message: messages.AnyMessage) -> None:
        payload = messages.encode(message)
        self._encoded += handshake.header_for(payload)
        self._encoded += payload

    def _give_up_sending(self) -> None:
        self._sending = False
        self._backlog.clear()
        self._encoded.clear()

    def _await_room(self) -> None:
        if self._sending:
            self._loop.add_writer(self._socket, self._use_room)
            self._watchdog = self._watchdog or self._loop.call_later(STALL_SECONDS, self._check_for_a_stall)

    def _use_room(self) -> None:
        self._has_had_room = True
        with self._backlog_lock:
            if not (self._encoded or self._backlog) or self._flush():
                self._loop.remove_writer(self._socket)

    def _check_for_a_stall(self) -> None:
        """A burst may be of any size, so long as the peer keeps reading."""
        with self._backlog_lock:
            if self._backlog_bytes > MAX_BACKLOG_BYTES and self._sending and not self._has_had_room:
                self._cut_off_for_not_reading()
            self._has_had_room, self._watchdog = False, None
            if self._encoded:
                self._watchdog = self._loop.call_later(STALL_SECONDS, self._check_for_a_stall)

    async def _linger(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not self._socket.recv(READ_BYTES):
                raise ConnectionError("the peer has closed its end")
        await asyncio.sleep(_LINGER_POLL_SECONDS)

    def _undelivered_bytes(self) -> int:
        if self._socket.family == socket.AF_UNIX:
            return 0  # what was sent is in the peer's queue already
        (count,) = struct.unpack("i", fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        return int(count) - 1 if count else 0  # the end of the stream counts as one


def _rough_size(message: messages.AnyMessage) -> int:
    if type(message) is messages.Grant:
        return len(message.aux) + sum(len(source.blocks) for source in message.sources)
    return len(getattr(message, "key", "")) + len(getattr(message, "cause", ""))


@attrs.frozen
class LinkConnections:
    channel: Channel
    path: Connection


class Network:
    """Made on the progress thread. Its public methods, but for `close`, are for any thread."""

    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        board: Reactor,
        submit: Submit,
    ) -> None:
        self._connections: dict[int, LinkConnections] = {}
        self._identity = identity
        self._board = board
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._look_ups: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._door = Acceptor(
            listener, identity, new_number, lambda link, met: self._keep(met, Accepted(link, met.peer))
        )

    def dial(self, link: int, address: str) -> None:
        self._loop.call_soon_threadsafe(self._start_dial, link, address)

    def look_up(self, operation: int, addresses: Sequence[str]) -> None:
        self._loop.call_soon_threadsafe(self._start_look_up, operation, addresses)

    def send(self, link: int, messages: Sequence[AnyMessage]) -> None:
        self._connections[link].channel.send(messages)

    def path(self, link: int) -> Connection:
        return self._connections[link].path

    def disconnect(self, link: int) -> None:
        if connection := self._connections.pop(link, None):
            connection.path.close()
            self._loop.call_soon_threadsafe(self._start, connection.channel.close())
        else:
            self._loop.call_soon_threadsafe(self._cancel_dial, link)

    def catch_up(self, link: int) -> None:
        if connection := self._connections.get(link):
            connection.channel.catch_up()

    async def close(self) -> None:
        await self._door.close()
        for link in [*self._dials, *self._connections]:
            self.disconnect(link)
        await asyncio.sleep(0)  # lets the last disconnections begin
        for look_up in self._look_ups:
            look_up.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _start_dial(self, link: int, address: str) -> None:
        self._dials[link] = self._start(self._dial(link, address))

    def _start_look_up(self, operation: int, names: Sequence[str]) -> None:
        async def look_up() -> None:
            self._submit(LookedUp(operation, await addresses.spell_out(names)))

        self._look_ups.add(task := self._start(look_up()))
        task.add_done_callback(self._look_ups.discard)

    def _cancel_dial(self, link: int) -> None:
        if dial := self._dials.pop(link, None):
            dial.cancel()

    async def _dial(self, link: int, address: str) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                met = await negotiation.dial(self._identity, link, address)
        except RefusedError as refusal:
            failure = DialFailed(link, refusal.status, str(refusal))
        except (OSError, UnicodeError) as problem:
            failure = DialFailed(link, Status.PEER_LOST, _describe(problem), _symptom(problem))
        except Exception as problem:  # such as having no thread to look a name up on
            failure = DialFailed(link, Status.FAILED, repr(problem))
        else:
            self._dials.pop(link, None)
            self._keep(met, Connected(link, met.peer))
            return
        self._dials.pop(link, None)
        self._submit(failure)

    def _keep(self, met: Negotiated, event: Connected | Accepted) -> None:
        with self._board.lock:  # the core must hear of the link before any of its messages
            channel = Channel(event.link, met.control, self._board, self._submit)
            self._connections[event.link] = LinkConnections(channel, met.connection)
            self._submit(event)


def _symptom(problem: Exception) -> Literal["refused", "unreachable", "silent"]:
    if isinstance(problem, TimeoutError):
        return "silent"
    return "refused" if isinstance(problem, ConnectionError) else "unreachable"


def _describe(problem: Exception) -> str:
    number = getattr(problem, "errno", None)
    if number and number > 0:
        return explain(number)
    return str(problem) or f"the peer did not finish the handshake within {HANDSHAKE_SECONDS:.0f} s"
