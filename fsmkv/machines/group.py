"""How the ranks of one server agree on a request.

Every rank has a ballot for it, and rank 0 a tally too. A rank votes once its own transfer has drained, and
rank 0 decides once every rank has voted or been lost. So no outcome comes while a rank still uses its
blocks, and as one rank decides, all hear the same results in the same order.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class BallotState(StrEnum):
    NEW = auto()
    WORKING = auto()  # until this rank's own transfer ends
    VOTED = auto()
    ABSENT = auto()  # it has voted that its caller made no such call
    ORPHANED = auto()  # rank 0 is lost, but this rank's transfer is still draining
    UNCLAIMED = auto()  # reported to a caller that made no such call, and may yet make it
    ENDED = auto()


class BallotTrigger(StrEnum):
    CALL = auto()
    DRAINED = auto()
    HALT = auto()
    OBJECT = auto()  # a cancel or a deadline, after the vote
    DECIDED = auto()
    LEADER_LOST = auto()
    COLLECTED = auto()


class TallyState(StrEnum):
    NEW = auto()
    COUNTING = auto()
    HALTING = auto()  # failed, until the other ranks have drained
    ENDED = auto()


class TallyTrigger(StrEnum):
    OPEN = auto()
    VOTE = auto()
    FAIL = auto()
    ALL_IN = auto()


class SeatState(StrEnum):
    EMPTY = auto()
    SUMMONED = auto()
    TAKEN = auto()  # for as long as one link lasts


class SeatTrigger(StrEnum):
    SUMMON = auto()
    ENROL = auto()
    LOST = auto()


B, Tally, Seat = BallotState, TallyState, SeatState

BALLOT = Table(
    "group verdict",
    B.NEW,
    [
        (BallotTrigger.CALL, [B.NEW], B.WORKING),
        (BallotTrigger.DRAINED, [B.WORKING], B.VOTED),
        (BallotTrigger.DECIDED, [B.VOTED], B.ENDED),
        (BallotTrigger.HALT, [B.WORKING, B.VOTED], STAY),
        (BallotTrigger.OBJECT, [B.VOTED], STAY),
        # A rank that has not made the call gets the outcome too, so that all count alike.
        (BallotTrigger.HALT, [B.NEW], B.ABSENT),
        (BallotTrigger.CALL, [B.ABSENT], B.VOTED),
        (BallotTrigger.DECIDED, [B.ABSENT], B.UNCLAIMED),
        (BallotTrigger.CALL, [B.UNCLAIMED], B.ENDED),
        (BallotTrigger.COLLECTED, [B.UNCLAIMED], B.ENDED),
        # Without rank 0, a rank fails alone.
        (BallotTrigger.LEADER_LOST, [B.WORKING, B.ORPHANED], B.ORPHANED),
        (BallotTrigger.LEADER_LOST, [B.VOTED], B.ENDED),
        (BallotTrigger.LEADER_LOST, [B.ABSENT], B.UNCLAIMED),
        (BallotTrigger.DRAINED, [B.ORPHANED], B.ENDED),
        (BallotTrigger.HALT, [B.ORPHANED], B.WORKING),
    ],
)

TALLY = Table(
    "group tally",
    Tally.NEW,
    [
        (TallyTrigger.OPEN, [Tally.NEW], Tally.COUNTING),
        (TallyTrigger.VOTE, [Tally.COUNTING, Tally.HALTING], STAY),
        (TallyTrigger.FAIL, [Tally.COUNTING, Tally.HALTING], Tally.HALTING),
        (TallyTrigger.ALL_IN, [Tally.COUNTING, Tally.HALTING], Tally.ENDED),
    ],
)

SEAT = Table(
    "group seat",
    Seat.EMPTY,
    [
        (SeatTrigger.SUMMON, [Seat.EMPTY], Seat.SUMMONED),
        (SeatTrigger.ENROL, [Seat.EMPTY, Seat.SUMMONED], Seat.TAKEN),
        (SeatTrigger.LOST, [Seat.SUMMONED, Seat.TAKEN], Seat.EMPTY),
    ],
)
