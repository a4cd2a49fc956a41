"""Engines with the real API, on a virtual clock, under faults that a seed or the test decides."""

import itertools
import math
import os
import tempfile
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

import attrs

from fsmkv.entities import limits
from fsmkv.entities.records import Settings
from fsmkv.errors import Error
from fsmkv.layout.numbers import whole
from fsmkv.runtime import addresses, arguments
from fsmkv.runtime.engine import Engine
from fsmkv.testing.breach import BreachError
from fsmkv.testing.simulator.event import SimulatedEvent
from fsmkv.testing.simulator.faults import Chance, Faults
from fsmkv.testing.simulator.network import Identity
from fsmkv.testing.simulator.service import CRASHED, SimulatedService, World

_LAST_SEED = (1 << 63) - 1
_FIRST_PORT = 7000


class SimulatedEngine(Engine):
    """Made by `Simulation.engine`. Its `poll`, `wait` and `close` let virtual time pass.

    Its caches are real memory, and blocks are the engine's until the outcome, as with any `Engine`.
    """

    _service: SimulatedService

    def __init__(self, service: SimulatedService) -> None:
        self._service = service

    @property
    def crashed(self) -> bool:
        """If so, its open operations have ended `FAILED`, and starting another raises."""
        return self._service.fault is not None


class Simulation:
    """Engines on a virtual clock. The same `seed` and the same calls give the same run.

    Leaving a `with` block checks the whole run against the invariants. If that fails, or the block raised,
    the exception gains a note of the seed and of the folder that holds the traces. It is not thread-safe.
    """

    def __init__(self, seed: int = 0, faults: Faults | None = None) -> None:
        self.seed = whole("seed", seed, 0, _LAST_SEED)
        self._world = World(Chance(self.seed, Faults()))
        self._services: list[SimulatedService] = []
        self.faults = Faults() if faults is None else faults

    @property
    def now(self) -> float:
        """Virtual seconds since the start. No engine's own clock agrees with it."""
        return self._world.agenda.now

    @property
    def faults(self) -> Faults:
        """The random faults, which may be set at any time."""
        return self._world.chance.faults

    @faults.setter
    def faults(self, faults: Faults) -> None:
        if not isinstance(faults, Faults):
            raise Error(f"faults must be a Faults, not {type(faults).__name__}")
        self._world.chance.adopt(faults)

    def engine(
        self,
        *,
        listen: str = "127.0.0.1:0",
        transport: str = "auto",
        lease: float = 30.0,
        timeout: float = 60.0,
        secret: str | bytes | Literal[False] | None = None,
        max_links: int = limits.MAX_LINKS,
        checksum: bool = True,
    ) -> SimulatedEngine:
        """The options are `Engine`'s. With `shm` a receiver reads in place; with `tcp` the source streams."""
        host, port = addresses.split("listen", listen, any_port=True)
        address = addresses.join(host, port) if port else self._free_address(host)
        settings = arguments.settings(lease, timeout, max_links)
        transports, key = arguments.transports(transport), arguments.secret(secret)
        identity = Identity(
            "", address, settings.lease, transports, key, arguments.flag("checksum", checksum)
        )
        return self._start(settings, identity)

    def event(self) -> SimulatedEvent:
        """A stand-in for a GPU event, for any engine's `after`."""
        return SimulatedEvent()

    def run(self, seconds: float) -> None:
        """Let virtual time pass."""
        self._world.agenda.run(arguments.seconds("seconds", seconds))

    def crash(self, engine: SimulatedEngine) -> None:
        """Kill the engine's process. Its peers see their connections close."""
        self._service_of(engine).halt(CRASHED)

    def restart(self, engine: SimulatedEngine) -> SimulatedEngine:
        """A new engine with the same address and options, and no caches. One that still runs is crashed."""
        self.crash(engine)
        return self._start(engine._service.settings, engine._service.station.identity)

    def replace(self, engine: SimulatedEngine) -> SimulatedEngine:
        """As `restart`, but its host vanishes: its peers' connections stay open, and say nothing."""
        service = self._service_of(engine)
        service.station.partitions += service.process.is_alive
        return self.restart(engine)

    def pause(self, engine: SimulatedEngine, seconds: float | None = None) -> None:
        """Freeze the engine, by default until `resume`. It takes calls, and acts on them afterwards."""
        length = arguments.wait("seconds", seconds)
        self._service_of(engine).process.pause(math.inf if length is None else length)

    def resume(self, engine: SimulatedEngine) -> None:
        """End a `pause`."""
        self._service_of(engine).process.resume()

    def cut(self, engine: SimulatedEngine, peer: SimulatedEngine | None = None) -> None:
        """Break the engine's connections to that peer, or all of them. New ones can be made at once."""
        far = None if peer is None else self._service_of(peer).station
        for end in self._service_of(engine).station.ends.values():
            if far in (None, end.other.station):
                end.cut()

    def partition(self, engine: SimulatedEngine, seconds: float | None = None) -> None:
        """Cut the engine off without a word, by default until `heal`. Its connections recover as TCP's do."""
        length = arguments.wait("seconds", seconds)
        self._service_of(engine).partition(math.inf if length is None else length)

    def corrupt(self, engine: SimulatedEngine) -> None:
        """Flip a bit in the next payload that reaches the engine over `tcp`."""
        self._service_of(engine).station.pieces_to_corrupt += 1

    def fail_copy(self, engine: SimulatedEngine) -> None:
        """Have a copy into the engine's caches fail part-way: one that is running, or else the next."""
        self._service_of(engine).workers.copies_to_fail += 1

    def heal(self) -> None:
        """Stop all faults, and resume what is paused. What has crashed stays so."""
        self.faults = Faults()
        for service in self._services:
            service.workers.copies_to_fail = 0
            service.station.mend()
            service.process.resume()

    def check(self) -> None:
        """Judge the finished run by the invariants, as leaving a `with` block does. Raises `BreachError`."""
        self._world.judge.finish()

    def write_traces(self, folder: str | os.PathLike[str]) -> list[Path]:
        """One file for each engine that has run, for `fsmkv replay`."""
        return self._world.judge.write_traces(Path(folder))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: TracebackType | None) -> None:
        if isinstance(failure, Exception):
            self._explain(failure)
        elif failure is None:
            try:
                self.check()
            except BreachError as breach:
                self._explain(breach)
                raise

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
        taken = {service.address for service in self._services}
        ports = itertools.count(_FIRST_PORT + len(self._services))
        return next(address for port in ports if (address := addresses.join(host, port)) not in taken)

    def _start(self, settings: Settings, identity: Identity) -> SimulatedEngine:
        if identity.address in self._world.directory:
            raise Error(f"another engine already listens on {identity.address}")
        identity = attrs.evolve(identity, incarnation=f"engine-{len(self._services)}")
        self._services.append(SimulatedService(self._world, settings, identity))
        return SimulatedEngine(self._services[-1])

    def _service_of(self, engine: Any) -> SimulatedService:
        if not isinstance(engine, SimulatedEngine) or engine._service not in self._services:
            raise Error(f"{engine!r:.60} is not an engine of this simulation")
        return engine._service
