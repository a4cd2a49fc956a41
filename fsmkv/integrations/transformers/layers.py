"""Where each kind of cache layer keeps its tokens. Tensors have the axes `[batch, head, token, dim]`."""

from typing import Any, NamedTuple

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

from fsmkv import Error
from fsmkv.integrations.transformers.ticket import Contents

# Not their subclasses, which keep more: quantised tensors, recurrent state, an indexer's keys.
_CACHES = DynamicCache, StaticCache
_LAYERS = DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer, DummyLayer


class Held(NamedTuple):
    """Views of just the tokens that move."""

    contents: Contents
    keys: Any
    values: Any


def layers_of(name: str, cache: Any) -> list[Any]:
    if type(cache) not in _CACHES:
        raise Error(f"{name} must be a DynamicCache or a StaticCache, not {type(cache).__name__}")
    if cache.offloading:
        raise Error(f"{name} is an offloading {type(cache).__name__}, whose tensors do not stay in place")
    for index, layer in enumerate(cache.layers):
        if type(layer) not in _LAYERS:
            known = ", ".join(kind.__name__ for kind in _LAYERS)
            raise Error(f"layer {index} of {name} is a {type(layer).__name__}; fsmkv can move only {known}")
    return list(cache.layers)


def tokens_seen(layer: Any) -> int:
    return 0 if isinstance(layer, DummyLayer) else int(layer.get_seq_length())


def held_by(layer: Any) -> Held | None:
    if not (seen := tokens_seen(layer)):
        return None
    keys, values = layer.keys[:, :, :seen], layer.values[:, :, :seen]
    if isinstance(layer, DynamicSlidingWindowLayer):  # it holds more while it records its past
        keys, values = (tensor[:, :, -_tokens_needed(layer, seen) :] for tensor in (keys, values))
    batch, heads, held, key_dim = keys.shape
    dtype = str(keys.dtype).removeprefix("torch.")
    return Held(Contents(seen, held, batch, heads, key_dim, values.shape[-1], dtype), keys, values)


def make_room(index: int, layer: Any, contents: Contents, device: Any) -> Held:
    """The layer stays empty until it is given the result with `fill`."""
    if misfit := _misfit(layer, contents):
        raise Error(f"layer {index} of the cache, a {type(layer).__name__}, {misfit}")
    try:
        keys, values = _new_tensors(contents, 0 if isinstance(layer, StaticLayer) else contents.held, device)
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
    except RuntimeError as problem:
        raise Error(f"PyTorch cannot make layer {index} of the ticket, {contents}: {problem}") from problem
    if not isinstance(layer, StaticLayer):
        return Held(contents, keys, values)
    found, wanted = _describe(layer.keys, layer.values), _describe(keys, values)
    if found != wanted:
        raise Error(f"layer {index} of the cache was made for {found}, and the ticket needs {wanted}")
    end = min(contents.seen, layer.max_cache_len)
    place = slice(end - contents.held, end)
    return Held(contents, layer.keys[:, :, place], layer.values[:, :, place])


def fill(layer: Any, held: Held) -> None:
    seen = held.contents.seen
    if isinstance(layer, StaticLayer):
        layer.cumulative_length.fill_(min(seen, layer.max_cache_len))
    else:
        surplus = held.contents.held - _tokens_needed(layer, seen)
        layer.keys, layer.values = held.keys[:, :, surplus:], held.values[:, :, surplus:]
    if isinstance(layer, StaticSlidingWindowLayer):
        layer.cumulative_length_int = seen
    elif isinstance(layer, DynamicSlidingWindowLayer):
        layer.cumulative_length = seen


def _tokens_needed(layer: Any, seen: int) -> int:
    """A window includes the token that is being computed."""
    return min(seen, int(layer.get_max_length()) - 1) if layer.is_sliding else seen


def _misfit(layer: Any, contents: Contents) -> str | None:
    if isinstance(layer, DummyLayer):
        return "holds nothing, but the source's does"
    if contents.held < (needed := _tokens_needed(layer, contents.seen)):
        return f"needs the last {needed:,} tokens, and the source kept {contents.held:,}"
    if isinstance(layer, StaticLayer) and contents.held > (room := min(contents.seen, layer.max_cache_len)):
        return f"has room for {room:,} tokens, and the source has {contents.held:,}"
    return None


def _new_tensors(contents: Contents, tokens: int, device: Any) -> tuple[Any, Any]:
    if not isinstance(dtype := getattr(torch, contents.dtype, None), torch.dtype):
        raise Error(f"the ticket's dtype, {contents.dtype!r:.60}, is not one of PyTorch's")
    shape = contents.batch, contents.heads, tokens
    keys = torch.empty(*shape, contents.key_dim, dtype=dtype, device=device)
    return keys, keys.new_empty(*shape, contents.value_dim)


def _describe(keys: Any, values: Any) -> str:
    batch, heads, _, key_dim = keys.shape
    return f"batch {batch}, {heads} heads of {key_dim} and {values.shape[-1]}, {keys.dtype} on {keys.device}"
