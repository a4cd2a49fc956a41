"""A tiny Llama on real servers, in every arrangement of ranks and under faults."""

import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from servers import assert_freed, prompt_of, until
from tiny_models import write_model

pytestmark = pytest.mark.timeout(900)

PROMPTS = [prompt_of(length, seed=length) for length in (1, 5, 37, 64, 150, 300)]  # Chunks have 64 tokens.
TOKEN_BYTES = 4 * 2 * 2 * 32 * 4
PAGE = 16
CACHING = f"--page-size {PAGE} --disaggregation-decode-enable-radix-cache"
BYTES = "sglang:fsmkv_payload_bytes_total"
OUTCOMES = "sglang:fsmkv_outcomes_total"

rooms = itertools.count(1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models"), "llama")


@pytest.fixture(scope="module")
def single(fleet, model):
    return fleet.serve("single", model)


@pytest.fixture(scope="module")
def prefill(fleet, model):
    return fleet.serve("prefill", model, f"--page-size {PAGE}", role="prefill")


@pytest.fixture(scope="module")
def decode(fleet, model):
    return fleet.serve("decode", model, CACHING, role="decode")


@pytest.fixture(scope="module")
def router(fleet, single, prefill, decode):
    return fleet.route(prefill, decode)


@pytest.fixture(scope="module")
def expected(single, router):
    answers = [single.ready().tokens(prompt) for prompt in PROMPTS]
    assert len({tuple(answer[1:]) for answer in answers}) == len(PROMPTS)
    return answers


def answers_of(router):
    """One by one and then together, when the prompts are also in any prefix cache."""
    alone = [router.tokens(prompt) for prompt in PROMPTS]
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(router.tokens, PROMPTS)) == alone
    return alone


def in_a_room(prefill):
    """What the router adds to a request."""
    room = next(rooms)
    where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
    return where | {"bootstrap_room": room, "rid": f"room-{room:06}"}


def queued(server, queue):
    return server.load()["disaggregation"][f"{queue}_queue_reqs"]


def test_one_rank_to_one(router, expected, prefill, decode):
    assert answers_of(router) == expected
    assert decode.metric(OUTCOMES, kind="pull", status="OK") == 2 * len(PROMPTS)
    assert_freed(prefill, decode)


def test_only_what_decode_has_not_cached_moves(router, single, decode):
    first = prompt_of(10 * PAGE + 3, seed=1)
    second = first[: 6 * PAGE + 5] + prompt_of(40, seed=2)
    for prompt, cached in (first, 0), (first, 10 * PAGE), (second, 6 * PAGE):
        before = decode.metric(BYTES)
        assert router.tokens(prompt) == single.ready().tokens(prompt)
        assert decode.metric(BYTES) - before == (len(prompt) - cached) * TOKEN_BYTES


def test_the_first_tokens_log_probabilities_arrive(router, single):
    def first_tokens(server):
        reply = server.generate(PROMPTS[2], return_logprob=True, top_logprobs_num=3).json()
        return [entry[:2] for entry in reply["meta_info"]["output_top_logprobs"][0]]

    assert first_tokens(router) == [[pytest.approx(p, abs=1e-4), token] for p, token in first_tokens(single)]


@pytest.mark.parametrize(
    "flags",
    [
        f"--tp-size 2 --page-size {PAGE}",
        "--pp-size 2 --page-size 4",
        "--optimistic-prefill-attempts 2 --disable-overlap-schedule",
    ],
    ids=["tp", "pp", "optimistic"],
)
def test_another_prefill_gives_the_same_tokens(own_fleet, model, decode, expected, flags):
    prefill = own_fleet.serve("prefill", model, flags, role="prefill")
    assert_freed(decode)
    assert answers_of(own_fleet.route(prefill, decode)) == expected
    assert_freed(prefill, decode)
    if "--tp-size" in flags or "--pp-size" in flags:
        assert prefill.metric(BYTES, rank="0") > 0 < prefill.metric(BYTES, rank="1")


@pytest.mark.parametrize("flags", [f"--tp-size 2 {CACHING}", "--pp-size 2"], ids=["tp", "pp"])
def test_another_decode_gives_the_same_tokens(own_fleet, model, prefill, expected, flags):
    decode = own_fleet.serve("decode", model, flags, role="decode")
    assert answers_of(own_fleet.route(prefill, decode)) == expected
    assert_freed(prefill)
    assert_freed(decode, flushes="--pp-size" not in flags)  # SGLang's own stages deadlock in a flush.


def test_prefill_holds_no_pages_for_a_request_that_decode_has_no_room_for(router, expected, prefill, decode):
    assert_freed(prefill, decode)
    blockers, waiter = [in_a_room(prefill) for _ in range(3)], in_a_room(prefill)
    prompt = prompt_of(1000, seed=3)
    with ThreadPoolExecutor() as pool:
        for number, room in enumerate(blockers):  # Decode allocates for them, and prefill never sees them.
            pool.submit(decode.generate, prompt_of(800, seed=number), **room)
        until(lambda: queued(decode, "decode_transfer") == len(blockers), "decode to fill")
        replies = [pool.submit(server.generate, prompt, **waiter) for server in (prefill, decode)]
        until(
            lambda: queued(decode, "decode_prealloc") == queued(prefill, "prefill_bootstrap") == 1, "the wait"
        )
        assert prefill.load()["num_used_tokens"] == 0
        assert not any(reply.done() for reply in replies)
        for room in blockers:
            decode.post("/abort_request", rid=room["rid"])
        assert replies[1].result().json()["output_ids"] == router.tokens(prompt)
    assert_freed(prefill, decode)


def test_a_retracted_request_is_computed_again_in_its_room(router, single, prefill, decode):
    before = decode.metric(OUTCOMES, status="OK")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(router.tokens, PROMPTS[2], 600)
        until(lambda: decode.metric(OUTCOMES, status="OK") > before, "decode to begin")
        decode.post("/pause_generation", mode="retract").raise_for_status()
        decode.post("/continue_generation").raise_for_status()
        assert answer.result() == single.tokens(PROMPTS[2], 600)
    assert decode.metric(OUTCOMES, status="OK") == before + 2
    assert_freed(prefill, decode)


def test_a_killed_prefill_fails_its_request_with_the_reason_and_its_successor_serves(
    router, expected, prefill, decode
):
    assert router.tokens(PROMPTS[2]) == expected[2]
    with ThreadPoolExecutor() as pool:
        lonely = pool.submit(decode.generate, PROMPTS[4], **in_a_room(prefill))
        until(lambda: queued(decode, "decode_transfer"), "decode to wait")
        prefill.kill()
        assert "fsmkv PEER_LOST" in lonely.result().text
    prefill.start()
    prefill.ready()
    assert answers_of(router) == expected


def test_aborts_on_either_side_while_prefill_is_killed_and_restarted(router, expected, prefill, decode):
    stop, tally = threading.Event(), {"right": 0, "aborted": 0}

    def send(server, prompt, room):
        with contextlib.suppress(httpx.TransportError):
            return server.generate(prompt, **room)

    def client(seed):
        dice = random.Random(seed)
        with ThreadPoolExecutor() as pool:
            while not stop.is_set():
                number, room = dice.randrange(len(PROMPTS)), in_a_room(prefill)
                first, second = (
                    pool.submit(send, server, PROMPTS[number], room) for server in (prefill, decode)
                )
                if victim := dice.choice([None, prefill, decode]):
                    stop.wait(dice.uniform(0, 0.3))
                    with contextlib.suppress(httpx.TransportError):
                        victim.post("/abort_request", rid=room["rid"])
                while not (first.done() and second.done()):
                    # As a router does: when one side has failed, the other's client goes away.
                    for server, other in (prefill, second), (decode, first):
                        if other.done() and not (other.result() and other.result().is_success):
                            with contextlib.suppress(httpx.TransportError):
                                server.post("/abort_request", rid=room["rid"])
                    threading.Event().wait(0.2)
                tokens = second.result().json().get("output_ids", [])
                assert tokens == expected[number][: len(tokens)]
                tally["right" if tokens == expected[number] else "aborted"] += 1

    def go_on(clients):
        goal = {name: count + 10 for name, count in tally.items()}
        until(
            lambda: any(each.done() for each in clients) or all(tally[name] >= goal[name] for name in goal),
            "work",
        )

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, seed) for seed in range(4)]
        try:
            for _ in range(2):
                go_on(clients)
                prefill.kill()
                prefill.start()
                prefill.ready()
            go_on(clients)
        finally:
            stop.set()
        for each in clients:
            each.result()
    assert decode.metric(OUTCOMES, status="CANCELLED") > 0
    assert_freed(prefill, decode)
    assert answers_of(router) == expected
