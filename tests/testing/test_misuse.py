"""A simulation finds a caller that writes to the engine's blocks, or leaves something behind."""

import contextlib
import tempfile

import numpy as np
import pytest

import fsmkv
from fsmkv.testing import Faults, MisuseError, Simulation

LAYOUT = fsmkv.Layout(layers=3, kv_heads=2, head_dim=2, dtype="float32", block_tokens=4)
STATE = fsmkv.Layout.state(layers=2, heads=2, shape=(3,), dtype="float32")


@pytest.fixture(autouse=True)
def _traces_go_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


class Pair:
    def __init__(self, transport, layout=LAYOUT):
        self.simulation = Simulation(seed=41)
        self.prefill, self.decode = (self.simulation.engine(transport=transport) for _ in range(2))
        self.source, self.target = self.prefill.allocate(layout, 8), self.decode.allocate(layout, 8)
        for layer in self.source.layers:
            layer[...] = np.nan  # which is not equal to itself

    def offer(self, blocks=(5, 3), key="key", **options):
        return self.prefill.offer(key, self.source, blocks, **options)

    def pull(self, blocks=(6, 2), **options):
        return self.decode.pull(self.prefill.address, "key", self.target, blocks, **options)


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    return Pair(request.param)


def found(block, layer, kind, what="block"):
    text = rf"wrote to {what} {block}, in layer {layer}, while the {kind} of key 'key' .* The seed was 41\."
    return pytest.raises(MisuseError, match=text)


def test_a_write_to_an_offered_block_is_found_by_its_outcome(pair):
    offer = pair.offer()
    pair.source.layers[2][3, 1, 1, 3, 1] = 1
    pair.pull()
    with found(3, 2, "offer"):
        offer.wait()


@pytest.mark.parametrize("ending", ["none", "cancel", "expiry", "close", "crash"])
def test_it_is_found_although_nobody_reads_the_block(pair, ending):
    offer = pair.offer()
    pair.source.layers[0][5] = 1
    ends = {
        "cancel": offer.cancel,
        "close": pair.prefill.close,
        "crash": lambda: pair.simulation.crash(pair.prefill),
    }
    with found(5, 0, "offer") as caught, pair.simulation:
        ends.get(ending, offer.wait if ending == "expiry" else tuple)()
    assert "Its traces are in" in caught.value.__notes__[0]


def test_a_block_that_is_reused_for_another_offer_does_not_hide_the_write(pair):
    pair.offer()
    pair.source.layers[1][3] = 7
    pair.offer([3], key="the next")
    with found(3, 1, "offer"):
        pair.simulation.check()


def test_a_write_that_was_read_is_found_although_it_is_undone(pair):
    pair.offer(receivers=2)
    pair.source.layers[1][3] = 7
    with contextlib.suppress(MisuseError):
        pair.pull().wait()
    pair.source.layers[1][3] = np.nan
    with found(3, 1, "offer"):
        pair.simulation.check()


def test_a_write_to_a_target_is_found_although_the_copy_overwrites_it(pair):
    pull = pair.pull()
    pair.target.layers[1][2] = 1
    pair.offer()
    with found(2, 1, "pull"):
        pull.wait()


def test_a_write_after_a_cancel_is_found_while_the_copy_drains(pair):
    pair.simulation.faults = Faults(slow_copy=1)
    pair.offer()
    pull = pair.pull()
    while pull.state != "COPYING":
        pair.decode.poll()
    pull.cancel()
    pair.target.layers[0][6] = 1
    with found(6, 0, "pull"):
        pull.wait()


def test_a_layer_is_the_callers_until_its_ready(pair):
    offer = pair.offer(ready=False)
    pair.pull()
    for layer in range(3):
        pair.source.layers[layer][[5, 3]] = layer
        offer.ready(layers=layer + 1)
        pair.simulation.run(0.01)
    pair.simulation.check()

    pair.source.layers[1][5] = 9
    offer.ready()
    with found(5, 1, "offer"):
        offer.wait()


def test_the_rest_of_a_block_is_the_callers(pair):
    offer, pull = pair.offer(start=1, ready=False), pair.pull(start=2, end=7, ready=False)
    pair.target.layers[0][...] = 1
    pull.ready()
    offer.ready(end=6)
    for layer in *pair.source.layers, *pair.target.layers:
        layer[[5, 6], :, :, 0] = layer[[3, 2], :, :, 3] = layer[0] = 2
    pair.source.layers[0][3, :, :, 2] = 2
    offer.ready(end=7, last=True)
    assert pull.wait().ok
    assert offer.wait().ok
    pair.source.layers[0][...] = pair.target.layers[0][...] = 3
    pair.simulation.check(settled=True)


def test_blocks_are_the_gpus_until_its_event_and_all_before_it_have_passed(pair):
    first, second = pair.simulation.event(), pair.simulation.event()
    offer = pair.offer(ready=False)
    offer.ready(layers=1, after=first)
    offer.ready(layers=2, after=second)
    second.complete()
    pair.source.layers[0][5] = 1
    first.complete()
    pair.simulation.check()
    pair.source.layers[1][5] = 1
    with found(5, 1, "offer"):
        pair.simulation.check()


@pytest.mark.parametrize("block", [1, 4])
def test_both_ends_of_a_copy_are_held(pair, block):
    copy = pair.prefill.copy("key", pair.source, [1], pair.source, [4])
    pair.source.layers[0][block] = 1
    with found(block, 0, "copy"):
        copy.wait()


def test_a_rank_that_has_finished_holds_its_blocks_until_the_groups_outcome(pair):
    ranks = [pair.decode.address, pair.simulation.engine().address]
    group = fsmkv.Transceiver(pair.decode, ranks)
    pair.offer()
    pull = group.pull(pair.prefill.address, "key", pair.target, [6, 2])
    pair.simulation.run(1)
    assert np.isnan(pair.target.layers[0][6]).all()
    pair.target.layers[0][6] = 1
    with found(6, 0, "pull"):
        pull.wait()


def test_state_may_be_written_for_each_chunk_but_not_after_the_last():
    pair = Pair("shm", STATE)
    offer = pair.offer([5], end=8, ready=False)
    for end in 4, 8, 12:
        pair.source.layers[0][5] = end
        offer.ready(end=end)
    pair.simulation.check()
    pair.source.layers[1][5] = 1
    offer.ready()
    with found(5, 1, "offer", "slot"):
        pair.simulation.check()


def test_only_a_ranks_own_rows_are_held():
    pair = Pair("shm", fsmkv.Layout(1, 1, 1, "float32", 4, tokens_per_row=2, cp=2, cp_rank=1, interleave=2))
    pair.offer(end=12)
    pair.source.layers[0][3, :, :, 1] = 1
    pair.simulation.check()
    pair.source.layers[0][3, :, :, 0] = 1
    with found(3, 0, "offer"):
        pair.simulation.check()


LEFT_BEHIND = {
    "the offer of key 'key' is still open": Pair.offer,
    "the offer of key 'key' is kept until it is cancelled": lambda pair: pair.offer(keep=True),
    r"the pull of key 'key' still lacks its last ready\(\)": lambda pair: pair.pull(ready=False),
    "nobody has collected the outcome of the offer of key 'key'": lambda pair: pair.offer().cancel(),
    "and 2 more": lambda pair: [pair.offer(key=str(number)) for number in range(12)],
}


@pytest.mark.parametrize("finding", LEFT_BEHIND)
def test_what_is_left_behind_is_named_only_on_request(pair, finding):
    LEFT_BEHIND[finding](pair)
    pair.simulation.check()
    for _ in range(2):  # Looking collects nothing.
        with pytest.raises(MisuseError, match=rf"has not settled: at .*{finding}\. The seed was 41\."):
            pair.simulation.check(settled=True)

    for engine in pair.prefill, pair.decode:
        pair.simulation.crash(engine)
    pair.simulation.check(settled=True)
