"""A ticket passes through the client, which may alter it."""

import json
import sys

import pytest
import torch
from tiny_models import empty, make_model, next_logits, prefill_into, prefilled

import fsmkv
from fsmkv.integrations.transformers import offer_cache, pull_cache


def alterations(value):
    """Every value that differs from this one in one place."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: altered} for altered in alterations(item))
    elif isinstance(value, list):
        yield [*value, *value[-1:]] if value else [0]
        for index, item in enumerate(value):
            yield from ([*value[:index], altered, *value[index + 1 :]] for altered in alterations(item))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (value + 1, value - 1, 2**31 - 1)
    elif isinstance(value, str):
        yield "bfloat16" if value == "float32" else "antigravity.fly"
    yield 0 if value is None else None


def ending(engine, ticket, model, **options):
    try:
        pulled = pull_cache(engine, ticket, model, **options)
    except fsmkv.Error:
        return "Error"
    with pulled:
        return pulled.operation.wait().status


@pytest.mark.parametrize(("kind", "target"), [("qwen3_5_text", "dynamic"), ("deepseek_v4", "static")])
def test_no_alteration_gives_a_cache_or_imports_anything(prefill, decode, kind, target):
    model = make_model(kind)
    cache, into = prefilled(model), prefilled(model, target)
    into.reset()
    with offer_cache(prefill, "key", model, cache, keep=True) as offered:
        ticket, modules = json.loads(offered.ticket), set(sys.modules)
        source = {"source": ticket.pop("source")}  # which stays, so that nothing else is dialled
        altered = [json.dumps(source | each) for each in alterations(ticket) if each]
        endings = {ending(decode, each, model, into=into, max_bytes=1 << 20) for each in altered}
        assert endings == {"Error", "INCOMPATIBLE", "NOT_FOUND"}
        assert not {name for name in set(sys.modules) - modules if not name.startswith("fsmkv.")}
        with pull_cache(decode, json.dumps(source | ticket), model, into=into) as pulled:
            pulled.operation.wait()
    expected = next_logits(model, prefilled(model, target))
    torch.testing.assert_close(next_logits(model, pulled.rebuild()), expected, atol=1e-4, rtol=0)


def test_another_requests_key_does_not_get_its_cache(prefill, decode):
    model = make_model()
    with (
        offer_cache(prefill, "mine", model, prefilled(model)) as mine,
        offer_cache(prefill, "theirs", model, prefilled(model)),
    ):
        assert ending(decode, mine.ticket.replace("mine", "theirs"), model) == "INCOMPATIBLE"


def test_a_static_cache_gets_no_buffers_or_layers_on_a_tickets_word(prefill, decode):
    model = make_model("dory")
    into = empty(model, "static")
    with offer_cache(prefill, "key", model, prefill_into(model, None)) as offered:
        assert ending(decode, offered.ticket.replace("[3,2,", "[300,2,"), model, into=into) == "INCOMPATIBLE"
    assert [layer.keys for layer in into.layers] == [None] * 3


def test_max_bytes_counts_all_the_tensors(prefill, decode):
    model, needed = make_model(), 2 * 2 * (3 * 2 * 10 * 8) * 4
    with offer_cache(prefill, "key", model, prefilled(model)) as offered:
        with pytest.raises(fsmkv.Error, match="larger than max_bytes, which is 7,679"):
            pull_cache(decode, offered.ticket, model, max_bytes=needed - 1)
        with pytest.raises(fsmkv.Error, match="max_bytes must be a whole number of bytes, not '1G'"):
            pull_cache(decode, offered.ticket, model, max_bytes="1G")
        assert ending(decode, offered.ticket, model, max_bytes=needed) == "OK"


def nested(depth):
    return '["list",[' * depth + "]]" * depth


def tensors(*shapes):
    return json.dumps(["list", [["tensor", "uint8", shape, [*range(len(shape))]] for shape in shapes]])


@pytest.mark.parametrize(
    ("state", "words"),
    [
        pytest.param(nested(9), "nested more than 4 deep", id="deep"),
        pytest.param(nested(50_000), "ticket must be the text", id="very deep"),
        pytest.param("0" + " " * 2**20, "over 1,048,576 characters", id="long"),
        pytest.param(
            tensors(*([size] for size in range(300))), "shapes, and must have 1 to 256", id="shapes"
        ),
        pytest.param(tensors([2**20, 1, 1, 1]), "a batch of 1,048,576", id="batch"),
        pytest.param(tensors([0, *[2**30] * 4]), "PyTorch cannot make", id="empty but vast"),
    ],
)
def test_a_ticket_is_held_to_its_limits(prefill, decode, state, words):
    model = make_model("lfm2")
    with (
        offer_cache(prefill, "key", model, prefilled(model)) as offered,
        pytest.raises(fsmkv.Error, match=words),
    ):
        pull_cache(decode, offered.ticket.replace('["device"]', state), model)
    assert decode.stats()["open"] == 0
