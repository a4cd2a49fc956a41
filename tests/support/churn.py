"""Sixty real workers come and go, under random kills and pauses. `make churn` runs the long version.

The pool's first words are evidence: who is inside, who last saw an intrusion, and how many turns were taken.
"""

import argparse
import collections
import contextlib
import ctypes
import mmap
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from fsmkv.native import Words
from fsmkv.node import DaemonLostError, LockTimeoutError, Worker
from support import daemons
from support.contents import eventually

WORKERS = 60
PLAIN_SHARE = 0.2
INSIDE, WITNESS, TURNS = 0, 8, 16
_FAULTS_BETWEEN_CHECKS = 20
_PR_SET_PDEATHSIG = 1
_BEHIND_THE_SUPERVISOR = 19  # or, on a small machine, sixty heartbeats leave no time for anything else
_SPOILT_REQUEST = 3  # how a plain worker exits when it loses its answer, which is its lot


def take_turns(name, turns):
    me = os.getpid()
    with Worker(name=name, timeout=60) as worker:
        pool = Words(worker.pool().memory)
        for turn in range(turns):
            timeout = None if turn % 3 else 0.01
            with contextlib.suppress(LockTimeoutError, DaemonLostError), worker.lock(timeout=timeout) as hold:
                if not hold.disturbed and pool.load64(INSIDE) != me:
                    pool.store64(WITNESS, me)
                pool.store64(INSIDE, me)
                time.sleep(0.0003)
                if pool.load64(INSIDE) != me:
                    pool.store64(WITNESS, me)
                pool.store64(TURNS, pool.load64(TURNS) + 1)
            time.sleep(0.05)


class Crowd:
    def __init__(self, name, program, rng):
        self.pids = set()
        self.counts = collections.Counter()
        self._name, self._program, self._rng = name, str(program), rng
        self._paused = {}  # until when

    def tend(self):
        """A worker is replaced only once it has been reaped, so a full table means a lost slot."""
        for pid in list(self.pids):
            if self._paused.get(pid, float("inf")) <= time.monotonic():
                del self._paused[pid]
                os.kill(pid, signal.SIGCONT)
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                self.pids.remove(pid)
                self._paused.pop(pid, None)
                code = os.waitstatus_to_exitcode(status)
                assert code in (0, -signal.SIGKILL, _SPOILT_REQUEST), f"worker {pid} exited with {code}"
        while len(self.pids) < WORKERS:
            self.pids.add(self._start(self._rng.randint(5, 50), self._rng.random() < PLAIN_SHARE))
            self.counts["processes"] += 1

    def strike(self, holder):
        is_holder = holder in self.pids and self._rng.random() < 0.5
        pid = holder if is_holder else self._rng.choice(sorted(self.pids))
        kind = self._rng.choice(["kills", "pauses"])
        os.kill(pid, signal.SIGKILL if kind == "kills" else signal.SIGSTOP)
        if kind == "pauses":
            self._paused[pid] = time.monotonic() + self._rng.choice([0.005, 0.03, 0.06])
        self.counts[kind] += 1
        self.counts[f"{kind} of holders"] += pid == holder

    def disperse(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        self.pids.clear()

    def _start(self, turns, is_plain):
        if is_plain:
            return os.posix_spawn(
                self._program, [self._program, str(turns)], {"VLLM_VNPU_SHM_NAME": self._name}
            )
        if pid := os.fork():
            return pid
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            os.nice(_BEHIND_THE_SUPERVISOR)
            while True:
                with contextlib.suppress(DaemonLostError):
                    take_turns(self._name, turns)
                time.sleep(0.1)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def churn(node, program, kills, seed):
    rng = random.Random(seed)
    crowd = Crowd(node.name, program, rng)
    with open(f"{node.path}.pool", "r+b") as file:
        pool = Words(mmap.mmap(file.fileno(), 0))
    try:
        while crowd.counts["kills"] < kills:
            for _ in range(_FAULTS_BETWEEN_CHECKS):
                crowd.tend()
                time.sleep(rng.uniform(0, 0.02))
                crowd.strike(lock - daemons.HELD if (lock := node.lock) & daemons.HELD else None)
            if rng.random() < 0.2:
                node.daemon.kill()
                node.start("--pool-size", "8KiB")
                crowd.counts["kills of the daemon"] += 1
            print(f"{crowd.counts['kills']:,} kills", end="\r", file=sys.stderr)
            goal = pool.load64(TURNS) + 10
            eventually(lambda goal=goal: crowd.tend() or pool.load64(TURNS) >= goal)
            assert not pool.load64(WITNESS), (
                f"worker {pool.load64(WITNESS)} was not alone, or was misinformed"
            )
    finally:
        crowd.disperse()
    eventually(lambda: not node.slots and not node.mailbox and node.lock < daemons.HELD)
    assert [node.worker().slot for _ in range(WORKERS)] == list(range(WORKERS))
    return crowd.counts + collections.Counter(turns=pool.load64(TURNS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(daemons.start_nursery()) as nursery:
        program = daemons.compile_plain_worker(Path(folder))
        with contextlib.closing(daemons.DaemonHost(nursery, program)) as node:
            counts = churn(node.start("--pool-size", "8KiB"), program, options.kills, options.seed)
    print(
        "Never two holders, no lost slot, no wedge:", ", ".join(f"{n:,} {what}" for what, n in counts.items())
    )


if __name__ == "__main__":
    main()
