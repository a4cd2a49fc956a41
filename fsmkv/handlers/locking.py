"""A worker's lock core: it takes its devices' locks all at once, queues for them, and gives them back."""

from fsmkv.entities.daemon import HEARTBEAT_SECONDS, SUSPICION_SECONDS
from fsmkv.entities.locking import (
    Asked,
    Blocked,
    GaveUp,
    GiveBack,
    JoinQueue,
    LeaveQueue,
    LockCore,
    LockEffect,
    LockEvent,
    Released,
    ReportAcquired,
    ReportEviction,
    ReportTimeout,
    Sleep,
    SlotLost,
    Take,
    Took,
)
from fsmkv.handlers.context import StepContext
from fsmkv.machines.daemon import LockState, LockTrigger

LockContext = StepContext[LockCore, LockEffect]


def step(core: LockCore, now: float, event: LockEvent) -> LockContext:
    ctx: LockContext = StepContext(core, now)
    match event:
        case Asked():
            _on_asked(ctx, event)
        case Took():
            _on_took(ctx, event)
        case Released():
            ctx.advance(core, LockTrigger.RELEASE)
            ctx.emit(GiveBack(core.devices))
        case Blocked():
            _on_blocked(ctx, event)
        case GaveUp(is_holding):
            if is_holding:  # the words will name this worker, though it may have restored nothing
                core.intact &= ~core.devices
            _let_go(ctx, LockTrigger.GIVE_UP)
        case SlotLost():
            _let_go(ctx, LockTrigger.REVOKE)
            ctx.emit(ReportEviction())
    return ctx


def _on_asked(ctx: LockContext, event: Asked) -> None:
    core = ctx.core
    ctx.advance(core, LockTrigger.ASK)
    core.devices = event.devices
    core.deadline = None if event.timeout is None else ctx.now + event.timeout
    ctx.emit(ReportEviction() if core.state is LockState.REVOKED else Take(core.devices))


def _on_took(ctx: LockContext, event: Took) -> None:
    core = ctx.core
    if core.state is LockState.QUEUED:
        ctx.emit(LeaveQueue())
    ctx.advance(core, LockTrigger.TAKE)
    ctx.emit(ReportAcquired(event.from_others | core.devices & ~core.intact))
    core.intact |= core.devices


def _on_blocked(ctx: LockContext, event: Blocked) -> None:
    core = ctx.core
    # A plain holder wakes nobody, so whoever is next polls.
    interval = HEARTBEAT_SECONDS if event.is_next else SUSPICION_SECONDS
    left = interval if core.deadline is None else core.deadline - ctx.now
    if left <= 0:
        _let_go(ctx, LockTrigger.TIMEOUT)
        ctx.emit(ReportTimeout(core.devices))
        return
    ctx.emit(JoinQueue(core.devices) if core.state is LockState.TAKING else Sleep(min(interval, left)))
    ctx.advance(core, LockTrigger.BLOCK)
    ctx.emit(Take(core.devices))


def _let_go(ctx: LockContext, trigger: LockTrigger) -> None:
    """From any state, since an exception can come between a step and its effects."""
    ctx.advance(ctx.core, trigger)
    ctx.emit(LeaveQueue())
    ctx.emit(GiveBack(ctx.core.devices))
