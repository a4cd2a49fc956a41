"""How a followed request begins, advances and ends, whichever way its signals come."""

from fsmkv.entities.outcome import Status
from fsmkv.entities.signals import MAX_FOLLOWED_REQUESTS, Core, Declare, Effect, Finish, Request
from fsmkv.errors import Error
from fsmkv.handlers.context import StepContext
from fsmkv.machines.layer_signal import SignalTrigger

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
