"""What the scheduler's offers and loads have in common."""

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from fsmkv.integrations.servers import Signer, secret_of
from fsmkv.integrations.vllm.options import options_of
from fsmkv.integrations.vllm.orders import Order
from fsmkv.integrations.vllm.tables import Tables


class Server:
    """`sources` are the identities of its workers' engines, and `orders` go to them with the next step."""

    def __init__(self, config: VllmConfig, caches: KVCacheConfig, manager: KVCacheManager) -> None:
        self.config, self.caches, self.tables = config, caches, Tables(caches, manager)
        self.options = options_of(config.kv_transfer_config)
        self.signer = Signer(secret_of(config.kv_transfer_config.kv_connector_extra_config), "vllm ticket")
        self.sources: list[str] = []
        self.orders: list[Order] = []

    def tokens_to_offer(self, request: Request) -> int:
        """D computes the prompt's last token itself, for its logits, and any that a drafter rewrites."""
        return int(max(0, request.num_prompt_tokens - max(1, self.config.num_reprefillable_tokens)))


def has_completed(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
