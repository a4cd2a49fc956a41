"""Reads one layer of a cache, and fills another with what was read.

What moves is the same whether a layer is dynamic or static, and whether or not it records its past: the keys
and values of the tokens that count, and the state that `kinds` lists. So either kind fills either.
"""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import (
    BaseQuantizedLayer,
    CacheLayerMixin,
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticCompressedLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from fsmkv import Error
from fsmkv.integrations.transformers import kinds
from fsmkv.integrations.transformers.ticket import Layer, Packer, Tokens, Unpacker, dtype_name

_USE_DYNAMIC = "use a DynamicCache on both sides"


def is_empty(layer: Any) -> bool:
    if isinstance(layer, DummyLayer):
        return True
    return not (any(getattr(layer, "has_previous_state", {}).values()) or int(layer.get_seq_length()))


def window_of(layer: Any) -> int | None:
    if isinstance(layer, StaticSlidingWindowLayer):
        return int(layer.max_cache_len)
    return int(layer.sliding_window) if isinstance(layer, DynamicSlidingWindowLayer) else None


def pack_layer(what: str, layer: Any, packer: Packer, group: int | None, like: int | None) -> Layer:
    """`group` is how many tokens the model compresses to a row in this layer, if its configuration says."""
    seen, state = _tokens_seen(layer), kinds.state_of(layer)
    tokens = _pack_tokens(what, layer, seen, packer) if seen else None
    tokens_per_row: dict[str, int] = {}
    if "compressed_states" in state:
        state["compressed_states"], tokens_per_row = _filled_rows(what, layer, seen, group)
    if "conv_states" in state and layer.record_past:
        state["conv_states"] = _last_columns(layer)
    if _is_reference(layer):
        for name in "prefill_keys", "prefill_values":
            length = layer.prefill_cumulative_length
            state[name] = state[name][..., :length, :] if length else None
    packed = {
        name: packer.pack(f"{name} in {what}", value, copy=name in kinds.WRITTEN_IN_PLACE)
        for name, value in state.items()
    }
    return Layer(type(layer).__name__, _has_tokens(layer), tokens, packed, tokens_per_row, like)


class LayerRoom:
    """The tensors that a pull writes for one layer, which stays empty until `fill`."""

    def __init__(self, what: str, layer: Any, offered: Layer, unpacker: Unpacker) -> None:
        if misfit := _misfit(layer, offered, unpacker.device):
            raise Error(f"{what}, a {type(layer).__name__}, {misfit}")
        self._layer, self._offered = layer, offered
        self._in_place = _has_buffers(layer)
        if tokens := offered.tokens:
            keys, values = _place(layer, tokens) if self._in_place else (None, None)
            self._keys = unpacker.tensor(tokens.keys, keys)
            self._values = unpacker.tensor(tokens.values, values)
        self._state = {name: unpacker.unpack(value) for name, value in offered.state.items()}

    def fill(self, compilable: bool) -> None:
        if _is_reference(self._layer):
            self._replay_prefill()
        else:
            self._fill_state(compilable)
        if self._offered.tokens:
            self._fill_tokens(self._offered.tokens)

    def _replay_prefill(self) -> None:
        """The static kind lays its buffers out by the length of the prefill, as it takes that in."""
        if self._state["prefill_length"] is not None:
            self._layer.set_prefill_length(self._state["prefill_length"])
        if self._state["prefill_keys"] is not None:
            self._layer.update(self._state["prefill_keys"], self._state["prefill_values"])

    def _fill_state(self, compilable: bool) -> None:
        layer, state = self._layer, self._state
        if isinstance(layer, StaticCompressedLayer):
            for name, rows in state["compressed_states"].items():
                spare = _rows(_capacity(layer), self._offered.tokens_per_row[name]) - rows.shape[1]
                state["compressed_states"][name] = pad(rows, (0, 0, 0, spare))
        for name, value in state.items():
            pinned = compilable and name in kinds.WRITTEN_IN_PLACE
            setattr(layer, name, _at_same_address(getattr(layer, name), value) if pinned else value)

    def _fill_tokens(self, tokens: Tokens) -> None:
        layer, seen = self._layer, tokens.seen
        if not layer.is_initialized:
            layer.lazy_initialization(self._keys, self._values)
        if isinstance(layer, StaticLayer):
            if not self._in_place:
                keys, values = _place(layer, tokens)
                keys.copy_(self._keys)
                values.copy_(self._values)
            layer.cumulative_length.fill_(min(seen, layer.max_cache_len))
        else:
            surplus = _held(tokens) - _tokens_needed(layer, seen)
            layer.keys, layer.values = self._keys[..., surplus:, :], self._values[..., surplus:, :]
        if isinstance(layer, StaticSlidingWindowLayer):
            layer.cumulative_length_int = seen
        elif isinstance(layer, DynamicSlidingWindowLayer):
            layer.cumulative_length = seen


# Keys and values, whose last two axes are the token and the dimension.


def _has_tokens(layer: Any) -> bool:
    """A quantised layer has no static kind and no window, so all of it moves as state."""
    return isinstance(layer, CacheLayerMixin) and not isinstance(layer, BaseQuantizedLayer)


def _is_reference(layer: Any) -> bool:
    """It keeps the whole prefill, and after that a window."""
    return kinds.name_of(type(layer)) in kinds.REFERENCE_LAYERS


def _has_buffers(layer: Any) -> bool:
    return isinstance(layer, StaticLayer) and layer.is_initialized and not _is_reference(layer)


def _tokens_seen(layer: Any) -> int:
    """By `keys` and `values` alone. A subclass's own `get_seq_length` may count more."""
    if _has_tokens(layer):
        for kind in StaticSlidingWindowLayer, StaticLayer, DynamicSlidingWindowLayer, DynamicLayer:
            if isinstance(layer, kind):
                return int(kind.get_seq_length(layer))
    return 0


def _tokens_needed(layer: Any, seen: int) -> int:
    """A window includes the token that is being computed."""
    return min(seen, window - 1) if (window := window_of(layer)) else seen


def _held(tokens: Tokens) -> int:
    return tokens.keys.shape[-2]


def _pack_tokens(what: str, layer: Any, seen: int, packer: Packer) -> Tokens:
    keys, values = layer.keys[..., :seen, :], layer.values[..., :seen, :]
    if isinstance(layer, DynamicSlidingWindowLayer):  # it holds more while it records its past
        keys, values = (tensor[..., -_tokens_needed(layer, seen) :, :] for tensor in (keys, values))
    return Tokens(seen, packer.tensor(what, keys), packer.tensor(what, values))


def _place(layer: Any, tokens: Tokens) -> tuple[Any, Any]:
    """Where the tokens lie in a static layer's buffers."""
    end = min(tokens.seen, layer.max_cache_len)
    place = slice(end - _held(tokens), end)
    return layer.keys[..., place, :], layer.values[..., place, :]


# Other state.


def _rows(tokens: int, tokens_per_row: int) -> int:
    return -(-tokens // tokens_per_row)


def _capacity(layer: Any) -> int:
    """Of a static layer's compressed states, in tokens. No window limits them."""
    return int(getattr(layer, "max_compression_len", layer.max_cache_len))


def _filled_rows(what: str, layer: Any, seen: int, group: int | None) -> tuple[Any, dict[str, int]]:
    """The compressed states without a static layer's spare rows, and the tokens in a row of each."""
    static = isinstance(layer, StaticLayer)
    states, tokens_per_row = dict(layer.compressed_states), dict.fromkeys(layer.compressed_states, 0)
    for name, rows in layer.compressed_states.items():
        size = group if name in layer.compression_tails else 1  # a tail is an unfinished group
        if size and rows.shape[1] == _rows(_capacity(layer) if static else seen, size):
            states[name], tokens_per_row[name] = rows[:, : _rows(seen, size)], size
        elif static:
            raise Error(f"fsmkv cannot tell how many tokens make a row of {name!r} in {what}: {_USE_DYNAMIC}")
    return states, tokens_per_row


def _last_columns(layer: Any) -> dict[int, Any]:
    """While a layer records its past, its conv states have a column for each token, however few or many."""
    return {
        index: None if state is None else pad(state, (layer.conv_kernel_size[index] - state.shape[-1], 0))
        for index, state in layer.conv_states.items()
    }


def _at_same_address(old: Any, new: Any) -> Any:
    """A compiled model holds the addresses of the state that it writes in place."""
    if isinstance(new, dict):
        return {key: _at_same_address(old.get(key), item) for key, item in new.items()}
    if new is None:
        return None
    if old is not None and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device):
        new = old.copy_(new)
    torch._dynamo.mark_static_address(new)
    return new


# Whether a layer can take what is offered.


def _misfit(layer: Any, offered: Layer, device: Any) -> str | None:
    if (offered.attends, offered.state.keys()) != (_has_tokens(layer), kinds.state_of(layer).keys()):
        return f"cannot hold the source's {offered.kind}"
    if isinstance(layer, StaticLayer) and _is_reference(layer):
        length, room = offered.state["prefill_length"], layer.prefill_max_cache_len
        if isinstance(length, int) and length > room:
            return f"has room for a prefill of {room:,} tokens, and the source's has {length:,}"
    if isinstance(layer, StaticCompressedLayer) and offered.tokens:
        if not all(offered.tokens_per_row.values()):
            return f"cannot tell how many tokens make a row of the source's: {_USE_DYNAMIC}"
        if offered.tokens.seen > _capacity(layer):
            return f"has room for {_capacity(layer):,} tokens, and the source has {offered.tokens.seen:,}"
    return _tokens_misfit(layer, offered.tokens, device) if offered.tokens else None


def _tokens_misfit(layer: Any, tokens: Tokens, device: Any) -> str | None:
    keys, values = tokens.keys.shape, tokens.values.shape
    if min(len(keys), len(values)) < 2 or keys[-2] != values[-2]:
        return f"cannot hold keys of the shape {keys} with values of {values}"
    if _held(tokens) < (needed := _tokens_needed(layer, tokens.seen)):
        return f"needs the last {needed:,} tokens, and the source kept {_held(tokens):,}"
    if isinstance(layer, StaticLayer) and _held(tokens) > (room := min(tokens.seen, layer.max_cache_len)):
        return f"has room for {room:,} tokens, and the source has {_held(tokens):,}"
    if _has_buffers(layer):
        for buffer, offered in (layer.keys, tokens.keys), (layer.values, tokens.values):
            found = _describe(buffer.shape, dtype_name(buffer.dtype), buffer.device)
            if found != (wanted := _describe(offered.shape, offered.dtype, device)):
                return f"was made for {found}, and the ticket needs {wanted}"
    return None


def _describe(shape: tuple[int, ...], dtype: str, device: Any) -> str:
    """All but the tokens."""
    heads = " x ".join(map(str, shape[1:-2]))
    return f"batch {shape[0]}, {heads} heads of {shape[-1]}, {dtype} on {device}"
