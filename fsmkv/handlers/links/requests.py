"""The bookkeeping of a batch of links or unlinks: a result for each address, and one outcome."""

from typing import Literal

from fsmkv.entities.events import LinkCalled, UnlinkCalled
from fsmkv.entities.outcome import SUCCESS, Outcome, Result, Status
from fsmkv.entities.records import Link, LinkRequest
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.link_request import RequestTrigger

_FAILURES_NAMED = 8


def begin(
    turn: EngineContext, call: LinkCalled | UnlinkCalled, kind: Literal["link", "unlink"]
) -> LinkRequest:
    results = dict.fromkeys(call.addresses, SUCCESS)
    request = LinkRequest(call.operation, call.key, kind, turn.now, call.timeout, results)
    turn.core.operations[request.id] = request
    turn.core.timers.set(request, turn.now + call.timeout)
    return request


def await_link(request: LinkRequest, link: Link, address: str) -> None:
    request.awaited.setdefault(link, []).append(address)
    link.requests[request.id] = request


def settle(turn: EngineContext, request: LinkRequest, link: Link, result: Result) -> None:
    turn.advance(request, RequestTrigger.PEER_SETTLED)
    give_up_on(turn, request, link, result)
    end_if_settled(turn, request)


def give_up_on(turn: EngineContext, request: LinkRequest, link: Link, result: Result) -> None:
    """Stop waiting for a link, and give the result to the addresses that it answers for."""
    del link.requests[request.id]
    turn.release(link)
    for address in request.awaited.pop(link):
        if request.results[address].status is Status.OK:
            request.results[address] = result


def end_if_settled(turn: EngineContext, request: LinkRequest) -> None:
    if not (request.awaited or request.unresolved):
        end(turn, request, RequestTrigger.ALL_SETTLED)


def cancel(turn: EngineContext, request: LinkRequest, result: Result) -> None:
    """Links that are already made stay, and those that are already leaving still go."""
    for link in list(request.awaited):
        give_up_on(turn, request, link, result)
    request.results |= dict.fromkeys(request.unresolved, result)
    end(turn, request, RequestTrigger.CANCEL)


def end(turn: EngineContext, request: LinkRequest, trigger: RequestTrigger) -> None:
    turn.advance(request, trigger)
    turn.core.timers.clear(request)
    failures = [(address, v) for address, v in request.results.items() if v.status is not Status.OK]
    reason = f"The {request.kind} succeeded."
    if failures:
        causes = "; ".join(f"{address}: {v.cause}" for address, v in failures[:_FAILURES_NAMED])
        reason = f"The {request.kind} failed for {len(failures)} of {len(request.results)} peers. {causes}."
    outcome = Outcome(
        key=request.key,
        kind=request.kind,
        status=failures[0][1].status if failures else Status.OK,
        reason=reason,
        peers={address: result.status for address, result in request.results.items()},
        waiting=turn.now - request.began_at,
    )
    turn.report(request.id, outcome)
