"""Every class of cache and layer in the installed Transformers is either moved rightly or refused by name."""

import ast
import copy
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import (
    MODELS,
    WINDOW,
    empty,
    make_model,
    make_prompts,
    move,
    next_logits,
    prefill_into,
    prefilled,
)
from transformers import cache_utils

import fsmkv
from fsmkv.integrations.transformers import kinds, offer_cache

ROOTS = {"Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin", "DummyLayer"}


def load(name):
    module, _, kind = name.rpartition(".")
    return getattr(importlib.import_module(module), kind)


def classes_in_the_release():
    """From the text, since importing every model would take minutes. A `modular_` file is only a template."""
    package, bases = Path(transformers.__file__).parent, {}
    for path in package.rglob("*.py"):
        if not path.name.startswith(("modular_", "dummy_")):
            module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            for name, listed in re.findall(rb"class (\w+)(?:\(([^)]*)\))?:", path.read_bytes()):
                bases[module, name.decode()] = set(re.findall(r"\w+", listed.decode()))
    # Anything with `update` can serve as a layer, so whatever the library defines beside them counts too.
    found = {each for each in bases if each[0] == cache_utils.__name__ and each[1] != "KVSharingDict"}
    assert {name for _, name in found} > ROOTS
    while True:
        names = {name for _, name in found}
        if not (more := {each for each, listed in bases.items() if listed & names} - found):
            return {".".join(each) for each in found}
        found |= more


def test_every_class_of_the_release_is_moved_or_refused_for_a_reason():
    assert classes_in_the_release() == {*kinds.LAYERS, *kinds.CACHES, *kinds.REFUSED}


@pytest.mark.parametrize("name", [*kinds.LAYERS, *kinds.CACHES], ids=lambda name: name.rpartition(".")[2])
def test_every_attribute_that_a_class_sets_is_known(name):
    kind = load(name)
    stored = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(kind)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    assert stored.difference(*kinds.attributes_of(kind)) <= (
        {"cumulative_length"} if kind is cache_utils.CacheLayerMixin else set()  # of a subclass, in `reset`
    )


def make_layer(kind):
    if kind is cache_utils.Fp8QuantizedLayer:
        return kind()
    return kind(max_cache_len=24, sliding_window=WINDOW, number_of_states=2)


def step(layer, tokens):
    """Calls it as a model would, and returns all that the model would see."""
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(tokens))
    seen = [torch.tensor(int(layer.get_seq_length()))]
    if isinstance(layer, cache_utils.LinearAttentionLayer):
        seen.append(layer.cumulative_length_linear)
        for index in range(2):
            before = layer.recurrent_states[index] if layer.has_previous_state[index] else 0
            seen.append(layer.update_conv_state(random(2, 5, tokens), index, conv_kernel_size=3 + index))
            seen.append(layer.update_recurrent_state(random(2, 3, 2, 4, 5).mT + before, index))
    if isinstance(layer, cache_utils.CacheLayerMixin):
        length, offset = layer.get_mask_sizes(tokens)
        if hasattr(layer, "compressed_states"):
            length = getattr(layer, "max_compression_len", length + offset)
            counts = (torch.arange(-length, 1) + seen[0] + tokens).expand(2, -1)
            seen.append(layer.update_compressed_states(random(2, tokens, 4), counts, tokens))
        seen += [
            torch.tensor([length, offset]),
            *layer.update(random(2, 3, tokens, 4), random(2, 3, tokens, 6)),
        ]
    return [tensor.clone() for tensor in seen]


def holding(layer):
    return cache_utils.Cache(layers=[layer])


@pytest.mark.parametrize("steps", [[1], [9], [4, 1, 2], [3, 8, 1]], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        kind
        for kind in map(load, kinds.LAYERS)
        if not inspect.isabstract(kind) and not issubclass(kind, cache_utils.DummyLayer)
    ],
)
def test_every_kind_of_layer_goes_on_as_one_that_stayed(prefill, decode, kind, steps):
    stayed, moved = make_layer(kind), make_layer(kind)
    for tokens in steps:
        step(stayed, tokens)
    move(prefill, decode, make_model(), holding(stayed), into=holding(moved))
    for tokens in 1, 3, 1, 5:
        torch.testing.assert_close(step(moved, tokens), step(stayed, tokens), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("order", [1, -1])
def test_a_layer_that_keeps_its_prefill_fills_the_other_kind(prefill, decode, order):
    source, target = map(load, kinds.REFERENCE_LAYERS[::order])
    offered, moved, stayed = make_layer(source), make_layer(target), make_layer(target)
    for tokens in 7, 3, 5:
        step(offered, tokens)
        step(stayed, tokens)
    move(prefill, decode, make_model(), holding(offered), into=holding(moved))
    torch.testing.assert_close(step(moved, 1), step(stayed, 1), atol=0, rtol=0)


def test_a_prefill_that_is_kept_needs_room(prefill, decode):
    offered, small = (make_layer(load(name)) for name in kinds.REFERENCE_LAYERS)
    step(offered, 20)
    with pytest.raises(fsmkv.Error, match="room for a prefill of 18 tokens, and the source's has 20"):
        move(prefill, decode, make_model(), holding(offered), into=holding(small))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("mamba2", {}), ("minimax", {}), ("dory", {}), ("dory", {"recurrent_kv_cache_mode": "last_loop"})],
    ids=["no attention", "its own cache", "more layers than its configuration", "layers that read others"],
)
def test_a_model_with_an_unusual_cache_goes_on(prefill, decode, kind, changes):
    model = make_model(kind, **changes)
    cache = prefill_into(model, None)
    moved = move(prefill, decode, model, cache)
    assert torch.equal(next_logits(model, moved), next_logits(model, cache))
    assert list(map(type, moved.layers)) == list(map(type, cache.layers))


def test_a_cache_in_fp8_moves_with_its_scales(prefill, decode):
    model = make_model(dtype="bfloat16")
    cache = prefill_into(model, transformers.QuantizedCache("fp8", model.config))
    moved = move(prefill, decode, model, cache)
    assert decode.stats()["bytes"]["received"] == 2 * 2 * (3 * 2 * 10 * 8 + 4)
    assert torch.equal(next_logits(model, moved), next_logits(model, cache))


def test_an_encoder_decoder_cache_moves_with_both_halves(prefill, decode):
    sizes = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_heads": 2}
    config = transformers.T5Config(**sizes, num_layers=1, num_decoder_layers=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    cache = model(make_prompts(7), decoder_input_ids=make_prompts(2), use_cache=True).cache
    moved = move(prefill, decode, model, cache)
    # With nothing of the encoder's to hand, only the cache can give these logits.
    blank = functools.partial(
        model, encoder_outputs=(torch.zeros(3, 7, 16),), decoder_input_ids=make_prompts(1)
    )
    assert torch.equal(blank(cache=moved).logits, blank(cache=cache).logits)


def test_recurrent_state_that_a_model_keeps_on_itself_moves_with_the_cache(prefill, decode):
    here = make_model("recurrent_gemma")
    there = copy.deepcopy(here)
    there(make_prompts(5), use_cache=True)  # an earlier request
    here(make_prompts(), cache=(cache := empty(here)), use_cache=True)
    alone = next_logits(there, copy.deepcopy(cache))
    moved = move(prefill, decode, here, cache, receiver=there)
    expected = next_logits(here, cache)
    assert torch.equal(next_logits(there, moved), expected)
    assert not torch.equal(alone, expected)


def test_the_positions_that_an_image_shifts_move_with_the_cache(prefill, decode):
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=MODELS["qwen3_5_text"] | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 2, "num_position_embeddings": 16},
        image_token_id=63,
    )
    here = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    there = copy.deepcopy(here)
    prompt = torch.tensor([[5, *[63] * 9, 6]])
    image = {"pixel_values": torch.randn(36, 24), "image_grid_thw": torch.tensor([[1, 6, 6]])}
    cache = here(prompt, **image, mm_token_type_ids=(prompt == 63).int(), use_cache=True).cache
    assert here.model.rope_deltas.item() == -6
    moved = move(prefill, decode, here, cache, receiver=there)
    assert torch.equal(next_logits(there, moved, batch=1), next_logits(here, cache, batch=1))


def test_a_subclass_or_unknown_state_is_refused_by_name_on_either_side(prefill, decode):
    class DynamicLayer(cache_utils.DynamicLayer):
        pass

    class Pruning(transformers.DynamicCache):
        pass

    model = make_model()
    for spoil, words in [
        (
            lambda c: setattr(c.layers[1], "__class__", DynamicLayer),
            "layer 1 of {} is a .*<locals>.DynamicLayer, ",
        ),
        (lambda c: setattr(c, "__class__", Pruning), "{} is a .*Pruning, "),
        (lambda c: setattr(c.layers[0], "scores", 1), "layer 0 of {} is a DynamicLayer with .*: scores"),
        (lambda c: setattr(c, "sinks", 1), "{} is a DynamicCache with .*: sinks"),
    ]:
        cache, into = prefilled(model), empty(model)
        spoil(cache)
        spoil(into)
        with pytest.raises(fsmkv.Error, match=words.format("cache")):
            offer_cache(prefill, "key", model, cache)
        with pytest.raises(fsmkv.Error, match=words.format("into")):
            move(prefill, decode, model, prefilled(model), into=into)


class Packed(torch.Tensor):
    pass


@pytest.mark.parametrize(("value", "words"), [(range(3), "range"), (Packed([1.0]), "Packed")])
def test_a_known_attribute_with_an_unknown_value_is_refused_by_name(prefill, value, words):
    model = make_model("lfm2")
    cache = prefilled(model)
    cache.layers[0].recurrent_states[0] = value
    with pytest.raises(fsmkv.Error, match=f"recurrent_states in layer 0 of cache holds a {words}"):
        offer_cache(prefill, "key", model, cache)


@pytest.mark.parametrize("kind", [kind for kind in map(load, kinds.REFUSED) if not inspect.isabstract(kind)])
def test_a_kind_that_is_refused_is_told_why(prefill, kind):
    refused = object.__new__(kind)  # as some need a library that is not installed
    cache = refused if isinstance(refused, cache_utils.Cache) else holding(refused)
    with pytest.raises(fsmkv.Error, match=rf"is a {kind.__name__}, which fsmkv cannot move: \w+"):
        offer_cache(prefill, "key", make_model(), cache)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("LinearAttentionAndFullAttentionLayer", "DynamicLayer"),
        ("LinearAttentionAndFullAttentionLayer", "LinearAttentionLayer"),
        ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer"),
        ("DynamicLayer", "DynamicCompressedLayer"),
        ("DynamicLayer", "DummyLayer"),
        ("DynamicLayer", "Fp8QuantizedLayer"),
        ("Fp8QuantizedLayer", "StaticLayer"),
    ],
)
def test_a_layer_is_not_filled_from_another_family(prefill, decode, source, target):
    offered, into = (make_layer(getattr(cache_utils, name)) for name in (source, target))
    step(offered, 3)
    with pytest.raises(fsmkv.Error, match=f"layer 0 of into, a {target}, cannot hold the source's {source}"):
        move(prefill, decode, make_model(), holding(offered), into=holding(into))
