"""The models whose caches a run can imitate. All but `tiny` have the shapes in their published configs."""

import fsmkv

PRESETS = {
    layout.model: layout
    for layout in (
        # 512 bytes a token, so that a whole trace takes a minute. Larger blocks keep its pieces realistic.
        fsmkv.Layout(layers=4, kv_heads=8, head_dim=4, dtype="float16", block_tokens=64, model="tiny"),
        # Twelve heads can be split in ways that do not divide each other.
        fsmkv.Layout(12, kv_heads=12, head_dim=64, dtype="float16", block_tokens=16, model="gpt2"),
        fsmkv.Layout(32, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16, model="llama3-8b"),
        fsmkv.Layout(80, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16, model="llama3-70b"),
        # MLA: a token has one vector a layer, of 512 latent and 64 rotary elements.
        fsmkv.Layout(61, 1, head_dim=576, dtype="bfloat16", block_tokens=64, kv=1, model="deepseek-v3"),
    )
}


def blocks_for(tokens: int, layout: fsmkv.Layout) -> int:
    return -(-tokens // layout.block_tokens)
