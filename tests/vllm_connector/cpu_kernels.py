"""A vLLM plugin with PyTorch stand-ins for the CPU kernels, which vLLM's CUDA wheel lacks.

They serve greedy sampling without speculation, and leave the scheduler and the connectors alone.
A batch's `rows` are its requests' places in the runner's tables, and `starts` bound their tokens.
"""

import itertools

import torch
from torch.nn import functional


def each_request(rows, starts):
    for row, (start, stop) in zip(rows.tolist(), itertools.pairwise(starts.tolist()), strict=False):
        yield row, slice(start, stop)


def gather_block_table_cpu(table, batch_table, rows, lengths, _padded_size):
    is_listed = torch.arange(table.shape[1]) < lengths[rows][:, None]
    batch_table[: len(rows)] = table[rows] * is_listed


def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, is_enabled, padding):
    slots[:] = padding
    for row, tokens in each_request(rows, starts) if is_enabled else ():
        blocks = table[row][positions[tokens] // block_size]
        slots[tokens] = blocks * block_size + positions[tokens] % block_size


def prepare_prefill_inputs_cpu(inputs, _for_a_drafter, rows, starts, token_ids, prompt_lengths, computed):
    for row, tokens in each_request(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[tokens] = token_ids[row].narrow(0, computed[row], tokens.stop - tokens.start)


def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths[len(rows) :] = 0
    lengths[: len(rows)] = computed[rows] + starts.diff()[: len(rows)]
    for row, tokens in each_request(rows, starts):
        positions[tokens] = computed[row] + torch.arange(tokens.stop - tokens.start)


def combine_sampled_and_draft_tokens_cpu(inputs, rows, last_sampled, starts, lengths, prompt_lengths, *_):
    last_places = (starts[1:][: len(rows)] - 1).long()
    is_decoding = lengths[: len(rows)] > prompt_lengths[rows]
    inputs[last_places[is_decoding]] = last_sampled[rows[is_decoding]].flatten().to(inputs.dtype)
    return last_places


def post_update_cpu(
    rows, computed, last_sampled, _bins, sampled, counts, rejected, starts, token_ids, lengths
):
    for place, row in enumerate(rows.tolist()):
        if row >= 0 and starts is not None:
            computed[row] += starts.diff()[place] - rejected[place]
        if row >= 0 and counts[place]:
            last_sampled[row] = token_ids[row, lengths[row]] = sampled[place, 0].item()
            lengths[row] += 1


def store(keys, values, key_cache, value_cache, slots, *_, **__):
    (real,) = torch.nonzero(slots[: len(keys)] >= 0, as_tuple=True)
    block_size = key_cache.shape[2]
    for new, cache in (keys, key_cache), (values, value_cache):
        cache.transpose(1, 2)[slots[real] // block_size, slots[real] % block_size] = new[real]


def attend(*, query, key_cache, value_cache, output, block_table, seq_lens, sliding_window, **batch):
    block_size = key_cache.shape[2]
    for place, tokens in each_request(torch.arange(len(seq_lens)), batch["query_start_loc"]):
        length = int(seq_lens[place])
        asking = torch.arange(length - (tokens.stop - tokens.start), length)[:, None]
        reach = sliding_window if sliding_window > 0 else length
        seen = torch.arange(max(0, length - len(asking) - reach + 1), length)
        blocks, offsets = block_table[place][seen // block_size], seen % block_size
        output[tokens] = functional.scaled_dot_product_attention(
            query[tokens].transpose(0, 1)[None],
            key_cache[blocks, :, offsets].transpose(0, 1)[None],
            value_cache[blocks, :, offsets].transpose(0, 1)[None],
            attn_mask=(seen <= asking) & (seen > asking - reach),
            scale=batch["scale"],
            enable_gqa=True,
        )[0].transpose(0, 1)


def nothing(*_, **__):
    pass


def install():
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.platforms.interface import CpuArchEnum, Platform

    # On x86 vLLM wants Triton. For other processors it has a runner that does without.
    Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    utils.check_cpu_sgl_kernel = nothing
    vars(_cpu_ops).update(
        {name: kernel for name, kernel in globals().items() if name.endswith("_cpu")},
        cpu_attn_reshape_and_cache=store,
        cpu_attention_with_kv_cache=attend,
        cpu_attn_get_scheduler_metadata=nothing,
        apply_logit_bias_cpu=nothing,
        gumbel_sample_cpu=lambda logits, *_: logits.argmax(dim=-1),
    )
    vars(torch.ops._C).update(
        init_cpu_memory_env=nothing,
        greedy_argmax=lambda logits: logits.argmax(dim=-1),
        gelu_new=lambda result, values: result.copy_(functional.gelu(values, approximate="tanh")),
    )
