"""A server's place among those that take turns on a device: its registration, and its holds on the locks."""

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
    RefusalCode,
    WorkerName,
)
from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.node import offsets
from fsmkv.node.locks import LockDriver
from fsmkv.node.pools import Pool
from fsmkv.node.recording import start_recording
from fsmkv.node.segment import DaemonLostError, LockTimeoutError, Segment, checked_name
from fsmkv.trace.node import WORKER_KIND
from fsmkv.trace.record import MAX_TRACE_BYTES, Recorder
from fsmkv.transports import descriptors

_POLL_SECONDS = HEARTBEAT_SECONDS / 4
_RETRY_SECONDS = 10 * HEARTBEAT_SECONDS
# A plain worker that died unseen keeps its slot for the daemon's patience.
_ROOM_SECONDS = 2 * PATIENCE_SECONDS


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
        self._pid = os.getpid()
        self._thread_lock = threading.Lock()
        self._holder: int | None = None  # the thread that has that lock
        self._pools: dict[int, Pool] = {}
        self._segment = segment = Segment.attach(checked_name(name))
        try:
            own_name, self._slot = register(segment, self._pid, self.devices[0], timeout)
            self._driver = LockDriver(segment, own_name, self._slot)
        except BaseException:
            segment.close()
            raise
        self._recorder = None
        try:
            for device in self.devices:
                if not segment.words.load64(offsets.POOL_SIZES[device]):
                    raise Error(f"the daemon of {segment.name} has no pool on device {device}")
            self._recorder = start_recording(
                WORKER_KIND, self._driver.core, segment.name, record, record_limit
            )
        except BaseException:
            _close(self._driver, None)
            raise
        self._driver.observer = self._recorder.record if self._recorder else None
        # A finaliser must take no lock, and `threading.Thread.start` takes several.
        close_soon = partial(_thread.start_new_thread, _close, (self._driver, self._recorder))
        self._if_dropped = descriptors.if_dropped(self, f"fsmkv.node.Worker of {segment.name}", close_soon)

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
        device, *others = offsets.devices_in(self._own_mask(device))
        if others:
            raise Error(f"say which pool: this worker has the devices {list(self.devices)}")
        if device not in self._pools:
            self._pools[device] = Pool(self._segment, device, self._driver.handles[device])
        return self._pools[device]

    def lock(self, devices: int | Iterable[int] | None = None, *, timeout: float | None = None) -> "Hold":
        """For a `with` block, which waits for all of the devices at once: by default, all of the worker's.

        Their memory is this worker's until the block ends. Past `timeout` it raises `LockTimeoutError`.
        """
        return Hold(self, self._own_mask(devices), None if timeout is None else seconds("timeout", timeout))

    def check(self) -> None:
        """Raise `DaemonLostError` or `EvictedError` if taking a lock would."""
        self._require_open()
        self._driver.check(self._mask)

    def close(self) -> None:
        """Give up the slot, and any lock. It waits for another thread's `with` block to end.

        Views of a pool stay mapped until they are dropped, but its memory is the daemon's: do not touch it.
        """
        if os.getpid() != self._pid or not self._driver.begin_closing():
            return
        if self._holder != threading.get_ident():
            self._thread_lock.acquire()
        try:
            self._if_dropped.detach()
            _close(self._driver, self._recorder)
        finally:
            self._release_thread_lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fsmkv.node.Worker in slot {self._slot} of {self._segment.name}>"

    def _acquire(self, mask: int, timeout: float | None) -> int:
        self._require_open()
        thread = threading.get_ident()
        if self._holder == thread:
            raise Error(
                "this thread already holds a lock; ask for several devices at once, which cannot deadlock"
            )
        if not self._thread_lock.acquire(False):
            timeout = self._wait_for_other_threads(timeout)
        try:
            self._holder = thread
            self._require_open()
            return self._driver.acquire(mask, timeout)
        except BaseException:
            self._give_up()
            raise

    def _wait_for_other_threads(self, timeout: float | None) -> float | None:
        """Returns what is left of the timeout."""
        began_at = self._segment.now()
        if not self._thread_lock.acquire(timeout=-1 if timeout is None else timeout):
            raise LockTimeoutError("the lock did not come in time: another thread of this worker is ahead")
        return timeout and max(0.0, timeout - (self._segment.now() - began_at))

    def _release(self, *, ended_well: bool) -> None:
        if self._driver.is_closed or os.getpid() != self._pid:
            return
        if not ended_well:
            self._give_up()
            return
        try:
            self._driver.release()
        except BaseException:
            self._give_up()
            raise
        self._release_thread_lock()

    def _give_up(self) -> None:
        try:
            self._driver.give_up()
        finally:
            self._release_thread_lock()

    def _release_thread_lock(self) -> None:
        self._holder = None
        self._thread_lock.release()

    def _require_open(self) -> None:
        self._driver.require_open()
        if os.getpid() != self._pid:
            raise Error("the worker belongs to the process that this one was forked from")

    def _own_mask(self, devices: Any) -> int:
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


def _close(driver: LockDriver, recorder: Recorder | None) -> None:
    driver.close()
    if recorder:
        recorder.close()


def _mask_of(devices: Any) -> int:
    listed = as_list("devices", devices, MAX_DEVICES, "devices") if is_listing(devices) else [devices]
    if not (bits := {1 << whole("a device", device, 0, MAX_DEVICES - 1) for device in listed}):
        raise Error("devices must list at least one device")
    return sum(bits)


# Registration


def register(segment: Segment, tgid: int, device: int, timeout: float) -> tuple[WorkerName, int]:
    """Returns the worker's name and slot.

    The mailbox takes four stores from a worker, and none can be made conditional on its still being the
    worker's turn. So under fsmkv's daemon the whole request is one word, swapped in at once, and the answer
    is the worker's name in a slot: one that stops anywhere blocks nobody, and spoils nothing when it resumes.
    """
    deadline = segment.now() + timeout
    if not segment.is_ours:
        return WorkerName(tgid), register_through_mailbox(segment, tgid, device, deadline)
    while not segment.mark_alive(ticket := 1 + segment.increment(offsets.TICKETS) % offsets.MOST_TICKETS):
        pass
    name = WorkerName(tgid, ticket)
    return name, _register_with_ticket(segment, name, device, deadline)


def _register_with_ticket(segment: Segment, name: WorkerName, device: int, deadline: float) -> int:
    """A refusal may be stale by the time that it is read, so a full table is asked about again."""
    last_ask_at = segment.now() + _ROOM_SECONDS
    while True:
        is_last = segment.now() >= last_ask_at
        response = _ask(segment, name, device, deadline)
        if response >= 0:
            return response
        if response != RefusalCode.TABLE_FULL or is_last or _is_full_of_ours(segment):
            raise _refusal(segment, response, device)
        segment.words.wait(offsets.TICKETED_REQUEST, 0, _RETRY_SECONDS)
        if segment.now() + _RETRY_SECONDS >= deadline:
            raise _refusal(segment, response, device)
        segment.words.compare_and_swap64(offsets.TICKETED_REFUSAL, name.ticket << 32 | -response, 0)


def _ask(segment: Segment, name: WorkerName, device: int, deadline: float) -> int:
    """A slot, or a `RefusalCode`."""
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
        words.wait(offsets.TICKETED_REQUEST, offsets.signed(pending, 32), _RETRY_SECONDS)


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
    return sum(not offsets.unpack_name(owner).is_plain for owner in owners) == MAX_WORKERS


def _require_time(segment: Segment, deadline: float) -> None:
    if segment.now() >= deadline:
        raise DaemonLostError(f"the daemon of {segment.name} did not answer in time")


def _refusal(segment: Segment, response: int, device: int) -> Error:
    if response == RefusalCode.TABLE_FULL:
        return Error(f"{segment.name} already has {MAX_WORKERS} workers, which is the limit")
    return Error(f"the daemon of {segment.name} has no pool on device {device}")
