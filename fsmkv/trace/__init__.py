"""Recording a core's events, replaying them through that core, and explaining what they show."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fsmkv.trace.reader import NotATraceError
    from fsmkv.trace.replaying import Replay, replay
else:

    def __getattr__(name: str) -> object:
        """Every engine imports the recorder, and should not pay for replay with it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "reader" if name == "NotATraceError" else "replaying"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)


__all__ = ["NotATraceError", "Replay", "replay"]
