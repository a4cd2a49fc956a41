"""The thread that serves peers and renews leases, so that the caller need not poll."""

import asyncio
import atexit
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fsmkv.entities import events
from fsmkv.entities.records import Core
from fsmkv.runtime.driver import Driver
from fsmkv.runtime.reactor import Reactor
from fsmkv.transports import descriptors

LAST_DIAL_SECONDS = 0.5
_PAUSE_SECONDS = 0.001


class _Loop(asyncio.SelectorEventLoop):
    def __del__(self) -> None:
        """Its thread closes it. One that found no descriptors to start with would print a traceback here."""


class ProgressThread:
    """Nothing that it holds leads back to the public objects, so it can be stopped when they are dropped."""

    def __init__(self, make_driver: Callable[[Reactor], Driver]) -> None:
        started: Future[Driver] = Future()
        self._make_driver = make_driver
        self._process = os.getpid()
        self._is_asked_to_stop = asyncio.Event()
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(started,), name="fsmkv", daemon=True)
        self._thread.start()
        self.driver = started.result()
        del self._make_driver

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def call_soon(self, action: Callable[[], object]) -> None:
        """A finaliser may ask, as this takes no lock."""
        if self._process == os.getpid():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(action)

    def stop_soon(self) -> None:
        """Have it cancel what is open, tell the peers and end."""
        self.call_soon(self._is_asked_to_stop.set)

    def stop(self) -> None:
        """The same, and wait for that. After an interrupt it waits only until the caches are left alone."""
        if self._process != os.getpid():
            return
        try:
            self.stop_soon()
            self._has_ended.wait()
        finally:
            self.driver.halt()
            self._thread.join()

    def _run(self, started: Future[Driver]) -> None:
        try:
            board = Reactor()
            self._loop = loop = _Loop(board)
            for waker in vars(loop).values():
                if isinstance(waker, socket.socket):
                    descriptors.adopt(waker)
        except OSError as problem:
            started.set_exception(problem)
            return
        try:
            loop.run_until_complete(self._serve(board, started))
        finally:
            self._has_ended.set()
            loop.close()
            atexit.unregister(self.stop)

    async def _serve(self, board: Reactor, started: Future[Driver]) -> None:
        try:
            driver = self._make_driver(board)
        except Exception as problem:
            started.set_exception(problem)
            return

        def on_stray_exception(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            driver.abort(context.get("exception") or RuntimeError(context["message"]))

        self._loop.set_exception_handler(on_stray_exception)
        atexit.register(self.stop)
        shutdown = asyncio.create_task(self._shut_down_when_asked(driver))
        await asyncio.sleep(0)  # so that a new engine has nothing left to do
        started.set_result(driver)
        await driver.halted.wait()
        shutdown.cancel()
        await driver.wind_up()

    async def _shut_down_when_asked(self, driver: Driver) -> None:
        await self._is_asked_to_stop.wait()
        # A decline made just before closing should still free the source's blocks.
        deadline = time.monotonic() + LAST_DIAL_SECONDS
        while driver.look(_has_unsent_messages) and time.monotonic() < deadline:
            await asyncio.sleep(_PAUSE_SECONDS)
        driver.submit(events.ShutdownCalled())
        while not driver.stopped.is_set():
            await asyncio.sleep(_PAUSE_SECONDS)
        driver.halt()


def _has_unsent_messages(core: Core) -> bool:
    return any(link.unsent and not link.dial_failure for link in core.links.values())
