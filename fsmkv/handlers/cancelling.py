"""Ending any operation early."""

from fsmkv.entities.outcome import Verdict
from fsmkv.entities.records import Copy, LinkRequest, Offer, Operation, Pull
from fsmkv.handlers import copies
from fsmkv.handlers.links import requests
from fsmkv.handlers.receiving import pull_endings
from fsmkv.handlers.sending import offer_endings
from fsmkv.handlers.turn import Turn
from fsmkv.machines.offer import OfferTrigger
from fsmkv.machines.pull import PullTrigger


def cancel(turn: Turn, operation: Operation, verdict: Verdict) -> None:
    match operation:
        case Offer():
            offer_endings.end(turn, operation, OfferTrigger.CANCEL, verdict)
        case Pull():
            pull_endings.fail(turn, operation, PullTrigger.CANCEL, verdict)
        case Copy():
            copies.cancel(turn, operation, verdict)
        case LinkRequest():
            requests.cancel(turn, operation, verdict)
