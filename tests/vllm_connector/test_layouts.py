"""Every value that D's kernels read is right, and D computes only the prompt's last token."""

from fractions import Fraction
from unittest import mock

import kinds
import pytest
import torch
from kinds import BLOCK, PAGED, WINDOW, chunked, compressed, full, gated_delta, latent, mamba2, sliding
from shells import BLOCKS, DECODED, DONE, FAILED, LAYERS, assert_loaded, run, serve
from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

import fsmkv

FP8 = {"dtype": torch.uint8, "spec": {"kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}}
PACKED = {"spec": {"num_head_slots": 2, "state_content_bytes": 64}}


def by_head(tp, heads=4):
    slots = {
        "num_head_slots": 2 * max(1, heads // tp),
        "kv_head_major_slots": True,
        "state_content_bytes": 16,
    }
    return {"tp": tp, "heads": heads, "spec": slots}


SIDES = {
    "alike": ({}, {}),
    "tp 2 to 1": ({"tp": 2}, {}),
    "tp 1 to 2": ({}, {"tp": 2}),
    "replicated heads to fewer ranks": ({"tp": 4, "heads": 2}, {"heads": 2}),
    "replicated heads to more ranks": ({"tp": 2, "heads": 2}, {"tp": 4, "heads": 2}),
    "pp 2 to 1": ({"pp": 2}, {"tp": 2}),
    "pp 1 to 2": ({"tp": 2}, {"pp": 2}),
    "token-major": ({"order": "LBNHC", "tp": 2}, {"order": "LBNHC"}),
    "block-major to head-major": ({"order": "BLNHC"}, {"order": "LHBNC", "tp": 2}),
    "kernel pages": ({"page": 4, "tp": 2}, {"page": 4}),
    "fp8": (FP8, FP8 | {"tp": 2}),
    "packed slots": (PACKED | {"tp": 2}, PACKED | {"tp": 2}),
    "chunked prefill": ({"batch": 24}, {}),
    "slots grouped by head": (by_head(2), by_head(1)),
    "slots of replicated heads": (by_head(4, heads=2), by_head(1, heads=2)),
    "smaller blocks": ({"block_size": 48}, {"tp": 2}),
    "larger blocks": ({"tp": 2}, {"block_size": 64, "page": 8}),
    "whole pages": ({"backend": PAGED, "tp": 2}, {"backend": PAGED}),
    "whole pages in unequal blocks": ({"backend": PAGED}, {"backend": PAGED, "block_size": 64, "page": 16}),
    "asynchronous scheduling": ({"is_async": True, "batch": 24}, {"is_async": True}),
    "drafts": ({"drafts": 2}, {"drafts": 2}),
    "tcp": ({"transport": "tcp", "tp": 2}, {}),
}
PACKED_BLOCKS = {"order": "BLHNC"}  # which lets the layers' pages differ in size
MODELS = {
    "full": ([full], {}),
    "MLA": ([latent], {}),
    "sliding": ([sliding], {}),
    "sliding and full": ([sliding, full], {}),
    "four groups": ([sliding, sliding, sliding, full], {}),
    "chunked and full": ([chunked, full], {}),
    "gated delta": ([gated_delta, gated_delta, gated_delta, full], {}),
    "Mamba2 and full": ([mamba2, full], {}),
    "Mamba2 alone": ([mamba2], {}),
    "Kimi Linear": ([gated_delta, latent], {}),
    "DeepSeek V4": ([kinds.tail_window, compressed, kinds.indexer, latent], PACKED_BLOCKS),
    "GLM5-Next": ([gated_delta, latent, compressed, kinds.tail_ring], PACKED_BLOCKS),
}


def pair(make_shell, model, *sides, **both):
    layers, options = MODELS[model]
    return [make_shell(layers, **options | both | side) for side in sides]


@pytest.mark.parametrize("sides", SIDES)
def test_the_two_sides_may_differ(make_shell, sides):
    assert_loaded(*(make_shell(**side) for side in SIDES[sides]), range(100))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tps", [(2, 1), (1, 2)], ids=str)
def test_prompts_that_end_at_every_edge_of_a_block_or_window(make_shell, model, tps):
    prefill, decode = pair(make_shell, model, *({"tp": tp} for tp in tps), batch=40)
    for length in (1, 2, BLOCK, BLOCK + 1, *range(2 * WINDOW - 2, 2 * WINDOW + 3), 150):
        assert_loaded(prefill, decode, range(1000 * length, 1001 * length))


@pytest.mark.parametrize("model", [model for model in MODELS if model != "GLM5-Next"])
@pytest.mark.parametrize("blocks", [(16, 16), (16, 32), (48, 16)], ids=str)
def test_a_conversation_that_grows_hits_both_prefix_caches(make_shell, model, blocks):
    prefill, decode = pair(make_shell, model, *({"block_size": size} for size in blocks))
    for length in (40, 49, 49, 70, 120, 98, 200, 60):
        assert_loaded(prefill, decode, range(length))


STATE_SIDES = {
    "replicated groups to fewer ranks": ({"tp": 4}, {}),
    "replicated groups to more ranks": ({"tp": 2}, {"tp": 4}),
    "replicated attention heads": ({"tp": 4, "heads": 2, "block_size": 32}, {"heads": 2}),
    "both orders of conv state": ({"is_dim_first": True, "tp": 2}, {}),
    "no prefix cache on P": ({"has_prefix_cache": False}, {"tp": 2}),
    "no prefix cache on D": ({"tp": 2}, {"has_prefix_cache": False}),
    "a stage for each layer": ({"pp": 4}, {"tp": 2, "pp": 2}),
    "kernel pages": ({"page": 4}, {"page": 8, "block_size": 32}),
    "drafts": ({"drafts": 2, "tp": 2}, {"drafts": 2}),
    "drafts and no prefix cache": ({"drafts": 2, "has_prefix_cache": False},) * 2,
    "asynchronous scheduling": ({"is_async": True, "batch": 32}, {"is_async": True}),
    "tcp": ({"transport": "tcp", "tp": 2}, {}),
}


@pytest.mark.parametrize("sides", STATE_SIDES)
def test_the_two_sides_of_a_recurrent_model_may_differ(make_shell, sides):
    prefill, decode = (make_shell([mamba2, full, gated_delta, full], **side) for side in STATE_SIDES[sides])
    for length in 100, 2 * WINDOW + 1:
        assert_loaded(prefill, decode, range(1000 * length, 1001 * length))


@pytest.mark.parametrize(("kind", "tps"), [(kinds.replicated_state, (2, 4)), (kinds.unnamed_state, (2, 2))])
def test_state_without_components(make_shell, kind, tps):
    assert_loaded(*(make_shell([kind, full], tp=tp) for tp in tps), range(100))


@pytest.mark.parametrize("model", ["DeepSeek V4", "GLM5-Next"])
def test_compressed_caches_in_whole_pages(make_shell, model):
    assert_loaded(*pair(make_shell, model, {"tp": 2}, {}, backend=PAGED), range(103))


def test_a_window_that_the_prefix_cache_leaves_out_is_loaded_and_not_replayed(make_shell):
    assert_loaded(*(make_shell([kinds.replayed_window, latent], tp=tp) for tp in (1, 2)), range(100))


DEALT = {
    "MLA, 1 to 4": ([latent], {}, {"tp": 4, "dcp": 4}),
    "MLA, 4 to 2 of 4": ([latent], {"tp": 4, "dcp": 4}, {"tp": 4, "dcp": 2, "interleave": 16}),
    "MLA, unequal blocks": ([latent], {"tp": 2, "dcp": 2, "block_size": 48}, {"tp": 4, "dcp": 4, "pp": 2}),
    "grouped heads": ([full], {"heads": 2, "tp": 4, "dcp": 2}, {"heads": 2}),
    "to grouped heads": ([full], {"heads": 2, "tp": 2}, {"heads": 2, "tp": 4, "dcp": 2, "page": 4}),
    "several pages at a time": ([latent], {}, {"tp": 2, "dcp": 2, "page": 4, "interleave": 8}),
    "beside state": ([gated_delta, latent], {"tp": 2}, {"tp": 4, "dcp": 2}),
    "from beside state": ([mamba2, latent], {"tp": 4, "dcp": 4}, {"tp": 2, "dcp": 2}),
    "compressed": ([compressed], {"tp": 2, "dcp": 2, "interleave": 8}, {"tp": 4, "dcp": 4, "interleave": 4}),
    "whole pages, dealt alike": ([latent], *[{"backend": PAGED, "tp": 2, "dcp": 2}] * 2),
    "whole pages, dealt whole": (
        [latent], {"backend": PAGED}, {"backend": PAGED, "tp": 2, "dcp": 2, "interleave": BLOCK}
    ),
    "whole padded pages": (
        [compressed], {"backend": PAGED}, {"backend": PAGED, "tp": 2, "dcp": 2, "interleave": BLOCK}
    ),
    "prefill ranks with copies": ([full], {"pcp": 2, "tp": 2, "role": "kv_producer"}, {}),
    "prefill ranks with shares": ([full], {"pcp": 2, "dcp": 2, "tp": 2, "role": "kv_producer"}, {}),
    "prefill and tensor ranks": ([latent], {"pcp": 2, "dcp": 4, "tp": 2, "role": "kv_producer"}, {"tp": 2}),
}  # fmt: skip


@pytest.mark.parametrize("case", DEALT)
def test_context_parallelism(make_shell, case):
    layers, *sides = DEALT[case]
    prefill, decode = (make_shell(layers, **side) for side in sides)
    for length in 2, 7, 65, 150, 200:
        assert_loaded(prefill, decode, range(length))


def test_only_the_tokens_that_d_lacks_are_moved(make_shell):
    prefill, decode = make_shell(), make_shell()
    for length in (5 * BLOCK + 1, 8 * BLOCK + 3, 8 * BLOCK + 1):
        assert_loaded(prefill, decode, range(length))
    token_bytes = LAYERS * 4 * 2 * 8 * 2
    assert [nbytes / token_bytes for _, _, nbytes, _ in prefill.outcomes] == [5 * BLOCK, 3 * BLOCK + 2, 0]


@pytest.mark.parametrize("options", [{}, {"page": 4}, {"tp": 2, "dcp": 2, "heads": 1}], ids=str)
def test_what_state_left_in_a_block_is_gone_from_beside_the_loaded_tokens(make_shell, options):
    """vLLM zeroes no block that is to be loaded, and a kernel may multiply by a masked NaN."""
    sides = {"heads": options.get("heads", 4), "block_size": 32}, options | {"block_size": 64}
    prefill, decode = (make_shell([mamba2, full], **side) for side in sides)
    for rank in decode.ranks:
        for tensor in rank.tensors.values():
            tensor.view(torch.uint8).fill_(255)
    request = decode.submit(range(70), prefill.prefill(range(70)))
    run(prefill, decode, until=lambda: request.num_output_tokens)
    tables = decode.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    for rank in decode.ranks:
        (group, table) = next(each for each in zip(rank.groups, tables, strict=True) if each[0].dcp_sharded)
        blocks = rank.tensors[group.layer_names[0]].unflatten(0, (BLOCKS, -1))[table]
        assert not (blocks.view(torch.uint8) == 255).all(dim=-1).any()


@pytest.mark.parametrize("most", [0, 2 * BLOCK])
def test_vllm_may_take_fewer_tokens_than_p_has(make_shell, most):
    prefill, decode = make_shell(), make_shell(batch=40)
    decode.scheduler.connector.get_num_new_matched_tokens = lambda *_: (most, most > 0)
    assert decode.computed[serve(prefill, decode, range(100))] == 99 - most + DECODED
    assert prefill.statuses() == ["OK"]


@pytest.mark.parametrize("kind", [sliding, mamba2])
def test_a_window_or_a_state_is_never_taken_for_an_earlier_one(make_shell, kind):
    prefill, decode = make_shell([kind, full]), make_shell([kind, full], policy="recompute")
    decode.scheduler.connector.get_num_new_matched_tokens = lambda *_: (3 * BLOCK, True)
    assert decode.computed[serve(prefill, decode, range(100))] == 99 + DECODED
    assert decode.statuses() == ["INVALID"]


def test_p_that_scores_its_whole_prompt_offers_no_state(make_shell):
    prefill, decode = make_shell([mamba2, full]), make_shell([mamba2, full])
    scoring = prefill.submit(range(100), {"do_remote_decode": True}, 1, sampling={"prompt_logprobs": 1})
    request = decode.submit(range(100), prefill.answer(scoring))
    run(prefill, decode)
    assert (prefill.computed[scoring], request.status, decode.computed[request]) == (100, DONE, 99 + DECODED)


@pytest.mark.parametrize("kind", [full, mamba2])
def test_d_computes_the_tokens_that_a_drafter_rewrites(make_shell, kind):
    with mock.patch.object(VllmConfig, "num_reprefillable_tokens", 3):
        prefill, decode = make_shell([kind, full]), make_shell([kind, full])
        assert decode.computed[serve(prefill, decode, range(100))] == 2 + DECODED


@pytest.mark.parametrize("layers", [[sliding, full], [sliding, sliding, full, full]], ids=["mixed", "apart"])
def test_several_groups_cross_pipeline_stages(make_shell, layers):
    assert_loaded(make_shell(layers, pp=2), make_shell(layers, tp=2), range(100))


@pytest.mark.parametrize(
    ("both", "other", "named"),
    [
        ({"backend": PAGED}, {"block_size": 32}, "whole pages of 32 tokens"),
        ({"backend": PAGED, "kinds": [latent]}, {"tp": 2, "dcp": 2}, "dealt 1 at a time among 2 ranks"),
        ({}, {"dtype": torch.float16}, "float16"),
        ({}, {"backend": "FLASHINFER"}, "FLASHINFER"),
        ({}, {"model": "tuned"}, "tuned"),
        (PACKED, {"tp": 2}, "for tp=2"),
        ({"kinds": [kinds.unnamed_state, full]}, {"tp": 2}, "model.layers.0.attn"),
        ({"kinds": [mamba2, full]}, {"drafts": 2}, "model.layers.0.attn"),
    ],
)
def test_sides_that_disagree_fail_the_request_and_say_why(make_shell, warnings, both, other, named):
    prefill, decode = make_shell(**both), make_shell(**both | other)
    assert serve(prefill, decode, range(100)).status == FAILED
    assert "INCOMPATIBLE" in warnings.text
    assert named in warnings.text


def with_sinks(sizes):
    spec = AttentionSpec(head_size=8, **sizes.attention)
    return managers.SinkFullAttentionManager.layer_config(spec, sink_len=BLOCK)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kinds": [with_sinks]}, "SinkFullAttentionManager, which manages the cache of model.layers.0.attn"),
        ({"spec": {"tokens_per_state": Fraction(1, 2)}}, "several rows for each token"),
        ({"pcp": 2}, "prefill_context_parallel_size above 1 on a server that loads"),
        ({"kinds": [mamba2, latent], "pcp": 2, "dcp": 2, "role": "kv_producer"}, "both kinds"),
        ({"late": {"enable_kv_checksum": True}}, "enable_kv_checksum"),
    ],
)
def test_what_is_not_supported_is_refused_at_start_up(make_shell, options, named):
    with pytest.raises(fsmkv.Error, match=named):
        make_shell(**options)
