"""The device locks: the driver of a worker's lock core, and the procedures on the segment's words.

The documented lock word alone excludes. Around it, a worker with a ticket also holds the device's gate,
which names it exactly, as a tgid cannot. The queue only orders those that wait: each shows in its place a
number of arrival, above the devices that it wants.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache

from fsmkv.entities import locking
from fsmkv.entities.daemon import MAX_DEVICES, WorkerName
from fsmkv.errors import Error
from fsmkv.handlers.locking import LockContext, step
from fsmkv.node import offsets
from fsmkv.node.offsets import DEVICE_BITS, GATE_HELD, GATES, LOCK_HELD, LOCKS, LOW_HALF, PLACES
from fsmkv.node.segment import EvictedError, LockTimeoutError, Segment

_ARRIVAL_BITS = 64 - MAX_DEVICES

_devices_in = lru_cache(maxsize=256)(offsets.devices_in)


class _Phase(Enum):
    OPEN = auto()
    CLOSING = auto()  # waits fail, and a turn that has begun may still end
    CLOSED = auto()


class LockDriver:
    """Carries out the effects of a worker's lock core on the caller's thread, for one thread at a time."""

    def __init__(self, segment: Segment, name: WorkerName, slot: int) -> None:
        self.core = locking.LockCore(locking.LockSettings(slot))
        self.observer: Callable[[locking.LockEvent, LockContext], None] | None = None
        self.handles = [segment.words.load64(offset) for offset in offsets.POOL_HANDLES]
        self._phase = _Phase.OPEN
        self._segment, self._words = segment, segment.words
        self._doorbell = offsets.WORKER_DOORBELLS[slot]
        self._rings = self._disturbed = 0
        self._locks = (PlainLocks if name.is_plain else TicketedLocks)(segment, name, slot)
        self._heartbeat = segment.start_heartbeat(slot, self._locks.owner)
        self._on_effect: dict[type, Callable[..., locking.LockEvent | None]] = {
            locking.Take: self._take,
            locking.GiveBack: self._give_back,
            locking.JoinQueue: lambda effect: self._locks.join_queue(effect.devices),
            locking.LeaveQueue: lambda _: self._locks.leave_queue(),
            locking.Sleep: self._sleep,
            locking.ReportAcquired: self._report_acquired,
            locking.ReportTimeout: self._report_timeout,
            locking.ReportEviction: self._report_eviction,
        }

    def acquire(self, devices: int, timeout: float | None) -> int:
        """Returns the devices whose memory another may have changed. After an exception, call `give_up`."""
        self._run(locking.Asked(devices, timeout))
        return self._disturbed

    def release(self) -> None:
        self._run(locking.Released() if self._locks.has_slot() else locking.SlotLost())

    def give_up(self) -> None:
        self._run(locking.GaveUp(self._locks.is_holding()))

    def check(self, devices: int) -> None:
        if not self._locks.has_slot():
            self._report_eviction()
        self._locks.require_daemon()
        self._require_pools(_devices_in(devices))

    def require_open(self) -> None:
        if self._phase is not _Phase.OPEN:
            raise Error("the worker is closed")

    @property
    def is_closed(self) -> bool:
        return self._phase is _Phase.CLOSED

    def begin_closing(self) -> bool:
        """Any thread may call it, to end another's wait. False if closing had begun already."""
        if self._phase is not _Phase.OPEN:
            return False
        self._phase = _Phase.CLOSING
        return True

    def close(self) -> None:
        self._phase = _Phase.CLOSED
        self.give_up()
        self._heartbeat.stop()
        self._locks.close()

    def _run(self, event: locking.LockEvent | None) -> None:
        while event is not None:
            ctx = step(self.core, self._segment.now(), event)
            if self.observer:
                self.observer(event, ctx)
            event = None
            for effect in ctx.effects:
                event = self._on_effect[type(effect)](effect)

    def _take(self, effect: locking.Take) -> locking.LockEvent:
        self.require_open()
        if not self._locks.has_slot():
            return locking.SlotLost()
        self._locks.require_daemon()
        devices = _devices_in(effect.devices)
        self._require_pools(devices)
        self._rings = self._words.load32(self._doorbell)  # before looking, so that no ring is missed
        if not self._locks.is_next(effect.devices):
            return locking.Blocked(is_next=False)
        if (from_others := self._locks.take(devices)) is None:
            return locking.Blocked(is_next=True)
        if self._locks.has_slot():
            return locking.Took(from_others)
        self._locks.give_back(devices, untouched=True)
        return locking.SlotLost()

    def _give_back(self, effect: locking.GiveBack) -> None:
        self._locks.give_back(_devices_in(effect.devices))
        self._locks.wake_next()

    def _sleep(self, effect: locking.Sleep) -> None:
        self._words.wait(self._doorbell, self._rings, effect.seconds)

    def _require_pools(self, devices: list[int]) -> None:
        for device in devices:
            if self._words.load64(offsets.POOL_HANDLES[device]) != self.handles[device]:
                raise EvictedError(f"a restarted daemon has replaced the pool of device {device}")

    def _report_acquired(self, effect: locking.ReportAcquired) -> None:
        self._disturbed = effect.disturbed

    def _report_timeout(self, effect: locking.ReportTimeout) -> None:
        held = [
            f"process {word & offsets.LOW_HALF} holds device {device}"
            for device in _devices_in(effect.devices)
            if (word := self._words.load64(offsets.LOCKS[device])) > offsets.LOW_HALF
        ]
        raise LockTimeoutError(f"the lock did not come in time: {', '.join(held) or 'others were ahead'}")

    def _report_eviction(self, _: object = None) -> None:
        raise EvictedError(f"the daemon of {self._segment.name} has taken this worker's slot and locks")


class PlainLocks:
    """A plain worker's procedures, which are all that ours can use under another daemon.

    That daemon would never clear a dead worker's gate or place, so there is no queue.
    """

    def __init__(self, segment: Segment, name: WorkerName, slot: int) -> None:
        self._segment, self._words = segment, segment.words
        self._tgid = name.tgid
        self._owner_offset = offsets.OWNERS[slot]
        self.owner = self._words.load64(self._owner_offset)  # the slot's word, while it is this worker's
        self._mine: dict[int, int] = {}  # what each word that is being held was before

    def has_slot(self) -> bool:
        return self._words.load64(self._owner_offset) == self.owner

    def require_daemon(self) -> None:
        """Another daemon gives no sign of life."""

    def close(self) -> None:
        self._words.compare_and_swap32(self._owner_offset, self._tgid, 0)
        self._segment.close()

    def take(self, devices: list[int]) -> int | None:
        """All or none, so that no order of taking can deadlock. Returns those last held by another."""
        from_others = 0
        for device in devices:
            if (is_anothers := self._take_one(device)) is None:
                self.give_back(devices, untouched=True)
                return None
            from_others |= is_anothers << device
        return from_others

    def give_back(self, devices: list[int], *, untouched: bool = False) -> None:
        for device in devices:
            if device in self._mine:
                after = self._mine[device] if untouched else self._tgid
                self._words.compare_and_swap64(LOCKS[device], LOCK_HELD | self._tgid, after)
                del self._mine[device]

    def is_holding(self) -> bool:
        return bool(self._mine)

    def is_next(self, mask: int) -> bool:
        return True

    def join_queue(self, mask: int) -> None:
        pass

    def leave_queue(self) -> None:
        pass

    def wake_next(self) -> None:
        pass

    def _take_one(self, device: int) -> bool | None:
        before = self._words.load64(LOCKS[device])
        if before > LOW_HALF:
            return None
        self._mine[device] = before  # first, so that an exception cannot come between taking and knowing
        if self._words.compare_and_swap64(LOCKS[device], before, LOCK_HELD | self._tgid):
            return before != self._tgid
        del self._mine[device]
        return None


class TicketedLocks(PlainLocks):
    """The procedures under fsmkv's daemon, which add the gates and the queue."""

    def __init__(self, segment: Segment, name: WorkerName, slot: int) -> None:
        super().__init__(segment, name, slot)
        self.owner = self._name = offsets.pack_name(name)
        self._place = PLACES[slot]
        self._idle = self._waiting = offsets.idle_place(name)
        self._gates: dict[int, int] = {}  # what each gate that is being held was before

    def require_daemon(self) -> None:
        self._segment.require_daemon()

    def close(self) -> None:
        """The daemon frees the slot, once it sees that the ticket has gone."""
        self._segment.close()
        self._segment.ring(offsets.DOORBELL)

    def give_back(self, devices: list[int], *, untouched: bool = False) -> None:
        for device in devices:
            if device not in self._gates:
                continue
            if not untouched and self._words.load64(GATES[device]) != GATE_HELD | self._name:
                self._mine.pop(device, None)  # it was taken back, and the word may now be a namesake's
            super().give_back([device], untouched=untouched)
            after = self._gates[device] if untouched else self._name
            self._words.compare_and_swap64(GATES[device], GATE_HELD | self._name, after)
            del self._gates[device]

    def is_holding(self) -> bool:
        return bool(self._gates)

    def is_next(self, mask: int) -> bool:
        """One that is not in the queue comes after all that are."""
        for place in _queue(self._segment, mask).values():
            return place == self._waiting
        return True

    def join_queue(self, mask: int) -> None:
        arrival = self._segment.increment(offsets.ARRIVALS) % (1 << _ARRIVAL_BITS)
        self._waiting = arrival << MAX_DEVICES | mask
        self._words.compare_and_swap64(self._place, self._idle, self._waiting)

    def leave_queue(self) -> None:
        self._words.compare_and_swap64(self._place, self._waiting, self._idle)

    def wake_next(self) -> None:
        wake_next(self._segment)

    def _take_one(self, device: int) -> bool | None:
        before = self._words.load64(GATES[device])
        if before & GATE_HELD or self._words.load64(LOCKS[device]) > LOW_HALF:
            return None
        self._gates[device] = before
        if not self._words.compare_and_swap64(GATES[device], before, GATE_HELD | self._name):
            return None
        is_anothers = super()._take_one(device)
        return None if is_anothers is None else is_anothers or before != self._name


def wake_next(segment: Segment) -> None:
    """Wake each waiting worker that has nobody ahead of it for any of its devices."""
    wanted_earlier = 0
    for slot, place in _queue(segment, DEVICE_BITS).items():
        if not place & wanted_earlier:
            segment.ring(offsets.WORKER_DOORBELLS[slot])
        wanted_earlier |= place & DEVICE_BITS


def take_back(segment: Segment, name: WorkerName, *, leave_words: bool) -> None:
    """Free a lost worker's locks. The gate goes last, so that a restarted daemon can finish this."""
    words, packed, tgid = segment.words, offsets.pack_name(name), name.tgid & LOW_HALF
    gates = segment.select(GATES, GATE_HELD)
    locks = segment.held_locks()
    for device in sorted(gates.keys() | locks.keys()):
        has_gate = gates.get(device) == GATE_HELD | packed
        has_word = device in locks and locks[device] & LOW_HALF == tgid and (has_gate or name.is_plain)
        if has_word and not leave_words:
            words.compare_and_swap64(LOCKS[device], locks[device], tgid)
        if has_gate:
            words.compare_and_swap64(GATES[device], GATE_HELD | packed, packed)
    wake_next(segment)


def _queue(segment: Segment, mask: int) -> dict[int, int]:
    """The place of each slot that waits for any of these devices, earliest first, and without the stalled."""
    if places := segment.select(PLACES, mask):
        stalled = segment.words.load64(offsets.STALLED_SLOTS)
        return {
            slot: places[slot] for slot in sorted(places, key=places.__getitem__) if not stalled >> slot & 1
        }
    return places
