"""Context parallelism: which rows of a request a rank holds, and which of them another rank holds too.

Rows are dealt to the ranks in turn, a run at a time, and each rank packs its own in order. What two ranks
have in common repeats with a period, so it is a few evenly spaced patterns, however long the request.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

MAX_SPACING = 1 << 50


class Dealing(Struct, frozen=True):
    """Row `r` of a request belongs to the rank `r // run % ranks`."""

    ranks: int = 1
    rank: int = 0
    run: int = 1

    @property
    def period(self) -> int:
        return self.ranks * self.run

    def before(self, row: int) -> int:
        """How many of this rank's rows come before that one, which for its own is its number here."""
        rounds, rest = divmod(row, self.period)
        return rounds * self.run + min(max(rest - self.rank * self.run, 0), self.run)

    def runs(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Its rows in a range of the request's."""
        if self.ranks == 1:
            yield start, end
            return
        for first in range(start - start % self.period + self.rank * self.run, end, self.period):
            if start < first + self.run:
                yield max(first, start), min(first + self.run, end)

    def meets(self, other: "Dealing") -> bool:
        """Whether some distance between a row of each is a sum of whole periods."""
        farthest = (other.rank + 1) * other.run - 1 - self.rank * self.run
        return farthest % math.gcd(self.period, other.period) < self.run + other.run - 1


UNDEALT = Dealing()


class Spacing(NamedTuple):
    """Rows come in runs of `run`. Those of a run are `stride` apart, and runs begin `step` apart.

    The other side's rows are described too, so that both can end a piece where either one's block does.
    """

    run: int
    stride: int
    step: int
    other_start: int
    other_stride: int
    other_step: int

    def rows_within(self, length: int) -> int:
        """How many rows lie within so many of the first."""
        runs, rest = divmod(length - 1, self.step)
        return runs * self.run + min(self.run, rest // self.stride + 1)

    def is_sound(self, length: int) -> bool:
        """Whether each side's rows ascend, and stay within the numbers that C and the GPU work with."""
        if (
            min(self.run, self.stride, self.other_stride) < 1
            or self.other_start < 0
            or max(self) > MAX_SPACING
        ):
            return False
        ascend = (
            self.step > (self.run - 1) * self.stride and self.other_step > (self.run - 1) * self.other_stride
        )
        return ascend and (length - 1) // self.step * self.other_step <= MAX_SPACING


Rows = tuple[
    int, int, Spacing | None
]  # a rank's own numbers for the first and one past the last, and those between


def common_rows(source: Dealing, target: Dealing, start: int, end: int) -> list[tuple[Rows, Rows]]:
    """The request's rows from `start` to `end` that both hold, as each numbers them."""
    if source == target:
        rows = (start, end, None) if source is UNDEALT else (source.before(start), source.before(end), None)
        return [(rows, rows)] if rows[0] < rows[1] else []
    period, found = math.lcm(source.period, target.period), []
    fine, coarse = sorted((source, target), key=lambda each: (each.ranks == 1, each.run))
    for first, past in coarse.runs(start, min(end, start + period)):
        if fine.run == 1:
            patterns = [range(first + (fine.rank - first) % fine.ranks, past, fine.ranks)]
        else:
            patterns = [range(*run) for run in fine.runs(first, past)]
        found += [_repeated(source, target, pattern, period, end) for pattern in patterns if pattern]
    return found


def _repeated(source: Dealing, target: Dealing, run: range, period: int, end: int) -> tuple[Rows, Rows]:
    """A run of the request's rows, and its like in each later period."""
    if len(run) == 1 and run[0] + period < end:
        run, repeats = range(run[0], end, period), 0  # one long run makes longer pieces than many short ones
    else:
        repeats = (end - 1 - run[0]) // period
    last = range(run[0] + repeats * period, min(end, run.stop + repeats * period), run.step)[-1]
    sides = []
    for side in source, target:
        first = side.before(run[0])
        stride = side.before(run[0] + run.step) - first
        sides.append((first, stride, period // side.ranks if repeats else len(run) * stride))
    read, written = sides
    return (
        (read[0], source.before(last) + 1, Spacing(len(run), *read[1:], *written)),
        (written[0], target.before(last) + 1, Spacing(len(run), *written[1:], *read)),
    )
