"""Between processes of one user on one host, the receiver reads the source's memory itself.

It maps an allocated cache, read-only, reads a registered one with `process_vm_readv`, and reads a device
cache by CUDA IPC. Where it cannot, or that call would be slow, the source packs the bytes into a shared ring.
Segments have no name: their descriptors travel on the link's `side` socket.
"""

import contextlib
import hashlib
import io
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec
import numpy as np

from fsmkv import native
from fsmkv.gpu import ipc
from fsmkv.layout.extent import Geometry
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports import descriptors, side
from fsmkv.transports.base import Connection, Negotiation, Transport, UnreachableError
from fsmkv.transports.copy_engine import CopyEngine
from fsmkv.transports.devices.stretches import BoundPlan, reaches
from fsmkv.transports.memory import Order, lay_out, route
from fsmkv.transports.stream import LANES, StreamPath

AT_ONCE_BYTES = 512 << 10  # copied in about the time that it takes to wake a thread
# `process_vm_readv` pins each piece's pages. With more pieces than this in its first MiB, a job is packed.
PIECES_WORTH_PACKING = 128
_SAMPLE_BYTES = 1 << 20
_ROW_BYTES = 48
_MARK_BYTES = 16
_APART = "shm needs both on one host, in one network namespace and under one user"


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
    on_device: ipc.Export | None = None


class SharedPath(StreamPath):
    def __init__(self, host: CopyEngine, meeting: Negotiation, shared: side.Shared) -> None:
        self._side = shared.side
        self._pid = side.credentials(shared.side)[0]
        self._marked = np.frombuffer(secrets.token_bytes(_MARK_BYTES), np.uint8)
        self._mark = Mark(self._marked.ctypes.data, hashlib.sha256(self._marked.data).digest())
        self._pools: dict[int, native.Pool] = {}
        self._mapped: set[int] = set()
        self._imports: dict[int, ipc.Import] = {}
        rings = shared.rings.fileno() if shared.rings else -1
        super().__init__(host, meeting.link, shared.pairs[:LANES], rings, meeting.dialing, checksum=False)

    def expose(self, cache: int) -> None:
        memory = self._host.memory.caches[cache]
        exported = self._host.devices.exports.get(cache)
        rows = b"" if memory.segment or exported else self._host.memory.pools[cache].rows()
        exposure = Exposure(cache, memory.order, rows, self._mark, exported)
        segments = [memory.segment.fileno()] if memory.segment else []
        with contextlib.suppress(OSError):  # the peer then asks for the bytes to be sent
            side.send(self._side, msgspec.msgpack.encode(exposure), segments)

    def attach(self, cache: Geometry) -> None:
        with contextlib.suppress(OSError, ValueError, OverflowError), ExitStack() as cleanup:
            with descriptors.no_fork:
                # Exposures come in the order of the caches' descriptions, but one may be missing.
                peeked = self._side.recv(side.MAX_EXPOSURE_BYTES, socket.MSG_PEEK)
                exposure = msgspec.msgpack.decode(peeked, type=Exposure)
                if exposure.cache != cache.id:
                    return
                segments = [
                    cleanup.enter_context(descriptors.as_file(n)) for n in side.receive(self._side, 1)[1]
                ]
            layers = len(cache.layout.own_layers)
            shape, itemsize = view_shape(cache.layout, cache.blocks), view_dtype(cache.layout).itemsize
            if segments:
                self._pools[cache.id] = _mapped_pool(cache, exposure.order, segments[0])
                self._mapped.add(cache.id)
            elif exposure.on_device:
                self._imports[cache.id] = ipc.Import(exposure.on_device, shape, itemsize, layers)
            elif len(exposure.rows) == layers * _ROW_BYTES and exposure.mark.is_in(self._pid):
                self._pools[cache.id] = native.remote_pool(self._pid, shape, itemsize, exposure.rows)

    def detach(self, cache: int) -> None:
        self._pools.pop(cache, None)
        self._mapped.discard(cache)
        self._imports.pop(cache, None)

    def read(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        caches = {walk.cache for walk in sources}
        on_host = caches - self._imports.keys()
        # One job reads host memory in one way.
        is_remote = on_host <= self._pools.keys() and on_host.isdisjoint(self._mapped)
        if on_host <= self._mapped or (is_remote and not self._is_worth_packing(sources, targets)):
            if on_host == caches and not self._host.needs_gpu(targets):
                self._host.workers.copy(job, route(self._pools, sources), self._host.route(targets))
                return False
            if self._read_with_gpu(job, sources, targets):
                return False
        return super().read(job, sources, targets)

    def read_at_once(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        host = self._host
        if (
            len(sources) > 1
            or sources[0].cache not in self._mapped
            or targets[0].cache not in host.memory.pools
        ):
            return False
        if host.memory.nbytes(targets[0]) > AT_ONCE_BYTES:
            return False
        return native.copy_at_once(route(self._pools, sources), host.route(targets))

    def close(self) -> None:
        super().close()
        self._side.close()
        self._pools.clear()
        self._mapped.clear()
        self._imports.clear()

    def _is_worth_packing(self, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        if sources[0].cache not in self._pools:
            return False
        sample = min(self._host.memory.nbytes(targets[0]), _SAMPLE_BYTES)
        return native.list_pieces(route(self._pools, sources[:1]), 0, sample, PIECES_WORTH_PACKING) is None

    def _read_with_gpu(self, job: int, sources: Sequence[CopyPlan], targets: Sequence[CopyPlan]) -> bool:
        """False, and nothing has started, if some device cache is out of its target's reach."""
        written, read = self._host.devices.stretches(targets), []
        for walk, target in zip(sources, written, strict=True):
            pool = None
            if imported := self._imports.get(walk.cache):
                device = self._host.memory.caches[target.walk.cache].device
                if device is None or not reaches(device, pool := imported.pool_for(device)):
                    return False
            read.append(BoundPlan(walk, target.nbytes, self._pools.get(walk.cache), pool))
        self._host.devices.copy(read, written, job)
        return True


class ShmTransport(Transport):
    name = "shm"
    is_thread_safe = maps_caches = True

    async def connect(self, meeting: Negotiation) -> Connection:
        with ExitStack() as on_failure:
            shared = await (side.call if meeting.dialing else side.answer)(meeting, on_failure)
            if shared is None:
                raise UnreachableError(
                    "shm needs both on one host, in one network namespace and under one user"
                )
            path = SharedPath(self.context.copy_engine, meeting, shared)
            if shared.rings:
                shared.rings.close()  # the mapping stays
            if len(shared.pairs) > LANES:
                meeting.move_to(shared.pairs[LANES])
            on_failure.pop_all()
            return path


def _mapped_pool(cache: Geometry, order: Order, segment: io.FileIO) -> native.Pool:
    size = cache.blocks * cache.layout.block_bytes
    if os.fstat(segment.fileno()).st_size < size:
        raise ValueError("the segment is smaller than its cache")
    mapping = native.Mapping(segment.fileno(), size, False)
    elements = np.frombuffer(mapping, view_dtype(cache.layout))  # type: ignore[call-overload]
    return native.Pool(lay_out(elements, cache.layout, cache.blocks, order))
