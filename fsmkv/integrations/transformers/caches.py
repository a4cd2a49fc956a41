"""Reads a whole cache, and fills another: its layers, the caches within it, and any state of its own."""

import copy
from typing import Any

from transformers.cache_utils import DynamicCache, EncoderDecoderCache, QuantizedCache

from fsmkv import Error
from fsmkv.integrations.transformers import kinds
from fsmkv.integrations.transformers.layers import LayerRoom, is_empty, pack_layer, window_of
from fsmkv.integrations.transformers.ticket import Cache, Layer, Packer, Unpacker


def pack_caches(model: Any, cache: Any, packer: Packer) -> list[Cache]:
    parts = _parts("cache", cache)
    if not _hold_tokens(parts):
        raise Error("the cache is empty: run the model with use_cache=True, and offer its output's cache")
    config = model.config.get_text_config(decoder=True)
    return [_pack(what, part, config, packer) for what, part in parts.items()]


def new_cache(model: Any, offered: Cache) -> Any:
    """An empty one that grows, and can hold what is offered."""
    if model.config.model_type == "minimax":
        from transformers.models.minimax.modeling_minimax import MiniMaxCache

        return MiniMaxCache()
    if any(layer.kind == "Fp8QuantizedLayer" for layer in offered.layers):
        try:
            return QuantizedCache("fp8", model.config)
        except ValueError as problem:
            raise Error(f"the ticket's cache is quantised, and this model's cannot be: {problem}") from None
    cache = DynamicCache(config=model.config)
    # Without a configuration, because the decoder's windows do not apply to the encoder's tokens.
    return EncoderDecoderCache(cache, DynamicCache()) if offered.kind == "EncoderDecoderCache" else cache


def make_room(what: str, cache: Any, offered: list[Cache], unpacker: Unpacker) -> list["CacheRoom"]:
    parts = _parts(what, cache)
    if _hold_tokens(parts):
        raise Error("into must be empty: reset() it first")
    if type(cache) is DynamicCache and not cache.layers:
        raise Error("into has no layers: make it with config=model.config")
    if len(parts) != len(offered):
        raise Error(f"{what}, a {type(cache).__name__}, cannot hold the source's {offered[0].kind}")
    return [CacheRoom(*part, each, unpacker) for part, each in zip(parts.items(), offered, strict=True)]


class CacheRoom:
    """The tensors that a pull writes for one cache, which stays empty until `fill`."""

    def __init__(self, what: str, cache: Any, offered: Cache, unpacker: Unpacker) -> None:
        if offered.state.keys() != kinds.state_of(cache).keys():
            raise Error(f"{what}, a {type(cache).__name__}, cannot hold the source's {offered.kind}")
        own = _layers(cache)
        added = [_new_layer(cache, own, layer) for layer in offered.layers[len(own) :]]
        if len(own) > len(offered.layers) or None in added:
            raise Error(f"the ticket has {len(offered.layers)} layers, and the cache here has {len(own)}")
        self._cache, self._added = cache, added
        self._layers = [
            LayerRoom(f"layer {index} of {what}", layer, offered.layers[index], unpacker)
            for index, layer in enumerate(own + added)
        ]
        self._state = {name: unpacker.unpack(value) for name, value in offered.state.items()}

    def fill(self) -> None:
        if self._added:
            self._cache.layers += self._added
        compilable = self._cache.is_compileable
        while self._layers:  # so that each layer's room is freed before the next makes its buffers
            self._layers.pop().fill(compilable)
        vars(self._cache).update(self._state)


def _parts(what: str, cache: Any) -> dict[str, Any]:
    """The cache and those within it, by what to call them. It raises unless all can be moved."""
    kinds.check(what, cache, kinds.CACHES)
    if isinstance(cache, EncoderDecoderCache):
        own = _parts(f"{what}.self_attention_cache", cache.self_attention_cache)
        return {what: cache} | own | _parts(f"{what}.cross_attention_cache", cache.cross_attention_cache)
    if cache.offloading:
        raise Error(f"{what} is an offloading {type(cache).__name__}, whose tensors do not stay in place")
    for index, layer in enumerate(cache.layers):
        kinds.check(f"layer {index} of {what}", layer, kinds.LAYERS)
    return {what: cache}


def _layers(cache: Any) -> list[Any]:
    """Without those that only read another's. They come last, and their model adds them where they lack."""
    return [each for each in getattr(cache, "layers", ()) if kinds.name_of(type(each)) != kinds.READER_LAYER]


def _hold_tokens(parts: dict[str, Any]) -> bool:
    return not all(is_empty(layer) for part in parts.values() for layer in _layers(part))


def _pack(what: str, cache: Any, config: Any, packer: Packer) -> Cache:
    own, layers = _layers(cache), []
    looks = [(type(layer), window_of(layer)) for layer in own]
    for index, layer in enumerate(own):
        # A model that loops over its layers copies their caches at its first step.
        like = looks.index(looks[index]) if index >= getattr(config, "num_hidden_layers", len(own)) else None
        group = _group_size(config, index if like is None else like)
        layers.append(pack_layer(f"layer {index} of {what}", layer, packer, group, like))
    state = {name: packer.pack(f"{name} in {what}", value) for name, value in kinds.state_of(cache).items()}
    return Cache(type(cache).__name__, state, layers)


def _new_layer(cache: Any, own: list[Any], offered: Layer) -> Any:
    """One that the model would have added at its first step, or else `None`."""
    if kind := getattr(cache, "layer_class_to_replicate", None):
        return kind()
    if offered.like is None or offered.like >= len(own):
        return None
    pattern = own[offered.like]
    # A copy of a layer with buffers would take memory on the ticket's word.
    has_buffers = getattr(pattern, "device", None) is not None
    return None if has_buffers else copy.deepcopy(pattern)


def _group_size(config: Any, index: int) -> int | None:
    """The tokens that make one compressed row. A layer is told at each step, and does not keep it."""
    if isinstance(rates := getattr(config, "compress_rates", None), dict):
        return rates.get(config.layer_types[index])
    return getattr(config, "index_group_size", None)
