"""Reads the per-query queue, and notes who sent each message and when at the earliest."""

import time
from collections.abc import Iterator
from typing import Any

import sysv_ipc

from fsmkv.entities.signals import Event, MessageRead, ProducerLost
from fsmkv.errors import Error
from fsmkv.node.signals import messages
from fsmkv.node.signals.liveness import Process
from fsmkv.node.signals.relay import log


class QueueSource:
    """The kernel names a queue's last sender, so any producer's death is seen once it has sent something."""

    def __init__(self, name: str, queue: Any) -> None:
        self.name = name
        self._queue = queue
        self._counted_at = 0.0  # whatever is still in the queue was sent after this
        self._sender: int = queue.last_send_pid
        self._producer = Process(self._sender) if self._sender else None
        if self._producer and self._producer.has_ended():
            self._producer = None
        self._has_warned = False

    def read(self) -> Iterator[Event]:
        has_ended = self._producer is not None and self._producer.has_ended()
        sent_after, self._counted_at = self._counted_at, time.monotonic()
        try:
            received = list(self._receive(self._queue.current_messages))
            sender = self._queue.last_send_pid
        except (OSError, sysv_ipc.Error) as problem:
            raise Error(
                f"the queue {self.name} cannot be read, and may have been removed: {problem}"
            ) from None
        if sender != self._sender:
            if self._producer:
                received = []  # each may be either's
                yield ProducerLost("the producer was replaced")
            self._sender, has_ended = sender, False
            self._producer = Process(sender) if sender else None  # 0 is one in another PID namespace
        for message, kind in received:
            if signal := messages.decode(message, kind):
                if signal[1]:
                    stamp = messages.stamp_of(message)  # one from the future is another clock's
                    is_later = sent_after < stamp <= time.monotonic()
                    yield MessageRead(*signal, stamp if is_later else sent_after)
            elif not self._has_warned:
                self._has_warned = True
                log.warning("The queue %s holds messages that are not layer signals.", self.name)
        if has_ended:
            self._producer = None
            yield ProducerLost("the producer has ended")

    def wait(self, timeout: float) -> None:
        time.sleep(timeout)

    def close(self) -> None:
        self._producer = None

    def _receive(self, count: int) -> Iterator[tuple[bytes, int]]:
        for _ in range(count):
            try:
                yield self._queue.receive(block=False)
            except sysv_ipc.BusyError:
                return  # another consumer took it
