"""Engines with the real API, on a virtual clock, under faults that a seed or the test decides."""

import itertools
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from fsmkv import transports
from fsmkv.entities import events, limits
from fsmkv.errors import Error, shown
from fsmkv.layout.layout import Layout, view_dtype
from fsmkv.layout.numbers import whole
from fsmkv.runtime import addresses, arguments
from fsmkv.runtime.completions import Completion, Completions
from fsmkv.runtime.engine import Engine, Secret
from fsmkv.runtime.operation import Operation
from fsmkv.runtime.service import Answer, Fence, Phase, Service
from fsmkv.testing.breach import BreachError, MisuseError
from fsmkv.testing.seeded import CRASHED, USUAL_SECONDS, Faults, Options, SeededProcess, SeededWorld
from fsmkv.testing.watch import why_open
from fsmkv.transports.memory import Memory, Order, lay_out

_LAST_SEED = (1 << 63) - 1
_FIRST_PORT = 7000
_MOST_NAMED = 10
_LONGEST_WAIT_SECONDS = 3600.0  # for a wait with no timeout, which would otherwise hang the test


class SimulatedEngine(Engine):
    """Made by `Simulation.engine`. Its `poll`, `wait` and `close` let virtual time pass.

    Its caches are real memory, and blocks are the engine's until the outcome, as with any `Engine`. If the
    caller writes to one meanwhile, `MisuseError` is raised by the time of that outcome.
    """

    def __init__(self, process: SeededProcess) -> None:
        self._process = process
        self._service = _SimulatedService(process)

    @property
    def crashed(self) -> bool:
        """If so, its open operations have ended `FAILED`, and starting another raises."""
        return self._process.fault is not None

    def _when_ended(self, operation: Operation, action: Callable[[], object]) -> None:
        """Act at the very moment of the outcome, as the quickest caller would."""
        number, actions = operation._completion.number, self._process.on_end

        def act_if_ended() -> None:
            if operation.outcome or not self._process.is_alive:
                del actions[number]
                action()

        actions[number] = act_if_ended
        act_if_ended()


class SimulatedEvent:
    """Made by `Simulation.event`. It stands for a GPU event, and passes when the test says so."""

    def __init__(self) -> None:
        self._is_over = False
        self._failure: str | None = None
        self._watchers: list[Callable[[str | None], object]] = []

    def complete(self, failure: str | None = None) -> None:
        """The work before the event is done; or, given a failure, the GPU has failed in that way."""
        if not self._is_over:
            self._is_over, self._failure = True, failure
            while self._watchers:
                self._watchers.pop(0)(failure)

    def query(self) -> bool:
        """Whether it has passed."""
        return self._is_over

    def _when_passed(self, report: Callable[[str | None], object]) -> None:
        if self._is_over:
            report(self._failure)
        else:
            self._watchers.append(report)


class Simulation:
    """Engines on a virtual clock. The same `seed` and the same calls give the same run.

    Leaving a `with` block checks the whole run against the invariants. If that fails, or the block raised,
    the exception gains a note of the seed and of the folder that holds the traces. It is not thread-safe.
    """

    def __init__(self, seed: int = 0, faults: Faults | None = None) -> None:
        self.seed = whole("seed", seed, 0, _LAST_SEED)
        self._world = SeededWorld(self.seed)
        self._processes: list[SeededProcess] = []
        self.faults = Faults() if faults is None else faults

    @property
    def now(self) -> float:
        """Virtual seconds since the start. No engine's own clock agrees with it."""
        return self._world.now

    @property
    def faults(self) -> Faults:
        """The random faults, which may be set at any time."""
        return self._world.faults

    @faults.setter
    def faults(self, faults: Faults) -> None:
        if not isinstance(faults, Faults):
            raise Error(f"faults must be a Faults, not {type(faults).__name__}")
        self._world.set_faults(faults)

    def engine(
        self,
        *,
        listen: str = "127.0.0.1:0",
        transport: str = "auto",
        lease: float = 30.0,
        timeout: float = 60.0,
        secret: Secret = None,
        max_links: int = limits.MAX_LINKS,
        checksum: bool = True,
    ) -> SimulatedEngine:
        """The options are `Engine`'s. With `shm` a receiver reads in place; with `tcp` the source streams."""
        host, port = addresses.split("listen", listen, any_port=True)
        address = addresses.join(host, port) if port else self._free_address(host)
        settings = arguments.settings(lease, timeout, max_links)
        names, secrets = _transport_names(transport), arguments.secrets(secret)
        return self._start(Options(address, settings, names, secrets, arguments.flag("checksum", checksum)))

    def event(self) -> SimulatedEvent:
        """Stands for a GPU event, for any engine's `after`."""
        return SimulatedEvent()

    def run(self, seconds: float) -> None:
        """Let virtual time pass."""
        self._world.run(arguments.seconds("seconds", seconds))
        _require_no_misuse(self._world)

    def crash(self, engine: SimulatedEngine) -> None:
        """Kill the engine's process. Its peers see their connections close."""
        self._process_of(engine).exit(CRASHED)

    def restart(self, engine: SimulatedEngine) -> SimulatedEngine:
        """A new engine with the same address and options, and no caches. One that still runs is crashed."""
        self.crash(engine)
        return self._start(engine._process.options)

    def replace(self, engine: SimulatedEngine) -> SimulatedEngine:
        """As `restart`, but its host vanishes: its peers' connections stay open, and say nothing."""
        process = self._process_of(engine)
        process.partitions += process.is_alive
        return self.restart(engine)

    def pause(self, engine: SimulatedEngine, seconds: float | None = None) -> None:
        """Freeze the engine, by default until `resume`. It takes calls, and acts on them afterwards."""
        length = arguments.wait("seconds", seconds)
        self._process_of(engine).pause(math.inf if length is None else length)

    def stall(self, engine: SimulatedEngine, seconds: float | None = None) -> None:
        """As `pause`, but for its Python alone: it still serves its offers, and answers heartbeats."""
        length = arguments.wait("seconds", seconds)
        self._process_of(engine).stall(math.inf if length is None else length)

    def resume(self, engine: SimulatedEngine) -> None:
        """End a `pause` or a `stall`."""
        self._process_of(engine).resume()

    def cut(self, engine: SimulatedEngine, peer: SimulatedEngine | None = None) -> None:
        """Break the engine's connections to that peer, or all of them. New ones can be made at once."""
        far = None if peer is None else self._process_of(peer)
        for end in self._process_of(engine).ends.values():
            if far in (None, end.other.process):
                end.cut()

    def partition(self, engine: SimulatedEngine, seconds: float | None = None) -> None:
        """Cut the engine off without a word, by default until `heal`. Its connections recover as TCP's do."""
        length = arguments.wait("seconds", seconds)
        self._process_of(engine).partition(math.inf if length is None else length)

    def corrupt(self, engine: SimulatedEngine) -> None:
        """Flip a bit in the next payload that reaches the engine over `tcp`."""
        self._process_of(engine).pieces_to_corrupt += 1

    def fail_copy(self, engine: SimulatedEngine) -> None:
        """Have a copy into the engine's caches fail part-way: one that is running, or else the next."""
        self._process_of(engine).copies_to_fail += 1

    def heal(self) -> None:
        """Stop all faults, and resume what is paused. What has crashed stays so."""
        self.faults = Faults()
        for process in self._processes:
            process.heal()

    def check(self, *, settled: bool = False) -> None:
        """Judge the run so far, as leaving a `with` block does. Raises `MisuseError` or `BreachError`.

        With `settled`, no engine but a crashed one may have an open operation or an uncollected outcome.
        """
        for process in self._processes:
            process.watch.look()
        _require_no_misuse(self._world)
        if settled:
            self._require_settled()
        self._world.history.check()

    def write_traces(self, folder: str | os.PathLike[str]) -> list[Path]:
        """One file for each engine that has run, for `fsmkv replay`."""
        return self._world.history.write_traces(Path(folder))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(failure, Exception):
            self._explain(failure)
        elif failure is None:
            try:
                self.check()
            except (BreachError, MisuseError) as finding:
                self._explain(finding)
                raise

    def _require_settled(self) -> None:
        __tracebackhide__ = True
        if left := self._unsettled():
            more = f"; and {len(left) - _MOST_NAMED:,} more" if len(left) > _MOST_NAMED else ""
            listed = "; ".join(left[:_MOST_NAMED])
            raise MisuseError(f"The caller has not settled: {listed}{more}. The seed was {self.seed}.")

    def _unsettled(self) -> list[str]:
        left = []
        for process in (each for each in self._processes if not each.fault):
            outcomes = [outcome for queue in process.completions.queues.values() for outcome in queue.peek()]
            uncollected = [
                f"nobody has collected the outcome of the {it.kind} of key {it.key!r}" for it in outcomes
            ]
            left += [
                f"at {process.address}, {each}" for each in (*map(why_open, process.watch.open), *uncollected)
            ]
        return left

    def _explain(self, failure: Exception) -> None:
        """Write the traces to a new temporary folder, and add a note of it and the seed to the failure."""
        try:
            folder = tempfile.mkdtemp(prefix=f"fsmkv-seed-{self.seed}-")
            self.write_traces(folder)
            traces = f"Its traces are in {folder}"
        except OSError as problem:
            traces = f"Its traces could not be written: {problem}"
        failure.add_note(f"The simulation's seed was {self.seed}. {traces}")

    def _free_address(self, host: str) -> str:
        """Not even a crashed engine's, since it may be restarted."""
        taken = {process.address for process in self._processes}
        ports = itertools.count(_FIRST_PORT + len(self._processes))
        return next(address for port in ports if (address := addresses.join(host, port)) not in taken)

    def _start(self, options: Options) -> SimulatedEngine:
        if options.address in self._world.listeners:
            raise Error(f"another engine already listens on {options.address}")
        self._processes.append(SeededProcess(self._world, f"engine-{len(self._processes)}", options))
        return SimulatedEngine(self._processes[-1])

    def _process_of(self, engine: Any) -> SeededProcess:
        if not isinstance(engine, SimulatedEngine) or engine._process not in self._processes:
            raise Error(f"{shown(engine)} is not an engine of this simulation")
        return engine._process


class _SimulatedService(Service):
    """What the API needs of a driver, given by a simulated process."""

    def __init__(self, process: SeededProcess) -> None:
        super().__init__(process.options.settings, Completions(self.on_polled))
        self.address, self.incarnation = process.address, process.incarnation
        self.new_number = process.new_number
        self.core, self._process = process.core, process
        process.completions = self.completions

    @property
    def fault(self) -> str | None:  # type: ignore[override]
        return self._process.fault

    def now(self) -> float:
        return self._process.clock

    def feed(self, event: events.Event) -> bool:
        is_alive = self._process.is_alive
        self._process.submit(event)
        return is_alive

    def start(self, completion: Completion, call: events.Event, fence: Fence) -> None:
        super().start(completion, call, fence)
        self._watch(completion, fence)

    def declare(self, completion: Completion, call: events.ReadyCalled, fence: Fence) -> None:
        super().declare(completion, call, fence)
        self._watch(completion, fence)

    def _watch(self, completion: Completion, fence: Fence) -> None:
        on_passed = self._process.watch.declare(completion, has_event=bool(fence.number))
        if fence.number:
            fence.event._when_passed(on_passed)

    def locked(self, action: Callable[..., Answer], *arguments: object) -> Answer:
        """As in a live engine, the board's answer to a cancel is heard before the call returns."""
        process, had_news = self._process, bool(self._process.board.inbox)
        answer = action(*arguments)
        if process.runs_python and not had_news:
            process.hear_news()
        return answer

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
        self._process.memories[cache] = memory

    def drop_memory(self, cache: int) -> None:
        self._process.memories.pop(cache, None)

    def as_event(self, after: object) -> SimulatedEvent:
        if not isinstance(after, SimulatedEvent):
            raise Error(f"after must be an event from Simulation.event(), not {type(after).__name__}")
        return after

    def watch_event(self, fence: Fence) -> None:
        fence.event._when_passed(partial(self._process.pass_fence, fence.number))

    def time_to_wait(self, timeout: float | None, is_over: Callable[[], object]) -> float:
        self._block(timeout, is_over)
        _require_no_misuse(self._process.world)
        return 0

    def close(self, timeout: float | None) -> None:
        self.phase, process = Phase.DRAINING, self._process
        process.resume()
        try:
            if timeout != 0 and self.feed(events.DrainCalled()):
                self._block(timeout, lambda: process.is_drained)
        finally:
            if self.feed(events.ShutdownCalled()):
                self._block(None, lambda: process.has_stopped)
            process.exit()
            self.phase = Phase.HALTED

    def _block(self, timeout: float | None, until: Callable[[], object]) -> None:
        world = self._process.world
        if timeout == 0:
            world.run(USUAL_SECONDS)  # so that a loop that only polls still gets somewhere
            return
        limit = _LONGEST_WAIT_SECONDS if timeout is None or timeout >= limits.MAX_SECONDS else timeout
        if not world.run(limit, lambda: until() or not self._process.is_alive) and limit != timeout:
            raise Error(f"this wait has no timeout, and has lasted {limit:.0f} simulated seconds")


def _require_no_misuse(world: SeededWorld) -> None:
    """It is raised only on the way back to the caller, so that the simulation stays whole."""
    __tracebackhide__ = True
    if world.misuses:
        raise MisuseError(f"{world.misuses[0]} The seed was {world.seed}.")


def _transport_names(option: object) -> tuple[str, ...]:
    if isinstance(option, str) and option in transports.TRANSPORTS:
        return (option,)  # without importing it, as its library need not be installed
    transports.resolve(option)  # for its checks
    kinds: Any = transports.AUTO if option == "auto" else [option]
    return tuple(kind.name for kind in kinds)
