"""Registrations, and the mailbox through which plain workers make them."""

from fsmkv.entities.daemon import (
    ANSWERED,
    IDLE,
    MAX_WORKERS,
    REGISTER_WORKER,
    Answer,
    Assign,
    Core,
    MailboxSeen,
    Member,
    Refusal,
    Requested,
    ResetMailbox,
    VoidResponse,
)
from fsmkv.handlers.sharing import members
from fsmkv.handlers.sharing.members import Turn
from fsmkv.machines.liveness import LivenessTrigger
from fsmkv.machines.mailbox import MailboxState, MailboxTrigger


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


def on_tick(turn: Turn) -> None:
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
    members.admit(turn, name, slot, LivenessTrigger.REGISTER)
    turn.emit(Assign(slot, name, request.device))
    return slot


def _member_in(core: Core, slot: int) -> Member:
    return next(member for member in core.members.values() if member.slot == slot)
