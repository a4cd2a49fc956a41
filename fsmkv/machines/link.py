"""The two ends of a link, and a caller's request to make or end a batch of links.

The ends differ only in how they come up; after that either may do anything. A graceful unlink is an exchange
of notices. Neither end starts a transfer after its own notice, so once the leaving end has the other's, it
knows of every transfer that it must wait for.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class LinkState(StrEnum):
    NEW = auto()
    DIALING = auto()
    RESTING = auto()  # between attempts
    GREETING = auto()  # connected, until the server admits the link
    LINKED = auto()
    LEAVING = auto()  # until the peer answers our notice
    NOTIFIED = auto()  # the peer is leaving, and will close the link
    DRAINING = auto()  # until the link's transfers end
    FAILING = auto()  # it can move no more bytes, and waits a moment for the peer to say why
    CLOSED = auto()


class LinkTrigger(StrEnum):
    DIAL = auto()
    REST = auto()
    DIAL_FAILED = auto()
    CONNECTED = auto()
    WELCOME = auto()
    ADMIT = auto()
    TURN_AWAY = auto()
    MESSAGE = auto()
    UNLINK = auto()
    NOTICE = auto()
    NO_ANSWER = auto()
    IDLE = auto()
    GOODBYE = auto()
    DATA_LOST = auto()  # its data connection has broken
    LOST = auto()  # its control connection has
    SILENCE = auto()
    VIOLATION = auto()
    FORCE = auto()


S, T = LinkState, LinkTrigger
UNCONNECTED = (S.DIALING, S.RESTING)
COMING_UP = (*UNCONNECTED, S.GREETING)
_WORKING = (S.LINKED, S.LEAVING, S.NOTIFIED, S.DRAINING)
UP = (*_WORKING, S.FAILING)

_EITHER_END: list[tuple[LinkTrigger, tuple[LinkState, ...], LinkState | str]] = [
    (T.MESSAGE, UP, STAY),
    (T.UNLINK, (S.LINKED,), S.LEAVING),
    (T.UNLINK, (S.NOTIFIED,), S.DRAINING),
    (T.UNLINK, (S.LEAVING, S.DRAINING, S.FAILING), STAY),
    (T.NOTICE, (S.LINKED,), S.NOTIFIED),
    (T.NOTICE, (S.LEAVING,), S.DRAINING),
    (T.NOTICE, (S.DRAINING, S.FAILING), STAY),
    (T.NO_ANSWER, (S.LEAVING,), S.DRAINING),
    (T.IDLE, (S.DRAINING,), S.CLOSED),
    (T.DATA_LOST, _WORKING, S.FAILING),
    (T.GOODBYE, UP, S.CLOSED),
    (T.LOST, UP, S.CLOSED),
    (T.SILENCE, _WORKING, S.CLOSED),
    (T.VIOLATION, UP, S.CLOSED),
    (T.FORCE, UP, S.CLOSED),
]

CLIENT_LINK = Table(
    "client link",
    S.NEW,
    [
        (T.DIAL, (S.NEW, S.RESTING), S.DIALING),
        (T.REST, (S.NEW,), S.RESTING),
        (T.DIAL_FAILED, (S.DIALING, S.GREETING), S.RESTING),
        (T.CONNECTED, (S.DIALING,), S.GREETING),
        (T.WELCOME, (S.GREETING,), S.LINKED),
        # An unlink that comes this early is announced as soon as the link is up.
        (T.UNLINK, COMING_UP, STAY),
        (T.TURN_AWAY, (S.DIALING, S.GREETING), S.CLOSED),
        (T.IDLE, COMING_UP, S.CLOSED),
        (T.FORCE, COMING_UP, S.CLOSED),
        (T.GOODBYE, (S.GREETING,), S.CLOSED),
        (T.VIOLATION, (S.GREETING,), S.CLOSED),
        *_EITHER_END,
        # Late events. A closed link has no record to say which end it was, so these rows serve both.
        # They serve too for a connection that was given up in its greeting.
        (T.DIAL_FAILED, (S.CLOSED,), STAY),
        (T.CONNECTED, (S.CLOSED,), STAY),
        (T.MESSAGE, (S.CLOSED,), STAY),
        (T.LOST, (S.CLOSED,), STAY),
    ],
)

SERVER_LINK = Table(
    "server link",
    S.NEW,
    [
        (T.ADMIT, (S.NEW,), S.LINKED),
        (T.TURN_AWAY, (S.NEW,), S.CLOSED),
        *_EITHER_END,
    ],
)


class LinkRequestState(StrEnum):
    PENDING = auto()
    ENDED = auto()


class LinkRequestTrigger(StrEnum):
    PEER_SETTLED = auto()
    LOOKED_UP = auto()
    ALL_SETTLED = auto()
    DEADLINE = auto()
    CANCEL = auto()


RS, RT = LinkRequestState, LinkRequestTrigger

LINK_REQUEST = Table(
    "link request",
    RS.PENDING,
    [
        (RT.PEER_SETTLED, [RS.PENDING], STAY),
        (RT.LOOKED_UP, [RS.PENDING], STAY),
        (RT.ALL_SETTLED, [RS.PENDING], RS.ENDED),
        (RT.DEADLINE, [RS.PENDING], RS.ENDED),
        (RT.CANCEL, [RS.PENDING], RS.ENDED),
    ],
)
