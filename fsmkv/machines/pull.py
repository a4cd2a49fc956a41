"""The receiving side of a transfer: the pull, each of its sources, and a push that waits to be expected.

Two rules shape the pull's table. Success is reached only through CONFIRMING, which follows the copy. And no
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
    COPIED = auto()  # no job runs any longer
    CONFIRM = auto()
    CONFIRMED = auto()  # by the last of its sources
    COPY_FAILED = auto()
    FENCE_FAILED = auto()
    MISMATCH = auto()
    CANCEL = auto()
    WITHDRAW = auto()
    DEADLINE = auto()
    OFFER_ENDED = auto()
    LINK_LOST = auto()


PS, PT = PullState, PullTrigger
_AT_REST = (PS.ASKING, PS.MATCHED, PS.CONFIRMING)

PULL = Table(
    "pull",
    PS.NEW,
    [
        (PT.EXPECT, [PS.NEW], PS.EXPECTING),
        (PT.ASK, [PS.NEW, PS.EXPECTING], PS.ASKING),
        (PT.ASK, [PS.ASKING, PS.MATCHED, PS.COPYING], STAY),
        (PT.GRANT, [PS.ASKING], PS.MATCHED),
        (PT.GRANT, [PS.MATCHED, PS.COPYING], STAY),
        (PT.READY, [PS.EXPECTING, PS.COPYING, *_AT_REST], STAY),
        (PT.COPY, [PS.MATCHED], PS.COPYING),
        (PT.COPY, [PS.COPYING], STAY),
        (PT.COPIED, [PS.COPYING], PS.MATCHED),
        (PT.CONFIRM, [PS.MATCHED], PS.CONFIRMING),
        (PT.CONFIRMED, [PS.CONFIRMING], PS.ENDED),
        # Failures with no copy running end at once.
        (PT.FENCE_FAILED, [PS.EXPECTING, PS.ASKING, PS.MATCHED], PS.ENDED),
        (PT.MISMATCH, [PS.ASKING, PS.MATCHED], PS.ENDED),
        (PT.CANCEL, [PS.EXPECTING, *_AT_REST], PS.ENDED),
        (PT.WITHDRAW, [PS.EXPECTING, PS.ASKING, PS.MATCHED], PS.ENDED),
        (PT.DEADLINE, [PS.EXPECTING, *_AT_REST], PS.ENDED),
        (PT.OFFER_ENDED, _AT_REST, PS.ENDED),
        (PT.LINK_LOST, [PS.NEW, *_AT_REST], PS.ENDED),
        # Otherwise the copy is stopped first.
        (PT.COPY_FAILED, [PS.COPYING], PS.DRAINING),
        (PT.FENCE_FAILED, [PS.COPYING], PS.DRAINING),
        (PT.MISMATCH, [PS.COPYING], PS.DRAINING),
        (PT.CANCEL, [PS.COPYING], PS.DRAINING),
        (PT.WITHDRAW, [PS.COPYING], PS.DRAINING),
        (PT.DEADLINE, [PS.COPYING], PS.DRAINING),
        (PT.OFFER_ENDED, [PS.COPYING], PS.DRAINING),
        (PT.LINK_LOST, [PS.COPYING], PS.DRAINING),
        (PT.COPIED, [PS.DRAINING], PS.ENDED),
        # Late and repeated events.
        (PT.READY, [PS.DRAINING], STAY),
        (PT.CANCEL, [PS.DRAINING], STAY),
        (PT.WITHDRAW, [PS.CONFIRMING, PS.DRAINING], STAY),  # It may have used the offer up.
        (PT.LINK_LOST, [PS.DRAINING], STAY),
        (PT.GRANT, [PS.DRAINING, PS.ENDED], STAY),
        (PT.OFFER_ENDED, [PS.DRAINING, PS.ENDED], STAY),
        (PT.CONFIRMED, [PS.ENDED], STAY),
    ],
)


class SourceState(StrEnum):
    NEW = auto()
    LINKING = auto()  # its Want waits for the link to come up
    ASKING = auto()  # for a grant
    RETRACTED = auto()  # its link is failing, and it will ask again on another
    GRANTED = auto()  # until either side declares more
    COPYING = auto()
    COPIED = auto()  # all that is wanted of it so far
    CONFIRMING = auto()
    STOPPING = auto()  # the pull has failed, but a job still reads from here
    ENDED = auto()


class SourceTrigger(StrEnum):
    AWAIT_LINK = auto()
    ASK = auto()
    RETRACT = auto()
    MOVE = auto()  # to another link
    GRANT = auto()  # the first
    COPY = auto()
    JOBS_ENDED = auto()
    NOTHING_LEFT = auto()
    MORE_WANTED = auto()  # the range has grown, or it was chosen for heads that no other source holds
    CONFIRM = auto()
    CONFIRMED = auto()
    PULL_FAILED = auto()


SS, ST = SourceState, SourceTrigger

PULL_SOURCE = Table(
    "pull source",
    SS.NEW,
    [
        (ST.AWAIT_LINK, [SS.NEW], SS.LINKING),
        (ST.ASK, [SS.NEW, SS.LINKING], SS.ASKING),
        # Until it is granted, it can outlive its link.
        (ST.RETRACT, [SS.ASKING], SS.RETRACTED),
        (ST.MOVE, [SS.ASKING, SS.RETRACTED], SS.NEW),
        (ST.GRANT, [SS.ASKING], SS.GRANTED),
        (ST.COPY, [SS.GRANTED], SS.COPYING),
        (ST.COPY, [SS.COPYING], STAY),
        (ST.JOBS_ENDED, [SS.COPYING], SS.GRANTED),
        (ST.NOTHING_LEFT, [SS.GRANTED], SS.COPIED),
        (ST.MORE_WANTED, [SS.COPIED], SS.GRANTED),
        (ST.CONFIRM, [SS.COPIED], SS.CONFIRMING),
        (ST.CONFIRMED, [SS.CONFIRMING], SS.ENDED),
        (
            ST.PULL_FAILED,
            [SS.LINKING, SS.ASKING, SS.RETRACTED, SS.GRANTED, SS.COPIED, SS.CONFIRMING],
            SS.ENDED,
        ),
        (ST.PULL_FAILED, [SS.COPYING], SS.STOPPING),
        (ST.JOBS_ENDED, [SS.STOPPING], SS.ENDED),
    ],
)


class InvitationState(StrEnum):
    NEW = auto()
    INVITED = auto()  # until the caller expects the key
    UNWANTED = auto()  # the caller's group has failed the request, so only a retry could expect it
    REVOKED = auto()  # the push has failed, and a late expect will ask the source why
    ENDED = auto()


class InvitationTrigger(StrEnum):
    INVITE = auto()
    EXPECT = auto()
    PUSH_FAILED = auto()
    GROUP_FAILED = auto()
    DROP = auto()  # it stands for nothing now: the push is over or superseded, or its link is lost


IS, IT = InvitationState, InvitationTrigger
_HELD = (IS.INVITED, IS.UNWANTED, IS.REVOKED)

INVITATION = Table(
    "invitation",
    IS.NEW,
    [
        (IT.INVITE, [IS.NEW], IS.INVITED),
        (IT.EXPECT, _HELD, IS.ENDED),
        (IT.DROP, _HELD, IS.ENDED),
        # Once both ends have failed the request, a memory of that could only spoil a retry.
        (IT.PUSH_FAILED, [IS.INVITED], IS.REVOKED),
        (IT.PUSH_FAILED, [IS.UNWANTED], IS.ENDED),
        (IT.GROUP_FAILED, [IS.INVITED, IS.UNWANTED], IS.UNWANTED),
        (IT.GROUP_FAILED, [IS.REVOKED], IS.ENDED),
    ],
)
