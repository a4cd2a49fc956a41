"""No operation may write tokens that another open one reads or writes."""

import itertools
import random
import sys
import tracemalloc

import pytest

import fsmkv
from fsmkv import Error, Transceiver
from fsmkv.testing import Simulation
from support.contents import LAYOUT, outcome_of, scramble, tokens

NOWHERE = "nowhere:1"


@pytest.fixture
def simulation():
    with Simulation() as simulation:
        yield simulation


@pytest.fixture
def engine(simulation):
    return simulation.engine()


@pytest.fixture
def cache(engine):
    return engine.allocate(LAYOUT, 8)


def begin(engine, how, key, cache, blocks, **options):
    """An operation that stays open for as long as no time passes."""
    spare = engine.allocate(LAYOUT, 8), range(len(blocks))
    return {
        "offer": lambda: engine.offer(key, cache, blocks, **options),
        "push": lambda: engine.push(NOWHERE, key, cache, blocks, **options),
        "copy from": lambda: engine.copy(key, cache, blocks, *spare, **options),
        "pull": lambda: engine.pull(NOWHERE, key, cache, blocks, **options),
        "expect": lambda: engine.expect(key, cache, blocks, **options),
        "copy to": lambda: engine.copy(key, *spare, cache, blocks, **options),
    }[how]()


READERS, WRITERS = ("offer", "push", "copy from"), ("pull", "expect", "copy to")


@pytest.mark.parametrize("second", READERS + WRITERS)
@pytest.mark.parametrize("first", READERS + WRITERS)
def test_only_readers_may_share_a_block(engine, cache, first, second):
    earlier = begin(engine, first, "earlier", cache, [1, 2])
    if first in WRITERS or second in WRITERS:
        with pytest.raises(Error, match=r"key 'earlier' is still open.* block 2"):
            begin(engine, second, "later", cache, [3, 2])
        assert engine.stats()["open"] == 1
        earlier.cancel()
        outcome_of(earlier)
    assert begin(engine, second, "later", cache, [3, 2]).outcome is None


def test_two_pulls_fill_different_tokens_of_one_block(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 2)), decode.allocate(LAYOUT, 1)
    pulls = [
        decode.pull(prefill.address, "front", target, [0], end=5),
        decode.pull(prefill.address, "back", target, [0], start=5),
    ]
    prefill.offer("front", source, [0])
    prefill.offer("back", source, [1])
    assert all(outcome_of(pull).ok for pull in pulls)
    assert (tokens(target, [0], 0, 5) == tokens(source, [0], 0, 5)).all()
    assert (tokens(target, [0], 5) == tokens(source, [1], 5)).all()


def test_it_agrees_with_a_count_of_every_token(engine, cache):
    chance, used, refused = random.Random(0), {}, 0
    for number in range(3000):
        if used and chance.random() < 0.4:
            operation = chance.choice(list(used))
            operation.cancel()
            outcome_of(operation)
            del used[operation]
        blocks, writes = chance.sample(range(8), chance.randint(1, 3)), chance.random() < 0.5
        offset = chance.choice([0, 0, 3, 8])
        end = chance.randint(offset, 16 * len(blocks)) if chance.random() < 0.7 else 16 * len(blocks)
        cells = {(blocks[token // 16], token % 16) for token in range(offset, end)}
        rivals = [
            other.key for other, (theirs, wrote) in used.items() if (writes or wrote) and cells & theirs
        ]
        call = engine.expect if writes else engine.offer
        if rivals:
            with pytest.raises(Error, match="|".join(map(repr, rivals))):
                call(f"k{number}", cache, blocks, start=32 + offset, end=32 + end)
            refused += 1
        else:
            used[call(f"k{number}", cache, blocks, start=32 + offset, end=32 + end)] = cells, writes
    assert 500 < refused < 2500


def test_a_refused_ready_changes_nothing(engine, cache):
    engine.offer("held", cache, [2])
    pull = engine.expect("growing", cache, [0], ready=False)
    with pytest.raises(Error, match="'held'"):
        pull.ready(blocks=[1, 2])
    with pytest.raises(Error, match="past the blocks"):
        pull.ready(blocks=[1], end=1000)
    engine.expect("free", cache, [1])
    pull.ready(blocks=[3])
    for block in 0, 3:
        with pytest.raises(Error, match="'growing'"):
            engine.offer("k", cache, [block])


def test_a_pull_holds_only_the_range_that_its_ready_leaves_it(engine, cache):
    engine.expect("k", cache, [0, 1], ready=False).ready(start=4, end=20, last=True)
    engine.expect("before", cache, [0], end=4)
    engine.expect("after", cache, [1], start=20)
    with pytest.raises(Error, match="'k'"):
        engine.offer("within", cache, [1], end=4)


def test_an_offer_holds_what_it_has_declared_and_the_rest_can_still_be_filled(engine, cache):
    offer = engine.offer("k", cache, [0, 1], ready=False)
    offer.ready(layers=1, end=16)
    with pytest.raises(Error, match="'k'"):
        engine.expect("declared", cache, [0])
    filling = engine.copy("filling", cache, [5], cache, [1])
    with pytest.raises(Error, match="'filling'"):
        offer.ready()
    assert outcome_of(filling).ok
    offer.ready()
    with pytest.raises(Error, match="'k'"):
        engine.expect("declared", cache, [1])


def test_a_rank_holds_its_blocks_until_its_group_has_decided(simulation, engine, cache):
    source, absent = simulation.engine(), simulation.engine()
    source.offer("k", source.allocate(LAYOUT, 1), [0])
    pull = Transceiver(engine, [engine.address, absent.address]).pull(source.address, "k", cache, [0])
    simulation.run(1)
    assert pull.state == "VOTED"
    with pytest.raises(Error, match="'k'"):
        engine.expect("other", cache, [0])


@pytest.mark.parametrize("block_tokens", [1, 1 << 14], ids=["a block each", "one block for all"])
def test_the_work_does_not_grow_with_the_number_open(block_tokens):
    def lines_run(work):
        lines = itertools.count()

        def trace(frame, *_):
            if frame.f_code.co_filename.endswith("holds.py"):
                next(lines)
                return trace
            return None

        sys.settrace(trace)
        try:
            work()
        finally:
            sys.settrace(None)
        return next(lines)

    def expect(token):
        return engine.expect(f"k{token}", cache, [token // block_tokens], start=token, end=token + 1)

    with fsmkv.Engine(transport="tcp") as engine:
        cache = engine.allocate(fsmkv.Layout(1, 1, 1, "int8", block_tokens), (1 << 14) // block_tokens)
        expect(1)
        beside_one = lines_run(lambda: expect(0).cancel())
        for token in range(2, 2000):
            expect(token)
        assert 0 < lines_run(lambda: expect(0).cancel()) == beside_one


def test_an_ended_operation_leaves_nothing_held(make_engine):
    engine = make_engine(transport="tcp")
    cache = engine.allocate(fsmkv.Layout(1, 1, 1, "int8", 2), 50_000)
    tracemalloc.start()
    try:
        kept = engine.expect("k", cache, range(50_000), start=1)
        kept.cancel()
        outcome_of(kept)
        traces = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/holds.py")]).traces
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in traces) < 4096
