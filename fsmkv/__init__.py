"""Moves an LLM's KV cache from prefill to decode processes, and owns the lifecycle of that move."""

import logging

from fsmkv.entities.outcome import Offered, Outcome, Status
from fsmkv.errors import Error
from fsmkv.layout.layout import Layout
from fsmkv.runtime.cache import Cache
from fsmkv.runtime.engine import Engine, Transceiver
from fsmkv.runtime.operation import Operation

__all__ = ["Cache", "Engine", "Error", "Layout", "Offered", "Operation", "Outcome", "Status", "Transceiver"]

logging.getLogger("fsmkv.runtime").addHandler(logging.NullHandler())
