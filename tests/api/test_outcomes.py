"""How outcomes reach the caller: poll, fileno, wait, await, statistics and logs."""

import asyncio
import json
import logging
import select
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fsmkv import Error, Outcome, Status
from fsmkv.entities.limits import MAX_OPEN_OPERATIONS
from fsmkv.runtime.stats import MAX_PEERS_IN_STATISTICS, Histogram, Statistics
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of, scramble, tokens


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def offer(engine):
    cache = engine.allocate(LAYOUT, 1)
    return lambda key: engine.offer(key, cache, [0])


def is_readable(engine):
    return bool(select.select([engine], [], [], 0)[0])


def test_poll_gives_each_outcome_once_and_in_order(engine, offer):
    for key in "abc":
        offer(key).cancel()
    assert [outcome.key for outcome in engine.poll(PATIENCE, at_least=3, at_most=3)] == ["a", "b", "c"]
    assert engine.poll() == []


def test_poll_gives_what_there_is_when_too_few_come(engine, offer):
    operation = offer("a")
    operation.cancel()
    eventually(lambda: operation.outcome)
    assert engine.poll(0.02, at_least=2) == [operation.outcome]


def test_the_descriptor_is_readable_just_while_outcomes_wait(engine, offer):
    first, second = offer("a"), offer("b")
    first.cancel()
    eventually(lambda: first.outcome)
    assert is_readable(engine), "also for an outcome from before the first fileno()"
    second.cancel()
    eventually(lambda: second.outcome)
    assert engine.poll(at_most=1) == [first.outcome]
    assert is_readable(engine)
    assert second.wait(0) is second.outcome
    assert not is_readable(engine)
    assert engine.poll() == []


def test_a_wait_that_times_out_leaves_the_outcome_to_poll(engine, offer):
    operation = offer("a")
    assert operation.wait(0.01) is None
    assert (operation.state, operation.outcome) == ("OFFERED", None)
    operation.cancel()
    (outcome,) = engine.poll(PATIENCE)
    assert operation.wait() is outcome
    assert operation.state == "ENDED"


def test_cancelling_an_ended_operation_does_not_touch_the_next_under_its_key(offer):
    first = offer("a")
    first.cancel()
    outcome_of(first)
    second = offer("a")
    first.cancel()
    assert second.wait(0.02) is None


def test_operations_can_be_awaited(prefill, decode):
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)

    async def transfer():
        return await asyncio.gather(
            decode.pull(prefill.address, "k", target, [0]), prefill.offer("k", source, [0])
        )

    assert [(outcome.kind, outcome.ok) for outcome in asyncio.run(transfer())] == [
        ("pull", True),
        ("offer", True),
    ]
    assert prefill.poll() == decode.poll() == []


def test_a_cancelled_await_loses_nothing(engine, offer):
    operation = offer("a")

    async def give_up():
        await asyncio.wait_for(operation, 0.01)

    with pytest.raises(TimeoutError):
        asyncio.run(give_up())
    assert operation.outcome is None
    operation.cancel()
    assert [outcome.key for outcome in engine.poll(PATIENCE)] == ["a"]


@pytest.mark.slow
def test_many_threads_can_share_two_engines(prefill, decode):
    source, target = scramble(prefill.allocate(LAYOUT, 8)), decode.allocate(LAYOUT, 8)

    def transfer_often(block):
        for attempt in range(100):
            offer = prefill.offer(f"{block}-{attempt}", source, [attempt % 8])
            assert outcome_of(decode.pull(prefill.address, offer.key, target, [block])).ok
            assert np.array_equal(tokens(target, [block]), tokens(source, [attempt % 8]))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(transfer_often, range(8)))
    assert len({outcome.key for outcome in prefill.poll(PATIENCE, at_least=800)}) == 800


@pytest.mark.slow
def test_uncollected_outcomes_count_against_the_limit_and_none_is_dropped(engine):
    for _ in range(MAX_OPEN_OPERATIONS):
        engine.link([])
    with pytest.raises(Error, match="limit of 65,536 open operations"):
        engine.link([])
    assert len(engine.poll(PATIENCE, at_least=MAX_OPEN_OPERATIONS)) == MAX_OPEN_OPERATIONS
    assert outcome_of(engine.link([])).ok


def test_statistics_are_plain_data_by_status_phase_and_link(prefill, decode):
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)
    outcomes = []
    for key in "abc":
        prefill.offer(key, source, [0])
        outcomes.append(outcome_of(decode.pull(prefill.address, key, target, [0])))
    outcome_of(decode.pull(prefill.address, "never", target, [0], timeout=0.01))
    decode.expect("open", target, [0])
    stats = decode.stats()
    assert json.loads(json.dumps(stats)) == stats
    assert (stats["open"], stats["links"]) == (1, 1)
    for tally in stats, stats["by_link"][prefill.address]:
        assert {status: count for status, count in tally["statuses"].items() if count} == {
            "OK": 3,
            "TIMEOUT": 1,
        }
        assert tally["bytes"] == {"sent": 0, "received": 3 * LAYOUT.block_bytes, "copied": 0}
        for phase, timing in tally["timings"].items():
            times = [getattr(outcome, phase) for outcome in outcomes]
            assert (timing["count"], timing["min"], timing["max"]) == (3, min(times), max(times))
            assert timing["total"] == pytest.approx(sum(times))
            assert timing["min"] <= timing["p50"] <= timing["p99"] <= timing["max"]


def test_percentiles_are_close_in_little_memory():
    times, histogram = np.sort(np.random.default_rng(0).lognormal(-6, 2, 50_000)), Histogram()
    for batch in np.split(times, 500):
        histogram.extend(batch.tolist())
    summary = histogram.summary()
    assert [summary["p50"], summary["p90"], summary["p99"]] == pytest.approx(
        np.percentile(times, [50, 90, 99]), rel=0.025
    )
    assert len(histogram._buckets) < 500


def test_statistics_keep_only_the_latest_peers():
    statistics = Statistics()
    for port in range(MAX_PEERS_IN_STATISTICS + 10):
        statistics.add(Outcome(key="k", kind="pull", status=Status.OK, reason="", peer=f"host:{port}"))
    summary = statistics.summary()
    assert (len(summary["by_link"]), next(iter(summary["by_link"]))) == (MAX_PEERS_IN_STATISTICS, "host:10")
    assert summary["statuses"]["OK"] == MAX_PEERS_IN_STATISTICS + 10


def test_the_log_is_silent_until_something_fails(prefill, decode, caplog):
    caplog.set_level(logging.INFO, "fsmkv")
    source, target = prefill.allocate(LAYOUT, 1), decode.allocate(LAYOUT, 1)
    prefill.offer("fine", source, [0])
    assert outcome_of(decode.pull(prefill.address, "fine", target, [0])).ok
    assert outcome_of(decode.unlink(prefill.address)).ok
    assert outcome_of(decode.link(prefill.address, timeout=PATIENCE)).ok
    assert caplog.messages == []

    outcome = outcome_of(decode.pull(prefill.address, "lost\x1b[2J\n", target, [0], timeout=0.05))
    assert outcome.reason == (
        f"The pull of 'lost\\x1b[2J\\n' from {prefill.address} failed: "
        "the source did not offer that key, or had no turn free, within its timeout of 0.05 s."
    )
    prefill.close()
    eventually(lambda: decode.stats()["links"] == 0)
    assert caplog.messages == [f"TIMEOUT: {outcome.reason}"]
