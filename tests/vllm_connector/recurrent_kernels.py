"""PyTorch stand-ins for the CPU kernels of Mamba2 and gated-delta layers, in float32.

They add to `cpu_kernels`. A slot is a request's place in a layer's state, which they update where it lies.
"""

import itertools

import cpu_kernels
import torch
from torch.nn import functional


def conv_step(x, states, weight, bias, activation, slots, *_):
    slots = slots.flatten()[: len(x)].long()
    window = torch.cat([states[slots], x[..., None]], dim=-1)
    states[slots] = window[..., 1:]
    result = (window * weight).sum(-1) + (0 if bias is None else bias)
    return functional.silu(result) if activation else result


def scan_step(state, x, dt, a, b, c, d):
    """`state` is [head, dim, n]. `dt` and `d` are [head, 1 or dim], and `b` and `c` are [group, n]."""
    b, c = (each.repeat_interleave(len(state) // len(each), dim=0)[:, None] for each in (b, c))
    state.copy_(state * torch.exp(dt[..., None] * a) + (dt * x)[..., None] * b)
    return (state * c).sum(-1) + d * x


def scan(out, states, x, dt, a, b, c, d, _z, starts, chunk_states, chunk_starts):
    chunk_by_end = {} if chunk_states is None else {end: n for n, end in enumerate(chunk_starts[1:].tolist())}
    for state, (first, last) in zip(states, itertools.pairwise(starts.tolist()), strict=True):
        for t in range(first, last):
            out[t] = scan_step(state, x[t], dt[t, :, None], a[:, None, None], b[t], c[t], d[:, None])
            if t + 1 in chunk_by_end:
                chunk_states[chunk_by_end[t + 1]] = state


def scan_one(states, x, dt, a, b, c, d, _z, dt_bias, _softplus, slots, _to_slots, _null, out, *_):
    for t, slot in enumerate(slots.flatten()[: len(x)].tolist()):
        out[t] = scan_step(states[slot], x[t], functional.softplus(dt[t] + dt_bias), a, b[t], c[t], d)


def keep_checkpoints(_exporter, checkpoints, *, raw_qkv, conv_state, cu_seqlens, **recurrent):
    """The state that a prompt had partway through a step, for the prefix cache."""
    slots, offsets = checkpoints.state_indices.tolist(), checkpoints.checkpoint_offsets.tolist()
    for place, (slot, offset) in enumerate(zip(slots, offsets, strict=True)):
        if slot and offset:
            conv_state[slot] = raw_qkv[: cu_seqlens[place] + offset][-conv_state.shape[-1] :].T
            chunk = recurrent["recurrent_rows"][place]
            recurrent["recurrent_state"][slot] = recurrent["recurrent_checkpoint"][chunk]


def gated_delta(qkv, b, a, out, name):
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch, (convs, states) = context.attn_metadata[layer.prefix], layer.kv_cache[:2]
    convs = convs if is_conv_state_dim_first() else convs.transpose(1, 2)
    heads, value_dim, key_dim = states.shape[1:]
    keys = (qkv.shape[1] - heads * value_dim) // 2
    decay, beta = torch.exp(-layer.A_log.exp() * functional.softplus(a + layer.dt_bias)), b.sigmoid()
    for place, (first, last) in enumerate(itertools.pairwise(batch.non_spec_query_start_loc.tolist())):
        slot = batch.non_spec_state_indices_tensor[place : place + 1]
        state = states[int(slot)]
        if batch.has_initial_state is not None and not batch.has_initial_state[place]:
            state.zero_()
            convs[int(slot)].zero_()
        for t in range(first, last):
            mixed = conv_step(qkv[t : t + 1], convs, layer.conv1d.weight[:, 0], layer.conv1d.bias, True, slot)
            q, k, v = mixed[0].split([keys, keys, heads * value_dim])
            q, k = (each.view(-1, key_dim).repeat_interleave(heads * key_dim // keys, 0) for each in (q, k))
            q, k = ((each * torch.rsqrt(each.square().sum(-1, True) + 1e-6))[:, None] for each in (q, k))
            state *= decay[t, :, None, None]
            state += ((v.view(heads, -1) - (state * k).sum(-1)) * beta[t, :, None])[..., None] * k
            out[t] = (state * q).sum(-1) * key_dim**-0.5


def install():
    cpu_kernels.install()
    from vllm import _cpu_ops

    vars(_cpu_ops).update(
        causal_conv1d_update_cpu_vec=conv_step,
        mamba_chunk_scan_fwd_cpu=scan,
        selective_state_update_cpu=scan_one,
    )
    from vllm.model_executor.layers.mamba import checkpoint
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.model_executor.models import qwen3_next

    checkpoint.MambaPrefillCheckpointExporter.export = keep_checkpoints
    gdn_attention.register_cpu_gdn_attention_ops()
    vars(torch.ops.vllm).update(cpu_gdn_attention_core=gated_delta)
    # It insists on a layer of experts, which would need further kernels.
    qwen3_next.Qwen3NextForCausalLM.set_moe_parameters = cpu_kernels.nothing
