"""The node's request mailbox, as its daemon sees it. The states are the word's values, 0 to 3.

The daemon samples the word, so it may miss a worker's steps, and a worker that was too slow may store into
it at any time. That is why nearly every state can follow every other.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class MailboxState(StrEnum):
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


S, T = MailboxState, MailboxTrigger

MAILBOX = Table(
    "mailbox",
    S.IDLE,
    [
        (T.CLAIM, [S.IDLE, S.ANSWERED], S.PREPARING),
        (T.SUBMIT, [S.IDLE, S.PREPARING, S.ANSWERED], S.REQUESTED),
        (T.ANSWER, [S.REQUESTED], S.ANSWERED),
        (T.REFUSE, [S.REQUESTED], S.ANSWERED),
        (T.TAKE, [S.ANSWERED], S.IDLE),
        (T.WITHDRAW, [S.PREPARING], S.IDLE),
        (T.INHERIT, [S.IDLE, S.PREPARING], S.ANSWERED),
        (T.ABANDON, [S.ANSWERED], S.IDLE),
        (T.EXPIRE, [S.PREPARING, S.ANSWERED], S.IDLE),
    ],
)


# A worker, as the node's daemon sees it. Silence alone ends it only where eviction was asked for.


class LivenessState(StrEnum):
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


S, T = LivenessState, LivenessTrigger

LIVENESS = Table(
    "liveness",
    S.NEW,
    [
        (T.REGISTER, [S.NEW], S.ALIVE),
        (T.ADOPT, [S.NEW], S.ALIVE),
        (T.INTRUDE, [S.NEW], S.SUSPECT),
        (T.SILENCE, [S.ALIVE], S.SUSPECT),
        (T.BEAT, [S.SUSPECT, S.STALLED], S.ALIVE),
        (T.STALL, [S.SUSPECT], S.STALLED),
        (T.EXIT, [S.ALIVE, S.SUSPECT, S.STALLED], S.ENDED),
        (T.LEAVE, [S.ALIVE, S.SUSPECT, S.STALLED], S.ENDED),
        (T.VANISH, [S.ALIVE, S.SUSPECT], S.ENDED),
        (T.EVICT, [S.SUSPECT, S.STALLED], S.ENDED),
    ],
)


# One worker's hold on the locks of some devices, which it takes all together or not at all.


class LockState(StrEnum):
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


S, T = LockState, LockTrigger

DEVICE_LOCK = Table(
    "device lock",
    S.RELEASED,
    [
        (T.ASK, [S.RELEASED], S.TAKING),
        (T.TAKE, [S.TAKING, S.QUEUED], S.HELD),
        (T.BLOCK, [S.TAKING, S.QUEUED], S.QUEUED),
        (T.TIMEOUT, [S.TAKING, S.QUEUED], S.RELEASED),
        (T.RELEASE, [S.HELD], S.RELEASED),
        (T.GIVE_UP, [S.TAKING, S.QUEUED, S.HELD], S.RELEASED),
        (T.GIVE_UP, [S.RELEASED, S.REVOKED], STAY),
        (T.REVOKE, [S.TAKING, S.QUEUED, S.HELD], S.REVOKED),
        (T.ASK, [S.REVOKED], STAY),
    ],
)
