"""The check accepts what prefill writes, and nothing else."""

import numpy as np
import pytest

import fsmkv
from fsmkv.workload.contents import Contents, Prompt
from fsmkv.workload.requests import Request

LAYERS = range(3)
BLOCKS = [9, 2, 40, 7]
TOKENS = 3 * 16 + 5


@pytest.fixture
def allocate():
    with fsmkv.Engine() as engine:

        def allocate(block_tokens=16, order="HND"):
            layout = fsmkv.Layout(len(LAYERS), 4, 8, "float16", block_tokens)
            return engine.allocate(layout, 4096 // block_tokens, order=order)

        yield allocate


@pytest.fixture(params=["HND", "NHD"])
def cache(allocate, request):
    return allocate(order=request.param)


def prompt_of(tokens=TOKENS, hash_ids=(), number=0, block_tokens=16):
    return Prompt.of(Request(0, tokens, hash_ids), number, block_tokens)


def written(cache, prompt, blocks=BLOCKS):
    contents = Contents(cache)
    contents.write(prompt, blocks, LAYERS, range(prompt.tokens))
    assert contents.find_wrong_bytes(prompt, blocks) is None
    return contents


@pytest.mark.parametrize("token", [0, 15, 16, TOKENS - 1])
@pytest.mark.parametrize("byte", [0, 7, 15])
def test_one_wrong_bit_is_found_and_placed(cache, token, byte):
    contents = written(cache, prompt_of())
    block = BLOCKS[token // 16]
    cache.layers[2].view(np.uint8)[block, 1, 3, token % 16, byte] ^= 1
    wrong = contents.find_wrong_bytes(prompt_of(), BLOCKS)
    assert wrong == f"wrong bytes in layer 2, V head 3, token {token} (block {block})"


def test_a_block_left_over_from_another_request_is_found(cache):
    contents = written(cache, prompt_of(number=0))
    later = prompt_of(number=1)
    contents.write(later, BLOCKS, LAYERS, range(32))
    contents.write(later, BLOCKS, LAYERS, range(48, TOKENS))
    assert "token 32 (block 40)" in contents.find_wrong_bytes(later, BLOCKS)


def test_misplaced_blocks_are_found(cache):
    assert written(cache, prompt_of()).find_wrong_bytes(prompt_of(), [9, 40, 2, 7])


def test_no_two_words_of_a_prompt_are_alike(cache):
    """So no exchange of layers, heads, tokens or K and V can go unseen."""
    written(cache, prompt_of(4096), range(256))
    words = np.stack(cache.layers).view(np.uint64)
    assert np.unique(words).size == words.size


def test_a_write_touches_only_its_layers_and_tokens(cache):
    contents = Contents(cache)
    contents.wipe()
    contents.write(prompt_of(), BLOCKS, range(1, 2), range(7, 35))
    touched = np.stack(cache.layers).view(np.uint64).any(axis=(2, 3, 5))
    assert np.argwhere(touched[:, BLOCKS].reshape(3, -1)).tolist() == [[1, it] for it in range(7, 35)]
    assert touched.sum() == 35 - 7


@pytest.mark.parametrize(
    ("hash_ids", "first_difference"),
    [((5, 6, 7), None), ((5, 6, 8), 1024), ((5, 8, 7), 512), ((6, 5, 7), 0), ((5,), 512), ((), 0)],
)
def test_requests_agree_just_as_far_as_their_hash_ids_do(cache, hash_ids, first_difference):
    contents = written(cache, prompt_of(1536, (5, 6, 7), number=0), range(96))
    wrong = contents.find_wrong_bytes(prompt_of(1536, hash_ids, number=5), range(96))
    assert wrong is None if first_difference is None else f"token {first_difference} " in wrong


def test_the_same_id_after_another_prefix_names_other_blocks():
    one, other = (prompt_of(1024, hash_ids).block_names() for hash_ids in [(1, 3), (2, 3)])
    assert not set(one) & set(other)


def test_a_part_filled_block_is_not_named_as_the_full_one():
    short, long = (prompt_of(tokens, (1,)).block_names() for tokens in (20, 32))
    assert short[0] == long[0]
    assert short[1] != long[1]


def test_contents_do_not_depend_on_the_block_size(allocate):
    by_token = []
    for size in 16, 64:
        cache = allocate(size)
        written(cache, prompt_of(4096, block_tokens=size), range(4096 // size))
        by_token.append(np.moveaxis(np.stack(cache.layers), 4, 2).tobytes())
    assert by_token[0] == by_token[1]
