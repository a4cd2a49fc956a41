"""Copies between two caches of one engine."""

from fsmkv.entities.effects import CopyLocally, Stop
from fsmkv.entities.events import CopyCalled, JobEnded
from fsmkv.entities.outcome import Outcome, Result, Status
from fsmkv.entities.records import Copy
from fsmkv.errors import Error
from fsmkv.handlers import extents, reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent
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
    elif not _payload_bytes(copy):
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
    pairs = extents.pair(copy.sources, copy.targets)
    if isinstance(pairs, Result):
        return pairs
    copy.pairs = pairs
    for position, target in enumerate(copy.targets):
        gaps = [target.cache.share]
        if position in pairs:
            gaps = plan.divide(gaps, copy.sources[pairs[position]].cache, target.cache)[1]
        if gaps:
            return extents.uncovered(copy.sources, copy.targets, position, gaps[0])
        if result := extents.misfit(copy.sources[pairs[position]], copy.targets, position):
            return result
    return None


def _paired(copy: Copy) -> list[tuple[Extent, Extent]]:
    return [(copy.sources[index], copy.targets[position]) for position, index in copy.pairs.items()]


def _payload_bytes(copy: Copy) -> int:
    nbytes = 0
    for source, target in _paired(copy):
        cache, (_, first, past) = target.cache, target.rows(plan.agreed_end(source, target))
        nbytes += (past - first) * len(cache.views) * cache.share.heads * cache.head_bytes
    return nbytes


def _plans(copy: Copy) -> list[tuple[plan.CopyPlan, plan.CopyPlan]]:
    plans = []
    for source, target in _paired(copy):
        share, nothing = target.cache.share, plan.nothing_copied(target)
        for part in plan.slices_between(share, nothing, plan.frontier(source, target, share, nothing)):
            plans += plan.plans_for(source, target, part)
    return plans


def _end(ctx: EngineContext, copy: Copy, trigger: CopyTrigger) -> None:
    ctx.advance(copy, trigger)
    del ctx.core.copies[copy.key]
    ok = copy.result.status is Status.OK
    ranges = tuple(extents.agreed(*pair) for pair in _paired(copy)) if ok else extents.asked(copy.targets)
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
