"""What these trials have in common."""

from collections.abc import Generator, Mapping
from typing import ClassVar

import attrs
import numpy as np

from fsmkv.cli.bench.reporting import figures
from fsmkv.cli.bench.trials import exchange

Times = dict[str, list[float]]  # The seconds that one turn measured, by name.
Turns = Generator[Times, None, None]


@attrs.frozen
class ResponsivenessTrial(exchange.TransferTrial):
    """A time is summed up by its median, unless `percentiles` says otherwise."""

    name: ClassVar[str]
    percentiles: ClassVar[Mapping[str, int]] = {}

    def summarise(self, samples: list[Times]) -> figures.Timings:
        return figures.Timings(
            workload=self.name,
            contender=self.contender.name,
            medium=self.contender.medium,
            times={what: self._typical(what, [turn[what] for turn in samples]) for what in samples[0]},
        )

    def _typical(self, what: str, turns: list[list[float]]) -> figures.Timing:
        percentile = self.percentiles.get(what, 50)
        return figures.Timing(
            count=sum(map(len, turns)),
            percentile=percentile,
            seconds=float(np.percentile(np.concatenate(turns), percentile)),
            round_seconds=[float(np.percentile(turn, percentile)) for turn in turns],
        )
