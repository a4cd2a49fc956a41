"""A worker's engine, from `kv_connector_extra_config`."""

import inspect
import os
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.network_utils import get_ip

import fsmkv
from fsmkv.integrations.vllm.tickets import Secret

_SECRET_VARIABLE = "FSMKV_SECRET"
_WILDCARDS = ("0.0.0.0:", "[::]:")


def engine_options(config: VllmConfig, rank: int) -> dict[str, Any]:
    """Each rank of a server, data-parallel ones too, takes the next port and has a trace of its own."""
    options = dict(config.kv_transfer_config.kv_connector_extra_config)
    known = [*inspect.signature(fsmkv.Engine).parameters, "model"]
    if unknown := [name for name in options if name not in known]:
        raise fsmkv.Error(f"kv_connector_extra_config has {unknown[0]!r}, but fsmkv takes {', '.join(known)}")
    options.pop("model", None)
    options["secret"] = secret(config)
    if str(options.get("listen")).startswith(_WILDCARDS) and not options.get("advertise"):
        host = get_ip()
        options["advertise"] = f"[{host}]" if ":" in host else host
    rank += config.parallel_config.data_parallel_index * config.parallel_config.world_size
    for name in ("listen", "advertise"):
        host, colon, port = str(options.get(name)).rpartition(":")
        if colon and port.isdecimal() and int(port):
            options[name] = f"{host}:{int(port) + rank}"
    if isinstance(options.get("record"), str):
        path = Path(options["record"])
        options["record"] = path.with_stem(f"{path.stem}-{rank}")
    return options


def secret(config: VllmConfig) -> Secret:
    given = config.kv_transfer_config.kv_connector_extra_config
    chosen: Secret = given.get("secret", os.environ.get(_SECRET_VARIABLE))
    return chosen


def model_name(config: VllmConfig) -> str:
    model = config.model_config
    default = f"{model.model}, revision {model.revision}, quantisation {model.quantization}"
    return str(config.kv_transfer_config.get_from_extra_config("model", default))
