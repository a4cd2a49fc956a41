"""A Prometheus collector over `Engine.stats()`. No label holds a key or a peer's address."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fsmkv import Engine, Error

try:
    from prometheus_client import registry
    from prometheus_client.core import Metric
except ImportError as problem:
    raise ImportError("fsmkv's metrics need prometheus-client: pip install '.[metrics]'") from problem

__all__ = ["Collector"]

_FAMILIES = {
    "health": ("gauge", "1 for the state that the engine is in, and 0 for the others."),
    "operations": ("counter", "Operations that have ended."),
    "transferred_bytes": ("counter", "Payload moved."),
    "transfer_duration_seconds": ("histogram", "From the call to the outcome, in transfers that succeeded."),
    "transfer_phase_seconds": ("histogram", "The phases of transfers that succeeded."),
    "open_operations": ("gauge", "Operations that have not ended."),
    "oldest_operation_age_seconds": ("gauge", "For how long the oldest has been open, or 0."),
    "held_blocks": ("gauge", "Blocks that open operations list."),
    "refused_connections": ("counter", "Connections that this engine has turned away."),
    "uncollected_outcomes": ("gauge", "Outcomes that wait for poll."),
    "linked_peers": ("gauge", "Peers with a live link."),
    "peers_by_fabric": ("gauge", "Linked peers, by the fabric that their bytes take."),
    "packing_peers": ("gauge", "Linked peers that had to pack the last read, for a library or a ring."),
    "staging_slots": ("gauge", "Slots in the staging pool."),
    "staging_slots_in_use": ("gauge", "Staging slots that are taken."),
    "staging_slots_quarantined": ("gauge", "Staging slots that the library may still write."),
    "trace_recording": ("gauge", "1 while the trace is being written, and 0 once it has stopped."),
}
_FABRICS = "shm", "cuda-ipc", "rdma", "tcp"
_PACKED_WAYS = "staged", "sent by the source", "through pinned memory"

Sample = tuple[str, str, dict[str, str], float]  # its family, a suffix to that name, labels and value


class Collector(registry.Collector):
    """Register one with a registry. It reads the statistics at each scrape, and costs nothing between them.

    For several engines in one process, give a mapping from names, which become the label `engine`.
    """

    def __init__(self, engines: Engine | Mapping[str, Engine]) -> None:
        self._engines = dict(engines) if isinstance(engines, Mapping) else {"": engines}
        for name, engine in self._engines.items():
            if not (isinstance(name, str) and isinstance(engine, Engine)):
                found = f"{name!r:.60}: {engine!r:.60}" if isinstance(engines, Mapping) else f"{engine!r:.60}"
                raise Error(f"engines must be an Engine, or a mapping from names to engines; not {found}")

    def describe(self) -> list[Metric]:
        """Every family with no samples, for the registry to check their names."""
        return list(_empty_families().values())

    def collect(self) -> list[Metric]:
        """The families that have samples now."""
        families = _empty_families()
        for name, engine in self._engines.items():
            own_label = {"engine": name} if name else {}
            for family, suffix, labels, value in _samples(engine.stats()):
                families[family].add_sample(families[family].name + suffix, own_label | labels, value)
        return [family for family in families.values() if family.samples]


def _empty_families() -> dict[str, Metric]:
    return {name: Metric(f"fsmkv_{name}", meaning, kind) for name, (kind, meaning) in _FAMILIES.items()}


def _samples(stats: dict[str, Any]) -> Iterator[Sample]:
    for state in "running", "closing", "closed", "failed":
        yield "health", "", {"state": state}, int(state == stats["health"])
    for kind, statuses in stats["by_kind"].items():
        for status, count in statuses.items():
            yield "operations", "_total", {"kind": kind, "status": status}, count
    for direction, nbytes in stats["bytes"].items():
        labels = {"direction": direction}
        yield "transferred_bytes", "_total", labels, nbytes
        for span, histogram in stats["histograms"][direction].items():
            if span == "seconds":
                yield from _histogram("transfer_duration_seconds", labels, histogram)
            else:
                yield from _histogram("transfer_phase_seconds", labels | {"phase": span}, histogram)
    yield "open_operations", "", {}, stats["open"]
    for kind, seconds in stats["oldest"].items():
        yield "oldest_operation_age_seconds", "", {"kind": kind}, seconds
    yield "held_blocks", "", {}, stats["held_blocks"]
    for status, count in stats["refused"].items():
        yield "refused_connections", "_total", {"status": status}, count
    yield "uncollected_outcomes", "", {}, stats["uncollected"]
    # A series that vanished with its last peer could not raise an alert.
    linked = Counter(stats["transports"].values())
    for transport in dict.fromkeys(("shm", "tcp", "ucx", "nixl", "mpi", *linked)):
        yield "linked_peers", "", {"transport": transport}, linked[transport]
    fabrics = (route.partition(":")[0] for route in stats["routes"].values())
    by_fabric = Counter(fabric if fabric in _FABRICS else "other" for fabric in fabrics)
    for fabric in *_FABRICS, "other":
        yield "peers_by_fabric", "", {"fabric": fabric}, by_fabric[fabric]
    ways = (route.partition(": ")[2] for route in stats["routes"].values())
    yield "packing_peers", "", {}, sum(any(each in way for each in _PACKED_WAYS) for way in ways)
    if staging := stats.get("staging"):
        yield "staging_slots", "", {}, staging["slots"]
        yield "staging_slots_in_use", "", {}, staging["in_use"]
        yield "staging_slots_quarantined", "", {}, staging["quarantined"]
    if trace := stats.get("trace"):
        yield "trace_recording", "", {}, int(trace == "recording")


def _histogram(family: str, labels: dict[str, str], histogram: dict[str, Any]) -> Iterator[Sample]:
    for bound, count in histogram["at_most"].items():
        yield family, "_bucket", labels | {"le": "+Inf" if bound == "inf" else str(float(bound))}, count
    yield family, "_count", labels, histogram["at_most"]["inf"]
    yield family, "_sum", labels, histogram["total"]
