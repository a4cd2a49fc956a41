"""Packing a window of some walks into a buffer, and unpacking it."""

import errno
import itertools
import select

import attrs
import numpy as np
import pytest

from fsmkv.layout import plan
from fsmkv.testing.contract.rig import End
from fsmkv.testing.contract.suite import LARGE, SMALL
from fsmkv.transports.tcp import TcpTransport


@pytest.fixture
def end():
    end = End(TcpTransport, shared_memory=False, patience=20, checksum=True)
    yield end
    end.host.close()


def move(host, call, walks, offset, buffer, *, stop=False):
    heard = []
    number = call(walks, offset, memoryview(buffer), heard.append)
    if stop:
        host.jobs.stop(number)
    while not heard:
        assert select.select([host.jobs.fileno()], [], [], 20)[0]
        assert host.jobs.finished() == []
    (error,) = heard
    return error


def walks(source, target, start, stop):
    layout = target.cache.layout
    return plan.walks(source, target, plan.Slice(layout.own_layers, 0, layout.kv_heads, start, stop))


@pytest.mark.parametrize("step", [1, 37, 512, 1 << 20])
def test_windows_of_any_size_carry_a_range_in_any_order(end, step):
    source, target = end.cache(SMALL, 8).scramble(), end.cache(attrs.evolve(SMALL, block_tokens=6), 8, "NHD")
    held, wanted = source.extent([5, 0, 7, 2]), target.extent([4, 1, 6], 3, 14)
    read, write = walks(held, wanted, 3, 14)
    expected = source.tokens(held, 3, 14)
    edges = [*range(0, expected.nbytes, step), expected.nbytes]
    for offset, stop in reversed(list(itertools.pairwise(edges))):
        buffer = bytearray(stop - offset)
        assert move(end.host, end.host.pack, [read], offset, buffer) == 0
        assert move(end.host, end.host.unpack, [write], offset, buffer) == 0
    assert np.array_equal(target.tokens(wanted, 3, 14), expected)
    assert target.written() == expected.size


@pytest.mark.parametrize(("offset", "size"), [(1, SMALL.block_bytes), (SMALL.block_bytes, 1), (-1, 1)])
def test_a_window_outside_the_walks_is_refused(end, offset, size):
    extent = end.cache(SMALL, 1).extent()
    for call in end.host.pack, end.host.unpack:
        with pytest.raises(ValueError, match="outside the walks"):
            call(walks(extent, extent, 0, 4)[:1], offset, memoryview(bytearray(size)), print)


def test_a_window_can_be_stopped(end):
    extent = end.cache(LARGE, 8).extent()
    laps = walks(extent, extent, 0, 8 * LARGE.block_tokens) * 4
    buffer = np.empty(64 * LARGE.block_bytes, np.uint8)
    errors = {move(end.host, end.host.pack, laps, 0, buffer, stop=True) for _ in range(5)}
    assert errors - {0} == {errno.ECANCELED}
