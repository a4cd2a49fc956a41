"""A running engine's parts, assembled. `Engine`, `Cache` and `Operation` are its faces."""

import atexit
import itertools
import secrets
import socket
from contextlib import ExitStack

from fsmkv.entities import events
from fsmkv.entities.core import Core, Settings
from fsmkv.entities.limits import MAX_OPEN_CACHES
from fsmkv.errors import Error
from fsmkv.runtime.driver import Driver
from fsmkv.runtime.handshake import Hello
from fsmkv.runtime.inbox import Inbox, Slot
from fsmkv.runtime.meeting import Identity
from fsmkv.runtime.progress import ProgressThread
from fsmkv.transports import descriptors
from fsmkv.transports.host import Host
from fsmkv.transports.memory import Memory


class Service:
    def __init__(
        self,
        listener: socket.socket,
        address: str,
        settings: Settings,
        transports: tuple[str, ...],
        secret: bytes,
    ) -> None:
        self.new_number = itertools.count(2, 2).__next__
        self._forked = self._closing = False
        self._inbox = Inbox()
        with ExitStack() as on_failure:
            on_failure.enter_context(listener)
            try:
                self._host = Host()
                on_failure.callback(self._host.close)
                identity = Identity(
                    Hello(secrets.token_hex(8), address, settings.lease, transports), secret, self._host
                )
                self._progress = ProgressThread(
                    lambda: Driver(Core(settings), self._inbox, listener, identity, self.new_number),
                    self._inbox,
                )
            except (OSError, RuntimeError) as problem:
                raise Error(f"the engine cannot start: {problem}") from None
            on_failure.pop_all()
        descriptors.on_fork(self, Service._note_fork)
        atexit.register(self.close, 0.0)

    @property
    def driver(self) -> Driver:
        self._require_own_process()
        return self._progress.driver

    @property
    def inbox(self) -> Inbox:
        self._require_own_process()
        return self._inbox

    def require_open(self) -> None:
        if self.driver.fault or self._closing:
            raise Error(self.driver.fault or "the engine is closed")

    def submit(self, event: events.Event) -> None:
        if not self.driver.submit(event):
            raise Error(self.driver.fault or "the engine is closed")

    def start(self, slot: Slot, event: events.Event) -> None:
        self.require_open()
        self._inbox.open(slot)
        try:
            self.submit(event)
        except Error:
            self._inbox.abandon(slot)
            raise

    def add_cache(self, memory: Memory) -> int:
        if len(self._host.memories) >= MAX_OPEN_CACHES:
            memory.close()
            raise Error(f"the limit of {MAX_OPEN_CACHES:,} open caches is reached")
        number = self.new_number()
        self._host.add(number, memory)
        self._inbox.add_cache(number)
        return number

    def close_cache(self, number: int) -> None:
        if self.inbox.remove_cache(number):
            self.driver.submit(events.CacheClosed(number))
            self._host.remove(number)

    def close(self, timeout: float | None) -> None:
        if self._forked:
            return
        self._closing = True
        if self._progress.is_current or self.driver.is_interrupted:
            # Waiting here would be waiting for ourselves, so the progress thread finishes alone.
            self.driver.halt()
            return
        try:
            if timeout != 0 and self.driver.submit(events.DrainCalled()):
                self.driver.drained.wait(timeout)
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        try:
            self.driver.shut_down()
        finally:
            self._progress.stop()
            atexit.unregister(self.close)

    def _require_own_process(self) -> None:
        if self._forked:
            raise Error("an engine cannot be used after a fork: make a new one in this process")

    def _note_fork(self) -> None:
        self._forked = True
