"""NIXL, on its UCX back end: the receiver READs each chunk from the source's pool."""

import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from fsmkv import native
from fsmkv.gpu.memory import Buffer, span
from fsmkv.layout.plan import CopyPlan
from fsmkv.transports.base import TransportContext
from fsmkv.transports.library import (
    QUIET_UCX,
    Endpoint,
    Request,
    SlotMemory,
    address_of,
    default_variables,
    keep_for_ever,
    load,
    ucx_settings,
)
from fsmkv.transports.memory import Memory
from fsmkv.transports.staging import StagedTransport

# A chunk in smaller pieces than this is staged, which is faster.
MIN_DIRECT_PIECE_BYTES = 16 << 10

_HOST_MEMORY, _DEVICE_MEMORY = "DRAM", "VRAM"

Pieces = tuple[NDArray[np.uint64], str]  # rows of address, length and device, and the kind of memory


class Region(msgspec.Struct, frozen=True, array_like=True):
    """Part of a pool, and what NIXL needs in order to read it."""

    address: int
    nbytes: int
    device: int | None
    metadata: bytes


class NixlTransport(StagedTransport):
    name = "nixl"

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self.registered: dict[int, object] = {}  # the caches that are read into directly
        self._direct_reads: dict[object, Sequence[Memory]] = {}  # those on their way, and their caches
        raises = logging.raiseExceptions
        with default_variables(NIXL_LOG_LEVEL="ERROR"):  # or it chatters on standard output
            nixl = load(self.name, "nixl_cu12", "nixl_cu13")
            logging.raiseExceptions = raises  # which its import clears
            # Its own progress thread would spin for as long as the engine is idle.
            strict = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
            config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[], sync_mode=strict)
            self.agent = nixl.nixl_agent(f"fsmkv-{secrets.token_hex(8)}", config)
        # The endpoints and reads that need each peer. NIXL cannot remove an agent from itself.
        self._users: Counter[bytes] = Counter([self.agent.name])
        chosen = ucx_settings(on_loopback=context.loopback_only)
        self.is_kept_to_loopback = "NET_DEVICES" in chosen
        settings = ",".join(map("=".join, chosen.items()))
        with default_variables(**QUIET_UCX):  # as this is what loads its UCX
            self.agent.create_backend("UCX", {"ucx_error_handling_mode": "peer", "engine_config": settings})
        memory = self.pool.host_memory
        self.register_host_memory(memory)
        # Taken now, so that no peer ever learns the keys to a cache.
        self._regions = [Region(address_of(memory), memory.nbytes, None, self.agent.get_agent_metadata())]

    def new_address(self) -> bytes:
        return msgspec.msgpack.encode(self._regions)

    async def open_endpoint(self, ours: bytes, theirs: bytes) -> Endpoint:
        offered, readable = (msgspec.msgpack.decode(address, type=list[Region]) for address in (ours, theirs))
        peer = self.agent.name
        for region in readable if readable[0] != offered[0] else []:
            peer = self.agent.add_remote_agent(region.metadata)
        self._users[peer] += 1
        # A link that is older than the device's slots can receive into them, but its peer cannot read them.
        return NixlEndpoint(self, peer, readable, can_send_device_memory=len(offered) > 1)

    def register_host_memory(self, memory: memoryview) -> None:
        self.agent.register_memory([(address_of(memory), memory.nbytes, 0, "")], _HOST_MEMORY)

    def takes_device_memory(self) -> bool:
        return any(_DEVICE_MEMORY in kind for kind in self.agent.get_backend_mem_types("UCX"))

    def register_device_memory(self, memory: Buffer) -> None:
        listed = self.agent.register_memory(
            [(memory.address, memory.nbytes, memory.device, "")], _DEVICE_MEMORY
        )
        metadata = self.agent.get_partial_agent_metadata(listed, True)
        self._regions.append(Region(memory.address, memory.nbytes, memory.device, metadata))

    def read(self, peer: bytes, here: Pieces, there: Pieces, caches: Sequence[Memory]) -> Request:
        sides = (self.agent.get_xfer_descs(*side) for side in (here, there))
        read = self.agent.initialize_xfer("READ", *sides, peer)
        self.agent.transfer(read)
        self._users[peer] += 1
        if caches:
            self._direct_reads[read] = caches

        def has_ended() -> bool:
            state = "ERR"
            try:
                state = self.agent.check_xfer_state(read)
            finally:
                if state != "PROC":
                    self._direct_reads.pop(read, None)
                    read.release()
                    self.release(peer)
            if state == "ERR":
                raise ConnectionError("a READ failed")
            return bool(state == "DONE")

        return has_ended

    def release(self, peer: bytes) -> None:
        """Once a peer is removed, NIXL no longer says whether a read from it is still writing."""
        self._users[peer] -= 1
        if not self._users[peer]:
            del self._users[peer]
            with contextlib.suppress(Exception):  # NIXL drops a failed peer by itself
                self.agent.remove_remote_agent(peer)

    def progress(self) -> None:
        """Without RDMA hardware, this is also what serves the peers' reads."""
        self.agent.get_new_notifs()

    def stop_library(self) -> None:
        if self._direct_reads:
            # Only after a fault. Collecting a read would resume it, and RDMA hardware may write in any case.
            keep_for_ever(self._direct_reads)
        self.registered.clear()
        self.agent = None


class DirectNixlTransport(NixlTransport):
    """Reads straight into the cache. NIXL cannot abort that, so an outcome waits for it."""

    def add_cache(self, cache: int) -> None:
        super().add_cache(cache)
        if (memory := self.copy_engine.memory.caches.get(cache)) and memory.device is None:
            spans = sorted({_span(view) for view in memory.views})
            regions = [(start, end - start, 0, "") for start, end in _merged(spans)]
            with contextlib.suppress(Exception):  # NIXL says why, and the cache is staged
                self.registered[cache] = self.agent.register_memory(regions, _HOST_MEMORY)

    def remove_cache(self, cache: int) -> None:
        if (regions := self.registered.pop(cache, None)) and (agent := self.agent):
            agent.deregister_memory(regions)


class NixlEndpoint(Endpoint):
    is_one_sided = True

    def __init__(
        self, nixl: NixlTransport, peer: bytes, their_pool: list[Region], *, can_send_device_memory: bool
    ) -> None:
        self._nixl, self._peer, self._their_pool = nixl, peer, their_pool
        self.can_send_device_memory = can_send_device_memory

    def send(self, place: int, chunk: SlotMemory) -> Request:
        return lambda: True

    def receive(self, place: int, chunk: SlotMemory) -> Request:
        if isinstance(chunk, Buffer):
            return self._read(place, np.array([[chunk.address, chunk.nbytes]], np.uint64), chunk.device)
        return self._read(place, np.array([[address_of(chunk), chunk.nbytes]], np.uint64))

    def suits_device_memory(self, place: int) -> bool:
        """UCX emulates a READ from a host to a GPU in small copies, each of which waits for the GPU."""
        return place >= self._their_pool[0].nbytes

    def receive_directly(
        self, place: int, targets: Sequence[CopyPlan], offset: int, length: int
    ) -> Request | None:
        if not all(plan.cache in self._nixl.registered for plan in targets):
            return None
        most = length // MIN_DIRECT_PIECE_BYTES + 2  # the first and last may be cut short
        memory = self._nixl.copy_engine.memory
        if not (listed := native.list_pieces(memory.bind(targets), offset, length, most)):
            return None
        caches = [memory.caches[plan.cache] for plan in targets]
        return self._read(place, np.frombuffer(listed, np.uint64).reshape(-1, 2), caches=caches)

    def close(self) -> None:
        self._nixl.release(self._peer)

    def _read(
        self, place: int, pieces: NDArray[np.uint64], device: int | None = None, caches: Sequence[Memory] = ()
    ) -> Request:
        """Fill pieces, each an address and a length, from consecutive bytes of the peer's pool."""
        region, lengths = self._their_pool[0], pieces[:, 1]
        if place >= region.nbytes:
            place, region = place - region.nbytes, self._their_pool[1]
        theirs = np.column_stack([lengths.cumsum() - lengths + np.uint64(region.address + place), lengths])
        return self._nixl.read(self._peer, _located(pieces, device), _located(theirs, region.device), caches)


def _located(pieces: NDArray[np.uint64], device: int | None) -> Pieces:
    rows = np.full((len(pieces), 3), device or 0, np.uint64)
    rows[:, :2] = pieces
    return rows, _HOST_MEMORY if device is None else _DEVICE_MEMORY


def _span(view: NDArray[Any]) -> tuple[int, int]:
    addresses = span(view.ctypes.data, view.shape, view.strides, view.itemsize)
    return addresses.start, addresses.stop


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """A piece may run from one layer into the next, and NIXL wants it inside one region."""
    merged = spans[:1]
    for start, end in spans[1:]:
        if start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
