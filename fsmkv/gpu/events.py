"""The events that `after=` takes, and the waiting for them."""

import contextlib
import sys
import threading
from collections import deque
from typing import Any, NamedTuple

import attrs

from fsmkv import native
from fsmkv.errors import Error
from fsmkv.gpu import cuda

MAX_WATCH_STREAMS = 32


class Event(NamedTuple):
    handle: int
    device: int | None  # CuPy's events do not say
    owner: object


def as_event(value: Any) -> Event:
    """Raises `Error` for anything but a CuPy or PyTorch event, and loads neither library to find out."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    any_accelerators: Any = getattr(torch, "Event", ())
    if cupy and isinstance(value, cupy.cuda.Event):
        event = Event(value.ptr, None, value)
    elif torch and isinstance(value, torch.cuda.Event):
        event = Event(value.cuda_event, value.device and value.device.index, value)
    elif isinstance(value, any_accelerators) and value.device.type == "cuda":
        event = Event(value.event_id, value.device.index, value)
    else:
        raise Error(f"after must be a CuPy or PyTorch event, not {type(value).__name__}")
    if not event.handle:
        raise Error("after is an event that has not been recorded")
    cuda.cupy()
    return event


class _Watch(NamedTuple):
    number: int
    copy: int  # an event that passes when the caller's does


@attrs.define(eq=False)
class _Queue:
    """Watches that pass in order. The bell waits for the first."""

    stream: int
    watches: deque[_Watch] = attrs.field(factory=deque)
    handle: int = 0  # of the caller's event in the last


class Watches:
    """Callers record an event again, so a stream waits for it as it is now, and records a copy. Thread-safe.

    Each pending event has a stream to itself. Past the limit they share, which delays one only if it would
    have passed before another that was given earlier.
    """

    def __init__(self, news: int) -> None:
        self._bell = native.Bell(news)
        self._lock = threading.RLock()
        self._device = 0
        self._queues: list[_Queue] = []
        self._spare_copies: list[int] = []
        self._awaited: dict[int, _Queue] = {}
        self._failures: dict[int, str] = {}
        self._wanted: set[int] = set()
        self._is_closed = False

    def open(self, device: int) -> None:
        """Best done early, as making a stream may wait for the device. It serves every device's events."""
        with self._lock:
            if not (self._queues or self._is_closed):
                with cuda.on(device):
                    self._queues = [_Queue(cuda.new_stream()) for _ in range(MAX_WATCH_STREAMS)]
                self._device = device

    def add(self, number: int, event: Event) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._wanted.add(number)
            try:
                if not self._queues:
                    self.open(cuda.runtime().getDevice() if event.device is None else event.device)
                with cuda.on(self._device):
                    self._capture(number, event.handle)
            except cuda.CudaError as problem:
                self._fail(number, problem)

    def abandon(self, number: int) -> None:
        self._wanted.discard(number)

    def finished(self) -> list[tuple[int, int | str]]:
        news: list[tuple[int, int | str]] = []
        for number, status in self._bell.rung():
            with self._lock:
                if queue := self._awaited.pop(number, None):
                    self._spare_copies.append(queue.watches.popleft().copy)
                    self._await_first(queue)
                failure = cuda.explain(status) if status else self._failures.pop(number, 0)
                if number in self._wanted:
                    self._wanted.discard(number)
                    news.append((number, failure))
        return news

    def close(self) -> None:
        """It waits for no event, so it must leave the copies on which threads are asleep."""
        with self._lock:
            self._is_closed = True
            self._bell.close(False)
            queues, self._queues = self._queues, []
            if not queues:
                return
            with contextlib.suppress(cuda.CudaError), cuda.on(self._device):
                for queue in queues:
                    self._spare_copies += [watch.copy for watch in list(queue.watches)[1:]]
                    cuda.runtime().streamDestroy(queue.stream)
                while self._spare_copies:
                    cuda.runtime().eventDestroy(self._spare_copies.pop())

    def _capture(self, number: int, handle: int) -> None:
        runtime = cuda.runtime()
        if runtime.eventQuery(handle) == 0:
            self._bell.ring(number)
            return
        queue = min(self._queues, key=lambda each: (each.handle != handle, len(each.watches)))
        copy = self._spare_copies.pop() if self._spare_copies else cuda.new_event()
        runtime.streamWaitEvent(queue.stream, handle)
        runtime.eventRecord(copy, queue.stream)
        queue.handle = handle
        queue.watches.append(_Watch(number, copy))
        if len(queue.watches) == 1:
            self._await_first(queue)

    def _await_first(self, queue: _Queue) -> None:
        while queue.watches:
            number, copy = queue.watches[0]
            try:
                cuda.ring_after(self._device, copy, self._bell, number)
            except cuda.CudaError as problem:
                self._fail(queue.watches.popleft().number, problem)
            else:
                self._awaited[number] = queue
                return
        queue.handle = 0

    def _fail(self, number: int, problem: Exception) -> None:
        self._failures[number] = cuda.failure(problem)
        self._bell.ring(number)
