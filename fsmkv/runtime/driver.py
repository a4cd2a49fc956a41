"""Feeds events to the core, and hands its effects to the performer."""

import asyncio
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from fsmkv.entities import effects, events
from fsmkv.entities.effects import Effect
from fsmkv.entities.messages import BEATS, AnyMessage, Fetch
from fsmkv.entities.records import Core, PullSource
from fsmkv.errors import Error
from fsmkv.handlers.dispatch import step
from fsmkv.jobs import explain
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.completions import Completions
from fsmkv.runtime.connection import Network, Submit
from fsmkv.runtime.negotiation import Identity
from fsmkv.runtime.reactor import Reactor
from fsmkv.trace.record import Recorder
from fsmkv.transports.copy_engine import CopyEngine

# Carries out the core's effects, and turns what comes of them into events.


# After a message an answer is likely. So whoever waits spins before it sleeps, unless a large job needs the
# cores, and the threads that copy give way to whoever has to answer.
SPIN_SECONDS = 0.0005
GIVE_WAY_SECONDS = 0.003
LARGE_JOB_BYTES = 1 << 20

log = logging.getLogger("fsmkv.runtime")


class Performer:
    """Made on the progress thread. One thread at a time may call `perform`."""

    def __init__(
        self,
        core: Core,
        inbox: Completions,
        board: Reactor,
        network: Network,
        copy_engine: CopyEngine,
        submit: Submit,
    ) -> None:
        self.drained = threading.Event()
        self.stopped = threading.Event()
        self._core = core
        self._board = board
        self._network = network
        self._copy_engine = copy_engine
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._outbox: dict[int, list[AnyMessage]] = {}  # by link
        self._large_jobs: set[int] = set()
        self._targets: dict[int, tuple[CopyPlan, ...]] = {}  # by job
        self._in_order: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Dial: lambda dial: network.dial(dial.link, dial.address),
            effects.LookUp: lambda look_up: network.look_up(look_up.operation, look_up.addresses),
            effects.SendMessage: lambda tell: self._outbox.setdefault(tell.link, []).append(tell.message),
            effects.Disconnect: self._disconnect,
            effects.Expose: lambda expose: network.path(expose.link).expose(expose.cache),
            effects.Attach: lambda attach: network.path(attach.link).attach(attach.cache),
            effects.Detach: lambda detach: network.path(detach.link).detach(detach.cache),
            effects.Read: self._read,
            effects.Send: self._send,
            effects.CopyLocally: self._copy,
            effects.Stop: lambda stop: copy_engine.jobs.stop(stop.job),
            effects.Wake: lambda wake: self._loop.call_soon_threadsafe(self._set_timer, wake.at),
        }
        # A caller may exit as soon as it hears, so these wait until the peers have been told.
        self._for_the_caller: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Report: inbox.on_report,
            effects.Announce: inbox.on_announce,
            effects.Adopt: inbox.on_adopt,
            effects.Drained: lambda _: self.drained.set(),
            effects.Stopped: lambda _: self.stopped.set(),
        }
        board.listen(copy_engine.jobs.fileno(), self._on_workers_news)

    def perform(self, batch: list[effects.Effect]) -> None:
        """In order, except that each link's messages go in one write."""
        first = batch[0]
        if type(first) is effects.Read and len(batch) == 1 and self._read_at_once(first):
            return
        news = []
        for effect in batch:
            if carry_out := self._in_order.get(type(effect)):
                carry_out(effect)
            else:
                news.append(effect)
        self._write()
        for effect in news:
            self._for_the_caller[type(effect)](effect)

    def _write(self) -> None:
        for link, messages in self._outbox.items():
            self._network.send(link, messages)
            last = messages[-1]
            if not (type(last) in BEATS or (type(last) is Fetch and last.tag in self._large_jobs)):
                self._board.poller.expect(0.0 if self._large_jobs else SPIN_SECONDS, GIVE_WAY_SECONDS)
        self._outbox.clear()

    def _disconnect(self, disconnect: effects.Disconnect) -> None:
        self._write()
        self._network.disconnect(disconnect.link)
        if disconnect.fault:
            log.warning("A link has ended: %s.", disconnect.fault)

    def _read_at_once(self, read: effects.Read) -> bool:
        """Not inside a caller's `ready()`, which must not wait for a copy."""
        path = self._network.path(read.link)
        if not (self._board.is_in_a_listener() and path.read_at_once(read.sources, read.targets)):
            return False
        self._submit(self._filled(read.job, read.targets))
        return True

    def _read(self, read: effects.Read) -> None:
        self._make_room_for(read.job, read.targets)
        self._targets[read.job] = read.targets
        if self._network.path(read.link).read(read.job, read.sources, read.targets):
            self._submit(events.SendNeeded(read.job))

    def _copy(self, copy: effects.CopyLocally) -> None:
        self._targets[copy.job] = copy.targets
        self._copy_engine.copy(copy.job, copy.sources, copy.targets)

    def _filled(self, job: int, targets: tuple[CopyPlan, ...]) -> events.JobEnded:
        """A queue of `torch.multiprocessing` moves a tensor later, perhaps after the call has looked."""
        try:
            self._copy_engine.memory.require_unmoved(targets)
        except Error as problem:
            return events.JobEnded(job, str(problem), is_local=True)
        return events.JobEnded(job)

    def _send(self, send: effects.Send) -> None:
        self._make_room_for(send.job, send.sources)
        self._network.path(send.link).send(send.job, send.tag, send.sources)

    def _make_room_for(self, job: int, walks: tuple[CopyPlan, ...]) -> None:
        if sum(map(self._copy_engine.memory.nbytes, walks)) > LARGE_JOB_BYTES:
            is_alone = len(self._core.pulls) + self._core.readers == 1
            self._board.poller.expect(0.0, 0.0 if is_alone else GIVE_WAY_SECONDS)
            self._large_jobs.add(job)

    def _on_workers_news(self) -> None:
        batch: list[events.Event] = []
        for number, error in self._copy_engine.jobs.finished():
            self._large_jobs.discard(number)
            failure = explain(error) if error else None
            if (targets := self._targets.pop(number, None)) and not error:
                batch.append(self._filled(number, targets))
            elif owner := self._core.jobs.get(number):
                if error and isinstance(owner, PullSource):
                    self._network.catch_up(owner.link.id)  # the source may have said why
                batch.append(events.JobEnded(number, failure, is_local=isinstance(error, str)))
            elif number in self._core.fences:
                batch.append(events.FencePassed(number, failure))
            elif failure and number in self._core.links:
                self._network.catch_up(number)
                batch.append(events.PathBroke(number, failure))
        self._submit(*batch)

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(at, self._tick)

    def _tick(self) -> None:
        # Else, after a pause of this process, leases would be judged with their renewals unread.
        self._board.catch_up()
        self._submit(events.Tick())


Answer = TypeVar("Answer")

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
        inbox: Completions,
        board: Reactor,
        listener: socket.socket,
        identity: Identity,
        copy_engine: CopyEngine,
        new_number: Callable[[], int],
        recorder: Recorder | None,
    ) -> None:
        self.board = board
        self.halted = asyncio.Event()
        self.fault: str | None = None
        self._core = core
        self._inbox = inbox
        self._recorder = recorder
        self._copy_engine = copy_engine
        self._transports = identity.transports
        self._loop = asyncio.get_running_loop()
        self._core_lock = threading.RLock()
        self._events: deque[events.Event] = deque()  # those being stepped, and any that interrupted them
        self._effects: list[Effect] = []
        self._performing_thread = 0
        self._accepting = True
        self._network = Network(listener, identity, new_number, board, self.submit)
        self._performer = Performer(core, inbox, board, self._network, self._copy_engine, self.submit)
        self.drained, self.stopped = self._performer.drained, self._performer.stopped
        board.on_fault, board.is_amid_work = self.abort, self._holds_a_lock
        board.takes_stand_ins = all(transport.is_thread_safe for transport in self._transports)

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

    def look(self, question: Callable[[Core], Answer]) -> Answer:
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
        self.board.ignore(self._copy_engine.jobs.fileno())
        try:
            await self._network.close()
            for transport in self._transports:
                await transport.close()
        finally:
            self._copy_engine.close()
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
