"""The trials of what a scheduler feels, beyond the speed of one transfer. Each takes a few named times."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import ClassVar, TypeVar

import attrs
import numpy as np
from msgspec import Struct

import fsmkv
from fsmkv import native
from fsmkv.cli.bench.contenders import (
    EngineReceiver,
    allocate,
    cancel_all,
    keep_busy,
    pool_of,
    require_success,
)
from fsmkv.cli.bench.trials import TransferTrial, open_receiver, open_sender, serve, served, time_pull
from fsmkv.cli.bench.workloads import (
    MIB,
    A,
    B,
    C,
    Transfer,
    Workload,
    check_and_wipe,
    fill,
)

Times = dict[str, list[float]]  # The seconds that one round measured, by name.
Rounds = Generator[Times, None, None]
_Result = TypeVar("_Result")

_IN_FLIGHT = 64
_STREAM_SECONDS = 2.0  # Ends a round early if every small transfer has to wait for a large one.
_SETTLING_SECONDS = 0.05


class Timing(Struct, frozen=True, kw_only=True):
    """One percentile of a time that was taken `count` times."""

    count: int
    percentile: int
    seconds: float
    round_seconds: list[float]


class Timings(Struct, frozen=True, kw_only=True):
    """The times that one contender gave on one workload, by name."""

    workload: str
    contender: str
    medium: str
    times: dict[str, Timing]


@attrs.frozen
class SchedulerTrial(TransferTrial):
    """A time is summed up by its median, unless `percentiles` says otherwise."""

    name: ClassVar[str]
    percentiles: ClassVar[Mapping[str, int]] = {}

    def summarise(self, samples: list[Times]) -> Timings:
        return Timings(
            workload=self.name,
            contender=self.contender.name,
            medium=self.contender.medium,
            times={what: self._typical(what, [each[what] for each in samples]) for what in samples[0]},
        )

    def _typical(self, what: str, rounds: list[list[float]]) -> Timing:
        percentile = self.percentiles.get(what, 50)
        return Timing(
            count=sum(map(len, rounds)),
            percentile=percentile,
            seconds=float(np.percentile(np.concatenate(rounds), percentile)),
            round_seconds=[float(np.percentile(each, percentile)) for each in rounds],
        )


CALLS = attrs.evolve(A, transfers_per_round=3)


@attrs.frozen
class CallsTrial(SchedulerTrial):
    """How long starting a transfer keeps its caller. Each call follows a whole transfer, so it runs cold.

    `offer` and `pull` are given block ids in a list, as a scheduler has them.
    """

    name = "calls"
    workload: Workload = CALLS

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as sender:
            while True:
                transfer = decode.recv()
                offer, seconds = timed(
                    sender.engine.offer, transfer.key, sender.cache, transfer.source.tolist()
                )
                serve(sender, decode, seconds)
                require_success([offer.wait()])

    def decode(self, prefill: Connection) -> Rounds:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            for transfers in self.workload.rounds():
                times: Times = {"offer": [], "pull": []}
                for transfer in transfers:
                    arguments = receiver.source, transfer.key, receiver.cache, transfer.destination.tolist()
                    with served(prefill, transfer) as offer_seconds:
                        pull, pull_seconds = timed(receiver.engine.pull, *arguments)
                        require_success([pull.wait()])
                    check_and_wipe(receiver.pool, transfer)
                    times["offer"].append(offer_seconds)
                    times["pull"].append(pull_seconds)
                yield times


def timed(call: Callable[..., _Result], *arguments: object) -> tuple[_Result, float]:
    started = time.perf_counter()
    result = call(*arguments)
    return result, time.perf_counter() - started


# Each block goes as a transfer of its own, which is C's. All are checked at the end of the round.
_FLIGHT = attrs.evolve(C, name="flight", blocks=1000)


@attrs.frozen
class FlightTrial(SchedulerTrial):
    """The rate of small transfers: fsmkv with many in flight, and another library with one at a time."""

    name = "flight"
    workload: Workload = _FLIGHT

    def decode(self, prefill: Connection) -> Rounds:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            for whole in self.workload.transfers():
                transfers = [whole.part(block, block + 1) for block in range(self.workload.blocks)]
                with served(prefill, transfers):
                    started = time.perf_counter()
                    if isinstance(receiver, EngineReceiver):
                        _pull_side_by_side(receiver, transfers)
                    else:
                        for transfer in transfers:
                            receiver.pull(transfer)
                    seconds = time.perf_counter() - started
                check_and_wipe(receiver.pool, whole)
                yield {"transfer": [seconds / len(transfers)]}


def _pull_side_by_side(receiver: EngineReceiver, transfers: list[Transfer]) -> None:
    keep_busy(receiver.engine, len(transfers), _IN_FLIGHT, lambda index: receiver.start(transfers[index]))


@attrs.frozen
class GilTrial(SchedulerTrial):
    """What a thread of busy Python in each process adds to a transfer, over busy C that needs no GIL."""

    name = "gil"
    workload: Workload = A

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as sender:
            while True:
                language, transfer = decode.recv()
                sender.offer([transfer])
                with _busy(language):
                    serve(sender, decode)

    def decode(self, prefill: Connection) -> Rounds:
        transfers = self.workload.transfers()
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            while True:
                times: Times = {"Python": [], "C": [], "switch interval": [sys.getswitchinterval()]}
                for language in ["Python", "C"] * self.workload.transfers_per_round:
                    transfer = next(transfers)
                    with served(prefill, (language, transfer)), _busy(language):
                        times[language].append(timed(receiver.pull, transfer)[1])
                    check_and_wipe(receiver.pool, transfer)
                yield times


_SERVER = attrs.evolve(C, name="server", transfers_per_round=15)
_COOLING_BYTES = 64 * MIB  # They pass through the processor's caches, as in a step of a model.


@attrs.frozen
class ServerTrial(SchedulerTrial):
    """C inside a server: beside busy Python on one side or both, and with cold processor caches."""

    name = "server"
    workload: Workload = _SERVER

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as sender:
            while True:
                situation, transfers = decode.recv()
                sender.offer(transfers)
                with _busy("Python" if situation in ("busy source", "both busy") else None):
                    serve(sender, decode)

    def decode(self, prefill: Connection) -> Rounds:
        rounds, scratch = self.workload.rounds(), np.zeros(_COOLING_BYTES, np.uint8)
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            while True:
                times: Times = {"busy source": [], "both busy": [], "idle": [], "cold": []}
                for (situation, seconds), transfers in zip(times.items(), rounds, strict=False):
                    with served(prefill, (situation, transfers)):
                        for transfer in transfers:
                            if situation == "cold":
                                scratch += 1
                            with _busy("Python" if situation == "both busy" else None):
                                seconds.append(timed(receiver.pull, transfer)[1])
                            check_and_wipe(receiver.pool, transfer)
                yield times


@contextlib.contextmanager
def _busy(language: str | None) -> Iterator[None]:
    """With a thread that spins in that language, if any."""
    if language is None:
        yield
        return
    stop = bytearray(1)
    spin_until = _spin_until if language == "Python" else native.spin_until
    thread = threading.Thread(target=spin_until, args=[stop])
    thread.start()
    try:
        yield
    finally:
        stop[0] = True
        thread.join()


def _spin_until(stop: bytearray) -> None:
    while not stop[0]:
        pass


_TAIL = attrs.evolve(C, transfers_per_round=400)
_STREAM = attrs.evolve(A, transfers_per_round=2)


@attrs.frozen
class TailTrial(SchedulerTrial):
    """What a stream of large transfers does to small ones on the same link.

    The stream is two kept offers, each pulled again when it has arrived, so the link is never empty.
    """

    name = "tail"
    percentiles: ClassVar[dict[str, int]] = {"streaming": 99}
    workload: Workload = _TAIL
    stream: Workload = _STREAM

    @property
    def pool_bytes(self) -> int:
        return 2 * (self.workload.pool_bytes + self.stream.pool_bytes)

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as sender:
            cache = allocate(sender.engine, self.stream)
            fill(pool_of(cache))
            while True:
                small, large = decode.recv()
                sender.offer(small)
                kept = [
                    sender.engine.offer(each.key, cache, each.source.tolist(), keep=True) for each in large
                ]
                serve(sender, decode)
                cancel_all(kept)

    def decode(self, prefill: Connection) -> Rounds:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            cache = allocate(receiver.engine, self.stream)

            for small, large in zip(self.workload.rounds(), self.stream.rounds(), strict=True):
                with served(prefill, (small, large)):
                    streaming = list(_time_beside(large, cache, receiver, small[: len(small) // 2]))
                    for transfer in large:
                        check_and_wipe(pool_of(cache), transfer)
                    quiet = [time_pull(receiver, transfer) for transfer in small[len(streaming) :]]
                yield {"streaming": streaming, "quiet": quiet}


def _time_beside(
    large: list[Transfer], cache: fsmkv.Cache, receiver: EngineReceiver, small: list[Transfer]
) -> Iterator[float]:
    def start(transfer: Transfer) -> fsmkv.Operation:
        return receiver.engine.pull(receiver.source, transfer.key, cache, transfer.destination.tolist())

    pulls = {transfer: start(transfer) for transfer in large}
    deadline = time.monotonic() + _STREAM_SECONDS
    for transfer in small:
        yield time_pull(receiver, transfer)
        if time.monotonic() > deadline:
            break
        for again, pull in pulls.items():
            if pull.outcome is not None:
                require_success([pull.wait()])
                pulls[again] = start(again)
    require_success(pull.wait() for pull in pulls.values())


_IDLE = attrs.evolve(B, pool_bytes=128 * MIB, transfers_per_round=2)


@attrs.frozen
class IdleTrial(SchedulerTrial):
    """The processor time of two linked engines that have an offer open and nothing to do.

    The wait falls between two transfers, so it shows a thread that goes on spinning after one.
    """

    name = "idle"
    workload: Workload = _IDLE
    seconds: float = 0.5

    def prefill(self, decode: Connection) -> None:
        with open_sender(self.contender, self.workload, decode) as sender:
            while True:
                sender.offer(decode.recv())
                decode.send("offered")
                decode.recv()
                serve(sender, decode, self._processor_seconds())

    def decode(self, prefill: Connection) -> Rounds:
        with open_receiver(self.contender, self.workload, prefill) as receiver:
            for before, after in self.workload.rounds():
                with served(prefill, [before, after]):
                    time_pull(receiver, before)
                    prefill.send("rest")
                    both = self._processor_seconds() + prefill.recv()
                    time_pull(receiver, after)
                yield {"processor": [both], "1% of the wait": [self.seconds / 100]}

    def _processor_seconds(self) -> float:
        """Of the engine's threads, while this one sleeps."""
        time.sleep(_SETTLING_SECONDS)
        started = time.process_time() - time.thread_time()
        time.sleep(self.seconds)
        return max(0.0, time.process_time() - time.thread_time() - started)


_NO_POOL = attrs.evolve(C, pool_bytes=0)
_TIMED_IMPORT = "from time import perf_counter as now; began = now(); import fsmkv; print(now() - began)"


@attrs.frozen
class ImportTrial(SchedulerTrial):
    """How long `import fsmkv` takes in a new interpreter."""

    name = "import"
    workload: Workload = _NO_POOL

    def prefill(self, decode: Connection) -> None:
        decode.recv()

    def decode(self, prefill: Connection) -> Rounds:
        while True:
            yield {"import": [float(subprocess.check_output([sys.executable, "-P", "-c", _TIMED_IMPORT]))]}
