"""The process that holds the source of a pull. It offers each batch that it is sent."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import fsmkv
from fsmkv.cli import children
from fsmkv.cli.bench.errors import TrialError
from fsmkv.cli.bench.gpu import contents
from fsmkv.cli.bench.workloads import Transfer, Workload
from fsmkv.gpu import cuda

_ANSWER_SECONDS = 120.0


class Source:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.address = ""

    def load(self, workload: Workload, transport: str) -> None:
        self.address = self._ask((workload, transport))

    def offer(self, transfers: list[Transfer]) -> None:
        self._ask(transfers)

    def _ask(self, order: object) -> Any:
        try:
            self._connection.send(order)
            if not self._connection.poll(_ANSWER_SECONDS):
                raise TrialError(f"the source's process took over {_ANSWER_SECONDS:.0f} s to answer")
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise TrialError("the source's process died") from None
        if isinstance(answer, fsmkv.Error):
            raise answer
        return answer


@contextlib.contextmanager
def started(device: int) -> Iterator[Source]:
    ours, theirs = Pipe()
    with theirs:
        command = [*children.python(__name__), str(theirs.fileno()), str(device)]
        process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, process_group=0
        )
    try:
        with ours:
            yield Source(ours)
    finally:
        process.kill()
        process.wait()


def _serve(connection: Connection, device: int) -> None:
    cuda.runtime().setDevice(device)
    held, offers = contextlib.ExitStack(), list[fsmkv.Operation]()
    while True:
        order = connection.recv()
        for offer in offers:
            offer.cancel()
            offer.wait()
        try:
            if isinstance(order, tuple):
                workload, transport = order
                held.close()
                engine = held.enter_context(fsmkv.Engine(transport=transport))
                cache = contents.new_cache(engine, workload.source, "device", device)
                held.callback(cache.close)
                contents.fill(cache)
            else:
                keep = workload.tp > 1  # Only one of the destination's ranks will come.
                offers = [engine.offer(each.key, cache, each.source.tolist(), keep=keep) for each in order]
            connection.send(engine.address)
        except fsmkv.Error as problem:
            connection.send(problem)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
