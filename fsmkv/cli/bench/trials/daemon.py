"""What taking turns under the node's daemon costs, against the heartbeat's times and against `flock`.

The decode process is the worker under test. The prefill process forks the holders that get killed.
"""

import contextlib
import fcntl
import os
import random
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import NamedTuple

import attrs

from fsmkv.cli import children
from fsmkv.cli.bench.contenders import Contender
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.reporting import figures
from fsmkv.entities.daemon import HEARTBEAT_SECONDS, SUSPICION_SECONDS
from fsmkv.node import Worker, offsets
from fsmkv.node.segment import Segment
from fsmkv.node.worker import register_through_mailbox

_PATIENCE_SECONDS = 60.0
_LOCKS_A_BATCH = 10  # few enough that most batches are not preempted


class Sample(NamedTuple):
    registration: list[float]
    plain_registration: list[float]
    lock: list[float]
    flock: list[float]
    recovery: list[float]
    idle_share: list[float]


@attrs.frozen
class DaemonTrial:
    contender: Contender
    repeats: int = 20
    idle_seconds: float = 1.0
    pool_bytes: int = 1 << 20

    def prefill(self, decode: Connection) -> None:
        while True:
            name = decode.recv()
            if not (holder := os.fork()):
                try:
                    with Worker(name=name) as worker, worker.lock():
                        decode.send(os.getpid())
                        time.sleep(_PATIENCE_SECONDS)
                finally:
                    os._exit(1)
            if os.waitstatus_to_exitcode(os.waitpid(holder, 0)[1]) != -signal.SIGKILL:
                raise TrialError("a holder ended before it was killed")

    def decode(self, prefill: Connection) -> Generator[Sample, None, None]:
        name = f"/fsmkv-bench-{secrets.token_hex(8)}"
        with self._daemon(name) as daemon, Worker(name=name) as worker, tempfile.TemporaryFile() as file:
            while True:
                locks = [(_lock(worker), _flock(file.fileno())) for _ in range(10 * self.repeats)]
                yield Sample(
                    registration=self._at_random_times(partial(_register, name)),
                    plain_registration=self._at_random_times(partial(_register_plainly, name)),
                    lock=[ours for ours, _ in locks],
                    flock=[theirs for _, theirs in locks],
                    recovery=self._at_random_times(partial(_recover, worker, name, prefill)),
                    idle_share=[self._idle_share(daemon)],
                )

    def summarise(self, samples: list[Sample]) -> figures.Daemon:
        ours, plain, lock, flock, recovery, idle = (
            median(value for turn in turns for value in turn) for turns in zip(*samples, strict=True)
        )
        return figures.Daemon(
            registration=_against(ours, HEARTBEAT_SECONDS, 2),
            plain_registration=_against(plain, HEARTBEAT_SECONDS, 2),
            lock=_against(lock, flock, 30),
            recovery=_against(recovery, SUSPICION_SECONDS, 2),
            idle=_against(idle, 1.0, 0.02),
        )

    @contextlib.contextmanager
    def _daemon(self, name: str) -> Iterator[int]:
        options = ["--name", name, "--host-memory", "--pool-size", str(self.pool_bytes)]
        command = [*children.python("fsmkv"), "daemon", *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
            try:
                if not (daemon.stdout and daemon.stdout.readline()):
                    raise TrialError("the daemon did not start")
                yield daemon.pid
            finally:
                daemon.terminate()

    def _at_random_times(self, measure: Callable[[], float]) -> list[float]:
        """Each finds the daemon at rest, and at no particular point between two looks."""
        times = []
        for _ in range(self.repeats):
            time.sleep(random.uniform(5, 10) * HEARTBEAT_SECONDS)
            times.append(measure())
        return times

    def _idle_share(self, daemon: int) -> float:
        time.sleep(2 * SUSPICION_SECONDS)
        before, began_at = _processor_seconds(daemon), time.perf_counter()
        time.sleep(self.idle_seconds)
        return (_processor_seconds(daemon) - before) / (time.perf_counter() - began_at)


def _register(name: str) -> float:
    began_at = time.perf_counter()
    with Worker(name=name):
        return time.perf_counter() - began_at


def _register_plainly(name: str) -> float:
    with contextlib.closing(Segment.attach(name)) as segment:
        began_at = time.perf_counter()
        slot = register_through_mailbox(segment, os.getpid(), 0, segment.now() + _PATIENCE_SECONDS)
        seconds = time.perf_counter() - began_at
        segment.words.store32(offsets.OWNERS[slot], 0)
    return seconds


def _lock(worker: Worker) -> float:
    began_at = time.perf_counter()
    for _ in range(_LOCKS_A_BATCH):
        with worker.lock():
            pass
    return (time.perf_counter() - began_at) / _LOCKS_A_BATCH


def _flock(descriptor: int) -> float:
    began_at = time.perf_counter()
    for _ in range(_LOCKS_A_BATCH):
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    return (time.perf_counter() - began_at) / _LOCKS_A_BATCH


def _recover(worker: Worker, name: str, prefill: Connection) -> float:
    prefill.send(name)
    holder = prefill.recv()
    began_at = time.perf_counter()
    os.kill(holder, signal.SIGKILL)
    with worker.lock(timeout=_PATIENCE_SECONDS) as hold:
        if not hold.disturbed:
            raise TrialError("the worker was not told that another had held the lock")
        return time.perf_counter() - began_at


def _processor_seconds(pid: int) -> float:
    """Of all its threads. This is the clock id that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def _against(seconds: float, unit_seconds: float, goal: float) -> figures.Bounded:
    ratio = seconds / unit_seconds
    return figures.Bounded(
        seconds=seconds, unit_seconds=unit_seconds, ratio=ratio, goal=goal, met=ratio < goal
    )
