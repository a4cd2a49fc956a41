"""Ending any operation early."""

from fsmkv.entities.outcome import Result
from fsmkv.entities.records import Copy, LinkRequest, Offer, Operation, Pull
from fsmkv.handlers import copies
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import requests
from fsmkv.handlers.receiving import pull_endings
from fsmkv.handlers.sending import offer_endings
from fsmkv.machines.offer import OfferTrigger
from fsmkv.machines.pull import PullTrigger


def cancel(turn: EngineContext, operation: Operation, result: Result) -> None:
    match operation:
        case Offer():
            offer_endings.end(turn, operation, OfferTrigger.CANCEL, result)
        case Pull():
            pull_endings.fail(turn, operation, PullTrigger.CANCEL, result)
        case Copy():
            copies.cancel(turn, operation, result)
        case LinkRequest():
            requests.cancel(turn, operation, result)
