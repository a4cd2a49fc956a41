"""How an offer ends: its readers are told, its sends are stopped, and a failure is remembered."""

from fsmkv.entities import limits
from fsmkv.entities.effects import Stop
from fsmkv.entities.events import JobEnded
from fsmkv.entities.messages import Ended, Revoke
from fsmkv.entities.outcome import Outcome, Result, Status
from fsmkv.entities.records import Link, Offer, Reader
from fsmkv.handlers import fences, reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.machines.offer import OPEN, OfferState, OfferTrigger


def end(turn: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    """The first result is the one reported, once no send is running."""
    was = offer.state
    turn.advance(offer, trigger)
    if was is OfferState.STOPPING:
        return
    offer.result = result
    turn.core.timers.clear(offer)
    fences.abandon(turn, offer)
    for reader in list(offer.readers):
        dismiss(turn, reader, result)
    for link in list(offer.destinations):
        revoke(turn, offer, link, failed=result.status is not Status.OK)
    _finish_if_stopped(turn, offer)


def on_send_ended(turn: EngineContext, offer: Offer, event: JobEnded) -> None:
    """A send that failed, unless through this host, has broken its link, and the reader will see that."""
    turn.advance(offer, OfferTrigger.SENT)
    offer.sends.pop(event.job).sends.remove(event.job)
    if event.is_local and offer.state in OPEN:
        end(turn, offer, OfferTrigger.CANCEL, Result(Status.FAILED, f"the copy broke: {event.failure}"))
    else:
        _finish_if_stopped(turn, offer)


def back_out(turn: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    """A decline or a refusal that comes before the offer."""
    turn.advance(offer, trigger)
    offer.result = result
    for reader in list(offer.readers):
        dismiss(turn, reader, result)
    _remember(turn, offer, turn.core.settings.lease)


def dismiss(turn: EngineContext, reader: Reader, result: Result) -> None:
    if result.reader:
        result = Result(result.status, f"the reader at {result.reader} ended the offer ({result.cause})")
    turn.tell(reader.link, Ended(reader.pull, result.status, result.cause))
    drop(turn, reader)


def drop(turn: EngineContext, reader: Reader) -> None:
    del reader.link.readers[reader.pull], reader.offer.readers[reader]
    reader.offer.rivals.pop(reader, None)
    turn.core.readers -= 1
    turn.release(reader.link)
    for job in reader.sends:
        turn.emit(Stop(job))


def revoke(turn: EngineContext, offer: Offer, destination: Link, *, failed: bool) -> None:
    if destination.dial_failure:
        destination.unsent.pop(offer.operation, None)  # nobody is there, and a newcomer need not know
    else:
        turn.tell(destination, Revoke(offer.key, failed))
    leave_destination(turn, offer, destination)


def leave_destination(turn: EngineContext, offer: Offer, destination: Link) -> None:
    del destination.pushes[offer.operation], offer.destinations[destination]
    turn.release(destination)


def forget(turn: EngineContext, offer: Offer, trigger: OfferTrigger) -> None:
    turn.advance(offer, trigger)
    del turn.core.offers[offer.key]
    turn.core.remembered.pop(offer.key, None)
    turn.core.timers.clear(offer)


def _finish_if_stopped(turn: EngineContext, offer: Offer) -> None:
    if offer.state is not OfferState.STOPPING or offer.sends:
        return
    turn.report(offer.operation, _outcome(turn, offer), offer.peer_bytes)
    if offer.result.status is not Status.OK:
        turn.advance(offer, OfferTrigger.FAILED)
        offer.reset()
        _remember(turn, offer, max(turn.core.settings.lease, limits.MEMORY_OF_A_FAILURE_SECONDS))
    elif offer.readers:
        turn.advance(offer, OfferTrigger.WANTED_AGAIN)
        offer.reset()
    else:
        forget(turn, offer, OfferTrigger.SUCCEEDED)


def _remember(turn: EngineContext, offer: Offer, duration: float) -> None:
    remembered = turn.core.remembered
    remembered.pop(offer.key, None)
    remembered[offer.key] = offer
    turn.core.timers.set(offer, turn.now + duration)
    if len(remembered) > limits.MAX_REMEMBERED_KEYS:
        forget(turn, next(iter(remembered.values())), OfferTrigger.FORGET)


def _outcome(turn: EngineContext, offer: Offer) -> Outcome:
    granted_at = min(offer.granted_at, turn.now)
    readers = len(offer.peer_bytes) if offer.result.status is Status.OK else 1
    return Outcome(
        key=offer.key,
        kind=offer.kind,
        status=offer.result.status,
        reason=reasons.sentence(offer.kind, offer.key, offer.peer, offer.result, readers),
        peer=offer.peer,
        aux=offer.aux,
        ranges=tuple((extent.start, extent.stop) for extent in fences.declared(offer)),
        nbytes=offer.nbytes,
        waiting=granted_at - offer.began_at,
        copying=turn.now - granted_at,
    )
