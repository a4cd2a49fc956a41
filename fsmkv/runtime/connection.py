"""An engine's links on the network, each a channel for messages and a transport's connection for bytes.

All of it runs on the progress thread.
"""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal, Protocol

from fsmkv.entities import messages
from fsmkv.entities.events import Accepted, Connected, DialFailed, Event, LinkBroke, LookedUp, Received
from fsmkv.entities.limits import HANDSHAKE_SECONDS, MAX_MESSAGE_BYTES, MIB
from fsmkv.entities.outcome import Status
from fsmkv.jobs import explain
from fsmkv.runtime import addresses, handshake, negotiation
from fsmkv.runtime.handshake import RefusedError
from fsmkv.runtime.negotiation import Acceptor, Identity, Negotiated
from fsmkv.runtime.reactor import Reactor
from fsmkv.transports.base import Connection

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


class Network:
    """It dials and accepts, and holds what comes of that by link."""

    def __init__(
        self,
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        reactor: Reactor,
        submit: Submit,
    ) -> None:
        self.channels: dict[int, Channel] = {}
        self.connections: dict[int, Connection] = {}
        self._identity = identity
        self._reactor = reactor
        self._submit = submit
        self._dials: dict[int, asyncio.Task[None]] = {}
        self._look_ups: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._acceptor = Acceptor(listener, identity, new_number, self._on_accepted)

    def dial(self, link: int, address: str) -> None:
        self._dials[link] = self._start(self._dial(link, address))

    def look_up(self, operation: int, names: Sequence[str]) -> None:
        async def look_up() -> None:
            self._submit(LookedUp(operation, await addresses.spell_out(names)))

        self._look_ups.add(task := self._start(look_up()))
        task.add_done_callback(self._look_ups.discard)

    def disconnect(self, link: int) -> None:
        if channel := self.channels.pop(link, None):
            self.connections.pop(link).close()
            self._start(channel.close())
        elif dial := self._dials.pop(link, None):
            dial.cancel()

    def catch_up(self, link: int) -> None:
        if channel := self.channels.get(link):
            channel.catch_up()

    async def close(self) -> None:
        await self._acceptor.close()
        for link in [*self._dials, *self.channels]:
            self.disconnect(link)
        for look_up in self._look_ups:
            look_up.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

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
            self._keep(negotiated, Connected(link, negotiated.peer))
            return
        self._dials.pop(link, None)
        self._submit(failure)

    def _on_accepted(self, link: int, negotiated: Negotiated) -> None:
        self._keep(negotiated, Accepted(link, negotiated.peer))

    def _keep(self, negotiated: Negotiated, event: Connected | Accepted) -> None:
        self.channels[event.link] = Channel(event.link, negotiated.control, self._reactor, self._submit)
        self.connections[event.link] = negotiated.connection
        self._submit(event)


class Channel:
    """A link's control connection: length-prefixed messages, and the first news of a peer's death."""

    def __init__(self, link: int, connection: socket.socket, reactor: Reactor, submit: Submit) -> None:
        self._link = link
        self._socket = connection
        self._descriptor = connection.fileno()
        self._reactor = reactor
        self._submit = submit
        self._loop = reactor.loop
        self._unparsed = bytearray()
        # Messages are encoded as their turn comes. Until then a grant shares its offer's blocks and aux.
        self._backlog: deque[messages.AnyMessage] = deque()
        self._backlog_bytes = 0
        self._encoded = bytearray()
        self._has_had_room = False
        self._watchdog: asyncio.TimerHandle | None = None
        self._open_halves: set[Literal["reading", "sending"]] = {"reading", "sending"}
        reactor.listen(self._descriptor, self._read)

    def send(self, batch: Sequence[messages.AnyMessage]) -> None:
        """Never blocks: what the kernel will not take now waits in the backlog."""
        if "sending" not in self._open_halves:
            return
        was_clear = not self._encoded
        for message in batch:
            if len(self._encoded) < READ_BYTES and not self._backlog:
                self._encode(message)
            else:
                self._backlog.append(message)
                self._backlog_bytes += _rough_size(message)
        if was_clear and not self._flush():
            self._await_room()
        elif len(self._backlog) > MAX_BACKLOG_MESSAGES:
            self._cut_off_for_not_reading()

    def catch_up(self) -> None:
        """Hear all that has arrived, which may explain a failure that came by another way."""
        for _ in range(READS_TO_CATCH_UP):
            if not ("reading" in self._open_halves and self._read()):
                return

    def break_off(self, cause: str, *, is_violation: bool = False, is_corrupt: bool = False) -> None:
        if "reading" in self._open_halves:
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
            self._give_up_sending()
            self._loop.remove_writer(self._socket)
            self._socket.close()

    def _read(self) -> bool:
        try:
            data = self._reactor.poller.receive(self._descriptor)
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
        if "reading" in self._open_halves:
            self._open_halves.remove("reading")
            self._reactor.ignore(self._descriptor)

    def _cut_off_for_not_reading(self) -> None:
        cause = f"the peer has left {len(self._backlog):,} messages unread"
        self._give_up_sending()
        self._loop.call_soon(self.break_off, cause)  # not amid the effects that are being carried out

    def _flush(self) -> bool:
        """Says whether all has been sent; if not, some of the rest is encoded."""
        try:
            del self._encoded[: self._reactor.poller.send(self._descriptor, self._encoded)]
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
        self._open_halves.discard("sending")
        self._backlog.clear()
        self._backlog_bytes = 0
        self._encoded.clear()

    def _await_room(self) -> None:
        self._loop.add_writer(self._socket, self._use_room)
        self._watchdog = self._watchdog or self._loop.call_later(STALL_SECONDS, self._check_for_a_stall)

    def _use_room(self) -> None:
        self._has_had_room = True
        if not (self._encoded or self._backlog) or self._flush():
            self._loop.remove_writer(self._socket)

    def _check_for_a_stall(self) -> None:
        """A burst may be of any size, so long as the peer keeps reading."""
        if self._backlog_bytes > MAX_BACKLOG_BYTES and not self._has_had_room:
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


def _symptom(problem: Exception) -> Literal["refused", "unreachable", "silent"]:
    if isinstance(problem, TimeoutError):
        return "silent"
    return "refused" if isinstance(problem, ConnectionError) else "unreachable"


def _describe(problem: Exception) -> str:
    number = getattr(problem, "errno", None)
    if number and number > 0:
        return explain(number)
    return str(problem) or f"the peer did not finish the handshake within {HANDSHAKE_SECONDS:.0f} s"
