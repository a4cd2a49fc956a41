"""The sending side of a transfer: the offer, its turns and readers, and what is known of a key not on offer.

An open offer is on the board, where pulls find it and commit without the core, which hears of that
afterwards. So an offer that ends early is CLOSING until the board has dropped it, and a commit that came
first still counts. Every ending passes through STOPPING, which waits for this engine's own sends and never
for a reader.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class OfferState(StrEnum):
    NEW = auto()
    WRITING = auto()  # until the last ready()
    OFFERED = auto()  # with no reader to renew the lease
    SERVING = auto()
    CLOSING = auto()
    STOPPING = auto()
    ENDED = auto()


class OfferTrigger(StrEnum):
    OFFER = auto()
    READY = auto()
    WRITTEN = auto()
    ATTENDED = auto()  # it has a reader
    UNATTENDED = auto()
    COMMIT = auto()
    SENT = auto()
    RELEASED = auto()  # every turn is complete
    READER_FAILED = auto()  # and no turn is left
    GRACE_OUT = auto()  # a reader failed before it had a grant, and has not asked again
    DECLINE = auto()
    REJECT = auto()  # a destination cannot take the push
    LINK_LOST = auto()
    REFUSE = auto()
    CANCEL = auto()
    DEADLINE = auto()
    LEASE_OUT = auto()
    SEND_FAILED = auto()
    FENCE_FAILED = auto()
    UNPUBLISHED = auto()
    STOPPED = auto()


OS, OT = OfferState, OfferTrigger
OPEN = (OS.WRITING, OS.OFFERED, OS.SERVING)
_ENDING = (OS.CLOSING, OS.STOPPING)

OFFER = Table(
    "offer",
    OS.NEW,
    [
        (OT.OFFER, [OS.NEW], OS.WRITING),
        (OT.READY, OPEN, STAY),
        (OT.WRITTEN, [OS.WRITING], OS.OFFERED),
        (OT.ATTENDED, [OS.OFFERED], OS.SERVING),
        (OT.UNATTENDED, [OS.SERVING], OS.OFFERED),
        (OT.COMMIT, [OS.OFFERED, OS.SERVING, OS.CLOSING], STAY),
        (OT.SENT, [*OPEN, *_ENDING], STAY),
        # The other side ends it.
        (OT.RELEASED, [OS.OFFERED, OS.SERVING], OS.STOPPING),
        (OT.READER_FAILED, OPEN, OS.CLOSING),
        (OT.GRACE_OUT, OPEN, OS.CLOSING),
        (OT.DECLINE, OPEN, OS.CLOSING),
        (OT.REJECT, OPEN, OS.CLOSING),
        (OT.LINK_LOST, OPEN, OS.CLOSING),
        # This side does.
        (OT.REFUSE, OPEN, OS.CLOSING),
        (OT.CANCEL, OPEN, OS.CLOSING),
        (OT.DEADLINE, OPEN, OS.CLOSING),
        (OT.LEASE_OUT, [OS.OFFERED, OS.SERVING], OS.CLOSING),
        (OT.SEND_FAILED, OPEN, OS.CLOSING),
        (OT.FENCE_FAILED, [OS.WRITING], OS.CLOSING),
        (OT.UNPUBLISHED, [OS.CLOSING], OS.STOPPING),
        (OT.STOPPED, [OS.STOPPING], OS.ENDED),
        # Late and repeated events.
        (OT.READY, _ENDING, STAY),
        (OT.DECLINE, _ENDING, STAY),
        (OT.REFUSE, _ENDING, STAY),
        (OT.CANCEL, _ENDING, STAY),
    ],
)


class TurnState(StrEnum):
    VACANT = auto()
    TAKEN = auto()  # by a server, of which not every rank has committed
    COMPLETE = auto()
    FAILED = auto()
    ENDED = auto()


class TurnTrigger(StrEnum):
    TAKE = auto()
    VACATE = auto()  # its ranks have left without reading
    GIVE_BACK = auto()
    COMPLETE = auto()
    FAIL = auto()
    OFFER_ENDED = auto()


TS, TT = TurnState, TurnTrigger

TURN = Table(
    "turn",
    TS.VACANT,
    [
        (TT.TAKE, [TS.VACANT], TS.TAKEN),
        (TT.VACATE, [TS.TAKEN], TS.VACANT),
        (TT.GIVE_BACK, [TS.TAKEN], TS.VACANT),
        (TT.FAIL, [TS.VACANT, TS.TAKEN], TS.FAILED),
        (TT.COMPLETE, [TS.TAKEN], TS.COMPLETE),
        (TT.COMPLETE, [TS.FAILED], TS.COMPLETE),  # Its last commit reached the board before the failure did.
        (TT.OFFER_ENDED, [TS.VACANT, TS.TAKEN, TS.COMPLETE, TS.FAILED], TS.ENDED),
    ],
)


class ReaderState(StrEnum):
    NEW = auto()
    WAITING = auto()  # for the key to be offered
    CONTENDING = auto()  # for a place in one of the offer's turns
    READING = auto()
    ENDED = auto()


class ReaderTrigger(StrEnum):
    WAIT = auto()
    CONTEND = auto()
    GRANT = auto()
    FETCH = auto()
    COMMIT = auto()
    LEAVE = auto()  # it has failed, given its turn back or retracted, or lost its link
    DISMISS = auto()  # this end tells it that it will not be served


RS, RT = ReaderState, ReaderTrigger
_PRESENT = (RS.WAITING, RS.CONTENDING, RS.READING)

READER = Table(
    "reader",
    RS.NEW,
    [
        (RT.WAIT, [RS.NEW], RS.WAITING),
        (RT.CONTEND, [RS.NEW, RS.WAITING], RS.CONTENDING),
        (RT.GRANT, [RS.NEW, RS.CONTENDING], RS.READING),
        (RT.FETCH, [RS.READING], STAY),
        (RT.COMMIT, [RS.READING], RS.ENDED),
        (RT.LEAVE, _PRESENT, RS.ENDED),
        (RT.DISMISS, _PRESENT, RS.ENDED),
        # What it said before it heard of its dismissal.
        (RT.FETCH, [RS.ENDED], STAY),
        (RT.COMMIT, [RS.ENDED], STAY),
        (RT.LEAVE, [RS.ENDED], STAY),
    ],
)


class KeyState(StrEnum):
    NEW = auto()
    AWAITED = auto()  # readers came before the offer
    DECLINED = auto()  # a decline came before the offer
    REMEMBERED = auto()  # failed or refused, so that a late reader fails at once
    FORGOTTEN = auto()


class KeyTrigger(StrEnum):
    WANT = auto()
    UNATTENDED = auto()
    DECLINE = auto()
    REFUSE = auto()
    OFFER_FAILED = auto()
    OFFER = auto()  # which takes over its readers, or its decline
    FORGET = auto()
    OUTLIVED = auto()  # its declines have lapsed, and others still wait


KS, KT = KeyState, KeyTrigger

KEY = Table(
    "key",
    KS.NEW,
    [
        (KT.WANT, [KS.NEW, KS.AWAITED], KS.AWAITED),
        (KT.WANT, [KS.DECLINED], STAY),  # The offer may prove to have a turn for this reader too.
        (KT.UNATTENDED, [KS.AWAITED], KS.FORGOTTEN),
        (KT.DECLINE, [KS.NEW, KS.AWAITED, KS.DECLINED, KS.REMEMBERED], KS.DECLINED),
        (KT.REFUSE, [KS.NEW, KS.AWAITED, KS.REMEMBERED], KS.REMEMBERED),
        (KT.REFUSE, [KS.DECLINED], STAY),
        (KT.OFFER_FAILED, [KS.NEW], KS.REMEMBERED),
        (KT.OFFER, [KS.AWAITED, KS.DECLINED, KS.REMEMBERED], KS.FORGOTTEN),
        (KT.FORGET, [KS.DECLINED, KS.REMEMBERED], KS.FORGOTTEN),
        (KT.OUTLIVED, [KS.DECLINED], KS.AWAITED),
    ],
)
