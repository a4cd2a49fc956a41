"""The decode side's scheduler: it finds prefix hits, fetches the rest of each prompt and checks all of it."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

import fsmkv
from fsmkv.cli.run.contents import Contents, Prompt
from fsmkv.cli.run.messages import Received, Serve
from fsmkv.cli.run.plan import Options
from fsmkv.cli.run.pool import BlockPool, Claim
from fsmkv.cli.run.sides import Mover, OutOfStepError


@attrs.define(eq=False)
class _Job:
    order: Serve
    prompt: Prompt
    block_names: list[int]
    operation: fsmkv.Operation | None = None
    opened_at: float = 0.0
    asked_at: float = 0.0
    hit_tokens: int = 0


class _Landing(NamedTuple):
    outcome: fsmkv.Outcome
    collected_at: float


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
        self._pool = BlockPool(cache.blocks, f"decode {options.seed}")
        self._queue: deque[_Job] = deque()
        self._admitted: deque[tuple[_Job, Claim]] = deque()
        self._landings: dict[str, _Landing] = {}

    def add(self, order: Serve) -> None:
        prompt = Prompt.of(order.request, order.number, self._cache.layout.block_tokens)
        self._queue.append(_Job(order, prompt, prompt.block_names()))

    def idle_seconds(self) -> float | None:
        return 0.0 if self._oldest_has_ended() else None

    def step(self) -> Iterator[Received]:
        """Check one request at most, so that the next transfers start without delay."""
        for outcome in self._mover.poll():
            if not any(job.operation and job.order.key == outcome.key for job in self._jobs()):
                raise OutOfStepError(outcome)
            self._landings[outcome.key] = _Landing(outcome, time.monotonic())
        self._admit()
        if self._oldest_has_ended():
            yield self._retire(*self._admitted.popleft())
            self._admit()

    def _jobs(self) -> Iterator[_Job]:
        yield from (job for job, _ in self._admitted)
        yield from self._queue

    def _oldest_has_ended(self) -> bool:
        return bool(self._admitted) and self._admitted[0][0].order.key in self._landings

    def _admit(self) -> None:
        while self._queue:
            job = self._queue[0]
            claim = self._pool.claim(len(job.block_names), job.block_names)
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
        key, start = job.order.key, job.hit_tokens
        if self._options.push:
            job.operation = self._mover.expect(key, self._cache, blocks, start=start, ready=ready)
        else:
            job.operation = self._mover.pull(
                self._sources, key, self._cache, blocks, start=start, ready=ready
            )
        job.opened_at = time.monotonic()

    def _retire(self, job: _Job, claim: Claim) -> Received:
        outcome, collected_at = self._landings.pop(job.order.key)
        failure = self._check(job, claim, outcome)
        if failure:
            self._pool.forget(claim.blocks[0 if outcome.ok else claim.hits :])
        self._pool.release(claim)
        # Neither is too early. The second is far too late if this loop was busy checking at the time.
        landed_at = min(job.opened_at + outcome.seconds, collected_at)
        busy = outcome.copying + outcome.confirming
        return Received(
            job.order.number, failure, job.hit_tokens, outcome.nbytes, job.asked_at, landed_at, busy
        )

    def _check(self, job: _Job, claim: Claim, outcome: fsmkv.Outcome) -> str | None:
        if not outcome.ok:
            return f"{outcome.status.name} on decode: {outcome.reason}"
        if self._pool.lost_prefix(claim):
            return "it shares a prefix with an earlier request, which failed"
        expected = (job.prompt.tokens - job.hit_tokens) * self._cache.layout.token_bytes
        if outcome.nbytes != expected:
            return f"the outcome reports {outcome.nbytes:,} bytes, not {expected:,}"
        if outcome.aux != job.prompt.first_token():
            return f"the first token arrived as {outcome.aux!r}, not {job.prompt.first_token()!r}"
        return self._contents.find_fault(job.prompt, claim.blocks)
