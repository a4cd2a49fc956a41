"""What a worker knows of its device locks, what can happen to it, and what it can do.

A set of devices is a mask, with bit d for device d.
"""

from typing import ClassVar

import attrs
import msgspec

from fsmkv.machines.daemon import DEVICE_LOCK, LockState, LockTrigger
from fsmkv.machines.table import Table


@attrs.frozen
class Settings:
    slot: int


@attrs.define
class Core:
    settings: Settings
    id: int = 0
    state: LockState = LockState.RELEASED
    devices: int = 0
    deadline: float | None = None
    intact: int = 0  # the devices on which its own last turn ended well

    table: ClassVar[Table[LockState, LockTrigger]] = DEVICE_LOCK


class Event(msgspec.Struct, frozen=True, tag=True):
    pass


class Asked(Event, frozen=True):
    devices: int
    timeout: float | None


class Took(Event, frozen=True):
    from_others: int  # the devices whose last holder was someone else


class Blocked(Event, frozen=True):
    is_next: bool  # nobody is ahead in the queue, so only a holder is in the way


class Released(Event, frozen=True):
    pass


class GaveUp(Event, frozen=True):
    is_holding: bool  # as the words have it, which may be a step ahead of the state


class Revoked(Event, frozen=True):
    pass


class Effect(msgspec.Struct, frozen=True, tag=True):
    pass


class Take(Effect, frozen=True):
    """Try once, which answers with `Took`, `Blocked` or `Revoked`."""

    devices: int


class JoinQueue(Effect, frozen=True):
    devices: int


class LeaveQueue(Effect, frozen=True):
    pass


class Sleep(Effect, frozen=True):
    """Until another worker rings, or this long."""

    seconds: float


class GiveBack(Effect, frozen=True):
    """Whichever of these are held, and then ring for those who are next."""

    devices: int


class Grant(Effect, frozen=True):
    disturbed: int


class ReportTimeout(Effect, frozen=True):
    devices: int


class ReportEviction(Effect, frozen=True):
    pass
