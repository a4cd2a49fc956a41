"""Packing a window of some plans into a buffer, and unpacking it."""

import errno
import itertools
import select

import attrs
import numpy as np
import pytest

from fsmkv.layout import plan
from fsmkv.testing.contract import LARGE, SMALL
from fsmkv.testing.contract.rig import End
from fsmkv.transports.tcp import TcpTransport


@pytest.fixture
def end():
    end = End(TcpTransport, shared_memory=False, patience=20, checksum=True)
    yield end
    end.copy_engine.close()


def move(jobs, call, plans, offset, buffer, *, stop=False):
    heard = []
    call(number := jobs.new_part(heard.append), plans, offset, memoryview(buffer))
    if stop:
        jobs.stop(number)
    while not heard:
        assert select.select([jobs], [], [], 20)[0]
        assert jobs.finished() == []
    (error,) = heard
    return error


def plans(source, target, start, stop):
    layout = target.cache.layout
    (pair,) = plan.plans_for(source, target, plan.Slice(layout.own_layers, 0, layout.kv_heads, start, stop))
    return pair


@pytest.mark.parametrize("step", [1, 37, 512, 1 << 20])
def test_windows_of_any_size_carry_a_range_in_any_order(end, step):
    source, target = end.cache(SMALL, 8).scramble(), end.cache(attrs.evolve(SMALL, block_tokens=6), 8, "NHD")
    held, wanted = source.extent([5, 0, 7, 2]), target.extent([4, 1, 6], 3, 14)
    read, write = plans(held, wanted, 3, 14)
    expected = source.tokens(held, 3, 14)
    edges = [*range(0, expected.nbytes, step), expected.nbytes]
    for offset, stop in reversed(list(itertools.pairwise(edges))):
        buffer = bytearray(stop - offset)
        assert move(end.copy_engine.jobs, end.copy_engine.pack, [read], offset, buffer) == 0
        assert move(end.copy_engine.jobs, end.copy_engine.unpack, [write], offset, buffer) == 0
    assert np.array_equal(target.tokens(wanted, 3, 14), expected)
    assert target.written() == expected.size


@pytest.mark.parametrize(("offset", "size"), [(1, SMALL.block_bytes), (SMALL.block_bytes, 1), (-1, 1)])
def test_a_window_outside_the_plans_is_refused(end, offset, size):
    extent = end.cache(SMALL, 1).extent()
    for call in end.copy_engine.pack, end.copy_engine.unpack:
        with pytest.raises(ValueError, match="outside the plans"):
            call(1, plans(extent, extent, 0, 4)[:1], offset, memoryview(bytearray(size)))


def test_a_window_can_be_stopped(end):
    extent = end.cache(LARGE, 8).extent()
    laps = plans(extent, extent, 0, 8 * LARGE.block_tokens) * 4
    buffer = np.empty(64 * LARGE.block_bytes, np.uint8)
    errors = {move(end.copy_engine.jobs, end.copy_engine.pack, laps, 0, buffer, stop=True) for _ in range(5)}
    assert errors - {0} == {errno.ECANCELED}
