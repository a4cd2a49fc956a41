"""A server's place among those that take turns on a device."""

import _thread
import os
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from fsmkv.entities.checks import seconds
from fsmkv.entities.daemon import MAX_DEVICES
from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.node.recording import start_recording
from fsmkv.node.sharing import offsets, registration
from fsmkv.node.sharing.errors import LockTimeoutError
from fsmkv.node.sharing.locker import Locker
from fsmkv.node.sharing.pools import Pool
from fsmkv.node.sharing.segment import Segment, checked_name
from fsmkv.trace.node_kinds import WORKER_KIND
from fsmkv.trace.record import MAX_TRACE_BYTES, Recorder
from fsmkv.transports import descriptors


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
            own_name, self._slot = registration.register(segment, self._process, self.devices[0], timeout)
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
