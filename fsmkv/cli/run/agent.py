"""A rank's part in a run with faults: it harms itself as it is told, and says what it still holds."""

import contextlib
import fcntl
import functools
import os
import random
import signal
import socket
import struct
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

import fsmkv
from fsmkv.cli.run.messages import CutLink, CutManner, Leftovers, Strike

SECONDS_BETWEEN_INTERRUPTS = 0.0002

GARBAGE_BYTES = 256  # more than any header, so that even an idle connection shows it at once
LONGEST_THROTTLE_SECONDS = 0.25
THROTTLED_BYTES_A_SECOND = 1_000_000
FULL_SEGMENT_BYTES = 60_000  # On loopback the kernel's are a little longer.
_SO_MAX_PACING_RATE = 47
_SIOCOUTQNSD = 0x894B

Result = TypeVar("Result")


class _Interrupt(BaseException):
    """As `KeyboardInterrupt` is."""


class Interrupts:
    """Exceptions from a signal's handler, inside the engine's calls. Each must happen wholly or not at all.

    A method takes the name of the engine's call, and a function that makes it.
    """

    def __init__(self, struck: Counter[Strike]) -> None:
        self._struck = struck
        self._until = 0.0
        self._exposed: str | None = None

    def last_for(self, seconds: float) -> None:
        self._until = max(self._until, time.monotonic() + seconds)
        signal.signal(signal.SIGALRM, self._handle)
        first = SECONDS_BETWEEN_INTERRUPTS * random.uniform(0.1, 1)
        signal.setitimer(signal.ITIMER_REAL, first, SECONDS_BETWEEN_INTERRUPTS)

    def poll(self, call: Callable[[], list[fsmkv.Outcome]]) -> list[fsmkv.Outcome]:
        """If that loses an outcome, its request never ends."""
        try:
            return self._expose("poll", call)
        except _Interrupt:
            return []

    def start(self, name: str, call: Callable[[], fsmkv.Operation]) -> fsmkv.Operation:
        """If half an operation is left behind, its key or its blocks make the second call raise."""
        try:
            return self._expose(name, call)
        except _Interrupt as interrupt:
            begun = _operation_behind(interrupt)
        return begun or call()

    def repeat(self, name: str, call: Callable[[], None]) -> None:
        """For a call that does no harm twice, though the last `ready` says that it has been made."""
        try:
            self._expose(name, call)
        except _Interrupt:
            try:
                call()
            except fsmkv.Error as error:
                if "after the last ready()" not in str(error):
                    raise

    def _expose(self, name: str, call: Callable[[], Result]) -> Result:
        try:
            self._exposed = name
            return call()
        finally:
            self._exposed = None

    def _handle(self, _: int, frame: FrameType | None) -> None:
        name, self._exposed = self._exposed, None
        if time.monotonic() > self._until:
            signal.setitimer(signal.ITIMER_REAL, 0)
        elif name and any(_is_the_engines(each, name) for each, _ in traceback.walk_stack(frame)):
            self._struck[Strike(f"interrupt_in_{name}")] += 1
            raise _Interrupt


def _is_the_engines(frame: FrameType, function: str) -> bool:
    return frame.f_code.co_name == function and frame.f_globals["__name__"].startswith("fsmkv.runtime.")


def _operation_behind(interrupt: _Interrupt) -> fsmkv.Operation | None:
    """The handle that the call would have returned, if it did begin. A scheduler cannot go on without it."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if _is_the_engines(frame, "_start"):
            maker, completion, unready = (frame.f_locals[name] for name in ("self", "completion", "unready"))
            operation = fsmkv.Operation(maker, maker._service, completion, unready)
            return operation if operation.state != "ENDED" or operation.outcome else None
    return None


def keep_python_busy(seconds: float) -> None:
    def spin(until: float) -> None:
        while time.monotonic() < until:
            pass

    threading.Thread(target=spin, args=[time.monotonic() + seconds], daemon=True).start()


class FaultAgent:
    """Make it before the engine has a link. The sockets that are open by then are not for cutting."""

    def __init__(self, engine: fsmkv.Engine) -> None:
        self.struck: Counter[Strike] = Counter()
        self._engine = engine
        self._spared = set(_sockets().values())

    def cut(self, order: CutLink) -> None:
        """Only what crosses a network is checked, so another connection is shut down and not corrupted."""
        if order.manner is CutManner.UNLINK:
            if peers := list(self._engine.stats()["transports"]):
                self._engine.unlink(peers[order.choice % len(peers)], force=True).wait()
                self.struck[Strike.UNLINK] += 1
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):  # The peer may have closed it.
            if connections := self._connections(stack):
                chosen = connections[order.choice % len(connections)]
                is_local = chosen.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_UNIX
                if order.manner is CutManner.CORRUPT and not is_local:
                    chosen.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 0)
                    chosen.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, THROTTLED_BYTES_A_SECOND)
                    garbage = random.Random(order.choice).randbytes(GARBAGE_BYTES)
                    threading.Thread(target=self._corrupt, args=[chosen.dup(), garbage], daemon=True).start()
                else:
                    self._shut_down(chosen)

    def unlink_all(self, blocks: int, timeout: float, also_struck: Counter[Strike]) -> Leftovers:
        """For when every request has ended. With no links, descriptors and segments can be counted."""
        stats = self._engine.stats()
        peers = list(stats["transports"])
        unlinked = self._engine.unlink(peers, timeout=timeout).wait() if peers else None
        stuck = unlinked.peers.values() if unlinked else ()
        busy_links = sum(status is fsmkv.Status.TIMEOUT for status in stuck)
        return Leftovers(stats["open"], blocks, busy_links, dict(self.struck + also_struck))

    def _shut_down(self, connection: socket.socket) -> None:
        connection.shutdown(socket.SHUT_RDWR)
        self.struck[Strike.SHUTDOWN] += 1

    def _corrupt(self, connection: socket.socket, garbage: bytes) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                self.struck[_slip_in(connection, garbage)] += 1
            except BlockingIOError:
                self._shut_down(connection)  # It must not live on, throttled.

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


def _slip_in(connection: socket.socket, garbage: bytes) -> Strike:
    """The engine writes a frame at once if it can, so to land inside one takes a socket that is full.

    One that throttling does not fill, such as one for messages, gets the bytes between two writes.
    """
    set_option = functools.partial(connection.setsockopt, socket.SOL_SOCKET)
    deadline = time.monotonic() + LONGEST_THROTTLE_SECONDS
    while (unsent := _unsent_bytes(connection)) < FULL_SEGMENT_BYTES and time.monotonic() < deadline:
        time.sleep(0.002)
    try:
        connection.send(garbage, socket.MSG_DONTWAIT)
        is_inside = False
    except BlockingIOError:
        # Room for the garbage, but too little to wake the engine. The kernel doubles the number.
        set_option(socket.SO_SNDBUF, max(unsent, FULL_SEGMENT_BYTES) * 5 // 8)
        connection.send(garbage, socket.MSG_DONTWAIT)
        is_inside = unsent >= FULL_SEGMENT_BYTES
    set_option(_SO_MAX_PACING_RATE, -1)  # The peer finds out at the frame's end.
    return Strike.STRAY_BYTES_IN_PAYLOAD if is_inside else Strike.STRAY_BYTES


def _unsent_bytes(connection: socket.socket) -> int:
    return int(struct.unpack("i", fcntl.ioctl(connection, _SIOCOUTQNSD, bytes(4)))[0])


def _sockets() -> dict[int, str]:
    """This process's, by descriptor, each with a name that the kernel gives to no other."""
    found = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if (name := os.readlink(f"/proc/self/fd/{number}")).startswith("socket:"):
                found[int(number)] = name
    return found
