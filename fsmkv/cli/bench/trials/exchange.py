"""The steps that trials share: setting up both ends of a contender, and a batch of transfers."""

import contextlib
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import attrs

from fsmkv.cli.bench import pools
from fsmkv.cli.bench.contenders import Contender
from fsmkv.cli.bench.drivers import mpi
from fsmkv.cli.bench.drivers.base import Receiver, Sender
from fsmkv.cli.bench.workloads import Transfer, Workload


@attrs.frozen
class TransferTrial:
    """A trial with one pool on each side. Unless it says otherwise, its orders are lists of transfers."""

    contender: Contender
    workload: Workload

    @property
    def pool_bytes(self) -> int:
        return 2 * self.workload.pool_bytes

    def prefill(self, decode: Connection) -> None:
        with sender(self.contender, self.workload, decode) as source:
            while True:
                source.offer(decode.recv())
                serve(source, decode)


@contextlib.contextmanager
def sender(contender: Contender, workload: Workload, decode: Connection) -> Iterator[Any]:
    with contextlib.closing(contender.sender(workload)) as made:
        decode.send(made.contact)
        pools.fill(made.pool)
        made.meet(decode.recv())
        yield made


@contextlib.contextmanager
def receiver(contender: Contender, workload: Workload, prefill: Connection) -> Iterator[Any]:
    if contender.medium == "mpi":
        mpi.start()  # The sender cannot start MPI, and send its contact, until both ranks do.
    with contextlib.closing(contender.receiver(workload, prefill.recv())) as made:
        pools.wipe(made.pool)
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
    pools.check_and_wipe(destination.pool, transfer)
    return seconds
