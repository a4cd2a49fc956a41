"""Cache contents that differ at every element, and a check of them that shares nothing with the planner."""

import os
import time

import numpy as np

import fsmkv

LAYOUT = fsmkv.Layout(layers=4, kv_heads=4, head_dim=16, dtype="bfloat16", block_tokens=16)
UNTOUCHED = 0xEE
# For what should take milliseconds, on a loaded machine. An emulated one needs more.
PATIENCE = float(os.environ.get("FSMKV_TEST_PATIENCE", 20))


def bits(view):
    return view.view(f"u{view.itemsize}")


def scramble(cache, seed=0):
    """Fill a whole cache with bytes that another process can reproduce from the seed."""
    random = np.random.default_rng(seed)
    for view in cache.layers:
        bits(view)[...] = np.frombuffer(random.bytes(view.nbytes), bits(view).dtype).reshape(view.shape)
    return cache


def blank(cache):
    for view in cache.layers:
        bits(view)[...] = _untouched(view)
    return cache


def tokens(cache, blocks, start=0, end=None):
    """A copy of a range, as `[layer, kv, head, token, dim]`."""
    block_tokens = cache.layout.block_tokens
    offset = start % block_tokens
    count = len(blocks) * block_tokens - offset if end is None else end - start
    layers = []
    for view in cache.layers:
        picked = np.moveaxis(bits(view)[list(blocks)], 0, 2)
        kv, heads, _, _, dim = picked.shape
        layers.append(
            picked.reshape(kv, heads, len(blocks) * block_tokens, dim)[:, :, offset : offset + count]
        )
    return np.stack(layers)


def is_blank_outside(cache, blocks=(), start=0, end=None):
    """Whether nothing but this range has been written since `blank`."""
    block_tokens = cache.layout.block_tokens
    offset = start % block_tokens
    slots = (np.array(blocks, int)[:, None] * block_tokens + np.arange(block_tokens)).ravel()
    outside = np.ones(cache.blocks * block_tokens, bool)
    outside[slots[offset : None if end is None else offset + end - start]] = False
    outside = outside.reshape(cache.blocks, block_tokens)
    return all((np.moveaxis(bits(view), 3, 1)[outside] == _untouched(view)).all() for view in cache.layers)


def outcome_of(operation):
    outcome = operation.wait(PATIENCE)
    assert outcome is not None, f"{operation} is still {operation.state}"
    return outcome


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return result


def _untouched(view):
    return int.from_bytes(bytes([UNTOUCHED]) * view.itemsize)
