"""The benchmark moves what it says it moves, and its check lets nothing else through."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsmkv.cli.bench import pools, workloads
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.workloads import KIB, MIB, Workload
from fsmkv.native import memcpy_pieces

SMALL = Workload(name="small", layers=3, blocks=4, piece_bytes=4 * KIB, pool_bytes=192 * KIB)
TRANSFER = next(SMALL.transfers())


def new_pool():
    return pools.pool_in(pools.private_memory(SMALL), SMALL)


def delivered(layer_order=(0, 1, 2), source_blocks=TRANSFER.source):
    source, destination = new_pool(), new_pool()
    pools.fill(source)
    for layer, source_layer in zip(destination, layer_order, strict=True):
        layer[TRANSFER.destination] = source[source_layer][source_blocks]
    return destination


@pytest.mark.parametrize(
    ("workload", "pieces", "piece_bytes"),
    [(workloads.A, 8192, 32 * KIB), (workloads.B, 8192, 4 * KIB), (workloads.C, 64, 4 * KIB)],
)
def test_workloads_take_scattered_pieces_that_the_last_transfer_did_not(workload, pieces, piece_bytes):
    assert (workload.pieces, workload.piece_bytes, workload.pool_bytes) == (pieces, piece_bytes, 512 * MIB)
    assert (
        engine.layout_of(workload).block_tokens * engine.layout_of(workload).token_bytes == 64 * piece_bytes
    )
    for last, transfer in itertools.pairwise(itertools.islice(workload.transfers(), 4)):
        assert transfer.key != last.key
        for before, blocks in (last.source, transfer.source), (last.destination, transfer.destination):
            indices = np.sort(workload.piece_indices(blocks))
            assert len(indices) == pieces
            assert np.diff(indices).min() > 1
            assert 0 <= indices[0] < indices[-1] < 512 * MIB // piece_bytes
            assert not set(before) & set(blocks)


def test_no_word_of_a_source_is_blank_or_like_another():
    source = new_pool()
    pools.fill(source)
    assert np.all(source)
    assert len(np.unique(source)) == np.size(source)


def test_the_right_bytes_pass_only_once():
    destination = delivered()
    pools.check_and_wipe(destination, TRANSFER)
    assert not np.any(destination)
    with pytest.raises(TrialError, match="wrong bytes"):
        pools.check_and_wipe(destination, TRANSFER)


@given(
    layer=st.integers(0, SMALL.layers - 1),
    block=st.sampled_from(TRANSFER.destination.tolist()),
    offset=st.integers(0, SMALL.piece_bytes - 1),
    bit=st.integers(0, 7),
)
def test_one_wrong_bit_is_found_and_placed(layer, block, offset, bit):
    destination = delivered()
    destination[layer].view(np.uint8)[block, offset] ^= 1 << bit
    with pytest.raises(TrialError, match=f"layer {layer}, block {block}, .* offset {offset // 8 * 8}$"):
        pools.check_and_wipe(destination, TRANSFER)


@pytest.mark.parametrize("mistake", [{"layer_order": (0, 2, 1)}, {"source_blocks": TRANSFER.source[::-1]}])
def test_misplaced_pieces_are_found(mistake):
    with pytest.raises(TrialError, match="wrong bytes"):
        pools.check_and_wipe(delivered(**mistake), TRANSFER)


def test_the_reference_loop_copies_just_the_listed_pieces():
    destination = bytearray(b"......")
    memcpy_pieces(destination, np.array([2, 0]), b"aabbcc", np.array([0, 1]), 2)
    assert destination == b"bb..aa"


@pytest.mark.parametrize(
    ("written", "read", "piece_bytes"),
    [([3], [0], 2), ([0], [3], 2), ([-1], [0], 2), ([0, 1], [0], 2), ([0], [0], 0)],
)
def test_the_reference_loop_stays_inside_its_pools(written, read, piece_bytes):
    destination = bytearray(7)
    with pytest.raises(ValueError, match="inside their pools"):
        memcpy_pieces(destination, np.array(written), b"aabbccd", np.array(read), piece_bytes)
    assert not any(destination)
