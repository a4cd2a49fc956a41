"""The public face of one rank: its caches, links and lifetime. `transfers` has its other calls."""

import os
from collections.abc import Iterable
from typing import Any, Literal, Self

from fsmkv.entities import events, limits
from fsmkv.layout.layout import MAX_AXIS, Layout
from fsmkv.layout.numbers import whole
from fsmkv.runtime.api import arguments, options, views
from fsmkv.runtime.api.cache import Cache
from fsmkv.runtime.api.operation import Operation
from fsmkv.runtime.api.transfers import Addresses, Transfers
from fsmkv.runtime.control import door
from fsmkv.runtime.live import LiveService
from fsmkv.trace.recording.recorder import MAX_TRACE_BYTES, checked_options
from fsmkv.transports.memory import allocate_on


class Engine(Transfers):
    """Sends and receives KV caches. It is thread-safe, and no call waits for a peer unless asked to.

    Times are seconds. A caller's own mistake raises `Error` before anything starts; all else is an outcome.
    Blocks given to an operation are the engine's until its outcome, and no peer ever writes them.

    It listens on `listen`, and tells peers `advertise` if that is given. Without a `secret` it serves only
    its own user, on loopback; `secret=False` trusts everyone. `lease` is how long a written offer waits for a
    reader, and `timeout` is a pull's default. `record` is the path of a trace of at most `record_limit`
    bytes. `transport` is `auto`, `shm`, `tcp`, `ucx`, `nixl`, `nixl-direct` or `mpi`, and `max_links` bounds
    the number of peers. What crosses a network is checked; `checksum=False` on both ends exempts the payload.
    """

    def __init__(
        self,
        *,
        listen: str = "127.0.0.1:0",
        advertise: str | None = None,
        transport: str = "auto",
        lease: float = 30.0,
        timeout: float = 60.0,
        secret: str | bytes | Literal[False] | None = None,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
        max_links: int = limits.MAX_LINKS,
        checksum: bool = True,
    ) -> None:
        transports, settings = options.transports(transport), options.settings(lease, timeout, max_links)
        key, advertised = options.secret(secret), options.advertised(advertise)
        trace, checksum = checked_options(record, record_limit), arguments.flag("checksum", checksum)
        listener = door.listen(listen, has_chosen_a_secret=secret is not None, advertises=bool(advertised))
        address = options.own_address(listener, advertised)
        self._service = LiveService(
            settings, listener, address, transports, key, trace, checksum=checksum, trusts_all=secret is False
        )

    @property
    def address(self) -> str:
        """The `"host:port"` by which peers reach this engine."""
        return self._service.address

    def allocate(self, layout: Layout, blocks: int, *, order: str = "HND", device: str = "cpu") -> Cache:
        """A zeroed cache, on `"cpu"` or on a GPU such as `"cuda:0"`. Local peers can read it in place.

        The memory is the engine's until the cache or the engine is closed, and then lasts as long as any view
        of it. `order` is that of head, token (N) and dim within a block: `"HND"` or `"NHD"`.
        """
        self._service.require_open()
        options.require_layout(layout)
        count, axes = whole("blocks", blocks, 1, MAX_AXIS), options.order(order)
        if (gpu := options.device(device)) is None:
            return Cache(self._service, layout, self._service.allocate(layout, count, axes))
        return Cache(self._service, layout, allocate_on(gpu, layout, count, axes))

    def register(self, layout: Layout, layers: Iterable[Any]) -> Cache:
        """A cache on the caller's memory: a `[block, kv, head, token, dim]` view a layer, of any strides.

        Nothing is copied. The memory stays the caller's, and the engine keeps a reference to it until the
        cache or the engine is closed. If a tensor is moved or resized meanwhile, calls on the cache raise.
        """
        self._service.require_open()
        options.require_layout(layout)
        return Cache(self._service, layout, *views.as_memory(layout, layers))

    def link(self, addresses: Addresses, *, timeout: float = 3.0) -> Operation:
        """Link to peers ahead of any transfer, trying until the timeout. The outcome has `.peers`."""
        listed, timeout = (
            arguments.address_list("addresses", addresses),
            arguments.deadline("timeout", timeout),
        )
        slot = self._slot("link")
        return self._start(slot, events.LinkCalled(slot.number, slot.key, listed, timeout))

    def unlink(self, addresses: Addresses, *, force: bool = False, timeout: float | None = None) -> Operation:
        """End links once their transfers have ended, or at the timeout (by default, the engine's).

        With `force` they end now, and their transfers with `PEER_LOST`.
        """
        listed, force = arguments.address_list("addresses", addresses), arguments.flag("force", force)
        timeout = arguments.optional_deadline("timeout", timeout) or self._service.settings.timeout
        slot = self._slot("unlink")
        return self._start(slot, events.UnlinkCalled(slot.number, slot.key, listed, force, timeout))

    def stats(self) -> dict[str, Any]:
        """Plain data: what is open, the live links, and counts, bytes and timings in all and by link."""
        return self._service.statistics()

    def close(self, timeout: float | None = 0) -> None:
        """Refuse new work, give the old `timeout` to finish, and cancel the rest. `poll` still works.

        Blocks in use are the engine's until it returns, and the caller's from then on.
        """
        self._service.close(arguments.wait("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fsmkv.Engine at {self._service.address}>"
