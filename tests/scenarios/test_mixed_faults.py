"""Every fault at once and at random, on pools that are reused the moment an outcome allows."""

import random
import time
from dataclasses import dataclass, field

import numpy as np
import pytest

import fsmkv
from fsmkv import Status
from support import resident
from support.contents import PATIENCE, bits, eventually

# A request of up to 8 blocks is up to 2 MiB, so that it spans frames and a fault can fall inside it.
LAYOUT = fsmkv.Layout(layers=4, kv_heads=4, head_dim=128, dtype="uint16", block_tokens=32)
POOL_BLOCKS = 48
REQUESTS = 400
FREE = 0


@dataclass
class Side:
    """A scheduler's view. A block holds one number throughout: its request's, or FREE."""

    engine: fsmkv.Engine
    cache: fsmkv.Cache
    free: list[int] = field(default_factory=lambda: list(range(POOL_BLOCKS)))
    held: dict[str, tuple[fsmkv.Operation, list[int]]] = field(default_factory=dict)
    statuses: dict[str, Status] = field(default_factory=dict)

    def take(self, count, chance):
        chance.shuffle(self.free)
        blocks, self.free = self.free[:count], self.free[count:]
        assert self.holds(blocks, FREE), "something was written to a block after its outcome"
        return blocks

    def fill(self, blocks, numbers, layers=slice(None)):
        for view in self.cache.layers[layers]:
            bits(view)[blocks] = np.reshape(numbers, (-1, 1, 1, 1, 1))

    def holds(self, blocks, numbers):
        expected = np.reshape(numbers, (-1, 1, 1, 1, 1)).astype("u2")
        return all((bits(view)[blocks] == expected).all() for view in self.cache.layers)

    def collect(self, timeout=0):
        for outcome in self.engine.poll(timeout):
            _, blocks = self.held.pop(outcome.key)
            assert not outcome.ok or self.holds(blocks, numbers_of(outcome.key, blocks)), outcome
            self.statuses[outcome.key] = outcome.status
            self.fill(blocks, FREE)
            self.free += blocks


def numbers_of(key, blocks):
    return 1 + (8 * int(key) + np.arange(len(blocks))) % 0xFFFF


def start_request(key, source, target, count, chance):
    """Returns the steps that are left for later."""
    sent, received = source.take(count, chance), target.take(count, chance)
    pushed, layered, queued = (chance.random() < 0.4 for _ in range(3))
    sending = {"ready": not layered, "timeout": chance.choice([0.003, 1.0, 1.0, 1.0])}
    receiving = {"ready": not queued, "timeout": chance.choice([0.003, 1.0, 1.0, 1.0])}
    if not layered:
        source.fill(sent, numbers_of(key, sent))
    if pushed:
        offer = source.engine.push(target.engine.address, key, source.cache, sent, **sending)
        pull = target.engine.expect(key, target.cache, received, **receiving)
    else:
        pull = target.engine.pull(source.engine.address, key, target.cache, received, **receiving)
        offer = source.engine.offer(key, source.cache, sent, **sending)
    source.held[key], target.held[key] = (offer, sent), (pull, received)

    def write(first, last):
        if key in source.held:
            source.fill(sent, numbers_of(key, sent), slice(first, last))
            offer.ready(layers=last, last=last == LAYOUT.layers)

    steps = [lambda: write(0, 1), lambda: write(1, 3), lambda: write(3, 4)] if layered else []
    faults = [
        offer.cancel,
        pull.cancel,
        lambda: source.engine.refuse(key),
        lambda: target.engine.decline(source.engine.address, key),
    ]
    if queued:
        steps.insert(chance.randint(0, len(steps)), pull.ready)
    if chance.random() < 0.4:
        steps.insert(chance.randint(0, len(steps)), chance.choice(faults))
    return steps


@pytest.mark.slow
def test_no_mix_of_faults_gives_wrong_bytes_a_second_outcome_or_a_leak(prefill, decode):
    chance = random.Random(0)
    sides = [Side(engine, engine.allocate(LAYOUT, POOL_BLOCKS)) for engine in (prefill, decode)]
    pending, started, patience = [], 0, time.monotonic() + 4 * PATIENCE
    while started < REQUESTS or pending or any(side.held for side in sides):
        assert time.monotonic() < patience, [side.held for side in sides]
        count = chance.randint(1, 8)
        if started < REQUESTS and all(len(side.free) >= count for side in sides):
            pending.append(start_request(str(started), *chance.sample(sides, 2), count, chance))
            started += 1
            if started % 50 == 0:
                one, other = chance.sample(sides, 2)
                assert one.engine.unlink(other.engine.address, force=True).wait(PATIENCE).ok
        if pending := [steps for steps in pending if steps]:
            chance.choice(pending).pop(0)()
        for side in sides:
            side.collect(0 if pending else 0.001)

    assert [len(side.statuses) for side in sides] == [REQUESTS, REQUESTS]
    assert set(sides[1].statuses.values()) > {Status.OK}
    for side in sides:
        eventually(lambda side=side: not resident.live_records(side.engine))
        assert side.holds(side.free, FREE)
        assert side.engine.stats()["open"] == 0
