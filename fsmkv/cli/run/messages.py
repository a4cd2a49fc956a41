"""What a run's processes tell each other. Times are the sender's `time.monotonic()`."""

from typing import TypeVar

import msgspec

from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.sides import Place, Role
from fsmkv.cli.run.summary import Summary
from fsmkv.cli.workload import Request
from fsmkv.trace.record import MAX_TRACE_BYTES


class Site(msgspec.Struct, frozen=True):
    """The options of a rank's engine that are its own host's business."""

    listen: str
    advertise: str | None
    secret: bytes
    record: bytes | None
    """The folder for traces, as the file system spells it."""
    record_limit: int = MAX_TRACE_BYTES


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Posting(Message, frozen=True):
    """To a rank, from its parent."""

    place: Place
    site: Site


class Joining(Message, frozen=True):
    """To the router, from a process of an MPI job."""

    number: int


class Proposal(Message, frozen=True):
    """To the router, from the other host. The answer is `Start`, with the plan that fits both."""

    role: Role
    plan: Plan
    workload: bytes
    """A digest of its requests."""


class Finished(Message, frozen=True):
    """To the other host, last."""

    summary: Summary


class Start(Message, frozen=True):
    """To a rank, first: make an engine and a pool."""

    plan: Plan


class Listening(Message, frozen=True):
    """A rank's answer to `Start`."""

    address: str


class Clock(Message, frozen=True):
    """To a rank, which answers in kind."""

    now: float


class Meet(Message, frozen=True):
    """To every rank: where all of them are."""

    prefill: list[str]
    decode: list[str]


class Ready(Message, frozen=True):
    """A rank's answer to `Meet`."""

    transports: set[str]
    """Those that its links to prefill took."""


class Serve(Message, frozen=True):
    """To every rank, in the same order: a request."""

    number: int
    request: Request
    timeout: float | None = None

    @property
    def key(self) -> str:
        return f"request-{self.number}"


class CancelOne(Message, frozen=True):
    """To one rank: cancel one of the operations that are open."""

    choice: int


class CutLink(Message, frozen=True):
    """To one rank."""

    choice: int
    by_unlinking: bool


class LetGo(Message, frozen=True):
    """To every rank, once no request is in flight: unlink."""


class Holdings(Message, frozen=True):
    """A rank's answer to `LetGo`: what should not be there."""

    operations: int
    blocks: int
    links: int


class Sent(Message, frozen=True):
    """A prefill rank has its blocks back."""

    number: int
    failure: str | None
    first_written_at: float
    last_written_at: float
    status: str = "OK"


class Received(Message, frozen=True):
    """A decode rank has checked a request's blocks, or given up on them."""

    number: int
    failure: str | None
    hit_tokens: int
    nbytes: int
    asked_at: float
    landed_at: float
    busy_seconds: float
    """Copying and confirming, without the waits for prefill that lie between a streamed transfer's pieces."""
    status: str = "OK"
    wrong: str | None = None
    """What was amiss although the outcome was OK."""


class Stopped(Message, frozen=True):
    """The sender cannot go on."""

    cause: str
    by_surplus_outcome: bool = False


AnyMessage = (
    (Posting | Joining | Proposal | Finished)
    | (Start | Listening | Clock | Meet | Ready)
    | (Serve | Sent | Received | Stopped)
    | (CancelOne | CutLink | LetGo | Holdings)
)
Expected = TypeVar("Expected", bound=Message)


def narrow(message: Message, kind: type[Expected]) -> Expected:
    """The message, which the order of the conversation says is of this kind."""
    if not isinstance(message, kind):
        raise TypeError(f"expected {kind.__name__}, but got {message!r}")
    return message
