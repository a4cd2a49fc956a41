"""The core's entry point: one event in, its steps and effects out."""

from collections.abc import Callable
from typing import Any, get_args

from fsmkv.entities import events, messages
from fsmkv.entities.effects import Drained, Stopped, Wake
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import (
    NEVER,
    Copy,
    Core,
    GroupRequest,
    Invitation,
    Key,
    Link,
    LinkRequest,
    Member,
    Offer,
    Operation,
    Pull,
    PullSource,
    Transfer,
)
from fsmkv.errors import Error
from fsmkv.handlers import copies, extents, groups, links, offers, pulls, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.copy import CopyTrigger
from fsmkv.machines.link import CLIENT_LINK, UNCONNECTED, LinkState, LinkTrigger
from fsmkv.machines.offer import OfferTrigger
from fsmkv.machines.pull import PullTrigger
from fsmkv.machines.shutdown import SHUT_DOWN, ShutdownState, ShutdownTrigger


def step(core: Core, now: float, event: events.Event) -> EngineContext:
    """Apply an event. A caller's mistake raises `Error`, and leaves the core as it was."""
    kind: Any = type(event)
    if kind in _REFUSED[core.shutdown.state]:
        raise Error("the engine is closed")
    ctx = EngineContext(core, now)
    if kind in _TRANSFER_CALLS and event.group:  # type: ignore[attr-defined]
        groups.on_call(ctx, event, _ON_EVENT[kind])  # type: ignore[arg-type]
    else:
        _ON_EVENT[kind](ctx, event)
    while ctx.reports or ctx.to_itself or ctx.maybe_idle:
        _follow_up(ctx)
    if core.timers.soonest < core.wake_at and (due := core.timers.earliest()) < core.wake_at:
        core.wake_at = due
        ctx.emit(Wake(due))
    if core.shutdown.state in _ONCE_IDLE:
        _finish_closing(ctx)
    return ctx


def _follow_up(ctx: EngineContext) -> None:
    """What would surprise a handler in the middle of its work waits until it is done."""
    if ctx.reports:
        report = ctx.reports.pop(0)
        if request := ctx.core.group_requests.get(report.operation):
            groups.on_reported(ctx, request, report)
    elif ctx.to_itself:
        groups.deliver(ctx, *ctx.to_itself.pop(0))
    else:
        links.close_if_idle(ctx, ctx.maybe_idle.popitem()[1])


# Events that may concern any kind of record.


def _on_received(ctx: EngineContext, event: events.Received) -> None:
    link = ctx.core.links.get(event.link)
    if link is None or link.state in UNCONNECTED:
        ctx.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.MESSAGE, event.link)
        return
    routes.heard(ctx, link)
    kind = type(event.message)
    if kind in _NOT_FROM_STRANGERS and link.peer and link.peer.is_stranger:
        return
    try:
        if kind not in _ABOUT_THE_LINK:
            ctx.advance_for_peer(link, LinkTrigger.MESSAGE)
        _ON_MESSAGE[kind](ctx, link, event.message)
    except messages.ProtocolError as violation:
        links.on_violation(ctx, link, str(violation))


def _on_found(ctx: EngineContext, event: events.Found) -> None:
    link = ctx.core.links.get(event.link)
    try:
        offers.on_found(ctx, link, event)
    except messages.ProtocolError as violation:
        assert link
        links.on_violation(ctx, link, str(violation))


def _on_ready_called(ctx: EngineContext, call: events.ReadyCalled) -> None:
    match ctx.core.operations.get(call.operation):
        case Offer() as offer:
            offers.on_ready(ctx, offer, call)
        case Pull() as pull:
            pulls.on_ready(ctx, pull, call)


def _on_cancel_called(ctx: EngineContext, call: events.CancelCalled) -> None:
    if record := ctx.core.record_of(call.operation):
        _cancel(ctx, record, reasons.CANCELLED)


def _on_withdraw_called(ctx: EngineContext, call: events.WithdrawCalled) -> None:
    if request := ctx.core.group_requests.get(call.operation):
        groups.withdraw(ctx, request)
    elif isinstance(pull := ctx.core.operations.get(call.operation), Pull):
        pulls.withdraw(ctx, pull, reasons.WITHDRAWN)


def _cancel(ctx: EngineContext, record: Operation | GroupRequest, result: Result) -> None:
    match record:
        case GroupRequest():
            groups.abort(ctx, record, result)
        case LinkRequest():
            links.cancel_request(ctx, record, result)
        case _:
            groups.cancel_transfer(ctx, record, result)


def _on_job_ended(ctx: EngineContext, event: events.JobEnded) -> None:
    match ctx.core.jobs.pop(event.job):
        case PullSource() as source:
            pulls.on_job_ended(ctx, source, event)
        case Offer() as offer:
            offers.on_send_ended(ctx, offer, event)
        case Copy() as copy:
            copies.on_job_ended(ctx, copy, event)


def _on_fence_passed(ctx: EngineContext, event: events.FencePassed) -> None:
    match ctx.core.fences.pop(event.fence, None):
        case Offer() | Pull() | Copy() as transfer if event.failure is not None:
            _on_fence_failed(ctx, transfer, Result(Status.FAILED, f"its event failed: {event.failure}"))
        case Offer() as offer if extents.pass_fence(offer, event.fence):
            offers.on_declared(ctx, offer)
        case Pull() as pull if extents.pass_fence(pull, event.fence):
            pulls.on_declared(ctx, pull)
        case Copy() as copy:
            copies.start(ctx, copy)


def _on_fence_failed(ctx: EngineContext, transfer: Transfer, result: Result) -> None:
    match transfer:
        case Offer():
            offers.end(ctx, transfer, OfferTrigger.FENCE_FAILED, result)
        case Pull():
            pulls.fail(ctx, transfer, PullTrigger.FENCE_FAILED, result)
        case Copy():
            copies.fail(ctx, transfer, CopyTrigger.FENCE_FAILED, result)


def _on_tick(ctx: EngineContext, _: events.Tick) -> None:
    ctx.core.wake_at = NEVER
    while record := ctx.core.timers.pop_due(ctx.now):
        _ON_DUE[type(record)](ctx, record)


# Shutdown.


def _on_drain_called(ctx: EngineContext, _: events.DrainCalled) -> None:
    ctx.advance(ctx.core.shutdown, ShutdownTrigger.DRAIN)
    offers.on_drain(ctx)
    pulls.on_drain(ctx)


def _on_shutdown_called(ctx: EngineContext, _: events.ShutdownCalled) -> None:
    core = ctx.core
    ctx.advance(core.shutdown, ShutdownTrigger.STOP)
    for operation in list(core.operations.values()):
        _cancel(ctx, operation, reasons.SHUT_DOWN)
    for link in list(core.links.values()):
        links.close(ctx, link, LinkTrigger.FORCE, links.ENGINE_CLOSED)


def _finish_closing(ctx: EngineContext) -> None:
    core = ctx.core
    if not (core.operations or core.group_requests or core.links_coming_up):
        ctx.emit(_ONCE_IDLE[core.shutdown.state])
        ctx.advance(core.shutdown, ShutdownTrigger.IDLE)


_TRANSFER_CALLS = set(get_args(events.TransferCall))
_NEW_WORK = {*_TRANSFER_CALLS, events.LinkCalled, events.UnlinkCalled, events.GroupCalled}
_REFUSED: dict[ShutdownState, set[type]] = {
    ShutdownState.RUNNING: set(),
    **dict.fromkeys((ShutdownState.DRAINING, ShutdownState.DRAINED), _NEW_WORK),
    **dict.fromkeys(SHUT_DOWN, _NEW_WORK | {events.DeclineCalled, events.RefuseCalled, events.BackedOut}),
}
_ONCE_IDLE = {ShutdownState.DRAINING: Drained(), ShutdownState.STOPPING: Stopped()}

_ABOUT_THE_LINK = {messages.Welcome, messages.TurnAway, messages.Notice, messages.Goodbye}
_NOT_FROM_STRANGERS = {
    *(messages.Decline, messages.Reject, messages.Abandon, messages.GroupFailed),
    *(messages.JoinRequest, messages.Join),
}

_ON_EVENT: dict[type[events.Event], Callable[[EngineContext, Any], None]] = {
    events.OfferCalled: offers.on_offer_called,
    events.PullCalled: pulls.on_pull_called,
    events.CopyCalled: copies.on_copy_called,
    events.LinkCalled: links.on_link_called,
    events.UnlinkCalled: links.on_unlink_called,
    events.ReadyCalled: _on_ready_called,
    events.CancelCalled: _on_cancel_called,
    events.WithdrawCalled: _on_withdraw_called,
    events.DeclineCalled: pulls.on_decline_called,
    events.RefuseCalled: offers.on_refuse_called,
    events.GroupCalled: groups.on_group_called,
    events.BackedOut: groups.on_backed_out,
    events.Collected: groups.on_collected,
    events.CacheClosed: offers.on_cache_closed,
    events.DrainCalled: _on_drain_called,
    events.ShutdownCalled: _on_shutdown_called,
    events.Connected: links.on_connected,
    events.DialFailed: links.on_dial_failed,
    events.Accepted: links.on_accepted,
    events.Received: _on_received,
    events.LookedUp: links.on_looked_up,
    events.LinkBroke: links.on_broken,
    events.DataConnectionBroke: links.on_broken,
    events.Found: _on_found,
    events.Sending: offers.on_sending,
    events.Committed: offers.on_committed,
    events.Forfeited: offers.on_forfeited,
    events.Unpublished: offers.on_unpublished,
    events.Stalled: lambda ctx, stall: None,  # being recorded is all that it is for
    events.SendNeeded: pulls.on_send_needed,
    events.JobEnded: _on_job_ended,
    events.FencePassed: _on_fence_passed,
    events.Tick: _on_tick,
}

_ON_MESSAGE: dict[type[messages.Message], Callable[[EngineContext, Link, Any], None]] = {
    messages.Welcome: links.on_welcome,
    messages.TurnAway: links.on_turn_away,
    messages.Beat: lambda ctx, link, beat: None,  # being heard is all that it is for
    messages.Ping: lambda ctx, link, ping: None,  # The board has answered it.
    messages.Notice: links.on_notice,
    messages.Goodbye: links.on_goodbye,
    # From a receiver.
    messages.Want: offers.on_want,
    messages.Retract: offers.on_retract,
    messages.Follow: offers.on_follow,
    messages.Fetch: offers.on_fetch,
    messages.Confirm: offers.on_confirm,
    messages.PullFailed: offers.on_pull_failed,
    messages.GiveBack: offers.on_give_back,
    messages.Decline: offers.on_decline,
    messages.Reject: offers.on_reject,
    messages.Abandon: offers.on_abandon,
    messages.GroupFailed: offers.on_readers_failed,
    # From a source.
    messages.Describe: pulls.on_describe,
    messages.Forget: pulls.on_forget,
    messages.Queued: pulls.on_queued,
    messages.Grant: pulls.on_grant,
    messages.Confirmed: pulls.on_confirmed,
    messages.Ended: pulls.on_ended,
    messages.Invite: pulls.on_invite,
    messages.Revoke: pulls.on_revoke,
    # From another rank of a group.
    messages.JoinRequest: links.on_join_request,
    messages.Join: links.on_join,
    messages.Vote: groups.on_message,
    messages.Abort: groups.on_message,
    messages.Halt: groups.on_message,
    messages.Decision: groups.on_message,
}

_ON_DUE: dict[type, Callable[[EngineContext, Any], None]] = {
    Link: links.on_due,
    LinkRequest: links.on_request_due,
    Offer: offers.on_due,
    Key: offers.on_key_due,
    Pull: pulls.on_due,
    Invitation: pulls.drop_invitation,
    Member: groups.on_member_due,
    GroupRequest: groups.on_request_due,
}
