"""What every transport must do, checked at the interface of `transports.base` with no engine above it."""

import asyncio
import errno
import os
import select
import socket

import attrs
import numpy as np
import pytest

from fsmkv import Layout, native
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent, Geometry
from fsmkv.runtime.views import physical_order
from fsmkv.transports import TRANSPORTS, memory
from fsmkv.transports.host import Host
from support.contents import PATIENCE, blank, is_blank_outside, scramble, tokens

SMALL = Layout(3, 2, 8, "bfloat16", 4)
LARGE = Layout(4, 8, 128, "bfloat16", 64)  # a block is 1 MiB
LARGE_BLOCKS = 192
LINK = 0


class Table:
    """The meeting of two hosts in one process."""

    link, is_local = LINK, True

    def __init__(self, dialing, heard, said, connections):
        self.dialing = dialing
        self.hear, self.say = heard.get, said.put
        self._connections = connections

    async def another_connection(self):
        if not self.dialing:
            return await self._connections.get()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            connection = socket.create_connection(listener.getsockname())
            self._connections.put_nowait(listener.accept()[0])
        return connection


@attrs.define
class TestCache:
    __test__ = False

    geometry: Geometry
    layers: tuple

    layout = property(lambda self: self.geometry.layout)
    blocks = property(lambda self: self.geometry.blocks)

    def extent(self, blocks, start, end):
        return Extent(self.geometry, np.array(blocks, "<u4").tobytes(), start, end, True)


class Side:
    def __init__(self, shared):
        self.host, self.shared = Host(), shared
        self.path = self.peer = None
        self.ended = {}

    def cache(self, layout, blocks, order="HND"):
        allocated = memory.allocate(layout, blocks, order, shared=self.shared)
        geometry = Geometry(
            max(self.host.memories, default=0) + 1, layout, blocks, physical_order(allocated.views[0])
        )
        self.host.add(geometry.id, allocated)
        self.path.expose(geometry.id)
        self.peer.path.attach(geometry)
        return TestCache(geometry, allocated.views)

    def read(self, job, source, target, *, answered=True):
        """Returns whether the peer had to send."""
        (part,) = plan.slices_between(
            target, *([token] * source.cache.layout.layers for token in (target.start, target.end))
        )
        read, write = plan.walks(source, target, part)
        needs_send = self.path.read(job, [read], [write])
        if needs_send and answered:
            self.peer.path.send(job + 1, job, [read])
        return needs_send

    def end_of(self, job):
        while job not in self.ended:
            assert select.select([self.host.workers], [], [], PATIENCE)[0]
            for number, error in self.host.workers.finished():
                assert number not in self.ended, "reported twice"
                self.ended[number] = error
        return self.ended[job]


def forbidden(*_):
    raise PermissionError(errno.EPERM, "process_vm_readv")


@pytest.fixture(params=["shm mapped", "shm private", "shm forbidden", "tcp"])
def way(request):
    return request.param


@pytest.fixture
def sides(way, monkeypatch):
    if way == "shm forbidden":
        monkeypatch.setattr(native, "remote_pool", forbidden)
    descriptors_before = len(os.listdir("/proc/self/fd"))
    one, other = Side(shared=way == "shm mapped"), Side(shared=way == "shm mapped")
    one.peer, other.peer = other, one

    async def meet():
        forth, back, connections = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        open_path = TRANSPORTS[way.split()[0]]
        return await asyncio.gather(
            open_path(Table(True, back, forth, connections), one.host),
            open_path(Table(False, forth, back, connections), other.host),
        )

    one.path, other.path = asyncio.run(meet())
    yield one, other
    for side in (one, other):
        side.path.close()
        side.host.close()
    assert len(os.listdir("/proc/self/fd")) <= descriptors_before


def large_extents(source, target):
    caches = scramble(source.cache(LARGE, LARGE_BLOCKS)), blank(target.cache(LARGE, LARGE_BLOCKS))
    return caches, [cache.extent(range(LARGE_BLOCKS), 0, LARGE_BLOCKS * 64) for cache in caches]


@pytest.mark.parametrize("reader", [0, 1])
def test_either_end_reads_exactly_a_range(sides, way, reader):
    target_side, source_side = sides[reader], sides[1 - reader]
    source = scramble(source_side.cache(SMALL, 8))
    target = blank(target_side.cache(attrs.evolve(SMALL, block_tokens=6), 8, "NHD"))
    was_sent = target_side.read(10, source.extent([5, 0, 7, 2], 0, 16), target.extent([4, 1, 6], 3, 14))
    assert target_side.end_of(10) == 0
    assert np.array_equal(tokens(target, [4, 1, 6], 3, 14), tokens(source, [5, 0, 7, 2], 3, 14))
    assert is_blank_outside(target, [4, 1, 6], 3, 14)
    assert was_sent == (way in ("tcp", "shm forbidden"))


def test_many_jobs_run_at_once_in_both_directions(sides):
    sources = [scramble(side.cache(SMALL, 200), seed) for seed, side in enumerate(sides)]
    targets = [blank(side.cache(SMALL, 200)) for side in sides]
    for block in range(200):
        for index, side in enumerate(sides):
            job = 10 + 4 * block + 2 * index
            side.read(job, sources[1 - index].extent([block], 0, 4), targets[index].extent([block], 0, 4))
    for index, side in enumerate(sides):
        assert [side.end_of(10 + 4 * block + 2 * index) for block in range(200)] == [0] * 200
        assert np.array_equal(tokens(targets[index], range(200)), tokens(sources[1 - index], range(200)))


def test_a_small_job_overtakes_a_large_one(sides):
    reader, source_side = sides
    (source, target), extents = large_extents(source_side, reader)
    small = source_side.cache(SMALL, 1).extent([0], 0, 4), reader.cache(SMALL, 1).extent([0], 0, 4)
    for job in (10, 12, 14, 16):
        reader.read(job, *extents)
    reader.read(20, *small)
    assert [reader.end_of(job) for job in (10, 12, 14, 16, 20)] == [0] * 5
    assert next(iter(reader.ended)) == 20
    assert all(map(np.array_equal, source.layers, target.layers))


def test_a_stopped_read_writes_nothing_after_its_report_and_the_path_goes_on(sides):
    reader, source_side = sides
    (source, target), extents = large_extents(source_side, reader)
    reader.read(10, *extents)
    reader.host.workers.stop(10)
    assert reader.end_of(10) in (errno.ECANCELED, 0)
    blank(target)
    other = blank(reader.cache(LARGE, LARGE_BLOCKS))
    reader.read(12, extents[0], attrs.evolve(extents[1], cache=other.geometry))
    assert reader.end_of(12) == 0
    assert all(map(np.array_equal, source.layers, other.layers))
    assert is_blank_outside(target)


def test_a_read_stops_with_no_help_from_the_source(sides):
    reader, source_side = sides
    _, extents = large_extents(source_side, reader)
    waits = reader.read(10, *extents, answered=False)
    reader.host.workers.stop(10)
    assert reader.end_of(10) in ((errno.ECANCELED,) if waits else (errno.ECANCELED, 0))


def test_a_stopped_send_ends_and_leaves_the_path_whole(sides):
    reader, source_side = sides
    (source, target), extents = large_extents(source_side, reader)
    (part,) = plan.slices_between(extents[1], (0,) * 4, (LARGE_BLOCKS * 64,) * 4)
    source_side.path.send(11, 10, plan.walks(*extents, part)[:1])
    source_side.host.workers.stop(11)
    assert source_side.end_of(11) in (errno.ECANCELED, 0)
    reader.read(12, *extents)
    assert reader.end_of(12) == 0
    assert all(map(np.array_equal, source.layers, target.layers))


@pytest.mark.parametrize("closer", [0, 1])
def test_closing_either_end_leaves_no_job_waiting(sides, closer):
    reader, source_side = sides
    _, extents = large_extents(source_side, reader)
    waits = reader.read(10, *extents, answered=False)
    sides[closer].path.close()
    assert (reader.end_of(10) != 0) == waits
    assert sides[1 - closer].end_of(LINK) != 0


def test_a_cache_that_was_detached_is_no_longer_read_in_place(sides):
    reader, source_side = sides
    source, target = scramble(source_side.cache(SMALL, 1)), reader.cache(SMALL, 1)
    reader.path.detach(source.geometry.id)
    assert reader.read(10, source.extent([0], 0, 4), target.extent([0], 0, 4))
    assert reader.end_of(10) == 0
    assert np.array_equal(tokens(source, [0]), tokens(target, [0]))
