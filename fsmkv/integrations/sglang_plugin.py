"""The entry point by which SGLang knows the backend's name.

Every SGLang process runs it, of any release, so it leaves the backend's package to a server that asks for it.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import sglang

import fsmkv
from fsmkv.integrations.servers import check_release

_NAME = "fsmkv"
_FLAG = "--disaggregation-transfer-backend"
_CLASSES = {"manager": "Manager", "sender": "Sender", "receiver": "Receiver", "bootstrap_server": "Directory"}
# Of the backends that SGLang allows decode context parallelism, this one is allowed nothing else by name.
_ALLOWED_TO_DEAL_TOKENS = "mori"

_logger = logging.getLogger("sglang.fsmkv")


def register() -> None:
    try:
        check_release("SGLang", sglang.__version__, oldest="1.0.1", newest_tested="1.0.1", logger=_logger)
        _plug_in()
    except Exception as problem:
        message = f"fsmkv's transfer backend cannot be used with SGLang {sglang.__version__}: {problem}"
        # SGLang would only log an exception, and then call the backend an invalid choice.
        if f" {_FLAG} {_NAME} " in f" {' '.join(sys.argv)} ".replace("=", " "):
            raise SystemExit(message) from problem
        _logger.error(message)


def _plug_in() -> None:
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.disaggregation.utils import TransferBackend, get_kv_class
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if _NAME in TransferBackend._value2member_map_:
        return
    register_resolution_hook("handle_pd_disaggregation")(_check_arguments)
    HookRegistry.register(f"{get_kv_class.__module__}.get_kv_class", _choose_class, HookType.AROUND)
    add_disagg_transfer_backend_choices([_NAME])
    # The enum is closed, so this one step has no hook.
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = _NAME.upper(), _NAME
    TransferBackend._value2member_map_[_NAME] = member


def _choose_class(original: Callable[[Any, Any], Any], transfer_backend: Any, class_type: Any) -> Any:
    if getattr(transfer_backend, "value", None) != _NAME or class_type.value not in _CLASSES:
        return original(transfer_backend, class_type)
    try:
        backend = importlib.import_module("fsmkv.integrations.sglang")
    except ImportError as problem:
        raise fsmkv.Error(
            f"fsmkv's transfer backend cannot be used with SGLang {sglang.__version__}: {problem}"
        ) from problem
    return getattr(backend, _CLASSES[class_type.value])


def _check_arguments(server_args: Any, check: Callable[[Any], None]) -> None:
    """SGLang's own checks, of which that of decode context parallelism knows backends only by name."""
    from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

    config = resolving_view(server_args)
    if config.disaggregation_transfer_backend != _NAME or config.dcp_size == 1:
        check(server_args)
        return
    declare_resolution(server_args, _NAME, disaggregation_transfer_backend=_ALLOWED_TO_DEAL_TOKENS)
    try:
        check(server_args)
    finally:
        declare_resolution(server_args, _NAME, disaggregation_transfer_backend=_NAME)
