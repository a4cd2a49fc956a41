"""SGLang's own pools for one rank, and what each should hold for a prompt, worked out without the backend."""

import functools
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_parallel

TOKENS = 1024
SLOTS = 4
WINDOW = 24
CONV_SECTIONS = {"qwen3-next": (64, 64, 128), "mamba2": (256, 32, 32)}


@functools.cache
def truth(*name, shape):
    """The same on every rank, for the whole model and the longest prompt."""
    dice = np.random.default_rng(zlib.crc32(repr(name).encode()))
    return torch.from_numpy(dice.integers(1, 250, shape, np.uint8))


class Memory:
    """`kind` is a tiny model's name, or "indexed" for DeepSeek with an indexer."""

    def __init__(self, kind, config, page, drafter=None):
        parallel = get_parallel()
        self.kind, self.page, self.config = kind, page, config
        self.tp, self.tp_rank, self.dcp = parallel.attn_tp_size, parallel.attn_tp_rank, parallel.attn_dcp_size
        self.layers = range(*get_pp_indices(config.num_hidden_layers, parallel.pp_rank, parallel.pp_size))
        self._common = {
            "page_size": page,
            "dtype": config.dtype,
            "device": "cpu",
            "enable_memory_saver": False,
        }
        self._rows, self._windows, self._indexers, self._states, self.draft = [], [], [], [], None
        self.pool = getattr(self, "_" + kind.replace("-", "_"))()
        if drafter and parallel.pp_rank == parallel.pp_size - 1:
            self.draft = self._drafter(drafter)

    # Building.

    def _own_heads(self, total, tp=None, tp_rank=None):
        tp, tp_rank = (self.tp // self.dcp, self.tp_rank // self.dcp) if tp is None else (tp, tp_rank)
        return SimpleNamespace(total=total, first=tp_rank * total // tp, count=max(1, total // tp))

    def _note(self, into, name, pool, layers, heads, dcp):
        lists = [pool.kv_buffer] if hasattr(pool, "kv_buffer") else [pool.k_buffer, pool.v_buffer]
        for half, tensors in enumerate(lists):
            into += [
                ((name, half, layer), each, heads, dcp) for layer, each in zip(layers, tensors, strict=True)
            ]

    def _llama(self):
        heads = self._own_heads(self.config.get_total_num_kv_heads())
        pool = memory_pool.MHATokenToKVPool(
            TOKENS, head_num=heads.count, head_dim=32, v_head_dim=16, **self._stage(), **self._common
        )
        self._note(self._rows, "full", pool, self.layers, heads, self.dcp)
        return pool

    def _deepseek(self):
        pool = memory_pool.MLATokenToKVPool(
            TOKENS, kv_lora_rank=32, qk_rope_head_dim=16, **self._stage(), **self._common
        )
        self._note(self._rows, "latent", pool, self.layers, self._own_heads(1), self.dcp)
        return pool

    def _indexed(self, name="latent", layers=None):
        layers = layers or self.layers
        pool = memory_pool.DSATokenToKVPool(
            TOKENS,
            kv_lora_rank=32,
            qk_rope_head_dim=16,
            kv_cache_dim=48,
            index_head_dim=128,
            skip_topk_layers=[layer == 1 for layer in layers],
            **self._stage(layers),
            **self._common,
        )
        self._note(self._rows, name, pool, layers, self._own_heads(1), self.dcp)
        self._indexers += [
            ((name, layer), each) for layer, each in zip(layers, pool.index_k_with_scale_buffer, strict=True)
        ]
        return pool

    def _windowed(self):
        heads = self._own_heads(self.config.get_total_num_kv_heads())
        windowed, full = ([layer for layer in self.layers if layer % 2 == odd] for odd in (0, 1))
        pool = SWAKVPool(
            TOKENS,
            TOKENS,
            head_num=heads.count,
            head_dim=32,
            swa_attention_layer_ids=windowed,
            full_attention_layer_ids=full,
            **self._common,
        )
        self._note(self._rows, "full", pool.full_kv_pool, full, heads, 1)
        self._note(self._windows, "window", pool.swa_kv_pool, windowed, heads, 1)
        return pool

    def _qwen3_next(self):
        hybrid, heads = mambaish_config(self.config), self._own_heads(self.config.get_total_num_kv_heads())
        params = hybrid.mamba2_cache_params
        recurrent = [layer for layer in params.layers if layer in self.layers]
        full = [layer for layer in hybrid.full_attention_layer_ids if layer in self.layers]
        states = memory_pool.MambaPool(
            size=SLOTS, spec_state_size=SLOTS, cache_params=params, mamba_layer_ids=recurrent, device="cpu"
        )
        pool = memory_pool.HybridLinearKVPool(
            TOKENS,
            head_num=heads.count,
            head_dim=32,
            full_attention_layer_ids=full,
            mamba_pool=states,
            start_layer=self.layers[0],
            **self._common,
        )
        self._note(self._rows, "full", pool.full_kv_pool, full, heads, self.dcp)
        conv, temporal = states.mamba_cache.conv[0], states.mamba_cache.temporal
        for place, layer in enumerate(recurrent):
            self._states.append((("conv", layer), conv[place], CONV_SECTIONS[self.kind]))
            self._states.append((("ssm", layer), temporal[place], [temporal.shape[2] * self.tp]))
        return pool

    _mamba2 = _qwen3_next

    def _drafter(self, total_heads):
        if self.kind == "indexed":
            return self._indexed("draft", range(1))
        heads, wider = (
            self._own_heads(total_heads, self.tp, self.tp_rank),
            {"page_size": self.page * self.dcp},
        )
        pool = memory_pool.MHATokenToKVPool(
            TOKENS * self.dcp, head_num=heads.count, head_dim=8, layer_num=1, **self._common | wider
        )
        self._note(self._rows, "draft", pool, [0], heads, 1)
        return pool

    def _stage(self, layers=None):
        layers = layers or self.layers
        return {"layer_num": len(layers), "start_layer": layers.start, "end_layer": layers.stop}

    # Contents.

    def tensors(self):
        return [entry[1] for entry in (*self._rows, *self._windows, *self._indexers, *self._states)]

    def write(self, place, start, end, *, with_state=True):
        """The prompt's tokens from `start` to `end`, where a `Place` puts them."""
        size = self.page * self.dcp
        for entries, pages, first in (
            (self._rows, place.pages, start),
            (self._windows, place.window_pages, max(start, place.window_start)),
        ):
            tokens = np.arange(first, max(first, end))
            slots = pages[tokens // size] * size + tokens % size
            for name, tensor, heads, dcp in entries:
                own = tokens % dcp == self.tp_rank % dcp
                values = truth(*name, shape=(TOKENS, heads.total, tensor.shape[-1]))[tokens[own]]
                tensor[slots[own] // dcp] = values[:, heads.first : heads.first + heads.count].to(
                    tensor.dtype
                )
        numbers = np.arange(start // size, -(-end // size))
        for name, tensor in self._indexers:
            if len(tensor):
                values = truth("indexer", *name, shape=(TOKENS // size, tensor.shape[1]))
                tensor[place.pages[numbers]] = values[numbers].to(tensor.dtype)
        for name, tensor, sections in self._states if with_state else ():
            whole = truth(*name, shape=(sum(sections), *tensor.shape[2:]))
            tensor[place.slot] = torch.cat(
                [each.chunk(self.tp)[self.tp_rank] for each in whole.split(sections)]
            )


class Place:
    """Where a server has put a prompt. Page 0 is SGLang's padding, and a second prompt is put `aside`."""

    def __init__(self, tokens, page, seed, aside):
        dice, count = np.random.default_rng(seed), -(-tokens // page)
        self.tokens, self.page, self.slot = tokens, page, 1 + (seed + aside) % SLOTS
        self.pages, self.window_pages = (
            (1 + dice.permutation(TOKENS // page)[:: -1 if aside else 1][:count]).astype(np.int32)
            for _ in range(2)
        )
        self.window_start = max(0, tokens - WINDOW) // page * page

    def state_indices(self, kinds, cached):
        """As the scheduler makes them."""
        indices = {
            "mamba": [np.array(self.slot)],
            "swa": self.window_pages[max(cached, self.window_start) // self.page :],
            "dsa": self.pages[cached // self.page :],
        }
        return [indices[kind.value] for kind in kinds]
