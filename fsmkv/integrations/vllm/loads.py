"""The scheduler's side of receiving: D loads prompts, and P loads the earlier turns of conversations.

A ticket for this very prompt is taken at its word. Any other offer is looked up first, and if it is missing
or holds something else, the server computes the prompt whatever its `kv_load_failure_policy`. So does P if
it fails to load a conversation, which D may give up at any moment.
"""

import enum
import inspect
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.request import Request

import fsmkv
from fsmkv.integrations.vllm import tickets
from fsmkv.integrations.vllm.orders import Cancel, Decline, Hold, Load
from fsmkv.integrations.vllm.server import Server
from fsmkv.integrations.vllm.tickets import Contents, Coordinates, Place, Ticket

logger = init_logger("vllm.fsmkv")

MAX_REDEEMED_TICKETS = 4096
# An offer that has been announced may still be a step away from its source's workers.
MAX_LOOK_UP_SECONDS = 5

_DEFAULT_TIMEOUT = inspect.signature(fsmkv.Engine).parameters["timeout"].default


class _Stage(enum.Enum):
    LOOKING_UP = enum.auto()
    HELD = enum.auto()
    LOADING = enum.auto()
    WITHOUT_OFFER = enum.auto()  # it can only wait for its first sibling


@dataclass
class _Pull:
    """`offered` and `starts` are the offer's range, and `usable` how much of it is this request's."""

    request: Request
    ticket: Ticket
    prompt_key: str
    stage: _Stage
    offered: int = 0
    usable: int = 0
    starts: Sequence[int] = ()
    ranks_that_found: int = 0
    local_tokens: int = 0
    is_lost: bool = False  # during its load


class Loads:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._pulls: dict[str, _Pull] = {}
        self._redeemed: OrderedDict[str, None] = OrderedDict()
        self._first_samples: dict[str, str] = {}  # by their prompt's key, until their pulls end

    def __contains__(self, request: str) -> bool:
        return request in self._pulls

    def admit(self, request: Request) -> None:
        """Every order that makes a server dial comes from here."""
        place = Place.of(request)
        try:
            ticket = self._ticket_of(request, place)
            if not ticket:
                return
            if request.abort_immediately or request.skip_reading_external_kv or not self._can_load(ticket):
                self._decline(ticket)
            else:
                self._hold(request, place, ticket)
        except fsmkv.Error as problem:
            logger.warning("Computing %r here, as %s", request.request_id, problem)

    def hear(self, request: str, aux: bytes | None) -> None:
        """One rank's answer to a look-up. It may yet say that the offer has gone."""
        pull = self._pulls.get(request)
        if not pull:
            return
        if pull.stage is _Stage.LOADING:
            pull.is_lost |= not aux
            return
        if not aux or not (contents := Contents.decode(aux)):
            logger.info("Computing %r here, as its offer was not found", request)
            self.cancel(request)
            return
        pull.ranks_that_found += 1
        if pull.ranks_that_found == len(self._server.sources):
            _keep_apart_by_media(pull.request, tickets.media_digest(contents.media))
            shared = contents.shared_with(pull.request)
            usable = min(shared, pull.request.num_prompt_tokens - 1)
            if usable == contents.tokens or self._server.tables.serves_any_prefix:
                pull.usable = usable
            pull.stage, pull.offered, pull.starts = _Stage.HELD, contents.tokens, contents.starts

    def tokens_to_load(self, request: str, local_tokens: int) -> int | None:
        """None if vLLM is to ask again."""
        pull = self._pulls.get(request)
        if not pull or pull.stage is _Stage.LOADING:
            return 0
        if pull.stage is _Stage.LOOKING_UP or self._awaits_sibling(pull):
            return None
        pull.local_tokens = local_tokens
        least = self._server.options.kv_recompute_threshold if pull.ticket.kind == "conversation" else 0
        return tokens if (tokens := pull.usable - local_tokens) >= least else 0

    def load(self, request: str, blocks: KVCacheBlocks, tokens: int) -> None:
        pull, tables = self._pulls.get(request), self._server.tables
        if not pull or pull.stage is _Stage.LOADING:
            return
        if pull.stage is not _Stage.HELD:
            self.cancel(request)
        elif tokens:
            pull.stage = _Stage.LOADING
            spans = tables.to_load(request, blocks, pull.starts, pull.local_tokens + tokens)
            is_optional = pull.ticket.kind == "conversation"
            self._server.orders.append(Load(request, spans, is_awaited=True, is_optional=is_optional))
        else:
            self._server.orders.append(Load(request, tables.nothing(pull.offered), is_awaited=False))
            self._forget(request)

    def loaded(self, request: str) -> None:
        """No rank writes to its blocks any more. A failed load is not tried again."""
        if (pull := self._forget(request)) and pull.is_lost:
            logger.info("Computing %r here, as its offer has gone", request)
            self._server.tables.discard(pull.request)

    def cancel(self, request: str) -> None:
        if (pull := self._forget(request)) and pull.stage is not _Stage.WITHOUT_OFFER:
            self._server.orders.append(Cancel(request))

    def _ticket_of(self, request: Request, place: Place) -> Ticket | None:
        params, signer = request.kv_transfer_params, self._server.signer
        if not params.get("do_remote_prefill"):
            is_first = not (place.prompt or place.sample)
            ticket = Ticket.read(params["fsmkv"], signer) if params.get("fsmkv") and is_first else None
            return ticket if ticket and ticket.kind == "conversation" else None
        if "fsmkv" in params or not Coordinates.are_in(params):
            return Ticket.read(params.get("fsmkv"), signer)
        sources = Coordinates.read_sources(params, signer)
        if request.request_id.startswith("resp_") and not params.get("transfer_id"):
            raise fsmkv.Error("the Responses API does not tell prefill the router's id for it")
        batch = tickets.streamed_batch(params, str(params.get("remote_request_id")), place.prompt)
        key = tickets.prompt_key(batch, place.prompt)
        return Ticket(key, sources, prompt=place.prompt, samples=[place.sample], kind="stream")

    def _can_load(self, ticket: Ticket) -> bool:
        is_allowed = ticket.kind != "conversation" or self._server.options.bidirectional_kv_xfer
        return is_allowed and self._server.config.parallel_config.prefill_context_parallel_size == 1

    def _decline(self, ticket: Ticket) -> None:
        """That ends the whole batch. A stream is at its second attempt if its prompt has been queued."""
        key = tickets.sample_key(ticket.key, ticket.samples[0])
        for attempt in (0, 1) if ticket.kind == "stream" else (0,):
            self._server.orders.append(Decline(ticket.sources, tickets.attempt_key(key, attempt)))

    def _hold(self, request: Request, place: Place, ticket: Ticket) -> None:
        name = request.request_id
        prompt_key, patience = self._key_and_patience(request, place, ticket)
        if not patience:
            _keep_apart_by_media(request, tickets.media_digest_in(prompt_key))
        key = tickets.sample_key(prompt_key, place.sample)
        if place.sample not in ticket.samples or key in self._redeemed:
            self._pulls[name] = _Pull(request, ticket, prompt_key, _Stage.WITHOUT_OFFER)
            return
        if ticket.kind != "stream":  # whose key a router may use again
            self._redeemed[key] = None
            if len(self._redeemed) > MAX_REDEEMED_TICKETS:
                self._redeemed.popitem(last=False)
        stage, usable = (_Stage.LOOKING_UP, 0) if patience else (_Stage.HELD, ticket.tokens)
        self._first_samples.setdefault(prompt_key, name)
        self._pulls[name] = _Pull(request, ticket, prompt_key, stage, ticket.tokens, usable, ticket.starts)
        self._server.orders.append(Hold(name, ticket.sources, key, patience, ticket.kind == "stream"))

    def _key_and_patience(self, request: Request, place: Place, ticket: Ticket) -> tuple[str, float | None]:
        """The key of this request's prompt, and how long to look it up for, if at all."""
        server, batch = self._server, tickets.batch_of(ticket.key)
        if ticket.kind == "conversation":
            return ticket.key, MAX_LOOK_UP_SECONDS
        if ticket.kind == "stream":
            given: dict[str, Any] = server.config.kv_transfer_config.kv_connector_extra_config
            return tickets.prompt_key(batch, place.prompt), given.get("timeout") or _DEFAULT_TIMEOUT
        if place.prompt != ticket.prompt:
            digest = tickets.prompt_digest(request, server.tokens_to_offer(request))
            return tickets.prompt_key(batch, place.prompt, digest), MAX_LOOK_UP_SECONDS
        if ticket.tokens < request.num_prompt_tokens and ticket.key.endswith(
            tickets.prompt_digest(request, ticket.tokens, self._knows_media(request))
        ):
            return ticket.key, None
        raise fsmkv.Error("its ticket is for another prompt")

    def _knows_media(self, request: Request) -> bool:
        """D may be sent no media at all, and without a prefix cache vLLM may name them after the request."""
        return bool(request.mm_features and self._server.config.cache_config.enable_prefix_caching)

    def _awaits_sibling(self, pull: _Pull) -> bool:
        """The first sample's blocks will be a prefix hit for the others, unless there is state as well."""
        can_share = (
            self._server.config.cache_config.enable_prefix_caching and not self._server.tables.has_state
        )
        return can_share and self._first_samples.get(pull.prompt_key) not in (None, pull.request.request_id)

    def _forget(self, request: str) -> _Pull | None:
        pull = self._pulls.pop(request, None)
        if pull and self._first_samples.get(pull.prompt_key) == request:
            del self._first_samples[pull.prompt_key]
        return pull


def _keep_apart_by_media(request: Request, digest: str) -> None:
    """To a server that is sent no media, any two images of one size would be a hit in the prefix cache."""
    if not request.mm_features and digest != tickets.media_digest([]):
        request.cache_salt = f"{digest}{request.cache_salt or ''}"
        request.block_hashes.clear()
        request.update_block_hashes()
