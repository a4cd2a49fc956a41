"""Layers of each kind, with the cache specs that vLLM's models give them, and a stand-in for their kernels.

A rank writes values that depend on the layer, the head and all tokens so far, and checks every value that its
kernel would read. It finds them as a kernel does, and not through the views that the connector uses.
"""

import zlib
from dataclasses import dataclass, replace

import torch
from vllm.model_executor.layers.mamba.mamba_utils import create_conv_temporal_state_spec
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

BLOCK, WINDOW, LONGEST = 16, 32, 256
PAGED = "PAGED_ATTN"  # a back end that keeps a page's bytes in an order of its own, and uses its padding
_TAPS, _GROUP_CHANNELS, _STATE_HEADS = 3, 4, 4


@dataclass
class Sizes:
    """What a layer knows of its server. `attention` has the arguments of an `AttentionSpec`."""

    attention: dict
    tp: int
    has_prefix_cache: bool
    drafts: int
    is_dim_first: bool


def full(sizes):
    return managers.FullAttentionManager.layer_config(AttentionSpec(head_size=8, **sizes.attention))


def sliding(sizes):
    spec = AttentionSpec(head_size=8, **sizes.attention)
    return managers.SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)


def chunked(sizes):
    spec = AttentionSpec(head_size=8, **sizes.attention)
    return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=WINDOW)


def _latent_spec(sizes, **changes):
    return MLAAttentionSpec(
        **sizes.attention | {"num_kv_heads": 1, "max_tp_shards": 1, "head_size": 32} | changes
    )


def latent(sizes):
    return managers.FullAttentionManager.layer_config(_latent_spec(sizes))


def compressed(sizes):
    """As DeepSeek V4's, with padded pages."""
    return managers.FullAttentionManager.layer_config(
        _latent_spec(sizes, tokens_per_state=4, head_size=36, alignment=512)
    )


def indexer(sizes):
    """As MiniMax M3's and Qwen4's, it does not declare its replicas."""
    return managers.FullAttentionManager.layer_config(_latent_spec(sizes, max_tp_shards=None, head_size=16))


def tail_window(sizes):
    """DeepSeek V4's compressor keeps its unfinished group in a short window of small blocks."""
    spec = _latent_spec(sizes, block_size=4, head_size=8, dtype=torch.float32, alignment=512)
    return managers.SlidingWindowManager.layer_config(spec, sliding_window=8)


def replayed_window(sizes):
    """DeepSeek V4.1's, which is kept out of the prefix cache."""
    return managers.SlidingWindowManager.layer_config(
        _latent_spec(sizes), sliding_window=WINDOW, bounded_replay=True
    )


def tail_ring(sizes):
    """As GLM5-Next's: every rank has both of its heads, and does not say so."""
    spec = AttentionSpec(
        4, num_kv_heads=2, head_size=8, head_size_v=0, dtype=torch.bfloat16, dcp_sharded=False
    )
    return managers.CircularBufferManager.layer_config(spec)


def _recurrent(sizes, sections, groups=None, is_named=True, is_replicated=False):
    """`sections` has the conv state's channels in the whole model."""
    tp = 1 if is_replicated else sizes.tp
    own = {name: channels // min(tp, (groups or {}).get(name, tp)) for name, channels in sections.items()}
    conv = (sum(own.values()), _TAPS + sizes.drafts)
    spec = MambaSpec(
        sizes.attention["block_size"] if sizes.has_prefix_cache else LONGEST,
        shapes=(conv if sizes.is_dim_first else conv[::-1], (_STATE_HEADS // tp, 2, 3)),
        dtypes=(torch.bfloat16, torch.float32),
        tp_replicated=is_replicated,
    )
    if is_named:
        spec = create_conv_temporal_state_spec(spec, own, sizes.is_dim_first, groups)
    SECTIONS[spec.shapes, spec.component_specs] = own, sections
    page = full(sizes).spec.page_size_bytes
    return managers.MambaManager.layer_config(
        replace(spec, page_size_padded=page) if page >= spec.page_size_bytes else spec,
        enable_prefix_caching=sizes.has_prefix_cache,
        num_speculative_blocks=sizes.drafts,
    )


SECTIONS = {}  # each recurrent spec's conv channels: on one rank, and in the whole model


def gated_delta(sizes):
    return _recurrent(sizes, {"q": 8, "k": 8, "v": 16})


def mamba2(sizes):
    """Its two groups are replicated on four ranks."""
    sections = {"x": 16, "B": 2 * _GROUP_CHANNELS, "C": 2 * _GROUP_CHANNELS}
    return _recurrent(sizes, sections, groups={"B": 2, "C": 2})


def replicated_state(sizes):
    return _recurrent(sizes, {"x": 8}, is_replicated=True)


def unnamed_state(sizes):
    """It does not say how it is sharded."""
    return _recurrent(sizes, {"q": 8, "v": 16}, is_named=False)


def _values(seeds, name, heads, size):
    """Bytes `[seed, head, size]`."""
    mixed = seeds[:, None, None] + zlib.crc32(name.encode()) + 7919 * heads[:, None]
    return (mixed * torch.arange(1, size + 1) % 65521).to(torch.uint8)


@dataclass
class Kernels:
    """`prefixes` has a hash for each token, and those from `start` are new."""

    tp: int
    tp_rank: int
    dcp: int
    dcp_rank: int
    interleave: int
    heads: int
    backend: str
    is_dim_first: bool

    def run(self, group, name, tensor, table, prefixes, start):
        spec, table = group.kv_cache_specs[name], torch.tensor(table)
        if group.manager_cls is managers.MambaManager:
            self._recur(spec, name, tensor, table, prefixes, start)
        elif group.manager_cls is managers.CircularBufferManager:
            self._ring(name, tensor.view(torch.uint8)[table[0]].transpose(0, 1), prefixes, start)
        else:
            self._attend(group, spec, name, tensor.view(torch.uint8), table, prefixes, start)

    def _attend(self, group, spec, name, pages, table, prefixes, start):
        window, chunk = (
            getattr(group.manager_config.params, each, 0)
            for each in ("sliding_window", "attention_chunk_size")
        )
        first = max(0, start - window + 1) if window else start - start % chunk if chunk else 0
        row, dcp = spec.tokens_per_state, self.dcp if spec.dcp_sharded else 1
        tokens = torch.arange(first, len(prefixes))
        tokens = tokens[(tokens % row == row - 1) & (tokens // self.interleave % dcp == self.dcp_rank % dcp)]
        own = tokens // (self.interleave * dcp) * self.interleave + tokens % self.interleave
        slots = (table[own // group.block_size] * group.block_size + own % group.block_size) // row
        _, heads, rows, size = pages.shape
        if self.backend == PAGED:
            padding = spec.page_size_bytes - spec.unpadded_page_size_bytes if row > 1 else 0
            pages = pages.as_strided(pages.shape, pages.stride(), pages.storage_offset() + padding)
            pages = pages.view(-1, heads, size, rows).transpose(2, 3)
        first_head = 0 if isinstance(spec, MLAAttentionSpec) else self.tp_rank * self.heads // self.tp
        first_head *= max(1, heads // spec.num_kv_heads)
        right, is_new = (
            _values(prefixes[tokens], name, first_head + torch.arange(heads), size),
            tokens >= start,
        )
        cells = pages.transpose(1, 2)
        cells[slots[is_new] // rows, slots[is_new] % rows] = right[is_new]
        assert torch.equal(cells[slots // rows, slots % rows], right), f"{name} is wrong"

    def _ring(self, name, ring, prefixes, start):
        """It has the rows of the unfinished group."""
        size, heads, content = ring.shape
        right = _values(prefixes, name, torch.arange(heads), content)
        assert torch.equal(ring[: start % size], right[start - start % size : start]), f"{name} is wrong"
        last = torch.arange(max(start, len(prefixes) - size), len(prefixes))
        ring[last % size] = right[last]

    def _recur(self, spec, name, tensor, table, prefixes, start):
        conv, temporal = spec.split_states(tensor)
        conv = conv if self.is_dim_first else conv.transpose(1, 2)
        own, whole = SECTIONS[spec.shapes, spec.component_specs]
        channels = [
            1000 * place + self._share(own[section], whole[section]) for place, section in enumerate(own)
        ]
        for states, heads in (
            (conv, torch.cat(channels)),
            (temporal, self._share(temporal.shape[1], _STATE_HEADS)),
        ):
            before, after = (
                _values(prefixes[[token]], name, heads, states[0, 0].numel())
                .view(states.shape[1:])
                .to(states.dtype)
                for token in (start - 1, -1)
            )
            if start:
                assert torch.equal(states[table[(start - 1) // spec.block_size]], before), f"{name} is wrong"
            states[table[(len(prefixes) - 1) // spec.block_size]] = after

    def _share(self, own, whole):
        """The numbers of this rank's channels or heads."""
        return self.tp_rank * (whole // own) // self.tp * own + torch.arange(own)
