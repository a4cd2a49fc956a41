"""One host's shared-memory protocols. `Engine` does not need them."""

from fsmkv.node.sharing.errors import DaemonLostError, EvictedError, LockTimeoutError
from fsmkv.node.sharing.pools import Pool
from fsmkv.node.sharing.worker import Hold, Worker

__all__ = ["DaemonLostError", "EvictedError", "Hold", "LockTimeoutError", "Pool", "Worker"]
