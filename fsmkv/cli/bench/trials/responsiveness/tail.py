"""What a stream of large transfers does to small ones on the same link."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import ClassVar

import attrs

import fsmkv
from fsmkv.cli.bench import pools, workloads
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Turns
from fsmkv.cli.bench.workloads import Transfer, Workload

_STREAM_SECONDS = 2.0  # Ends a turn early if every small transfer has to wait for a large one.
WORKLOAD = attrs.evolve(workloads.C, transfers_per_turn=400)
STREAM = attrs.evolve(workloads.A, transfers_per_turn=2)


@attrs.frozen
class TailTrial(ResponsivenessTrial):
    """The stream is two kept offers, each pulled again when it has arrived, so the link is never empty."""

    name = "tail"
    percentiles: ClassVar[dict[str, int]] = {"streaming": 99}
    workload: Workload = WORKLOAD
    stream: Workload = STREAM

    @property
    def pool_bytes(self) -> int:
        return 2 * (self.workload.pool_bytes + self.stream.pool_bytes)

    def prefill(self, decode: Connection) -> None:
        with exchange.sender(self.contender, self.workload, decode) as sender:
            cache = engine.allocate(sender.engine, self.stream)
            pools.fill(engine.pool_of(cache))
            while True:
                small, large = decode.recv()
                sender.offer(small)
                kept = [
                    sender.engine.offer(each.key, cache, each.source.tolist(), keep=True) for each in large
                ]
                exchange.serve(sender, decode)
                engine.withdraw(kept)

    def decode(self, prefill: Connection) -> Turns:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            cache = engine.allocate(receiver.engine, self.stream)

            for small, large in zip(self.workload.turns(), self.stream.turns(), strict=True):
                with exchange.served(prefill, (small, large)):
                    streaming = list(_time_beside(large, cache, receiver, small[: len(small) // 2]))
                    for transfer in large:
                        pools.check_and_wipe(engine.pool_of(cache), transfer)
                    quiet = [exchange.time_pull(receiver, transfer) for transfer in small[len(streaming) :]]
                yield {"streaming": streaming, "quiet": quiet}


def _time_beside(
    large: list[Transfer], cache: fsmkv.Cache, receiver: engine.Receiver, small: list[Transfer]
) -> Iterator[float]:
    def start(transfer: Transfer) -> fsmkv.Operation:
        return receiver.engine.pull(receiver.source, transfer.key, cache, transfer.destination.tolist())

    pulls = {transfer: start(transfer) for transfer in large}
    deadline = time.monotonic() + _STREAM_SECONDS
    for transfer in small:
        yield exchange.time_pull(receiver, transfer)
        if time.monotonic() > deadline:
            break
        for again, pull in pulls.items():
            if pull.outcome is not None:
                engine.require_success([pull.wait()])
                pulls[again] = start(again)
    engine.require_success(pull.wait() for pull in pulls.values())
