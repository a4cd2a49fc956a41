"""With a router that sends both requests at once, chunks move while P still computes."""

import itertools
import random
import time
from unittest import mock

import pytest
from kinds import PAGED, compressed, full, gated_delta, latent, sliding
from routers import FOR_DECODE, computed, in_turn, introduce, kept_by_the_router, post
from shells import DECODED, DONE, FAILED, run
from test_multi_connector import Store, child
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from fsmkv.integrations.vllm import transfers

PROMPT, OTHER = range(200), range(1000, 1070)
PUSH = {"transfer_mode": "push", "batch": 48}
LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS


def at_once(prefill, decodes, known, prompts=(PROMPT,), n=1, http_id="next"):
    on_d = post(decodes, prompts, kept_by_the_router(known, http_id), n, http_id)
    return post([prefill], prompts, FOR_DECODE, n, http_id, max_tokens=1), on_d


def pulls_of(decode):
    return decode.ranks[0].connector._worker._receiver.operations


def bytes_so_far(decode):
    return sum(each.nbytes for each in pulls_of(decode))


def an_hour_later():
    return mock.patch.object(transfers, "time", mock.Mock(monotonic=lambda: time.monotonic() + 3600))


CASES = {
    "full": ([full], {"tp": 2}, {}),
    "unequal blocks and stages": ([full], {"pp": 2}, {"block_size": 64, "tp": 2}),
    "sliding": ([sliding, full], {}, {"block_size": 32}),
    "state": ([gated_delta, full], {"tp": 2}, {}),
    "compressed and dealt out": ([compressed], {}, {"tp": 2, "dcp": 2, "interleave": 4}),
    "whole pages": ([latent], *[{"backend": PAGED, "tp": 2, "dcp": 2}] * 2),
    "asynchronous, on tcp": (
        [full],
        {"is_async": True, "transport": "tcp", "secret": "ours"},
        {"secret": "ours"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_chunks_move_while_p_computes(make_shell, case):
    layers, on_p, on_d = CASES[case]
    prefill, decode = make_shell(layers, **PUSH | on_p), make_shell(layers, **on_d)
    (first,), (second,) = at_once(prefill, [decode], introduce(prefill, decode))
    moved = 0
    for _ in range(3):
        prefill.step()
        run(decode, until=lambda before=moved: bytes_so_far(decode) > before)
        moved = bytes_so_far(decode)
    assert not first.is_finished()
    run(prefill, decode)
    assert (second.status, decode.computed[second], set(prefill.statuses())) == (DONE, DECODED, {"OK"})


@pytest.mark.parametrize("layers", [[full], [gated_delta, full]], ids=["full", "state"])
def test_samples_and_prompts_on_two_replicas(make_shell, layers):
    prefill, decodes = make_shell(layers, **PUSH), [make_shell(layers), make_shell(layers)]
    _, requests = at_once(prefill, decodes, introduce(prefill, decodes[0]), [PROMPT, OTHER], n=3)
    run(prefill, *decodes)
    assert computed(decodes, requests) == [DECODED] * 6
    assert prefill.statuses() == ["OK"] * 6


def test_a_sample_that_joins_late_is_sent_the_earlier_chunks(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell(has_prefix_cache=False)
    requests = post([decode], [PROMPT], kept_by_the_router(introduce(prefill, decode), "x"), n=2)
    for sample in range(2):
        prefill.submit(PROMPT, FOR_DECODE, 1, f"{sample}_cmpl-x-0-0a1b2c3d")
        prefill.step()
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED] * 2


def test_the_push_proxy_names_p_by_its_host_and_port(make_shell):
    """It has a `transfer_id` on both requests, with which neither server needs a setting."""
    prefill, decode = make_shell(batch=48), make_shell(tp=2, among=[None, child(Store)])
    host, port = prefill.ranks[0].connector._worker.engine.address.split(":")
    on_d = {"remote_engine_id": "prefill-001", "remote_host": host, "remote_port": int(port), "tp_size": 1}
    on_d |= {"do_remote_prefill": True, "remote_request_id": "its own", "transfer_id": "xfer-1"}
    requests = post([decode], [PROMPT, OTHER], on_d)
    post([prefill], [PROMPT, OTHER], FOR_DECODE | {"transfer_id": "xfer-1"}, max_tokens=1)
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED] * 2


def test_with_a_secret_the_push_proxy_names_p_by_its_signed_engine_id(make_shell):
    prefill, decode = make_shell(secret="ours", tp=2), make_shell(secret="ours")
    answer = prefill.answer(prefill.submit(PROMPT, FOR_DECODE | {"transfer_id": "xfer-1"}, 1))
    on_d = {
        "do_remote_prefill": True,
        "remote_engine_id": answer["remote_engine_id"],
        "transfer_id": "xfer-1",
    }
    request = decode.submit(PROMPT, on_d)
    run(prefill, decode)
    assert decode.computed[request] == DECODED


def test_a_router_that_passes_on_the_whole_answer(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell()
    requests = post([decode], [PROMPT, OTHER], in_turn(prefill, [PROMPT, OTHER], n=2), n=2)
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED] * 4


def test_d_that_has_the_whole_prompt_releases_p(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell()
    known = introduce(prefill, decode)
    for http_id in "ab":
        at_once(prefill, [decode], known, [range(129)], http_id=http_id)
        run(prefill, decode)
    assert [(status, nbytes // 512) for _, status, nbytes, _ in prefill.outcomes] == [("OK", 128), ("OK", 0)]


@pytest.mark.parametrize("layers", [[full], [gated_delta, full]], ids=["full", "state"])
@pytest.mark.parametrize("is_loading", [False, True])
def test_p_may_preempt_a_request_whose_chunks_have_left(make_shell, layers, is_loading):
    prefill = make_shell(layers, has_prefix_cache=False, tp=2, **PUSH)
    decode = make_shell(layers, tp=2)
    (first,), (second,) = at_once(prefill, [decode], introduce(prefill, decode))
    for _ in range(2):
        prefill.step()
        if is_loading:
            run(decode, until=lambda: second.status == LOADING)
        prefill.preempt(first)
        for rank in prefill.ranks:
            for tensor in rank.tensors.values():
                tensor.zero_()
    run(prefill, decode)
    assert (second.status, decode.computed[second]) == (DONE, DECODED)


@pytest.mark.parametrize(("steps", "status"), [(0, DONE), (2, FAILED)])
def test_an_abort_on_p_ends_the_wait_on_d(make_shell, steps, status):
    prefill, decode = make_shell(**PUSH), make_shell()
    (first,), (second,) = at_once(prefill, [decode], introduce(prefill, decode))
    for _ in range(steps):
        prefill.step()
        run(decode, until=lambda: second.status == LOADING)
    prefill.abort(first)
    prefill.step()
    run(prefill, decode)
    assert second.status == status


@pytest.mark.parametrize("is_rejected", [False, True])
def test_d_that_gives_up_releases_p(make_shell, is_rejected):
    prefill, decode = make_shell(**PUSH), make_shell()
    params = kept_by_the_router(introduce(prefill, decode), "next")
    post([prefill], [PROMPT, OTHER][: 1 + is_rejected], FOR_DECODE, http_id="next", max_tokens=1)
    prefill.step()
    request = decode.submit([0] if is_rejected else PROMPT, params, abort_immediately=is_rejected)
    run(decode, until=lambda: is_rejected or request.status == LOADING)
    decode.abort(request)
    run(prefill, decode)
    assert "OK" not in prefill.statuses()


def test_d_computes_a_prompt_that_never_reaches_p(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell(timeout=0.5)
    (request,) = post([decode], [PROMPT], kept_by_the_router(in_turn(prefill, [OTHER]), "lost"))
    run(decode)
    assert (request.status, decode.computed[request]) == (DONE, 199 + DECODED)


def test_what_the_router_remembers_outlasts_a_restart_of_p(make_shell):
    before, decode = make_shell(secret="ours", **PUSH), make_shell(secret="ours")
    known = introduce(before, decode)
    before.close()
    prefill = make_shell(secret="ours", listen=f"127.0.0.1:{known['remote_port']}", **PUSH)
    _, (request,) = at_once(prefill, [decode], known)
    run(prefill, decode)
    assert decode.computed[request] == DECODED


@pytest.mark.parametrize(
    ("layers", "loaded"), [([full], 50), ([gated_delta, full], 0)], ids=["full", "state"]
)
def test_another_prompt_under_the_same_id_is_never_loaded(make_shell, layers, loaded):
    prefill, decode = make_shell(layers, **PUSH), make_shell(layers)
    params = kept_by_the_router(introduce(prefill, decode), "same")
    post([prefill], [PROMPT], FOR_DECODE, http_id="same", max_tokens=1)
    (request,) = post([decode], [[*PROMPT[:50], *OTHER]], params)
    run(prefill, decode)
    assert decode.computed[request] == 119 - loaded + DECODED


def test_a_second_request_with_an_id_that_is_in_use_gets_a_ticket_of_its_own(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell()
    tickets = [in_turn(prefill, [prompt], http_id="same") for prompt in (PROMPT, OTHER)]
    requests = [
        post([decode], [each], ticket)[0] for each, ticket in zip((PROMPT, OTHER), tickets, strict=True)
    ]
    run(prefill, decode)
    assert computed([decode], requests) == [DECODED] * 2


@pytest.mark.parametrize("layers", [[full], [gated_delta, full]], ids=["full", "state"])
def test_a_crowd_with_preemptions_and_aborts_on_both_sides(make_shell, layers):
    dice, kept = random.Random(3), []
    # An abort that crosses a preemption misses the stream's next attempt, which is left to its lease.
    prefill = make_shell(layers, is_async=True, lease=2, **PUSH)
    decodes = [make_shell(layers, is_async=True, block_size=size, policy="recompute") for size in (16, 32)]
    known, shells = introduce(prefill, decodes[0]), [prefill, *decodes]
    for number in range(16):
        prompts = [[*range(dice.randrange(60)), *[1000 + number] * dice.randrange(1, 120)] for _ in range(2)]
        on_p, on_d = at_once(
            prefill, decodes, known, prompts[: dice.randint(1, 2)], dice.randint(1, 2), str(number)
        )
        for _ in range(dice.randrange(12)):
            (shell := dice.choice(shells)).step()
            if shell.scheduler.running and dice.random() < 0.2:
                shell.preempt(dice.choice(shell.scheduler.running))
        if dice.random() < 0.3:
            for request, shell in itertools.product(on_p + on_d, shells):
                shell.abort(request)
        else:
            kept += on_d
    run(*shells)
    assert computed(decodes, kept).count(DECODED) > len(kept) / 2
    assert {request.status for request in kept} == {DONE}


def fill(shell, blocks_left):
    pool = shell.scheduler.kv_cache_manager.block_pool
    taken = pool.get_new_blocks(pool.get_num_free_blocks() - blocks_left)
    return lambda: pool.free_blocks(taken)


def step_both(prefill, decode, steps=10):
    count = itertools.count()
    run(prefill, decode, until=lambda: next(count) == steps)


def test_requests_that_reach_two_full_servers_in_opposite_orders(make_shell):
    """D must not keep its blocks for a prompt that P cannot begin until D has taken the other."""
    prefill, decode = make_shell(tp=2, **PUSH), make_shell(tp=2)
    known, prompts = introduce(prefill, decode), {"a": PROMPT, "b": range(1000, 1200)}
    make_room = [fill(shell, blocks_left=20) for shell in (prefill, decode)]
    for name in "ab":
        post([prefill], [prompts[name]], FOR_DECODE, http_id=name, max_tokens=1)
    requests = []
    for name in "ba":
        requests += post([decode], [prompts[name]], kept_by_the_router(known, name))
        step_both(prefill, decode)
    run(prefill, decode, until=lambda: all(request.is_finished() for request in requests))
    assert computed([decode], requests) == [DECODED] * 2
    for each in make_room:
        each()
    run(prefill, decode)
    assert set(prefill.statuses() + decode.statuses()) == {"OK"}


def test_d_keeps_blocks_for_a_preempted_prompt_only_until_its_timeout(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell(policy="recompute")
    (first,), (second,) = at_once(prefill, [decode], introduce(prefill, decode))
    prefill.step()
    run(decode, until=lambda: second.status == LOADING)
    prefill.preempt(first)
    fill(prefill, blocks_left=0)
    run(
        prefill, decode, until=lambda: any(pull.offered and not pull.offered.aux for pull in pulls_of(decode))
    )
    with an_hour_later():
        run(decode)
    assert decode.computed[second] == 199 + DECODED


def queue_on_p(prefill, decode):
    """D's request, and what lets P begin. D has heard that P has the prompt queued."""
    known, make_room = introduce(prefill, decode), fill(prefill, blocks_left=0)
    _, (request,) = at_once(prefill, [decode], known)
    run(prefill, decode, until=lambda: any(each.offered for each in pulls_of(decode)))
    return request, make_room


def test_d_waits_beyond_its_timeout_for_a_prompt_that_p_has_queued(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell()
    request, make_room = queue_on_p(prefill, decode)
    with an_hour_later():
        step_both(prefill, decode)
    assert decode.scheduler.get_kv_cache_usage() == 0
    make_room()
    run(prefill, decode)
    assert decode.computed[request] == DECODED


def test_an_abort_on_d_releases_a_prompt_that_p_has_queued(make_shell):
    prefill, decode = make_shell(tp=2, **PUSH), make_shell()
    request, make_room = queue_on_p(prefill, decode)
    decode.abort(request)
    run(prefill, decode, until=lambda: prefill.statuses() == ["DECLINED"] * 2)
    make_room()
    run(prefill, decode)


def test_a_stage_of_p_that_leaves_the_queue_after_d_has_moved_on(make_shell):
    prefill, decode = make_shell(pp=2, **PUSH), make_shell()
    request, make_room = queue_on_p(prefill, decode)
    late = prefill.ranks[1].connector._worker
    obey, (waiting,) = late.before_step, late._sender.operations

    def obey_late(orders):
        run(decode, until=lambda: waiting.outcome)
        obey(orders)

    make_room()
    with mock.patch.object(late, "before_step", obey_late):
        prefill.step()
    run(prefill, decode)
    assert (decode.computed[request], prefill.statuses()) == (DECODED, ["OK"] * 2)


def test_d_that_rejects_a_prompt_which_p_had_queued_releases_p(make_shell):
    prefill, decode = make_shell(**PUSH), make_shell()
    prefill.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    (request,) = post([prefill], [PROMPT], FOR_DECODE, max_tokens=1)
    prefill.step()
    prefill.scheduler.set_pause_state(PauseState.UNPAUSED)
    decode.abort(decode.submit([0], prefill.answer(request), abort_immediately=True))
    run(prefill, decode)
    assert "DECLINED" in prefill.statuses()
