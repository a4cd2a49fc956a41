"""How the ranks of one server agree on a request.

Every rank has a record of the request, and rank 0 a tally of the votes on it. A rank votes once its own
transfer has drained, and rank 0 decides once every rank has voted or been lost. So no outcome comes while a
rank still uses its blocks, and as one rank decides, all hear the same results in the same order.
"""

from enum import StrEnum, auto

from fsmkv.machines.table import STAY, Table


class RequestState(StrEnum):
    NEW = auto()
    WORKING = auto()  # until this rank's own transfer ends
    VOTED = auto()
    ABSENT = auto()  # it has voted that its caller made no such call
    ORPHANED = auto()  # rank 0 is lost, but this rank's transfer is still draining
    UNCLAIMED = auto()  # reported to a caller that made no such call, and may yet make it
    ENDED = auto()


class RequestTrigger(StrEnum):
    CALL = auto()
    DRAINED = auto()
    HALT = auto()
    ABORT = auto()  # a cancel or a deadline, after the vote
    DECIDED = auto()
    LEADER_LOST = auto()
    COLLECTED = auto()


RS, RT = RequestState, RequestTrigger

GROUP_REQUEST = Table(
    "group request",
    RS.NEW,
    [
        (RT.CALL, [RS.NEW], RS.WORKING),
        (RT.DRAINED, [RS.WORKING], RS.VOTED),
        (RT.DECIDED, [RS.VOTED], RS.ENDED),
        (RT.HALT, [RS.WORKING, RS.VOTED], STAY),
        (RT.ABORT, [RS.VOTED], STAY),
        # A rank that has not made the call gets the outcome too, so that all count alike.
        (RT.HALT, [RS.NEW], RS.ABSENT),
        (RT.CALL, [RS.ABSENT], RS.VOTED),
        (RT.DECIDED, [RS.ABSENT], RS.UNCLAIMED),
        (RT.CALL, [RS.UNCLAIMED], RS.ENDED),
        (RT.COLLECTED, [RS.UNCLAIMED], RS.ENDED),
        # Without rank 0, a rank fails alone.
        (RT.LEADER_LOST, [RS.WORKING, RS.ORPHANED], RS.ORPHANED),
        (RT.LEADER_LOST, [RS.VOTED], RS.ENDED),
        (RT.LEADER_LOST, [RS.ABSENT], RS.UNCLAIMED),
        (RT.DRAINED, [RS.ORPHANED], RS.ENDED),
        (RT.HALT, [RS.ORPHANED], RS.WORKING),
    ],
)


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


TS, TT = TallyState, TallyTrigger

TALLY = Table(
    "group tally",
    TS.NEW,
    [
        (TT.OPEN, [TS.NEW], TS.COUNTING),
        (TT.VOTE, [TS.COUNTING, TS.HALTING], STAY),
        (TT.FAIL, [TS.COUNTING, TS.HALTING], TS.HALTING),
        (TT.ALL_IN, [TS.COUNTING, TS.HALTING], TS.ENDED),
    ],
)


class MemberState(StrEnum):
    UNJOINED = auto()
    ASKED = auto()  # by rank 0, to join
    JOINED = auto()  # for as long as one link lasts


class MemberTrigger(StrEnum):
    ASK = auto()
    JOIN = auto()
    LOST = auto()


MS, MT = MemberState, MemberTrigger

MEMBER = Table(
    "group member",
    MS.UNJOINED,
    [
        (MT.ASK, [MS.UNJOINED], MS.ASKED),
        (MT.JOIN, [MS.UNJOINED, MS.ASKED], MS.JOINED),
        (MT.LOST, [MS.ASKED, MS.JOINED], MS.UNJOINED),
    ],
)
