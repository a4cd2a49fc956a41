"""`fsmkv.node.Worker`, under a real daemon."""

import ctypes
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fsmkv
from fsmkv.node import DaemonLostError, EvictedError, LockTimeoutError, Worker
from fsmkv.node.daemon import read_status
from fsmkv.node.segment import Segment
from fsmkv.trace import replay
from support import daemons
from support.contents import PATIENCE, eventually
from support.daemons import HELD, WELL_PAST_THE_TIMEOUT

LAYOUT = fsmkv.Layout(layers=2, kv_heads=2, head_dim=8, dtype="float16", block_tokens=4)


def waiting(node, device=0):
    segment = Segment.attach(node.name)
    try:
        return read_status(segment).devices[device].waiting
    finally:
        segment.close()


def take_turn(worker, *devices, **options):
    with worker.lock(*devices, **options) as hold:
        return hold.disturbed


def test_a_turn_says_whether_another_came_between(node):
    one, other = node.worker(), node.worker()  # with the same tgid
    assert [take_turn(each) for each in (one, one, other, one, one)] == [(0,), (), (0,), (0,), ()]
    with pytest.raises(ZeroDivisionError), one.lock():
        raise ZeroDivisionError
    assert [take_turn(one), take_turn(one)] == [(0,), ()]


def test_a_wait_that_times_out_disturbs_nobody_and_leaves_the_queue(node):
    one, other = node.worker(), node.worker()
    with one.lock():
        for timeout in 0, 0.01:
            with pytest.raises(TimeoutError):
                take_turn(other, timeout=timeout)
    assert (waiting(node), take_turn(one, timeout=0)) == ([], ())


def test_workers_get_the_lock_in_order_of_arrival(node):
    holder, *others = (node.worker() for _ in range(7))
    arrivals, served = [others[index] for index in (3, 0, 5, 1, 4, 2)], []

    def serve(worker):
        with worker.lock():
            served.append(worker)

    with ThreadPoolExecutor(6) as threads:
        with holder.lock():
            for count, worker in enumerate(arrivals, start=1):
                threads.submit(serve, worker)
                eventually(lambda count=count: len(waiting(node)) == count)
        serve(holder)
    assert served == [*arrivals, holder]


@pytest.mark.parametrize("fate", ["kill", "pause"])
def test_a_lost_waiter_is_passed_over(impatient, fate):
    holder, lost = impatient.worker(), impatient.remote()
    with holder.lock():
        lost.begin(daemons.lock)
        eventually(lambda: waiting(impatient))
        getattr(lost, fate)()
    assert take_turn(holder, timeout=PATIENCE) == ()
    if fate == "pause":
        lost.resume()
        assert lost.result() == (0,)


@pytest.mark.parametrize("is_reaped", [True, False])
def test_a_holder_loses_the_lock_by_dying_and_not_by_pausing(node, is_reaped):
    holder, other = node.remote(), node.worker()
    holder.run(daemons.lock)
    holder.pause()
    with pytest.raises(LockTimeoutError):
        take_turn(other, timeout=WELL_PAST_THE_TIMEOUT)
    holder.kill() if is_reaped else os.kill(holder.pid, signal.SIGKILL)
    assert (take_turn(other, timeout=PATIENCE), list(node.slots)) == ((0,), [1])


def test_a_dead_worker_is_told_from_its_namesake_in_another_container(node, container):
    script = "from fsmkv.node import Worker\nwith Worker() as w:\n input()\n with w.lock(): input('held\\n')"
    command, pipes = [*container, sys.executable, "-c", script], {"stdin": -1, "stdout": -1, "bufsize": 0}
    environment = os.environ | {"VLLM_VNPU_SHM_NAME": node.name}
    with (
        subprocess.Popen(command, env=environment, **pipes) as one,
        subprocess.Popen(command, env=environment, **pipes) as other,
    ):
        eventually(lambda: list(node.slots.values()) == [1, 1])
        one.stdin.write(b"\n")
        assert one.stdout.readline() == b"held\n"
        other.stdin.write(b"\n")
        eventually(lambda: waiting(node))
        one.kill()
        assert other.stdout.readline() == b"held\n"
        assert (len(node.slots), node.lock) == (1, HELD | 1)
        other.kill()


def test_an_evicted_worker_fails_its_next_call_and_harms_nobody(bare):
    node = bare.start("--pool-size", "8KiB", "--evict-after", "0.5")
    evicted = node.remote()
    evicted.run(daemons.lock)
    evicted.pause()
    eventually(lambda: not node.slots)
    heir = node.worker()
    with heir.lock(timeout=PATIENCE):
        evicted.resume()
        for call in daemons.unlock, daemons.lock:
            with pytest.raises(EvictedError, match="has taken this worker's slot"):
                evicted.run(call)
        assert (node.lock, node.slots) == (HELD | os.getpid(), {0: os.getpid()})


def test_heartbeats_go_on_while_python_holds_the_gil(node):
    node.worker()
    sleep_with_the_gil = ctypes.PyDLL(None).usleep

    def beats_meanwhile():
        interval = sys.getswitchinterval()
        sys.setswitchinterval(60)
        try:
            before = node.word(448)
            sleep_with_the_gil(30_000)
            return node.word(448) > before + 20_000
        finally:
            sys.setswitchinterval(interval)

    eventually(beats_meanwhile)


def test_a_worker_notices_a_dead_daemon_and_carries_on_under_the_next(node):
    holder, waiter = node.worker(), node.remote()
    with holder.lock():
        holder.pool().memory[:3] = 1, 2, 3
        waiter.begin(daemons.lock)
        node.daemon.kill()
        with pytest.raises(DaemonLostError, match="is gone"):
            waiter.result()
    for call in holder.check, lambda: take_turn(holder), node.worker:
        with pytest.raises(DaemonLostError):
            call()
    node.start()
    assert (take_turn(holder), list(node.worker().pool().memory[:3])) == ((), [1, 2, 3])


def test_a_worker_does_not_use_a_pool_that_has_been_replaced(node):
    worker = node.worker()
    node.daemon.kill()
    node.start("--pool-size", "2MiB")
    with pytest.raises(EvictedError, match="replaced the pool of device 0"):
        take_turn(worker)
    assert node.worker().pool().nbytes == 2 << 20


def test_a_paused_daemon_makes_a_registration_time_out_and_lose_no_slot(node):
    node.daemon.pause()
    with pytest.raises(DaemonLostError, match="did not answer in time"):
        node.worker(timeout=0.02)
    node.daemon.resume()
    assert node.worker().slot == 0


@pytest.mark.parametrize("order", ["HND", "NHD"])
def test_a_cache_can_be_registered_on_the_pool(node, make_engine, order):
    writer, reader, prefill, decode = node.worker(), node.worker(), make_engine(), make_engine()
    source = prefill.allocate(LAYOUT, 2)
    for number, layer in enumerate(source.layers):
        layer[:] = np.arange(layer.size).reshape(layer.shape) + number
    with writer.lock():
        target = decode.register(LAYOUT, writer.pool().layers(LAYOUT, 4, offset=4096, order=order))
        prefill.offer("key", source, [0, 1])
        assert decode.pull(prefill.address, "key", target, [3, 1]).wait().ok
    with reader.lock():
        for seen, sent in zip(
            reader.pool().layers(LAYOUT, 4, offset=4096, order=order), source.layers, strict=True
        ):
            assert np.array_equal(seen[[3, 1]], sent)
        assert len(reader.pool().layers(LAYOUT)[0]) == (1 << 20) // LAYOUT.block_bytes


def test_threads_of_one_worker_take_turns(node):
    worker, inside = node.worker(), []

    def visit(_):
        with worker.lock():
            inside.append(None)
            time.sleep(0)
            return len(inside), inside.clear()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(visit, range(200))) == {(1, None)}
        with worker.lock(), pytest.raises(LockTimeoutError, match="another thread"):
            threads.submit(take_turn, worker, timeout=0.01).result()


def test_closing_frees_the_slot_and_lock_and_ends_a_wait(node):
    holder, waiter = node.worker(), node.worker()
    with ThreadPoolExecutor(1) as threads, holder.lock():
        wait = threads.submit(take_turn, waiter)
        eventually(lambda: waiting(node))
        waiter.close()
        assert "closed" in str(wait.exception())
        holder.close()
        assert node.lock == os.getpid()
    eventually(lambda: not node.slots)


def test_a_signal_ends_a_wait_and_leaves_nothing_held(node):
    holder, waiter = node.worker(), node.worker()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    sender = threading.Thread(
        target=lambda: eventually(lambda: waiting(node)) and os.kill(os.getpid(), signal.SIGUSR1)
    )
    try:
        with holder.lock(), pytest.raises(KeyboardInterrupt):  # noqa: PT012
            sender.start()
            take_turn(waiter, timeout=PATIENCE)
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)
    assert (waiting(node), take_turn(waiter, timeout=0)) == ([], (0,))


def fork_a_lingerer():
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            daemons.unlock()
            daemons.worker_here().close()
            daemons.lock()
        except fsmkv.Error as problem:
            os.write(writing, str(problem).encode())
        time.sleep(PATIENCE)
        os._exit(0)
    return pid, os.read(reading, 200).decode()


def test_a_forked_child_neither_frees_its_parents_lock_nor_hides_its_death(node):
    parent = node.remote()
    parent.run(daemons.lock)
    parent.run(exec, f"import sys; sys.path.append({str(Path(__file__).parent)!r})")
    child, refusal = parent.run(fork_a_lingerer)
    try:
        assert ("forked" in refusal, node.lock) == (True, HELD | parent.pid)
        parent.kill()
        eventually(lambda: node.lock == parent.pid)
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_forked_child_does_not_keep_a_restarted_worker_from_its_trace(node, tmp_path):
    parent = node.remote(record=tmp_path / "worker.jsonl")
    parent.run(daemons.lock)
    parent.run(exec, f"import sys; sys.path.append({str(Path(__file__).parent)!r})")
    child, _ = parent.run(fork_a_lingerer)
    try:
        parent.kill()
        node.worker(record=tmp_path / "worker.jsonl")
        assert [process.name for process in replay(tmp_path).processes] == ["worker", "worker.1"]
    finally:
        os.kill(child, signal.SIGKILL)


def test_it_speaks_the_plain_protocol_to_another_daemon(bare):
    bare.path.write_bytes(struct.pack("QQ", 4096, 0xABCD).ljust(8192, b"\0"))
    bare.map()
    with ThreadPoolExecutor(1) as threads:
        registering = threads.submit(bare.worker)
        eventually(lambda: bare.mailbox == 2)
        assert struct.unpack_from("IiQ", bare.memory, 392) == (1, os.getpid(), 0)
        struct.pack_into("i", bare.memory, 456 + 64 * 5, os.getpid())
        struct.pack_into("Q", bare.memory, 408, 5)
        bare.memory[384] = 3
    worker = registering.result()
    assert (worker.slot, bare.mailbox, worker.pool().nbytes, worker.pool().handle) == (5, 0, 4096, 0xABCD)
    assert [take_turn(worker), take_turn(worker), bare.lock] == [(0,), (), os.getpid()]
    eventually(lambda: bare.word(448 + 64 * 5))
    worker.close()
    assert (bare.slots, bare.memory[416:448] + bare.memory[4288:]) == ({}, bytes(32 + 8192 - 4288))


def test_mistakes_are_named_and_cost_no_slot(node):
    worker = node.worker()
    mistakes = {
        "has no pool on device 1": lambda: node.worker(1),
        "has no pool on device 3": lambda: node.worker([0, 3]),
        "from 0 to 15, not 16": lambda: node.worker(16),
        "must be an integer, not 'cuda:0'": lambda: node.worker("cuda:0"),
        "at least one device": lambda: node.worker([]),
        "must begin with a slash": lambda: Worker(name="plain"),
        "start `fsmkv daemon`": lambda: Worker(name=node.name + "-absent"),
        "cannot be written": lambda: node.worker(record="/dev/null/trace"),
        "timeout must be at least 0": lambda: worker.lock(timeout=-1),
        r"has the devices \[0\], not \[1\]": lambda: worker.lock(1),
        "room for 2,048 blocks": lambda: worker.pool().layers(LAYOUT, 2049),
        "multiple of 2": lambda: worker.pool().layers(LAYOUT, offset=1),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(fsmkv.Error, match=words):
            mistake()
    with worker.lock(), pytest.raises(fsmkv.Error, match="already holds a lock"):
        take_turn(worker)
    assert [node.worker().slot for _ in range(59)] == list(range(1, 60))
    with pytest.raises(fsmkv.Error, match="already has 60 workers"):
        node.worker()


def test_taking_several_devices_in_any_order_cannot_deadlock(node):
    struct.pack_into("QQQQ", node.memory, 16, 1, 1, 1, 1)  # as if devices 1 and 2 had pools
    workers, holders = [node.worker([0, 1, 2]) for _ in range(4)], {}

    def visit(worker, devices):
        for _ in range(100):
            with worker.lock(devices, timeout=PATIENCE):
                holders.update(dict.fromkeys(devices, worker))
                time.sleep(0)
                assert {holders[device] for device in devices} == {worker}

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(visit, workers, [(0, 1), (1, 2), (2, 0), (2, 1, 0)]))
    take_turn(workers[0])
    take_turn(workers[1], 1)
    assert take_turn(workers[0]) == (1,)
