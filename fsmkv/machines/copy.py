"""A copy between two caches of one engine. With no peer to wait for, it needs no deadline."""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class CopyState(StrEnum):
    NEW = auto()
    WAITING = auto()  # for its caller's GPU event
    COPYING = auto()
    DRAINING = auto()  # cancelled, but the copy may still be writing
    ENDED = auto()


class CopyTrigger(StrEnum):
    WAIT = auto()
    COPY = auto()
    NOTHING_TO_COPY = auto()
    MISMATCH = auto()
    COPIED = auto()
    CANCEL = auto()
    FENCE_FAILED = auto()


S, T = CopyState, CopyTrigger

COPY = Table(
    "copy",
    S.NEW,
    [
        (T.WAIT, [S.NEW], S.WAITING),
        (T.COPY, [S.NEW, S.WAITING], S.COPYING),
        (T.NOTHING_TO_COPY, [S.NEW], S.ENDED),
        (T.MISMATCH, [S.NEW], S.ENDED),
        (T.COPIED, [S.COPYING, S.DRAINING], S.ENDED),
        (T.FENCE_FAILED, [S.WAITING], S.ENDED),
        (T.CANCEL, [S.WAITING], S.ENDED),
        (T.CANCEL, [S.COPYING], S.DRAINING),
        (T.CANCEL, [S.DRAINING], STAY),
    ],
)
