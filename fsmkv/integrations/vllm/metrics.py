"""Outcomes, on their way from the workers to vLLM's log and its `/metrics`."""

import statistics
from collections import Counter
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

import fsmkv
from fsmkv.integrations.servers import LOAD_BUCKETS


class Stats(KVConnectorStats):
    """Each outcome is a row of kind, status, bytes and seconds. Time in a queue is left out."""

    @property
    def rows(self) -> list[Any]:
        rows: list[Any] = self.data.setdefault("outcomes", [])
        return rows

    def record(self, outcome: fsmkv.Outcome) -> None:
        self.rows.append(
            [outcome.kind, str(outcome.status), outcome.nbytes, outcome.copying + outcome.confirming]
        )

    def reset(self) -> None:
        self.rows.clear()

    def is_empty(self) -> bool:
        return not self.rows

    def aggregate(self, other: "Stats") -> Self:
        self.rows.extend(other.rows)
        return self

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = dict(Counter(f"{kind} {status}" for kind, status, *_ in self.rows))
        summary["MiB"] = round(sum(nbytes for _, _, nbytes, _ in self.rows) / 2**20, 1)
        if loads := [seconds for kind, status, _, seconds in self.rows if (kind, status) == ("pull", "OK")]:
            summary["median load (ms)"] = round(1000 * statistics.median(loads), 2)
        return summary


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = self._labelnames
        self._outcomes = self._counter_cls(
            "vllm:fsmkv_outcomes", "Offers and pulls that ended, on each rank.", [*labels, "kind", "status"]
        )
        self._bytes = self._counter_cls("vllm:fsmkv_payload_bytes", "KV cache moved.", [*labels, "kind"])
        self._seconds = self._histogram_cls(
            "vllm:fsmkv_load_seconds", "Time to copy and confirm a pull.", labels, buckets=LOAD_BUCKETS
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for kind, status, nbytes, seconds in Stats(transfer_stats_data).rows:
            self._outcomes.labels(*labels, kind, status).inc()
            self._bytes.labels(*labels, kind).inc(nbytes)
            if (kind, status) == ("pull", "OK"):
                self._seconds.labels(*labels).observe(seconds)
