"""A real engine's parts, assembled: sockets, threads, memory and the clock."""

import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from fsmkv import transports
from fsmkv.entities import events
from fsmkv.entities.records import Core, Settings
from fsmkv.errors import Error
from fsmkv.gpu.events import as_event
from fsmkv.layout.layout import Layout
from fsmkv.runtime.completions import Completion, Completions
from fsmkv.runtime.driver import Driver
from fsmkv.runtime.handshake import UNCHECKED_PAYLOAD, Hello
from fsmkv.runtime.negotiation import Identity
from fsmkv.runtime.progress import ProgressThread
from fsmkv.runtime.service import Answer, Fence, Service
from fsmkv.trace.record import Recorder, Writer
from fsmkv.transports import descriptors
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.memory import Memory, Order, allocate


class LiveService(Service):
    def __init__(
        self,
        settings: Settings,
        listener: socket.socket,
        address: str,
        factories: tuple[transports.TransportFactory, ...],
        secret: bytes,
        trace: tuple[Path, int] | None,
        *,
        checksum: bool,
        trusts_all: bool,
    ) -> None:
        super().__init__(settings)
        self.address = address
        self._forked = False
        self._recorder: Recorder | None = None
        with ExitStack() as on_failure:
            on_failure.enter_context(listener)
            try:
                self._copy_engine = copy_engine = CopyEngine()
                on_failure.callback(copy_engine.close)
                # Where it listens says nothing of where its peers are, since it may dial them.
                self._transports = transports.start(
                    factories, copy_engine, loopback_only=not (secret or trusts_all), checksum=checksum
                )
                names = tuple(transport.name for transport in self._transports)
                features = () if checksum else (UNCHECKED_PAYLOAD,)
                hello = Hello(secrets.token_hex(8), address, settings.lease, names, features=features)
                core = Core(settings)
                if trace:
                    self._recorder = Recorder(*trace)
                    on_failure.callback(self._recorder.close, "the engine did not start")
                    descriptors.on_fork(self._recorder.writer, Writer.close_descriptor)
                    self._recorder.begin(core, hello.incarnation, address, time.monotonic(), time.time())
                identity = Identity(hello, secret, self._transports, trusts_all)
                self._progress = ProgressThread(
                    lambda board: Driver(
                        core,
                        self._inbox,
                        board,
                        listener,
                        identity,
                        copy_engine,
                        self.new_number,
                        self._recorder,
                    )
                )
            except (OSError, RuntimeError) as problem:
                raise Error(f"the engine cannot start: {problem}") from None
            on_failure.pop_all()
        self._inbox.waiting = self._progress.driver.board
        descriptors.on_fork(self, LiveService._note_fork)
        self._if_dropped = descriptors.if_dropped(
            self, f"fsmkv.Engine at {address}", self._progress.stop_soon
        )

    def feed(self, event: events.Event) -> bool:
        return self.driver.submit(event)

    def look(self, question: Callable[[Core], Answer]) -> Answer:
        return self.driver.look(question)

    def start(self, slot: Completion, event: events.Event) -> None:
        super().start(slot, event)
        if slot.group and not self._would_wait_for_itself():
            # The call may have taken over a failure of its group's, and another thread may be carrying that
            # out. A poll that came first would give the outcome while the operation still had none.
            while not (slot.outcome or self.look(lambda core: core.record_of(slot.number))):
                time.sleep(0.0001)

    def allocate(self, layout: Layout, blocks: int, order: Order) -> Memory:
        return allocate(layout, blocks, order, shared=any(each.maps_caches for each in self._transports))

    def hold_memory(self, cache: int, memory: Memory) -> None:
        self._copy_engine.add_cache(cache, memory)
        for transport in self._transports:
            transport.add_cache(cache)

    def drop_memory(self, cache: int) -> None:
        for transport in self._transports:
            transport.remove_cache(cache)
        self._copy_engine.remove_cache(cache)

    def close_when_dropped(self, cache: object, number: int) -> None:
        service, inbox, soon = weakref.ref(self), self._inbox, self._progress.call_soon

        def close() -> None:
            if alive := service():
                alive.close_cache(number)

        weakref.finalize(cache, soon, partial(inbox.when_unused, number, partial(soon, close))).atexit = False

    def as_event(self, after: object) -> Any:
        return as_event(after)

    def watch_event(self, fence: Fence) -> None:
        self._copy_engine.watch(fence.number, fence.event)

    @property
    def inbox(self) -> Completions:
        self._require_own_process()
        return self._inbox

    @property
    def fault(self) -> str | None:
        return self.driver.fault

    def statistics(self) -> dict[str, Any]:
        statistics = super().statistics()
        for transport in self._transports:
            statistics |= transport.statistics()
        if self._recorder:
            fault = self._recorder.writer.fault
            statistics["trace"] = f"stopped, as {fault}" if fault else "recording"
        return statistics

    def close(self, timeout: float | None) -> None:
        if self._forked:
            return
        self.closing = True
        if self._would_wait_for_itself():
            threading.Thread(target=self.close, args=(timeout,), name="fsmkv-close", daemon=True).start()
            return
        try:
            if timeout != 0 and self.feed(events.DrainCalled()):
                self.driver.drained.wait(timeout)
        finally:
            self._if_dropped.detach()
            self._progress.stop()

    @property
    def driver(self) -> Driver:
        self._require_own_process()
        return self._progress.driver

    def _would_wait_for_itself(self) -> bool:
        """Whether this thread, in a signal handler or a finaliser, has engine work further up its stack."""
        return self._progress.is_current or self.driver.is_interrupted

    def _require_own_process(self) -> None:
        if self._forked:
            raise Error("an engine cannot be used after a fork: make a new one in this process")

    def _note_fork(self) -> None:
        self._forked = True
