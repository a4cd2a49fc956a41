"""Simulated processes: threads that run one at a time, in a seeded order, on a virtual clock."""

import random
import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

import attrs

from fsmkv.testing.breach import BreachError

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
