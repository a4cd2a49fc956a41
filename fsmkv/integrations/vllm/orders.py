"""What a scheduler and its workers tell each other."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from fsmkv.integrations.vllm.tickets import Ticket


class Span(NamedTuple):
    """A request's blocks in one cache group, after the first `skipped`."""

    skipped: int
    blocks: list[int]


class Offer(NamedTuple):
    request: str
    key: str
    spans: list[Span]


class Hold(NamedTuple):
    """Keep P's lease while the request is queued."""

    request: str
    ticket: Ticket


class Load(NamedTuple):
    """Give a held pull its blocks. After a full prefix hit there are none, and vLLM does not wait."""

    request: str
    spans: list[Span]
    is_awaited: bool


class Cancel(NamedTuple):
    request: str


class Decline(NamedTuple):
    ticket: Ticket


Order = Offer | Hold | Load | Cancel | Decline


@dataclass
class Orders(KVConnectorMetadata):
    listed: list[Order]


@dataclass
class Address(KVConnectorHandshakeMetadata):
    address: str
