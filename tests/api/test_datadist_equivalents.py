"""The equivalents of LLM-DataDist's calls that `docs/migrating.md` gives, in its order."""

import functools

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
from support.peers import Transfer, links, require_ok

ROW_TOKENS = 40
CONTIGUOUS = attrs.evolve(LAYOUT, block_tokens=ROW_TOKENS)


@pytest.fixture(params=["pull", "push"])
def move(request, prefill, decode):
    def move(source, blocks, target, to_blocks, **span):
        if request.param == "pull":
            send = prefill.offer("key", source, blocks, **span)
            receive = decode.pull(prefill.address, "key", target, to_blocks, **span)
        else:
            send = prefill.push(decode.address, "key", source, blocks, **span)
            receive = decode.expect("key", target, to_blocks, **span)
        return require_ok(receive, send)[0]

    return move


def layer_range(engine, cache, layers):
    """Some of a cache's layers, as a cache of a model that has only those."""
    layout = attrs.evolve(cache.layout, layers=len(layers), own_layers=None)
    return engine.register(layout, [cache.layers[layer] for layer in layers])


@pytest.mark.parametrize("force", [False, True])
def test_link_clusters_and_unlink_clusters(make_engine, decode, transport, force):
    clusters = [make_engine(transport=transport).address for _ in range(17)]  # one more than a batch there
    (linked,) = require_ok(decode.link(clusters, timeout=PATIENCE))
    (unlinked,) = require_ok(decode.unlink(clusters, force=force))
    assert linked.peers == unlinked.peers == dict.fromkeys(clusters, Status.OK)
    assert links(decode) == [0]


def test_a_group_in_which_every_member_links_to_the_rest(make_engine, transport):
    group = [make_engine(transport=transport) for _ in range(5)]
    others = {member: [other.address for other in group if other is not member] for member in group}
    require_ok(*[member.link(others[member], timeout=PATIENCE) for member in group])
    assert links(*group) == [4] * 5
    Transfer(group[0], group[4]).finish()  # with no registration status to wait for
    require_ok(*[member.unlink(others[member]) for member in group])
    eventually(lambda: links(*group) == [0] * 5)


def test_check_link_status(prefill, decode):
    assert prefill.address not in decode.stats()["transports"]
    require_ok(decode.link(prefill.address, timeout=PATIENCE))
    assert prefill.address in decode.stats()["transports"]
    prefill.close()
    eventually(lambda: prefill.address not in decode.stats()["transports"])


def test_roles_switch_with_no_call_and_with_links_up(prefill, decode):
    for sender, receiver in (prefill, decode), (decode, prefill), (prefill, decode):
        Transfer(sender, receiver).finish()
        assert links(prefill, decode) == [1, 1]


@pytest.mark.parametrize("layout", [CONTIGUOUS, LAYOUT], ids=["contiguous", "paged"])
def test_allocate_and_deallocate(prefill, layout):
    cache = prefill.allocate(layout, 3)
    assert [view.shape for view in cache.layers] == [(3, 2, 4, layout.block_tokens, 16)] * 4
    offer = prefill.offer("key", cache, [2])
    with pytest.raises(fsmkv.Error, match="in use"):
        cache.close()
    offer.cancel()
    outcome_of(offer)
    cache.close()
    with pytest.raises(fsmkv.Error, match="closed"):
        prefill.offer("key", cache, [2])


def test_register_and_unregister_after_linking_and_past_240_tensors(prefill, decode, move):
    require_ok(decode.link(prefill.address, timeout=PATIENCE))
    layout = attrs.evolve(LAYOUT, layers=2 * 128, kv=1, own_layers=None)  # K and V are separate tensors
    random = np.random.default_rng(0)
    sent = [random.integers(1, 1 << 16, (3, 16, 4, 16), np.uint16) for _ in range(layout.layers)]
    received = [np.zeros_like(tensor) for tensor in sent]
    source, target = (
        engine.register(layout, [tensor[:, None].swapaxes(2, 3) for tensor in tensors])
        for engine, tensors in ((prefill, sent), (decode, received))
    )
    move(source, [2, 0], target, [0, 1])
    source.close()
    target.close()
    assert np.array_equal(np.stack(received)[:, :2], np.stack(sent)[:, [2, 0]])
    assert not np.stack(received)[:, 2].any()


@pytest.mark.parametrize("remover", ["cancel", "refuse", "decline"])
def test_remove_cache_key(prefill, decode, remover):
    offer = prefill.offer("key", prefill.allocate(LAYOUT, 1), [0])
    {
        "cancel": offer.cancel,
        "refuse": lambda: prefill.refuse("key"),
        "decline": lambda: decode.decline(prefill.address, "key"),
    }[remover]()
    status = Status.CANCELLED if remover == "cancel" else Status.DECLINED
    assert outcome_of(offer).status is status
    assert outcome_of(decode.pull(prefill.address, "key", decode.allocate(LAYOUT, 1), [0])).status is status


@pytest.mark.parametrize("end", [None, 25], ids=["whole row", "part of a row"])
def test_pull_cache_and_push_cache(prefill, decode, move, end):
    source, target = scramble(prefill.allocate(CONTIGUOUS, 4)), blank(decode.allocate(CONTIGUOUS, 3))
    assert move(source, [3], target, [1], end=end).end == (end or ROW_TOKENS)
    assert np.array_equal(tokens(target, [1], 0, end), tokens(source, [3], 0, end))
    assert is_blank_outside(target, [1], 0, end)


@pytest.mark.parametrize(
    ("source_layout", "blocks", "target_layout", "to_blocks"),
    [
        (LAYOUT, [4, 0, 2], LAYOUT, [1, 5, 3]),
        (CONTIGUOUS, [2], LAYOUT, [1, 5, 3]),
        (LAYOUT, [4, 0, 2], CONTIGUOUS, [1]),
    ],
    ids=["paged to paged", "contiguous to paged", "paged to contiguous"],
)
def test_pull_blocks_and_push_blocks(prefill, decode, move, source_layout, blocks, target_layout, to_blocks):
    source, target = scramble(prefill.allocate(source_layout, 6)), blank(decode.allocate(target_layout, 6))
    move(source, blocks, target, to_blocks, end=ROW_TOKENS)
    assert np.array_equal(tokens(target, to_blocks, 0, ROW_TOKENS), tokens(source, blocks, 0, ROW_TOKENS))
    assert is_blank_outside(target, to_blocks, 0, ROW_TOKENS)


def test_a_layer_range_may_land_on_other_layers(prefill, decode, move):
    source, target = scramble(prefill.allocate(LAYOUT, 2)), blank(decode.allocate(LAYOUT, 2))
    move(layer_range(prefill, source, [2, 3]), [1], layer_range(decode, target, [0, 1]), [0])
    assert np.array_equal(tokens(target, [0])[:2], tokens(source, [1])[2:])
    assert is_blank_outside(target, [0])
    assert is_blank_outside(layer_range(decode, target, [2, 3]))


def test_layer_ranges_of_one_key_add_up_to_its_release(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 2)), blank(decode.allocate(LAYOUT, 2))
    offer = prefill.offer("key", source, [1])
    for part, layers in enumerate([[0], [1, 2, 3]]):
        assert offer.outcome is None
        layout = attrs.evolve(LAYOUT, pp=2, pp_rank=part, own_layers=layers)
        cache = decode.register(layout, [target.layers[layer] for layer in layers])
        require_ok(decode.pull(prefill.address, "key", cache, [0]))
    require_ok(offer)
    assert np.array_equal(tokens(target, [0]), tokens(source, [1]))


def test_a_third_tensor_in_each_layer_is_a_second_cache(prefill, decode, move):
    scales = fsmkv.Layout(layers=4, kv_heads=4, head_dim=1, dtype="float32", block_tokens=16, kv=1)
    sources = [scramble(prefill.allocate(layout, 2)) for layout in (LAYOUT, scales)]
    targets = [blank(decode.allocate(layout, 2)) for layout in (LAYOUT, scales)]
    move(sources, [[1], [1]], targets, [[0], [0]])
    for source, target in zip(sources, targets, strict=True):
        assert np.array_equal(tokens(target, [0]), tokens(source, [1]))


def test_transfer_cache_async_sends_each_layer_to_its_destination_as_it_is_written(
    make_engine, prefill, transport
):
    source, computed = blank(prefill.allocate(LAYOUT, 2)), scramble(prefill.allocate(LAYOUT, 2))
    ranges, targets, pushes, expects = ([0, 1], [2, 3], [0, 1, 2, 3]), [], [], []
    for number, layers in enumerate(ranges):
        destination, part = make_engine(transport=transport), layer_range(prefill, source, layers)
        targets.append(blank(destination.allocate(part.layout, 2)))
        expects.append(destination.expect(f"key/{number}", targets[-1], [0]))
        pushes.append(prefill.push(destination.address, f"key/{number}", part, [1], ready=False))

    def has_arrived(target, view, layer):
        return np.array_equal(tokens(target, [0])[view], tokens(computed, [1])[layer])

    for layer in range(LAYOUT.layers):
        source.layers[layer][...] = computed.layers[layer]
        for layers, push, target in zip(ranges, pushes, targets, strict=True):
            if layer in layers:
                view = layers.index(layer)
                push.ready(layers=view + 1)
                eventually(functools.partial(has_arrived, target, view, layer))
    assert [push.outcome for push in pushes] == [None] * 3
    for push in pushes:
        push.ready()
    require_ok(*pushes, *expects)


def test_copy_cache_copies_part_of_a_row(decode):
    source, target = scramble(decode.allocate(CONTIGUOUS, 3)), blank(decode.allocate(CONTIGUOUS, 3))
    require_ok(decode.copy("key", source, [2], target, [0], start=5, end=30))
    assert np.array_equal(tokens(target, [0], 5, 30), tokens(source, [2], 5, 30))
    assert is_blank_outside(target, [0], 5, 30)


def test_copy_cache_needs_equal_tensor_counts(decode):
    shorter = decode.allocate(attrs.evolve(LAYOUT, layers=2, own_layers=None), 1)
    outcome = outcome_of(decode.copy("key", decode.allocate(LAYOUT, 1), [0], shorter, [0]))
    assert (outcome.status, "layers" in outcome.reason) == (Status.INCOMPATIBLE, True)


def test_copy_blocks_copies_one_block_to_many(decode):
    cache = scramble(decode.allocate(LAYOUT, 6))
    expected = tokens(cache, [2, 1, 2, 2, 4, 2])
    require_ok(decode.copy("key", cache, [2, 2, 2], cache, [0, 3, 5]))
    assert np.array_equal(tokens(cache, range(6)), expected)


def test_swap_blocks_swaps_out_and_in_between_host_caches(decode):
    working = scramble(decode.allocate(LAYOUT, 4))
    spare = decode.register(LAYOUT, np.zeros((4, 8, 2, 4, 16, 16), np.uint16))
    expected, block_map = tokens(working, [3, 1]), {3: 6, 1: 0}
    require_ok(decode.copy("out", working, list(block_map), spare, list(block_map.values())))
    require_ok(decode.copy("in", spare, list(block_map.values()), blank(working), [0, 2]))
    assert np.array_equal(tokens(working, [0, 2]), expected)
    assert is_blank_outside(working, [0, 2])


def test_an_npu_is_refused_in_plain_words(decode):
    with pytest.raises(fsmkv.Error, match=r"device must be .*cuda"):
        decode.allocate(LAYOUT, 1, device="npu:0")


def test_a_request_key_is_gone_after_its_pull(prefill, decode, move):
    target = decode.allocate(LAYOUT, 1)
    move(prefill.allocate(LAYOUT, 1), [0], target, [0])
    assert outcome_of(decode.pull(prefill.address, "key", target, [0], timeout=0.2)).status is Status.TIMEOUT


def test_a_prefix_key_serves_every_pull_until_it_is_cancelled(prefill, decode):
    source, target = scramble(prefill.allocate(CONTIGUOUS, 2)), blank(decode.allocate(CONTIGUOUS, 3))
    prefix = prefill.offer("prefix", source, [1], keep=True)
    with pytest.raises(fsmkv.Error, match="still open"):
        prefill.offer("prefix", source, [0], keep=True)
    for row in range(3):
        require_ok(decode.pull(prefill.address, "prefix", target, [row]))
    assert np.array_equal(tokens(target, [0, 1, 2]), tokens(source, [1, 1, 1]))
    prefix.cancel()
    assert outcome_of(prefix).status is Status.CANCELLED


def test_a_kept_offer_of_a_whole_cache_lets_the_reader_choose_a_run_of_blocks(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 8)), blank(decode.allocate(LAYOUT, 4))
    prefill.offer("blocks", source, range(8), keep=True)
    for first, to_blocks in (5, [3, 0]), (1, [2]):
        start, end = first * LAYOUT.block_tokens, (first + len(to_blocks)) * LAYOUT.block_tokens
        require_ok(decode.pull(prefill.address, "blocks", target, to_blocks, start=start, end=end))
    assert np.array_equal(tokens(target, [3, 0, 2]), tokens(source, [5, 6, 1]))


def test_statistics_by_link_and_phase(prefill, decode):
    for _ in range(3):
        Transfer(prefill, decode).finish()
    timings = decode.stats()["by_link"][prefill.address]["timings"]
    assert timings.keys() == {"waiting", "copying", "confirming"}
    assert all(t["count"] == 3 and t["min"] <= t["max"] <= t["total"] for t in timings.values())
