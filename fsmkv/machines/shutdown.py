"""How an engine closes: what is open may finish for as long as the caller allows, and is then cancelled."""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class ShutdownState(StrEnum):
    RUNNING = auto()
    DRAINING = auto()  # it takes no new work
    DRAINED = auto()
    STOPPING = auto()  # everything is cancelled, but a job may still run
    STOPPED = auto()


class ShutdownTrigger(StrEnum):
    DRAIN = auto()
    STOP = auto()
    IDLE = auto()  # no operation is open, and no message waits for a link


S, T = ShutdownState, ShutdownTrigger
SHUT_DOWN = (S.STOPPING, S.STOPPED)

SHUTDOWN = Table(
    "shutdown",
    S.RUNNING,
    [
        (T.DRAIN, [S.RUNNING], S.DRAINING),
        (T.IDLE, [S.DRAINING], S.DRAINED),
        (T.STOP, [S.RUNNING, S.DRAINING, S.DRAINED], S.STOPPING),
        (T.IDLE, [S.STOPPING], S.STOPPED),
        # Several threads may close one engine.
        (T.DRAIN, [S.DRAINING, S.DRAINED, *SHUT_DOWN], STAY),
        (T.STOP, SHUT_DOWN, STAY),
    ],
)
