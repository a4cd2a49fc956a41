"""Both ends of the per-query System V queue, which follows chunked prefill."""

import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from fsmkv.entities.checks import flag, seconds
from fsmkv.entities.signals import MAX_BATCH_SLOTS, SlotFollowed
from fsmkv.errors import Error
from fsmkv.layout.layout import Layout
from fsmkv.layout.numbers import whole
from fsmkv.native import Outlet
from fsmkv.node.signals import messages
from fsmkv.node.signals.access import LARGEST_INT32, PRIVATE, checked_mode, require_own
from fsmkv.node.signals.producer import Producer
from fsmkv.node.signals.relay import Relay, Transfer
from fsmkv.trace.record import MAX_TRACE_BYTES

_LARGEST_RANK = 255  # ftok keeps eight bits of its number
_RECEIVE_BYTES = 1 << 16  # a longer message than the buffer would block the queue for good


class LayerQueue:
    """Names one rank's queue, whose System V key is `key`. It opens nothing, and can be pickled.

    The queue is the kernel's, and lasts until `unlink`.
    """

    def __init__(
        self, rank: int = 0, device: int = 0, *, path: str | os.PathLike[str] = "/opt/", mode: int = PRIVATE
    ) -> None:
        """Only some versions of FastDeploy count the `device`. Another `path` sets a deployment apart."""
        number = (
            1024 + 1000 * whole("device", device, 0, _LARGEST_RANK) + whole("rank", rank, 0, _LARGEST_RANK)
        )
        if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
            raise Error(f"path must be a file or a folder that exists, not {path!r:.200}")
        self.key: int = _sysv_ipc().ftok(os.fsdecode(path), number, silence_warning=True)
        self._name = f"{self.key & 0xFFFFFFFF:#010x}"  # as ipcs shows it
        self._mode = checked_mode(mode)

    def producer(self) -> "QueueProducer":
        """Prefill's end. It makes the queue if there is none."""
        return QueueProducer(Outlet(queue=self._open().id))

    def relay(
        self,
        layout: Layout,
        *,
        timeout: float = 60.0,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
    ) -> "QueueRelay":
        """The sender's end, for caches of this layout."""
        from fsmkv.node.signals.queue_source import QueueSource  # it needs the extra

        return QueueRelay(
            lambda: QueueSource(self._name, self._open()), layout, timeout, record, record_limit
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

    def __init__(self, outlet: Outlet) -> None:
        super().__init__(outlet)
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
        self._open_outlet()
        checked = messages.checked_chunks(chunks)
        self._note_slots()
        self._packed, self._slots = messages.pack_chunks(checked), [slot for slot, _, _ in checked]
        self._began_at = time.monotonic()

    def _note_slots(self) -> None:
        self._last_named.update(dict.fromkeys(self._slots, self._issued))

    def _signal_for(self, layer: int) -> bytes:
        if self._packed is None:
            raise Error("begin_step() must come before layer_done()")
        return messages.encode(layer, self._packed, self._began_at)


class QueueRelay(Relay):
    """Made by `LayerQueue.relay`. Thread-safe. It cancels a transfer whose signals cannot be trusted."""

    def follow(
        self, operation: Transfer, slot: int, *, since: float, end: int, last: bool = True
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


def _sysv_ipc() -> Any:
    try:
        import sysv_ipc
    except ImportError:
        raise Error("LayerQueue needs sysv_ipc. In a clone: pip install '.[sysv]'") from None
    return sysv_ipc
