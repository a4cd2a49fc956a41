"""What the scheduler tells its workers with each step, and what they answer beyond vLLM's own reports.

A *stream* is an offer that is made before its prompt is computed, and grows with each chunk. It begins again,
under the key of its next *attempt*, whenever its prompt enters or leaves P's queue.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata


class Span(NamedTuple):
    """A range of tokens in one cache group. `blocks` begins with the one that covers `start`."""

    start: int
    end: int
    blocks: list[int]


class Offer(NamedTuple):
    """Offer a finished request's blocks under each of `keys`, once `step` has written them."""

    request: str
    keys: list[str]
    spans: list[Span]
    step: int
    aux: bytes = b""
    lease: float | None = None


class Open(NamedTuple):
    """Begin a stream's attempt. It has no `aux` while its prompt is queued."""

    key: str
    starts: list[int]
    aux: bytes


class Extend(NamedTuple):
    """Add to a stream what `step` writes, which is the one that carries this order."""

    key: str
    spans: list[Span]
    step: int


class Finish(NamedTuple):
    """Add to each of a finished request's streams the rest of it, once `step` has written that."""

    request: str
    rests: dict[str, list[Span]]
    step: int


class Retract(NamedTuple):
    key: str


class Refuse(NamedTuple):
    key: str


class Hold(NamedTuple):
    """Keep the source's lease while the request is queued.

    With `patience`, it is also a look-up: the worker reports what is on offer within that time.
    """

    request: str
    sources: list[str]
    key: str
    patience: float | None = None
    is_stream: bool = False


class Load(NamedTuple):
    """Give a held pull its blocks. After a full prefix hit there are none, and vLLM does not wait.

    If it `is_optional`, its failure is a finding that the offer has gone, and no matter for vLLM's policy.
    """

    request: str
    spans: list[Span]
    is_awaited: bool
    is_optional: bool = False


class Cancel(NamedTuple):
    request: str


class Decline(NamedTuple):
    sources: list[str]
    key: str


Order = Offer | Open | Extend | Finish | Retract | Refuse | Hold | Load | Cancel | Decline


@dataclass
class Orders(KVConnectorMetadata):
    """`step` is this step's number, if it writes blocks that may be offered."""

    listed: list[Order]
    step: int | None


@dataclass
class Findings(KVConnectorWorkerMetadata):
    """Look-ups' answers from each rank: a request, and the offer's `aux` or None if there is no offer."""

    listed: list[tuple[str, bytes | None]] = field(default_factory=list)

    def aggregate(self, other: "Findings") -> Self:
        return type(self)(self.listed + other.listed)
