"""The caches of a trial, what a source holds, and the check of what arrived. CuPy's own indexing judges."""

from typing import Any, Literal

import attrs
import numpy as np

import fsmkv
from fsmkv.cli.bench.drivers import engine as host_caches
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.pools import SCRAMBLE
from fsmkv.cli.bench.workloads import Transfer, Workload
from fsmkv.gpu import cuda

IN_FLIGHT = 8

Place = Literal["device", "pinned", "pageable"]


def with_room(workload: Workload) -> Workload:
    """The same, with pools in which the transfers that are in flight together share no block."""
    return attrs.evolve(workload, pool_bytes=IN_FLIGHT * workload.nbytes * workload.tp)


def deal(workload: Workload, turn: int) -> list[Transfer]:
    random = np.random.default_rng(turn)
    sides = (
        random.choice(side.pool_blocks, (IN_FLIGHT, workload.blocks), replace=False)
        for side in (workload.source, workload)
    )
    return [
        Transfer(f"{workload.name}-{turn}-{n}", *blocks) for n, blocks in enumerate(zip(*sides, strict=True))
    ]


def new_cache(engine: fsmkv.Engine, workload: Workload, place: Place, device: int) -> fsmkv.Cache:
    if place == "pageable":
        return host_caches.register(engine, workload)
    return host_caches.allocate(engine, workload, f"cuda:{device}" if place == "device" else "cpu")


def fill(source: fsmkv.Cache) -> None:
    for layer, view in enumerate(_words(source)):
        marks = _marks(layer, view.shape)
        view[...] = marks.get() if source.device == "cpu" else marks
    cuda.runtime().deviceSynchronize()


def check_and_wipe(target: fsmkv.Cache, workload: Workload, transfers: list[Transfer]) -> None:
    cupy = cuda.cupy()
    sent = cupy.asarray(np.concatenate([transfer.source for transfer in transfers]))
    received = cupy.asarray(np.concatenate([transfer.destination for transfer in transfers]))
    for layer, view in enumerate(_words(target)):
        _, kv, heads, *head = view.shape
        marks = _marks(layer, (workload.source.pool_blocks, kv, heads * workload.tp, *head))
        if not cupy.array_equal(cupy.asarray(view)[received], marks[sent][:, :, :heads]):
            raise TrialError(f"workload {workload.name} left wrong bytes in layer {layer}")
        view[...] = 0
    cuda.runtime().deviceSynchronize()


def _words(cache: fsmkv.Cache) -> list[Any]:
    return [layer.view(np.uint64) for layer in cache.layers]


def _marks(layer: int, shape: tuple[int, ...]) -> Any:
    """No two words of a source are alike."""
    first = (layer + 1) << 40
    return (cuda.cupy().arange(first, first + int(np.prod(shape)), dtype=np.uint64) * SCRAMBLE).reshape(shape)
