"""The vLLM connector. `kv_connector` names its one class.

P is the server that computes a prompt, and D the one that decodes it.
"""

import vllm
from vllm.logger import init_logger

from fsmkv.integrations.servers import check_release

# Before anything is imported from vLLM's connector interface, of which an older release lacks parts.
check_release("vLLM", vllm.__version__, oldest="0.36", newest_tested="0.36", logger=init_logger("vllm.fsmkv"))

from fsmkv.integrations.vllm.connector import FsmkvConnector  # noqa: E402
from fsmkv.integrations.vllm_plugin import register  # noqa: E402

__all__ = ["FsmkvConnector"]

# `MultiConnector` looks its children up by name even if they have a module path, and plugins may be off.
register()
