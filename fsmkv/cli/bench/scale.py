"""The trials of growth: what an operation costs an engine that has ten times as much of one thing.

The engine under test, the hub, is in the decode process, and its peers are all in the prefill process. So the
hub's time is its process's processor time: the clock would also count the peers, which queue for one GIL.
"""

import contextlib
import ctypes
import gc
import itertools
import resource
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Literal, NamedTuple, Self

import attrs
import numpy as np
from msgspec import Struct

import fsmkv
from fsmkv.cli.bench.contenders import CacheContender, UnavailableError, allocate, pool_of, require_success
from fsmkv.cli.bench.trials import PATIENCE_SECONDS, Spread, median_and_spread
from fsmkv.cli.bench.workloads import Blocks, Transfer, TrialError, Workload, check_and_wipe, fill, wipe

Call = Literal["offer", "pull"]
Quantity = Literal["time", "memory"]

_BLOCK_BYTES = 512  # So little that copying does not hide the bookkeeping.
_LINKS_AT_ONCE = 25  # The peers share one GIL, so hundreds of handshakes at once could all time out.
_DESCRIPTORS_A_PEER, _DESCRIPTORS_A_CACHE, _SPARE_DESCRIPTORS = 18, 2, 256
_OPPOSITE: dict[Call, Call] = {"offer": "pull", "pull": "offer"}


@attrs.frozen(kw_only=True)
class Load:
    """Operations that are all open at once. They are spread evenly over the peers and the caches."""

    operations: int
    peers: int = 1
    caches: int = 1  # That an engine has, counting those of one operation as one.
    names: int = 1  # The named caches of one operation.
    blocks: int = 1  # That an operation has in each.

    @property
    def units(self) -> int:
        """What a cost is shared among: each block of each cache of each operation."""
        return self.operations * self.names * self.blocks


class Dimension(NamedTuple):
    usual: Load
    field: str

    def tenfold(self) -> Load:
        return attrs.evolve(self.usual, **{self.field: 10 * getattr(self.usual, self.field)})


DIMENSIONS = {
    "blocks in a transfer": Dimension(Load(operations=8, blocks=6_000), "blocks"),
    "peers": Dimension(Load(operations=500, peers=50), "peers"),
    "caches, all in use": Dimension(Load(operations=400, caches=40), "caches"),
    "named caches in a transfer": Dimension(Load(operations=40, names=25), "names"),
    "open operations": Dimension(Load(operations=500), "operations"),
}


class Growth(Struct, frozen=True, kw_only=True):
    """The cost of one unit under the usual load, and how many times that it is under ten times the load."""

    dimension: str
    usual: int
    call: Call
    cost: float  # In seconds or in bytes.
    ratio: float
    spread: Spread


class Scaling(Struct, frozen=True, kw_only=True):
    contender: str
    quantity: Quantity
    growths: list[Growth]


_Sample = dict[tuple[str, Call], list[float]]  # The cost under the usual load, and under ten times that.


@attrs.frozen
class ScaleTrial:
    """The hub opens all of a load's pulls before its peers offer, and then all its offers before they pull.

    The time runs from its first call to its last outcome. The memory is what the open operations add to its
    heap.
    """

    contender: CacheContender
    quantity: Quantity
    dimensions: Mapping[str, Dimension] = DIMENSIONS

    @classmethod
    def of_time(cls, contender: CacheContender) -> Self:
        return cls(contender, "time")

    @classmethod
    def of_memory(cls, contender: CacheContender) -> Self:
        """With Python's objects on the same heap as C's, which would distort a time."""
        return cls(attrs.evolve(contender, environment={"PYTHONMALLOC": "malloc"}), "memory")

    @property
    def _loads(self) -> list[Load]:
        return [load for each in self.dimensions.values() for load in (each.usual, each.tenfold())]

    @property
    def pool_bytes(self) -> int:
        return 2 * _BLOCK_BYTES * sum(load.units for load in self._loads)

    def prefill(self, decode: Connection) -> None:
        self._raise_descriptor_limit()
        with contextlib.ExitStack() as engines:
            peers = {load: _Side(load, load.peers, self.contender, engines) for load in self._loads}
            decode.send({load: side.addresses for load, side in peers.items()})
            while True:
                load, call, batch, hub = decode.recv()
                calls = peers[load].prepare(call, batch, [hub])
                decode.send("prepared")
                decode.recv()
                require_success(operation.wait() for operation in [start() for start in calls])
                if call == "pull":
                    peers[load].check(batch, sources=1)
                decode.send("idle")

    def decode(self, prefill: Connection) -> Generator[_Sample, None, None]:
        self._raise_descriptor_limit()
        peers = prefill.recv()
        batches = itertools.count()
        with contextlib.ExitStack() as engines:
            hubs = {load: _Side(load, 1, self.contender, engines) for load in self._loads}
            for load, hub in hubs.items():
                for first in range(0, load.peers, _LINKS_AT_ONCE):
                    some = peers[load][first : first + _LINKS_AT_ONCE]
                    require_success([hub.engines[0].link(some, timeout=PATIENCE_SECONDS).wait()])
            if self.quantity == "memory":
                gc.freeze()  # Or each look at the heap would go through all that has been set up.

            def measure(load: Load, call: Call, count: int) -> float:
                return self._cost(hubs[load], call, _Batch(next(batches), count), peers[load], prefill)

            for load, call in itertools.product(self._loads, _OPPOSITE):
                # One operation on each link and cache is enough to warm up.
                measure(load, call, min(load.operations, load.peers * load.caches))
            yield {}
            while True:
                yield {
                    (name, call): [measure(it, call, it.operations) for it in (each.usual, each.tenfold())]
                    for name, each in self.dimensions.items()
                    for call in _OPPOSITE
                }

    def summarise(self, samples: list[_Sample]) -> Scaling:
        growths = []
        for name, call in samples[0]:
            usual, tenfold = np.transpose([each[name, call] for each in samples]).tolist()
            ratio, spread = median_and_spread(np.divide(tenfold, usual))
            size = getattr(*self.dimensions[name])
            growths.append(
                Growth(dimension=name, usual=size, call=call, cost=median(usual), ratio=ratio, spread=spread)
            )
        return Scaling(contender=self.contender.name, quantity=self.quantity, growths=growths)

    def _cost(
        self, hub: "_Side", call: Call, batch: "_Batch", peers: list[str], prefill: Connection
    ) -> float:
        (engine,) = hub.engines
        prefill.send((hub.load, _OPPOSITE[call], batch, engine.address))
        calls = hub.prepare(call, batch, peers)
        prefill.recv()

        meter = _heap_bytes if self.quantity == "memory" else time.process_time
        before = meter()
        for start in calls:
            start()
        when_open = meter()
        prefill.send("open")
        outcomes = engine.poll(PATIENCE_SECONDS, at_least=batch.operations)
        cost = (when_open if self.quantity == "memory" else meter()) - before

        require_success(outcomes)
        if len(outcomes) < batch.operations:
            raise TrialError(f"only {len(outcomes)} of {batch.operations} operations ended in time")
        if (links := engine.stats()["links"]) != len(peers):
            raise TrialError(f"the engine has {links} links, not {len(peers)}")
        if call == "pull":
            hub.check(batch, sources=len(peers))
        prefill.recv()
        return cost / hub.load.units

    def _raise_descriptor_limit(self) -> None:
        needed = _SPARE_DESCRIPTORS + sum(
            load.peers * (_DESCRIPTORS_A_PEER + load.caches * load.names * _DESCRIPTORS_A_CACHE)
            for load in self._loads
        )
        _, allowed = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed < needed:
            raise UnavailableError(f"needs {needed} open files, and the hard limit (ulimit -Hn) is {allowed}")
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, allowed))


class _Batch(NamedTuple):
    """The first so many of a load's operations."""

    number: int
    operations: int


class _Side:
    """The hub of one load, or all of its peers. Each operation has blocks of its own on either side."""

    def __init__(self, load: Load, size: int, contender: CacheContender, stack: contextlib.ExitStack) -> None:
        self.load = load
        self.engines = [stack.enter_context(fsmkv.Engine(transport=contender.medium)) for _ in range(size)]
        self.addresses = [engine.address for engine in self.engines]
        pool_bytes = self._rows(size) * load.blocks * _BLOCK_BYTES
        shape = Workload(name="scale", layers=1, blocks=1, piece_bytes=_BLOCK_BYTES, pool_bytes=pool_bytes)
        self._caches = [
            allocate(engine, shape)
            for _ in range(load.caches)
            for engine in self.engines
            for _ in range(load.names)
        ]

    def prepare(
        self, call: Call, batch: _Batch, others: Sequence[str]
    ) -> list[Callable[[], fsmkv.Operation]]:
        """Fill or wipe the caches, and give the batch's calls, with their arguments ready."""
        for number, cache in enumerate(self._caches):
            if call == "offer":
                fill(pool_of(cache), first_block=number * cache.blocks)
            else:
                wipe(pool_of(cache))
        calls: list[Callable[[], fsmkv.Operation]] = []
        for operation, (numbers, blocks) in enumerate(self._places(batch, len(self.engines))):
            engine, key = self.engines[operation % len(self.engines)], f"{batch.number}-{operation}"
            caches = {str(name): self._caches[number] for name, number in enumerate(numbers)}
            start = engine.offer if call == "offer" else partial(engine.pull, others[operation % len(others)])
            calls.append(partial(start, key, caches, dict.fromkeys(caches, blocks.tolist())))
        return calls

    def check(self, batch: _Batch, sources: int) -> None:
        """Raise unless each operation has brought its blocks from a side of that many engines."""
        pools, blocks_a_source = list(map(pool_of, self._caches)), self._rows(sources) * self.load.blocks
        places = zip(self._places(batch, sources), self._places(batch, len(self.engines)), strict=True)
        for operation, ((theirs, read), (ours, written)) in enumerate(places):
            for source, own in zip(theirs, ours, strict=True):
                key = f"{batch.number}-{operation}"
                check_and_wipe(pools[own], Transfer(key, source * blocks_a_source + read, written))

    def _places(self, batch: _Batch, size: int) -> Iterator[tuple[range, Blocks]]:
        """For each operation on a side of `size` engines, the numbers of its caches and its blocks."""
        load = self.load
        for operation in range(batch.operations):
            row, group = divmod(operation, size * load.caches)
            numbers = range(group * load.names, (group + 1) * load.names)
            yield numbers, row + self._rows(size) * np.arange(load.blocks)

    def _rows(self, size: int) -> int:
        """How many operations share a cache."""
        return -(-self.load.operations // (size * self.load.caches))


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_uint) for name in _names.split()]


def _heap_bytes() -> float:
    """What is in use. The resident set would hide whatever reuses freed memory."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo", None)):
        raise UnavailableError("needs glibc's mallinfo")
    mallinfo.restype = _Heap
    gc.collect()
    heap = mallinfo()
    return float(heap.uordblks + heap.hblkhd)
