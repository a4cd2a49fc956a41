"""An SGLang plugin with what a CPU lacks for Qwen3-Next, attention data parallelism and NIXL."""

import itertools
import os

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch.nn.functional import normalize, rms_norm, silu, softplus


def gated_delta(backend, layer, forward_batch, mixed_qkv, a, b, **_):
    """The convolution and the recurrence, token by token, on SGLang's own state."""
    cache, batch = backend.state_layer_cache(layer.layer_id), backend.forward_metadata
    heads, value_dim, key_dim = cache.temporal.shape[1:]
    key_width = (mixed_qkv.shape[1] - heads * value_dim) // 2
    decay, beta = torch.exp(-layer.A_log.exp() * softplus(a + layer.dt_bias)), b.sigmoid()
    out = mixed_qkv.new_zeros(1, len(mixed_qkv), heads, value_dim)

    def for_each_head(vector):
        return normalize(vector.view(-1, 1, key_dim), dim=-1).repeat_interleave(
            heads * key_dim // key_width, 0
        )

    for request, (first, last) in enumerate(itertools.pairwise(batch.query_start_loc.tolist())):
        slot = int(batch.mamba_cache_indices[request])
        conv, state = cache.conv[0][slot], cache.temporal[slot]
        if forward_batch.forward_mode.is_extend() and not forward_batch.extend_prefix_lens[request]:
            conv.zero_(), state.zero_()
        for token in range(first, last):
            window = torch.cat([conv, mixed_qkv[token, :, None]], dim=-1)
            conv.copy_(window[:, 1:])
            mixed = silu((window * layer.conv_weights).sum(-1))
            query, key, value = mixed.split([key_width, key_width, heads * value_dim])
            query, key = for_each_head(query), for_each_head(key)
            state *= decay[token, :, None, None]
            state += ((value.view(heads, -1) - (state * key).sum(-1)) * beta[token, :, None])[..., None] * key
            out[0, token] = (state * query).sum(-1) * key_dim**-0.5
    return out


def gated_norm(norm, x, gate, *_, **__):
    return rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps) * silu(gate)


def add_shared_expert(hidden, gate, shared, result):
    result += torch.sigmoid(hidden @ gate.flatten())[:, None] * shared


def without_state(_, args, *__, **___):
    """The negative control: the backend is not told of the recurrent state."""
    args.state_types = []


def install():
    """`STAND_INS` names those that a server needs, since each takes imports."""
    wanted = os.environ.get("STAND_INS", "").split()

    def replace(target, stand_in):
        HookRegistry.register(f"sglang.{target}", stand_in, HookType.REPLACE)

    if "gated-delta" in wanted:
        for name in "fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu":  # only looked up
            vars(torch.ops.sgl_kernel)[name] = None
        replace("srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_decode", gated_delta)
        replace("srt.layers.attention.linear.gdn_backend.GDNAttnBackend.forward_extend", gated_delta)
        replace("kernels.ops.attention.fla.fused_norm_gate.FusedRMSNormGated.forward", gated_norm)
        replace("kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add", add_shared_expert)
    if "data-parallel" in wanted:
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    if "nixl" in wanted:  # It calls every cache GPU memory.
        replace("srt.disaggregation.nixl.transport._mem_kind", lambda _: "DRAM")
    if "no-state" in wanted:
        HookRegistry.register("sglang.srt.disaggregation.utils.setup_state_kv_args", without_state)
