"""Real model classes with a few random weights, and the steps that the tests take with them."""

import functools

import torch
import transformers

from fsmkv.integrations.transformers import offer_cache, pull_cache

WINDOW, ROOM, VOCABULARY = 6, 32, 64
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
GROUPED = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
# With the usual small weights, a recurrent state would hardly reach the logits.
LOUD = GROUPED | {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LINEAR = LOUD | {"layer_types": ["linear_attention", "full_attention"]}
DELTA = LINEAR | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA = LOUD | {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 4}
MAMBA |= {"mamba_chunk_size": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
# With few heads its scores tie at zero, and a static cache then chooses other tokens than a dynamic one.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 2}
GROUPS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}

DENSE = {
    "llama": GROUPED,
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1},
    "gemma2": GROUPED | {"sliding_window": WINDOW},  # A sliding layer, and a full one.
    "deepseek_v3": SMALL  # Its keys and values differ in size.
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 8, "kv_lora_rank": 12}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6},
}
HYBRID = {
    "qwen3_next": DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_5_text": DELTA,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "nemotron_h": LOUD
    | {"num_hidden_layers": 3, "hybrid_override_pattern": "M-*", "mamba_num_heads": 8, "mamba_head_dim": 8}
    | {"n_groups": 2, "ssm_state_size": 4, "chunk_size": 8},
    "lfm2": LOUD | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "kimi_linear": LINEAR
    | LATENT
    | EXPERTS
    | {"num_experts": 4, "linear_num_heads": 4, "linear_head_dim": 8},
    "deepseek_v32": LOUD
    | LATENT
    | EXPERTS
    | INDEXER
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1},
    "deepseek_v4": LOUD
    | EXPERTS
    | INDEXER
    | {"layer_types": list(GROUPS), "compress_rates": GROUPS, "sliding_window": WINDOW, "n_routed_experts": 4}
    | {"num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16},
}
OTHERS = {
    "mamba2": LOUD | {"num_heads": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8},
    "recurrent_gemma": LOUD | {"block_types": ["attention", "recurrent"], "attention_window_size": WINDOW},
    "minimax": LINEAR | {"num_local_experts": 2, "block_size": 4},
    "dory": LOUD
    | {"num_hidden_layers": 3, "n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"n_recurrent_loops": 3, "sliding_window": WINDOW},
}
MODELS = DENSE | HYBRID | OTHERS


@functools.cache
def make_model(kind="llama", dtype="float32", device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return model.to(device).eval()


def make_prompts(tokens=10, batch=3):
    return torch.randint(2, VOCABULARY, (batch, tokens), generator=torch.Generator().manual_seed(tokens))


def empty(model, kind="dynamic", room=ROOM):
    if kind == "static":
        return transformers.StaticCache(model.config, max_cache_len=room)
    return transformers.DynamicCache(config=model.config)


def prefill_into(model, cache, tokens=10, batch=3):
    return model(make_prompts(tokens, batch).to(model.device), cache=cache, use_cache=True).cache


def prefilled(model, kind="dynamic", tokens=10, batch=3, room=ROOM):
    return prefill_into(model, empty(model, kind, room), tokens, batch)


def next_logits(model, cache, batch=3):
    """Far enough for a window to fill and to slide, and for every group to be compressed."""
    steps = [torch.full((batch, 1), token, device=model.device) for token in range(2, WINDOW + 4)]
    return torch.cat([model(step, cache=cache, use_cache=True).logits for step in steps], dim=1)


def move(prefill, decode, model, cache, receiver=None, **options):
    with offer_cache(prefill, "key", model, cache) as offered:
        pulled = pull_cache(decode, offered.ticket, receiver or model, **options)
        assert (pulled.operation.wait().status, offered.operation.wait().status) == ("OK", "OK")
    return pulled.rebuild()
