"""Several samples and prompts in one request: nothing is computed twice, or held for a lease."""

import pytest
from kinds import BLOCK, full, gated_delta, sliding
from routers import FOR_DECODE, answer, computed, in_turn, introduce, kept_by_the_router, post
from shells import DECODED, DONE, run

from fsmkv.integrations.vllm import loads

PROMPTS = [range(100), range(1000, 1070), range(100), range(5, 6)]
MODELS = pytest.mark.parametrize(
    "layers", [[full], [sliding, full], [gated_delta, full]], ids=["full", "sliding", "state"]
)


@MODELS
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("count", "n"), [(1, 3), (4, 1), (3, 3)])
def test_every_sample_of_every_prompt_is_loaded(make_shell, layers, replicas, count, n):
    prefill, decodes = make_shell(layers, tp=2), [make_shell(layers) for _ in range(replicas)]
    requests = post(decodes, PROMPTS[:count], in_turn(prefill, PROMPTS[:count], n), n)
    run(prefill, *decodes)
    assert computed(decodes, requests) == [DECODED] * count * n
    assert prefill.statuses() == ["OK"] * 2 * count * n


@MODELS
def test_without_a_prefix_cache_p_still_computes_a_prompt_once(make_shell, layers):
    prefill, decode = (make_shell(layers, has_prefix_cache=False) for _ in range(2))
    requests = post([decode], PROMPTS[:1], in_turn(prefill, PROMPTS[:1], n=4), n=4)
    run(prefill, decode)
    assert sum(prefill.computed.values()) <= 100 + 3
    assert computed([decode], requests) == [DECODED] * 4


def test_samples_on_one_rank_share_the_blocks_that_the_first_has_loaded(make_shell):
    prefill, decode = make_shell(), make_shell()
    post([decode], PROMPTS[:1], in_turn(prefill, PROMPTS[:1], n=3), n=3)
    run(prefill, decode)
    assert [nbytes // 512 for _, _, nbytes, _ in decode.outcomes] == [99, 99 % BLOCK, 99 % BLOCK]


def test_a_sample_that_reaches_p_after_its_siblings_have_finished(make_shell):
    prefill, decode = make_shell(), make_shell()
    for sample in range(2):
        params = prefill.answer(prefill.submit(PROMPTS[0], FOR_DECODE, 1, f"{sample}_cmpl-late-0-0a1b2c3d"))
    requests = post([decode], PROMPTS[:1], params, n=2)
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED] * 2


def test_samples_that_p_never_heard_of_take_the_first_ones_blocks_or_compute(make_shell):
    prefill, decodes = make_shell(), [make_shell(), make_shell()]
    requests = post(decodes, PROMPTS[:1], in_turn(prefill, PROMPTS[:1]), n=3)
    run(prefill, *decodes)
    assert computed(decodes, requests) == [DECODED, 99 + DECODED, 99 % BLOCK + DECODED]


def test_a_prompt_that_p_never_heard_of_is_computed(make_shell, monkeypatch):
    monkeypatch.setattr(loads, "MAX_LOOK_UP_SECONDS", 0.05)
    prefill, decode = make_shell(), make_shell(tp=2)
    requests = post([decode], PROMPTS[:2], in_turn(prefill, PROMPTS[:1]))
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED, 69 + DECODED]


def test_batches_with_the_same_id_are_kept_apart(make_shell):
    prefill, decode = make_shell(), make_shell()
    batches = PROMPTS[:2], PROMPTS[1:3], PROMPTS[:2]
    tickets = [in_turn(prefill, prompts, n=2, http_id="same") for prompts in batches]
    requests = [
        each
        for batch, ticket in zip(batches, tickets, strict=True)
        for each in post([decode], batch, ticket, 2)
    ]
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED] * 12


def test_a_batch_that_d_rejects_releases_all_of_it(make_shell):
    prefill, decode = make_shell(tp=2), make_shell()
    decode.abort(decode.submit([0], in_turn(prefill, PROMPTS[:3], n=2), abort_immediately=True))
    run(prefill, decode)
    assert sorted(prefill.statuses()) == ["CANCELLED"] * 10 + ["DECLINED"] * 2


@pytest.mark.parametrize("steps", [0, 2])
def test_an_aborted_first_sample_leaves_the_others_their_offers(make_shell, steps):
    prefill, decode = make_shell(), make_shell()
    first, *others = post([decode], PROMPTS[:2], in_turn(prefill, PROMPTS[:2], n=2), n=2)
    for _ in range(steps):
        decode.step()
    decode.abort(first)
    run(prefill, decode)
    assert [(each.status, decode.computed[each]) for each in others] == [(DONE, DECODED)] * 3


def test_no_sample_has_a_ticket_once_the_one_that_computes_is_aborted(make_shell):
    prefill = make_shell()
    leader, follower = post([prefill], PROMPTS[:1], FOR_DECODE, n=2, max_tokens=1)
    prefill.abort(leader)
    assert answer(prefill, [follower]) is None
    run(prefill)


@MODELS
@pytest.mark.parametrize("mode", ["pull", "push"])
def test_a_batch_that_scores_its_prompts_releases_p(make_shell, layers, mode):
    """vLLM loads nothing for such a request. In push mode D may be done before P has heard of it."""
    prefill, decode = make_shell(layers, transfer_mode=mode), make_shell(layers)
    scoring = {"http_id": "scored", "sampling": {"prompt_logprobs": 1}}
    if mode == "push":
        known = kept_by_the_router(introduce(prefill, decode), "scored")
        post([decode], PROMPTS[:2], known, **scoring)
        run(decode)
    on_p = post([prefill], PROMPTS[:2], FOR_DECODE, max_tokens=1, **scoring)
    if mode == "pull":
        post([decode], PROMPTS[:2], answer(prefill, on_p), **scoring)
    run(prefill, decode)
    assert "DECLINED" in prefill.statuses()
