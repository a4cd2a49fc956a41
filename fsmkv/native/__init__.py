"""The C extension: copy loops, socket scatter/gather and atomics, off the GIL. `_native.pyi` describes it."""

from fsmkv.native._native import (
    DESCRIPTORS_A_LOOK,
    RING_BYTES,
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
    locate,
    remote_pool,
)

__all__ = [
    "DESCRIPTORS_A_LOOK",
    "RING_BYTES",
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
    "locate",
    "remote_pool",
]
