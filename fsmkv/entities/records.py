"""All that one engine knows: a mutable record for each thing that it tracks, and the `Core` that holds them.

A record with a `table` is a state machine, and only `StepContext.advance` sets its `state`.
"""

from __future__ import annotations

import heapq
import math
from typing import Literal

import attrs

from fsmkv.entities import limits
from fsmkv.entities.events import Peer
from fsmkv.entities.messages import AnyMessage, Portion, Want
from fsmkv.entities.outcome import SUCCESS, Outcome, Result, Status, TransferKind
from fsmkv.layout.extent import Extent, Geometry, Share
from fsmkv.layout.plan import CopyPlan, Frontier
from fsmkv.machines.copy import COPY, CopyState
from fsmkv.machines.group import GROUP_REQUEST, MEMBER, TALLY, MemberState, RequestState, TallyState
from fsmkv.machines.link import LINK_REQUEST, LinkRequestState, LinkState, LinkTrigger
from fsmkv.machines.offer import KEY, OFFER, READER, TURN, KeyState, OfferState, ReaderState, TurnState
from fsmkv.machines.pull import INVITATION, PULL, PULL_SOURCE, InvitationState, PullState, SourceState
from fsmkv.machines.shutdown import SHUTDOWN, ShutdownState
from fsmkv.machines.table import Table

NEVER = math.inf
UNDECIDED = Result(Status.FAILED, "it ended with no result")


# Links.


@attrs.define(eq=False)
class Link:
    id: int
    table: Table[LinkState, LinkTrigger]
    address: str
    state: LinkState = LinkState.NEW
    peer: Peer | None = None

    # Until it is up.
    identity: str = ""  # of the one engine that will do, if the caller named one
    unsent: dict[int, tuple[float, AnyMessage]] = attrs.Factory(dict)  # by operation, with when it was said
    dial_failure: str | None = None
    unanswered_at: float = 0.0  # when a dial last left it open whether anyone listens
    unlink_when_up: bool = False
    follows_silence: bool = False  # of the link whose transfers it took over, as in a partition
    replaces: Link | None = None

    loss: str = ""  # what broke its data connection; or until it is up, the link whose transfers it took over
    replacement: Link | None = None  # being dialled, as this one has gone quiet
    caches: dict[int, Geometry] = attrs.Factory(dict)  # the peer's
    sending_bytes: int = 0  # of block ids, in the sends that the core has begun

    # Heartbeats.
    due_at: float = NEVER
    heard_at: float = 0.0
    pinged_at: float = NEVER  # first, since the peer was heard
    is_suspect: bool = False  # it let a transfer time out unanswered, and has said nothing since
    answer_due_at: float = NEVER  # to our notice
    shortest_lease: float = NEVER  # of the offers that its readers hold, if that is below the engine's
    silent_for: float = 0.0
    counted_at: float = 0.0

    # What depends on it.
    sources: dict[int, PullSource] = attrs.Factory(dict)  # by pull
    readers: dict[int, Reader] = attrs.Factory(dict)  # by the peer's number for its pull
    pushes: dict[int, Offer] = attrs.Factory(dict)
    invitations: dict[str, Invitation] = attrs.Factory(dict)
    requests: dict[int, LinkRequest] = attrs.Factory(dict)
    members: dict[str, Member] = attrs.Factory(dict)  # by group

    @property
    def carries_votes(self) -> bool:
        return any(member.group.is_busy for member in self.members.values())

    @property
    def incarnation(self) -> str:
        """Names the engine at its far end, which an address does not: links may spell that differently."""
        return self.peer.incarnation if self.peer else ""

    def leads_to_same(self, other: Link) -> bool:
        """Whether the two are known to have one engine at their far ends."""
        return bool(self.peer) and self.incarnation == other.incarnation


@attrs.define(eq=False)
class LinkRequest:
    table = LINK_REQUEST

    id: int
    key: str
    kind: Literal["link", "unlink"]
    began_at: float
    timeout: float
    results: dict[str, Result]  # by address; OK until it is known otherwise
    state: LinkRequestState = LINK_REQUEST.initial
    awaited: dict[Link, list[str]] = attrs.Factory(dict)  # with the addresses that each answers for

    # Of an unlink.
    force: bool = False
    unresolved: list[str] = attrs.Factory(list)  # addresses that are being looked up
    candidates: list[int] = attrs.Factory(list)  # the links for which they could be other names


# Offers.


@attrs.define(eq=False)
class Declaration:
    """How an offer's or a pull's extents will stand once a fence, and those before it, have passed."""

    fence: int  # 0 once it has
    extents: tuple[Extent, ...]


@attrs.define(eq=False)
class Offer:
    """One call of `offer` or `push`."""

    table = OFFER

    id: int
    key: str
    kind: Literal["offer", "push"]
    extents: tuple[Extent, ...]
    aux: bytes
    receivers: int  # 0 if it is kept
    lease: float
    began_at: float
    state: OfferState = OFFER.initial
    result: Result = UNDECIDED
    held: list[Declaration] = attrs.Factory(list)
    published: tuple[int, ...] = ()  # how much of each cache's list of blocks the board has
    peer: str = ""  # the first destination or reader, or the one that failed
    granted_at: float = NEVER
    deadline: float = NEVER
    lease_ends_at: float = NEVER
    reminds_at: float = NEVER  # its contenders, that they are queued

    # Its readers. Dicts of None are sets that keep their order.
    readers: dict[Reader, None] = attrs.Factory(dict)
    contenders: dict[Reader, None] = attrs.Factory(dict)
    sends: dict[int, Reader | None] = attrs.Factory(dict)  # by job
    nbytes: int = 0
    peer_bytes: dict[str, int] = attrs.Factory(dict)

    # Its turns.
    turns: dict[int, Turn] = attrs.Factory(dict)  # those that have ever been taken
    done: int = 0
    failed: int = 0
    given_back: int = 0
    failures: dict[int, Result] = attrs.Factory(dict)  # by the id of what failed, or 0 for its group
    graces: list[Grace] = attrs.Factory(list)
    forfeits: list[Absence] = attrs.Factory(list)  # that the board has yet to answer
    decliners: set[str] = attrs.Factory(set)  # by incarnation

    # Of a push.
    destinations: dict[Link, str] = attrs.Factory(dict)  # with the identity that the caller gave, if any
    moves: int = 0  # of its invitations, from one link to another
    read_by: set[str] = attrs.Factory(set)  # the incarnations that have committed
    unserved: set[str] = attrs.Factory(set)  # those of the destinations that it had when it began to close

    @property
    def keep(self) -> bool:
        return not self.receivers

    @property
    def due_at(self) -> float:
        due_at = min(self.deadline, self.lease_ends_at, self.reminds_at)
        return min(due_at, self.graces[0].ends_at) if self.graces else due_at


@attrs.define(eq=False)
class Turn:
    """One receiver's turn at an offer, as far as the core has heard from the board."""

    table = TURN

    id: int
    number: int
    state: TurnState = TURN.initial
    generation: int = 0
    ranks: int = 0  # of the server that has it
    receiver: int = 0  # that server, if it is a group
    taken: dict[int, tuple[str, int]] = attrs.Factory(dict)  # by rank, the incarnation and pull that came
    committed: dict[int, str] = attrs.Factory(dict)  # and the incarnation that has finished

    def has_had(self, incarnation: str) -> bool:
        return any(each == incarnation for each, _ in self.taken.values())


@attrs.frozen
class Absence:
    """A rank will not come, which is to fail its server's turn."""

    result: Result
    incarnation: str  # empty if its link had gone
    rank: int = 0
    ranks: int = 1
    receiver: int = 0


@attrs.define(eq=False)
class Grace:
    """An absence that may be an earlier attempt's. It counts at `ends_at`, unless that rank asks again."""

    ends_at: float
    absence: Absence


@attrs.define(eq=False)
class Reader:
    """A peer's pull, as the source sees it. It belongs to a `Key` while it waits, and then to the `Offer`."""

    table = READER

    id: int
    link: Link
    want: Want
    state: ReaderState = READER.initial
    turn: Turn | None = None
    sends: dict[int, int] = attrs.Factory(dict)  # each job's share of its link's `sending_bytes`


@attrs.define(eq=False)
class Key:
    """What a source knows of a key that is not on offer: who waits for it, or why it failed."""

    table = KEY

    id: int
    name: str
    state: KeyState = KEY.initial
    readers: dict[Reader, None] = attrs.Factory(dict)
    failure: Result = UNDECIDED
    declines: dict[str, Absence] = attrs.Factory(dict)  # the early ones, by incarnation


# Pulls.


@attrs.define(eq=False)
class Pull:
    """One call of `pull` or `expect`."""

    table = PULL

    id: int
    key: str
    kind: Literal["pull", "expect"]
    extents: tuple[Extent, ...]
    began_at: float
    timeout: float
    waits: bool  # for a key that is not on offer
    receiver: int  # names its server to the sources, if that is a group
    state: PullState = PULL.initial
    result: Result = UNDECIDED
    held: list[Declaration] = attrs.Factory(list)
    deadline: float = NEVER
    peer: str = ""  # the first source, or the one that failed

    sources: dict[int, PullSource] = attrs.Factory(dict)  # by place in the caller's list, or by pusher's rank
    source_count: int = 0  # how many there will be; an expect learns it from the first push
    gaps: list[list[Share]] = attrs.Factory(list)  # what no source has been chosen for, in each cache
    granted: int = 0
    reminders: int = 0  # that it is queued at one source, since another has granted
    confirmed: int = 0
    jobs: int = 0
    offered: tuple[Extent, ...] = ()  # once every source has granted
    aux: bytes = b""
    nbytes: int = 0

    phase_began_at: float = 0.0
    copying: float = 0.0
    confirming: float = 0.0


@attrs.define(eq=False)
class PullSource:
    """One of the engines that a pull reads from. It is on its link's list until it has ended."""

    table = PULL_SOURCE

    id: int
    pull: Pull
    link: Link
    follows: bool  # it has asked for every grant
    identity: str = ""  # if the caller gave one
    state: SourceState = PULL_SOURCE.initial
    moves: int = 0  # from one link to another
    extents: tuple[Extent, ...] = ()  # as granted, in the source's order
    aux: bytes = b""
    pairs: dict[int, int] = attrs.Factory(dict)  # where in those each of the pull's caches is, if it is there
    claims: list[Claim] = attrs.Factory(list)
    backlog: list[tuple[int, CopyPlan, CopyPlan]] = attrs.Factory(list)  # for which no job has had room
    jobs: dict[int, tuple[Portion, ...]] = attrs.Factory(dict)
    nbytes: int = 0


@attrs.define(eq=False)
class Claim:
    """What a pull reads of one cache from one source."""

    position: int
    share: Share
    copied: Frontier = ()  # with running jobs, and the backlog


@attrs.define(eq=False)
class Invitation:
    """A push that came before its `expect`."""

    table = INVITATION

    id: int
    key: str
    link: Link
    rank: int
    ranks: int
    moves: int
    state: InvitationState = INVITATION.initial


# Copies.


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
    pairs: dict[int, int] = attrs.Factory(dict)  # each target's source
    fence: int = 0
    job: int = 0


Transfer = Offer | Pull | Copy
Operation = Transfer | LinkRequest


# Groups.


@attrs.define(eq=False)
class Group:
    """The ranks of one server. Another rank may bring it up before this one has made its `Transceiver`."""

    name: str
    rank: int
    size: int
    addresses: tuple[str, ...] = ()
    members: dict[int, Member] = attrs.Factory(dict)  # rank 0 has one for every rank, and the rest one for it

    # By topic.
    requests: dict[str, GroupRequest] = attrs.Factory(dict)
    unclaimed: dict[str, list[GroupRequest]] = attrs.Factory(dict)
    tallies: dict[str, Tally] = attrs.Factory(dict)

    @property
    def is_busy(self) -> bool:
        return bool(self.requests or self.tallies)


@attrs.define(eq=False)
class Member:
    """Another rank of the group, and the one link on which this rank talks with it."""

    table = MEMBER

    id: int
    group: Group
    rank: int
    state: MemberState = MEMBER.initial
    link: Link | None = None


@attrs.define(eq=False)
class GroupRequest:
    """One request of a group, as one rank sees it."""

    table = GROUP_REQUEST

    id: int
    group: Group
    kind: TransferKind
    key: str
    began_at: float
    state: RequestState = GROUP_REQUEST.initial
    operation: int = 0
    part: Offer | Pull | Copy | None = None  # this rank's transfer, until it ends
    outcome: Outcome | None = None  # of that
    peer_bytes: dict[str, int] = attrs.Factory(dict)
    result: Result = UNDECIDED  # once it is known to have failed


@attrs.define(eq=False)
class Tally:
    """The same request, as rank 0 counts it."""

    table = TALLY

    id: int
    group: Group
    kind: TransferKind
    key: str
    awaited: set[int]
    state: TallyState = TALLY.initial
    lost: set[int] = attrs.Factory(set)  # these fail it alone, and are told nothing
    successes: int = 0
    result: Result = SUCCESS


# The engine.


Timed = Link | LinkRequest | Offer | Key | Pull | Invitation | Member | GroupRequest
_SLACK = 64


@attrs.define
class Timers:
    """One timer a record. Replaced entries stay in the heap until they surface or outnumber the rest."""

    _due: dict[int, tuple[float, Timed]] = attrs.Factory(dict)
    _heap: list[tuple[float, int]] = attrs.Factory(list)
    soonest: float = NEVER  # No timer is due before this.

    def __len__(self) -> int:
        return len(self._due)

    def set(self, record: Timed, at: float) -> None:
        if at == NEVER:
            self.clear(record)
            return
        self._due[record.id] = at, record
        heapq.heappush(self._heap, (at, record.id))
        self.soonest = self._heap[0][0]
        if len(self._heap) > 2 * len(self._due) + _SLACK:
            self._heap = sorted((at, number) for number, (at, _) in self._due.items())

    def clear(self, record: Timed) -> None:
        self._due.pop(record.id, None)

    def earliest(self) -> float:
        self.soonest = NEVER
        while self._heap:
            at, number = self._heap[0]
            if number in self._due and self._due[number][0] == at:
                self.soonest = at
                break
            heapq.heappop(self._heap)
        return self.soonest

    def pop_due(self, now: float) -> Timed | None:
        if self.earliest() > now:
            return None
        _, number = heapq.heappop(self._heap)
        return self._due.pop(number)[1]


@attrs.define(eq=False)
class Shutdown:
    table = SHUTDOWN

    id: int = 0
    state: ShutdownState = SHUTDOWN.initial


@attrs.frozen
class Settings:
    lease: float
    timeout: float
    max_links: int = limits.MAX_LINKS


@attrs.define
class Core:
    """The records, and the indexes by which events find them."""

    settings: Settings
    shutdown: Shutdown = attrs.Factory(Shutdown)

    operations: dict[int, Operation] = attrs.Factory(dict)
    jobs: dict[int, Offer | PullSource | Copy] = attrs.Factory(dict)
    fences: dict[int, Transfer] = attrs.Factory(dict)

    # By key. Sending, receiving and copying each have their own keys, so an engine can pull from itself.
    offers: dict[str, Offer] = attrs.Factory(dict)
    pulls: dict[str, Pull] = attrs.Factory(dict)
    copies: dict[str, Copy] = attrs.Factory(dict)
    invitations: dict[str, dict[int, Invitation]] = attrs.Factory(dict)  # then by rank
    keys: dict[str, Key] = attrs.Factory(dict)
    remembered: dict[str, Key] = attrs.Factory(dict)  # those that have failed, oldest first

    offered_caches: dict[int, Geometry] = attrs.Factory(dict)  # which every peer is told of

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

    @property
    def is_closing(self) -> bool:
        return self.shutdown.state is not ShutdownState.RUNNING

    def record_of(self, operation: int) -> Operation | GroupRequest | None:
        """A group's operation stays open after this rank's part in it has ended."""
        return self.operations.get(operation) or self.group_requests.get(operation)

    def new_number(self) -> int:
        self.last_number += 2
        return self.last_number
