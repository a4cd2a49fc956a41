"""One worker's hold on the locks of some devices, which it takes all together or not at all."""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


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
