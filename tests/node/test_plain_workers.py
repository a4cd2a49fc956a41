"""Workers that know only the documented offsets, and are killed and paused at each of their steps."""

import contextlib
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fsmkv.entities.daemon import DaemonCore, DaemonSettings
from fsmkv.node import LockTimeoutError, offsets
from fsmkv.node.daemon import DaemonDriver
from fsmkv.node.processes import ProcessTracker
from fsmkv.node.segment import Segment
from support.contents import PATIENCE, eventually
from support.daemons import HELD, WELL_PAST_THE_TIMEOUT

STEPS = ("claim", "fill", "submit", "await")


def test_a_plain_worker_registers_beats_and_locks_beside_ours(node):
    ours, plain = node.worker(), node.plain()
    assert (ours.slot, plain.do("register"), node.slots) == (0, 1, {0: os.getpid(), 1: plain.pid})
    for slot in 0, 1:
        before = time.monotonic_ns() // 1000
        eventually(lambda: before < node.word(448 + 64 * slot) <= time.monotonic_ns() // 1000)  # noqa: B023
    with ours.lock():
        assert node.lock == HELD | os.getpid()
        plain.begin("lock")
    assert plain.result() == os.getpid()
    with (
        pytest.raises(LockTimeoutError, match=f"process {plain.pid} holds device 0"),
        ours.lock(timeout=0.01),
    ):
        pass
    plain.do("unlock")
    with ours.lock() as hold:
        assert hold.disturbed == (0,)
    assert node.lock == os.getpid()


@pytest.mark.parametrize("is_reaped", [True, False])
@pytest.mark.parametrize("steps", [("register", "lock"), ("lock",)], ids=["registered", "unregistered"])
def test_the_next_gets_the_lock_of_a_plain_holder_that_dies_but_not_of_one_that_pauses(
    node, steps, is_reaped
):
    ours, plain = node.worker(), node.plain()
    plain.do(*steps)
    plain.pause()
    with pytest.raises(LockTimeoutError), ours.lock(timeout=WELL_PAST_THE_TIMEOUT):
        pass
    assert len(node.slots) == len(steps)
    plain.kill() if is_reaped else os.kill(plain.pid, signal.SIGKILL)
    eventually(lambda: node.lock == plain.pid)
    with ours.lock(timeout=0) as hold:
        assert (hold.disturbed, node.slots) == ((0,), {0: os.getpid()})


@pytest.mark.parametrize("fate", ["kill", "pause"])
@pytest.mark.parametrize("steps", range(1, 5), ids=STEPS)
def test_a_worker_lost_in_any_state_of_the_mailbox_only_delays_the_next(impatient, steps, fate):
    lost, later = impatient.plain(), impatient.plain()
    lost.do(*STEPS[:steps])
    getattr(lost, fate)()
    slot = later.do("register")
    assert impatient.slots[slot] == later.pid
    lost.kill()
    eventually(lambda: impatient.slots == {slot: later.pid})


def test_a_dead_addressee_costs_no_patience_and_ours_never_wait_for_the_mailbox(node):
    lost = node.plain()
    lost.do(*STEPS)
    assert (node.worker().slot, node.mailbox) == (1, 3)
    lost.kill()
    assert node.plain().do("register") == 0


def test_a_slow_worker_within_the_daemons_patience_keeps_its_answer(node):
    slow, eager = node.plain(), node.plain()
    slow.do(*STEPS)
    eager.begin("register")
    time.sleep(WELL_PAST_THE_TIMEOUT)
    assert (slow.do("take"), eager.result()) == (0, 1)


@pytest.mark.parametrize("steps", [2, 4], ids=["before submitting", "before taking"])
def test_a_worker_that_resumes_too_late_is_refused_and_not_given_anothers_slot(impatient, steps):
    slow, other = impatient.plain(), impatient.plain()
    slow.do(*STEPS[:steps])
    slot = other.do("register")
    if steps == 4:
        eventually(lambda: impatient.word(408) >= 60)
    assert slow.do(*STEPS[steps:], "take") < 0
    again = slow.do("register")
    assert impatient.slots == {slot: other.pid, again: slow.pid}


@pytest.mark.parametrize(
    ("asked", "response"),
    [
        ({"kind": 0}, -2),
        ({"kind": 2**32 - 1}, -2),
        ({"device": 1}, -3),
        ({"device": 16}, -3),
        ({"device": 2**32}, -3),
        ({"tgid": 0}, -4),
        ({"tgid": -5}, -4),
    ],
)
def test_a_bad_request_is_refused_and_takes_no_slot(node, asked, response):
    assert node.ask(**{"tgid": os.getpid()} | asked) == response
    assert node.ask(os.getpid()) == 0


def test_a_full_table_refuses_until_a_worker_dies_or_leaves(node):
    dying, leaving = node.plain(), node.plain()
    assert [dying.do("register"), leaving.do("register")] == [0, 1]
    assert [node.ask(os.getpid()) for _ in range(59)] == [*range(2, 60), -1]
    dying.kill()
    leaving.do("leave")
    assert [node.ask(os.getpid()) for _ in range(3)] == [0, 1, -1]


def test_nonsense_in_the_words_is_cleared(impatient):
    struct.pack_into("q", impatient.memory, 256, -77)  # a negative tgid, extended into the lock's half
    struct.pack_into("Q", impatient.memory, 384, 1 << 40)
    struct.pack_into("i", impatient.memory, 456, -77)
    eventually(lambda: (impatient.lock >> 32, impatient.mailbox, impatient.slots) == (0, 0, {}))


@pytest.mark.slow
def test_a_reused_id_does_not_keep_a_dead_workers_lock(node, container):
    script = f"""
        export VLLM_VNPU_SHM_NAME={node.name}-inner
        "$0" -m fsmkv daemon --host-memory --pool-size 8KiB --patience 1000 | (read ready; cat >/dev/null) &
        until "$0" -m fsmkv daemon status >/dev/null; do sleep 0.05; done
        daemon=$(od -An -td8 -j4296 -N8 /dev/shm$VLLM_VNPU_SHM_NAME)
        mkfifo commands answers
        "$1" <commands >answers & worker=$!
        exec 3>commands 4<answers
        printf 'register 0\\nlock 0\\n' >&3; read slot <&4; read last <&4
        kill -STOP $daemon; kill -KILL $worker; wait $worker
        echo $((worker - 1)) >/proc/sys/kernel/ns_last_pid || exit 77
        sleep 100 & [ $! = $worker ] || exit 77
        kill -CONT $daemon
        printf 'register 0\\nlock 0\\n' | "$1" | tail -n 1; echo $worker
    """
    command = [*container, "--mount-proc", "sh", "-c", script, sys.executable, node.program]
    folder = node.program.parent
    result = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=5 * PATIENCE, check=False
    )
    if result.returncode == 77:
        pytest.skip("this host does not let the tests choose a process id")
    last_holder, reused = result.stdout.split()
    assert last_holder == reused


def test_plain_workers_in_containers_are_followed_by_their_real_processes(node, container):
    holder, ours = node.plain(*container), node.worker()
    holder.do("register", "lock")
    assert (holder.tgid, node.slots[1]) == (1, 1)
    holder.pause()
    with pytest.raises(LockTimeoutError), ours.lock(timeout=WELL_PAST_THE_TIMEOUT):
        pass
    holder.kill()
    with ours.lock(timeout=PATIENCE):
        assert list(node.slots) == [0]


def test_a_namesakes_death_frees_its_own_slot_and_not_the_others_lock(node, container):
    holder = node.plain(*container)
    holder.do("register", "lock")
    eventually(lambda: node.word(472))  # the daemon has found its process
    namesake = node.plain(*container)
    namesake.do("register")
    eventually(lambda: node.word(472 + 64))
    holder.pause()
    namesake.kill()
    eventually(lambda: node.slots == {0: 1})
    time.sleep(WELL_PAST_THE_TIMEOUT)
    assert node.lock == HELD | 1
    holder.kill()
    eventually(lambda: (node.slots, node.lock) == ({}, 1))


def test_a_worker_that_may_be_either_of_two_processes_is_gone_only_when_both_are(node, container):
    holder, bystander = node.plain(*container), node.plain(*container)
    holder.do("register", "lock")
    node.worker()  # by which time the daemon has looked for it
    holder.pause()
    bystander.kill()
    time.sleep(WELL_PAST_THE_TIMEOUT)
    assert node.lock == HELD | 1
    holder.kill()
    eventually(lambda: node.lock == 1)


def test_a_kernel_without_pidfds_still_tells_a_pause_from_an_unreaped_death(bare):
    no_such_call = "from fsmkv.native import linux; linux._PIDFD_OPEN = -1"
    node = bare.start("--pool-size", "8KiB", "--patience", "1000", prelude=no_such_call)
    holder = node.plain()
    holder.do("register", "lock")
    holder.pause()
    time.sleep(WELL_PAST_THE_TIMEOUT)
    assert node.lock == HELD | holder.pid
    os.kill(holder.pid, signal.SIGKILL)
    eventually(lambda: node.lock == holder.pid)


def test_a_worker_that_cannot_be_found_keeps_its_slot_for_as_long_as_it_beats(impatient):
    nobody = int(Path("/proc/sys/kernel/pid_max").read_text())
    slot, until = impatient.ask(nobody), time.monotonic() + 0.6
    longest_gap, last = 0.0, time.monotonic()
    while (now := time.monotonic()) < until:
        struct.pack_into("d", impatient.memory, 448, now)  # any clock will do
        longest_gap, last = max(longest_gap, now - last), now
        time.sleep(0.001)
    assert impatient.slots == {slot: nobody} or longest_gap > 0.25
    eventually(lambda: not impatient.slots)


class Stepped:
    """A daemon in this process, and a holder whose slot gets a heartbeat just before each look."""

    def __init__(self, segment, processes, tgid):
        self.segment, self.words = segment, segment.words
        self.daemon = DaemonDriver(segment, processes, DaemonCore(DaemonSettings((0,), patience=0.02)), None)
        self.words.store32(offsets.OWNERS[0], tgid)
        self.words.store64(offsets.LOCKS[0], HELD | tgid)

    def beat_and_look(self):
        self.words.store64(offsets.BEATS[0], time.monotonic_ns() // 1000)
        self.words.store64(offsets.MAILBOX, 0 if self.daemon.core.mailbox.word else 1)  # it ends the wait
        self.daemon.serve_once()
        return self.words.load64(offsets.LOCKS[0])


@pytest.fixture
def stepped(bare):
    with contextlib.closing(Segment.claim(bare.name)) as segment:
        segment.reveal()
        yield lambda tgid: Stepped(segment, ProcessTracker(bare.name), tgid)


def test_anothers_heartbeat_in_its_slot_does_not_hide_a_holders_death(bare, stepped):
    """A plain worker that has left, or was evicted, may well go on beating in its old slot."""
    holder = bare.plain()
    node = stepped(holder.pid)
    assert node.beat_and_look() == HELD | holder.pid
    holder.kill()
    assert node.beat_and_look() == holder.pid


def test_a_beating_worker_outlives_a_stranger_that_had_its_number(stepped):
    """The worker is in a PID namespace that the daemon cannot see into."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        node = stepped(stranger.pid)
        node.beat_and_look()
        time.sleep(0.03)  # it is now older than the patience
    for _ in range(3):
        node.segment.ring(offsets.DOORBELL)  # as any worker does that comes or goes
        assert node.beat_and_look() == HELD | stranger.pid
    eventually(lambda: node.daemon.serve_once() or node.words.load64(offsets.LOCKS[0]) == stranger.pid)


@pytest.mark.parametrize("is_slow", [False, True], ids=["prompt", "slow to read its refusal"])
def test_a_worker_of_ours_waits_for_the_slot_of_one_that_died_unseen(bare, monkeypatch, is_slow):
    node, select = bare.start("--pool-size", "1MiB"), Segment.select
    others, plain = [node.worker() for _ in range(59)], node.plain()
    node.daemon.pause()
    plain.do(*STEPS[:3])
    plain.kill()
    node.daemon.resume()
    eventually(lambda: node.word(offsets.REGISTERED_AT[59]))

    def select_once_the_refusal_is_stale(*arguments):
        if node.word(offsets.TICKETED_REFUSAL):
            eventually(lambda: node.slots.get(59) != plain.pid)
        return select(*arguments)

    if is_slow:
        monkeypatch.setattr(Segment, "select", select_once_the_refusal_is_stale)
    assert node.worker().slot == len(others)
