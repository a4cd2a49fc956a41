"""Copies between two caches of one engine."""

from fsmkv.entities.effects import CopyLocally, Stop
from fsmkv.entities.events import CopyCalled, JobEnded
from fsmkv.entities.outcome import Outcome, Status, Verdict
from fsmkv.entities.records import Copy
from fsmkv.errors import Error
from fsmkv.handlers import extents, reasons
from fsmkv.handlers.turn import Turn
from fsmkv.layout import plan
from fsmkv.machines.copy import CopyState, CopyTrigger


def on_copy_called(turn: Turn, call: CopyCalled) -> None:
    core = turn.core
    if call.key in core.copies:
        raise Error(f"key {call.key!r} is still open: its copy has no outcome yet")
    copy = Copy(call.operation, call.key, call.sources, call.targets, turn.now)
    core.operations[copy.id] = core.copies[copy.key] = copy
    if verdict := extents.mismatch(copy.sources, copy.targets):
        copy.verdict = verdict
        _end(turn, copy, CopyTrigger.MISMATCH)
    elif walks := _walks(copy):
        turn.advance(copy, CopyTrigger.COPY)
        copy.job = core.new_number()
        core.jobs[copy.job] = copy
        turn.emit(CopyLocally(copy.job, copy.id, *zip(*walks, strict=True)))
    else:
        _end(turn, copy, CopyTrigger.NOTHING_TO_COPY)


def cancel(turn: Turn, copy: Copy, verdict: Verdict) -> None:
    if copy.state is CopyState.COPYING:
        copy.verdict = verdict
        turn.emit(Stop(copy.job))
    turn.advance(copy, CopyTrigger.CANCEL)


def on_job_ended(turn: Turn, copy: Copy, event: JobEnded) -> None:
    if event.failure is not None and copy.state is CopyState.COPYING:
        copy.verdict = Verdict(Status.FAILED, event.failure)
    _end(turn, copy, CopyTrigger.COPIED)


def _walks(copy: Copy) -> list[tuple[plan.Walk, plan.Walk]]:
    walks = []
    for source, target in zip(copy.sources, copy.targets, strict=True):
        goal = plan.frontier(source, target)
        for part in plan.slices_between(target, (target.start,) * len(goal), goal):
            walks.append(plan.walks(source, target, part))
    return walks


def _end(turn: Turn, copy: Copy, trigger: CopyTrigger) -> None:
    turn.advance(copy, trigger)
    del turn.core.copies[copy.key]
    ok = copy.verdict.status is Status.OK
    ranges = extents.moved(copy.sources, copy.targets) if ok else extents.asked(copy.targets)
    outcome = Outcome(
        key=copy.key,
        kind="copy",
        status=copy.verdict.status,
        reason=reasons.sentence("copy", copy.key, "", copy.verdict),
        ranges=ranges,
        nbytes=extents.payload_bytes(ranges, copy.targets) if ok else 0,
        copying=turn.now - copy.began_at,
    )
    turn.report(copy.id, outcome)
