"""fsmkv itself, through the public API and with default settings."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import fsmkv
from fsmkv.cli.bench import pools
from fsmkv.cli.bench.drivers import base
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.workloads import Transfer, Workload

_BLOCK_TOKENS = 16
_MOST_HEAD_DIM = 128


def layout_of(workload: Workload) -> fsmkv.Layout:
    """K and V count as layers of their own: side by side in a block, they would merge into one piece."""
    token_elements = workload.source.block_bytes // (_BLOCK_TOKENS * np.float16().itemsize)
    head_dim = math.gcd(token_elements, _MOST_HEAD_DIM)
    return fsmkv.Layout(
        layers=workload.layers,
        kv=1,
        kv_heads=token_elements // head_dim,
        head_dim=head_dim,
        dtype="float16",
        block_tokens=_BLOCK_TOKENS,
        tp=workload.tp,
    )


def allocate(engine: fsmkv.Engine, workload: Workload, device: str = "cpu") -> fsmkv.Cache:
    order = "HND" if workload.rows == 1 else "NHD"
    return engine.allocate(layout_of(workload), blocks=workload.pool_blocks, order=order, device=device)


def register(engine: fsmkv.Engine, workload: Workload) -> fsmkv.Cache:
    """A cache in the same kind of memory that the peers are given."""
    layout = layout_of(workload)
    elements = np.frombuffer(pools.private_memory(workload), np.float16)
    blocks = workload.layers, workload.pool_blocks, 1
    if workload.rows == 1:
        return engine.register(layout, list(elements.reshape(*blocks, -1, _BLOCK_TOKENS, layout.head_dim)))
    return engine.register(
        layout, list(elements.reshape(*blocks, _BLOCK_TOKENS, -1, layout.head_dim).swapaxes(3, 4))
    )


def pool_of(cache: fsmkv.Cache) -> pools.Pool:
    return [layer.ravel("K").reshape(cache.blocks, -1).view(np.uint64) for layer in cache.layers]


def require_success(outcomes: Iterable[fsmkv.Outcome | None]) -> None:
    for outcome in outcomes:
        if outcome is None:
            raise TrialError("an operation gave no outcome")
        if not outcome.ok:
            raise TrialError(f"{outcome.status.name}: {outcome.reason}")


def keep_busy(engine: fsmkv.Engine, count: int, in_flight: int, start: Callable[[int], object]) -> None:
    """See `count` operations through, starting the next as soon as one ends."""
    begun = ended = 0
    while ended < count:
        while begun < min(count, ended + in_flight):
            start(begun)
            begun += 1
        outcomes = engine.poll(None)
        require_success(outcomes)
        ended += len(outcomes)


def withdraw(kept_offers: Iterable[fsmkv.Operation]) -> None:
    for offer in kept_offers:
        offer.cancel()
        offer.wait()


def require_recording(engine: fsmkv.Engine) -> None:
    """A trace that has stopped costs nothing, and would flatter the figures."""
    if (state := engine.stats()["trace"]) != "recording":
        raise TrialError(f"the trace has {state}")


class _Side:
    def __init__(
        self, workload: Workload, *, registered: bool = False, recorded: bool = False, **options: Any
    ) -> None:
        self._resources = contextlib.ExitStack()
        self._trace = None
        if recorded:
            folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="fsmkv-bench-"))
            self._trace = Path(folder, "trace.jsonl")
        self.engine = self._resources.enter_context(fsmkv.Engine(record=self._trace, **options))
        self.cache = (register if registered else allocate)(self.engine, workload)
        self.pool = pool_of(self.cache)

    def close(self) -> None:
        self._resources.close()


class Sender(_Side, base.Sender):
    def __init__(self, workload: Workload, **manner: Any) -> None:
        super().__init__(workload.source, **manner)
        self.pool = pools.moved_part(self.pool, workload)
        self.contact = self.engine.address
        self._keep = workload.tp > 1  # Only one of the destination's ranks will come.
        self._offers: list[fsmkv.Operation] = []

    def offer(self, transfers: list[Transfer]) -> None:
        self._offers = [
            self.engine.offer(each.key, self.cache, each.source.tolist(), keep=self._keep)
            for each in transfers
        ]

    def serve(self, decode: Connection) -> None:
        decode.poll(None)  # The engine's own threads do the serving.
        if self._keep:
            withdraw(self._offers)
        else:
            require_success(offer.wait() for offer in self._offers)
        if self._trace:
            require_recording(self.engine)


class Receiver(_Side, base.Receiver):
    def __init__(self, workload: Workload, contact: str, **manner: Any) -> None:
        super().__init__(workload, **manner)
        self.source = contact

    def start(self, transfer: Transfer) -> fsmkv.Operation:
        return self.engine.pull(self.source, transfer.key, self.cache, transfer.destination.tolist())

    def pull(self, transfer: Transfer) -> None:
        require_success([self.start(transfer).wait()])
