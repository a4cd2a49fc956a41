"""`fsmkv bench --device cuda`: each route that a device cache takes, against CUDA's own contiguous copy."""

import contextlib
import itertools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
from msgspec import Struct

import fsmkv
from fsmkv import native
from fsmkv.cli import children
from fsmkv.cli.bench.contenders import allocate, register, require_success
from fsmkv.cli.bench.runner import Absence, Machine, choose, describe_machine
from fsmkv.cli.bench.workloads import MIB, SCRAMBLE, A, B, D, Transfer, TrialError, Workload
from fsmkv.gpu import cuda, kernel
from fsmkv.gpu.kernel import BLOCK, compiled, grid
from fsmkv.gpu.memory import DeviceLayers, allocate_on_device, allocate_pinned, layers_of
from fsmkv.layout.numbers import BLOCK_ID
from fsmkv.layout.plan import CopyPlan
from fsmkv.runtime.cache import physical_order

Place = Literal["device", "pinned", "pageable"]

WORKLOADS = {workload.name: workload for workload in (A, B, D)}
_DEFAULT_ROUNDS = 3
_IN_FLIGHT = 8
_REPEATS = 6  # Of each transfer that is in flight.
_ANSWER_SECONDS = 120.0
_SPACER_BYTES = 256 * MIB  # More than a GPU's cache holds, and longer to set than a launch takes.


class Route(NamedTuple):
    name: str
    source: Place
    target: Place
    transport: str | None = None  # Without one, it is a local copy.

    @property
    def is_one_launch(self) -> bool:
        return self.transport != "tcp" and "pageable" not in (self.source, self.target)

    @property
    def baseline(self) -> tuple[bool, bool]:
        """Whether the source and the target of the contiguous copy are on the device."""
        return self.source == "device" and self.transport != "tcp", self.target == "device"


ROUTES = (
    Route("ipc", "device", "device", "shm"),
    Route("copy", "device", "device"),
    Route("to-device", "pinned", "device"),
    Route("to-host", "device", "pinned"),
    Route("to-device-staged", "pageable", "device"),
    Route("to-host-staged", "device", "pageable"),
    Route("tcp", "device", "device", "tcp"),
)


class DeviceSpeed(Struct, frozen=True, kw_only=True):
    """One route's median time on a GPU, beside that of a contiguous copy of as many bytes, timed alike."""

    workload: str
    contender: str
    timing: str  # "kernel", "whole" or "in flight".
    bytes: int
    bytes_per_second: float
    median_seconds: float
    baseline_seconds: float
    ratio: float


class DeviceReport(Struct, frozen=True, kw_only=True):
    ok: bool
    machine: Machine
    gpu: str
    versions: dict[str, str]
    rounds: dict[str, int]  # By workload.
    speed: list[DeviceSpeed]
    failed: list[Absence]


def run(
    device: int,
    workload_names: Sequence[str],
    route_names: Sequence[str],
    rounds: int | None,
    progress: Callable[[str], None],
) -> DeviceReport:
    """Raises `fsmkv.Error` for a name that it lacks, or if there is no such GPU."""
    names = choose("workload on a GPU", workload_names, {name: [name] for name in WORKLOADS})
    routes = choose("contender on a GPU", route_names, {route.name: [route.name] for route in ROUTES})
    cuda.require_device(device)
    cuda.runtime().setDevice(device)
    speeds: list[DeviceSpeed] = []
    failed = []
    stopwatch, rounds = _Stopwatch(device), rounds or _DEFAULT_ROUNDS
    trials = [(name, route) for route in ROUTES if route.name in routes for name in names]
    with contextlib.closing(_Source(device)) as peer:
        for number, (name, route) in enumerate(trials, start=1):
            progress(f"[{number}/{len(trials)}] {name}: {route.name}")
            try:
                speeds += _Trial(route, WORKLOADS[name], device, stopwatch, peer).run(rounds)
            except (TrialError, cuda.CudaError) as problem:
                failed.append(Absence(workload=name, contender=route.name, reason=str(problem)))
            except (fsmkv.Error, MemoryError) as problem:
                raise fsmkv.Error(f"{route.name} on {name} cannot run: {problem}") from None
    cuda_version = cuda.runtime().driverGetVersion()
    return DeviceReport(
        ok=not failed,
        machine=describe_machine(),
        gpu=cuda.runtime().getDeviceProperties(device)["name"].decode(),
        versions={
            "fsmkv": metadata.version("fsmkv"),
            "cupy": cuda.cupy().__version__,
            "CUDA": f"{cuda_version // 1000}.{cuda_version % 1000 // 10}",
        },
        rounds=dict.fromkeys(names, rounds),
        speed=speeds,
        failed=failed,
    )


class _Trial:
    """One route on one workload. Every round times fsmkv and the contiguous copy, one after the other."""

    def __init__(
        self, route: Route, workload: Workload, device: int, stopwatch: "_Stopwatch", peer: "_Source"
    ) -> None:
        self._route, self._workload, self._device = route, _with_room(workload), device
        self._stopwatch, self._peer = stopwatch, peer
        self._seconds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))

    def run(self, rounds: int) -> Iterator[DeviceSpeed]:
        route, workload = self._route, self._workload
        with fsmkv.Engine(transport=route.transport or "tcp") as self._engine:
            self._target = _new_cache(self._engine, workload, route.target, self._device)
            if route.transport:
                self._peer.load(workload, route.transport)
            else:
                self._source = _new_cache(self._engine, workload.source, route.source, self._device)
                _fill(self._source)
            ends = [
                (allocate_on_device if there else allocate_pinned)(self._device, _IN_FLIGHT * workload.nbytes)
                for there in route.baseline
            ]
            self._contiguous = self._stopwatch.contiguous_copy(
                ends[0].address, ends[1].address, workload.nbytes
            )
            self._time_whole(_random_transfers(workload, 0)[:1])
            self._seconds.clear()
            for number in range(1, rounds + 1):
                self._run_round(_random_transfers(workload, number))
        return (self._summarise(timing, *seconds) for timing, seconds in self._seconds.items())

    def _run_round(self, transfers: list[Transfer]) -> None:
        timings: list[Callable[[list[Transfer]], None]] = [self._time_whole]
        if self._route.is_one_launch:
            timings.append(self._time_in_flight)
            if not self._route.transport:
                timings.insert(0, self._time_kernel)
        for timing in timings:
            timing(transfers)
            _check_and_wipe(self._target, self._workload, transfers)

    def _time_kernel(self, transfers: list[Transfer]) -> None:
        stopwatch, (ours, theirs) = self._stopwatch, self._seconds["kernel"]
        for transfer in transfers:
            ours.append(stopwatch.on_the_device(stopwatch.kernel(self._source, self._target, transfer)))
            theirs.append(stopwatch.on_the_device(self._contiguous))

    def _time_whole(self, transfers: list[Transfer]) -> None:
        ours, theirs = self._seconds["whole"]
        self._offer(transfers)
        for transfer in transfers:
            began = time.perf_counter()
            require_success([self._start(transfer).wait()])
            ours.append(time.perf_counter() - began)
        theirs += [self._stopwatch.to_the_end(self._contiguous) for _ in transfers]

    def _time_in_flight(self, transfers: list[Transfer]) -> None:
        """Each transfer is made several times, and starts again as soon as it has ended."""
        ours, theirs = self._seconds["in flight"]
        repeats = [
            attrs.evolve(each, key=f"{each.key}-{repeat}") for repeat in range(_REPEATS) for each in transfers
        ]
        self._offer(repeats)
        began = time.perf_counter()
        operations = [self._start(transfer) for transfer in repeats[:_IN_FLIGHT]]
        for index, transfer in enumerate(repeats[_IN_FLIGHT:]):
            operations[index].wait()
            operations.append(self._start(transfer))
        require_success([operation.wait() for operation in operations])
        ours.append((time.perf_counter() - began) / len(repeats))
        theirs.append(self._stopwatch.to_the_end(self._contiguous, len(repeats)))

    def _offer(self, transfers: list[Transfer]) -> None:
        if self._route.transport:
            self._peer.offer(transfers)

    def _start(self, transfer: Transfer) -> fsmkv.Operation:
        key, blocks = transfer.key, transfer.destination.tolist()
        if self._route.transport:
            return self._engine.pull(self._peer.address, key, self._target, blocks)
        return self._engine.copy(key, self._source, transfer.source.tolist(), self._target, blocks)

    def _summarise(self, timing: str, ours: list[float], theirs: list[float]) -> DeviceSpeed:
        seconds, baseline = statistics.median(ours), statistics.median(theirs)
        return DeviceSpeed(
            workload=self._workload.name,
            contender=self._route.name,
            timing=timing,
            bytes=self._workload.nbytes,
            bytes_per_second=self._workload.nbytes / seconds,
            median_seconds=seconds,
            baseline_seconds=baseline,
            ratio=baseline / seconds,
        )


class _Stopwatch:
    """Times CUDA's own copy, and fsmkv's kernel with no engine around it."""

    def __init__(self, number: int) -> None:
        self._runtime = cuda.runtime()
        self.ptr = cuda.new_stream()
        self._events = [self._runtime.eventCreateWithFlags(0) for _ in range(2)]
        self._spacer, self._plan = allocate_on_device(number, _SPACER_BYTES), allocate_on_device(number, MIB)

    def on_the_device(self, enqueue: Callable[[], object]) -> float:
        """The seconds for which some work occupies the device, from cold caches."""
        runtime, (began, ended) = self._runtime, self._events
        runtime.memsetAsync(self._spacer.address, 1, _SPACER_BYTES, self.ptr)
        runtime.eventRecord(began, self.ptr)
        enqueue()
        runtime.eventRecord(ended, self.ptr)
        runtime.streamSynchronize(self.ptr)
        return float(runtime.eventElapsedTime(began, ended)) / 1000

    def to_the_end(self, enqueue: Callable[[], object], times: int = 1) -> float:
        """The seconds, for each time, from the first call until a spinning caller sees that all are done."""
        began = time.perf_counter()
        for _ in range(times):
            enqueue()
        self._runtime.streamSynchronize(self.ptr)
        return (time.perf_counter() - began) / times

    def contiguous_copy(self, source: int, target: int, nbytes: int) -> Callable[[], object]:
        """Each call enqueues one, on the next stretch of two pools."""
        runtime, offsets = self._runtime, itertools.cycle(range(0, _IN_FLIGHT * nbytes, nbytes))

        def enqueue() -> None:
            at = next(offsets)
            runtime.memcpyAsync(target + at, source + at, nbytes, runtime.memcpyDefault, self.ptr)

        return enqueue

    def kernel(self, source: fsmkv.Cache, target: fsmkv.Cache, transfer: Transfer) -> Callable[[], object]:
        """The launch that an engine would make, with its plan already on the device."""
        layout, axes = target.layout, physical_order(target.layers[0])
        tokens, views = len(transfer.source) * layout.block_tokens, tuple(range(layout.layers))
        read, write = (
            kernel.Paged(
                _pool(cache),
                CopyPlan(
                    0,
                    views,
                    ids.astype(BLOCK_ID).tobytes(),
                    0,
                    len(layout.own_heads),
                    0,
                    tokens,
                    layout.block_tokens,
                    axes,
                ),
            )
            for cache, ids in ((source, transfer.source), (target, transfer.destination))
        )
        plan = kernel.pack([kernel.Move(read, write, 0, tokens * layout.token_bytes)])
        packed, runtime = np.frombuffer(plan.packed, np.uint8), self._runtime
        runtime.memcpyAsync(
            self._plan.address, packed.ctypes.data, len(packed), runtime.memcpyDefault, self.ptr
        )
        runtime.streamSynchronize(self.ptr)
        arguments = self._plan.address, plan.moves, plan.tiles
        return partial(compiled().kernel, grid(plan), BLOCK, arguments, stream=self)


def _pool(cache: fsmkv.Cache) -> DeviceLayers:
    if cache.device != "cpu":
        return layers_of(cache.layers)
    return DeviceLayers(
        None, cache.layers[0].shape, cache.layers[0].itemsize, native.HostLayers(cache.layers).rows()
    )


class _Source:
    """The process that holds the source of a pull. It offers each batch that it is sent."""

    def __init__(self, device: int) -> None:
        self._connection, theirs = Pipe()
        self._child = children.Child([*children.python(__name__), str(device)], connections=[theirs])
        self.address = ""

    def close(self) -> None:
        self._connection.close()
        children.stop([self._child])

    def load(self, workload: Workload, transport: str) -> None:
        self.address = self._ask((workload, transport))

    def offer(self, transfers: list[Transfer]) -> None:
        self._ask(transfers)

    def _ask(self, order: object) -> Any:
        try:
            self._connection.send(order)
            if not self._connection.poll(_ANSWER_SECONDS):
                raise TrialError(f"the source's process took over {_ANSWER_SECONDS:.0f} s to answer")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise TrialError("the source's process died") from None
        if isinstance(answer, fsmkv.Error):
            raise answer
        return answer


def _serve(connection: Connection, device: int) -> None:
    cuda.runtime().setDevice(device)
    held, offers = contextlib.ExitStack(), list[fsmkv.Operation]()
    while True:
        order = connection.recv()
        for offer in offers:
            offer.cancel()
            offer.wait()
        try:
            if isinstance(order, tuple):
                workload, transport = order
                held.close()
                engine = held.enter_context(fsmkv.Engine(transport=transport))
                cache = _new_cache(engine, workload.source, "device", device)
                held.callback(cache.close)
                _fill(cache)
            else:
                keep = workload.tp > 1  # Only one of the destination's ranks will come.
                offers = [engine.offer(each.key, cache, each.source.tolist(), keep=keep) for each in order]
            connection.send(engine.address)
        except fsmkv.Error as problem:
            connection.send(problem)


def _with_room(workload: Workload) -> Workload:
    """The same, with pools in which the transfers that are in flight together share no block."""
    return attrs.evolve(workload, pool_bytes=_IN_FLIGHT * workload.nbytes * workload.tp)


def _random_transfers(workload: Workload, number: int) -> list[Transfer]:
    random = np.random.default_rng(number)
    sides = (
        random.choice(side.pool_blocks, (_IN_FLIGHT, workload.blocks), replace=False)
        for side in (workload.source, workload)
    )
    return [
        Transfer(f"{workload.name}-{number}-{n}", *blocks)
        for n, blocks in enumerate(zip(*sides, strict=True))
    ]


def _new_cache(engine: fsmkv.Engine, workload: Workload, place: Place, device: int) -> fsmkv.Cache:
    if place == "pageable":
        return register(engine, workload)
    return allocate(engine, workload, f"cuda:{device}" if place == "device" else "cpu")


def _fill(source: fsmkv.Cache) -> None:
    for layer, view in enumerate(_words(source)):
        marks = _marks(layer, view.shape)
        view[...] = marks.get() if source.device == "cpu" else marks
    cuda.runtime().deviceSynchronize()


def _check_and_wipe(target: fsmkv.Cache, workload: Workload, transfers: list[Transfer]) -> None:
    """CuPy's own indexing judges what arrived."""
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


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(children.inherited()[0], int(sys.argv[1]))
