"""Offers a Transformers model's cache where it lies, and rebuilds it in another process with one copy.

Its tensors have the axes `[batch, head, token, dim]`. Those of one shape make one fsmkv cache, in which each
row of the batch is a block.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from fsmkv import Cache, Engine, Error, Layout, Operation

try:
    import torch
    from transformers.cache_utils import (
        DummyLayer,
        DynamicCache,
        DynamicLayer,
        DynamicSlidingWindowLayer,
        StaticCache,
        StaticLayer,
        StaticSlidingWindowLayer,
    )
except ImportError as problem:
    remedy = "pip install '.[transformers]'"
    raise ImportError(f"this needs PyTorch and Transformers 5.27 or newer: {remedy} ({problem})") from problem

__all__ = ["OfferedCache", "PulledCache", "offer_cache", "pull_cache"]

_Size = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]

# Not their subclasses, which keep more: quantised tensors, recurrent state, an indexer's keys.
_CACHES = DynamicCache, StaticCache
_LAYERS = DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer, DummyLayer


class LayerShape(msgspec.Struct, frozen=True, array_like=True):
    """One layer holds the last `held` of the `seen` tokens. Fewer than all, behind a sliding window."""

    seen: _Size
    held: _Size
    batch: _Size
    heads: _Size
    key_dim: _Size
    value_dim: _Size
    dtype: str


class _Ticket(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    source: str  # an engine's identity
    key: str
    layers: list[LayerShape | None]  # None for one that holds nothing, such as one that shares another's


class _Held(NamedTuple):
    """Views of just the tokens that move."""

    shape: LayerShape
    keys: Any
    values: Any


class _Transfer:
    def __init__(self, operation: Operation, registered: ExitStack) -> None:
        self.operation = operation
        self._registered = registered

    def close(self) -> None:
        """Have the engine let go of the tensors, which are the engine's until this returns.

        An open operation is cancelled and collected first.
        """
        if not self.operation.outcome:
            self.operation.cancel()
            self.operation.wait()
        self._registered.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class OfferedCache(_Transfer):
    """Made by `offer_cache`. Send `ticket`, which is JSON text, with the request.

    The tensors are the engine's until `operation` has ended. Close this then.
    """

    def __init__(self, operation: Operation, registered: ExitStack, ticket: str) -> None:
        super().__init__(operation, registered)
        self.ticket = ticket


class PulledCache(_Transfer):
    """Made by `pull_cache`. The tensors are the engine's until `operation` has ended.

    Then `rebuild` or close this.
    """

    def __init__(
        self, operation: Operation, registered: ExitStack, cache: Any, room: Sequence[_Held | None]
    ) -> None:
        super().__init__(operation, registered)
        self._cache, self._room = cache, room

    def rebuild(self) -> Any:
        """The cache, for the model. It copies nothing, and raises unless the operation has succeeded.

        Its tensors were the engine's until now, and are the caller's from here on.
        """
        if not (outcome := self.operation.outcome):
            raise Error(f"the pull of {self.operation.key!r} has not ended: wait for its outcome first")
        self.close()
        if not outcome.ok:
            raise Error(f"there is no cache to rebuild. {outcome.reason}")
        room, self._room = self._room, ()
        for index, held in enumerate(room):
            if held:
                _fill(self._cache.layers[index], held)
        return self._cache


def offer_cache(
    engine: Engine,
    key: str,
    model: Any,
    cache: Any,
    *,
    name: str | None = None,
    aux: bytes = b"",
    keep: bool = False,
    timeout: float | None = None,
) -> OfferedCache:
    """Offer a model's cache, without a copy. The options are those of `Engine.offer`.

    Both sides must have the same `name`, which by default is the one that the model was loaded by. The
    tensors are the engine's until the outcome, so leave a `StaticCache` alone. A `DynamicCache` may go on
    growing, as that makes new tensors.
    """
    device = _device_of(model)
    held = [_held_by(layer) for layer in _layers_of("cache", cache)]
    with ExitStack() as registered:
        caches = _register(engine, _model_name(model, name), held, registered)
        offer = engine.offer(
            key, caches, _all_blocks(caches), aux=aux, after=_event(device), keep=keep, timeout=timeout
        )
        ticket = _Ticket(engine.identity, key, [layer and layer.shape for layer in held])
        return OfferedCache(offer, registered.pop_all(), msgspec.json.encode(ticket).decode())


def pull_cache(
    engine: Engine,
    ticket: str,
    model: Any,
    *,
    into: Any = None,
    name: str | None = None,
    timeout: float | None = None,
) -> PulledCache:
    """Start pulling an offered cache straight into the tensors that `model` will use.

    `into` is an empty cache of either kind, whichever the source's is, and is the engine's until the outcome.
    The default is a new `DynamicCache`. The pull ends `NOT_FOUND` at once if the offer has ended, and
    `PEER_LOST` if another engine has taken the source's address.
    """
    device, offered = _device_of(model), _read_ticket(ticket)
    cache = DynamicCache(config=model.config) if into is None else into
    own = _layers_of("the model's cache" if into is None else "into", cache)
    if len(own) != len(offered.layers):
        hint = "" if own else ": make it with config=model.config"
        raise Error(f"the ticket has {len(offered.layers)} layers, and the cache here has {len(own)}{hint}")
    if any(map(_tokens_seen, own)):
        raise Error("into must be empty: reset() it first")
    room = [
        _make_room(index, own[index], shape, device) if shape else None
        for index, shape in enumerate(offered.layers)
    ]
    with ExitStack() as registered:
        caches = _register(engine, _model_name(model, name), room, registered)
        blocks, after = _all_blocks(caches), _event(device)
        # A ticket is written after its offer is made, so an offer that is not there will never come.
        pull = engine.pull(
            offered.source, offered.key, caches, blocks, after=after, wait=False, timeout=timeout
        )
        return PulledCache(pull, registered.pop_all(), cache, room)


def _register(engine: Engine, model: str, held: Sequence[_Held | None], owner: ExitStack) -> list[Cache]:
    if not isinstance(engine, Engine):
        raise Error(f"engine must be an Engine, not {type(engine).__name__}")
    alike = defaultdict(list)
    for layer in filter(None, held):
        for tensor in layer.keys, layer.values:
            alike[tensor.shape[1:], tensor.dtype].append(tensor.unsqueeze(1))
    if not alike:
        raise Error("the cache is empty: run the model with use_cache=True, and offer its output's cache")
    # Peers may differ in the size of a block, so only this stops a stale ticket from cutting rows wrongly.
    shapes = hashlib.sha256(msgspec.json.encode([layer and layer.shape for layer in held]))
    model += f", shapes {shapes.hexdigest()[:16]}"
    caches = []
    for ((heads, tokens, dim), dtype), views in alike.items():
        layout = Layout(len(views), heads, dim, str(dtype).removeprefix("torch."), tokens, kv=1, model=model)
        caches.append(engine.register(layout, views))
        owner.callback(caches[-1].close)
    return caches


def _all_blocks(caches: Sequence[Cache]) -> list[range]:
    return [range(cache.blocks) for cache in caches]


def _model_name(model: Any, name: str | None) -> str:
    return f"{model.name_or_path if name is None else name}, {model.config.model_type}, {model.dtype}"


def _device_of(model: Any) -> Any:
    if not hasattr(model, "name_or_path"):
        raise Error(f"model must be a Transformers model, not {type(model).__name__}")
    if len(devices := set(map(str, getattr(model, "hf_device_map", {}).values()))) > 1:
        raise Error(f"the model must be on one device, and its device_map has {', '.join(sorted(devices))}")
    return model.device


def _event(device: Any) -> object:
    """The source's kernels may still be writing, and a receiver's may still be using recycled memory."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def _read_ticket(text: str) -> _Ticket:
    try:
        return msgspec.json.decode(text, type=_Ticket)
    except (ValueError, TypeError, RecursionError) as problem:
        raise Error(f"ticket must be the text that offer_cache gave: {problem}") from None


def _layers_of(name: str, cache: Any) -> list[Any]:
    if type(cache) not in _CACHES:
        raise Error(f"{name} must be a DynamicCache or a StaticCache, not {type(cache).__name__}")
    if cache.offloading:
        raise Error(f"{name} is an offloading {type(cache).__name__}, whose tensors do not stay in place")
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _LAYERS:
            known = ", ".join(kind.__name__ for kind in _LAYERS)
            raise Error(f"layer {index} of {name} is a {type(layer).__name__}; fsmkv can move only {known}")
    return list(cache.layers)


def _tokens_seen(layer: Any) -> int:
    return 0 if isinstance(layer, DummyLayer) else int(layer.get_seq_length())


def _held_by(layer: Any) -> _Held | None:
    if not (seen := _tokens_seen(layer)):
        return None
    keys, values = layer.keys[:, :, :seen], layer.values[:, :, :seen]
    if isinstance(layer, DynamicSlidingWindowLayer):  # it holds more while it records its past
        keys, values = (tensor[:, :, -_tokens_needed(layer, seen) :] for tensor in (keys, values))
    batch, heads, held, key_dim = keys.shape
    dtype = str(keys.dtype).removeprefix("torch.")
    return _Held(LayerShape(seen, held, batch, heads, key_dim, values.shape[-1], dtype), keys, values)


def _make_room(index: int, layer: Any, shape: LayerShape, device: Any) -> _Held:
    """The layer stays empty until it is given the result with `_fill`."""
    if misfit := _misfit(layer, shape):
        raise Error(f"layer {index} of the cache, a {type(layer).__name__}, {misfit}")
    try:
        keys, values = _new_tensors(shape, 0 if isinstance(layer, StaticLayer) else shape.held, device)
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
    except RuntimeError as problem:
        raise Error(f"PyTorch cannot make layer {index} of the ticket, {shape}: {problem}") from problem
    if not isinstance(layer, StaticLayer):
        return _Held(shape, keys, values)
    found, wanted = _describe(layer.keys, layer.values), _describe(keys, values)
    if found != wanted:
        raise Error(f"layer {index} of the cache was made for {found}, and the ticket needs {wanted}")
    end = min(shape.seen, layer.max_cache_len)
    place = slice(end - shape.held, end)
    return _Held(shape, layer.keys[:, :, place], layer.values[:, :, place])


def _fill(layer: Any, held: _Held) -> None:
    seen = held.shape.seen
    if isinstance(layer, StaticLayer):
        layer.cumulative_length.fill_(min(seen, layer.max_cache_len))
    else:
        surplus = held.shape.held - _tokens_needed(layer, seen)
        layer.keys, layer.values = held.keys[:, :, surplus:], held.values[:, :, surplus:]
    if isinstance(layer, StaticSlidingWindowLayer):
        layer.cumulative_length_int = seen
    elif isinstance(layer, DynamicSlidingWindowLayer):
        layer.cumulative_length = seen


def _tokens_needed(layer: Any, seen: int) -> int:
    """A window includes the token that is being computed."""
    return min(seen, int(layer.get_max_length()) - 1) if layer.is_sliding else seen


def _misfit(layer: Any, shape: LayerShape) -> str | None:
    if isinstance(layer, DummyLayer):
        return "holds nothing, but the source's does"
    if shape.held < (needed := _tokens_needed(layer, shape.seen)):
        return f"needs the last {needed:,} tokens, and the source kept {shape.held:,}"
    if isinstance(layer, StaticLayer) and shape.held > (room := min(shape.seen, layer.max_cache_len)):
        return f"has room for {room:,} tokens, and the source has {shape.held:,}"
    return None


def _new_tensors(shape: LayerShape, tokens: int, device: Any) -> tuple[Any, Any]:
    if not isinstance(dtype := getattr(torch, shape.dtype, None), torch.dtype):
        raise Error(f"the ticket's dtype, {shape.dtype!r:.60}, is not one of PyTorch's")
    rows = shape.batch, shape.heads, tokens
    keys = torch.empty(*rows, shape.key_dim, dtype=dtype, device=device)
    return keys, keys.new_empty(*rows, shape.value_dim)


def _describe(keys: Any, values: Any) -> str:
    batch, heads, _, key_dim = keys.shape
    return f"batch {batch}, {heads} heads of {key_dim} and {values.shape[-1]}, {keys.dtype} on {keys.device}"
