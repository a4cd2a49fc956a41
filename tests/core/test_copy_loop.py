"""The copy loop takes another way for each size and alignment of piece, and size of job."""

import numpy as np
import pytest

from fsmkv import native

LINE, GUARD = 64, 0xEE


def walk_over(memory, offset, piece, stride, blocks):
    view = np.lib.stride_tricks.as_strided(
        memory[offset:], (len(blocks), 1, 1, 1, piece), (stride, 0, 0, 0, 1)
    )
    return view, [
        (
            native.HostLayers([view]),
            (0,),
            blocks.astype("<u4").tobytes(),
            0,
            1,
            0,
            len(blocks),
            1,
            (0, 1, 2, 3),
        )
    ]


@pytest.mark.parametrize("total", [20_000, 300_000], ids=["cached", "streamed"])
@pytest.mark.parametrize("piece", [1, 63, 64, 128, 255, 256, 257, 776, 4096, 4097, 70_001])
def test_every_piece_arrives_and_nothing_beside_it_is_written(piece, total):
    chance, count = np.random.default_rng(piece), max(2, total // piece)
    for source_shift, target_shift, gap in (0, 0, LINE), (0, 1, 3), (33, 0, 0), (5, 63, LINE), (0, 32, 0):
        stride = piece + gap
        source = chance.integers(0, 256, count * stride + 2 * LINE, np.uint8)
        target = np.full(count * stride + 2 * LINE, GUARD, np.uint8)
        expected, offset = target.copy(), -target.ctypes.data % LINE + target_shift
        sent, received = chance.permutation(count), chance.permutation(count)
        pieces, sources = walk_over(source, source_shift, piece, stride, sent)
        walk_over(expected, offset, piece, stride, received)[0][received] = pieces[sent]
        native.copy_at_once(sources, walk_over(target, offset, piece, stride, received)[1])
        assert np.array_equal(target, expected)
