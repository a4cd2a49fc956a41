"""The routes, and the three ways in which each is timed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs

import fsmkv
from fsmkv.cli.bench.drivers.engine import require_success
from fsmkv.cli.bench.gpu import contents
from fsmkv.cli.bench.gpu.contents import IN_FLIGHT, Place
from fsmkv.cli.bench.gpu.source import Source
from fsmkv.cli.bench.gpu.stopwatch import Stopwatch
from fsmkv.cli.bench.reporting.figures import DeviceSpeed
from fsmkv.cli.bench.workloads import Transfer, Workload
from fsmkv.gpu import buffers

LAPS = 6

_ON_A_DEVICE = {"A": 0.8, "B": 0.8, "D": 0.5}
_ACROSS_THE_BUS = dict.fromkeys("ABD", 0.9)


class Route(NamedTuple):
    name: str
    source: Place
    target: Place
    goals: dict[str, float]  # Floors, by workload.
    transport: str | None = None  # Without one, it is a local copy.

    @property
    def is_one_launch(self) -> bool:
        return self.transport != "tcp" and "pageable" not in (self.source, self.target)

    @property
    def baseline(self) -> tuple[bool, bool]:
        """Whether the source and the target of the contiguous copy are on the device."""
        return self.source == "device" and self.transport != "tcp", self.target == "device"


ROUTES = (
    Route("ipc", "device", "device", _ON_A_DEVICE, "shm"),
    Route("copy", "device", "device", _ON_A_DEVICE),
    Route("to-device", "pinned", "device", _ACROSS_THE_BUS),
    Route("to-host", "device", "pinned", _ACROSS_THE_BUS),
    Route("to-device-staged", "pageable", "device", {}),
    Route("to-host-staged", "device", "pageable", {}),
    Route("tcp", "device", "device", {}, "tcp"),
)


class Trial:
    """One route on one workload. Every turn times fsmkv and the contiguous copy, one after the other."""

    def __init__(
        self, route: Route, workload: Workload, device: int, stopwatch: Stopwatch, peer: Source
    ) -> None:
        self._route, self._workload, self._device = route, contents.with_room(workload), device
        self._stopwatch, self._peer = stopwatch, peer
        self._seconds: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))

    def run(self, rounds: int) -> Iterator[DeviceSpeed]:
        route, workload = self._route, self._workload
        with fsmkv.Engine(transport=route.transport or "tcp") as self._engine:
            self._target = contents.new_cache(self._engine, workload, route.target, self._device)
            if route.transport:
                self._peer.load(workload, route.transport)
            else:
                self._source = contents.new_cache(self._engine, workload.source, route.source, self._device)
                contents.fill(self._source)
            ends = [
                (buffers.on_device if there else buffers.pinned)(self._device, IN_FLIGHT * workload.nbytes)
                for there in route.baseline
            ]
            self._contiguous = self._stopwatch.contiguous_copy(
                ends[0].address, ends[1].address, workload.nbytes
            )
            self._time_whole(contents.deal(workload, 0)[:1])
            self._seconds.clear()
            for turn in range(1, rounds + 1):
                self._take_turn(contents.deal(workload, turn))
        return (self._summarise(timing, *seconds) for timing, seconds in self._seconds.items())

    def _take_turn(self, transfers: list[Transfer]) -> None:
        timings: list[Callable[[list[Transfer]], None]] = [self._time_whole]
        if self._route.is_one_launch:
            timings.append(self._time_in_flight)
            if not self._route.transport:
                timings.insert(0, self._time_kernel)
        for timing in timings:
            timing(transfers)
            contents.check_and_wipe(self._target, self._workload, transfers)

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
        repeats = [attrs.evolve(each, key=f"{each.key}-{lap}") for lap in range(LAPS) for each in transfers]
        self._offer(repeats)
        began = time.perf_counter()
        operations = [self._start(transfer) for transfer in repeats[:IN_FLIGHT]]
        for index, transfer in enumerate(repeats[IN_FLIGHT:]):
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
        goal = self._route.goals.get(self._workload.name)
        return DeviceSpeed(
            workload=self._workload.name,
            contender=self._route.name,
            timing=timing,
            bytes=self._workload.nbytes,
            bytes_per_second=self._workload.nbytes / seconds,
            median_seconds=seconds,
            baseline_seconds=baseline,
            ratio=baseline / seconds,
            goal=goal,
            met=None if goal is None else baseline / seconds >= goal,
        )
