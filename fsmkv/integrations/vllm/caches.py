"""vLLM's cache in fsmkv's terms. Back ends arrange a block as they like, so only whole blocks move."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVQuantMode, MLAAttentionSpec

import fsmkv
from fsmkv.integrations.vllm.orders import Span

# A pipeline stage cannot count the others' layers, or a drafter's, and peers need only agree on the number.
_LAYER_NUMBERS = 1024
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_MANAGERS = (
    managers.FullAttentionManager,
    managers.SlidingWindowManager,
    managers.ChunkedLocalAttentionManager,
)
_PLAIN_HEADS = (KVQuantMode.NONE, KVQuantMode.FP8_PER_TENSOR)


class Part(NamedTuple):
    """The layers of one cache group that are alike. A kernel may split each block into several `pages`."""

    cache: fsmkv.Cache
    group: int
    pages: int

    def pages_of(self, spans: list[Span]) -> list[int]:
        return [block * self.pages + page for block in spans[self.group].blocks for page in range(self.pages)]

    def range_of(self, spans: list[Span]) -> tuple[int, int]:
        (skipped, blocks), tokens = spans[self.group], self.pages * self.cache.layout.block_tokens
        return skipped * tokens, (skipped + len(blocks)) * tokens


def require_understood(config: VllmConfig, caches: KVCacheConfig) -> None:
    for unknown in _unknowns(config, caches):
        raise fsmkv.Error(f"fsmkv's connector does not support {unknown}")


def _unknowns(config: VllmConfig, caches: KVCacheConfig) -> Iterator[str]:
    for option in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, option) > 1:
            yield f"{option} above 1"
    if not caches.transfer_groups:
        yield "a model without a KV cache"
    for group in caches.transfer_groups:
        if not group.kv_cache_specs:
            yield f"a pipeline stage that has no layer of one cache group ({group.manager_cls.__name__})"
        for name, spec in group.kv_cache_specs.items():
            if type(spec) not in (AttentionSpec, MLAAttentionSpec):
                yield f"{type(spec).__name__}, the cache of {name}"
            elif group.manager_cls not in _MANAGERS:
                yield f"{group.manager_cls.__name__}, which manages the cache of {name}"
            elif spec.tokens_per_state != 1 or not group.prefix_cacheable:
                yield f"the compressed or replayed cache of {name}"
            elif not _LAYER_NUMBER.search(name):
                yield f"a layer without a number, such as {name}"


def register(
    engine: fsmkv.Engine,
    config: VllmConfig,
    caches: KVCacheConfig,
    tensors: dict[str, Any],
    model: str,
    tp_rank: int,
    pp_rank: int,
) -> list[Part]:
    """Each of `tensors` has the axes `[page, head, token, content]`, and is used where it lies."""
    parallel, alike = config.parallel_config, defaultdict(list)
    for number, group in enumerate(caches.transfer_groups):
        for name, spec in group.kv_cache_specs.items():
            alike[number, _format(config, name, spec, tensors[name]), _heads(config, caches, spec)].append(
                name
            )
    parts = []
    for (number, format_, heads), names in sorted(alike.items()):
        first = tensors[names[0]]
        layout = fsmkv.Layout(
            _LAYER_NUMBERS,
            heads,
            first.shape[3],
            str(first.dtype).removeprefix("torch."),
            first.shape[2],
            kv=1,
            tp=parallel.tensor_parallel_size,
            tp_rank=tp_rank,
            pp=parallel.pipeline_parallel_size,
            pp_rank=pp_rank,
            own_layers=[int(_LAYER_NUMBER.findall(name)[0]) for name in names],
            model=f"{model}; {format_}",
        )
        cache = engine.register(layout, [tensors[name].unsqueeze(1) for name in names])
        parts.append(Part(cache, number, first.shape[0] // caches.num_blocks))
    return parts


def _format(config: VllmConfig, name: str, spec: AttentionSpec, tensor: Any) -> str:
    """What gives a block's bytes their meaning. P and D must agree on it."""
    if tensor.ndim != 4 or tensor.shape[1] != spec.num_heads or spec.block_size % tensor.shape[2]:
        raise fsmkv.Error(f"fsmkv's connector does not support the shape {tuple(tensor.shape)} of {name}")
    backend = config.compilation_config.static_forward_context[name].get_attn_backend().get_name()
    facts = [
        _LAYER_NUMBER.sub("*", name, count=1),
        backend,
        f"blocks of {spec.block_size} tokens in pages of {tensor.shape[2]}",
        f"{tensor.shape[3]} x {tensor.dtype} as {config.cache_config.cache_dtype}",
    ]
    if _is_packed(spec):
        facts.append(f"packed as {config.cache_config.kv_cache_layout} for tp={_tp(config)}")
    return ", ".join(facts)


def _heads(config: VllmConfig, caches: KVCacheConfig, spec: AttentionSpec) -> int:
    """Of the whole model. Ranks count as replicas only where that is certain."""
    if _is_latent(spec):
        return 1
    model = config.model_config
    has_one_kind = len(caches.kv_cache_groups) == 1 and not (
        model.get_sliding_window() or config.speculative_config
    )
    if spec.num_heads == 1 and has_one_kind and not _is_packed(spec):
        return int(min(_tp(config), model.get_total_num_kv_heads()))
    return int(spec.num_heads * _tp(config))


def _is_latent(spec: AttentionSpec) -> bool:
    return bool(spec.num_heads == 1 and spec.max_tp_shards == 1)


def _is_packed(spec: AttentionSpec) -> bool:
    """Such a page's second axis need not be heads, so it cannot be cut for another `tp`."""
    return not _is_latent(spec) and (
        spec.num_head_slots is not None or spec.kv_quant_mode not in _PLAIN_HEADS
    )


def _tp(config: VllmConfig) -> int:
    return int(config.parallel_config.tensor_parallel_size)
