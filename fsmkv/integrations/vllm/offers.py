"""The scheduler's side of sending: P offers prompts, and D offers the finished turns of conversations."""

import enum
import uuid
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from fsmkv.integrations.vllm import tickets
from fsmkv.integrations.vllm.orders import Extend, Finish, Offer, Open, Refuse, Retract
from fsmkv.integrations.vllm.server import Server
from fsmkv.integrations.vllm.tickets import Contents, Coordinates, Place, Ticket

MAX_REMEMBERED_BATCHES = 4096

# Finished turns make way for new requests, so that this share of the cache stays free.
MIN_FREE_PERCENT = 10

Params = dict[str, Any]
BlockTables = Sequence[list[int]]


class _Stage(enum.Enum):
    RUNNING = enum.auto()
    OFFERED = enum.auto()
    RETRACTED = enum.auto()


@dataclass
class _Stream:
    """`ends` is how far it has been declared, in each cache group."""

    first_key: str
    ends: list[int]
    attempt: int = 0

    @property
    def key(self) -> str:
        return tickets.attempt_key(self.first_key, self.attempt)

    @property
    def next_key(self) -> str:
        return tickets.attempt_key(self.first_key, self.attempt + 1)


@dataclass
class _Prompt:
    """One sample, the leader, computes a prompt. Its blocks are offered to all that came while it ran.

    `samples` also has those of earlier leaders, since the ticket must list them all. `last_step` is 0 while
    the leader is queued.
    """

    leader: str
    ticket: Ticket
    digest: str
    samples: list[int]
    aux: bytes = b""
    keys: list[str] = field(default_factory=list)
    streams: list[_Stream] = field(default_factory=list)
    last_step: int = 0
    stage: _Stage = _Stage.RUNNING

    def opening(self, stream: _Stream) -> Open:
        """D takes blocks only once P has some, or both could be full and wait for each other."""
        return Open(stream.key, self.ticket.starts, self.aux if self.last_step else b"")


class Prompts:
    """The offers of the requests that came with `do_remote_decode`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._by_request: dict[str, _Prompt] = {}
        self._batches: OrderedDict[str, dict[int, _Prompt]] = OrderedDict()
        # A client can choose a stream's key, and two prompts must never have the same one.
        self._taken_keys: set[str] = set()

    def admit(self, request: Request) -> None:
        place, server = Place.of(request), self._server
        tokens = server.tokens_to_offer(request)
        if request.skip_reading_external_kv and not server.tables.serves_any_prefix:
            tokens = 0  # it wants the logits of its whole prompt, so it cannot stop where D would begin
        prompt = self._by_request[request.request_id] = self._prompt_of(request, place, tokens)
        key = tickets.sample_key(prompt.ticket.key, place.sample)
        prompt.samples.append(place.sample)
        prompt.keys.append(key)
        if prompt.ticket.kind == "stream":
            self._taken_keys.add(key)
            prompt.streams.append(_Stream(key, prompt.ticket.starts))
            server.orders.append(prompt.opening(prompt.streams[-1]))
        if prompt.leader != request.request_id:
            if not (request.mm_features or request.skip_reading_external_kv):
                self._stop_at(request, 1)  # vLLM wants a token from it, which nobody reads
        elif tokens and not server.tables.serves_any_prefix:
            self._stop_at(request, tokens)

    def note_step(self, step: int, batch: SchedulerOutput) -> bool:
        """Whether this step writes blocks that will be offered."""
        for prompt in self._led_by(batch.preempted_req_ids or ()):
            self._begin_again(prompt, 0)
        running = self._led_by(batch.num_scheduled_tokens)
        for prompt in running:
            if not prompt.last_step:
                self._begin_again(prompt, step)
            prompt.last_step = step
        if any(prompt.streams for prompt in running):
            new, old = batch.scheduled_new_reqs, batch.scheduled_cached_reqs
            before = {each.req_id: each.num_computed_tokens for each in new}
            before |= zip(old.req_ids, old.num_computed_tokens, strict=True)
            for prompt in running:
                self._extend(prompt, before[prompt.leader] + batch.num_scheduled_tokens[prompt.leader])
        return bool(running)

    def finish(self, request: Request, tables: BlockTables) -> tuple[bool, Params | None]:
        """Whether its blocks are on offer, and the `kv_transfer_params` for D."""
        if not (prompt := self._by_request.get(request.request_id)):
            return False, None
        if prompt.leader != request.request_id:
            del self._by_request[request.request_id]
        elif _has_completed(request) and self._offer(prompt, tables):
            prompt.stage = _Stage.OFFERED
            return True, self._params(prompt)
        else:
            self._retract(prompt)
        is_served = _has_completed(request) and prompt.stage is not _Stage.RETRACTED
        return False, self._params(prompt) if is_served else None

    def release(self, request: str) -> None:
        if (prompt := self._by_request.get(request)) and prompt.stage is not _Stage.RUNNING:
            del self._by_request[request]
            self._taken_keys.difference_update(prompt.keys)
            prompt.aux = b""  # the rest is remembered with its batch

    def _prompt_of(self, request: Request, place: Place, tokens: int) -> _Prompt:
        digest, batch = tickets.prompt_digest(request, tokens), self._batches.pop(place.http_id, {})
        earlier = batch.get(place.prompt)
        if earlier and (earlier.digest != digest or place.sample in earlier.samples):
            earlier, batch = None, {}  # another HTTP request has had the same id
        ticket = earlier.ticket if earlier else self._issue(request, place, tokens, digest, batch)
        if tickets.sample_key(ticket.key, place.sample) in self._taken_keys:
            key = tickets.prompt_key(uuid.uuid4().hex, place.prompt, digest)
            earlier, ticket = None, msgspec.structs.replace(ticket, key=key, kind="prompt")
        if earlier and earlier.stage is _Stage.RUNNING:
            prompt = earlier
        else:
            is_looked_up = ticket.kind == "stream" or place.prompt > 0
            aux = Contents.of(request, tokens, ticket.starts).encode() if is_looked_up else b""
            prompt = _Prompt(request.request_id, ticket, digest, earlier.samples if earlier else [], aux)
        self._batches[place.http_id] = batch | {place.prompt: prompt}
        if len(self._batches) > MAX_REMEMBERED_BATCHES:
            self._batches.popitem(last=False)
        return prompt

    def _issue(
        self, request: Request, place: Place, tokens: int, digest: str, batch: dict[int, _Prompt]
    ) -> Ticket:
        server, params = self._server, request.kv_transfer_params
        facts = server.sources, tokens, server.tables.starts(tokens), place.prompt
        if server.options.transfer_mode == "push" or params.get("transfer_id"):
            name = tickets.streamed_batch(params, place.http_id, place.prompt)
            return Ticket(tickets.prompt_key(name, place.prompt), *facts, kind="stream")
        name = next((tickets.batch_of(each.ticket.key) for each in batch.values()), uuid.uuid4().hex)
        return Ticket(tickets.prompt_key(name, place.prompt, digest), *facts)

    def _stop_at(self, request: Request, tokens: int) -> None:
        """Shorten the prompt. If P went any further, its state or its window would be of no use to D."""
        if request.prompt_token_ids is not None:
            del request.prompt_token_ids[tokens:]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        if request.prompt_is_token_ids is not None:
            request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
        del request._all_token_ids[tokens:]
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        lookahead = self._server.config.num_hash_lookahead_tokens
        request.truncate_block_hashes(self._server.caches.hash_block_size, lookahead)

    def _led_by(self, requests: Iterable[str]) -> list[_Prompt]:
        prompts = ((request, self._by_request.get(request)) for request in requests)
        return [prompt for request, prompt in prompts if prompt and prompt.leader == request]

    def _extend(self, prompt: _Prompt, computed: int) -> None:
        for stream in prompt.streams:
            spans = self._server.tables.settled(
                prompt.leader, stream.ends, min(computed, prompt.ticket.tokens)
            )
            if any(span.blocks for span in spans):
                stream.ends = [span.end for span in spans]
                self._server.orders.append(Extend(stream.key, spans, prompt.last_step))

    def _begin_again(self, prompt: _Prompt, step: int) -> None:
        """It leaves the queue in this step, or with 0 goes back to it and loses its blocks."""
        orders = self._server.orders
        for stream in prompt.streams:
            if (unsent := prompt.opening(stream)) in orders:
                orders.remove(unsent)
            else:
                orders.append(Retract(stream.key))
                stream.attempt += 1
            stream.ends = prompt.ticket.starts
        prompt.last_step = step
        orders += map(prompt.opening, prompt.streams)

    def _offer(self, prompt: _Prompt, tables: BlockTables) -> bool:
        server, ticket = self._server, prompt.ticket
        spans = server.tables.spans(tables, ticket.starts, ticket.tokens)
        if not server.tables.is_whole(spans):
            return False
        if prompt.streams:
            rests = {
                each.key: server.tables.spans(tables, each.ends, ticket.tokens) for each in prompt.streams
            }
            server.orders.append(Finish(prompt.leader, rests, prompt.last_step))
        else:
            server.orders.append(Offer(prompt.leader, prompt.keys, spans, prompt.last_step, prompt.aux))
        return True

    def _retract(self, prompt: _Prompt) -> None:
        prompt.stage = _Stage.RETRACTED
        for stream in prompt.streams:
            self._server.orders += Retract(stream.key), Refuse(stream.next_key)
        self.release(prompt.leader)

    def _params(self, prompt: _Prompt) -> Params:
        server, ticket = self._server, msgspec.structs.replace(prompt.ticket, samples=list(prompt.samples))
        params = {"do_remote_prefill": True, "fsmkv": ticket.write(server.signer)}
        if server.options.transfer_mode == "push":
            params["transfer_mode"] = "push"
        if ticket.kind == "stream" or "transfer_mode" in params:
            stages = server.config.parallel_config.pipeline_parallel_size
            params |= msgspec.structs.asdict(Coordinates.of(server.sources, stages, server.signer))
        return params


@dataclass
class _Turn:
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_step: int = 0
    stage: _Stage = _Stage.RUNNING


class Conversations:
    """D keeps a finished request's blocks on offer, for P to begin the next turn with."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._running: dict[str, _Turn] = {}
        self._finished: dict[str, _Turn] = {}  # the oldest first

    def admit(self, request: Request) -> None:
        place, server = Place.of(request), self._server
        # An answer has one ticket. And with a drafter, only the worker knows which slot has the state.
        is_in_doubt = server.tables.has_state and server.config.speculative_config
        if server.options.bidirectional_kv_xfer and not (
            place.is_one_of_several or place.prompt or is_in_doubt
        ):
            self._running[request.request_id] = _Turn()

    def note_step(self, step: int, batch: SchedulerOutput) -> bool:
        """Whether this step writes blocks that may be offered."""
        running = self._running.keys() & batch.num_scheduled_tokens.keys()
        for request in running:
            self._running[request].last_step = step
        return bool(running)

    def finish(self, request: Request, tables: BlockTables) -> tuple[bool, Params | None]:
        server, turn = self._server, self._running.pop(request.request_id, None)
        if not turn or not _has_completed(request):
            return False, None
        tokens = request.num_computed_tokens
        if not server.tables.has_state:  # which a step that is already under way moves on regardless
            tokens -= request.num_in_flight_tokens
        starts = server.tables.starts(tokens)
        spans = server.tables.spans(tables, starts, tokens)
        if not 0 < tokens <= request.num_tokens or not server.tables.is_whole(spans):
            return False, None
        aux, lease = Contents.of(request, tokens, starts).encode(), server.options.decoder_kv_blocks_ttl
        server.orders.append(Offer(request.request_id, [turn.key], spans, turn.last_step, aux, lease))
        turn.stage, self._finished[request.request_id] = _Stage.OFFERED, turn
        ticket = Ticket(turn.key, server.sources, tokens, kind="conversation")
        return True, {
            "do_remote_prefill": False,
            "do_remote_decode": True,
            "fsmkv": ticket.write(server.signer),
        }

    def make_room(self, tokens: int) -> None:
        """Give up the oldest turn if blocks are short, with a request of so many tokens waiting for them."""
        oldest = next(iter(self._finished.values()), None)
        if (
            oldest
            and oldest.stage is _Stage.OFFERED
            and self._server.tables.free_percent(tokens) < MIN_FREE_PERCENT
        ):
            oldest.stage = _Stage.RETRACTED
            self._server.orders.append(Retract(oldest.key))

    def release(self, request: str) -> None:
        self._finished.pop(request, None)


def _has_completed(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
