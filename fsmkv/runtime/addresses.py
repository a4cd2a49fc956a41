"""From an address to a TCP connection, without ever holding up the progress thread.

An address is `"host:port"`, with an IPv6 host in brackets.
"""

import asyncio
import functools
import ipaddress
import os
import re
import socket
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from fsmkv.entities.limits import HANDSHAKE_SECONDS, MAX_ADDRESS_CHARACTERS
from fsmkv.errors import Error, shown
from fsmkv.native import threads
from fsmkv.transports import descriptors

_ADDRESS = re.compile(r"(?:\[([0-9A-Za-z:.%_-]+)\]|([0-9A-Za-z._-]+)):([0-9]{1,5})")
_MAX_PORT = 65535

MAX_LOOKUPS = 64
MAX_ENDPOINTS = 16
LOOKUP_SECONDS = HANDSHAKE_SECONDS - 1  # short of the dial's own deadline, so that the reason can name it
HEAD_START_SECONDS = 0.25  # as RFC 8305 advises

Endpoint = tuple[int, Any]  # a family, and a socket address in it

# A look-up cannot be stopped and may outlive its engine, so the limit on them is the process's.
_lookups: dict[str, Future[list[Endpoint]]] = {}
os.register_at_fork(after_in_child=_lookups.clear)


def is_short_text(address: Any) -> bool:
    return isinstance(address, str) and len(address) <= MAX_ADDRESS_CHARACTERS


def split(name: str, address: Any, *, any_port: bool = False) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if is_short_text(address) else None
    if match is None:
        raise Error(f'{name} must be an address of the form "host:port", not {shown(address)}')
    port = int(match[3])
    if port > _MAX_PORT or (port == 0 and not any_port):
        raise Error(f"{name} has port {port}, which must be from 1 to {_MAX_PORT}")
    return match[1] or match[2], port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def numeric(endpoint: Any) -> str:
    """One spelling for each socket address."""
    host, port, *_ = endpoint
    return join(str(as_ip(host)), port)


@functools.lru_cache(maxsize=1024)
def as_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def is_loopback(host: str) -> bool:
    ip = as_ip(host)
    return ip.is_loopback if ip else host == "localhost"


def is_wildcard(host: str) -> bool:
    ip = as_ip(host)
    return ip is not None and ip.is_unspecified


async def resolve(address: str) -> list[Endpoint]:
    """Nothing is cached, so a peer that comes back elsewhere under its old name is found."""
    host, port = split("address", address)
    if as_ip(host):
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


async def spell_out(listed: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The numeric addresses for which each stands. A name that stands for none is left out."""
    found, waiting = {}, iter(listed)

    async def take_turns() -> None:
        for address in waiting:
            with suppress(OSError, UnicodeError, Error):
                found[address] = tuple(numeric(endpoint) for _, endpoint in await resolve(address))

    await asyncio.gather(*(take_turns() for _ in range(MAX_LOOKUPS // 4)))
    return found


async def connect(endpoints: Sequence[Endpoint]) -> socket.socket:
    """The first connection to be made. Each attempt has a head start on the next, unless it fails sooner.

    A name often has an address that leads nowhere and says nothing, such as IPv6 behind a firewall. Those
    that say nothing are tried afresh in turn, since the kernel's own retries would be seconds late in seeing
    that a partition has healed. The first attempt at each stays, for a peer that is merely far away.
    """
    in_turn = deque(endpoints)
    attempts: dict[asyncio.Task[socket.socket], Endpoint] = {}
    try:
        while True:
            for repeat in [task for task, to in attempts.items() if to == in_turn[0]][1:]:
                del attempts[repeat]
                _abandon(repeat)
            attempts[asyncio.create_task(_connect_to(*in_turn[0]))] = in_turn[0]
            in_turn.rotate(-1)
            done, _ = await asyncio.wait(
                attempts, timeout=HEAD_START_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            for attempt in sorted(done, key=lambda attempt: bool(attempt.exception())):
                endpoint = attempts.pop(attempt)
                in_turn = deque(each for each in in_turn if each != endpoint)
                if not (attempt.exception() and in_turn):
                    return attempt.result()  # or the last failure
    finally:
        for attempt in attempts:
            _abandon(attempt)


def _abandon(attempt: asyncio.Task[socket.socket]) -> None:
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
            threads.start(
                threading.Thread(target=_answer, args=(host, found), name="fsmkv-resolve", daemon=True)
            )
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
