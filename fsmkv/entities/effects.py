"""Everything that the core asks of its driver, to be carried out in order."""

import msgspec

from fsmkv.entities.messages import AnyMessage, GrantedExtent, Want
from fsmkv.entities.outcome import Outcome
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.layout.plan import CopyPlan


class Effect(msgspec.Struct, frozen=True, tag=True):
    pass


class Dial(Effect, frozen=True):
    """Answered by `Connected` or `DialFailed`."""

    link: int
    address: str


class LookUp(Effect, frozen=True):
    """Answered by `LookedUp`."""

    operation: int
    addresses: tuple[str, ...]


class SendMessage(Effect, frozen=True):
    link: int
    message: AnyMessage


class Disconnect(Effect, frozen=True):
    link: int
    fault: str | None = None  # what an operator should hear, if the link did not end in good order


class Expose(Effect, frozen=True):
    """Let the peer read one of this engine's caches, if the transport can."""

    link: int
    cache: int


class Attach(Effect, frozen=True):
    link: int
    cache: Geometry


class Detach(Effect, frozen=True):
    link: int
    cache: int


class Serve(Effect, frozen=True):
    """Whether the board may answer this link's `Want`s. It does not until it is told."""

    link: int
    serves: bool
    peer: int = 0  # if so, a number above 0 that is the same for every link of one engine


class PublishedExtent(GrantedExtent, frozen=True):
    """What the board tells readers of a cache, and the rows of it that it may send: `Extent.readable`."""

    origin: int = 0
    first: int = 0
    ends: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, extent: Extent, known: int = 0) -> "PublishedExtent":
        """It leaves out the first `known` bytes of the list of blocks."""
        span = extent.start, extent.end, extent.marks
        return cls(extent.cache.id, bytes(extent.blocks[known:]), *span, extent.name, *extent.readable())


class Publish(Effect, frozen=True):
    """Put an offer on the board. With no `turns` it is kept, and takes any number of readers."""

    offer: int
    key: str
    turns: int
    sources: tuple[PublishedExtent, ...]
    final: bool
    aux: bytes


class Extend(Effect, frozen=True):
    """More is written, and its readers are to hear. Blocks are appended, and `aux` counts if `final`."""

    offer: int
    sources: tuple[PublishedExtent, ...]
    final: bool
    aux: bytes


class Admit(Effect, frozen=True):
    """Try again a `Want` that the board has left to the core. Answered by `Found`, if it now has a place.

    The core may repeat it before it has heard that answer. A pull that is still reading is not granted again,
    even if its turn has closed meanwhile.
    """

    link: int
    want: Want


class Dismiss(Effect, frozen=True):
    """Take a reader off the board, and free its place."""

    link: int
    pull: int


class CloseTurn(Effect, frozen=True):
    """Take a turn's readers off the board. It then `reopens` for anyone, or else serves nobody again."""

    offer: int
    turn: int
    reopens: bool


class Forfeit(Effect, frozen=True):
    """Close the turn that this rank has or would take. Answered by `Forfeited`.

    As after its `Decline`, that peer's `Want`s for the offer are then left to the core.
    """

    offer: int
    rank: int
    ranks: int
    receiver: int
    peer: int = 0  # as in `Serve`


class Unpublish(Effect, frozen=True):
    """Answered by `Unpublished`. An offer whose turns are all complete has left the board by itself."""

    offer: int


class Read(Effect, frozen=True):
    """Copy from a peer's caches. Like `Send` and `CopyLocally`, it is answered by one `JobEnded`."""

    job: int
    operation: int
    link: int
    sources: tuple[CopyPlan, ...]
    targets: tuple[CopyPlan, ...]


class Send(Effect, frozen=True):
    job: int
    operation: int
    link: int
    tag: int
    sources: tuple[CopyPlan, ...]


class CopyLocally(Effect, frozen=True):
    job: int
    operation: int
    sources: tuple[CopyPlan, ...]
    targets: tuple[CopyPlan, ...]


class Stop(Effect, frozen=True):
    """End a job early, with no help from the peer; or cease to watch the fence of that number."""

    job: int


class Wake(Effect, frozen=True):
    """Answered by a `Tick` at that time. It replaces any earlier `Wake`."""

    at: float


class Report(Effect, frozen=True):
    """This engine's part is over. The caller hears of it now, unless the operation is a group's."""

    operation: int
    outcome: Outcome
    peer_bytes: dict[str, int] = {}  # how `nbytes` divides, if among several


class Announce(Effect, frozen=True):
    """A group's outcome. With no `operation`, this rank's caller has not made the call."""

    group: str
    request: int
    operation: int
    outcome: Outcome
    peer_bytes: dict[str, int] = {}


class Adopt(Effect, frozen=True):
    """That call has now been made, and takes the outcome that was announced without it."""

    request: int
    operation: int
    outcome: Outcome


class Drained(Effect, frozen=True):
    """A draining engine has nothing left to finish."""


class Stopped(Effect, frozen=True):
    """After a shutdown, every operation has its outcome."""
