"""Every value that D's attention reads is right, and D computes only the prompt's last token."""

import pytest
import torch
from shells import BLOCK, LAYERS, WINDOW, chunked, full, latent, run, sliding
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode, MambaSpec
from vllm.v1.request import RequestStatus

import fsmkv

DECODED = 3
FP8 = {"dtype": torch.uint8, "spec": {"kv_quant_mode": KVQuantMode.FP8_PER_TENSOR}}
PACKED = {"spec": {"num_head_slots": 2, "state_content_bytes": 64}}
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
    "tcp": ({"transport": "tcp", "tp": 2}, {}),
}
MODELS = {
    "full": [full],
    "MLA": [latent],
    "sliding": [sliding],
    "sliding and full": [sliding, full],
    "four groups": [sliding, sliding, sliding, full],
    "chunked and full": [chunked, full],
}


def serve(prefill, decode, prompt):
    request = decode.submit(prompt, prefill.prefill(prompt), DECODED)
    run(prefill, decode)
    return request


def assert_loaded(prefill, decode, prompt):
    request = serve(prefill, decode, prompt)
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert decode.computed[request] == DECODED
    assert set(prefill.statuses()) == {"OK"}


@pytest.mark.parametrize("sides", SIDES)
def test_the_two_sides_may_differ(make_shell, sides):
    assert_loaded(*(make_shell(**side) for side in SIDES[sides]), range(100))


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("tps", [(2, 1), (1, 2)], ids=str)
def test_prompts_that_end_at_every_edge_of_a_block_or_window(make_shell, model, tps):
    prefill, decode = (make_shell(MODELS[model], tp=tp, batch=40) for tp in tps)
    for length in (1, 2, BLOCK, BLOCK + 1, *range(2 * WINDOW - 2, 2 * WINDOW + 3), 150):
        assert_loaded(prefill, decode, range(1000 * length, 1001 * length))


@pytest.mark.parametrize("model", MODELS)
def test_a_conversation_that_grows_hits_both_prefix_caches(make_shell, model):
    prefill, decode = make_shell(MODELS[model]), make_shell(MODELS[model])
    for length in (40, 49, 49, 70, 200, 60):
        assert_loaded(prefill, decode, range(length))


def test_only_the_blocks_that_d_lacks_are_moved(make_shell):
    prefill, decode = make_shell(), make_shell()
    for length in (5 * BLOCK + 1, 8 * BLOCK + 1, 8 * BLOCK + 1):
        assert_loaded(prefill, decode, range(length))
    block_bytes = LAYERS * 4 * BLOCK * 2 * 8 * 2
    assert [nbytes / block_bytes for _, _, nbytes, _ in prefill.outcomes] == [5, 3, 0]


@pytest.mark.parametrize("most", [0, 2 * BLOCK])
def test_vllm_may_take_fewer_tokens_than_p_has(make_shell, most):
    prefill, decode = make_shell(), make_shell(batch=40)
    decode.scheduler.connector.get_num_new_matched_tokens = lambda *_: (most, most > 0)
    assert decode.computed[serve(prefill, decode, range(100))] == 99 - most + DECODED
    assert prefill.statuses() == ["OK"]


def test_several_groups_cross_pipeline_stages(make_shell):
    assert_loaded(make_shell([sliding, full], pp=2), make_shell([sliding, full], tp=2), range(100))


@pytest.mark.parametrize(
    ("one", "other", "named"),
    [
        ({}, {"block_size": 32}, "blocks of 32 tokens"),
        ({}, {"dtype": torch.float16}, "float16"),
        ({}, {"backend": "FLASHINFER"}, "FLASHINFER"),
        ({}, {"model": "tuned"}, "tuned"),
        (PACKED, PACKED | {"tp": 2}, "for tp=2"),
    ],
)
def test_sides_that_disagree_fail_the_request_and_say_why(make_shell, warnings, one, other, named):
    prefill, decode = make_shell(**one), make_shell(**other)
    assert serve(prefill, decode, range(100)).status == RequestStatus.FINISHED_ERROR
    assert "INCOMPATIBLE" in warnings.text
    assert named in warnings.text


def recurrent(block_size, **_):
    return managers.MambaManager.layer_config(MambaSpec(block_size, ((4, 8),), (torch.float32,)))


def with_sinks(**spec):
    return managers.SinkFullAttentionManager.layer_config(AttentionSpec(head_size=8, **spec), sink_len=BLOCK)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kinds": [recurrent]}, "MambaSpec, the cache of model.layers.0.attn"),
        ({"kinds": [with_sinks]}, "SinkFullAttentionManager"),
        ({"kinds": [latent], "spec": {"tokens_per_state": 4}}, "compressed"),
        ({"kinds": [sliding, sliding, full, full], "pp": 2}, "pipeline stage"),
    ],
)
def test_an_unknown_cache_is_refused_at_start_up(make_shell, options, named):
    with pytest.raises(fsmkv.Error, match=named):
        make_shell(**options)
