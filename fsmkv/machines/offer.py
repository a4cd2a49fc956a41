"""The sending side of a transfer, and what is known of a key before and after it is offered.

Only SERVING can confirm a read, so an ended offer refuses confirmation. Every ending passes
through STOPPING, which waits for this engine's own sends and never for a reader.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class OfferState(StrEnum):
    NEW = auto()
    AWAITED = auto()  # readers came before the offer
    DECLINED = auto()  # a decline came before the offer
    WRITING = auto()  # until the last ready()
    OFFERED = auto()  # with no reader to renew the lease
    SERVING = auto()
    STOPPING = auto()
    REMEMBERED = auto()  # failed or refused, so that a late reader fails at once
    FORGOTTEN = auto()


class OfferTrigger(StrEnum):
    OFFER = auto()
    READY = auto()
    WRITTEN = auto()
    WANT = auto()
    FOLLOW = auto()
    FETCH = auto()
    CONFIRM = auto()
    READER_LEFT = auto()
    UNATTENDED = auto()
    RELEASED = auto()
    READER_FAILED = auto()
    LINK_LOST = auto()
    DECLINE = auto()
    REFUSE = auto()
    CANCEL = auto()
    DEADLINE = auto()
    LEASE_OUT = auto()
    GRACE_OUT = auto()  # a reader failed before it had a grant, and has not asked again
    SENT = auto()
    SUCCEEDED = auto()
    WANTED_AGAIN = auto()
    FAILED = auto()
    FORGET = auto()


S, T = OfferState, OfferTrigger
_UNOFFERED = (S.NEW, S.AWAITED, S.DECLINED, S.REMEMBERED)
OPEN = (S.WRITING, S.OFFERED, S.SERVING)

OFFER = Table(
    "offer",
    S.NEW,
    [
        (T.OFFER, _UNOFFERED, S.WRITING),
        (T.READY, OPEN, STAY),
        (T.WRITTEN, [S.WRITING], S.OFFERED),
        # Readers come and go.
        (T.WANT, [S.NEW], S.AWAITED),
        (T.WANT, [S.OFFERED], S.SERVING),
        (T.WANT, [S.AWAITED, S.DECLINED, S.WRITING, S.SERVING, S.STOPPING, S.REMEMBERED], STAY),
        (T.FOLLOW, [S.WRITING, S.SERVING], STAY),
        (T.FETCH, [S.WRITING, S.SERVING], STAY),
        (T.SENT, [*OPEN, S.STOPPING], STAY),
        (T.CONFIRM, [S.SERVING], STAY),
        (T.READER_LEFT, [S.AWAITED, S.WRITING, S.SERVING, S.STOPPING], STAY),
        (T.UNATTENDED, [S.AWAITED], S.FORGOTTEN),
        (T.UNATTENDED, [S.SERVING], S.OFFERED),
        # Endings.
        (T.RELEASED, [S.OFFERED, S.SERVING], S.STOPPING),
        (T.READER_FAILED, [S.WRITING, S.SERVING], S.STOPPING),
        (T.LINK_LOST, OPEN, S.STOPPING),
        (T.DECLINE, OPEN, S.STOPPING),
        (T.REFUSE, OPEN, S.STOPPING),
        (T.CANCEL, OPEN, S.STOPPING),
        (T.DEADLINE, OPEN, S.STOPPING),
        (T.LEASE_OUT, [S.OFFERED, S.SERVING], S.STOPPING),
        (T.GRACE_OUT, OPEN, S.STOPPING),
        (T.SUCCEEDED, [S.STOPPING], S.FORGOTTEN),
        (T.WANTED_AGAIN, [S.STOPPING], S.AWAITED),
        (T.FAILED, [S.STOPPING], S.REMEMBERED),
        # Either side may back out early.
        (T.DECLINE, _UNOFFERED, S.DECLINED),
        (T.REFUSE, [S.NEW, S.AWAITED, S.REMEMBERED], S.REMEMBERED),
        (T.REFUSE, [S.DECLINED], STAY),
        (T.FORGET, [S.DECLINED, S.REMEMBERED], S.FORGOTTEN),
        # Late and repeated events.
        (T.READY, [S.STOPPING], STAY),
        (T.CANCEL, [S.STOPPING], STAY),
        (T.DECLINE, [S.STOPPING], STAY),
        (T.REFUSE, [S.STOPPING], STAY),
        (T.FOLLOW, [S.FORGOTTEN], STAY),
        (T.FETCH, [S.FORGOTTEN], STAY),
        (T.CONFIRM, [S.FORGOTTEN], STAY),
        (T.READER_LEFT, [S.FORGOTTEN], STAY),
    ],
)
