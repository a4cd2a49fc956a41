"""The kinds of core that a trace can be of."""

from fsmkv.trace.checking.node import NodeCheck
from fsmkv.trace.checking.sharing import DaemonCheck, WorkerCheck
from fsmkv.trace.checking.signals import RelayCheck
from fsmkv.trace.recording.kind import ENGINE, Kind
from fsmkv.trace.recording.node_kinds import DAEMON_KIND, RELAY, WORKER_KIND

# Each of these is checked alone, and engines together.
NODE_CHECKS: dict[Kind, type[NodeCheck]] = {
    DAEMON_KIND: DaemonCheck,
    WORKER_KIND: WorkerCheck,
    RELAY: RelayCheck,
}

KINDS = {kind.name: kind for kind in (ENGINE, *NODE_CHECKS)}  # by the name in a header
