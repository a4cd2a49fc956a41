"""The caller's handle on something that an engine is doing."""

import asyncio
import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any, cast

from fsmkv.entities.events import CancelCalled, ReadyCalled, WithdrawCalled
from fsmkv.entities.outcome import Offered, Outcome
from fsmkv.errors import Error
from fsmkv.runtime import arguments
from fsmkv.runtime.completions import Completion
from fsmkv.runtime.listing import CacheArgument
from fsmkv.runtime.service import NO_FENCE, Handover, Service

Blocks = (
    Sequence[int] | Sequence[Sequence[int]] | Mapping[str, Sequence[int]] | Any
)  # arrays and tensors of integers too
PerCache = int | Sequence[int] | Mapping[str, int]


class Operation:
    """Made by each call that has an outcome. It ends exactly once, and can be awaited.

    Its blocks are the engine's until the outcome. Dropping the handle does not cancel it, and `poll` still
    gives its outcome.
    """

    __slots__ = ("__weakref__", "_completion", "_maker", "_service", "_unready")

    def __init__(
        self, maker: object, service: Service, completion: Completion, unready: CacheArgument | None
    ) -> None:
        self._maker = maker  # which keeps the engine from closing itself
        self._service = service
        self._completion = completion
        self._unready = unready  # the caches of a transfer that was made with `ready=False`

    @property
    def key(self) -> str:
        """The caller's key; for `link` and `unlink`, one that the engine made up."""
        return self._completion.key

    @property
    def state(self) -> str:
        """The name of its machine's state, for display."""
        return self._service.look(self._service.state_of, self._completion)

    @property
    def outcome(self) -> Outcome | None:
        """None until the end, and the blocks are the engine's until then. Reading it does not collect it."""
        cell = self._completion.cell
        if cell.outcome is None:
            self._service.catch_up()
        return cast(Outcome | None, cell.outcome)

    @property
    def offered(self) -> Offered | None:
        """None until a pull is matched, even with `ready=False`; then the offer's `start`, `end`, `aux`."""
        self._service.catch_up()
        return self._service.look(self._service.offered_to, self._completion)

    @property
    def nbytes(self) -> int:
        """The bytes moved so far. An offer counts a reader's once that reader has finished."""
        self._service.catch_up()
        return self._service.look(self._service.bytes_moved_by, self._completion)

    @property
    def _layer_counts(self) -> list[int]:
        """Of each cache that `ready` speaks of, for a relay to hold against its signals."""
        return [len(cache.layout.own_layers) for cache in self._unready.geometries] if self._unready else []

    def cancel(self) -> None:
        """Ask for an early end. The blocks are still the engine's until the outcome, which may be OK."""
        if self._completion.cell.outcome is None:
            self._service.tell(CancelCalled(self._completion.number))

    def withdraw(self) -> None:
        """End a pull `CANCELLED`, and leave its offer open for another receiver, with a fresh lease.

        The blocks are still the engine's until the outcome, which may be OK if the copy had finished.
        """
        if self._completion.kind not in ("pull", "expect"):
            raise Error(
                f"withdraw() is for a pull or an expect; end this {self._completion.kind} with cancel()"
            )
        self._service.tell(WithdrawCalled(self._completion.number))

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
        if self._completion.cell.outcome:
            return
        if self._unready is None:
            raise Error(
                f"ready() is for a transfer made with ready=False, which this {self._completion.kind} is not"
            )
        if aux is not None and self._completion.kind in ("pull", "expect"):
            raise Error("aux is the sender's to give")
        try:
            for owners in self._unready.owners:
                owners.require_unmoved("cache")
        except Error:
            self.cancel()  # it could still succeed on what was declared before
            raise
        fence = NO_FENCE if after is None else self._service.new_fence(after)
        final = arguments.flag("last", last) or (layers is None and end is None)
        progress = self._unready.progress(blocks, start, layers, end)
        aux = None if aux is None else arguments.aux(aux)
        call = ReadyCalled(self._completion.number, progress, final, aux, fence.number)
        self._service.declare(self._completion, call, fence)

    def wait(self, timeout: float | None = None) -> Outcome | None:
        """The outcome, which `poll` will then not repeat; or None if it does not come in time.

        The blocks are the engine's until the outcome, so after a None they still are.
        """
        return self._service.wait(self._completion, arguments.wait("timeout", timeout)).result

    def __await__(self) -> Generator[Any, None, Outcome]:
        """As `wait`. Cancelling the task that awaits does not cancel the operation, or lose its outcome."""
        return self._wait_in_loop().__await__()

    async def _wait_in_loop(self) -> Any:
        self._service.require_own_process()
        queue, cell = self._service.completions.queues[self._completion.group], self._completion.cell
        loop, arrival = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(arrival.set)

        try:
            queue.claim(cell, wake)
            while cell.outcome is None:
                await arrival.wait()
            return Handover(queue.wait, cell, 0).result
        except BaseException:
            queue.unclaim(cell, wake)
            raise

    def __repr__(self) -> str:
        outcome = self._completion.cell.outcome
        state = outcome.status.name if outcome else "open"
        return f"<fsmkv.Operation {self._completion.kind} {self.key!r}: {state}>"
