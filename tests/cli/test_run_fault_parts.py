"""The parts of a run with faults: its schedule, its agent and its checks."""

import functools
import itertools
import os
import select
import signal
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsmkv
from fsmkv.cli.run import agent as agent_module
from fsmkv.cli.run.agent import GARBAGE_BYTES, FaultAgent, _sockets
from fsmkv.cli.run.faults import (
    BreachError,
    Busy,
    Cancel,
    Cut,
    Kill,
    MemoryBudget,
    Pause,
    SoakChecker,
    _usage_of,
    rounds,
)
from fsmkv.cli.run.messages import CutLink, CutManner, Received, Sent, Strike
from fsmkv.cli.run.models import Parallelism
from fsmkv.cli.run.plan import Options, Role
from fsmkv.cli.run.rank import OpenOperations, SurplusOutcomeError
from fsmkv.cli.run.router import Served
from fsmkv.transports.tcp import LANES
from fsmkv.workload.requests import Request
from support.contents import eventually
from support.runs import PIPES, wait_until

LAYOUT = fsmkv.Layout(1, 1, 4, "float16", 4)


def options(**chosen):
    return Options(model="tiny", prefill=Parallelism(4, 1), decode=Parallelism(1, 2), **chosen)


@given(st.integers(1, 30), st.integers(1, 128), st.integers(0, 3000), st.integers(0, 2**32 - 1))
def test_each_round_ends_calm_after_its_one_process_fault(faults, in_flight, extra, seed):
    chosen = options(faults=faults, in_flight=in_flight, seed=seed)
    schedule = list(rounds(chosen, chosen.fewest_requests + extra))
    assert (len(schedule), schedule[-1].stop) == (faults + 2, chosen.fewest_requests + extra)
    assert not schedule[0].faults
    assert not schedule[-1].faults
    assert 0 < schedule[0].stop <= schedule[-1].calm_from < schedule[-1].stop
    for before, this in itertools.pairwise(schedule[:-1]):
        *lesser, last = this.faults
        assert isinstance(last.fault, Kill | Pause)
        assert {type(each.fault) for each in lesser} == {Cut, Cancel, Busy}
        assert before.stop < lesser[0].after <= lesser[-1].after < last.after <= this.calm_from < this.stop


def test_the_seed_alone_decides():
    one, again, other = (list(rounds(options(faults=9, seed=seed), 9000)) for seed in (1, 1, 2))
    assert one == again != other


def test_all_ranks_are_paused_and_one_of_each_side_is_never_killed():
    faults = [it.faults[-1].fault for it in rounds(options(faults=200), 100_000) if it.faults]
    assert Counter(map(type, faults)) == {Kill: 100, Pause: 100}
    killed, paused = ({it.place for it in faults if isinstance(it, kind)} for kind in (Kill, Pause))
    assert Counter(place.role for place in killed) == {Role.PREFILL: 3, Role.DECODE: 1}
    assert len(paused) == 6
    assert max(it.seconds for it in faults) > 7.5


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_rank_refuses_a_second_outcome_even_of_a_failure(make_engine, monkeypatch, in_a_group):
    engine = make_engine()
    mover = fsmkv.Transceiver(engine, [engine.address]) if in_a_group else engine
    operations = OpenOperations(mover)
    operation = operations.start(mover.offer, "key", engine.allocate(LAYOUT, 1), [0])
    operations.cancel_one(choice=7)
    assert select.select([mover], [], [], 60)[0]
    assert [outcome.status.name for outcome in operations.collect()] == ["CANCELLED"]
    monkeypatch.setattr(type(mover), "poll", lambda _: [operation.outcome])
    with pytest.raises(SurplusOutcomeError, match="key got one outcome too many"):
        list(operations.collect())


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_cut_that_a_rank_can_choose_breaks_its_link(make_engine, transport):
    engine = make_engine(transport=transport)
    cache = engine.allocate(LAYOUT, 1)
    source = (
        f"import fsmkv; from fsmkv import Layout; it = fsmkv.Engine(transport={transport!r})\n"
        f"it.offer('kept', it.allocate({LAYOUT!r}, 1), [0], keep=True)\n"
        "print(it.address, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, **PIPES) as peer:
        agent, unlinked = FaultAgent(engine), set(_sockets().values())
        address = peer.stdout.readline().strip()
        for order in itertools.starmap(CutLink, itertools.product(range(3), CutManner)):
            assert engine.link(address, timeout=60).wait().ok
            pull = engine.pull(address, "kept", cache, [0], ready=False)
            wait_until(lambda pull=pull: pull.state == "MATCHED")
            agent.cut(order)
            assert pull.wait(30).status == "PEER_LOST"
            wait_until(lambda: set(_sockets().values()) <= unlinked)
        peer.communicate("\n")
    wait_until(lambda: agent.struck.total() == 9)
    assert (agent.struck[Strike.UNLINK], agent.struck[Strike.STRAY_BYTES]) == (3, 3 * (transport == "tcp"))


def test_stray_bytes_land_inside_a_payload_and_fail_its_pull(make_engine, monkeypatch):
    monkeypatch.setattr(agent_module, "LONGEST_THROTTLE_SECONDS", 60)
    layout = fsmkv.Layout(1, 8, 128, "uint8", 16)
    receiver = (
        f"import fsmkv; from fsmkv import Layout; it = fsmkv.Engine(transport='tcp')\n"
        f"cache = it.allocate({layout!r}, 256); print(it.address, flush=True)\n"
        "outcome = it.expect('key', cache, range(256)).wait()\n"
        "print(outcome.status.name, (cache.layers[0] != 0).sum(), outcome.reason)"
    )
    engine = make_engine(transport="tcp")
    with subprocess.Popen([sys.executable, "-c", receiver], **PIPES) as peer:
        agent, address = FaultAgent(engine), peer.stdout.readline().strip()
        assert engine.link(address, timeout=60).wait().ok
        for choice in range(1, 1 + LANES):  # The connection for messages is the first.
            agent.cut(CutLink(choice, CutManner.CORRUPT))
        engine.push(address, "key", engine.allocate(layout, 256), range(256))
        status, garbage_in_the_cache, reason = peer.communicate()[0].split(maxsplit=2)
    assert (status, "corrupted in transit" in reason) == ("PEER_LOST", True)
    assert int(garbage_in_the_cache) > GARBAGE_BYTES // 2
    wait_until(lambda: agent.struck[Strike.STRAY_BYTES_IN_PAYLOAD])


@pytest.mark.timeout(method="thread")  # The other takes SIGALRM.
@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_rank_goes_on_after_an_interrupt_in_each_call(make_engine, request, in_a_group):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGALRM, signal.getsignal(signal.SIGALRM)))
    request.addfinalizer(lambda: signal.setitimer(signal.ITIMER_REAL, 0))
    engines = make_engine(), make_engine()
    source, target = (engine.allocate(LAYOUT, 1) for engine in engines)
    prefill, decode = (fsmkv.Transceiver(it, [it.address]) if in_a_group else it for it in engines)
    sends, receives = OpenOperations(prefill), OpenOperations(decode)
    unstruck = {strike for strike in Strike if strike.startswith("interrupt")}

    for number in itertools.count():
        key, ending = str(number), ("ready", "cancel", "withdraw")[number % 3]
        send = (prefill.push, engines[1].address) if number % 2 else (prefill.offer,)
        receive = (decode.expect,) if number % 2 else (decode.pull, engines[0].address)
        sends.interrupts.last_for(60)
        sent = sends.start(*send, key, source, [0], ready=False)
        receives.interrupts.last_for(60)
        received = receives.start(*receive, key, target, [], ready=False)
        if ending == "ready":
            receives.ready(received, blocks=[0])
            sends.ready(sent, aux=b"token")
        elif ending == "cancel":
            receives.cancel_one(0)
            sent.cancel()
        else:
            receives.withdraw(received)
            sent.cancel()
        for operations in sends, receives:
            operations.interrupts.last_for(60)
            (outcome,) = eventually(lambda operations=operations: list(operations.collect()))
            assert (outcome.key, outcome.ok) == (key, ending == "ready")
        unstruck -= {*sends.struck, *receives.struck}
        if not unstruck:
            break
    assert [engine.stats()["open"] for engine in engines] == [0, 0]


def test_workers_that_start_late_are_no_leak(make_engine):
    engine = make_engine()
    cache = engine.allocate(LAYOUT, 2)
    threads, before = len(os.listdir("/proc/self/task")), _usage_of(os.getpid())
    assert engine.copy("key", cache, [0], cache, [1]).wait().ok
    assert len(os.listdir("/proc/self/task")) > threads
    assert _usage_of(os.getpid()).threads <= before.threads


def test_a_worker_beyond_the_engines_own_limit_is_a_leak(make_engine):
    """Here the surplus are those of a second engine."""
    outside = []
    for engine in make_engine(), make_engine():
        cache = engine.allocate(LAYOUT, 2)
        before = _usage_of(os.getpid()).threads
        assert engine.copy("key", cache, [0], cache, [1]).wait().ok
        outside.append(_usage_of(os.getpid()).threads - before)
    assert outside[0] <= 0 < outside[1]


def test_memory_may_grow_only_by_the_failures_that_are_remembered_at_once():
    budget = MemoryBudget()
    for second in range(10_000):
        budget.note_failure(now=second)
    assert budget.nbytes == (8 << 20) + 301 * (5 << 10)


def served(status="OK", wrong=None):
    failure = wrong or (None if status == "OK" else status)
    return Served(
        Request(0, 1), 0, 1, Sent(7, None, 0, 0), Received(7, failure, 0, 0, 0, 0, 0, status, wrong)
    )


@pytest.mark.parametrize(("failures", "breached"), [(10, []), (11, ["success"])])
def test_nine_requests_in_ten_must_succeed(failures, breached):
    checker = SoakChecker()
    for number in range(100):
        checker.judge(served("PEER_LOST" if number < failures else "OK"), is_calm=False)
    checker.judge_the_whole()
    assert list(checker.breaches) == breached


@pytest.mark.parametrize(
    ("ended", "is_calm", "check"),
    [(served(wrong="a bit"), False, "bytes"), (served("TIMEOUT"), True, "recovery")],
)
def test_a_wrong_byte_or_a_failure_in_calm_stops_the_run(ended, is_calm, check):
    checker = SoakChecker()
    with pytest.raises(BreachError):
        checker.judge(ended, is_calm=is_calm)
    assert list(checker.breaches) == [check]
