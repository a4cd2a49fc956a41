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
# CUDA blocks whoever makes the 57th on a hardware queue, and several streams may share one.
MAX_RECORDS_A_WATCH_STREAM = 8


class Event(NamedTuple):
    handle: int
    device: int | None  # CuPy's events do not say
    owner: object


def as_event(value: Any) -> Event:
    """Raises `Error` for anything but a CuPy or PyTorch event, and loads neither library to find out."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    generic_event: Any = getattr(torch, "Event", ())
    if cupy and isinstance(value, cupy.cuda.Event):
        event = Event(value.ptr, None, value)
    elif torch and isinstance(value, torch.cuda.Event):
        event = Event(value.cuda_event, value.device and value.device.index, value)
    elif isinstance(value, generic_event) and value.device.type == "cuda":
        event = Event(value.event_id, value.device.index, value)
    else:
        raise Error(f"after must be a CuPy or PyTorch event, not {type(value).__name__}")
    if not event.handle:
        raise Error("after is an event that has not been recorded")
    cuda.cupy()
    return event


class _Watch(NamedTuple):
    numbers: list[int]  # the waiter reports the first
    copy: int  # an event that passes when all their events have


@attrs.define(eq=False)
class _Queue:
    """Watches that pass in order. The waiter waits for the first."""

    stream: int
    watches: deque[_Watch] = attrs.field(factory=deque)
    unrecorded: list[int] = attrs.field(factory=list)  # the stream waits for these, but has no copy yet
    last: object = None  # the caller's latest event, and not its handle, which a new event may be given

    def __len__(self) -> int:
        return len(self.watches) + len(self.unrecorded)


class EventWatcher:
    """Callers record an event again, so a stream waits for it as it is now, and records a copy. Thread-safe.

    Each pending event has a stream to itself. Past the limit they share, and pass in the order given. Those
    that find their stream full share one copy, which is recorded as soon as there is room.
    """

    def __init__(self, news: int) -> None:
        self._waiter = native.CudaEventWaiter(news)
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
                    self._capture(number, event)
            except cuda.CudaError as problem:
                self._fail([number], problem)

    def stop(self, number: int) -> None:
        self._wanted.discard(number)

    def finished(self) -> list[tuple[int, int | str]]:
        news: list[tuple[int, int | str]] = []
        for first, status in self._waiter.finished():
            with self._lock:
                numbers, failure = [first], cuda.explain(status) if status else self._failures.pop(first, 0)
                if (queue := self._awaited.pop(first, None)) is not None:
                    numbers, copy = queue.watches.popleft()
                    self._spare_copies.append(copy)
                    self._advance(queue)
                news += [(number, failure) for number in numbers if number in self._wanted]
                self._wanted.difference_update(numbers)
        return news

    def close(self) -> None:
        """It waits for no event, so it must leave the copies on which threads are asleep."""
        with self._lock:
            self._is_closed = True
            self._waiter.close(False)
            queues, self._queues = self._queues, []
            if not queues:
                return
            with contextlib.suppress(cuda.CudaError), cuda.on(self._device):
                for queue in queues:
                    self._spare_copies += [watch.copy for watch in list(queue.watches)[1:]]
                    cuda.runtime().streamDestroy(queue.stream)
                while self._spare_copies:
                    cuda.runtime().eventDestroy(self._spare_copies.pop())

    def _capture(self, number: int, event: Event) -> None:
        if (status := cuda.runtime().eventQuery(event.handle)) == 0:
            self._waiter.post(number)
            return
        if status != cuda.NOT_READY:  # a wait for a captured event would draw the stream into the capture
            raise cuda.runtime().CUDARuntimeError(status)
        queue = min(self._queues, key=lambda each: (each.last is not event.owner, len(each)))
        cuda.runtime().streamWaitEvent(queue.stream, event.handle)
        queue.last = event.owner
        queue.unrecorded.append(number)
        self._advance(queue)

    def _advance(self, queue: _Queue) -> None:
        if queue.unrecorded and len(queue.watches) < MAX_RECORDS_A_WATCH_STREAM:
            self._record(queue)
        while queue.watches and (first := queue.watches[0]).numbers[0] not in self._awaited:
            try:
                self._waiter.post_after(first.numbers[0], *cuda.for_the_waiter(self._device), first.copy)
                self._awaited[first.numbers[0]] = queue
            except OSError as problem:
                self._fail(
                    queue.watches.popleft().numbers, cuda.CudaError(f"no thread to wait on: {problem}")
                )
        if not queue.watches:
            queue.last = None

    def _record(self, queue: _Queue) -> None:
        numbers, queue.unrecorded = queue.unrecorded, []
        try:
            with cuda.on(self._device):
                copy = self._spare_copies.pop() if self._spare_copies else cuda.new_event()
                cuda.runtime().eventRecord(copy, queue.stream)
            queue.watches.append(_Watch(numbers, copy))
        except cuda.CudaError as problem:
            self._fail(numbers, problem)

    def _fail(self, numbers: list[int], problem: Exception) -> None:
        for number in numbers:
            self._failures[number] = cuda.failure(problem)
            self._waiter.post(number)
