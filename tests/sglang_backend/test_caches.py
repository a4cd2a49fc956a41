"""Every kind of cache, between every arrangement of ranks and pages. Every byte of decode's is checked."""

import re

import pytest
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.utils import append_state_component, setup_state_kv_args
from shells import Receiving, Sending, assert_nothing_is_held, failure_of, serve

import fsmkv

ARRANGEMENTS = {
    "1-to-1": ({}, {}),
    "2-to-1": ({"tp_size": 2}, {}),
    "1-to-2": ({}, {"tp_size": 2}),
    "stages-to-2": ({"pp_size": 2}, {"tp_size": 2}),
    "2-to-stages": ({"tp_size": 2}, {"pp_size": 2}),
}
KNOWN = StateType.MAMBA, StateType.SWA, StateType.DSA


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", ["llama", "deepseek", "indexed", "windowed", "qwen3-next", "mamba2"])
def test_a_prompt_arrives_whole_in_chunks_and_after_a_cached_prefix(make_shell, kind, arrangement):
    page = 64 if kind == "indexed" else 16
    prefill, decode = (
        make_shell(mode, kind, page=page, **flags)
        for mode, flags in zip(("prefill", "decode"), ARRANGEMENTS[arrangement], strict=True)
    )
    serve(prefill, decode, tokens=200, chunks=(64, 128))
    serve(prefill, decode, tokens=200, cached=192)  # which reaches into a window
    serve(prefill, decode, tokens=192, cached=192)
    assert_nothing_is_held(prefill, decode)


@pytest.mark.parametrize(
    ("prefill_flags", "decode_flags"), [({"tp_size": 4}, {}), ({"pp_size": 4}, {"tp_size": 2})]
)
def test_ranks_may_outnumber_heads_and_a_stage_may_lack_a_kind(make_shell, prefill_flags, decode_flags):
    kind = "llama" if "tp_size" in prefill_flags else "qwen3-next"
    serve(
        make_shell("prefill", kind, **prefill_flags), make_shell("decode", kind, **decode_flags), chunks=[32]
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3-next"])
@pytest.mark.parametrize(("prefill_page", "decode_page", "cached"), [(16, 1, 37), (1, 16, 32), (64, 16, 80)])
def test_page_sizes_may_differ(make_shell, kind, prefill_page, decode_page, cached):
    prefill, decode = (
        make_shell("prefill", kind, page=prefill_page),
        make_shell("decode", kind, page=decode_page),
    )
    sending = serve(prefill, decode, tokens=150, cached=cached, chunks=[128])
    assert sending.cached == cached // prefill_page * prefill_page


def test_a_stage_that_has_not_heard_of_the_prefix_offers_more_than_is_read(make_shell):
    prefill, decode = make_shell("prefill", "windowed"), make_shell("decode", "windowed")
    sending = Sending(prefill)
    (sender,) = sending.transfers
    sending.cached = sending.sent = sender.pop_decode_prefix_len()
    sender.init(len(sending.place.pages), sending.row)
    receiving = Receiving(decode, prefill.address, sending.room).ask().allocate(cached=80)
    sending.compute()
    receiving.assert_arrived()
    assert sending.cached == 0


@pytest.mark.parametrize(("kind", "tp"), [("deepseek", 2), ("llama", 4), ("qwen3-next", 2)])
def test_decode_may_deal_its_tokens(make_shell, kind, tp):
    drafter = 4 if kind == "deepseek" else None
    prefill = make_shell("prefill", kind, drafter=drafter)
    decode = make_shell("decode", kind, tp_size=tp, dcp_size=2, drafter=drafter)
    serve(prefill, decode, tokens=151, chunks=[48])
    serve(prefill, decode, tokens=151, cached=64)


@pytest.mark.parametrize(("kind", "heads"), [("llama", 1), ("llama", 4), ("deepseek", 2), ("indexed", 1)])
def test_a_drafters_cache_shards_by_its_own_heads(make_shell, kind, heads):
    prefill = make_shell("prefill", kind, page=64, drafter=heads, pp_size=2)
    decode = make_shell("decode", kind, page=64, drafter=heads, tp_size=2)
    assert any(name.startswith("draft") for name in decode.ranks[0].manager.caches.named)
    serve(prefill, decode, tokens=200, cached=64, chunks=[128])


def test_decode_may_draft_though_prefill_does_not(make_shell):
    prefill, decode = make_shell("prefill"), make_shell("decode", drafter=2, hidden_size=128)
    (rank,) = decode.ranks
    rank.rows.output_hidden_states.fill_(7)  # an earlier request's
    rank.memory._rows = [entry for entry in rank.memory._rows if entry[0][0] != "draft"]
    serve(prefill, decode)
    assert not rank.rows.output_hidden_states[5].any()
    assert rank.rows.output_hidden_states[4].all()


@pytest.mark.parametrize(
    ("kind", "decodes", "words"),
    [
        ("llama", {"dtype": "bfloat16"}, "dtype float32.* at the source and .*dtype bfloat16"),
        ("llama", {"served_model_name": "other"}, "model is 'llama.* at the source and 'other"),
        ("llama", {"config": {"num_key_value_heads": 4}}, "kv_heads is 2 at the source and 4"),
        ("windowed", {"page": 4}, "page size 16.* at the source and .*page size 4"),
    ],
)
def test_servers_that_disagree_fail_the_request_and_say_on_what(make_shell, kind, decodes, words):
    reason = failure_of(make_shell("prefill", kind), make_shell("decode", kind, **decodes))
    assert re.search(f"INCOMPATIBLE.*{words}", reason)


def test_state_that_cannot_be_resharded_fails_the_request(make_shell):
    one_group = {"mamba_n_groups": 1}  # of which each rank has a copy
    prefill = make_shell("prefill", "mamba2", config=one_group)
    decode = make_shell("decode", "mamba2", config=one_group, tp_size=2)
    assert "no source has a cache named 'state 0.1 of 32 x " in failure_of(prefill, decode)


def test_the_option_model_joins_servers_with_different_names(make_shell, monkeypatch):
    monkeypatch.setenv("FSMKV_OPTIONS", '{"model": "ours"}')
    serve(make_shell("prefill"), make_shell("decode", served_model_name="other"))


@pytest.mark.parametrize(
    "kind", [kind for kind in StateType if kind not in KNOWN], ids=lambda kind: kind.value
)
def test_any_other_kind_of_cache_is_refused_at_the_start_by_name(make_shell, monkeypatch, kind):
    def with_another(args, *more, **options):
        setup_state_kv_args(args, *more, **options)
        append_state_component(args, kind, [], [], [])

    monkeypatch.setattr("sglang.srt.disaggregation.decode.setup_state_kv_args", with_another)
    with pytest.raises(fsmkv.Error, match=f"cannot serve a cache of the kind '{kind.value}'"):
        make_shell("decode")


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("llama", {"late": {"enable_hisparse": True}}, "HiSparse"),
        (
            "llama",
            {"late": {"enable_memory_saver": True}},
            "--enable-memory-saver on the transports auto, shm, nixl-direct",
        ),
        ("llama", {"late": {"device": "npu"}}, "the device 'npu'"),
        ("deepseek", {"late": {"kv_cache_dtype": "fp4_mx_block16"}}, "a cache of the type 'fp4_mx_block16'"),
        (
            "llama",
            {"late": {"disaggregation_enable_kv_checksum": True}},
            "--disaggregation-enable-kv-checksum",
        ),
        (
            "windowed",
            {"tp_size": 2, "dcp_size": 2},
            "a cache of the kind 'swa' with decode context parallelism",
        ),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_the_start(make_shell, kind, options, words):
    with pytest.raises(fsmkv.Error, match=f"cannot serve {words}"):
        make_shell("decode", kind, **options)


def test_rocm_is_refused_though_sglang_calls_it_cuda(make_shell, monkeypatch):
    monkeypatch.setattr("fsmkv.integrations.sglang.pools.is_hip", lambda: True)
    with pytest.raises(fsmkv.Error, match="cannot serve a ROCm device"):
        make_shell("decode", late={"device": "cuda"})
