"""Whether an operation costs more in an engine with many links and many operations open.

The engine under test, the hub, is in the decode process. It pulls a block at a time from many spokes,
which are all in the prefill process. Its cost is its process's processor time: the time on the clock also
counts the spokes, which queue for one GIL as no real peers would.
"""

import contextlib
import resource
import time
import uuid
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
_DESCRIPTORS_PER_SPOKE = 16  # An engine and its cache, and the links to it.
_SPARE_DESCRIPTORS = 64
_PATIENCE_SECONDS = 60.0


class Load(NamedTuple):
    links: int
    operations: int

    def routes(self) -> list[tuple[int, int]]:
        """For each operation, the block that it reads and the spoke that has it."""
        return [divmod(operation, self.links) for operation in range(self.operations)]

    @property
    def blocks_per_spoke(self) -> int:
        return -(-self.operations // self.links)


SMALL = Load(links=51, operations=1_000)
LARGE = Load(links=512, operations=10_000)


class Seconds(NamedTuple):
    cpu: float
    wall: float


@attrs.frozen
class _Node:
    engine: fsmkv.Engine
    cache: fsmkv.Cache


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
            spokes = [self._start_node(engines, self._spoke_blocks) for _ in range(self.large.links)]
            for index, spoke in enumerate(spokes):
                pools.fill(engine.pool_of(spoke.cache), first_block=index * self._spoke_blocks)
            decode.send([spoke.engine.address for spoke in spokes])
            while True:
                batch, load = decode.recv()
                offers = [
                    spokes[index].engine.offer(f"{batch}-{operation}", spokes[index].cache, [block])
                    for operation, (block, index) in enumerate(load.routes())
                ]
                engine.require_success(offer.wait() for offer in offers)
                decode.send("idle")

    def decode(self, prefill: Connection) -> Generator[list[Seconds], None, None]:
        self._raise_descriptor_limit()
        addresses = prefill.recv()
        with contextlib.ExitStack() as engines:
            hubs = [(self._start_node(engines, load.operations), load) for load in (self.small, self.large)]
            for hub, load in hubs:
                pools.wipe(engine.pool_of(hub.cache))
                linking = hub.engine.link(addresses[: load.links], timeout=_PATIENCE_SECONDS)
                engine.require_success([linking.wait()])

            # One operation on each link is enough to warm up.
            yield [self._time(hub, Load(load.links, load.links), addresses, prefill) for hub, load in hubs]
            while True:
                yield [self._time(hub, load, addresses, prefill) for hub, load in hubs]

    def _time(self, hub: _Node, load: Load, addresses: list[str], prefill: Connection) -> Seconds:
        batch = uuid.uuid4().hex
        routes = load.routes()
        started = Seconds(time.process_time(), time.perf_counter())
        for operation, (_, index) in enumerate(routes):
            hub.engine.pull(addresses[index], f"{batch}-{operation}", hub.cache, [operation])
        # Nothing is offered until now, so all of the pulls are open at once.
        prefill.send((batch, load))
        outcomes = hub.engine.poll(_PATIENCE_SECONDS, at_least=load.operations)
        cpu, wall = time.process_time() - started.cpu, time.perf_counter() - started.wall

        engine.require_success(outcomes)
        if len(outcomes) < load.operations:
            raise TrialError(f"only {len(outcomes)} of {load.operations} pulls ended in time")
        if (links := hub.engine.stats()["links"]) != load.links:
            raise TrialError(f"the engine has {links} links, not {load.links}")
        read = np.array([index * self._spoke_blocks + block for block, index in routes])
        pools.check_and_wipe(engine.pool_of(hub.cache), Transfer(batch, read, np.arange(load.operations)))
        prefill.recv()
        return Seconds(cpu / load.operations, wall / load.operations)

    def _start_node(self, engines: contextlib.ExitStack, blocks: int) -> _Node:
        shape = Workload(
            name="scale", layers=1, blocks=1, piece_bytes=_BLOCK_BYTES, pool_bytes=blocks * _BLOCK_BYTES
        )
        started = engines.enter_context(fsmkv.Engine(transport=self.contender.medium))
        return _Node(started, engine.allocate(started, shape))

    def _raise_descriptor_limit(self) -> None:
        needed = self.large.links * _DESCRIPTORS_PER_SPOKE + _SPARE_DESCRIPTORS
        _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed < needed:
            raise UnavailableError(f"needs {needed} open files, and the hard limit (ulimit -Hn) is {allowed}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))

    def summarise(self, samples: list[list[Seconds]]) -> figures.Scale:
        small = _typical_cost(self.small, [seconds for seconds, _ in samples])
        large = _typical_cost(self.large, [seconds for _, seconds in samples])
        growth = large.cpu_seconds / small.cpu_seconds
        return figures.Scale(
            contender=self.contender.name,
            small=small,
            large=large,
            growth=growth,
            goal=GOAL,
            met=growth <= GOAL,
        )


def _typical_cost(load: Load, turns: list[Seconds]) -> figures.Cost:
    return figures.Cost(
        links=load.links,
        operations=load.operations,
        cpu_seconds=median(turn.cpu for turn in turns),
        wall_seconds=median(turn.wall for turn in turns),
    )
