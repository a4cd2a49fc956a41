"""The receiving side of a transfer, from one source or from many.

Two rules shape the table. Success is reached only through CONFIRMING, which follows the copy. And no
row leads from COPYING to ENDED until the copy has stopped, so an outcome hands the blocks back.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class PullState(StrEnum):
    NEW = auto()
    EXPECTING = auto()  # for a push to name its source
    ASKING = auto()  # for the first offer
    MATCHED = auto()  # until more is offered or declared
    COPYING = auto()
    CONFIRMING = auto()  # that every offer outlasted the copy
    DRAINING = auto()  # failed, but a copy may still be writing
    ENDED = auto()


class PullTrigger(StrEnum):
    EXPECT = auto()
    ASK = auto()
    READY = auto()
    GRANT = auto()
    COPY = auto()
    PART_COPIED = auto()  # a job has ended, and another still runs
    COPIED = auto()
    COPY_FAILED = auto()
    CONFIRM = auto()
    PART_CONFIRMED = auto()  # by one source, and another has yet to
    CONFIRMED = auto()
    MISMATCH = auto()
    CANCEL = auto()
    DEADLINE = auto()
    OFFER_ENDED = auto()
    LINK_LOST = auto()


S, T = PullState, PullTrigger
_AT_REST = (S.ASKING, S.MATCHED, S.CONFIRMING)
_OVER = (S.DRAINING, S.ENDED)

PULL = Table(
    "pull",
    S.NEW,
    [
        (T.EXPECT, [S.NEW], S.EXPECTING),
        (T.ASK, [S.NEW, S.EXPECTING], S.ASKING),
        (T.ASK, [S.ASKING, S.MATCHED, S.COPYING], STAY),
        (T.GRANT, [S.ASKING], S.MATCHED),
        (T.GRANT, [S.MATCHED, S.COPYING], STAY),
        (T.READY, [S.EXPECTING, S.COPYING, *_AT_REST], STAY),
        (T.COPY, [S.MATCHED], S.COPYING),
        (T.COPY, [S.COPYING], STAY),
        (T.PART_COPIED, [S.COPYING, S.DRAINING], STAY),
        (T.COPIED, [S.COPYING], S.MATCHED),
        (T.CONFIRM, [S.MATCHED], S.CONFIRMING),
        (T.PART_CONFIRMED, [S.CONFIRMING], STAY),
        (T.CONFIRMED, [S.CONFIRMING], S.ENDED),
        # Failures with no copy running end at once.
        (T.MISMATCH, [S.ASKING, S.MATCHED], S.ENDED),
        (T.CANCEL, [S.EXPECTING, *_AT_REST], S.ENDED),
        (T.DEADLINE, [S.EXPECTING, *_AT_REST], S.ENDED),
        (T.OFFER_ENDED, _AT_REST, S.ENDED),
        (T.LINK_LOST, [S.NEW, *_AT_REST], S.ENDED),
        # Otherwise the copy is stopped first.
        (T.MISMATCH, [S.COPYING], S.DRAINING),
        (T.CANCEL, [S.COPYING], S.DRAINING),
        (T.DEADLINE, [S.COPYING], S.DRAINING),
        (T.OFFER_ENDED, [S.COPYING], S.DRAINING),
        (T.LINK_LOST, [S.COPYING], S.DRAINING),
        (T.COPY_FAILED, [S.COPYING], S.DRAINING),
        (T.COPIED, [S.DRAINING], S.ENDED),
        # Late and repeated events.
        (T.READY, [S.DRAINING], STAY),
        (T.CANCEL, [S.DRAINING], STAY),
        (T.GRANT, _OVER, STAY),
        (T.OFFER_ENDED, _OVER, STAY),
        (T.CONFIRMED, [S.ENDED], STAY),
        (T.LINK_LOST, [S.DRAINING], STAY),
    ],
)
