"""One host's shared-memory protocols. `Engine` does not need them."""

from fsmkv.node.pools import Pool
from fsmkv.node.segment import DaemonLostError, EvictedError, LockTimeoutError
from fsmkv.node.worker import Hold, Worker

__all__ = ["DaemonLostError", "EvictedError", "Hold", "LockTimeoutError", "Pool", "Worker"]
