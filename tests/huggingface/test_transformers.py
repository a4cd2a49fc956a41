"""Real model classes with a few random weights. A moved cache must give the logits of one that stayed."""

import gc
import json
import socket
import weakref

import pytest
import torch
import transformers
from tiny_models import DENSE, WINDOW, empty, make_model, move, next_logits, prefilled
from transformers import cache_utils

import fsmkv
from fsmkv.integrations.transformers import offer_cache, pull_cache
from support import pages


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", DENSE)
def test_a_moved_cache_gives_the_same_logits(prefill, decode, kind, dtype):
    model = make_model(kind, dtype)
    cache = prefilled(model)
    moved = move(prefill, decode, model, cache)
    assert torch.equal(next_logits(model, moved), next_logits(model, cache))


@pytest.mark.parametrize("tokens", [1, WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW])
@pytest.mark.parametrize("target", ["dynamic", "static"])
@pytest.mark.parametrize("source", ["dynamic", "static"])
def test_either_kind_of_cache_fills_either_around_a_window(prefill, decode, source, target, tokens):
    model = make_model("gemma2")
    moved = move(
        prefill, decode, model, prefilled(model, source, tokens, room=tokens), into=empty(model, target)
    )
    assert int(moved.get_seq_length()) == tokens
    stayed = prefilled(model, target, tokens)
    # The two kinds compute attention over unlike lengths, and so round differently.
    tolerance = {"atol": 0, "rtol": 0} if source == target == "dynamic" else {"atol": 1e-6, "rtol": 1e-5}
    torch.testing.assert_close(next_logits(model, moved), next_logits(model, stayed), **tolerance)


def test_a_cache_on_a_gpu_moves_behind_its_kernels(prefill, decode):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    model = make_model("gemma2", "bfloat16", "cuda:0")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 28)
        cache = prefilled(model)
        moved = move(prefill, decode, model, cache)
        assert torch.equal(next_logits(model, moved), next_logits(model, cache))


def test_the_engines_use_the_caches_own_tensors_and_only_the_tokens_in_them(prefill, decode, monkeypatch):
    model, registered, register = make_model(), [], fsmkv.Engine.register

    def spy(engine, layout, views):
        registered.append([view.data_ptr() for view in views])
        return register(engine, layout, views)

    monkeypatch.setattr(fsmkv.Engine, "register", spy)
    source = prefilled(model, "static")
    moved = move(prefill, decode, model, source)
    assert registered == [
        [tensor.data_ptr() for layer in cache.layers for tensor in (layer.keys, layer.values)]
        for cache in (source, moved)
    ]
    assert decode.stats()["bytes"]["received"] == 2 * 2 * (3 * 2 * 10 * 8) * 4


def test_a_static_cache_is_filled_again_in_place(prefill, decode):
    model = make_model()
    into = prefilled(model, "static", tokens=15)
    with pytest.raises(fsmkv.Error, match="into must be empty"):
        move(prefill, decode, model, prefilled(model), into=into)
    into.reset()
    with pytest.raises(fsmkv.Error, match=r"made for batch 3, .* the ticket needs batch 2"):
        move(prefill, decode, model, prefilled(model, batch=2), into=into)
    address = into.layers[0].keys.data_ptr()
    assert move(prefill, decode, model, prefilled(model, "static"), into=into) is into
    assert into.layers[0].keys.data_ptr() == address
    assert torch.equal(next_logits(model, into), next_logits(model, prefilled(model, "static")))


def test_a_kept_cache_serves_many_while_its_owner_generates_on(prefill, decode):
    model = make_model("gemma2")
    cache = prefilled(model)
    with offer_cache(prefill, "prefix", model, cache, keep=True, aux=b"first") as offered:
        expected = next_logits(model, cache)
        for _ in range(2):
            pulled = pull_cache(decode, offered.ticket, model)
            assert pulled.operation.wait().aux == b"first"
            assert torch.equal(next_logits(model, pulled.rebuild()), expected)
    assert offered.operation.outcome.status == "CANCELLED"


def test_a_window_that_records_its_past_sends_only_the_window(prefill, decode):
    model = make_model("gemma2")
    cache = empty(model)
    cache.layers[0].activate_past_recording()
    model(torch.arange(12)[None], cache=cache)
    moved = move(prefill, decode, model, cache, into=empty(model, "static"))
    assert torch.equal(moved.layers[0].keys[:, :, 1:], cache.layers[0].keys[:, :, 1 - WINDOW :])


def test_a_layer_that_holds_nothing_keeps_its_place(prefill, decode):
    model = make_model()
    cache, into = prefilled(model), empty(model)
    cache.layers[0] = into.layers[0] = cache_utils.DummyLayer()
    assert torch.equal(move(prefill, decode, model, cache, into=into).layers[1].keys, cache.layers[1].keys)


def test_closing_lets_go_of_the_tensors(prefill, decode):
    model = make_model()
    cache = prefilled(model)
    moved = move(prefill, decode, model, cache)
    storages = [weakref.ref(each.layers[0].keys.untyped_storage()) for each in (cache, moved)]
    del cache, moved
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


def test_what_cannot_be_offered_is_refused_by_name(prefill):
    model = make_model()
    offloading = prefilled(model)
    offloading.offloading = True
    for cache, words in [
        (None, "cache is a builtins.NoneType"),
        (offloading, "an offloading DynamicCache"),
        (empty(model), "the cache is empty"),
    ]:
        with pytest.raises(fsmkv.Error, match=words):
            offer_cache(prefill, "key", model, cache)
    with pytest.raises(fsmkv.Error, match="model must be a Transformers model, not DynamicCache"):
        offer_cache(prefill, "key", prefilled(model), model)
    with pytest.raises(fsmkv.Error, match="engine must be an Engine, not str"):
        offer_cache(prefill.address, "key", model, prefilled(model))
    assert prefill.stats()["open"] == 0


def test_a_receiver_that_does_not_fit_is_refused_and_the_offer_stands(prefill, decode):
    model = make_model("gemma2")
    with offer_cache(prefill, "key", model, prefilled(model)) as offered:
        ticket = offered.ticket
        vast = ticket.replace("[3,2,5,8]", f"[{2**30},{2**30},5,{2**30}]")
        for arguments, into, words in [
            (
                (ticket, make_model(num_hidden_layers=3)),
                None,
                "ticket has 2 layers, and the cache here has 3",
            ),
            ((ticket, model), transformers.DynamicCache(), "config=model.config"),
            ((ticket, make_model()), None, "needs the last 10 tokens, and the source kept 5"),
            ((ticket, model), empty(model, "static", room=8), "has room for 8 tokens, and the source has 10"),
            ((ticket[:-1], model), None, "ticket must be the text"),
            ((json.loads(ticket), model), None, "ticket must be the text"),
            ((ticket.replace("float32", "load"), model), None, "'load', is not one of PyTorch's"),
            ((vast, model), None, "larger than max_bytes"),
            ((vast, model), empty(model, "static"), "larger than max_bytes"),
        ]:
            with pytest.raises(fsmkv.Error, match=words):
                pull_cache(decode, *arguments, into=into)
        with pull_cache(decode, ticket, model) as pulled:
            assert pulled.operation.wait().ok


@pytest.mark.parametrize(("dtype", "name"), [("bfloat16", None), ("float32", "another")])
def test_another_model_is_incompatible_and_gets_no_cache(prefill, decode, dtype, name):
    with offer_cache(prefill, "key", make_model(), prefilled(make_model())) as offered:
        pulled = pull_cache(decode, offered.ticket, make_model(dtype=dtype), name=name)
        assert pulled.operation.wait().status == "INCOMPATIBLE"
    with pytest.raises(fsmkv.Error, match=f"no cache to rebuild.*{name or dtype}"):
        pulled.rebuild()


def test_a_stale_ticket_does_not_cut_another_cache_to_its_shape(prefill, decode):
    model = make_model()
    with offer_cache(prefill, "key", model, prefilled(model, tokens=12, batch=2)) as stale:
        pass
    with offer_cache(prefill, "key", model, prefilled(model, tokens=8, batch=3)):
        assert pull_cache(decode, stale.ticket, model).operation.wait().status == "INCOMPATIBLE"


@pytest.mark.parametrize("was_linked", [False, True])
def test_a_ticket_from_before_a_restart_fails_at_once_and_spares_the_new_offer(
    prefill, decode, make_engine, was_linked
):
    model = make_model()
    if was_linked:
        move(prefill, decode, model, prefilled(model))
    with offer_cache(prefill, "key", model, prefilled(model)) as stale:
        pass
    prefill.close()
    with offer_cache(make_engine(listen=prefill.address), "key", model, prefilled(model)) as offered:
        for ticket, status in (stale.ticket, "PEER_LOST"), (offered.ticket, "OK"):
            with pull_cache(decode, ticket, model, timeout=600) as pulled:
                assert pulled.operation.wait(10).status == status
        assert offered.operation.wait().ok


def test_a_ticket_that_has_been_used_fails_at_once(prefill, decode):
    model = make_model()
    with offer_cache(prefill, "key", model, prefilled(model)) as offered:
        for status in "OK", "NOT_FOUND":
            with pull_cache(decode, offered.ticket, model, timeout=600) as pulled:
                assert pulled.operation.wait(10).status == status


def test_rebuilding_before_the_outcome_raises_and_closing_cancels(prefill, decode):
    model = make_model()
    with (
        offer_cache(prefill, "key", model, prefilled(model)) as offered,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        elsewhere = offered.ticket.replace(prefill.address, f"127.0.0.1:{silent.getsockname()[1]}")
        with (
            pull_cache(decode, elsewhere, model) as pulled,
            pytest.raises(fsmkv.Error, match="has not ended"),
        ):
            pulled.rebuild()
    assert (pulled.operation.outcome.status, decode.stats()["open"]) == ("CANCELLED", 0)


def test_the_page_generates_what_one_process_does(prefill, decode):
    model, prompts = make_model(), torch.arange(10)[None]
    names = {"model": model, "input_ids": prompts, "prefill": prefill, "decode": decode}
    exec(*pages.code("integrations.md#transformers"), names)
    assert torch.equal(names["output"], model.generate(prompts, max_new_tokens=21, do_sample=False))


def test_a_model_of_other_sizes_is_turned_away_even_under_the_same_name(prefill, decode):
    model, other = make_model(), make_model(num_key_value_heads=1)
    with (
        offer_cache(prefill, "key", model, prefilled(model)) as offered,
        pull_cache(decode, offered.ticket, other) as pulled,
    ):
        assert pulled.operation.wait(30).status is fsmkv.Status.INCOMPATIBLE
        offered.operation.wait(30)
