"""Recording a core's events, replaying them through that core, and explaining what they show."""

import pkgutil
from typing import TYPE_CHECKING

__all__ = ["Breach", "Divergence", "NotATraceError", "Process", "Replay", "Stay", "Story", "replay"]

if TYPE_CHECKING:
    from fsmkv.trace.checking.breach import Breach
    from fsmkv.trace.replaying.reader import NotATraceError
    from fsmkv.trace.replaying.rerun import Divergence
    from fsmkv.trace.replaying.summary import Process, Replay
    from fsmkv.trace.replaying.together import replay
    from fsmkv.trace.story import Stay, Story
else:
    _HOMES = {
        "Breach": "checking.breach",
        "Divergence": "replaying.rerun",
        "NotATraceError": "replaying.reader",
        "Process": "replaying.summary",
        "Replay": "replaying.summary",
        "Stay": "story",
        "Story": "story",
        "replay": "replaying.together",
    }

    def __getattr__(name: str) -> object:
        """Every engine imports the recorder, and should not pay for replay with it."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
