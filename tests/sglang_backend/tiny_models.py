"""Models with random weights, or only their configurations."""

import json

_COMMON = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "float32",
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
CONFIGS = {
    "llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "qwen3-next": {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "full_attention_interval": 2,
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
        **_EXPERTS,
    },
    "deepseek": {
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_key_value_heads": 4,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        **_EXPERTS,
        **_LATENT,
    },
    "windowed": {
        "model_type": "olmo3",
        "architectures": ["Olmo3ForCausalLM"],
        "head_dim": 32,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 24,
    },
    "mamba2": {
        "model_type": "falcon_h1",
        "architectures": ["FalconH1ForCausalLM"],
        "head_dim": 32,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_n_groups": 2,
        "mamba_d_state": 16,
        "mamba_d_ssm": 256,
    },
}


def write_config(folder, name, **changes):
    (folder / name).mkdir(parents=True, exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(_COMMON | CONFIGS[name] | changes))
    return str(folder / name)


def write_model(folder, name, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(path := write_config(folder, name, **changes))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path
