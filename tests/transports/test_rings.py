"""The shared ring through which a source packs small pieces, and when it is used."""

import contextlib
import errno
import mmap
import os
import select
import socket

import numpy as np
import pytest

from fsmkv import Layout, native
from fsmkv.native import linux
from fsmkv.native.plans import flat
from fsmkv.testing.contract.rig import joined
from fsmkv.transports import shm
from support.contents import PATIENCE
from support.frames import delimiter, news, next_header

SLOT_BYTES, SLOTS, STREAM = 256 << 10, 4, 2
RECEIVE_BUFFER_BYTES = 512 << 10
GIVE_BACK = delimiter(0, 0, 0)


@contextlib.contextmanager
def parts(file_bytes):
    near, far = socket.socketpair()
    file, workers = os.fdopen(linux.memfd_create("rings"), "r+b"), native.Workers(1)
    with near, far, file, contextlib.closing(workers):
        file.truncate(file_bytes)
        far.settimeout(PATIENCE)
        yield workers, near, far, file.fileno()


@pytest.fixture
def ends():
    """Workers with one lane, and the far end of its socket and of its rings."""
    with parts(2 * native.RING_BYTES) as (workers, near, far, file):
        yield workers, workers.open_stream(STREAM, [near.fileno()], file, True), far, mmap.mmap(file, 0)


def test_a_slot_is_not_written_again_until_it_is_given_back(ends):
    workers, stream, far, rings = ends
    payload = np.random.default_rng(0).bytes((SLOTS + 1) * SLOT_BYTES)
    workers.send(1, stream, 9, flat(memoryview(payload)))
    assert [next_header(far) for _ in range(SLOTS)] == [(9, n * SLOT_BYTES, SLOT_BYTES) for n in range(SLOTS)]
    assert not select.select([far], [], [], 0.05)[0]
    assert rings[: native.RING_BYTES] == payload[: native.RING_BYTES]
    far.sendall(GIVE_BACK)
    assert next_header(far) == (9, SLOTS * SLOT_BYTES, SLOT_BYTES)
    assert (news(workers, 1), rings[:SLOT_BYTES]) == ([(1, 0)], payload[-SLOT_BYTES:])


def test_a_send_stops_though_the_peer_keeps_every_slot(ends):
    workers, stream, far, _ = ends
    workers.send(1, stream, 9, flat(memoryview(bytes(2 * native.RING_BYTES))))
    next_header(far)
    workers.stop(1)
    assert news(workers, 1) == [(1, errno.ECANCELED)]


def test_a_slot_that_nobody_wants_is_given_back_unread(ends):
    workers, stream, far, rings = ends
    target = bytearray(4)
    workers.receive(1, stream, flat(memoryview(target)))
    for slot, (tag, words) in enumerate([(7, b"late"), (1, b"good")]):
        start = native.RING_BYTES + slot * SLOT_BYTES
        rings[start : start + 4] = words
        far.sendall(delimiter(tag, 0, 4))
        assert next_header(far) == (0, 0, 0)
    assert (news(workers, 1), target) == ([(1, 0)], b"good")


@pytest.mark.parametrize("given_back", range(SLOTS + 1))
def test_the_last_slot_is_read_wherever_the_threads_turn_ends(ends, given_back):
    workers, stream, far, rings = ends
    workers.send(1, stream, 9, flat(memoryview(bytes(native.RING_BYTES))))
    assert news(workers, 1) == [(1, 0)]
    target = bytearray(SLOTS)
    workers.receive(3, stream, flat(memoryview(target)))
    rings[native.RING_BYTES :: SLOT_BYTES] = b"good"
    far.sendall(GIVE_BACK * given_back + b"".join(delimiter(3, n, 1) for n in range(SLOTS)))
    assert (news(workers, 1), target) == ([(3, 0)], b"good")


def test_the_last_slot_is_read_after_its_wait_for_a_buffer(ends):
    workers, stream, far, _ = ends
    workers.set_receive_buffers(bytearray(2 * RECEIVE_BUFFER_BYTES))
    for job in 1, 3, 5:
        workers.receive_buffered(job, stream, 1)
    far.sendall(b"".join(delimiter(job, 0, 1) for job in (1, 3, 5)))
    assert news(workers, 2) == [(1, 0), (3, 0)]
    select.select([workers], [], [], 0.1)  # for the third to find no buffer
    workers.release_buffer(workers.filled_buffers()[0][-1])
    assert news(workers, 1) == [(5, 0)]


@pytest.mark.parametrize(
    "header",
    [GIVE_BACK, delimiter(1, 0, SLOT_BYTES + 1), delimiter(1, native.RING_BYTES, 1)],
    ids=["a slot that was not lent", "more than a slot", "outside the job"],
)
def test_an_illegal_header_breaks_the_stream_and_writes_nothing(ends, header):
    workers, stream, far, _ = ends
    target = bytearray(b"x" * native.RING_BYTES)
    workers.receive(1, stream, flat(memoryview(target)))
    far.sendall(header)
    assert (news(workers, 2), set(target)) == ([(1, errno.EPROTO), (STREAM, errno.EPROTO)], {ord("x")})


def test_a_file_too_short_for_the_rings_is_refused():
    refusal = pytest.raises(OSError, match=os.strerror(errno.EPROTO))
    with parts(native.RING_BYTES) as (workers, near, _, file), refusal:
        workers.open_stream(STREAM, [near.fileno()], file, True)


@pytest.mark.parametrize(
    ("piece_bytes", "pieces", "is_packed"),
    [(512, 1000, True), (4096, 300, True), (4096, 64, False), (16384, 300, False)],
)
def test_only_many_small_pieces_of_registered_memory_are_packed(piece_bytes, pieces, is_packed):
    layout = Layout(
        layers=pieces, kv=1, kv_heads=1, head_dim=piece_bytes // 2, dtype="float16", block_tokens=1
    )
    with joined(shm.ShmTransport, shared_memory=False, patience=PATIENCE) as (reader, owner):
        source, target = owner.exposed_cache(layout, 2), reader.cache(layout, 2)
        read = reader.read((source.extent([1]), target.extent([0])))
        assert read.needs_send == is_packed
        reader.complete(read)
        assert np.array_equal(np.stack(source.layers)[:, 1], np.stack(target.layers)[:, 0])
