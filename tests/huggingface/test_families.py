"""Models with recurrent and compressed state go on in this process just as in the one that prefilled."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from tiny_models import HYBRID, empty, make_model, make_prompts, move, next_logits, prefill_into, prefilled

import fsmkv
from fsmkv.integrations.transformers import offer_cache, pull_cache

_prefill_engine, _offers = None, []


def start_prefill():
    global _prefill_engine
    torch.set_num_threads(1)
    _prefill_engine = fsmkv.Engine()


def padded_prompts(tokens, batch):
    """Each row is a token shorter than the last, so their groups end at different steps."""
    mask = (torch.arange(tokens) >= torch.arange(batch)[:, None]).long()
    return make_prompts(tokens, batch) * mask, mask


def go_on(model, cache, tokens, batch):
    """The logits of a step of three tokens, and then of `generate`."""
    prompts, mask = padded_prompts(tokens, batch)
    more = make_prompts(4, batch)
    so_far, mask = torch.cat([prompts, more], dim=1), torch.cat([mask, torch.ones_like(more)], dim=1)
    step = model(more[:, :-1], attention_mask=mask[:, :-1], cache=cache).logits
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(so_far, attention_mask=mask, cache=cache, max_new_tokens=6, **options).logits
    logits = torch.cat([step, torch.stack(generated, dim=1)], dim=1)
    assert logits.isfinite().all()
    return logits.tolist()


@torch.no_grad()
def offer_and_go_on(kind, dtype, tokens, batch):
    """It goes on before decode has pulled, which must not reach what is offered."""
    while _offers:
        _offers.pop().close()
    model, (prompts, mask) = make_model(kind, dtype), padded_prompts(tokens, batch)
    cache = model(prompts, attention_mask=mask, use_cache=True).cache
    _offers.append(offer_cache(_prefill_engine, f"{kind} {dtype} {tokens}", model, cache))
    return _offers[0].ticket, go_on(model, cache, tokens, batch)


@pytest.fixture(scope="module")
def other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_prefill) as pool:
        yield pool


# A conv kernel has 3 or 4 tokens, a window 6, a group 4 or 8, and a chunk of a scan 8 or 64.
@pytest.mark.parametrize(
    ("dtype", "tokens", "batch"),
    [("float32", 1, 1), ("bfloat16", 2, 2), ("float32", 16, 1), ("bfloat16", 19, 3), ("float32", 67, 3)],
)
@pytest.mark.parametrize("kind", HYBRID)
def test_another_process_goes_on_with_the_same_logits(other_process, decode, kind, dtype, tokens, batch):
    elsewhere = other_process.submit(offer_and_go_on, kind, dtype, tokens, batch)
    model = make_model(kind, dtype)
    ticket, expected = elsewhere.result()
    with pull_cache(decode, ticket, model) as pulled:
        pulled.operation.wait()
    assert go_on(model, pulled.rebuild(), tokens, batch) == expected


@pytest.mark.parametrize("kind", HYBRID)
def test_each_of_the_tiny_models_states_reaches_its_logits(kind):
    """Or the test above could not miss it."""
    model, tried = make_model(kind), 0
    expected = next_logits(model, prefilled(model, tokens=19))
    for name in "conv_states", "recurrent_states", "compressed_states", "compression_tails":
        cache = prefilled(model, tokens=19)
        states = [state for layer in cache.layers for state in getattr(layer, name, {}).values()]
        if zeroed := [state.zero_() for state in states if state is not None]:
            assert not torch.equal(next_logits(model, cache), expected), name
            tried += len(zeroed)
    assert tried


@pytest.mark.parametrize(
    ("source", "target"), [("static", "static"), ("static", "dynamic"), ("dynamic", "static")]
)
@pytest.mark.parametrize("kind", HYBRID)
def test_either_kind_of_cache_fills_either(prefill, decode, kind, source, target):
    model = make_model(kind)
    room = 32 if source == target else 13
    moved = move(prefill, decode, model, prefilled(model, source, 11, room=room), into=empty(model, target))
    # The two kinds compute attention over unlike lengths, and so round differently.
    tolerance = 0 if source == target else 1e-4
    expected = next_logits(model, prefilled(model, target, 11))
    torch.testing.assert_close(next_logits(model, moved), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["falcon_h1", "qwen3_5_text", "deepseek_v4"])
def test_a_static_cache_keeps_the_addresses_of_all_its_state(prefill, decode, kind):
    def addresses(cache):
        values = [value for layer in cache.layers for value in vars(layer).values()]
        values += [item for value in values if isinstance(value, dict) for item in value.values()]
        return [value.data_ptr() for value in values if torch.is_tensor(value)]

    model = make_model(kind)
    into = prefilled(model, "static", tokens=21)
    into.reset()
    before = addresses(into)
    move(prefill, decode, model, prefilled(model, "static"), into=into)
    assert addresses(into) == before
    assert torch.equal(next_logits(model, into), next_logits(model, prefilled(model, "static")))


def test_a_cache_that_is_pulled_in_inference_mode_may_be_rebuilt_outside_it(prefill, decode):
    model = make_model("falcon_h1")
    with offer_cache(prefill, "key", model, prefilled(model, "static")) as offered:
        pulled = pull_cache(decode, offered.ticket, model, into=empty(model, "static"))
        pulled.operation.wait()
    with torch.inference_mode(False):
        moved = pulled.rebuild()
    assert torch.equal(next_logits(model, moved), next_logits(model, prefilled(model, "static")))


@pytest.mark.parametrize("tokens", [2, 11])
@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "deepseek_v4"])
def test_a_cache_that_records_its_past_sends_its_present(prefill, decode, kind, tokens):
    model = make_model(kind)
    recording = empty(model)
    recording.activate_past_recording()
    moved = move(prefill, decode, model, prefill_into(model, recording, tokens))
    expected = next_logits(model, prefilled(model, tokens=tokens))
    torch.testing.assert_close(next_logits(model, moved), expected, atol=1e-4, rtol=0)


def test_compressed_rows_of_an_unknown_size_move_only_between_dynamic_caches(prefill, decode, monkeypatch):
    model = make_model("deepseek_v4")
    dynamic, static = prefilled(model), prefilled(model, "static")
    with monkeypatch.context() as patch:
        patch.setattr(model.config, "compress_rates", {})
        moved = move(prefill, decode, model, dynamic)
        for cache, into in (static, None), (dynamic, empty(model, "static")):
            with pytest.raises(fsmkv.Error, match="cannot tell how many tokens make a row"):
                move(prefill, decode, model, cache, into=into)
    assert torch.equal(next_logits(model, moved), next_logits(model, dynamic))


def test_a_window_does_not_hide_that_compressed_rows_lack_room(prefill, decode):
    model = make_model("deepseek_v4")
    with pytest.raises(fsmkv.Error, match="has room for 8 tokens, and the source has 10"):
        move(prefill, decode, model, prefilled(model), into=empty(model, "static", room=8))
