"""The Unix socket on which two processes of one user pass descriptors, and how they come by it.

That it can be reached at all is the proof that the two share a host.
"""

import contextlib
import errno
import hmac
import io
import os
import secrets
import socket
import struct
from collections.abc import Sized
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from fsmkv import native
from fsmkv.native import linux
from fsmkv.transports import descriptors
from fsmkv.transports.base import Negotiation
from fsmkv.transports.stream import LANES

MAX_EXPOSURE_BYTES = 128 << 10
_NAME_PREFIX = b"\0fsmkv-"  # in the abstract namespace, so that there is no file to leave behind
_NAME_BYTES = _TOKEN_BYTES = 16
_BACKLOG = 8
_OVERFLOW_USER = 65534
_CREDENTIALS = struct.Struct("iII")
_YES, _NO, _WITH_CONTROL, _WITH_RINGS = b"y", b"n", b"c", b"r"


class Shared(NamedTuple):
    side: socket.socket
    pairs: list[socket.socket]  # this end of the lanes, and then perhaps of a new control connection
    rings: io.FileIO | None


async def call(meeting: Negotiation, owner: ExitStack) -> Shared | None:
    """Connect to the name that the peer gives, and hand it one end of each pair.

    A message costs less on a Unix socket than on TCP. But a link that was dialled through a relay is meant
    to depend on it, and keeps its control connection.
    """
    invitation = await meeting.hear()
    side = owner.enter_context(descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    reached = side.connect_ex(_NAME_PREFIX + invitation[:_NAME_BYTES].hex().encode()) == 0
    if not (reached and is_same_user(side)):
        await meeting.say(_NO)
        await meeting.hear()  # raises if the name has gone only because the peer has
        return None
    token, ports = invitation[_NAME_BYTES:][:_TOKEN_BYTES], invitation[_NAME_BYTES + _TOKEN_BYTES :]
    is_direct = bool(ports) and ports == meeting.ports
    with ExitStack() as given_away:
        ours, theirs = [], []
        for _ in range(LANES + is_direct):
            one, other = descriptors.socket_pair()
            ours.append(owner.enter_context(one))
            theirs.append(given_away.enter_context(other).fileno())
        send(side, token, theirs)
    if rings := _new_rings(owner):
        send(side, _WITH_RINGS, [rings.fileno()])
    await meeting.say(_YES + _WITH_CONTROL * is_direct + _WITH_RINGS * bool(rings))
    return Shared(side, ours, rings) if await meeting.hear() == _YES else None


async def answer(meeting: Negotiation, owner: ExitStack) -> Shared | None:
    name, token = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_TOKEN_BYTES)
    with descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_NAME_PREFIX + name.hex().encode())
        listener.listen(_BACKLOG)
        await meeting.say(name + token + meeting.ports)
        word = await meeting.hear()
        called = _accept_caller(listener, token, LANES + (_WITH_CONTROL in word)) if _YES in word else []
        sockets = [owner.enter_context(opened) for opened in called]
    rings = None
    if sockets and _WITH_RINGS in word:
        with descriptors.no_fork:
            files = [owner.enter_context(descriptors.as_file(n)) for n in receive(sockets[0], 1)[1]]
        _require_all(files, 1)
        rings = files[0]
    await meeting.say(_YES if sockets else _NO)
    return Shared(sockets[0], sockets[1:], rings) if sockets else None


def send(side: socket.socket, words: bytes, numbers: list[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(numbers)}i", *numbers))]
    side.sendmsg([words], rights if numbers else [], socket.MSG_NOSIGNAL)


def receive(side: socket.socket, most: int) -> tuple[bytes, list[int]]:
    """As `socket.recv_fds`, which drops its flags, and would let the descriptors survive an exec."""
    words, rights, _, _ = side.recvmsg(MAX_EXPOSURE_BYTES, socket.CMSG_LEN(4 * most), socket.MSG_CMSG_CLOEXEC)
    return words, [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]


def credentials(side: socket.socket) -> tuple[int, ...]:
    """The pid, uid and gid at the other end."""
    return _CREDENTIALS.unpack(side.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def _new_rings(owner: ExitStack) -> io.FileIO | None:
    """They take memory only once they are used. Without them, the lanes' sockets carry the bytes."""
    with contextlib.suppress(OSError), descriptors.no_fork:
        rings = owner.enter_context(descriptors.as_file(linux.memfd_create("fsmkv-rings")))
        os.ftruncate(rings.fileno(), 2 * LANES * native.RING_BYTES)
        return rings
    return None


def _accept_caller(listener: socket.socket, token: bytes, pairs: int) -> list[socket.socket]:
    """Any local process can see the name and connect, but only the peer was told the token."""
    for _ in range(_BACKLOG + 1):
        nothing_there = contextlib.suppress(BlockingIOError, ConnectionError)
        with nothing_there, ExitStack() as on_failure, descriptors.no_fork:
            side = on_failure.enter_context(descriptors.accept(listener))
            if not is_same_user(side):
                continue
            shown, numbers = receive(side, pairs)
            lanes = [on_failure.enter_context(descriptors.adopt(socket.socket(fileno=n))) for n in numbers]
            if hmac.compare_digest(shown, token):
                _require_all(lanes, pairs)
                on_failure.pop_all()
                return [side, *lanes]
    return []


def _require_all(received: Sized, sent: int) -> None:
    if len(received) < sent:  # the kernel drops those that it has no room for
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def is_same_user(side: socket.socket) -> bool:
    user = credentials(side)[1]
    return user == os.geteuid() and not _stands_for_others(user)


def _stands_for_others(user: int) -> bool:
    """In a user namespace, every user from outside it appears under one id."""
    if user != _OVERFLOW_USER:
        return False
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]
