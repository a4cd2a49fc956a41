"""How two servers agree on what moves: the ticket in `kv_transfer_params`, the keys, and an offer's contents.

One HTTP request is a *batch* of prompts, each with one sample or more, and vLLM makes a request of every
sample. Each has an offer of its own, so it can be decoded on any data-parallel rank. A router carries only
one ticket for the batch, and D derives the other keys from it.
"""

import hashlib
import re
from array import array
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import msgspec
import numpy as np
from vllm.v1.request import Request
from vllm.v1.utils import tensor_data

import fsmkv
from fsmkv.integrations.servers import Signer, address_of, bracketed, host_of

MAX_NAMED_RANKS = 1024
MAX_HOST_CHARACTERS = 253

_DIGEST_DIGITS = 32
_ENGINE_ID_PREFIX = "fsmkv+"
# vLLM puts a sample's number before an id, and a prompt's number and eight random digits after it.
_SAMPLE = re.compile(r"(?:(\d{1,9})_)?(.*)", re.DOTALL)
_COMPLETION = re.compile(r"cmpl-(.+?)-(\d{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)
_OTHER = re.compile(r"(?:chatcmpl-|generate-tokens-)?(.*?)(?:-[0-9a-f]{8})?", re.DOTALL)

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Ranks = Annotated[int, msgspec.Meta(ge=1, le=MAX_NAMED_RANKS)]
_Shape = TypeVar("_Shape")


class Place(NamedTuple):
    """A request's place in its batch. `http_id` is the router's `X-Request-Id`, if it sent one."""

    http_id: str
    prompt: int
    sample: int
    is_one_of_several: bool

    @classmethod
    def of(cls, request: Request) -> Self:
        sample, rest = _groups(_SAMPLE, request.request_id)
        http_id, prompt = _groups(_COMPLETION, rest) or (*_groups(_OTHER, rest), "0")
        return cls(http_id, int(prompt), int(sample or 0), bool(sample))


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    found = pattern.fullmatch(text)
    return found.groups("") if found else ()


def prompt_key(batch: str, prompt: int, digest: str = "") -> str:
    return f"{batch}.{prompt}.{digest}"


def sample_key(key: str, sample: int) -> str:
    return f"{key}.{sample}" if sample else key


def attempt_key(key: str, attempt: int) -> str:
    return f"{key}+{attempt}" if attempt else key


def batch_of(key: str) -> str:
    return key.partition(".")[0]


def streamed_batch(params: dict[str, Any], http_id: str, prompt: int) -> str:
    """The name that P and D each derive, when neither has heard from the other."""
    # vLLM appends each prompt's number to a `transfer_id`, if there are several.
    return _digest(str(params.get("transfer_id") or "").removesuffix(f"-{prompt}") or http_id)


def prompt_digest(request: Request, tokens: int, with_media: bool = True) -> str:
    """Where a prompt comes as embeddings, its token ids are all 0. Images of one size have the same ids."""
    media = media_digest(_media(request)) if with_media else ""
    return media + _digest((tokens, _beyond_ids(request, tokens)), _ids(request, tokens))


def media_digest(media: list[tuple[int, str]]) -> str:
    return _digest([name for _, name in media])


def media_digest_in(key: str) -> str:
    """That of a prompt's key."""
    return key[-2 * _DIGEST_DIGITS : -_DIGEST_DIGITS]


class Contents(msgspec.Struct, frozen=True):
    """What an offer holds. It travels as `aux` when the receiver has no ticket for this very prompt."""

    tokens: int
    starts: list[int]
    ids: bytes
    beyond_ids: str
    media: list[tuple[int, str]]

    @classmethod
    def of(cls, request: Request, tokens: int, starts: list[int]) -> Self:
        return cls(tokens, starts, _ids(request, tokens), _beyond_ids(request, tokens), _media(request))

    @classmethod
    def decode(cls, aux: bytes) -> Self | None:
        try:
            contents = msgspec.msgpack.decode(aux, type=cls)
        except msgspec.DecodeError:
            return None
        return contents if len(contents.ids) == contents.tokens * array("i").itemsize else None

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def shared_with(self, request: Request) -> int:
        """How many of its first tokens are also the request's. D may be sent no media at all."""
        if self.beyond_ids != _beyond_ids(request, self.tokens):
            return 0
        length = min(self.tokens, request.num_prompt_tokens)
        theirs, ours = (np.frombuffer(ids, np.intc, length) for ids in (self.ids, _ids(request, length)))
        other_media = set(self.media) ^ set(_media(request)) if request.mm_features else set()
        first_other_id = np.flatnonzero(theirs != ours)[:1].tolist()
        return int(min([length, *first_other_id, *(offset for offset, _ in other_media)]))


def _ids(request: Request, tokens: int) -> bytes:
    return array("i", request.all_token_ids[:tokens]).tobytes()


def _beyond_ids(request: Request, tokens: int) -> str:
    adapter = request.lora_request.lora_name if request.lora_request else None
    embeddings = b"" if request.prompt_embeds is None else tensor_data(request.prompt_embeds[:tokens])
    return _digest(adapter, embeddings)


def _media(request: Request) -> list[tuple[int, str]]:
    return [(each.mm_position.offset, each.mm_hash or each.identifier) for each in request.mm_features]


def _digest(facts: object, contents: bytes | memoryview = b"") -> str:
    return hashlib.sha256(b"".join([ascii(facts).encode(), contents])).hexdigest()[:_DIGEST_DIGITS]


class Ticket(msgspec.Struct, frozen=True):
    """Where the first `tokens` tokens of a batch's `prompt` are on offer, for each of `samples`.

    A prompt's key ends in its digest, so a ticket that has been altered to fit another finds no offer. The
    other kinds are looked up. The sources are identities, so a ticket from before a restart fails at once.
    `starts` has the first token on offer in each cache group.
    """

    key: str
    sources: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_NAMED_RANKS)]
    tokens: _Count = 0
    starts: list[_Count] = []
    prompt: _Count = 0
    samples: Annotated[list[_Count], msgspec.Meta(min_length=1)] = msgspec.field(default_factory=lambda: [0])
    kind: Literal["prompt", "stream", "conversation"] = "prompt"
    signature: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f.]*\Z")] = ""

    def write(self, signer: Signer) -> object:
        return msgspec.to_builtins(msgspec.structs.replace(self, signature=signer.sign(self._signed)))

    @classmethod
    def read(cls, data: object, signer: Signer) -> Self:
        """A ticket on which a server may act. For any other, the `Error` says why not."""
        ticket = _converted(data, cls)
        signer.require_trusted(ticket.sources, ticket._signed, ticket.signature)
        return ticket

    @property
    def _signed(self) -> object:
        return msgspec.structs.astuple(self)[:-1]


class Coordinates(msgspec.Struct, frozen=True):
    """All that a router tells D of P, when it sends both requests at once. The names are `NixlConnector`'s.

    A router keeps them from P's first answer, so `remote_engine_id` is P's addresses with their signature.
    They are not identities, so that they outlast a restart.
    """

    remote_engine_id: str = ""
    remote_host: Annotated[str, msgspec.Meta(max_length=MAX_HOST_CHARACTERS)] = ""
    remote_port: _Count = 0
    tp_size: _Ranks = 1
    pp_size: _Ranks = 1

    @classmethod
    def of(cls, sources: list[str], stages: int, signer: Signer) -> Self:
        addresses = [address_of(source) for source in sources]
        engine_id = _ENGINE_ID_PREFIX + "+".join([*addresses, signer.sign(addresses)])
        port = int(addresses[0].rpartition(":")[2])
        return cls(engine_id, host_of(addresses[0]), port, len(sources) // stages, stages)

    @classmethod
    def are_in(cls, params: dict[str, Any]) -> bool:
        is_ours = str(params.get("remote_engine_id")).startswith(_ENGINE_ID_PREFIX)
        return is_ours or bool(params.get("transfer_id") and not params.get("remote_block_ids"))

    @classmethod
    def read_sources(cls, params: dict[str, Any], signer: Signer) -> list[str]:
        """The addresses, if a server may dial them. Otherwise the `Error` says why not."""
        given = _converted({name: value for name, value in params.items() if value is not None}, cls)
        if given.remote_engine_id.startswith(_ENGINE_ID_PREFIX):
            _, *addresses, signature = given.remote_engine_id.split("+")
        else:
            ports = range(given.remote_port, given.remote_port + given.tp_size * given.pp_size)
            addresses = [f"{bracketed(given.remote_host)}:{port}" for port in ports[: MAX_NAMED_RANKS + 1]]
            signature = ""
        if not 0 < len(addresses) <= MAX_NAMED_RANKS:
            raise fsmkv.Error(f"it names no rank of prefill, or more than {MAX_NAMED_RANKS}")
        signer.require_trusted(addresses, addresses, signature)
        return addresses


def _converted(data: object, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.convert(data, shape, strict=False)  # some routers turn every number into a float
    except (msgspec.ValidationError, UnicodeError) as problem:
        raise fsmkv.Error(f"it has no ticket from fsmkv: {problem}") from None
