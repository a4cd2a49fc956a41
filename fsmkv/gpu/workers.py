"""What `native.Workers` is to host memory: it runs jobs on the devices, and reports each exactly once."""

import errno
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import cuda, moves
from fsmkv.gpu.device import Device, Lane
from fsmkv.jobs import Failure


class _Launch(NamedTuple):
    device: Device
    plan: moves.Plan
    moves: Sequence[moves.Move]  # which keep the memory alive


class Workers:
    """Thread-safe. `news` is an eventfd, which it makes readable when `finished` has something to say."""

    def __init__(self, news: int) -> None:
        self.devices: dict[int, Device] = {}
        self._bell = native.CudaEventWaiter(news)
        self._lock = threading.RLock()
        self._queues: dict[Device, OrderedDict[int, _Launch]] = {}
        self._running: dict[int, tuple[_Launch, Lane]] = {}
        self._failures: dict[int, Failure] = {}
        self._is_closed = False

    def open(self, number: int) -> None:
        """It may wait for the device. Calls must not overlap."""
        if self._is_closed:
            raise Error("the engine is closed")
        if number not in self.devices:
            cuda.require_device(number)
            try:
                device = Device(number)
            except Exception as problem:  # CuPy has several kinds for a compiler that is missing or fails
                raise Error(f"cuda:{number} cannot be used: {problem}") from problem
            with self._lock:
                self._queues[device], self.devices[number] = OrderedDict(), device

    def copy(self, device: int, listed: Sequence[moves.Move], job: int) -> None:
        """All in one launch."""
        launch = _Launch(self.devices[device], moves.pack(listed), listed)
        with self._lock:
            self._queues[launch.device][job] = launch
            self._launch_queued(launch.device)

    def stop(self, job: int) -> None:
        """A kernel cannot be stopped, so a job that has been launched is reported when it ends."""
        with self._lock:
            if any(queue.pop(job, None) for queue in self._queues.values()):
                self._fail(job, errno.ECANCELED)

    def finished(self) -> list[tuple[int, Failure]]:
        news: list[tuple[int, Failure]] = []
        for job, status in self._bell.rung():
            with self._lock:
                if job in self._failures:
                    news.append((job, self._failures.pop(job)))
                    continue
                launch, lane = self._running.pop(job)
                news.append((job, cuda.explain(status) if status else 0))
                launch.device.idle.append(lane)
                self._launch_queued(launch.device)
        return news

    def close(self) -> None:
        """No kernel touches any cache once this returns."""
        with self._lock:
            self._is_closed = True
            self._bell.close(True)
            while self.devices:
                self.devices.popitem()[1].close()
            self._queues.clear()
            self._running.clear()

    def _launch_queued(self, device: Device) -> None:
        queue = self._queues[device]
        while queue and device.idle:
            job, launch = queue.popitem(last=False)
            try:
                device.launch(device.idle[-1], launch.plan, self._bell, job)
            except cuda.CudaError as problem:
                self._fail(job, cuda.failure(problem))
            else:
                self._running[job] = launch, device.idle.pop()

    def _fail(self, job: int, failure: Failure) -> None:
        self._failures[job] = failure
        self._bell.ring(job)
