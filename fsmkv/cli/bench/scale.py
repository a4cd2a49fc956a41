"""Whether an operation costs more in an engine with many links and many operations open.

The engine under test, the hub, is in the decode process. It pulls a block at a time from many spokes,
which are all in the prefill process. Its cost is its process's processor time: the time on the clock also
counts the spokes, which queue for one GIL as no real peers would.
"""

from __future__ import annotations

import contextlib
import itertools
import resource
import time
from collections.abc import Generator
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

import attrs
import numpy as np

import fsmkv
from fsmkv.cli.bench import figures, pools
from fsmkv.cli.bench.contenders import Contender
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.workloads import KIB, Transfer, Workload

GOAL = 2.0
_BLOCK_BYTES = 4 * KIB
_DESCRIPTORS_PER_SPOKE = 20  # An engine, a cache, and a link to each of two hubs.
_SPARE_DESCRIPTORS = 64
_PATIENCE_SECONDS = 60.0


class Load(NamedTuple):
    links: int
    operations: int

    def route(self, operation: int) -> tuple[int, int]:
        """The spoke that an operation reads from, and its block there."""
        block, spoke = divmod(operation, self.links)
        return spoke, block

    @property
    def blocks_per_spoke(self) -> int:
        return -(-self.operations // self.links)


SMALL = Load(links=51, operations=1_000)
LARGE = Load(links=512, operations=10_000)


class Seconds(NamedTuple):
    cpu: float
    wall: float


@attrs.frozen
class ScaleTrial:
    """A turn yields the seconds that an operation took under the small load, and under the large."""

    contender: Contender
    small: Load = SMALL
    large: Load = LARGE

    @property
    def pool_bytes(self) -> int:
        hub_blocks = self.small.operations + self.large.operations
        return (hub_blocks + self.large.links * self._spoke_blocks) * _BLOCK_BYTES

    @property
    def _spoke_blocks(self) -> int:
        return max(self.small.blocks_per_spoke, self.large.blocks_per_spoke)

    def prefill(self, decode: Connection) -> None:
        self._raise_descriptor_limit()
        with contextlib.ExitStack() as engines:
            spokes = [self._start_engine(engines, self._spoke_blocks) for _ in range(self.large.links)]
            for index, (_, cache) in enumerate(spokes):
                pools.fill(engine.pool_of(cache), first_block=index * self._spoke_blocks)
            decode.send([spoke.address for spoke, _ in spokes])
            while True:
                name, load = decode.recv()
                offers = []
                for operation in range(load.operations):
                    index, block = load.route(operation)
                    spoke, cache = spokes[index]
                    offers.append(spoke.offer(f"{name}-{operation}", cache, [block]))
                engine.require_success(offer.wait() for offer in offers)
                decode.send("idle")

    def decode(self, prefill: Connection) -> Generator[list[Seconds], None, None]:
        self._raise_descriptor_limit()
        addresses = prefill.recv()
        with contextlib.ExitStack() as engines:
            hubs = [
                (load, *self._start_engine(engines, load.operations)) for load in (self.small, self.large)
            ]
            for load, hub, cache in hubs:
                pools.wipe(engine.pool_of(cache))
                engine.require_success([hub.link(addresses[: load.links], timeout=_PATIENCE_SECONDS).wait()])
            names = (f"scale-{number}" for number in itertools.count())
            while True:
                yield [self._time(next(names), *hub, addresses, prefill) for hub in hubs]

    def _time(
        self,
        name: str,
        load: Load,
        hub: fsmkv.Engine,
        cache: fsmkv.Cache,
        addresses: list[str],
        prefill: Connection,
    ) -> Seconds:
        routes = [load.route(operation) for operation in range(load.operations)]
        started = Seconds(time.process_time(), time.perf_counter())
        for operation, (spoke, _) in enumerate(routes):
            hub.pull(addresses[spoke], f"{name}-{operation}", cache, [operation])
        # Nothing is offered until now, so all of the pulls are open at once.
        prefill.send((name, load))
        outcomes = hub.poll(_PATIENCE_SECONDS, at_least=load.operations)
        cpu, wall = time.process_time() - started.cpu, time.perf_counter() - started.wall

        engine.require_success(outcomes)
        if len(outcomes) < load.operations:
            raise TrialError(f"only {len(outcomes)} of {load.operations} pulls ended in time")
        if (links := hub.stats()["links"]) != load.links:
            raise TrialError(f"the engine has {links} links, not {load.links}")
        read = np.array([spoke * self._spoke_blocks + block for spoke, block in routes])
        pools.check_and_wipe(engine.pool_of(cache), Transfer(name, read, np.arange(load.operations)))
        prefill.recv()
        return Seconds(cpu / load.operations, wall / load.operations)

    def _start_engine(self, engines: contextlib.ExitStack, blocks: int) -> tuple[fsmkv.Engine, fsmkv.Cache]:
        shape = Workload(
            name="scale", layers=1, blocks=1, piece_bytes=_BLOCK_BYTES, pool_bytes=blocks * _BLOCK_BYTES
        )
        started = engines.enter_context(fsmkv.Engine(transport=self.contender.medium))
        return started, engine.allocate(started, shape)

    def _raise_descriptor_limit(self) -> None:
        needed = self.large.links * _DESCRIPTORS_PER_SPOKE + _SPARE_DESCRIPTORS
        _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed < needed:
            raise UnavailableError(f"needs {needed} open files, and the hard limit (ulimit -Hn) is {allowed}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))

    def summarise(self, samples: list[list[Seconds]]) -> figures.Scale:
        small, large = (
            figures.Cost(
                links=load.links,
                operations=load.operations,
                cpu_seconds=median(seconds.cpu for seconds in turns),
                wall_seconds=median(seconds.wall for seconds in turns),
            )
            for load, turns in zip((self.small, self.large), zip(*samples, strict=True), strict=True)
        )
        growth = large.cpu_seconds / small.cpu_seconds
        return figures.Scale(
            contender=self.contender.name,
            small=small,
            large=large,
            growth=growth,
            goal=GOAL,
            met=growth <= GOAL,
        )
