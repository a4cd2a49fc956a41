"""The records, events and effects of a relay, which turns layer signals into `ready()` calls.

Their field names and tags are in traces.
"""

from typing import ClassVar

import attrs
import msgspec

from fsmkv.entities.outcome import Status
from fsmkv.machines.signals import LAYER_SIGNAL, SignalState, SignalTrigger
from fsmkv.machines.table import Table

STEPS = 100_003  # the step word counts modulo this
HALF_THE_STEPS = STEPS // 2  # a step further ahead than this is taken to be behind
UNSET = -1  # in either word

MAX_FOLLOWED_REQUESTS = 1 << 16
MAX_BATCH_SLOTS = 1 << 16
MAX_CHUNKS_A_MESSAGE = 512
MAX_CHUNKS_REMEMBERED = 8  # for each slot

Chunk = tuple[int, int, int]  # slot, tokens before it, tokens in it


@attrs.frozen
class RelaySettings:
    layers: int
    block_tokens: int
    timeout: float


@attrs.define
class FollowedRequest:
    table: ClassVar[Table[SignalState, SignalTrigger]] = LAYER_SIGNAL

    id: int
    key: str
    followed_at: float
    end: int | None
    last: bool
    step: int | None = None  # counted as the core's, if it follows the words
    slot: int | None = None  # if it follows the queue
    since: float = 0.0
    state: SignalState = SignalState.NEW
    layers: int = 0  # are written of its step, or of its latest chunk
    reach: int = 0  # the token at which that chunk ends


@attrs.frozen
class ChunkSignal:
    """The latest signal of one chunk."""

    cached: int
    reach: int
    layers: int
    sent_after: float


@attrs.define
class RelayCore:
    settings: RelaySettings
    requests: dict[int, FollowedRequest] = attrs.Factory(dict)
    heard_at: float = 0.0
    lost: str | None = None  # what became of the producer, while there is no other
    lost_at: float = 0.0

    # Steps are counted without a wrap, so that they can be compared. Modulo STEPS they are the producer's.
    step: int = UNSET
    first_step: int = 0  # of this producer and this numbering
    layers: int = 0
    is_unset: bool = True

    # The queue's latest signals, by slot.
    slots: dict[int, list[ChunkSignal]] = attrs.Factory(dict)
    slots_since: float = 0.0  # a request that is older was another producer's


# Events


class RelayEvent(msgspec.Struct, frozen=True, tag=True):
    pass


class StepFollowed(RelayEvent, frozen=True):
    request: int
    key: str
    step: int
    end: int | None = None
    last: bool = True


class SlotFollowed(RelayEvent, frozen=True):
    request: int
    key: str
    slot: int
    since: float
    end: int
    last: bool = True


class Dropped(RelayEvent, frozen=True):
    request: int
    cause: str


class WordsRead(RelayEvent, frozen=True):
    """The layer is that step's, or unset."""

    step: int
    layer: int


class MessageRead(RelayEvent, frozen=True):
    layer: int
    chunks: tuple[Chunk, ...]
    sent_after: float  # the last moment at which it is known not to have been in the queue


class ProducerFound(RelayEvent, frozen=True):
    step: int  # the word now
    first: int  # its first step, which may be the next


class ProducerLost(RelayEvent, frozen=True):
    cause: str


class RelayTick(RelayEvent, frozen=True, tag="Tick"):
    pass


# Effects


class RelayEffect(msgspec.Struct, frozen=True, tag=True):
    pass


class Declare(RelayEffect, frozen=True):
    """The arguments of a `ready()` call."""

    request: int
    layers: int
    end: int | None
    last: bool


class Finish(RelayEffect, frozen=True):
    request: int
    status: Status
    reason: str
