"""vLLM's caches as fsmkv's layouts.

A spec's `slice_for_tp_transfer` gives views of a layer whose second axis is the sharded one. Each view of
each set of like layers becomes a named cache, on the memory where it lies.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

import fsmkv
from fsmkv.integrations.servers import LAYER_NUMBERS
from fsmkv.integrations.vllm.orders import Span
from fsmkv.integrations.vllm.server import options_of
from fsmkv.integrations.vllm.tables import STATE_MANAGERS

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# The blocks of other caches, such as a sink's or R-SWA's, do not simply follow a prompt's tokens.
_MANAGERS = (
    *STATE_MANAGERS,
    managers.FullAttentionManager,
    managers.SlidingWindowManager,
    managers.DFlashSlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
)
# These keep a token's bytes where the view shows them. Others arrange a page as they like, so it moves whole.
_TOKEN_BY_TOKEN = re.compile(
    r"(FLASH|TRITON)_ATTN(_DIFFKV)?|FLASHINFER|FLEX_ATTENTION"
    r"|(FLASH|FLASH_ATTN_|FLASHINFER_)MLA(_SPARSE)?|(TRITON|CUTLASS)_MLA"
)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def require_understood(config: VllmConfig, caches: KVCacheConfig) -> None:
    for unknown in _unknowns(config, caches):
        raise fsmkv.Error(f"fsmkv's connector does not support {unknown}")


def _unknowns(config: VllmConfig, caches: KVCacheConfig) -> Iterator[str]:
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    if transfer.enable_kv_checksum:
        yield "enable_kv_checksum, whose sums are of other tokens than it moves: the engine has `checksum`"
    if parallel.prefill_context_parallel_size > 1:
        # An offer has one turn for the ranks that share a prompt, and none for their copies.
        if transfer.is_kv_consumer or options_of(transfer).bidirectional_kv_xfer:
            yield "prefill_context_parallel_size above 1 on a server that loads: give it the role kv_producer"
        if parallel.decode_context_parallel_size > 1 and not all(
            g.dcp_sharded for g in caches.transfer_groups
        ):
            yield "both kinds of context parallelism at once, with a cache that they do not shard"
    if not any(group.kv_cache_specs for group in caches.transfer_groups):
        yield "a model or a pipeline stage without a KV cache"
    for group in caches.transfer_groups:
        for name, spec in group.kv_cache_specs.items():
            if group.manager_cls not in _MANAGERS:
                yield f"{group.manager_cls.__name__}, which manages the cache of {name}"
            elif not spec.has_layer_views or isinstance(spec, specs.HiddenStateCacheSpec):
                yield f"{type(spec).__name__}, the cache of {name}"
            elif not isinstance(spec.tokens_per_state, int):
                yield f"several rows for each token, in the cache of {name}"


class Ranks(NamedTuple):
    """A worker's place in its server, as `Layout` takes it."""

    tp: int
    tp_rank: int
    pp: int
    pp_rank: int
    cp: int = 1
    cp_rank: int = 0

    def dealing_tokens(self, dcp: int, pcp: int, pcp_rank: int) -> "Ranks":
        """vLLM deals tokens among its prefill ranks, and then among neighbouring tensor ranks."""
        if dcp == 1:
            return self
        near = dcp // pcp
        cp_rank = pcp_rank * near + self.tp_rank % near
        return self._replace(tp=self.tp // near, tp_rank=self.tp_rank // near, cp=dcp, cp_rank=cp_rank)


class Part(NamedTuple):
    """A named cache. A kernel may split each of vLLM's blocks into several `pages`, which are fsmkv's blocks.

    `page_tokens` counts those of all the ranks that share them out, and is 0 for state. A range is widened to
    multiples of `unit`.
    """

    cache: fsmkv.Cache
    views: Sequence[Any]
    group: int
    pages: int = 1
    page_tokens: int = 0
    unit: int = 1

    def extent(self, spans: list[Span]) -> Span:
        start, end, blocks = span = spans[self.group]
        if not self.page_tokens or start == end:
            return span
        start, end = round_down(start, self.unit), round_up(end, self.unit)
        first = start // self.page_tokens
        if self.pages > 1:
            blocks = [block * self.pages + page for block in blocks for page in range(self.pages)]
        return Span(start, end, blocks[first % self.pages :][: cdiv(end, self.page_tokens) - first])

    def unfilled(self, spans: list[Span]) -> list[Any]:
        """Views of the pages that a load does not write in full, in its first block and its last."""
        if not self.page_tokens or not (blocks := spans[self.group].blocks):
            return []
        (start, end, _), block_tokens = self.extent(spans), self.pages * self.page_tokens
        first, past_last = blocks[0] * self.pages, (blocks[-1] + 1) * self.pages
        head, tail = (cdiv(tokens % block_tokens, self.page_tokens) for tokens in (start, -end))
        ranges = (first, first + head), (past_last - tail, past_last)
        return [view[low:high] for low, high in ranges if low < high for view in self.views]


class _Layers(NamedTuple):
    """This rank's share of the layers of one cache group that are alike, and a byte view of each.

    They are named after the first of them in the whole model, on which all stages agree.
    """

    name: str
    spec: KVCacheSpec
    group: int
    numbers: list[int]
    tensors: list[Any]
    backend: str


class _Paging(NamedTuple):
    """How a cache's rows follow its tokens. `facts` are what a peer must agree on for that."""

    tensors: list[Any]
    row: int
    interleave: int
    unit: int
    facts: list[str]


class Registrar:
    """`dealt` is the worker's place for the caches whose tokens are dealt out, and `ranks` for the rest."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig, ranks: Ranks, dealt: Ranks) -> None:
        self._config, self._caches, self._ranks, self._dealt = config, caches, ranks, dealt
        self._groups = caches.global_kv_cache_groups or caches.kv_cache_groups
        model = config.model_config
        default = f"{model.model}, revision {model.revision}, quantisation {model.quantization}"
        self._model = options_of(config.kv_transfer_config).model or default

    def register(self, engine: fsmkv.Engine, tensors: dict[str, Any]) -> dict[str, Part]:
        parts = {}
        for layers in self._like_layers(tensors):
            is_state = self._caches.transfer_groups[layers.group].manager_cls in STATE_MANAGERS
            for component, part in (self._state if is_state else self._rows)(engine, layers):
                parts[f"{layers.name}/{component}".rstrip("/")] = part
        return parts

    def _like_layers(self, tensors: dict[str, Any]) -> Iterator[_Layers]:
        modules = self._config.compilation_config.static_forward_context
        for place, group in enumerate(self._caches.transfer_group_ids):
            alike, here = defaultdict(list), self._caches.kv_cache_groups[group].kv_cache_specs
            for name, spec in self._groups[group].kv_cache_specs.items():
                alike[_LAYER_NUMBER.sub("*", name, count=1), spec].append(name)
            for (_, spec), names in alike.items():
                if own := [name for name in names if name in here]:
                    yield _Layers(
                        min(names, key=_number_of),
                        spec,
                        place,
                        [_number_of(name) for name in own],
                        [tensors[name].view(torch.uint8) for name in own],
                        "+".join(sorted({modules[name].get_attn_backend().get_name() for name in own})),
                    )

    def _state(self, engine: fsmkv.Engine, layers: _Layers) -> Iterator[tuple[str, Part]]:
        spec, ranks = layers.spec, self._ranks
        types = spec.dtypes if isinstance(spec, specs.MambaSpec) else spec.dtype
        common = self._keywords(layers, ranks, [f"state of {types}"])
        for component, leaf, views in _components(spec, layers.tensors):
            heads = self._shards_of_state(spec, leaf) or views[0].shape[1] * ranks.tp
            views = [_as_state(view, max(1, heads // ranks.tp)) for view in views]
            layout = fsmkv.Layout.state(LAYER_NUMBERS, heads, views[0].shape[2:], views[0].dtype, **common)
            yield component, Part(engine.register(layout, views), views, layers.group)

    def _rows(self, engine: fsmkv.Engine, layers: _Layers) -> Iterator[tuple[str, Part]]:
        spec, cache_config = layers.spec, self._config.cache_config
        ranks = self._dealt if spec.dcp_sharded else self._ranks
        paging = _paging(layers, ranks.cp, self._config.parallel_config.cp_kv_cache_interleave_size)
        facts = [layers.backend, f"{spec.dtype} as {cache_config.cache_dtype}", *paging.facts]
        if _is_packed(spec):
            facts.append(f"packed as {cache_config.kv_cache_layout} for tp={ranks.tp}")
        common = self._keywords(layers, ranks, facts)
        common |= {"kv": 1, "tokens_per_row": paging.row, "interleave": paging.interleave}
        for component, _, views in _components(spec, paging.tensors):
            heads = self._shards_of_rows(spec, ranks.tp) or views[0].shape[1] * ranks.tp
            planes = list(zip(*(_as_planes(view, max(1, heads // ranks.tp)) for view in views), strict=True))
            for number, plane in enumerate(planes):
                page, size = plane[0].shape[-2] * paging.row, plane[0].shape[-1]
                cache = engine.register(
                    fsmkv.Layout(LAYER_NUMBERS, heads, size, "uint8", page, **common), plane
                )
                part = Part(cache, plane, layers.group, spec.block_size // page, page * ranks.cp, paging.unit)
                yield component + (f"#{number}" if len(planes) > 1 else ""), part

    def _keywords(self, layers: _Layers, ranks: Ranks, facts: list[str]) -> dict[str, Any]:
        return ranks._asdict() | {"own_layers": layers.numbers, "model": f"{self._model}; {', '.join(facts)}"}

    def _shards_of_state(self, spec: KVCacheSpec, leaf: KVCacheSpec) -> int | None:
        """None if no two ranks are known to hold the same."""
        if isinstance(spec, specs.MambaSpec):
            return 1 if spec.tp_replicated else leaf.max_tp_shards
        # A ring holds the raw rows of a compressed cache's unfinished group, and is shared out as that is.
        every = (each for group in self._groups for each in group.kv_cache_specs.values())
        return _declared_shards(spec) or (1 if any(_declared_shards(each) == 1 for each in every) else None)

    def _shards_of_rows(self, spec: KVCacheSpec, tp: int) -> int | None:
        """None if no two ranks are known to hold the same. One head on a rank may be a replica or not."""
        if declared := _declared_shards(spec):
            return declared
        model = self._config.model_config
        is_plain = (
            spec.tokens_per_state == 1 and spec.head_size == model.get_head_size() and not _is_packed(spec)
        )
        counts = _kv_head_counts(model)
        if draft := self._config.speculative_config and self._config.speculative_config.draft_model_config:
            counts |= _kv_head_counts(draft)
        return min(tp, *counts) if is_plain and spec.num_kv_heads == 1 and len(counts) == 1 else None


def _number_of(name: str) -> int:
    return int(found[0]) if (found := _LAYER_NUMBER.search(name)) else 0


def _paging(layers: _Layers, cp: int, interleave: int) -> _Paging:
    name, spec, tensors, row = layers.name, layers.spec, layers.tensors, layers.spec.tokens_per_state
    if tensors[0].ndim != 4 or row < 1 or spec.block_size % (page := tensors[0].shape[2] * row):
        raise fsmkv.Error(f"fsmkv's connector does not support the shape {tuple(tensors[0].shape)} of {name}")
    pages, interleave = spec.block_size // page, interleave if cp > 1 else page
    is_token_by_token = (
        _TOKEN_BY_TOKEN.fullmatch(layers.backend)
        and not isinstance(spec, specs.MultiComponentSpec)
        and (spec.uses_slot_mapping or not spec.page_size_padded)
        and interleave % row == 0
    )
    facts, unit = ([], 1) if is_token_by_token else ([f"whole pages of {page} tokens"], page)
    if not is_token_by_token:
        if interleave % page:
            # Such a page is of use only to a rank that is dealt the very same tokens.
            facts.append(f"dealt {interleave} at a time among {cp} ranks")
            interleave, unit = page, page * cp
        if spec.page_size_padded and spec.num_heads == 1 and (row > 1 or not spec.uses_slot_mapping):
            # Its kernel may cut the page again, and spread the pieces over the padding.
            tensors, row = [_with_padding(each, spec.page_size_padded // pages) for each in tensors], page
    if page % interleave:
        tensors = [_pages_joined(name, each, pages) for each in tensors]
    return _Paging(tensors, row, interleave, unit, facts)


def _components(spec: KVCacheSpec, tensors: list[Any]) -> Iterator[tuple[str, KVCacheSpec, list[Any]]]:
    """The name of each component, its own spec, and its view of each layer."""
    sliced = [{"": each} if _is_packed(spec) else spec.slice_for_tp_transfer(each) for each in tensors]
    for name in sliced[0]:
        leaf = spec
        for step in name.split("/"):
            leaf = getattr(leaf, "components", {}).get(step, leaf)
        yield name, leaf, [views[name] for views in sliced]


def _declared_shards(spec: KVCacheSpec) -> int | None:
    """Every rank has the whole of a latent cache, whether or not its spec says so."""
    declared: int | None = getattr(spec, "max_tp_shards", None)
    return declared or (1 if isinstance(spec, specs.MLAAttentionSpec) else None)


def _is_packed(spec: KVCacheSpec) -> bool:
    """Such a page's second axis is not heads, so it cannot be cut for another `tp`."""
    if type(spec).slice_for_tp_transfer is not specs.AttentionSpec.slice_for_tp_transfer:
        return False
    return spec.num_head_slots is not None and not spec.kv_head_major_slots and _declared_shards(spec) != 1


def _kv_head_counts(model: Any) -> set[int]:
    """Every number of KV heads that a layer of this model may have."""
    total, settings = model.get_total_num_kv_heads(), model.hf_text_config.to_dict()
    by_layer = model.model_arch_config.per_layer_overrides or []
    counts = [value for name, value in settings.items() if name.endswith("key_value_heads") and value]
    counts += [total, *(layer.get("total_num_kv_heads", total) for layer in by_layer)]
    return {count if isinstance(count, int) else 0 for count in counts}


def _as_state(view: Any, own_heads: int) -> Any:
    """`[slot, channel, row, bytes]` as `[slot, head, *shape]`, alike for every `tp` and order in memory."""
    if word := _WORDS.get(view.shape[-1]):
        view = view.view(word)
    view = view.unflatten(1, (own_heads, -1))
    first, *rest = [size for size in view.shape[2:] if size > 1] or [1]
    return view.view(*view.shape[:2], first, *([math.prod(rest)] if rest else []))


def _as_planes(view: Any, own_heads: int) -> list[Any]:
    """A view `[page, 1, head, row, bytes]` for each of the slots that make up a head. Most have one."""
    slots = view.movedim(2, 3).flatten(1, 2) if view.ndim == 5 else view
    return [plane.unsqueeze(1) for plane in slots.unflatten(1, (own_heads, -1)).unbind(2)]


def _with_padding(view: Any, size: int) -> Any:
    """Each page as one row."""
    return view.as_strided((len(view), 1, 1, size), (view.stride(0), size, size, 1))


def _pages_joined(name: str, view: Any, pages: int) -> Any:
    """For tokens that are dealt out more than a page at a time."""
    if view.stride(0) != view.shape[2] * view.stride(2):
        raise fsmkv.Error(f"fsmkv's connector needs a cp_kv_cache_interleave_size within a page of {name}")
    return view.unflatten(0, (-1, pages)).movedim(1, 2).flatten(2, 3)
