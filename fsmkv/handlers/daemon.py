"""The entry to the daemon's core."""

from collections.abc import Iterator

from fsmkv.entities.daemon import (
    ANSWERED,
    IDLE,
    MAX_WORKERS,
    REGISTER_WORKER,
    SUSPICION_SECONDS,
    Answer,
    Assign,
    Beating,
    Core,
    Effect,
    Event,
    Exited,
    Follow,
    Forget,
    LocksSeen,
    MailboxSeen,
    Member,
    Name,
    PassOver,
    Refusal,
    Requested,
    ResetMailbox,
    Silent,
    SlotSeen,
    Tick,
    Unlock,
    Unseen,
    Vacate,
    VoidResponse,
)
from fsmkv.handlers.context import StepContext
from fsmkv.machines.daemon import LivenessState, LivenessTrigger, MailboxState, MailboxTrigger

# Who is alive, and what is taken back from those who are not.


Turn = StepContext[Core, Effect]


def admit(turn: Turn, name: Name, slot: int | None, trigger: LivenessTrigger) -> Member:
    core = turn.core
    core.last_number += 1
    member = core.members[core.last_number] = Member(core.last_number, name, slot, turn.now)
    turn.advance(member, trigger)
    turn.emit(Follow(member.id, name, slot if trigger is LivenessTrigger.ADOPT else None))
    return member


def on_slot_seen(turn: Turn, event: SlotSeen) -> None:
    for member in [each for each in turn.core.members.values() if each.slot == event.slot]:
        _drop(turn, member, LivenessTrigger.LEAVE)
    if event.name:
        member = admit(turn, event.name, event.slot, LivenessTrigger.ADOPT)
        member.silent_since -= event.silent_for
        member.uninformed = event.is_asking


def on_locks_seen(turn: Turn, event: LocksSeen) -> None:
    """Accounts for what no member explains. A daemon killed between two effects leaves such things."""
    members = list(turn.core.members.values())
    for member in members:
        if member.slot is None and member.name.tgid not in event.holders:
            _drop(turn, member, LivenessTrigger.LEAVE)
    for name in event.at_gates:
        if all(member.name != name for member in members):
            _unlock(turn, name)
    explained = {name.tgid for name in event.at_gates} | {member.name.tgid for member in members}
    for tgid in sorted(set(event.holders) - explained):
        admit(turn, Name(tgid), None, LivenessTrigger.INTRUDE)


def on_silent(turn: Turn, member: Member) -> None:
    turn.advance(member, LivenessTrigger.SILENCE)
    member.silent_since = turn.now - SUSPICION_SECONDS


def on_beating(turn: Turn, member: Member) -> None:
    was_stalled = member.state is LivenessState.STALLED
    turn.advance(member, LivenessTrigger.BEAT)
    member.uninformed = False
    if was_stalled:
        _publish_the_stalled(turn)


def on_unseen(turn: Turn, event: Unseen) -> None:
    """It is dead, or in a PID namespace that the daemon cannot see into. Only its heartbeat can tell."""
    member = turn.core.members[event.member]
    member.unseen = True
    if not event.is_beating and turn.now >= member.silent_since + turn.core.settings.patience:
        end(turn, member, LivenessTrigger.VANISH)


def deadlines(core: Core, member: Member) -> Iterator[tuple[float, LivenessTrigger]]:
    if member.state is LivenessState.SUSPECT:
        trigger = LivenessTrigger.VANISH if member.unseen else LivenessTrigger.STALL
        yield member.silent_since + core.settings.patience, trigger
    if member.state is not LivenessState.ALIVE and core.settings.evict_after is not None:
        yield member.silent_since + core.settings.evict_after, LivenessTrigger.EVICT


def on_member_tick(turn: Turn, member: Member) -> None:
    due = [trigger for at, trigger in deadlines(turn.core, member) if at <= turn.now]
    if due == [LivenessTrigger.STALL]:
        turn.advance(member, LivenessTrigger.STALL)
        _publish_the_stalled(turn)
    elif due:
        end(turn, member, due[-1])


def end(turn: Turn, member: Member, trigger: LivenessTrigger) -> None:
    # The slot goes first: a worker that still runs checks it after taking a lock, and then lets go.
    if member.slot is not None:
        turn.emit(Vacate(member.slot))
    _drop(turn, member, trigger)
    _unlock(turn, member.name)
    mailbox = turn.core.mailbox
    if mailbox.state is MailboxState.ANSWERED and mailbox.addressee == member.id:
        turn.advance(mailbox, MailboxTrigger.ABANDON)
        turn.emit(ResetMailbox(mailbox.word))
        mailbox.word, mailbox.addressee = IDLE, None


def _drop(turn: Turn, member: Member, trigger: LivenessTrigger) -> None:
    was_stalled = member.state is LivenessState.STALLED
    turn.advance(member, trigger)
    del turn.core.members[member.id]
    turn.emit(Forget(member.id))
    if was_stalled:
        _publish_the_stalled(turn)


def _unlock(turn: Turn, name: Name) -> None:
    """Gates tell two workers with tickets apart. Nothing tells a plain one from its namesake."""
    namesakes = [member.name for member in turn.core.members.values() if member.name.tgid == name.tgid]
    turn.emit(Unlock(name, any(not (name.ticket and other.ticket) for other in namesakes)))


def _publish_the_stalled(turn: Turn) -> None:
    stalled = (each.slot for each in turn.core.members.values() if each.state is LivenessState.STALLED)
    turn.emit(PassOver(tuple(slot for slot in stalled if slot is not None)))


# Registrations, and the mailbox through which plain workers make them.


def on_requested(turn: Turn, request: Requested) -> None:
    mailbox = turn.core.mailbox
    result = _register(turn, request)
    if not request.name.ticket:
        is_refused = isinstance(result, Refusal)
        turn.advance(mailbox, MailboxTrigger.SUBMIT)
        turn.advance(mailbox, MailboxTrigger.REFUSE if is_refused else MailboxTrigger.ANSWER)
        mailbox.word, mailbox.since = ANSWERED, turn.now
        mailbox.addressee = None if is_refused else _member_in(turn.core, result).id
    turn.emit(Answer(request.name, int(result)))


def on_mailbox_seen(turn: Turn, event: MailboxSeen) -> None:
    mailbox = turn.core.mailbox
    was_answered = mailbox.state is MailboxState.ANSWERED
    if event.word == IDLE:
        turn.advance(mailbox, MailboxTrigger.TAKE if was_answered else MailboxTrigger.WITHDRAW)
    elif event.word == ANSWERED:
        turn.advance(mailbox, MailboxTrigger.INHERIT)
    elif mailbox.state is not MailboxState.PREPARING:  # a value with no meaning expires like a claim
        turn.advance(mailbox, MailboxTrigger.CLAIM)
    mailbox.word, mailbox.since, mailbox.addressee = event.word, turn.now, None
    if was_answered and any(member.uninformed for member in turn.core.members.values()):
        turn.emit(VoidResponse())


def deadline(core: Core) -> float | None:
    return None if core.mailbox.state is MailboxState.IDLE else core.mailbox.since + core.settings.patience


def on_mailbox_tick(turn: Turn) -> None:
    mailbox = turn.core.mailbox
    if (due := deadline(turn.core)) is None or turn.now < due:
        return
    if mailbox.addressee in turn.core.members:
        turn.core.members[mailbox.addressee].uninformed = True
    turn.advance(mailbox, MailboxTrigger.EXPIRE)
    turn.emit(ResetMailbox(mailbox.word))
    mailbox.word, mailbox.addressee = IDLE, None


def _register(turn: Turn, request: Requested) -> int:
    """A slot, or a `Refusal`."""
    core, name = turn.core, request.name
    if request.kind != REGISTER_WORKER:
        return Refusal.UNKNOWN_REQUEST
    if name.tgid <= 0:
        return Refusal.BAD_TGID
    if request.device not in core.settings.devices:
        return Refusal.BAD_DEVICE
    for member in core.members.values():
        if member.name == name and member.slot is not None and (name.ticket or member.uninformed):
            member.uninformed = False
            return member.slot
    taken = {member.slot for member in core.members.values()}
    slot = next((slot for slot in range(MAX_WORKERS) if slot not in taken), None)
    if slot is None:
        return Refusal.TABLE_FULL
    admit(turn, name, slot, LivenessTrigger.REGISTER)
    turn.emit(Assign(slot, name, request.device))
    return slot


def _member_in(core: Core, slot: int) -> Member:
    return next(member for member in core.members.values() if member.slot == slot)


def step(core: Core, now: float, event: Event) -> Turn:
    turn: Turn = StepContext(core, now)
    match event:
        case Requested():
            on_requested(turn, event)
        case MailboxSeen():
            on_mailbox_seen(turn, event)
        case SlotSeen():
            on_slot_seen(turn, event)
        case LocksSeen():
            on_locks_seen(turn, event)
        case Silent(member):
            on_silent(turn, core.members[member])
        case Beating(member):
            on_beating(turn, core.members[member])
        case Unseen():
            on_unseen(turn, event)
        case Exited(member):
            end(turn, core.members[member], LivenessTrigger.EXIT)
        case Tick():
            on_mailbox_tick(turn)
            for each in list(core.members.values()):
                on_member_tick(turn, each)
    return turn


def next_tick(core: Core) -> float | None:
    times = [at for member in core.members.values() for at, _ in deadlines(core, member)]
    return min((at for at in (deadline(core), *times) if at is not None), default=None)
