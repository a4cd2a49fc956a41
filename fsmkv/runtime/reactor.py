"""The progress thread's event loop: asyncio, with a shorter way for peers' messages, ended jobs and calls."""

import asyncio
import selectors
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from fsmkv import native
from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.transports import descriptors

Clock = Callable[[], float]


class Reactor(selectors.EpollSelector):
    """The selector of `loop`. The descriptors that it `listen`s to, and the calls, bypass the loop.

    Other threads use only the `poller`, to post calls and wait for them. `on_calls` gets them here.
    """

    def __init__(
        self, clock: Clock, on_calls: Callable[[Any], object], on_fault: Callable[[BaseException], object]
    ) -> None:
        self.is_forked = False
        self._on_calls, self._on_fault = on_calls, on_fault
        self._listeners: dict[int, Callable[[], object]] = {}
        with descriptors.no_fork, ExitStack() as on_failure:
            super().__init__()
            on_failure.callback(super().close)
            self._loop_descriptor = self.fileno()
            self.poller = native.Poller()
            on_failure.callback(self.poller.close)
            self.poller.add(self._loop_descriptor)
            # A loop needs two descriptors. If refused them, it would print a traceback when dropped.
            for spare in socket.socketpair():
                spare.close()
            self.loop = _Loop(self, clock)
            self.loop.set_exception_handler(self._on_stray_exception)
            descriptors.on_fork(self, Reactor._close_in_child)
            on_failure.pop_all()

    def listen(self, descriptor: int, listener: Callable[[], object]) -> None:
        """Call `listener` while the descriptor is readable, and now and then besides."""
        self._listeners[descriptor] = listener
        self.poller.add(descriptor)

    def ignore(self, descriptor: int) -> None:
        if self._listeners.pop(descriptor, None):
            self.poller.remove(descriptor)

    def catch_up(self) -> None:
        """Hear all that is ready now."""
        for _ in range(len(self._listeners) // native.DESCRIPTORS_A_LOOK + 1):
            for descriptor in self.poller.look():
                if listener := self._listeners.get(descriptor):
                    listener()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = self.poller.wait(MAX_SECONDS if timeout is None else timeout)
        try:
            if calls := self.poller.take_calls():
                self._on_calls(calls)
            for descriptor in ready:
                if listener := self._listeners.get(descriptor):
                    listener()
        except BaseException as fault:
            self._on_fault(fault)
        return super().select(0) if self._loop_descriptor in ready else []

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        """A forked child shares the kernel's list with its parent, and must leave that alone."""
        return self.get_key(fileobj) if self.is_forked else super().unregister(fileobj)

    def close(self) -> None:
        self.poller.close()
        super().close()

    def _close_in_child(self) -> None:
        self.is_forked = True
        self.loop.close()

    def _on_stray_exception(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not self.is_forked:
            self._on_fault(context.get("exception") or RuntimeError(context["message"]))


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, reactor: Reactor, clock: Clock) -> None:
        self._reactor, self._read_clock = reactor, clock
        super().__init__(reactor)

    def time(self) -> float:
        return self._read_clock()

    def is_running(self) -> bool:
        """Its thread is not in a forked child, which may therefore close it."""
        return super().is_running() and not self._reactor.is_forked
