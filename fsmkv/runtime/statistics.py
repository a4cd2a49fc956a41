"""Counts and timings of ended operations, in bounded memory."""

import bisect
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from fsmkv.entities.outcome import Kind, Outcome, Status

MAX_PEERS_IN_STATISTICS = 1024
BUCKETS_A_DOUBLING = 16  # so a percentile is within 2.2% of the truth
SHORTEST_SECONDS = 1e-7
OUTCOMES_A_BATCH = 64
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf)

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_DIRECTIONS = {"offer": "sent", "push": "sent", "pull": "received", "expect": "received", "copy": "copied"}
_SPANS = {  # of an outcome, by direction
    "sent": ("seconds", "waiting", "copying"),
    "received": ("seconds", "waiting", "copying", "confirming"),
    "copied": ("seconds", "waiting", "copying"),
}
_alike = operator.attrgetter("kind", "status", "peer")
_figures = operator.attrgetter("waiting", "copying", "confirming", "nbytes")

Spans = dict[str, Sequence[float]]  # the times that several outcomes took, by span


class Histogram:
    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()
        self._count = 0
        self._total = self._most = 0.0
        self._least = math.inf

    def extend(self, times: Sequence[float]) -> None:
        self._buckets.update(
            [math.floor(math.log2(max(time, SHORTEST_SECONDS)) * BUCKETS_A_DOUBLING) for time in times]
        )
        self._count += len(times)
        self._total += sum(times)
        self._least = min(self._least, *times)
        self._most = max(self._most, *times)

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

    def extend(self, times: Sequence[float]) -> None:
        for time in times:
            self._counts[bisect.bisect_left(BOUNDS, time)] += 1
        self._total += sum(times)

    def summary(self) -> dict[str, Any]:
        at_most = zip(map("{:g}".format, BOUNDS), itertools.accumulate(self._counts), strict=True)
        return {"at_most": dict(at_most), "total": self._total}


class Tally:
    """Every outcome is counted. Only transfers that succeeded are timed."""

    def __init__(self) -> None:
        self._statuses: Counter[Status] = Counter()
        self._bytes = dict.fromkeys(_DIRECTIONS.values(), 0)
        self._phases = {phase: Histogram() for phase in ("waiting", "copying", "confirming")}

    def add(self, kind: Kind, status: Status, nbytes: Sequence[int], spans: Spans) -> None:
        self._statuses[status] += len(nbytes)
        if direction := _DIRECTIONS.get(kind):
            self._bytes[direction] += sum(nbytes)
        for span, times in spans.items():
            if span in self._phases:
                self._phases[span].extend(times)

    def summary(self) -> dict[str, Any]:
        return {
            "statuses": {status.name: self._statuses[status] for status in Status},
            "bytes": dict(self._bytes),
            "timings": {phase: histogram.summary() for phase, histogram in self._phases.items()},
        }


class Statistics:
    """Outcomes are counted a batch at a time, which costs less for each and spares most waits."""

    def __init__(self) -> None:
        self._all = Tally()
        self._by_peer: dict[str, Tally] = {}  # least recently used first
        self._by_kind = {kind: dict.fromkeys(Status.__members__, 0) for kind in get_args(Kind)}
        self._histograms = {way: {span: FixedHistogram() for span in spans} for way, spans in _SPANS.items()}
        self._uncounted: list[tuple[tuple[Any, ...], tuple[float, ...]]] = []

    def add(self, outcome: Outcome, peer_bytes: dict[str, int] | None = None) -> None:
        alike: tuple[Any, ...] = _alike(outcome)
        figures: tuple[float, ...] = _figures(outcome)
        if peer_bytes:  # among several
            alike, figures = (*alike[:2], *peer_bytes), (*figures, *peer_bytes.values())
        self._uncounted.append((alike, figures))
        if len(self._uncounted) >= OUTCOMES_A_BATCH:
            self._count()

    def _count(self) -> None:
        groups: dict[tuple[Any, ...], list[tuple[float, ...]]] = {}
        uncounted, self._uncounted = self._uncounted, []
        for alike, figures in uncounted:
            groups.setdefault(alike, []).append(figures)
        for (kind, status, *peers), rows in groups.items():
            self._count_alike(kind, status, peers, *zip(*rows, strict=True))

    def _count_alike(self, kind: Kind, status: Status, peers: list[str], *columns: Sequence[Any]) -> None:
        waiting, copying, confirming, nbytes, *peer_bytes = columns
        spans: Spans = {}
        if status is Status.OK and (direction := _DIRECTIONS.get(kind)):
            seconds = list(map(sum, zip(waiting, copying, confirming, strict=True)))
            spans = dict(zip(_SPANS[direction], (seconds, waiting, copying, confirming), strict=False))
            for span, times in spans.items():
                self._histograms[direction][span].extend(times)
        self._all.add(kind, status, nbytes, spans)
        self._by_kind[kind][status] += len(nbytes)
        for peer, share in zip(filter(None, peers), peer_bytes or [nbytes], strict=False):
            tally = self._by_peer.pop(peer) if peer in self._by_peer else Tally()
            self._by_peer[peer] = tally
            tally.add(kind, status, share, spans)
            if len(self._by_peer) > MAX_PEERS_IN_STATISTICS:
                del self._by_peer[next(iter(self._by_peer))]

    def summary(self) -> dict[str, Any]:
        self._count()
        return self._all.summary() | {
            "by_link": {peer: tally.summary() for peer, tally in self._by_peer.items()},
            "by_kind": {kind: dict(statuses) for kind, statuses in self._by_kind.items()},
            "histograms": {
                direction: {span: histogram.summary() for span, histogram in spans.items()}
                for direction, spans in self._histograms.items()
            },
        }
