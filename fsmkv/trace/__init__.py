"""Recording a core's events, replaying them through that core, and explaining what they show."""

import pkgutil
from typing import TYPE_CHECKING

__all__ = [
    "Breach",
    "Divergence",
    "NotATraceError",
    "Part",
    "Process",
    "Replay",
    "Stall",
    "Stay",
    "Story",
    "Wait",
    "replay",
]

if TYPE_CHECKING:
    from fsmkv.trace.check import Breach
    from fsmkv.trace.reader import NotATraceError
    from fsmkv.trace.rerun import Divergence, Process, Replay, replay
    from fsmkv.trace.stalls import Stall
    from fsmkv.trace.story import Part, Stay, Story, Wait
else:
    _HOMES = {
        "Breach": "check",
        "Divergence": "rerun",
        "NotATraceError": "reader",
        "Process": "rerun",
        "Replay": "rerun",
        "Part": "story",
        "Stay": "story",
        "Story": "story",
        "Wait": "story",
        "Stall": "stalls",
        "replay": "rerun",
    }

    def __getattr__(name: str) -> object:
        """Every engine imports the recorder, and should not pay for replay with it."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
