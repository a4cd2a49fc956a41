"""How a caller waits for an outcome."""

import threading
from _thread import LockType

Arrival = LockType  # held until what is awaited has come


def awaited() -> Arrival:
    arrival = threading.Lock()
    arrival.acquire()
    return arrival


class Waiting:
    """The plain way. `Switchboard` has the caller work meanwhile."""

    def sleep(self, arrival: Arrival, timeout: float) -> None:
        arrival.acquire(timeout=timeout)

    def wake(self, arrival: Arrival) -> None:
        arrival.release()

    def glance(self) -> None:
        """For a caller that will not wait."""
