"""What a model's KV cache holds, and which part of it one rank has."""

import operator
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from fsmkv.errors import Error
from fsmkv.layout.numbers import as_list, is_listing, whole

_IN_NUMPY = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
)
_ONE_BYTE_FLOATS = (
    *("fp8", "fp8_e4m3", "fp8_e5m2", "float8", "float8_e4m3", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
)

# Each name, and the NumPy type in which its views appear.
VIEW_DTYPES: dict[str, str] = {
    **{name: name for name in _IN_NUMPY},
    "bfloat16": "uint16",
    **dict.fromkeys(_ONE_BYTE_FLOATS, "uint8"),
}


MAX_LAYERS = 1024
MAX_RANKS = 1 << 16
MAX_AXIS = (1 << 31) - 1
MAX_MODEL_CHARACTERS = 1024

_SHARED_WITH_PEERS = ("model", "dtype", "layers", "kv_heads", "head_dim", "kv")
_shared = operator.attrgetter(*_SHARED_WITH_PEERS)
_DTYPES = {name: np.dtype(view) for name, view in VIEW_DTYPES.items()}


@attrs.frozen(init=False)
class Layout:
    """The shape of one rank's KV cache. It describes memory, and holds none.

    `layers` and `kv_heads` count the whole model, and a head has `head_dim` elements of the type that `dtype`
    names. `kv` is 2 for K and V, or 1 for MLA. This is rank `tp_rank` of `tp` in stage `pp_rank` of `pp`.
    `own_layers` lists its layers in the order of its views, and defaults to an even split. `model` is free
    text that should cover revision and quantisation. Peers must agree on everything but the parallelism and
    `block_tokens`.
    """

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    block_tokens: int
    kv: int = attrs.field(kw_only=True)
    tp: int = attrs.field(kw_only=True)
    tp_rank: int = attrs.field(kw_only=True)
    pp: int = attrs.field(kw_only=True)
    pp_rank: int = attrs.field(kw_only=True)
    own_layers: tuple[int, ...] = attrs.field(kw_only=True)
    model: str = attrs.field(kw_only=True)

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: str,
        block_tokens: int,
        *,
        kv: int = 2,
        tp: int = 1,
        tp_rank: int = 0,
        pp: int = 1,
        pp_rank: int = 0,
        own_layers: Iterable[int] | None = None,
        model: str = "",
    ) -> None:
        layers = whole("layers", layers, 1, MAX_LAYERS)
        kv_heads = whole("kv_heads", kv_heads, 1, MAX_AXIS)
        tp = whole("tp", tp, 1, MAX_RANKS)
        pp = whole("pp", pp, 1, min(layers, MAX_RANKS // tp))
        pp_rank = whole("pp_rank", pp_rank, 0, pp - 1)
        if kv_heads % tp and tp % kv_heads:
            raise Error(f"tp={tp} must divide kv_heads={kv_heads}, or be a multiple of it")
        if not isinstance(dtype, str) or dtype not in VIEW_DTYPES:
            raise Error(f"dtype must be one of the names {', '.join(VIEW_DTYPES)}; not {dtype!r:.60}")
        if not isinstance(model, str) or len(model) > MAX_MODEL_CHARACTERS or not _is_unicode(model):
            raise Error(f"model must be text of at most {MAX_MODEL_CHARACTERS:,} characters")
        self.__attrs_init__(
            layers=layers,
            kv_heads=kv_heads,
            head_dim=whole("head_dim", head_dim, 1, MAX_AXIS),
            dtype=str(dtype),
            block_tokens=whole("block_tokens", block_tokens, 1, MAX_AXIS),
            kv=whole("kv", kv, 1, 2),
            tp=tp,
            tp_rank=whole("tp_rank", tp_rank, 0, tp - 1),
            pp=pp,
            pp_rank=pp_rank,
            own_layers=_own_layers(own_layers, layers, pp, pp_rank),
            model=str(model),
        )

    @property
    def own_heads(self) -> range:
        """This rank's heads. With more ranks than heads, neighbouring ranks hold the same one."""
        first = self.tp_rank * self.kv_heads // self.tp
        return range(first, first + (self.kv_heads // self.tp or 1))

    @property
    def token_bytes(self) -> int:
        """The size of one token in all of this rank's layers."""
        return len(self.own_layers) * len(self.own_heads) * head_bytes(self)

    @property
    def block_bytes(self) -> int:
        """The size of one block in all of this rank's layers."""
        return self.token_bytes * self.block_tokens


def view_dtype(layout: Layout) -> np.dtype[Any]:
    return _DTYPES[layout.dtype]


def head_bytes(layout: Layout) -> int:
    """The size of one token in one head of one layer."""
    return layout.kv * layout.head_dim * view_dtype(layout).itemsize


def view_shape(layout: Layout, blocks: int) -> tuple[int, int, int, int, int]:
    """The shape of one layer's view: block, kv, head, token, dim."""
    return blocks, layout.kv, len(layout.own_heads), layout.block_tokens, layout.head_dim


def disagreement(source: Layout, target: Layout) -> str | None:
    """The arguments that peers must share and these two do not."""
    if _shared(source) == _shared(target):
        return None
    differences = [
        f"{name} is {getattr(source, name)!r} at the source and {getattr(target, name)!r} at the receiver"
        for name in _SHARED_WITH_PEERS
        if getattr(source, name) != getattr(target, name)
    ]
    return "; ".join(differences)


def _own_layers(listed: Iterable[int] | None, layers: int, pp: int, pp_rank: int) -> tuple[int, ...]:
    if listed is None:
        if layers % pp:
            raise Error(f"own_layers is needed: layers={layers} does not split evenly over pp={pp}")
        share = layers // pp
        return tuple(range(pp_rank * share, (pp_rank + 1) * share))
    if not is_listing(listed):
        raise Error(f"own_layers must be a list of layer numbers, not {listed!r:.60}")
    listed = as_list("own_layers", listed, MAX_LAYERS, "layers")
    own = tuple(whole("each of own_layers", layer, 0, layers - 1) for layer in listed)
    if not own or len(set(own)) != len(own):
        raise Error("own_layers must list at least one layer, and none twice")
    return own


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)
