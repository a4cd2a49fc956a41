"""The rate of small transfers: fsmkv with many in flight, and a peer with one at a time."""

import time
from multiprocessing.connection import Connection

import attrs

from fsmkv.cli.bench import pools, workloads
from fsmkv.cli.bench.drivers import engine
from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Turns
from fsmkv.cli.bench.workloads import Transfer, Workload

IN_FLIGHT = 64
# Each block goes as a transfer of its own, which is C's. All are checked at the end of the turn.
WORKLOAD = attrs.evolve(workloads.C, name="flight", blocks=1000)


@attrs.frozen
class FlightTrial(ResponsivenessTrial):
    name = "flight"
    workload: Workload = WORKLOAD

    def decode(self, prefill: Connection) -> Turns:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            for whole in self.workload.transfers():
                transfers = [whole.part(block, block + 1) for block in range(self.workload.blocks)]
                with exchange.served(prefill, transfers):
                    started = time.perf_counter()
                    if isinstance(receiver, engine.Receiver):
                        _pull_side_by_side(receiver, transfers)
                    else:
                        for transfer in transfers:
                            receiver.pull(transfer)
                    seconds = time.perf_counter() - started
                pools.check_and_wipe(receiver.pool, whole)
                yield {"transfer": [seconds / len(transfers)]}


def _pull_side_by_side(receiver: engine.Receiver, transfers: list[Transfer]) -> None:
    engine.keep_busy(
        receiver.engine, len(transfers), IN_FLIGHT, lambda index: receiver.start(transfers[index])
    )
