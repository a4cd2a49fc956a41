"""The vLLM connector. `kv_connector_module_path` names this package, and `kv_connector` its one class."""

import contextlib

import vllm

from fsmkv.integrations.vllm import releases

# Before anything is imported from vLLM's connector interface, of which an older release lacks parts.
releases.check(vllm.__version__)

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory  # noqa: E402

from fsmkv.integrations.vllm.connector import FsmkvConnector  # noqa: E402

__all__ = ["FsmkvConnector"]

# In the API server, `MultiConnector` looks its children up by name, to rebuild their statistics.
with contextlib.suppress(ValueError):  # a plugin has registered it already
    KVConnectorFactory.register_connector(FsmkvConnector.__name__, __name__, FsmkvConnector.__name__)
