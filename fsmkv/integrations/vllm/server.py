"""A server's options, from `kv_connector_extra_config`, and what its offers and loads have in common."""

from typing import Annotated, Literal

import msgspec
from vllm.config import KVTransferConfig, VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

import fsmkv
from fsmkv.integrations.servers import Signer, require_known, secret_of
from fsmkv.integrations.vllm.orders import Order
from fsmkv.integrations.vllm.tables import Tables


class Options(msgspec.Struct, frozen=True):
    """All but `model` have the names and the defaults that `NixlConnector` gives them."""

    model: str | None = None
    transfer_mode: Literal["pull", "push"] = "pull"
    bidirectional_kv_xfer: bool = False
    decoder_kv_blocks_ttl: Annotated[float, msgspec.Meta(gt=0)] = 480
    kv_recompute_threshold: Annotated[int, msgspec.Meta(ge=0)] = 64


def options_of(transfer: KVTransferConfig) -> Options:
    given = transfer.kv_connector_extra_config
    require_known("kv_connector_extra_config", given, Options.__struct_fields__)
    try:
        return msgspec.convert(given, Options, strict=False)
    except msgspec.ValidationError as problem:
        raise fsmkv.Error(f"kv_connector_extra_config has a wrong value: {problem}") from None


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
