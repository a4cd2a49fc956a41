"""A producer in C, written from specs/signals.md, drives real transfers and races a relay."""

import mmap
import os
import time

import numpy as np
import pytest

from fsmkv.entities.signals import STEPS
from fsmkv.node.signals.words import SharedWords
from support.contents import LAYOUT, PATIENCE, UNTOUCHED, blank, eventually, outcome_of
from support.signals import Declarations, suffix_of

BLOCKS = 4
SHAPE = (LAYOUT.layers, BLOCKS, LAYOUT.kv, LAYOUT.kv_heads, LAYOUT.block_tokens, LAYOUT.head_dim)
BLOCK_BYTES = LAYOUT.block_bytes // LAYOUT.layers
LAYER_BYTES = BLOCKS * BLOCK_BYTES
TOKENS = BLOCKS * LAYOUT.block_tokens
SALT = 3
EXPECTED = (
    (np.arange(LAYOUT.layers * LAYER_BYTES) % 251 + SALT).astype(np.uint8).view(np.uint16).reshape(SHAPE)
)


@pytest.fixture
def transfer(prefill, decode, tmp_path):
    """An offer of blocks that only the C producer writes, the pull that waits for them, and its cache."""
    memory = np.memmap(tmp_path / "cache", np.uint16, "w+", shape=SHAPE)
    offer = prefill.offer("prompt", prefill.register(LAYOUT, list(memory)), range(BLOCKS), ready=False)
    target = blank(decode.allocate(LAYOUT, BLOCKS))
    return offer, decode.pull(prefill.address, "prompt", target, range(BLOCKS)), target.layers


def is_untouched(view):
    return (view.view(np.uint8) == UNTOUCHED).all()


def test_it_drives_a_transfer_layer_by_layer(words, start_c_producer, transfer, tmp_path):
    offer, pull, received = transfer
    with words.relay(LAYOUT) as relay:
        producer = start_c_producer(f"words {suffix_of(words)}", f"cache {tmp_path / 'cache'}")
        relay.watch(producer.pid)
        relay.follow(offer, step=1)
        producer.do("step", "layer 0", "layer 3", "step")  # another batch's
        for layer in range(LAYOUT.layers):
            assert pull.outcome is None
            assert all(map(is_untouched, received[layer:]))
            producer.do(f"fill {layer * LAYER_BYTES} {LAYER_BYTES} {SALT}", f"layer {layer}")
            eventually(lambda layer=layer: (received[layer] == EXPECTED[layer]).all())
        assert outcome_of(pull).ok
        assert outcome_of(offer).ok


def test_it_drives_a_transfer_chunk_by_chunk(queue, start_c_producer, transfer, tmp_path):
    offer, pull, received = transfer
    with queue.relay(LAYOUT) as relay:
        producer = start_c_producer(f"queue 3 {tmp_path}", f"cache {tmp_path / 'cache'}")
        relay.follow(offer, 5, since=time.monotonic(), end=TOKENS)
        for cached, tokens, written in [(0, 40, 2), (40, TOKENS - 40, BLOCKS)]:
            producer.do("batch", "chunk 2 0 7", f"chunk 5 {cached} {tokens}")
            for layer in range(LAYOUT.layers):
                assert pull.outcome is None
                assert is_untouched(received[layer][cached // LAYOUT.block_tokens :])
                producer.do(f"fill {layer * LAYER_BYTES} {written * BLOCK_BYTES} {SALT}", f"send {layer}")
                eventually(lambda at=layer, n=written: (received[at][:n] == EXPECTED[at, :n]).all())
        assert outcome_of(pull).ok
    assert (np.stack(received) == EXPECTED).all()


RACE_STEPS = 1_000_000
STRIDE = int(os.environ.get("FSMKV_RACE_STRIDE", "20"))  # `make signals-race` follows every step
WINDOW = 4


class Witness(Declarations):
    def __init__(self, step, truth, tally):
        super().__init__()
        self._step, self._truth, self._tally = step, truth, tally

    def ready(self, *, layers, end=None, last=False):
        if layers:
            is_early = self._truth[0] < self._step * LAYOUT.layers + layers
            self._tally["early" if is_early else "whole" if last else "partial"] += 1


@pytest.fixture
def slow_reader(monkeypatch):
    """Its loads are otherwise nanoseconds apart, and the producer would hardly ever write between them."""

    def read_layer(segment, read=SharedWords.read_layer):
        layer = read(segment)
        os.sched_yield()
        return layer

    monkeypatch.setattr(SharedWords, "read_layer", read_layer)


@pytest.mark.slow
@pytest.mark.usefixtures("slow_reader")
def test_a_million_racing_steps_across_the_wrap_never_report_a_layer_early(words, start_c_producer, tmp_path):
    (tmp_path / "truth").write_bytes(bytes(16))
    with (tmp_path / "truth").open("r+b") as file:
        truth = memoryview(mmap.mmap(file.fileno(), 16)).cast("q")
    tally = {"early": 0, "partial": 0, "whole": 0}
    steps = [s for s in range(RACE_STEPS) if s % STRIDE == STRIDE - 1 or (s + 50) % STEPS < 100]
    with words.relay(LAYOUT) as relay:
        producer = start_c_producer(f"words {suffix_of(words)}")
        relay.watch(producer.pid)
        producer.start(f"race {RACE_STEPS} {LAYOUT.layers} {tmp_path / 'truth'}")
        futures = []
        for step in steps:
            futures.append(relay.follow(Witness(step, truth, tally), step % STEPS))
            truth[1] = step + 1  # it may run up to the step that is now awaited
            if len(futures) == WINDOW:
                wait_while_reading(relay, futures.pop(0))
        for future in futures:
            future.result(PATIENCE)
    assert truth[0] == RACE_STEPS * LAYOUT.layers
    assert (tally["early"], tally["whole"]) == (0, len(steps))
    assert tally["partial"] > 0, "the relay never saw a step under way, so there was no race"


def wait_while_reading(relay, future):
    """Far more often than its own thread would."""
    while not future.done():
        relay._when_up_to_date(lambda: None)
    future.result()
