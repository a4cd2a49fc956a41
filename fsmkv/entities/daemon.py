"""The records, events and effects of the node daemon's core. Their field names and tags are in traces."""

from enum import IntEnum
from typing import ClassVar

import attrs
import msgspec

from fsmkv.machines.daemon import (
    LIVENESS,
    MAILBOX,
    LivenessState,
    LivenessTrigger,
    MailboxState,
    MailboxTrigger,
)
from fsmkv.machines.table import Table

MAX_DEVICES = 16
MAX_WORKERS = 60
HEARTBEAT_SECONDS = 0.001
SUSPICION_SECONDS = 0.020
PATIENCE_SECONDS = 1.0
REGISTER_WORKER = 1  # the only type of request
IDLE, PREPARING, REQUESTED, ANSWERED = range(4)  # the mailbox's word


class RefusalCode(IntEnum):
    """A response that is not a slot."""

    TABLE_FULL = -1
    UNKNOWN_REQUEST = -2
    BAD_DEVICE = -3
    BAD_TGID = -4


class WorkerName(msgspec.Struct, frozen=True):
    """A tgid can be reused, and can stand for one process in each PID namespace. A ticket is unique."""

    tgid: int
    ticket: int = 0  # a plain worker, which knows only the documented offsets, has none

    @property
    def is_plain(self) -> bool:
        return not self.ticket


@attrs.frozen
class DaemonSettings:
    devices: tuple[int, ...]  # those with a pool
    patience: float = PATIENCE_SECONDS
    evict_after: float | None = None


@attrs.define
class NodeMember:
    """A process that has a slot, or holds a lock without one."""

    id: int
    name: WorkerName
    slot: int | None
    silent_since: float
    state: LivenessState = LivenessState.NEW
    unseen: bool = False  # no process was found for it
    uninformed: bool = False  # it may never have learnt its slot, and gets the same one if it asks again

    table: ClassVar[Table[LivenessState, LivenessTrigger]] = LIVENESS


@attrs.define
class Mailbox:
    id: int = 0
    state: MailboxState = MailboxState.IDLE
    word: int = IDLE
    since: float = 0.0
    addressee: int | None = None  # the member whose slot is the response

    table: ClassVar[Table[MailboxState, MailboxTrigger]] = MAILBOX


@attrs.define
class DaemonCore:
    settings: DaemonSettings
    mailbox: Mailbox = attrs.Factory(Mailbox)
    members: dict[int, NodeMember] = attrs.Factory(dict)
    last_number: int = 0


# Events


class DaemonEvent(msgspec.Struct, frozen=True, tag=True):
    pass


class MailboxSeen(DaemonEvent, frozen=True):
    """The word has changed, to anything but a request."""

    word: int


class Requested(DaemonEvent, frozen=True):
    """Through the mailbox, or with a ticket through the word beside it."""

    kind: int
    name: WorkerName
    device: int


class SlotSeen(DaemonEvent, frozen=True):
    """A slot's owner is not the one on record."""

    slot: int
    name: WorkerName | None
    silent_for: float = 0.0  # if its clock is the daemon's
    is_asking: bool = False  # it has never beaten, and its request is still in the mailbox


class LocksSeen(DaemonEvent, frozen=True):
    holders: tuple[int, ...]  # the tgids in the lock words that have been held for a heartbeat timeout
    at_gates: tuple[WorkerName, ...]  # the names in the gates that are held


class Silent(DaemonEvent, frozen=True):
    member: int


class Beating(DaemonEvent, frozen=True):
    member: int


class Exited(DaemonEvent, frozen=True):
    member: int


class Unseen(DaemonEvent, frozen=True):
    member: int
    is_beating: bool = False  # it has outlived the process that was taken for it


class DaemonTick(DaemonEvent, frozen=True, tag="Tick"):
    pass


# Effects


class DaemonEffect(msgspec.Struct, frozen=True, tag=True):
    pass


class Track(DaemonEffect, frozen=True, tag="Follow"):
    """Find the member's process, and report when it is gone."""

    member: int
    name: WorkerName
    adopted_from: int | None = None


class Untrack(DaemonEffect, frozen=True, tag="Forget"):
    member: int


class Assign(DaemonEffect, frozen=True):
    slot: int
    name: WorkerName
    device: int


class Vacate(DaemonEffect, frozen=True):
    slot: int


class Respond(DaemonEffect, frozen=True, tag="Answer"):
    name: WorkerName
    response: int


class VoidResponse(DaemonEffect, frozen=True):
    """Leave a refusal where a late reader would find another's slot."""


class ResetMailbox(DaemonEffect, frozen=True):
    word: int  # only if it is still this


class PassOver(DaemonEffect, frozen=True):
    """These slots, and no others, lose their place in the queue for now."""

    slots: tuple[int, ...]


class Unlock(DaemonEffect, frozen=True):
    name: WorkerName
    has_namesake: bool  # a lock word with this tgid may be another member's, so free only the gates
