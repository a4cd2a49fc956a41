"""Copies within one engine."""

import attrs
import numpy as np
import pytest

from fsmkv import Error, Layout, Status
from support.contents import LAYOUT, blank, is_blank_outside, outcome_of, scramble, tokens


@pytest.fixture
def engine(make_engine):
    return make_engine()


def test_a_range_is_copied_between_unlike_caches(engine):
    source = scramble(engine.allocate(LAYOUT, 4))
    target = blank(engine.allocate(attrs.evolve(LAYOUT, block_tokens=10), 8, order="NHD"))
    outcome = outcome_of(engine.copy("k", source, [3, 0], target, [7, 1, 2, 5], start=19, end=41))
    assert (outcome.kind, outcome.ok, outcome.nbytes) == ("copy", True, 22 * LAYOUT.token_bytes)
    assert np.array_equal(tokens(target, [7, 1, 2, 5], 19, 41), tokens(source, [3, 0], 19, 41))
    assert is_blank_outside(target, [7, 1, 2, 5], 19, 41)


def test_one_block_is_copied_to_many_in_its_own_cache(engine):
    cache = scramble(engine.allocate(LAYOUT, 4))
    assert outcome_of(engine.copy("k", cache, [2, 2, 2], cache, [0, 1, 3])).ok
    assert np.array_equal(tokens(cache, [0, 1, 3]), tokens(cache, [2, 2, 2]))


def test_a_block_may_not_be_written_twice_or_both_read_and_written(engine):
    cache = engine.allocate(LAYOUT, 4)
    with pytest.raises(Error, match="to_blocks lists block 1 twice"):
        engine.copy("k", cache, [0, 0], cache, [1, 1])
    with pytest.raises(Error, match="to_blocks lists block 1, which the same copy also reads"):
        engine.copy("k", cache, [0, 1], cache, [1, 2])


@pytest.mark.parametrize(
    ("change", "to_blocks", "status"),
    [({"dtype": "float16"}, [0, 1], Status.INCOMPATIBLE), ({}, [0], Status.INVALID)],
)
def test_caches_that_do_not_fit_give_an_outcome(engine, change, to_blocks, status):
    target = blank(engine.allocate(attrs.evolve(LAYOUT, **change), 2))
    assert (
        outcome_of(engine.copy("k", engine.allocate(LAYOUT, 2), [0, 1], target, to_blocks)).status is status
    )
    assert is_blank_outside(target)


def test_a_cancelled_copy_writes_nothing_after_its_outcome(engine):
    layout = Layout(4, 8, 128, "float16", 64)
    source, target = engine.allocate(layout, 1), engine.allocate(layout, 256, order="NHD")
    operation = engine.copy("k", source, [0] * 256, target, range(256))
    operation.cancel()
    assert outcome_of(operation).status in (Status.CANCELLED, Status.OK)
    blank(target)
    assert outcome_of(engine.copy("k", source, [0], target, [0])).ok
    assert is_blank_outside(target, [0])
