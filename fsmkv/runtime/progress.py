"""The thread that serves peers and renews leases, so that the caller need not poll."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fsmkv.runtime.driver import Driver
from fsmkv.runtime.switchboard import Switchboard
from fsmkv.transports import descriptors


class _Loop(asyncio.SelectorEventLoop):
    def __del__(self) -> None:
        """Its thread closes it. One that found no descriptors to start with would print a traceback here."""


class ProgressThread:
    def __init__(self, make_driver: Callable[[Switchboard], Driver]) -> None:
        started: Future[Driver] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(make_driver, started), name="fsmkv", daemon=True
        )
        self._thread.start()
        self.driver = started.result()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        self.driver.halt()
        self._thread.join()

    def _run(self, make_driver: Callable[[Switchboard], Driver], started: Future[Driver]) -> None:
        try:
            board = Switchboard()
            loop = _Loop(board)
            for waker in vars(loop).values():
                if isinstance(waker, socket.socket):
                    descriptors.adopt(waker)
        except OSError as problem:
            started.set_exception(problem)
            return
        try:
            loop.run_until_complete(self._serve(lambda: make_driver(board), started))
        finally:
            loop.close()

    async def _serve(self, make_driver: Callable[[], Driver], started: Future[Driver]) -> None:
        try:
            driver = make_driver()
        except Exception as problem:
            started.set_exception(problem)
            return

        def on_stray_exception(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
            driver.abort(context.get("exception") or RuntimeError(context["message"]))

        asyncio.get_running_loop().set_exception_handler(on_stray_exception)
        started.set_result(driver)
        await driver.halted.wait()
        await driver.wind_up()
