"""One engine, called from many threads at once."""

import contextlib
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fsmkv import Error, Layout, Status
from support.contents import LAYOUT, PATIENCE, blank, outcome_of, scramble, tokens

THREADS = 8
ROUNDS = 20
WIDE = Layout(layers=4, kv_heads=8, head_dim=128, dtype="bfloat16", block_tokens=32)  # so threads share a job
BLOCKS = [2, 0, 1]


@pytest.fixture(autouse=True)
def _switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(work, count=THREADS):
    """What each of the threads returned. Each is given its number."""
    start = threading.Barrier(count, timeout=PATIENCE)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def start_any_transfer(chance, key, prefill, source, decode, target):
    """The receiving operation comes first in the result."""
    if chance.random() < 0.5:
        return decode.pull(prefill.address, key, target, BLOCKS), prefill.offer(key, source, BLOCKS)
    return decode.expect(key, target, BLOCKS), prefill.push(decode.address, key, source, BLOCKS)


@pytest.mark.slow
def test_every_call_at_once_gives_the_right_bytes_and_leaves_nothing_open(prefill, decode):
    def serve(number):
        chance, statuses = random.Random(number), Counter()
        sender, receiver = (prefill, decode) if number % 2 else (decode, prefill)
        for turn in range(ROUNDS):
            key, layout = f"{number}-{turn}", WIDE if turn % 10 == 0 else LAYOUT
            source = scramble(sender.allocate(layout, 3), [number, turn])
            target = blank(receiver.allocate(layout, 6))
            operations = start_any_transfer(chance, key, sender, source, receiver, target)
            if is_cancelled := turn % 3 == 2:
                for operation in operations:
                    operation.cancel()
            outcomes = [outcome_of(operation) for operation in operations]
            assert {outcome.status for outcome in outcomes} <= {Status.OK, is_cancelled and Status.CANCELLED}
            if outcomes[0].ok:
                outcomes.append(outcome_of(receiver.copy(key, target, BLOCKS, target, [3, 4, 5])))
                assert np.array_equal(tokens(target, [3, 4, 5]), tokens(source, BLOCKS))
            outcomes.append(outcome_of(sender.link(receiver.address, timeout=PATIENCE)))
            assert sender.stats()["links"] == 1
            source.close()
            target.close()
            statuses.update(outcome.status.name for outcome in outcomes)
        return statuses

    seen = sum(together(serve), Counter())
    assert seen == sum((Counter(engine.stats()["statuses"]) for engine in (prefill, decode)), Counter())
    assert [(engine.stats()["open"], engine.poll()) for engine in (prefill, decode)] == [(0, [])] * 2


def test_each_outcome_goes_to_exactly_one_of_many_pollers(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 1)), decode.allocate(LAYOUT, THREADS * ROUNDS)

    def serve(number):
        keys = []
        for block in range(number * ROUNDS, (number + 1) * ROUNDS):
            prefill.offer(str(block), source, [0])
            decode.pull(prefill.address, str(block), target, [block])
            (outcome,) = decode.poll(PATIENCE, at_most=1)  # as likely as not another thread's
            assert np.array_equal(tokens(target, [int(outcome.key)]), tokens(source, [0]))
            keys.append(int(outcome.key))
        return keys

    assert sorted(key for keys in together(serve) for key in keys) == list(range(THREADS * ROUNDS))
    assert decode.poll() == []


def test_one_thread_gets_a_key_that_all_want_and_all_see_its_one_outcome(make_engine):
    engine = make_engine()
    cache = engine.allocate(LAYOUT, 1)

    def offer(_):
        try:
            return engine.offer("key", cache, [0])
        except Error as refusal:
            return str(refusal)

    for _ in range(ROUNDS):
        results = together(offer)
        (winner,) = [result for result in results if not isinstance(result, str)]
        assert all("still open" in result for result in results if result is not winner)
        outcomes = together(lambda _, winner=winner: winner.cancel() or outcome_of(winner))
        assert {id(outcome) for outcome in outcomes} == {id(winner.outcome)}
    assert engine.stats()["statuses"]["CANCELLED"] == ROUNDS


def test_news_that_a_caller_saw_just_before_the_end_does_no_harm(decode):
    decode.close()
    service = decode._service
    service._mutex.run(service._hear, False)
    assert (decode.stats()["health"], decode.stats()["fault"]) == ("closed", None)


@pytest.mark.parametrize("closer", ["prefill", "decode"])
def test_closing_amid_calls_ends_all_that_began_and_refuses_the_rest(prefill, decode, closer):
    closing, is_busy = {"prefill": prefill, "decode": decode}[closer], threading.Event()
    source = scramble(prefill.allocate(LAYOUT, 3))

    def serve(number):
        begun = []
        if number < 2:
            assert is_busy.wait(PATIENCE)
            closing.close()
            assert closing.stats()["open"] == 0
            return begun
        with pytest.raises(Error, match="the engine is closed"):  # noqa: PT012
            while True:
                key = f"{number}-{len(begun)}"
                with contextlib.closing(decode.allocate(LAYOUT, 3)) as target:
                    begun.append(offer := prefill.offer(key, source, BLOCKS))
                    begun.append(pull := decode.pull(prefill.address, key, target, BLOCKS))
                    if not outcome_of(offer if closing is prefill else pull).ok:
                        pull.cancel()
                    if outcome_of(pull).ok:
                        assert np.array_equal(tokens(target, BLOCKS), tokens(source, BLOCKS))
                if len(begun) > ROUNDS:
                    is_busy.set()
        return begun

    begun = [operation for operations in together(serve) for operation in operations]
    prefill.close()
    decode.close()
    assert all(operation.outcome for operation in begun)
    assert sum(sum(engine.stats()["statuses"].values()) for engine in (prefill, decode)) == len(begun)
