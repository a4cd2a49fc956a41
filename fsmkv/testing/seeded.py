"""The simulated world on a virtual clock, with real bytes. A seed chooses each latency and each fault."""

from __future__ import annotations

import heapq
import itertools
import math
import random
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from itertools import product
from typing import Any, Literal, cast, get_args

import attrs
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fsmkv.entities.effects import Dial
from fsmkv.entities.events import CancelCalled, Committed, Event, Found
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.outcome import Outcome, Status
from fsmkv.entities.records import Settings
from fsmkv.errors import Error, shown
from fsmkv.handlers.context import EngineContext
from fsmkv.layout.plan import CopyPlan, segments
from fsmkv.runtime.addresses import HEAD_START_SECONDS
from fsmkv.runtime.completions import Completions
from fsmkv.testing.coverage import Coverage
from fsmkv.testing.invariants import History
from fsmkv.testing.watch import Watch
from fsmkv.testing.world import CONNECTION_BROKE, End, Job, Process, is_heartbeat
from fsmkv.transports.memory import Memory

USUAL_SECONDS = 1e-4  # for a message to arrive, or a job to move a few pieces
LONGEST_JOB_LAG_SECONDS = 0.25
CRASHED = "its process crashed"

_RETRANSMISSION_SECONDS = 0.2  # TCP's first wait, which doubles with each try
_LONGEST_BACKOFF_SECONDS = 120.0
_WORST_CLOCK_DRIFT = 0.05
_DATED = (Found, Committed)  # the board says how long ago they happened
_CORRUPTED = "bytes were corrupted in transit, and failed their checksum"

Action = Callable[[], object]
Fault = Literal["cut", "pause", "stall", "crash", "failed_copy", "cancel", "corrupt", "partition"]
Piece = NDArray[Any]  # a view of one layer's tokens, within one block of either side


def _within(least: float, most: float) -> Any:
    def check(_: object, field: attrs.Attribute[float], value: object) -> None:
        if not isinstance(value, int | float) or not least <= value <= most:
            raise Error(f"{field.name} must be a number from {least:g} to {most:g}, not {shown(value)}")

    return check


@attrs.frozen(kw_only=True)
class Faults:
    """The chance of each fault at each step of an engine's work. A transfer takes about eight steps.

    `delay` makes a message late and `slow_copy` a part of a copy, by up to `longest_delay` seconds. `cut`
    breaks a connection, `pause` freezes an engine for up to `longest_pause` seconds, and `crash` kills it.
    `failed_copy` and `cancel` strike one operation. `corrupt` changes a bit on its way to an engine, and
    `partition` cuts an engine off for up to `longest_pause` seconds. `stall` stops only its Python for as
    long, so that it still serves what it has offered. Heartbeats are not steps, so an idle engine is left in
    peace.
    """

    delay: float = attrs.field(default=0.0, validator=_within(0, 1))
    slow_copy: float = attrs.field(default=0.0, validator=_within(0, 1))
    cut: float = attrs.field(default=0.0, validator=_within(0, 1))
    pause: float = attrs.field(default=0.0, validator=_within(0, 1))
    stall: float = attrs.field(default=0.0, validator=_within(0, 1))
    crash: float = attrs.field(default=0.0, validator=_within(0, 1))
    failed_copy: float = attrs.field(default=0.0, validator=_within(0, 1))
    cancel: float = attrs.field(default=0.0, validator=_within(0, 1))
    corrupt: float = attrs.field(default=0.0, validator=_within(0, 1))
    partition: float = attrs.field(default=0.0, validator=_within(0, 1))
    longest_delay: float = attrs.field(default=1.0, validator=_within(0, 1e6))
    longest_pause: float = attrs.field(default=60.0, validator=_within(0, 1e6))


class SeededWorld:
    """What the processes of one simulation share: virtual time, the seed's draws, and their addresses."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.now = 0.0
        self.random = random.Random(seed)
        self.history = History()
        self.coverage = Coverage(runs=1)
        self.misuses: list[str] = []  # by the engines' callers
        self.listeners: dict[str, SeededProcess] = {}  # by address
        self._due: list[tuple[float, int, SeededProcess | None, Action]] = []
        self._next_place = itertools.count().__next__
        self.set_faults(Faults())

    def after(self, seconds: float, action: Action, process: SeededProcess | None = None) -> None:
        """A process's action waits while it is paused, and is dropped once it is dead."""
        heapq.heappush(self._due, (self.now + seconds, self._next_place(), process, action))

    def run(self, seconds: float, until: Callable[[], object] | None = None) -> bool:
        """Let that much time pass, or less if `until` comes true, and say if it did. Actions may call it."""
        end, due = self.now + seconds, self._due
        while not (until and until()):
            if not due or due[0][0] > end:
                self.now = max(self.now, end)
                return False
            self.now, _, process, action = heapq.heappop(due)
            if process is None or process.state is _RUNNING:
                action()
            elif process.is_alive:
                process.postponed.append(action)
        return True

    def covered(self) -> Coverage:
        return attrs.evolve(self.coverage, rows=self.history.rows())

    def set_faults(self, faults: Faults) -> None:
        self.faults = faults
        self._chances: dict[Fault, float] = {fault: getattr(faults, fault) for fault in get_args(Fault)}
        self._chance_of_any = sum(self._chances.values())
        self.draw_latency = partial(self._draw_duration, faults.delay, faults.longest_delay)
        # Bounded, as a hung local device is the one thing that may delay an outcome.
        longest_lag = min(faults.longest_delay, LONGEST_JOB_LAG_SECONDS)
        self.draw_job_lag = partial(self._draw_duration, faults.slow_copy, longest_lag)

    def draw_fault(self) -> Fault | None:
        if self.random.random() >= self._chance_of_any:
            return None
        return self.random.choices(list(self._chances), list(self._chances.values()))[0]

    def draw_pause(self) -> float:
        return self._draw_up_to(self.faults.longest_pause)

    def _draw_duration(self, chance_of_delay: float, longest: float) -> float:
        usual = USUAL_SECONDS * (0.1 + 1.8 * self.random.random())
        return usual + self._draw_up_to(longest) if self.random.random() < chance_of_delay else usual

    def _draw_up_to(self, longest: float) -> float:
        """Mostly short, yet often enough near the longest."""
        return longest * self.random.random() ** 3


@attrs.frozen
class Options:
    """An engine's, which a restart keeps."""

    address: str
    settings: Settings
    transports: tuple[str, ...]
    secrets: tuple[bytes, ...]
    checksum: bool


class _RunState(Enum):
    RUNNING = auto()
    PAUSED = auto()
    DEAD = auto()


_RUNNING, _PAUSED, _DEAD = _RunState  # Looking up an enum's member is slow, and each action asks.


class SeededProcess(Process):
    """It schedules each thing that becomes pending, and draws a fault at each step. Its clock is its own."""

    completions: Completions

    def __init__(self, world: SeededWorld, incarnation: str, options: Options) -> None:
        super().__init__(incarnation, options.address, options.settings)
        self.world = world
        self.options = options
        self.fault: str | None = None  # that ended it
        self.postponed: list[Action] = []
        self.on_end: dict[int, Action] = {}  # by operation, called at each sign that it may have ended
        self.watch = Watch(self.address, self.memories, world.misuses.append)
        self.movers: dict[int, _Mover] = {}  # by job
        self.copies_to_fail = self.pieces_to_corrupt = 0
        self.state = _RUNNING
        self._clock_rate = 1 + world.random.uniform(-_WORST_CLOCK_DRIFT, _WORST_CLOCK_DRIFT)
        self._clock_origin = world.random.uniform(0, 1e4)
        self._stopped_at = self._paused_until = self._time_paused = 0.0
        self._stall: list[Action] | None = None  # what waits for its Python, while that is stalled
        self._stalled_until = 0.0
        self._news_times: list[float] = []
        self._timers_set = 0
        self._backoffs: dict[End, float] = {}  # of the ends that a partition holds up
        self._record = world.history.add(incarnation, self.address, options.settings, self.clock, world.now)
        world.listeners[self.address] = self

    @property
    def is_running(self) -> bool:
        return self.state is _RUNNING

    @property
    def is_alive(self) -> bool:
        return self.state is not _DEAD

    @property
    def is_stalled(self) -> bool:
        return self._stall is not None

    @property
    def runs_python(self) -> bool:
        return self.is_running and not self.is_stalled

    @property
    def clock(self) -> float:
        return self._clock_origin + self._clock_rate * self.world.now

    @property
    def uptime(self) -> float:
        """For how long it has been able to work, by its own clock."""
        until = self.world.now if self.runs_python else self._stopped_at
        return self._clock_rate * (until - self._time_paused)

    def after(self, seconds: float, action: Action) -> None:
        self.world.after(seconds, action, self)

    def in_python(self, seconds: float, action: Action) -> None:
        """As `after`, for what the board's thread cannot do."""
        self.world.after(
            seconds, lambda: action() if self._stall is None else self._stall.append(action), self
        )

    def submit(self, event: Event) -> None:
        if self.is_alive:
            super().submit(event)

    def step(self, event: Event) -> EngineContext:
        self.now = self.clock
        ctx = super().step(event)
        self._record(event, ctx)
        if not is_heartbeat(event) and (fault := self.world.draw_fault()):
            self.after(0, partial(self._inject, fault))
        return ctx

    def perform(self) -> None:
        if self.state is not _RUNNING:
            self.postponed.insert(0, self.perform)  # before any news that came later
        elif self._stall is not None:
            self._stall.insert(0, self.perform)
        else:
            super().perform()

    def answer(self, event: Event) -> None:
        self.in_python(USUAL_SECONDS, partial(self.submit, event))

    def on_news(self) -> None:
        self._news_times += [self.clock] * (len(self.board.inbox) - len(self._news_times))
        self.in_python(self.world.draw_job_lag(), self.hear_news)

    def take_news(self) -> list[Event]:
        news, times, self._news_times = super().take_news(), self._news_times, []
        for place, event in enumerate(news):
            if isinstance(event, _DATED) and place < len(times):
                news[place] = replace(event, ago=self.clock - times[place])
        return news

    def on_timer(self) -> None:
        self._timers_set += 1
        seconds = max(0.0, self.wake_at - self.clock) / self._clock_rate
        self.in_python(seconds + USUAL_SECONDS, partial(self._tick_if_latest, self._timers_set))

    def _tick_if_latest(self, timer: int) -> None:
        if timer == self._timers_set:
            self.hear_news()
            self.tick()

    def on_report(self, operation: int, outcome: Outcome) -> None:
        self.watch.look(operation)
        if action := self.on_end.get(operation):
            action()

    on_group_outcome = on_report

    # Dials.

    def on_dial(self, dial: Dial) -> None:
        timeout = partial(self._fail, dial, Status.PEER_LOST, "the handshake timed out", is_silent=True)
        self.in_python(HANDSHAKE_SECONDS, timeout)
        self._reach(dial)

    def _reach(self, dial: Dial) -> None:
        if self.dials.get(dial.link) is not dial:
            return
        server = self.world.listeners.get(dial.address)
        if self.is_cut_off_from(server) if server else self.partitions:
            self.after(HEAD_START_SECONDS, partial(self._reach, dial))
        elif server:
            server.in_python(self.world.draw_latency(), partial(self._shake_hands, dial, server))
        else:
            self._refuse(dial, Status.PEER_LOST, "connection refused")

    def _shake_hands(self, dial: Dial, server: SeededProcess) -> None:
        if self.dials.get(dial.link) is not dial:
            return
        common = [name for name in self.options.transports if name in server.options.transports]
        ours, theirs = set(self.options.secrets), set(server.options.secrets)
        if ours != theirs and not ours & theirs:
            self._refuse(dial, Status.DENIED, "the secrets differ")
        elif not common:
            self._refuse(dial, Status.INCOMPATIBLE, "the two engines have no transport in common")
        else:
            self.connect(dial, server, common[0], boards_send=self.world.random.random() < 0.75)

    def _refuse(self, dial: Dial, status: Status, cause: str) -> None:
        self.in_python(self.world.draw_latency(), partial(self._fail, dial, status, cause))

    def _fail(self, dial: Dial, status: Status, cause: str, *, is_silent: bool = False) -> None:
        if self.dials.get(dial.link) is dial:
            self.fail_dial(dial, status, cause, is_silent=is_silent)

    # Messages.

    def on_arrival(self, end: End) -> None:
        self.world.after(self.world.draw_latency(), partial(self._deliver, end), self)

    def on_hang_up(self, end: End) -> None:
        end.is_broken = True
        if not end.is_cut_off:
            self.on_stream_lost(end, CONNECTION_BROKE)

    def _deliver(self, end: End) -> None:
        if not end.arriving or end in self._backoffs:
            return
        if end.is_held_up:
            self._retransmit(end)
        else:
            end.deliver()

    def _retransmit(self, end: End) -> None:
        """As TCP does, ever more rarely. So a connection stays quiet long after its partition has healed."""
        if not end.is_cut_off:
            self._backoffs.pop(end, None)
            while end.arriving:
                end.deliver()
        elif end.is_open:
            backoff = 2 * self._backoffs[end] if end in self._backoffs else _RETRANSMISSION_SECONDS
            self._backoffs[end] = min(backoff, _LONGEST_BACKOFF_SECONDS)
            self.after(self._backoffs[end], partial(self._retransmit, end))

    # Jobs.

    def on_job(self, job: Job) -> None:
        mover = self.movers[job.number] = _Mover(self, job)
        mover.start()
        if job.end and job.is_streamed and (job.end.is_broken or not job.end.has_data_connection):
            self.on_stream_lost(job.end, CONNECTION_BROKE)

    def on_stop(self, job: Job) -> None:
        self.movers[job.number].stop("it was stopped")

    def on_stream_lost(self, end: End, cause: str) -> None:
        for job in self.jobs.values():
            if job.end is end and job.is_streamed:
                self.movers[job.number].stop(cause)

    def end_job(self, job: Job, failure: str | None = None, *, is_local: bool = False) -> None:
        while self.board.inbox:  # Its answer to the effects of some news may stop this very job.
            self.hear_news()
        del self.movers[job.number]
        super().end_job(job, failure, is_local=is_local)

    # Faults.

    def pause(self, seconds: float = math.inf) -> None:
        if self.is_running:
            self._end_stall()
            self.state, self._stopped_at = _PAUSED, self.world.now
        self._paused_until = max(self._paused_until, self.world.now + seconds)
        if seconds != math.inf:
            self.world.after(seconds, self._resume_if_due)

    def _resume_if_due(self) -> None:
        if self.world.now >= self._paused_until:
            self.resume()

    def stall(self, seconds: float = math.inf) -> None:
        if self.is_running and self._stall is None:
            self._stall, self._stopped_at = [], self.world.now
            self.world.coverage.traits["stalls"] += 1
        self._stalled_until = max(self._stalled_until, self.world.now + seconds)
        if seconds != math.inf:
            self.world.after(seconds, self._end_stall_if_due)

    def _end_stall_if_due(self) -> None:
        if self.world.now >= self._stalled_until:
            self._end_stall()

    def _end_stall(self) -> None:
        waiting, self._stall, self._stalled_until = self._stall, None, 0.0
        if waiting is not None:
            self._time_paused += self.world.now - self._stopped_at
            for action in waiting:
                self.in_python(0, action)

    def resume(self) -> None:
        self._end_stall()
        if self.state is _PAUSED:
            self.state, self._paused_until = _RUNNING, 0.0
            self._time_paused += self.world.now - self._stopped_at
            for action in self.postponed:
                self.after(0, action)
            self.postponed.clear()

    def partition(self, seconds: float) -> None:
        self.partitions += 1
        self.world.after(seconds, self._end_a_partition)

    def _end_a_partition(self) -> None:
        if self.is_alive:  # a host that has vanished stays so
            self.partitions = max(0, self.partitions - 1)

    def heal(self) -> None:
        if self.is_alive:
            self.partitions = self.copies_to_fail = self.pieces_to_corrupt = 0
            self.resume()

    def exit(self, fault: str | None = None) -> None:
        """With a fault, its open operations fail."""
        if self.is_alive:
            self.pause()
            self.state, self.fault = _DEAD, fault
            self.postponed.clear()
            del self.world.listeners[self.address]
            super().exit()
            self.completions.close(fault)
            self.watch.look()
            for action in reversed([*self.on_end.values()]):
                action()

    def _inject(self, fault: Fault) -> None:
        if not getattr(self.world.faults, fault):
            return  # it waited out a pause, during which the faults were stopped
        choose = self.world.random.choice
        match fault:
            case "cut" if self.ends:
                choose(list(self.ends.values())).cut()
            case "pause":
                self.pause(self.world.draw_pause())
            case "stall":
                self.stall(self.world.draw_pause())
            case "crash":
                self.exit(CRASHED)
            case "failed_copy" if self.jobs:
                self.copies_to_fail = 1
            case "corrupt" if self.ends:
                end = choose(list(self.ends.values()))
                if end.streams and self.world.random.random() < 0.75:
                    self.pieces_to_corrupt = 1
                elif not end.is_broken:
                    self.world.coverage.traits["corrupted messages"] += 1
                    end.arrive(end.corrupted())
            case "partition":
                self.partition(self.world.draw_pause())
            case "cancel" if self.core.operations:
                self.submit(CancelCalled(choose(list(self.core.operations))))


class _Mover:
    """Moves one job's bytes, a few pieces at a time. The core hears of its end some time after the last."""

    def __init__(self, process: SeededProcess, job: Job) -> None:
        self._process = process
        self._job = job
        self._targets = _pieces(process.memories, job.targets)
        self._sources: deque[Piece] = deque()  # for a streamed read, the frames that have arrived
        if job.end is None or job.tag is not None:
            self._sources = _pieces(process.memories, job.sources)
        elif not job.is_streamed:
            self._sources = _pieces(job.end.attached, job.sources)
        self._failure: str | None = None
        self._has_sent = self._has_bad_bytes = self._has_ended = False

    def start(self) -> None:
        if self._sources:
            self._go_on()

    def stop(self, cause: str) -> None:
        """It may still move something before it notices."""
        if not self._failure and not self._has_ended:
            self._failure = cause
            self._go_on()

    def _go_on(self) -> None:
        self._process.after(self._process.world.draw_job_lag(), self._work)

    def _work(self) -> None:
        if self._has_ended:
            return
        self._note_reading()
        most = 2 * len(self._targets or self._sources)
        count = min(len(self._sources), int(self._process.world.random.random() * most) + 1)
        if self._job.end and self._job.tag is not None:
            self._send(count, self._job.end, self._job.tag)
        else:
            self._write(count)

    def _note_reading(self) -> None:
        job, process = self._job, self._process
        if job.end is None or job.tag is not None:
            process.watch.engine_reads(job.operation, job.sources)
        elif not job.is_streamed and (pull := process.core.operations.get(job.operation)):
            source = _peer_at(job.end)
            if offer := source.core.offers.get(pull.key):
                source.watch.engine_reads(offer.id, job.sources)

    def _write(self, count: int) -> None:
        if self._process.copies_to_fail and not self._failure:
            self._process.copies_to_fail -= 1
            self._failure, count = "a simulated fault", count // 2
        with self._process.watch.engine_writing(self._job.operation, self._job.targets):
            for _ in range(count):
                self._targets.popleft()[...] = self._sources.popleft()
        if self._failure or not self._targets:
            self._end(is_complete=not (self._targets or self._has_bad_bytes))
        elif self._sources:
            self._go_on()

    def _send(self, count: int, end: End, tag: int) -> None:
        peer = _peer_at(end)
        if not self._failure and not peer.is_running:
            peer.after(0, self._go_on)  # the socket's buffer is full until the receiver reads again
            return
        if not self._failure and end.is_cut_off:
            self._process.after(_RETRANSMISSION_SECONDS, self._work)
            return
        frames = []
        if not self._failure:
            self._has_sent, frames = True, [self._sources.popleft() for _ in range(count)]
        elif self._has_sent and end.has_data_connection and not end.is_cut_off:
            frames = [np.zeros_like(piece) for piece in self._sources]  # pads the open frame
        if frames and tag in peer.movers:  # frames for a job that has ended are discarded
            peer.movers[tag]._receive(frames)
        if self._failure or not self._sources:
            self._end(is_complete=not self._sources)
        else:
            self._go_on()

    def _receive(self, sent: list[Piece]) -> None:
        end = self._job.end
        if end is None or not self._job.is_streamed:
            return
        frames = [self._as_received(piece) for piece in sent]
        is_checked = self._process.options.checksum or _peer_at(end).options.checksum
        if is_checked and _checksum(frames) != _checksum(sent):
            end.break_data_connection(_CORRUPTED)
            self._has_bad_bytes = True  # they still land, as they do before a real checksum is compared
        if not self._sources:
            self._go_on()
        self._sources += frames

    def _as_received(self, piece: Piece) -> Piece:
        frame = piece.copy()
        if self._process.pieces_to_corrupt:
            self._process.pieces_to_corrupt -= 1
            self._process.world.coverage.traits["corrupted payloads"] += 1
            bit = self._process.world.random.randrange(8 * frame.nbytes)
            frame.reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
        return frame

    def _end(self, *, is_complete: bool) -> None:
        self._has_ended = True
        report = partial(self._process.end_job, self._job, None if is_complete else self._failure)
        self._process.in_python(self._process.world.draw_job_lag(), report)


def _peer_at(end: End) -> SeededProcess:
    return cast(SeededProcess, end.other.process)


def _pieces(memories: Mapping[int, Memory], plans: Sequence[CopyPlan]) -> deque[Piece]:
    """The two sides of a transfer cut their plans at the same tokens, so their pieces pair up."""
    found: deque[Piece] = deque()
    for plan in plans:
        views, heads = memories[plan.cache].views, slice(plan.head, plan.head + plan.heads)
        each = product(plan.views, segments(plan, views[0].shape[3]))
        found += [views[view][block, :, heads, rows] for view, (block, rows) in each]
    return found


def _checksum(frames: list[Piece]) -> int:
    return zlib.crc32(b"".join(frame.tobytes() for frame in frames))
