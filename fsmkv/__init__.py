"""Moves an LLM's KV cache from prefill to decode processes, and owns the lifecycle of that move."""

import logging

from fsmkv.entities.outcome import Outcome, Status
from fsmkv.errors import Error
from fsmkv.layout.layout import Layout
from fsmkv.runtime.api.cache import Cache
from fsmkv.runtime.api.engine import Engine
from fsmkv.runtime.api.operation import Operation
from fsmkv.runtime.api.transceiver import Transceiver

__all__ = ["Cache", "Engine", "Error", "Layout", "Operation", "Outcome", "Status", "Transceiver"]

logging.getLogger("fsmkv.runtime").addHandler(logging.NullHandler())
