"""One mutable record for each thing that the core tracks. Only `Turn.advance` sets a `state`."""

from __future__ import annotations

import math
from typing import Literal

import attrs

from fsmkv.entities.events import Peer
from fsmkv.entities.messages import AnyMessage, Portion
from fsmkv.entities.outcome import SUCCESS, Status, Verdict
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.machines.copy import COPY, CopyState
from fsmkv.machines.link import LinkState, LinkTrigger
from fsmkv.machines.link_request import LINK_REQUEST, RequestState
from fsmkv.machines.offer import OFFER, OfferState
from fsmkv.machines.pull import PULL, PullState
from fsmkv.machines.table import Table

NEVER = math.inf
UNDECIDED = Verdict(Status.FAILED, "it ended with no verdict")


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
    unlink_when_up: bool = False

    heard_at: float = 0.0
    is_suspect: bool = False  # it let a transfer time out unanswered, and has said nothing since
    answer_due_at: float = NEVER  # to our notice
    silent_for: float = 0.0  # counted in beats, so that a pause of this process is not held against the peer
    described: set[int] = attrs.Factory(set)  # our caches that the peer knows
    caches: dict[int, Geometry] = attrs.Factory(dict)  # the peer's

    # What depends on it.
    pulls: dict[int, Pull] = attrs.Factory(dict)
    readers: dict[int, Reader] = attrs.Factory(dict)
    pushes: dict[int, Offer] = attrs.Factory(dict)
    invitations: dict[str, Invitation] = attrs.Factory(dict)
    requests: dict[int, LinkRequest] = attrs.Factory(dict)


@attrs.define(eq=False)
class LinkRequest:
    table = LINK_REQUEST

    id: int
    key: str
    kind: Literal["link", "unlink"]
    began_at: float
    timeout: float
    verdicts: dict[str, Verdict]  # by address; OK until it is known otherwise
    state: RequestState = LINK_REQUEST.initial
    awaited: dict[Link, list[str]] = attrs.Factory(dict)  # with the addresses that each answers for


@attrs.define(eq=False)
class Reader:
    """A peer's pull, as the source sees it."""

    link: Link
    pull: int
    rank: int
    ranks: int
    offer: Offer
    sends: list[int] = attrs.Factory(list)


@attrs.define(eq=False)
class Offer:
    table = OFFER

    id: int
    key: str
    state: OfferState = OFFER.initial
    readers: dict[Reader, None] = attrs.Factory(dict)  # a set that keeps its order
    verdict: Verdict = UNDECIDED

    # Once the caller has offered it.
    operation: int = 0
    kind: Literal["offer", "push"] = "offer"
    extents: tuple[Extent, ...] = ()
    aux: bytes = b""
    keep: bool = False
    destination: Link | None = None
    peer: str = ""
    began_at: float = 0.0
    granted_at: float = NEVER
    deadline: float = NEVER
    lease_ends_at: float = NEVER
    ranks: int = 0  # of the reading server, once one has come
    claimed: set[int] = attrs.Factory(set)
    released: int = 0
    sends: dict[int, Reader] = attrs.Factory(dict)
    nbytes: int = 0

    def reset(self) -> None:
        """Let go of an attempt that has ended, and keep what is known of the key."""
        blank = Offer(self.id, self.key, self.state, self.readers, self.verdict)
        for field in attrs.fields(Offer):
            setattr(self, field.name, getattr(blank, field.name))


@attrs.define(eq=False)
class Invitation:
    """A push that came before its `expect`."""

    id: int
    key: str
    link: Link
    revoked: bool = False


@attrs.define(eq=False)
class Pull:
    table = PULL

    id: int
    key: str
    kind: Literal["pull", "expect"]
    targets: tuple[Extent, ...]
    began_at: float
    timeout: float
    state: PullState = PULL.initial
    verdict: Verdict = UNDECIDED
    link: Link | None = None
    peer: str = ""
    sources: tuple[Extent, ...] = ()
    aux: bytes = b""
    copied: dict[int, tuple[int, ...]] = attrs.Factory(dict)  # each cache's frontier, with running jobs
    jobs: dict[int, tuple[Portion, ...]] = attrs.Factory(dict)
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
    verdict: Verdict = SUCCESS
    job: int = 0


Operation = Offer | Pull | Copy | LinkRequest
Timed = Link | LinkRequest | Offer | Pull | Invitation
