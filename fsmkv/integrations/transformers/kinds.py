"""Every class of cache and of cache layer that Transformers has, and what becomes of each attribute.

A class or an attribute that is not listed may hold state, so it is refused. Classes go by name, which spares
importing the models that define their own.
"""

from typing import Any, NamedTuple

from fsmkv import Error


class Attributes(NamedTuple):
    """Those that a class adds to its bases', with spaces between."""

    moved: str = ""  # as they are, whatever tensors, counters and flags they hold
    local: str = ""  # the receiver's settings and records for `crop`, and what `layers` rebuilds


_CORE = "transformers.cache_utils."
_OCR = "transformers.models.unlimited_ocr.modeling_unlimited_ocr.UnlimitedOcr"
REFERENCE_LAYERS = _OCR + "DynamicReferenceSlidingWindowLayer", _OCR + "StaticReferenceSlidingWindowLayer"
READER_LAYER = "transformers.models.dory.modeling_dory.DoryPastReader"

_COMPRESSED = Attributes("compressed_states compression_tails", "record_past compression_history")
_REFERENCE = Attributes(
    "prefill_length prefill_keys prefill_values",
    "prefill_cumulative_length prefill_max_cache_len sliding_window all_keys all_values dtype",
)

LAYERS = {
    _CORE + "CacheLayerMixin": Attributes(local="keys values is_initialized device"),
    _CORE + "DynamicLayer": Attributes(),
    _CORE + "DynamicSlidingWindowLayer": Attributes(
        local="cumulative_length sliding_window _sliding_window_tensor record_past"
    ),
    _CORE + "StaticLayer": Attributes(
        local="cumulative_length max_cache_len batch_size num_heads k_head_dim v_head_dim"
    ),
    _CORE + "StaticSlidingWindowLayer": Attributes(local="cumulative_length_int _is_croppable"),
    _CORE + "DynamicCompressedLayer": _COMPRESSED,
    _CORE + "DynamicSlidingWindowCompressedLayer": Attributes(),
    _CORE + "StaticCompressedLayer": _COMPRESSED,
    _CORE + "StaticSlidingWindowCompressedLayer": Attributes(
        local="max_compression_len keys_history values_history"
    ),
    _CORE + "BaseQuantizedLayer": Attributes(
        "keys values is_initialized device cumulative_length _quantized_keys _quantized_values"
    ),
    _CORE + "Fp8QuantizedLayer": Attributes(),
    _CORE + "LinearAttentionCacheLayerMixin": Attributes(
        "number_of_states conv_states recurrent_states conv_kernel_size cumulative_length_linear "
        "is_conv_states_initialized is_recurrent_states_initialized has_previous_state device dtype",
        "record_past recurrent_states_to_keep recurrent_states_history",
    ),
    _CORE + "LinearAttentionLayer": Attributes(),
    _CORE + "LinearAttentionAndFullAttentionLayer": Attributes(),
    _CORE + "LinearAttentionAndSlidingWindowAttentionLayer": Attributes(),
    _CORE + "LinearAttentionAndStaticFullAttentionLayer": Attributes(),
    _CORE + "LinearAttentionAndStaticSlidingWindowAttentionLayer": Attributes(),
    _CORE + "DummyLayer": Attributes(local="keys values is_initialized"),
    READER_LAYER: Attributes(local="layer"),
    **dict.fromkeys(REFERENCE_LAYERS, _REFERENCE),
}

CACHES = {
    _CORE + "Cache": Attributes(
        local="layers layer_class_to_replicate offloading only_non_sliding prefetch_stream _is_user_defined"
    ),
    _CORE + "DynamicCache": Attributes(),
    _CORE + "StaticCache": Attributes(),
    _CORE + "QuantizedCache": Attributes(),
    _CORE + "EncoderDecoderCache": Attributes("is_updated", "self_attention_cache cross_attention_cache"),
    "transformers.models.minimax.modeling_minimax.MiniMaxCache": Attributes("linear_cache"),
}

_PACKED = "its tensors are packed in another library's objects. The backend 'fp8' can be moved"
_DRAFTED = "it belongs to a drafter, for one call of generate"
REFUSED = {
    _CORE + "QuantizedLayer": _PACKED,
    _CORE + "QuantoQuantizedLayer": _PACKED,
    _CORE + "HQQQuantizedLayer": _PACKED,
    _CORE + "MtpCache": _DRAFTED,
    _CORE + "DFlashCache": _DRAFTED,
}

# A step of the model writes into these. For the others it makes new tensors, unless the layer is static.
WRITTEN_IN_PLACE = frozenset(
    ["conv_states", "recurrent_states", "cumulative_length_linear", "compressed_states", "compression_tails"]
)

# Some models keep part of a request's state on their own modules, outside the cache.
_ON_MODULES = (
    "rope_deltas",  # how far images have shifted the positions
    *("conv1d_state", "recurrent_states"),  # RecurrentGemma
    *("_cached_decode_position_ids", "_prefill_len"),  # GLM-Image
)


def state_on_modules(model: Any) -> list[tuple[Any, str]]:
    """Each module and attribute."""
    return [(module, name) for module in model.modules() for name in _ON_MODULES if name in vars(module)]


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def attributes_of(kind: type) -> tuple[list[str], list[str]]:
    """Those that move and those that are local, with the inherited ones."""
    found = [LAYERS.get(name) or CACHES.get(name, Attributes()) for name in map(name_of, kind.__mro__)]
    moved, local = (" ".join(names).split() for names in zip(*found, strict=True))
    return moved, local


def state_of(holder: Any) -> dict[str, Any]:
    return {name: getattr(holder, name, None) for name in attributes_of(type(holder))[0]}


def check(what: str, holder: Any, known: dict[str, Attributes]) -> None:
    kind = type(holder)
    if reason := REFUSED.get(name_of(kind)):
        raise Error(f"{what} is a {kind.__name__}, which fsmkv cannot move: {reason}")
    if name_of(kind) not in known:
        raise Error(f"{what} is a {name_of(kind)}, which is not a kind that fsmkv knows")
    if unknown := sorted(set(vars(holder)).difference(*attributes_of(kind))):
        raise Error(f"{what} is a {kind.__name__} with state that fsmkv does not know: {', '.join(unknown)}")
