"""One request that waits for prefill to write its layers. Every way out but WRITTEN cancels its transfer."""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class SignalState(StrEnum):
    NEW = auto()
    WAITING = auto()
    STREAMING = auto()  # some layers of a step are written
    PAUSED = auto()  # between two chunks
    ENDED = auto()


class SignalTrigger(StrEnum):
    FOLLOW = auto()
    LAYER = auto()
    CHUNK = auto()  # the last layer of a chunk that is not the last
    WRITTEN = auto()
    STALE = auto()  # its step or its slot has come to mean something else
    MISFIT = auto()  # a signal that cannot be this request's
    PRODUCER_LOST = auto()
    SILENCE = auto()
    DROP = auto()  # its transfer has ended, or the relay is closing


S, T = SignalState, SignalTrigger

OPEN = (S.WAITING, S.STREAMING, S.PAUSED)

LAYER_SIGNAL = Table(
    "layer signal",
    S.NEW,
    [
        (T.FOLLOW, [S.NEW], S.WAITING),
        (T.LAYER, OPEN, S.STREAMING),
        (T.CHUNK, OPEN, S.PAUSED),
        (T.WRITTEN, OPEN, S.ENDED),
        (T.STALE, OPEN, S.ENDED),
        (T.MISFIT, OPEN, S.ENDED),
        (T.PRODUCER_LOST, OPEN, S.ENDED),
        (T.SILENCE, OPEN, S.ENDED),
        (T.DROP, OPEN, S.ENDED),
        (T.DROP, [S.ENDED], STAY),
    ],
)
