"""The caller's handle on something that an engine is doing."""

import asyncio
import contextlib
from collections.abc import Generator, Sequence
from typing import Any

import attrs

from fsmkv.entities.events import CancelCalled, ReadyCalled
from fsmkv.entities.outcome import Outcome
from fsmkv.errors import Error
from fsmkv.runtime import arguments
from fsmkv.runtime.cache import CacheArgument
from fsmkv.runtime.completions import Completion
from fsmkv.runtime.holds import Reach
from fsmkv.runtime.service import Service

Blocks = Sequence[int] | Sequence[Sequence[int]] | Any  # arrays and tensors of integers too
PerCache = int | Sequence[int]


@attrs.define
class Unready:
    """What `ready()` needs to know of the calls before it."""

    caches: CacheArgument
    reaches: Sequence[Reach]


class Operation:
    """Made by each call that has an outcome. It ends exactly once, and can be awaited.

    Its blocks are the engine's until the outcome. Dropping the handle does not cancel it, and `poll` still
    gives its outcome.
    """

    __slots__ = ("__weakref__", "_service", "_slot", "_unready")

    def __init__(self, service: Service, slot: Completion, unready: Unready | None) -> None:
        self._service = service
        self._slot = slot
        self._unready = unready

    @property
    def key(self) -> str:
        """The caller's key; for `link` and `unlink`, one that the engine made up."""
        return self._slot.key

    @property
    def state(self) -> str:
        """The name of its machine's state, for display."""
        record = self._service.look(lambda core: core.record_of(self._slot.number))
        return "ENDED" if record is None or self._slot.outcome else record.state.name

    @property
    def outcome(self) -> Outcome | None:
        """None until the end, and the blocks are the engine's until then. Reading it does not collect it."""
        return self._slot.outcome

    @property
    def _layer_counts(self) -> list[int]:
        """Of each cache that `ready` speaks of, for a relay to hold against its signals."""
        return (
            [len(cache.layout.own_layers) for cache in self._unready.caches.geometries]
            if self._unready
            else []
        )

    def cancel(self) -> None:
        """Ask for an early end. The blocks are still the engine's until the outcome, which may be OK."""
        self._service.feed(CancelCalled(self._slot.number))

    def ready(
        self,
        *,
        blocks: Blocks = (),
        start: PerCache | None = None,
        layers: PerCache | None = None,
        end: PerCache | None = None,
        last: bool = False,
        aux: bytes | None = None,
        after: object = None,
    ) -> None:
        """Declare more of an operation that was made with `ready=False`.

        `blocks` appends. The first `layers` layers (by default, all) are written, or on the receiving side
        may be written, up to token `end` (by default, as far as is known). A call with neither is the last,
        as is one with `last=True`, whose `end` is then the operation's. With `after`, a GPU event, the
        declaration holds once that has passed; later ones wait behind it.

        What is declared is the engine's until the outcome. The rest of the blocks is the caller's to write.
        """
        if self.state == "ENDED":
            return
        if self._unready is None:
            raise Error(
                f"ready() is for a transfer made with ready=False, which this {self._slot.kind} is not"
            )
        if aux is not None and self._slot.kind in ("pull", "expect"):
            raise Error("aux is the sender's to give")
        try:
            for owners in self._unready.caches.owners:
                owners.require_unmoved("cache")
        except Error:
            self.cancel()  # it could still succeed on what was declared before
            raise
        fence = self._service.new_fence(after)
        final = arguments.flag("last", last) or (layers is None and end is None)
        progress = self._unready.caches.progress(blocks, start, layers, end)
        aux = None if aux is None else arguments.aux(aux)
        if self._declare(self._unready, ReadyCalled(self._slot.number, progress, final, aux, fence.number)):
            self._service.watch(fence)

    def _declare(self, unready: Unready, call: ReadyCalled) -> bool:
        """Hold what the call adds before the core can act on it, and let go if the core refuses."""
        slot, inbox, before = self._slot, self._service.inbox, unready.reaches
        if before[0].extent.final:
            return self._service.feed(call)
        after = [reach.after(part, call.final) for reach, part in zip(before, call.progress, strict=True)]
        if all(map(Reach.extends, after, before)):
            changes = zip(after, before, strict=True)
            old, new = [], [hold for now, then in changes for hold in now.holds(slot.owner, then.end)]
        else:
            old, new = list(slot.holds), [hold for reach in after for hold in reach.holds(slot.owner)]
        inbox.exchange(slot, old, new)
        try:
            is_running = self._service.feed(call)
        except Error:
            inbox.exchange(slot, new, old, check=False)
            raise
        unready.reaches = after
        return is_running

    def wait(self, timeout: float | None = None) -> Outcome | None:
        """The outcome, which `poll` will then not repeat; or None if it does not come in time.

        The blocks are the engine's until the outcome, so after a None they still are.
        """
        return self._service.wait(self._slot, arguments.wait("timeout", timeout))

    def __await__(self) -> Generator[Any, None, Outcome]:
        """As `wait`. Cancelling the task that awaits does not cancel the operation, or lose its outcome."""
        return self._wait_in_loop().__await__()

    async def _wait_in_loop(self) -> Outcome:
        inbox, loop, arrival = self._service.inbox, asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(arrival.set)

        inbox.claim(self._slot, wake)
        try:
            while not (outcome := self._slot.outcome):
                await arrival.wait()
        except BaseException:
            inbox.release(self._slot, wake, collect=False)
            raise
        inbox.release(self._slot, wake, collect=True)
        return outcome

    def __repr__(self) -> str:
        outcome = self._slot.outcome
        return (
            f"<fsmkv.Operation {self._slot.kind} {self.key!r}: {outcome.status.name if outcome else 'open'}>"
        )
