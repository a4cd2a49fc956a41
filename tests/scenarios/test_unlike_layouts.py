"""Block sizes that differ are bridged. Any other difference is refused by name, before a byte moves."""

import attrs
import pytest

from fsmkv import Layout, Status
from support.contents import LAYOUT
from support.marks import every_route, pull_only
from support.pairs import RECEIVED, SENT, Pair, ends, succeed


def layout(**changes):
    return Layout(**attrs.asdict(LAYOUT) | {"own_layers": None} | changes)


def blocks_for(start, end, block_tokens):
    """As many as the range touches, scattered."""
    return [(5 * index + 3) % 128 for index in range((end - 1) // block_tokens - start // block_tokens + 1)]


@pytest.mark.slow
@every_route
@pull_only
def test_every_token_is_in_place_whatever_the_two_block_sizes(pair):
    for sizes in [(16, 64), (64, 16), (16, 24), (7, 5), (1, 64), (128, 1)]:
        source = pair.prefill.source(128, layout(block_tokens=sizes[0], head_dim=4))
        target = pair.decode.target(128, layout(block_tokens=sizes[1], head_dim=4), order="NHD")
        for start, end in [(0, 100), (37, 128), (63, 65)]:
            key, (sent, received) = f"{sizes}", (blocks_for(start, end, size) for size in sizes)
            target.blank()
            outcomes = succeed(
                pair.send(key, sent, cache=source, start=start, end=end),
                pair.receive(key, received, cache=target, start=start),
            )
            assert {outcome.nbytes for outcome in outcomes} == {(end - start) * LAYOUT.token_bytes // 4}
            assert target.digest(received, start, end) == source.digest(sent, start, end), (sizes, start)
            assert target.is_blank_outside(received, start, end), (sizes, start)


def test_as_many_small_blocks_as_large_ones_is_an_error_and_not_a_hang(pair):
    source = pair.prefill.source(16, layout(block_tokens=64))
    for operation in pair.send("short", [0, 1], cache=source, end=100), pair.receive("short", [0, 1]):
        ends(operation, Status.INVALID, naming="too few blocks")
    assert pair.target.is_blank_outside()


def test_peers_whose_blocks_have_equal_sizes_but_other_meanings_refuse_each_other(pair):
    differences = [
        {"dtype": "float16"},
        {"model": "another revision"},
        {"kv_heads": 8, "head_dim": 8},
        {"layers": 2, "head_dim": 32},
        {"kv": 1, "head_dim": 32},
        {"dtype": "uint8", "head_dim": 32},
    ]
    for number, changes in enumerate(differences):
        assert layout(**changes).block_bytes == LAYOUT.block_bytes
        key, target = f"unlike-{number}", pair.decode.target(16, layout(**changes))
        for operation in pair.send(key), pair.receive(key, cache=target):
            ends(operation, Status.INCOMPATIBLE, naming=[f"{field} is " for field in changes])
        assert target.is_blank_outside()
    pair.assert_works()


@pull_only
def test_one_unlike_cache_stops_the_others_before_they_move(pair):
    sources = [pair.source, pair.prefill.source()]
    targets = [pair.target, pair.decode.target(16, layout(dtype="float16"))]
    sending = pair.send("two", [SENT, SENT], cache=sources)
    for operation in sending, pair.receive("two", [RECEIVED, RECEIVED], cache=targets):
        ends(operation, Status.INCOMPATIBLE, naming=["cache 1", "dtype"])
    assert pair.target.is_blank_outside()


def test_a_difference_is_refused_without_waiting_for_prefill_or_a_place_in_the_queue(pair):
    target = pair.decode.target(16, layout(model="another revision"))
    for operation in pair.send("early", ready=False), pair.receive("early", [], cache=target, ready=False):
        ends(operation, Status.INCOMPATIBLE, naming="another revision")


@pull_only
def test_an_unlike_reader_of_a_kept_offer_fails_alone(pair):
    kept = pair.send("prefix", keep=True)
    target = pair.decode.target(16, layout(dtype="float16"))
    ends(pair.receive("prefix", cache=target), Status.INCOMPATIBLE, naming="dtype")
    succeed(pair.receive("prefix"))
    assert pair.has_arrived()
    kept.cancel()
    ends(kept, Status.CANCELLED)


@pull_only
def test_a_source_that_lacks_part_of_the_receivers_slice_fails_only_that_transfer(pair):
    sending, receiving = pair.matched("bystander")
    for lacking, changes in [
        ("0 to 1 of layer 0", {"tp": 2, "tp_rank": 1}),
        ("0 to 3 of layer 2", {"pp": 2}),
    ]:
        source, target = pair.prefill.source(16, layout(**changes)), pair.decode.target()
        for operation in pair.send(lacking, cache=source), pair.receive(lacking, cache=target):
            ends(operation, Status.INVALID, naming=f"no source holds heads {lacking}")
        assert target.is_blank_outside()
    receiving.ready()
    succeed(sending, receiving)
    assert pair.has_arrived()


@pytest.mark.parametrize("newer", ["prefill", "decode"])
def test_another_protocol_version_is_refused_by_name_at_both_ends(new_node, way, newer):
    pair = Pair(new_node(), new_node(), way)
    getattr(pair, newer).patch("fsmkv.runtime.handshake.PROTOCOL_VERSION", 999)
    operations = pair.send("versions"), pair.receive("versions")
    dialling, waiting = operations[::-1] if way == "pull" else operations
    ends(dialling, Status.INCOMPATIBLE, naming=["protocol version", "999"])
    pair.listener.await_logged("protocol version")
    assert waiting.outcome is None
    waiting.cancel()
    assert pair.target.is_blank_outside()


def test_engines_with_no_transport_in_common_say_so(new_node, route):
    pair = Pair(new_node(), new_node(transport="tcp" if route == "shm" else "shm"))
    other = "tcp" if route == "shm" else route.removesuffix("-direct")  # which links as `nixl`
    ends(pair.receive("stranded"), Status.INCOMPATIBLE, naming=["transport", "shm", other])
    assert pair.prefill.stats()["links"] == pair.decode.stats()["links"] == 0


def test_a_feature_that_only_one_end_knows_is_ignored(new_node, new_process):
    newer = new_process()
    newer.patch("fsmkv.runtime.driver.UNCHECKED_PAYLOAD", "from_the_future")
    Pair(newer.start(checksum=False), new_node()).assert_works()
