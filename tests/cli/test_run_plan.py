"""Pools fit the workload and the host, or the run is refused with the sizes."""

from collections import Counter
from itertools import product

import pytest

from fsmkv.cli.run.models import PRESETS, Parallelism
from fsmkv.cli.run.plan import Options, PlanError, Role, make_plan
from fsmkv.transports.room import Room
from fsmkv.workload.requests import Request

MIB, GIB = 1 << 20, 1 << 30


def plan_for(lengths, ram=64 * GIB, here=Role, **options):
    requests = [Request(0, tokens) for tokens in lengths]
    options = Options(**{"model": "llama3-8b", **options})
    return make_plan(options, options.places(*here), requests, Room(ram, "free"))


def test_the_presets_have_their_models_sizes():
    assert PRESETS["tiny"].token_bytes == 512
    assert PRESETS["llama3-8b"].token_bytes == 128 << 10
    assert PRESETS["llama3-70b"].token_bytes == 320 << 10
    assert PRESETS["gpt2"].token_bytes == 12 * 2 * 768 * 2
    assert PRESETS["deepseek-v3"].token_bytes == 70_272


def test_a_pool_is_bounded_but_fits_the_longest_prompt():
    assert plan_for([1000] * 1000).pool_bytes == GIB
    assert plan_for([1000, 20_001]).pool_tokens == 20_016
    assert plan_for([16, 17]).pool_tokens == 48


def test_a_pool_shrinks_on_a_small_host():
    assert 1000 <= plan_for([1000] * 1000, ram=GIB).pool_tokens <= 2000


def test_a_run_that_cannot_fit_is_refused_with_the_sizes():
    with pytest.raises(PlanError, match=r"needs 32\.2 GiB, but only 8 GiB is free.* 16 GiB .*131,072 tokens"):
        plan_for([131_072], ram=8 * GIB)


def test_a_chosen_pool_is_used_or_refused_but_never_changed():
    assert plan_for([100], pool_tokens=65_536).pool_tokens == 65_536
    with pytest.raises(PlanError, match="cannot hold the longest prompt, of 100"):
        plan_for([100], pool_tokens=99)
    with pytest.raises(PlanError, match="not enough memory"):
        plan_for([100], pool_tokens=65_536, ram=8 * GIB)


def test_every_rank_that_repeats_a_head_needs_room_for_it():
    mla = {"model": "deepseek-v3", "ram": 4 * GIB}
    assert plan_for([16_384], **mla).pool_tokens == 16_384
    with pytest.raises(PlanError, match=r"needs 6 GiB.*fewer ranks"):
        plan_for([16_384], decode=Parallelism(4, 1), **mla)
    assert plan_for([16_384], decode=Parallelism(4, 1), here=[Role.PREFILL], **mla).pool_tokens == 16_384


def test_splitting_a_side_leaves_the_pool_and_so_the_hits_alone():
    split = plan_for([1000] * 1000, prefill=Parallelism(4, 2), decode=Parallelism(8, 3))
    assert split.pool_tokens == plan_for([1000] * 1000).pool_tokens


@pytest.mark.parametrize("model", PRESETS)
@pytest.mark.parametrize("pp", [1, 2, 3, 4])
@pytest.mark.parametrize("tp", [1, 2, 3, 8, 16])
def test_a_sides_ranks_hold_the_whole_model_between_them(model, tp, pp):
    options = Options(model=model, decode=Parallelism(tp, pp))
    caches = options.preset.caches
    if any(whole.kv_heads % tp and tp % whole.kv_heads for whole in caches.values()):
        with pytest.raises(PlanError, match=f"--decode tp={tp},pp={pp} does not fit: tp must divide"):
            options.require_fit()
        return
    options.require_fit()
    ranks = [place.part_of(options.preset).caches for place in options.places(Role.DECODE)]
    for name, whole in caches.items():
        parts = [rank[name] for rank in ranks if name in rank]
        held = Counter(pair for part in parts for pair in product(part.own_layers, part.own_heads))
        everything = product(range(whole.layers), range(whole.kv_heads))
        assert held == dict.fromkeys(everything, max(1, tp // whole.kv_heads))


@pytest.mark.parametrize("interleave", [0, 3])
def test_tokens_are_dealt_within_a_block(interleave):
    with pytest.raises(PlanError, match="interleave must divide the 64 tokens"):
        Options(model="tiny", decode=Parallelism(1, 1, 2, interleave)).require_fit()


def test_deadlines_allow_for_simulated_compute():
    assert plan_for([1000], chunk_tokens=10, layer_seconds=1).timeout > 100 * 32
