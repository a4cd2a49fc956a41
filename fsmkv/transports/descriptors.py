"""Closes descriptors that no caller will: those of a dropped object, and all in a forked child.

There they would hide the parent's death.
"""

import io
import os
import socket
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

Owner = TypeVar("Owner")

# Held while a descriptor is opened and noted, so that no fork comes between the two.
no_fork = threading.RLock()

_closers: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def on_fork(owner: Owner, close: Callable[[Owner], object]) -> Owner:
    """For as long as `owner` lives, have a forked child call `close(owner)`. It must take no lock."""
    with no_fork:
        _closers[owner] = close
    return owner


def if_dropped(owner: object, name: str, close: Callable[[], object]) -> "weakref.finalize[[], object]":
    """Unless the result is detached first, call `close` and warn once `owner` is garbage in this process.

    That may be on any thread, amid any work, so `close` must take no lock. It must not refer to `owner`.
    """
    process = os.getpid()

    def close_and_warn() -> None:
        if process == os.getpid():
            close()
            warnings.warn(f"unclosed {name}", ResourceWarning, stacklevel=3)

    finaliser = weakref.finalize(owner, close_and_warn)
    finaliser.atexit = False
    return finaliser


def adopt(opened: socket.socket) -> socket.socket:
    opened.setblocking(False)
    return on_fork(opened, socket.socket.close)


def new_socket(family: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
    with no_fork:
        return adopt(socket.socket(family, kind))


def accept(listener: socket.socket) -> socket.socket:
    with no_fork:
        return adopt(listener.accept()[0])


def socket_pair() -> tuple[socket.socket, socket.socket]:
    with no_fork:
        one, other = socket.socketpair()
        return adopt(one), adopt(other)


def as_file(descriptor: int) -> io.FileIO:
    return on_fork(io.FileIO(descriptor), io.FileIO.close)


def require_spare(count: int) -> None:
    """Raises `OSError` unless that many more could be opened."""
    with no_fork, ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.eventfd(0))


def _close_in_child() -> None:
    no_fork.release()
    for owner, close in list(_closers.items()):
        close(owner)
    _closers.clear()


os.register_at_fork(before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_close_in_child)
