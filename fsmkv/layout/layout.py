"""What a model's KV cache holds, and which part of it one rank has."""

import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import attrs
import numpy as np

from fsmkv.errors import Error, shown
from fsmkv.layout.numbers import as_list, is_listing, whole

_IN_NUMPY = (
    *("bool", "float16", "float32", "float64", "complex64"),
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

_SHARED_WITH_PEERS = ("model", "dtype", "layers", "kv_heads", "shape", "head_dim", "kv", "tokens_per_row")
_shared = operator.attrgetter(*_SHARED_WITH_PEERS)
_DTYPES = {name: np.dtype(view) for name, view in VIEW_DTYPES.items()}


@attrs.frozen(init=False)
class Layout:
    """The shape of one rank's KV cache. It describes memory, and holds none.

    `layers` and `kv_heads` are the whole model's, and a head has `head_dim` elements of `dtype`.
    `kv` is 2 for K and V, or 1 for MLA. In a compressed cache, one row stands for `tokens_per_row` tokens.

    This is rank `tp_rank` of `tp` in stage `pp_rank` of `pp`. `own_layers` lists its layers in the order of
    its views, and defaults to an even split. With context parallelism, tokens are dealt to `cp` ranks,
    `interleave` at a time. This is `cp_rank`, which packs its own in order, `block_tokens` to a block.

    `model` is free text that should cover revision and quantisation. Peers must agree on everything but the
    parallelism and `block_tokens`. Only `Layout.state` gives a `shape`.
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
    tokens_per_row: int = attrs.field(kw_only=True, default=1)
    cp: int = attrs.field(kw_only=True, default=1)
    cp_rank: int = attrs.field(kw_only=True, default=0)
    interleave: int = attrs.field(kw_only=True, default=1)
    shape: tuple[int, ...] = attrs.field(kw_only=True, default=())

    def __init__(
        self,
        layers: int,
        kv_heads: int,
        head_dim: int,
        dtype: Any,
        block_tokens: int,
        *,
        kv: int = 2,
        tokens_per_row: int = 1,
        tp: int = 1,
        tp_rank: int = 0,
        pp: int = 1,
        pp_rank: int = 0,
        cp: int = 1,
        cp_rank: int = 0,
        interleave: int = 1,
        own_layers: Iterable[int] | None = None,
        model: str = "",
        shape: Iterable[int] = (),
    ) -> None:
        layers, shape = whole("layers", layers, 1, MAX_LAYERS), _sizes(shape, least=0)
        heads_name = "heads" if shape else "kv_heads"
        kv_heads = whole(heads_name, kv_heads, 1, MAX_AXIS)
        tp = whole("tp", tp, 1, MAX_RANKS)
        cp = whole("cp", cp, 1, MAX_RANKS // tp)
        pp = whole("pp", pp, 1, MAX_RANKS // (tp * cp))
        pp_rank = whole("pp_rank", pp_rank, 0, pp - 1)
        if kv_heads % tp and tp % kv_heads:
            raise Error(f"tp={tp} must divide {heads_name}={kv_heads}, or be a multiple of it")
        if not isinstance(model, str) or len(model) > MAX_MODEL_CHARACTERS or not _is_unicode(model):
            raise Error(f"model must be text of at most {MAX_MODEL_CHARACTERS:,} characters")
        self.__attrs_init__(
            layers=layers,
            kv_heads=kv_heads,
            head_dim=whole("head_dim", head_dim, 1, MAX_AXIS),
            dtype=_dtype_name(dtype),
            block_tokens=whole("block_tokens", block_tokens, 1, MAX_AXIS),
            kv=whole("kv", kv, 1, 2),
            tokens_per_row=whole("tokens_per_row", tokens_per_row, 1, MAX_AXIS),
            tp=tp,
            tp_rank=whole("tp_rank", tp_rank, 0, tp - 1),
            pp=pp,
            pp_rank=pp_rank,
            cp=cp,
            cp_rank=whole("cp_rank", cp_rank, 0, cp - 1),
            interleave=whole("interleave", interleave, 1, MAX_AXIS),
            own_layers=_own_layers(own_layers, layers, pp, pp_rank),
            model=str(model),
            shape=shape,
        )
        _require_whole_rows(self)

    @classmethod
    def state(
        cls,
        layers: int,
        heads: int,
        shape: Iterable[int],
        dtype: Any,
        *,
        tp: int = 1,
        tp_rank: int = 0,
        pp: int = 1,
        pp_rank: int = 0,
        cp: int = 1,
        cp_rank: int = 0,
        own_layers: Iterable[int] | None = None,
        model: str = "",
    ) -> Self:
        """Per-request state, such as Mamba's, in which each of `heads` has a `shape` of one or two sizes.

        A layer's view has the axes `[slot, head, *shape]`. A transfer lists one slot, which moves whole and
        is valid for exactly the offer's `end`. Heads shard as KV heads do, and each of `cp` ranks has a copy.
        """
        shape = _sizes(shape, least=1)
        return cls(
            layers,
            heads,
            whole("the product of shape", math.prod(shape), 1, MAX_AXIS),
            dtype,
            block_tokens=1,
            kv=1,
            tp=tp,
            tp_rank=tp_rank,
            pp=pp,
            pp_rank=pp_rank,
            cp=cp,
            cp_rank=cp_rank,
            own_layers=own_layers,
            model=model,
            shape=shape,
        )

    @property
    def own_heads(self) -> range:
        """This rank's heads. With more ranks than heads, neighbouring ranks hold the same one."""
        first = self.tp_rank * self.kv_heads // self.tp
        return range(first, first + (self.kv_heads // self.tp or 1))

    @property
    def token_bytes(self) -> int:
        """The size of one token in all of this rank's layers: its part of a row, rounded up, or a slot."""
        return -(-self.block_bytes // self.block_tokens)

    @property
    def block_bytes(self) -> int:
        """The size of one block, or slot, in all of this rank's layers."""
        return len(self.own_layers) * math.prod(view_shape(self, 1)) * view_dtype(self).itemsize


def view_dtype(layout: Layout) -> np.dtype[Any]:
    return _DTYPES[layout.dtype]


def head_bytes(layout: Layout) -> int:
    """The size of one row in one head of one layer."""
    return layout.kv * layout.head_dim * view_dtype(layout).itemsize


# In the engine every view has five axes. A slot of state is a block of one row, whose sizes are kv and dim.


def view_shape(layout: Layout, blocks: int) -> tuple[int, int, int, int, int]:
    """Block, kv, head, row and dim."""
    kv, dim = (1, *layout.shape)[-2:] if layout.shape else (layout.kv, layout.head_dim)
    return blocks, kv, len(layout.own_heads), layout.block_tokens // layout.tokens_per_row, dim


def callers_shape(layout: Layout, blocks: int) -> tuple[int, ...]:
    return (blocks, len(layout.own_heads), *layout.shape) if layout.shape else view_shape(layout, blocks)


def from_callers_view(layout: Layout, view: Any) -> Any:
    if not layout.shape:
        return view
    return (view.swapaxes(1, 2) if len(layout.shape) == 2 else view[:, None])[:, :, :, None]


def to_callers_view(layout: Layout, view: Any) -> Any:
    if not layout.shape:
        return view
    return view[:, :, :, 0].swapaxes(1, 2) if len(layout.shape) == 2 else view[:, 0, :, 0]


def disagreement(source: Layout, target: Layout) -> str | None:
    """The arguments that peers must share and these two do not."""
    if _shared(source) == _shared(target):
        return None
    if source.shape != target.shape:
        kinds = [f"state of shape {each.shape}" if each.shape else "tokens" for each in (source, target)]
        return f"it holds {kinds[0]} at the source and {kinds[1]} at the receiver"
    differences = [
        f"{name} is {getattr(source, name)!r} at the source and {getattr(target, name)!r} at the receiver"
        for name in _SHARED_WITH_PEERS
        if getattr(source, name) != getattr(target, name)
    ]
    return "; ".join(differences)


def _dtype_name(dtype: Any) -> str:
    name = dtype
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype):
        name = dtype.name if dtype.isnative else dtype.str
    elif isinstance(dtype, type) and issubclass(dtype, np.generic):
        name = {"longlong": "int64", "ulonglong": "uint64", "bool_": "bool"}.get(
            dtype.__name__, dtype.__name__
        )
    if not isinstance(name, str) or name not in VIEW_DTYPES:
        kinds = f"{', '.join(VIEW_DTYPES)}, by name or as PyTorch's or NumPy's type"
        raise Error(f"dtype must be one of {kinds}; not {shown(dtype)}")
    return str(name)


def _sizes(shape: Iterable[int], least: int) -> tuple[int, ...]:
    if not is_listing(shape) or len(sizes := as_list("shape", shape, 2, "sizes")) < least:
        raise Error(f"shape must list one or two sizes, not {shown(shape)}")
    return tuple(whole("each of shape", size, 1, MAX_AXIS) for size in sizes)


def _require_whole_rows(layout: Layout) -> None:
    """No row may straddle two blocks or two ranks."""
    for name in "tokens_per_row", "interleave":
        if layout.block_tokens % getattr(layout, name):
            raise Error(f"{name}={getattr(layout, name)} must divide block_tokens={layout.block_tokens}")
    if layout.cp > 1 and layout.interleave % layout.tokens_per_row:
        multiple = f"a multiple of tokens_per_row={layout.tokens_per_row}"
        raise Error(f"interleave={layout.interleave} must be {multiple}, so that each row is on one rank")
    if layout.shape and (layout.kv, layout.block_tokens, layout.head_dim) != (1, 1, math.prod(layout.shape)):
        raise Error("shape is for per-request state, which Layout.state describes")


def _own_layers(listed: Iterable[int] | None, layers: int, pp: int, pp_rank: int) -> tuple[int, ...]:
    if listed is None:
        if layers % pp:
            raise Error(f"own_layers is needed: layers={layers} does not split evenly over pp={pp}")
        share = layers // pp
        return tuple(range(pp_rank * share, (pp_rank + 1) * share))
    if not is_listing(listed):
        raise Error(f"own_layers must be a list of layer numbers, not {shown(listed)}")
    listed = as_list("own_layers", listed, MAX_LAYERS, "layers")
    own = tuple(whole("each of own_layers", layer, 0, layers - 1) for layer in listed)
    if not own or len(set(own)) != len(own):
        raise Error("own_layers must list at least one layer, and none twice")
    return own


def _is_unicode(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)
