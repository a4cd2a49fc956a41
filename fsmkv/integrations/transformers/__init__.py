"""Offers a Transformers model's cache where it lies, and rebuilds it in another process with one copy."""

try:
    from fsmkv.integrations.transformers.transfers import OfferedCache, PulledCache, offer_cache, pull_cache
except ImportError as problem:
    remedy = "pip install '.[transformers]'"
    raise ImportError(f"this needs PyTorch and Transformers 5.27 or newer: {remedy} ({problem})") from problem

__all__ = ["OfferedCache", "PulledCache", "offer_cache", "pull_cache"]
