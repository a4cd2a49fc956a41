"""A worker's two ways to a slot.

The mailbox takes four stores from a worker, and none can be made conditional on its still being the
worker's turn. So under fsmkv's daemon the whole request is one word, swapped in at once, and the answer is
the worker's name in a slot: a worker that stops anywhere blocks nobody, and spoils nothing when it resumes.
"""

from fsmkv.entities.daemon import (
    ANSWERED,
    HEARTBEAT_SECONDS,
    IDLE,
    MAX_WORKERS,
    PATIENCE_SECONDS,
    PREPARING,
    REGISTER_WORKER,
    REQUESTED,
    Name,
    Refusal,
)
from fsmkv.errors import Error
from fsmkv.node.sharing import offsets
from fsmkv.node.sharing.errors import DaemonLostError
from fsmkv.node.sharing.segment import DAEMON, Segment

_POLL_SECONDS = HEARTBEAT_SECONDS / 4
_NAP_SECONDS = 10 * HEARTBEAT_SECONDS
# A plain worker that died unseen keeps its slot for the daemon's patience.
_ROOM_SECONDS = 2 * PATIENCE_SECONDS


def register(segment: Segment, tgid: int, device: int, timeout: float) -> tuple[Name, int]:
    deadline = segment.now() + timeout
    if not segment.is_extended:
        return Name(tgid), through_the_mailbox(segment, tgid, device, deadline)
    while not segment.announce(ticket := 1 + segment.draw(offsets.TICKETS) % offsets.MOST_TICKETS):
        pass
    name = Name(tgid, ticket)
    return name, _with_a_ticket(segment, name, device, deadline)


def _with_a_ticket(segment: Segment, name: Name, device: int, deadline: float) -> int:
    """A refusal may be stale by the time that it is read, so a full table is asked about again."""
    last_ask_at = segment.now() + _ROOM_SECONDS
    while True:
        is_last = segment.now() >= last_ask_at
        response = _ask(segment, name, device, deadline)
        if response >= 0:
            return response
        if response != Refusal.TABLE_FULL or is_last or _is_full_of_ours(segment):
            raise _refusal(segment, response, device)
        segment.words.wait(offsets.TICKETED_REQUEST, 0, _NAP_SECONDS)
        if segment.now() + _NAP_SECONDS >= deadline:
            raise _refusal(segment, response, device)
        segment.words.compare_and_swap64(offsets.TICKETED_REFUSAL, name.ticket << 32 | -response, 0)


def _ask(segment: Segment, name: Name, device: int, deadline: float) -> int:
    """A slot, or a `Refusal`."""
    words, request = segment.words, offsets.pack_request(name, device)
    while True:
        pending = words.load64(offsets.TICKETED_REQUEST)  # first, since the daemon clears it last
        for slot, owner in segment.owners().items():
            if owner == offsets.pack_name(name):
                return slot
        ticket, reason = divmod(words.load64(offsets.TICKETED_REFUSAL), 1 << 32)
        if ticket == name.ticket:
            return -reason
        require_daemon(segment)
        _require_time(segment, deadline)
        if not pending and words.compare_and_swap64(offsets.TICKETED_REQUEST, 0, pending := request):
            segment.ring(offsets.DOORBELL)
        words.wait(offsets.TICKETED_REQUEST, offsets.signed(pending, 32), _NAP_SECONDS)


def through_the_mailbox(segment: Segment, tgid: int, device: int, deadline: float) -> int:
    words = segment.words
    while not words.compare_and_swap64(offsets.MAILBOX, IDLE, PREPARING):
        _require_time(segment, deadline)
        words.wait(offsets.MAILBOX, words.load32(offsets.MAILBOX), _POLL_SECONDS)
    try:
        words.store32(offsets.REQUEST_TYPE, REGISTER_WORKER)
        words.store32(offsets.REQUEST_TGID, tgid)
        words.store64(offsets.REQUEST_DEVICE, device)
        words.store64(offsets.MAILBOX, REQUESTED)
        while (state := words.load64(offsets.MAILBOX)) != ANSWERED:
            _require_time(segment, deadline)
            words.wait(offsets.MAILBOX, offsets.signed(state, 32), _POLL_SECONDS)
        response = offsets.signed(words.load64(offsets.RESPONSE), 64)
    finally:
        words.store64(offsets.MAILBOX, IDLE)
    if not 0 <= response < MAX_WORKERS or words.load32(offsets.OWNERS[response]) != tgid:
        raise Error(f"the daemon of {segment.name} refused the registration, with the response {response}")
    return response


def require_daemon(segment: Segment) -> None:
    if not segment.is_announced(DAEMON):
        raise DaemonLostError(f"the daemon of {segment.name} is gone: start `fsmkv daemon` again")


def _is_full_of_ours(segment: Segment) -> bool:
    owners = segment.owners().values()
    return sum(bool(offsets.unpack_name(owner).ticket) for owner in owners) == MAX_WORKERS


def _require_time(segment: Segment, deadline: float) -> None:
    if segment.now() >= deadline:
        raise DaemonLostError(f"the daemon of {segment.name} did not answer in time")


def _refusal(segment: Segment, response: int, device: int) -> Error:
    if response == Refusal.TABLE_FULL:
        return Error(f"{segment.name} already has {MAX_WORKERS} workers, which is the limit")
    return Error(f"the daemon of {segment.name} has no pool on device {device}")
