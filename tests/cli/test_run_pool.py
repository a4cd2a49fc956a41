"""The block allocator never hands out a block in use, and finds the prefixes that it still holds."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from fsmkv.cli.run.blocks import BlockPool


def serve(pool, names):
    allocation = pool.allocate(len(names), names)
    pool.release(allocation)
    return allocation


def test_an_allocation_waits_until_enough_blocks_are_released():
    pool = BlockPool(4, "seed")
    first = pool.allocate(3)
    assert pool.allocate(2) is None
    pool.release(first)
    assert sorted(pool.allocate(4).blocks) == [0, 1, 2, 3]


def test_a_prefix_is_shared_while_in_use_and_after():
    pool = BlockPool(8, "seed")
    first = pool.allocate(3, [1, 2, 3])
    second = serve(pool, [1, 2, 4])
    pool.release(first)
    assert (second.hits, second.blocks[:2]) == (2, first.blocks[:2])
    assert serve(pool, [1, 2, 3]).blocks == first.blocks


def test_a_prompts_tail_is_evicted_before_its_head():
    pool = BlockPool(4, "seed")
    serve(pool, [1, 2, 3])
    serve(pool, [7, 8])
    assert serve(pool, [1, 2, 3]).hits == 2


def test_forgotten_blocks_are_no_hit_and_their_sharers_can_tell():
    pool = BlockPool(8, "seed")
    first, second = pool.allocate(2, [1, 2]), pool.allocate(3, [1, 2, 3])
    assert not pool.lost_prefix(second)
    pool.forget(first.blocks[1:])
    assert pool.lost_prefix(second)
    assert pool.allocate(3, [1, 2, 3]).hits == 1


def hits_when_served(prompts, size, at_once):
    """Serve in order, and hold the pool to a record of what each block was last given to hold."""
    pool, open_allocations, held, hits = BlockPool(size, "seed"), deque(), {}, []
    for prompt in prompts:
        names = [hash(tuple(prompt[: length + 1])) for length in range(len(prompt))]
        while len(open_allocations) == at_once or (allocation := pool.allocate(len(names), names)) is None:
            pool.release(open_allocations.popleft())
        fresh = allocation.blocks[allocation.hits :]
        assert not set(fresh) & {block for other in open_allocations for block in other.blocks}
        held.update(zip(fresh, names[allocation.hits :], strict=True))
        assert [held[block] for block in allocation.blocks] == names
        open_allocations.append(allocation)
        hits.append(allocation.hits)
    return hits


@given(
    prompts=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), max_size=40),
    size=st.integers(5, 20),
    at_once=st.integers(2, 8),
)
def test_hits_do_not_depend_on_how_many_allocations_are_open(prompts, size, at_once):
    assert hits_when_served(prompts, size, at_once) == hits_when_served(prompts, size, 1)
