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
OUTCOMES_A_BATCH = 128
BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, math.inf)

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_DIRECTIONS = {"offer": "sent", "push": "sent", "pull": "received", "expect": "received", "copy": "copied"}
_SPANS = {  # of an outcome, by direction
    "sent": ("seconds", "waiting", "copying"),
    "received": ("seconds", "waiting", "copying", "confirming"),
    "copied": ("seconds", "waiting", "copying"),
}
_row = operator.attrgetter("kind", "status", "waiting", "copying", "confirming", "nbytes")
_kind_and_status = operator.itemgetter(0, 1)

Row = tuple[Any, ...]
Spans = dict[str, Sequence[float]]  # the times that several outcomes took, sorted, by span


class Histogram:
    def __init__(self) -> None:
        self._buckets: dict[int, int] = {}
        self._count = 0
        self._total = self._most = 0.0
        self._least = math.inf

    def extend(self, times: Sequence[float]) -> None:
        """They are sorted, so the work grows with the buckets that they fill and not with their number."""
        counted = 0
        while counted < len(times):
            bucket = math.floor(math.log2(max(times[counted], SHORTEST_SECONDS)) * BUCKETS_A_DOUBLING)
            past = bisect.bisect_left(times, math.exp2((bucket + 1) / BUCKETS_A_DOUBLING), counted + 1)
            self._buckets[bucket] = self._buckets.get(bucket, 0) + past - counted
            counted = past
        self._count += len(times)
        self._total += sum(times)
        self._least, self._most = min(self._least, times[0]), max(self._most, times[-1])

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
        self._at_most = dict.fromkeys(BOUNDS, 0)
        self._total = 0.0

    def extend(self, times: Sequence[float]) -> None:
        for bound in BOUNDS:
            self._at_most[bound] += bisect.bisect_right(times, bound)
        self._total += sum(times)

    def summary(self) -> dict[str, Any]:
        at_most = {f"{bound:g}": count for bound, count in self._at_most.items()}
        return {"at_most": at_most, "total": self._total}


class Counts:
    """Every outcome is counted, and transfers that succeeded are timed.

    That is done a batch at a time, which costs less for each and spares most waits.
    """

    def __init__(self) -> None:
        self._statuses: Counter[Status] = Counter()
        self._bytes = dict.fromkeys(_DIRECTIONS.values(), 0)
        self._phases = {phase: Histogram() for phase in ("waiting", "copying", "confirming")}
        self._uncounted: list[Row] = []

    def add(self, row: Row) -> None:
        self._uncounted.append(row)
        if len(self._uncounted) >= OUTCOMES_A_BATCH:
            self._catch_up()

    def summary(self) -> dict[str, Any]:
        self._catch_up()
        return {
            "statuses": {status.name: self._statuses[status] for status in Status},
            "bytes": dict(self._bytes),
            "timings": {phase: histogram.summary() for phase, histogram in self._phases.items()},
        }

    def _catch_up(self) -> None:
        rows, self._uncounted = sorted(self._uncounted, key=_kind_and_status), []
        for (kind, status), alike in itertools.groupby(rows, _kind_and_status):
            _, _, *phases, nbytes = zip(*alike, strict=True)
            spans: Spans = {}
            if status is Status.OK and (direction := _DIRECTIONS.get(kind)):
                seconds = map(operator.add, map(operator.add, phases[0], phases[1]), phases[2])
                spans = dict(zip(_SPANS[direction], map(sorted, (seconds, *phases)), strict=False))
            self._count(kind, status, nbytes, spans)

    def _count(self, kind: Kind, status: Status, nbytes: Sequence[int], spans: Spans) -> None:
        self._statuses[status] += len(nbytes)
        if direction := _DIRECTIONS.get(kind):
            self._bytes[direction] += sum(nbytes)
        for phase in spans.keys() & self._phases.keys():
            self._phases[phase].extend(spans[phase])


class Total(Counts):
    """That of all links, which also goes by kind."""

    def __init__(self) -> None:
        super().__init__()
        self._by_kind = {kind: dict.fromkeys(Status.__members__, 0) for kind in get_args(Kind)}
        self._histograms = {way: {span: FixedHistogram() for span in spans} for way, spans in _SPANS.items()}

    def summary(self) -> dict[str, Any]:
        return super().summary() | {
            "by_kind": {kind: dict(statuses) for kind, statuses in self._by_kind.items()},
            "histograms": {
                direction: {span: histogram.summary() for span, histogram in spans.items()}
                for direction, spans in self._histograms.items()
            },
        }

    def _count(self, kind: Kind, status: Status, nbytes: Sequence[int], spans: Spans) -> None:
        super()._count(kind, status, nbytes, spans)
        self._by_kind[kind][status] += len(nbytes)
        for span, times in spans.items():
            self._histograms[_DIRECTIONS[kind]][span].extend(times)


class Statistics:
    def __init__(self) -> None:
        self._total = Total()
        self._by_peer: dict[str, Counts] = {}  # least recently used first

    def add(self, outcome: Outcome, peer_bytes: dict[str, int] | None = None) -> None:
        self._total.add(row := _row(outcome))
        if peer_bytes:
            for peer, nbytes in peer_bytes.items():
                self._tally_of(peer).add((*row[:-1], nbytes))
        elif outcome.peer:
            self._tally_of(outcome.peer).add(row)

    def summary(self) -> dict[str, Any]:
        by_link = {peer: tally.summary() for peer, tally in self._by_peer.items()}
        return self._total.summary() | {"by_link": by_link}

    def _tally_of(self, peer: str) -> Counts:
        tally = self._by_peer.pop(peer) if peer in self._by_peer else Counts()
        self._by_peer[peer] = tally
        if len(self._by_peer) > MAX_PEERS_IN_STATISTICS:
            del self._by_peer[next(iter(self._by_peer))]
        return tally
