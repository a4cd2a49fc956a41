"""A live engine's driver: the progress thread, which alone runs the core and carries out its effects.

Calls, peers' messages, ended jobs and the timer each become an event for `feed`. `_perform` then turns the
effects into writes to sockets, jobs for the transports, and outcomes.
"""

import asyncio
import atexit
import logging
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Generic

import attrs

from fsmkv import native, transports
from fsmkv.entities import effects, events
from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.entities.messages import BEATS, AnyMessage, Fetch
from fsmkv.entities.records import Core, PullSource, Settings
from fsmkv.errors import Error
from fsmkv.gpu import cuda
from fsmkv.gpu.events import as_event
from fsmkv.handlers.dispatch import step
from fsmkv.jobs import explain
from fsmkv.layout.layout import Layout
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.connection import Network
from fsmkv.runtime.handshake import UNCHECKED_PAYLOAD, Hello
from fsmkv.runtime.negotiation import Identity
from fsmkv.runtime.reactor import Clock, Reactor
from fsmkv.runtime.service import NESTED, Answer, Fence, Phase, Service
from fsmkv.trace.record import Recorder, Writer
from fsmkv.transports import descriptors
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.memory import Memory, Order, allocate

# After a message an answer is likely. So the thread spins before it sleeps, unless a large job needs the
# cores, and the threads that copy give way to whoever has to answer.
SPIN_SECONDS = 0.0005
GIVE_WAY_SECONDS = 0.003
LARGE_JOB_BYTES = 1 << 20

EFFECTS_A_BATCH = 32  # of calls that came together, so that their messages go together
LAST_DIAL_SECONDS = 0.5

log = logging.getLogger("fsmkv.runtime")


@attrs.frozen
class Options:
    """An engine's arguments, checked."""

    settings: Settings
    address: str
    transports: tuple[transports.TransportFactory, ...]
    secret: bytes = attrs.field(repr=False)
    trusts_all: bool
    checksum: bool
    trace: tuple[Path, int] | None


class Driver(Service):
    """It closes itself once `owner` is dropped, so nothing that it holds may lead back to that."""

    def __init__(self, owner: object, options: Options, listener: socket.socket, clock: Clock) -> None:
        self.address = options.address
        self.core = Core(options.settings)
        self._clock, self._now = clock, clock()
        self._fault: str | None = None
        self._halted = asyncio.Event()
        self._mutex = native.Mutex()
        self._recorder: Recorder | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._effects: list[effects.Effect] = []
        self._outbox: dict[int, list[AnyMessage]] = {}  # by link
        self._targets: dict[int, Sequence[CopyPlan]] = {}  # by job
        self._large_jobs: set[int] = set()
        self._caches: dict[int, weakref.ref[object]] = {}
        self._has_used_a_gpu = False
        self._if_dropped: weakref.finalize[[], object] | None = None
        try:
            with ExitStack() as on_failure:
                on_failure.enter_context(listener)
                identity = self._make_parts(options, on_failure)
                parts = on_failure.pop_all()
        except (OSError, RuntimeError) as problem:
            raise Error(f"the engine cannot start: {problem}") from None
        self._make_tables()
        self._thread = threading.Thread(
            target=self._run, args=(weakref.ref(owner), listener, identity), name="fsmkv", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as problem:
            parts.close()
            raise Error(f"the engine cannot start: {problem}") from None
        self.ask(self.is_running)  # so that a new engine has nothing left to do
        self.require_open()

    def _make_parts(self, options: Options, on_failure: ExitStack) -> Identity:
        self._reactor = Reactor(self._clock, self._on_calls, self.abort)
        self._loop, self._poller = self._reactor.loop, self._reactor.poller
        on_failure.callback(self._loop.close)
        super().__init__(options.settings, self._clock, self._poller.post)
        descriptors.on_fork(self, Driver._note_fork)
        self._copy_engine = CopyEngine()
        on_failure.callback(self._copy_engine.close)
        # Where it listens says nothing of where its peers are, since it may dial them.
        loopback_only = not (options.secret or options.trusts_all)
        self._transports = transports.start(
            options.transports, self._copy_engine, loopback_only=loopback_only, checksum=options.checksum
        )
        self._maps_caches = any(transport.maps_caches for transport in self._transports)
        names = tuple(transport.name for transport in self._transports)
        features = () if options.checksum else (UNCHECKED_PAYLOAD,)
        hello = Hello(secrets.token_hex(8), self.address, options.settings.lease, names, features=features)
        if options.trace:
            self._recorder = Recorder(*options.trace)
            on_failure.callback(self._recorder.close, "the engine did not start")
            descriptors.on_fork(self._recorder.writer, Writer.close_descriptor)
            self._recorder.begin(self.core, hello.incarnation, self.address, self._now, time.time())
        return Identity(hello, options.secret, self._transports, options.trusts_all)

    # For callers.

    @property
    def fault(self) -> str | None:
        return self._fault

    def is_nested(self) -> bool:
        return threading.get_ident() == self._thread.ident and self._thread.is_alive()

    def ask(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        self.require_own_process()
        question = _Question(action, arguments)
        if self.is_nested() or not self._post(self._answer, question):
            return action(*arguments)
        self._poller.flush()
        return question.result()

    def flush(self) -> None:
        if not self.is_nested():
            self._poller.flush()

    def catch_up(self) -> None:
        """A caller that polls without a pause would keep the GIL from the progress thread, 5 ms a time."""
        if not self.is_nested():
            self._poller.lend_gil()

    def time_to_wait(self, timeout: float | None, is_over: Callable[[], object]) -> float:
        self.require_own_process()
        if timeout == 0 or is_over():
            self.catch_up()
        return MAX_SECONDS if timeout is None else timeout

    def exclusively(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        if self._mutex.is_mine() or self.is_nested():
            raise Error(NESTED)
        return self._mutex.run(action, *arguments)

    def change_memory(self, device: int | None, action: Callable[..., object], *arguments: object) -> None:
        """Beside a GPU that may take seconds, for which the progress thread cannot be spared."""
        if device is not None:
            self._has_used_a_gpu = True
        if not self._has_used_a_gpu or self.is_nested():
            self.ask(action, *arguments)
            return
        question, answered = _Question(action, arguments), threading.Lock()
        answered.acquire()

        def answer() -> None:
            question.answer()
            answered.release()

        self.ask(_start_thread, answer)
        answered.acquire()
        question.result()

    def allocate(self, layout: Layout, blocks: int, order: Order) -> Memory:
        return allocate(layout, blocks, order, shared=self._maps_caches, run=self.ask)

    def hold_memory(self, cache: int, memory: Memory) -> None:
        self._copy_engine.add_cache(cache, memory)
        for transport in self._transports:
            transport.add_cache(cache)

    def drop_memory(self, cache: int) -> None:
        self._caches.pop(cache, None)
        for transport in self._transports:
            transport.remove_cache(cache)
        self._copy_engine.remove_cache(cache)

    def as_event(self, after: object) -> Any:
        event = as_event(after)
        if event.device is None and not self._has_used_a_gpu:  # The progress thread has no current device.
            return event._replace(device=cuda.runtime().getDevice())
        return event

    def close(self, timeout: float | None) -> None:
        if self.phase is Phase.FORKED:
            return
        if self.is_nested():
            self._post(self._drain, timeout)
            return
        try:
            self._post(self._drain, timeout)
            self._poller.join()
        except BaseException:  # The wait is cut short, but the caches must still be left alone on return.
            self._post(self._drain, 0)
            self._poller.join()
            raise
        self._thread.join()
        self._disarm()

    def _disarm(self) -> None:
        """Dropping the engine is no longer a mistake."""
        if self._if_dropped:
            self._if_dropped.detach()

    def _note_fork(self) -> None:
        self.phase = Phase.FORKED

    # The thread's life.

    def _run(self, owner: weakref.ref[object], listener: socket.socket, identity: Identity) -> None:
        close = partial(self.close, 0)
        atexit.register(close)
        try:
            self._close_once_dropped(owner)
            self._loop.run_until_complete(self._serve(listener, identity))
        finally:
            self._halt()
            while not self._poller.leave():
                self._on_calls(self._poller.take_calls())
            self._loop.close()
            atexit.unregister(close)

    def _close_once_dropped(self, owner: weakref.ref[object]) -> None:
        close = partial(self._post, self._flush_messages)
        if engine := owner():
            self._if_dropped = descriptors.if_dropped(engine, f"fsmkv.Engine at {self.address}", close)
        else:  # Its constructor was interrupted.
            self._halt()

    async def _serve(self, listener: socket.socket, identity: Identity) -> None:
        """Once this returns, no thread touches a cache and no peer can confirm a read."""
        jobs = self._copy_engine.jobs.fileno()
        try:
            self._network = Network(listener, identity, self.new_number, self._reactor, self._submit)
            self._reactor.listen(jobs, self._on_jobs)
            await self._halted.wait()
            self._reactor.ignore(jobs)
            await self._network.close()
            for transport in self._transports:
                await transport.close()
        finally:
            self._copy_engine.close()
            self.completions.close(self._fault)
            if self._recorder:
                self._recorder.close(self._fault)

    def _enter(self, phase: Phase) -> bool:
        """False if the engine has got that far already."""
        is_ahead = phase > self.phase
        self.phase = max(self.phase, phase)
        return is_ahead

    def _drain(self, timeout: float | None) -> None:
        self._disarm()
        if timeout == 0:
            self._flush_messages()
            return
        if self._enter(Phase.DRAINING):
            self.feed(events.DrainCalled())
        if self.phase is Phase.DRAINING and timeout is not None:
            self._loop.call_later(timeout, self._take_step, self._flush_messages)

    def _flush_messages(self) -> None:
        """A decline made just before closing should still free the source's blocks."""
        if self._enter(Phase.FLUSHING):
            self._loop.call_later(LAST_DIAL_SECONDS, self._take_step, self._cancel_all)

    def _cancel_all(self) -> None:
        if self._enter(Phase.CANCELLING):
            self.feed(events.ShutdownCalled())

    def _halt(self) -> None:
        if self._enter(Phase.HALTED):
            self._halted.set()

    def _take_step(self, towards_the_end: Callable[[], None]) -> None:
        towards_the_end()
        self._perform()

    def abort(self, fault: BaseException) -> None:
        """After a bug the records cannot be trusted, so everything ends."""
        if self._fault is None:
            self._fault = f"the engine stopped after {fault!r} interrupted its work"
            log.critical("The engine has stopped, and its open operations fail.", exc_info=fault)
        self._halt()

    # Events.

    def feed(self, event: events.Event, at: float | None = None) -> bool:
        if self.phase >= Phase.HALTED:
            return False
        self._now = self._clock() if at is None else max(at, self._now)  # The core's time never goes back.
        try:
            context = step(self.core, self._now, event)
            self._effects += context.effects
            if self._recorder:
                self._recorder.record(event, context)
        except Error:
            raise
        except BaseException as bug:
            self.abort(bug)
            raise
        return True

    def _submit(self, *batch: events.Event) -> None:
        if calls := self._poller.take_calls():  # These have returned, and the news may be a consequence.
            self._on_calls(calls)
        for event in batch:
            self.feed(event)
        self._perform()

    def _on_calls(self, calls: Iterable[tuple[Any, ...]]) -> None:
        for action, *arguments in calls:
            try:
                action(*arguments)
                if len(self._effects) >= EFFECTS_A_BATCH:
                    self._perform()
            except BaseException as bug:  # The calls behind it are still owed their answers.
                self.abort(bug)
        self._perform()

    def _answer(self, question: "_Question[Any]") -> None:
        try:
            self._perform()  # so that the answer allows for the calls before it
        finally:
            question.answer()

    def _on_jobs(self) -> None:
        batch: list[events.Event] = []
        for number, error in self._copy_engine.jobs.finished():
            self._large_jobs.discard(number)
            failure = explain(error) if error else None
            if (targets := self._targets.pop(number, None)) and not error:
                batch.append(self._filled(number, targets))
            elif owner := self.core.jobs.get(number):
                if error and isinstance(owner, PullSource):
                    self._network.catch_up(owner.link.id)  # The source may have said why.
                batch.append(events.JobEnded(number, failure, is_local=isinstance(error, str)))
            elif number in self.core.fences:
                batch.append(events.FencePassed(number, failure))
            elif failure and number in self.core.links:
                self._network.catch_up(number)
                batch.append(events.DataConnectionBroke(number, failure))
        self._submit(*batch)

    def _filled(self, job: int, targets: Sequence[CopyPlan]) -> events.JobEnded:
        """A queue of `torch.multiprocessing` moves a tensor later, perhaps after the call has looked."""
        try:
            self._copy_engine.memory.require_unmoved(targets)
        except Error as problem:
            return events.JobEnded(job, str(problem), is_local=True)
        return events.JobEnded(job)

    def _on_timer(self) -> None:
        # Else, after a pause of this process, leases would be judged with their renewals unread.
        self._reactor.catch_up()
        self._submit(events.Tick())

    def watch_event(self, fence: Fence) -> None:
        self._copy_engine.watch(fence.number, fence.event)

    def close_when_dropped(self, cache: object, number: int) -> None:
        """The callback is all C, so a signal's handler cannot come between the drop and the post."""
        self._caches[number] = weakref.ref(cache, partial(self._post, self._on_cache_dropped, number))

    def _on_cache_dropped(self, number: int, _: object) -> None:
        self.completions.when_unused(number, partial(self._post, self._close_cache, number, lambda: None))

    def statistics(self) -> dict[str, Any]:
        statistics = super().statistics()
        for transport in self._transports:
            statistics |= transport.statistics()
        if self._recorder:
            fault = self._recorder.writer.fault
            statistics["trace"] = f"stopped, as {fault}" if fault else "recording"
        return statistics

    # Effects.

    def _make_tables(self) -> None:
        self._in_order: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Dial: lambda dial: self._network.dial(dial.link, dial.address),
            effects.LookUp: lambda look_up: self._network.look_up(look_up.operation, look_up.addresses),
            effects.SendMessage: lambda send: self._outbox.setdefault(send.link, []).append(send.message),
            effects.Disconnect: self._disconnect,
            effects.Expose: lambda expose: self._network.connections[expose.link].expose(expose.cache),
            effects.Attach: lambda attach: self._network.connections[attach.link].attach(attach.cache),
            effects.Detach: lambda detach: self._network.connections[detach.link].detach(detach.cache),
            effects.Read: self._read,
            effects.Send: self._send,
            effects.CopyLocally: self._copy,
            effects.Stop: lambda stop: self._copy_engine.jobs.stop(stop.job),
            effects.Wake: self._set_timer,
        }
        # A caller may exit as soon as it hears, so these wait until the peers have been told.
        self._for_callers: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Report: self.completions.on_report,
            effects.Announce: self.completions.on_announce,
            effects.Adopt: self.completions.on_adopt,
            effects.Drained: lambda _: self._flush_messages(),
            effects.Stopped: lambda _: self._halt(),
        }

    def _perform(self) -> None:
        """Carry out the effects so far, and any that they lead to."""
        while self._effects and self.phase < Phase.HALTED:
            batch, self._effects = self._effects, []
            if not (len(batch) == 1 and type(batch[0]) is effects.Read and self._read_at_once(batch[0])):
                self._perform_batch(batch)
        if self.phase is Phase.FLUSHING and not _has_unsent_messages(self.core):
            self._take_step(self._cancel_all)
        if self._reservations.ended:
            self._mutex.run_if_free(self._reservations.release_ended)  # or else the next call does

    def _perform_batch(self, batch: Sequence[effects.Effect]) -> None:
        """In order, except that each link's messages go in one write."""
        news = []
        for effect in batch:
            if carry_out := self._in_order.get(type(effect)):
                carry_out(effect)
            else:
                news.append(effect)
        if self._outbox:
            self._write()
        for effect in news:
            self._for_callers[type(effect)](effect)

    def _write(self) -> None:
        for link, messages in self._outbox.items():
            self._network.channels[link].send(messages)
            last = messages[-1]
            if not (type(last) in BEATS or (type(last) is Fetch and last.tag in self._large_jobs)):
                self._poller.expect(0.0 if self._large_jobs else SPIN_SECONDS, GIVE_WAY_SECONDS)
        self._outbox.clear()

    def _disconnect(self, disconnect: effects.Disconnect) -> None:
        self._write()
        self._network.disconnect(disconnect.link)
        if disconnect.fault:
            log.warning("A link has ended: %s.", disconnect.fault)

    def _read_at_once(self, read: effects.Read) -> bool:
        if has_read := self._network.connections[read.link].read_at_once(read.sources, read.targets):
            self.feed(self._filled(read.job, read.targets))
        return has_read

    def _read(self, read: effects.Read) -> None:
        self._make_room_for(read.job, read.targets)
        self._targets[read.job] = read.targets
        if self._network.connections[read.link].read(read.job, read.sources, read.targets):
            self.feed(events.SendNeeded(read.job))

    def _send(self, send: effects.Send) -> None:
        self._make_room_for(send.job, send.sources)
        self._network.connections[send.link].send(send.job, send.tag, send.sources)

    def _copy(self, copy: effects.CopyLocally) -> None:
        self._targets[copy.job] = copy.targets
        self._copy_engine.copy(copy.job, copy.sources, copy.targets)

    def _make_room_for(self, job: int, plans: Sequence[CopyPlan]) -> None:
        if sum(map(self._copy_engine.memory.nbytes, plans)) > LARGE_JOB_BYTES:
            is_alone = len(self.core.pulls) + self.core.readers == 1
            self._poller.expect(0.0, 0.0 if is_alone else GIVE_WAY_SECONDS)
            self._large_jobs.add(job)

    def _set_timer(self, wake: effects.Wake) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(wake.at, self._on_timer)


class _Question(Generic[Answer]):
    """A call that one thread makes for another."""

    def __init__(self, action: Callable[..., Answer], arguments: Sequence[object]) -> None:
        self._call = partial(action, *arguments)
        self._answers: list[Answer] = []
        self._exceptions: list[BaseException] = []

    def answer(self) -> None:
        try:
            self._answers.append(self._call())
        except BaseException as exception:
            self._exceptions.append(exception)

    def result(self) -> Answer:
        if self._exceptions:
            raise self._exceptions.pop()
        return self._answers.pop()


def _start_thread(work: Callable[[], object]) -> None:
    try:
        threading.Thread(target=work, name="fsmkv-memory", daemon=True).start()
    except RuntimeError as problem:
        raise Error(f"a cache beside a GPU needs a new thread: {problem}") from None


def _has_unsent_messages(core: Core) -> bool:
    return any(link.unsent and not link.dial_failure for link in core.links.values())
