"""The calls that `Engine` and `Transceiver` share. Each checks its arguments, and becomes one event."""

import operator
from collections.abc import Iterable, Sequence

from fsmkv.entities import events
from fsmkv.entities.outcome import Kind, Outcome
from fsmkv.layout.layout import MAX_AXIS
from fsmkv.layout.numbers import whole
from fsmkv.runtime.api import arguments
from fsmkv.runtime.api.blocks import require_apart, require_covered
from fsmkv.runtime.api.cache import Cache, cache_argument
from fsmkv.runtime.api.operation import Blocks, Operation, PerCache, Unready
from fsmkv.runtime.outcomes.holds import Reach
from fsmkv.runtime.outcomes.tray import Slot
from fsmkv.runtime.service import NO_GATE, Gate, Service

Caches = Cache | Sequence[Cache]
Addresses = str | Iterable[str]

_cache_id = operator.attrgetter("extent.cache.id")


class Transfers:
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
        timeout: float | None = None,
    ) -> Operation:
        """Hold blocks for whoever pulls `key`.

        What is declared written is the engine's until the outcome: the caller may read it, and must not write
        it. Waiting readers renew the lease, but never the `timeout` (by default, ten leases). With `keep` it
        serves any number of readers until cancelled.
        """
        return self._send((), key, cache, blocks, start, end, aux, ready, after, keep, timeout)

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
        """As `offer`, and tell `destination`: all of the receiver's ranks, which `expect` before or after.

        What is declared written is the engine's until the outcome.
        """
        listed = arguments.some_addresses("destination", destination)
        return self._send(listed, key, cache, blocks, start, end, aux, ready, after, keep, timeout)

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

        `source` lists all of the sender's ranks, in any order, and each is released, read or not. It links if
        need be, and may come before the offer. With `ready=False` it only holds the lease, and its timeout
        starts at `.ready()`.

        The range is the engine's until the outcome, and holds anything after a failure.
        """
        listed = arguments.some_addresses("source", source)
        return self._receive(listed, key, cache, blocks, start, end, ready, after, timeout)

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
        return self._receive((), key, cache, blocks, start, end, ready, after, timeout)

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
        """Copy between two caches of this engine, or within one. Source blocks may repeat.

        Both ranges are the engine's until the outcome, though the caller may read the source.
        """
        gate = self._service.new_gate(after)
        origin = cache_argument(self._service, "cache", cache, to_write=False)
        goal = cache_argument(self._service, "to_cache", to_cache, to_write=True)
        sources = origin.extents(blocks, start, end, final=True, distinct=False)
        targets = goal.extents(to_blocks, start, end, final=True, name="to_blocks")
        require_covered(sources)
        require_apart(sources, targets)
        reaches = origin.reaches(sources, writes=False) + goal.reaches(targets, writes=True)
        slot = self._slot("copy", arguments.key(key), reaches)
        call = events.CopyCalled(slot.number, slot.key, sources, targets, gate.number, self._group)
        return self._start(slot, call, gate)

    def poll(
        self, timeout: float | None = 0, *, at_least: int = 1, at_most: int | None = None
    ) -> list[Outcome]:
        """Collect the new outcomes, waiting up to `timeout` for there to be `at_least`.

        An operation's blocks are the engine's until its outcome, so those of these are free to reuse.
        """
        wanted = whole("at_least", at_least, 0, MAX_AXIS)
        if at_most is not None:
            at_most = whole("at_most", at_most, 0, MAX_AXIS)
            wanted = min(wanted, at_most)
        return self._service.poll(self._group, arguments.wait("timeout", timeout), wanted, at_most)

    def fileno(self) -> int:
        """A descriptor that is readable just while `poll` has outcomes to give. Do not read or close it."""
        return self._service.inbox.fileno(self._group)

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
        keep: bool,
        timeout: float | None,
    ) -> Operation:
        gate = self._service.new_gate(after)
        caches = cache_argument(self._service, "cache", cache, to_write=False)
        extents = caches.extents(blocks, start, end, final=arguments.flag("ready", ready))
        if ready:
            require_covered(extents)
        reaches = caches.reaches(extents, writes=False)
        slot = self._slot("push" if destinations else "offer", arguments.key(key), reaches)
        keep, timeout = arguments.flag("keep", keep), arguments.optional_deadline("timeout", timeout)
        aux = arguments.aux(aux)
        call = events.OfferCalled(
            slot.number, slot.key, extents, aux, keep, timeout, destinations, gate.number, self._group
        )
        return self._start(slot, call, gate, None if ready else Unready(caches, reaches))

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
        timeout: float | None,
    ) -> Operation:
        gate = self._service.new_gate(after)
        caches = cache_argument(self._service, "cache", cache, to_write=True)
        extents = caches.extents(blocks, start, end, final=arguments.flag("ready", ready))
        reaches = caches.reaches(extents, writes=True)
        slot = self._slot("pull" if sources else "expect", arguments.key(key), reaches)
        timeout = arguments.optional_deadline("timeout", timeout)
        call = events.PullCalled(slot.number, slot.key, extents, sources, timeout, gate.number, self._group)
        return self._start(slot, call, gate, None if ready else Unready(caches, reaches))

    def _slot(self, kind: Kind, key: str | None = None, reaches: Sequence[Reach] = ()) -> Slot:
        number = self._service.new_number()
        slot = Slot(
            number,
            kind,
            f"{kind}-{number}" if key is None else key,
            tuple(map(_cache_id, reaches)),
            self._group,
        )
        for reach in reaches:
            slot.holds += reach.holds(slot.owner)
        return slot

    def _start(
        self, slot: Slot, call: events.Event, gate: Gate = NO_GATE, unready: Unready | None = None
    ) -> Operation:
        self._service.start(slot, call)
        self._service.watch(gate)
        return Operation(self._service, slot, unready)
