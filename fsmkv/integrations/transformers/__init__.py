"""Offers a Transformers model's cache where it lies, and rebuilds it in another process.

`kinds` lists what each class of cache or layer holds. `caches` and `layers` read that out and put it back,
`ticket` describes it as text, and `transfer` has the engine move its tensors.
"""

try:
    from fsmkv.integrations.transformers.transfer import OfferedCache, PulledCache, offer_cache, pull_cache
except ImportError as problem:
    remedy = "pip install '.[transformers]'"
    raise ImportError(f"this needs PyTorch and Transformers 5.27 or newer: {remedy} ({problem})") from problem

__all__ = ["OfferedCache", "PulledCache", "offer_cache", "pull_cache"]
