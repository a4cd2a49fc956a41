"""Serves the workload round by round, strikes when the schedule says so, and has each round audited."""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import msgspec

from fsmkv.cli.run import display
from fsmkv.cli.run.messages import CancelOne, CutLink
from fsmkv.cli.run.plan import Plan
from fsmkv.cli.run.routing.ranks import OutcomeError, RankLostError
from fsmkv.cli.run.routing.router import Router, Served
from fsmkv.cli.run.routing.tally import Tally
from fsmkv.cli.run.serving import Invocation
from fsmkv.cli.run.sides import Role
from fsmkv.cli.run.soak import schedule
from fsmkv.cli.run.soak.audit import Auditor
from fsmkv.cli.run.soak.fleet import Fleet
from fsmkv.cli.run.soak.schedule import Cancel, Cut, Fault, Kill, Pause, Round
from fsmkv.cli.run.soak.traces import Traces
from fsmkv.cli.run.soak.verdict import LEAST_OK_SHARE, BreachError, Verdict
from fsmkv.cli.run.summary import Check, Soak, Summary
from fsmkv.cli.workload import Request
from fsmkv.entities.limits import LAST_WORDS_SECONDS

TIMEOUTS_IN_LEASES = (0.75, 0.75, 1.25)
"""Taken in turn while faults strike, so that both kinds of deadline come to end an offer."""

SECONDS_A_CUT_LINGERS = 4 * LAST_WORDS_SECONDS
"""A link outlives a broken data connection for a moment, and only then fails its transfers."""


def run(invocation: Invocation) -> Summary:
    """Raises `PlanError`."""
    plan, requests = invocation.prepare(invocation.options.places(*Role), *Role)
    tally = Tally(plan, requests)
    with contextlib.ExitStack() as stack:
        traces = stack.enter_context(contextlib.closing(Traces(plan.options, requests, invocation.record)))
        site = msgspec.structs.replace(
            invocation.site(), record=os.fsencode(traces.folder), record_limit=traces.limit
        )
        fleet = Fleet(plan, site, stack)
        update = stack.enter_context(display.show_progress(tally, len(requests)))
        return _Conductor(plan, requests, fleet, traces, tally, update).conduct()


class _Conductor:
    def __init__(
        self,
        plan: Plan,
        requests: Sequence[Request],
        fleet: Fleet,
        traces: Traces,
        tally: Tally,
        update: Callable[[], None],
    ) -> None:
        self._plan, self._requests = plan, requests
        self._fleet, self._traces = fleet, traces
        self._tally, self._update = tally, update
        self._auditor, self._verdict = Auditor(plan, fleet), Verdict()
        self._timeouts = itertools.cycle(plan.lease * leases for leases in TIMEOUTS_IN_LEASES)
        self._struck: Counter[type[Fault]] = Counter()
        self._audits = 0
        self._calm_at = 0.0
        # A cut link fails requests as fast as they come, and a short run cannot afford many.
        # Half of what it can afford comes request by request, to pay for the faults that are yet to strike.
        affordable = (len(requests) - plan.options.fewest_requests) * (1 - LEAST_OK_SHARE)
        self._spare_failures = affordable / 2
        self._spare_per_request = affordable / 2 / len(requests)

    def conduct(self) -> Summary:
        error = None
        try:
            self._tally.transport = "+".join(sorted(self._fleet.make_ready()))
            self._tally.start_clock()
            router = Router(self._plan, self._fleet.ranks, self._requests)
            for next_round in schedule.rounds(self._plan.options, len(self._requests)):
                self._play(router, next_round)
                self._audit()
            self._finish()
        except OutcomeError as breach:
            self._verdict.note(Check.OUTCOMES, str(breach))
        except RankLostError as loss:
            error = str(loss)
        except BreachError:
            pass
        return msgspec.structs.replace(self._tally.summary(error), faults=self._report(error))

    def _play(self, router: Router, this_round: Round) -> None:
        for after, fault in this_round.blows:
            self._count(router.dispatch(after, next(self._timeouts)))
            self._strike(router, fault)
            self._struck[type(fault)] += 1
        self._count(router.serve(this_round.calm_from, next(self._timeouts)))
        self._wait_out_a_cut()
        self._count(router.serve(this_round.stop), is_calm=True)

    def _wait_out_a_cut(self) -> None:
        time.sleep(max(0.0, self._calm_at - time.monotonic()))

    def _strike(self, router: Router, fault: Fault) -> None:
        """Every request needs every rank, so the router has nothing to do until that one is back."""
        rank = self._fleet[fault.place]
        match fault:
            case Kill(place, seconds):
                self._fleet.kill(place)
                self._traces.set_aside(place)
                self._count(router.write_off(rank))
                time.sleep(seconds)
                self._fleet.restart(place)
            case Pause(place, seconds):
                with self._fleet.paused(place):
                    time.sleep(seconds)
            case Cut(_, choice, by_unlinking):
                rank.channel.send(CutLink(choice, by_unlinking))
                self._calm_at = time.monotonic() + SECONDS_A_CUT_LINGERS
            case Cancel(_, choice):
                rank.channel.send(CancelOne(choice))

    def _count(self, ended: Iterable[Served], *, is_calm: bool = False) -> None:
        for served in ended:
            self._tally.add(served)
            self._update()
            self._spare_failures += self._spare_per_request
            if served.failure:
                self._auditor.allowance.note_failure(time.monotonic())
                self._spare_failures -= 1
                if self._spare_failures < 0:
                    self._wait_out_a_cut()
            self._verdict.judge(served, is_calm=is_calm)

    def _audit(self) -> None:
        self._audits += 1
        for check, breach in self._auditor.audit():
            self._verdict.note(check, breach)
        if not self._traces.are_whole:
            with self._fleet.paused(*self._fleet.pids):  # so that none of them changes files meanwhile
                self._replay(closed_by_now=False)
        self._verdict.stop_if_breached()
        if not self._traces.are_whole:
            self._traces.forget_the_killed()

    def _finish(self) -> None:
        self._verdict.judge_the_whole()
        for process in self._fleet.dismiss(grace=self._plan.patience):
            self._verdict.note(Check.HELD, f"it did not close in good order: {process.obituary()}")
        self._replay(closed_by_now=True)

    def _replay(self, *, closed_by_now: bool) -> None:
        if fault := self._traces.find_fault(closed_by_now=closed_by_now):
            self._verdict.note(Check.TRACES, fault)

    def _report(self, error: str | None) -> Soak:
        verdict = self._verdict
        if has_failed := bool(error or verdict.breaches):
            self._traces.keep()
        return Soak(
            kills=self._struck[Kill],
            pauses=self._struck[Pause],
            cuts=self._struck[Cut],
            cancels=self._struck[Cancel],
            statuses=dict(verdict.statuses.most_common()),
            calm_requests=verdict.calm_requests,
            audits=self._audits,
            growth=self._auditor.growth,
            replayed_events=self._traces.events,
            traces=str(self._traces.folder) if has_failed or self._traces.are_whole else None,
            breaches=verdict.breaches,
        )
