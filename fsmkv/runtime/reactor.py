"""Hears of peers' messages and ended jobs, on the progress thread or on a caller's that is waiting anyway."""

import asyncio
import selectors
import threading
import time
from collections.abc import Callable
from typing import Any

from fsmkv import native
from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.runtime.completions import Arrival, Waiting
from fsmkv.transports import descriptors


class Reactor(selectors.EpollSelector, Waiting):
    """The progress loop's selector. The descriptors that it `listen`s to bypass the loop.

    A caller that stands in for the progress thread saves a hand-over between threads at each message.
    """

    def __init__(self) -> None:
        super().__init__()
        self._loop_descriptor = self.fileno()
        try:
            self.poller = native.Poller(self._loop_descriptor)
        except OSError:
            super().close()
            raise
        self.lock: Any = threading.RLock()  # held while listeners run
        self.takes_stand_ins = False
        self.is_amid_work: Callable[[], bool] = lambda: False  # true only in a finaliser or a signal handler
        self.on_fault: Callable[[BaseException], object] = lambda fault: None
        self._listeners: dict[int, Callable[[], object]] = {}
        # A forked child closes the loop's descriptors, as closing the loop would edit the parent's.
        descriptors.on_fork(self, Reactor.close)

    def listen(self, descriptor: int, listener: Callable[[], object]) -> None:
        """Call `listener`, on any one thread, while the descriptor is readable and now and then besides."""
        self._listeners[descriptor] = listener
        self.poller.add(descriptor)

    def ignore(self, descriptor: int) -> None:
        """Once this returns, its listener is not running on another thread."""
        with self.lock:
            if self._listeners.pop(descriptor, None):
                self.poller.remove(descriptor)

    def is_in_a_listener(self) -> bool:
        """Whether this thread is hearing some news, and so is not in a call that must return at once."""
        return bool(self.lock._is_owned())

    def catch_up(self) -> None:
        """Hear what is ready now, whoever else is about to."""
        for _ in range(len(self._listeners) // native.DESCRIPTORS_A_LOOK + 1):
            self._hear(self.poller.look())

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = self.poller.wait(MAX_SECONDS if timeout is None else timeout)
        if ready:
            self._hear(ready)
        return super().select(0) if self._loop_descriptor in ready else []

    def sleep(self, arrival: Arrival, timeout: float) -> None:
        deadline, poller = time.monotonic() + timeout, self.poller
        if not self.is_amid_work():
            try:
                while arrival.locked() and timeout > 0 and self.takes_stand_ins and poller.take_over():
                    if ready := poller.wait_as_stand_in(timeout):
                        self._hear(ready)
                    timeout = deadline - time.monotonic()
            finally:
                poller.hand_back()
        if arrival.locked():
            super().sleep(arrival, max(0.0, timeout))

    def wake(self, arrival: Arrival) -> None:
        arrival.release()
        self.poller.ring()

    def glance(self) -> None:
        """A caller that polls without a pause would keep the GIL from the progress thread, 5 ms a time."""
        if self.poller.is_parked() or not self.takes_stand_ins or self.is_amid_work():
            return
        try:
            if self.poller.take_over() and self.lock.acquire(blocking=False):
                self._hear(self.poller.look())
        finally:
            try:
                self.lock.release()  # without asking first, as an interrupt could come between the two
            except RuntimeError:
                pass
            finally:
                self.poller.hand_back()

    async def dismiss_stand_ins(self) -> None:
        self.takes_stand_ins = False
        while self.poller.stand_in():
            self.poller.ring()
            await asyncio.sleep(0.001)

    def close(self) -> None:
        self.poller.close()
        super().close()

    def _hear(self, ready: list[int]) -> None:
        try:
            with self.lock:
                for descriptor in ready:
                    if listener := self._listeners.get(descriptor):
                        listener()
        except BaseException as fault:  # what it had read is lost
            self.on_fault(fault)
            if not isinstance(fault, Exception):
                raise
