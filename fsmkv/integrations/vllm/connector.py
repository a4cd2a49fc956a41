"""vLLM's connector interface. vLLM makes one instance in its scheduler, and one in each worker."""

from dataclasses import dataclass
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from fsmkv.integrations.servers import SHARING_TRANSPORTS
from fsmkv.integrations.vllm.caches import require_understood
from fsmkv.integrations.vllm.metrics import Metrics, Stats
from fsmkv.integrations.vllm.orders import Findings, Orders
from fsmkv.integrations.vllm.scheduler import Scheduler
from fsmkv.integrations.vllm.server import Server, options_of
from fsmkv.integrations.vllm.worker import Worker


@dataclass
class Source(KVConnectorHandshakeMetadata):
    identity: str


class FsmkvConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """P offers a prompt's blocks, and D pulls them between its steps.

    The cache is vLLM's. A request's blocks are the engine's until this reports their transfer as finished.
    """

    _cache_hit_source = CacheHitSource.P2P
    supports_transfer_polling = True

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = options_of(self._kv_transfer_config)
        require_understood(vllm_config, kv_cache_config)
        self._worker: Worker | None = None

    @property
    def requires_kv_delivery(self) -> bool:
        return bool(super().requires_kv_delivery or self._options.bidirectional_kv_xfer)

    @property
    def has_unordered_loads(self) -> bool:
        return bool(super().has_unordered_loads or self._options.bidirectional_kv_xfer)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return KVCacheAccess.LEGACY_IPC if _may_be_mapped(kv_transfer_config) else KVCacheAccess.IN_PROCESS

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: KVTransferConfig) -> bool:
        """A peer's mapping would keep the memory that sleep is to free."""
        return not _may_be_mapped(kv_transfer_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler = Scheduler(Server(self._vllm_config, self._kv_cache_config, kv_cache_manager))

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Source]) -> None:
        self._scheduler.server.sources = [metadata[rank].identity for rank in sorted(metadata)]

    def on_new_request(self, request: Request) -> None:
        self._scheduler.admit(request)

    def may_load_async(self, request: Request) -> bool:
        return request.request_id in self._scheduler.loads

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        self._scheduler.place(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Orders:
        return self._scheduler.orders_for(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        self._scheduler.hear(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduler.finish(request, block_ids)

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """`MultiConnector` calls this instead, if another of its connectors takes only one cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler.server.orders)

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.shutdown()
        self._worker = Worker(self._vllm_config, self._kv_cache_config, kv_caches, self.has_unordered_loads)

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.unregister()

    def restore_kv_caches(self) -> None:
        if self._worker:
            self._worker.register()

    def get_handshake_metadata(self) -> Source | None:
        return Source(self._worker.engine.identity) if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """Not in `start_load_kv`, which comes after the step's forward pass and would have to wait for it."""
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.before_step(connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.after_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        return self._worker.results() if self._worker else base.KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Findings | None:
        return self._worker.findings() if self._worker else None

    def get_kv_connector_stats(self) -> Stats | None:
        if not self._worker or self._worker.stats.is_empty():
            return None
        stats, self._worker.stats = self._worker.stats, Stats()
        return stats

    def shutdown(self) -> None:
        if self._worker:
            self._worker.engine.close()

    def _within_the_forward_pass(self, *arguments: Any, **keywords: Any) -> None:
        """No transfer is tied to a layer, so CUDA graphs stay whole."""

    start_load_kv = wait_for_layer_load = save_kv_layer = _within_the_forward_pass


def _may_be_mapped(transfer: KVTransferConfig) -> bool:
    return transfer.get_from_extra_config("transport", "auto") in SHARING_TRANSPORTS
