"""An operation does the same work, and takes the same memory, in an engine ten times the size.

Work is counted in lines of the engine's Python, on simulated engines, so that no clock is involved.
"""

import contextlib
import gc
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fsmkv
from fsmkv.testing import Simulation

LAYOUT = fsmkv.Layout(layers=2, kv_heads=1, head_dim=4, dtype="uint8", block_tokens=4)
ENGINE = tuple(
    str(Path(fsmkv.__file__).with_name(folder)) for folder in ("layout", "entities", "handlers", "runtime")
)


def lines_run_by(action):
    count = 0

    def count_lines(frame, event, _):
        nonlocal count
        count += event == "line"
        return count_lines if frame.f_code.co_filename.startswith(ENGINE) else None

    before = sys.gettrace()
    sys.settrace(count_lines)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


class Servers:
    def __init__(self, blocks):
        self.simulation = Simulation()
        self.prefill, self.decode = self.simulation.engine(), self.simulation.engine()
        self.source, self.target = self.prefill.allocate(LAYOUT, blocks), self.decode.allocate(LAYOUT, blocks)
        self.kept = []
        self.transfer()

    def transfer(self, source=None, target=None, blocks=(0,)):
        offer = self.prefill.offer("probe", source or self.source, blocks)
        assert self.decode.pull(self.prefill.address, "probe", target or self.target, blocks).wait().ok
        assert offer.wait().ok

    def peers(self, count):
        peers = [self.simulation.engine() for _ in range(count)]
        for engine in self.prefill, self.decode:
            assert engine.link([peer.address for peer in peers]).wait().ok
        return peers


# Each grows the servers to a size, and returns an action and the number of units of work in it.


def open_operations(servers, size):
    for block in range(1, size):
        servers.prefill.offer(f"unread-{block}", servers.source, [block])
        servers.decode.pull(servers.prefill.address, f"awaited-{block}", servers.target, [block])
    servers.simulation.run(0.01)
    return servers.transfer, 1


def peers(servers, size):
    servers.peers(size // 2)
    return servers.transfer, 1


def receivers(servers, size):
    engines = {peer: peer.allocate(LAYOUT, 1) for peer in servers.peers(size // 2)}

    def push_to_all():
        addresses = [peer.address for peer in engines]
        push = servers.prefill.push(addresses, "key", servers.source, [0], receivers=len(engines))
        for peer, cache in engines.items():
            peer.expect("key", cache, [0])
        assert push.wait().ok

    return push_to_all, len(engines)


def caches_whose_layers_lie_among_each_other(servers, size):
    """As those of many requests do on the heap."""
    memory = np.zeros((LAYOUT.layers, size + 1, 1, 2, 1, 4, 4), np.uint8)
    for index in range(size):
        servers.kept.append(servers.decode.register(LAYOUT, list(memory[:, index])))
        servers.decode.pull(servers.prefill.address, f"awaited-{index}", servers.kept[-1], [0])
    servers.simulation.run(0.01)

    def use_another():
        cache = servers.decode.register(LAYOUT, list(memory[:, size]))
        servers.transfer(target=cache)
        cache.close()

    return use_another, 1


def interleaved_caches_in_one_transfer(servers, size):
    def named(engine):
        memory = np.zeros((LAYOUT.layers, 2, size // 5, 2, 1, 4, 4), np.uint8)
        return {str(index): engine.register(LAYOUT, memory[:, :, index]) for index in range(size // 5)}

    sources, targets = named(servers.prefill), named(servers.decode)
    blocks = {name: [0] for name in sources}
    servers.transfer(sources, targets, blocks)
    return lambda: servers.transfer(sources, targets, blocks), len(blocks)


def tokens(servers, size):
    return lambda: servers.transfer(blocks=list(range(size))), size


def chunks(servers, size):
    offer = servers.prefill.offer("key", servers.source, [], ready=False)
    servers.decode.pull(servers.prefill.address, "key", servers.target, range(size))

    def write(block):
        offer.ready(blocks=[block], end=(block + 1) * LAYOUT.block_tokens)
        servers.simulation.run(0.002)

    for block in range(size - 1):
        write(block)
    return lambda: write(size - 1), 1


def work_of(growth, size):
    action, units = growth(Servers(size), size)
    return lines_run_by(action) / units


def memory_of(growth, size):
    servers = Servers(size)
    gc.collect()  # which empties the free lists, whose objects would not be counted
    with contextlib.ExitStack() as cleanup:
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        growth(servers, size)
        blocks = tracemalloc.take_snapshot().traces
    return sum(block.size for block in blocks if block.traceback[0].filename.startswith(ENGINE)) / size


@pytest.mark.parametrize(
    "growth",
    [
        open_operations,
        peers,
        receivers,
        caches_whose_layers_lie_among_each_other,
        interleaved_caches_in_one_transfer,
        tokens,
        chunks,
    ],
)
def test_the_work_for_each_stays_flat(growth):
    assert 0 < work_of(growth, 200) < 1.02 * work_of(growth, 20)


@pytest.mark.parametrize("growth", [open_operations, peers, caches_whose_layers_lie_among_each_other, chunks])
def test_the_memory_for_each_stays_flat(growth):
    assert 0 < memory_of(growth, 200) < 1.2 * memory_of(growth, 20)
