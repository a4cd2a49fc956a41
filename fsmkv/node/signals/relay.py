"""The sender's end: a thread reads signals, the core decides, and operations are told."""

import itertools
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol, Self

from fsmkv.entities import signals
from fsmkv.entities.checks import seconds
from fsmkv.entities.outcome import Status
from fsmkv.entities.signals import RelayCore, RelayEvent, RelaySettings
from fsmkv.errors import Error, shown
from fsmkv.handlers.signals import overdue, step
from fsmkv.layout.layout import Layout
from fsmkv.native import threads
from fsmkv.node.recording import start_recording
from fsmkv.trace.node import RELAY_KIND
from fsmkv.trace.record import Recorder
from fsmkv.transports import descriptors

BUSY_POLL_SECONDS = 0.001
IDLE_POLL_SECONDS = 0.01
SWEEP_SECONDS = 0.1

log = logging.getLogger("fsmkv.signals")


class Followable(Protocol):
    """What a relay needs of an offer or a push."""

    @property
    def key(self) -> str: ...
    @property
    def outcome(self) -> object: ...
    @property
    def _layer_counts(self) -> Sequence[int]: ...
    def ready(self, *, layers: int, end: int | None = None, last: bool = False) -> None: ...
    def cancel(self) -> None: ...


class SignalReader(Protocol):
    """Turns one kind of signal into events."""

    name: str

    def read(self) -> Iterator[RelayEvent]:
        """What has changed."""

    def wait(self, timeout: float) -> None:
        """It may end early, if there is something to read. It is called without the relay's lock."""

    def close(self) -> None: ...


class _Followed(NamedTuple):
    transfer: Followable
    written: Future[None]
    relay: "Relay"  # which its thread thereby keeps alive


class Relay:
    """Thread-safe. A request whose signals cannot be trusted has its transfer cancelled."""

    def __init__(
        self,
        open_reader: Callable[[], SignalReader],
        layout: Layout,
        timeout: float,
        record: Any,
        record_limit: int,
    ) -> None:
        if not isinstance(layout, Layout):
            raise Error(f"layout must be a Layout, not {type(layout).__name__}")
        timeout = seconds("timeout", timeout, BUSY_POLL_SECONDS)
        self._core = RelayCore(
            RelaySettings(len(layout.own_layers), layout.block_tokens * layout.cp, timeout)
        )
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._followed: dict[int, _Followed] = {}
        self._finished: deque[tuple[Future[None], str | None]] = deque()  # with why it failed
        self._stop_cause: str | None = None
        self._sweep_at = 0.0
        self._reader = open_reader()
        with ExitStack() as on_failure:
            on_failure.callback(self._reader.close)
            self._recorder = start_recording(RELAY_KIND, self._core, self._reader.name, record, record_limit)
            if self._recorder:
                on_failure.callback(self._recorder.close, "the relay did not start")
            parts = weakref.ref(self), self._followed, self._reader, self._recorder
            self._thread = threading.Thread(target=self._run, args=parts, name="fsmkv-relay", daemon=True)
            try:
                threads.start(self._thread)
            except RuntimeError as problem:
                raise Error(f"the relay cannot start: {problem}") from None
            on_failure.pop_all()
        # Its thread sees for itself that it has gone.
        self._if_dropped = descriptors.if_dropped(self, f"relay of {self._reader.name}", lambda: None)

    def close(self) -> None:
        """Cancel the transfers that are still followed. What was shared stays, for the next relay.

        Their blocks are still the engine's until their outcomes.
        """
        if self._pid == os.getpid():
            self._if_dropped.detach()
            self._stop("the relay was closed")
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, transfer: Followable, call: Callable[[int], RelayEvent]) -> Future[None]:
        _require_fit(transfer, self._core.settings.layers)
        written: Future[None] = Future()
        written.set_running_or_notify_cancel()  # it is the transfer that can be cancelled

        def begin() -> None:
            number = next(self._numbers)
            self._followed[number] = _Followed(transfer, written, self)
            try:
                self._step(call(number))
            except Error:
                del self._followed[number]
                raise

        self._when_up_to_date(begin)
        return written

    def _when_up_to_date(self, act: Callable[[], None]) -> None:
        if self._pid != os.getpid():
            raise Error("the relay belongs to the process that this one was forked from")
        try:
            with self._lock:
                self._read()
                if self._stop_cause:
                    raise Error(self._stop_cause)
                act()
        finally:
            self._resolve_futures()

    @staticmethod
    def _run(
        find: Callable[[], "Relay | None"], _followed: object, reader: SignalReader, recorder: Recorder | None
    ) -> None:
        """Only what is followed leads from here to the relay, so this ends if an idle one is dropped."""
        fault = None
        try:
            while (relay := find()) and not relay._stop_cause:
                pause = relay._poll()
                del relay
                reader.wait(pause)
        except Exception as problem:
            log.critical("The relay of %r has stopped on a bug.", reader.name, exc_info=True)
            fault = f"the relay stopped on {problem!r}"
            if relay := find():
                relay._stop(fault)
        finally:
            reader.close()
            if recorder:
                recorder.close(fault)

    def _poll(self) -> float:
        """Returns how long to wait for the next."""
        with self._lock:
            has_events = self._read()
            if (now := time.monotonic()) >= self._sweep_at:
                self._sweep(now)
                self._sweep_at = now + SWEEP_SECONDS
        self._resolve_futures()
        is_busy = self._followed or now < self._core.heard_at + SWEEP_SECONDS
        return 0 if has_events else BUSY_POLL_SECONDS if is_busy else IDLE_POLL_SECONDS

    def _read(self) -> bool:
        has_events = False
        try:
            for event in () if self._stop_cause else self._reader.read():
                has_events = True
                self._step(event)
        except Error as problem:
            self._stop(str(problem))
        return has_events

    def _sweep(self, now: float) -> None:
        for number in [number for number, each in self._followed.items() if each.transfer.outcome]:
            self._step(signals.Dropped(number, "its transfer had ended"))
        if overdue(self._core, now):
            self._step(signals.RelayTick())

    def _stop(self, cause: str) -> None:
        with self._lock:
            self._stop_cause = self._stop_cause or cause
            for number in list(self._followed):
                self._step(signals.Dropped(number, cause))
        self._resolve_futures()

    def _step(self, event: RelayEvent) -> None:
        ctx = step(self._core, time.monotonic(), event)
        if self._recorder:
            self._recorder.record(event, ctx)
        refusals = []
        for effect in ctx.effects:
            match effect:
                case signals.Declare(number, layers, end, last) if number in self._followed:
                    transfer = self._followed[number].transfer
                    try:
                        transfer.ready(layers=layers, end=end, last=last)
                    except Error as refusal:
                        failure = f"The transfer {transfer.key!r} refused a signal: {refusal}."
                        self._finish(number, None if _is_wholly_declared(transfer) else failure)
                        refusals.append(signals.Dropped(number, str(refusal)))
                case signals.Finish(number, status, reason) if number in self._followed:
                    self._finish(number, None if status is Status.OK else reason)
        for dropped in refusals:
            self._step(dropped)

    def _finish(self, number: int, failure: str | None) -> None:
        transfer, written, _ = self._followed.pop(number)
        if failure and not transfer.outcome:
            log.warning("%s", failure)  # its outcome will only say that it was cancelled
            transfer.cancel()
        self._finished.append((written, failure))

    def _resolve_futures(self) -> None:
        """Apart from `_step`, as a future's callbacks may call the relay."""
        while True:
            try:
                written, failure = self._finished.popleft()
            except IndexError:
                return
            if failure:
                written.set_exception(Error(failure))
            else:
                written.set_result(None)


def _require_fit(transfer: Followable, layers: int) -> None:
    if not hasattr(transfer, "_layer_counts"):
        raise Error(f"operation must be an offer or a push, not {shown(transfer)}")
    for count in transfer._layer_counts:
        if count != layers:  # a signal would then stand for some other layer, which may be unwritten
            raise Error(f"operation has a cache of {count} layers, but the relay's layout has {layers}")
    transfer.ready(layers=0)  # raises now if it was not made with ready=False


def _is_wholly_declared(transfer: Followable) -> bool:
    """Its caller may learn that prefill is over, and make the last `ready()`, before the signal is read."""
    try:
        transfer.ready(layers=0)
    except Error:
        return True
    return False
