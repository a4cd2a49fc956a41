"""Everything that can happen to the core. Events are plain data, so a run can be recorded and replayed.

Operations and accepted links are numbered by the driver, with even numbers. The core's own are odd, as are
the board's jobs.
A call's `fence` numbers the GPU event that it must wait for, and is 0 if there is none. Its `group` names the
`Transceiver` on which it was made, if any.
"""

from typing import Literal

import msgspec

from fsmkv.entities.messages import AnyMessage
from fsmkv.entities.outcome import Status
from fsmkv.layout.extent import Extent, Progress


class Peer(msgspec.Struct, frozen=True):
    """What the handshake learnt of the engine at the other end."""

    incarnation: str
    address: str
    lease: float
    transport: str
    aliases: tuple[str, ...] = ()  # of one that was dialled: where it was found, and what it calls itself
    is_stranger: bool = False  # this engine takes from it, but serves it nothing


class Event(msgspec.Struct, frozen=True, tag=True):
    pass


# From the caller.


class OfferCalled(Event, frozen=True):
    operation: int
    key: str
    extents: tuple[Extent, ...]
    aux: bytes = b""
    keep: bool = False
    timeout: float | None = None
    destinations: tuple[str, ...] = ()  # make it a push
    fence: int = 0
    group: str = ""
    receivers: int = 1
    lease: float | None = None

    @property
    def kind(self) -> Literal["offer", "push"]:
        return "push" if self.destinations else "offer"


class PullCalled(Event, frozen=True):
    operation: int
    key: str
    extents: tuple[Extent, ...]
    sources: tuple[str, ...]  # none expects a push
    timeout: float | None = None
    fence: int = 0
    group: str = ""
    waits: bool = True

    @property
    def kind(self) -> Literal["pull", "expect"]:
        return "pull" if self.sources else "expect"


class CopyCalled(Event, frozen=True):
    operation: int
    key: str
    sources: tuple[Extent, ...]
    targets: tuple[Extent, ...]
    fence: int = 0
    group: str = ""

    @property
    def kind(self) -> Literal["copy"]:
        return "copy"


TransferCall = OfferCalled | PullCalled | CopyCalled


class LinkCalled(Event, frozen=True):
    operation: int
    key: str
    addresses: tuple[str, ...]
    timeout: float


class UnlinkCalled(Event, frozen=True):
    operation: int
    key: str
    addresses: tuple[str, ...]
    force: bool
    timeout: float


class ReadyCalled(Event, frozen=True):
    operation: int
    progress: tuple[Progress, ...]
    final: bool
    aux: bytes | None = None
    fence: int = 0


class CancelCalled(Event, frozen=True):
    operation: int


class WithdrawCalled(Event, frozen=True):
    operation: int


class DeclineCalled(Event, frozen=True):
    source: str
    key: str
    group: str = ""


class RefuseCalled(Event, frozen=True):
    key: str


class GroupCalled(Event, frozen=True):
    """A `Transceiver` was made."""

    group: str
    rank: int
    addresses: tuple[str, ...]


class BackedOut(Event, frozen=True):
    """The caller has declined or refused a key on its `Transceiver`."""

    group: str
    kind: Literal["pull", "offer"]
    key: str


class Collected(Event, frozen=True):
    """The caller has had a group's outcome for a call that it never made."""

    request: int


class CacheClosed(Event, frozen=True):
    cache: int


class DrainCalled(Event, frozen=True):
    """The engine is closing: what is open may finish."""


class ShutdownCalled(Event, frozen=True):
    """The engine is closing: what is open is cancelled."""


# From the network.


class Connected(Event, frozen=True):
    link: int
    peer: Peer


class DialFailed(Event, frozen=True):
    link: int
    status: Status  # PEER_LOST is worth another attempt
    cause: str
    # Whether the address said no, could not be found, or said nothing.
    symptom: Literal["refused", "unreachable", "silent"] = "refused"


class LookedUp(Event, frozen=True):
    operation: int
    found: dict[str, tuple[str, ...]]  # the numeric addresses for which each name stands


class Accepted(Event, frozen=True):
    link: int
    peer: Peer


class Received(Event, frozen=True):
    link: int
    message: AnyMessage


class LinkBroke(Event, frozen=True):
    link: int
    cause: str
    is_violation: bool = False  # the peer sent something that is not a message
    is_corrupt: bool = False  # something was changed on its way


# From the board, in the order in which things happened there, among the messages that it left to the core.
# A `turn` is numbered within its offer, and its `generation` counts how often it has been given back.


class Found(Event, frozen=True):
    """A pull took its rank's place in a turn, `ago` seconds back. Unless that is closed, it has a grant."""

    link: int
    pull: int
    offer: int
    turn: int
    generation: int
    rank: int
    ranks: int
    receiver: int
    moves: int
    is_admitted: bool  # by an `Admit`, so that the core has met its `Want`
    ago: float = 0.0


class Sending(Event, frozen=True):
    """The board has begun a job for a `Fetch`. Like any job, it ends with one `JobEnded`."""

    link: int
    pull: int
    offer: int
    job: int


class Committed(Event, frozen=True):
    """A `Confirm` found its offer open, and has been answered with `Confirmed`."""

    link: int
    pull: int
    offer: int
    turn: int
    generation: int
    rank: int
    ranks: int
    nbytes: int
    ago: float = 0.0


class Forfeited(Event, frozen=True):
    """The turn that a `Forfeit` has closed, or None if there was none for it."""

    offer: int
    turn: int | None = None
    generation: int = 0


class Unpublished(Event, frozen=True):
    """The offer is off the board, and this is the last news of it."""

    offer: int


class Stalled(Event, frozen=True):
    """Python took no news for these last `seconds`. Only a trace has a use for this.

    From `frozen_after` seconds into them, no other thread ran either, for `frozen_for`.
    """

    seconds: float
    frozen_after: float = 0.0
    frozen_for: float = 0.0


# From transports and the clock.


class DataConnectionBroke(Event, frozen=True):
    """A link can move no more bytes, though its messages may still pass."""

    link: int
    cause: str


class SendNeeded(Event, frozen=True):
    """A `Read` cannot reach the source's memory, and waits for the source to send."""

    job: int


class JobEnded(Event, frozen=True):
    """A job will touch no more memory. It has moved every byte unless it failed or was stopped."""

    job: int
    failure: str | None = None
    is_local: bool = False  # the failure is this host's, and not the peer's or the network's


class FencePassed(Event, frozen=True):
    """The GPU has done the work before a caller's event, unless it has failed."""

    fence: int
    failure: str | None = None


class Tick(Event, frozen=True):
    pass
