"""Test a scheduler's handling of faults on simulated engines: `pytest examples/test_my_scheduler.py`."""

import pytest

import fsmkv
from fsmkv.testing import Faults, Simulation

LAYOUT = fsmkv.Layout(layers=2, kv_heads=2, head_dim=8, dtype="int32", block_tokens=4)
BLOCKS = 16
BLOCKS_A_REQUEST = 2


class DecodeScheduler:
    """The code under test. It is given an engine, so it runs on a real one unchanged."""

    def __init__(self, engine):
        self.engine = engine
        self.cache = engine.allocate(LAYOUT, BLOCKS)
        self.free = list(range(BLOCKS))
        self.loading = {}
        self.loaded = {}
        self.to_recompute = []

    def admit(self, key, source):
        self.loading[key] = [self.free.pop() for _ in range(BLOCKS_A_REQUEST)]
        self.engine.pull(source, key, self.cache, self.loading[key], timeout=5)

    def step(self):
        for outcome in self.engine.poll(timeout=0.01):
            blocks = self.loading.pop(outcome.key)
            if outcome.ok:
                self.loaded[outcome.key] = self.cache.layers[0][blocks]
            else:
                self.to_recompute.append(outcome.key)
            self.free += blocks


def offer_requests(prefill, count):
    """The blocks of request n are filled with n."""
    cache = prefill.allocate(LAYOUT, count * BLOCKS_A_REQUEST)
    for number in range(count):
        blocks = range(number * BLOCKS_A_REQUEST, (number + 1) * BLOCKS_A_REQUEST)
        cache.layers[0][blocks] = number
        prefill.offer(str(number), cache, blocks)


def test_a_request_is_recomputed_when_its_prefill_freezes():
    with Simulation() as simulation:
        prefill, scheduler = simulation.engine(), DecodeScheduler(simulation.engine())
        offer_requests(prefill, 1)
        simulation.pause(prefill)

        scheduler.admit("0", prefill.address)
        while scheduler.loading:
            scheduler.step()

        assert scheduler.to_recompute == ["0"]
        assert simulation.now > 4  # of virtual time: the test takes milliseconds


@pytest.mark.parametrize("seed", range(20))
def test_no_request_or_block_is_lost_under_random_faults(seed):
    faults = Faults(delay=0.1, cut=0.01, pause=0.002, failed_copy=0.02, cancel=0.01)
    with Simulation(seed, faults) as simulation:
        prefill, scheduler = simulation.engine(), DecodeScheduler(simulation.engine())
        offer_requests(prefill, 30)

        waiting = [str(number) for number in range(30)]
        while waiting or scheduler.loading:
            if waiting and scheduler.free:
                scheduler.admit(waiting.pop(), prefill.address)
            scheduler.step()

        assert len(scheduler.loaded) + len(scheduler.to_recompute) == 30
        assert all((kv == int(key)).all() for key, kv in scheduler.loaded.items())
        assert len(scheduler.free) == BLOCKS
