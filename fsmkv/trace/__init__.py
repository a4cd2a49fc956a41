"""Recording a core's events, replaying them through that core, and explaining what they show."""

import pkgutil
from typing import TYPE_CHECKING

__all__ = ["Breach", "Divergence", "NotATraceError", "Process", "Replay", "Stage", "Story", "replay"]

if TYPE_CHECKING:
    from fsmkv.trace.reader import NotATraceError
    from fsmkv.trace.replaying import Process, Replay, replay
    from fsmkv.trace.rerun import Divergence
    from fsmkv.trace.stories import Stage, Story
    from fsmkv.trace.watch import Breach
else:
    _HOMES = {
        "Breach": "watch",
        "Divergence": "rerun",
        "NotATraceError": "reader",
        "Process": "replaying",
        "Replay": "replaying",
        "Stage": "stories",
        "Story": "stories",
        "replay": "replaying",
    }

    def __getattr__(name: str) -> object:
        """Every engine imports the recorder, and should not pay for replay with it."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
