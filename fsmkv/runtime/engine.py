"""The public calls: `Engine` for one rank, and `Transceiver` for a server's ranks acting as one.

Each call checks its arguments, and becomes one event for the service.
"""

import hashlib
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from fsmkv import transports
from fsmkv.entities import events, limits
from fsmkv.entities.outcome import Outcome
from fsmkv.errors import Error, shown
from fsmkv.handlers.routes import without_incarnation
from fsmkv.layout.layout import MAX_AXIS, Layout
from fsmkv.layout.numbers import as_list, is_listing, whole
from fsmkv.runtime import arguments, negotiation
from fsmkv.runtime.cache import Cache, as_memory, cache_argument
from fsmkv.runtime.completions import Completion
from fsmkv.runtime.driver import Driver, Options
from fsmkv.runtime.listing import CacheArgument, narrowed, require_apart
from fsmkv.runtime.operation import Blocks, Operation, PerCache
from fsmkv.runtime.service import NO_FENCE, Fence, Service
from fsmkv.trace.record import MAX_TRACE_BYTES, checked_options
from fsmkv.transports.memory import allocate_on, checked_order

Caches = Cache | Sequence[Cache] | Mapping[str, Cache]
Addresses = str | Iterable[str]
Secret = str | bytes | Sequence[str | bytes] | Literal[False] | None

_GROUP_NAME_DIGITS = 16


class Transfers:
    """The calls that `Engine` and `Transceiver` share."""

    _service: Service
    _group = ""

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
        receivers: int = 1,
        lease: float | None = None,
        timeout: float | None = None,
    ) -> Operation:
        """Hold blocks for whoever pulls `key`.

        What is declared written is the engine's until the outcome: the caller may read it, and must not write
        it. It is held until so many `receivers`, each a whole server, have had their turns; or with `keep`,
        for any number until cancelled. `lease` replaces the engine's. Waiting readers renew the lease, but
        never the `timeout` (by default, ten leases).
        """
        terms = arguments.terms(keep, receivers, lease, timeout)
        return self._send((), key, cache, blocks, start, end, aux, ready, after, terms)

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
        receivers: int = 1,
        lease: float | None = None,
        timeout: float | None = None,
    ) -> Operation:
        """As `offer`, and tell `destination`: all ranks of all receivers, which `expect` before or after.

        What is declared written is the engine's until the outcome.
        """
        listed = arguments.some_addresses("destination", destination)
        terms = arguments.terms(keep, receivers, lease, timeout)
        return self._send(listed, key, cache, blocks, start, end, aux, ready, after, terms)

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
        wait: bool = True,
        timeout: float | None = None,
    ) -> Operation:
        """Fill blocks with what `source` offers as `key`. Only an OK outcome says that they are right.

        `source` lists all of the sender's ranks, in any order, and each is released, read or not. It links if
        need be. It may come before the offer, unless `wait=False`, which then ends it `NOT_FOUND`. With
        `ready=False` it only holds the lease, and its timeout starts at `.ready()`.

        The range is the engine's until the outcome, and holds anything after a failure.
        """
        listed = arguments.some_addresses("source", source)
        return self._receive(listed, key, cache, blocks, start, end, ready, after, wait, timeout)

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
        """As `pull`, from the server that pushes `key`, all of whose ranks must do so.

        The range is the engine's until the outcome, and holds anything after a failure.
        """
        return self._receive((), key, cache, blocks, start, end, ready, after, True, timeout)

    def decline(self, source: Addresses, key: str) -> None:
        """Tell the source that this engine will not pull `key`, so that it frees the blocks at once.

        If other ranks of a `Transceiver` have that request open, it ends `DECLINED` for all.
        """
        key = arguments.key(key)
        calls = [
            events.DeclineCalled(each, key, self._group) for each in arguments.address_list("source", source)
        ]
        self._service.submit(*calls, *self._backing_out("pull", key))

    def refuse(self, key: str) -> None:
        """Tell whoever pulls `key`, now or within a lease, that this engine will not offer it.

        If other ranks of a `Transceiver` have that request open, it ends `DECLINED` for all.
        """
        key = arguments.key(key)
        self._service.submit(events.RefuseCalled(key), *self._backing_out("offer", key))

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
        """Copy between two caches of this engine, or within one. Source blocks may repeat.

        Both ranges are the engine's until the outcome, though the caller may read the source.
        """
        fence = NO_FENCE if after is None else self._service.new_fence(after)
        origin = cache_argument(self._service, "cache", cache, writes=False)
        goal = cache_argument(self._service, "to_cache", to_cache, writes=True)
        sources = origin.extents(blocks, start, end, final=True, distinct=False)
        start, end = narrowed(start, to_cache), narrowed(end, to_cache)
        targets = goal.extents(to_blocks, start, end, final=True, name="to_blocks")
        require_apart(sources, targets)
        number, key = self._service.new_number(), arguments.key(key)
        reaches = origin.reaches(sources) + goal.reaches(targets)
        call = events.CopyCalled(number, key, sources, targets, fence.number, self._group)
        return self._start(Completion(number, "copy", key, self._group, reaches), call, fence)

    def poll(
        self, timeout: float | None = 0, *, at_least: int = 1, at_most: int | None = None
    ) -> list[Outcome]:
        """Collect the new outcomes, waiting up to `timeout` for there to be `at_least`.

        An operation's blocks are the engine's until its outcome, so those of these are free to reuse.
        """
        wanted = whole("at_least", at_least, 0, MAX_AXIS)
        most = MAX_AXIS if at_most is None else whole("at_most", at_most, 0, MAX_AXIS)
        return self._service.poll(
            self._group, arguments.wait("timeout", timeout), min(wanted, most), most
        ).result

    def fileno(self) -> int:
        """A descriptor that is readable just while `poll` has outcomes to give. Do not read or close it."""
        return self._service.fileno(self._group)

    def _send(
        self,
        destinations: tuple[str, ...],
        key: str,
        cache: Caches,
        blocks: Blocks,
        start: PerCache,
        end: PerCache | None,
        aux: bytes,
        ready: bool,
        after: object,
        terms: arguments.Terms,
    ) -> Operation:
        fence = NO_FENCE if after is None else self._service.new_fence(after)
        caches = cache_argument(self._service, "cache", cache, writes=False)
        extents = caches.extents(blocks, start, end, ready is True or arguments.flag("ready", ready))
        number, key = self._service.new_number(), arguments.key(key)
        aux, (keep, receivers, lease, timeout) = arguments.aux(aux), terms
        call = events.OfferCalled(
            number,
            key,
            extents,
            aux,
            keep,
            timeout,
            destinations,
            fence.number,
            self._group,
            receivers,
            lease,
        )
        completion = Completion(number, call.kind, key, self._group, caches.reaches(extents))
        return self._start(completion, call, fence, None if ready else caches)

    def _receive(
        self,
        sources: tuple[str, ...],
        key: str,
        cache: Caches,
        blocks: Blocks,
        start: PerCache,
        end: PerCache | None,
        ready: bool,
        after: object,
        wait: bool,
        timeout: float | None,
    ) -> Operation:
        fence = NO_FENCE if after is None else self._service.new_fence(after)
        caches = cache_argument(self._service, "cache", cache, writes=True)
        extents = caches.extents(blocks, start, end, ready is True or arguments.flag("ready", ready))
        number, key = self._service.new_number(), arguments.key(key)
        timeout = None if timeout is None else arguments.deadline("timeout", timeout)
        wait = wait is True or arguments.flag("wait", wait)
        call = events.PullCalled(number, key, extents, sources, timeout, fence.number, self._group, wait)
        completion = Completion(
            number, "pull" if sources else "expect", key, self._group, caches.reaches(extents)
        )
        return self._start(completion, call, fence, None if ready else caches)

    def _start(
        self,
        completion: Completion,
        call: events.Event,
        fence: Fence = NO_FENCE,
        unready: CacheArgument | None = None,
    ) -> Operation:
        self._service.start(completion, call, fence)
        return Operation(self, self._service, completion, unready)

    def _backing_out(self, kind: Literal["offer", "pull"], key: str) -> list[events.Event]:
        return [events.BackedOut(self._group, kind, key)] if self._group else []


class Engine(Transfers):
    """Sends and receives KV caches. It is thread-safe, and no call waits for a peer unless asked to.

    Times are seconds. A caller's own mistake raises `Error` before anything starts; all else is an outcome.
    Blocks given to an operation are the engine's until its outcome, and no peer ever writes them.

    It listens on `listen`, and tells peers `advertise` if that is given. Without a `secret` it serves only
    its own user, on loopback; `secret=False` trusts everyone, and of a list a peer needs any one.

    `lease` is how long a written offer waits for a reader, and `timeout` is a pull's default. `record` is the
    path of a trace of at most `record_limit` bytes. `transport` is `auto`, `shm`, `tcp`, `ucx`, `nixl`,
    `nixl-direct`, `mpi` or your own subclass of `fsmkv.transports.Transport`, and `max_links` bounds the
    number of peers. What crosses a network is checked; `checksum=False` on both ends exempts the payload.
    """

    _clock = staticmethod(time.monotonic)

    def __init__(
        self,
        *,
        listen: str = "127.0.0.1:0",
        advertise: str | None = None,
        transport: str | type[transports.Transport] = "auto",
        lease: float = 30.0,
        timeout: float = 60.0,
        secret: Secret = None,
        record: str | os.PathLike[str] | None = None,
        record_limit: int = MAX_TRACE_BYTES,
        max_links: int = limits.MAX_LINKS,
        checksum: bool = True,
    ) -> None:
        factories, settings = transports.resolve(transport), arguments.settings(lease, timeout, max_links)
        secrets, advertised = arguments.secrets(secret), arguments.advertised(advertise)
        trace, checksum = checked_options(record, record_limit), arguments.flag("checksum", checksum)
        listener = negotiation.listen(
            listen, has_chosen_a_secret=secret is not None, advertises=bool(advertised)
        )
        address = arguments.own_address(listener, advertised)
        options = Options(settings, address, factories, secrets, secret is False, checksum, trace)
        self._service = Driver(self, options, listener, self._clock)

    @property
    def address(self) -> str:
        """The `"host:port"` by which peers reach this engine."""
        return self._service.address

    @property
    def identity(self) -> str:
        """The address, and this run of the engine. It is taken wherever an address is.

        An operation that finds another engine at that address ends `PEER_LOST` at once.
        """
        return f"{self._service.address}/{self._service.incarnation}"

    def allocate(self, layout: Layout, blocks: int, *, order: str = "HND", device: str = "cpu") -> Cache:
        """A zeroed cache, on `"cpu"` or on a GPU such as `"cuda:0"`. Local peers can read it in place.

        The memory is the engine's until the cache or the engine is closed, and then lasts as long as any view
        of it. `order` is that of head, token (N) and dim within a block: `"HND"` or `"NHD"`.
        """
        self._service.require_open()
        arguments.require_layout(layout)
        count, axes = whole("blocks", blocks, 1, MAX_AXIS), checked_order(order)
        if (gpu := arguments.device(device)) is None:
            return Cache(self, self._service, layout, self._service.allocate(layout, count, axes))
        return Cache(self, self._service, layout, allocate_on(gpu, layout, count, axes))

    def register(self, layout: Layout, layers: Iterable[Any]) -> Cache:
        """A cache on the caller's memory: a `[block, kv, head, token, dim]` view a layer, of any strides.

        For state, the axes are `[slot, head, *shape]`. Nothing is copied. The memory stays the caller's, and
        the engine keeps a reference to it until the cache or the engine is closed. If a tensor is moved or
        resized meanwhile, calls on the cache raise.
        """
        self._service.require_open()
        arguments.require_layout(layout)
        return Cache(self, self._service, layout, *as_memory(layout, layers))

    def link(self, addresses: Addresses, *, timeout: float = 3.0) -> Operation:
        """Link to peers ahead of any transfer, trying until the timeout. The outcome has `.peers`."""
        listed, number = arguments.address_list("addresses", addresses), self._service.new_number()
        call = events.LinkCalled(number, f"link-{number}", listed, arguments.deadline("timeout", timeout))
        return self._start(Completion(number, "link", call.key, ""), call)

    def unlink(self, addresses: Addresses, *, force: bool = False, timeout: float | None = None) -> Operation:
        """End links once their transfers have ended, or at the timeout (by default, the engine's).

        With `force` they end now, and their transfers with `PEER_LOST`.
        """
        listed, force = arguments.address_list("addresses", addresses), arguments.flag("force", force)
        timeout = arguments.optional_deadline("timeout", timeout) or self._service.settings.timeout
        number = self._service.new_number()
        call = events.UnlinkCalled(number, f"unlink-{number}", listed, force, timeout)
        return self._start(Completion(number, "unlink", call.key, ""), call)

    def stats(self) -> dict[str, Any]:
        """Plain data: health, what is open, the links, and counts, bytes and timings in all and by link."""
        return self._service.look(self._service.statistics)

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


class Transceiver(Transfers):
    """An engine's transfer calls and `poll`, with one outcome for all of `ranks`.

    `ranks` lists the engines' addresses or identities, alike on every rank. No call is a collective. An
    outcome comes once every rank has drained, is OK only if all were, and has the same status and the same
    place in every rank's `poll`, even on one that never made the call. It lasts as long as its engine.

    Blocks given to a call are the engine's until that shared outcome.
    """

    def __init__(self, engine: Engine, ranks: Iterable[str]) -> None:
        if not isinstance(engine, Engine):
            raise Error(f"engine must be an Engine, not {type(engine).__name__}")
        self._ranks = _checked_ranks(ranks, engine)
        addresses = list(map(without_incarnation, self._ranks))
        self._rank = addresses.index(engine.address)
        self._engine, self._service = engine, engine._service
        self._group = hashlib.sha256(" ".join(addresses).encode()).hexdigest()[:_GROUP_NAME_DIGITS]
        self._service.join_group(events.GroupCalled(self._group, self.rank, self._ranks))

    @property
    def ranks(self) -> tuple[str, ...]:
        """What the other server lists as its `source` or `destination`."""
        return self._ranks

    @property
    def rank(self) -> int:
        """This engine's place in `ranks`. Rank 0 counts the votes."""
        return self._rank

    def __repr__(self) -> str:
        return f"<fsmkv.Transceiver, rank {self.rank} of {len(self._ranks)}>"


def _checked_ranks(ranks: Iterable[str], engine: Engine) -> tuple[str, ...]:
    if not is_listing(ranks) or isinstance(ranks, set | frozenset):
        raise Error(f"ranks must be a list of addresses, in the same order everywhere; not {shown(ranks)}")
    listed = as_list("ranks", ranks, limits.MAX_GROUP_RANKS, "addresses")
    checked = arguments.some_addresses("ranks", listed)
    address, count = Counter(map(without_incarnation, listed)).most_common(1)[0]
    if count > 1:
        raise Error(f"ranks lists {address} twice")
    if engine.address not in checked and engine.identity not in checked:
        raise Error(f"ranks must list this engine's own address, {engine.address}, or its identity")
    return checked
