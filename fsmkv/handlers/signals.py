"""The entry point of a relay's core: one event in, its steps and effects out."""

from collections.abc import Callable
from typing import Any

from fsmkv.entities import signals
from fsmkv.entities.outcome import Status
from fsmkv.entities.signals import (
    HALF_THE_STEPS,
    MAX_CHUNKS_REMEMBERED,
    MAX_FOLLOWED_REQUESTS,
    STEPS,
    UNSET,
    Core,
    Declare,
    Effect,
    Finish,
    MessageRead,
    ProducerFound,
    Request,
    Sighting,
    SlotFollowed,
    StepFollowed,
    WordsRead,
)
from fsmkv.errors import Error
from fsmkv.handlers.context import StepContext
from fsmkv.machines.signals import LAYER_SIGNAL, SignalState, SignalTrigger

# How a followed request begins, advances and ends, whichever way its signals come.


Turn = StepContext[Core, Effect]

_STATUSES = {
    SignalTrigger.STALE: Status.EXPIRED,
    SignalTrigger.MISFIT: Status.INVALID,
    SignalTrigger.PRODUCER_LOST: Status.PEER_LOST,
    SignalTrigger.SILENCE: Status.TIMEOUT,
    SignalTrigger.DROP: Status.CANCELLED,
}


def begin(turn: Turn, request: Request) -> None:
    if len(turn.core.requests) >= MAX_FOLLOWED_REQUESTS:
        raise Error(f"the relay already follows {MAX_FOLLOWED_REQUESTS:,} requests, which is the limit")
    turn.core.requests[request.id] = request
    turn.advance(request, SignalTrigger.FOLLOW)


def is_open(turn: Turn, request: Request) -> bool:
    return request.id in turn.core.requests


def declare(turn: Turn, request: Request, trigger: SignalTrigger, end: int | None) -> None:
    turn.advance(request, trigger)
    turn.emit(Declare(request.id, request.layers, end, last=False))


def complete(turn: Turn, request: Request) -> None:
    turn.advance(request, SignalTrigger.WRITTEN)
    turn.emit(Declare(request.id, turn.core.settings.layers, request.end, request.last))
    _finish(turn, request, Status.OK, f"Every layer of {request.key!r} was signalled.")


def fail(turn: Turn, request: Request, trigger: SignalTrigger, cause: str) -> None:
    turn.advance(request, trigger)
    _finish(turn, request, _STATUSES[trigger], f"The signals for {request.key!r} stopped: {cause}.")


def fail_all(turn: Turn, trigger: SignalTrigger, cause: str) -> None:
    for request in list(turn.core.requests.values()):
        fail(turn, request, trigger, cause)


def _finish(turn: Turn, request: Request, status: Status, reason: str) -> None:
    del turn.core.requests[request.id]
    turn.emit(Finish(request.id, status, reason))


# Requests that are stamped with a step. That a later step has begun means that theirs is written.


def on_step_followed(turn: Turn, call: StepFollowed) -> None:
    core = turn.core
    nearest = core.step + (call.step - core.step + HALF_THE_STEPS) % STEPS - HALF_THE_STEPS
    request = Request(call.request, call.key, turn.now, call.end, call.last, step=nearest)
    begin(turn, request)
    if nearest >= core.first_step or not core.lost:
        _catch_up_with_words(turn, request)
    if core.lost and is_open(turn, request):
        fail(turn, request, SignalTrigger.PRODUCER_LOST, core.lost)


def on_words_read(turn: Turn, words: WordsRead) -> None:
    core = turn.core
    core.heard_at = turn.now
    if core.lost:  # a stranger is writing, so a stamp may now be one of theirs
        core.first_step = core.step + 1
        return
    if not 0 <= words.step < STEPS:
        if not core.is_unset:
            _renumber(turn, UNSET)
        return
    ahead = (words.step - core.step) % STEPS
    if ahead > HALF_THE_STEPS:
        _renumber(turn, words.step)
    elif ahead:
        core.step, core.layers = core.step + ahead, 0
    core.is_unset = False
    if words.layer >= 0:  # it is also unset between the two writes that end a step
        core.layers = words.layer + 1
    for request in list(core.requests.values()):
        _catch_up_with_words(turn, request)


def on_producer_found(turn: Turn, found: ProducerFound) -> None:
    core = turn.core
    core.lost = None
    _move_to(turn, found.step if 0 <= found.step < STEPS else UNSET)
    begun = 0 if core.is_unset else (found.step + 1 - found.first) % STEPS
    core.first_step = core.step + 1 - begun
    for request in list(core.requests.values()):
        _catch_up_with_words(turn, request)


def _renumber(turn: Turn, word: int) -> None:
    """Steps never go back, so someone has started the count again, and earlier stamps mean nothing."""
    core = turn.core
    fail_all(turn, SignalTrigger.STALE, f"the step word went from {core.step % STEPS} back to {word}")
    _move_to(turn, word)
    core.first_step = core.step + core.is_unset


def _move_to(turn: Turn, word: int) -> None:
    core = turn.core
    core.step += (word - core.step) % STEPS
    core.layers, core.is_unset = 0, word == UNSET


def _catch_up_with_words(turn: Turn, request: Request) -> None:
    core, step = turn.core, request.step
    if step is None or step > core.step:
        return
    if step < core.first_step:
        cause = f"step {step % STEPS} was before the producer started or the count began again"
        fail(turn, request, SignalTrigger.STALE, cause)
    elif step < core.step or core.layers >= core.settings.layers:
        complete(turn, request)
    elif core.layers < request.layers:
        cause = f"the layer word went from {request.layers - 1} back to {core.layers - 1} within its step"
        fail(turn, request, SignalTrigger.MISFIT, cause)
    elif core.layers > request.layers:
        request.layers = core.layers
        declare(turn, request, SignalTrigger.LAYER, request.end)


# Requests that hold a batch slot.
#
# A message names slots and not requests, and slots are reused. So a signal counts only if it was
# surely sent after the request was given its slot. Each implies those before it, so any may be skipped.


def on_slot_followed(turn: Turn, call: SlotFollowed) -> None:
    core = turn.core
    rival = next((each for each in core.requests.values() if each.slot == call.slot), None)
    request = Request(call.request, call.key, turn.now, call.end, call.last, slot=call.slot, since=call.since)
    begin(turn, request)
    if call.since >= core.slots_since:
        for sighting in core.slots.get(call.slot, ()):
            if is_open(turn, request):
                _catch_up_with_slot(turn, request, sighting)
    if call.since < core.lost_at and is_open(turn, request):
        fail(turn, request, SignalTrigger.PRODUCER_LOST, core.lost or "the producer was replaced")
    if rival:
        earlier, later = (request, rival) if request.since < rival.since else (rival, request)
        if is_open(turn, earlier):
            fail(turn, earlier, SignalTrigger.STALE, f"slot {call.slot} was given to {later.key!r}")


def on_message_read(turn: Turn, message: MessageRead) -> None:
    core = turn.core
    core.heard_at = turn.now
    if core.lost:
        core.lost, core.slots, core.slots_since = None, {}, core.lost_at
    holders = {request.slot: request for request in core.requests.values()}
    for slot, cached, tokens in message.chunks:
        sighting = Sighting(cached, cached + tokens, message.layer + 1, message.sent_after)
        _remember(core.slots.setdefault(slot, []), sighting)
        if request := holders.pop(slot, None):
            _catch_up_with_slot(turn, request, sighting)


def _remember(sightings: list[Sighting], new: Sighting) -> None:
    if sightings:
        old = sightings[-1]
        if (old.cached, old.reach) == (new.cached, new.reach) and old.layers < new.layers:
            sightings.pop()
    sightings.append(new)
    del sightings[:-MAX_CHUNKS_REMEMBERED]


def _catch_up_with_slot(turn: Turn, request: Request, sighting: Sighting) -> None:
    if sighting.sent_after < request.since:
        return
    if cause := _misfit(request, sighting):
        fail(turn, request, SignalTrigger.MISFIT, f"slot {request.slot} {cause}")
        return
    settings = turn.core.settings
    request.reach, request.layers = sighting.reach, min(sighting.layers, settings.layers)
    has_every_layer = request.layers == settings.layers
    if request.reach != request.end:
        # The next chunk writes to the last block again, and may rewrite it whole, as quantising does.
        whole_blocks = request.reach - request.reach % settings.block_tokens
        declare(turn, request, SignalTrigger.CHUNK if has_every_layer else SignalTrigger.LAYER, whole_blocks)
    elif has_every_layer:
        complete(turn, request)
    else:
        declare(turn, request, SignalTrigger.LAYER, request.end)


def _misfit(request: Request, sighting: Sighting) -> str | None:
    if request.end is not None and sighting.reach > request.end:
        return f"reached token {sighting.reach}, and the request ends at {request.end}"
    if sighting.reach == request.reach and sighting.layers < request.layers:
        return f"went from layer {request.layers - 1} back to {sighting.layers - 1}"
    if sighting.reach != request.reach and sighting.cached < request.reach:
        return f"went from token {request.reach} back to {sighting.cached}"
    return None


REVISION = 1  # raise it when some event comes to be answered differently


def step(core: Core, now: float, event: signals.Event) -> Turn:
    """Apply an event. A caller's mistake raises `Error`, and leaves the core as it was."""
    turn: Turn = StepContext(core, now)
    _ON_EVENT[type(event)](turn, event)
    return turn


def overdue(core: Core, now: float) -> list[Request]:
    """The requests that a `Tick` would end."""
    timeout = core.settings.timeout
    return [each for each in core.requests.values() if max(each.followed_at, core.heard_at) + timeout <= now]


def _on_tick(turn: Turn, _: signals.Tick) -> None:
    cause = f"the producer was silent for {turn.core.settings.timeout:g} s"
    for request in overdue(turn.core, turn.now):
        fail(turn, request, SignalTrigger.SILENCE, cause)


def _on_dropped(turn: Turn, event: signals.Dropped) -> None:
    if request := turn.core.requests.get(event.request):
        fail(turn, request, SignalTrigger.DROP, event.cause)
    else:
        turn.late(LAYER_SIGNAL, SignalState.ENDED, SignalTrigger.DROP, event.request)


def _on_producer_lost(turn: Turn, event: signals.ProducerLost) -> None:
    turn.core.lost, turn.core.lost_at = event.cause, turn.now
    fail_all(turn, SignalTrigger.PRODUCER_LOST, event.cause)


_ON_EVENT: dict[type[signals.Event], Callable[[Turn, Any], None]] = {
    signals.StepFollowed: on_step_followed,
    signals.WordsRead: on_words_read,
    signals.ProducerFound: on_producer_found,
    signals.SlotFollowed: on_slot_followed,
    signals.MessageRead: on_message_read,
    signals.ProducerLost: _on_producer_lost,
    signals.Dropped: _on_dropped,
    signals.Tick: _on_tick,
}
