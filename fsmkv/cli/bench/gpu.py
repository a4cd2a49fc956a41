"""`fsmkv bench --device cuda`: each route that a device cache takes, against CUDA's own contiguous copy."""

import contextlib
import statistics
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
from fsmkv.cli import children
from fsmkv.cli.bench.contenders import allocate, register, require_success
from fsmkv.cli.bench.runner import Absence, Machine, choose, describe_machine
from fsmkv.cli.bench.stopwatch import Stopwatch
from fsmkv.cli.bench.workloads import SCRAMBLE, A, B, D, Transfer, TrialError, Workload
from fsmkv.gpu import cuda
from fsmkv.gpu.memory import allocate_on_device, allocate_pinned

Place = Literal["device", "another device", "pinned", "pageable"]

WORKLOADS = {workload.name: workload for workload in (A, B, D)}
_DEFAULT_ROUNDS = 3
_IN_FLIGHT = 8
_REPEATS = 6  # Of each transfer that is in flight.
_ANSWER_SECONDS = 120.0

LEAST_RATIO_ON_A = 0.6
MOST_SECONDS_ADDED_ON_B = 150e-6
MOST_SLOWING_OF_A_STEP = 0.05


class Route(NamedTuple):
    name: str
    source: Place
    target: Place
    transport: str | None = None  # Without one, it is a local copy.

    @property
    def is_one_launch(self) -> bool:
        return self.transport != "tcp" and "pageable" not in (self.source, self.target)

    @property
    def baseline(self) -> tuple[Place, Place]:
        """The source and the target of the contiguous copy."""
        return "pinned" if self.transport == "tcp" else self.source, self.target


ROUTES = (
    Route("ipc", "device", "device", "shm"),
    Route("two-gpus", "another device", "device", "shm"),
    Route("copy", "device", "device"),
    Route("to-device", "pinned", "device"),
    Route("to-host", "device", "pinned"),
    Route("to-device-staged", "pageable", "device"),
    Route("to-host-staged", "device", "pageable"),
    Route("tcp", "device", "device", "tcp"),
)


class DeviceSpeed(Struct, frozen=True, kw_only=True):
    """One route's median time on a GPU, beside that of a contiguous copy of as many bytes, timed alike.

    For the timing "step", the times are those of a model's step, with one transfer and with none.
    """

    workload: str
    contender: str
    timing: str  # "kernel", "whole", "in flight" or "step".
    bytes: int
    bytes_per_second: float
    median_seconds: float
    baseline_seconds: float
    ratio: float


class DeviceGoal(Struct, frozen=True, kw_only=True):
    what: str
    contender: str
    figure: float
    goal: float
    unit: Literal["ratio", "seconds", "share"]  # A ratio is to be at least its goal, and the others at most.
    met: bool


class DeviceReport(Struct, frozen=True, kw_only=True):
    ok: bool
    machine: Machine
    gpu: str
    versions: dict[str, str]
    rounds: dict[str, int]  # By workload.
    speed: list[DeviceSpeed]
    failed: list[Absence]
    skipped: list[Absence] = []
    goals: list[DeviceGoal] = []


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
    failed, skipped = [], []
    stopwatch, rounds = Stopwatch(device), rounds or _DEFAULT_ROUNDS
    trials = [(name, route) for route in ROUTES if route.name in routes for name in names]
    with contextlib.closing(_Source()) as peer:
        for number, (name, route) in enumerate(trials, start=1):
            progress(f"[{number}/{len(trials)}] {name}: {route.name}")
            if route.source == "another device" and cuda.runtime().getDeviceCount() < 2:
                skipped.append(Absence(workload=name, contender=route.name, reason="CUDA sees only one GPU"))
                continue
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
        skipped=skipped,
        goals=list(judge(speeds)),
    )


def judge(speeds: Sequence[DeviceSpeed]) -> Iterator[DeviceGoal]:
    """A goal is left out unless all that it needs was measured. Within a GPU, a pull's kernel is a copy's."""
    found = {(each.contender, each.workload, each.timing): each for each in speeds}
    for route in "ipc", "two-gpus", "copy":
        goal = partial(DeviceGoal, contender=route)
        if whole := found.get((route, "A", "whole")):
            what, least = "all of A, against a contiguous copy", LEAST_RATIO_ON_A
            yield goal(what=what, figure=whole.ratio, goal=least, unit="ratio", met=whole.ratio >= least)
        whole, kernel = found.get((route, "B", "whole")), found.get(("copy", "B", "kernel"))
        if whole and kernel and route != "two-gpus":
            added, most = whole.median_seconds - kernel.median_seconds, MOST_SECONDS_ADDED_ON_B
            yield goal(
                what="added to the kernel on B", figure=added, goal=most, unit="seconds", met=added <= most
            )
        if step := found.get((route, "A", "step")):
            share, most = step.median_seconds / step.baseline_seconds - 1, MOST_SLOWING_OF_A_STEP
            yield goal(
                what="a model's step, slowed by A", figure=share, goal=most, unit="share", met=share < most
            )


class _Trial:
    """One route on one workload. Every round times fsmkv and the contiguous copy, one after the other."""

    def __init__(
        self, route: Route, workload: Workload, device: int, stopwatch: Stopwatch, peer: "_Source"
    ) -> None:
        self._route, self._workload, self._device = route, _with_room(workload), device
        self._stopwatch, self._peer = stopwatch, peer
        self._seconds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))

    def run(self, rounds: int) -> Iterator[DeviceSpeed]:
        route, workload = self._route, self._workload
        with fsmkv.Engine(transport=route.transport or "tcp") as self._engine:
            self._target = _new_cache(self._engine, workload, route.target, self._device)
            if route.transport:
                self._peer.load(workload, route.transport, self._device_of(route.source))
            else:
                self._source = _new_cache(self._engine, workload.source, route.source, self._device)
                _fill(self._source)
            ends = [
                (allocate_on_device if "device" in place else allocate_pinned)(
                    self._device_of(place), _IN_FLIGHT * workload.nbytes
                )
                for place in route.baseline
            ]
            self._contiguous = self._stopwatch.contiguous_copy(
                ends[0].address, ends[1].address, workload.nbytes, _IN_FLIGHT
            )
            self._time_whole(_random_transfers(workload, 0)[:1])
            self._seconds.clear()
            for number in range(1, rounds + 1):
                self._run_round(_random_transfers(workload, number))
        return (self._summarise(timing, *seconds) for timing, seconds in self._seconds.items())

    def _device_of(self, place: Place) -> int:
        if place != "another device":
            return self._device
        other = (self._device + 1) % int(cuda.runtime().getDeviceCount())
        cuda.can_read(self._device, other)  # Or else the contiguous copy would go through the host.
        return other

    def _run_round(self, transfers: list[Transfer]) -> None:
        timings: list[Callable[[list[Transfer]], None]] = [self._time_whole]
        if self._route.is_one_launch:
            timings.append(self._time_in_flight)
            if not self._route.transport:
                timings.insert(0, self._time_kernel)
            if self._workload.name == "A":
                timings.append(self._time_step)
        for timing in timings:
            timing(transfers)
            _check_and_wipe(self._target, self._workload, transfers)

    def _time_kernel(self, transfers: list[Transfer]) -> None:
        stopwatch, (ours, theirs) = self._stopwatch, self._seconds["kernel"]
        for transfer in transfers:
            ours.append(stopwatch.on_the_device(stopwatch.launch(self._source, self._target, transfer)))
            theirs.append(stopwatch.on_the_device(self._contiguous))

    def _time_whole(self, transfers: list[Transfer]) -> None:
        ours, theirs = self._seconds["whole"]
        self._offer(transfers)
        for transfer in transfers:
            began = time.perf_counter()
            self._complete(transfer)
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

    def _time_step(self, transfers: list[Transfer]) -> None:
        """Each transfer begins as soon as a step is under way."""
        stopwatch, (beside, alone) = self._stopwatch, self._seconds["step"]
        transfers = [attrs.evolve(each, key=f"{each.key}-step") for each in transfers]
        self._offer(transfers)
        for transfer in transfers:
            beside.append(stopwatch.on_the_device(stopwatch.step, partial(self._complete, transfer)))
            alone.append(stopwatch.on_the_device(stopwatch.step))

    def _complete(self, transfer: Transfer) -> None:
        require_success([self._start(transfer).wait()])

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


class _Source:
    """The process that holds the source of a pull. It offers each batch that it is sent."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._child = children.Child(children.python(__name__), connections=[theirs])
        self.address = ""

    def close(self) -> None:
        self._connection.close()
        children.stop([self._child])

    def load(self, workload: Workload, transport: str, device: int) -> None:
        self.address = self._ask((workload, transport, device))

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


def _serve(connection: Connection) -> None:
    held, offers = contextlib.ExitStack(), list[fsmkv.Operation]()
    while True:
        order = connection.recv()
        for offer in offers:
            offer.cancel()
            offer.wait()
        try:
            if isinstance(order, tuple):
                workload, transport, device = order
                held.close()
                cuda.runtime().setDevice(device)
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
        _serve(children.inherited()[0])
