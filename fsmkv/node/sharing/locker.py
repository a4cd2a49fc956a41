"""A worker's driver: it carries out the effects of the device lock's machine, on the caller's thread."""

from collections.abc import Callable
from functools import lru_cache

from fsmkv.entities import locking as core
from fsmkv.entities.daemon import Name
from fsmkv.errors import Error
from fsmkv.handlers.sharing.locking import Turn, step
from fsmkv.node.sharing import offsets
from fsmkv.node.sharing.errors import EvictedError, LockTimeoutError
from fsmkv.node.sharing.locks import FairLocks, PlainLocks
from fsmkv.node.sharing.registration import require_daemon
from fsmkv.node.sharing.segment import Segment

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
            require_daemon(self._segment)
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
            require_daemon(self._segment)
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
