"""The prefill side's scheduler: it admits requests, "computes" their caches and offers or pushes them."""

import functools
import time
from collections.abc import Iterator

import attrs

import fsmkv
from fsmkv.cli.run.messages import Sent, Serve
from fsmkv.cli.run.plan import Options
from fsmkv.cli.run.presets import blocks_for
from fsmkv.cli.run.rank.contents import Contents, Prompt
from fsmkv.cli.run.rank.ledger import Ledger
from fsmkv.cli.run.rank.pool import BlockPool, Claim
from fsmkv.cli.run.sides import Mover


@attrs.define(eq=False)
class _Job:
    order: Serve
    claim: Claim
    first_written_at: float = 0.0
    last_written_at: float = 0.0


@attrs.define(eq=False)
class _Computation:
    """A prefill in progress. Advancing `steps` does the work that is `due`, and gives the next one's time."""

    steps: Iterator[float]
    due: float


class Prefill:
    """Admitted requests compute side by side, as in one batch, each on its own simulated clock."""

    def __init__(self, mover: Mover, cache: fsmkv.Cache, options: Options, destinations: list[str]) -> None:
        self._mover = mover
        self._cache = cache
        self._options = options
        self._destinations = destinations
        self._contents = Contents(cache)
        self._contents.wipe()
        self.ledger = Ledger(mover)
        self.pool = BlockPool(cache.blocks, f"prefill {options.seed}")
        self._queue: dict[str, Serve] = {}
        self._admitted: dict[str, _Job] = {}
        self._computing: dict[str, _Computation] = {}

    def add(self, order: Serve) -> None:
        self._queue[order.key] = order

    def idle_seconds(self) -> float | None:
        due = min((computation.due for computation in self._computing.values()), default=None)
        return None if due is None else max(0.0, due - time.monotonic())

    def step(self) -> Iterator[Sent]:
        yield from filter(None, map(self._retire, self.ledger.collect()))
        self._admit()
        self._compute()

    def _retire(self, outcome: fsmkv.Outcome) -> Sent | None:
        status = outcome.status.name
        failure = None if outcome.ok else f"{status} on prefill: {outcome.reason}"
        if order := self._queue.pop(outcome.key, None):  # Another rank was ahead, and has failed it.
            return Sent(order.number, failure, 0.0, 0.0, status)
        if job := self._admitted.pop(outcome.key, None):
            self._computing.pop(outcome.key, None)  # A transfer can fail before its prefill ends.
            self.pool.release(job.claim)
            return Sent(job.order.number, failure, job.first_written_at, job.last_written_at, status)
        return None

    def _admit(self) -> None:
        # Both sides admit strictly in order of arrival, so their pools cannot wait on each other.
        while self._queue:
            order = next(iter(self._queue.values()))
            claim = self.pool.claim(blocks_for(order.request.tokens, self._cache.layout))
            if claim is None:
                return
            job = _Job(self._queue.pop(order.key), claim)
            steps = self._prefill(job)
            self._admitted[job.order.key] = job
            self._computing[job.order.key] = _Computation(steps, time.monotonic() + next(steps))

    def _compute(self) -> None:
        """Do one step at most, so that outcomes and new requests never wait long."""
        if self.idle_seconds() == 0:
            key, computation = min(self._computing.items(), key=lambda item: item[1].due)
            seconds = next(computation.steps, None)
            if seconds is None:
                del self._computing[key]
            else:
                computation.due += seconds

    def _prefill(self, job: _Job) -> Iterator[float]:
        """One request's prefill, which yields the seconds that a model would take before each write."""
        layout = self._cache.layout
        prompt = Prompt.of(job.order.request, job.order.number, layout.block_tokens)
        layers = len(layout.own_layers)
        stream = self._send(job, ready=False) if self._options.streamed else None

        if layout.pp_rank:
            yield layout.own_layers[0] * self._options.layer_seconds  # Earlier stages have the prompt first.
        for chunk in _split(prompt.tokens, self._options.chunk_tokens):
            for stage in _split(layers, 1 if self._options.layerwise else None):
                yield len(stage) * self._options.layer_seconds
                written = self._contents.write(prompt, job.claim.blocks, stage, chunk)
                job.last_written_at = time.monotonic()
                job.first_written_at = job.first_written_at or job.last_written_at
                if stream is not None and (chunk.stop, stage.stop) != (prompt.tokens, layers):
                    stream.ready(layers=stage.stop, end=chunk.stop, after=written)

        aux = prompt.first_token() if layout.pp_rank == layout.pp - 1 else b""  # Only the last stage samples.
        if stream is not None:
            stream.ready(aux=aux, after=written)
        else:
            self._send(job, ready=True, aux=aux, after=written)

    def _send(self, job: _Job, *, ready: bool, aux: bytes = b"", after: object = None) -> fsmkv.Operation:
        order, mover = job.order, self._mover
        send = functools.partial(mover.push, self._destinations) if self._options.push else mover.offer
        operation = send(
            order.key,
            self._cache,
            job.claim.blocks,
            end=order.request.tokens,
            aux=aux,
            ready=ready,
            after=after,
            timeout=order.timeout,
        )
        return self.ledger.enter(operation)


def _split(total: int, size: int | None) -> Iterator[range]:
    """`range(total)` in pieces of `size`, or in one."""
    size = size or total
    return (range(start, min(start + size, total)) for start in range(0, total, size))
