"""A batch of links to make or to end, with a result for each peer and one deadline."""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class RequestState(StrEnum):
    PENDING = auto()
    ENDED = auto()


class RequestTrigger(StrEnum):
    PEER_SETTLED = auto()
    LOOKED_UP = auto()
    ALL_SETTLED = auto()
    DEADLINE = auto()
    CANCEL = auto()


S, T = RequestState, RequestTrigger

LINK_REQUEST = Table(
    "link request",
    S.PENDING,
    [
        (T.PEER_SETTLED, [S.PENDING], STAY),
        (T.LOOKED_UP, [S.PENDING], STAY),
        (T.ALL_SETTLED, [S.PENDING], S.ENDED),
        (T.DEADLINE, [S.PENDING], S.ENDED),
        (T.CANCEL, [S.PENDING], S.ENDED),
    ],
)
