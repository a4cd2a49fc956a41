"""Signal handlers and finalisers, which can run between any two bytecodes of a call."""

import gc
import itertools
import sys
import threading
import traceback

import fsmkv
from fsmkv import Error, Status
from fsmkv.entities import events, messages
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of


def interrupt(work, at_call, handler):
    """Run `handler` as this thread enters its nth function, where Python also runs signal handlers."""
    calls = itertools.count()

    def trace(frame, event, argument):
        if next(calls) == at_call:
            sys.settrace(None)
            handler()

    gc.disable()  # a finaliser would swallow the interrupt
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
        gc.enable()
    return next(calls) > at_call


def scheduler_step(engine, cache):
    offer = engine.offer("k", cache, [0])
    offer.cancel()
    engine.poll(0.001)
    offer.wait(0)


def at_every_point(check):
    points = sum(1 for _ in itertools.takewhile(check, itertools.count()))
    assert points > 50


def closes_from_another_thread(engine):
    closer = threading.Thread(target=engine.close, daemon=True)
    closer.start()
    closer.join(PATIENCE)
    return not closer.is_alive()


def test_after_ctrl_c_at_any_point_the_engine_closes_with_nothing_open():
    def press():
        raise KeyboardInterrupt

    def check(point):
        engine = fsmkv.Engine()
        cache, was_interrupted = engine.allocate(LAYOUT, 1), False
        bystander = engine.offer("bystander", cache, [0])
        try:
            interrupt(lambda: scheduler_step(engine, cache), point, press)
        except KeyboardInterrupt:
            was_interrupted = True
        assert closes_from_another_thread(engine), point
        assert (engine.stats()["open"], bystander.outcome.ok) == (0, False)
        return was_interrupted

    at_every_point(check)


def test_a_signal_handler_can_close_the_engine_at_any_point():
    def check(point):
        with fsmkv.Engine() as engine:
            cache = engine.allocate(LAYOUT, 1)
            bystander = engine.offer("bystander", cache, [0])
            try:
                if not interrupt(lambda: scheduler_step(engine, cache), point, engine.close):
                    return False
            except Error as refusal:
                assert "closed" in str(refusal)  # noqa: PT017
            assert outcome_of(bystander).status is Status.CANCELLED
            return True

    at_every_point(check)


def test_a_finaliser_can_cancel_at_any_point(make_engine):
    engine = make_engine()
    cache = engine.allocate(LAYOUT, 1)

    def check(point):
        abandoned = engine.offer("abandoned", cache, [0])
        was_interrupted = interrupt(lambda: scheduler_step(engine, cache), point, abandoned.cancel)
        if was_interrupted:
            assert outcome_of(abandoned).status is Status.CANCELLED
        return was_interrupted

    at_every_point(check)


def test_a_job_may_end_before_the_core_hears_that_it_needs_a_send(make_engine, monkeypatch):
    prefill, decode = make_engine(transport="tcp"), make_engine(transport="tcp")
    prefill.offer("k", prefill.allocate(LAYOUT, 1), [0])
    pull = decode.pull(prefill.address, "k", decode.allocate(LAYOUT, 1), [0], ready=False)
    eventually(lambda: pull.state == "MATCHED")
    performer = decode._service.driver._performer
    submit = performer._submit

    def dawdle(*batch):
        if any(isinstance(event, events.SendNeeded) for event in batch):
            prefill.close()
            eventually(lambda: pull.state == "ENDED")
        return submit(*batch)

    monkeypatch.setattr(performer, "_submit", dawdle)
    pull.ready()
    assert outcome_of(pull).status in (Status.CANCELLED, Status.PEER_LOST)
    assert outcome_of(decode.link([])).ok


def test_a_finaliser_can_cancel_while_a_backlog_is_being_sent(make_engine, monkeypatch):
    prefill, decode = make_engine(), make_engine()
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 64)
    offer = prefill.offer("abandoned", source, [0], ready=False)
    waiting = decode.pull(prefill.address, "abandoned", decode.allocate(LAYOUT, 1), [0])
    eventually(lambda: waiting.state != "ASKING")
    for number in range(64):
        prefill.offer(f"k{number}", source, [0], aux=bytes(60_000))
    encode = messages.encode

    def encoding(message):
        if any(frame.f_code.co_name == "_use_room" for frame, _ in traceback.walk_stack(None)):
            offer.cancel()
        return encode(message)

    monkeypatch.setattr(messages, "encode", encoding)
    with prefill._service.driver.board.lock:  # so that the requests are heard together
        pulls = [decode.pull(prefill.address, f"k{number}", target, [number]) for number in range(64)]
    assert {outcome_of(pull).status for pull in pulls} == {Status.OK}
    assert outcome_of(waiting).status is Status.CANCELLED
