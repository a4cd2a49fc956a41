"""Transfers that run while prefill does."""

import tracemalloc

import numpy as np
import pytest

from fsmkv import Error, Layout, Status
from support import clock
from support.contents import LAYOUT, blank, eventually, is_blank_outside, outcome_of, scramble, tokens


@pytest.fixture
def source(prefill):
    return scramble(prefill.allocate(LAYOUT, 8))


@pytest.fixture
def target(decode):
    return blank(decode.allocate(LAYOUT, 8))


def arrived(source, target, blocks):
    """For each layer, how many leading tokens are at the target."""
    same = (tokens(source, blocks) == tokens(target, blocks)).all(axis=(1, 2, 4))
    return np.cumprod(same, axis=1).sum(axis=1).tolist()


@pytest.mark.parametrize("pushed", [False, True])
def test_layers_and_chunks_move_as_they_are_declared(prefill, decode, source, target, pushed):
    blocks = [3, 1, 6, 0]
    if pushed:
        offer, pull = (
            prefill.push(decode.address, "k", source, [3, 1], ready=False),
            decode.expect("k", target, blocks),
        )
    else:
        offer = prefill.offer("k", source, [3, 1], ready=False)
        pull = decode.pull(prefill.address, "k", target, blocks)
    eventually(lambda: pull.state == "MATCHED")
    assert is_blank_outside(target)
    for declared, expected in [
        ({"layers": 1, "end": 20}, [20, 0, 0, 0]),
        ({"end": 20}, [20, 20, 20, 20]),
        ({"layers": 3, "end": 45, "blocks": [6]}, [45, 45, 45, 20]),
        ({"layers": 1}, [48, 45, 45, 20]),
        ({"layers": 4, "end": 10}, [48, 45, 45, 20]),
    ]:
        offer.ready(**declared)
        eventually(lambda expected=expected: arrived(source, target, blocks) == expected)
        assert pull.outcome is None
    offer.ready(blocks=[0], end=50, last=True, aux=b"late")
    outcome = outcome_of(pull)
    assert (outcome.ok, outcome.end, outcome.aux, outcome.nbytes) == (
        True,
        50,
        b"late",
        50 * LAYOUT.token_bytes,
    )
    assert arrived(source, target, blocks) == [50] * 4
    assert is_blank_outside(target, blocks, 0, 50)
    assert outcome_of(offer).ok


def test_no_pull_succeeds_before_the_last_call_though_all_is_written(prefill, decode, source, target):
    offer = prefill.offer("k", source, [0], ready=False)
    offer.ready(layers=4, end=16)
    pull = decode.pull(prefill.address, "k", target, [0], end=16)
    eventually(lambda: arrived(source, target, [0]) == [16] * 4)
    assert pull.wait(0.1) is None
    offer.cancel()
    assert outcome_of(pull).status is Status.CANCELLED


def test_the_lease_starts_at_the_last_call(make_engine, transport):
    prefill = make_engine(transport=transport, lease=0.1)
    offer = prefill.offer("k", prefill.allocate(LAYOUT, 1), [0], ready=False, timeout=30)
    assert offer.wait(0.4) is None
    offer.ready()
    assert outcome_of(offer).status is Status.EXPIRED


def test_a_queued_pull_gets_its_blocks_and_start_later(prefill, decode, source, target):
    offer = prefill.offer("k", source, [0, 1, 2], end=40)
    pull = decode.pull(prefill.address, "k", target, [], ready=False, timeout=0.2)
    eventually(lambda: offer.state == "SERVING")
    assert pull.wait(0.4) is None, "its timeout has not started"
    with clock.stopped():
        pull.ready(blocks=[1, 2], start=20)
        assert (outcome_of(pull).ok, pull.outcome.start, pull.outcome.end) == (True, 20, 40)
    assert np.array_equal(tokens(target, [1, 2], 20, 40), tokens(source, [1, 2], 20, 40))
    assert is_blank_outside(target, [1, 2], 20, 40)


def test_a_queued_full_prefix_hit_waits_for_its_call(prefill, decode, source, target):
    offer = prefill.offer("k", source, [0])
    pull = decode.pull(prefill.address, "k", target, [], start=16, ready=False)
    eventually(lambda: pull.state == "MATCHED")
    assert offer.wait(0.05) is None
    pull.ready()
    assert outcome_of(pull).ok


def test_a_receiver_can_make_room_chunk_by_chunk(prefill, decode, source, target):
    prefill.offer("k", source, [0, 1, 2], end=40)
    pull = decode.pull(prefill.address, "k", target, [0], ready=False)
    pull.ready(layers=2, end=10)
    eventually(lambda: arrived(source, target, [0, 1, 2]) == [10, 10, 0, 0])
    pull.ready(blocks=[1], end=32)
    eventually(lambda: arrived(source, target, [0, 1, 2]) == [32] * 4)
    assert pull.outcome is None
    pull.ready(blocks=[2])
    assert (outcome_of(pull).ok, pull.outcome.end) == (True, 40)
    assert arrived(source, target, [0, 1, 2]) == [40] * 4


def test_room_beyond_a_pulls_end_does_not_move_that_end(prefill, decode, source, target):
    prefill.offer("k", source, [0, 1])
    pull = decode.pull(prefill.address, "k", target, [0, 1], end=20, ready=False)
    pull.ready(end=32)
    assert (outcome_of(pull).ok, pull.outcome.end) == (True, 20)
    assert is_blank_outside(target, [0, 1], 0, 20)


def test_a_source_that_outgrows_the_receivers_blocks_is_invalid(prefill, decode, source, target):
    offer = prefill.offer("k", source, [0], ready=False)
    pull = decode.pull(prefill.address, "k", target, [0])
    offer.ready(blocks=[1], end=17)
    assert outcome_of(pull).status is outcome_of(offer).status is Status.INVALID


def test_several_caches_are_declared_together(prefill, decode, source, target):
    offer = prefill.offer("k", [source, source], [[0], []], ready=False)
    pull = decode.pull(prefill.address, "k", [target, target], [[0], [4]])
    offer.ready(layers=2)
    eventually(lambda: arrived(source, target, [0]) == [16, 16, 0, 0])
    offer.ready(blocks=[[], [4]])
    assert outcome_of(pull).ok
    assert arrived(source, target, [0, 4]) == [32] * 4


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"blocks": [1], "layers": 1}, "block 1 twice"),
        ({"blocks": [8]}, "out of range"),
        ({"layers": 5}, "layers must be from 0 to 4"),
        ({"end": 33}, "end=33 is past the blocks"),
        ({"end": 33, "last": True}, "end=33 is past the blocks"),
        ({"end": 19, "last": True}, "already declared"),
        ({"start": 16}, "start=16 comes too late"),
        ({"aux": "text"}, "aux must be bytes"),
    ],
)
def test_a_mistaken_call_raises_and_changes_nothing(prefill, decode, source, target, mistake, words):
    offer = prefill.offer("k", source, [0, 1], ready=False)
    offer.ready(end=20)
    with pytest.raises(Error, match=words):
        offer.ready(**mistake)
    offer.ready()
    assert outcome_of(decode.pull(prefill.address, "k", target, [0, 1])).end == 32
    assert arrived(source, target, [0, 1]) == [32] * 4


def test_after_the_last_call_only_a_bare_one_is_allowed_and_after_the_end_any(prefill, source):
    offer = prefill.offer("k", source, [0], ready=False)
    offer.ready()
    offer.ready()
    with pytest.raises(Error, match="after the last"):
        offer.ready(blocks=[1])
    with pytest.raises(Error, match="ready=False"):
        prefill.offer("other", source, [0]).ready()
    offer.cancel()
    assert outcome_of(offer).status is Status.CANCELLED
    offer.ready(blocks=[1])


def test_a_ready_copies_none_of_the_blocks_that_came_before_it(make_engine):
    engine, count = make_engine(), 1 << 16
    cache = engine.allocate(Layout(1, 1, 1, "uint8", 1), count + 64)
    offer, peaks = engine.offer("k", cache, range(count), ready=False), []
    for block in range(count, count + 64):
        tracemalloc.start()
        offer.ready(blocks=[block], end=block + 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert sorted(peaks)[len(peaks) // 2] < count // 4
