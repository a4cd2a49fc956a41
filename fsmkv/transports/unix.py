"""Unix sockets on which a peer proves that it is this user's, and passes descriptors.

A TCP connection cannot say who is behind it, as it may come from a relay. So one end listens on a random
name, and sends that and a token over TCP. The name is abstract: it leaves no file behind, and is reached from
every container that shares the listener's loopback and from nowhere else. The kernel names the user.
"""

import contextlib
import errno
import hmac
import os
import secrets
import socket
import struct
from collections.abc import Sequence, Sized
from contextlib import ExitStack
from pathlib import Path

from fsmkv.transports import descriptors

MAX_EXPOSURE_BYTES = 128 << 10  # the longest message

_NAME_BYTES = _TOKEN_BYTES = 16
CHALLENGE_BYTES = _NAME_BYTES + _TOKEN_BYTES
_BACKLOG = 8
_OVERFLOW_USER = 65534
_CREDENTIALS = struct.Struct("iII")


class Listener:
    """Send its `challenge` to the peer, and call `accept` once the peer says that it has answered."""

    def __init__(self, prefix: bytes) -> None:
        self.challenge = secrets.token_bytes(CHALLENGE_BYTES)
        with ExitStack() as on_failure:
            self._socket = on_failure.enter_context(new_socket())
            self._socket.bind(_address(prefix, self.challenge))
            self._socket.listen(_BACKLOG)
            on_failure.pop_all()

    def accept(self, passed: int = 0) -> list[socket.socket]:
        """The peer's connection, and then the sockets that it `passed`. Nothing, if it gave no proof.

        Any local process can see the name and connect, but only the peer was told the token.
        """
        for _ in range(_BACKLOG + 1):
            nothing_there = contextlib.suppress(BlockingIOError, ConnectionError)
            with nothing_there, ExitStack() as on_failure, descriptors.no_fork:
                caller = on_failure.enter_context(descriptors.accept(self._socket))
                if not _is_same_user(caller):
                    continue
                token, numbers = receive(caller, passed)
                sockets = [
                    on_failure.enter_context(descriptors.adopt(socket.socket(fileno=n))) for n in numbers
                ]
                if hmac.compare_digest(token, self.challenge[_NAME_BYTES:]):
                    require_all(sockets, passed)
                    on_failure.pop_all()
                    return [caller, *sockets]
        return []

    def close(self) -> None:
        self._socket.close()


def new_socket() -> socket.socket:
    return descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def connect(caller: socket.socket, prefix: bytes, challenge: bytes) -> bool:
    """Whether the listener was reached, and is this user's."""
    return caller.connect_ex(_address(prefix, challenge)) == 0 and _is_same_user(caller)


def answer(caller: socket.socket, challenge: bytes, numbers: Sequence[int] = ()) -> None:
    """Show the token, and pass these descriptors with it."""
    send(caller, challenge[_NAME_BYTES:CHALLENGE_BYTES], numbers)


def send(unix: socket.socket, message: bytes, numbers: Sequence[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(numbers)}i", *numbers))]
    unix.sendmsg([message], rights if numbers else [], socket.MSG_NOSIGNAL)


def receive(unix: socket.socket, most: int) -> tuple[bytes, list[int]]:
    """As `socket.recv_fds`, which drops its flags, and would let the descriptors survive an exec."""
    message, rights, _, _ = unix.recvmsg(
        MAX_EXPOSURE_BYTES, socket.CMSG_LEN(4 * most), socket.MSG_CMSG_CLOEXEC
    )
    return message, [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]


def require_all(received: Sized, passed: int) -> None:
    if len(received) < passed:  # the kernel drops the descriptors that it has no room for
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def credentials(unix: socket.socket) -> tuple[int, ...]:
    """The pid, uid and gid at the other end."""
    return _CREDENTIALS.unpack(unix.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def _address(prefix: bytes, challenge: bytes) -> bytes:
    return b"\0" + prefix + challenge[:_NAME_BYTES].hex().encode()


def _is_same_user(unix: socket.socket) -> bool:
    user = credentials(unix)[1]
    return user == os.geteuid() and not _stands_for_others(user)


def _stands_for_others(user: int) -> bool:
    """In a user namespace, every user from outside it appears under one id."""
    if user != _OVERFLOW_USER:
        return False
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]
