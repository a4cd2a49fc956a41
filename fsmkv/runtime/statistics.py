"""Counts and timings of ended operations, in bounded memory."""

import bisect
import itertools
import math
from collections import Counter
from typing import Any, get_args

from fsmkv.entities.outcome import Kind, Outcome, Status

MAX_PEERS_IN_STATISTICS = 1024
BUCKETS_A_DOUBLING = 16  # so a percentile is within 2.2% of the truth
SHORTEST_SECONDS = 1e-7
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf)

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_DIRECTIONS = {"offer": "sent", "push": "sent", "pull": "received", "expect": "received", "copy": "copied"}
_SPANS = {  # of an outcome, by direction
    "sent": ("seconds", "waiting", "copying"),
    "received": ("seconds", "waiting", "copying", "confirming"),
    "copied": ("seconds", "waiting", "copying"),
}


class Histogram:
    def __init__(self) -> None:
        self._buckets: dict[int, int] = {}
        self._count = 0
        self._total = self._most = 0.0
        self._least = math.inf

    def add(self, seconds: float) -> None:
        bucket = math.floor(math.log2(max(seconds, SHORTEST_SECONDS)) * BUCKETS_A_DOUBLING)
        self._buckets[bucket] = self._buckets.get(bucket, 0) + 1
        self._count += 1
        self._total += seconds
        self._least = min(self._least, seconds)
        self._most = max(self._most, seconds)

    def summary(self) -> dict[str, float]:
        least = self._least if self._count else 0.0
        summary = {"count": self._count, "min": least, "max": self._most, "total": self._total}
        return summary | {name: self._percentile(share) for name, share in _PERCENTILES.items()}

    def _percentile(self, share: float) -> float:
        rank = math.ceil(share * self._count)
        for bucket in sorted(self._buckets):
            rank -= self._buckets[bucket]
            if rank <= 0:
                return min(max(math.exp2((bucket + 0.5) / BUCKETS_A_DOUBLING), self._least), self._most)
        return 0.0


class FixedHistogram:
    """Coarse, but its `BOUNDS` are the same in every engine, so a monitoring system can add them up."""

    def __init__(self) -> None:
        self._counts = [0] * len(BOUNDS)
        self._total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(BOUNDS, seconds)] += 1
        self._total += seconds

    def summary(self) -> dict[str, Any]:
        at_most = zip(map("{:g}".format, BOUNDS), itertools.accumulate(self._counts), strict=True)
        return {"at_most": dict(at_most), "total": self._total}


class Tally:
    """Every outcome is counted. Only transfers that succeeded are timed."""

    def __init__(self) -> None:
        self._statuses: Counter[Status] = Counter()
        self._bytes = dict.fromkeys(_DIRECTIONS.values(), 0)
        self._phases = {phase: Histogram() for phase in ("waiting", "copying", "confirming")}

    def add(self, outcome: Outcome, nbytes: int) -> None:
        self._statuses[outcome.status] += 1
        if direction := _DIRECTIONS.get(outcome.kind):
            self._bytes[direction] += nbytes
            if outcome.status is Status.OK:
                self._phases["waiting"].add(outcome.waiting)
                self._phases["copying"].add(outcome.copying)
                if direction == "received":
                    self._phases["confirming"].add(outcome.confirming)

    def summary(self) -> dict[str, Any]:
        return {
            "statuses": {status.name: self._statuses[status] for status in Status},
            "bytes": dict(self._bytes),
            "timings": {phase: histogram.summary() for phase, histogram in self._phases.items()},
        }


class Statistics:
    def __init__(self) -> None:
        self._all = Tally()
        self._by_peer: dict[str, Tally] = {}  # least recently used first
        self._by_kind = {kind: dict.fromkeys(Status.__members__, 0) for kind in get_args(Kind)}
        self._histograms = {way: {span: FixedHistogram() for span in spans} for way, spans in _SPANS.items()}

    def add(self, outcome: Outcome, peer_bytes: dict[str, int] | None = None) -> None:
        self._all.add(outcome, outcome.nbytes)
        self._by_kind[outcome.kind][outcome.status] += 1
        if outcome.ok and (direction := _DIRECTIONS.get(outcome.kind)):
            for span, histogram in self._histograms[direction].items():
                histogram.add(getattr(outcome, span))
        for peer, nbytes in (peer_bytes or ({outcome.peer: outcome.nbytes} if outcome.peer else {})).items():
            tally = self._by_peer.pop(peer) if peer in self._by_peer else Tally()
            self._by_peer[peer] = tally
            tally.add(outcome, nbytes)
            if len(self._by_peer) > MAX_PEERS_IN_STATISTICS:
                del self._by_peer[next(iter(self._by_peer))]

    def summary(self) -> dict[str, Any]:
        return self._all.summary() | {
            "by_link": {peer: tally.summary() for peer, tally in self._by_peer.items()},
            "by_kind": {kind: dict(statuses) for kind, statuses in self._by_kind.items()},
            "histograms": {
                direction: {span: histogram.summary() for span, histogram in spans.items()}
                for direction, spans in self._histograms.items()
            },
        }
