"""vLLM's connector interface. vLLM makes one instance in its scheduler, and one in each worker."""

from dataclasses import dataclass
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from fsmkv.integrations.vllm.scheduler import Order, Scheduler
from fsmkv.integrations.vllm.worker import Stats, Worker, require_understood

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass
class Orders(KVConnectorMetadata):
    listed: list[Order]


@dataclass
class Source(KVConnectorHandshakeMetadata):
    identity: str


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        labels = self._labelnames
        self._outcomes = self._counter_cls(
            "vllm:fsmkv_outcomes", "Offers and pulls that ended, on each rank.", [*labels, "kind", "status"]
        )
        self._bytes = self._counter_cls("vllm:fsmkv_payload_bytes", "KV cache moved.", [*labels, "kind"])
        self._seconds = self._histogram_cls(
            "vllm:fsmkv_load_seconds", "Time to copy and confirm a pull.", labels, buckets=_BUCKET_SECONDS
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        labels = self.per_engine_labelvalues[engine_idx]
        for kind, status, nbytes, seconds in Stats(transfer_stats_data).rows:
            self._outcomes.labels(*labels, kind, status).inc()
            self._bytes.labels(*labels, kind).inc(nbytes)
            if (kind, status) == ("pull", "OK"):
                self._seconds.labels(*labels).observe(seconds)


class FsmkvConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """P offers a finished prompt's blocks, and D pulls them between its steps.

    The cache is vLLM's. A request's blocks are the engine's until this reports their transfer as finished.
    """

    _cache_hit_source = CacheHitSource.P2P
    supports_transfer_polling = True

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        require_understood(vllm_config, kv_cache_config)
        self._scheduler = Scheduler(vllm_config, kv_cache_config)
        self._worker: Worker | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        is_mapped = kv_transfer_config.get_from_extra_config("transport", "auto") in ("auto", "shm")
        return KVCacheAccess.LEGACY_IPC if is_mapped else KVCacheAccess.IN_PROCESS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return False

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Source]) -> None:
        self._scheduler.sources = [metadata[rank].identity for rank in sorted(metadata)]

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.load(request, blocks, num_external_tokens)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish(request, block_ids)
        return params is not None, params

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """`MultiConnector` calls this instead, if another of its connectors takes only one cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.orders)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._scheduler.orders = self._scheduler.orders, []
        return Orders(orders)

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        self._worker = Worker(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Source | None:
        return Source(self._worker.engine.identity) if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """Not in `start_load_kv`, which comes after the step's forward pass and would have to wait for it."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.obey(connector_metadata.listed)

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        return self._worker.results() if self._worker else base.KVConnectorTransferResults()

    def get_kv_connector_stats(self) -> Stats | None:
        if not self._worker or self._worker.stats.is_empty():
            return None
        stats, self._worker.stats = self._worker.stats, Stats()
        return stats

    def shutdown(self) -> None:
        if self._worker:
            self._worker.engine.close()

    def _outside_the_forward_pass(self, *arguments: Any, **keywords: Any) -> None:
        """No transfer is tied to a step or to a layer."""

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _outside_the_forward_pass
