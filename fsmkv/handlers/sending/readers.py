"""The sending side as its peers see it: pulls arrive, are granted, fetch, and confirm or withdraw."""

import attrs

from fsmkv.entities import limits
from fsmkv.entities.effects import Send
from fsmkv.entities.messages import (
    Abandon,
    Confirm,
    Confirmed,
    Decline,
    Ended,
    Fetch,
    Follow,
    Grant,
    GrantedExtent,
    Portion,
    ProtocolError,
    Retract,
    Want,
    Withdraw,
)
from fsmkv.entities.outcome import SUCCESS, Result, Status
from fsmkv.entities.records import NEVER, Link, Offer, Reader
from fsmkv.handlers import reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import caches
from fsmkv.handlers.sending import offer_endings
from fsmkv.layout import plan
from fsmkv.machines.link import UP, LinkState
from fsmkv.machines.offer import OFFER, OPEN, OfferState, OfferTrigger

CLOSING = Result(Status.PEER_LOST, "the engine is closing, and will not offer that key")
_STRANGER = Result(Status.DENIED, reasons.ONLY_ITS_OWN_USER)


def record_of(turn: EngineContext, key: str) -> Offer:
    """The key's record, which is NEW if nothing was known of it."""
    offer = turn.core.offers.get(key)
    if offer is None:
        offer = turn.core.offers[key] = Offer(turn.core.new_number(), key)
    return offer


def on_want(turn: EngineContext, link: Link, want: Want) -> None:
    core = turn.core
    if want.pull in link.readers:
        raise ProtocolError(f"a second pull numbered {want.pull}")
    if link.state is LinkState.FAILING or (want.moves and not _supersede(turn, link, want)):
        return  # it is asking on another link, or soon will
    if link.peer and link.peer.is_stranger:
        _deny(turn, link, want)
        return
    if core.readers >= limits.MAX_READERS:
        turn.tell(link, Ended(want.pull, Status.LIMIT, f"{core.readers:,} pulls are already open"))
        return
    offer = record_of(turn, want.key)
    turn.advance(offer, OfferTrigger.WANT)
    reader = Reader(link, want.pull, want.rank, want.ranks, offer, want.follows, want.moves)
    link.readers[reader.pull] = reader
    offer.readers[reader] = None
    core.readers += 1
    if offer.state in OPEN:
        _admit(turn, reader)
    elif offer.state is not OfferState.AWAITED and offer.result.status is not Status.OK:
        offer_endings.dismiss(turn, reader, offer.result)
    elif core.closing:
        turn_away(turn, reader, CLOSING)


def admit_waiting(turn: EngineContext, offer: Offer) -> None:
    for reader in list(offer.readers):
        _admit(turn, reader)


def grant(turn: EngineContext, reader: Reader) -> None:
    """Tell a reader how the offer stands, leaving out the blocks that it knows."""
    offer = reader.offer
    sources, known = [], []
    for position, extent in enumerate(offer.extents):
        offset = reader.known[position] if reader.known else 0
        sources.append(
            GrantedExtent(extent.cache.id, extent.blocks[offset:], extent.start, extent.end, extent.marks)
        )
        known.append(len(extent.blocks))
    reader.known = tuple(known)
    final = offer.extents[0].final
    turn.tell(reader.link, Grant(reader.pull, tuple(sources), final, offer.aux if final else b""))


def on_follow(turn: EngineContext, link: Link, follow: Follow) -> None:
    if reader := _sender(turn, link, follow.pull, OfferTrigger.FOLLOW):
        offer = reader.offer
        turn.advance_for_peer(offer, OfferTrigger.FOLLOW)
        if not reader.follows and offer.extents[0].marks:
            grant(turn, reader)
        reader.follows = True


def on_fetch(turn: EngineContext, link: Link, fetch: Fetch) -> None:
    if reader := _sender(turn, link, fetch.pull, OfferTrigger.FETCH):
        offer = reader.offer
        turn.advance_for_peer(offer, OfferTrigger.FETCH)
        if len(reader.sends) >= limits.MAX_SENDS_A_READER:
            raise ProtocolError(f"more than {limits.MAX_SENDS_A_READER} fetches at once for one pull")
        walks = tuple(_checked_walk(offer, portion) for portion in fetch.portions)
        job = turn.core.new_number()
        turn.core.jobs[job] = offer
        offer.sends[job] = reader
        reader.sends.append(job)
        turn.emit(Send(job, offer.operation, link.id, fetch.tag, walks))


def on_confirm(turn: EngineContext, link: Link, confirm: Confirm) -> None:
    """Readers are dropped when their offer ends, so one that is still here read blocks that were held."""
    if reader := _sender(turn, link, confirm.pull, OfferTrigger.CONFIRM):
        offer = reader.offer
        turn.advance_for_peer(offer, OfferTrigger.CONFIRM)
        turn.tell(link, Confirmed(reader.pull))
        offer.nbytes += confirm.nbytes
        offer.released += 1
        if not offer.keep:
            offer.peer_bytes[link.address] = offer.peer_bytes.get(link.address, 0) + confirm.nbytes
            if offer.destinations and link.peer:
                offer.read_by.add(link.peer.incarnation)
                _let_served_destinations_go(turn, offer)
        if offer.rivals or not _is_decided(offer):
            leave(turn, reader)
            reconsider_rivals(turn, offer)
        else:
            offer_endings.drop(turn, reader)
        _end_if_decided(turn, offer)


def on_destination_up(turn: EngineContext, offer: Offer) -> None:
    """Only now is it known whether a reader that came by another link was this destination."""
    if offer.read_by:
        _let_served_destinations_go(turn, offer)
        _end_if_decided(turn, offer)


def on_withdraw(turn: EngineContext, link: Link, withdraw: Withdraw) -> None:
    if reader := _sender(turn, link, withdraw.pull, OfferTrigger.READER_LEFT):
        if withdraw.was_granted or not reader.known:
            fail(turn, reader, result_from(withdraw))
        else:
            result = attrs.evolve(result_from(withdraw), reader=link.address)
            give_grace(turn, reader.offer, reader.rank, result)
            _make_way(turn, reader)


def on_retract(turn: EngineContext, link: Link, retract: Retract) -> None:
    if reader := _sender(turn, link, retract.pull, OfferTrigger.READER_LEFT):
        _make_way(turn, reader)


def give_grace(turn: EngineContext, offer: Offer, rank: int, result: Result) -> None:
    """A pull that had no grant may have failed before this offer was made, and no clock could tell.

    If so the offer is a retry, and that rank is about to ask again. Otherwise the failure ends it.
    """
    if not offer.keep:
        offer.graces.setdefault(rank, (turn.now + limits.GRACE_SECONDS, result))
        turn.core.timers.set(offer, offer.due_at)


def result_from(message: Withdraw | Decline | Abandon) -> Result:
    """To the source, a reader that ran out of time is one that gave up."""
    status = Status.CANCELLED if message.status is Status.TIMEOUT else message.status
    return Result(status, f"at the receiver, {reasons.printable(message.cause)}")


def fail(turn: EngineContext, reader: Reader, result: Result) -> None:
    """One reader's failure ends the offer for all, unless it is kept or the reader was only waiting."""
    offer = reader.offer
    if reader.known and not offer.keep:
        offer.peer = reader.link.address
        offer_endings.drop(turn, reader)
        offer_endings.end(turn, offer, OfferTrigger.READER_FAILED, attrs.evolve(result, reader=offer.peer))
    else:
        leave(turn, reader)


def turn_away(turn: EngineContext, reader: Reader, result: Result) -> None:
    """Fail one reader, and leave the offer as it is."""
    turn.tell(reader.link, Ended(reader.pull, result.status, result.cause))
    leave(turn, reader)


def _sender(turn: EngineContext, link: Link, number: int, trigger: OfferTrigger) -> Reader | None:
    reader = link.readers.get(number)
    if reader is None:
        turn.late(OFFER, OfferState.FORGOTTEN, trigger, number)
    elif reader in reader.offer.rivals and trigger is not OfferTrigger.READER_LEFT:
        raise ProtocolError(f"{trigger.name} for a pull that has had no grant")
    return reader


def _admit(turn: EngineContext, reader: Reader) -> None:
    offer = reader.offer
    if not offer.keep:
        if offer.ranks not in (0, reader.ranks) or reader.rank in offer.claimed:
            _hold_back(turn, reader)
            return
        offer.rivals.pop(reader, None)
        if offer.graces:
            offer.graces = {r: it for r, it in offer.graces.items() if r != reader.rank and r < reader.ranks}
        offer.ranks = reader.ranks
        offer.claimed.add(reader.rank)
        offer.peer = offer.peer or reader.link.address
    offer.granted_at = min(offer.granted_at, turn.now)
    for extent in offer.extents:
        caches.describe(turn, reader.link, extent.cache)
    grant(turn, reader)


def _hold_back(turn: EngineContext, rival: Reader) -> None:
    """Its place is taken, but perhaps by an earlier attempt whose withdrawal is still on its way."""
    offer = rival.offer
    if rival.ranks == offer.ranks:
        may_come_free = any(each.known and each.rank == rival.rank for each in offer.readers)
    else:
        may_come_free = not offer.released
    if may_come_free and turn.now < offer.rivals.setdefault(rival, turn.now + limits.GRACE_SECONDS):
        turn.core.timers.set(offer, offer.due_at)
    elif any(rival.link.leads_to_same(each) for each in offer.destinations):
        turn_away(turn, rival, _left_out(offer))
    else:
        turn_away(turn, rival, Result(Status.EXPIRED, "another reader has taken that offer"))


def reconsider_rivals(turn: EngineContext, offer: Offer) -> None:
    for rival in list(offer.rivals):
        _admit(turn, rival)


def _let_served_destinations_go(turn: EngineContext, offer: Offer) -> None:
    """They need nothing more, and may close."""
    for link in list(offer.destinations):
        if link.state in UP and link.peer and link.peer.incarnation in offer.read_by:
            offer_endings.revoke(turn, offer, link, failed=False)


def _is_decided(offer: Offer) -> bool:
    return offer.released == offer.ranks and all(link.state in UP for link in offer.destinations)


def _end_if_decided(turn: EngineContext, offer: Offer) -> None:
    if _is_decided(offer):
        result = _left_out(offer) if offer.destinations else SUCCESS
        offer.peer = next((link.address for link in offer.destinations), offer.peer)
        offer_endings.end(turn, offer, OfferTrigger.RELEASED, result)


def _left_out(offer: Offer) -> Result:
    reader = next(iter(offer.peer_bytes), None) or next(each.link.address for each in offer.readers)
    return Result(
        Status.INVALID,
        f"the server of {reader} has taken the push, which is for one server unless it has keep=True",
    )


def _supersede(turn: EngineContext, link: Link, want: Want) -> bool:
    """The same pull may have come by a link that it has left, in either order. False if this is older."""
    for sibling in turn.core.peers[link.peer.incarnation] if link.peer else ():
        if reader := sibling.readers.get(want.pull):
            if reader.moves > want.moves:
                return False
            if reader.moves < want.moves:
                _make_way(turn, reader)
    return True


def _deny(turn: EngineContext, link: Link, want: Want) -> None:
    turn.tell(link, Ended(want.pull, _STRANGER.status, _STRANGER.cause))
    offer = turn.core.offers.get(want.key)
    if offer and link in offer.destinations:
        offer.peer = link.address
        offer_endings.end(turn, offer, OfferTrigger.LINK_LOST, _STRANGER)


def _make_way(turn: EngineContext, reader: Reader) -> None:
    """It has read nothing, so its place can go to another."""
    offer = reader.offer
    if reader.known and not offer.keep:
        offer.claimed.remove(reader.rank)
        if not offer.claimed:
            offer.ranks, offer.granted_at = 0, NEVER
            offer.peer = offer.peer if offer.kind == "push" else ""
    leave(turn, reader)
    reconsider_rivals(turn, offer)


def leave(turn: EngineContext, reader: Reader) -> None:
    offer = reader.offer
    turn.advance(offer, OfferTrigger.READER_LEFT)
    offer_endings.drop(turn, reader)
    if offer.lease_ends_at != NEVER:
        offer.lease_ends_at = max(offer.lease_ends_at, reader.link.heard_at + turn.core.settings.lease)
    if not offer.readers and offer.state is OfferState.SERVING:
        turn.advance(offer, OfferTrigger.UNATTENDED)
    elif not offer.readers and offer.state is OfferState.AWAITED:
        offer_endings.forget(turn, offer, OfferTrigger.UNATTENDED)


def _checked_walk(offer: Offer, portion: Portion) -> plan.CopyPlan:
    part = plan.Slice(portion.layers, portion.head, portion.heads, portion.start, portion.end)
    if portion.position >= len(offer.extents) or not plan.covers(offer.extents[portion.position], part):
        raise ProtocolError("a fetch of tokens that were not granted")
    return plan.walk(offer.extents[portion.position], part, portion.grain, portion.axes)
