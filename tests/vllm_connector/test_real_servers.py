"""Real servers and the stock router give the tokens of one server alone."""

import contextlib
import functools
import json
import random
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
import transformers
from servers import (
    MODEL,
    Fleet,
    answers_without_prefill,
    assert_freed,
    documented_commands,
    documented_transfer,
    prompt_of,
    until,
)

pytestmark = pytest.mark.timeout(2400)

PRODUCER, CONSUMER = documented_transfer("kv_producer"), documented_transfer("kv_consumer")
RECOMPUTING = CONSUMER | {
    "kv_load_failure_policy": "recompute",
    "kv_connector_module_path": "fsmkv.integrations.vllm",
}
WITH_A_SECRET = {"kv_connector_extra_config": {"secret": "known to both servers"}}


def in_a_multi_connector(transfer):
    children = {"connectors": [transfer]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("servers")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def servers(fleet):
    return {
        "alone": fleet.serve("alone"),
        "P1": fleet.serve("P1", PRODUCER),
        "D1": fleet.serve("D1", CONSUMER),
        "P2": fleet.serve("P2", in_a_multi_connector(PRODUCER), "--tensor-parallel-size", "2"),
        "D2": fleet.serve("D2", RECOMPUTING, "--tensor-parallel-size", "2"),
    }


@pytest.fixture(scope="module")
def route(fleet, servers):
    return functools.cache(lambda prefill, decode: fleet.route(servers[prefill], servers[decode]))


def test_a_model_with_sliding_and_full_layers_a_secret_and_a_multi_connector(fleet, tmp_path):
    """Its weights are random. It goes first, so that its servers are gone before the others need memory."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "query_pre_attn_scalar": 1}
    config = transformers.Gemma2Config(
        vocab_size=50257, sliding_window=64, attn_logit_softcapping=None, **sizes, **heads
    )
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    arguments = "--tokenizer", MODEL, "--block-size", "32", "--max-model-len", "1024"
    prefill = fleet.serve("windowed-P", PRODUCER | WITH_A_SECRET, *arguments, model=str(tmp_path))
    consumer = in_a_multi_connector(CONSUMER | WITH_A_SECRET)
    decode = fleet.serve("windowed-D", consumer, *arguments, model=str(tmp_path))
    prompts = [prompt_of(length, length) for length in (40, 126, 127, 128, 129, 400)]
    answers = answers_without_prefill(fleet.route(prefill, decode), decode, prompts)
    assert answers == [prefill.tokens(prompt, cache_salt="alone") for prompt in prompts]
    assert len({tuple(answer) for answer in answers}) == len(prompts)
    assert decode.metric("vllm:fsmkv_outcomes_total", status="OK") == len(prompts)
    assert_freed(prefill, decode)
    prefill.kill()
    decode.kill()


@pytest.mark.parametrize(("prefill", "decode"), [("P1", "D1"), ("P2", "D1"), ("P1", "D2")])
def test_greedy_output_is_that_of_one_server(servers, route, prefill, decode):
    # Blocks have 128 tokens, and a step 256. The long prompt comes as a miss, a partial hit and a full hit.
    long = prompt_of(641, prefill + decode)
    prompts = [prompt_of(length, prefill + decode) for length in (1, 20, 128)] + [long[:300], long, long]
    answers = answers_without_prefill(route(prefill, decode), servers[decode], prompts)
    assert answers == [servers["alone"].ready().tokens(prompt) for prompt in prompts]
    assert len(set(answers[-1])) > 3
    assert_freed(servers[prefill], servers[decode])
    assert servers[prefill].metric("vllm:fsmkv_outcomes_total", status="EXPIRED") == 0


def test_the_documented_requests(servers, route):
    urls = {"http://127.0.0.1:8000": route("P1", "D1").url, "http://127.0.0.1:8200": servers["D1"].url}
    replies = []
    for program, quiet, url, *rest in (words for words in documented_commands() if words[0] == "curl"):
        base, path = url[: len("http://127.0.0.1:8000")], url[len("http://127.0.0.1:8000") :]
        arguments = [] if rest[0] == "|" else rest
        replies.append(subprocess.check_output([program, quiet, urls[base] + path, *arguments], text=True))
    assert json.loads(replies[0])["usage"]["completion_tokens"] == 16
    assert 'vllm:fsmkv_outcomes_total{engine="0",kind="pull"' in replies[1]


def test_a_request_that_d_rejects_releases_p(servers):
    prefill, decode, prompt = servers["P1"].ready(), servers["D1"].ready(), prompt_of(200, "rejected")
    reply = decode.complete(prompt, max_tokens=5000, kv_transfer_params=prefill.prefill(prompt))
    assert reply.status_code == 400
    until(lambda: prefill.metric("vllm:fsmkv_outcomes_total", status="DECLINED") == 1, "the decline", 60)
    assert_freed(prefill)


def test_aborts_and_a_killed_p_give_no_wrong_answer_no_hang_and_no_leak(servers, route):
    prefill, failing, recomputing = servers["P1"], servers["D1"], servers["D2"]
    routers = route("P1", "D1"), route("P1", "D2")
    prompts = [prompt_of(length, length) for length in (30, 100, 140, 200, 270)]
    right = [servers["alone"].ready().tokens(prompt) for prompt in prompts]
    seen, is_over = Counter(), threading.Event()

    def client(seed):
        dice = random.Random(seed)
        while not is_over.wait(0.2):
            which, router = dice.randrange(len(prompts)), dice.choice(routers)
            # A salt keeps the prompt out of the prefix caches, so that there is something to load.
            ask = functools.partial(router.complete, prompts[which], cache_salt=str(dice.randrange(20)))
            if dice.random() < 0.4:
                with contextlib.suppress(httpx.TimeoutException):
                    ask(timeout=dice.choice([0.05, 0.2, 0.5, 1, 3]), max_tokens=300)
                seen["aborted"] += 1
            elif (reply := ask()).is_success:
                assert reply.json()["choices"][0]["token_ids"] == right[which]
                seen["right"] += 1

    def serve_more():
        goal = seen + Counter(right=12, aborted=6)
        until(lambda: seen >= goal or any(each.done() for each in clients), "more answers")

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, seed) for seed in range(6)]
        try:
            serve_more()
            orphan = prompt_of(200, "orphan")
            tickets = prefill.prefill(orphan), prefill.prefill(orphan)
            prefill.kill()
            prefill.start()
            assert failing.complete(orphan, kv_transfer_params=tickets[0]).is_server_error
            assert recomputing.tokens(orphan, kv_transfer_params=tickets[1]) == servers["alone"].tokens(
                orphan
            )
            prefill.ready()
            serve_more()
        finally:
            is_over.set()
    for each in clients:
        each.result()  # a request that hung has timed out
    assert_freed(prefill, failing, recomputing)
    assert failing.metric("vllm:fsmkv_outcomes_total", status="PEER_LOST") > 0
    assert prefill.metric("vllm:fsmkv_outcomes_total", status="OK") > 0
