"""What a measurement asks of one contender: the scripts of its two processes, and the figures that they give.

Here are the steps that trials share, and the trials of speed, layerwise transfer, replay and the daemon.
"""

import contextlib
import fcntl
import itertools
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import msgspec
import numpy as np
from msgspec import Struct

import fsmkv
from fsmkv.cli import children
from fsmkv.cli.bench.contenders import (
    CacheContender,
    Contender,
    EngineSender,
    Receiver,
    Sender,
    allocate,
    keep_busy,
    pool_of,
    require_recording,
    require_success,
    start_mpi,
)
from fsmkv.cli.bench.workloads import KIB, Transfer, TrialError, Workload, check_and_wipe, fill, wipe
from fsmkv.entities.daemon import HEARTBEAT_SECONDS, SUSPICION_SECONDS
from fsmkv.node import Worker, offsets
from fsmkv.node.segment import Segment
from fsmkv.node.worker import register_through_mailbox
from fsmkv.trace import Replay, replay

Sample = TypeVar("Sample")
Spread = tuple[float, float]  # The 10th and 90th percentiles of a figure, taken round by round.

PATIENCE_SECONDS = 60.0
_REPLAYED_BLOCK_BYTES = 4 * KIB
_LOCKS_A_BATCH = 10  # few enough that most batches are not preempted


class Trial(Protocol[Sample]):
    """The scripts of a prefill and a decode process. Each is given a connection to the other."""

    @property
    def contender(self) -> Contender: ...

    @property
    def pool_bytes(self) -> int:
        """The memory that the caches of both sides take together."""

    def prefill(self, decode: Connection) -> None:
        """Answer `decode` until it hangs up."""

    def decode(self, prefill: Connection) -> Generator[Sample, None, None]:
        """Run rounds for as long as asked, yielding what each measured. Both sides idle in between."""

    def summarise(self, samples: list[Sample]) -> Struct:
        """The figures of the timed rounds."""


@attrs.frozen
class TransferTrial:
    """A trial with one pool on each side. Unless it says otherwise, its orders are lists of transfers."""

    contender: CacheContender
    workload: Workload

    @property
    def pool_bytes(self) -> int:
        return 2 * self.workload.pool_bytes

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as source:
            while True:
                source.offer(decode.recv())
                serve(source, decode)


@contextlib.contextmanager
def open_sender(contender: CacheContender, workload: Workload, decode: Connection) -> Iterator[Any]:
    with contextlib.closing(contender.sender(workload)) as made:
        decode.send(made.contact)
        fill(made.pool)
        made.meet(decode.recv())
        yield made


@contextlib.contextmanager
def open_receiver(contender: CacheContender, workload: Workload, prefill: Connection) -> Iterator[Any]:
    if contender.medium == "mpi":
        start_mpi()  # The sender cannot start MPI, and send its contact, until both ranks do.
    with contextlib.closing(contender.receiver(workload, prefill.recv())) as made:
        wipe(made.pool)
        prefill.send(made.contact)
        yield made


@contextlib.contextmanager
def served(prefill: Connection, order: object) -> Iterator[Any]:
    """Give the prefill process an order, and pull inside. Its answer is what it passes to `serve`."""
    prefill.send(order)
    yield prefill.recv()
    prefill.send("pulled")
    prefill.recv()


def serve(source: Sender, decode: Connection, answer: object = None) -> None:
    """Say that the offers are made, and stay until they have been pulled."""
    decode.send(answer)
    source.serve(decode)
    decode.recv()
    decode.send("idle")


def time_pull(destination: Receiver, transfer: Transfer) -> float:
    """Time one transfer, then check its bytes."""
    started = time.perf_counter()
    destination.pull(transfer)
    seconds = time.perf_counter() - started
    check_and_wipe(destination.pool, transfer)
    return seconds


def median_and_spread(by_round: Iterable[float]) -> tuple[float, Spread]:
    """A ratio is taken in each round, so that a change in the machine's speed falls on both of its terms."""
    low, middle, high = np.percentile(list(by_round), [10, 50, 90]).tolist()
    return middle, (low, high)


class Speed(Struct, frozen=True, kw_only=True):
    """One contender's times on one workload."""

    workload: str
    contender: str
    medium: str
    pieces: int
    bytes: int
    transfers: int
    bytes_per_second: float
    median_seconds: float
    min_seconds: float
    p99_seconds: float
    max_seconds: float
    round_seconds: list[float]  # Each round's median.


@attrs.frozen
class SpeedTrial(TransferTrial):
    """How long a pull takes, from the call to its outcome. A round yields the seconds of each transfer."""

    def decode(self, prefill: Connection) -> Generator[list[float], None, None]:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            for transfers in self.workload.rounds():
                with served(prefill, transfers):
                    seconds = [time_pull(receiver, transfer) for transfer in transfers]
                yield seconds

    def summarise(self, samples: list[list[float]]) -> Speed:
        return summarise_speed(self.contender, self.workload, samples)


def summarise_speed(contender: Contender, workload: Workload, samples: list[list[float]]) -> Speed:
    fastest, median, p99, slowest = np.percentile(np.concatenate(samples), [0, 50, 99, 100]).tolist()
    return Speed(
        workload=workload.name,
        contender=contender.name,
        medium=contender.medium,
        pieces=workload.pieces,
        bytes=workload.nbytes,
        transfers=sum(map(len, samples)),
        bytes_per_second=workload.nbytes / median,
        median_seconds=median,
        min_seconds=fastest,
        p99_seconds=p99,
        max_seconds=slowest,
        round_seconds=[float(np.median(each)) for each in samples],
    )


class Layerwise(Struct, frozen=True, kw_only=True):
    """What is left of a transfer after the last layer is computed. The times are medians."""

    contender: str
    layers: int
    bytes: int
    compute_seconds: float
    serial_seconds: float
    left_seconds: float
    share: float


# The bytes of workload A, with K and V as one layer. A round moves them whole, then by layers.
_BY_LAYERS = Workload(name="layerwise", layers=32, blocks=128, piece_bytes=64 * KIB, transfers_per_round=2)


class _LayerwiseSample(NamedTuple):
    serial: float
    compute: float
    left: float


@attrs.frozen
class LayerwiseTrial(TransferTrial):
    """How much of a transfer hides behind prefill, when each layer is sent as soon as it is computed.

    Compute is set to the pace of the link, the fastest that a transfer can be expected to keep up with.
    """

    workload: Workload = _BY_LAYERS

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as sender:
            while True:
                whole, by_layers = decode.recv()
                sender.offer([whole])
                decode.send("offered")
                sender.serve(decode)
                self._compute_and_offer(sender, by_layers, decode, decode.recv())

    def _compute_and_offer(
        self, sender: EngineSender, transfer: Transfer, decode: Connection, layer_seconds: float
    ) -> None:
        # A word of each block stays blank until its layer is computed, so reading too early is caught.
        first_words = [layer[transfer.source, 0] for layer in sender.pool]
        for layer in sender.pool:
            layer[transfer.source, 0] = 0
        offer = sender.engine.offer(transfer.key, sender.cache, transfer.source.tolist(), ready=False)
        decode.send("offered")
        decode.recv()

        started = computed = time.monotonic()
        for count, (layer, words) in enumerate(zip(sender.pool, first_words, strict=True), start=1):
            # Like a GPU, it leaves the processor free, and goes on while the layer before is declared.
            time.sleep(max(0, computed + layer_seconds - time.monotonic()))
            layer[transfer.source, 0] = words
            computed = time.monotonic()
            offer.ready(layers=count if count < self.workload.layers else None)
        require_success([offer.wait()])
        decode.send((started, computed))

    def decode(self, prefill: Connection) -> Generator[_LayerwiseSample, None, None]:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            for whole, by_layers in self.workload.rounds():
                prefill.send((whole, by_layers))
                prefill.recv()
                serial = time_pull(receiver, whole)

                prefill.send(serial / self.workload.layers)
                prefill.recv()
                pull = receiver.start(by_layers)
                prefill.send("pulling")
                require_success([pull.wait()])
                arrived = time.monotonic()  # One clock for every process of a host.
                started, computed = prefill.recv()
                check_and_wipe(receiver.pool, by_layers)
                yield _LayerwiseSample(serial=serial, compute=computed - started, left=arrived - computed)

    def summarise(self, samples: list[_LayerwiseSample]) -> Layerwise:
        typical = _LayerwiseSample(*map(median, zip(*samples, strict=True)))
        return Layerwise(
            contender=self.contender.name,
            layers=self.workload.layers,
            bytes=self.workload.nbytes,
            compute_seconds=typical.compute,
            serial_seconds=typical.serial,
            left_seconds=typical.left,
            share=typical.left / typical.serial,
        )


class Replaying(Struct, frozen=True, kw_only=True):
    """How long traces take to replay, against the time in which they were recorded. The times are medians."""

    contender: str
    transfers: int
    in_flight: int
    events: int
    trace_bytes: int
    recording_seconds: float
    replay_seconds: float  # Of the slower trace.
    joined_seconds: float  # Of both, one core doing the work of two.
    idle_memory_bytes: int  # Resident in the replaying process before it began.
    peak_memory_bytes: int
    ratio: float


class _Replayed(Struct, frozen=True):
    seconds: float
    alone_seconds: float  # For the slowest trace by itself.
    events: int
    paired: int
    idle_memory_bytes: int
    peak_memory_bytes: int


class _ReplaySample(NamedTuple):
    recording_seconds: float
    trace_bytes: int
    replayed: _Replayed


@attrs.frozen
class ReplayTrial:
    """Whether a trace of small transfers at full load replays faster than it was recorded.

    Each round has engines and traces of its own. A transfer is one block.
    """

    contender: CacheContender
    transfers: int = 20_000
    in_flight: int = 256

    @property
    def pool_bytes(self) -> int:
        return 2 * self.transfers * _REPLAYED_BLOCK_BYTES

    def prefill(self, decode: Connection) -> None:
        while True:
            self._serve(decode, *decode.recv())
            decode.send("closed")

    def decode(self, prefill: Connection) -> Generator[_ReplaySample, None, None]:
        yield self._run_round(prefill, min(self.in_flight, self.transfers))  # enough to warm up
        while True:
            yield self._run_round(prefill, self.transfers)

    def summarise(self, samples: list[_ReplaySample]) -> Replaying:
        return Replaying(
            contender=self.contender.name,
            transfers=self.transfers,
            in_flight=self.in_flight,
            events=max(each.replayed.events for each in samples),
            trace_bytes=max(each.trace_bytes for each in samples),
            recording_seconds=median(each.recording_seconds for each in samples),
            replay_seconds=median(each.replayed.alone_seconds for each in samples),
            joined_seconds=median(each.replayed.seconds for each in samples),
            idle_memory_bytes=max(each.replayed.idle_memory_bytes for each in samples),
            peak_memory_bytes=max(each.replayed.peak_memory_bytes for each in samples),
            ratio=median(each.replayed.alone_seconds / each.recording_seconds for each in samples),
        )

    def _serve(self, decode: Connection, folder: Path, count: int) -> None:
        with fsmkv.Engine(transport=self.contender.medium, record=folder / "prefill.jsonl") as source:
            cache = allocate(source, self._shape)
            fill(pool_of(cache))
            decode.send(source.address)
            decode.recv()
            self._keep_busy(source, count, lambda block: source.offer(f"r-{block}", cache, [block]))
            decode.recv()

    def _run_round(self, prefill: Connection, count: int) -> _ReplaySample:
        with tempfile.TemporaryDirectory(prefix="fsmkv-bench-") as name:
            folder = Path(name)
            prefill.send((folder, count))
            seconds = self._pull_all(prefill, folder, count)
            prefill.send("pulled")
            prefill.recv()
            size = sum(path.stat().st_size for path in folder.iterdir())
            return _ReplaySample(seconds, size, _replay_apart(folder, count))

    def _pull_all(self, prefill: Connection, folder: Path, count: int) -> float:
        with fsmkv.Engine(transport=self.contender.medium, record=folder / "decode.jsonl") as puller:
            cache = allocate(puller, self._shape)
            wipe(pool_of(cache))
            source = prefill.recv()
            require_success([puller.link([source]).wait()])
            puller.poll()
            prefill.send("linked")
            started = time.perf_counter()
            self._keep_busy(puller, count, lambda block: puller.pull(source, f"r-{block}", cache, [block]))
            seconds = time.perf_counter() - started
            check_and_wipe(pool_of(cache), Transfer("r", np.arange(count), np.arange(count)))
            return seconds

    def _keep_busy(self, side: fsmkv.Engine, count: int, start: Callable[[int], object]) -> None:
        keep_busy(side, count, self.in_flight, start)
        require_recording(side)

    @property
    def _shape(self) -> Workload:
        size = self.transfers * _REPLAYED_BLOCK_BYTES
        return Workload(name="replay", layers=1, blocks=1, piece_bytes=_REPLAYED_BLOCK_BYTES, pool_bytes=size)


def _replay_apart(folder: Path, count: int) -> _Replayed:
    """In a new process, whose peak memory is the replay's alone."""
    done = subprocess.run([*children.python(__name__), folder], capture_output=True, text=True)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise TrialError(f"the replay failed: {last_words}")
    replayed = msgspec.json.decode(done.stdout, type=_Replayed)
    if replayed.paired != count:
        raise TrialError(f"the replay found both sides of {replayed.paired} transfers, not {count}")
    return replayed


def _print_replay(folder: str) -> None:
    idle = _peak_memory()
    seconds, result = _time_replay(Path(folder))
    alone = max(_time_replay(trace)[0] for trace in Path(folder).glob("*.jsonl"))
    events = sum(process.events for process in result.processes)
    replayed = _Replayed(seconds, alone, events, result.paired, idle, _peak_memory())
    sys.stdout.buffer.write(msgspec.json.encode(replayed))


def _time_replay(path: Path) -> tuple[float, Replay]:
    started = time.perf_counter()
    result = replay(path)
    if not result.ok:
        sys.exit(str(result.divergence or result.breaches[0]))
    return time.perf_counter() - started, result


def _peak_memory() -> int:
    # `getrusage` would count the process from which this one was forked.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


class Multiple(Struct, frozen=True, kw_only=True):
    """A median time, as a multiple of another."""

    seconds: float
    unit_seconds: float
    ratio: float


class Daemon(Struct, frozen=True, kw_only=True):
    """What sharing a device under the node's daemon costs."""

    registration: Multiple  # In heartbeat periods.
    plain_registration: Multiple  # The same, through the mailbox and without waking the daemon.
    lock: Multiple  # Taken and released, against flock.
    recovery: Multiple  # From killing a holder to having its lock, in heartbeat timeouts.
    idle: Multiple  # The daemon's processor time in a second.


class _DaemonSample(NamedTuple):
    registration: list[float]
    plain_registration: list[float]
    lock: list[float]
    flock: list[float]
    recovery: list[float]
    idle_share: list[float]


@attrs.frozen
class DaemonTrial:
    """Registering, locking and recovering a lock, against the heartbeat's times and against `flock`.

    The decode process is the worker under test. The prefill process forks the holders that get killed.
    """

    contender: CacheContender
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
                        time.sleep(PATIENCE_SECONDS)
                finally:
                    os._exit(1)
            if os.waitstatus_to_exitcode(os.waitpid(holder, 0)[1]) != -signal.SIGKILL:
                raise TrialError("a holder ended before it was killed")

    def decode(self, prefill: Connection) -> Generator[_DaemonSample, None, None]:
        name = f"/fsmkv-bench-{secrets.token_hex(8)}"
        with self._daemon(name) as daemon, Worker(name=name) as worker, tempfile.TemporaryFile() as file:
            while True:
                locks = [(_lock(worker), _flock(file.fileno())) for _ in range(10 * self.repeats)]
                yield _DaemonSample(
                    registration=self._at_random_times(partial(_register, name)),
                    plain_registration=self._at_random_times(partial(_register_plainly, name)),
                    lock=[ours for ours, _ in locks],
                    flock=[theirs for _, theirs in locks],
                    recovery=self._at_random_times(partial(_recover, worker, name, prefill)),
                    idle_share=[self._idle_share(daemon)],
                )

    def summarise(self, samples: list[_DaemonSample]) -> Daemon:
        ours, plain, lock, flock, recovery, idle = (
            median(itertools.chain(*rounds)) for rounds in zip(*samples, strict=True)
        )
        return Daemon(
            registration=_multiple(ours, HEARTBEAT_SECONDS),
            plain_registration=_multiple(plain, HEARTBEAT_SECONDS),
            lock=_multiple(lock, flock),
            recovery=_multiple(recovery, SUSPICION_SECONDS),
            idle=_multiple(idle, 1.0),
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
        slot = register_through_mailbox(segment, os.getpid(), 0, segment.now() + PATIENCE_SECONDS)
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
    with worker.lock(timeout=PATIENCE_SECONDS) as hold:
        if not hold.disturbed:
            raise TrialError("the worker was not told that another had held the lock")
        return time.perf_counter() - began_at


def _processor_seconds(pid: int) -> float:
    """Of all its threads. This is the clock id that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def _multiple(seconds: float, unit_seconds: float) -> Multiple:
    return Multiple(seconds=seconds, unit_seconds=unit_seconds, ratio=seconds / unit_seconds)


if __name__ == "__main__":
    _print_replay(sys.argv[1])
