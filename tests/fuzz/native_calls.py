"""Steps of the native target that stand alone, and share no workers with the rest."""

import contextlib
import ctypes
import os
import socket

import numpy as np
from heap_pools import BLANK, Cargo, Side
from native_jobs import REFUSALS, Job, Jobs
from spoiling import STRANGERS, spoil

from fsmkv import native
from fsmkv.native.plans import Checksum, flat
from support.contents import PATIENCE
from support.frames import DELIMITER_BYTES, VOID, frame, words_of


def make_pool(choices):
    views = [_exporter(choices) for _ in range(choices.below(3))]
    with contextlib.suppress(*REFUSALS, BufferError):
        rows = native.HostLayers(choices.pick((views, iter(views), *STRANGERS[:3]))).rows()
        described = [tuple(row[1:]) for row in np.frombuffer(rows, np.int64).reshape(-1, 6)]
        for strides, view in zip(described, map(memoryview, views), strict=True):
            assert all(n == 1 or a == b for n, a, b in zip(view.shape, strides, view.strides, strict=True))


def as_remote(choices, pool, *, spoiled):
    """The pool as another process would see it, or None if that is refused. Only our own pid is read."""
    description = pool.views[0].shape, pool.views[0].itemsize, pool.native.rows()
    try:
        return native.remote_layers(os.getpid(), *(spoil(choices, description) if spoiled else description))
    except OSError:  # an unmapped address, or a sandbox that forbids process_vm_readv
        return None
    except REFUSALS:
        if not spoiled:
            raise
        return None


def make_mapping(choices):
    size = choices.pick((1, 4095, 4096, 4097, 70_000, 0, -1, 1 << 62, 1 << 64))
    writable = not choices.one_in(2)
    if not writable and choices.one_in(8):
        size = 64 << 20  # unmapped by a thread of its own
    with open(os.memfd_create("fuzz"), "rb") as segment, contextlib.suppress(*REFUSALS, OSError):
        segment_bytes = size if 0 < size <= 64 << 20 else 0
        os.ftruncate(segment.fileno(), segment_bytes)
        never_open = (1 << 31) - 1
        view = memoryview(native.Mapping(choices.pick((-1, segment.fileno(), never_open)), size, writable))
        segment.close()
        assert (view.nbytes, view.readonly, view[0], view[-1]) == (size, not writable, 0, 0)
        if writable:
            view[0] = view[-1] = 1


def stop_mid_frame(choices):
    """The job ends without its peer. The frame is finished with zeros, not with what is written later."""
    source = Side(choices, Cargo(1, 2, 1, choices.between(2, 4), 520, 8), noisy=True)
    contents = source.read()
    with _one_lane() as (workers, stream, far), far.makefile("rb") as incoming:
        jobs, job = Jobs(workers), Job([source], [])
        jobs.start(1, job, lambda: workers.send(1, stream, 7, [source.plan()]), spoiled=False)
        assert words_of(incoming.read(DELIMITER_BYTES)) == (7, 0, len(contents))
        jobs.stop(1)
        jobs.settle()
        source.erase()
        payload, trailer = incoming.read(len(contents)), incoming.read(DELIMITER_BYTES)
    assert len(payload) == len(contents)
    assert contents.startswith(payload.rstrip(b"\0")), "a send went on reading after it was reported"
    assert trailer == VOID or (payload, trailer) == (contents, frame(7, 0, contents)[-DELIMITER_BYTES:])


def copy_at_once(choices):
    source, target = _two_sides(choices)
    assert native.copy_at_once([source.plan()], [target.plan()])
    _require_holds(target, source.read())


def list_a_window(choices):
    """As the transports do whose library moves the pieces."""
    source, target = _two_sides(choices)
    contents = source.read()
    offset, length, is_inside = _window(choices, len(contents))
    try:
        listed = native.list_pieces([source.plan()], offset, length, len(contents))
        paired, covered, _ = native.pair_pieces(
            [source.plan()], [target.plan()], offset, length, choices.between(1, 9)
        )
    except REFUSALS:
        assert not is_inside, "a window within its plan was refused"
        return
    if listed is None:
        assert length > os.sysconf("SC_IOV_MAX"), "a few pieces were too many"
    else:
        pieces = np.frombuffer(listed, np.uintp).reshape(-1, 2).tolist()
        assert b"".join(ctypes.string_at(*piece) for piece in pieces) == contents[offset : offset + length]
    for read, written, size in np.frombuffer(paired, np.uintp).reshape(-1, 3).tolist():
        ctypes.memmove(written, read, size)
    blank = bytes([BLANK])
    _require_holds(target, (blank * offset + contents[offset : offset + covered]).ljust(len(contents), blank))


def copy_a_window(choices):
    """As the transports do that pack a job into buffers."""
    source, _ = _two_sides(choices)
    contents = source.read()
    offset, length, is_inside = _window(choices, len(contents))
    packed, checksum = np.zeros(max(1, min(length, 2 * len(contents))), np.uint8), Checksum()
    with contextlib.closing(native.Workers(1)) as workers:
        jobs, plans = Jobs(workers), ([source.plan()], flat(packed.data))
        if jobs.start(
            1,
            Job([source], []),
            lambda: workers.copy_window(1, *plans, offset, checksum),
            spoiled=not is_inside,
        ):
            jobs.settle()
            if len(packed) <= len(contents):
                assert packed.tobytes() == contents[offset : offset + len(packed)]
                assert checksum.value == native.crc32c(packed.data)


def start_twice(targets):
    with _one_lane() as (workers, stream, _):
        workers.receive(1, stream, targets)
        workers.receive(1, stream, targets)


def start_after_closing(sources, targets):
    with _one_lane() as (workers, _, _):
        workers.close()
        workers.copy(1, sources, targets)


@contextlib.contextmanager
def _one_lane():
    near, far = socket.socketpair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    far.settimeout(PATIENCE)
    with near, far, contextlib.closing(native.Workers(1)) as workers:
        yield workers, workers.open_stream(2, [near.fileno()]), far


def _two_sides(choices):
    cargo = Cargo.choose(choices)
    return Side(choices, cargo, noisy=True), Side(choices, cargo, noisy=False)


def _window(choices, size):
    offset = choices.below(size)
    window = [offset, choices.between(1, size - offset)]
    if choices.one_in(4):
        field = choices.below(2)
        window[field] = choices.near(window[field]) % (1 << 64)
    return *window, 0 <= window[0] < sum(window) <= size


def _require_holds(target, contents):
    assert target.read() == contents, "the wrong bytes arrived"
    target.erase()
    assert target.is_blank(), "a copy wrote outside its plan"


def _exporter(choices):
    shape = [choices.pick((2, 1, 2, 2, 2, 2, 3, 0)) for _ in range(choices.pick((5, 5, 5, 4, 6, 0)))]
    array = np.zeros(shape, choices.pick(("u2", "u2", "u1", "f8", "V3", "V0")))
    match choices.below(8):
        case 1:
            return array.T
        case 2:
            return np.broadcast_to(np.zeros((), array.dtype), shape)
        case 3:
            return memoryview(array)
        case 4:
            return choices.pick(STRANGERS)
        case 5:
            kind = ctypes.c_uint16
            for size in shape:
                kind *= size
            return kind()
        case _:
            return array
