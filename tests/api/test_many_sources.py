"""Resharding between real engines: TensorRT-LLM's rank-mapping table, and the ways in which it fails."""

from functools import partial

import attrs
import pytest

from fsmkv import Error, Status
from support.contents import PATIENCE, eventually, outcome_of
from support.peers import Transfer
from support.servers import Rank, addresses, layouts, server

MLA = {"kv": 1, "kv_heads": 1}

# With attention data parallelism a request lives in one group, here of one rank, and lists only that.
RANK_MAPPING_TABLE = {
    "1": (MLA, {"tp": 4, "pp": 2}, {"tp": 2, "pp": 2}),
    "2": (MLA, {"tp": 2, "pp": 2}, {"tp": 4, "pp": 2}),
    "3": (MLA, {"tp": 2}, {"tp": 4, "pp": 2}),
    "4": (MLA, {"tp": 4, "dp": 4}, {"tp": 2, "dp": 2}),
    "5": (MLA, {"tp": 4}, {"tp": 2, "dp": 2}),
    "6": (MLA, {"tp": 4, "dp": 4}, {"tp": 2}),
    "7": (MLA, {"tp": 2, "dp": 2}, {}),
    "8": ({"kv_heads": 2}, {"tp": 4}, {"tp": 2}),
    "9": ({"kv_heads": 2}, {}, {"tp": 4}),
    "10": ({"kv_heads": 4, "layers": 8}, {"tp": 4}, {"pp": 4}),
    "sizes that do not divide": ({"kv_heads": 6, "layers": 6}, {"tp": 3, "pp": 2}, {"tp": 2, "pp": 3}),
    "F19, more source ranks than heads": ({"kv_heads": 4}, {"tp": 8}, {}),
    "F20, layers split differently": (
        {"layers": 5},
        {"pp": 2, "stages": [[0, 1, 2], [3, 4]]},
        {"stages": [[4, 0, 3, 1, 2]], "block_tokens": 7},
    ),
}


@pytest.fixture
def start(make_engine, transport):
    return partial(server, partial(make_engine, transport=transport))


def data_parallel_groups(start, tp=1, dp=1, **shape):
    return [start(tp=tp // dp, **shape) for _ in range(dp)]


def offer_all(sources, **options):
    return [source.write().engine.offer(*source.arguments(), end=40, **options) for source in sources]


def pull_all(targets, sources, **options):
    return [
        target.engine.pull(addresses(sources)[::-1], *target.arguments(), **options) for target in targets
    ]


def statuses(operations):
    return {outcome_of(operation).status for operation in operations}


@pytest.mark.parametrize(("model", "sender", "receiver"), RANK_MAPPING_TABLE.values(), ids=RANK_MAPPING_TABLE)
def test_each_slice_has_one_sender_and_the_right_bytes(start, model, sender, receiver):
    *idle_sources, sources = data_parallel_groups(start, **model, **sender)
    *idle_targets, targets = data_parallel_groups(start, **model, **receiver)
    offers, pulls = offer_all(sources), pull_all(targets, sources)
    assert statuses(offers + pulls) == {Status.OK}
    assert all(target.is_filled() for target in targets)
    assert sum(offer.outcome.nbytes for offer in offers) == sum(40 * t.layout.token_bytes for t in targets)
    assert all(rank.engine.stats()["links"] == 0 for group in idle_sources + idle_targets for rank in group)


def test_a_layer_wise_push_reshards_and_an_early_stage_does_not_wait_for_a_late_one(start):
    sources, (target,) = start(tp=2, pp=2), start(block_tokens=5)
    expect = target.engine.expect(*target.arguments())
    pushes = [s.engine.push([target.address], *s.arguments(), end=40, ready=False) for s in sources[:2]]
    for source, push in zip(sources, pushes, strict=False):
        source.write(layers=1)
        push.ready(layers=1)
    eventually(lambda: (target.cache.layers[0] == target.image()[0]).all())
    assert expect.outcome is None
    for source, push in zip(sources, pushes, strict=False):
        source.write()
        push.ready(aux=b"not the last stage's")
    for source, aux in zip(sources[2:], [b"", b"token"], strict=True):
        pushes.append(source.write().engine.push(target.address, *source.arguments(), end=40, aux=aux))
    assert statuses([expect, *pushes]) == {Status.OK}
    assert (target.is_filled(), expect.outcome.aux) == (True, b"token")


def test_layers_with_unlike_head_counts_go_as_several_caches(make_engine, transport):
    def ranks(tp):
        kinds = layouts(tp=tp, layers=3, kv_heads=8), layouts(tp=tp, layers=1, kv_heads=2, block_tokens=8)
        engines = [make_engine(transport=transport) for _ in range(tp)]
        return [[Rank(engine, kind[n]) for kind in kinds] for n, engine in enumerate(engines)]

    def listed(parts):
        return "k", [part.cache for part in parts], [part.blocks for part in parts]

    sources, targets = ranks(4), ranks(2)
    operations = [
        parts[0].engine.offer(*listed([part.write() for part in parts]), end=40) for parts in sources
    ]
    operations += [
        parts[0].engine.pull([each[0].address for each in sources], *listed(parts)) for parts in targets
    ]
    assert statuses(operations) == {Status.OK}
    assert all(part.is_filled() for parts in targets for part in parts)


def test_any_holder_of_a_head_will_do(start):
    sources, (target,) = start(tp=4, **MLA), start(**MLA)
    for listed in (sources[:2], sources[2:]):
        assert statuses(offer_all(listed) + pull_all([target], listed)) == {Status.OK}


def test_a_stage_may_have_a_window_that_does_not_concern_the_other(start):
    (first, last), targets = start(pp=2), start(pp=2)
    first.write().engine.offer(*first.arguments(), end=40)
    last.write().engine.offer("k", last.cache, last.blocks[1:], start=16, end=40)
    pulls = pull_all(targets[:1], [first, last])
    pulls.append(targets[1].engine.pull(addresses([first, last]), "k", targets[1].cache, [1, 2], start=16))
    assert statuses(pulls) == {Status.OK}


def test_bytes_are_counted_on_the_link_that_carried_them(start):
    sources, (target,) = start(tp=2), start()
    assert statuses(offer_all(sources) + pull_all([target], sources)) == {Status.OK}
    received = {peer: each["bytes"]["received"] for peer, each in target.engine.stats()["by_link"].items()}
    assert received == dict.fromkeys(addresses(sources), 40 * sources[0].layout.token_bytes)


def test_a_missing_source_is_invalid_and_frees_the_rest(start):
    sources, targets = start(tp=4)[:3], start()
    offers, (pull,) = offer_all(sources), pull_all(targets, sources)
    assert statuses([pull, *offers]) == {Status.INVALID}
    assert "no source holds head 3 of layer 0" in pull.outcome.reason


@pytest.mark.parametrize("tp", [1, 2])
def test_sources_that_end_at_different_tokens_are_invalid(start, tp):
    sources, targets = start(tp=2), start(tp=tp)
    offers = [s.engine.offer(*s.arguments(), end=end) for s, end in zip(sources, (40, 39), strict=True)]
    assert statuses(offers + pull_all(targets, sources)) == {Status.INVALID}


def test_a_source_that_is_not_read_must_still_be_of_the_same_model(start):
    (first, last), targets = start(pp=2), start(pp=2)
    stranger = Rank(last.engine, attrs.evolve(last.layout, model="another"))
    offers, (pull,) = offer_all([first, stranger]), pull_all(targets[:1], [first, last])
    assert statuses([pull, offers[1]]) == {Status.INCOMPATIBLE}
    assert pull.outcome.peer == last.address


@pytest.mark.parametrize(
    ("blow", "status"),
    [
        (lambda engine: engine.refuse("k"), Status.DECLINED),
        (lambda engine: engine.close(), Status.PEER_LOST),
    ],
)
def test_one_sources_failure_frees_all_the_others_at_once(start, blow, status):
    (*others, last), targets = start(tp=4), start(tp=2)
    for target in targets:
        assert outcome_of(target.engine.link(addresses([*others, last]), timeout=PATIENCE)).ok
    offers, pulls = offer_all(others), pull_all(targets, [*others, last])
    eventually(lambda: all(offer.state == "SERVING" for offer in offers))
    blow(last.engine)
    assert statuses(offers + pulls) == {status}


def test_a_timeout_names_the_source_that_did_not_offer(start):
    sources, targets = start(tp=2), start()
    outcome_of(targets[0].engine.link(addresses(sources), timeout=PATIENCE))
    offers, (pull,) = offer_all(sources[1:]), pull_all(targets, sources, timeout=0.5)
    assert (statuses([pull]), statuses(offers)) == ({Status.TIMEOUT}, {Status.CANCELLED})
    assert f"from {sources[0].address} failed: the source did not offer" in pull.outcome.reason


def test_an_expect_says_how_many_ranks_pushed(start):
    (source, _), (target,) = start(tp=2), start()
    outcome_of(source.engine.link(target.address, timeout=PATIENCE))
    source.engine.push(target.address, *source.arguments())
    Transfer(source.engine, target.engine).finish()  # whose messages follow the push's
    expect = target.engine.expect(*target.arguments(), timeout=0.05)
    assert "only 1 of 2 ranks pushed" in outcome_of(expect).reason


def test_a_destination_that_has_its_share_may_close_before_the_others_come(start):
    (source,), targets = start(), start(tp=2)
    push = source.write().engine.push(addresses(targets), *source.arguments(), end=40)
    for target in targets:
        assert outcome_of(target.engine.expect(*target.arguments())).ok
        target.engine.close()
    assert outcome_of(push).ok


def test_an_empty_list_is_a_mistake(start):
    (rank,) = start()
    for call in rank.engine.pull, rank.engine.push:
        with pytest.raises(Error, match="lists no address"):
            call([], *rank.arguments())
