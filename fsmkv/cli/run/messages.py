"""What a run's processes tell each other, and the `Summary` in which it ends.

Times are the sender's `time.monotonic()`. A message may come from another host, so it is never a pickle.
"""

import enum
import math
import socket
import struct
from multiprocessing.connection import Connection
from typing import TypeVar

import msgspec

from fsmkv.cli import children
from fsmkv.cli.run.models import Parallelism
from fsmkv.cli.run.plan import Place, Plan, Role
from fsmkv.trace.record import MAX_TRACE_BYTES
from fsmkv.workload.requests import Request

MAX_MESSAGE_BYTES = 16 << 20


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    max: float


class SoakCheck(enum.StrEnum):
    """What a run with faults requires."""

    BYTES = "bytes"
    OUTCOMES = "outcomes"
    SUCCESS = "success"
    RECOVERY = "recovery"
    HELD = "held"
    MEMORY = "memory"
    DESCRIPTORS = "descriptors"
    THREADS = "threads"
    SEGMENTS = "segments"
    TRACES = "traces"


class CutManner(enum.StrEnum):
    SHUT_DOWN = enum.auto()
    UNLINK = enum.auto()
    CORRUPT = enum.auto()


class Strike(enum.StrEnum):
    """What a rank has really done to itself."""

    SHUTDOWN = enum.auto()
    UNLINK = enum.auto()
    STRAY_BYTES = enum.auto()
    STRAY_BYTES_IN_PAYLOAD = enum.auto()
    CANCEL = enum.auto()
    WITHDRAWAL = enum.auto()
    INTERRUPT_IN_OFFER = enum.auto()
    INTERRUPT_IN_PUSH = enum.auto()
    INTERRUPT_IN_PULL = enum.auto()
    INTERRUPT_IN_EXPECT = enum.auto()
    INTERRUPT_IN_READY = enum.auto()
    INTERRUPT_IN_CANCEL = enum.auto()
    INTERRUPT_IN_WITHDRAW = enum.auto()
    INTERRUPT_IN_POLL = enum.auto()


class Usage(msgspec.Struct):
    """Of one process."""

    memory_bytes: int
    descriptors: int
    threads: int
    segments: int


class SoakReport(msgspec.Struct, frozen=True, kw_only=True):
    """What the faults were, and what came of them."""

    kills: int
    pauses: int
    cuts: int
    cancels: int
    busy_spells: int
    struck: dict[Strike, int]
    corrupted_requests: int
    statuses: dict[str, int]
    calm_requests: int
    audits: int
    growth: Usage
    replayed_events: int
    traces: str | None
    breaches: dict[SoakCheck, str]


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """A run's result. These are the fields of `--json`, which `specs/commands.md` explains."""

    requests: int
    ok: int
    failed: int
    prompt_tokens: int
    hit_tokens: int
    bytes: int
    model: str
    prefill: Parallelism
    decode: Parallelism
    transport: str
    token_bytes: int
    replicas: int
    pool_tokens: int
    peak_in_flight: int
    seconds: float
    transfer_seconds: float
    bytes_per_second: float
    latency_seconds: Percentiles | None
    end_to_end_seconds: Percentiles | None
    failures: list[str]
    error: str | None
    faults: SoakReport | None = None


class HostOptions(msgspec.Struct, frozen=True):
    """The options of a rank's engine that are its own host's business."""

    listen: str
    advertise: str | None
    secret: bytes
    record: bytes | None
    """The folder for traces, as the file system spells it."""
    record_limit: int = MAX_TRACE_BYTES


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Assignment(Message, frozen=True):
    """To a rank, from its parent."""

    place: Place
    host_options: HostOptions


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


class Addresses(Message, frozen=True):
    """To every rank: where all of them are."""

    prefill: list[str]
    decode: list[str]


class Ready(Message, frozen=True):
    """A rank's answer to `Addresses`."""

    transports: set[str]
    """Those that its links to prefill took."""


class Serve(Message, frozen=True):
    """To every rank, in the same order: a request."""

    number: int
    request: Request
    timeout: float | None = None
    withdraws: bool = False
    """Whether decode gives its turn back once, and pulls again."""

    @property
    def key(self) -> str:
        return f"request-{self.number}"


class CancelOne(Message, frozen=True):
    """To one rank: cancel one of the operations that are open."""

    choice: int


class CutLink(Message, frozen=True):
    """To one rank."""

    choice: int
    manner: CutManner


class BeBusy(Message, frozen=True):
    """To one rank: for so long, run Python beside the engine, and raise from a signal's handler."""

    seconds: float


class UnlinkAll(Message, frozen=True):
    """To every rank, once no request is in flight: unlink."""


class Leftovers(Message, frozen=True):
    """A rank's answer to `UnlinkAll`: what should not be there, and what has struck in its life so far."""

    operations: int
    blocks: int
    links: int
    struck: dict[Strike, int]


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
    (Assignment | Joining | Proposal | Finished)
    | (Start | Listening | Clock | Addresses | Ready)
    | (Serve | Sent | Received | Stopped)
    | (CancelOne | CutLink | BeBusy | UnlinkAll | Leftovers)
)
Expected = TypeVar("Expected", bound=Message)

_DECODER: msgspec.msgpack.Decoder[AnyMessage] = msgspec.msgpack.Decoder(AnyMessage)


def send(connection: Connection, message: Message) -> None:
    """If the other end has gone, `receive` will say so, after whatever it said last."""
    try:
        connection.send_bytes(msgspec.msgpack.encode(message))
    except OSError:
        children.hang_up(connection)


def receive(connection: Connection) -> AnyMessage:
    """Raises `EOFError` once the other end has gone, or makes no sense."""
    try:
        return _DECODER.decode(connection.recv_bytes(MAX_MESSAGE_BYTES))
    except (OSError, msgspec.DecodeError) as error:
        raise EOFError from error


def set_timeout(connection: Connection, seconds: float) -> None:
    """An end that keeps a `send` or a `receive` waiting for this long counts as gone."""
    timeval = struct.pack("ll", math.ceil(seconds), 0)
    with children.as_socket(connection) as end:
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            end.setsockopt(socket.SOL_SOCKET, option, timeval)


def narrow(message: Message, kind: type[Expected]) -> Expected:
    """The message, which the order of the conversation says is of this kind."""
    if not isinstance(message, kind):
        raise TypeError(f"expected {kind.__name__}, but got {message!r}")
    return message
