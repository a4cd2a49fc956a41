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
    Link,
    LinkRequest,
    Member,
    Offer,
    Pull,
    PullSource,
)
from fsmkv.errors import Error
from fsmkv.handlers import copies, fences, reasons
from fsmkv.handlers.cancelling import cancel
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.groups import ballots, joining, losses, seats, tallies
from fsmkv.handlers.links import caches, heartbeats, linking, unlinking
from fsmkv.handlers.receiving import invitations, pull_endings, pulls
from fsmkv.handlers.sending import offer_endings, offers, readers
from fsmkv.machines.link import CLIENT_LINK, UNCONNECTED, LinkState, LinkTrigger


def step(core: Core, now: float, event: events.Event) -> EngineContext:
    """Apply an event. A caller's mistake raises `Error`, and leaves the core as it was."""
    kind: Any = type(event)
    if core.closing and kind in (_ANY_WORK if core.shut_down else _NEW_WORK):
        raise Error("the engine is closed")
    turn = EngineContext(core, now)
    if kind in _TRANSFER_CALLS and event.group:  # type: ignore[attr-defined]
        ballots.on_call(turn, event, _ON_EVENT[kind])  # type: ignore[arg-type]
    else:
        _ON_EVENT[kind](turn, event)
    while turn.reports or turn.to_itself or turn.maybe_idle:
        _follow_up(turn)
    if (due := core.timers.earliest()) < core.wake_at:
        core.wake_at = due
        turn.emit(Wake(due))
    if core.closing and not (core.operations or core.group_requests or core.links_coming_up):
        turn.emit(Stopped() if core.shut_down else Drained())
    return turn


def _follow_up(turn: EngineContext) -> None:
    """What would surprise a handler in the middle of its work waits until it is done."""
    if turn.reports:
        report = turn.reports.pop(0)
        if ballot := turn.core.group_requests.get(report.operation):
            ballots.on_reported(turn, ballot, report)
    elif turn.to_itself:
        seat, motion = turn.to_itself.pop(0)
        _ON_MOTION[type(motion)](turn, seat, motion)
    else:
        unlinking.close_if_idle(turn, turn.maybe_idle.popitem()[1])


def _on_motion(turn: EngineContext, link: Link, motion: messages.GroupMessage) -> None:
    seat = seats.sender(link, motion, is_for_rank_0=isinstance(motion, messages.Vote | messages.Abort))
    _ON_MOTION[type(motion)](turn, seat, motion)


def _on_received(turn: EngineContext, event: events.Received) -> None:
    link = turn.core.links.get(event.link)
    if link is None or link.state in UNCONNECTED:
        turn.late(CLIENT_LINK, LinkState.CLOSED, LinkTrigger.MESSAGE, event.link)
        return
    heartbeats.heard(turn, link)
    kind = type(event.message)
    if kind in _NOT_FOR_STRANGERS and link.peer and link.peer.is_stranger:
        return
    try:
        if kind not in _ABOUT_THE_LINK:
            turn.advance_for_peer(link, LinkTrigger.MESSAGE)
        _ON_MESSAGE[kind](turn, link, event.message)
    except messages.ProtocolError as violation:
        unlinking.on_violation(turn, link, str(violation))


def _on_pull_called(turn: EngineContext, call: events.PullCalled) -> None:
    if call.sources:
        pulls.on_pull_called(turn, call)
    else:
        invitations.on_expect_called(turn, call)


def _on_ready_called(turn: EngineContext, call: events.ReadyCalled) -> None:
    match turn.core.operations.get(call.operation):
        case Offer() as offer:
            offers.on_ready(turn, offer, call)
        case Pull() as pull:
            pulls.on_ready(turn, pull, call)


def _on_cancel_called(turn: EngineContext, call: events.CancelCalled) -> None:
    record = turn.core.record_of(call.operation)
    if isinstance(record, GroupRequest):
        ballots.object_to(turn, record, reasons.CANCELLED)
    elif record:
        cancel(turn, record, reasons.CANCELLED)


def _on_job_ended(turn: EngineContext, event: events.JobEnded) -> None:
    match turn.core.jobs.pop(event.job):
        case PullSource() as feed:
            pulls.on_job_ended(turn, feed, event)
        case Offer() as offer:
            offer_endings.on_send_ended(turn, offer, event)
        case Copy() as copy:
            copies.on_job_ended(turn, copy, event)


def _on_fence_passed(turn: EngineContext, event: events.FencePassed) -> None:
    match turn.core.fences.pop(event.fence, None):
        case Offer() | Pull() | Copy() as record if event.failure is not None:
            cancel(turn, record, Result(Status.FAILED, f"its event failed: {event.failure}"))
        case Offer() as offer if fences.pass_through(offer, event.fence):
            offers.on_declared(turn, offer)
        case Pull() as pull if fences.pass_through(pull, event.fence):
            pulls.on_declared(turn, pull)
        case Copy() as copy:
            copies.start(turn, copy)


def _on_tick(turn: EngineContext, _: events.Tick) -> None:
    turn.core.wake_at = NEVER
    while record := turn.core.timers.pop_due(turn.now):
        _ON_DUE[type(record)](turn, record)


def _on_drain_called(turn: EngineContext, _: events.DrainCalled) -> None:
    """No more will be offered or expected, so peers that wait for that are told at once."""
    core = turn.core
    core.closing = True
    for offer in [offer for offer in core.offers.values() if not offer.operation]:
        for reader in list(offer.readers):
            readers.turn_away(turn, reader, readers.CLOSING)
    for key, held in core.invitations.items():
        for invitation in held.values():
            if not invitation.revoked and key not in core.pulls:
                invitations.turn_down(turn, invitation.link, key)


def _on_shutdown_called(turn: EngineContext, _: events.ShutdownCalled) -> None:
    core = turn.core
    core.closing = core.shut_down = True
    for operation in list(core.operations.values()):
        cancel(turn, operation, reasons.SHUT_DOWN)
    for link in list(core.links.values()):
        unlinking.close(turn, link, LinkTrigger.FORCE, Result(Status.PEER_LOST, "the engine was closed"))


_TRANSFER_CALLS = set(get_args(events.TransferCall))
_NEW_WORK = {*_TRANSFER_CALLS, events.LinkCalled, events.UnlinkCalled, events.GroupCalled}
_ANY_WORK = _NEW_WORK | {events.DeclineCalled, events.RefuseCalled, events.BackedOut}
_ABOUT_THE_LINK = {messages.Welcome, messages.TurnAway, messages.Notice, messages.Goodbye}
_NOT_FOR_STRANGERS = {messages.Decline, messages.Abandon, messages.JoinRequest, messages.Join}

_ON_EVENT: dict[type[events.Event], Callable[[EngineContext, Any], None]] = {
    events.OfferCalled: offers.on_offer_called,
    events.PullCalled: _on_pull_called,
    events.CopyCalled: copies.on_copy_called,
    events.LinkCalled: linking.on_link_called,
    events.UnlinkCalled: unlinking.on_unlink_called,
    events.ReadyCalled: _on_ready_called,
    events.CancelCalled: _on_cancel_called,
    events.DeclineCalled: pulls.on_decline_called,
    events.RefuseCalled: offers.on_refuse_called,
    events.GroupCalled: joining.on_group_called,
    events.BackedOut: ballots.on_backed_out,
    events.Collected: ballots.on_collected,
    events.CacheClosed: caches.on_cache_closed,
    events.DrainCalled: _on_drain_called,
    events.ShutdownCalled: _on_shutdown_called,
    events.Connected: linking.on_connected,
    events.DialFailed: linking.on_dial_failed,
    events.Accepted: linking.on_accepted,
    events.Received: _on_received,
    events.LookedUp: unlinking.on_looked_up,
    events.LinkBroke: linking.on_broken,
    events.PathBroke: linking.on_broken,
    events.SendNeeded: pulls.on_send_needed,
    events.JobEnded: _on_job_ended,
    events.FencePassed: _on_fence_passed,
    events.Tick: _on_tick,
}

_ON_MOTION: dict[type[messages.Message], Callable[[EngineContext, Member, Any], None]] = {
    messages.Vote: tallies.on_vote,
    messages.Abort: tallies.on_veto,
    messages.Halt: ballots.on_halt,
    messages.Decision: ballots.on_decision,
}

_ON_MESSAGE: dict[type[messages.Message], Callable[[EngineContext, Link, Any], None]] = {
    messages.Welcome: linking.on_welcome,
    messages.TurnAway: linking.on_turn_away,
    messages.Beat: lambda turn, link, beat: None,  # being heard is all that it is for
    messages.Ping: heartbeats.on_ping,
    messages.Notice: unlinking.on_notice,
    messages.Goodbye: unlinking.on_goodbye,
    messages.Describe: caches.on_describe,
    messages.Forget: caches.on_forget,
    messages.Invite: invitations.on_invite,
    messages.Revoke: invitations.on_revoke,
    messages.Decline: offers.on_decline,
    messages.Abandon: offers.on_abandon,
    messages.Want: readers.on_want,
    messages.Retract: readers.on_retract,
    messages.Follow: readers.on_follow,
    messages.Grant: pulls.on_grant,
    messages.Fetch: readers.on_fetch,
    messages.Confirm: readers.on_confirm,
    messages.Confirmed: pulls.on_confirmed,
    messages.Ended: pulls.on_ended,
    messages.Withdraw: readers.on_withdraw,
    messages.JoinRequest: joining.on_summon,
    messages.Join: joining.on_enrol,
    **dict.fromkeys(_ON_MOTION, _on_motion),
}

_ON_DUE: dict[type, Callable[[EngineContext, Any], None]] = {
    Link: linking.on_due,
    LinkRequest: unlinking.on_request_due,
    Offer: offers.on_due,
    Pull: pull_endings.on_due,
    Invitation: invitations.drop,
    Member: losses.on_due,
    GroupRequest: ballots.on_due,
}
