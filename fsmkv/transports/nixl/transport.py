"""The transport: one agent that peers read from, and that also reads staged chunks; and a `Reader`."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import msgspec

from fsmkv import native
from fsmkv.errors import Error, shown
from fsmkv.gpu.memory import Buffer, layers_of
from fsmkv.transports import rdma
from fsmkv.transports.base import Connection, Negotiation, TransportContext, UnreachableError
from fsmkv.transports.library import (
    QUIET_UCX,
    Endpoint,
    Request,
    SlotMemory,
    address_of,
    default_variables,
    ucx_settings,
)
from fsmkv.transports.memory import Memory
from fsmkv.transports.nixl import pieces
from fsmkv.transports.nixl.agent import BACKEND_VARIABLE, Agent, chosen_backend, load_nixl
from fsmkv.transports.nixl.connection import Exposure, NixlConnection
from fsmkv.transports.nixl.pieces import Area, Place
from fsmkv.transports.nixl.reader import Reader, Region, on_device_of, warn_of_staging
from fsmkv.transports.staging import StagedConnection, StagedTransport, describe, require_descriptors


class NixlTransport(StagedTransport):
    """It reads directly between caches that engines have allocated in host memory."""

    name = "nixl"
    # A card goes on using the pages that were registered, though their owner may have mapped others there.
    takes_any_cache = False

    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        # NIXL's endpoints to a dead peer are freed only when UCX's keepalive finds them.
        settings = ucx_settings(on_loopback=context.loopback_only, KEEPALIVE_INTERVAL="2s")
        backend = chosen_backend()
        if backend != "UCX" and context.loopback_only:
            cause = f"{BACKEND_VARIABLE} is {shown(backend)}, and only UCX can be kept to loopback"
            raise Error(f"{cause}: give the engine a secret, or secret=False")
        self.is_kept_to_loopback = "NET_DEVICES" in settings
        with default_variables(NIXL_LOG_LEVEL="ERROR", **QUIET_UCX):  # The first agent loads NIXL's UCX.
            new_agent = partial(Agent, load_nixl(), backend, settings)
            self.agent = new_agent()
        self._regions = [self._new_region(_area_of(self.pool.host_memory))]
        self.reader = Reader(new_agent, self.requests)
        self._exposures: dict[int, Exposure] = {}
        self._registering = threading.RLock()  # as caches may share regions
        # The endpoints and reads that need each peer. NIXL cannot remove an agent from itself.
        self._users: Counter[str] = Counter([self.agent.name])

    async def connect(self, negotiation: Negotiation) -> Connection:
        with ExitStack() as on_failure:
            staged = await super().connect(negotiation)
            on_failure.callback(staged.close)
            note_socket = on_failure.enter_context(await negotiation.new_socket())
            assert isinstance(staged, StagedConnection)
            assert isinstance(staged.endpoint, NixlEndpoint)
            parts = staged, self.reader, staged.endpoint.their_pool[0], self._exposures, note_socket
            try:
                connection = NixlConnection(
                    *parts, is_local=negotiation.is_local, trusts_the_fabric=self.takes_any_cache
                )
            except Exception as problem:
                require_descriptors()
                raise UnreachableError(rdma.with_likely_cause(describe(problem))) from None
            on_failure.pop_all()
            return connection

    def add_cache(self, cache: int) -> None:
        """Pinning takes too long to leave until a peer asks."""
        super().add_cache(cache)
        memory = self.copy_engine.memory.caches.get(cache)  # the engine may be closing meanwhile
        if not memory or (memory.allocation is None and not self.takes_any_cache):
            return
        try:
            with self._registering:
                place = _place_of(cache, memory, (each.area for each in list(self._exposures.values())))
                self._exposures[cache] = self._register(place)
                if not memory.is_read_only:
                    self.reader.add_target(place)
        except Exception as problem:
            if cache in self.copy_engine.memory.caches:
                warn_of_staging(problem)

    def remove_cache(self, cache: int) -> None:
        if cache in self._exposures:
            with self._registering, contextlib.suppress(Exception):  # the engine may be closing meanwhile
                self.reader.remove_target(cache)
                self.agent.deregister(self._exposures.pop(cache).area)

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | {"nixl_restarts": self.reader.restarts}

    async def close(self) -> None:
        self.reader.close()
        await super().close()

    # Staging.

    def new_address(self) -> bytes:
        return msgspec.msgpack.encode(self._regions)

    async def open_endpoint(self, ours: bytes, theirs: bytes) -> Endpoint:
        offered, readable = (msgspec.msgpack.decode(address, type=list[Region]) for address in (ours, theirs))
        peer = self.agent.name
        for region in readable if readable[0].agent != peer else []:
            peer = self.agent.add_peer(region.keys)
        self._users[peer] += 1
        # A link that is older than the device's slots can receive into them, but its peer cannot read them.
        return NixlEndpoint(self, peer, readable, can_send_device_memory=len(offered) > 1)

    def register_host_memory(self, memory: memoryview) -> None:
        self.agent.register(_area_of(memory))

    def takes_device_memory(self) -> bool:
        return self.agent.takes_device_memory()

    def register_device_memory(self, memory: Buffer) -> None:
        self._regions.append(self._new_region(_area_of(memory)))

    def read_chunk(self, peer: str, pool: Area, place: int, chunk: SlotMemory) -> Request:
        slot = _area_of(chunk)
        piece = pieces.PIECE.pack(pool.regions[0][0] + place, *slot.regions[0])
        read = self.agent.read(peer, pool, slot, piece)
        self._users[peer] += 1

        def has_ended() -> bool:
            is_over = True
            try:
                is_over = self.agent.has_ended(read)
            finally:
                if is_over:
                    self.release(peer)
            return is_over

        return has_ended

    def release(self, peer: str) -> None:
        self._users[peer] -= 1
        if not self._users[peer]:
            del self._users[peer]
            self.agent.remove_peer(peer)

    def progress(self) -> None:
        """Without RDMA hardware, this is also what serves the peers' reads."""
        self.agent.progress()

    def stop_library(self) -> None:
        self._exposures.clear()
        self.agent.destroy()

    def _register(self, place: Place) -> Exposure:
        with on_device_of(place), ExitStack() as on_failure:
            self.agent.register(place.area)
            on_failure.callback(self.agent.deregister, place.area)
            keys = self.agent.keys_to(place.area)
            on_failure.pop_all()
        return Exposure(
            place.cache, place.layers.rows(), place.area, place.on_gpu, place.may_be_unmapped, keys
        )

    def _new_region(self, area: Area) -> Region:
        self.agent.register(area)
        return Region(self.agent.name, area, self.agent.keys_to(area))


class DirectNixlTransport(NixlTransport):
    """Also registered caches and those on GPUs, and over any back end."""

    takes_any_cache = True


class NixlEndpoint(Endpoint):
    is_one_sided = True

    def __init__(
        self, nixl: NixlTransport, peer: str, their_pool: list[Region], *, can_send_device_memory: bool
    ) -> None:
        self.their_pool, self.can_send_device_memory = their_pool, can_send_device_memory
        self._nixl, self._peer = nixl, peer
        _, self._host_bytes = their_pool[0].area.regions[0]

    def send(self, place: int, chunk: SlotMemory) -> Request:
        return lambda: True

    def receive(self, place: int, chunk: SlotMemory) -> Request:
        if place < self._host_bytes:
            return self._nixl.read_chunk(self._peer, self.their_pool[0].area, place, chunk)
        return self._nixl.read_chunk(self._peer, self.their_pool[1].area, place - self._host_bytes, chunk)

    def suits_device_memory(self, place: int) -> bool:
        """UCX emulates a READ from a host to a GPU in small copies, each of which waits for the GPU."""
        return place >= self._host_bytes

    def close(self) -> None:
        self._nixl.release(self._peer)


def _area_of(memory: SlotMemory) -> Area:
    if isinstance(memory, Buffer):
        return Area(pieces.DEVICE_MEMORY, memory.device or 0, [(memory.address, memory.nbytes)])
    return Area(pieces.HOST_MEMORY, 0, [(address_of(memory), memory.nbytes)])


def _place_of(cache: int, memory: Memory, others: Iterable[Area]) -> Place:
    """It holds only addresses, and so keeps no memory from its owner."""
    view, on_gpu = memory.views[0], memory.device is not None
    rows = layers_of(memory.views).rows if on_gpu else native.HostLayers(memory.views).rows()
    area = pieces.area_of(cache, memory.device, view.shape, view.itemsize, rows, others)
    layers = native.layers_at(view.shape, view.itemsize, rows)
    return Place(cache, area, layers, on_gpu, may_be_unmapped=not on_gpu and memory.allocation is None)
