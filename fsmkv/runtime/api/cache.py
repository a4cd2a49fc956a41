"""A pool of KV blocks that an engine can move."""

from typing import Any

from fsmkv.entities.limits import MAX_CACHES_AN_OPERATION
from fsmkv.errors import Error
from fsmkv.layout.extent import Geometry
from fsmkv.layout.layout import Layout
from fsmkv.runtime.api import views
from fsmkv.runtime.api.blocks import CacheArgument
from fsmkv.runtime.api.owners import Owners
from fsmkv.runtime.service import Service
from fsmkv.transports.memory import Memory


class Cache:
    """Made by `Engine.allocate` or `Engine.register`.

    Its blocks are the caller's, except those given to an operation, which are the engine's until its outcome.
    """

    def __init__(
        self, service: Service, layout: Layout, memory: Memory, owners: Owners | None = None
    ) -> None:
        """Only registered memory has `owners`."""
        self._service = service
        self._views = memory.views
        self._owners = owners or Owners({})
        self._footprint = views.footprint_of(memory)
        self._unwritable = views.why_unwritable(memory, self._footprint) if owners else None
        self._device = "cpu" if memory.device is None else f"cuda:{memory.device}"
        first = memory.views[0]
        number = service.add_cache(memory, self._footprint)
        self._geometry = Geometry(number, layout, len(first), views.physical_order(first))
        service.close_when_dropped(self, number)

    @property
    def layout(self) -> Layout:
        """The `Layout` that it was made with."""
        return self._geometry.layout

    @property
    def blocks(self) -> int:
        """How many blocks it has, numbered from 0."""
        return self._geometry.blocks

    @property
    def device(self) -> str:
        """`"cpu"`, or a name such as `"cuda:0"`."""
        return self._device

    @property
    def layers(self) -> tuple[Any, ...]:
        """For each of this rank's layers, a strided view with the axes `[block, kv, head, token, dim]`.

        The views are NumPy's for host memory, and CuPy's on a GPU. They are the caller's, and keep the memory
        alive until they are dropped, even after `close`.
        """
        if not self._views:
            raise Error("the cache is closed")
        self._owners.require_unmoved("the cache")
        return self._views

    def close(self) -> None:
        """Have the engine let go of the memory. It raises while an operation uses the cache.

        The memory lasts until the caller's last view of it goes.
        """
        self._service.close_cache(self._geometry.id)
        self._views = ()
        self._owners.close()

    def __repr__(self) -> str:
        return f"<fsmkv.Cache of {self.blocks:,} blocks, {self.layout.block_bytes:,} bytes each>"


def cache_argument(service: Service, name: str, value: Any, *, to_write: bool) -> CacheArgument:
    is_list = isinstance(value, (list, tuple))
    caches = value if is_list else [value]
    if not 1 <= len(caches) <= MAX_CACHES_AN_OPERATION:
        raise Error(f"{name} must list from 1 to {MAX_CACHES_AN_OPERATION} caches, not {len(caches):,}")
    geometries, owners, footprints = [], [], []
    for cache in caches:
        if not isinstance(cache, Cache):
            raise Error(f"{name} must be a Cache or a list of them, not {type(cache).__name__}")
        if cache._service is not service:
            raise Error(f"{name} belongs to another engine")
        if not cache._views:
            raise Error(f"{name} is closed")
        if to_write and cache._unwritable:
            raise Error(f"{name} cannot receive: {cache._unwritable}")
        cache._owners.require_unmoved(name)
        geometries.append(cache._geometry)
        owners.append(cache._owners)
        footprints.append(cache._footprint)
    return CacheArgument(geometries, owners, footprints, is_list=is_list)
