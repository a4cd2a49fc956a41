"""What strides are said to overlap, against a count of every byte."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from fsmkv import Error
from fsmkv.layout import footprint
from fsmkv.layout.footprint import AddressMap, Footprint


def random_cache(chance):
    """Its footprint, and the bytes of each block."""
    shape = [chance.randint(1, most) for most in (4, 2, 2, 3, 3)]
    itemsize, longest = chance.choice([1, 2, 4]), chance.choice([8, 60, 400, 3000])

    def new_strides():
        return [chance.randint(-longest, longest) * chance.choice([1, itemsize]) for _ in shape]

    usual, indices = new_strides(), np.indices(shape).reshape(5, shape[0], -1)
    layers = [
        (10**6 + chance.randrange(longest), chance.choice([usual, usual, new_strides()]))
        for _ in range(chance.randint(1, 3))
    ]
    elements = np.hstack([address + np.tensordot(strides, indices, 1) for address, strides in layers])
    covered = (elements[..., None] + np.arange(itemsize)).reshape(shape[0], -1)
    return Footprint(shape, itemsize, layers), covered


def test_an_overlap_is_found_just_if_a_byte_is_covered_twice():
    chance, results = random.Random(0), Counter()
    for _ in range(1000):
        cache, covered = random_cache(chance)
        overlap = cache.overlap()
        assert bool(overlap) == (np.unique(covered).size < covered.size)
        results[overlap and overlap[:3]] += 1
    assert min(results[kind] for kind in (None, "lay", "two")) > 50


def test_blocks_are_shared_just_if_they_have_a_byte_in_common():
    chance, results = random.Random(1), Counter()
    while results.total() < 400:
        (one, here), (other, there) = random_cache(chance), random_cache(chance)
        if here.size * there.size > 5000:
            continue
        for block, other_block in itertools.product(range(len(here)), range(len(there))):
            is_shared = bool(np.intersect1d(here[block], there[other_block]).size)
            found = set(one.blocks_under([block], other))
            assert bool(found & {(block, other_block), (block, None)}) == is_shared
            results[is_shared] += 1
    assert min(results[True], results[False]) > 50


def test_caches_that_share_a_byte_are_neighbours_for_as_long_as_both_are_open():
    chance, address_map, caches, meetings = random.Random(2), AddressMap(), {}, Counter()
    for number in range(200):
        new, covered = random_cache(chance)
        address_map.add(number, new)
        for old, its_bytes in caches.values():
            is_shared = not its_bytes.isdisjoint(covered.ravel().tolist())
            assert (old in new.neighbours) == (new in old.neighbours) >= is_shared
            meetings[old in new.neighbours] += 1
        caches[number] = new, set(covered.ravel().tolist())
        if len(caches) > 8:
            address_map.remove(leaving := chance.choice(list(caches)))
            gone, _ = caches.pop(leaving)
            assert not any(gone in each.neighbours for each, _ in caches.values())
    assert min(meetings[True], meetings[False]) > 50


@pytest.mark.slow
@pytest.mark.parametrize(("place", "padding"), [(0, 0), (1, 0), (1, 6), (2, 6), (4, 0), (5, 6)])
def test_layers_that_interleave_on_any_axis_take_few_steps(monkeypatch, place, padding):
    monkeypatch.setattr(footprint, "MAX_OVERLAP_STEPS", 20_000)
    shape = [4_000_000, 2, 8, 16, 128]
    sizes, strides = [*shape[:place], 1024, *shape[place:]], [2]
    for size in sizes[:0:-1]:
        strides.insert(0, strides[0] * size + padding)
    step = strides.pop(place)
    layers = [(4096 + layer * step, strides) for layer in range(1024)]
    assert Footprint(shape, 2, layers).overlap() is None
    layers[700] = layers[3][0] + 1, strides
    assert "layers[3] and layers[700]" in Footprint(shape, 2, layers).overlap()


def test_a_search_that_would_not_end_is_given_up(monkeypatch):
    monkeypatch.setattr(footprint, "MAX_OVERLAP_STEPS", 1000)
    with pytest.raises(Error, match="too irregular"):
        Footprint([10**6, 1, 1, 10**6, 1], 1, [(0, [10**6 + 3, 0, 0, 10**6 + 1, 0])]).overlap()
