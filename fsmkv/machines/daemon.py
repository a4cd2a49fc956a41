"""The node daemon's machines: its mailbox, a worker's liveness, and a worker's hold on the device locks."""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class MailboxState(StrEnum):
    """The request mailbox, as the daemon sees it. The states are the word's values, 0 to 3.

    The daemon samples the word, so it may miss a worker's steps, and a worker that was too slow may store
    into it at any time. That is why nearly every state can follow every other.
    """

    IDLE = auto()
    PREPARING = auto()  # a worker is writing its request. The word does not say which
    REQUESTED = auto()
    ANSWERED = auto()


class MailboxTrigger(StrEnum):
    CLAIM = auto()
    SUBMIT = auto()
    ANSWER = auto()
    REFUSE = auto()
    TAKE = auto()
    WITHDRAW = auto()
    INHERIT = auto()  # the answer is an earlier daemon's
    ABANDON = auto()  # the worker that it answers is gone
    EXPIRE = auto()


MS, MT = MailboxState, MailboxTrigger

MAILBOX = Table(
    "mailbox",
    MS.IDLE,
    [
        (MT.CLAIM, [MS.IDLE, MS.ANSWERED], MS.PREPARING),
        (MT.SUBMIT, [MS.IDLE, MS.PREPARING, MS.ANSWERED], MS.REQUESTED),
        (MT.ANSWER, [MS.REQUESTED], MS.ANSWERED),
        (MT.REFUSE, [MS.REQUESTED], MS.ANSWERED),
        (MT.TAKE, [MS.ANSWERED], MS.IDLE),
        (MT.WITHDRAW, [MS.PREPARING], MS.IDLE),
        (MT.INHERIT, [MS.IDLE, MS.PREPARING], MS.ANSWERED),
        (MT.ABANDON, [MS.ANSWERED], MS.IDLE),
        (MT.EXPIRE, [MS.PREPARING, MS.ANSWERED], MS.IDLE),
    ],
)


class LivenessState(StrEnum):
    """A worker, as the daemon sees it. Silence alone ends it only where eviction was asked for."""

    NEW = auto()
    ALIVE = auto()
    SUSPECT = auto()  # silent past the heartbeat timeout: the daemon keeps asking whether it still exists
    STALLED = auto()  # silent past the daemon's patience: the lock's queue passes over it
    ENDED = auto()


class LivenessTrigger(StrEnum):
    REGISTER = auto()
    ADOPT = auto()  # found in a slot, as after a restart
    INTRUDE = auto()  # found holding a lock, with no slot and so no heartbeat
    SILENCE = auto()
    BEAT = auto()
    STALL = auto()
    EXIT = auto()
    LEAVE = auto()  # it cleared its own slot, or an intruder let go
    VANISH = auto()  # long silent, and its process is nowhere that the daemon can look
    EVICT = auto()


WS, WT = LivenessState, LivenessTrigger

LIVENESS = Table(
    "liveness",
    WS.NEW,
    [
        (WT.REGISTER, [WS.NEW], WS.ALIVE),
        (WT.ADOPT, [WS.NEW], WS.ALIVE),
        (WT.INTRUDE, [WS.NEW], WS.SUSPECT),
        (WT.SILENCE, [WS.ALIVE], WS.SUSPECT),
        (WT.BEAT, [WS.SUSPECT, WS.STALLED], WS.ALIVE),
        (WT.STALL, [WS.SUSPECT], WS.STALLED),
        (WT.EXIT, [WS.ALIVE, WS.SUSPECT, WS.STALLED], WS.ENDED),
        (WT.LEAVE, [WS.ALIVE, WS.SUSPECT, WS.STALLED], WS.ENDED),
        (WT.VANISH, [WS.ALIVE, WS.SUSPECT], WS.ENDED),
        (WT.EVICT, [WS.SUSPECT, WS.STALLED], WS.ENDED),
    ],
)


class LockState(StrEnum):
    """One worker's hold on the locks of some devices, which it takes all together or not at all."""

    RELEASED = auto()
    TAKING = auto()
    QUEUED = auto()
    HELD = auto()
    REVOKED = auto()  # the daemon took the worker's slot


class LockTrigger(StrEnum):
    ASK = auto()
    TAKE = auto()
    BLOCK = auto()
    TIMEOUT = auto()
    RELEASE = auto()
    GIVE_UP = auto()  # the daemon is lost, or an exception came at any point
    REVOKE = auto()


LS, LT = LockState, LockTrigger

DEVICE_LOCK = Table(
    "device lock",
    LS.RELEASED,
    [
        (LT.ASK, [LS.RELEASED], LS.TAKING),
        (LT.TAKE, [LS.TAKING, LS.QUEUED], LS.HELD),
        (LT.BLOCK, [LS.TAKING, LS.QUEUED], LS.QUEUED),
        (LT.TIMEOUT, [LS.TAKING, LS.QUEUED], LS.RELEASED),
        (LT.RELEASE, [LS.HELD], LS.RELEASED),
        (LT.GIVE_UP, [LS.TAKING, LS.QUEUED, LS.HELD], LS.RELEASED),
        (LT.GIVE_UP, [LS.RELEASED, LS.REVOKED], STAY),
        (LT.REVOKE, [LS.TAKING, LS.QUEUED, LS.HELD], LS.REVOKED),
        (LT.ASK, [LS.REVOKED], STAY),
    ],
)
