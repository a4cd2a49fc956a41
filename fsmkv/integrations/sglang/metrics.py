"""Outcomes in SGLang's `/metrics`.

A scheduler's series reach it through prometheus-client's shared files, which a collector cannot write to.
"""

import functools
from typing import Any

import fsmkv
from fsmkv.integrations.servers import LOAD_BUCKETS


@functools.cache
def _families() -> tuple[Any, Any, Any]:
    # It decides on those files when it is imported, so that must follow SGLang's setting them up.
    from prometheus_client import Counter, Histogram

    return (
        Counter("sglang:fsmkv_outcomes", "Offers and pulls that ended.", ["rank", "kind", "status"]),
        Counter("sglang:fsmkv_payload_bytes", "KV cache moved.", ["rank", "kind"]),
        Histogram(
            "sglang:fsmkv_load_seconds", "Time to copy and confirm a pull.", ["rank"], buckets=LOAD_BUCKETS
        ),
    )


class Metrics:
    def __init__(self, rank: int, kind: str) -> None:
        self._rank, self._kind = str(rank), kind
        self._outcomes, self._bytes, self._seconds = _families()
        self._uncounted: list[fsmkv.Operation] = []
        # A series that begins with the first failure could not raise an alert for it.
        self._bytes.labels(self._rank, kind)
        for status in fsmkv.Status:
            self._outcomes.labels(self._rank, kind, status.value)

    def record(self, operation: fsmkv.Operation) -> None:
        """A request may end before its operation, as on a later stage. That is counted with the next."""
        uncounted, self._uncounted = [*self._uncounted, operation], []
        for each in uncounted:
            if outcome := each.outcome:
                self._count(outcome)
            else:
                self._uncounted.append(each)

    def _count(self, outcome: fsmkv.Outcome) -> None:
        self._outcomes.labels(self._rank, self._kind, outcome.status.value).inc()
        self._bytes.labels(self._rank, self._kind).inc(outcome.nbytes)
        if outcome.ok and outcome.kind == "pull":
            self._seconds.labels(self._rank).observe(outcome.copying + outcome.confirming)
