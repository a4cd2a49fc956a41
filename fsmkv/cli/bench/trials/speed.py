"""The main measurement: how long a pull takes, from the call to its outcome."""

from collections.abc import Generator
from multiprocessing.connection import Connection

import attrs
import numpy as np

from fsmkv.cli.bench.contenders import Entrant
from fsmkv.cli.bench.reporting import figures
from fsmkv.cli.bench.trials import exchange
from fsmkv.cli.bench.workloads import Workload


@attrs.frozen
class SpeedTrial(exchange.TransferTrial):
    """A turn yields the seconds that each of its transfers took."""

    def decode(self, prefill: Connection) -> Generator[list[float], None, None]:
        with exchange.receiver(self.contender, self.workload, prefill) as receiver:
            for transfers in self.workload.turns():
                with exchange.served(prefill, transfers):
                    seconds = [exchange.time_pull(receiver, transfer) for transfer in transfers]
                yield seconds

    def summarise(self, samples: list[list[float]]) -> figures.Speed:
        return summarise(self.contender, self.workload, samples)


def summarise(contender: Entrant, workload: Workload, samples: list[list[float]]) -> figures.Speed:
    fastest, median, p99, slowest = np.percentile(np.concatenate(samples), [0, 50, 99, 100]).tolist()
    return figures.Speed(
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
        round_seconds=[float(np.median(turn)) for turn in samples],
    )
