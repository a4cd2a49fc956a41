"""What a run does before it has ranks and once it has them, whoever starts them."""

import os
from collections.abc import Sequence
from pathlib import Path

import attrs

from fsmkv.cli.run import display, recording
from fsmkv.cli.run.messages import Site
from fsmkv.cli.run.plan import Options, Plan, PlanError, make_plan
from fsmkv.cli.run.routing.ranks import Rank, RankLostError, make_ready
from fsmkv.cli.run.routing.router import Router
from fsmkv.cli.run.routing.tally import Tally
from fsmkv.cli.run.sides import Place, Role
from fsmkv.cli.run.summary import Summary
from fsmkv.cli.workload import MAX_REQUESTS, Request, WorkloadError, generate_workload, read_workload
from fsmkv.transports import room

GENERATED_REQUESTS = 200


@attrs.frozen
class Invocation:
    """A command line."""

    options: Options
    workload: Path | None
    requests: int | None
    record: Path | None

    def site(self, listen: str = "127.0.0.1:0", advertise: str | None = None, secret: bytes = b"") -> Site:
        return Site(listen, advertise, secret, None if self.record is None else os.fsencode(self.record))

    def prepare(self, here: Sequence[Place], *roles: Role) -> tuple[Plan, Sequence[Request]]:
        """Read the workload, fit the ranks that are `here` into this host, and show the plan.

        The traces of these `roles` are to be in this host's folder. Raises `PlanError`.
        """
        source, requests = self._read_workload()
        plan = make_plan(self.options, here, requests, room.free_memory())
        earlier = self.record and recording.prepare(self.record, roles)
        display.show_plan(plan, source, len(requests), self.record, earlier)
        return plan, requests

    def _read_workload(self) -> tuple[str, Sequence[Request]]:
        if self.workload is None:
            seed, enough = self.options.seed, min(self.options.fewest_requests, MAX_REQUESTS)
            count = self.requests or max(GENERATED_REQUESTS, enough)
            return f"from seed {seed}", generate_workload(count, seed)
        try:
            return f"from {self.workload}", read_workload(self.workload, self.requests)
        except WorkloadError as error:
            raise PlanError(f"{self.workload}: {error}") from None


def serve(plan: Plan, requests: Sequence[Request], ranks: Sequence[Rank]) -> Summary:
    """Raises `PlanError` if a rank cannot set itself up."""
    tally = Tally(plan, requests)
    try:
        with display.show_progress(tally, len(requests)) as update:
            tally.transport = "+".join(sorted(make_ready(plan, ranks)))
            tally.start_clock()
            for served in Router(plan, ranks, requests).serve(len(requests)):
                tally.add(served)
                update()
    except RankLostError as error:
        return tally.summary(str(error))
    return tally.summary()
