"""A relay on real words, driven by our producer and by one in C."""

import os
import signal
import subprocess
import sys
import time

import pytest

import fsmkv
from fsmkv.entities.signals import STEPS
from fsmkv.native import linux
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of
from support.signals import Declarations, failure_of, read_words, suffix_of, write_word

ALL = LAYOUT.layers


@pytest.fixture
def relay(words):
    with words.relay(LAYOUT) as relay:
        yield relay


def follow(relay, step, **options):
    """A follow first reads the words, so what it has declared on return is all that they allow."""
    operation = Declarations()
    operation.written = relay.follow(operation, step, **options)
    return operation


def test_each_request_gets_its_own_steps_layers(words, relay):
    with words.producer() as producer:
        first, second = follow(relay, 0), follow(relay, 1, end=40, last=False)
        assert producer.begin_step() == 0
        for layer in range(ALL):
            producer.layer_done(layer)
            eventually(lambda layer=layer: len(first.calls) == layer + 1)
        assert first.written.result(PATIENCE) is None
        assert first.calls == [(1, None, False), (2, None, False), (3, None, False), (4, None, True)]
        assert second.calls == []
        producer.begin_step()
        producer.layer_done(ALL + 1)  # a draft model's layers come after the cache's
        second.written.result(PATIENCE)
        assert second.calls == [(ALL, 40, False)]


def test_signals_that_come_before_the_request_or_the_relay_count(words):
    with words.producer() as producer:
        earlier, present = producer.begin_step(), producer.begin_step()
        producer.layer_done(1)
        with words.relay(LAYOUT) as relay:
            assert follow(relay, earlier).calls == [(ALL, None, True)]
            assert follow(relay, present).calls == [(2, None, False)]
            assert "before the producer started" in failure_of(follow(relay, earlier - 1).written)
        assert producer.begin_step() == present + 1, "the count goes on"


def test_fresh_zeroed_words_do_not_mean_that_a_layer_is_written(words):
    with words.producer(), words.relay(LAYOUT) as relay:
        assert read_words(words) == (0, 0)
        assert follow(relay, 0).calls == []


def test_words_left_by_an_earlier_deployment_are_unset(words, start_c_producer):
    start_c_producer(f"words {suffix_of(words)}", "step", "step", "layer 3").kill()
    with words.relay(LAYOUT) as relay:
        assert read_words(words) == (-1, -1)
        assert follow(relay, 0).calls == follow(relay, 2).calls == []


def test_a_relay_can_resume_beside_a_foreign_producer(words, start_c_producer):
    producer = start_c_producer(f"words {suffix_of(words)}", "step", "step", "layer 0")
    with words.relay(LAYOUT, resume=True) as relay:
        assert (follow(relay, 1).calls, follow(relay, 2).calls) == ([(ALL, None, True)], [(1, None, False)])
    assert producer.do("step") == 3


def test_the_wrap_neither_hurries_nor_stalls(words, start_c_producer):
    producer = start_c_producer(f"words {suffix_of(words)}")
    write_word(words.names.step, STEPS - 2)
    assert producer.do("step", "layer 0") == STEPS - 1
    with words.relay(LAYOUT, resume=True) as relay:
        before, after = follow(relay, STEPS - 1), follow(relay, 0)
        assert (before.calls, after.calls) == ([(1, None, False)], [])
        assert producer.do("step") == 0
        before.written.result(PATIENCE)
        assert (follow(relay, STEPS - 1).calls, after.calls) == ([(ALL, None, True)], [])


def test_another_consumers_start_fails_what_is_open_and_no_more(words, relay):
    with words.producer() as producer:
        steps = [producer.begin_step() for _ in range(5)]
        open_ones = [follow(relay, steps[-1]), follow(relay, steps[-1] + 1)]
        write_word(words.names.step, -1)
        assert all("from 4 back to -1" in failure_of(each.written) for each in open_ones)
        assert all(each.was_cancelled and not each.calls for each in open_ones)
        fresh = follow(relay, producer.begin_step())
        producer.layer_done(ALL - 1)
        fresh.written.result(PATIENCE)


def test_a_late_callback_that_shows_is_caught(words, relay, start_c_producer):
    producer = start_c_producer(f"words {suffix_of(words)}", "step", "layer 2")
    request = follow(relay, 0)
    producer.do("layer 0")
    assert "from 2 back to 0" in failure_of(request.written)


@pytest.mark.parametrize("has_pidfds", [True, False])
def test_a_foreign_successors_first_step_does_not_complete_the_dead_ones_last(
    words, relay, start_c_producer, monkeypatch, has_pidfds
):
    if not has_pidfds:
        monkeypatch.setattr(linux, "_PIDFD_OPEN", -1)
    first = start_c_producer(f"words {suffix_of(words)}", "step", "layer 1")
    relay.watch(first.pid)
    request = follow(relay, 0)
    with relay._lock:  # as if the sender were paused for the whole restart
        first.kill()
        second = start_c_producer(f"words {suffix_of(words)}", "step", "layer 3")
    assert "the producer has ended" in failure_of(request.written)
    assert request.calls == [(2, None, False)]
    assert "the producer has ended" in failure_of(follow(relay, 2).written)
    relay.watch(second.pid)
    fresh = follow(relay, second.do("step", "layer 3"))
    assert (fresh.calls, follow(relay, 0).calls) == ([(ALL, None, True)], [])


PREFILL = """
import os, sys
from fsmkv.node.signals import LayerWords
producer = LayerWords(uuid=sys.argv[1]).producer()
step = producer.begin_step()
producer.layer_done(0)
if os.fork() == 0:
    try:
        producer.layer_done(3)
    except Exception as refusal:
        print(step, refusal, flush=True)
sys.stdin.read()
"""


def test_our_producers_death_is_seen_though_its_forked_child_lives(words, relay):
    command = [sys.executable, "-c", PREFILL, words.names.step.rpartition("_")[2]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as prefill:
        step, refusal = prefill.stdout.readline().split(maxsplit=1)
        assert "forked from" in refusal
        request = follow(relay, int(step))
        os.kill(prefill.pid, signal.SIGKILL)
        assert "the producer has ended" in failure_of(request.written)
    with words.producer() as successor:
        fresh = follow(relay, successor.begin_step())
        successor.layer_done(ALL - 1)
        fresh.written.result(PATIENCE)
    assert request.calls == [(1, None, False)]


def test_our_successor_is_told_apart_however_quick_it_is(words, relay):
    first = words.producer()
    request = follow(relay, first.begin_step())
    with relay._lock:
        first.close()
        with words.producer() as second:
            second.begin_step()
    assert "replaced" in failure_of(request.written)
    assert request.calls == follow(relay, 0).calls == []


def test_the_last_signals_of_a_producer_that_closes_are_heard(words, relay):
    with relay._lock, words.producer() as producer:
        step = producer.begin_step()
        producer.layer_done(ALL - 1)
    assert follow(relay, step).calls == [(ALL, None, True)]


def test_silence_cancels_a_real_offer_and_says_why(words, make_engine, caplog):
    engine = make_engine()
    offer = engine.offer("stuck", engine.allocate(LAYOUT, 1), [0], ready=False)
    with words.relay(LAYOUT, timeout=0.05) as relay:
        reason = failure_of(relay.follow(offer, 0))
    assert reason == "The signals for 'stuck' stopped: the producer was silent for 0.05 s."
    assert (outcome_of(offer).status, reason in caplog.messages) == (fsmkv.Status.CANCELLED, True)


def test_offers_that_end_or_refuse_are_let_go_and_closing_cancels_the_rest(words, relay, make_engine):
    engine = make_engine()
    cache = engine.allocate(LAYOUT, 1)
    ended, short, left = (engine.offer(key, cache, [0], ready=False) for key in ("ended", "short", "left"))
    futures = relay.follow(ended, 5), relay.follow(short, 0, end=17), relay.follow(left, 5)
    ended.cancel()
    assert "its transfer had ended" in failure_of(futures[0])
    with words.producer() as producer:
        producer.begin_step()
        producer.layer_done(ALL - 1)
        assert "end=17 is past the blocks" in failure_of(futures[1])
        relay.close()
    assert "the relay was closed" in failure_of(futures[2])
    assert {outcome_of(each).status for each in (short, left)} == {fsmkv.Status.CANCELLED}


def test_a_last_ready_that_overtakes_the_last_signal_does_not_cancel_the_offer(words, relay, make_engine):
    engine = make_engine()
    cache = engine.allocate(LAYOUT, 2)
    offer = engine.offer("k", cache, [0], ready=False)
    with words.producer() as producer:
        written = relay.follow(offer, producer.begin_step(), last=False)
        offer.ready(aux=b"first token")
        producer.layer_done(ALL - 1)
        assert written.result(PATIENCE) is None
    assert outcome_of(engine.pull(engine.address, "k", cache, [1])).aux == b"first token"


@pytest.mark.parametrize("layers", [ALL - 1, ALL + 1])
def test_a_cache_whose_layers_are_not_the_signals_is_refused(relay, make_engine, layers):
    engine = make_engine()
    caches = [engine.allocate(layout, 1) for layout in (LAYOUT, fsmkv.Layout(layers, 1, 8, "int8", 16))]
    offer = engine.offer("k", caches, [[0], [0]], ready=False)
    with pytest.raises(fsmkv.Error, match=f"a cache of {layers} layers, but the relay's layout has {ALL}"):
        relay.follow(offer, 0)
    assert offer.outcome is None


def test_a_futures_callback_may_use_the_relay(words, relay):
    with words.producer() as producer:
        request, later = follow(relay, producer.begin_step()), []
        request.written.add_done_callback(lambda _: (later.append(follow(relay, 0)), relay.close()))
        producer.layer_done(ALL - 1)
        eventually(lambda: later)
    assert later[0].calls == [(ALL, None, True)]


def test_a_relay_that_has_lost_its_producer_does_not_spin(words, relay, monkeypatch):
    words.producer().close()
    follow(relay, 0)
    write_word(words.names.layer, 2)
    reads, read = [], relay._reader.read
    monkeypatch.setattr(relay._reader, "read", lambda: (reads.append(time.monotonic()), read())[1])
    eventually(lambda: len(reads) > 20)
    assert reads[20] - reads[0] > 0.01


def test_mistakes_are_named(words, relay, make_engine, monkeypatch, tmp_path):
    engine = make_engine()
    whole_offer = engine.offer("whole", engine.allocate(LAYOUT, 1), [0])
    monkeypatch.setattr("fsmkv.handlers.signals.MAX_FOLLOWED_REQUESTS", 1)
    kept = follow(relay, 9)
    mistakes = {
        "made with ready=False": lambda: relay.follow(whole_offer, 0),
        "must be an offer or a push": lambda: relay.follow("key", 0),
        "step must be from 0 to 100,002": lambda: follow(relay, STEPS),
        "end must be": lambda: follow(relay, 0, end=1.5),
        "which is the limit": lambda: follow(relay, 0),
        "no process": lambda: relay.watch(2**31 - 1),
        "layout must be": lambda: words.relay(4),
        "timeout must be": lambda: words.relay(LAYOUT, timeout=0),
        "cannot be written": lambda: words.relay(LAYOUT, record=tmp_path / "no" / "folder"),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(fsmkv.Error, match=cause):
            mistake()
    assert not kept.written.done()
    relay.close()
    with pytest.raises(fsmkv.Error, match="the relay was closed"):
        follow(relay, 0)
