"""A worker, as the node's daemon sees it. Silence alone ends it only where eviction was asked for."""

from enum import StrEnum, auto

from fsmkv.machines.table import Table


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
