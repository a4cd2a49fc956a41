"""Feeds events to the core, and carries out its effects."""

import asyncio
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from fsmkv.entities import effects, events
from fsmkv.entities.core import Core
from fsmkv.entities.records import Feed
from fsmkv.errors import Error
from fsmkv.handlers.dispatch import step
from fsmkv.runtime.inbox import Inbox
from fsmkv.runtime.meeting import Identity
from fsmkv.runtime.network import Network
from fsmkv.trace.recorder import Recorder
from fsmkv.transports.host import explain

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
        listener: socket.socket,
        identity: Identity,
        new_number: Callable[[], int],
        recorder: Recorder | None,
    ) -> None:
        self.drained = threading.Event()
        self._stopped = threading.Event()
        self.halted = asyncio.Event()
        self.fault: str | None = None
        self._core = core
        self._inbox = inbox
        self._recorder = recorder
        self._host = identity.host
        self._loop = asyncio.get_running_loop()
        self._core_lock = threading.RLock()
        self._events: deque[events.Event] = deque()  # the one being stepped, and any that interrupted it
        self._performer = 0  # the thread that is carrying out effects
        self._effects: deque[effects.Effect] = deque()
        self._accepting = True
        self._timer: asyncio.TimerHandle | None = None
        self._network = Network(listener, identity, new_number, self.submit)
        self._loop.add_reader(self._host.fileno(), self._on_workers_news)
        self._performers: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Dial: lambda dial: self._network.dial(dial.link, dial.address),
            effects.Tell: self._tell,
            effects.Disconnect: self._disconnect,
            effects.Expose: self._use_path,
            effects.Attach: self._use_path,
            effects.Detach: self._use_path,
            effects.Read: self._start_job,
            effects.Send: self._start_job,
            effects.CopyLocally: lambda copy: self._host.copy(copy.job, copy.sources, copy.targets),
            effects.Stop: lambda stop: self._host.stop(stop.job),
            effects.Wake: lambda wake: self._loop.call_soon_threadsafe(self._set_timer, wake.at),
            effects.Report: inbox.on_report,
            effects.Announce: inbox.on_announce,
            effects.Adopt: inbox.on_adopt,
            effects.Drained: lambda _: self.drained.set(),
            effects.Stopped: lambda _: self._stopped.set(),
        }

    def submit(self, event: events.Event) -> bool:
        """False if the engine has stopped. Raises `Error` for a caller's mistake."""
        mistake: Error | None = None
        began = performs = False
        try:
            with self._core_lock:
                if not self._accepting:
                    return False
                if self._events:
                    self._postpone(event)
                    return True
                began = True
                mistake = self._step(event)
                if self._effects and not self._performer:
                    performs, self._performer = True, threading.get_ident()
            if performs:
                self._perform()
        except BaseException as fault:
            if began:
                self.abort(fault)
            if performs and self._performer == threading.get_ident():
                self._performer = 0
            raise
        if mistake:
            raise mistake
        return True

    @property
    def is_interrupted(self) -> bool:
        """Whether this thread, now in a signal handler or a finaliser, is also amid engine work."""
        locks: Any = self._core_lock, self._inbox.lock
        return self._performer == threading.get_ident() or any(lock._is_owned() for lock in locks)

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

    def shut_down(self) -> None:
        """Cancel what is open, and return once it has ended and the peers have been told."""
        if self.submit(events.ShutdownCalled()):
            self._stopped.wait()

    def halt(self) -> None:
        """Take no more events, and have the progress thread wind up."""
        with self._core_lock:
            if self._accepting:
                self._accepting = False
                self._loop.call_soon_threadsafe(self.halted.set)

    async def wind_up(self) -> None:
        """Once this returns, no thread touches a cache and no peer can confirm a read."""
        while self._performer:
            await asyncio.sleep(0.001)
        self._loop.remove_reader(self._host.fileno())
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
            self._stopped.set()

    def _postpone(self, event: events.Event) -> None:
        """This thread is in mid-step further up its stack, and has run a signal handler or a finaliser."""
        if not isinstance(event, _CAN_BE_POSTPONED):
            raise _InterruptingError("this call cannot be made from a signal handler or a finaliser")
        self._events.append(event)

    def _step(self, event: events.Event) -> Error | None:
        """Returns the caller's mistake, if the event was one. Those postponed have nobody to tell."""
        mistake = None
        self._events.append(event)
        while self._events:
            try:
                turn = step(self._core, time.monotonic(), self._events[0])
            except _InterruptingError:
                raise  # out of the handler, and into the middle of this step
            except Error as problem:
                mistake = problem if self._events[0] is event else mistake
            else:
                self._effects.extend(turn.effects)
                if self._recorder:
                    self._recorder.record(self._events[0], turn)
            self._events.popleft()
        return mistake

    def _perform(self) -> None:
        """One thread at a time does so, and takes on the effects that others add meanwhile."""
        while True:
            while self._effects and self._accepting:
                effect = self._effects.popleft()
                self._performers[type(effect)](effect)
            with self._core_lock:
                if not (self._effects and self._accepting):
                    self._performer = 0
                    return

    def _tell(self, tell: effects.Tell) -> None:
        self._network.connections[tell.link].channel.send(tell.message)

    def _disconnect(self, disconnect: effects.Disconnect) -> None:
        self._network.disconnect(disconnect.link)
        if disconnect.fault:
            log.warning("A link has ended: %s.", disconnect.fault)

    def _use_path(self, effect: effects.Expose | effects.Attach | effects.Detach) -> None:
        path = self._network.connections[effect.link].path
        match effect:
            case effects.Expose():
                path.expose(effect.cache)
            case effects.Attach():
                path.attach(effect.cache)
            case effects.Detach():
                path.detach(effect.cache)

    def _start_job(self, effect: effects.Read | effects.Send) -> None:
        path = self._network.connections[effect.link].path
        if isinstance(effect, effects.Send):
            path.send(effect.job, effect.tag, effect.sources)
        elif path.read(effect.job, effect.sources, effect.targets):
            self.submit(events.SendNeeded(effect.job))

    def _on_workers_news(self) -> None:
        for number, error in self._host.finished():
            failure = explain(error) if error else None
            if owner := self._core.jobs.get(number):
                if error and isinstance(owner, Feed):
                    self._network.catch_up(owner.link.id)  # the source may have said why
                self.submit(events.JobEnded(number, failure, is_local=isinstance(error, str)))
            elif number in self._core.gates:
                self.submit(events.GatePassed(number, failure))
            elif failure:
                self._network.on_path_broke(number, failure)

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        # The second hop lets the sockets be read first. Else, after a pause of this process, leases would
        # be judged while the beats that renew them lay unread.
        self._timer = self._loop.call_at(at, self._loop.call_later, 0, self.submit, events.Tick())
