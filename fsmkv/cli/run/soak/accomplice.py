"""What a rank does for a run with faults: it cuts its own links, and owns up to what it holds."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator

import fsmkv
from fsmkv.cli.run.messages import CutLink, Holdings

_STDERR = 2  # It is the user's, and may be a socket.


def cut(engine: fsmkv.Engine, order: CutLink) -> None:
    """Break one connection under the engine's feet, or unlink one peer by force."""
    if order.by_unlinking:
        if peers := list(engine.stats()["transports"]):
            engine.unlink(peers[order.choice % len(peers)], force=True).wait()
        return
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):  # The peer may have closed it.
        if connections := [stack.enter_context(it) for it in _connections()]:
            connections[order.choice % len(connections)].shutdown(socket.SHUT_RDWR)


def let_go(engine: fsmkv.Engine, blocks: int, timeout: float) -> Holdings:
    """For when every request has ended. Without links, a rank's descriptors and segments can be counted."""
    stats = engine.stats()
    peers = list(stats["transports"])
    unlinked = engine.unlink(peers, timeout=timeout).wait() if peers else None
    stuck = unlinked.peers.values() if unlinked else ()
    busy_links = sum(status is fsmkv.Status.TIMEOUT for status in stuck)
    return Holdings(stats["open"], blocks, busy_links)


def _connections() -> Iterator[socket.socket]:
    """A copy of each that is surely the engine's."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if int(name) <= _STDERR or not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            copy = socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM)
            with contextlib.ExitStack() as unless_wanted:
                unless_wanted.enter_context(copy)
                if _leads_to_a_peer(copy):
                    unless_wanted.pop_all()
                    yield copy


def _leads_to_a_peer(connection: socket.socket) -> bool:
    """A rank's channels are Unix sockets too, but it or its parent made those."""
    option = functools.partial(connection.getsockopt, socket.SOL_SOCKET)
    if option(socket.SO_TYPE) != socket.SOCK_STREAM or option(socket.SO_ACCEPTCONN):
        return False
    maker = option(socket.SO_PEERCRED)
    return option(socket.SO_DOMAIN) == socket.AF_INET or maker not in (0, os.getpid(), os.getppid())
