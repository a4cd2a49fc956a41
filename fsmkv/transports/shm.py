"""Between processes of one user on one host, the receiver reads the source's memory itself.

It maps an allocated cache, read-only, reads a registered one with `process_vm_readv`, and reads a device
cache by CUDA IPC. Where it cannot, the source sends the bytes over Unix sockets. Segments have no name: their
descriptors travel on a socket of their own, whose existence is also the proof that the two share a host.
"""

import contextlib
import errno
import hmac
import io
import os
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec
import numpy as np

from fsmkv import native
from fsmkv.gpu import ipc
from fsmkv.layout.extent import Geometry
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.plan import Walk
from fsmkv.transports import descriptors
from fsmkv.transports.base import Meeting, Path
from fsmkv.transports.devices.stretches import Stretch, reaches
from fsmkv.transports.host import Host
from fsmkv.transports.memory import Order, lay_out
from fsmkv.transports.routes import route
from fsmkv.transports.stream import LANES, StreamPath

MAX_EXPOSURE_BYTES = 128 << 10
AT_ONCE_BYTES = 512 << 10  # copied in about the time that it takes to wake a thread
_NAME_PREFIX = b"\0fsmkv-"  # in the abstract namespace, so that there is no file to leave behind
_NAME_BYTES = _TOKEN_BYTES = 16
_BACKLOG = 8
_ROW_BYTES = 48
_CREDENTIALS = struct.Struct("iII")
_YES, _DIRECT, _NO = b"y", b"d", b"n"


class Exposure(msgspec.Struct, frozen=True, array_like=True):
    """Where a cache lies: in the segment that comes with this, at these addresses, or on a GPU."""

    cache: int
    order: Order
    rows: bytes
    on_device: ipc.Export | None = None


class SharedPath(StreamPath):
    def __init__(self, host: Host, link: int, lanes: list[socket.socket], side: socket.socket) -> None:
        self._side = side
        self._pid = _credentials(side)[0]
        self._pools: dict[int, native.Pool] = {}
        self._mapped: set[int] = set()
        self._imports: dict[int, ipc.Import] = {}
        super().__init__(host, link, lanes)

    def expose(self, cache: int) -> None:
        memory = self._host.memories[cache]
        exported = self._host.devices.exports.get(cache)
        rows = b"" if memory.segment or exported else self._host.pools[cache].rows()
        exposure = Exposure(cache, memory.order, rows, exported)
        segments = [memory.segment.fileno()] if memory.segment else []
        with contextlib.suppress(OSError):  # the peer then asks for the bytes to be sent
            _send(self._side, msgspec.msgpack.encode(exposure), segments)

    def attach(self, cache: Geometry) -> None:
        with contextlib.suppress(OSError, ValueError, OverflowError), ExitStack() as cleanup:
            with descriptors.no_fork:
                # Exposures come in the order of the caches' descriptions, but one may be missing.
                peeked = self._side.recv(MAX_EXPOSURE_BYTES, socket.MSG_PEEK)
                exposure = msgspec.msgpack.decode(peeked, type=Exposure)
                if exposure.cache != cache.id:
                    return
                segments = [cleanup.enter_context(descriptors.as_file(n)) for n in _receive(self._side, 1)[1]]
            layers = len(cache.layout.own_layers)
            shape, itemsize = view_shape(cache.layout, cache.blocks), view_dtype(cache.layout).itemsize
            if segments:
                self._pools[cache.id] = _mapped_pool(cache, exposure.order, segments[0])
                self._mapped.add(cache.id)
            elif exposure.on_device:
                self._imports[cache.id] = ipc.Import(exposure.on_device, shape, itemsize, layers)
            elif len(exposure.rows) == layers * _ROW_BYTES:
                self._pools[cache.id] = native.remote_pool(self._pid, shape, itemsize, exposure.rows)

    def detach(self, cache: int) -> None:
        self._pools.pop(cache, None)
        self._mapped.discard(cache)
        self._imports.pop(cache, None)

    def read(self, job: int, sources: Sequence[Walk], targets: Sequence[Walk]) -> bool:
        caches = {walk.cache for walk in sources}
        on_host = caches - self._imports.keys()
        # One job reads host memory in one way.
        if on_host <= self._mapped or (on_host <= self._pools.keys() and on_host.isdisjoint(self._mapped)):
            if on_host == caches and not self._host.needs_gpu(targets):
                self._host.workers.copy(job, route(self._pools, sources), self._host.route(targets))
                return False
            if self._read_with_gpu(job, sources, targets):
                return False
        return super().read(job, sources, targets)

    def read_at_once(self, sources: Sequence[Walk], targets: Sequence[Walk]) -> bool:
        host = self._host
        if len(sources) > 1 or sources[0].cache not in self._mapped or targets[0].cache not in host.pools:
            return False
        if host.measure(targets[0]) > AT_ONCE_BYTES:
            return False
        native.copy_at_once(route(self._pools, sources), host.route(targets))
        return True

    def close(self) -> None:
        super().close()
        self._side.close()
        self._pools.clear()
        self._mapped.clear()
        self._imports.clear()

    def _read_with_gpu(self, job: int, sources: Sequence[Walk], targets: Sequence[Walk]) -> bool:
        """False, and nothing has started, if some device cache is out of its target's reach."""
        written, read = self._host.devices.stretches(targets), []
        for walk, target in zip(sources, written, strict=True):
            pool = None
            if imported := self._imports.get(walk.cache):
                device = self._host.memories[target.walk.cache].device
                if device is None or not reaches(device, pool := imported.pool_for(device)):
                    return False
            read.append(Stretch(walk, target.nbytes, self._pools.get(walk.cache), pool))
        self._host.devices.copy(read, written, job)
        return True


async def open_path(meeting: Meeting, host: Host) -> Path | None:
    with ExitStack() as on_failure:
        sockets = await (_call if meeting.dialing else _answer)(meeting, on_failure)
        if not sockets:
            return None
        side, *lanes = sockets
        path = SharedPath(host, meeting.link, lanes[:LANES], side)
        if len(lanes) > LANES:
            meeting.move_to(lanes[LANES])
        on_failure.pop_all()
        return path


async def _call(meeting: Meeting, owner: ExitStack) -> list[socket.socket]:
    """Connect to the name that the peer gives, and hand it one end of each lane.

    One more pair takes over the control connection, as TCP costs three times as much a message. But whoever
    dials through a relay means the link to depend on it.
    """
    invitation = await meeting.hear()
    side = owner.enter_context(descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    reached = side.connect_ex(_NAME_PREFIX + invitation[:_NAME_BYTES].hex().encode()) == 0
    if not (reached and _is_same_user(side)):
        await meeting.say(_NO)
        await meeting.hear()  # raises if the name has gone only because the peer has
        return []
    token, ports = invitation[_NAME_BYTES:][:_TOKEN_BYTES], invitation[_NAME_BYTES + _TOKEN_BYTES :]
    is_direct = bool(ports) and ports == meeting.ports
    with ExitStack() as given_away:
        pairs = [descriptors.socket_pair() for _ in range(LANES + is_direct)]
        ours = [owner.enter_context(pair[0]) for pair in pairs]
        _send(side, token, [given_away.enter_context(pair[1]).fileno() for pair in pairs])
    await meeting.say(_DIRECT if is_direct else _YES)
    return [side, *ours] if await meeting.hear() == _YES else []


async def _answer(meeting: Meeting, owner: ExitStack) -> list[socket.socket]:
    name, token = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(_TOKEN_BYTES)
    with descriptors.new_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_NAME_PREFIX + name.hex().encode())
        listener.listen(_BACKLOG)
        await meeting.say(name + token + meeting.ports)
        pairs = {_YES: LANES, _DIRECT: LANES + 1}.get(await meeting.hear())
        called = _accept_caller(listener, token, pairs) if pairs else []
        sockets = [owner.enter_context(opened) for opened in called]
    await meeting.say(_YES if sockets else _NO)
    return sockets


def _accept_caller(listener: socket.socket, token: bytes, pairs: int) -> list[socket.socket]:
    """Any local process can see the name and connect, but only the peer was told the token."""
    for _ in range(_BACKLOG + 1):
        nothing_there = contextlib.suppress(BlockingIOError, ConnectionError)
        with nothing_there, ExitStack() as on_failure, descriptors.no_fork:
            side = on_failure.enter_context(descriptors.accept(listener))
            if not _is_same_user(side):
                continue
            shown, numbers = _receive(side, pairs)
            lanes = [on_failure.enter_context(descriptors.adopt(socket.socket(fileno=n))) for n in numbers]
            if hmac.compare_digest(shown, token):
                if len(lanes) < pairs:  # the kernel drops those that it has no room for
                    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
                on_failure.pop_all()
                return [side, *lanes]
    return []


def _mapped_pool(cache: Geometry, order: Order, segment: io.FileIO) -> native.Pool:
    size = cache.blocks * cache.layout.block_bytes
    if os.fstat(segment.fileno()).st_size < size:
        raise ValueError("the segment is smaller than its cache")
    mapping = native.Mapping(segment.fileno(), size, False)
    elements = np.frombuffer(mapping, view_dtype(cache.layout))  # type: ignore[call-overload]
    return native.Pool(lay_out(elements, cache.layout, cache.blocks, order))


def _send(side: socket.socket, words: bytes, numbers: list[int]) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(numbers)}i", *numbers))]
    side.sendmsg([words], rights if numbers else [], socket.MSG_NOSIGNAL)


def _receive(side: socket.socket, most: int) -> tuple[bytes, list[int]]:
    """As `socket.recv_fds`, which drops its flags, and would let the descriptors survive an exec."""
    words, rights, _, _ = side.recvmsg(MAX_EXPOSURE_BYTES, socket.CMSG_LEN(4 * most), socket.MSG_CMSG_CLOEXEC)
    return words, [number for _, _, packed in rights for (number,) in struct.iter_unpack("i", packed)]


def _credentials(side: socket.socket) -> tuple[int, ...]:
    """The pid, uid and gid at the other end."""
    return _CREDENTIALS.unpack(side.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))


def _is_same_user(side: socket.socket) -> bool:
    return _credentials(side)[1] == os.geteuid()
