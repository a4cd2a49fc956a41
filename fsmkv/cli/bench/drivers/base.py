"""The two halves that every contender supplies."""

import importlib
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, Protocol

from fsmkv.cli.bench.errors import UnavailableError
from fsmkv.cli.bench.pools import Pool
from fsmkv.cli.bench.workloads import Transfer


class Sender(Protocol):
    """Owns the source pool, in the prefill process. The defaults suit memory that is read one-sidedly."""

    pool: Pool
    contact: Any  # What the receiver needs in order to reach the pool.

    def meet(self, contact: Any) -> None:
        """Learn the receiver's `contact`, before the first turn."""
        return

    def offer(self, transfers: list[Transfer]) -> None:
        """Get ready for a turn's transfers. This is not timed."""
        return

    def serve(self, decode: Connection) -> None:
        """Do the source's share of the turn, which is over when `decode` is readable."""
        return

    def close(self) -> None:
        """Release whatever would outlive the process."""
        return


class Receiver(Protocol):
    """Owns the destination pool, in the decode process."""

    pool: Pool
    contact: Any = None  # Only a sender that writes needs one.

    def pull(self, transfer: Transfer) -> None:
        """Go from block ids to delivered bytes. This call is what is timed."""

    def close(self) -> None:
        """Release whatever would outlive the process."""
        return


def load(module: str, advice: str) -> ModuleType:
    """Import a peer. One that is installed but does not load is skipped."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnavailableError(f"does not load ({error}); {advice}") from error
