"""One mutable record for each thing that the core tracks. Only `Turn.advance` sets a `state`."""

from __future__ import annotations

import heapq
import math
from typing import Literal

import attrs

from fsmkv.entities import limits
from fsmkv.entities.events import Peer
from fsmkv.entities.messages import AnyMessage, Portion
from fsmkv.entities.outcome import SUCCESS, Outcome, Result, Status, TransferKind
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.plan import Share
from fsmkv.machines.copy import COPY, CopyState
from fsmkv.machines.group import BALLOT, SEAT, TALLY, BallotState, SeatState, TallyState
from fsmkv.machines.link import LinkState, LinkTrigger
from fsmkv.machines.link_request import LINK_REQUEST, RequestState
from fsmkv.machines.offer import OFFER, OfferState
from fsmkv.machines.pull import PULL, PullState
from fsmkv.machines.table import Table

NEVER = math.inf
UNDECIDED = Result(Status.FAILED, "it ended with no result")


@attrs.define(eq=False)
class Link:
    id: int
    table: Table[LinkState, LinkTrigger]
    address: str
    state: LinkState = LinkState.NEW
    peer: Peer | None = None

    # Until it is up.
    unsent: dict[int, tuple[float, AnyMessage]] = attrs.Factory(dict)  # by operation, with when it was said
    dial_failure: str | None = None
    unanswered_at: float = 0.0  # when a dial last left it open whether anyone listens
    unlink_when_up: bool = False
    follows_silence: bool = False  # of the link whose transfers it took over, as in a partition
    relieves: Link | None = None

    loss: str = ""  # what broke its data path; or until it is up, the link whose transfers it took over
    relief: Link | None = None  # being dialled, as this one has gone quiet
    due_at: float = NEVER
    heard_at: float = 0.0
    pinged_at: float = NEVER  # first, since the peer was heard
    is_suspect: bool = False  # it let a transfer time out unanswered, and has said nothing since
    answer_due_at: float = NEVER  # to our notice
    silent_for: float = 0.0
    counted_at: float = 0.0
    described: set[int] = attrs.Factory(set)  # our caches that the peer knows
    caches: dict[int, Geometry] = attrs.Factory(dict)  # the peer's

    # What depends on it.
    feeds: dict[int, PullSource] = attrs.Factory(dict)  # by pull
    readers: dict[int, Reader] = attrs.Factory(dict)
    pushes: dict[int, Offer] = attrs.Factory(dict)
    invitations: dict[str, Invitation] = attrs.Factory(dict)
    requests: dict[int, LinkRequest] = attrs.Factory(dict)
    seats: dict[str, Member] = attrs.Factory(dict)  # by group

    @property
    def carries_votes(self) -> bool:
        return any(seat.group.ballots or seat.group.tallies for seat in self.seats.values())

    def leads_to_same(self, other: Link) -> bool:
        """Whether the two are known to have one engine at their far ends."""
        return bool(self.peer and other.peer and self.peer.incarnation == other.peer.incarnation)


@attrs.define(eq=False)
class LinkRequest:
    table = LINK_REQUEST

    id: int
    key: str
    kind: Literal["link", "unlink"]
    began_at: float
    timeout: float
    results: dict[str, Result]  # by address; OK until it is known otherwise
    state: RequestState = LINK_REQUEST.initial
    awaited: dict[Link, list[str]] = attrs.Factory(dict)  # with the addresses that each answers for

    # Of an unlink.
    force: bool = False
    unresolved: list[str] = attrs.Factory(list)  # addresses that are being looked up
    candidates: list[int] = attrs.Factory(list)  # the links for which they could be other names


@attrs.define(eq=False)
class Reader:
    """A peer's pull, as the source sees it."""

    link: Link
    pull: int
    rank: int
    ranks: int
    offer: Offer
    follows: bool
    moves: int = 0
    known: tuple[int, ...] = ()  # how much of each cache's list of blocks it has been sent
    sends: list[int] = attrs.Factory(list)


@attrs.define(eq=False)
class Declaration:
    """How things will stand once a fence, and those before it, have been passed."""

    fence: int  # 0 once it has
    extents: tuple[Extent, ...]


@attrs.define(eq=False)
class Offer:
    table = OFFER

    id: int
    key: str
    state: OfferState = OFFER.initial
    readers: dict[Reader, None] = attrs.Factory(dict)  # a set that keeps its order
    result: Result = UNDECIDED

    # Once the caller has offered it.
    operation: int = 0
    kind: Literal["offer", "push"] = "offer"
    extents: tuple[Extent, ...] = ()
    held: list[Declaration] = attrs.Factory(list)
    aux: bytes = b""
    keep: bool = False
    destinations: dict[Link, None] = attrs.Factory(dict)
    moves: int = 0  # of its invitations, from one link to another
    peer: str = ""
    began_at: float = 0.0
    granted_at: float = NEVER
    deadline: float = NEVER
    lease_ends_at: float = NEVER
    # By rank: a failure that may be an earlier attempt's, and when it counts unless that rank asks again.
    graces: dict[int, tuple[float, Result]] = attrs.Factory(dict)
    ranks: int = 0  # of the reading server, once one has come
    claimed: set[int] = attrs.Factory(set)
    released: int = 0
    read_by: set[str] = attrs.Factory(set)  # the incarnations that have confirmed a push
    rivals: dict[Reader, float] = attrs.Factory(dict)  # readers that wait for a rank's place, and until when
    sends: dict[int, Reader] = attrs.Factory(dict)
    nbytes: int = 0
    peer_bytes: dict[str, int] = attrs.Factory(dict)

    @property
    def due_at(self) -> float:
        waits = [*(ends_at for ends_at, _ in self.graces.values()), *self.rivals.values()]
        return min(self.deadline, self.lease_ends_at, *waits)

    def reset(self) -> None:
        """Let go of an attempt that has ended, and keep what is known of the key."""
        blank = Offer(self.id, self.key, self.state, self.readers, self.result)
        for field in attrs.fields(Offer):
            setattr(self, field.name, getattr(blank, field.name))


@attrs.define(eq=False)
class Invitation:
    """A push that came before its `expect`."""

    id: int
    key: str
    link: Link
    rank: int
    ranks: int
    moves: int = 0
    revoked: bool = False
    is_moot: bool = False  # the group that it was for has failed the request


@attrs.define(eq=False)
class Claim:
    """What a pull reads of one cache from one source."""

    position: int
    share: Share
    copied: tuple[int, ...] = ()  # the frontier in each of its layers, with running jobs


@attrs.define(eq=False)
class PullSource:
    """One of a pull's sources. It is on its link's list until it has confirmed."""

    pull: Pull
    link: Link
    follows: bool
    moves: int = 0
    extents: tuple[Extent, ...] = ()
    aux: bytes = b""
    claims: list[Claim] = attrs.Factory(list)
    jobs: dict[int, tuple[Portion, ...]] = attrs.Factory(dict)
    is_copied: bool = False


@attrs.define(eq=False)
class Pull:
    table = PULL

    id: int
    key: str
    kind: Literal["pull", "expect"]
    extents: tuple[Extent, ...]
    began_at: float
    timeout: float
    state: PullState = PULL.initial
    result: Result = UNDECIDED
    held: list[Declaration] = attrs.Factory(list)
    deadline: float = NEVER
    peer: str = ""  # the first source, or the one that failed
    sources: int = 0  # how many there are; an expect learns it from the first push
    feeds: dict[int, PullSource] = attrs.Factory(
        dict
    )  # by place in the caller's list, or by the pusher's rank
    gaps: list[list[Share]] = attrs.Factory(list)  # what no source has been chosen for, in each cache
    granted: int = 0
    confirmed: int = 0
    jobs: int = 0
    phase_began_at: float = 0.0
    copying: float = 0.0
    confirming: float = 0.0


@attrs.define(eq=False)
class Copy:
    table = COPY

    id: int
    key: str
    sources: tuple[Extent, ...]
    targets: tuple[Extent, ...]
    began_at: float
    state: CopyState = COPY.initial
    result: Result = SUCCESS
    fence: int = 0
    job: int = 0


@attrs.define(eq=False)
class Group:
    """The ranks of one server. Another rank may bring it up before this one has made its `Transceiver`."""

    name: str
    rank: int
    size: int
    addresses: tuple[str, ...] = ()
    seats: dict[int, Member] = attrs.Factory(dict)  # rank 0 has one for every rank, and the others one for it

    # By key, with whether it is sent, received or copied.
    ballots: dict[str, GroupRequest] = attrs.Factory(dict)
    unclaimed: dict[str, list[GroupRequest]] = attrs.Factory(dict)
    tallies: dict[str, Agreement] = attrs.Factory(dict)


@attrs.define(eq=False)
class Member:
    table = SEAT

    id: int
    group: Group
    rank: int
    state: SeatState = SEAT.initial
    link: Link | None = None


@attrs.define(eq=False)
class GroupRequest:
    """One request of a group, as one rank sees it."""

    table = BALLOT

    id: int
    group: Group
    kind: TransferKind
    key: str
    began_at: float
    state: BallotState = BALLOT.initial
    operation: int = 0
    part: Offer | Pull | Copy | None = None  # this rank's transfer, until it ends
    outcome: Outcome | None = None  # of that
    peer_bytes: dict[str, int] = attrs.Factory(dict)
    result: Result = UNDECIDED  # once it is known to have failed


@attrs.define(eq=False)
class Agreement:
    """The same request, as rank 0 counts it."""

    table = TALLY

    id: int
    group: Group
    kind: TransferKind
    key: str
    awaited: set[int]
    state: TallyState = TALLY.initial
    lost: set[int] = attrs.Factory(set)  # these fail it alone, and are told nothing
    result: Result = SUCCESS


Operation = Offer | Pull | Copy | LinkRequest
Timed = Link | LinkRequest | Offer | Pull | Invitation | Member | GroupRequest


# When each record next needs attention.


_SLACK = 64


@attrs.define
class Timers:
    """One timer a record. Replaced entries stay in the heap until they surface or outnumber the rest."""

    _due: dict[int, tuple[float, Timed]] = attrs.Factory(dict)
    _heap: list[tuple[float, int]] = attrs.Factory(list)

    def __len__(self) -> int:
        return len(self._due)

    def set(self, record: Timed, at: float) -> None:
        if at == NEVER:
            self.clear(record)
            return
        self._due[record.id] = at, record
        heapq.heappush(self._heap, (at, record.id))
        if len(self._heap) > 2 * len(self._due) + _SLACK:
            self._heap = sorted((at, number) for number, (at, _) in self._due.items())

    def clear(self, record: Timed) -> None:
        self._due.pop(record.id, None)

    def earliest(self) -> float:
        while self._heap:
            at, number = self._heap[0]
            if number in self._due and self._due[number][0] == at:
                return at
            heapq.heappop(self._heap)
        return NEVER

    def pop_due(self, now: float) -> Timed | None:
        if self.earliest() > now:
            return None
        _, number = heapq.heappop(self._heap)
        return self._due.pop(number)[1]


# All that one engine knows: its records, and the indexes by which events find them.


@attrs.frozen
class Settings:
    lease: float
    timeout: float
    max_links: int = limits.MAX_LINKS


@attrs.define
class Core:
    settings: Settings
    closing: bool = False
    shut_down: bool = False

    operations: dict[int, Operation] = attrs.Factory(dict)
    jobs: dict[int, Offer | PullSource | Copy] = attrs.Factory(dict)
    fences: dict[int, Offer | Pull | Copy] = attrs.Factory(dict)

    # By key. Sending, receiving and copying each have their own keys, so an engine can pull from itself.
    offers: dict[str, Offer] = attrs.Factory(dict)
    pulls: dict[str, Pull] = attrs.Factory(dict)
    copies: dict[str, Copy] = attrs.Factory(dict)
    invitations: dict[str, dict[int, Invitation]] = attrs.Factory(dict)  # then by rank
    remembered: dict[str, Offer] = attrs.Factory(dict)  # the offers that are only a memory, oldest first

    groups: dict[str, Group] = attrs.Factory(dict)
    group_requests: dict[int, GroupRequest] = attrs.Factory(dict)  # by operation
    unclaimed: dict[int, GroupRequest] = attrs.Factory(dict)

    links: dict[int, Link] = attrs.Factory(dict)
    routes: dict[str, Link] = attrs.Factory(dict)  # by address
    peers: dict[str, list[Link]] = attrs.Factory(dict)  # the links that are up, by incarnation
    links_coming_up: int = 0
    readers: int = 0
    invited: int = 0

    timers: Timers = attrs.Factory(Timers)
    wake_at: float = NEVER
    last_number: int = -1

    def record_of(self, operation: int) -> Operation | GroupRequest | None:
        """A group's operation stays open after this rank's part in it has ended."""
        return self.operations.get(operation) or self.group_requests.get(operation)

    def new_number(self) -> int:
        self.last_number += 2
        return self.last_number
