"""The daemon and its workers, as they run in production, on a simulated host that fails at every store."""

from fsmkv.testing.sharing.scenes import simulate

__all__ = ["simulate"]
