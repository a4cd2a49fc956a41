"""A caller that waits hears at once and can be interrupted; one that does not wait keeps the GIL."""

import asyncio
import contextlib
import os
import platform
import select
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import fsmkv
from fsmkv import Status
from support.contents import LAYOUT, PATIENCE, eventually, outcome_of

MAIN = threading.main_thread()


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


@contextlib.contextmanager
def once_this_thread_is_in(call, action):
    waiter = threading.get_ident()

    def is_there():
        return sys._current_frames()[waiter].f_code is call.__code__

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: (eventually(is_there), action()))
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


def test_an_operation_goes_on_after_its_waiter_has_given_up(engine, source, pull):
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
    with once_this_thread_is_in(operation.wait, operation.cancel if ending == "cancel" else engine.close):
        assert operation.wait().status is Status.CANCELLED


@pytest.mark.parametrize("receiver", ["the waiter", "another thread"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_interrupts_only_the_wait(engine, source, pull, number, receiver):
    operation = pull("late")

    def send():
        signal.pthread_kill(MAIN.ident if receiver == "the waiter" else threading.get_ident(), number)

    with handling(number, signal.default_int_handler), pytest.raises(KeyboardInterrupt):  # noqa: SIM117
        with once_this_thread_is_in(operation.wait, send):
            operation.wait()
    source.offer("late", source.source(), [0])
    assert [outcome.status for outcome in engine.poll(PATIENCE)] == [Status.OK]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_peers_are_served_while_a_signal_handler_runs(engine, source, pull, number):
    operation, seen = pull("late"), []

    def handler(*_):
        source.offer("late", source.source(), [0])
        seen.append(eventually(lambda: operation.outcome).status)

    interrupting = once_this_thread_is_in(operation.wait, lambda: signal.pthread_kill(MAIN.ident, number))
    with handling(number, handler), interrupting:
        operation.wait()
    assert seen == [Status.OK]


def test_ctrl_c_still_works_after_a_wait_that_overlapped_a_call_of_system():
    """`system` saves the handler of SIGINT, and puts it back when its command ends."""
    script = """if True:
        import os, signal, threading, fsmkv
        reading, writing = os.pipe()
        os.set_inheritable(reading, True)
        other = threading.Timer(0.05, os.system, [f"head -c 1 /dev/fd/{reading}"])
        with fsmkv.Engine() as engine:
            other.start()
            engine.poll(0.3)
        os.write(writing, b" ")
        other.join()
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            print("interrupted")
    """
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=5 * PATIENCE)
    assert (ran.stdout.strip(), ran.stderr) == ("interrupted", "")


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_gets_its_signals(pull):
    operation, statuses = pull("never"), []

    def fork():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(1)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        operation.cancel()

    with handling(signal.SIGTERM, lambda *_: os._exit(7)), once_this_thread_is_in(operation.wait, fork):
        operation.wait(PATIENCE)
    assert statuses == [7]


def test_an_outcome_that_a_cancelled_task_awaited_keeps_its_place_for_poll(engine, pull):
    async def scene():
        first, second = pull("first", 0), pull("second", 1)
        waiter = asyncio.ensure_future(first)
        await asyncio.sleep(0)
        for operation in first, second:
            operation.cancel()
            eventually(lambda operation=operation: operation.outcome)
        assert engine.stats()["uncollected"] == 1
        waiter.cancel()
        await asyncio.wait([waiter])

    asyncio.run(scene())
    assert select.select([engine], [], [], 0)[0]
    assert [outcome.key for outcome in engine.poll()] == ["first", "second"]


@pytest.mark.parametrize("way", ["poll", "outcome"])
def test_a_caller_that_never_lets_go_of_the_gil_gets_its_outcome_by_asking(engine, pull, way):
    deadline = time.monotonic() + PATIENCE
    with no_forced_switches():
        operation = pull()
        while not (heard := engine.poll() if way == "poll" else operation.outcome):
            assert time.monotonic() < deadline
    assert heard in (operation.outcome, [operation.outcome])
    assert operation.outcome.ok


def test_starting_and_cancelling_a_transfer_keep_the_gil(engine, source, pull):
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
                offer = engine.offer(f"k{number}", cache, list(range(128)), ready=False)
                offer.ready(layers=1)
                offer.cancel()
                engine.refuse("other")
                engine.pull(
                    source.address, f"k{number}", target, list(range(128 * number, 128 * number + 128))
                )
            after = len(turns)
    finally:
        stop.set()
    assert after == before


_POLLING_UNDER_SECCOMP = """
import ctypes, os, struct, sys
import fsmkv

engine = fsmkv.Engine()
engine.stats()  # which ends when the progress thread has nothing left to do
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
