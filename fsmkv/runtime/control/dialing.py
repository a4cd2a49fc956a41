"""From an address to a TCP connection, without ever holding up the progress thread."""

import asyncio
import os
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.runtime.control import addresses
from fsmkv.transports import descriptors

MAX_LOOKUPS = 64
MAX_ENDPOINTS = 16
LOOKUP_SECONDS = HANDSHAKE_SECONDS - 1  # short of the dial's own deadline, so that the reason can name it
HEAD_START_SECONDS = 0.25  # as RFC 8305 advises

Endpoint = tuple[int, Any]  # a family, and a socket address in it

# A look-up cannot be stopped and may outlive its engine, so the limit on them is the process's.
_lookups: dict[str, Future[list[Endpoint]]] = {}
os.register_at_fork(after_in_child=_lookups.clear)


async def resolve(address: str) -> list[Endpoint]:
    """Nothing is cached, so a peer that comes back elsewhere under its old name is found."""
    host, port = addresses.split("address", address)
    if addresses.as_ip(host):
        found = _endpoints(host, socket.AI_NUMERICHOST)
    else:
        try:
            async with asyncio.timeout(LOOKUP_SECONDS):
                found = await asyncio.wrap_future(_look_up(host))
        except TimeoutError:
            raise OSError(f"no name server answered for {host} within {LOOKUP_SECONDS:g} s") from None
        except socket.gaierror as problem:
            raise OSError(f"the name {host} was not resolved ({problem.strerror})") from None
    return [(family, (ip, port, *scope)) for family, (ip, _, *scope) in found]


async def connect(endpoints: Sequence[Endpoint]) -> socket.socket:
    """The first connection to be made. Each endpoint has a head start on the next, unless it fails sooner.

    A name often has an address that leads nowhere and says nothing, such as IPv6 behind a firewall.
    """
    if len(endpoints) == 1:
        return await _connect_to(*endpoints[0])
    untried = list(endpoints)
    attempts: list[asyncio.Task[socket.socket]] = []
    try:
        while untried or not all(attempt.done() for attempt in attempts):
            if untried:
                attempts.append(asyncio.create_task(_connect_to(*untried.pop(0))))
            done, _ = await asyncio.wait(
                [attempt for attempt in attempts if not attempt.done()],
                timeout=HEAD_START_SECONDS if untried else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if winner := next((attempt for attempt in done if not attempt.exception()), None):
                attempts.remove(winner)
                return winner.result()
        return attempts[-1].result()  # raises
    finally:
        for attempt in attempts:
            if not attempt.cancel() and not attempt.exception():
                attempt.result().close()


async def _connect_to(family: int, endpoint: Any) -> socket.socket:
    with ExitStack() as on_failure:
        connection = on_failure.enter_context(descriptors.new_socket(family))
        await asyncio.get_running_loop().sock_connect(connection, endpoint)
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("nobody listens there")  # TCP can connect a port to itself
        on_failure.pop_all()
        return connection


def _look_up(host: str) -> Future[list[Endpoint]]:
    """Not on asyncio's executor, which stops with the main thread and holds up the interpreter's exit.

    Dials share the look-up that is under way, so a name that never resolves takes one thread.
    """
    with descriptors.no_fork:
        if host not in _lookups:
            if len(_lookups) >= MAX_LOOKUPS:
                raise OSError(f"{MAX_LOOKUPS} other names are waiting for a name server")
            found: Future[list[Endpoint]] = Future()
            found.set_running_or_notify_cancel()  # so that no dial can cancel it for the others
            threading.Thread(target=_answer, args=(host, found), name="fsmkv-resolve", daemon=True).start()
            _lookups[host] = found
        return _lookups[host]


def _answer(host: str, found: Future[list[Endpoint]]) -> None:
    try:
        try:
            endpoints = _endpoints(host)
        finally:
            with descriptors.no_fork:
                del _lookups[host]
    except Exception as problem:
        found.set_exception(problem)
    else:
        found.set_result(endpoints)


def _endpoints(host: str, flags: int = 0) -> list[Endpoint]:
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM, flags=flags)
    return [(family, endpoint) for family, _, _, _, endpoint in found[:MAX_ENDPOINTS]]
