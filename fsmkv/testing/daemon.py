"""The daemon and its workers, as they run in production, on a simulated host that fails at every store."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import attrs

from fsmkv import native
from fsmkv.entities import daemon
from fsmkv.entities.daemon import ANSWERED, IDLE, PREPARING, REQUESTED, SUSPICION_SECONDS
from fsmkv.handlers.context import Step, StepContext
from fsmkv.node import offsets
from fsmkv.node.daemon import DaemonDriver
from fsmkv.node.locks import LockDriver
from fsmkv.node.processes import ProcessTracker
from fsmkv.node.segment import DAEMON_TICKET, DaemonLostError, EvictedError, LockTimeoutError, Segment
from fsmkv.node.worker import register
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row, rows_taken

PATIENCE_SECONDS = 0.06
QUANTUM_SECONDS = 0.01  # by which the clock moves, once every process waits
_LONG_SECONDS = 2.5 * PATIENCE_SECONDS
_LONGEST_RUN_SECONDS = 20.0
_SWITCH_CHANCE = 0.3


@attrs.frozen
class _WorkerScript:
    name: str
    tgid: int
    kind: Literal["ticketed", "plain", "intruder"] = "ticketed"
    devices: int = 0b01
    timeouts: Sequence[float | None] = (None,)  # one for each turn
    starts_after: float = 0.0
    holds_for: float = 0.01
    stops_for: float = 0.0  # paused, while it holds the lock
    rests_for: float = 0.0  # paused, after each turn
    ending: Literal["exits", "dies holding", "leaves", "withdraws", "scribbles"] = "exits"
    is_visible: bool = True


@attrs.frozen
class _Scenario:
    name: str
    scripts: Sequence[_WorkerScript]
    evict_after: float | None = None


_SCENARIOS = (
    _Scenario(
        "two containers with one tgid, on two devices",
        [
            _WorkerScript("one", 7, devices=0b11, ending="dies holding"),
            _WorkerScript("other", 7, timeouts=(None, None, None)),
        ],
    ),
    _Scenario(
        "a plain worker dies holding the lock",
        [
            _WorkerScript("plain", 10, "plain", ending="dies holding"),
            _WorkerScript("ticketed", 11, devices=0b11, timeouts=(None, None), starts_after=0.01),
        ],
    ),
    _Scenario(
        "a crowd at the mailbox",
        [
            _WorkerScript("first", 10, "plain", ending="leaves"),
            _WorkerScript("second", 11, "plain", devices=0b10, is_visible=False),
            _WorkerScript("on no device", 12, "plain", devices=0b100),
            _WorkerScript("undecided", 13, "plain", ending="withdraws"),
        ],
    ),
    _Scenario("a false answer", [_WorkerScript("confused", 10, "plain", ending="scribbles")]),
    _Scenario(
        "impatience",
        [
            _WorkerScript("holder", 10, holds_for=0.05),
            _WorkerScript("hasty", 11, timeouts=(0, 0.01, None), starts_after=0.02),
        ],
    ),
    _Scenario(
        "holders without slots",
        [
            _WorkerScript("slow", 10, "intruder", holds_for=0.04),
            _WorkerScript(
                "stopped", 11, "intruder", devices=0b10, stops_for=_LONG_SECONDS, ending="dies holding"
            ),
            _WorkerScript("slower", 12, "intruder", holds_for=_LONG_SECONDS),
        ],
    ),
    _Scenario(
        "eviction before the daemon's patience ends",
        [
            _WorkerScript("stopped", 10, stops_for=0.08, timeouts=(None, None)),
            _WorkerScript("waiting", 11, starts_after=0.01),
        ],
        evict_after=0.04,
    ),
    _Scenario(
        "eviction after it",
        [
            _WorkerScript("stopped", 10, "plain", stops_for=_LONG_SECONDS),
            _WorkerScript("resting", 11, devices=0b10, rests_for=_LONG_SECONDS, timeouts=(None, None)),
        ],
        evict_after=0.09,
    ),
)


class _Fault(NamedTuple):
    victim: str
    step: int
    kind: Literal["kill", "pause", "interrupt"]
    seconds: float = 0.0


@attrs.define
class DaemonSimulation:
    runs: int = 0
    rows: set[Row] = attrs.Factory(set)

    def __str__(self) -> str:
        return f"{self.runs:,} runs, with a fault at each store"


def simulate_daemon(seed: int) -> DaemonSimulation:
    """Run each scenario with each fault before each store of each process. Raises `BreachError`."""
    total = DaemonSimulation()
    for scenario in _SCENARIOS:
        for fault in _faults(scenario, _run(scenario, seed, None, total)):
            _run(scenario, seed, fault, total)
    return total


def _faults(scenario: _Scenario, steps: dict[str, int]) -> Iterator[_Fault]:
    interruptible = {script.name for script in scenario.scripts if script.kind == "ticketed"}
    for victim, count in steps.items():
        for step in range(1, count + 1):
            yield _Fault(victim, step, "kill")
            yield _Fault(victim, step, "pause", _LONG_SECONDS)
            if victim in interruptible:
                yield _Fault(victim, step, "interrupt")


def _run(scenario: _Scenario, seed: int, fault: _Fault | None, total: DaemonSimulation) -> dict[str, int]:
    run = _Run(scenario, seed, fault)
    try:
        return run.run()
    except Exception as problem:
        raise BreachError(f"{scenario.name}, seed {seed}, {fault}: {problem!r}") from problem
    finally:
        total.runs += 1
        total.rows |= rows_taken(run.steps)


class _Run:
    """A daemon that is restarted if it dies, some workers, and the invariants that they must keep."""

    def __init__(self, scenario: _Scenario, seed: int, fault: _Fault | None) -> None:
        self.steps: list[Step] = []
        self._scenario = scenario
        self._host = _SimulatedHost(seed, fault)
        self._scheduler, self._words = self._host.scheduler, self._host.words
        # By device: who is using it, and whether the daemon may evict them.
        self._inside: dict[int, tuple[_SimulatedProcess, bool]] = {}
        self._last_inside: dict[int, _SimulatedProcess] = {}

    def run(self) -> dict[str, int]:
        """Raises `BreachError`. Returns how many steps each process took."""
        scheduler = self._scheduler
        scheduler.spawn(_SimulatedProcess("supervisor", 1), self._supervise)
        for script in self._scenario.scripts:
            process = _SimulatedProcess(script.name, script.tgid, script.is_visible)
            scheduler.spawn(
                process, partial(self._run_ticketed if script.kind == "ticketed" else self._run_plain, script)
            )
        scheduler.run()
        return {process.name: process.steps for process in scheduler.processes if process.steps}

    def _supervise(self) -> None:
        scheduler = self._scheduler
        workers = scheduler.processes[1:]
        scheduler.spawn(server := _SimulatedProcess("daemon", 2), self._serve)
        while not (all(worker.is_dead for worker in workers) and self._is_clean()):
            scheduler.sleep(QUANTUM_SECONDS)
            if server.is_dead:
                scheduler.spawn(server := _SimulatedProcess("restarted daemon", 3), self._serve)
        scheduler.end_all()

    def _is_clean(self) -> bool:
        """Until it is, the run does not end, and in the end counts as wedged."""
        select = _SimulatedSegment(self._host).select
        return not (
            self._words.load64(offsets.MAILBOX)
            or self._words.load64(offsets.TICKETED_REQUEST)
            or select(offsets.OWNERS, offsets.ALL_BITS)
            or select(offsets.LOCKS, offsets.LOCK_HELD)
            or select(offsets.GATES, offsets.GATE_HELD)
            or select(offsets.PLACES, offsets.DEVICE_BITS)
        )

    def _serve(self) -> None:
        segment = _SimulatedSegment(self._host)
        segment.mark_alive(DAEMON_TICKET)
        core = daemon.DaemonCore(daemon.DaemonSettings((0, 1), PATIENCE_SECONDS, self._scenario.evict_after))
        driver = DaemonDriver(segment, _SimulatedTracker(self._host), core, self._observe)
        while True:
            driver.serve_once()

    def _observe(self, _: object, ctx: StepContext[Any, Any]) -> None:
        self.steps += ctx.steps

    def _run_ticketed(self, script: _WorkerScript) -> None:
        scheduler, process = self._scheduler, self._scheduler.current
        scheduler.sleep(script.starts_after)
        while True:
            segment = _SimulatedSegment(self._host)
            try:
                name, slot = register(segment, script.tgid, 0, timeout=10.0)
                break
            except DaemonLostError:
                segment.close()
                scheduler.sleep(QUANTUM_SECONDS)
        driver = LockDriver(segment, name, slot)
        driver.observer = self._observe
        for timeout in script.timeouts:
            try:
                process.is_interruptible = True
                disturbed = driver.acquire(script.devices, timeout)
                self._use_devices(script, disturbed)
                driver.release()
                if script.rests_for:
                    scheduler.pause(script.rests_for)
            except (_Interrupted, LockTimeoutError, DaemonLostError, EvictedError) as problem:
                if isinstance(problem, EvictedError) and self._scenario.evict_after is None:
                    raise BreachError(f"{script.name} lost its slot while it lived") from None
                process.is_interruptible = False
                driver.give_up()
        process.is_interruptible = False
        driver.close()
        scheduler.sleep(QUANTUM_SECONDS)

    def _run_plain(self, script: _WorkerScript) -> None:
        scheduler, segment = self._scheduler, _SimulatedSegment(self._host)
        words, device = segment.words, script.devices.bit_length() - 1
        scheduler.sleep(script.starts_after)
        if script.kind == "plain":
            if (slot := self._register_plain(script, segment, device)) is None:
                return
            segment.start_heartbeat(slot, script.tgid)
        lock, held = offsets.LOCKS[device], offsets.LOCK_HELD | script.tgid
        for _ in script.timeouts:
            while (before := words.load64(lock)) >> 32 or not words.compare_and_swap64(lock, before, held):
                scheduler.sleep(QUANTUM_SECONDS)
            self._use_devices(script, script.devices * (before != script.tgid))
            words.compare_and_swap64(lock, held, script.tgid)
        if script.ending == "leaves" and script.kind == "plain":
            words.compare_and_swap32(offsets.OWNERS[slot or 0], script.tgid, 0)
        scheduler.sleep(QUANTUM_SECONDS)

    def _register_plain(self, script: _WorkerScript, segment: _SimulatedSegment, device: int) -> int | None:
        """As a plain worker must: it gives up on an answer that does not come, and checks one that does."""
        scheduler, words = self._scheduler, segment.words
        for _ in range(2):
            while words.load64(offsets.MAILBOX) or not words.compare_and_swap64(
                offsets.MAILBOX, IDLE, PREPARING
            ):
                scheduler.sleep(QUANTUM_SECONDS)
            if script.ending in ("withdraws", "scribbles"):
                scheduler.sleep(QUANTUM_SECONDS)
                words.store64(offsets.MAILBOX, IDLE if script.ending == "withdraws" else ANSWERED)
                return None
            words.store32(offsets.REQUEST_TYPE, daemon.REGISTER_WORKER)
            words.store32(offsets.REQUEST_TGID, script.tgid)
            words.store64(offsets.REQUEST_DEVICE, device)
            words.store64(offsets.MAILBOX, REQUESTED)
            scheduler.wait(lambda: words.load64(offsets.MAILBOX) == ANSWERED, 3 * PATIENCE_SECONDS)
            scheduler.step()
            slot = words.load64(offsets.RESPONSE)
            words.store64(offsets.MAILBOX, IDLE)
            if slot < daemon.MAX_WORKERS and words.load64(offsets.OWNERS[slot]) == script.tgid:
                return slot
        return None

    def _use_devices(self, script: _WorkerScript, disturbed: int) -> None:
        scheduler, process = self._scheduler, self._scheduler.current
        may_lose_it = self._scenario.evict_after is not None or not script.is_visible
        devices = offsets.devices_in(script.devices)
        for device in devices:
            other, other_may_lose_it = self._inside.get(device, (None, False))
            if other and not other.is_dead and not (other_may_lose_it and other.paused_until):
                raise BreachError(f"{script.name} and {other.name} both hold device {device}")
            if not disturbed >> device & 1 and self._last_inside.get(device) is not process:
                raise BreachError(f"{script.name} was told that nobody had touched device {device}")
            self._inside[device], self._last_inside[device] = (process, may_lose_it), process
        with contextlib.suppress(_Interrupted):
            scheduler.step()
        scheduler.sleep(script.holds_for)
        if script.stops_for:
            scheduler.pause(script.stops_for)
        if script.ending == "dies holding":
            scheduler.die()
        self._inside = {device: each for device, each in self._inside.items() if each[0] is not process}


# Simulated processes


class _Killed(BaseException):
    """Raised at each of a dead process's steps, so that its clean-up achieves nothing."""


class _Interrupted(BaseException):
    """What a signal handler raises, as for Ctrl-C."""


@attrs.define(eq=False)
class _SimulatedProcess:
    name: str
    tgid: int
    is_visible: bool = True  # to the daemon
    is_dead: bool = False
    is_finished: bool = False
    is_interruptible: bool = False
    steps: int = 0
    paused_until: float = 0.0
    is_ready: Callable[[], bool] = lambda: True
    may_run: threading.Semaphore = attrs.Factory(lambda: threading.Semaphore(0))


class _Scheduler:
    """Each process is a thread. They run one at a time, in a seeded order, on a virtual clock."""

    def __init__(self, seed: int, fault: _Fault | None, on_time: Callable[[], None]) -> None:
        self.now = 1000.0
        self.processes: list[_SimulatedProcess] = []
        self.current = _SimulatedProcess("nobody", 0)
        self._random = random.Random(seed)
        self._fault, self._on_time = fault, on_time
        self._limit = self.now + _LONGEST_RUN_SECONDS
        self._threads: list[threading.Thread] = []
        self._problem: BaseException | None = None
        self._done = threading.Event()

    def spawn(self, process: _SimulatedProcess, body: Callable[[], object]) -> None:
        self.processes.append(process)
        self._threads.append(thread := threading.Thread(target=self._live, args=(process, body), daemon=True))
        thread.start()

    def run(self) -> None:
        self._hand_over()
        self._done.wait()
        for thread in self._threads:
            thread.join()
        if self._problem:
            raise self._problem

    def step(self) -> None:
        """Comes before each store. Others may run here, and here the fault strikes."""
        process, fault = self.current, self._fault
        self.require_life()
        process.steps += 1
        if fault and (fault.victim, fault.step) == (process.name, process.steps):
            self._fault = None
            if fault.kind == "kill":
                self.die()
            elif fault.kind == "pause":
                self.pause(fault.seconds)
            elif process.is_interruptible:
                raise _Interrupted
        elif self._random.random() < _SWITCH_CHANCE:
            self.wait(lambda: True)

    def wait(self, is_ready: Callable[[], bool], seconds: float = float("inf")) -> None:
        self.require_life()
        process, until = self.current, self.now + seconds
        process.is_ready = lambda: self.now >= until or is_ready()
        if self._hand_over(process) is not process:
            process.may_run.acquire()
        self.require_life()

    def sleep(self, seconds: float) -> None:
        self.wait(lambda: False, seconds)

    def pause(self, seconds: float) -> None:
        """Unlike sleeping, it stops the heartbeat too."""
        self.current.paused_until = self.now + seconds
        self.sleep(seconds)

    def die(self) -> None:
        self.current.is_dead = True
        raise _Killed

    def require_life(self) -> None:
        if self.current.is_dead:
            raise _Killed

    def end_all(self) -> None:
        for process in self.processes:
            process.is_dead = True

    def _live(self, process: _SimulatedProcess, body: Callable[[], object]) -> None:
        process.may_run.acquire()
        try:
            self.require_life()
            body()
        except _Killed:
            pass
        except (Exception, _Interrupted) as problem:
            self._fail(problem)
        process.is_dead = process.is_finished = True
        self._hand_over()

    def _hand_over(self, giver: _SimulatedProcess | None = None) -> _SimulatedProcess | None:
        while left := [process for process in self.processes if not process.is_finished]:
            if ready := [process for process in left if process.is_dead or process.is_ready()]:
                self.current = chosen = self._random.choice(ready)
                if chosen is not giver:
                    chosen.may_run.release()
                return chosen
            self.now += QUANTUM_SECONDS
            self._on_time()
            if self.now > self._limit:
                self._fail(BreachError(f"wedged: {', '.join(process.name for process in left)}"))
        self._done.set()
        return None

    def _fail(self, problem: BaseException) -> None:
        self._problem = self._problem or problem
        self.end_all()


# What the kernel and the C threads do for the daemon and the workers, on the scheduler's clock


class _SimulatedHost:
    def __init__(self, seed: int, fault: _Fault | None) -> None:
        self.scheduler = _Scheduler(seed, fault, self._beat)
        self.words = native.Words(bytearray(offsets.SEGMENT_BYTES))
        self.words.store64(offsets.SIGNATURE, offsets.SIGNED)
        self.alive: dict[int, _SimulatedProcess] = {}
        self.heartbeats: dict[_SimulatedProcess, tuple[int, int]] = {}  # the slot, and its owner's word

    def _beat(self) -> None:
        now = self.scheduler.now
        for process, (slot, owner) in self.heartbeats.items():
            is_running = not process.is_dead and process.paused_until <= now
            if is_running and self.words.load64(offsets.OWNERS[slot]) == owner:
                self.words.store64(offsets.BEATS[slot], round(now * 1e6))


class _SteppedWords:
    """Each store is a step."""

    def __init__(self, host: _SimulatedHost) -> None:
        words, self._scheduler = host.words, host.scheduler
        self.load32, self.load64, self.select64 = words.load32, words.load64, words.select64
        self.store32, self.store64 = self._stepped(words.store32), self._stepped(words.store64)
        self.compare_and_swap32 = self._stepped(words.compare_and_swap32)
        self.compare_and_swap64 = self._stepped(words.compare_and_swap64)

    def wait(self, offset: int, expected: int, seconds: float) -> None:
        self._scheduler.wait(lambda: self.load32(offset) != expected, seconds)

    def wake(self, offset: int) -> None:
        pass

    def _stepped(self, access: Callable[..., Any]) -> Callable[..., Any]:
        def stepped(*arguments: int) -> Any:
            self._scheduler.step()
            return access(*arguments)

        return stepped


class _HeartbeatSender:
    def __init__(self, host: _SimulatedHost, slot: int, owner: int) -> None:
        self._heartbeats, self._process = host.heartbeats, host.scheduler.current
        self._heartbeats[self._process] = slot, owner

    def stop(self) -> None:
        self._heartbeats.pop(self._process, None)


class _HeartbeatMonitor:
    def __init__(self, host: _SimulatedHost) -> None:
        self._words, self._scheduler = host.words, host.scheduler
        self._offsets = (*offsets.BEATS, *offsets.LOCKS)
        self._values = [self._words.load64(offset) for offset in self._offsets]
        self._moved_at = [host.scheduler.now] * len(self._offsets)
        self._unchanged = bytes(len(self._offsets))
        self._looked_at = 0.0

    def wait(self, seconds: float, rings: int, expected: int) -> bool:
        words, before = self._words, self._unchanged

        def has_changed() -> bool:
            if self._looked_at != self._scheduler.now:
                self._look()
            watched = words.load32(offsets.DOORBELL), words.load64(offsets.MAILBOX)
            return self._unchanged != before or watched != (rings, expected)

        self._look()
        self._scheduler.wait(has_changed, seconds)
        return has_changed()

    def unchanged(self) -> bytes:
        return self._unchanged

    def _look(self) -> None:
        self._looked_at = now = self._scheduler.now
        values = list(map(self._words.load64, self._offsets))
        if values != self._values:
            changes = zip(values, self._values, self._moved_at, strict=True)
            self._moved_at = [then if value == before else now for value, before, then in changes]
        self._values, long_ago = values, now - SUSPICION_SECONDS
        self._unchanged = bytes([then <= long_ago for then in self._moved_at])


class _SimulatedSegment(Segment):
    def __init__(self, host: _SimulatedHost) -> None:
        self.name = "/simulated"
        self.words = _SteppedWords(host)  # type: ignore[assignment]
        self._host, self._process = host, host.scheduler.current

    def now(self) -> float:
        return self._host.scheduler.now

    def mark_alive(self, ticket: int) -> bool:
        self._host.alive[ticket] = self._process
        return True

    def is_alive(self, ticket: int) -> bool:
        return ticket in self._host.alive and not self._host.alive[ticket].is_dead

    def start_heartbeat(self, slot: int, owner: int) -> Any:
        return _HeartbeatSender(self._host, slot, owner)

    def start_monitor(self) -> Any:
        return _HeartbeatMonitor(self._host)

    def close(self) -> None:
        self._host.alive = {
            byte: each for byte, each in self._host.alive.items() if each is not self._process
        }


class _SimulatedTracker(ProcessTracker):
    """The dead are reaped at once."""

    def __init__(self, host: _SimulatedHost) -> None:
        self._everyone = host.scheduler.processes
        self._pinned: dict[int, _SimulatedProcess] = {}

    def pin(self, member: int, pid: int) -> None:
        for process in self._everyone:
            if process.tgid == pid and process.is_visible and not process.is_dead:
                self._pinned[member] = process

    def identify(self, member: int, tgid: int, started: int = 0, last_beat: float = 0.0) -> int | None:
        return 1 if member in self._pinned else None

    def exited(self) -> set[int]:
        return {member for member, process in self._pinned.items() if process.is_dead}

    def is_a_guess(self, member: int) -> bool:
        return False

    def forget(self, member: int) -> None:
        self._pinned.pop(member, None)
