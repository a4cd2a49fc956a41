"""The main measurement: how long a pull takes, from the call to its outcome."""

import contextlib
import time
from collections.abc import Generator
from multiprocessing.connection import Connection

import attrs
import numpy as np

from fsmkv.cli.bench import figures, pools
from fsmkv.cli.bench.contenders import Contender
from fsmkv.cli.bench.drivers import mpi
from fsmkv.cli.bench.drivers.base import Receiver
from fsmkv.cli.bench.workloads import Transfer, Workload


@attrs.frozen
class SpeedTrial:
    """A turn yields the seconds that each of its transfers took."""

    contender: Contender
    workload: Workload

    @property
    def pool_bytes(self) -> int:
        return 2 * self.workload.pool_bytes

    def prefill(self, decode: Connection) -> None:
        with contextlib.closing(self.contender.sender(self.workload)) as sender:
            decode.send(sender.contact)
            pools.fill(sender.pool)
            sender.meet(decode.recv())
            while True:
                sender.offer(decode.recv())
                decode.send("offered")
                sender.serve(decode)
                decode.recv()
                decode.send("idle")

    def decode(self, prefill: Connection) -> Generator[list[float], None, None]:
        if self.contender.medium == "mpi":
            mpi.start()  # The sender cannot start MPI, and send its contact, until both ranks do.
        with contextlib.closing(self.contender.receiver(self.workload, prefill.recv())) as receiver:
            pools.wipe(receiver.pool)
            prefill.send(receiver.contact)
            for transfers in self.workload.turns():
                prefill.send(transfers)
                prefill.recv()
                seconds = [time_pull(receiver, transfer) for transfer in transfers]
                prefill.send("pulled")
                prefill.recv()
                yield seconds

    def summarise(self, samples: list[list[float]]) -> figures.Speed:
        fastest, median, p99, slowest = np.percentile(np.concatenate(samples), [0, 50, 99, 100]).tolist()
        return figures.Speed(
            workload=self.workload.name,
            contender=self.contender.name,
            medium=self.contender.medium,
            pieces=self.workload.pieces,
            bytes=self.workload.nbytes,
            transfers=sum(map(len, samples)),
            gb_per_second=self.workload.nbytes / median / 1e9,
            median_seconds=median,
            min_seconds=fastest,
            p99_seconds=p99,
            max_seconds=slowest,
        )


def time_pull(receiver: Receiver, transfer: Transfer) -> float:
    """Time one transfer, then check its bytes."""
    started = time.perf_counter()
    receiver.pull(transfer)
    seconds = time.perf_counter() - started
    pools.check_and_wipe(receiver.pool, transfer)
    return seconds
