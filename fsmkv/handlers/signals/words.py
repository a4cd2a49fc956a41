"""Requests that are stamped with a step. That a later step has begun means that theirs is written."""

from fsmkv.entities.signals import (
    HALF_THE_STEPS,
    STEPS,
    UNSET,
    ProducerFound,
    Request,
    StepFollowed,
    WordsRead,
)
from fsmkv.handlers.signals import requests
from fsmkv.handlers.signals.requests import Turn
from fsmkv.machines.layer_signal import SignalTrigger


def on_step_followed(turn: Turn, call: StepFollowed) -> None:
    core = turn.core
    nearest = core.step + (call.step - core.step + HALF_THE_STEPS) % STEPS - HALF_THE_STEPS
    request = Request(call.request, call.key, turn.now, call.end, call.last, step=nearest)
    requests.begin(turn, request)
    if nearest >= core.first_step or not core.lost:
        _catch_up(turn, request)
    if core.lost and requests.is_open(turn, request):
        requests.fail(turn, request, SignalTrigger.PRODUCER_LOST, core.lost)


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
        _catch_up(turn, request)


def on_producer_found(turn: Turn, found: ProducerFound) -> None:
    core = turn.core
    core.lost = None
    _move_to(turn, found.step if 0 <= found.step < STEPS else UNSET)
    begun = 0 if core.is_unset else (found.step + 1 - found.first) % STEPS
    core.first_step = core.step + 1 - begun
    for request in list(core.requests.values()):
        _catch_up(turn, request)


def _renumber(turn: Turn, word: int) -> None:
    """Steps never go back, so someone has started the count again, and earlier stamps mean nothing."""
    core = turn.core
    requests.fail_all(
        turn, SignalTrigger.STALE, f"the step word went from {core.step % STEPS} back to {word}"
    )
    _move_to(turn, word)
    core.first_step = core.step + core.is_unset


def _move_to(turn: Turn, word: int) -> None:
    core = turn.core
    core.step += (word - core.step) % STEPS
    core.layers, core.is_unset = 0, word == UNSET


def _catch_up(turn: Turn, request: Request) -> None:
    core, step = turn.core, request.step
    if step is None or step > core.step:
        return
    if step < core.first_step:
        cause = f"step {step % STEPS} was before the producer started or the count began again"
        requests.fail(turn, request, SignalTrigger.STALE, cause)
    elif step < core.step or core.layers >= core.settings.layers:
        requests.complete(turn, request)
    elif core.layers < request.layers:
        cause = f"the layer word went from {request.layers - 1} back to {core.layers - 1} within its step"
        requests.fail(turn, request, SignalTrigger.MISFIT, cause)
    elif core.layers > request.layers:
        request.layers = core.layers
        requests.declare(turn, request, SignalTrigger.LAYER, request.end)
