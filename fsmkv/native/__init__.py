"""The C extension: copy loops and socket scatter/gather, off the GIL. `_native.pyi` describes it."""

from fsmkv.native._native import Mapping, Pool, Workers, remote_pool

__all__ = ["Mapping", "Pool", "Workers", "remote_pool"]
