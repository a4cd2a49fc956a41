"""The bytes that our producer writes, and when."""

import os
import secrets
import stat
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

import fsmkv
from fsmkv.node.signals import LayerWords
from support.contents import LAYOUT, PATIENCE
from support.signals import path_of, read_words, write_word

STREAM, CAPTURING, BROKEN = 1, 7, 9  # to the driver's double


@pytest.mark.parametrize(
    ("environment", "options", "suffix"),
    [
        ({}, {}, "2.5"),
        ({"ENABLE_EP_DP": "true", "SHM_UUID": "abc"}, {}, "2.5"),
        ({"ENABLE_EP_DP": "1", "SHM_UUID": "abc"}, {}, "tprank0_dprank2_abc"),
        ({"ENABLE_EP_DP": "1"}, {}, "tprank0_dprank2_"),
        ({"SHM_UUID": "abc"}, {"uuid": "mine"}, "tprank0_dprank2_mine"),
    ],
)
def test_both_naming_schemes(monkeypatch, environment, options, suffix):
    monkeypatch.setattr(os, "environ", environment)
    names = LayerWords(2, 5, **options).names
    assert names[:2] == tuple(f"splitwise_complete_prefilled_{word}_{suffix}" for word in ("step", "layer"))


def test_the_first_step_is_one_on_fresh_memory_and_ignores_the_keep_flag(words):
    with words.producer() as producer:
        assert read_words(words) == (0, 0)
        assert (producer.begin_step(keep=True), read_words(words)) == (1, (1, -1))
        producer.layer_done(0)
        producer.layer_done(1)
        assert (producer.begin_step(keep=True), read_words(words)) == (1, (1, 1))
        assert (producer.begin_step(), read_words(words)) == (2, (2, -1))
    assert read_words(words) == (2, -1), "they stay"


def test_the_first_step_is_zero_after_a_consumer_starts(words):
    words.relay(LAYOUT).close()
    assert read_words(words) == (-1, -1)
    with words.producer() as producer:
        assert producer.begin_step() == 0


def test_the_step_wraps_and_follows_the_word(words):
    with words.producer() as producer:
        write_word(words.names.step, 100_001)
        assert [producer.begin_step() for _ in range(3)] == [100_002, 0, 1]
        write_word(words.names.step, -1)
        assert producer.begin_step() == 0


@pytest.mark.parametrize(("options", "mode"), [({}, 0o600), ({"mode": 0o666}, 0o666)])
@pytest.mark.parametrize("open_end", [LayerWords.producer, lambda words: words.relay(LAYOUT)])
def test_segments_are_private_unless_asked_otherwise(options, mode, open_end):
    words = LayerWords(uuid=f"test-{secrets.token_hex(6)}", **options)
    open_end(words).close()
    try:
        assert [stat.S_IMODE(path_of(name).stat().st_mode) for name in words.names] == [mode] * 3
    finally:
        words.unlink()
    assert not any(path_of(name).exists() for name in words.names)


def test_another_users_segment_is_refused(words, monkeypatch):
    words.producer().close()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(fsmkv.Error, match=r"belongs to user \d+; .* mode=0o666"):
        words.relay(LAYOUT)


def test_a_segment_of_another_size_is_left_alone(words):
    path_of(words.names.layer).write_bytes(b"something else")
    with pytest.raises(fsmkv.Error, match="has 14 bytes, not 4"):
        words.producer()
    assert path_of(words.names.layer).read_bytes() == b"something else"


def test_a_second_producer_is_refused_until_the_first_closes(words, monkeypatch):
    monkeypatch.setattr("fsmkv.node.signals.words.CLAIM_SECONDS", 0.01)
    with words.producer(), pytest.raises(fsmkv.Error, match="another producer"):
        words.producer()
    words.producer().close()


FORKING_MEANWHILE = """
import os, sys
from fsmkv.node.signals import LayerWords

def allocate_and_fork(descriptor, _, size):
    os.ftruncate(descriptor, size)
    heard, said = os.pipe()
    if os.fork() == 0:
        os.write(said, b"!")
        os._exit(len(sys.stdin.read()))
    os.read(heard, 1)

os.posix_fallocate = allocate_and_fork
LayerWords(uuid=sys.argv[1]).producer()
"""


def test_a_child_that_is_forked_while_a_producer_starts_does_not_keep_its_successor_out(words):
    command = [sys.executable, "-c", FORKING_MEANWHILE, words.names.step.rpartition("_")[2]]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as prefill:
        assert prefill.wait() == 0
        with words.producer() as successor:
            assert successor.begin_step() == 1


@pytest.mark.parametrize(
    "stream",
    [
        STREAM,
        SimpleNamespace(ptr=STREAM),
        SimpleNamespace(cuda_stream=0),
        SimpleNamespace(__cuda_stream__=lambda: (0, STREAM)),
    ],
)
def test_a_stream_signals_from_a_foreign_thread_without_the_gil(words, advance_stream, stream):
    with words.producer() as producer:
        producer.begin_step()
        producer.layer_done(0, stream)
        producer.layer_done(1, stream)
        assert read_words(words) == (1, -1)
        advance_stream(1)
        assert read_words(words) == (1, 0)
        advance_stream(1)
        assert read_words(words) == (1, 1)


def test_a_new_step_waits_for_the_callbacks_of_the_last(words, advance_stream):
    with words.producer() as producer:
        for expected in (1, 2, 3):
            assert producer.begin_step() == expected
            producer.layer_done(0, STREAM)
            producer.layer_done(1, STREAM)
        seen = [read_words(words)]
        for _ in range(6):
            advance_stream(1)
            seen.append(read_words(words))
    assert seen == [(1, -1), (1, 0), (2, -1), (2, 0), (3, -1), (3, 0), (3, 1)]


def test_closing_waits_for_the_stream_and_no_longer(words, advance_stream):
    producer = words.producer()
    producer.begin_step()
    producer.layer_done(3, STREAM)
    closing = threading.Thread(target=producer.close, args=[100 * PATIENCE], daemon=True)
    closing.start()
    closing.join(0.05)
    assert closing.is_alive()
    advance_stream(1)
    closing.join(PATIENCE)
    assert (closing.is_alive(), read_words(words)) == (False, (1, 3))


def test_a_callback_after_the_producer_is_gone_writes_nothing(words, advance_stream):
    producer = words.producer()
    producer.begin_step()
    producer.layer_done(3, STREAM)
    producer.close(timeout=0)
    del producer
    advance_stream(1)
    assert read_words(words) == (1, -1)


@pytest.mark.parametrize(("stream", "cause"), [(CAPTURING, "CUDA graph"), (BROKEN, "INVALID_HANDLE")])
def test_a_refused_signal_is_never_sent_and_holds_nothing_up(words, advance_stream, stream, cause):
    with words.producer() as producer:
        producer.begin_step()
        with pytest.raises(fsmkv.Error, match=cause):
            producer.layer_done(2, stream)
        assert read_words(words) == (1, -1)
        producer.layer_done(0)
        assert read_words(words) == (1, 0)


def test_signals_that_wait_have_a_limit(words, advance_stream, monkeypatch):
    monkeypatch.setattr("fsmkv.node.signals.producer.MAX_UNSENT_SIGNALS", 2)
    with words.producer() as producer:
        producer.begin_step()
        producer.layer_done(0, STREAM)
        producer.layer_done(1, STREAM)
        with pytest.raises(fsmkv.Error, match="which is the limit"):
            producer.begin_step()
        advance_stream(2)
        assert producer.begin_step() == 2


def test_mistakes_are_named(words, monkeypatch):
    monkeypatch.setattr("fsmkv.node.signals.producer.CUDA_DRIVER", "libnot-a-driver.so")
    producer = words.producer()
    mistakes = {
        "must come before": lambda: producer.layer_done(0),
        "keep must be": lambda: producer.begin_step(keep="yes"),
        "layer must be": lambda: (producer.begin_step(), producer.layer_done(-1)),
        "stream must be": lambda: producer.layer_done(0, "default"),
        "NVIDIA's driver": lambda: producer.layer_done(0, STREAM),
        "is closed": lambda: (producer.close(), producer.close(), producer.begin_step(keep=True)),
        "rank must be": lambda: LayerWords(-1),
        "without a slash": lambda: LayerWords(uuid="../x"),
        "cannot be opened": lambda: LayerWords(uuid="x" * 300).producer(),
        "mode must be": lambda: LayerWords(mode=666),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(fsmkv.Error, match=cause):
            mistake()


def test_importing_the_signals_loads_no_extra():
    check = "import fsmkv.node.signals, sys; assert not {'sysv_ipc', 'cupy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
