"""Reads from peers' caches straight into this engine's, and sees that none lands after its job's report.

NIXL cannot abort a READ. Releasing it, removing the peer and deregistering the memory all let its bytes
land, and even a failed one may go on. Only two things are safe: to see it end well, and to destroy the agent.

So a job is posted a window at a time, and one that is stopped waits for its windows. If those fail or take
too long, the agent is destroyed. That agent does nothing but these reads, so no peer loses its keys, and the
other jobs' windows are simply posted again on the next one.
"""

import enum
import errno
import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import attrs
import msgspec
import numpy as np

from fsmkv.gpu import cuda
from fsmkv.jobs import CompositeJob, Failure, JobQueue
from fsmkv.transports import rdma
from fsmkv.transports.lanes import Lanes
from fsmkv.transports.nixl.agent import Agent, new_name
from fsmkv.transports.nixl.pieces import HOST_MEMORY, PIECE, Area, Place, Stretch, Window
from fsmkv.transports.staging import PendingRequests, describe

MAX_WINDOWS_A_LINK = 2  # so that one is on its way while the next is made
MAX_STOPPING_SECONDS = 2.0
MAX_CONNECTING_SECONDS = 30.0
MAX_FAILED_WINDOWS = 1  # of one job
MAX_STALE_KEYS = 1024
MAX_REMOVED_PEERS = 128
MAX_POLLS_AT_ONCE = 1000
# A window that has taken this long may be one that the library emulates, with the source's help.
UNAIDED_SECONDS = 0.1

log = logging.getLogger("fsmkv.transports")


class Region(msgspec.Struct, frozen=True, array_like=True):
    """Part of a staging pool, and what NIXL needs in order to read it."""

    agent: str
    area: Area
    keys: bytes


class Link(Protocol):
    """What the reader needs of a connection."""

    sources: dict[int, Place]  # the peer's caches that can be read

    def ask_for_polling(self, is_needed: bool) -> None:
        """The source's library sleeps unless its engine is asked to poll it."""

    def on_fault(self, problem: str) -> None: ...


class State(enum.Enum):
    UNKNOWN = enum.auto()  # to the agent. The next job connects.
    CONNECTING = enum.auto()  # a first READ, into no cache, is on its way
    READY = enum.auto()
    STALE = enum.auto()  # the agent is to forget it, once its windows have ended


_NEXT_STATES = {
    State.UNKNOWN: (State.UNKNOWN, State.CONNECTING),
    State.CONNECTING: (State.READY, State.STALE, State.UNKNOWN),
    State.READY: (State.STALE, State.UNKNOWN),
    State.STALE: (State.STALE, State.UNKNOWN),
}


@attrs.define(eq=False)
class Peer:
    """One link's source. The agent knows each by a name of its own, so that no two share an endpoint."""

    link: Link
    pool: Region
    name: str = attrs.Factory(new_name)
    state: State = State.UNKNOWN
    lanes: Lanes = attrs.Factory(Lanes)
    first_read: int = 0
    connects_by: float = math.inf
    known: set[int] = attrs.Factory(set)  # the caches whose keys the agent has
    stale_keys: int = 0
    jobs: dict[int, "Read"] = attrs.Factory(dict)
    turns: deque[tuple["Read", Iterator[Window]]] = attrs.Factory(deque)
    posted: list["Posted"] = attrs.Factory(list)

    def become(self, state: State) -> None:
        if state not in _NEXT_STATES[self.state]:
            raise RuntimeError(f"a peer cannot go from {self.state.name} to {state.name}")
        self.state = state
        if state is State.UNKNOWN:
            self.known.clear()
            self.stale_keys = 0

    def renamed(self, keys: bytes) -> bytes:
        return keys.replace(self.pool.agent.encode(), self.name.encode(), 1)

    def fail_jobs(self, failure: Failure) -> None:
        for job in list(self.jobs.values()):
            job.halt(failure)


class Read(CompositeJob):
    def __init__(self, queue: JobQueue, number: int, peer: Peer, stretches: Sequence[Stretch]) -> None:
        super().__init__(queue, number, peer.jobs.pop)
        peer.jobs[number] = self
        self.windows = itertools.chain.from_iterable(stretch.windows() for stretch in stretches)
        self.missing = sum(stretch.nbytes for stretch in stretches)
        self.failed_windows = 0


@attrs.define(eq=False)
class Posted:
    job: Read
    window: Window
    since: float = attrs.Factory(time.monotonic)
    read: int = 0
    ends_by: float = math.inf

    def on_stop(self) -> None:
        self.ends_by = time.monotonic() + MAX_STOPPING_SECONDS


class Reader:
    """It belongs to the progress thread, but for `add_target`, `remove_target` and `read_at_once`."""

    def __init__(self, new_agent: Callable[[], Agent], requests: PendingRequests) -> None:
        self.targets: dict[int, Place] = {}
        self.restarts = 0
        self._new_agent, self._requests = new_agent, requests
        self._scratch = np.zeros(1, np.uint64)
        self._scratch_area = Area(HOST_MEMORY, 0, [(self._scratch.ctypes.data, self._scratch.nbytes)])
        self._peers: dict[Peer, None] = {}  # all that the agent knows, or that have jobs
        self._busy: dict[Peer, None] = {}
        self._lock = threading.RLock()  # of the agent
        self._agent: Agent | None = self._start_agent()

    def add_target(self, target: Place) -> None:
        with self._lock:
            if self._agent:  # or else the next one registers it
                self._register(self._agent, target)
            self.targets[target.cache] = target

    def remove_target(self, cache: int) -> None:
        with self._lock:
            if (target := self.targets.pop(cache, None)) and self._agent:
                self._agent.deregister(target.area)

    def connect(self, peer: Peer) -> None:
        """Its `lanes` are known when this returns."""
        with self._lock:
            self._connect(self._live_agent(), peer)
        self._wake(peer)

    def start(self, peer: Peer, job: Read) -> None:
        peer.turns.append((job, job.windows))
        self._wake(peer)

    def forget(self, peer: Peer, source: Place) -> None:
        """Keys to a GPU's cache may keep its memory mapped, and clash with those to the next one there."""
        with self._lock:
            if self._agent and source.cache in peer.known:
                self._agent.drop_lists(source.area)
                peer.known.remove(source.cache)
                peer.stale_keys += 1
                if source.on_gpu or peer.stale_keys >= MAX_STALE_KEYS:
                    self._retire(peer)

    def disconnect(self, peer: Peer) -> None:
        peer.fail_jobs(errno.ECONNABORTED)
        with self._lock:
            self._retire(peer)

    def read_at_once(self, peer: Peer, window: Window) -> bool:
        """For a read that this thread's own polling carries out. Unless it ends well, it is stopped."""
        if not self._lock.acquire(blocking=False):
            return False
        try:
            # The windows of busy peers would take its polls.
            if not (self._agent and peer.state is State.READY) or self._busy:
                return False
            if not self._learn(self._agent, peer, window.source):
                return False
            if not (has_ended := _read_now(self._agent, peer, window)):
                self._destroy_agent()
            return has_ended
        finally:
            self._lock.release()

    def close(self) -> None:
        """Only after a fault are there any windows still."""
        with self._lock:
            self._destroy_agent()
            self.targets.clear()
            for peer in list(self._peers):
                peer.fail_jobs(errno.ECONNABORTED)
            self._take_back_windows()
            self._busy.clear()

    # Polling.

    def _wake(self, peer: Peer) -> None:
        self._peers[peer] = self._busy[peer] = None
        self._requests.add(self._poll, self._on_idle)

    def _poll(self) -> bool:
        """True once there is nothing left to do."""
        if not self._lock.acquire(blocking=False):
            return False  # a large cache may take seconds to register
        try:
            for peer in list(self._busy):
                if not self._agent:
                    self._take_back_windows()
                self._advance(peer)
            if not self._agent:
                self._take_back_windows()
            return not self._busy
        finally:
            self._lock.release()

    def _on_idle(self, problem: str | None) -> None:
        if problem:
            raise RuntimeError(f"NIXL's direct reads have stopped: {problem}")

    def _advance(self, peer: Peer) -> None:
        if peer.state is State.UNKNOWN and peer.jobs:
            self._reconnect(peer)
        if self._agent and peer.state is State.CONNECTING:
            self._check_first_read(self._agent, peer)
        if self._agent and peer.state is State.READY and len(peer.posted) < MAX_WINDOWS_A_LINK:
            self._post_next(self._agent, peer)
        for posted in list(peer.posted):
            if self._agent:
                self._check(self._agent, peer, posted)
        if self._agent and peer.state is State.STALE and not peer.posted:
            self._remove(self._agent, peer)
        if peer.state in (State.UNKNOWN, State.READY) and not peer.jobs:
            peer.turns.clear()
            peer.link.ask_for_polling(False)
            del self._busy[peer]
            if peer.state is State.UNKNOWN:
                del self._peers[peer]

    # A peer's connection.

    def _connect(self, agent: Agent, peer: Peer) -> None:
        """An endpoint needs its peer's help until its first READ has ended, and no window waits for that."""
        peer.lanes = agent.add_new_peer(peer.renamed(peer.pool.keys))
        word = PIECE.pack(peer.pool.area.regions[0][0], *self._scratch_area.regions[0])
        try:
            peer.first_read = agent.read(peer.name, peer.pool.area, self._scratch_area, word)
        except Exception:
            agent.remove_peer(peer.name)
            raise
        peer.connects_by = time.monotonic() + MAX_CONNECTING_SECONDS
        peer.become(State.CONNECTING)
        peer.link.ask_for_polling(True)

    def _reconnect(self, peer: Peer) -> None:
        try:
            self._connect(self._live_agent(), peer)
        except Exception as problem:
            self._lose(peer, describe(problem))

    def _check_first_read(self, agent: Agent, peer: Peer) -> None:
        try:
            if agent.has_ended(peer.first_read):
                peer.become(State.STALE if peer.lanes.only_emulate_reads else State.READY)
                self._requests.poll_soon()
            elif time.monotonic() > peer.connects_by:
                raise TimeoutError(f"NIXL did not connect within {MAX_CONNECTING_SECONDS:g} s")
        except Exception as problem:
            self._lose(peer, describe(problem))

    def _learn(self, agent: Agent, peer: Peer, source: Place) -> bool:
        """Whether the agent has the keys to a cache. If it will not take them, the cache is staged."""
        if source.cache not in peer.known and source.cache in peer.link.sources:
            try:
                agent.add_peer(peer.renamed(source.keys))
                peer.known.add(source.cache)
            except Exception as problem:
                log.warning(
                    "NIXL cannot read a peer's cache directly, and will stage it: %s", describe(problem)
                )
                peer.link.sources.pop(source.cache, None)
                peer.become(State.STALE)  # NIXL has dropped its other keys too
        return source.cache in peer.known

    def _retire(self, peer: Peer) -> None:
        if peer.state is not State.UNKNOWN:
            if self._agent and peer.state is State.CONNECTING:
                self._agent.give_up(peer.first_read)
            peer.become(State.STALE)
            self._wake(peer)

    def _remove(self, agent: Agent, peer: Peer) -> None:
        """UCX keeps a closed endpoint, and its queues or its socket, for as long as both agents live."""
        agent.remove_peer(peer.name)
        agent.progress()  # which finishes closing it
        peer.become(State.UNKNOWN)
        if agent.removed_peers >= MAX_REMOVED_PEERS:
            self._destroy_agent()

    def _lose(self, peer: Peer, problem: str) -> None:
        peer.fail_jobs(errno.EIO)
        peer.link.on_fault(problem)
        self._retire(peer)

    # Windows.

    def _post_next(self, agent: Agent, peer: Peer) -> None:
        """Jobs take turns."""
        while peer.turns:
            job, windows = turn = peer.turns.popleft()
            if not job.failure and (window := next(windows, None)):
                peer.turns.append(turn)
                self._post(agent, peer, Posted(job, window))
                self._requests.poll_soon()
                return

    def _post(self, agent: Agent, peer: Peer, posted: Posted) -> None:
        source, target = posted.window.source, posted.window.target
        if target.on_gpu:
            cuda.stay_on(target.area.device)
        if not self._learn(agent, peer, source) or target.cache not in self.targets:
            posted.job.halt(errno.EIO)
            return
        peer.posted.append(posted)
        posted.job.enter(posted, posted.on_stop)
        try:
            posted.read = _read(agent, peer, posted.window)
            return
        except Exception as complaint:
            problem = describe(complaint)
        self._on_failure(peer, posted, problem)

    def _check(self, agent: Agent, peer: Peer, posted: Posted) -> None:
        has_ended, problem = False, None
        try:
            has_ended = agent.has_ended(posted.read)
        except Exception as complaint:
            problem = describe(complaint)
        if has_ended:
            peer.posted.remove(posted)
            posted.job.missing -= posted.window.nbytes
            if not posted.job.missing:
                posted.job.seal()
            posted.job.leave(posted)
            self._requests.poll_soon()
        elif problem:
            self._on_failure(peer, posted, problem)
        elif (now := time.monotonic()) > posted.ends_by:
            log.warning(
                "A READ has outlasted its transfer by %g s. NIXL starts afresh.", MAX_STOPPING_SECONDS
            )
            self._destroy_agent()
        elif now > posted.since + UNAIDED_SECONDS:
            peer.link.ask_for_polling(True)

    def _on_failure(self, peer: Peer, posted: Posted, problem: str) -> None:
        """A job has a second try, as the cause may be another's, whose source has closed its cache."""
        self._destroy_agent()
        posted.job.failed_windows += 1
        if posted.job.failed_windows > MAX_FAILED_WINDOWS:
            self._lose(peer, problem)
        else:
            log.warning("A READ has failed (%s). NIXL starts afresh.", problem)

    # The agent's life.

    def _start_agent(self) -> Agent:
        agent = self._new_agent()
        agent.register(self._scratch_area)
        for target in list(self.targets.values()):
            try:
                self._register(agent, target)
            except Exception as problem:
                warn_of_staging(problem)
                del self.targets[target.cache]
        return agent

    def _live_agent(self) -> Agent:
        if not self._agent:
            self._take_back_windows()
            self._agent = self._start_agent()
            self.restarts += 1
        return self._agent

    def _register(self, agent: Agent, target: Place) -> None:
        with on_device_of(target):
            agent.register(target.area)

    def _destroy_agent(self) -> None:
        """No byte lands once this returns."""
        agent, self._agent = self._agent, None
        if agent and not agent.destroy():
            raise RuntimeError("NIXL's agent outlived its last use")
        targets = (posted.window.target for peer in list(self._peers) for posted in peer.posted)
        for target in {target for target in targets if agent and target.on_gpu}:
            with on_device_of(target):  # within a host, UCX leaves a READ to a stream of the GPU's
                cuda.runtime().deviceSynchronize()

    def _take_back_windows(self) -> None:
        """Those of an agent that has been destroyed."""
        for peer in list(self._peers):
            peer.become(State.UNKNOWN)
            while peer.posted:
                posted = peer.posted.pop()
                peer.turns.appendleft((posted.job, iter([posted.window])))
                posted.job.leave(posted)
            if peer not in self._busy:
                del self._peers[peer]


def warn_of_staging(problem: Exception) -> None:
    log.warning("NIXL will stage a cache: %s", rdma.with_likely_cause(describe(problem), math.inf))


def on_device_of(place: Place) -> AbstractContextManager[None]:
    return cuda.on(place.area.device) if place.on_gpu else nullcontext()


def _read(agent: Agent, peer: Peer, window: Window) -> int:
    return agent.read(peer.name, window.source.area, window.target.area, window.pieces, window.longest)


def _read_now(agent: Agent, peer: Peer, window: Window) -> bool:
    try:
        read = _read(agent, peer, window)
        return any(agent.has_ended(read) for _ in range(MAX_POLLS_AT_ONCE))
    except Exception:  # the job that takes its place finds out why
        return False
