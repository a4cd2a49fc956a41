"""A live engine's driver. Whichever thread has its lock runs the core, and carries out the effects.

That is a caller, for its own call and for the news that comes while it waits; or else the progress thread,
which also dials and keeps the time. Calls, the board's news, ended jobs and the timer each become an event
for `feed`. `_perform` then turns the effects into changes to the board, jobs for the transports, and
outcomes.
"""

import asyncio
import atexit
import logging
import secrets
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from fsmkv import native, transports
from fsmkv.entities import effects, events, messages
from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.entities.messages import AnyMessage, Confirm, Fetch, TurnAway, Want
from fsmkv.entities.records import Core, Offer, Settings
from fsmkv.errors import Error
from fsmkv.gpu.events import as_event
from fsmkv.handlers.dispatch import step
from fsmkv.jobs import Failure, explain
from fsmkv.layout.layout import Layout
from fsmkv.layout.plan import CopyPlan
from fsmkv.machines.offer import OfferState
from fsmkv.native import threads
from fsmkv.runtime.completions import Completions
from fsmkv.runtime.connection import EVENT_FOR_A_NOTICE, Network, new_board
from fsmkv.runtime.handshake import UNCHECKED_PAYLOAD, Hello
from fsmkv.runtime.negotiation import Identity
from fsmkv.runtime.reactor import Clock, Reactor
from fsmkv.runtime.service import NESTED, Answer, Fence, Phase, Service
from fsmkv.trace.record import Recorder, Writer
from fsmkv.transports import descriptors
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.memory import Memory, Order, allocate

# The board answers these at once. So whoever waits spins before it sleeps, unless a large job needs the
# cores, and the threads that copy give way to it.
_QUESTIONS = {Want, Fetch, Confirm}
SPIN_SECONDS = 0.0005
POLL_SPIN_SECONDS = 0.0002  # in a poll that was not to wait, and would otherwise be empty
GIVE_WAY_SECONDS = 0.003
LARGE_JOB_BYTES = 1 << 20

PATIENCE_SECONDS = 0.004  # for which news of readers may wait, unless a caller is waiting for an outcome
LAST_DIAL_SECONDS = 0.5

SAFE_SECRET_BYTES = 16
_SHORT_SECRET = (
    f"This engine has a secret that is shorter than {SAFE_SECRET_BYTES} bytes, and whoever has seen one "
    "handshake can test guesses at it. Use a long random one, as from `openssl rand -hex 32`."
)

log = logging.getLogger("fsmkv.runtime")


@attrs.frozen
class Options:
    """An engine's arguments, checked."""

    settings: Settings
    address: str
    transports: tuple[transports.TransportFactory, ...]
    secrets: tuple[bytes, ...] = attrs.field(repr=False)
    trusts_all: bool
    checksum: bool
    trace: tuple[Path, int] | None


class Driver(Service):
    """It closes itself once `owner` is dropped, so nothing that it holds may lead back to that."""

    def __init__(self, owner: object, options: Options, listener: socket.socket, clock: Clock) -> None:
        self.address = options.address
        self.core = Core(options.settings)
        self._clock, self._now = clock, clock()
        self.fault: str | None = None
        self._has_started, self._halted = threading.Event(), asyncio.Event()
        self._mutex = native.Mutex(Error, NESTED)
        self._recorder: Recorder | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._effects: list[effects.Effect] = []
        self._unflushed: dict[int, AnyMessage] = {}  # each link's last message
        self._polled: deque[int] = deque()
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
            threads.start(self._thread)
        except RuntimeError as problem:
            parts.close()
            raise Error(f"the engine cannot start: {problem}") from None
        self._has_started.wait()
        self.require_open()

    def _make_parts(self, options: Options, on_failure: ExitStack) -> Identity:
        self._reactor = Reactor(self._clock, partial(self._mutex.run, self._hear, True), self.abort)
        self._loop, self._poller = self._reactor.loop, self._reactor.poller
        on_failure.callback(self._loop.close)
        super().__init__(options.settings, Completions(self._polled.append, self._poller))
        self._copy_engine = CopyEngine()
        on_failure.callback(self._copy_engine.close)
        self._launcher = self._copy_engine.gpu.launcher
        # Where it listens says nothing of where its peers are, since it may dial them.
        loopback_only = not (options.secrets or options.trusts_all)
        self._transports = transports.start(
            options.transports, self._copy_engine, loopback_only=loopback_only, checksum=options.checksum
        )
        self._maps_caches = any(transport.maps_caches for transport in self._transports)
        self._board = new_board(self._copy_engine, secrets.randbits(64), PATIENCE_SECONDS)
        on_failure.callback(self._board.close)
        descriptors.on_fork(self, Driver._note_fork)
        self.incarnation = secrets.token_hex(8)
        names = tuple(transport.name for transport in self._transports)
        features = () if options.checksum else (UNCHECKED_PAYLOAD,)
        hello = Hello(self.incarnation, self.address, options.settings.lease, names, features=features)
        if options.trace:
            self._recorder = Recorder(*options.trace)
            on_failure.callback(self._recorder.close, "the engine did not start")
            descriptors.on_fork(self._recorder.writer, Writer.close_descriptor)
            self._now = self._clock()  # Transports may have taken seconds to start.
            self._recorder.begin(self.core, hello.incarnation, self.address, self._now, time.time())
            self._board.watch()
        if any(len(secret) < SAFE_SECRET_BYTES for secret in options.secrets):
            log.warning(_SHORT_SECRET)
        return Identity(hello, options.secrets, self._transports, options.trusts_all)

    # For callers.

    def locked(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        answer: Answer = self._mutex.run(self._call, action, arguments)
        return answer

    def is_nested(self) -> bool:
        return self._mutex.is_mine()

    def later(self, action: Callable[..., object], *arguments: object) -> None:
        self._poller.post(action, *arguments)

    def catch_up(self) -> None:
        """A caller that polls without a pause would keep the GIL from the progress thread, 5 ms a time."""
        if self.phase is not Phase.FORKED:
            self._poller.catch_up(0.0)

    def time_to_wait(self, timeout: float | None, is_over: Callable[[], object]) -> float:
        if self.phase is Phase.FORKED:
            self.require_own_process()
        if (has_enough := is_over()) or timeout == 0:
            self._poller.catch_up(0.0 if has_enough else POLL_SPIN_SECONDS)
        return MAX_SECONDS if timeout is None else timeout

    def now(self) -> float:
        return self._clock()

    def progress_of(self, job: int) -> int:
        return self._copy_engine.workers.moved(job) if self.phase < Phase.HALTED else 0

    def route_of(self, link: int) -> str | None:
        connection = self._network.connections.get(link)
        return connection.route if connection else None

    def require_same_memory(self, cache: int, name: str) -> None:
        if shareable := self._copy_engine.gpu.device_caches.get(cache):
            shareable.require_same_memory(name)

    def allocate(self, layout: Layout, blocks: int, order: Order) -> Memory:
        return allocate(layout, blocks, order, shared=self._maps_caches)

    def hold_memory(self, cache: int, memory: Memory) -> None:
        self._has_used_a_gpu |= memory.device is not None
        self._copy_engine.add_cache(cache, memory)
        for transport in self._transports:
            transport.add_cache(cache)

    def drop_memory(self, cache: int) -> None:
        self._caches.pop(cache, None)
        for transport in self._transports:
            transport.remove_cache(cache)
        self._copy_engine.remove_cache(cache)

    def as_event(self, after: object) -> Any:
        return as_event(after)

    def close(self, timeout: float | None) -> None:
        if self.phase is Phase.FORKED:
            return
        drain = partial(self._poller.post, self.locked, self._drain)
        if self.is_nested() or threading.current_thread() is self._thread:
            drain(timeout)
            return
        try:
            drain(timeout)
            self._poller.join()
        except BaseException:  # The wait is cut short, but the caches must still be left alone on return.
            drain(0)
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
        self._board.close()

    # The thread's life.

    def _run(self, owner: weakref.ref[object], listener: socket.socket, identity: Identity) -> None:
        close = partial(self.close, 0)
        atexit.register(close)
        try:
            self._close_once_dropped(owner)
            self._loop.run_until_complete(self._serve(listener, identity))
        finally:
            self._has_started.set()
            while not self._poller.leave():
                self._poller.take_calls()  # None matters once the core has stopped.
            self._loop.close()
            atexit.unregister(close)

    def _close_once_dropped(self, owner: weakref.ref[object]) -> None:
        close = partial(self._poller.post, self.locked, self._flush_messages)
        if engine := owner():
            self._if_dropped = descriptors.if_dropped(engine, f"fsmkv.Engine at {self.address}", close)
        else:  # Its constructor was interrupted.
            self._halt()

    async def _serve(self, listener: socket.socket, identity: Identity) -> None:
        try:
            self._network = Network(listener, identity, self._board, self)
            listen = partial(self._poller.listen, self._board, self._launcher.waiter, self._mutex)
            if any(transport.needs_the_loop for transport in self._transports):
                listen(self._hear_all_but_jobs, self.core.jobs)
            else:
                listen(self._hear, ())
            self._has_started.set()
            await self._halted.wait()
            async with AsyncExitStack() as whatever_happens:  # A library may be writing to a cache.
                for transport in self._transports:
                    whatever_happens.push_async_callback(transport.close)
                await self._network.close()
        except BaseException as bug:
            self.abort(bug)
        finally:
            self._mutex.run(self._finish)

    def _finish(self) -> None:
        """The last outcomes come when no peer can commit a read, and no thread touches a cache."""
        self._enter(Phase.FINISHED)
        try:
            self._poller.ignore()
            self._board.close()
            self._copy_engine.close()
        finally:
            self.completions.close(self.fault)
            if self._recorder:
                self._recorder.close(self.fault)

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
            self._loop.call_later(timeout, self.locked, self._flush_messages)

    def _flush_messages(self) -> None:
        """A decline made just before closing should still free the source's blocks."""
        if self._enter(Phase.FLUSHING):
            self.later(self._loop.call_later, LAST_DIAL_SECONDS, self.locked, self._cancel_all)

    def _cancel_all(self) -> None:
        if self._enter(Phase.CANCELLING):
            self.feed(events.ShutdownCalled())

    def _halt(self) -> None:
        if self._enter(Phase.HALTED):
            self.later(self._halted.set)

    def abort(self, fault: BaseException) -> None:
        """After a bug the records cannot be trusted, so everything ends."""
        if self.fault is None:
            self.fault = f"the engine stopped after {fault!r} interrupted its work"
            log.critical("The engine has stopped, and its open operations fail.", exc_info=fault)
        self._halt()

    # Events. From here on, all needs the lock.

    def feed(self, event: events.Event) -> bool:
        if self.phase >= Phase.HALTED:
            return False
        try:
            context = step(self.core, self._now, event)
            self._effects += context.effects
            if self._recorder:
                self._recorder.record(event, context)
                if not _comes_when_idle(event) or _has_work_open(self.core):
                    self._board.watch()
        except Error:
            raise
        except BaseException as bug:
            self.abort(bug)
            raise
        return True

    def _call(self, action: Callable[..., Answer], arguments: Sequence[object]) -> Answer:
        """What has happened comes first, as the call may be a consequence."""
        if self._board.has_news or self._polled:
            self._hear(False)
        self._now = self._clock()
        try:
            return action(*arguments)
        finally:
            self._perform()
            if self._board.has_news:  # such as its answer to an `Unpublish`
                self._hear(False)

    def _hear(self, may_have_ended_jobs: bool) -> None:
        """It takes only so much, so that no flood holds a caller. The progress thread has the rest."""
        if self.phase is Phase.FINISHED:  # A caller may see news, and get the lock only after the end.
            return
        try:
            self._take_news(self._copy_engine.jobs.finished() if may_have_ended_jobs else ())
            if self._board.has_news:
                self._take_news(())
                self._board.announce()
        except BaseException as bug:
            self.abort(bug)

    def _hear_all_but_jobs(self, may_have_ended_jobs: bool) -> None:
        """For a caller, where only the progress thread may hear of those. None attends while one runs."""
        self._hear(False)
        if may_have_ended_jobs:
            self.later(self._mutex.run, self._hear_jobs)

    def _hear_jobs(self) -> None:
        if self.phase < Phase.HALTED:
            self._hear(True)

    def _take_news(self, ended: Sequence[tuple[int, Failure]]) -> None:
        """The board's comes before that of jobs, of which it may have begun some."""
        if ended and any(failure for _, failure in ended):
            self._board.catch_up()  # The peer may have said why.
        notices, self._now = self._board.take(), self._clock()
        while self._polled:
            self.on_polled(self._polled.popleft())
        for kind, fields in notices:
            self.feed(EVENT_FOR_A_NOTICE[kind](*fields))
        while self._copy_engine.sends_needed:
            self.feed(events.SendNeeded(self._copy_engine.sends_needed.popleft()))
        for number, failure in ended:
            self._on_ended(number, failure)
        if self._recorder and not (notices or ended) and _has_work_open(self.core):
            self._board.watch()  # It asks for no news only to time the answer, and stops once all is idle.
        self._perform()

    def _on_ended(self, number: int, failure: Failure) -> None:
        self._large_jobs.discard(number)
        cause = explain(failure) if failure else None
        if (targets := self._targets.pop(number, None)) and not failure:
            self.feed(self._filled(number, targets))
        elif number in self.core.jobs:
            self.feed(events.JobEnded(number, cause, is_local=isinstance(failure, str)))
        elif number in self.core.fences:
            self.feed(events.FencePassed(number, cause))
        elif cause and number in self.core.links:
            self.feed(events.DataConnectionBroke(number, cause))

    def _filled(self, job: int, targets: Sequence[CopyPlan]) -> events.JobEnded:
        """A queue of `torch.multiprocessing` moves a tensor later, perhaps after the call has looked."""
        try:
            self._copy_engine.memory.require_unmoved(targets)
        except Error as problem:
            return events.JobEnded(job, str(problem), is_local=True)
        return events.JobEnded(job)

    def _on_timer(self) -> None:
        if self.phase < Phase.HALTED:
            self._board.catch_up()  # Else, after a pause, leases would be judged with their renewals unread.
            self._take_news(())
            self.feed(events.Tick())

    def watch_event(self, fence: Fence) -> None:
        self._copy_engine.watch(fence.number, fence.event)

    def close_when_dropped(self, cache: object, number: int) -> None:
        """The callback is all C, so a signal's handler cannot come between the drop and the post."""
        self._caches[number] = weakref.ref(
            cache, partial(self._poller.post, self.locked, self._on_dropped, number)
        )

    def _on_dropped(self, number: int, _: object) -> None:
        self.completions.when_unused(number, partial(self.later, self.close_cache_quietly, number, tuple))

    def close_cache_quietly(self, number: int, then: Callable[[], object]) -> None:
        """Beside a GPU that may take seconds, for which the progress thread cannot be spared."""
        close = partial(super().close_cache_quietly, number, then)
        if self._has_used_a_gpu:
            with suppress(RuntimeError):  # With no thread to be had, it waits for the engine's end.
                threads.start(threading.Thread(target=close, name="fsmkv-memory", daemon=True))
        else:
            close()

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
        board, later, encode = self._board, self.later, messages.encode
        self._in_order: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Dial: lambda e: later(self._network.dial, e.link, e.address),
            effects.LookUp: lambda e: later(self._network.look_up, e.operation, e.addresses),
            effects.SendMessage: self._put,
            effects.Disconnect: self._disconnect,
            effects.Expose: lambda e: self._network.connections[e.link].expose(e.cache),
            effects.Attach: lambda e: self._network.connections[e.link].attach(e.cache),
            effects.Detach: lambda e: self._network.connections[e.link].detach(e.cache),
            effects.Serve: lambda e: board.serve(e.link, e.peer if e.serves else 0),
            effects.Publish: lambda e: board.publish(
                e.offer, e.key, e.turns, encode(e.sources), e.final, e.aux
            ),
            effects.Extend: lambda e: board.extend(e.offer, encode(e.sources), e.final, e.aux),
            effects.Admit: lambda e: board.admit(e.link, encode(e.want)),
            effects.Dismiss: lambda e: board.dismiss(e.link, e.pull),
            effects.CloseTurn: lambda e: board.close_turn(e.offer, e.turn, e.reopens),
            effects.Forfeit: lambda e: board.forfeit(e.offer, e.rank, e.ranks, e.receiver, e.peer),
            effects.Unpublish: lambda e: board.unpublish(e.offer),
            effects.Read: self._read,
            effects.Send: self._send,
            effects.CopyLocally: self._copy,
            effects.Stop: lambda e: self._copy_engine.jobs.stop(e.job),
            effects.Wake: lambda e: later(self._set_timer, e.at),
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
        """Carry out the effects, and any that they lead to, in order. A link's messages go in one write."""
        try:
            if self._effects and self.phase < Phase.HALTED:
                news = []
                for effect in self._effects:  # which may grow meanwhile
                    if carry_out := self._in_order.get(type(effect)):
                        carry_out(effect)
                    else:
                        news.append(effect)
                self._effects = []
                if self._unflushed:
                    self._flush()
                for effect in news:
                    self._for_callers[type(effect)](effect)
        except BaseException as bug:
            self.abort(bug)
        if self.phase is Phase.FLUSHING and not _has_unsent_messages(self.core):
            self._cancel_all()
            self._perform()

    def _put(self, send: effects.SendMessage) -> None:
        self._board.put(send.link, messages.encode(send.message))
        self._unflushed[send.link] = send.message

    def _flush(self) -> None:
        while self._unflushed:
            link, last = self._unflushed.popitem()
            if type(last) in _QUESTIONS and not (type(last) is Fetch and last.tag in self._large_jobs):
                self._poller.expect(0.0 if self._large_jobs else SPIN_SECONDS, GIVE_WAY_SECONDS)
                self._board.ask(link)
            else:
                self._board.flush(link)

    def _disconnect(self, disconnect: effects.Disconnect) -> None:
        if isinstance(last_word := self._unflushed.get(disconnect.link), TurnAway):
            self.count_refusal(last_word.status)
        self._flush()
        self._network.disconnect(disconnect.link)
        if disconnect.fault:
            log.warning("A link has ended: %s.", disconnect.fault)

    def _read(self, read: effects.Read) -> None:
        connection = self._network.connections[read.link]
        if connection.read_at_once(read.sources, read.targets):
            self._now = self._clock()
            self.feed(self._filled(read.job, read.targets))
            return
        self._targets[read.job] = read.targets
        if connection.read(read.job, read.sources, read.targets):
            self.feed(events.SendNeeded(read.job))
        if not self._spin_for(read.job):
            self._make_room_for(read.job, read.targets)

    def _send(self, send: effects.Send) -> None:
        self._make_room_for(send.job, send.sources)
        self._network.connections[send.link].send(send.job, send.tag, send.sources)

    def _copy(self, copy: effects.CopyLocally) -> None:
        self._targets[copy.job] = copy.targets
        self._copy_engine.copy(copy.job, copy.sources, copy.targets)
        self._spin_for(copy.job)

    def _spin_for(self, job: int) -> bool:
        """A kernel needs no core, and most end sooner than a thread could be woken."""
        if ends_soon := self._launcher.ends_soon(job):
            self._poller.expect(SPIN_SECONDS, 0.0)
        return ends_soon

    def _make_room_for(self, job: int, plans: Sequence[CopyPlan]) -> None:
        if sum(map(self._copy_engine.memory.nbytes, plans)) > LARGE_JOB_BYTES:
            is_alone = len(self.core.pulls) + self.core.readers == 1
            self._poller.expect(0.0, 0.0 if is_alone else GIVE_WAY_SECONDS)
            self._large_jobs.add(job)

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(at, self.locked, self._on_timer)


def _comes_when_idle(event: events.Event) -> bool:
    return type(event) is events.Tick or (
        type(event) is events.Received and type(event.message) in messages.BEATS
    )


def _has_work_open(core: Core) -> bool:
    """A kept offer that is written and has no reader may stand idle for ever."""
    return bool(core.readers or core.group_requests) or not all(
        type(each) is Offer and each.state is OfferState.OFFERED and not each.receivers
        for each in reversed(core.operations.values())
    )


def _has_unsent_messages(core: Core) -> bool:
    return any(link.unsent and not link.dial_failure for link in core.links.values())
