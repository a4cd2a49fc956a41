"""The sending side of a transfer: the offer, each of its readers, and what is known of a key not on offer.

Only a SERVING offer confirms, and only to a reader that has had the last grant. An offer that ends dismisses
its readers, and so confirms no more. Every ending passes through STOPPING, which waits for this engine's own
sends and never for a reader.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class OfferState(StrEnum):
    NEW = auto()
    WRITING = auto()  # until the last ready()
    OFFERED = auto()  # with no reader to renew the lease
    SERVING = auto()
    STOPPING = auto()
    ENDED = auto()


class OfferTrigger(StrEnum):
    OFFER = auto()
    READY = auto()
    WRITTEN = auto()
    ATTENDED = auto()  # it has a reader
    UNATTENDED = auto()
    CONFIRM = auto()
    SENT = auto()
    RELEASED = auto()  # every rank has confirmed
    READER_FAILED = auto()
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
    STOPPED = auto()


OS, OT = OfferState, OfferTrigger
OPEN = (OS.WRITING, OS.OFFERED, OS.SERVING)

OFFER = Table(
    "offer",
    OS.NEW,
    [
        (OT.OFFER, [OS.NEW], OS.WRITING),
        (OT.READY, OPEN, STAY),
        (OT.WRITTEN, [OS.WRITING], OS.OFFERED),
        (OT.ATTENDED, [OS.OFFERED], OS.SERVING),
        (OT.UNATTENDED, [OS.SERVING], OS.OFFERED),
        (OT.CONFIRM, [OS.SERVING], STAY),
        (OT.SENT, [*OPEN, OS.STOPPING], STAY),
        # The other side ends it.
        (OT.RELEASED, [OS.OFFERED, OS.SERVING], OS.STOPPING),
        (OT.READER_FAILED, OPEN, OS.STOPPING),
        (OT.GRACE_OUT, OPEN, OS.STOPPING),
        (OT.DECLINE, OPEN, OS.STOPPING),
        (OT.REJECT, OPEN, OS.STOPPING),
        (OT.LINK_LOST, OPEN, OS.STOPPING),
        # This side does.
        (OT.REFUSE, OPEN, OS.STOPPING),
        (OT.CANCEL, OPEN, OS.STOPPING),
        (OT.DEADLINE, OPEN, OS.STOPPING),
        (OT.LEASE_OUT, [OS.OFFERED, OS.SERVING], OS.STOPPING),
        (OT.SEND_FAILED, OPEN, OS.STOPPING),
        (OT.FENCE_FAILED, [OS.WRITING], OS.STOPPING),
        (OT.STOPPED, [OS.STOPPING], OS.ENDED),
        # Late and repeated events.
        (OT.READY, [OS.STOPPING], STAY),
        (OT.DECLINE, [OS.STOPPING], STAY),
        (OT.REFUSE, [OS.STOPPING], STAY),
        (OT.CANCEL, [OS.STOPPING], STAY),
    ],
)


class ReaderState(StrEnum):
    NEW = auto()
    WAITING = auto()  # for the key to be offered
    CONTENDING = auto()  # its rank's place is taken, perhaps by an attempt that is about to withdraw
    READING = auto()  # it has a grant, and more will be written
    FINISHING = auto()  # it has the last grant
    ENDED = auto()


class ReaderTrigger(StrEnum):
    WAIT = auto()
    CONTEND = auto()
    GRANT = auto()
    LAST_GRANT = auto()
    FOLLOW = auto()
    FETCH = auto()
    CONFIRM = auto()
    LEAVE = auto()  # it has withdrawn or retracted, or lost its link
    DISMISS = auto()  # this end tells it that it will not be served


RS, RT = ReaderState, ReaderTrigger
GRANTED = (RS.READING, RS.FINISHING)
_UNGRANTED = (RS.NEW, RS.WAITING, RS.CONTENDING)

READER = Table(
    "reader",
    RS.NEW,
    [
        (RT.WAIT, [RS.NEW], RS.WAITING),
        (RT.CONTEND, [RS.NEW, RS.WAITING], RS.CONTENDING),
        (RT.GRANT, [*_UNGRANTED, RS.READING], RS.READING),
        (RT.LAST_GRANT, [*_UNGRANTED, RS.READING], RS.FINISHING),
        (RT.FOLLOW, GRANTED, STAY),
        (RT.FETCH, GRANTED, STAY),
        (RT.CONFIRM, [RS.FINISHING], RS.ENDED),
        (RT.LEAVE, [RS.WAITING, RS.CONTENDING, *GRANTED], RS.ENDED),
        (RT.DISMISS, [RS.WAITING, RS.CONTENDING, *GRANTED], RS.ENDED),
        # What it said before it heard of its dismissal.
        (RT.FOLLOW, [RS.ENDED], STAY),
        (RT.FETCH, [RS.ENDED], STAY),
        (RT.CONFIRM, [RS.ENDED], STAY),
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


KS, KT = KeyState, KeyTrigger

KEY = Table(
    "key",
    KS.NEW,
    [
        (KT.WANT, [KS.NEW, KS.AWAITED], KS.AWAITED),
        (KT.UNATTENDED, [KS.AWAITED], KS.FORGOTTEN),
        (KT.DECLINE, [KS.NEW, KS.AWAITED, KS.DECLINED, KS.REMEMBERED], KS.DECLINED),
        (KT.REFUSE, [KS.NEW, KS.AWAITED, KS.REMEMBERED], KS.REMEMBERED),
        (KT.REFUSE, [KS.DECLINED], STAY),
        (KT.OFFER_FAILED, [KS.NEW], KS.REMEMBERED),
        (KT.OFFER, [KS.AWAITED, KS.DECLINED, KS.REMEMBERED], KS.FORGOTTEN),
        (KT.FORGET, [KS.DECLINED, KS.REMEMBERED], KS.FORGOTTEN),
    ],
)
