"""Feeds events to the core, and hands its effects to the performer."""

import asyncio
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from fsmkv.entities import events
from fsmkv.entities.core import Core
from fsmkv.entities.effects import Effect
from fsmkv.errors import Error
from fsmkv.handlers.dispatch import step
from fsmkv.runtime.control.meeting import Identity
from fsmkv.runtime.control.network import Network
from fsmkv.runtime.outcomes.inbox import Inbox
from fsmkv.runtime.performer import Performer
from fsmkv.runtime.switchboard import Switchboard
from fsmkv.trace.recording.recorder import Recorder

Result = TypeVar("Result")
log = logging.getLogger("fsmkv.runtime")

_CAN_BE_POSTPONED = (
    events.CancelCalled,
    events.CacheClosed,
    events.DeclineCalled,
    events.RefuseCalled,
    events.BackedOut,
    events.Collected,
)


class _InterruptingError(Error):
    pass


class Driver:
    """The core runs under one lock, on whichever thread brings the event. Effects run in order outside it.

    Made on the progress thread.
    """

    def __init__(
        self,
        core: Core,
        inbox: Inbox,
        board: Switchboard,
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        recorder: Recorder | None,
    ) -> None:
        self.board = board
        self.halted = asyncio.Event()
        self.fault: str | None = None
        self._core = core
        self._inbox = inbox
        self._recorder = recorder
        self._host = identity.host
        self._loop = asyncio.get_running_loop()
        self._core_lock = threading.RLock()
        self._events: deque[events.Event] = deque()  # those being stepped, and any that interrupted them
        self._effects: list[Effect] = []
        self._performing_thread = 0
        self._accepting = True
        self._network = Network(listener, identity, new_number, board, self.submit)
        self._performer = Performer(core, inbox, board, self._network, self._host, self.submit)
        self.drained, self.stopped = self._performer.drained, self._performer.stopped
        board.on_fault, board.is_amid_work = self.abort, self._holds_a_lock
        board.takes_stand_ins = not self._host.depot  # whose library belongs to the progress thread

    def submit(self, *batch: events.Event) -> bool:
        """False if the engine has stopped. Raises `Error` for a caller's mistake."""
        mistake: Error | None = None
        began = performs = False
        try:
            with self._core_lock:
                if not self._accepting:
                    return False
                if self._events:
                    self._postpone(batch)
                    return True
                began = True
                mistake = self._step(batch)
                performs = not self._performing_thread
                effects = self._take_effects() if performs else []
            while effects:  # one thread at a time does so, and takes on those that others add meanwhile
                self._performer.perform(effects)
                with self._core_lock:
                    effects = self._take_effects()
        except BaseException as fault:
            if began:
                self.abort(fault)
            if performs and self._performing_thread == threading.get_ident():
                self._performing_thread = 0
            raise
        if mistake:
            raise mistake
        return True

    @property
    def is_interrupted(self) -> bool:
        """Whether this thread, now in a signal handler or a finaliser, is also amid engine work."""
        threads = self._performing_thread, self.board.poller.stand_in()
        return threading.get_ident() in threads or self._holds_a_lock()

    def look(self, question: Callable[[Core], Result]) -> Result:
        with self._core_lock:
            return question(self._core)

    def abort(self, fault: BaseException) -> None:
        """After a bug or an interrupt in mid-step the records cannot be trusted, so everything ends."""
        if self.fault is None:
            self.fault = f"the engine stopped after {fault!r} interrupted its work"
            level = logging.CRITICAL if isinstance(fault, Exception) else logging.INFO
            log.log(level, "The engine has stopped, and its open operations fail.", exc_info=fault)
        self.halt()

    def halt(self) -> None:
        """Take no more events, and have the progress thread wind up."""
        with self._core_lock:
            if self._accepting:
                self._accepting = False
                self._loop.call_soon_threadsafe(self.halted.set)

    async def wind_up(self) -> None:
        """Once this returns, no thread touches a cache and no peer can confirm a read."""
        await self.board.dismiss_stand_ins()
        while self._performing_thread:
            await asyncio.sleep(0.001)
        self.board.ignore(self._host.fileno())
        try:
            await self._network.close()
            if self._host.depot:
                await self._host.depot.close()
        finally:
            self._host.close()
            self._inbox.close(self.fault)
            if self._recorder:
                self._recorder.close(self.fault)
            self.drained.set()
            self.stopped.set()

    def _holds_a_lock(self) -> bool:
        core: Any = self._core_lock
        inbox: Any = self._inbox.lock
        return bool(core._is_owned() or inbox._is_owned() or self.board.is_in_a_listener())

    def _postpone(self, batch: tuple[events.Event, ...]) -> None:
        """This thread is in mid-step further up its stack, and has run a signal handler or a finaliser."""
        if not all(isinstance(event, _CAN_BE_POSTPONED) for event in batch):
            raise _InterruptingError("this call cannot be made from a signal handler or a finaliser")
        self._events += batch

    def _step(self, batch: tuple[events.Event, ...]) -> Error | None:
        """Returns the caller's mistake, if the first event was one. Those postponed have nobody to tell."""
        mistake = None
        self._events += batch
        while self._events:
            event = self._events[0]
            try:
                turn = step(self._core, time.monotonic(), event)
            except _InterruptingError:
                raise  # out of the handler, and into the middle of this step
            except Error as problem:
                mistake = problem if event is batch[0] else mistake
            else:
                self._effects += turn.effects
                if self._recorder:
                    self._recorder.record(event, turn)
            self._events.popleft()
        return mistake

    def _take_effects(self) -> list[Effect]:
        """Needs the lock. This thread is to perform them; or if there are none, to perform no more."""
        effects, self._effects = self._effects if self._accepting else [], []
        self._performing_thread = threading.get_ident() if effects else 0
        return effects
