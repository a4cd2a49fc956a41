"""What the check of an engine notes of each open operation."""

import math
from typing import Any

import attrs

from fsmkv.entities import effects, messages
from fsmkv.entities.outcome import Outcome
from fsmkv.layout.plan import Walk


@attrs.define
class Account:
    key: str
    call: Any = None  # None if it began before the trace did, and then less can be checked
    deadline: float = math.inf
    final: bool = True  # its caller has declared all
    must_stop: bool = False  # cancelled or out of time
    jobs: dict[int, bool] = attrs.Factory(dict)  # whether each has been told to stop
    gates: set[int] = attrs.Factory(set)  # that have not been passed
    grants: dict[int, messages.Grant] = attrs.Factory(dict)  # the latest on each link
    cells: int = 0  # layers times heads times tokens, of the reads begun
    spoilt: bool = False  # a read did not finish
    confirmations: dict[int, bool] = attrs.Factory(dict)  # whether each link that was asked has answered
    sources: int = 0  # that were asked

    def was_granted(self, job: effects.Read | effects.Send) -> bool:
        return all(_is_written(walk, self.grants.get(job.link)) for walk in job.sources)

    def flaw_in_success(self, outcome: Outcome) -> str | None:
        """Why a pull had no right to this OK."""
        layouts = [extent.cache.layout for extent in self.call.extents]
        cells = sum(
            len(layout.own_layers) * len(layout.own_heads) * (end - start)
            for layout, (start, end) in zip(layouts, outcome.ranges, strict=False)
        )
        grants = [grant for link, grant in self.grants.items() if link in self.confirmations]
        if sum(self.confirmations.values()) < max(1, self.sources, len(self.call.sources)):
            return "without the source's confirmation"
        if not (all(grant.final for grant in grants) and any(grant.aux == outcome.aux for grant in grants)):
            return "without the source's last grant and its aux"
        return None if cells == self.cells else f"after reading {self.cells} of {cells} cells"


def _is_written(walk: Walk, grant: messages.Grant | None) -> bool:
    return grant is not None and any(
        source.cache == walk.cache
        and source.start <= walk.start
        and (
            (source.end is None or walk.end <= source.end)
            if grant.final
            else all(view < len(source.marks) and walk.end <= source.marks[view] for view in walk.views)
        )
        for source in grant.sources
    )
