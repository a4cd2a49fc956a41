"""The decode side's scheduler: it finds prefix hits, fetches the rest of each prompt and checks all of it."""

import functools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

import fsmkv
from fsmkv.cli.run.messages import Received, Serve
from fsmkv.cli.run.plan import Options
from fsmkv.cli.run.rank.contents import Contents, Prompt
from fsmkv.cli.run.rank.ledger import Ledger
from fsmkv.cli.run.rank.pool import BlockPool, Claim
from fsmkv.cli.run.sides import Mover

LOST_PREFIX = "it shares a prefix with an earlier request, which failed"


class _Landing(NamedTuple):
    outcome: fsmkv.Outcome
    collected_at: float


@attrs.define(eq=False)
class _Job:
    order: Serve
    prompt: Prompt
    block_names: list[int]
    operation: fsmkv.Operation | None = None
    opened_at: float = 0.0
    asked_at: float = 0.0
    hit_tokens: int = 0
    landing: _Landing | None = None


class Decode:
    """Requests are admitted and retired in order of arrival.

    One may therefore count on a prefix that an earlier one is still fetching: that has landed, or is known
    to have failed, by the time the later one is checked. And all ranks find the same hits, with no word
    to each other.
    """

    def __init__(self, mover: Mover, cache: fsmkv.Cache, options: Options, sources: list[str]) -> None:
        self._mover = mover
        self._cache = cache
        self._options = options
        self._sources = sources
        self._contents = Contents(cache)
        self._contents.wipe()
        self.ledger = Ledger(mover)
        self.pool = BlockPool(cache.blocks, f"decode {options.seed}")
        self._queue: deque[_Job] = deque()
        self._admitted: deque[tuple[_Job, Claim]] = deque()
        self._awaited: dict[str, _Job] = {}

    def add(self, order: Serve) -> None:
        prompt = Prompt.of(order.request, order.number, self._cache.layout.block_tokens)
        self._queue.append(_Job(order, prompt, prompt.block_names()))

    def idle_seconds(self) -> float | None:
        return 0.0 if self._admitted and self._admitted[0][0].landing else None

    def step(self) -> Iterator[Received]:
        """Check one request at most, so that the next transfers start without delay."""
        self._admit()  # First, so that a request's call is made before its group's outcome is collected.
        for outcome in self.ledger.collect():
            if job := self._awaited.pop(outcome.key, None):
                job.landing = _Landing(outcome, time.monotonic())
        if self._admitted and (landing := self._admitted[0][0].landing):
            yield self._retire(*self._admitted.popleft(), landing)
            self._admit()

    def _admit(self) -> None:
        while self._queue:
            job = self._queue[0]
            claim = self.pool.claim(len(job.block_names), job.block_names)
            if claim is None:
                break
            self._admitted.append((self._queue.popleft(), claim))
            job.hit_tokens = min(claim.hits * job.prompt.block_tokens, job.prompt.tokens)
            job.asked_at = time.monotonic()
            missing = claim.blocks[claim.hits :]
            if job.operation is None:
                self._open(job, missing, ready=True)
            else:
                job.operation.ready(blocks=missing, start=job.hit_tokens)

        # A request that waits for blocks must hold its lease, or prefill would take its own back.
        for job in self._queue:
            if job.operation is None:
                self._open(job, [], ready=False)

    def _open(self, job: _Job, blocks: Sequence[int], *, ready: bool) -> None:
        order, mover = job.order, self._mover
        receive = mover.expect if self._options.push else functools.partial(mover.pull, self._sources)
        operation = receive(
            order.key, self._cache, blocks, start=job.hit_tokens, ready=ready, timeout=order.timeout
        )
        job.operation, job.opened_at = self.ledger.enter(operation), time.monotonic()
        self._awaited[order.key] = job

    def _retire(self, job: _Job, claim: Claim, landing: _Landing) -> Received:
        outcome, lost_prefix = landing.outcome, self.pool.lost_prefix(claim)
        status, wrong = outcome.status.name, None
        if not outcome.ok:
            failure: str | None = f"{status} on decode: {outcome.reason}"
            self.pool.forget(claim.blocks[claim.hits :])
        else:
            wrong = self._check(job, claim, outcome, job.hit_tokens if lost_prefix else 0)
            failure = wrong or (LOST_PREFIX if lost_prefix else None)
            if wrong:
                self.pool.forget(claim.blocks)
        self.pool.release(claim)
        # Neither is too early. The second is far too late if this loop was busy checking at the time.
        landed_at = min(job.opened_at + outcome.seconds, landing.collected_at)
        times = job.asked_at, landed_at, outcome.copying + outcome.confirming
        return Received(job.order.number, failure, job.hit_tokens, outcome.nbytes, *times, status, wrong)

    def _check(self, job: _Job, claim: Claim, outcome: fsmkv.Outcome, start: int) -> str | None:
        expected = (job.prompt.tokens - job.hit_tokens) * self._cache.layout.token_bytes
        if outcome.nbytes != expected:
            return f"the outcome reports {outcome.nbytes:,} bytes, not {expected:,}"
        if outcome.aux != job.prompt.first_token():
            return f"the first token arrived as {outcome.aux!r}, not {job.prompt.first_token()!r}"
        return self._contents.find_fault(job.prompt, claim.blocks, start)
