"""The progress thread's event loop: asyncio, with a shorter way for the board's news and for posted calls."""

import asyncio
import selectors
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from fsmkv import native
from fsmkv.entities.limits import MAX_SECONDS
from fsmkv.transports import descriptors

Clock = Callable[[], float]


class Reactor(selectors.EpollSelector):
    """The selector of `loop`. Other threads use only the `poller`, to post calls that are then made here."""

    def __init__(
        self, clock: Clock, on_news: Callable[[], object], on_fault: Callable[[BaseException], object]
    ) -> None:
        self.is_forked = False
        self._on_news, self._on_fault = on_news, on_fault
        with descriptors.no_fork, ExitStack() as on_failure:
            super().__init__()
            on_failure.callback(super().close)
            self.poller = native.Poller(self.fileno())
            on_failure.callback(self.poller.close)
            # A loop needs two descriptors. If refused them, it would print a traceback when dropped.
            for spare in socket.socketpair():
                spare.close()
            self.loop = _Loop(self, clock)
            self.loop.set_exception_handler(self._on_stray_exception)
            descriptors.on_fork(self, Reactor._close_in_child)
            on_failure.pop_all()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        is_ready, has_news = self.poller.wait(MAX_SECONDS if timeout is None else timeout)
        self.make_calls(self.poller.take_calls())
        if has_news:
            self.make_calls([(self._on_news,)])
        return super().select(0) if is_ready else []

    def make_calls(self, calls: Iterable[tuple[Any, ...]]) -> None:
        for action, *arguments in calls:
            try:
                action(*arguments)
            except BaseException as fault:  # The calls behind it must still be made.
                self._on_fault(fault)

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
