"""The words of the device locks.

The documented lock word alone excludes. Around it, a worker with a ticket also holds the device's gate,
which names it exactly, as a tgid cannot. The queue only orders those that wait: each shows in its place a
number of arrival, above the devices that it wants.
"""

from collections.abc import Callable
from functools import lru_cache

from fsmkv.entities import locking as core
from fsmkv.entities.daemon import MAX_DEVICES, Name
from fsmkv.errors import Error
from fsmkv.handlers.locking import Turn, step
from fsmkv.node import offsets
from fsmkv.node.offsets import DEVICE_BITS, GATE_HELD, GATES, LOCK_HELD, LOCKS, LOW_HALF, PLACES
from fsmkv.node.segment import EvictedError, LockTimeoutError, Segment

_ARRIVAL_BITS = 64 - MAX_DEVICES


class PlainLocks:
    """All that can be done under another daemon, which would never clear a dead worker's gate or place."""

    def __init__(self, segment: Segment, name: Name) -> None:
        self._segment, self._words = segment, segment.words
        self._tgid = name.tgid
        self._mine: dict[int, int] = {}  # what each word that is being held was before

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

    def join(self, mask: int) -> None:
        pass

    def leave(self) -> None:
        pass

    def ring(self) -> None:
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


class FairLocks(PlainLocks):
    def __init__(self, segment: Segment, name: Name, slot: int) -> None:
        super().__init__(segment, name)
        self._name = offsets.pack_name(name)
        self._place = PLACES[slot]
        self._idle = self._waiting = offsets.idle_place(name)
        self._gates: dict[int, int] = {}  # what each gate that is being held was before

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

    def join(self, mask: int) -> None:
        arrival = self._segment.draw(offsets.ARRIVALS) % (1 << _ARRIVAL_BITS)
        self._waiting = arrival << MAX_DEVICES | mask
        self._words.compare_and_swap64(self._place, self._idle, self._waiting)

    def leave(self) -> None:
        self._words.compare_and_swap64(self._place, self._waiting, self._idle)

    def ring(self) -> None:
        ring_the_next(self._segment)

    def _take_one(self, device: int) -> bool | None:
        before = self._words.load64(GATES[device])
        if before & GATE_HELD or self._words.load64(LOCKS[device]) > LOW_HALF:
            return None
        self._gates[device] = before
        if not self._words.compare_and_swap64(GATES[device], before, GATE_HELD | self._name):
            return None
        is_anothers = super()._take_one(device)
        return None if is_anothers is None else is_anothers or before != self._name


def ring_the_next(segment: Segment) -> None:
    wanted_earlier = 0
    for slot, place in _queue(segment, DEVICE_BITS).items():
        if not place & wanted_earlier:
            segment.ring(offsets.BELLS[slot])
        wanted_earlier |= place & DEVICE_BITS


def take_back(segment: Segment, name: Name, *, leave_words: bool) -> None:
    """For the daemon. The gate goes last, so that its successor can finish this."""
    words, packed, tgid = segment.words, offsets.pack_name(name), name.tgid & LOW_HALF
    gates = segment.select(GATES, GATE_HELD)
    locks = segment.held_locks()
    for device in sorted(gates.keys() | locks.keys()):
        has_gate = gates.get(device) == GATE_HELD | packed
        has_word = device in locks and locks[device] & LOW_HALF == tgid and (has_gate or not name.ticket)
        if has_word and not leave_words:
            words.compare_and_swap64(LOCKS[device], locks[device], tgid)
        if has_gate:
            words.compare_and_swap64(GATES[device], GATE_HELD | packed, packed)
    ring_the_next(segment)


def _queue(segment: Segment, mask: int) -> dict[int, int]:
    """The place of each slot that waits for any of these devices, earliest first, and without the stalled."""
    if places := segment.select(PLACES, mask):
        stalled = segment.words.load64(offsets.STALLED_SLOTS)
        return {
            slot: places[slot] for slot in sorted(places, key=places.__getitem__) if not stalled >> slot & 1
        }
    return places


# A worker's driver: it carries out the effects of the device lock's machine, on the caller's thread.


_devices_in = lru_cache(maxsize=256)(offsets.devices_in)


class Locker:
    """For one thread at a time."""

    def __init__(self, segment: Segment, name: Name, slot: int) -> None:
        self.core = core.Core(core.Settings(slot))
        self.observer: Callable[[core.Event, Turn], None] | None = None
        self.is_closing = False
        self.handles = [segment.words.load64(offset) for offset in offsets.POOL_HANDLES]
        self._segment, self._words = segment, segment.words
        self._name = name
        self._owner_offset = offsets.OWNERS[slot]
        self._owner = offsets.pack_name(name) if name.ticket else self._words.load64(self._owner_offset)
        self._bell = offsets.BELLS[slot]
        self._rings = self._disturbed = 0
        self._locks = FairLocks(segment, name, slot) if name.ticket else PlainLocks(segment, name)
        self._heart = segment.start_heart(slot, self._owner)
        self._performers: dict[type, Callable[..., core.Event | None]] = {
            core.Take: self._take,
            core.Grant: self._grant,
            core.GiveBack: self._give_back,
            core.JoinQueue: lambda effect: self._locks.join(effect.devices),
            core.LeaveQueue: lambda _: self._locks.leave(),
            core.Sleep: self._sleep,
            core.ReportTimeout: self._report_timeout,
            core.ReportEviction: self._report_eviction,
        }

    def acquire(self, devices: int, timeout: float | None) -> int:
        """Returns the devices whose memory another may have changed. After an exception, call `give_up`."""
        self._run(core.Asked(devices, timeout))
        return self._disturbed

    def release(self) -> None:
        self._run(core.Released() if self._has_slot() else core.Revoked())

    def give_up(self) -> None:
        self._run(core.GaveUp(self._locks.is_holding()))

    def check(self, devices: int) -> None:
        if not self._has_slot():
            self._report_eviction()
        if self._name.ticket:
            self._segment.require_daemon()
        self._require_pools(_devices_in(devices))

    def close(self) -> None:
        self.give_up()
        self._heart.stop()
        if not self._name.ticket:
            self._words.compare_and_swap32(self._owner_offset, self._name.tgid, 0)
        self._segment.close()
        if self._name.ticket:
            self._segment.ring(offsets.DOORBELL)

    def _run(self, event: core.Event | None) -> None:
        while event is not None:
            turn = step(self.core, self._segment.now(), event)
            if self.observer:
                self.observer(event, turn)
            event = None
            for effect in turn.effects:
                event = self._performers[type(effect)](effect)

    def _take(self, effect: core.Take) -> core.Event:
        if self.is_closing:
            raise Error("the worker is closed")
        if not self._has_slot():
            return core.Revoked()
        if self._name.ticket:
            self._segment.require_daemon()
        devices = _devices_in(effect.devices)
        self._require_pools(devices)
        self._rings = self._words.load32(self._bell)  # before looking, so that no ring is missed
        if not self._locks.is_next(effect.devices):
            return core.Blocked(is_next=False)
        if (from_others := self._locks.take(devices)) is None:
            return core.Blocked(is_next=True)
        if self._has_slot():
            return core.Took(from_others)
        self._locks.give_back(devices, untouched=True)
        return core.Revoked()

    def _grant(self, effect: core.Grant) -> None:
        self._disturbed = effect.disturbed

    def _give_back(self, effect: core.GiveBack) -> None:
        self._locks.give_back(_devices_in(effect.devices))
        self._locks.ring()

    def _sleep(self, effect: core.Sleep) -> None:
        self._words.wait(self._bell, self._rings, effect.seconds)

    def _has_slot(self) -> bool:
        return self._words.load64(self._owner_offset) == self._owner

    def _require_pools(self, devices: list[int]) -> None:
        for device in devices:
            if self._words.load64(offsets.POOL_HANDLES[device]) != self.handles[device]:
                raise EvictedError(f"a restarted daemon has replaced the pool of device {device}")

    def _report_timeout(self, effect: core.ReportTimeout) -> None:
        held = [
            f"process {word & offsets.LOW_HALF} holds device {device}"
            for device in _devices_in(effect.devices)
            if (word := self._words.load64(offsets.LOCKS[device])) > offsets.LOW_HALF
        ]
        raise LockTimeoutError(f"the lock did not come in time: {', '.join(held) or 'others were ahead'}")

    def _report_eviction(self, _: object = None) -> None:
        raise EvictedError(f"the daemon of {self._segment.name} has taken this worker's slot and locks")
