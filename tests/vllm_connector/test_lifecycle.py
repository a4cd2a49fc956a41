"""However a request ends, both servers get their blocks back. `run` gives up before a default lease ends."""

import random
import time
from unittest import mock

import pytest
import torch
from kinds import chunked, full, mamba2, sliding
from shells import DONE, FAILED, run
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

import fsmkv
from fsmkv.integrations.vllm import offers
from fsmkv.integrations.vllm.orders import Load, Offer

PROMPT = range(100)
POLICIES = pytest.mark.parametrize(("policy", "status"), [("fail", FAILED), ("recompute", DONE)])


def queue_behind_a_full_cache(decode, params, prompt=PROMPT):
    pool = decode.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks())
    request = decode.submit(prompt, params)
    decode.step()
    return request, lambda: pool.free_blocks(taken)


def first_address(params):
    return params["fsmkv"]["sources"][0].partition("/")[0]


def test_a_request_that_d_rejects_releases_p(make_shell):
    prefill, decode = make_shell(tp=2), make_shell()
    decode.abort(decode.submit([0], prefill.prefill(PROMPT), abort_immediately=True))
    run(prefill, decode)
    assert prefill.statuses() == ["DECLINED"] * 2


@pytest.mark.parametrize("steps", range(4))
def test_an_abort_on_d_at_any_step(make_shell, steps):
    prefill, decode = make_shell(), make_shell(tp=2)
    request = decode.submit(PROMPT, prefill.prefill(PROMPT), max_tokens=50)
    for _ in range(steps):
        decode.step()
    decode.abort(request)
    run(prefill, decode)
    assert prefill.statuses() in (["CANCELLED"], ["OK"])


def test_an_abort_frees_d_while_p_has_yet_to_offer(make_shell):
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    params["fsmkv"]["key"] = "not offered " + params["fsmkv"]["key"]
    request = decode.submit(PROMPT, params)
    decode.step()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    decode.abort(request)
    run(decode)
    assert decode.statuses() == ["CANCELLED"]


def test_an_abort_on_p_offers_nothing(make_shell):
    prefill = make_shell(batch=32)
    request = prefill.submit(PROMPT, {"do_remote_decode": True}, max_tokens=1)
    prefill.step()
    prefill.abort(request)
    run(prefill)
    assert prefill.outcomes == []


def test_a_queued_request_outlasts_the_lease(make_shell):
    prefill, decode = make_shell(lease=1), make_shell()
    request, make_room = queue_behind_a_full_cache(decode, prefill.prefill(PROMPT))
    deadline = time.monotonic() + 2.5
    run(prefill, decode, until=lambda: time.monotonic() > deadline)
    assert request.status == RequestStatus.WAITING
    make_room()
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)


def test_an_abort_in_the_queue_releases_p(make_shell):
    prefill, decode = make_shell(), make_shell()
    request, make_room = queue_behind_a_full_cache(decode, prefill.prefill(PROMPT))
    decode.abort(request)
    make_room()
    run(prefill, decode)
    assert prefill.statuses() == ["CANCELLED"]


def test_p_is_released_when_d_goes_away(make_shell):
    prefill, decode = make_shell(), make_shell()
    queue_behind_a_full_cache(decode, prefill.prefill(PROMPT))
    decode.close()
    run(prefill)
    assert prefill.statuses() == ["CANCELLED"]


@POLICIES
@pytest.mark.parametrize("kinds", [[full], [sliding, full], [mamba2, full]], ids=["full", "sliding", "state"])
def test_blocks_that_p_has_reused_are_never_decoded(make_shell, policy, status, kinds):
    prefill, decode = make_shell(kinds, lease=0.05), make_shell(kinds, tp=2, policy=policy)
    params = prefill.prefill(PROMPT)
    run(prefill)
    for tensor in prefill.ranks[0].tensors.values():
        tensor.zero_()
    request = decode.submit(PROMPT, params)
    run(decode)
    assert (request.status, decode.statuses()) == (status, ["EXPIRED"] * 2)


@POLICIES
def test_p_goes_away_while_d_has_the_request_queued_and_comes_back(make_shell, policy, status):
    prefill, decode = make_shell(), make_shell(policy=policy)
    params = prefill.prefill(PROMPT)
    request, make_room = queue_behind_a_full_cache(decode, params)
    prefill.close()
    run(decode, until=decode.statuses)
    make_room()
    run(decode)
    assert request.status == status

    prefill, prompt = make_shell(listen=first_address(params)), range(500, 600)
    request = decode.submit(prompt, prefill.prefill(prompt))
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)


@pytest.fixture
def restarted(make_shell, monkeypatch):
    """P after a restart, with a ticket from before and one from after. Both have the same key."""
    monkeypatch.setattr(offers, "uuid", mock.Mock(**{"uuid4.return_value.hex": "0"}))
    before = make_shell()
    stale = before.prefill(PROMPT)
    before.close()
    prefill = make_shell(listen=first_address(stale))
    fresh = prefill.prefill(PROMPT)
    assert fresh["fsmkv"]["key"] == stale["fsmkv"]["key"]
    return prefill, stale, fresh


def assert_still_on_offer(prefill, decode, params):
    request = decode.submit(PROMPT, params)
    run(prefill, decode)
    assert (decode.computed[request], prefill.statuses()) == (3, ["OK"])


@POLICIES
def test_a_ticket_from_before_a_restart_fails_at_once(make_shell, restarted, policy, status):
    (prefill, stale, fresh), decode = restarted, make_shell(tp=2, policy=policy)
    request = decode.submit(PROMPT, stale)
    run(decode)
    assert (request.status, decode.statuses()) == (status, ["PEER_LOST"] * 2)
    assert_still_on_offer(prefill, make_shell(), fresh)


@pytest.mark.parametrize("is_rejected", [False, True])
def test_giving_up_a_ticket_from_before_a_restart_spares_the_new_offer(make_shell, restarted, is_rejected):
    (prefill, stale, fresh), decode = restarted, make_shell()
    decode.abort(decode.submit(PROMPT, stale, abort_immediately=is_rejected))
    run(decode)
    assert_still_on_offer(prefill, make_shell(), fresh)


def test_d_waits_for_an_offer_that_follows_its_ticket(make_shell):
    prefill, decode = make_shell(), make_shell()
    request = prefill.submit(PROMPT, {"do_remote_decode": True}, max_tokens=1)
    run(prefill, until=request.is_finished)
    request = decode.submit(PROMPT, prefill.answers[request.request_id].kv_transfer_params)
    deadline = time.monotonic() + 0.2
    run(decode, until=lambda: time.monotonic() > deadline)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)


def test_samples_that_share_a_ticket_all_finish(make_shell):
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    samples = [decode.submit(PROMPT, params) for _ in range(3)]
    run(prefill, decode)
    assert [sample.status for sample in samples] == [DONE] * 3
    assert prefill.statuses() == ["OK"]


def test_a_key_that_is_too_long_fails_only_its_own_request(make_shell):
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    params["fsmkv"]["key"] *= 100
    request = decode.submit(PROMPT, params)
    run(decode)
    assert request.status == FAILED


def test_a_ticket_for_another_prompt_is_left_for_that_prompt(make_shell, warnings):
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    other, own = decode.submit(range(1, 101), params), decode.submit(PROMPT, params)
    run(prefill, decode)
    assert (decode.computed[other], decode.computed[own]) == (102, 3)
    assert "for another prompt" in warnings.text


def embedded(value):
    return {"prompt_embeds": torch.full((len(PROMPT), 64), value, dtype=torch.bfloat16)}


def pictured(name):
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(0, 16))]}


def adapted(name):
    return {"lora_request": LoRARequest(name, 1, "adapter")}


@pytest.mark.parametrize(
    ("on_p", "on_d", "loaded"),
    [
        (embedded(1), embedded(1), 99),
        (embedded(1), embedded(2), 0),
        (pictured("cat"), pictured("cat"), 99),
        (pictured("cat"), pictured("dog"), 0),
        (pictured("cat"), {}, 99),  # D runs with --language-model-only
        ({}, pictured("cat"), 0),
        (adapted("law"), adapted("law"), 99),
        (adapted("law"), {}, 0),
    ],
)
def test_a_prompt_is_more_than_its_token_ids(make_shell, on_p, on_d, loaded):
    prefill, decode = make_shell(), make_shell()
    request = prefill.submit(PROMPT, {"do_remote_decode": True}, **on_p)
    request.status, request.num_computed_tokens = DONE, len(PROMPT)
    _, params = prefill.scheduler.connector.request_finished_all_groups(request, ([],))
    request = decode.submit(PROMPT, params, **on_d)
    assert decode.scheduler.connector.get_num_new_matched_tokens(request, 0)[0] == loaded


@pytest.mark.parametrize("mode", ["pull", "push"])
def test_d_that_is_sent_no_media_does_not_take_one_image_for_another(make_shell, mode):
    prefill, decode, moved = make_shell(transfer_mode=mode), make_shell(), []
    for media in {}, pictured("cat"), pictured("dog"), pictured("cat"), {}:
        request = prefill.submit(PROMPT, {"do_remote_decode": True}, 1, **media)
        request.mm_features = []  # the connector has seen them, and a shell has no encoder
        decode.submit(PROMPT, prefill.answer(request))
        run(prefill, decode)
        moved.append(decode.outcomes[-1][2] // 512)
    assert moved == [99, 99, 99, 3, 3]


@pytest.mark.parametrize("tokens", [1, 2])
def test_the_shortest_prompts_of_embeddings(make_shell, tokens):
    prefill = make_shell()
    embeddings = torch.ones(tokens, 64, dtype=torch.bfloat16)
    request = prefill.submit([0] * tokens, {"do_remote_decode": True}, prompt_embeds=embeddings)
    assert prefill.answer(request)["fsmkv"]["tokens"] == tokens - 1


def test_no_mixture_of_two_tickets_loads_the_wrong_prompt(make_shell):
    prefill, decode = make_shell(), make_shell()
    other, own = prefill.prefill(range(1, 101)), prefill.prefill(PROMPT)
    own["fsmkv"]["key"] = other["fsmkv"]["key"]
    request = decode.submit(PROMPT, own)
    run(decode)
    assert (request.status, decode.computed[request]) == (DONE, 102)


@pytest.mark.parametrize("on_p", [{"tp": 2}, {"pp": 2}], ids=str)
def test_a_ticket_that_leaves_out_a_rank_loads_nothing(make_shell, on_p):
    layers = [mamba2, mamba2, full, full]
    prefill, decode = make_shell(layers, **on_p), make_shell(layers)
    params = prefill.prefill(PROMPT)
    del params["fsmkv"]["sources"][1]
    request = decode.submit(PROMPT, params)
    run(decode)
    assert request.status == FAILED


def test_p_is_preempted_during_its_last_step(make_shell):
    """With asynchronous scheduling, the next step is planned before this one's token comes."""
    prefill, decode = make_shell(), make_shell()
    request = prefill.submit(PROMPT, {"do_remote_decode": True}, max_tokens=1)
    prefill.step(meanwhile=lambda: prefill.preempt(request))
    run(prefill, until=request.is_finished)
    request = decode.submit(PROMPT, prefill.answers[request.request_id].kv_transfer_params)
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)


def test_p_offers_through_the_hook_for_one_cache_group(make_shell):
    prefill, decode = make_shell(), make_shell()
    connector = prefill.scheduler.connector
    prefill.scheduler._connector_finished = lambda request: connector.request_finished(
        request, *prefill.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    )
    request = decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)


def test_d_computes_a_request_that_it_preempts_after_the_load(make_shell):
    prefill, decode = make_shell(), make_shell()
    request = decode.submit(PROMPT, prefill.prefill(PROMPT))
    run(prefill, decode, until=lambda: request.num_output_tokens)
    decode.preempt(request)
    run(prefill, decode)
    assert (request.status, decode.statuses()) == (DONE, ["OK"])


@POLICIES
def test_a_ticket_that_another_d_has_used_fails_at_once(make_shell, policy, status):
    prefill, first, second = make_shell(tp=2), make_shell(), make_shell(policy=policy)
    params = prefill.prefill(PROMPT)
    first.submit(PROMPT, params)
    run(prefill, first)
    request = second.submit(PROMPT, params)
    run(prefill, second)
    assert (request.status, second.statuses()) == (status, ["DECLINED"])
    assert prefill.statuses() == ["OK"] * 2


def test_a_sample_that_comes_after_its_sibling_has_ended_is_computed(make_shell):
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    decode.abort(decode.submit(PROMPT, params))
    run(prefill, decode)
    late = decode.submit(PROMPT, params)
    run(prefill, decode)
    assert (late.status, decode.computed[late]) == (DONE, 102)


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"sources": []}, DONE),
        ({"sources": "127.0.0.1:1"}, DONE),
        ({"tokens": -1}, DONE),
        ({"tokens": 2**63}, DONE),
        ({"key": None}, DONE),
        ({"tokens": 98}, DONE),
        ({"sources": ["127.0.0.1:no port"]}, FAILED),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_ticket_harms_only_its_own_request(make_shell, warnings, change, status):
    prefill, decode = make_shell(), make_shell()
    params = prefill.prefill(PROMPT)
    request = decode.submit(PROMPT, params | {"fsmkv": params["fsmkv"] | change})
    run(decode)
    assert request.status == status
    assert warnings.text


@pytest.mark.parametrize(
    "params",
    [None, {}, "text", {"do_remote_prefill": True, "remote_port": 5600}, {"fsmkv": 1}],
)
def test_a_request_without_a_ticket_is_computed(make_shell, params):
    server = make_shell()
    request = server.submit(PROMPT, params)
    run(server)
    assert (request.status, server.computed[request]) == (DONE, 102)


@pytest.mark.parametrize("kinds", [[full], [sliding, full], [mamba2, full]], ids=["full", "sliding", "state"])
def test_a_crowd_with_shared_prefixes_and_aborts(make_shell, kinds):
    prefill, decode = make_shell(kinds, tp=2), make_shell(kinds, seats=16, batch=64)
    dice, requests = random.Random(1), []
    for number in range(40):
        prompt = [*range(dice.randrange(60)), *[1000 + number] * dice.randrange(1, 120)]
        requests.append(decode.submit(prompt, prefill.prefill(prompt), max_tokens=dice.randrange(1, 40)))
        if dice.random() < 0.3:
            decode.abort(dice.choice(requests[-3:]))
        run(
            prefill,
            decode,
            until=lambda: prefill.scheduler.get_kv_cache_usage() < 0.6 and dice.random() < 0.5,
        )
    run(prefill, decode)
    assert {request.status for request in requests} == {DONE, RequestStatus.FINISHED_ABORTED}
    assert len(prefill.outcomes) == 2 * len(requests)


@POLICIES
@pytest.mark.parametrize(("owner", "call"), [(fsmkv.Engine, "offer"), (fsmkv.Operation, "ready")])
def test_blocks_that_an_engine_will_not_take_fail_only_that_load(make_shell, policy, status, owner, call):
    prefill, decode = make_shell(), make_shell(policy=policy)
    with mock.patch.object(owner, call, side_effect=fsmkv.Error("another key has those tokens")):
        request = decode.submit(PROMPT, prefill.prefill(PROMPT))
        run(prefill, decode)
    assert request.status == status
    request = decode.submit(range(500, 600), prefill.prefill(range(500, 600)))
    run(prefill, decode)
    assert (request.status, decode.computed[request]) == (DONE, 3)


def watch_for_clashes(shell, dice):
    """Transfers seem slow, and no block that one of them writes may be in another, whatever its group."""
    worker, open_now = shell.ranks[0].connector._worker, {}
    obey, results = worker.before_step, worker.results

    def obey_and_check(orders):
        for order in (order for order in orders.listed if isinstance(order, Offer | Load)):
            blocks, writes = [block for span in order.spans for block in span.blocks], isinstance(order, Load)
            assert len(set(blocks)) == len(blocks)
            assert 0 not in blocks
            for others, they_write in open_now.values():
                assert others.isdisjoint(blocks) or not (writes or they_write)
            open_now[order.request] = set(blocks), writes
        obey(orders)

    def results_or_none_yet():
        ended = results() if dice.random() < 0.2 else KVConnectorTransferResults()
        for request in ended.finished_sending | ended.finished_recving:
            del open_now[request]
        return ended

    worker.before_step, worker.results = obey_and_check, results_or_none_yet


@pytest.mark.parametrize(
    "kinds",
    [[full], [sliding, full], [chunked, full], [mamba2, full]],
    ids=["full", "sliding", "chunked", "state"],
)
def test_no_two_transfers_clash_on_servers_that_both_offer_and_load(make_shell, warnings, kinds):
    servers, dice, requests = [make_shell(kinds, batch=64), make_shell(kinds, batch=64)], random.Random(2), []
    for server in servers:
        watch_for_clashes(server, dice)
    for number in range(30):
        prefill, decode = dice.sample(servers, 2)
        prompt = [*range(dice.randrange(100)), *[1000 + number % 5] * dice.randrange(1, 80)]
        requests.append(decode.submit(prompt, prefill.prefill(prompt), max_tokens=dice.randrange(1, 10)))
        decode.step()
        if dice.random() < 0.3:
            decode.abort(requests[-1])
        if decode.scheduler.running and dice.random() < 0.5:
            decode.preempt(dice.choice(decode.scheduler.running))
        run(*servers, until=lambda: max(server.scheduler.get_kv_cache_usage() for server in servers) < 0.6)
    run(*servers)
    assert {request.status for request in requests} == {DONE, RequestStatus.FINISHED_ABORTED}
    assert not warnings.text
