"""Copies between two caches of one engine."""

from fsmkv.entities.effects import CopyLocally, Stop
from fsmkv.entities.events import CopyCalled, JobEnded
from fsmkv.entities.outcome import Outcome, Result, Status
from fsmkv.entities.records import Copy
from fsmkv.errors import Error
from fsmkv.handlers import extents, reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.machines.copy import CopyState, CopyTrigger


def on_copy_called(ctx: EngineContext, call: CopyCalled) -> None:
    core = ctx.core
    if call.key in core.copies:
        raise Error(f"key {call.key!r} is still open: its copy has no outcome yet")
    copy = Copy(call.operation, call.key, call.sources, call.targets, ctx.now)
    core.operations[copy.id] = core.copies[copy.key] = copy
    if result := _mismatch(copy):
        copy.result = result
        _end(ctx, copy, CopyTrigger.MISMATCH)
    elif all(first == end for first, end in _ranges(copy)):
        _end(ctx, copy, CopyTrigger.NOTHING_TO_COPY)
    elif call.fence:
        ctx.advance(copy, CopyTrigger.WAIT)
        copy.fence = call.fence
        core.fences[copy.fence] = copy
    else:
        start(ctx, copy)


def start(ctx: EngineContext, copy: Copy) -> None:
    ctx.advance(copy, CopyTrigger.COPY)
    copy.job = ctx.core.new_number()
    ctx.core.jobs[copy.job] = copy
    ctx.emit(CopyLocally(copy.job, copy.id, *zip(*_plans(copy), strict=True)))


def fail(ctx: EngineContext, copy: Copy, trigger: CopyTrigger, result: Result) -> None:
    if copy.state is CopyState.WAITING:
        copy.result = result
        if ctx.core.fences.pop(copy.fence, None):
            ctx.emit(Stop(copy.fence))
        _end(ctx, copy, trigger)
        return
    if copy.state is CopyState.COPYING:
        copy.result = result
        ctx.emit(Stop(copy.job))
    ctx.advance(copy, trigger)


def on_job_ended(ctx: EngineContext, copy: Copy, event: JobEnded) -> None:
    if event.failure is not None and copy.state is CopyState.COPYING:
        copy.result = Result(Status.FAILED, event.failure)
    _end(ctx, copy, CopyTrigger.COPIED)


def _mismatch(copy: Copy) -> Result | None:
    if result := extents.disagreement(copy.sources, copy.targets):
        return result
    for position, (source, target) in enumerate(zip(copy.sources, copy.targets, strict=True)):
        if gaps := plan.divide([target.cache.share], source.cache.share)[1]:
            return extents.uncovered(copy.targets, position, gaps[0])
        if result := extents.misfit(copy.sources, copy.targets, position):
            return result
    return None


def _ranges(copy: Copy) -> tuple[tuple[int, int], ...]:
    return tuple(
        (target.start, plan.agreed_end(source, target))
        for source, target in zip(copy.sources, copy.targets, strict=True)
    )


def _payload_bytes(copy: Copy) -> int:
    sizes = (target.cache.layout.token_bytes for target in copy.targets)
    return sum((end - start) * size for (start, end), size in zip(_ranges(copy), sizes, strict=True))


def _plans(copy: Copy) -> list[tuple[plan.CopyPlan, plan.CopyPlan]]:
    plans = []
    for source, target in zip(copy.sources, copy.targets, strict=True):
        share = target.cache.share
        goal = plan.frontier(source, target, share)
        for part in plan.slices_between(share, (target.start,), goal):
            plans.append(plan.plans_for(source, target, part))
    return plans


def _end(ctx: EngineContext, copy: Copy, trigger: CopyTrigger) -> None:
    ctx.advance(copy, trigger)
    del ctx.core.copies[copy.key]
    ok = copy.result.status is Status.OK
    ranges = _ranges(copy) if ok else extents.asked(copy.targets)
    outcome = Outcome(
        key=copy.key,
        kind="copy",
        status=copy.result.status,
        reason=reasons.sentence("copy", copy.key, "", copy.result),
        ranges=ranges,
        nbytes=_payload_bytes(copy) if ok else 0,
        copying=ctx.now - copy.began_at,
    )
    ctx.report(copy.id, outcome)
