"""A server's place among those that take turns on a device."""

import _thread
import os
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from fsmkv.entities.checks import seconds
from fsmkv.entities.daemon import (
    ANSWERED,
    HEARTBEAT_SECONDS,
    IDLE,
    MAX_DEVICES,
    MAX_WORKERS,
    PATIENCE_SECONDS,
    PREPARING,
    REGISTER_WORKER,
    REQUESTED,
    Name,
    Refusal,
)
from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.node import offsets
from fsmkv.node.locks import Locker
from fsmkv.node.pools import Pool
from fsmkv.node.recording import start_recording
from fsmkv.node.segment import DaemonLostError, LockTimeoutError, Segment, checked_name
from fsmkv.trace.node import WORKER_KIND
from fsmkv.trace.record import MAX_TRACE_BYTES, Recorder
from fsmkv.transports import descriptors

# A worker's two ways to a slot.
#
# The mailbox takes four stores from a worker, and none can be made conditional on its still being the
# worker's turn. So under fsmkv's daemon the whole request is one word, swapped in at once, and the answer is
# the worker's name in a slot: a worker that stops anywhere blocks nobody, and spoils nothing when it resumes.


_POLL_SECONDS = HEARTBEAT_SECONDS / 4
_NAP_SECONDS = 10 * HEARTBEAT_SECONDS
# A plain worker that died unseen keeps its slot for the daemon's patience.
_ROOM_SECONDS = 2 * PATIENCE_SECONDS


def register(segment: Segment, tgid: int, device: int, timeout: float) -> tuple[Name, int]:
    deadline = segment.now() + timeout
    if not segment.is_extended:
        return Name(tgid), register_through_mailbox(segment, tgid, device, deadline)
    while not segment.announce(ticket := 1 + segment.draw(offsets.TICKETS) % offsets.MOST_TICKETS):
        pass
    name = Name(tgid, ticket)
    return name, _with_a_ticket(segment, name, device, deadline)


def _with_a_ticket(segment: Segment, name: Name, device: int, deadline: float) -> int:
    """A refusal may be stale by the time that it is read, so a full table is asked about again."""
    last_ask_at = segment.now() + _ROOM_SECONDS
    while True:
        is_last = segment.now() >= last_ask_at
        response = _ask(segment, name, device, deadline)
        if response >= 0:
            return response
        if response != Refusal.TABLE_FULL or is_last or _is_full_of_ours(segment):
            raise _refusal(segment, response, device)
        segment.words.wait(offsets.TICKETED_REQUEST, 0, _NAP_SECONDS)
        if segment.now() + _NAP_SECONDS >= deadline:
            raise _refusal(segment, response, device)
        segment.words.compare_and_swap64(offsets.TICKETED_REFUSAL, name.ticket << 32 | -response, 0)


def _ask(segment: Segment, name: Name, device: int, deadline: float) -> int:
    """A slot, or a `Refusal`."""
    words, request = segment.words, offsets.pack_request(name, device)
    while True:
        pending = words.load64(offsets.TICKETED_REQUEST)  # first, since the daemon clears it last
        for slot, owner in segment.owners().items():
            if owner == offsets.pack_name(name):
                return slot
        ticket, reason = divmod(words.load64(offsets.TICKETED_REFUSAL), 1 << 32)
        if ticket == name.ticket:
            return -reason
        segment.require_daemon()
        _require_time(segment, deadline)
        if not pending and words.compare_and_swap64(offsets.TICKETED_REQUEST, 0, pending := request):
            segment.ring(offsets.DOORBELL)
        words.wait(offsets.TICKETED_REQUEST, offsets.signed(pending, 32), _NAP_SECONDS)


def register_through_mailbox(segment: Segment, tgid: int, device: int, deadline: float) -> int:
    words = segment.words
    while not words.compare_and_swap64(offsets.MAILBOX, IDLE, PREPARING):
        _require_time(segment, deadline)
        words.wait(offsets.MAILBOX, words.load32(offsets.MAILBOX), _POLL_SECONDS)
    try:
        words.store32(offsets.REQUEST_TYPE, REGISTER_WORKER)
        words.store32(offsets.REQUEST_TGID, tgid)
        words.store64(offsets.REQUEST_DEVICE, device)
        words.store64(offsets.MAILBOX, REQUESTED)
        while (state := words.load64(offsets.MAILBOX)) != ANSWERED:
            _require_time(segment, deadline)
            words.wait(offsets.MAILBOX, offsets.signed(state, 32), _POLL_SECONDS)
        response = offsets.signed(words.load64(offsets.RESPONSE), 64)
    finally:
        words.store64(offsets.MAILBOX, IDLE)
    if not 0 <= response < MAX_WORKERS or words.load32(offsets.OWNERS[response]) != tgid:
        raise Error(f"the daemon of {segment.name} refused the registration, with the response {response}")
    return response


def _is_full_of_ours(segment: Segment) -> bool:
    owners = segment.owners().values()
    return sum(bool(offsets.unpack_name(owner).ticket) for owner in owners) == MAX_WORKERS


def _require_time(segment: Segment, deadline: float) -> None:
    if segment.now() >= deadline:
        raise DaemonLostError(f"the daemon of {segment.name} did not answer in time")


def _refusal(segment: Segment, response: int, device: int) -> Error:
    if response == Refusal.TABLE_FULL:
        return Error(f"{segment.name} already has {MAX_WORKERS} workers, which is the limit")
    return Error(f"the daemon of {segment.name} has no pool on device {device}")


class Worker:
    """Registers with the node's daemon for one device or several, and beats until it is closed.

    The devices' memory is the daemon's, and this worker's only while it holds their lock. It is thread-safe:
    its threads take turns like any other workers.
    """

    def __init__(
        self,
        devices: int | Iterable[int] = 0,
        *,
        name: str | None = None,
        timeout: float = 10.0,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
    ) -> None:
        self._mask = _mask_of(devices)
        timeout = seconds("timeout", timeout)
        self._process = os.getpid()
        self._one_thread = threading.Lock()
        self._thread: int | None = None  # the one that has it
        self._is_closed = False
        self._pools: dict[int, Pool] = {}
        self._segment = segment = Segment.attach(checked_name(name))
        try:
            own_name, self._slot = register(segment, self._process, self.devices[0], timeout)
            self._locker = Locker(segment, own_name, self._slot)
        except BaseException:
            segment.close()
            raise
        self._recorder = None
        try:
            for device in self.devices:
                if not segment.words.load64(offsets.POOL_SIZES[device]):
                    raise Error(f"the daemon of {segment.name} has no pool on device {device}")
            self._recorder = start_recording(
                WORKER_KIND, self._locker.core, segment.name, record, record_limit
            )
        except BaseException:
            _leave(self._locker, None)
            raise
        self._locker.observer = self._recorder.record if self._recorder else None
        # A finaliser calls it, so it must take no lock.
        leave_soon = partial(_thread.start_new_thread, _leave, (self._locker, self._recorder))
        self._if_dropped = descriptors.if_dropped(self, f"fsmkv.node.Worker of {segment.name}", leave_soon)

    @property
    def devices(self) -> tuple[int, ...]:
        """Those that it registered for, in the daemon's numbering."""
        return tuple(offsets.devices_in(self._mask))

    @property
    def slot(self) -> int:
        """Its index in the segment's table of heartbeats."""
        return self._slot

    def pool(self, device: int | None = None) -> Pool:
        """Map a device's memory. A worker of one device need not say which.

        Mapping needs no lock, but the memory is the daemon's: touch it only while holding one.
        """
        self.check()
        device, *others = offsets.devices_in(self._among_ours(device))
        if others:
            raise Error(f"say which pool: this worker has the devices {list(self.devices)}")
        if device not in self._pools:
            self._pools[device] = Pool(self._segment, device, self._locker.handles[device])
        return self._pools[device]

    def lock(self, devices: int | Iterable[int] | None = None, *, timeout: float | None = None) -> "Hold":
        """For a `with` block, which waits for all of the devices at once: by default, all of the worker's.

        Their memory is this worker's until the block ends. Past `timeout` it raises `LockTimeoutError`.
        """
        return Hold(self, self._among_ours(devices), None if timeout is None else seconds("timeout", timeout))

    def check(self) -> None:
        """Raise `DaemonLostError` or `EvictedError` if taking a lock would."""
        self._require_open()
        self._locker.check(self._mask)

    def close(self) -> None:
        """Give up the slot, and any lock. It waits for another thread's `with` block to end.

        Views of a pool stay mapped until they are dropped, but its memory is the daemon's: do not touch it.
        """
        locker = self._locker
        if locker.is_closing or os.getpid() != self._process:
            return
        locker.is_closing = True
        if self._thread != threading.get_ident():
            self._one_thread.acquire()
        try:
            self._is_closed = True
            self._if_dropped.detach()
            _leave(locker, self._recorder)
        finally:
            self._let_threads_in()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fsmkv.node.Worker in slot {self._slot} of {self._segment.name}>"

    def _acquire(self, mask: int, timeout: float | None) -> int:
        self._require_open()
        thread = threading.get_ident()
        if self._thread == thread:
            raise Error(
                "this thread already holds a lock; ask for several devices at once, which cannot deadlock"
            )
        if not self._one_thread.acquire(False):
            timeout = self._wait_for_other_threads(timeout)
        try:
            self._thread = thread
            self._require_open()
            return self._locker.acquire(mask, timeout)
        except BaseException:
            self._give_up()
            raise

    def _wait_for_other_threads(self, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        began_at = self._segment.now()
        if not self._one_thread.acquire(timeout=-1 if timeout is None else timeout):
            raise LockTimeoutError("the lock did not come in time: another thread of this worker is ahead")
        return timeout and max(0.0, timeout - (self._segment.now() - began_at))

    def _release(self, *, ended_well: bool) -> None:
        if self._is_closed or os.getpid() != self._process:
            return
        if not ended_well:
            self._give_up()
            return
        try:
            self._locker.release()
        except BaseException:
            self._give_up()
            raise
        self._let_threads_in()

    def _give_up(self) -> None:
        try:
            self._locker.give_up()
        finally:
            self._let_threads_in()

    def _let_threads_in(self) -> None:
        self._thread = None
        self._one_thread.release()

    def _require_open(self) -> None:
        if self._locker.is_closing:
            raise Error("the worker is closed")
        if os.getpid() != self._process:
            raise Error("the worker belongs to the process that this one was forked from")

    def _among_ours(self, devices: Any) -> int:
        mask = self._mask if devices is None else _mask_of(devices)
        if mask & ~self._mask:
            raise Error(f"this worker has the devices {list(self.devices)}, not {offsets.devices_in(mask)}")
        return mask


class Hold:
    """Made by `Worker.lock`. The devices' memory is this worker's alone until its `with` block ends."""

    __slots__ = ("_disturbed", "_mask", "_timeout", "_worker")

    def __init__(self, worker: Worker, mask: int, timeout: float | None) -> None:
        self._worker, self._mask, self._timeout = worker, mask, timeout
        self._disturbed = mask

    @property
    def disturbed(self) -> tuple[int, ...]:
        """The devices to restore: another has held them since this worker's last turn that ended well."""
        return tuple(offsets.devices_in(self._disturbed))

    def __enter__(self) -> Self:
        self._disturbed = self._worker._acquire(self._mask, self._timeout)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._worker._release(ended_well=kind is None)


def _leave(locker: Locker, recorder: Recorder | None) -> None:
    locker.close()
    if recorder:
        recorder.close()


def _mask_of(devices: Any) -> int:
    listed = as_list("devices", devices, MAX_DEVICES, "devices") if is_listing(devices) else [devices]
    if not (bits := {1 << whole("a device", device, 0, MAX_DEVICES - 1) for device in listed}):
        raise Error("devices must list at least one device")
    return sum(bits)
