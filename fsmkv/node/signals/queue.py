"""The per-query System V queue, which follows chunked prefill: both ends, and the bytes of its messages."""

from __future__ import annotations

import itertools
import os
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from fsmkv.entities.checks import flag, seconds
from fsmkv.entities.signals import (
    MAX_BATCH_SLOTS,
    MAX_CHUNKS_A_MESSAGE,
    Chunk,
    MessageRead,
    ProducerLost,
    RelayEvent,
    SlotFollowed,
)
from fsmkv.errors import Error, shown
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.native import SignalWriter
from fsmkv.node.processes import Process
from fsmkv.node.signals.producer import (
    LARGEST_INT32,
    PRIVATE_MODE,
    Producer,
    checked_mode,
    require_own,
)
from fsmkv.node.signals.relay import Followable, Relay, log
from fsmkv.trace.record import MAX_TRACE_BYTES

_LARGEST_RANK = 255  # ftok keeps eight bits of its number
_RECEIVE_BYTES = 1 << 16  # a longer message than the buffer would block the queue for good


class LayerQueue:
    """Names one rank's queue, whose System V key is `key`. It opens nothing, and can be pickled.

    The queue is the kernel's, and lasts until `unlink`.
    """

    def __init__(
        self,
        rank: int = 0,
        device: int = 0,
        *,
        path: str | os.PathLike[str] = "/opt/",
        mode: int = PRIVATE_MODE,
    ) -> None:
        """Only some versions of FastDeploy count the `device`. Another `path` sets a deployment apart."""
        number = (
            1024 + 1000 * whole("device", device, 0, _LARGEST_RANK) + whole("rank", rank, 0, _LARGEST_RANK)
        )
        if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
            raise Error(f"path must be a file or a folder that exists, not {shown(path)}")
        self.key: int = _sysv_ipc().ftok(os.fsdecode(path), number, silence_warning=True)
        self._name = f"{self.key & 0xFFFFFFFF:#010x}"  # as ipcs shows it
        self._mode = checked_mode(mode)

    def producer(self) -> QueueProducer:
        """Prefill's end. It makes the queue if there is none."""
        return QueueProducer(SignalWriter(queue=self._open().id))

    def relay(
        self,
        layout: Layout,
        *,
        timeout: float = 60.0,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
    ) -> QueueRelay:
        """The sender's end, for caches of this layout."""
        return QueueRelay(
            lambda: QueueReader(self._name, self._open()), layout, timeout, record, record_limit
        )

    def unlink(self) -> None:
        """Remove the queue. Neither end does, so that either can restart. An end that is open then fails."""
        self._open().remove()

    def __repr__(self) -> str:
        return f"<fsmkv LayerQueue {self._name}>"

    def _open(self) -> Any:
        sysv_ipc = _sysv_ipc()
        try:
            queue = sysv_ipc.MessageQueue(self.key, sysv_ipc.IPC_CREAT, self._mode, _RECEIVE_BYTES)
            for owner in queue.uid, queue.cuid:  # its creator keeps an owner's rights
                require_own(f"the queue {self._name}", owner, self._mode)
        except (OSError, ValueError, sysv_ipc.Error) as problem:
            raise Error(f"the queue {self._name} cannot be opened: {problem}") from None
        return queue


class QueueProducer(Producer):
    """Made by `LayerQueue.producer`, for one thread at a time. No signal waits for the GPU or the relay."""

    def __init__(self, writer: SignalWriter) -> None:
        super().__init__(writer)
        self._packed: bytes | None = None
        self._began_at = 0.0
        self._slots: list[int] = []  # of this step
        self._last_named: dict[int, int] = {}  # for each slot, the count of signals after its last step

    def claim(self, slot: int, timeout: float = 60.0) -> float:
        """Call it when a request is given a slot. Returns the `since` with which to follow that request.

        It waits for any signals about the slot's last request that a full queue or the stream holds back.
        """
        number = whole("slot", slot, 0, MAX_BATCH_SLOTS - 1)
        self._note_slots()
        if not self._wait_for(self._last_named.get(number, 0), seconds("timeout", timeout)):
            raise Error(f"slot {number} still has signals waiting: is the relay running?")
        return time.monotonic()

    def begin_step(self, chunks: Iterable[Sequence[int]]) -> None:
        """For each slot that this step prefills: the slot, its tokens already cached, and its tokens now."""
        self._open_writer()
        checked = checked_chunks(chunks)
        self._note_slots()
        self._packed, self._slots = _pack_chunks(checked), [slot for slot, _, _ in checked]
        self._began_at = time.monotonic()

    def _note_slots(self) -> None:
        self._last_named.update(dict.fromkeys(self._slots, self._issued))

    def _signal_for(self, layer: int) -> bytes:
        if self._packed is None:
            raise Error("begin_step() must come before layer_done()")
        return _encode(layer, self._packed, self._began_at)


class QueueRelay(Relay):
    """Made by `LayerQueue.relay`. Thread-safe. It cancels a transfer whose signals cannot be trusted."""

    def follow(
        self, operation: Followable, slot: int, *, since: float, end: int, last: bool = True
    ) -> Future[None]:
        """Declare an offer or a push as prefill writes the `end` tokens of its request.

        `since` is the `time.monotonic()` at which the request was given its slot. Signals from then on count,
        even if they came before this call. `last` and the future are as for `WordRelay.follow`.

        Blocks are prefill's until they are signalled, and then the engine's until the outcome.
        """
        number, token = whole("slot", slot, 0, MAX_BATCH_SLOTS - 1), whole("end", end, 1, LARGEST_INT32)
        moment, is_last = seconds("since", since), flag("last", last)
        if moment > time.monotonic():
            raise Error(f"since={since!r} lies in the future: it must be a time.monotonic() of this host")
        return self._follow(
            operation, lambda request: SlotFollowed(request, operation.key, number, moment, token, is_last)
        )


class QueueReader:
    """Reads the queue, and notes who sent each message and when at the earliest.

    The kernel names a queue's last sender, so any producer's death is seen once it has sent something.
    """

    def __init__(self, name: str, queue: Any) -> None:
        self.name = name
        self._queue = queue
        self._counted_at = 0.0  # whatever is still in the queue was sent after this
        self._last_pid: int = queue.last_send_pid
        self._producer = Process(self._last_pid) if self._last_pid else None
        if self._producer and self._producer.has_ended():
            self._producer = None
        self._has_warned = False

    def read(self) -> Iterator[RelayEvent]:
        has_ended = self._producer is not None and self._producer.has_ended()
        sent_after, self._counted_at = self._counted_at, time.monotonic()
        try:
            received = list(self._receive(self._queue.current_messages))
            sender = self._queue.last_send_pid
        except (OSError, _sysv_ipc().Error) as problem:
            raise Error(
                f"the queue {self.name} cannot be read, and may have been removed: {problem}"
            ) from None
        if sender != self._last_pid:
            if self._producer:
                received = []  # each may be either's
                yield ProducerLost("the producer was replaced")
            self._last_pid, has_ended = sender, False
            self._producer = Process(sender) if sender else None  # 0 is one in another PID namespace
        for message, kind in received:
            if signal := _decode(message, kind):
                layer, chunks = signal
                if chunks:
                    stamp = _stamp_of(message)  # one from the future is another clock's
                    is_later = sent_after < stamp <= time.monotonic()
                    yield MessageRead(layer, chunks, stamp if is_later else sent_after)
            elif not self._has_warned:
                self._has_warned = True
                log.warning("The queue %s holds messages that are not layer signals.", self.name)
        if has_ended:
            self._producer = None
            yield ProducerLost("the producer has ended")

    def wait(self, timeout: float) -> None:
        """A System V queue has no descriptor to poll, and a blocking receive has no timeout."""
        time.sleep(timeout)

    def close(self) -> None:
        self._producer = None

    def _receive(self, count: int) -> Iterator[tuple[bytes, int]]:
        for _ in range(count):
            try:
                yield self._queue.receive(block=False)
            except _sysv_ipc().BusyError:
                return  # another consumer took it


def _sysv_ipc() -> Any:
    try:
        import sysv_ipc
    except ImportError:
        raise Error("LayerQueue needs sysv_ipc. In a clone: pip install '.[sysv]'") from None
    return sysv_ipc


# Messages


_MESSAGE_TYPE = 1
_HEAD = struct.Struct("=ii")  # the number of chunks, and the layer
_CHUNK = struct.Struct("=iii")
_MESSAGE_BYTES = _HEAD.size + MAX_CHUNKS_A_MESSAGE * _CHUNK.size

# Our addition, in the place of the last chunk, which others ignore: a mark that is no slot, and a moment.
_STAMP = struct.Struct("=id")
_STAMP_AT = _MESSAGE_BYTES - _STAMP.size
_MARK = -0x66736D6B


def checked_chunks(chunks: Any) -> list[Chunk]:
    """Those of a caller's that have tokens."""
    listed: list[Any] = as_list("chunks", chunks, MAX_BATCH_SLOTS, "slots") if is_listing(chunks) else [None]
    rows = [tuple(itertools.islice(row, 4)) if is_listing(row) else () for row in listed]
    if any(len(row) != 3 for row in rows):
        raise Error("chunks must be a list of (slot, tokens already cached, tokens in this step)")
    checked = [
        (
            whole("slot", slot, 0, MAX_BATCH_SLOTS - 1),
            whole("cached", cached, 0, LARGEST_INT32),
            whole("tokens", tokens, 0, LARGEST_INT32),
        )
        for slot, cached, tokens in rows
    ]
    kept = [chunk for chunk in checked if chunk[2]]
    if len(kept) > MAX_CHUNKS_A_MESSAGE:
        raise Error(f"chunks lists {len(kept):,} slots; the limit is {MAX_CHUNKS_A_MESSAGE}")
    for slot, following in itertools.pairwise(sorted(slot for slot, _, _ in kept)):
        if slot == following:
            raise Error(f"chunks lists slot {slot} twice")
    return kept


def _pack_chunks(chunks: Iterable[Chunk]) -> bytes:
    return b"".join(itertools.starmap(_CHUNK.pack, chunks))


def _encode(layer: int, packed_chunks: bytes, began_at: float) -> bytes:
    """Chunks that fill the message leave no room for the stamp."""
    signal = _HEAD.pack(len(packed_chunks) // _CHUNK.size, layer) + packed_chunks
    return (signal.ljust(_STAMP_AT, b"\0") + _STAMP.pack(_MARK, began_at))[:_MESSAGE_BYTES]


def _decode(message: bytes, kind: int) -> tuple[int, tuple[Chunk, ...]] | None:
    """The layer and the chunks, or None for what is no signal."""
    if kind != _MESSAGE_TYPE or len(message) != _MESSAGE_BYTES:
        return None
    count, layer = _HEAD.unpack_from(message)
    if not 0 <= count <= MAX_CHUNKS_A_MESSAGE or layer < 0:
        return None
    chunks = tuple(_CHUNK.iter_unpack(message[_HEAD.size : _HEAD.size + count * _CHUNK.size]))
    is_sound = all(
        0 <= slot < MAX_BATCH_SLOTS and cached >= 0 and tokens > 0 for slot, cached, tokens in chunks
    )
    return (layer, chunks) if is_sound else None


def _stamp_of(signal: bytes) -> float:
    """When its step began, if its producer says; else 0."""
    mark, began_at = _STAMP.unpack_from(signal, _STAMP_AT)
    return float(began_at) if mark == _MARK else 0.0
