"""Requests that hold a batch slot.

A message names slots and not requests, and slots are reused. So a signal counts for a request only if it was
surely sent after the request was given its slot. Each implies those before it, so any may be skipped.
"""

from fsmkv.entities.signals import MAX_CHUNKS_REMEMBERED, MessageRead, Request, Sighting, SlotFollowed
from fsmkv.handlers.signals import requests
from fsmkv.handlers.signals.requests import Turn
from fsmkv.machines.layer_signal import SignalTrigger


def on_slot_followed(turn: Turn, call: SlotFollowed) -> None:
    core = turn.core
    rival = next((each for each in core.requests.values() if each.slot == call.slot), None)
    request = Request(call.request, call.key, turn.now, call.end, call.last, slot=call.slot, since=call.since)
    requests.begin(turn, request)
    if call.since >= core.slots_since:
        for sighting in core.slots.get(call.slot, ()):
            if requests.is_open(turn, request):
                _catch_up(turn, request, sighting)
    if call.since < core.lost_at and requests.is_open(turn, request):
        requests.fail(turn, request, SignalTrigger.PRODUCER_LOST, core.lost or "the producer was replaced")
    if rival:
        earlier, later = (request, rival) if request.since < rival.since else (rival, request)
        if requests.is_open(turn, earlier):
            requests.fail(turn, earlier, SignalTrigger.STALE, f"slot {call.slot} was given to {later.key!r}")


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
            _catch_up(turn, request, sighting)


def _remember(sightings: list[Sighting], new: Sighting) -> None:
    if sightings:
        old = sightings[-1]
        if (old.cached, old.reach) == (new.cached, new.reach) and old.layers < new.layers:
            sightings.pop()
    sightings.append(new)
    del sightings[:-MAX_CHUNKS_REMEMBERED]


def _catch_up(turn: Turn, request: Request, sighting: Sighting) -> None:
    if sighting.sent_after < request.since:
        return
    if cause := _misfit(request, sighting):
        requests.fail(turn, request, SignalTrigger.MISFIT, f"slot {request.slot} {cause}")
        return
    settings = turn.core.settings
    request.reach, request.layers = sighting.reach, min(sighting.layers, settings.layers)
    has_every_layer = request.layers == settings.layers
    if request.reach != request.end:
        # The next chunk writes to the last block again, and may rewrite it whole, as quantising does.
        whole_blocks = request.reach - request.reach % settings.block_tokens
        requests.declare(
            turn, request, SignalTrigger.CHUNK if has_every_layer else SignalTrigger.LAYER, whole_blocks
        )
    elif has_every_layer:
        requests.complete(turn, request)
    else:
        requests.declare(turn, request, SignalTrigger.LAYER, request.end)


def _misfit(request: Request, sighting: Sighting) -> str | None:
    if request.end is not None and sighting.reach > request.end:
        return f"reached token {sighting.reach}, and the request ends at {request.end}"
    if sighting.reach == request.reach and sighting.layers < request.layers:
        return f"went from layer {request.layers - 1} back to {sighting.layers - 1}"
    if sighting.reach != request.reach and sighting.cached < request.reach:
        return f"went from token {request.reach} back to {sighting.cached}"
    return None
