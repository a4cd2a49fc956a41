"""`kv_connector_extra_config`: the engine's options, and the connector's own."""

from typing import Annotated, Literal

import msgspec
from vllm.config import KVTransferConfig

import fsmkv
from fsmkv.integrations.servers import require_known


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
