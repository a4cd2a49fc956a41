"""The sending side as its caller sees it: offer, declare written, end. `readers` has the peers' part."""

import attrs

from fsmkv.entities import limits
from fsmkv.entities.events import OfferCalled, ReadyCalled, RefuseCalled
from fsmkv.entities.messages import Abandon, Decline, Invite
from fsmkv.entities.outcome import Result, Status
from fsmkv.entities.records import NEVER, Link, Offer
from fsmkv.errors import Error
from fsmkv.handlers import extents, fences, reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import routes
from fsmkv.handlers.sending import offer_endings, readers
from fsmkv.layout.layout import rank_among_all
from fsmkv.machines.offer import OPEN, OfferState, OfferTrigger

_REFUSED = Result(Status.DECLINED, "its caller refused it")


def on_offer_called(turn: EngineContext, call: OfferCalled) -> None:
    core = turn.core
    offer = readers.record_of(turn, call.key)
    if offer.operation:
        raise Error(f"key {call.key!r} is still open: its {offer.kind} has no outcome yet")
    declined = offer.state is OfferState.DECLINED and not call.keep
    turn.advance(offer, OfferTrigger.OFFER)
    core.remembered.pop(offer.key, None)
    core.operations[call.operation] = offer
    offer.operation, offer.began_at = call.operation, turn.now
    offer.extents, offer.aux, offer.keep = call.extents, call.aux, call.keep
    offer.kind, offer.peer = call.kind, call.destinations[0] if call.destinations else offer.peer
    if declined:
        offer_endings.end(turn, offer, OfferTrigger.DECLINE, offer.result)
        return
    fences.begin(turn, offer, call.extents, call.fence)
    offer.deadline = turn.now + _timeout(turn, call)
    _note_progress(turn, offer)
    readers.admit_waiting(turn, offer)
    if call.destinations:
        _invite_all(turn, offer, call.destinations)


def on_ready(turn: EngineContext, offer: Offer, call: ReadyCalled) -> None:
    before = fences.declared(offer)
    if offer.state not in OPEN or extents.repeats_the_last(before, call):
        turn.advance(offer, OfferTrigger.READY)
        return
    fences.require_room(offer)
    after = extents.advanced(before, call)
    if call.final:
        for extent in after:
            extent.require_room_for(extent.stop)
    if call.aux is not None:
        offer.aux = call.aux  # which goes only with the last grant
    if fences.declare(turn, offer, after, call.fence):
        on_declared(turn, offer)


def on_declared(turn: EngineContext, offer: Offer) -> None:
    turn.advance(offer, OfferTrigger.READY)
    final = offer.extents[0].final
    if final:
        _note_progress(turn, offer)
    for reader in offer.readers:
        if reader.known and (final or reader.follows):
            readers.grant(turn, reader)


def on_refuse_called(turn: EngineContext, call: RefuseCalled) -> None:
    offer = readers.record_of(turn, call.key)
    if offer.operation:
        offer_endings.end(turn, offer, OfferTrigger.REFUSE, _REFUSED)
    elif offer.state is OfferState.DECLINED:
        turn.advance(offer, OfferTrigger.REFUSE)
    else:
        offer_endings.back_out(turn, offer, OfferTrigger.REFUSE, _REFUSED)


def on_decline(turn: EngineContext, link: Link, decline: Decline) -> None:
    result = attrs.evolve(readers.result_from(decline), reader=link.address)
    offer = turn.core.offers.get(decline.key)
    if decline.status is not Status.DECLINED and not (
        offer and link in offer.destinations and not offer.keep
    ):
        return  # a choice names the key, but this answers a push
    offer = readers.record_of(turn, decline.key)
    if _is_an_echo(offer, link):
        return
    if offer.keep:
        for reader in [reader for reader in offer.readers if reader.link is link]:
            readers.turn_away(turn, reader, result)
    else:
        offer.peer = link.address
        end = offer_endings.end if offer.operation else offer_endings.back_out
        end(turn, offer, OfferTrigger.DECLINE, result)


def on_abandon(turn: EngineContext, link: Link, abandon: Abandon) -> None:
    """It touches only an offer that the sender has read, or could have been a reader of."""
    offer = turn.core.offers.get(abandon.key)
    if offer is None or offer.state not in OPEN:
        return
    result = attrs.evolve(readers.result_from(abandon), reader=link.address)
    if abandon.rank is None:
        if link.address in offer.peer_bytes and len(offer.claimed) < offer.ranks:
            offer.peer = link.address
            offer_endings.end(turn, offer, OfferTrigger.DECLINE, result)
    elif offer.began_at <= turn.now - abandon.ago and _lacks(offer, abandon.rank):
        readers.give_grace(turn, offer, abandon.rank, result)


def invite(turn: EngineContext, offer: Offer, link: Link) -> None:
    offer.destinations[link] = None
    link.pushes[offer.operation] = offer
    rank, ranks = rank_among_all(offer.extents[0].cache.layout)
    turn.tell(link, Invite(offer.key, rank, ranks, offer.moves), offer.operation)


def give_up(turn: EngineContext, key: str) -> None:
    """The offer that an early decline waits for will not be made, and the next is a retry."""
    offer = turn.core.offers.get(key)
    if offer and offer.state is OfferState.DECLINED:
        offer_endings.forget(turn, offer, OfferTrigger.FORGET)


def on_destination_lost(turn: EngineContext, offer: Offer, link: Link, result: Result) -> None:
    if offer.keep and offer.granted_at != NEVER:
        offer_endings.leave_destination(turn, offer, link)  # it has become a shared prefix like any other
    else:
        offer.peer = link.address
        offer_endings.end(turn, offer, OfferTrigger.LINK_LOST, attrs.evolve(result, reader=offer.peer))


def on_due(turn: EngineContext, offer: Offer) -> None:
    if not offer.operation:
        offer_endings.forget(turn, offer, OfferTrigger.FORGET)
        return
    lease = turn.core.settings.lease
    if offer.lease_ends_at != NEVER:
        renewals = (reader.link.heard_at + lease for reader in offer.readers)
        offer.lease_ends_at = max((offer.lease_ends_at, *renewals))
    readers.reconsider_rivals(turn, offer)
    if offer.graces and turn.now >= offer.due_at:
        _, result = next(iter(offer.graces.values()))
        offer.peer = result.reader
        offer_endings.end(turn, offer, OfferTrigger.GRACE_OUT, result)
    elif turn.now >= offer.deadline and offer.deadline <= offer.lease_ends_at:
        timeout = reasons.seconds(offer.deadline - offer.began_at)
        cause = f"{_awaited(offer)} within its timeout of {timeout}"
        _time_out(turn, offer, OfferTrigger.DEADLINE, Result(Status.TIMEOUT, cause))
    elif turn.now >= offer.lease_ends_at:
        lapse = "its reader fell silent" if offer.readers else _awaited(offer)
        cause = f"its lease of {reasons.seconds(lease)} ran out, as {lapse}"
        _time_out(turn, offer, OfferTrigger.LEASE_OUT, Result(Status.EXPIRED, cause))
    else:
        turn.core.timers.set(offer, offer.due_at)


def _lacks(offer: Offer, rank: int) -> bool:
    return not offer.ranks or (rank < offer.ranks and rank not in offer.claimed)


def _is_an_echo(offer: Offer, link: Link) -> bool:
    """Each rank of a server may decline a request. Only the first counts, or the rest would end a retry."""
    was_declined = offer.state is OfferState.REMEMBERED and offer.result.status is Status.DECLINED
    return was_declined and offer.result.reader not in ("", link.address)


def _timeout(turn: EngineContext, call: OfferCalled) -> float:
    if call.timeout is not None:
        return call.timeout
    return NEVER if call.keep else limits.LEASES_IN_A_TIMEOUT * turn.core.settings.lease


def _note_progress(turn: EngineContext, offer: Offer) -> None:
    if offer.extents[0].final:
        turn.advance(offer, OfferTrigger.WRITTEN)
        if offer.readers:
            turn.advance(offer, OfferTrigger.WANT)
        if not offer.keep:
            offer.lease_ends_at = turn.now + turn.core.settings.lease
    turn.core.timers.set(offer, offer.due_at)


def _invite_all(turn: EngineContext, offer: Offer, addresses: tuple[str, ...]) -> None:
    links, unreached = routes.reach_all(turn, addresses)
    for link in links:
        invite(turn, offer, link)
    if unreached:
        offer.peer, result = unreached
        offer_endings.end(turn, offer, OfferTrigger.LINK_LOST, result)


def _time_out(turn: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    if link := next((link for link in offer.destinations if link.dial_failure), None):
        offer.peer = link.address
        result = Result(
            Status.PEER_LOST, reasons.after_loss(link, f"no link was made in time: {link.dial_failure}")
        )
    offer_endings.end(turn, offer, trigger, result)


def _awaited(offer: Offer) -> str:
    if offer.state is OfferState.WRITING:
        return "its event did not pass" if offer.held else "its last ready() did not come"
    if offer.keep:
        return "it was not cancelled"
    if offer.readers:
        return "its reader did not finish"
    if offer.released:
        return f"only {offer.released} of {offer.ranks} ranks pulled that key"
    return "nobody expected that key" if offer.kind == "push" else "nobody pulled that key"
