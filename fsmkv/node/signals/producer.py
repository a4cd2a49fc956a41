"""What prefill's end is like, for the words and the queue alike."""

import os
import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any, Self

from fsmkv.entities.checks import seconds
from fsmkv.errors import Error
from fsmkv.layout.layout import MAX_LAYERS
from fsmkv.layout.numbers import whole
from fsmkv.native import Outlet
from fsmkv.node.signals import streams

MAX_UNSENT_SIGNALS = 8192

_PAUSE_SECONDS = 0.0005


class Producer(ABC):
    """Its signals leave in the order of the calls, and no call waits for the GPU or the consumer.

    It is for one thread at a time.
    """

    def __init__(self, outlet: Outlet) -> None:
        self._outlet: Outlet | None = outlet
        self._held = ExitStack()  # given up once no signal can leave
        self._process = os.getpid()
        self._issued = 0

    def layer_done(self, layer: int, stream: Any = None) -> None:
        """Layers 0 to `layer` are written: now, or once `stream` has run all that is queued on it.

        From then on, what this step wrote in them is the sending engine's until the transfer's outcome.
        """
        self._issue(self._signal_for(whole("layer", layer, 0, MAX_LAYERS - 1)), stream)

    def close(self, timeout: float = 5.0) -> None:
        """Signals that have not left within `timeout` never will."""
        patience = seconds("timeout", timeout)
        if self._outlet is None or self._process != os.getpid():
            return
        try:
            self._wait_for(self._issued, patience)
        except Error:
            pass  # the queue is gone, and with it anyone to tell
        finally:
            self._outlet.close()
            self._outlet = None
            self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _signal_for(self, layer: int) -> bytes: ...

    def _issue(self, signal: bytes, stream: Any) -> None:
        if self._issued - self._delivered() >= MAX_UNSENT_SIGNALS:
            raise Error(
                f"{MAX_UNSENT_SIGNALS:,} signals wait for the stream or the consumer, which is the limit"
            )
        launch = streams.launch_on(stream)
        self._issued += 1
        streams.require_success(self._open_outlet().issue(signal, *launch))

    def _delivered(self) -> int:
        try:
            return self._open_outlet().delivered()
        except OSError as problem:
            raise Error(f"the queue takes no more signals, and may have been removed: {problem}") from None

    def _wait_for(self, count: int, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self._delivered() < count:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_PAUSE_SECONDS)
        return True

    def _open_outlet(self) -> Outlet:
        if self._process != os.getpid():
            raise Error("the producer belongs to the process that this one was forked from")
        if self._outlet is None:
            raise Error("the producer is closed")
        return self._outlet
