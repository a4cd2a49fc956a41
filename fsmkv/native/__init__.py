"""The C extension: copy loops, socket scatter/gather and atomics, off the GIL. `_native.pyi` describes it."""

from fsmkv.native._native import (
    Bell,
    Heart,
    Lookout,
    Mapping,
    Outlet,
    Poller,
    Pool,
    Words,
    Workers,
    copy_at_once,
    list_pieces,
    remote_pool,
)

__all__ = [
    "Bell",
    "Heart",
    "Lookout",
    "Mapping",
    "Outlet",
    "Poller",
    "Pool",
    "Words",
    "Workers",
    "copy_at_once",
    "list_pieces",
    "remote_pool",
]
