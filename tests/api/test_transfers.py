"""Offers, pulls and pushes that go well: ranges, layouts and kinds of memory."""

import attrs
import numpy as np
import pytest

import fsmkv
from fsmkv import Status
from support.contents import (
    LAYOUT,
    PATIENCE,
    blank,
    eventually,
    is_blank_outside,
    outcome_of,
    scramble,
    tokens,
)
from support.libraries import needs
from support.resident import live_records


def test_a_pull_moves_the_offered_range_and_its_aux(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 16)), blank(decode.allocate(LAYOUT, 16))
    offer = prefill.offer("request", source, [7, 3, 9], end=40, aux=b"first token")
    pulled = outcome_of(decode.pull(prefill.address, "request", target, [0, 5, 2, 8]))
    offered = outcome_of(offer)
    assert (pulled.key, pulled.kind, pulled.ok, pulled.aux) == ("request", "pull", True, b"first token")
    assert (offered.key, offered.kind, offered.status) == ("request", "offer", Status.OK)
    assert (pulled.start, pulled.end) == (offered.start, offered.end) == (0, 40)
    assert pulled.nbytes == offered.nbytes == 40 * 4 * 2 * 4 * 16 * 2
    assert np.array_equal(tokens(target, [0, 5, 2], 0, 40), tokens(source, [7, 3, 9], 0, 40))
    assert is_blank_outside(target, [0, 5, 2], 0, 40)


@pytest.mark.parametrize("first", ["offer", "pull", "push", "expect"])
def test_either_side_may_come_first(prefill, decode, first):
    source, target = scramble(prefill.allocate(LAYOUT, 4)), decode.allocate(LAYOUT, 4)
    assert outcome_of(decode.link(prefill.address, timeout=PATIENCE)).ok
    calls = {
        "offer": lambda: prefill.offer("k", source, [1]),
        "pull": lambda: decode.pull(prefill.address, "k", target, [2]),
        "push": lambda: prefill.push(decode.address, "k", source, [1]),
        "expect": lambda: decode.expect("k", target, [2]),
    }
    second = {"offer": "pull", "pull": "offer", "push": "expect", "expect": "push"}[first]
    early = calls[first]()
    assert early.wait(0.05) is None
    outcomes = outcome_of(calls[second]()), outcome_of(early)
    assert [(outcome.kind, outcome.ok) for outcome in outcomes] == [(second, True), (first, True)]
    assert np.array_equal(tokens(target, [2]), tokens(source, [1]))
    assert prefill.stats()["links"] == decode.stats()["links"] == 1


@pytest.mark.parametrize("orders", [("HND", "NHD"), ("NHD", "HND"), ("NHD", "NHD")])
@pytest.mark.parametrize("block_tokens", [(16, 64), (64, 16), (12, 5), (1, 200)])
def test_a_window_and_a_prefix_hit_across_unlike_caches(prefill, decode, orders, block_tokens):
    source, target = (
        engine.allocate(attrs.evolve(LAYOUT, block_tokens=size), 200, order=order)
        for engine, size, order in zip((prefill, decode), block_tokens, orders, strict=True)
    )
    scramble(source), blank(target)
    held, wanted = range(199, 49, -1), range(0, 200, 2)
    prefill.offer("k", source, held, start=21, end=150)
    outcome = outcome_of(decode.pull(prefill.address, "k", target, wanted, start=70, end=141))
    assert (outcome.ok, outcome.start, outcome.end, outcome.nbytes) == (
        True,
        70,
        141,
        71 * LAYOUT.token_bytes,
    )
    assert np.array_equal(tokens(target, wanted, 70, 141), tokens(source, held, 21, 150)[:, :, :, 49:120])
    assert is_blank_outside(target, wanted, 70, 141)


@pytest.mark.parametrize("end", [40, None])
def test_a_full_prefix_hit_releases_the_source_and_delivers_aux(prefill, decode, end):
    source, target = prefill.allocate(LAYOUT, 4), blank(decode.allocate(LAYOUT, 4))
    offer = prefill.offer("k", source, [0, 1, 2], end=40, aux=b"token")
    outcome = outcome_of(decode.pull(prefill.address, "k", target, [], start=40, end=end))
    assert (outcome.ok, outcome.aux, outcome.nbytes, outcome.start, outcome.end) == (
        True,
        b"token",
        0,
        40,
        40,
    )
    assert outcome_of(offer).ok
    assert is_blank_outside(target)


@pytest.mark.parametrize(
    ("blocks", "options", "cause"),
    [
        ([0, 1, 2, 3], {"start": 16, "end": 65}, "source ends at 64"),
        ([0], {"start": 65}, "source ends at 64"),
        ([0, 1, 2, 3], {"start": 15}, "source starts at 16"),
        ([0, 1], {"start": 16}, "too few blocks"),
        ([0], {"start": 16, "end": 33}, "too few blocks"),
    ],
)
def test_a_range_that_does_not_fit_is_invalid_and_writes_nothing(prefill, decode, blocks, options, cause):
    source, target = prefill.allocate(LAYOUT, 4), blank(decode.allocate(LAYOUT, 4))
    offer = prefill.offer("k", source, [0, 1, 2], start=16)
    for outcome in (
        outcome_of(decode.pull(prefill.address, "k", target, blocks, **options)),
        outcome_of(offer),
    ):
        assert outcome.status is Status.INVALID
        assert cause in outcome.reason
    assert is_blank_outside(target)


def numpy_layers(order, step=1):
    """Layers that are stored in this order of the view's axes."""
    shape = (6, 2, 4, 16, 16)
    stored = np.zeros((4, *(shape[axis] * abs(step) for axis in order)), np.uint16)
    return [layer.transpose(np.argsort(order))[(slice(None, None, step),) * 5] for layer in stored]


def unaligned_layers():
    return list(
        np.zeros(4 * 6 * 2 * 4 * 16 * 16 * 2 + 1, np.uint8)[1:].view(np.uint16).reshape(4, 6, 2, 4, 16, 16)
    )


class Foreign:
    """A tensor of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldForeign(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


def torch_layers():
    import torch

    return torch.zeros(4, 2, 6, 16, 4, 16, dtype=torch.bfloat16).permute(0, 2, 1, 4, 3, 5)


MEMORIES = {
    "dlpack before 1.0": lambda: [OldForeign(layer) for layer in numpy_layers((0, 1, 3, 2, 4))],
    "kv outermost": lambda: numpy_layers((1, 0, 3, 2, 4)),
    "kv fused per token": lambda: numpy_layers((0, 2, 3, 1, 4)),
    "blocks innermost": lambda: numpy_layers((4, 3, 2, 1, 0)),
    "padded and reversed": lambda: numpy_layers((0, 1, 2, 3, 4), -2),
    "unaligned": unaligned_layers,
    "torch bfloat16": pytest.param(torch_layers, marks=needs("torch")),
    "dlpack": lambda: [Foreign(layer) for layer in numpy_layers((0, 1, 3, 2, 4))],
}


@pytest.mark.parametrize("make_layers", MEMORIES.values(), ids=MEMORIES)
def test_registered_memory_of_any_strides_sends_and_receives(prefill, decode, make_layers):
    registered, allocated = scramble(prefill.register(LAYOUT, make_layers())), decode.allocate(LAYOUT, 6)
    returned = blank(prefill.register(LAYOUT, make_layers()))
    prefill.offer("out", registered, [4, 1, 2], end=41)
    assert outcome_of(decode.pull(prefill.address, "out", allocated, [0, 1, 2])).ok
    decode.offer("back", allocated, [0, 1, 2], end=41)
    assert outcome_of(prefill.pull(decode.address, "back", returned, [5, 0, 3])).ok
    assert np.array_equal(tokens(allocated, [0, 1, 2], 0, 41), tokens(registered, [4, 1, 2], 0, 41))
    assert np.array_equal(tokens(returned, [5, 0, 3], 0, 41), tokens(registered, [4, 1, 2], 0, 41))
    assert is_blank_outside(returned, [5, 0, 3], 0, 41)


@needs("torch")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn"])
def test_a_pull_lands_in_the_callers_own_torch_tensor(prefill, decode, dtype):
    import torch

    layout = attrs.evolve(LAYOUT, dtype=dtype)
    written = torch.randn(4, 2, 2, 4, 16, 16).to(getattr(torch, dtype))
    received = torch.zeros_like(written)
    prefill.offer("k", prefill.register(layout, written), torch.tensor([0, 1]))
    assert outcome_of(
        decode.pull(prefill.address, "k", decode.register(layout, received), np.array([1, 0]))
    ).ok
    assert torch.equal(received.float(), written.float().flip(1))


def test_several_caches_move_under_one_outcome(prefill, decode):
    scales = fsmkv.Layout(2, 1, 3, "float32", 8, kv=1)
    sources = [
        scramble(prefill.allocate(LAYOUT, 4)),
        scramble(prefill.register(scales, np.zeros((2, 8, 1, 1, 8, 3), "f4"))),
    ]
    targets = [blank(decode.allocate(LAYOUT, 4)), blank(decode.allocate(scales, 8))]
    offer = prefill.offer("k", sources, [[0, 1, 2], [6, 7]], start=[0, 24], end=40)
    outcome = outcome_of(decode.pull(prefill.address, "k", targets, [[3, 2], [0, 1]], start=[16, 24]))
    assert outcome.ranges == ((16, 40), (24, 40))
    assert outcome.nbytes == outcome_of(offer).nbytes == 24 * LAYOUT.token_bytes + 16 * scales.token_bytes
    assert np.array_equal(tokens(targets[0], [3, 2], 16, 40), tokens(sources[0], [1, 2], 16, 40))
    assert np.array_equal(tokens(targets[1], [0, 1]), tokens(sources[1], [6, 7]))
    assert decode.poll() == []


def test_a_different_number_of_caches_is_incompatible(prefill, decode):
    source, target = prefill.allocate(LAYOUT, 4), decode.allocate(LAYOUT, 4)
    prefill.offer("k", [source, source], [[0], [1]])
    outcome = outcome_of(decode.pull(prefill.address, "k", target, [0]))
    assert outcome.status is Status.INCOMPATIBLE
    assert "2 caches" in outcome.reason


def test_a_kept_offer_serves_any_number_of_readers_until_cancelled(make_engine, transport):
    prefill = make_engine(transport=transport, lease=0.05)
    source = scramble(prefill.allocate(LAYOUT, 2))
    offer = prefill.offer("prefix", source, [1], keep=True)
    assert offer.wait(0.6) is None
    for _ in range(3):
        decode = make_engine(transport=transport)
        target = decode.allocate(LAYOUT, 1)
        decode.decline(prefill.address, "prefix")
        assert (
            outcome_of(decode.pull(prefill.address, "prefix", target, [0], end=17)).status is Status.INVALID
        )
        assert outcome_of(decode.pull(prefill.address, "prefix", target, [0])).ok
        assert np.array_equal(tokens(target, [0]), tokens(source, [1]))
        decode.close()
    assert offer.outcome is None
    offer.cancel()
    assert (outcome_of(offer).status, offer.outcome.nbytes) == (Status.CANCELLED, 3 * LAYOUT.block_bytes)


def test_an_offer_is_held_until_every_rank_has_released_it(make_engine, prefill, transport):
    source = scramble(prefill.allocate(LAYOUT, 2))
    offer = prefill.offer("k", source, [1])
    for rank in range(2):
        assert offer.outcome is None
        decode = make_engine(transport=transport)
        target = decode.allocate(attrs.evolve(LAYOUT, tp=2, tp_rank=rank), 1)
        assert outcome_of(decode.pull(prefill.address, "k", target, [0])).ok
        assert np.array_equal(tokens(target, [0]), tokens(source, [1])[:, :, 2 * rank : 2 * rank + 2])
    assert outcome_of(offer).ok


def test_a_source_that_lacks_some_of_the_heads_is_invalid(prefill, decode):
    prefill.offer("k", prefill.allocate(attrs.evolve(LAYOUT, tp=2), 1), [0])
    outcome = outcome_of(decode.pull(prefill.address, "k", decode.allocate(LAYOUT, 1), [0]))
    assert outcome.status is Status.INVALID
    assert "no source holds heads 2 to 3" in outcome.reason


def test_a_second_reader_waits_and_fails_alone_once_the_first_has_finished(
    make_engine, prefill, decode, transport
):
    offer = prefill.offer("k", prefill.allocate(LAYOUT, 1), [0])
    first = decode.pull(prefill.address, "k", decode.allocate(LAYOUT, 1), [0], ready=False)
    eventually(lambda: offer.state == "SERVING")
    other = make_engine(transport=transport)
    second = other.pull(prefill.address, "k", other.allocate(LAYOUT, 1), [0])
    eventually(lambda: live_records(prefill)["readers"] == 2)
    first.ready()
    assert [outcome_of(each).status for each in (first, offer, second)] == ["OK", "OK", "EXPIRED"]


def test_an_engine_can_pull_from_itself(prefill):
    cache = scramble(prefill.allocate(LAYOUT, 2))
    prefill.offer("k", cache, [0])
    assert outcome_of(prefill.pull(prefill.address, "k", cache, [1])).ok
    assert np.array_equal(tokens(cache, [0]), tokens(cache, [1]))


@pytest.mark.parametrize(
    ("ours", "theirs", "chosen"), [("auto", "auto", "shm"), ("auto", "tcp", "tcp"), ("tcp", "auto", "tcp")]
)
def test_auto_takes_the_best_transport_that_both_have(make_engine, ours, theirs, chosen):
    one, other = make_engine(transport=ours), make_engine(transport=theirs)
    assert outcome_of(one.link(other.address, timeout=PATIENCE)).ok
    assert one.stats()["transports"] == {other.address: chosen}


def test_a_million_token_prompt_and_the_largest_aux_fit(prefill, decode):
    layout, count, aux = fsmkv.Layout(1, 1, 1, "uint8", 1), 1 << 20, bytes(range(256)) * (1 << 15)
    source, target = scramble(prefill.allocate(layout, count)), decode.allocate(layout, count)
    prefill.offer("k", source, np.arange(count), aux=aux)
    assert outcome_of(decode.pull(prefill.address, "k", target, np.arange(count)[::-1])).aux == aux
    assert np.array_equal(target.layers[0], source.layers[0][::-1])


def test_a_burst_of_large_aux_keeps_its_link(prefill, decode):
    source, target, aux = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1), bytes(8 << 20)
    for key in range(40):
        prefill.offer(str(key), source, [0], aux=aux)
    pulls = [decode.pull(prefill.address, str(key), target, [], start=16, timeout=300) for key in range(40)]
    while pulls:
        outcome = pulls.pop(0).wait()  # even the first may be confirmed only behind all 320 MiB
        assert outcome.ok, outcome.reason
        assert outcome.aux == aux


def test_a_request_that_could_never_fit_does_not_wait_for_its_offer(prefill, decode):
    target = decode.allocate(LAYOUT, 1)
    queued = decode.pull(prefill.address, "queued", target, [], ready=False)
    queued.ready(blocks=[0], end=17, last=True)
    for operation in queued, decode.pull(prefill.address, "k", target, [0], end=17):
        assert outcome_of(operation).status is Status.INVALID


def test_an_expect_that_could_never_fit_fails_its_push_too(prefill, decode):
    expect = decode.expect("k", decode.allocate(LAYOUT, 1), [0], end=17)
    push = prefill.push(decode.address, "k", prefill.allocate(LAYOUT, 2), [0, 1])
    assert outcome_of(expect).status is outcome_of(push).status is Status.INVALID
