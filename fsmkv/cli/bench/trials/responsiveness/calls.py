"""How long starting a transfer keeps its caller. Each call follows a whole transfer, so it runs cold."""

import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

import attrs

from fsmkv.cli.bench import pools, workloads
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Times, Turns
from fsmkv.cli.bench.workloads import Workload

WORKLOAD = attrs.evolve(workloads.A, transfers_per_turn=3)

_Result = TypeVar("_Result")


@attrs.frozen
class CallsTrial(ResponsivenessTrial):
    """fsmkv's `offer` and `pull`, given block ids in a list, as a scheduler has them."""

    name = "calls"
    workload: Workload = WORKLOAD

    def prefill(self, decode: Connection) -> None:
        with exchange.sender(self.contender, self.workload, decode) as sender:
            while True:
                transfer = decode.recv()
                offer, seconds = _timed(
                    sender.engine.offer, transfer.key, sender.cache, transfer.source.tolist()
                )
                exchange.serve(sender, decode, seconds)
                engine.require_success([offer.wait()])

    def decode(self, prefill: Connection) -> Turns:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            for transfers in self.workload.turns():
                times: Times = {"offer": [], "pull": []}
                for transfer in transfers:
                    arguments = receiver.source, transfer.key, receiver.cache, transfer.destination.tolist()
                    with exchange.served(prefill, transfer) as offer_seconds:
                        pull, pull_seconds = _timed(receiver.engine.pull, *arguments)
                        engine.require_success([pull.wait()])
                    pools.check_and_wipe(receiver.pool, transfer)
                    times["offer"].append(offer_seconds)
                    times["pull"].append(pull_seconds)
                yield times


@attrs.frozen
class SubmitTrial(ResponsivenessTrial):
    """NIXL, from block ids until `transfer` returns."""

    name = "calls"
    workload: Workload = WORKLOAD

    def decode(self, prefill: Connection) -> Turns:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            for transfers in self.workload.turns():
                submits = []
                with exchange.served(prefill, transfers):
                    for transfer in transfers:
                        submitted, seconds = _timed(receiver.start, transfer)
                        receiver.finish(submitted)
                        pools.check_and_wipe(receiver.pool, transfer)
                        submits.append(seconds)
                yield {"submit": submits}


def _timed(call: Callable[..., _Result], *arguments: object) -> tuple[_Result, float]:
    started = time.perf_counter()
    result = call(*arguments)
    return result, time.perf_counter() - started
