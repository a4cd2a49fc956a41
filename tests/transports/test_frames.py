"""A frame's header, sum and trailer, with this test at the far end of the socket."""

import contextlib
import errno
import select
import socket

import numpy as np
import pytest

from fsmkv import native
from fsmkv.native.plans import flat
from support.contents import PATIENCE, eventually
from support.frames import DELIMITER_BYTES, VOID, delimiter, frame, news

JOB, STREAM = 1, 2
NOISE = np.random.default_rng(0).bytes(300_000)
CORRUPTED = [(JOB, errno.EBADMSG), (STREAM, errno.EBADMSG)]


@pytest.fixture
def workers():
    with contextlib.closing(native.Workers(1)) as started:
        yield started


@contextlib.contextmanager
def lane(workers, *, checked=True):
    near, far = socket.socketpair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)  # so that each call sends only part of a frame
    far.settimeout(PATIENCE)
    with near, far:
        stream = workers.open_stream(STREAM, [near.fileno()], -1, False, checked)
        yield stream, far
        workers.close_stream(stream)


def in_pieces(memory, piece_bytes):
    """Its tokens are taken last first, so that no two are joined."""
    view = np.frombuffer(memory, np.uint8).reshape(1, 1, 1, -1, piece_bytes)[..., ::-1, :]
    tokens = view.shape[3]
    return view, [(native.HostLayers([view]), (0,), bytes(4), 0, 1, 0, tokens, tokens, (0, 1, 2, 3))]


def flipped(data, bit):
    spoiled = bytearray(data)
    spoiled[bit // 8] ^= 1 << bit % 8
    return spoiled


@pytest.mark.parametrize("checked", [True, False])
def test_no_bit_of_a_header_can_flip_and_be_acted_on(workers, checked):
    for bit in range(8 * DELIMITER_BYTES):
        with lane(workers, checked=checked) as (stream, far):
            workers.receive(JOB, stream, flat(memoryview(target := bytearray(64))))
            far.sendall(flipped(frame(JOB, 8, b"payload", checked=checked), bit))
            assert (news(workers, 2), target) == (CORRUPTED, bytes(64))


@pytest.mark.parametrize("is_buffered", [False, True], ids=["host", "buffer"])
def test_no_bit_of_a_payload_or_a_trailer_can_flip_unnoticed(workers, is_buffered):
    workers.set_receive_buffers(bytearray(1 << 20))
    sent = frame(JOB, 0, b"payload")
    for bit in range(8 * DELIMITER_BYTES, 8 * len(sent)):
        with lane(workers) as (stream, far):
            if is_buffered:
                workers.receive_buffered(JOB, stream, 7)
            else:
                workers.receive(JOB, stream, flat(memoryview(bytearray(7))))
            far.sendall(flipped(sent, bit))
            assert news(workers, 2) == CORRUPTED
            for *_, place in workers.filled_buffers():
                workers.release_buffer(place)


@pytest.mark.parametrize("piece_bytes", [100, 1000, 1500, 30_000])
def test_a_long_frame_is_summed_however_it_is_scattered(workers, piece_bytes):
    sent = frame(JOB, 0, NOISE)
    view, plans = in_pieces(bytearray(len(NOISE)), piece_bytes)
    with lane(workers) as (stream, far):
        workers.receive(JOB, stream, plans)
        far.sendall(sent)
        assert (news(workers, 1), view.tobytes()) == ([(JOB, 0)], NOISE)
    for bit in range(8 * DELIMITER_BYTES, 8 * len(NOISE), 77_777):
        with lane(workers) as (stream, far):
            workers.receive(JOB, stream, plans)
            far.sendall(flipped(sent, bit))
            assert news(workers, 2) == CORRUPTED


@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("piece_bytes", [100, 1500, 30_000])
def test_a_frame_that_leaves_in_parts_has_each_byte_summed_once(workers, piece_bytes, checked):
    view, plans = in_pieces(NOISE, piece_bytes)
    expected = frame(9, 5, view.tobytes(), checked=checked)
    with lane(workers, checked=checked) as (stream, far), far.makefile("rb") as incoming:
        workers.send(JOB, stream, 9, plans, 5)
        assert incoming.read(len(expected)) == expected


def test_a_payload_under_another_frames_header_is_refused(workers):
    with lane(workers) as (stream, far):
        workers.receive(JOB, stream, flat(memoryview(bytearray(8))))
        far.sendall(delimiter(JOB, 4, 4) + frame(JOB, 0, b"here")[DELIMITER_BYTES:])
        assert news(workers, 2) == CORRUPTED


def test_a_job_is_not_reported_before_the_last_byte_of_its_trailer(workers):
    with lane(workers) as (stream, far):
        workers.receive(JOB, stream, flat(memoryview(target := bytearray(4))))
        sent = frame(JOB, 0, b"good")
        far.sendall(sent[:-1])
        eventually(lambda: target == b"good")
        assert not select.select([workers], [], [], 0.05)[0]
        far.sendall(sent[-1:])
        assert news(workers, 1) == [(JOB, 0)]


@pytest.mark.parametrize("checked", [True, False])
def test_a_stopped_send_ends_its_frame_as_void_and_reads_no_more(workers, checked):
    source = bytearray(NOISE)
    with lane(workers, checked=checked) as (stream, far), far.makefile("rb") as incoming:
        workers.send(JOB, stream, 9, flat(memoryview(source)))
        assert incoming.read(DELIMITER_BYTES) == delimiter(9, 0, len(source))
        workers.stop(JOB)
        assert news(workers, 1) == [(JOB, errno.ECANCELED)]
        source[:] = b"\xff" * len(source)
        assert NOISE.startswith(incoming.read(len(source)).rstrip(b"\0"))
        assert incoming.read(DELIMITER_BYTES) == VOID


@pytest.mark.parametrize("checked", [True, False])
def test_void_and_unwanted_frames_neither_count_nor_break_the_stream(workers, checked):
    with lane(workers, checked=checked) as (stream, far):
        targets = {job: bytearray(4) for job in (3, 5, 7)}
        for job, target in targets.items():
            workers.receive(job, stream, flat(memoryview(target)))
        stopped = frame(5, 0, b"stop", checked=checked)
        far.sendall(delimiter(3, 0, 4) + b"pa\0\0" + VOID + stopped[: DELIMITER_BYTES + 2])
        eventually(lambda: targets[5] == b"st\0\0")
        workers.stop(5)
        assert news(workers, 1) == [(5, errno.ECANCELED)]
        far.sendall(stopped[DELIMITER_BYTES + 2 :] + stopped + frame(7, 0, b"good", checked=checked))
        assert (news(workers, 1), targets[5], targets[7]) == ([(7, 0)], b"st\0\0", b"good")
