"""Each of this processor's ways to a CRC-32C, against the definition."""

import contextlib
import itertools
import select

import numpy as np
import pytest

from fsmkv import native
from fsmkv.native.plans import Checksum, flat
from support.contents import PATIENCE

NOISE = np.random.default_rng(0).bytes(3 << 20)


def methods():
    with contextlib.suppress(ValueError):
        for method in itertools.count():
            native.crc32c(b"", 0, method)
            yield method


every_method = pytest.mark.parametrize("method", list(methods()))


def bit_by_bit(data, crc):
    """The CRC of each prefix."""
    yield crc
    state = crc ^ 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ 0x82F63B78 * (state & 1)
        yield state ^ 0xFFFFFFFF


@every_method
def test_the_published_values(method):
    """The usual check string, and the four patterns of RFC 3720, B.4."""
    patterns = b"123456789", bytes(32), b"\xff" * 32, bytes(range(32)), bytes(range(32))[::-1]
    values = [0xE3069283, 0x8A9136AA, 0x62A8AB43, 0x46DD794E, 0x113FDB5C]
    assert [native.crc32c(pattern, 0, method) for pattern in patterns] == values


@every_method
def test_every_length_at_every_alignment(method):
    for start in range(64):
        data, earlier = memoryview(NOISE)[start : start + 700], start * 0x04030201
        found = [native.crc32c(data[:length], earlier, method) for length in range(len(data) + 1)]
        assert found == list(bit_by_bit(data, earlier))


def test_the_methods_agree_on_a_long_run():
    assert len({native.crc32c(NOISE, 7, method) for method in methods()}) == 1


@pytest.mark.parametrize("piece_bytes", [24, 1024, 1025, 1200, 70_001])
@pytest.mark.parametrize("packs", [True, False])
def test_copies_on_several_threads_add_up_to_the_crc_of_their_slot(piece_bytes, packs):
    count = len(NOISE) // (piece_bytes + 3)
    cache = np.frombuffer(bytearray(NOISE), np.uint8, count * (piece_bytes + 3)).reshape(1, 1, 1, count, -1)
    pieces = cache[..., :piece_bytes]
    plans = [(native.HostLayers([pieces]), (0,), bytes(4), 0, 1, 0, count, count, (0, 1, 2, 3))]
    slot, checksum, cut = memoryview(bytearray(NOISE[::-1]))[: pieces.size], Checksum(), 1_234_567
    gaps, expected = cache[..., piece_bytes:].copy(), pieces.tobytes() if packs else bytes(slot)
    with contextlib.closing(native.Workers(3)) as workers:
        for job, (start, end) in enumerate([(cut, len(slot)), (0, cut)]):
            sides = plans, flat(slot[start:end])
            workers.copy_window(job, *(sides if packs else sides[::-1]), start, checksum, len(slot) - end)
        ended = []
        while len(ended) < 2:
            assert select.select([workers], [], [], PATIENCE)[0]
            ended += workers.finished()
    assert sorted(ended) == [(0, 0), (1, 0)]
    assert bytes(slot) == pieces.tobytes() == expected
    assert np.array_equal(cache[..., piece_bytes:], gaps)
    assert checksum.value == native.crc32c(expected)
