"""A worker's way to its device locks, and back."""

from fsmkv.entities.daemon import HEARTBEAT_SECONDS, SUSPICION_SECONDS
from fsmkv.entities.locking import (
    Asked,
    Blocked,
    Core,
    Effect,
    Event,
    GaveUp,
    GiveBack,
    Grant,
    JoinQueue,
    LeaveQueue,
    Released,
    ReportEviction,
    ReportTimeout,
    Revoked,
    Sleep,
    Take,
    Took,
)
from fsmkv.handlers.context import StepContext
from fsmkv.machines.daemon import LockState, LockTrigger

Turn = StepContext[Core, Effect]


def step(core: Core, now: float, event: Event) -> Turn:
    turn: Turn = StepContext(core, now)
    match event:
        case Asked():
            _on_asked(turn, event)
        case Took():
            _on_took(turn, event)
        case Released():
            turn.advance(core, LockTrigger.RELEASE)
            turn.emit(GiveBack(core.devices))
        case Blocked():
            _on_blocked(turn, event)
        case GaveUp(is_holding):
            if is_holding:  # the words will name this worker, though it may have restored nothing
                core.intact &= ~core.devices
            _let_go(turn, LockTrigger.GIVE_UP)
        case Revoked():
            _let_go(turn, LockTrigger.REVOKE)
            turn.emit(ReportEviction())
    return turn


def _on_asked(turn: Turn, event: Asked) -> None:
    core = turn.core
    turn.advance(core, LockTrigger.ASK)
    core.devices = event.devices
    core.deadline = None if event.timeout is None else turn.now + event.timeout
    turn.emit(ReportEviction() if core.state is LockState.REVOKED else Take(core.devices))


def _on_took(turn: Turn, event: Took) -> None:
    core = turn.core
    if core.state is LockState.QUEUED:
        turn.emit(LeaveQueue())
    turn.advance(core, LockTrigger.TAKE)
    turn.emit(Grant(event.from_others | core.devices & ~core.intact))
    core.intact |= core.devices


def _on_blocked(turn: Turn, event: Blocked) -> None:
    core = turn.core
    # A plain holder rings for nobody, so whoever is next keeps looking.
    nap = HEARTBEAT_SECONDS if event.is_next else SUSPICION_SECONDS
    left = nap if core.deadline is None else core.deadline - turn.now
    if left <= 0:
        _let_go(turn, LockTrigger.TIMEOUT)
        turn.emit(ReportTimeout(core.devices))
        return
    turn.emit(JoinQueue(core.devices) if core.state is LockState.TAKING else Sleep(min(nap, left)))
    turn.advance(core, LockTrigger.BLOCK)
    turn.emit(Take(core.devices))


def _let_go(turn: Turn, trigger: LockTrigger) -> None:
    """From any state, since an exception can come between a step and its effects."""
    turn.advance(turn.core, trigger)
    turn.emit(LeaveQueue())
    turn.emit(GiveBack(turn.core.devices))
