"""Whether a block costs more in a transfer of ten times as many."""

from multiprocessing.connection import Connection

import attrs

from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.trials.responsiveness.trial import ResponsivenessTrial, Turns
from fsmkv.cli.bench.workloads import KIB, Workload

# With one layer, little copying hides the bookkeeping.
WORKLOAD = Workload(name="blocks", layers=1, blocks=60_000, piece_bytes=4 * KIB, transfers_per_turn=2)


@attrs.frozen
class BlocksTrial(ResponsivenessTrial):
    name = "blocks"
    workload: Workload = WORKLOAD

    def decode(self, prefill: Connection) -> Turns:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            for first, many in self.workload.turns():
                transfers = {"few": first.part(0, self.workload.blocks // 10), "many": many}
                with exchange.served(prefill, list(transfers.values())):
                    times = {
                        what: [exchange.time_pull(receiver, transfer) / len(transfer.source)]
                        for what, transfer in transfers.items()
                    }
                yield times
