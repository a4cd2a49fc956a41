"""The node daemon's core: who gets a slot, who is alive, and what is taken back from those who are not."""

from collections.abc import Iterator

from fsmkv.entities.daemon import (
    ANSWERED,
    IDLE,
    MAX_WORKERS,
    REGISTER_WORKER,
    SUSPICION_SECONDS,
    Assign,
    Beating,
    DaemonCore,
    DaemonEffect,
    DaemonEvent,
    DaemonTick,
    Exited,
    LocksSeen,
    MailboxSeen,
    NodeMember,
    PassOver,
    RefusalCode,
    Requested,
    ResetMailbox,
    Respond,
    Silent,
    SlotSeen,
    Track,
    Unlock,
    Unseen,
    Untrack,
    Vacate,
    VoidResponse,
    WorkerName,
)
from fsmkv.handlers.context import StepContext
from fsmkv.machines.daemon import LivenessState, LivenessTrigger, MailboxState, MailboxTrigger

DaemonContext = StepContext[DaemonCore, DaemonEffect]


def step(core: DaemonCore, now: float, event: DaemonEvent) -> DaemonContext:
    ctx: DaemonContext = StepContext(core, now)
    match event:
        case Requested():
            _on_requested(ctx, event)
        case MailboxSeen():
            _on_mailbox_seen(ctx, event)
        case SlotSeen():
            _on_slot_seen(ctx, event)
        case LocksSeen():
            _on_locks_seen(ctx, event)
        case Silent(member):
            _on_silent(ctx, core.members[member])
        case Beating(member):
            _on_beating(ctx, core.members[member])
        case Unseen():
            _on_unseen(ctx, event)
        case Exited(member):
            _end(ctx, core.members[member], LivenessTrigger.EXIT)
        case DaemonTick():
            _on_mailbox_tick(ctx)
            for each in list(core.members.values()):
                _on_member_tick(ctx, each)
    return ctx


def next_tick(core: DaemonCore) -> float | None:
    """When a `DaemonTick` would next do something."""
    times = [at for member in core.members.values() for at, _ in _member_deadlines(core, member)]
    return min((at for at in (_mailbox_deadline(core), *times) if at is not None), default=None)


# Registrations, and the mailbox through which plain workers make them


def _on_requested(ctx: DaemonContext, request: Requested) -> None:
    mailbox = ctx.core.mailbox
    result = _register(ctx, request)
    if request.name.is_plain:
        is_refused = isinstance(result, RefusalCode)
        ctx.advance(mailbox, MailboxTrigger.SUBMIT)
        ctx.advance(mailbox, MailboxTrigger.REFUSE if is_refused else MailboxTrigger.ANSWER)
        mailbox.word, mailbox.since = ANSWERED, ctx.now
        mailbox.addressee = None if is_refused else _member_in(ctx.core, result).id
    ctx.emit(Respond(request.name, int(result)))


def _register(ctx: DaemonContext, request: Requested) -> int:
    """A slot, or a `RefusalCode`."""
    core, name = ctx.core, request.name
    if request.kind != REGISTER_WORKER:
        return RefusalCode.UNKNOWN_REQUEST
    if name.tgid <= 0:
        return RefusalCode.BAD_TGID
    if request.device not in core.settings.devices:
        return RefusalCode.BAD_DEVICE
    for member in core.members.values():
        if member.name == name and member.slot is not None and (member.uninformed or not name.is_plain):
            member.uninformed = False
            return member.slot
    taken = {member.slot for member in core.members.values()}
    slot = next((slot for slot in range(MAX_WORKERS) if slot not in taken), None)
    if slot is None:
        return RefusalCode.TABLE_FULL
    _admit(ctx, name, slot, LivenessTrigger.REGISTER)
    ctx.emit(Assign(slot, name, request.device))
    return slot


def _member_in(core: DaemonCore, slot: int) -> NodeMember:
    return next(member for member in core.members.values() if member.slot == slot)


def _on_mailbox_seen(ctx: DaemonContext, event: MailboxSeen) -> None:
    mailbox = ctx.core.mailbox
    was_answered = mailbox.state is MailboxState.ANSWERED
    if event.word == IDLE:
        ctx.advance(mailbox, MailboxTrigger.TAKE if was_answered else MailboxTrigger.WITHDRAW)
    elif event.word == ANSWERED:
        ctx.advance(mailbox, MailboxTrigger.INHERIT)
    elif mailbox.state is not MailboxState.PREPARING:  # a value with no meaning expires like a claim
        ctx.advance(mailbox, MailboxTrigger.CLAIM)
    mailbox.word, mailbox.since, mailbox.addressee = event.word, ctx.now, None
    if was_answered and any(member.uninformed for member in ctx.core.members.values()):
        ctx.emit(VoidResponse())


def _mailbox_deadline(core: DaemonCore) -> float | None:
    return None if core.mailbox.state is MailboxState.IDLE else core.mailbox.since + core.settings.patience


def _on_mailbox_tick(ctx: DaemonContext) -> None:
    mailbox = ctx.core.mailbox
    if (due := _mailbox_deadline(ctx.core)) is None or ctx.now < due:
        return
    if mailbox.addressee in ctx.core.members:
        ctx.core.members[mailbox.addressee].uninformed = True
    ctx.advance(mailbox, MailboxTrigger.EXPIRE)
    ctx.emit(ResetMailbox(mailbox.word))
    mailbox.word, mailbox.addressee = IDLE, None


# A member's life


def _admit(ctx: DaemonContext, name: WorkerName, slot: int | None, trigger: LivenessTrigger) -> NodeMember:
    core = ctx.core
    core.last_number += 1
    member = core.members[core.last_number] = NodeMember(core.last_number, name, slot, ctx.now)
    ctx.advance(member, trigger)
    ctx.emit(Track(member.id, name, slot if trigger is LivenessTrigger.ADOPT else None))
    return member


def _on_slot_seen(ctx: DaemonContext, event: SlotSeen) -> None:
    for member in [each for each in ctx.core.members.values() if each.slot == event.slot]:
        _drop(ctx, member, LivenessTrigger.LEAVE)
    if event.name:
        member = _admit(ctx, event.name, event.slot, LivenessTrigger.ADOPT)
        member.silent_since -= event.silent_for
        member.uninformed = event.is_asking


def _on_locks_seen(ctx: DaemonContext, event: LocksSeen) -> None:
    """Accounts for what no member explains. A daemon killed between two effects leaves such things."""
    members = list(ctx.core.members.values())
    for member in members:
        if member.slot is None and member.name.tgid not in event.holders:
            _drop(ctx, member, LivenessTrigger.LEAVE)
    for name in event.at_gates:
        if all(member.name != name for member in members):
            _unlock(ctx, name)
    explained = {name.tgid for name in event.at_gates} | {member.name.tgid for member in members}
    for tgid in sorted(set(event.holders) - explained):
        _admit(ctx, WorkerName(tgid), None, LivenessTrigger.INTRUDE)


def _on_silent(ctx: DaemonContext, member: NodeMember) -> None:
    ctx.advance(member, LivenessTrigger.SILENCE)
    member.silent_since = ctx.now - SUSPICION_SECONDS


def _on_beating(ctx: DaemonContext, member: NodeMember) -> None:
    was_stalled = member.state is LivenessState.STALLED
    ctx.advance(member, LivenessTrigger.BEAT)
    member.uninformed = False
    if was_stalled:
        _publish_stalled(ctx)


def _on_unseen(ctx: DaemonContext, event: Unseen) -> None:
    """It is dead, or in a PID namespace that the daemon cannot see into. Only its heartbeat can tell."""
    member = ctx.core.members[event.member]
    member.unseen = True
    if not event.is_beating and ctx.now >= member.silent_since + ctx.core.settings.patience:
        _end(ctx, member, LivenessTrigger.VANISH)


def _member_deadlines(core: DaemonCore, member: NodeMember) -> Iterator[tuple[float, LivenessTrigger]]:
    if member.state is LivenessState.SUSPECT:
        trigger = LivenessTrigger.VANISH if member.unseen else LivenessTrigger.STALL
        yield member.silent_since + core.settings.patience, trigger
    if member.state is not LivenessState.ALIVE and core.settings.evict_after is not None:
        yield member.silent_since + core.settings.evict_after, LivenessTrigger.EVICT


def _on_member_tick(ctx: DaemonContext, member: NodeMember) -> None:
    due = [trigger for at, trigger in _member_deadlines(ctx.core, member) if at <= ctx.now]
    if due == [LivenessTrigger.STALL]:
        ctx.advance(member, LivenessTrigger.STALL)
        _publish_stalled(ctx)
    elif due:
        _end(ctx, member, due[-1])


def _end(ctx: DaemonContext, member: NodeMember, trigger: LivenessTrigger) -> None:
    """Take back all that a member has: its slot, its locks, and its answer in the mailbox."""
    # The slot goes first: a worker that still runs checks it after taking a lock, and then lets go.
    if member.slot is not None:
        ctx.emit(Vacate(member.slot))
    _drop(ctx, member, trigger)
    _unlock(ctx, member.name)
    mailbox = ctx.core.mailbox
    if mailbox.state is MailboxState.ANSWERED and mailbox.addressee == member.id:
        ctx.advance(mailbox, MailboxTrigger.ABANDON)
        ctx.emit(ResetMailbox(mailbox.word))
        mailbox.word, mailbox.addressee = IDLE, None


def _drop(ctx: DaemonContext, member: NodeMember, trigger: LivenessTrigger) -> None:
    was_stalled = member.state is LivenessState.STALLED
    ctx.advance(member, trigger)
    del ctx.core.members[member.id]
    ctx.emit(Untrack(member.id))
    if was_stalled:
        _publish_stalled(ctx)


def _unlock(ctx: DaemonContext, name: WorkerName) -> None:
    """Gates tell two workers with tickets apart. Nothing tells a plain one from its namesake."""
    namesakes = [member.name for member in ctx.core.members.values() if member.name.tgid == name.tgid]
    ctx.emit(Unlock(name, any(name.is_plain or other.is_plain for other in namesakes)))


def _publish_stalled(ctx: DaemonContext) -> None:
    stalled = (each.slot for each in ctx.core.members.values() if each.state is LivenessState.STALLED)
    ctx.emit(PassOver(tuple(slot for slot in stalled if slot is not None)))
