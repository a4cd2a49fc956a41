"""Multi-turn: P pulls what D holds of a conversation, as `NixlConnector`'s proxy for that arranges."""

import pytest
from kinds import full, mamba2, sliding
from routers import FOR_DECODE, post
from shells import DECODED, DONE, TOKEN, run
from test_lifecycle import adapted, pictured, queue_behind_a_full_cache

BOTH_WAYS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
FIRST, REPLY = [*range(100, 180)], [TOKEN] * 20
SECOND = [*FIRST, *REPLY, *range(500, 530)]
HELD = len(FIRST) + len(REPLY) - 1
MODELS = pytest.mark.parametrize(
    "layers", [[full], [sliding, full], [mamba2, full]], ids=["full", "sliding", "state"]
)


def turn(prefill, decode, prompt, earlier=None, max_tokens=len(REPLY), sampling=(), **options):  # noqa: B008
    """How many tokens P computed, and D's `kv_transfer_params`."""
    first = prefill.submit(prompt, (earlier or {}) | FOR_DECODE, 1, **options)
    params = prefill.answer(first, decode) | {"remote_host": "as the proxy knows it"}
    second = decode.submit(prompt, params, max_tokens, sampling=sampling, **options)
    return prefill.computed[first], decode.answer(second, prefill)


def servers(make_shell, layers=(full,), **on_d):
    """P has no prefix cache, so what it does not compute has come from D."""
    prefill = make_shell(layers, role="kv_producer", has_prefix_cache=False, tp=2, **BOTH_WAYS)
    return prefill, make_shell(layers, role="kv_consumer", **BOTH_WAYS | on_d)


@MODELS
@pytest.mark.parametrize("on_d", [{}, {"is_async": True}, {"block_size": 32}], ids=str)
def test_p_computes_only_what_each_turn_adds(make_shell, layers, on_d):
    prefill, decode = servers(make_shell, layers, **on_d)
    _, params = turn(prefill, decode, FIRST)
    prompt = FIRST
    for added in range(500, 530), range(600, 602):
        prompt = [*prompt, *REPLY, *added]
        computed, params = turn(prefill, decode, prompt, params)
        assert computed == 1 + len(added) - (layers != [full])
    run(prefill)
    assert set(prefill.statuses() + decode.statuses()) == {"OK"}


@MODELS
def test_a_turn_that_stops_while_its_next_step_is_under_way(make_shell, layers):
    prefill, decode = servers(make_shell, layers, is_async=True)
    _, params = turn(prefill, decode, FIRST, sampling={"stop_token_ids": [TOKEN]})
    computed, _ = turn(prefill, decode, [*FIRST, TOKEN, *range(10)], params)
    assert computed <= 11


@MODELS
def test_a_history_that_was_rewritten_is_loaded_only_as_far_as_it_is_the_same(make_shell, layers):
    prefill, decode = servers(make_shell, layers)
    _, params = turn(prefill, decode, FIRST)
    prompt = [*FIRST, *REPLY[:5], *range(500, 530)]
    computed, _ = turn(prefill, decode, prompt, params)
    assert computed == (30 if layers == [full] else len(prompt) - 1)
    assert decode.statuses().count("OK") == 3, "two loads, and the first turn's offer"


@pytest.mark.parametrize(
    ("before", "after", "loaded"),
    [(adapted("law"), adapted("law"), HELD), (adapted("law"), {}, 0), (pictured("cat"), pictured("dog"), 0)],
)
def test_a_conversation_is_more_than_its_token_ids(make_shell, before, after, loaded):
    prefill, decode = make_shell(**BOTH_WAYS), make_shell(**BOTH_WAYS)
    request = decode.submit(SECOND[: HELD + 1], {"do_remote_prefill": True}, **before)
    manager = decode.scheduler.kv_cache_manager
    manager.allocate_slots(request, HELD)
    decode.scheduler.waiting.remove_requests([request])
    request.status, request.num_computed_tokens = DONE, HELD
    params, _ = decode.scheduler._free_request(request)
    request = prefill.submit(SECOND, params | FOR_DECODE, **after)
    prefill.scheduler.max_num_active_reqs = 0

    def lookup():
        return prefill.scheduler.connector.get_num_new_matched_tokens(request, 0)[0]

    run(prefill, decode, until=lambda: lookup() is not None)
    assert lookup() == loaded


def test_a_turn_that_has_expired_is_computed_whatever_the_policy(make_shell):
    prefill, decode = servers(make_shell, decoder_kv_blocks_ttl=0.05)
    _, params = turn(prefill, decode, FIRST)
    run(decode)
    assert decode.statuses() == ["OK", "EXPIRED"]
    assert turn(prefill, decode, SECOND, params)[0] == len(SECOND)


def test_a_d_that_goes_away_while_p_has_the_turn_queued(make_shell):
    prefill, decode = servers(make_shell)
    _, params = turn(prefill, decode, FIRST)
    run(prefill, decode, until=prefill.is_empty)
    request, make_room = queue_behind_a_full_cache(prefill, params | FOR_DECODE, SECOND)
    run(prefill, decode, until=lambda: prefill.scheduler.connector.get_num_new_matched_tokens(request, 0)[0])
    decode.close()
    run(prefill, until=lambda: len(prefill.statuses()) == 4)
    make_room()
    prefill.answer(request)
    assert (request.status, prefill.computed[request]) == (DONE, len(SECOND) + DECODED - 1)


@pytest.mark.parametrize("on_p", [{"bidirectional_kv_xfer": True, "kv_recompute_threshold": 64}, {}], ids=str)
def test_d_is_released_when_p_would_rather_compute(make_shell, on_p):
    prefill, decode = make_shell(**on_p), make_shell(**BOTH_WAYS)
    _, params = turn(prefill, decode, FIRST)
    request = prefill.submit(SECOND, params | FOR_DECODE, 1)
    run(prefill, decode, until=lambda: decode.is_empty() and request.is_finished())
    assert prefill.computed[request] == len(SECOND) - len(FIRST)


def test_old_turns_make_way_for_new_requests(make_shell):
    prefill, decode = servers(make_shell)
    for number in range(12):
        turn(prefill, decode, range(1000 * number, 1000 * number + 230))
    assert 0 < decode.statuses().count("CANCELLED") < 8


@pytest.mark.parametrize(("on_d", "n"), [({}, 2), ({"bidirectional_kv_xfer": False}, 1), ({"drafts": 2}, 1)])
def test_d_holds_nothing_that_p_could_not_use(make_shell, on_d, n):
    decode = make_shell([mamba2, full], **BOTH_WAYS | on_d)
    post([decode], [FIRST], {"do_remote_prefill": True}, n)
    run(decode)
    assert [output.kv_transfer_params for output in decode.answers.values()] == [None] * n


@MODELS
@pytest.mark.parametrize("loss", ["given up", "D goes away"])
def test_a_turn_that_goes_while_p_loads_it_is_computed_whatever_the_policy(make_shell, layers, loss):
    prefill, decode = servers(make_shell, layers)
    _, params = turn(prefill, decode, FIRST)
    request, make_room = queue_behind_a_full_cache(prefill, params | FOR_DECODE, SECOND)
    run(prefill, decode, until=lambda: prefill.scheduler.connector.get_num_new_matched_tokens(request, 0)[0])
    if loss == "given up":
        decode.ranks[0].connector._worker._sender.cancel_all()
    else:
        decode.close()
    make_room()
    prefill.step()
    assert not prefill.computed[request], "it has begun to load"
    decode = make_shell(layers)
    second = decode.submit(SECOND, prefill.answer(request))
    run(prefill, decode)
    assert prefill.computed[request] >= len(SECOND) - 1
    assert (second.status, decode.computed[second]) == (DONE, DECODED)


def test_old_turns_make_way_for_a_prompt_that_d_computes_beyond_its_window(make_shell):
    prefill, decode = servers(make_shell, [sliding, sliding, sliding, full])
    for number in range(4):
        turn(prefill, decode, range(1000 * number, 1000 * number + 140))
    request = decode.submit(range(5000, 5250), None)
    decode.answer(request)
    assert "CANCELLED" in decode.statuses()
