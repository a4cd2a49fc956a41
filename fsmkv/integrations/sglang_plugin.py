"""The entry point by which SGLang knows the backend's name.

Every SGLang process runs it, of any release, so it leaves the backend's package to a server that asks for it.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import sglang
from packaging.version import InvalidVersion, Version

import fsmkv

_NAME = "fsmkv"
_FLAG = "--disaggregation-transfer-backend"
_OLDEST, _NEWEST_TESTED = Version("1.0.1"), Version("1.0.1")
_CLASSES = {"manager": "Manager", "sender": "Sender", "receiver": "Receiver", "bootstrap_server": "Directory"}
# Of the backends that SGLang allows decode context parallelism, this one is allowed nothing else by name.
_ALLOWED_TO_DEAL_TOKENS = "mori"

_logger = logging.getLogger("sglang.fsmkv")


def register() -> None:
    try:
        _check_release(sglang.__version__)
        _plug_in()
    except Exception as problem:
        message = f"fsmkv's transfer backend cannot be used with SGLang {sglang.__version__}: {problem}"
        # SGLang would only log an exception, and then call the backend an invalid choice.
        if f" {_FLAG} {_NAME} " in f" {' '.join(sys.argv)} ".replace("=", " "):
            raise SystemExit(message) from problem
        _logger.error(message)


def _check_release(version: str) -> None:
    """The scheduler uses more of a backend than its base classes say, and any release may use more."""
    release = _release(version)
    if release and release < _OLDEST:
        raise fsmkv.Error(f"it needs SGLang {_OLDEST} or newer")
    if not release or release > _NEWEST_TESTED:
        _logger.warning(
            "fsmkv's transfer backend has been tested with SGLang %s, and this is SGLang %s",
            _NEWEST_TESTED,
            version,
        )


def _release(version: str) -> Version | None:
    """A build from a clone without tags is `0.0.0.dev...`, whatever its age."""
    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        return None
    return release if any(release.release) else None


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
