"""Carries out the core's effects, and turns what comes of them into events."""

import asyncio
import logging
import threading
from collections.abc import Callable
from typing import Any

from fsmkv.entities import effects, events
from fsmkv.entities.core import Core
from fsmkv.entities.messages import BEATS, AnyMessage, Fetch
from fsmkv.entities.records import Feed
from fsmkv.errors import Error
from fsmkv.layout.plan import Walk
from fsmkv.runtime.control.channel import Submit
from fsmkv.runtime.control.network import Network
from fsmkv.runtime.outcomes.inbox import Inbox
from fsmkv.runtime.switchboard import Switchboard
from fsmkv.transports.host import Host, explain

# After a message an answer is likely. So whoever waits spins before it sleeps, unless a large job needs the
# cores, and the threads that copy give way to whoever has to answer.
SPIN_SECONDS = 0.0005
GIVE_WAY_SECONDS = 0.003
LARGE_JOB_BYTES = 1 << 20

log = logging.getLogger("fsmkv.runtime")


class Performer:
    """Made on the progress thread. One thread at a time may call `perform`."""

    def __init__(
        self, core: Core, inbox: Inbox, board: Switchboard, network: Network, host: Host, submit: Submit
    ) -> None:
        self.drained = threading.Event()
        self.stopped = threading.Event()
        self._core = core
        self._board = board
        self._network = network
        self._host = host
        self._submit = submit
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._outbox: dict[int, list[AnyMessage]] = {}  # by link
        self._large_jobs: set[int] = set()
        self._targets: dict[int, tuple[Walk, ...]] = {}  # by job
        self._in_order: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Dial: lambda dial: network.dial(dial.link, dial.address),
            effects.LookUp: lambda look_up: network.look_up(look_up.operation, look_up.addresses),
            effects.Tell: lambda tell: self._outbox.setdefault(tell.link, []).append(tell.message),
            effects.Disconnect: self._disconnect,
            effects.Expose: lambda expose: network.path(expose.link).expose(expose.cache),
            effects.Attach: lambda attach: network.path(attach.link).attach(attach.cache),
            effects.Detach: lambda detach: network.path(detach.link).detach(detach.cache),
            effects.Read: self._read,
            effects.Send: self._send,
            effects.CopyLocally: self._copy,
            effects.Stop: lambda stop: host.stop(stop.job),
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
        board.listen(host.fileno(), self._on_workers_news)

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
        self._host.copy(copy.job, copy.sources, copy.targets)

    def _filled(self, job: int, targets: tuple[Walk, ...]) -> events.JobEnded:
        """A queue of `torch.multiprocessing` moves a tensor later, perhaps after the call has looked."""
        try:
            for walk in targets:
                if require_unmoved := self._host.memories[walk.cache].require_unmoved:
                    require_unmoved("its cache")
        except Error as problem:
            return events.JobEnded(job, str(problem), is_local=True)
        return events.JobEnded(job)

    def _send(self, send: effects.Send) -> None:
        self._make_room_for(send.job, send.sources)
        self._network.path(send.link).send(send.job, send.tag, send.sources)

    def _make_room_for(self, job: int, walks: tuple[Walk, ...]) -> None:
        if sum(map(self._host.measure, walks)) > LARGE_JOB_BYTES:
            is_alone = len(self._core.pulls) + self._core.readers == 1
            self._board.poller.expect(0.0, 0.0 if is_alone else GIVE_WAY_SECONDS)
            self._large_jobs.add(job)

    def _on_workers_news(self) -> None:
        batch: list[events.Event] = []
        for number, error in self._host.finished():
            self._large_jobs.discard(number)
            failure = explain(error) if error else None
            if (targets := self._targets.pop(number, None)) and not error:
                batch.append(self._filled(number, targets))
            elif owner := self._core.jobs.get(number):
                if error and isinstance(owner, Feed):
                    self._network.catch_up(owner.link.id)  # the source may have said why
                batch.append(events.JobEnded(number, failure, is_local=isinstance(error, str)))
            elif number in self._core.gates:
                batch.append(events.GatePassed(number, failure))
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
