"""The models whose caches a run can imitate."""

import fsmkv

PRESETS = {
    # 512 bytes a token, so that a whole trace takes a minute. Larger blocks keep its pieces realistic.
    "tiny": fsmkv.Layout(layers=4, kv_heads=8, head_dim=4, dtype="float16", block_tokens=64, model="tiny"),
    "llama3-8b": fsmkv.Layout(
        layers=32, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=16, model="llama3-8b"
    ),
}


def blocks_for(tokens: int, layout: fsmkv.Layout) -> int:
    return -(-tokens // layout.block_tokens)
