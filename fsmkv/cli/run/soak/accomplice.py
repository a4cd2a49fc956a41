"""What a rank does for a run with faults: it cuts its own links, and owns up to what it holds."""

import contextlib
import functools
import os
import socket

import fsmkv
from fsmkv.cli.run.messages import CutLink, Holdings


class Accomplice:
    """Make it before the engine has a link. The sockets that are open by then are not for cutting."""

    def __init__(self, engine: fsmkv.Engine) -> None:
        self._engine = engine
        self._spared = set(_sockets().values())

    def cut(self, order: CutLink) -> None:
        """Break one connection under the engine's feet, or unlink one peer by force."""
        if order.by_unlinking:
            if peers := list(self._engine.stats()["transports"]):
                self._engine.unlink(peers[order.choice % len(peers)], force=True).wait()
            return
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):  # The peer may have closed it.
            if connections := self._connections(stack):
                connections[order.choice % len(connections)].shutdown(socket.SHUT_RDWR)

    def let_go(self, blocks: int, timeout: float) -> Holdings:
        """For when every request has ended. With no links, descriptors and segments can be counted."""
        stats = self._engine.stats()
        peers = list(stats["transports"])
        unlinked = self._engine.unlink(peers, timeout=timeout).wait() if peers else None
        stuck = unlinked.peers.values() if unlinked else ()
        busy_links = sum(status is fsmkv.Status.TIMEOUT for status in stuck)
        return Holdings(stats["open"], blocks, busy_links)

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
