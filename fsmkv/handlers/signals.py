"""A relay's core: which layers of which requests the producer's signals show to be written."""

from fsmkv.entities.outcome import Status
from fsmkv.entities.signals import (
    HALF_THE_STEPS,
    MAX_CHUNKS_REMEMBERED,
    MAX_FOLLOWED_REQUESTS,
    STEPS,
    UNSET,
    ChunkSignal,
    Declare,
    Dropped,
    Finish,
    FollowedRequest,
    MessageRead,
    ProducerFound,
    ProducerLost,
    RelayCore,
    RelayEffect,
    RelayEvent,
    RelayTick,
    SlotFollowed,
    StepFollowed,
    WordsRead,
)
from fsmkv.errors import Error
from fsmkv.handlers.context import StepContext
from fsmkv.machines.signals import LAYER_SIGNAL, SignalState, SignalTrigger

RelayContext = StepContext[RelayCore, RelayEffect]

_STATUSES = {
    SignalTrigger.STALE: Status.EXPIRED,
    SignalTrigger.MISFIT: Status.INVALID,
    SignalTrigger.PRODUCER_LOST: Status.PEER_LOST,
    SignalTrigger.SILENCE: Status.TIMEOUT,
    SignalTrigger.DROP: Status.CANCELLED,
}


def step(core: RelayCore, now: float, event: RelayEvent) -> RelayContext:
    """Apply an event. A caller's mistake raises `Error`, and leaves the core as it was."""
    ctx: RelayContext = StepContext(core, now)
    match event:
        case WordsRead():
            _on_words_read(ctx, event)
        case MessageRead():
            _on_message_read(ctx, event)
        case StepFollowed():
            _on_step_followed(ctx, event)
        case SlotFollowed():
            _on_slot_followed(ctx, event)
        case ProducerFound():
            _on_producer_found(ctx, event)
        case ProducerLost(cause):
            core.lost, core.lost_at = cause, now
            _fail_all(ctx, SignalTrigger.PRODUCER_LOST, cause)
        case Dropped():
            _on_dropped(ctx, event)
        case RelayTick():
            _on_tick(ctx)
    return ctx


def overdue(core: RelayCore, now: float) -> list[FollowedRequest]:
    """The requests that a `RelayTick` would end."""
    timeout = core.settings.timeout
    return [each for each in core.requests.values() if max(each.followed_at, core.heard_at) + timeout <= now]


def _on_tick(ctx: RelayContext) -> None:
    cause = f"the producer was silent for {ctx.core.settings.timeout:g} s"
    for request in overdue(ctx.core, ctx.now):
        _fail(ctx, request, SignalTrigger.SILENCE, cause)


def _on_dropped(ctx: RelayContext, event: Dropped) -> None:
    if request := ctx.core.requests.get(event.request):
        _fail(ctx, request, SignalTrigger.DROP, event.cause)
    else:
        ctx.late(LAYER_SIGNAL, SignalState.ENDED, SignalTrigger.DROP, event.request)


# The words. A request is stamped with a step, which is wholly written once a later step has begun.


def _on_step_followed(ctx: RelayContext, call: StepFollowed) -> None:
    core = ctx.core
    nearest = core.step + (call.step - core.step + HALF_THE_STEPS) % STEPS - HALF_THE_STEPS
    request = FollowedRequest(call.request, call.key, ctx.now, call.end, call.last, step=nearest)
    _begin(ctx, request)
    if nearest >= core.first_step or not core.lost:
        _catch_up_with_words(ctx, request)
    if core.lost and _is_open(ctx, request):
        _fail(ctx, request, SignalTrigger.PRODUCER_LOST, core.lost)


def _on_words_read(ctx: RelayContext, words: WordsRead) -> None:
    core = ctx.core
    core.heard_at = ctx.now
    if core.lost:  # a stranger is writing, so a stamp may now be one of theirs
        core.first_step = core.step + 1
        return
    if not 0 <= words.step < STEPS:
        if not core.is_unset:
            _renumber(ctx, UNSET)
        return
    ahead = (words.step - core.step) % STEPS
    if ahead > HALF_THE_STEPS:
        _renumber(ctx, words.step)
    elif ahead:
        core.step, core.layers = core.step + ahead, 0
    core.is_unset = False
    if words.layer >= 0:  # it is also unset between the two writes that end a step
        core.layers = words.layer + 1
    for request in list(core.requests.values()):
        _catch_up_with_words(ctx, request)


def _on_producer_found(ctx: RelayContext, found: ProducerFound) -> None:
    core = ctx.core
    core.lost = None
    _move_to(ctx, found.step if 0 <= found.step < STEPS else UNSET)
    begun = 0 if core.is_unset else (found.step + 1 - found.first) % STEPS
    core.first_step = core.step + 1 - begun
    for request in list(core.requests.values()):
        _catch_up_with_words(ctx, request)


def _renumber(ctx: RelayContext, word: int) -> None:
    """Steps never go back, so someone has started the count again, and earlier stamps mean nothing."""
    core = ctx.core
    _fail_all(ctx, SignalTrigger.STALE, f"the step word went from {core.step % STEPS} back to {word}")
    _move_to(ctx, word)
    core.first_step = core.step + core.is_unset


def _move_to(ctx: RelayContext, word: int) -> None:
    core = ctx.core
    core.step += (word - core.step) % STEPS
    core.layers, core.is_unset = 0, word == UNSET


def _catch_up_with_words(ctx: RelayContext, request: FollowedRequest) -> None:
    core, step = ctx.core, request.step
    if step is None or step > core.step:
        return
    if step < core.first_step:
        cause = f"step {step % STEPS} was before the producer started or the count began again"
        _fail(ctx, request, SignalTrigger.STALE, cause)
    elif step < core.step or core.layers >= core.settings.layers:
        _complete(ctx, request)
    elif core.layers < request.layers:
        cause = f"the layer word went from {request.layers - 1} back to {core.layers - 1} within its step"
        _fail(ctx, request, SignalTrigger.MISFIT, cause)
    elif core.layers > request.layers:
        request.layers = core.layers
        _declare(ctx, request, SignalTrigger.LAYER, request.end)


# The queue. A message names slots and not requests, and slots are reused. So a signal counts for a request
# only if it was surely sent after the request got its slot. Each implies those before, so any may be skipped.


def _on_slot_followed(ctx: RelayContext, call: SlotFollowed) -> None:
    core = ctx.core
    other = next((each for each in core.requests.values() if each.slot == call.slot), None)
    request = FollowedRequest(
        call.request, call.key, ctx.now, call.end, call.last, slot=call.slot, since=call.since
    )
    _begin(ctx, request)
    if call.since >= core.slots_since:
        for signal in core.slots.get(call.slot, ()):
            if _is_open(ctx, request):
                _catch_up_with_slot(ctx, request, signal)
    if call.since < core.lost_at and _is_open(ctx, request):
        _fail(ctx, request, SignalTrigger.PRODUCER_LOST, core.lost or "the producer was replaced")
    if other:
        earlier, later = (request, other) if request.since < other.since else (other, request)
        if _is_open(ctx, earlier):
            _fail(ctx, earlier, SignalTrigger.STALE, f"slot {call.slot} was given to {later.key!r}")


def _on_message_read(ctx: RelayContext, message: MessageRead) -> None:
    core = ctx.core
    core.heard_at = ctx.now
    if core.lost:
        core.lost, core.slots, core.slots_since = None, {}, core.lost_at
    holders = {request.slot: request for request in core.requests.values()}
    for slot, cached, tokens in message.chunks:
        signal = ChunkSignal(cached, cached + tokens, message.layer + 1, message.sent_after)
        _remember(core.slots.setdefault(slot, []), signal)
        if request := holders.pop(slot, None):
            _catch_up_with_slot(ctx, request, signal)


def _remember(signals: list[ChunkSignal], new: ChunkSignal) -> None:
    if signals:
        old = signals[-1]
        if (old.cached, old.reach) == (new.cached, new.reach) and old.layers < new.layers:
            signals.pop()
    signals.append(new)
    del signals[:-MAX_CHUNKS_REMEMBERED]


def _catch_up_with_slot(ctx: RelayContext, request: FollowedRequest, signal: ChunkSignal) -> None:
    if signal.sent_after < request.since:
        return
    if cause := _misfit(request, signal):
        _fail(ctx, request, SignalTrigger.MISFIT, f"slot {request.slot} {cause}")
        return
    settings = ctx.core.settings
    request.reach, request.layers = signal.reach, min(signal.layers, settings.layers)
    has_every_layer = request.layers == settings.layers
    if request.reach != request.end:
        # The next chunk writes to the last block again, and may rewrite it whole, as quantising does.
        whole_blocks = request.reach - request.reach % settings.block_tokens
        _declare(ctx, request, SignalTrigger.CHUNK if has_every_layer else SignalTrigger.LAYER, whole_blocks)
    elif has_every_layer:
        _complete(ctx, request)
    else:
        _declare(ctx, request, SignalTrigger.LAYER, request.end)


def _misfit(request: FollowedRequest, signal: ChunkSignal) -> str | None:
    if request.end is not None and signal.reach > request.end:
        return f"reached token {signal.reach}, and the request ends at {request.end}"
    if signal.reach == request.reach and signal.layers < request.layers:
        return f"went from layer {request.layers - 1} back to {signal.layers - 1}"
    if signal.reach != request.reach and signal.cached < request.reach:
        return f"went from token {request.reach} back to {signal.cached}"
    return None


# A request's life, whichever way its signals come


def _begin(ctx: RelayContext, request: FollowedRequest) -> None:
    if len(ctx.core.requests) >= MAX_FOLLOWED_REQUESTS:
        raise Error(f"the relay already follows {MAX_FOLLOWED_REQUESTS:,} requests, which is the limit")
    ctx.core.requests[request.id] = request
    ctx.advance(request, SignalTrigger.FOLLOW)


def _is_open(ctx: RelayContext, request: FollowedRequest) -> bool:
    return request.id in ctx.core.requests


def _declare(ctx: RelayContext, request: FollowedRequest, trigger: SignalTrigger, end: int | None) -> None:
    ctx.advance(request, trigger)
    ctx.emit(Declare(request.id, request.layers, end, last=False))


def _complete(ctx: RelayContext, request: FollowedRequest) -> None:
    ctx.advance(request, SignalTrigger.WRITTEN)
    ctx.emit(Declare(request.id, ctx.core.settings.layers, request.end, request.last))
    _finish(ctx, request, Status.OK, f"Every layer of {request.key!r} was signalled.")


def _fail(ctx: RelayContext, request: FollowedRequest, trigger: SignalTrigger, cause: str) -> None:
    ctx.advance(request, trigger)
    _finish(ctx, request, _STATUSES[trigger], f"The signals for {request.key!r} stopped: {cause}.")


def _fail_all(ctx: RelayContext, trigger: SignalTrigger, cause: str) -> None:
    for request in list(ctx.core.requests.values()):
        _fail(ctx, request, trigger, cause)


def _finish(ctx: RelayContext, request: FollowedRequest, status: Status, reason: str) -> None:
    del ctx.core.requests[request.id]
    ctx.emit(Finish(request.id, status, reason))
