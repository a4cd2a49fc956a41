"""The vLLM connector. `kv_connector_module_path` names this package, and `kv_connector` its one class."""

import vllm

import fsmkv

_RELEASE = "0.35"

# Before anything is imported from vLLM's connector interface, which changes with every release.
if not vllm.__version__.startswith(f"{_RELEASE}."):
    raise fsmkv.Error(f"fsmkv's connector is for vLLM {_RELEASE}, and this is vLLM {vllm.__version__}")

from fsmkv.integrations.vllm.connector import FsmkvConnector  # noqa: E402

__all__ = ["FsmkvConnector"]
