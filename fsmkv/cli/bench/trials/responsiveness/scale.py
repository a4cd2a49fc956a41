"""Whether an operation costs more in an engine with many links and many operations open.

The engine under test, the hub, is in the decode process. It pulls a block at a time from many spokes,
which are all in the prefill process. Its cost is its process's processor time: the time on the clock also
counts the spokes, which queue for one GIL as no real peers would.
"""

import contextlib
import resource
import time
import uuid
from multiprocessing.connection import Connection
from typing import NamedTuple

import attrs
import numpy as np

import fsmkv
from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.errors import TrialError, UnavailableError
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Turns
from fsmkv.cli.bench.workloads import KIB, Transfer, Workload

_DESCRIPTORS_PER_SPOKE = 16  # An engine and its cache, and the links to it.
_SPARE_DESCRIPTORS = 64
_PATIENCE_SECONDS = 60.0
WORKLOAD = Workload(name="scale", layers=1, blocks=1, piece_bytes=4 * KIB)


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


@attrs.frozen
class _Node:
    engine: fsmkv.Engine
    cache: fsmkv.Cache


@attrs.frozen
class ScaleTrial(ResponsivenessTrial):
    """From the small load, first the links grow, and then the open operations too."""

    name = "scale"
    workload: Workload = WORKLOAD
    small: Load = SMALL
    large: Load = LARGE

    @property
    def pool_bytes(self) -> int:
        hub_blocks = 2 * self.large.operations
        return (hub_blocks + self.large.links * self._spoke_blocks) * self.workload.block_bytes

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

    def decode(self, prefill: Connection) -> Turns:
        self._raise_descriptor_limit()
        addresses = prefill.recv()
        with contextlib.ExitStack() as engines:
            few, many = (
                self._start_hub(engines, addresses[: load.links]) for load in (self.small, self.large)
            )
            loads = {
                "base": (few, self.small),
                "more links": (many, Load(self.large.links, self.small.operations)),
                "more of both": (many, self.large),
            }
            for hub, load in (few, self.small), (many, self.large):
                self._time(hub, Load(load.links, load.links), addresses, prefill)
            yield {}  # One operation on each link is enough to warm up.
            while True:
                yield {
                    what: [self._time(hub, load, addresses, prefill)] for what, (hub, load) in loads.items()
                }

    def _start_hub(self, engines: contextlib.ExitStack, addresses: list[str]) -> _Node:
        hub = self._start_node(engines, self.large.operations)
        pools.wipe(engine.pool_of(hub.cache))
        engine.require_success([hub.engine.link(addresses, timeout=_PATIENCE_SECONDS).wait()])
        return hub

    def _time(self, hub: _Node, load: Load, addresses: list[str], prefill: Connection) -> float:
        batch = uuid.uuid4().hex
        routes = load.routes()
        started = time.process_time()
        for operation, (_, index) in enumerate(routes):
            hub.engine.pull(addresses[index], f"{batch}-{operation}", hub.cache, [operation])
        # Nothing is offered until now, so all of the pulls are open at once.
        prefill.send((batch, load))
        outcomes = hub.engine.poll(_PATIENCE_SECONDS, at_least=load.operations)
        seconds = time.process_time() - started

        engine.require_success(outcomes)
        if len(outcomes) < load.operations:
            raise TrialError(f"only {len(outcomes)} of {load.operations} pulls ended in time")
        if (links := hub.engine.stats()["links"]) != load.links:
            raise TrialError(f"the engine has {links} links, not {load.links}")
        read = np.array([index * self._spoke_blocks + block for block, index in routes])
        pools.check_and_wipe(engine.pool_of(hub.cache), Transfer(batch, read, np.arange(load.operations)))
        prefill.recv()
        return seconds / load.operations

    def _start_node(self, engines: contextlib.ExitStack, blocks: int) -> _Node:
        shape = attrs.evolve(self.workload, pool_bytes=blocks * self.workload.block_bytes)
        started = engines.enter_context(fsmkv.Engine(transport=self.contender.medium))
        return _Node(started, engine.allocate(started, shape))

    def _raise_descriptor_limit(self) -> None:
        needed = self.large.links * _DESCRIPTORS_PER_SPOKE + _SPARE_DESCRIPTORS
        _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed < needed:
            raise UnavailableError(f"needs {needed} open files, and the hard limit (ulimit -Hn) is {allowed}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))
