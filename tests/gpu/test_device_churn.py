"""Random transfers, cancels and cut links at once, over every kind of memory."""

import random

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.gpu import router
from support import gpus, internals
from support.contents import eventually, outcome_of
from support.gpus import GPU

LAYOUT = fsmkv.Layout(2, 4, 64, "bfloat16", 64)
BLOCKS, AT_ONCE = 6, 8


@pytest.mark.parametrize("rounds", [4, pytest.param(60, marks=pytest.mark.long)])
def test_each_success_has_the_right_bytes_and_nothing_is_left_held(gpu, prefill, decode, monkeypatch, rounds):
    monkeypatch.setattr(router, "SLOT_BYTES", 200_000)
    monkeypatch.setattr(router, "MAX_RECEIVE_BUFFER_BYTES", 5 << 19)
    chance, pool, successes = random.Random(rounds), BLOCKS * AT_ONCE, 0
    sources = [
        gpus.scramble(prefill.allocate(LAYOUT, pool, device=place), len(place)) for place in (GPU, "cpu")
    ]
    targets = [decode.allocate(LAYOUT, pool, device=place) for place in (GPU, GPU, "cpu")]
    for turn in range(rounds):
        moves = []
        for slot in range(AT_ONCE):
            key, source, target = f"{turn}-{slot}", chance.choice(sources), chance.choice(targets)
            sent, received = chance.sample(range(pool), BLOCKS), range(slot * BLOCKS, (slot + 1) * BLOCKS)
            pull = decode.pull(prefill.address, key, target, received, timeout=10)
            moves.append((prefill.offer(key, source, sent), pull, source, sent, target, received))
        for offer, pull, *_ in chance.sample(moves, 3):
            pull.wait(chance.random() / 200)
            chance.choice([offer, pull]).cancel()
        if turn % 3 == 2:
            outcome_of(decode.unlink(prefill.address, force=True))
        for offer, pull, source, sent, target, received in moves:
            assert outcome_of(pull).status in (Status.OK, Status.CANCELLED, Status.PEER_LOST), (
                pull.outcome.reason
            )
            offer.cancel()
            outcome_of(offer)
            if pull.outcome.ok:
                successes += 1
                assert (gpus.tokens(source, sent) == gpus.tokens(target, received)).all()
    assert successes >= rounds
    for each in map(internals.copy_engine, (prefill, decode)):
        eventually(
            lambda each=each: not (each.jobs._listeners or each.jobs._stops or each.gpu.launcher._running)
        )
        assert each.workers.filled_buffers() == []
