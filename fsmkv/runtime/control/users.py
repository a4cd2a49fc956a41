"""Without a secret, the kernel vouches for a peer: both ends ask who is behind a Unix socket between them.

The TCP connection cannot say, as it may come from a relay. The socket's name is abstract, so it is reached
from every container that shares the listener's loopback, and from nowhere else.
"""

import contextlib
import hmac
import secrets
import socket

from fsmkv.entities.outcome import Status
from fsmkv.handlers.reasons import ONLY_ITS_OWN_USER
from fsmkv.runtime.control.handshake import Line, RefusedError
from fsmkv.transports import descriptors
from fsmkv.transports.side import is_same_user

_NAME_BYTES = _TOKEN_BYTES = 16
_BACKLOG = 8
_ADMITTED, _DENIED = b"y", b"n"


async def vouch_as_dialer(line: Line) -> bool:
    """Whether the listener is this user's."""
    challenge = await line.hear()
    with descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as side:
        is_ours = side.connect_ex(_address(challenge[:_NAME_BYTES])) == 0 and is_same_user(side)
        if is_ours:
            side.send(challenge[_NAME_BYTES:], socket.MSG_NOSIGNAL)
        await line.say(b"")
        if await line.hear() != _ADMITTED:
            raise RefusedError(Status.DENIED, ONLY_ITS_OWN_USER)
    return is_ours


async def vouch_as_listener(line: Line, *, trusts_all: bool) -> None:
    name, token = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_TOKEN_BYTES)
    with descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_address(name))
        listener.listen(_BACKLOG)
        await line.say(name + token)
        await line.hear()
        is_admitted = trusts_all or any(_shows(listener, token) for _ in range(_BACKLOG + 1))
    await line.say(_ADMITTED if is_admitted else _DENIED)
    if not is_admitted:
        raise RefusedError(Status.DENIED, ONLY_ITS_OWN_USER)


def _shows(listener: socket.socket, token: bytes) -> bool:
    """Any local process can see the name and connect, but only the dialer was told the token."""
    with contextlib.suppress(BlockingIOError, ConnectionError), descriptors.accept(listener) as side:
        return is_same_user(side) and hmac.compare_digest(side.recv(_TOKEN_BYTES), token)
    return False


def _address(name: bytes) -> bytes:
    return b"\0fsmkv-user-" + name.hex().encode()
