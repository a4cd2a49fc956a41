"""The production core, driven by the simulator instead of sockets, threads and a clock."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np

from fsmkv.entities import effects, events
from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.entities.messages import BEATS
from fsmkv.entities.outcome import Outcome
from fsmkv.entities.records import Core, Settings
from fsmkv.errors import Error
from fsmkv.handlers.dispatch import step
from fsmkv.layout.layout import Layout, view_dtype
from fsmkv.runtime.completions import Completion
from fsmkv.runtime.service import Answer, Fence, Service
from fsmkv.testing.breach import BreachError
from fsmkv.testing.simulator.agenda import Agenda, Process
from fsmkv.testing.simulator.event import SimulatedEvent
from fsmkv.testing.simulator.faults import USUAL_SECONDS, WORST_CLOCK_DRIFT, Chance, Fault
from fsmkv.testing.simulator.judge import Judge
from fsmkv.testing.simulator.network import Identity, Station
from fsmkv.testing.simulator.workers import Job, Workers, pieces
from fsmkv.trace.format import Header
from fsmkv.trace.kinds import ENGINE
from fsmkv.transports.memory import Memory, Order, lay_out

LONGEST_WAIT_SECONDS = 3600.0  # for a wait with no timeout, which would otherwise hang the test

CRASHED = "its process crashed"

_CORE_VERSION = ENGINE.version


@attrs.frozen
class World:
    """What the engines of one simulation share."""

    chance: Chance
    agenda: Agenda = attrs.Factory(Agenda)
    judge: Judge = attrs.Factory(Judge)
    directory: dict[str, Station] = attrs.Factory(dict)


class SimulatedService(Service):
    def __init__(self, world: World, settings: Settings, identity: Identity) -> None:
        super().__init__(settings)
        chance = self._chance = world.chance
        self.address = identity.address
        self.core = Core(settings)
        self.memories: dict[int, Memory] = {}
        drift = chance.uniform(-WORST_CLOCK_DRIFT, WORST_CLOCK_DRIFT)
        self.process = Process(world.agenda, clock_offset=chance.uniform(0, 1e4), clock_rate=1 + drift)
        self.workers = Workers(self.process, chance, self.feed)
        self.station = world.directory[self.address] = Station(
            identity,
            self.process,
            self.workers,
            self.memories,
            chance,
            world.directory,
            self.new_number,
            self.feed,
        )
        self._agenda = world.agenda
        self._record = world.judge.watch(self._header(identity))
        self._effects: deque[effects.Effect] = deque()
        self._watchers: dict[int, tuple[Completion, Callable[[], object]]] = {}
        self._wake: effects.Wake | None = None
        self._fault: str | None = None
        self._is_drained = self._has_stopped = False
        self._performers: dict[type[effects.Effect], Callable[[Any], object]] = {
            effects.Dial: lambda dial: self.station.dial(dial.link, dial.address),
            effects.LookUp: self._look_up,
            effects.SendMessage: lambda tell: self.station.ends[tell.link].tell(tell.message),
            effects.Disconnect: lambda disconnect: self.station.disconnect(disconnect.link),
            effects.Expose: self.station.expose,
            effects.Attach: lambda attach: self.station.ends[attach.link].exposed[attach.cache.id],
            effects.Detach: lambda detach: self.station.ends[detach.link].exposed.pop(detach.cache),
            effects.Read: self.station.read,
            effects.Send: self.station.send,
            effects.CopyLocally: self._copy,
            effects.Stop: self._stop,
            effects.Wake: self._set_timer,
            effects.Report: self._report,
            effects.Announce: self._announce,
            effects.Adopt: self._adopt,
            effects.Drained: self._note_idle,
            effects.Stopped: self._note_idle,
        }

    def feed(self, event: events.Event) -> bool:
        if not self.process.is_alive:
            return False
        try:
            turn = step(self.core, self.process.clock, event)
        except Error:
            raise
        except Exception as bug:
            raise BreachError(f"the core of {self.address} raised {bug!r} on {event!r:.300}") from bug
        self._record(event, turn)
        self._effects += turn.effects
        if self.process.is_running:
            self._perform()
        else:
            self.process.postponed.insert(0, self._perform)  # before any news that came later
        if not _is_heartbeat(event) and (fault := self._chance.next_fault()):
            self.process.after(0, partial(self._inject, fault))
        return True

    def look(self, question: Callable[[Core], Answer]) -> Answer:
        return question(self.core)

    def allocate(self, layout: Layout, blocks: int, order: Order) -> Memory:
        size = blocks * layout.block_bytes
        try:
            elements = np.zeros(size, np.uint8).view(view_dtype(layout))
        except (MemoryError, ValueError):
            raise Error(f"a simulated cache is real memory, and the system refused {size:,} bytes") from None
        return Memory(lay_out(elements, layout, blocks, order), order=order)

    def hold_memory(self, cache: int, memory: Memory) -> None:
        if memory.device is not None:
            raise Error("a simulated engine takes only host memory")
        self.memories[cache] = memory

    def drop_memory(self, cache: int) -> None:
        self.memories.pop(cache, None)

    def as_event(self, after: object) -> SimulatedEvent:
        if not isinstance(after, SimulatedEvent):
            raise Error(f"after must be an event from Simulation.event(), not {type(after).__name__}")
        return after

    def watch_event(self, fence: Fence) -> None:
        def report(failure: str | None) -> None:
            self.process.after(USUAL_SECONDS, partial(self.feed, events.FencePassed(fence.number, failure)))

        fence.event._when_passed(report)

    @property
    def fault(self) -> str | None:
        return self._fault

    def poll(self, group: str, timeout: float | None, at_least: int, at_most: int | None) -> list[Outcome]:
        self._block(timeout, lambda: len(self._inbox.tray(group)) >= at_least)
        return self.collect(group, at_most)

    def wait(self, slot: Completion, timeout: float | None) -> Outcome | None:
        self._block(timeout, lambda: slot.outcome)
        return super().wait(slot, 0)

    def close(self, timeout: float | None) -> None:
        self.closing = True
        self.process.resume()
        try:
            if timeout != 0 and self.feed(events.DrainCalled()):
                self._block(timeout, lambda: self._is_drained)
        finally:
            if self.feed(events.ShutdownCalled()):
                self._block(None, lambda: self._has_stopped)
            self.halt(None)

    def halt(self, fault: str | None) -> None:
        """The process ends. With a fault, its open operations fail."""
        if self.process.is_alive:
            self._fault = fault
            self.process.kill()
            self.station.close()
            self._inbox.close(fault)
            while self._watchers:
                self._watchers.popitem()[1][1]()

    def partition(self, seconds: float) -> None:
        def heal() -> None:
            self.station.partitions = max(0, self.station.partitions - self.process.is_alive)

        self.station.partitions += 1
        self._agenda.after(seconds, heal)

    def when_ended(self, slot: Completion, action: Callable[[], object]) -> None:
        """Act at the very moment of an outcome, as the quickest caller would."""
        if slot.outcome:
            action()
        else:
            self._watchers[slot.number] = slot, action

    def _block(self, timeout: float | None, until: Callable[[], object]) -> None:
        if timeout == 0:
            self._agenda.run(USUAL_SECONDS)  # so that a loop that only polls still gets somewhere
            return
        limit = LONGEST_WAIT_SECONDS if timeout is None or timeout >= MAX_SECONDS else timeout
        if not self._agenda.run(limit, lambda: until() or not self.process.is_alive) and limit != timeout:
            raise Error(f"this wait has no timeout, and has lasted {limit:.0f} simulated seconds")

    def _inject(self, fault: Fault) -> None:
        if not getattr(self._chance.faults, fault):
            return  # it waited out a pause, during which the faults were stopped
        match fault:
            case "cut" if self.station.ends:
                self._chance.choice(list(self.station.ends.values())).cut()
            case "pause":
                self.process.pause(self._chance.length_of_a_pause())
            case "crash":
                self.halt(CRASHED)
            case "failed_copy" if self.workers.jobs:
                self.workers.copies_to_fail = 1
            case "corrupt" if self.station.ends:
                end = self._chance.choice(list(self.station.ends.values()))
                if end.streams and self._chance.random() < 0.75:
                    self.station.pieces_to_corrupt = 1
                else:
                    end.corrupt_a_message()
            case "partition":
                self.partition(self._chance.length_of_a_pause())
            case "cancel" if self.core.operations:
                self.feed(events.CancelCalled(self._chance.choice(list(self.core.operations))))

    def _perform(self) -> None:
        while self._effects:
            effect = self._effects.popleft()
            try:
                self._performers[type(effect)](effect)
            except LookupError as bug:
                raise BreachError(f"{self.address} has no such link, cache or job: {effect!r:.300}") from bug

    def _look_up(self, look_up: effects.LookUp) -> None:
        """A simulated address stands only for itself."""
        self.process.after(USUAL_SECONDS, partial(self.feed, events.LookedUp(look_up.operation, {})))

    def _copy(self, copy: effects.CopyLocally) -> None:
        sources, targets = pieces(self.memories, copy.sources), pieces(self.memories, copy.targets)
        self.workers.start(Job(copy.job, copy.operation, sources, targets))

    def _stop(self, stop: effects.Stop) -> None:
        if stop.job % 2:  # a fence's number is even, and the core ignores its passing
            self.workers.stop(stop.job)

    def _set_timer(self, wake: effects.Wake) -> None:
        self._wake = wake
        self.process.after(self.process.seconds_until(wake.at) + USUAL_SECONDS, partial(self._tick, wake))

    def _tick(self, wake: effects.Wake) -> None:
        if wake is self._wake:
            self.feed(events.Tick())

    def _report(self, report: effects.Report) -> None:
        if any(job.operation == report.operation for job in self.workers.jobs.values()):
            raise BreachError(f"a job of {self.address} outlived this outcome: {report.outcome.reason}")
        self._inbox.on_report(report)
        self._tell_the_watcher(report.operation)

    def _announce(self, announce: effects.Announce) -> None:
        self._inbox.on_announce(announce)
        self._tell_the_watcher(announce.operation)

    def _adopt(self, adopt: effects.Adopt) -> None:
        self._inbox.on_adopt(adopt)
        self._tell_the_watcher(adopt.operation)

    def _tell_the_watcher(self, operation: int) -> None:
        if operation in self._watchers and self._watchers[operation][0].outcome:
            self._watchers.pop(operation)[1]()

    def _note_idle(self, effect: effects.Drained | effects.Stopped) -> None:
        self._is_drained, self._has_stopped = True, isinstance(effect, effects.Stopped)

    def _header(self, identity: Identity) -> Header:
        return Header(
            core=_CORE_VERSION,
            incarnation=identity.incarnation,
            address=identity.address,
            settings=self.settings,
            time=self.process.clock,
            wall_time=self._agenda.now,
        )


def _is_heartbeat(event: events.Event) -> bool:
    return type(event) is events.Tick or (type(event) is events.Received and type(event.message) in BEATS)
