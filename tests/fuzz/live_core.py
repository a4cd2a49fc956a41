"""A core with a driver that has no network, but hands each job to the C extension as a transport would."""

import contextlib
import select
import socket
from collections import deque

import numpy as np
from heap_pools import HeapPool

from fsmkv import native
from fsmkv.entities import effects, events, messages
from fsmkv.entities.records import Core, Settings
from fsmkv.handlers.dispatch import step
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.numbers import unpack_blocks
from fsmkv.transports.memory import route
from support.contents import PATIENCE

LEASE = 4.0
LARGEST_REAL_POOL_BYTES = 1 << 16


class Mover:
    """Runs one job at a time. The extension raises at a walk that leaves its pool, which is a finding."""

    def __init__(self):
        self._workers = native.Workers(1)
        self._lanes = socket.socketpair()
        # Nothing is received at the far end, so it discards what is sent.
        self._stream, _ = (self._workers.open_stream(0, [lane.fileno()]) for lane in self._lanes)
        self._poller = select.poll()
        self._poller.register(self._workers.fileno(), select.POLLIN)

    def copy(self, sources, targets):
        self._workers.copy(1, sources, targets)
        assert self._wait() == 0

    def send(self, tag, sources):
        self._workers.send(1, self._stream, tag, sources)
        assert self._wait() == 0

    def receive(self, targets):
        self._workers.receive(1, self._stream, targets)
        self._workers.stop(1)
        self._wait()

    def close(self):
        self._workers.close()
        for lane in self._lanes:
            lane.close()

    def _wait(self):
        assert self._poller.poll(PATIENCE * 1000), "a job was never reported"
        ((_, error),) = self._workers.finished()
        return error


class LiveCore:
    def __init__(self, mover, caches, *, maps_peers):
        self.core = Core(Settings(lease=LEASE, timeout=4 * LEASE))
        self.now = 0.0
        self.told = deque()  # links and messages
        self.dials = []
        self.jobs = []  # done, as far as the extension goes, but not yet reported to the core
        self.connected = set()
        self.outcomes = {}
        self._mover = mover
        self._maps_peers = maps_peers
        self._pools = {cache.id: _pool_for(cache) for cache in caches}
        self._peer_pools = {}

    def submit(self, event):
        if isinstance(event, events.Accepted | events.Connected):
            self.connected.add(event.link)
        for effect in step(self.core, self.now, event).effects:
            self._perform(effect)

    def end_job(self, job, failure=None):
        self.jobs.remove(job)
        self.submit(events.JobEnded(job, failure))

    def _perform(self, effect):
        if not isinstance(effect, effects.Dial | effects.Disconnect) and hasattr(effect, "link"):
            assert effect.link in self.connected, f"{effect} is for a link that has no connection"
        match effect:
            case effects.Dial():
                self.dials.append(effect.link)
            case effects.SendMessage():
                # Whatever a peer provokes, the answer must not break the protocol in turn.
                assert messages.decode(messages.encode(effect.message)) == effect.message
                self.told.append((effect.link, effect.message))
            case effects.Disconnect():
                self.connected.discard(effect.link)
            case effects.Attach() if self._maps_peers:
                with contextlib.suppress(ValueError):  # too large to exist, so it would be fetched
                    self._peer_pools.setdefault(effect.link, {})[effect.cache.id] = _pool_for(effect.cache)
            case effects.Detach():
                self._peer_pools.get(effect.link, {}).pop(effect.cache, None)
            case effects.Read():
                self._read(effect)
            case effects.Send():
                _require_within(effect.sources, self.core.jobs[effect.job].extents)
                self._mover.send(effect.tag, route(self._pools, effect.sources))
                self.jobs.append(effect.job)
            case effects.Announce():
                assert effect.outcome.reason.isprintable(), "a peer's control characters reached a reason"
            case effects.Report():
                assert effect.operation not in self.outcomes, "an operation ended twice"
                assert effect.outcome.reason.isprintable(), "a peer's control characters reached a reason"
                self.outcomes[effect.operation] = effect.outcome

    def _read(self, read):
        _require_within(read.targets, self.core.jobs[read.job].pull.extents)
        self.jobs.append(read.job)
        mapped, targets = self._peer_pools.get(read.link, {}), route(self._pools, read.targets)
        if all(walk.cache in mapped for walk in read.sources):
            self._mover.copy(route(mapped, read.sources), targets)
        else:
            self._mover.receive(targets)
            self.submit(events.SendNeeded(read.job))


def _pool_for(cache):
    """The pool that a peer would map from this description."""
    shape, dtype = view_shape(cache.layout, cache.blocks), view_dtype(cache.layout)
    layers = len(cache.layout.own_layers)
    if cache.blocks * cache.layout.block_bytes <= LARGEST_REAL_POOL_BYTES:
        return HeapPool(shape, dtype.itemsize, layers).native
    return native.Pool([np.broadcast_to(np.zeros((), dtype), shape)] * layers)


def _require_within(walks, extents):
    """Inside the pool is not enough: the rest of it belongs to other requests."""
    for walk in walks:
        (extent,) = (extent for extent in extents if extent.cache.id == walk.cache)
        block_tokens = extent.cache.layout.block_tokens
        first = walk.start // block_tokens - extent.start // block_tokens
        listed, walked = unpack_blocks(extent.blocks).tolist(), unpack_blocks(walk.blocks).tolist()
        assert extent.start <= walk.start, "a job starts before its range"
        assert all(walk.end <= extent.usable()[view] for view in walk.views), "a job passes what is declared"
        assert walked == listed[first : first + len(walked)], "a job uses blocks that it was not given"
