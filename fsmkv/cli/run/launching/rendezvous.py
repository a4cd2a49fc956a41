"""Channels to a router from processes that are not its children. They prove a secret, as engines do."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fsmkv.cli.run import display
from fsmkv.cli.run.channel import Channel, wait_for_any
from fsmkv.cli.run.plan import PlanError
from fsmkv.entities.limits import HANDSHAKE_SECONDS
from fsmkv.entities.outcome import Status
from fsmkv.errors import Error
from fsmkv.runtime import addresses, handshake, negotiation
from fsmkv.runtime.handshake import Line, RefusedError, prove_as_dialer, prove_as_listener

RENDEZVOUS_SECONDS = 60.0
REDIAL_SECONDS = 0.2
SILENCE_SECONDS = 30
"""A host that acknowledges nothing for this long has gone."""

_PURPOSE = b" for a router"  # so that an engine's port cannot be taken for a router's


class Reception:
    """A router's listening socket. Raises `PlanError`."""

    def __init__(self, address: str, secret: bytes) -> None:
        try:
            self._listener = negotiation.listen(address, has_chosen_a_secret=bool(secret), advertises=True)
        except Error as error:
            raise PlanError(str(error)) from None
        self._secret = secret
        bound = self._listener.getsockname()
        self.host, self.port = _host_of(bound), bound[1]

    def close(self) -> None:
        self._listener.close()

    def admit(self, seconds: float) -> Channel | None:
        """The next caller that knows the secret, if one comes within about that time."""
        deadline = time.monotonic() + seconds
        while wait_for_any([self._listener], max(0.0, deadline - time.monotonic())):
            try:
                return _proved(self._listener.accept()[0], _admit, self._secret)
            except RefusedError as refusal:
                display.show_note(f"A caller was turned away: {refusal}")
            except OSError:
                pass  # Port probes end this way.
            if time.monotonic() > deadline:
                break
        return None


def call(address: str, secret: bytes) -> Channel:
    """Try for a while, as the router may be the later to start. Raises `PlanError`."""
    endpoint = addresses.split("address", address)
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    while True:
        try:
            return _proved(socket.create_connection(endpoint, HANDSHAKE_SECONDS), _enter, secret)
        except (RefusedError, socket.gaierror, UnicodeError) as problem:
            raise PlanError(f"cannot join the run at {address}: {problem}") from None
        except OSError as problem:
            if time.monotonic() > deadline:
                cause = problem.strerror or "no answer"
                raise PlanError(
                    f"no run was found at {address} in {RENDEZVOUS_SECONDS:g} s: {cause}"
                ) from None
        time.sleep(REDIAL_SECONDS)


def near_host(channel: Channel) -> str:
    """This host's address, on the network that the other end is known to reach."""
    return _host_of(channel.socket.getsockname())


def far_host(channel: Channel) -> str:
    return _host_of(channel.socket.getpeername())


def _host_of(endpoint: Any) -> str:
    host, _ = socket.getnameinfo(endpoint, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return str(addresses.as_ip(host))


async def _admit(line: Line, secret: bytes) -> None:
    await prove_as_listener(line, secret + _PURPOSE)
    if not secret:
        await handshake.vouch_as_listener(line, trusts_all=False)


async def _enter(line: Line, secret: bytes) -> None:
    await prove_as_dialer(line, secret + _PURPOSE)
    if not (secret or await handshake.vouch_as_dialer(line)):
        raise RefusedError(Status.DENIED, "it is another user's, and there is no secret")


def _proved(
    connection: socket.socket, prove: Callable[[Line, bytes], Awaitable[None]], secret: bytes
) -> Channel:
    async def handshake() -> None:
        await asyncio.wait_for(prove(Line(connection), secret), HANDSHAKE_SECONDS)

    try:
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
            connection.setsockopt(socket.IPPROTO_TCP, option, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000)
        asyncio.run(handshake())
    except BaseException:
        connection.close()
        raise
    return Channel(connection)
