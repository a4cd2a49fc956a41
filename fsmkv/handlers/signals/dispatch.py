"""The entry point of a relay's core: one event in, its steps and effects out."""

from collections.abc import Callable
from typing import Any

from fsmkv.entities import signals
from fsmkv.entities.signals import Core, Request
from fsmkv.handlers.context import StepContext
from fsmkv.handlers.signals import requests, slots, words
from fsmkv.handlers.signals.requests import Turn
from fsmkv.machines.layer_signal import LAYER_SIGNAL, SignalState, SignalTrigger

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
        requests.fail(turn, request, SignalTrigger.SILENCE, cause)


def _on_dropped(turn: Turn, event: signals.Dropped) -> None:
    if request := turn.core.requests.get(event.request):
        requests.fail(turn, request, SignalTrigger.DROP, event.cause)
    else:
        turn.late(LAYER_SIGNAL, SignalState.ENDED, SignalTrigger.DROP, event.request)


def _on_producer_lost(turn: Turn, event: signals.ProducerLost) -> None:
    turn.core.lost, turn.core.lost_at = event.cause, turn.now
    requests.fail_all(turn, SignalTrigger.PRODUCER_LOST, event.cause)


_ON_EVENT: dict[type[signals.Event], Callable[[Turn, Any], None]] = {
    signals.StepFollowed: words.on_step_followed,
    signals.WordsRead: words.on_words_read,
    signals.ProducerFound: words.on_producer_found,
    signals.SlotFollowed: slots.on_slot_followed,
    signals.MessageRead: slots.on_message_read,
    signals.ProducerLost: _on_producer_lost,
    signals.Dropped: _on_dropped,
    signals.Tick: _on_tick,
}
