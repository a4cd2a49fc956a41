"""A link's control connection: length-prefixed messages, and the first news of a peer's death."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from fsmkv.entities import messages
from fsmkv.entities.events import Event, LinkBroke, Received
from fsmkv.entities.limits import MAX_MESSAGE_BYTES, MIB
from fsmkv.runtime.control import packets
from fsmkv.runtime.switchboard import Switchboard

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

    def __init__(self, link: int, connection: socket.socket, board: Switchboard, submit: Submit) -> None:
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
            while len(unparsed) >= packets.HEADER_BYTES:
                size, checksum = packets.read_header(unparsed)
                if size > MAX_MESSAGE_BYTES:
                    raise messages.ProtocolError(f"a message of {size:,} bytes, over the limit")
                end = packets.HEADER_BYTES + size
                if len(unparsed) < end:
                    break
                packets.verify(payload := unparsed[packets.HEADER_BYTES : end], checksum)
                batch.append(Received(self._link, messages.decode(payload)))
                del unparsed[:end]
        except (messages.ProtocolError, packets.CorruptionError) as problem:
            flaw = problem
        for first in range(0, len(batch), MESSAGES_A_BATCH):
            self._submit(*batch[first : first + MESSAGES_A_BATCH])
        if flaw:
            is_corrupt = isinstance(flaw, packets.CorruptionError)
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
        self._encoded += packets.header_for(payload)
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
