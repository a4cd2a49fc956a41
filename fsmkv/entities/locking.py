"""The records, events and effects of a worker's lock core. Their field names and tags are in traces.

A set of devices is a mask, with bit d for device d.
"""

from typing import ClassVar

import attrs
import msgspec

from fsmkv.machines.daemon import DEVICE_LOCK, LockState, LockTrigger
from fsmkv.machines.table import Table


@attrs.frozen
class LockSettings:
    slot: int


@attrs.define
class LockCore:
    settings: LockSettings
    id: int = 0
    state: LockState = LockState.RELEASED
    devices: int = 0
    deadline: float | None = None
    intact: int = 0  # the devices on which its own last turn ended well

    table: ClassVar[Table[LockState, LockTrigger]] = DEVICE_LOCK


# Events


class LockEvent(msgspec.Struct, frozen=True, tag=True):
    pass


class Asked(LockEvent, frozen=True):
    devices: int
    timeout: float | None


class Took(LockEvent, frozen=True):
    from_others: int  # the devices whose last holder was someone else


class Blocked(LockEvent, frozen=True):
    is_next: bool  # nobody is ahead in the queue, so only a holder is in the way


class Released(LockEvent, frozen=True):
    pass


class GaveUp(LockEvent, frozen=True):
    is_holding: bool  # as the words have it, which may be a step ahead of the state


class SlotLost(LockEvent, frozen=True, tag="Revoked"):
    pass


# Effects


class LockEffect(msgspec.Struct, frozen=True, tag=True):
    pass


class Take(LockEffect, frozen=True):
    """Try once, which answers with `Took`, `Blocked` or `SlotLost`."""

    devices: int


class JoinQueue(LockEffect, frozen=True):
    devices: int


class LeaveQueue(LockEffect, frozen=True):
    pass


class Sleep(LockEffect, frozen=True):
    """Until it is woken, or for this long."""

    seconds: float


class GiveBack(LockEffect, frozen=True):
    """Whichever of these are held, and then wake those who are next."""

    devices: int


class ReportAcquired(LockEffect, frozen=True, tag="Grant"):
    disturbed: int  # the devices whose memory another may have changed


class ReportTimeout(LockEffect, frozen=True):
    devices: int


class ReportEviction(LockEffect, frozen=True):
    pass
