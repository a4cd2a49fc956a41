"""A rank's part in a run with faults: it harms itself as it is told, and says what it still holds."""

import contextlib
import functools
import os
import random
import signal
import socket
import threading
import time
from collections.abc import Callable

import fsmkv
from fsmkv.cli.run.messages import CutLink, CutManner, Leftovers

GARBAGE_BYTES = 256  # more than any header, so that even an idle connection shows it at once
SECONDS_BETWEEN_INTERRUPTS = 0.0002


class _Interrupt(BaseException):
    """As `KeyboardInterrupt` is."""


class Interrupts:
    """Exceptions from a signal's handler. They strike only in `poll`, as the scheduler cannot take them."""

    def __init__(self) -> None:
        self._until = 0.0
        self._is_exposed = False

    def begin(self, seconds: float) -> None:
        self._until = time.monotonic() + seconds
        signal.signal(signal.SIGALRM, self._handle)
        signal.setitimer(signal.ITIMER_REAL, SECONDS_BETWEEN_INTERRUPTS, SECONDS_BETWEEN_INTERRUPTS)

    def poll(self, poll: Callable[[], list[fsmkv.Outcome]]) -> list[fsmkv.Outcome]:
        """If that loses an outcome, its request never ends."""
        outcomes = []
        try:
            self._is_exposed = True
            outcomes = poll()
            self._is_exposed = False
        except _Interrupt:
            pass
        return outcomes

    def _handle(self, *_: object) -> None:
        if time.monotonic() > self._until:
            signal.setitimer(signal.ITIMER_REAL, 0)
        elif self._is_exposed:
            self._is_exposed = False
            raise _Interrupt


def keep_python_busy(seconds: float) -> None:
    def spin(until: float) -> None:
        while time.monotonic() < until:
            pass

    threading.Thread(target=spin, args=[time.monotonic() + seconds], daemon=True).start()


class FaultAgent:
    """Make it before the engine has a link. The sockets that are open by then are not for cutting."""

    def __init__(self, engine: fsmkv.Engine) -> None:
        self._engine = engine
        self._spared = set(_sockets().values())

    def cut(self, order: CutLink) -> None:
        """Only what crosses a network is checked, so another connection is shut down and not corrupted."""
        if order.manner is CutManner.UNLINK:
            if peers := list(self._engine.stats()["transports"]):
                self._engine.unlink(peers[order.choice % len(peers)], force=True).wait()
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):  # The peer may have closed it.
            if connections := self._connections(stack):
                chosen = connections[order.choice % len(connections)]
                is_local = chosen.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX
                if order.manner is CutManner.CORRUPT and not is_local:
                    chosen.send(random.Random(order.choice).randbytes(GARBAGE_BYTES), socket.MSG_DONTWAIT)
                else:
                    chosen.shutdown(socket.SHUT_RDWR)

    def unlink_all(self, blocks: int, timeout: float) -> Leftovers:
        """For when every request has ended. With no links, descriptors and segments can be counted."""
        stats = self._engine.stats()
        peers = list(stats["transports"])
        unlinked = self._engine.unlink(peers, timeout=timeout).wait() if peers else None
        stuck = unlinked.peers.values() if unlinked else ()
        busy_links = sum(status is fsmkv.Status.TIMEOUT for status in stuck)
        return Leftovers(stats["open"], blocks, busy_links)

    def _connections(self, owner: contextlib.ExitStack) -> list[socket.socket]:
        """A copy of each that carries a link's messages or bytes."""
        found = []
        for descriptor in [number for number, name in _sockets().items() if name not in self._spared]:
            with contextlib.suppress(OSError):
                copy = owner.enter_context(socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM))
                option = functools.partial(copy.getsockopt, socket.SOL_SOCKET)
                if option(socket.SO_TYPE) == socket.SOCK_STREAM and not option(socket.SO_ACCEPTCONN):
                    found.append(copy)
        return found


def _sockets() -> dict[int, str]:
    """This process's, by descriptor, each with a name that the kernel gives to no other."""
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (name := os.readlink(f"/proc/self/fd/{number}")).startswith("socket:"):
                found[int(number)] = name
    return found
