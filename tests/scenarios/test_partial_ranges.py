"""Prefix hits, surplus blocks, and chunks that end inside a block."""

import pytest

from fsmkv import Layout, Status
from support import contents
from support.contents import LAYOUT, eventually
from support.marks import every_route_and_some_pushes, pull_only
from support.pairs import SENT, ends, succeed

PROMPT = [9, 2, 14, 5, 11, 0, 7, 3]
WIDE = Layout(layers=4, kv_heads=4, head_dim=16, dtype="bfloat16", block_tokens=64)


@pytest.mark.parametrize("length", [40, 48], ids=["inside-a-block", "at-a-boundary"])
def test_a_full_prefix_hit_moves_nothing_and_frees_the_source_at_once(pair, length):
    for end in (length, None):
        sending = pair.send("cached", SENT, end=length, aux=b"first token")
        sent, received = succeed(sending, pair.receive("cached", [], start=length, end=end))
        assert (sent.nbytes, received.nbytes, received.start, received.end) == (0, 0, length, length)
        assert received.aux == b"first token"
    pair.source.close()
    assert pair.target.is_blank_outside()


def test_an_empty_offer_meets_an_empty_request(pair):
    outcomes = succeed(pair.send("empty", []), pair.receive("empty", []))
    assert [outcome.nbytes for outcome in outcomes] == [0, 0]


def test_a_full_prefix_hit_still_waits_for_the_first_token(pair):
    sending, receiving = pair.send("cached", ready=False), pair.receive("cached", [], start=48, end=48)
    sending.ready(end=48)
    pair.assert_works()
    assert receiving.outcome is None
    sending.ready(aux=b"first token")
    assert succeed(sending, receiving)[1].aux == b"first token"


@every_route_and_some_pushes
def test_a_partial_prefix_hit_fills_only_what_is_missing(pair):
    for start, reserved in [
        (80, [4, 12, 1]),
        (80, [4, 12, 1, 8]),  # one to spare
        (85, [4, 12, 1]),  # the hit ends inside a block
        (127, [4, 12]),
        (128, [4]),
    ]:
        pair.target.blank()
        outcomes = succeed(pair.send("hit", PROMPT), pair.receive("hit", reserved, start=start))
        assert {outcome.nbytes for outcome in outcomes} == {(128 - start) * LAYOUT.token_bytes}
        assert pair.target.digest(reserved, start, 128) == pair.source.digest(
            [*PROMPT, 1][start // 16 :], start, 128
        )
        assert pair.target.is_blank_outside(reserved, start, 128)


@pull_only
def test_a_range_that_does_not_fit_fails_both_sides_and_writes_nothing(pair):
    for number, (reserved, asked) in enumerate(
        [
            ([4, 12], {"start": 80}),
            ([4, 12, 1, 8], {"start": 80, "end": 129}),
            ([4], {"start": 129}),
            (range(8), {"start": 15}),  # before the source's window
        ]
    ):
        key = f"misfit-{number}"
        for operation in pair.send(key, PROMPT[1:], start=16), pair.receive(key, reserved, **asked):
            ends(operation, Status.INVALID)
    assert pair.target.is_blank_outside()


def write_tokens(cache, finished, blocks, start, end):
    """As prefill does: until then, the rest of a shared block holds something else."""
    for view, final in zip(cache.layers, finished.layers, strict=True):
        for token in range(start, end):
            place = blocks[token // 64], slice(None), slice(None), token % 64
            contents.bits(view)[place] = contents.bits(final)[place]


@every_route_and_some_pushes
@pytest.mark.parametrize("receiver_layout", [WIDE, LAYOUT], ids=["same-blocks", "smaller-blocks"])
def test_chunks_that_end_inside_blocks_all_arrive_and_success_waits_for_the_last(pair, receiver_layout):
    source, finished = pair.prefill.source(8, WIDE, seed=1), pair.prefill.source(8, WIDE, seed=2)
    target = pair.decode.target(20, receiver_layout)
    sent, received = [6, 1, 4, 2], list(range(19, 3, -1))
    sending = pair.send("chunked", [], cache=source, ready=False)
    receiving = pair.receive("chunked", received, cache=target)
    for start, end, appended in [(0, 100, [6, 1]), (100, 200, [4, 2]), (200, 250, [])]:
        assert receiving.outcome is sending.outcome is None
        pair.prefill.apply(write_tokens, source, finished, sent, start, end)
        sending.ready(blocks=appended, end=end, last=end == 250)
        expected = finished.digest(sent, 0, end)
        eventually(lambda end=end, expected=expected: target.digest(received, 0, end) == expected)
        assert target.is_blank_outside(received, 0, end)
    assert {(outcome.end, outcome.nbytes) for outcome in succeed(sending, receiving)} == {
        (250, 250 * WIDE.token_bytes)
    }


def declare_token_by_token(operation, count):
    for end in range(1, count + 1):
        operation.ready(end=end, last=end == count)


@pull_only
def test_a_thousand_chunks_of_one_token_all_arrive(pair):
    source, target, blocks = pair.prefill.source(16, WIDE), pair.decode.target(64), range(63)
    sending = pair.send("trickle", range(16), cache=source, ready=False)
    receiving = pair.receive("trickle", blocks, cache=target)
    receiving.await_state("MATCHED")
    pair.prefill.apply(declare_token_by_token, sending, 1000)
    succeed(sending, receiving)
    assert target.digest(blocks, 0, 1000) == source.digest(range(16), 0, 1000)
    assert target.is_blank_outside(blocks, 0, 1000)


@pull_only
def test_a_receiver_that_wants_only_the_first_chunk_still_waits_for_the_last(pair):
    sending, receiving = pair.send("chunked", PROMPT, ready=False), pair.receive("chunked", [1, 2], end=20)
    sending.ready(end=50)
    eventually(lambda: pair.has_arrived(PROMPT, [1, 2], 0, 20))
    pair.assert_works()
    assert receiving.outcome is None
    sending.cancel()
    ends(receiving, Status.CANCELLED)
    assert pair.target.is_blank_outside([1, 2], 0, 20)


@pull_only
def test_a_last_chunk_that_falls_short_of_the_request_fails_both_sides(pair):
    sending, receiving = pair.send("short", PROMPT, ready=False), pair.receive("short", PROMPT, end=100)
    sending.ready(end=50)
    sending.ready(end=99, last=True)
    ends(receiving, Status.INVALID, naming=["100", "99"])
    ends(sending, Status.INVALID)
