"""The public face of one rank. Each call checks its arguments, and becomes one event."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from fsmkv.entities import events, limits
from fsmkv.entities.outcome import Kind, Outcome
from fsmkv.layout.extent import Extent
from fsmkv.layout.layout import MAX_AXIS, Layout
from fsmkv.layout.numbers import whole
from fsmkv.runtime import arguments, door, options, views
from fsmkv.runtime.arguments import CacheArgument
from fsmkv.runtime.cache import Cache, cache_argument
from fsmkv.runtime.inbox import Slot
from fsmkv.runtime.live import LiveService
from fsmkv.runtime.operation import Blocks, Operation, PerCache
from fsmkv.runtime.service import Service
from fsmkv.trace.recorder import MAX_TRACE_BYTES, checked_options
from fsmkv.transports.memory import Memory

Caches = Cache | Sequence[Cache]
Addresses = str | Iterable[str]


class Engine:
    """Sends and receives KV caches. It is thread-safe, and no call waits for a peer unless asked to.

    Times are seconds. A caller's own mistake raises `Error` before anything starts; all else is an outcome.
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
    ) -> None:
        transports, settings = options.transports(transport), options.settings(lease, timeout, max_links)
        key, advertised = options.secret(secret), options.advertised(advertise)
        trace = checked_options(record, record_limit)
        listener = door.listen(listen, has_chosen_a_secret=secret is not None, advertises=bool(advertised))
        address = options.own_address(listener, advertised)
        self._service: Service = LiveService(settings, listener, address, transports, key, trace)

    @property
    def address(self) -> str:
        """The `"host:port"` by which peers reach this engine."""
        return self._service.address

    def allocate(self, layout: Layout, blocks: int, *, order: str = "HND", device: str = "cpu") -> Cache:
        """A zeroed cache. Unless the transport is `tcp` it lies in shared memory, for local peers to map."""
        self._service.require_open()
        options.require_layout(layout)
        options.require_host_device(device)
        count = whole("blocks", blocks, 1, MAX_AXIS)
        return Cache(self._service, layout, self._service.allocate(layout, count, options.order(order)))

    def register(self, layout: Layout, layers: Iterable[Any]) -> Cache:
        """A cache on the caller's memory: a `[block, kv, head, token, dim]` view a layer, of any strides."""
        self._service.require_open()
        options.require_layout(layout)
        return Cache(self._service, layout, Memory(views.as_views(layout, layers)))

    def offer(
        self,
        key: str,
        cache: Caches,
        blocks: Blocks,
        *,
        start: PerCache = 0,
        end: PerCache | None = None,
        aux: bytes = b"",
        ready: bool = True,
        after: object = None,
        keep: bool = False,
        timeout: float | None = None,
    ) -> Operation:
        """Hold blocks for whoever pulls `key`. Leave what is declared written alone until the outcome.

        Waiting readers renew the lease, but never the `timeout` (by default, ten leases). With `keep` it
        serves any number of readers until cancelled.
        """
        return self._send(None, key, cache, blocks, start, end, aux, ready, after, keep, timeout)

    def push(
        self,
        destination: Addresses,
        key: str,
        cache: Caches,
        blocks: Blocks,
        *,
        start: PerCache = 0,
        end: PerCache | None = None,
        aux: bytes = b"",
        ready: bool = True,
        after: object = None,
        keep: bool = False,
        timeout: float | None = None,
    ) -> Operation:
        """As `offer`, and tell the destination, which calls `expect` before or after."""
        address = arguments.one_address("destination", destination)
        return self._send(address, key, cache, blocks, start, end, aux, ready, after, keep, timeout)

    def pull(
        self,
        source: Addresses,
        key: str,
        cache: Caches,
        blocks: Blocks,
        *,
        start: PerCache = 0,
        end: PerCache | None = None,
        ready: bool = True,
        after: object = None,
        timeout: float | None = None,
    ) -> Operation:
        """Fill blocks with what `source` offers as `key`. Only an OK outcome says that they are right.

        It links if need be, and may come before the offer. With `ready=False` it only holds the lease, and
        its timeout starts at `.ready()`.
        """
        address = arguments.one_address("source", source)
        return self._receive(address, key, cache, blocks, start, end, ready, after, timeout)

    def expect(
        self,
        key: str,
        cache: Caches,
        blocks: Blocks,
        *,
        start: PerCache = 0,
        end: PerCache | None = None,
        ready: bool = True,
        after: object = None,
        timeout: float | None = None,
    ) -> Operation:
        """As `pull`, from whoever pushes `key`."""
        return self._receive(None, key, cache, blocks, start, end, ready, after, timeout)

    def decline(self, source: Addresses, key: str) -> None:
        """Tell the source that this engine will not pull `key`, so that it frees the blocks at once."""
        key = arguments.key(key)
        for address in arguments.address_list("source", source):
            self._service.submit(events.DeclineCalled(address, key))

    def refuse(self, key: str) -> None:
        """Tell whoever pulls `key`, now or within a lease, that this engine will not offer it."""
        self._service.submit(events.RefuseCalled(arguments.key(key)))

    def copy(
        self,
        key: str,
        cache: Caches,
        blocks: Blocks,
        to_cache: Caches,
        to_blocks: Blocks,
        *,
        start: PerCache = 0,
        end: PerCache | None = None,
        after: object = None,
    ) -> Operation:
        """Copy between two caches of this engine, or within one. Source blocks may repeat."""
        arguments.no_event(after)
        origin = cache_argument(self._service, "cache", cache, to_write=False)
        goal = cache_argument(self._service, "to_cache", to_cache, to_write=True)
        sources = origin.extents(blocks, start, end, final=True, distinct=False)
        targets = goal.extents(to_blocks, start, end, final=True, name="to_blocks")
        arguments.require_covered(sources)
        arguments.require_apart(sources, targets)
        slot = self._slot("copy", arguments.key(key), sources + targets)
        return self._start(slot, events.CopyCalled(slot.number, slot.key, sources, targets))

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

    def poll(
        self, timeout: float | None = 0, *, at_least: int = 1, at_most: int | None = None
    ) -> list[Outcome]:
        """Collect the new outcomes, waiting up to `timeout` for there to be `at_least`."""
        wanted = whole("at_least", at_least, 0, MAX_AXIS)
        if at_most is not None:
            at_most = whole("at_most", at_most, 0, MAX_AXIS)
            wanted = min(wanted, at_most)
        return self._service.poll(arguments.wait("timeout", timeout), wanted, at_most)

    def fileno(self) -> int:
        """A descriptor that is readable just while `poll` has outcomes to give."""
        return self._service.inbox.fileno()

    def stats(self) -> dict[str, Any]:
        """Plain data: what is open, the live links, and counts, bytes and timings in all and by link."""
        return self._service.statistics()

    def close(self, timeout: float | None = 0) -> None:
        """Refuse new work, give the old `timeout` to finish, and cancel the rest. `poll` still works."""
        self._service.close(arguments.wait("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<fsmkv.Engine at {self._service.address}>"

    def _send(
        self,
        destination: str | None,
        key: str,
        cache: Caches,
        blocks: Blocks,
        start: PerCache,
        end: PerCache | None,
        aux: bytes,
        ready: bool,
        after: object,
        keep: bool,
        timeout: float | None,
    ) -> Operation:
        arguments.no_event(after)
        caches = cache_argument(self._service, "cache", cache, to_write=False)
        extents = caches.extents(blocks, start, end, final=arguments.flag("ready", ready))
        if ready:
            arguments.require_covered(extents)
        slot = self._slot("offer" if destination is None else "push", arguments.key(key), extents)
        keep, timeout = arguments.flag("keep", keep), arguments.optional_deadline("timeout", timeout)
        call = events.OfferCalled(
            slot.number, slot.key, extents, arguments.aux(aux), keep, timeout, destination
        )
        return self._start(slot, call, None if ready else caches)

    def _receive(
        self,
        source: str | None,
        key: str,
        cache: Caches,
        blocks: Blocks,
        start: PerCache,
        end: PerCache | None,
        ready: bool,
        after: object,
        timeout: float | None,
    ) -> Operation:
        arguments.no_event(after)
        caches = cache_argument(self._service, "cache", cache, to_write=True)
        extents = caches.extents(blocks, start, end, final=arguments.flag("ready", ready))
        slot = self._slot("expect" if source is None else "pull", arguments.key(key), extents)
        timeout = arguments.optional_deadline("timeout", timeout)
        call = events.PullCalled(slot.number, slot.key, extents, source, timeout)
        return self._start(slot, call, None if ready else caches)

    def _slot(self, kind: Kind, key: str | None = None, extents: Sequence[Extent] = ()) -> Slot:
        number = self._service.new_number()
        caches = tuple(extent.cache.id for extent in extents)
        return Slot(number, kind, f"{kind}-{number}" if key is None else key, caches)

    def _start(self, slot: Slot, call: events.Event, unready: CacheArgument | None = None) -> Operation:
        self._service.start(slot, call)
        return Operation(self._service, slot, unready)
