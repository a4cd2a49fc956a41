"""Both ends of the per-query queue."""

import ctypes
import inspect
import struct
import sys
import time

import numpy as np
import pytest

import fsmkv
from fsmkv.node.signals import LayerQueue
from support.contents import LAYOUT, PATIENCE, eventually
from support.signals import Declarations, failure_of

sysv_ipc = pytest.importorskip("sysv_ipc", reason="the queue needs the sysv extra")

ALL = LAYOUT.layers


def raw(queue):
    return sysv_ipc.MessageQueue(queue.key, max_message_size=8192)


def follow(relay, slot, since, end, **options):
    operation = Declarations(f"request in {slot}")
    operation.written = relay.follow(operation, slot, since=since, end=end, **options)
    return operation


def prefill(producer, *chunks, layers=ALL):
    producer.begin_step(chunks)
    for layer in range(layers):
        producer.layer_done(layer)


@pytest.fixture
def relay(queue):
    with queue.relay(LAYOUT) as relay:
        yield relay


@pytest.fixture
def producer(queue):
    producer = queue.producer()
    yield producer
    producer.close(timeout=0)


@pytest.mark.parametrize(("rank", "device", "number"), [(0, 0, 1024), (3, 0, 1027), (1, 2, 3025)])
def test_the_key_is_ftoks(tmp_path, rank, device, number):
    assert LayerQueue(rank, device, path=tmp_path).key == ctypes.CDLL(None).ftok(bytes(tmp_path), number)
    assert inspect.signature(LayerQueue).parameters["path"].default == "/opt/"


def test_a_message_is_laid_out_as_documented(queue, producer):
    producer.begin_step(np.array([(7, 32, 100), (1, 5, 0), (2, 0, 9)]))
    producer.layer_done(3)
    message, kind = raw(queue).receive(block=False)
    assert (kind, len(message)) == (1, 6152)
    assert struct.unpack_from("=8i", message) == (2, 3, 7, 32, 100, 2, 0, 9)


@pytest.mark.parametrize(("options", "mode"), [({}, 0o600), ({"mode": 0o666}, 0o666)])
def test_the_queue_is_private_unless_asked_otherwise(tmp_path, options, mode):
    queue = LayerQueue(path=tmp_path, **options)
    queue.producer().close()
    try:
        assert raw(queue).mode == mode
    finally:
        queue.unlink()


def test_a_full_queue_never_blocks_the_stream_and_loses_nothing(queue, producer, advance_stream):
    reader = raw(queue)
    producer.begin_step([(0, 0, 10)])
    for layer in range(40):
        producer.layer_done(layer, stream=1)
    assert reader.current_messages == 0
    advance_stream(40)
    assert reader.current_messages == 2
    assert [struct.unpack_from("=2i", reader.receive()[0])[1] for _ in range(40)] == list(range(40))


def test_only_whole_blocks_are_declared_until_the_last_chunk(relay, producer):
    since = producer.claim(4)
    long, short = follow(relay, 4, since, 50), follow(relay, 0, since, 3, last=False)
    prefill(producer, (4, 16, 20), (9, 0, 5))
    prefill(producer, (0, 0, 3), (4, 36, 14))
    long.written.result(PATIENCE)
    short.written.result(PATIENCE)
    assert long.calls == [(n, 32, False) for n in (1, 2, 3, 4)] + [(n, 50, n == ALL) for n in (1, 2, 3, 4)]
    assert short.calls == [(n, 3, False) for n in (1, 2, 3, 4)]


def test_signals_that_come_early_count_but_not_those_of_the_slots_last_request(relay, producer):
    first = producer.claim(0)
    prefill(producer, (0, 0, 32))
    second = producer.claim(0)
    assert follow(relay, 0, first, 32).written.result(PATIENCE) is None
    request = follow(relay, 0, second, 32)
    assert request.calls == []
    prefill(producer, (0, 0, 32), layers=1)
    eventually(lambda: request.calls == [(1, 32, False)])


def test_a_whole_prefill_between_two_reads_counts_for_the_request_that_is_followed_after_it(relay, producer):
    with relay._lock:
        since = producer.claim(0)
        producer.begin_step([(0, 0, 32)])
        producer.layer_done(ALL - 1)
        assert follow(relay, 0, since, 32).calls == [(ALL, 32, True)]
        producer.layer_done(ALL - 1)
        assert follow(relay, 0, producer.claim(0), 32).calls == []


def test_a_message_with_every_slot_has_no_room_for_the_stamp(queue, producer):
    producer.begin_step([(slot, 1, 2) for slot in range(512)])
    producer.layer_done(0)
    message, _ = raw(queue).receive(block=False)
    assert (len(message), struct.unpack("=3i", message[-12:])) == (6152, (511, 1, 2))


def test_a_slot_is_not_free_while_its_signals_are_held_back(queue, producer):
    prefill(producer, (0, 0, 32))
    assert producer.claim(1, timeout=0) <= time.monotonic()
    with pytest.raises(fsmkv.Error, match="is the relay running"):
        producer.claim(0, timeout=0.01)
    with queue.relay(LAYOUT) as relay:
        assert follow(relay, 0, producer.claim(0), 32).calls == []


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [([(0, 0, 33)], "reached token 33"), ([(0, 0, 20), (0, 0, 8)], "from token 20 back to 0")],
)
def test_signals_that_cannot_be_the_requests_cancel_it(relay, producer, chunks, cause):
    request = follow(relay, 0, producer.claim(0), 32)
    for chunk in chunks:
        prefill(producer, chunk)
    assert cause in failure_of(request.written)
    assert request.was_cancelled


def test_a_new_request_in_a_slot_ends_the_old(relay, producer):
    old = follow(relay, 0, producer.claim(0), 32)
    follow(relay, 0, producer.claim(0), 32)
    assert "slot 0 was given to" in failure_of(old.written)


def test_any_producers_death_is_seen_and_its_successor_is_heard(relay, start_c_producer, tmp_path):
    first, since = start_c_producer(f"queue 3 {tmp_path}"), time.monotonic()
    request = follow(relay, 0, since, 32)
    first.do("chunk 0 0 32", "chunk 1 0 32", "send 0")
    first.kill()
    assert "the producer has ended" in failure_of(request.written)
    assert request.calls == [(1, 32, False)]
    fresh = follow(relay, 0, time.monotonic(), 32)
    start_c_producer(f"queue 3 {tmp_path}", "chunk 0 0 32", "chunk 1 0 32", "send 3")
    fresh.written.result(PATIENCE)
    assert "replaced" in failure_of(follow(relay, 1, since, 32).written)


def test_what_is_no_signal_is_skipped(queue, relay, producer, caplog):
    request = follow(relay, 0, producer.claim(0), 32)
    for head, size, kind in [
        ((1, 3, 0, 0, 32), 6152, 2),
        ((1, 3, 0, 0, 32), 8000, 1),
        ((513, 3, 0, 0, 32), 6152, 1),
        ((-1, -1, 0, 0, 32), 6152, 1),
        ((1, 3, 0, -5, 37), 6152, 1),
    ]:
        raw(queue).send(struct.pack("=5i", *head).ljust(size, b"\0"), type=kind)
    prefill(producer, (0, 0, 32), layers=1)
    eventually(lambda: request.calls == [(1, 32, False)])
    assert ["not layer signals" in message for message in caplog.messages] == [True]


def test_removing_the_queue_fails_both_ends(queue, relay, producer):
    request = follow(relay, 0, producer.claim(0), 32)
    queue.unlink()
    assert "may have been removed" in failure_of(request.written)
    with pytest.raises(fsmkv.Error, match="may have been removed"):
        prefill(producer, (0, 0, 32))


def test_mistakes_are_named(relay, producer, tmp_path, monkeypatch):
    mistakes = {
        "must come before": lambda: producer.layer_done(0),
        "must be a list of": lambda: producer.begin_step((0, 0, 32)),
        "slot 1 twice": lambda: producer.begin_step([(1, 0, 8), (1, 8, 8)]),
        "the limit is 512": lambda: producer.begin_step([(slot, 0, 1) for slot in range(513)]),
        "cached must be": lambda: producer.begin_step([(0, -1, 1)]),
        "lies in the future": lambda: follow(relay, 0, time.time(), 32),
        "since must be": lambda: follow(relay, 0, None, 32),
        "end must be": lambda: follow(relay, 0, 1.0, 0),
        "that exists": lambda: LayerQueue(path=tmp_path / "absent"),
        "rank must be from 0 to 255": lambda: LayerQueue(256),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(fsmkv.Error, match=cause):
            mistake()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "sysv_ipc", None)
        with pytest.raises(fsmkv.Error, match=r"pip install '.\[sysv\]'"):
            LayerQueue(path=tmp_path)
