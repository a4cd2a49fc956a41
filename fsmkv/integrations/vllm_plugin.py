"""The entry point by which vLLM knows the connector's name.

Every vLLM process runs it, of any release, so it leaves the connector's package to a server that asks for it.
"""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory


def register() -> None:
    with contextlib.suppress(ValueError):  # it is registered already
        KVConnectorFactory.register_connector("FsmkvConnector", "fsmkv.integrations.vllm", "FsmkvConnector")
