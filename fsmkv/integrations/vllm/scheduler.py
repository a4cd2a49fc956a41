"""The half in vLLM's scheduler, which turns its hooks into tickets for D and orders for the workers.

A ticket goes from P to D through the router. Any client can write one, and it names addresses for D to dial.
"""

import hashlib
import hmac
import ipaddress
import itertools
import json
import os
import uuid
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus
from vllm.v1.utils import tensor_data

import fsmkv

logger = init_logger("vllm.fsmkv")

MAX_REDEEMED_TICKETS = 4096

_NULL_BLOCK = 0
_DIGEST_DIGITS = 32
_COMPLETED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
_SECRET_VARIABLE = "FSMKV_SECRET"
# The handshake keys the same HMAC with the same secret, and none of its messages begins like this.
_PURPOSE = b"vllm ticket\0"

Secret = str | bytes | Literal[False] | None


class Ticket(msgspec.Struct, frozen=True):
    """Where a prompt's first `tokens` tokens are on offer.

    The key ends in their digest, so a ticket that has been altered to fit another prompt finds no offer.
    The sources are the identities of P's engines, so one from before a restart fails at once.
    """

    key: str
    sources: Annotated[list[str], msgspec.Meta(min_length=1)]
    tokens: Annotated[int, msgspec.Meta(ge=0)]
    signature: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]*\Z")] = ""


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


class Scheduler:
    """A request's ticket lies in its own `kv_transfer_params`, as `offering` or as `pulling`."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig) -> None:
        self.sources: list[str] = []
        self.orders: list[Order] = []
        self._config, self._caches, self._secret = config, caches, secret_of(config)
        # The samples of one prompt (n > 1) all come with its ticket, which only one of them can redeem.
        self._redeemed: deque[str] = deque(maxlen=MAX_REDEEMED_TICKETS)

    def admit(self, request: Request) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            request.kv_transfer_params = None
            return
        request.kv_transfer_params = params = params | {"offering": None, "pulling": None}
        if params.get("do_remote_prefill"):
            params["pulling"] = self._redeem(request)
            params["do_remote_prefill"] = params["pulling"] is not None
        elif params.get("do_remote_decode"):
            params["offering"] = self._issue(request)

    def tokens_to_load(self, request: Request, local_tokens: int) -> int:
        ticket = _unloaded(request)
        return max(0, ticket.tokens - local_tokens) if ticket else 0

    def load(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        if not (ticket := _unloaded(request)):
            return
        request.kv_transfer_params["do_remote_prefill"] = False  # a failed load is not tried again
        if tokens:
            # A block that has a hash is a prefix hit, and other requests may be reading it.
            empty = [
                [block.block_id if block.block_hash is None else _NULL_BLOCK for block in group]
                for group in blocks.blocks
            ]
            spans = self._spans(empty, ticket)
        else:
            spans = [Span(cdiv(ticket.tokens, each.block_size), []) for each in self._caches.transfer_groups]
        self.orders.append(Load(request.request_id, spans, is_awaited=tokens > 0))

    def finish(self, request: Request, blocks: Sequence[list[int]]) -> dict[str, Any] | None:
        """The `kv_transfer_params` for D, if the blocks are to be offered."""
        params = request.kv_transfer_params or {}
        if params.get("pulling") and request.status not in _COMPLETED:
            self.orders.append(Cancel(request.request_id))
        if (ticket := params.get("offering")) and request.status in _COMPLETED:
            self.orders.append(Offer(request.request_id, ticket.key, self._spans(blocks, ticket)))
            return {"do_remote_prefill": True, "fsmkv": _write_ticket(ticket, self._secret)}
        return None

    def _issue(self, request: Request) -> Ticket:
        """D computes the prompt's last token itself, for its logits, and any that a drafter rewrites."""
        tokens = max(0, request.num_prompt_tokens - max(1, self._config.num_reprefillable_tokens))
        forgets = any(group.manager_cls is not FullAttentionManager for group in self._caches.transfer_groups)
        if forgets and tokens and not request.skip_reading_external_kv:
            self._stop_at(request, tokens)
        key = uuid.uuid4().hex + _media_digest(request) + _text_digest(request, tokens)
        return Ticket(key, self.sources, tokens)

    def _stop_at(self, request: Request, tokens: int) -> None:
        """If P went any further, its window would leave behind a block that D needs."""
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = request.prompt_token_ids[:tokens]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        if request.prompt_is_token_ids is not None:
            request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
        del request._all_token_ids[tokens:]
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        request.truncate_block_hashes(self._caches.hash_block_size, self._config.num_hash_lookahead_tokens)

    def _redeem(self, request: Request) -> Ticket | None:
        """Every order that makes D dial comes from here."""
        try:
            ticket = _read_ticket(request.kv_transfer_params.get("fsmkv"), self._secret)
        except fsmkv.Error as problem:
            logger.warning("Computing %r here, as %s", request.request_id, problem)
            return None
        if ticket.key in self._redeemed:
            return None
        if request.abort_immediately:
            self.orders.append(Decline(ticket))
            return None
        if not self._is_for(request, ticket):
            # It is not declined, since it may be for another prompt of the same batch.
            logger.warning("Computing %r here, as its ticket is for another prompt", request.request_id)
            return None
        self._redeemed.append(ticket.key)
        self.orders.append(Hold(request.request_id, ticket))
        return ticket

    def _is_for(self, request: Request, ticket: Ticket) -> bool:
        if ticket.tokens >= request.num_prompt_tokens:
            return False
        # D may be sent no media at all, and without a prefix cache vLLM may name them after the request.
        knows_media = request.mm_features and self._config.cache_config.enable_prefix_caching
        media = _media_digest(request) if knows_media else ""
        return ticket.key.endswith(media + _text_digest(request, ticket.tokens))

    def _spans(self, blocks: Sequence[list[int]], ticket: Ticket) -> list[Span]:
        """In each group, the ticket's blocks after the last null one. A window's are padded with those."""
        spans = []
        for number, group in zip(self._caches.transfer_group_ids, self._caches.transfer_groups, strict=True):
            listed = blocks[number][: cdiv(ticket.tokens, group.block_size)]
            tail = list(itertools.takewhile(lambda block: block != _NULL_BLOCK, reversed(listed)))
            spans.append(Span(len(listed) - len(tail), tail[::-1]))
        return spans


def _unloaded(request: Request) -> Ticket | None:
    params = request.kv_transfer_params
    return params["pulling"] if params and params.get("do_remote_prefill") else None


def _text_digest(request: Request, tokens: int) -> str:
    """Where a prompt comes as embeddings, its token ids are all 0."""
    adapter = request.lora_request.lora_name if request.lora_request else None
    ids = array("q", request.all_token_ids[:tokens]).tobytes()
    embeddings = b"" if request.prompt_embeds is None else tensor_data(request.prompt_embeds[:tokens])
    return _digest((tokens, adapter), ids, embeddings)


def _media_digest(request: Request) -> str:
    """All images of one size have the same token ids."""
    return _digest([feature.mm_hash or feature.identifier for feature in request.mm_features])


def _digest(facts: object, *contents: bytes | memoryview) -> str:
    return hashlib.sha256(b"".join([ascii(facts).encode(), *contents])).hexdigest()[:_DIGEST_DIGITS]


def secret_of(config: VllmConfig) -> Secret:
    given = config.kv_transfer_config.kv_connector_extra_config
    chosen: Secret = given.get("secret", os.environ.get(_SECRET_VARIABLE))
    return chosen


def _write_ticket(ticket: Ticket, secret: Secret) -> object:
    """As plain data, and signed if there is a secret."""
    signature = _signature(ticket, secret) if secret else ""
    return msgspec.to_builtins(msgspec.structs.replace(ticket, signature=signature))


def _read_ticket(data: object, secret: Secret) -> Ticket:
    """A ticket on which D may act. For any other, the `Error` says why not."""
    try:
        ticket = msgspec.convert(data, Ticket, strict=False)  # some routers turn every number into a float
    except (msgspec.ValidationError, UnicodeError) as problem:
        raise fsmkv.Error(f"it has no ticket from fsmkv: {problem}") from None
    if secret:
        if not ticket.signature:
            raise fsmkv.Error("its ticket is not signed: give prefill this server's secret")
        if not hmac.compare_digest(ticket.signature, _signature(ticket, secret)):
            raise fsmkv.Error("its ticket has been altered, or was signed with another secret")
    elif secret is None and (beyond := [each for each in ticket.sources if not _is_loopback(each)]):
        raise fsmkv.Error(
            f"its ticket names {beyond[0]!r:.80}, which is not a loopback address, and there is no secret: "
            'give both servers one in FSMKV_SECRET, or set "secret": false to trust the network'
        )
    return ticket


def _signature(ticket: Ticket, secret: str | bytes) -> str:
    """Of the values and not their text, which a router is free to rewrite."""
    key = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
    signed = json.dumps([ticket.key, ticket.sources, ticket.tokens]).encode()
    return hmac.digest(key, _PURPOSE + signed, "sha256").hex()


def _is_loopback(source: str) -> bool:
    """No name is looked up, since its owner could give another answer to the dial."""
    address = source.partition("/")[0]  # the part of an identity that is dialled
    host = address.rpartition(":")[0].removeprefix("[").removesuffix("]")
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    # Older releases of ipaddress do not look inside ::ffff:127.0.0.1.
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
