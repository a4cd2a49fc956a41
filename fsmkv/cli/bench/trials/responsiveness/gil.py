"""What a thread of busy Python in each process adds to a transfer, over equally busy C that needs no GIL."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import attrs

from fsmkv import native
from fsmkv.cli.bench import pools, workloads
from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Times, Turns
from fsmkv.cli.bench.workloads import Workload


@attrs.frozen
class GilTrial(ResponsivenessTrial):
    name = "gil"
    workload: Workload = workloads.A

    def prefill(self, decode: Connection) -> None:
        with exchange.sender(self.contender, self.workload, decode) as sender:
            while True:
                language, transfer = decode.recv()
                sender.offer([transfer])
                with _busy(language):
                    exchange.serve(sender, decode)

    def decode(self, prefill: Connection) -> Turns:
        transfers = self.workload.transfers()
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            while True:
                times: Times = {"Python": [], "C": [], "switch interval": [sys.getswitchinterval()]}
                for language in ["Python", "C"] * self.workload.transfers_per_turn:
                    transfer = next(transfers)
                    with exchange.served(prefill, (language, transfer)), _busy(language):
                        started = time.perf_counter()
                        receiver.pull(transfer)
                        times[language].append(time.perf_counter() - started)
                    pools.check_and_wipe(receiver.pool, transfer)
                yield times


@contextlib.contextmanager
def _busy(language: str) -> Iterator[None]:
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
