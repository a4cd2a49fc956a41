"""An operation as its caller knows it, and what its outcome must be."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from fsmkv.entities.outcome import Outcome, Status
from fsmkv.runtime.operation import Operation
from fsmkv.testing.breach import BreachError, require
from fsmkv.testing.workloads.pools import TOKENS, Holding

GPU_FAULT = "a simulated fault of the GPU"


@attrs.define(eq=False)
class Call:
    role: str  # "send", "receive", "copy" or "link": each has its own keys
    timeout: float
    sources: Sequence[Holding] = ()
    targets: Sequence[Holding] = ()
    end: int = TOKENS
    addresses: Sequence[str] = ()
    is_ready: bool = True
    is_released: bool = False
    withheld: list[list[int]] | None = None  # blocks that the first ready() will append
    due: float = math.inf  # in the process's uptime, so that its own pauses are not held against it
    operation: Operation = attrs.field(init=False)

    def cache_and_blocks(self) -> tuple[Any, Any]:
        """A transfer's arguments. One that is not ready starts with only its first blocks."""
        held = self.sources or self.targets
        blocks = [holding.blocks if self.is_ready else holding.blocks[:1] for holding in held]
        self.withheld = None if self.is_ready else [holding.blocks[1:] for holding in held]
        caches = [holding.pool.cache for holding in held]
        return (caches, blocks) if len(held) > 1 else (caches[0], blocks[0])

    def judge(self, outcome: Outcome) -> None:
        if self.role == "link":
            self._judge_batch(outcome)
        elif outcome.ok:
            self._judge_success(outcome)
        else:
            self._judge_failure(outcome)

    def release(self) -> None:
        self.is_released = True
        for holding in (*self.sources, *self.targets):
            holding.release()

    def _judge_success(self, outcome: Outcome) -> None:
        if self.targets:
            aux = b"" if self.role == "copy" else outcome.key.encode()
            ranges = tuple((target.start, self.end) for target in self.targets)
            if (outcome.ranges, outcome.aux) != (ranges, aux):
                raise BreachError(f"{outcome} with aux {outcome.aux!r} should have {ranges} and {aux!r}")
        for target in self.targets:
            require(not target.pool.is_foreign, f"{outcome.reason} But the two sides hold different models.")
            target.require_filled(self.end, outcome.reason)

    def _judge_failure(self, outcome: Outcome) -> None:
        require(repr(outcome.key) in outcome.reason, f"this does not name its key: {outcome.reason}")
        may_fail = self.role == "copy" or GPU_FAULT in outcome.reason
        require(may_fail or outcome.status is not Status.FAILED, outcome.reason)
        for target in self.targets:
            target.require_untouched_outside(self.end, outcome.reason)

    def _judge_batch(self, outcome: Outcome) -> None:
        require(set(outcome.peers) == set(self.addresses), f"{outcome.peers} does not match {self.addresses}")
        is_ok = all(status is Status.OK for status in outcome.peers.values())
        require(outcome.ok == is_ok, f"{outcome.status} does not sum up {outcome.peers}")
