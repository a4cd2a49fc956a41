"""What the node's daemon knows, what can happen to it, and what it can do."""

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


class Refusal(IntEnum):
    """A response that is not a slot."""

    TABLE_FULL = -1
    UNKNOWN_REQUEST = -2
    BAD_DEVICE = -3
    BAD_TGID = -4


class Name(msgspec.Struct, frozen=True):
    """A tgid can be reused, and can stand for one process in each PID namespace. A ticket is unique."""

    tgid: int
    ticket: int = 0  # a plain worker, which knows only the documented offsets, has none


@attrs.frozen
class Settings:
    devices: tuple[int, ...]  # those with a pool
    patience: float = PATIENCE_SECONDS
    evict_after: float | None = None


@attrs.define
class Member:
    """A process that has a slot, or holds a lock without one."""

    id: int
    name: Name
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
class Core:
    settings: Settings
    mailbox: Mailbox = attrs.Factory(Mailbox)
    members: dict[int, Member] = attrs.Factory(dict)
    last_number: int = 0


class Event(msgspec.Struct, frozen=True, tag=True):
    pass


class MailboxSeen(Event, frozen=True):
    """The word has changed, to anything but a request."""

    word: int


class Requested(Event, frozen=True):
    """Through the mailbox, or with a ticket through the word beside it."""

    kind: int
    name: Name
    device: int


class SlotSeen(Event, frozen=True):
    """A slot's owner is not the one on record."""

    slot: int
    name: Name | None
    silent_for: float = 0.0  # if its clock is the daemon's
    is_asking: bool = False  # it has never beaten, and its request is still in the mailbox


class LocksSeen(Event, frozen=True):
    holders: tuple[int, ...]  # the tgids in the lock words that have been held for a heartbeat timeout
    at_gates: tuple[Name, ...]


class Silent(Event, frozen=True):
    member: int


class Beating(Event, frozen=True):
    member: int


class Exited(Event, frozen=True):
    member: int


class Unseen(Event, frozen=True):
    member: int
    is_beating: bool = False  # it has outlived the process that was taken for it


class Tick(Event, frozen=True):
    pass


class Effect(msgspec.Struct, frozen=True, tag=True):
    pass


class Follow(Effect, frozen=True):
    """Find the member's process, and report when it is gone."""

    member: int
    name: Name
    adopted_from: int | None = None


class Forget(Effect, frozen=True):
    member: int


class Assign(Effect, frozen=True):
    slot: int
    name: Name
    device: int


class Vacate(Effect, frozen=True):
    slot: int


class Answer(Effect, frozen=True):
    name: Name
    response: int


class VoidResponse(Effect, frozen=True):
    """Leave a refusal where a late reader would find another's slot."""


class ResetMailbox(Effect, frozen=True):
    word: int  # only if it is still this


class PassOver(Effect, frozen=True):
    """These slots, and no others, lose their place in the queue for now."""

    slots: tuple[int, ...]


class Unlock(Effect, frozen=True):
    name: Name
    has_namesake: bool  # a lock word with this tgid may be another member's, so free only the gates
