"""Adds served requests up to a run's figures."""

import time
from array import array
from collections.abc import Sequence

import numpy as np

from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.routing.router import Served
from fsmkv.cli.run.summary import Percentiles, Summary
from fsmkv.cli.workload import Request

MAX_LISTED_FAILURES = 10


class Tally:
    """Running totals, and four numbers for each good request."""

    def __init__(self, plan: Plan, requests: Sequence[Request]) -> None:
        self.served = self.failed = self.nbytes = 0
        self.transport = plan.options.transport  # until the engines have chosen
        self._plan = plan
        self._requests = requests
        self._hit_tokens = self._peak_in_flight = 0
        self._failures: list[str] = []
        self._arrived, self._begun, self._unblocked, self._landed = (array("d") for _ in range(4))
        self._started_at = self._ended_at = self._busy_seconds = 0.0

    def start_clock(self) -> None:
        self._started_at = self._ended_at = time.monotonic()

    def add(self, served: Served) -> None:
        sent, received = served.sent, served.received
        self.served += 1
        self._ended_at = time.monotonic()
        self._peak_in_flight = max(self._peak_in_flight, served.in_flight)
        if failure := served.failure:
            self.failed += 1
            if len(self._failures) < MAX_LISTED_FAILURES:
                self._failures.append(f"request {received.number}: {failure}")
            return
        self.nbytes += received.nbytes
        self._hit_tokens += received.hit_tokens
        self._arrived.append(served.arrived_at)
        self._begun.append(max(sent.first_written_at, received.asked_at))
        self._unblocked.append(max(sent.last_written_at, received.asked_at))
        self._landed.append(received.landed_at)
        self._busy_seconds += received.busy_seconds

    def summary(self, error: str | None = None) -> Summary:
        """The figures so far. A request that was never served counts as failed."""
        options, ok = self._plan.options, self.served - self.failed
        # Both overstate the time that bytes were moving: one by the pauses in a stream, one by overlaps.
        transfer_seconds = min(covered_seconds(self._begun, self._landed), self._busy_seconds)
        return Summary(
            requests=len(self._requests),
            ok=ok,
            failed=len(self._requests) - ok,
            prompt_tokens=sum(request.tokens for request in self._requests),
            hit_tokens=self._hit_tokens,
            bytes=self.nbytes,
            model=options.model,
            prefill=options.prefill,
            decode=options.decode,
            transport=self.transport,
            token_bytes=options.layout.token_bytes,
            replicas=options.decode.replicas(options.layout),
            pool_tokens=self._plan.pool_tokens,
            peak_in_flight=self._peak_in_flight,
            seconds=round(self._ended_at - self._started_at, 6),
            transfer_seconds=round(transfer_seconds, 6),
            bytes_per_second=round(self.nbytes / transfer_seconds) if transfer_seconds else 0,
            latency_seconds=_percentiles(self._unblocked, self._landed),
            end_to_end_seconds=_percentiles(self._arrived, self._landed),
            failures=self._failures,
            error=error,
        )


def covered_seconds(starts: Sequence[float], ends: Sequence[float]) -> float:
    """How long at least one of these intervals was open."""
    # Sorting each end apart pairs them differently, but covers the same time.
    opened, closed = np.sort(starts), np.sort(ends)
    opened[1:] = np.maximum(opened[1:], closed[:-1])
    return float(np.sum((closed - opened).clip(0)))


def _percentiles(starts: Sequence[float], ends: Sequence[float]) -> Percentiles | None:
    if not starts:
        return None
    seconds = np.subtract(ends, starts).clip(0)  # Two hosts' clocks are not matched exactly.
    return Percentiles(*(round(float(it), 6) for it in np.percentile(seconds, [50, 90, 99, 100])))
