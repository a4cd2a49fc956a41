"""What a run's processes tell each other. Times are the sender's `time.monotonic()`."""

from typing import TypeVar

import msgspec

from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.sides import Place, Role
from fsmkv.cli.run.summary import Summary
from fsmkv.cli.workload import Request


class Site(msgspec.Struct, frozen=True):
    """The options of a rank's engine that are its own host's business."""

    listen: str
    advertise: str | None
    secret: bytes
    record: bytes | None
    """The folder for traces, as the file system spells it."""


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

    @property
    def key(self) -> str:
        return f"request-{self.number}"


class Sent(Message, frozen=True):
    """A prefill rank has its blocks back."""

    number: int
    failure: str | None
    first_written_at: float
    last_written_at: float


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


class Stopped(Message, frozen=True):
    """The sender cannot go on."""

    cause: str


AnyMessage = (
    (Posting | Joining | Proposal | Finished)
    | (Start | Listening | Clock | Meet | Ready)
    | (Serve | Sent | Received | Stopped)
)
Expected = TypeVar("Expected", bound=Message)


def narrow(message: Message, kind: type[Expected]) -> Expected:
    """The message, which the order of the conversation says is of this kind."""
    if not isinstance(message, kind):
        raise TypeError(f"expected {kind.__name__}, but got {message!r}")
    return message
