"""The daemon and its workers, as they run in production, on a simulated host that fails at every store."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import attrs

from fsmkv import native
from fsmkv.entities import daemon as core
from fsmkv.entities.daemon import ANSWERED, IDLE, PREPARING, REQUESTED, SUSPICION_SECONDS
from fsmkv.handlers.context import Step
from fsmkv.node import offsets
from fsmkv.node.daemon import Daemon
from fsmkv.node.locks import Locker
from fsmkv.node.processes import Processes
from fsmkv.node.segment import DAEMON, DaemonLostError, EvictedError, LockTimeoutError, Segment
from fsmkv.node.worker import register
from fsmkv.testing.breach import BreachError
from fsmkv.testing.coverage import Row, rows_taken

# Simulated processes: threads that run one at a time, in a seeded order, on a virtual clock.


QUANTUM_SECONDS = 0.01  # by which the clock moves, once every process waits
_LONGEST_RUN_SECONDS = 20.0
_SWITCH_CHANCE = 0.3


class Killed(BaseException):
    """Raised at each of a dead process's steps, so that its clean-up achieves nothing."""


class Interrupted(BaseException):
    """What a signal handler raises, as for Ctrl-C."""


class Fault(NamedTuple):
    victim: str
    step: int
    kind: Literal["kill", "pause", "interrupt"]
    seconds: float = 0.0


@attrs.define(eq=False)
class Process:
    name: str
    tgid: int
    is_visible: bool = True  # to the daemon
    is_dead: bool = False
    is_finished: bool = False
    is_interruptible: bool = False
    steps: int = 0
    paused_until: float = 0.0
    is_ready: Callable[[], bool] = lambda: True
    baton: threading.Semaphore = attrs.Factory(lambda: threading.Semaphore(0))


class Scheduler:
    def __init__(self, seed: int, fault: Fault | None, on_time: Callable[[], None]) -> None:
        self.now = 1000.0
        self.processes: list[Process] = []
        self.current = Process("nobody", 0)
        self._random = random.Random(seed)
        self._fault, self._on_time = fault, on_time
        self._limit = self.now + _LONGEST_RUN_SECONDS
        self._threads: list[threading.Thread] = []
        self._problem: BaseException | None = None
        self._done = threading.Event()

    def spawn(self, process: Process, script: Callable[[], object]) -> None:
        self.processes.append(process)
        self._threads.append(
            thread := threading.Thread(target=self._live, args=(process, script), daemon=True)
        )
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
                raise Interrupted
        elif self._random.random() < _SWITCH_CHANCE:
            self.wait(lambda: True)

    def wait(self, is_ready: Callable[[], bool], seconds: float = float("inf")) -> None:
        self.require_life()
        process, until = self.current, self.now + seconds
        process.is_ready = lambda: self.now >= until or is_ready()
        if self._hand_over(process) is not process:
            process.baton.acquire()
        self.require_life()

    def sleep(self, seconds: float) -> None:
        self.wait(lambda: False, seconds)

    def pause(self, seconds: float) -> None:
        """Unlike sleeping, it stops the heart too."""
        self.current.paused_until = self.now + seconds
        self.sleep(seconds)

    def die(self) -> None:
        self.current.is_dead = True
        raise Killed

    def require_life(self) -> None:
        if self.current.is_dead:
            raise Killed

    def end_all(self) -> None:
        for process in self.processes:
            process.is_dead = True

    def _live(self, process: Process, script: Callable[[], object]) -> None:
        process.baton.acquire()
        try:
            self.require_life()
            script()
        except Killed:
            pass
        except (Exception, Interrupted) as problem:
            self._fail(problem)
        process.is_dead = process.is_finished = True
        self._hand_over()

    def _hand_over(self, giver: Process | None = None) -> Process | None:
        while left := [process for process in self.processes if not process.is_finished]:
            if ready := [process for process in left if process.is_dead or process.is_ready()]:
                self.current = chosen = self._random.choice(ready)
                if chosen is not giver:
                    chosen.baton.release()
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


# What the kernel and the C threads do for the daemon and the workers, on the scheduler's clock.


class SimulatedHost:
    def __init__(self, seed: int, fault: Fault | None) -> None:
        self.scheduler = Scheduler(seed, fault, self._beat)
        self.words = native.Words(bytearray(offsets.SEGMENT_BYTES))
        self.words.store64(offsets.SIGNATURE, offsets.SIGNED)
        self.announced: dict[int, Process] = {}
        self.hearts: dict[Process, tuple[int, int]] = {}  # the slot, and its owner's word

    def _beat(self) -> None:
        now = self.scheduler.now
        for process, (slot, owner) in self.hearts.items():
            is_running = not process.is_dead and process.paused_until <= now
            if is_running and self.words.load64(offsets.OWNERS[slot]) == owner:
                self.words.store64(offsets.BEATS[slot], round(now * 1e6))


class _Words:
    """Each store is a step."""

    def __init__(self, host: SimulatedHost) -> None:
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
    def __init__(self, host: SimulatedHost, slot: int, owner: int) -> None:
        self._hearts, self._process = host.hearts, host.scheduler.current
        self._hearts[self._process] = slot, owner

    def stop(self) -> None:
        self._hearts.pop(self._process, None)


class _HeartbeatMonitor:
    def __init__(self, host: SimulatedHost) -> None:
        self._words, self._scheduler = host.words, host.scheduler
        self._pulses = (*offsets.BEATS, *offsets.LOCKS)
        self._values = [self._words.load64(pulse) for pulse in self._pulses]
        self._moved_at = [host.scheduler.now] * len(self._pulses)
        self._still = bytes(len(self._pulses))
        self._looked_at = 0.0

    def wait(self, seconds: float, rings: int, expected: int) -> bool:
        words, before = self._words, self._still

        def has_news() -> bool:
            if self._looked_at != self._scheduler.now:
                self._look()
            watched = words.load32(offsets.DOORBELL), words.load64(offsets.MAILBOX)
            return self._still != before or watched != (rings, expected)

        self._look()
        self._scheduler.wait(has_news, seconds)
        return has_news()

    def still(self) -> bytes:
        return self._still

    def _look(self) -> None:
        self._looked_at = now = self._scheduler.now
        values = list(map(self._words.load64, self._pulses))
        if values != self._values:
            changes = zip(values, self._values, self._moved_at, strict=True)
            self._moved_at = [then if value == before else now for value, before, then in changes]
        self._values, long_ago = values, now - SUSPICION_SECONDS
        self._still = bytes([then <= long_ago for then in self._moved_at])


class SimulatedSegment(Segment):
    def __init__(self, host: SimulatedHost) -> None:
        self.name = "/simulated"
        self.words = _Words(host)  # type: ignore[assignment]
        self._host, self._process = host, host.scheduler.current

    def now(self) -> float:
        return self._host.scheduler.now

    def announce(self, ticket: int) -> bool:
        self._host.announced[ticket] = self._process
        return True

    def is_announced(self, ticket: int) -> bool:
        return ticket in self._host.announced and not self._host.announced[ticket].is_dead

    def start_heart(self, slot: int, owner: int) -> Any:
        return _HeartbeatSender(self._host, slot, owner)

    def start_lookout(self) -> Any:
        return _HeartbeatMonitor(self._host)

    def close(self) -> None:
        self._host.announced = {
            byte: each for byte, each in self._host.announced.items() if each is not self._process
        }


class SimulatedProcesses(Processes):
    """The dead are reaped at once."""

    def __init__(self, host: SimulatedHost) -> None:
        self._everyone = host.scheduler.processes
        self._pinned: dict[int, Process] = {}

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


# One run: a daemon that is restarted if it dies, some workers, and the invariants that they must keep.


PATIENCE_SECONDS = 0.06


@attrs.frozen
class Role:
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
class Scene:
    name: str
    roles: Sequence[Role]
    evict_after: float | None = None


class Run:
    def __init__(self, scene: Scene, seed: int, fault: Fault | None) -> None:
        self.steps: list[Step] = []
        self._scene = scene
        self._host = SimulatedHost(seed, fault)
        self._scheduler, self._words = self._host.scheduler, self._host.words
        self._inside: dict[
            int, tuple[Process, bool]
        ] = {}  # by device: who, and whether the daemon may evict it
        self._last_inside: dict[int, Process] = {}

    def run(self) -> dict[str, int]:
        """Raises `BreachError`. Returns how many steps each process took."""
        scheduler = self._scheduler
        scheduler.spawn(Process("supervisor", 1), self._supervise)
        for role in self._scene.roles:
            process = Process(role.name, role.tgid, role.is_visible)
            scheduler.spawn(
                process, partial(self._ticketed if role.kind == "ticketed" else self._plain, role)
            )
        scheduler.run()
        return {process.name: process.steps for process in scheduler.processes if process.steps}

    def _supervise(self) -> None:
        scheduler = self._scheduler
        workers = scheduler.processes[1:]
        scheduler.spawn(daemon := Process("daemon", 2), self._serve)
        while not (all(worker.is_dead for worker in workers) and self._is_clean()):
            scheduler.sleep(QUANTUM_SECONDS)
            if daemon.is_dead:
                scheduler.spawn(daemon := Process("restarted daemon", 3), self._serve)
        scheduler.end_all()

    def _is_clean(self) -> bool:
        """Until it is, the run does not end, and in the end counts as wedged."""
        select = SimulatedSegment(self._host).select
        return not (
            self._words.load64(offsets.MAILBOX)
            or self._words.load64(offsets.TICKETED_REQUEST)
            or select(offsets.OWNERS, offsets.ALL_BITS)
            or select(offsets.LOCKS, offsets.LOCK_HELD)
            or select(offsets.GATES, offsets.GATE_HELD)
            or select(offsets.PLACES, offsets.DEVICE_BITS)
        )

    def _serve(self) -> None:
        segment = SimulatedSegment(self._host)
        segment.announce(DAEMON)
        state = core.Core(core.Settings((0, 1), PATIENCE_SECONDS, self._scene.evict_after))
        daemon = Daemon(
            segment, SimulatedProcesses(self._host), state, lambda _, t: self.steps.extend(t.steps)
        )
        while True:
            daemon.serve_once()

    def _ticketed(self, role: Role) -> None:
        scheduler, process = self._scheduler, self._scheduler.current
        scheduler.sleep(role.starts_after)
        while True:
            segment = SimulatedSegment(self._host)
            try:
                name, slot = register(segment, role.tgid, 0, timeout=10.0)
                break
            except DaemonLostError:
                segment.close()
                scheduler.sleep(QUANTUM_SECONDS)
        locker = Locker(segment, name, slot)
        locker.observer = lambda _, turn: self.steps.extend(turn.steps)
        for timeout in role.timeouts:
            try:
                process.is_interruptible = True
                disturbed = locker.acquire(role.devices, timeout)
                self._take_a_turn(role, disturbed)
                locker.release()
                if role.rests_for:
                    scheduler.pause(role.rests_for)
            except (Interrupted, LockTimeoutError, DaemonLostError, EvictedError) as problem:
                if isinstance(problem, EvictedError) and self._scene.evict_after is None:
                    raise BreachError(f"{role.name} lost its slot while it lived") from None
                process.is_interruptible = False
                locker.give_up()
        process.is_interruptible = False
        locker.close()
        scheduler.sleep(QUANTUM_SECONDS)

    def _plain(self, role: Role) -> None:
        scheduler, segment = self._scheduler, SimulatedSegment(self._host)
        words, device = segment.words, role.devices.bit_length() - 1
        scheduler.sleep(role.starts_after)
        if role.kind == "plain":
            if (slot := self._ask(role, segment, device)) is None:
                return
            segment.start_heart(slot, role.tgid)
        lock, held = offsets.LOCKS[device], offsets.LOCK_HELD | role.tgid
        for _ in role.timeouts:
            while (before := words.load64(lock)) >> 32 or not words.compare_and_swap64(lock, before, held):
                scheduler.sleep(QUANTUM_SECONDS)
            self._take_a_turn(role, role.devices * (before != role.tgid))
            words.compare_and_swap64(lock, held, role.tgid)
        if role.ending == "leaves" and role.kind == "plain":
            words.compare_and_swap32(offsets.OWNERS[slot or 0], role.tgid, 0)
        scheduler.sleep(QUANTUM_SECONDS)

    def _ask(self, role: Role, segment: SimulatedSegment, device: int) -> int | None:
        """As a plain worker must: it gives up on an answer that does not come, and checks one that does."""
        scheduler, words = self._scheduler, segment.words
        for _ in range(2):
            while words.load64(offsets.MAILBOX) or not words.compare_and_swap64(
                offsets.MAILBOX, IDLE, PREPARING
            ):
                scheduler.sleep(QUANTUM_SECONDS)
            if role.ending in ("withdraws", "scribbles"):
                scheduler.sleep(QUANTUM_SECONDS)
                words.store64(offsets.MAILBOX, IDLE if role.ending == "withdraws" else ANSWERED)
                return None
            words.store32(offsets.REQUEST_TYPE, core.REGISTER_WORKER)
            words.store32(offsets.REQUEST_TGID, role.tgid)
            words.store64(offsets.REQUEST_DEVICE, device)
            words.store64(offsets.MAILBOX, REQUESTED)
            scheduler.wait(lambda: words.load64(offsets.MAILBOX) == ANSWERED, 3 * PATIENCE_SECONDS)
            scheduler.step()
            slot = words.load64(offsets.RESPONSE)
            words.store64(offsets.MAILBOX, IDLE)
            if slot < core.MAX_WORKERS and words.load64(offsets.OWNERS[slot]) == role.tgid:
                return slot
        return None

    def _take_a_turn(self, role: Role, disturbed: int) -> None:
        scheduler, process = self._scheduler, self._scheduler.current
        may_lose_it = self._scene.evict_after is not None or not role.is_visible
        devices = offsets.devices_in(role.devices)
        for device in devices:
            other, other_may_lose_it = self._inside.get(device, (None, False))
            if other and not other.is_dead and not (other_may_lose_it and other.paused_until):
                raise BreachError(f"{role.name} and {other.name} both hold device {device}")
            if not disturbed >> device & 1 and self._last_inside.get(device) is not process:
                raise BreachError(f"{role.name} was told that nobody had touched device {device}")
            self._inside[device], self._last_inside[device] = (process, may_lose_it), process
        with contextlib.suppress(Interrupted):
            scheduler.step()
        scheduler.sleep(role.holds_for)
        if role.stops_for:
            scheduler.pause(role.stops_for)
        if role.ending == "dies holding":
            scheduler.die()
        self._inside = {device: each for device, each in self._inside.items() if each[0] is not process}


# The scenes, and the search that puts each fault before each store of each process.


_LONG = 2.5 * PATIENCE_SECONDS

SCENES = (
    Scene(
        "two containers with one tgid, on two devices",
        [
            Role("one", 7, devices=0b11, ending="dies holding"),
            Role("other", 7, timeouts=(None, None, None)),
        ],
    ),
    Scene(
        "a plain worker dies holding the lock",
        [
            Role("plain", 10, "plain", ending="dies holding"),
            Role("ticketed", 11, devices=0b11, timeouts=(None, None), starts_after=0.01),
        ],
    ),
    Scene(
        "a crowd at the mailbox",
        [
            Role("first", 10, "plain", ending="leaves"),
            Role("second", 11, "plain", devices=0b10, is_visible=False),
            Role("on no device", 12, "plain", devices=0b100),
            Role("undecided", 13, "plain", ending="withdraws"),
        ],
    ),
    Scene("a false answer", [Role("confused", 10, "plain", ending="scribbles")]),
    Scene(
        "impatience",
        [
            Role("holder", 10, holds_for=0.05),
            Role("hasty", 11, timeouts=(0, 0.01, None), starts_after=0.02),
        ],
    ),
    Scene(
        "holders without slots",
        [
            Role("slow", 10, "intruder", holds_for=0.04),
            Role("stopped", 11, "intruder", devices=0b10, stops_for=_LONG, ending="dies holding"),
            Role("slower", 12, "intruder", holds_for=_LONG),
        ],
    ),
    Scene(
        "eviction before the daemon's patience ends",
        [Role("stopped", 10, stops_for=0.08, timeouts=(None, None)), Role("waiting", 11, starts_after=0.01)],
        evict_after=0.04,
    ),
    Scene(
        "eviction after it",
        [
            Role("stopped", 10, "plain", stops_for=_LONG),
            Role("resting", 11, devices=0b10, rests_for=_LONG, timeouts=(None, None)),
        ],
        evict_after=0.09,
    ),
)


@attrs.define
class Simulated:
    runs: int = 0
    rows: set[Row] = attrs.Factory(set)

    def __str__(self) -> str:
        return f"{self.runs:,} runs, with a fault at each store"


def simulate_daemon(seed: int, scenes: tuple[Scene, ...] = SCENES) -> Simulated:
    total = Simulated()
    for scene in scenes:
        for fault in _faults(scene, _run(scene, seed, None, total)):
            _run(scene, seed, fault, total)
    return total


def _faults(scene: Scene, steps: dict[str, int]) -> Iterator[Fault]:
    interruptible = {role.name for role in scene.roles if role.kind == "ticketed"}
    for victim, count in steps.items():
        for step in range(1, count + 1):
            yield Fault(victim, step, "kill")
            yield Fault(victim, step, "pause", _LONG)
            if victim in interruptible:
                yield Fault(victim, step, "interrupt")


def _run(scene: Scene, seed: int, fault: Fault | None, total: Simulated) -> dict[str, int]:
    run = Run(scene, seed, fault)
    try:
        return run.run()
    except Exception as problem:
        raise BreachError(f"{scene.name}, seed {seed}, {fault}: {problem!r}") from problem
    finally:
        total.runs += 1
        total.rows |= rows_taken(run.steps)
