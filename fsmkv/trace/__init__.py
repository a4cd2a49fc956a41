"""Recording an engine's events, replaying them through the core, and explaining what they show."""

from fsmkv.trace.reader import NotATraceError
from fsmkv.trace.replaying import Replay, replay

__all__ = ["NotATraceError", "Replay", "replay"]
