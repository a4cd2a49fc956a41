"""A tiny Qwen3-Next on real servers. Half of its layers keep recurrent state."""

import pytest
from servers import assert_freed, prompt_of
from tiny_models import write_model

pytestmark = pytest.mark.timeout(900)

PROMPTS = [prompt_of(length, seed=length) for length in (5, 37, 64, 150)]  # Chunks have 64 tokens.
FLAGS = "--disable-radix-cache"  # The stand-in for the kernel keeps no checkpoints of the state.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models"), "qwen3-next")


def serve(fleet, model, role, tp=1, flags="", stand_ins=""):
    flags = f"{FLAGS} --tp-size {tp} {flags}"
    return fleet.serve(
        f"{role or 'single'}-{tp}", model, flags, role=role, stand_ins=f"gated-delta {stand_ins}"
    )


@pytest.fixture(scope="module")
def one_rank(fleet, model):
    return {role: serve(fleet, model, role) for role in (None, "prefill", "decode")}


@pytest.fixture(scope="module")
def expected(one_rank):
    answers = [one_rank[None].ready().tokens(prompt) for prompt in PROMPTS]
    one_rank[None].kill()
    return answers


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 1), (2, 1), (1, 2)])
def test_the_tokens_are_a_single_servers(own_fleet, model, one_rank, expected, prefill_tp, decode_tp):
    pair = [
        one_rank[role] if tp == 1 else serve(own_fleet, model, role, tp)
        for role, tp in (("prefill", prefill_tp), ("decode", decode_tp))
    ]
    router = own_fleet.route(*pair)
    assert [router.tokens(prompt) for prompt in PROMPTS] == expected
    assert_freed(*pair)


@pytest.mark.parametrize("method", ["follow_bootstrap_room", "round_robin"])
def test_prefill_may_be_data_parallel(own_fleet, model, one_rank, expected, method):
    flags = f"--attn-dp-size 2 --load-balance-method {method}"
    prefill = serve(own_fleet, model, "prefill", 2, flags, stand_ins="data-parallel")
    router = own_fleet.route(prefill, one_rank["decode"])
    for _ in range(10):  # The router draws the rooms.
        assert [router.tokens(prompt) for prompt in PROMPTS] == expected
        if served := all(prefill.metric("sglang:fsmkv_payload_bytes_total", rank=rank) for rank in "01"):
            break
    assert served
    assert_freed(prefill, one_rank["decode"])


def test_decode_may_be_data_parallel(own_fleet, model, one_rank, expected):
    decode = serve(own_fleet, model, "decode", 2, "--attn-dp-size 2", stand_ins="data-parallel")
    router = own_fleet.route(one_rank["prefill"], decode)
    assert [router.tokens(prompt) for prompt in PROMPTS] == expected
    assert all(decode.metric("sglang:fsmkv_payload_bytes_total", rank=rank) for rank in "01")
    assert_freed(one_rank["prefill"], decode)


def test_without_the_state_only_prefills_own_token_is_right(own_fleet, model, one_rank, expected):
    router = own_fleet.route(one_rank["prefill"], serve(own_fleet, model, "decode", stand_ins="no-state"))
    for prompt, right in zip(PROMPTS, expected, strict=True):
        answer = router.tokens(prompt)
        assert answer[0] == right[0]
        assert answer != right
