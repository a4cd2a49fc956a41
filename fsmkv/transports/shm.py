"""Between processes of one user on one host, the receiver reads the source's memory itself.

It maps an allocated cache, read-only, reads a registered one with `process_vm_readv`, and has CUDA map a
device cache. Where it cannot, or that call would be slow, the source packs the bytes into a shared ring.
Segments have no name: their descriptors travel on a Unix socket. That it can be reached at all is the proof
that the two share a host.
"""

import contextlib
import errno
import hashlib
import io
import os
import secrets
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from fsmkv import native
from fsmkv.gpu.memory import ROW
from fsmkv.gpu.obstacles import Obstacle
from fsmkv.gpu.router import BoundPlan
from fsmkv.gpu.sharing import Export, Import
from fsmkv.layout.extent import Geometry
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.plan import CopyPlan
from fsmkv.native import linux
from fsmkv.native.plans import bind, native_plan
from fsmkv.transports import descriptors, loans, unix
from fsmkv.transports.base import (
    Connection,
    Negotiation,
    Transport,
    TransportContext,
    UnreachableError,
    copy_engine_of,
)
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.memory import Order, lay_out
from fsmkv.transports.tcp import LANES, StreamConnection

AT_ONCE_BYTES = 512 << 10  # copied in about the time that it takes to wake a thread
# `process_vm_readv` pins each piece's pages. With more pieces than this in its first MiB, a job is packed.
PIECES_WORTH_PACKING = 128

_SAMPLE_BYTES = 1 << 20
_MARK_BYTES = 16
_THROUGH_PINNED_MEMORY = ", through pinned memory"
_SOCKET_PREFIX = b"fsmkv-"
_YES, _NO, _WITH_CONTROL, _WITH_RINGS = b"y", b"n", b"c", b"r"


class _Shared(NamedTuple):
    """What the two ends set up."""

    exposures: socket.socket
    pairs: list[socket.socket]  # this end of the lanes, and then perhaps of a new control connection
    rings: io.FileIO | None


class ShmTransport(Transport):
    name = "shm"
    maps_caches = True

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self._loans: dict[int, loans.Loan] = {}  # of the device caches

    def add_cache(self, cache: int) -> None:
        if shareable := copy_engine_of(self.context).gpu.device_caches.get(cache):
            self._loans[cache] = loans.Loan(shareable)

    def remove_cache(self, cache: int) -> None:
        if loan := self._loans.pop(cache, None):
            loan.end()

    async def close(self) -> None:
        for cache in list(self._loans):
            self.remove_cache(cache)

    async def connect(self, negotiation: Negotiation) -> Connection:
        with ExitStack() as on_failure:
            shared = await (_share_as_dialer if negotiation.dialing else _share_as_listener)(
                negotiation, on_failure
            )
            if shared is None:
                raise UnreachableError(
                    "shm needs both on one host, in one network namespace and under one user"
                )
            connection = ShmConnection(copy_engine_of(self.context), negotiation, shared, self._loans)
            if shared.rings:
                shared.rings.close()  # the mapping stays
            if len(shared.pairs) > LANES:
                negotiation.move_control(shared.pairs[LANES])
            on_failure.pop_all()
            return connection


async def _share_as_dialer(negotiation: Negotiation, owner: ExitStack) -> _Shared | None:
    """Connect to the name that the peer gives, and hand it one end of each pair.

    A message costs less on a Unix socket than on TCP. But a link that was dialled through a relay is meant
    to depend on it, and keeps its control connection.
    """
    challenge = await negotiation.receive()
    exposures = owner.enter_context(unix.new_socket())
    if not unix.connect(exposures, _SOCKET_PREFIX, challenge):
        await negotiation.send(_NO)
        await negotiation.receive()  # raises if the name has gone only because the peer has
        return None
    ports = challenge[unix.CHALLENGE_BYTES :]
    is_direct = bool(ports) and ports == negotiation.ports
    with ExitStack() as given_away:
        ours, theirs = [], []
        for _ in range(LANES + is_direct):
            one, other = descriptors.socket_pair()
            ours.append(owner.enter_context(one))
            theirs.append(given_away.enter_context(other).fileno())
        unix.answer(exposures, challenge, theirs)
    if rings := _new_rings(owner):
        unix.send(exposures, _WITH_RINGS, [rings.fileno()])
    await negotiation.send(_YES + _WITH_CONTROL * is_direct + _WITH_RINGS * bool(rings))
    return _Shared(exposures, ours, rings) if await negotiation.receive() == _YES else None


async def _share_as_listener(negotiation: Negotiation, owner: ExitStack) -> _Shared | None:
    with closing(unix.Listener(_SOCKET_PREFIX)) as listener:
        await negotiation.send(listener.challenge + negotiation.ports)
        reply = await negotiation.receive()
        accepted = listener.accept(LANES + (_WITH_CONTROL in reply)) if _YES in reply else []
        sockets = [owner.enter_context(opened) for opened in accepted]
    rings = None
    if sockets and _WITH_RINGS in reply:
        files = _receive_files(sockets[0], owner)
        unix.require_all(files, 1)
        rings = files[0]
    await negotiation.send(_YES if sockets else _NO)
    return _Shared(sockets[0], sockets[1:], rings) if sockets else None


def _new_rings(owner: ExitStack) -> io.FileIO | None:
    """They take memory only once they are used. Without them, the lanes' sockets carry the bytes."""
    with contextlib.suppress(OSError), descriptors.no_fork:
        rings = owner.enter_context(descriptors.as_file(linux.memfd_create("fsmkv-rings")))
        os.ftruncate(rings.fileno(), 2 * LANES * native.RING_BYTES)
        return rings
    return None


def _receive_files(sender: socket.socket, owner: ExitStack, most: int = 1) -> list[io.FileIO]:
    """Takes the next message, and returns the files that came with it."""
    with descriptors.no_fork:
        return [owner.enter_context(descriptors.as_file(number)) for number in unix.receive(sender, most)[1]]


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """Random bytes by which to know the source's process. Some sandboxes report another's pid for a socket.

    Only their digest is sent, since a reader that was given its own pid might find its own copy of them.
    """

    address: int
    digest: bytes

    def is_in(self, pid: int) -> bool:
        return hashlib.sha256(native.read_process(pid, self.address, _MARK_BYTES)).digest() == self.digest


class Exposure(msgspec.Struct, frozen=True, array_like=True):
    """Where a cache lies: in the segment that comes with this, at these addresses, or on a GPU."""

    cache: int
    order: Order
    rows: bytes
    mark: Mark
    on_device: Export | None = None


class ShmConnection(StreamConnection):
    """What it cannot read in place, it has the peer send on the stream.

    A read of a device cache is *held* until the cache has been mapped, which no caller should wait for.
    """

    route = "shm"  # until this end has read

    def __init__(
        self, copy_engine: CopyEngine, negotiation: Negotiation, shared: _Shared, lent: dict[int, loans.Loan]
    ) -> None:
        self._exposures, self._loans = shared.exposures, lent
        self._pid = unix.credentials(shared.exposures)[0]
        self._marked = np.frombuffer(secrets.token_bytes(_MARK_BYTES), np.uint8)
        self._mark = Mark(self._marked.ctypes.data, hashlib.sha256(self._marked.data).digest())
        self._host_layers: dict[int, native.HostLayers] = {}  # of the peer's caches that can be read here
        self._mapped: set[int] = set()  # those of them that need no system call
        self._borrowed: dict[int, loans.Borrowed] = {}  # the peer's device caches
        self._held: dict[int, tuple[Sequence[CopyPlan], Sequence[CopyPlan]]] = {}  # by job
        self._holding = threading.RLock()
        rings = shared.rings.fileno() if shared.rings else -1
        super().__init__(copy_engine, negotiation, shared.pairs[:LANES], checksum=False, rings=rings)

    def expose(self, cache: int) -> None:
        engine = self._copy_engine
        memory, loan = engine.memory.caches[cache], self._loans.get(cache)
        rows = b"" if memory.segment or memory.device is not None else engine.memory.host_layers[cache].rows()

        def send(exported: Export | None, attached: list[int]) -> None:
            exposure = Exposure(cache, memory.order, rows, self._mark, exported)
            unix.send(self._exposures, msgspec.msgpack.encode(exposure), attached)

        with contextlib.suppress(OSError):  # the peer then asks for the bytes to be sent
            if not loan:
                send(None, [memory.segment.fileno()] if memory.segment else [])
            elif not loan.lend(send):
                super().expose(cache)

    def attach(self, cache: Geometry) -> None:
        with contextlib.suppress(OSError, ValueError, OverflowError), ExitStack() as cleanup:
            # Exposures come in the order of the caches' descriptions, but one may be missing.
            peeked = self._exposures.recv(unix.MAX_EXPOSURE_BYTES, socket.MSG_PEEK)
            exposure = msgspec.msgpack.decode(peeked, type=Exposure)
            if exposure.cache != cache.id:
                return
            attached = _receive_files(self._exposures, cleanup, loans.ATTACHMENTS)
            layers = len(cache.layout.own_layers)
            shape, itemsize = view_shape(cache.layout, cache.blocks), view_dtype(cache.layout).itemsize
            if exposure.on_device:
                exported, pieces, receipt = loans.receive(exposure.on_device, attached)
                imported = Import(exported, shape, itemsize, layers, pieces, receipt)
                self._borrowed[cache.id] = loans.Borrowed(self._copy_engine.gpu, imported, self._resume)
            elif attached:
                self._host_layers[cache.id] = _map(cache, exposure.order, attached[0])
                self._mapped.add(cache.id)
            elif len(exposure.rows) == layers * ROW.size and exposure.mark.is_in(self._pid):
                self._host_layers[cache.id] = native.remote_layers(self._pid, shape, itemsize, exposure.rows)

    def detach(self, cache: int) -> None:
        self._host_layers.pop(cache, None)
        self._mapped.discard(cache)
        self._borrowed.pop(cache, None)

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        if self._borrowed:
            with self._holding:
                if self._is_being_mapped(sources, targets):
                    self._held[job] = sources, targets
                    self._copy_engine.jobs.begin(job, partial(self._fail_held, job, errno.ECANCELED))
                    return False
        return self._start(job, sources, targets)

    def read_at_once(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        source, target = sources[0], targets[0]
        ours = self._copy_engine.memory.host_layers.get(target.cache)
        if len(sources) > 1 or source.cache not in self._mapped or ours is None:
            return False
        theirs, self.route = self._host_layers[source.cache], "shm: mapped"
        return native.copy_at_once([native_plan(theirs, source)], [native_plan(ours, target)], AT_ONCE_BYTES)

    def close(self) -> None:
        super().close()
        self._exposures.close()
        self._host_layers.clear()
        self._mapped.clear()
        self._borrowed.clear()
        for job in list(self._held):
            self._fail_held(job, errno.ECONNABORTED)

    def _start(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        engine, caches = self._copy_engine, {plan.cache for plan in sources}
        on_host = caches.difference(self._borrowed)
        has_gpu = on_host != caches or engine.needs_gpu(targets)
        # One job reads host memory in one way.
        is_remote = on_host <= self._host_layers.keys() and on_host.isdisjoint(self._mapped)
        if on_host <= self._mapped or (is_remote and not self._is_worth_packing(sources, targets)):
            self.route = "shm: mapped" if on_host <= self._mapped else "shm: process_vm_readv"
            if not has_gpu:
                engine.workers.copy(job, bind(self._host_layers, sources), engine.memory.bind(targets))
                return False
            if self._read_with_gpu(job, sources, targets):
                return False
        super().read(job, sources, targets)
        self.route = "shm: sent by the source" + _THROUGH_PINNED_MEMORY * has_gpu
        return True

    def _is_worth_packing(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        if sources[0].cache not in self._host_layers:
            return False
        sample = min(self._copy_engine.memory.nbytes(targets[0]), _SAMPLE_BYTES)
        return (
            native.list_pieces(bind(self._host_layers, sources[:1]), 0, sample, PIECES_WORTH_PACKING) is None
        )

    # Reads that touch a GPU.

    def _read_with_gpu(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """False, and nothing has started, if some device cache is out of its target's reach."""
        engine = self._copy_engine
        written, read, route = engine.bind_for_gpu(targets), [], self.route + _THROUGH_PINNED_MEMORY
        for source, target in zip(sources, written, strict=True):
            layers = None
            if borrowed := self._borrowed.get(source.cache):
                if target.cpu:
                    return False
                if isinstance(mapped := borrowed.on(target.device), Obstacle):
                    engine.gpu.warnings.give(mapped)
                    return False
                assert mapped
                layers = mapped
                is_near = layers.device == target.device and not layers.is_remote
                route = "cuda-ipc: on one GPU" if is_near else "cuda-ipc: between GPUs"
            read.append(BoundPlan(source, target.nbytes, self._host_layers.get(source.cache), layers))
        engine.gpu.copy(read, written, job)
        self.route = route
        return True

    def _is_being_mapped(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        caches = self._copy_engine.memory.caches
        for source, target in zip(sources, targets, strict=True):
            borrowed, device = self._borrowed.get(source.cache), caches[target.cache].device
            if borrowed and device is not None and borrowed.on(device) is None:
                return True
        return False

    def _resume(self) -> None:
        engine = self._copy_engine
        with self._holding:
            for job, plans in list(self._held.items()):
                if not self._is_being_mapped(*plans) and engine.jobs.hand_over(job):
                    del self._held[job]
                    if self._start(job, *plans):
                        engine.sends_needed.append(job)

    def _fail_held(self, job: int, failure: int) -> None:
        with self._holding:
            if self._held.pop(job, None):
                self._copy_engine.jobs.report(job, failure)


def _map(cache: Geometry, order: Order, segment: io.FileIO) -> native.HostLayers:
    size = cache.blocks * cache.layout.block_bytes
    if os.fstat(segment.fileno()).st_size < size:
        raise ValueError("the segment is smaller than its cache")
    mapping = native.Mapping(segment.fileno(), size, False)
    elements = np.frombuffer(mapping, view_dtype(cache.layout))  # type: ignore[call-overload]
    return native.HostLayers(lay_out(elements, cache.layout, cache.blocks, order))
