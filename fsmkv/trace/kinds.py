"""The kinds of core that a trace can be of, by the name in its header."""

from fsmkv.trace.kind import ENGINE, Kind
from fsmkv.trace.sharing import DAEMON_KIND, WORKER_KIND
from fsmkv.trace.signals import RELAY

_ALL = [
    ENGINE,
    DAEMON_KIND,
    WORKER_KIND,
    RELAY,
]

KINDS: dict[str, Kind] = {kind.name: kind for kind in _ALL}
