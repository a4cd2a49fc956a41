"""A caller that waits does the progress thread's work, and must be no worse off for it."""

import contextlib
import itertools
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fsmkv
from fsmkv import Status
from fsmkv.entities import events, messages
from fsmkv.runtime import driver
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of


@pytest.fixture(params=["shm", "tcp"])
def route(request):
    return request.param


@pytest.fixture
def source(new_node):
    node = new_node()
    node.offer("kept", node.source(), [0], keep=True)
    yield node
    node.close()


@pytest.fixture
def engine(make_engine, route):
    return make_engine(transport=route)


@pytest.fixture
def pull(engine, source):
    cache = engine.allocate(LAYOUT, 64)
    assert outcome_of(engine.pull(source.address, "kept", cache, [0])).ok
    return lambda key="kept", block=0: engine.pull(source.address, key, cache, [block])


def stand_in(engine):
    return engine._service.driver.board.poller.stand_in()


@contextlib.contextmanager
def once_this_thread_stands_in(engine, action):
    waiter = threading.get_ident()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: (eventually(lambda: stand_in(engine) == waiter), action()))
        yield
        done.result()


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def no_forced_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(2 * PATIENCE)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def before_each_grant(monkeypatch, action):
    step = driver.step

    def stepping(core, now, event):
        if isinstance(event, events.Received) and isinstance(event.message, messages.Grant):
            action()
        return step(core, now, event)

    monkeypatch.setattr(driver, "step", stepping)


@pytest.mark.parametrize("call", ["wait", "poll"])
def test_a_waiting_caller_hears_the_peer_itself(engine, source, pull, monkeypatch, call):
    threads = []
    before_each_grant(monkeypatch, lambda: threads.append(threading.get_ident()))
    operation = pull("late")
    with once_this_thread_stands_in(engine, lambda: source.offer("late", source.source(), [0])):
        outcome = operation.wait(PATIENCE) if call == "wait" else engine.poll(PATIENCE)[0]
    assert (outcome.status, threads, stand_in(engine)) == (Status.OK, [threading.get_ident()], 0)


def test_peers_are_served_again_once_the_caller_has_left(engine, source, pull):
    operation = pull("late")
    assert operation.wait(0.01) is None
    source.offer("late", source.source(), [0])
    eventually(lambda: operation.outcome)
    assert operation.outcome.ok


def test_many_threads_can_wait_at_once(source, pull):
    cache = source.source()

    def transfer(number):
        source.offer(f"k{number}", cache, [0])

    with ThreadPoolExecutor(8) as pool:
        outcomes = pool.map(lambda number: outcome_of(pull(f"k{number}", number)), range(64))
        for number in range(64):
            transfer(number)
        assert [outcome.status for outcome in outcomes] == [Status.OK] * 64


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_another_thread_can_end_the_wait(engine, pull, ending):
    operation = pull("never")
    with once_this_thread_stands_in(engine, operation.cancel if ending == "cancel" else engine.close):
        assert operation.wait().status is Status.CANCELLED


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_in_the_middle_of_a_step_interrupts_only_the_wait(engine, source, pull, monkeypatch, number):
    before_each_grant(monkeypatch, lambda: signal.raise_signal(number))
    operation = pull("late")
    offering = once_this_thread_stands_in(engine, lambda: source.offer("late", source.source(), [0]))
    with handling(number, signal.default_int_handler), offering:
        with pytest.raises(KeyboardInterrupt):
            operation.wait(PATIENCE)
        with pytest.raises(KeyboardInterrupt):  # the handler is back in its place
            signal.raise_signal(number)
    assert outcome_of(operation).ok


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_peers_are_served_while_a_signal_handler_runs(engine, source, pull, number):
    operation, main, seen = pull("late"), threading.get_ident(), []

    def handler(*_):
        source.offer("late", source.source(), [0])
        eventually(lambda: operation.outcome)
        seen.append(operation.outcome.status)

    with (
        handling(number, handler),
        once_this_thread_stands_in(engine, lambda: signal.pthread_kill(main, number)),
    ):
        operation.wait()
    assert seen == [Status.OK]


def test_a_signal_that_comes_to_be_ignored_meanwhile_stays_ignored(engine, source, pull, monkeypatch):
    before_each_grant(monkeypatch, lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    operation = pull("late")
    offering = once_this_thread_stands_in(engine, lambda: source.offer("late", source.source(), [0]))
    with handling(signal.SIGHUP, signal.default_int_handler), offering:
        assert outcome_of(operation).ok
        ignored = re.search(r"SigIgn:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    assert int(ignored, 16) >> (signal.SIGHUP - 1) & 1


def test_a_handler_that_waits_in_the_middle_of_a_step_does_not_stand_in(engine, source, pull, monkeypatch):
    operation, step, seen = pull("late"), driver.step, []
    offering = threading.Timer(0.02, source.offer, ("late", source.source(), [0]))

    def stepping(core, now, event):
        if isinstance(event, events.RefuseCalled):
            offering.start()
            seen.append(operation.wait(0.1))
        return step(core, now, event)

    monkeypatch.setattr(driver, "step", stepping)
    engine.refuse("other")
    offering.join()
    assert (seen, outcome_of(operation).status) == ([None], Status.OK)


def test_an_exception_at_any_point_of_a_poll_leaves_nobody_standing_in(make_engine):
    """A profile function is called after each C function, which is where signal handlers run too."""

    def interrupted_at(point):
        engine, returns = make_engine(), itertools.count()
        board = engine._service.driver.board

        def profile(frame, event, argument):
            if event == "c_return" and frame.f_code.co_name == "glance" and next(returns) == point:
                raise KeyboardInterrupt

        free = threading.Event()
        engine._service.driver._loop.call_soon_threadsafe(free.wait, PATIENCE)
        eventually(lambda: not board.poller.is_parked())
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(profile)
            engine.poll()
        sys.setprofile(None)
        free.set()
        assert (stand_in(engine), board.lock._is_owned()) == (0, False)
        return next(returns) > point

    assert len(list(itertools.takewhile(interrupted_at, itertools.count()))) > 4


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_gets_its_signals(engine, pull):
    operation, statuses = pull("never"), []

    def fork():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(1)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        operation.cancel()

    with handling(signal.SIGTERM, lambda *_: os._exit(7)), once_this_thread_stands_in(engine, fork):
        operation.wait(PATIENCE)
    assert statuses == [7]


def test_a_caller_that_never_lets_go_of_the_gil_gets_its_outcome_by_polling(engine, pull):
    board, deadline = engine._service.driver.board, time.monotonic() + PATIENCE
    with no_forced_switches():
        pull()
        while not (outcomes := engine.poll()) and time.monotonic() < deadline:
            pass
        was_starved = not board.poller.is_parked()
    assert ([outcome.status for outcome in outcomes], was_starved) == ([Status.OK], True)


def test_starting_a_transfer_keeps_the_gil(engine, source, pull):
    """Beside busy Python, a call that let go of it would take a switch interval."""
    cache, turns, stop = engine.allocate(LAYOUT, 128), [], threading.Event()
    target = engine.allocate(fsmkv.Layout(1, 1, 1, "int8", 1), 200 * 128)
    engine.offer("first", cache, [0])

    def rival():
        while not stop.wait(0.0001):
            turns.append(1)

    threading.Thread(target=rival).start()
    try:
        with no_forced_switches():
            time.sleep(0.01)
            before = len(turns)
            for number in range(200):
                engine.offer(f"k{number}", cache, list(range(128)))
                engine.pull(
                    source.address, f"k{number}", target, list(range(128 * number, 128 * number + 128))
                )
            after = len(turns)
    finally:
        stop.set()
    assert after == before


_POLLING_UNDER_SECCOMP = """
import ctypes, os, struct, sys, time
import fsmkv

engine = fsmkv.Engine()
while not engine._service.driver.board.poller.is_parked():
    time.sleep(0.01)
engine.poll()
exit_group, libc = int(sys.argv[1]), ctypes.PyDLL(None)
load_number, jump_if, decide, allow, kill = 0x20, 0x15, 0x06, 0x7FFF0000, 0x80000000
rules = [(load_number, 0, 0, 0), (jump_if, 0, 1, exit_group), (decide, 0, 0, allow), (decide, 0, 0, kill)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
program = struct.pack("HP", len(rules), ctypes.addressof(code))
no_new_privileges, set_seccomp, by_filter = 38, 22, 2
assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == libc.prctl(set_seccomp, by_filter, program, 0, 0) == 0
for _ in range(1000):
    engine.poll()
    if sys.argv[2] == "cheat":
        os.getppid()
os._exit(0)
"""


@pytest.mark.not_under_sanitizers  # a sanitizer's allocator makes system calls of its own
@pytest.mark.parametrize(("manner", "status"), [("plain", 0), ("cheat", -signal.SIGSYS)])
def test_an_empty_poll_makes_no_system_call(manner, status, tmp_path):
    exit_group = {"x86_64": "231", "aarch64": "94"}.get(platform.machine())
    if exit_group is None:
        pytest.skip("the test knows the system calls' numbers only on x86-64 and Arm")
    command = [sys.executable, "-c", _POLLING_UNDER_SECCOMP, exit_group, manner]
    assert subprocess.run(command, cwd=tmp_path, timeout=PATIENCE).returncode == status
