"""A process of the simulated world that hands each job to the C extension, as a transport would."""

import contextlib
import select
import socket
from collections import deque

import numpy as np
from heap_pools import HeapPool

from fsmkv import native
from fsmkv.entities import events
from fsmkv.entities.records import Settings
from fsmkv.layout.layout import view_dtype, view_shape
from fsmkv.layout.numbers import unpack_blocks
from fsmkv.native.plans import bind
from fsmkv.testing import invariants
from fsmkv.testing.world import Process
from support.contents import PATIENCE

LEASE = 4.0
LARGEST_REAL_POOL_BYTES = 1 << 16

_SETTINGS = Settings(lease=LEASE, timeout=4 * LEASE)


class Mover:
    """Runs one job at a time. The extension raises at a plan that leaves its pool, which is a finding."""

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


class FuzzedProcess(Process):
    """Each job is done at once, as far as the extension goes. The fuzzer chooses when the core hears."""

    def __init__(self, name, mover, caches):
        super().__init__(name, f"{name}:1", _SETTINGS)
        self.memories = {cache.id: _layers_for(cache) for cache in caches}
        self.answers = deque()
        self.outcomes = {}
        self._mover = mover
        self._is_stalled = False

    def accept_a_puppet(self, name):
        """This process's end of a link whose peer says only what the test makes it say."""
        peer = Process(name, f"{name}:1", _SETTINGS)
        peer.submit(events.LinkCalled(peer.new_number(), "link", (self.address,), LEASE))
        end = peer.connect(*peer.dials.values(), self, "shm").other
        end.deliver()
        return end

    @contextlib.contextmanager
    def stalled(self):
        self._is_stalled = True
        yield
        self._is_stalled = False
        self.hear_news()

    def on_news(self):
        if not self._is_stalled:
            self.hear_news()

    def answer(self, event):
        self.answers.append(event)

    def attach(self, end, cache):
        if not end.streams:
            with contextlib.suppress(ValueError):  # too large to exist, so it would be fetched
                return _layers_for(cache)
        return None

    def on_job(self, job):
        if job.end is None:
            return
        _require_within(job.targets or job.sources, invariants.extents(self.core, job.operation))
        if job.tag is not None:
            self._mover.send(job.tag, bind(self.memories, job.sources))
        elif job.is_streamed:
            self._mover.receive(bind(self.memories, job.targets))
        else:
            self._mover.copy(bind(job.end.attached, job.sources), bind(self.memories, job.targets))

    def on_report(self, operation, outcome):
        assert operation not in self.outcomes, "an operation ended twice"
        assert outcome.reason.isprintable(), "a peer's control characters reached a reason"
        self.outcomes[operation] = outcome

    def on_group_outcome(self, operation, outcome):
        assert outcome.reason.isprintable(), "a peer's control characters reached a reason"


def _layers_for(cache):
    """The pool that a peer would map from this description."""
    shape, dtype = view_shape(cache.layout, cache.blocks), view_dtype(cache.layout)
    layers = len(cache.layout.own_layers)
    if cache.blocks * cache.layout.block_bytes <= LARGEST_REAL_POOL_BYTES:
        return HeapPool(shape, dtype.itemsize, layers).native
    return native.HostLayers([np.broadcast_to(np.zeros((), dtype), shape)] * layers)


def _require_within(plans, extents):
    """Inside the pool is not enough: the rest of it belongs to other requests."""
    for plan in plans:
        (extent,) = (extent for extent in extents if extent.cache.id == plan.cache)
        layout = extent.cache.layout
        listed, used = unpack_blocks(extent.blocks).tolist(), unpack_blocks(plan.blocks).tolist()
        if layout.shape:
            assert used == listed, "a job uses a slot that it was not given"
            assert extent.final or all(extent.usable()[view] for view in plan.views), "a job is too early"
            continue
        first = plan.start // layout.block_tokens - extent.start // (layout.block_tokens * layout.cp)
        start, last = (row * layout.cp + layout.cp_rank for row in (plan.start, plan.end - 1))
        assert extent.start <= start, "a job starts before its range"
        assert all(last < extent.usable()[view] for view in plan.views), "a job passes what is declared"
        assert used == listed[first : first + len(used)], "a job uses blocks that it was not given"
