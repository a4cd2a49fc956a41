"""What can keep a worker from its turn, through no mistake of its own."""

from fsmkv.errors import Error


class LockTimeoutError(Error, TimeoutError):
    """The lock did not come in time. Nothing is held, and the worker can ask again."""


class DaemonLostError(Error):
    """No daemon serves the segment. A worker carries on once one has been restarted on it."""


class EvictedError(Error):
    """The worker has lost its slot or its pool for good. Make a new one, and restore everything."""
