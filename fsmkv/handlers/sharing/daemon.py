"""The entry to the daemon's core."""

from fsmkv.entities.daemon import (
    Beating,
    Core,
    Event,
    Exited,
    LocksSeen,
    MailboxSeen,
    Requested,
    Silent,
    SlotSeen,
    Tick,
    Unseen,
)
from fsmkv.handlers.context import StepContext
from fsmkv.handlers.sharing import members, requests
from fsmkv.handlers.sharing.members import Turn
from fsmkv.machines.liveness import LivenessTrigger


def step(core: Core, now: float, event: Event) -> Turn:
    turn: Turn = StepContext(core, now)
    match event:
        case Requested():
            requests.on_requested(turn, event)
        case MailboxSeen():
            requests.on_mailbox_seen(turn, event)
        case SlotSeen():
            members.on_slot_seen(turn, event)
        case LocksSeen():
            members.on_locks_seen(turn, event)
        case Silent(member):
            members.on_silent(turn, core.members[member])
        case Beating(member):
            members.on_beating(turn, core.members[member])
        case Unseen():
            members.on_unseen(turn, event)
        case Exited(member):
            members.end(turn, core.members[member], LivenessTrigger.EXIT)
        case Tick():
            requests.on_tick(turn)
            for each in list(core.members.values()):
                members.on_tick(turn, each)
    return turn


def next_tick(core: Core) -> float | None:
    times = [at for member in core.members.values() for at, _ in members.deadlines(core, member)]
    return min((at for at in (requests.deadline(core), *times) if at is not None), default=None)
