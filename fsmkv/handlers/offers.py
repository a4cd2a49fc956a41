"""The sending side: the caller offers and declares what is written; readers ask, are granted, and confirm.

An offer that goes well passes through `on_offer_called`, `on_want` and `on_confirm`. Every ending leads to
`end`. A push is an offer that also invites its destinations to pull. Before a key is offered, and after its
offer has failed, a `Key` holds its readers or the reason.
"""

import attrs

from fsmkv.entities import limits
from fsmkv.entities.effects import Expose, Send, Stop
from fsmkv.entities.events import CacheClosed, JobEnded, OfferCalled, ReadyCalled, RefuseCalled
from fsmkv.entities.messages import (
    Abandon,
    Confirm,
    Confirmed,
    Decline,
    Describe,
    Ended,
    Fetch,
    Follow,
    Forget,
    Grant,
    GrantedExtent,
    GroupFailed,
    Invite,
    Portion,
    ProtocolError,
    Reject,
    Retract,
    Revoke,
    Want,
    Withdraw,
)
from fsmkv.entities.outcome import SUCCESS, Outcome, Result, Status
from fsmkv.entities.records import NEVER, Key, Link, Offer, Reader
from fsmkv.errors import Error
from fsmkv.handlers import extents, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.layout.layout import rank_among_all
from fsmkv.machines.link import UP, LinkState
from fsmkv.machines.offer import (
    GRANTED,
    OPEN,
    READER,
    KeyState,
    KeyTrigger,
    OfferState,
    OfferTrigger,
    ReaderState,
    ReaderTrigger,
)

_REFUSED = Result(Status.DECLINED, "its caller refused it")
_CLOSING = Result(Status.PEER_LOST, "the engine is closing, and will not offer that key")
_STRANGER = Result(Status.DENIED, reasons.ONLY_ITS_OWN_USER)
_TAKEN = Result(Status.EXPIRED, "another reader has taken that offer")


# Offering.


def on_offer_called(ctx: EngineContext, call: OfferCalled) -> None:
    core = ctx.core
    if call.key in core.offers:
        raise Error(f"key {call.key!r} is still open: its {core.offers[call.key].kind} has no outcome yet")
    offer = Offer(call.operation, call.key, call.kind, call.extents, call.aux, call.keep, ctx.now)
    offer.peer = call.destinations[0] if call.destinations else ""
    core.operations[offer.id] = core.offers[offer.key] = offer
    ctx.advance(offer, OfferTrigger.OFFER)
    if key := core.keys.get(offer.key):
        is_declined = key.state is KeyState.DECLINED and not offer.keep
        _forget(ctx, key, KeyTrigger.OFFER)
        if is_declined:
            offer.peer = offer.peer or key.failure.reader
            end(ctx, offer, OfferTrigger.DECLINE, key.failure)
            return
    extents.begin(ctx, offer, call.fence)
    offer.deadline = ctx.now + _timeout(ctx, call)
    _note_progress(ctx, offer)
    for reader in key.readers if key else ():
        _attend(ctx, offer, reader)
    if call.destinations:
        _invite_all(ctx, offer, call.destinations)


def on_ready(ctx: EngineContext, offer: Offer, call: ReadyCalled) -> None:
    before = extents.declared(offer)
    if offer.state not in OPEN or extents.repeats_the_last(before, call):
        ctx.advance(offer, OfferTrigger.READY)
        return
    extents.require_room(offer)
    after = extents.advanced(before, call)
    if call.final:
        for extent in after:
            extent.require_room_for(extent.stop)
    if call.aux is not None:
        offer.aux = call.aux  # which goes only with the last grant
    if extents.declare(ctx, offer, after, call.fence):
        on_declared(ctx, offer)


def on_declared(ctx: EngineContext, offer: Offer) -> None:
    ctx.advance(offer, OfferTrigger.READY)
    final = offer.extents[0].final
    if final:
        _note_progress(ctx, offer)
    for reader in offer.readers:
        if reader.state is ReaderState.READING and (final or reader.follows):
            _grant(ctx, offer, reader)


def on_cache_closed(ctx: EngineContext, event: CacheClosed) -> None:
    for link in ctx.core.links.values():
        if event.cache in link.described:
            link.described.remove(event.cache)
            ctx.send(link, Forget(event.cache))


def _timeout(ctx: EngineContext, call: OfferCalled) -> float:
    if call.timeout is not None:
        return call.timeout
    return NEVER if call.keep else limits.LEASES_IN_A_TIMEOUT * ctx.core.settings.lease


def _note_progress(ctx: EngineContext, offer: Offer) -> None:
    if offer.extents[0].final:
        ctx.advance(offer, OfferTrigger.WRITTEN)
        if offer.readers:
            ctx.advance(offer, OfferTrigger.ATTENDED)
        if not offer.keep:
            offer.lease_ends_at = ctx.now + ctx.core.settings.lease
    ctx.core.timers.set(offer, offer.due_at)


# Readers arrive, and are granted.


def on_want(ctx: EngineContext, link: Link, want: Want) -> None:
    core = ctx.core
    if want.pull in link.readers:
        raise ProtocolError(f"a second pull numbered {want.pull}")
    if link.state is LinkState.FAILING or (want.moves and not _supersede(ctx, link, want)):
        return  # it is asking on another link, or soon will
    offer = core.offers.get(want.key)
    if link.peer and link.peer.is_stranger:
        _tell_ended(ctx, link, want.pull, _STRANGER)
        if offer and link in offer.destinations:
            offer.peer = link.address
            end(ctx, offer, OfferTrigger.REJECT, _STRANGER)
    elif core.readers >= limits.MAX_READERS:
        _tell_ended(ctx, link, want.pull, Result(Status.LIMIT, f"{core.readers:,} pulls are already open"))
    elif offer and offer.state in OPEN:
        _attend(ctx, offer, _new_reader(ctx, link, want))
    elif failure := _known_failure(ctx, want.key):
        _tell_ended(ctx, link, want.pull, _for_others(failure))
    else:
        _await_offer(ctx, _new_reader(ctx, link, want))


def _new_reader(ctx: EngineContext, link: Link, want: Want) -> Reader:
    number = ctx.core.new_number()
    reader = Reader(number, link, want.pull, want.key, want.rank, want.ranks, want.follows, want.moves)
    link.readers[reader.pull] = reader
    ctx.core.readers += 1
    return reader


def _supersede(ctx: EngineContext, link: Link, want: Want) -> bool:
    """The same pull may have come by a link that it has left, in either order. False if this is older."""
    for sibling in ctx.core.peers[link.peer.incarnation] if link.peer else ():
        if reader := sibling.readers.get(want.pull):
            if reader.moves > want.moves:
                return False
            if reader.moves < want.moves:
                _make_way(ctx, reader)
    return True


def _attend(ctx: EngineContext, offer: Offer, reader: Reader) -> None:
    offer.readers[reader] = None
    if offer.state is OfferState.OFFERED:
        ctx.advance(offer, OfferTrigger.ATTENDED)
    _admit(ctx, offer, reader)


def _admit(ctx: EngineContext, offer: Offer, reader: Reader) -> None:
    """Unless it is kept, an offer is for one server, and has one place for each of its ranks."""
    link = reader.link
    if not offer.keep:
        if offer.ranks not in (0, reader.ranks) or reader.rank in offer.claimed:
            _contend(ctx, offer, reader)
            return
        offer.contenders.pop(reader, None)
        if offer.graces:
            offer.graces = {r: it for r, it in offer.graces.items() if r != reader.rank and r < reader.ranks}
        offer.ranks = reader.ranks
        offer.claimed.add(reader.rank)
        offer.peer = offer.peer or link.address
    offer.granted_at = min(offer.granted_at, ctx.now)
    for extent in offer.extents:
        if extent.cache.id not in link.described:
            link.described.add(extent.cache.id)
            ctx.emit(Expose(link.id, extent.cache.id))
            ctx.send(link, Describe(extent.cache))
    _grant(ctx, offer, reader)


def _contend(ctx: EngineContext, offer: Offer, reader: Reader) -> None:
    """Its place is taken, but perhaps by an earlier attempt whose withdrawal is still on its way."""
    if reader not in offer.contenders:
        ctx.advance(reader, ReaderTrigger.CONTEND)
        offer.contenders[reader] = ctx.now + limits.GRACE_SECONDS
    if reader.ranks == offer.ranks:
        may_come_free = any(each.state in GRANTED and each.rank == reader.rank for each in offer.readers)
    else:
        may_come_free = not offer.released
    if may_come_free and ctx.now < offer.contenders[reader]:
        ctx.core.timers.set(offer, offer.due_at)
    else:
        was_invited = any(reader.link.leads_to_same(each) for each in offer.destinations)
        _turn_away(ctx, reader, _left_out(offer) if was_invited else _TAKEN)


def _reconsider_contenders(ctx: EngineContext, offer: Offer) -> None:
    for reader in list(offer.contenders):
        _admit(ctx, offer, reader)


def _grant(ctx: EngineContext, offer: Offer, reader: Reader) -> None:
    """Tell a reader how the offer stands, leaving out the blocks that it knows."""
    final = offer.extents[0].final
    ctx.advance(reader, ReaderTrigger.LAST_GRANT if final else ReaderTrigger.GRANT)
    granted, known = [], []
    for position, extent in enumerate(offer.extents):
        blocks = extent.blocks[reader.known[position] :] if reader.known else extent.blocks
        granted.append(GrantedExtent(extent.cache.id, blocks, extent.start, extent.end, extent.marks))
        known.append(len(extent.blocks))
    reader.known = tuple(known)
    ctx.send(reader.link, Grant(reader.pull, tuple(granted), final, offer.aux if final else b""))


# Readers read, and confirm.


def on_follow(ctx: EngineContext, link: Link, follow: Follow) -> None:
    if reader := _sender(ctx, link, follow.pull, ReaderTrigger.FOLLOW):
        ctx.advance(reader, ReaderTrigger.FOLLOW)
        offer = ctx.core.offers[reader.key]
        if not reader.follows and offer.extents[0].marks:
            _grant(ctx, offer, reader)
        reader.follows = True


def on_fetch(ctx: EngineContext, link: Link, fetch: Fetch) -> None:
    if reader := _sender(ctx, link, fetch.pull, ReaderTrigger.FETCH):
        ctx.advance(reader, ReaderTrigger.FETCH)
        offer = ctx.core.offers[reader.key]
        if len(reader.sends) >= limits.MAX_SENDS_A_READER:
            raise ProtocolError(f"more than {limits.MAX_SENDS_A_READER} fetches at once for one pull")
        plans = tuple(_checked_plan(offer, portion) for portion in fetch.portions)
        job = ctx.core.new_number()
        ctx.core.jobs[job] = offer
        offer.sends[job] = reader
        reader.sends.append(job)
        ctx.emit(Send(job, offer.id, link.id, fetch.tag, plans))


def on_send_ended(ctx: EngineContext, offer: Offer, event: JobEnded) -> None:
    """A send that failed, unless through this host, has broken its link, and the reader will see that."""
    ctx.advance(offer, OfferTrigger.SENT)
    offer.sends.pop(event.job).sends.remove(event.job)
    if event.is_local and offer.state in OPEN:
        end(ctx, offer, OfferTrigger.SEND_FAILED, Result(Status.FAILED, f"the copy broke: {event.failure}"))
    else:
        _report_if_stopped(ctx, offer)


def on_confirm(ctx: EngineContext, link: Link, confirm: Confirm) -> None:
    """Readers are dismissed when their offer ends, so one that is still here read blocks that were held."""
    if reader := _sender(ctx, link, confirm.pull, ReaderTrigger.CONFIRM):
        offer = ctx.core.offers[reader.key]
        ctx.advance(offer, OfferTrigger.CONFIRM)
        ctx.send(link, Confirmed(reader.pull))
        offer.nbytes += confirm.nbytes
        offer.released += 1
        if not offer.keep:
            offer.peer_bytes[link.address] = offer.peer_bytes.get(link.address, 0) + confirm.nbytes
            if offer.destinations and link.peer:
                offer.read_by.add(link.peer.incarnation)
                _revoke_served(ctx, offer)
        if offer.contenders or not _is_released(offer):
            _leave(ctx, reader, ReaderTrigger.CONFIRM)
            _reconsider_contenders(ctx, offer)
        else:
            _drop(ctx, reader, ReaderTrigger.CONFIRM)
        _end_if_released(ctx, offer)


def _sender(ctx: EngineContext, link: Link, number: int, trigger: ReaderTrigger) -> Reader | None:
    """The reader that has sent a message, provided that its table allows one like that now."""
    reader = link.readers.get(number)
    if reader is None:
        ctx.late(READER, ReaderState.ENDED, trigger, number)
    else:
        ctx.require_row(reader, trigger)
    return reader


def _checked_plan(offer: Offer, portion: Portion) -> plan.CopyPlan:
    part = plan.Slice(portion.layers, portion.head, portion.heads, portion.start, portion.end)
    if portion.position >= len(offer.extents) or not plan.covers(offer.extents[portion.position], part):
        raise ProtocolError("a fetch of tokens that were not granted")
    return plan.plan_for(offer.extents[portion.position], part, portion.grain, portion.axes)


def _is_released(offer: Offer) -> bool:
    return offer.released == offer.ranks and all(link.state in UP for link in offer.destinations)


def _end_if_released(ctx: EngineContext, offer: Offer) -> None:
    if _is_released(offer):
        result = _left_out(offer) if offer.destinations else SUCCESS
        offer.peer = next((link.address for link in offer.destinations), offer.peer)
        end(ctx, offer, OfferTrigger.RELEASED, result)


# Readers fail, or leave.


def on_withdraw(ctx: EngineContext, link: Link, withdraw: Withdraw) -> None:
    if reader := _sender(ctx, link, withdraw.pull, ReaderTrigger.LEAVE):
        if withdraw.was_granted or reader.state not in GRANTED:
            fail_reader(ctx, reader, _result_from(link, withdraw))
        else:
            _give_grace(ctx, ctx.core.offers[reader.key], reader.rank, _result_from(link, withdraw))
            _make_way(ctx, reader)


def on_retract(ctx: EngineContext, link: Link, retract: Retract) -> None:
    if reader := _sender(ctx, link, retract.pull, ReaderTrigger.LEAVE):
        _make_way(ctx, reader)


def on_abandon(ctx: EngineContext, link: Link, abandon: Abandon) -> None:
    """It touches only an offer that the sender could have been a reader of."""
    offer = ctx.core.offers.get(abandon.key)
    if offer is None or offer.state not in OPEN or offer.began_at > ctx.now - abandon.ago:
        return
    if not offer.ranks or (abandon.rank < offer.ranks and abandon.rank not in offer.claimed):
        _give_grace(ctx, offer, abandon.rank, _result_from(link, abandon))


def on_readers_failed(ctx: EngineContext, link: Link, message: GroupFailed) -> None:
    """It touches only an offer that the sender has read, and that still waits for another rank."""
    offer = ctx.core.offers.get(message.key)
    if offer is None or offer.state not in OPEN:
        return
    if link.address in offer.peer_bytes and len(offer.claimed) < offer.ranks:
        _end_for_peer(ctx, offer, OfferTrigger.READER_FAILED, _result_from(link, message))


def on_data_lost(ctx: EngineContext, link: Link) -> None:
    """Readers that have no grant will ask again, and an offer granted to them here would be lost."""
    for reader in [reader for reader in link.readers.values() if reader.state not in GRANTED]:
        _leave(ctx, reader, ReaderTrigger.LEAVE)


def fail_reader(ctx: EngineContext, reader: Reader, result: Result) -> None:
    """One reader's failure ends the offer for all, unless it is kept or the reader had no grant."""
    if reader.state in GRANTED and not (offer := ctx.core.offers[reader.key]).keep:
        _drop(ctx, reader, ReaderTrigger.LEAVE)
        _end_for_peer(
            ctx, offer, OfferTrigger.READER_FAILED, attrs.evolve(result, reader=reader.link.address)
        )
    else:
        _leave(ctx, reader, ReaderTrigger.LEAVE)


def _give_grace(ctx: EngineContext, offer: Offer, rank: int, result: Result) -> None:
    """A pull that had no grant may have failed before this offer was made, and no clock could tell.

    If so the offer is a retry, and that rank is about to ask again. Otherwise the failure ends it.
    """
    if not offer.keep:
        offer.graces.setdefault(rank, (ctx.now + limits.GRACE_SECONDS, result))
        ctx.core.timers.set(offer, offer.due_at)


def _make_way(ctx: EngineContext, reader: Reader) -> None:
    """It has read nothing, so its place can go to another."""
    offer = ctx.core.offers.get(reader.key)
    if offer and reader.state in GRANTED and not offer.keep:
        offer.claimed.remove(reader.rank)
        if not offer.claimed:
            offer.ranks, offer.granted_at = 0, NEVER
            offer.peer = offer.peer if offer.kind == "push" else ""
    _leave(ctx, reader, ReaderTrigger.LEAVE)
    if offer:
        _reconsider_contenders(ctx, offer)


def _turn_away(ctx: EngineContext, reader: Reader, result: Result) -> None:
    """Fail one reader, and leave the rest as it is."""
    _tell_ended(ctx, reader.link, reader.pull, result)
    _leave(ctx, reader, ReaderTrigger.DISMISS)


def _dismiss_all(ctx: EngineContext, holder: Offer | Key, result: Result) -> None:
    for reader in list(holder.readers):
        _tell_ended(ctx, reader.link, reader.pull, _for_others(result))
        _drop(ctx, reader, ReaderTrigger.DISMISS)


def _leave(ctx: EngineContext, reader: Reader, trigger: ReaderTrigger) -> None:
    """Drop a reader from an offer or a key that goes on without it."""
    holder = _drop(ctx, reader, trigger)
    if isinstance(holder, Key):
        if not holder.readers:
            _forget(ctx, holder, KeyTrigger.UNATTENDED)
        return
    if holder.lease_ends_at != NEVER:
        holder.lease_ends_at = max(holder.lease_ends_at, reader.link.heard_at + ctx.core.settings.lease)
    if not holder.readers and holder.state is OfferState.SERVING:
        ctx.advance(holder, OfferTrigger.UNATTENDED)


def _drop(ctx: EngineContext, reader: Reader, trigger: ReaderTrigger) -> Offer | Key:
    core = ctx.core
    holder = core.keys[reader.key] if reader.state is ReaderState.WAITING else core.offers[reader.key]
    ctx.advance(reader, trigger)
    del reader.link.readers[reader.pull], holder.readers[reader]
    if isinstance(holder, Offer):
        holder.contenders.pop(reader, None)
    core.readers -= 1
    ctx.release(reader.link)
    for job in reader.sends:
        ctx.emit(Stop(job))
    return holder


def _tell_ended(ctx: EngineContext, link: Link, pull: int, result: Result) -> None:
    ctx.send(link, Ended(pull, result.status, result.cause))


def _result_from(link: Link, message: Withdraw | Reject | Abandon | GroupFailed) -> Result:
    """To the source, a reader that ran out of time is one that gave up."""
    status = Status.CANCELLED if message.status is Status.TIMEOUT else message.status
    return Result(status, f"at the receiver, {reasons.printable(message.cause)}", link.address)


def _for_others(result: Result) -> Result:
    if result.reader:
        return Result(result.status, f"the reader at {result.reader} ended the offer ({result.cause})")
    return result


# A push's destinations.


def on_reject(ctx: EngineContext, link: Link, reject: Reject) -> None:
    offer = ctx.core.offers.get(reject.key)
    if offer and link in offer.destinations and not offer.keep:
        _end_for_peer(ctx, offer, OfferTrigger.REJECT, _result_from(link, reject))


def on_destination_up(ctx: EngineContext, offer: Offer) -> None:
    """Only now is it known whether a reader that came by another link was this destination."""
    if offer.read_by:
        _revoke_served(ctx, offer)
        _end_if_released(ctx, offer)


def on_destination_lost(ctx: EngineContext, offer: Offer, link: Link, result: Result) -> None:
    if _is_shared(offer):
        _leave_destination(ctx, offer, link)
    else:
        _end_for_peer(ctx, offer, OfferTrigger.LINK_LOST, attrs.evolve(result, reader=link.address))


def movable(link: Link) -> list[Offer]:
    """The pushes that this peer has not asked for."""
    asked_for = {reader.key for reader in link.readers.values()}
    return [offer for offer in link.pushes.values() if offer.key not in asked_for and not _is_shared(offer)]


def move(ctx: EngineContext, offer: Offer, old: Link, new: Link) -> None:
    _revoke(ctx, offer, old, failed=False)
    offer.moves += 1
    _invite(ctx, offer, new)
    on_destination_up(ctx, offer)


def _is_shared(offer: Offer) -> bool:
    """A kept push that has been read, perhaps long ago, is a shared prefix like any other."""
    return offer.keep and offer.granted_at != NEVER


def _invite_all(ctx: EngineContext, offer: Offer, addresses: tuple[str, ...]) -> None:
    links, unreached = routes.reach_all(ctx, addresses)
    for link in links:
        _invite(ctx, offer, link)
    if unreached:
        offer.peer, result = unreached
        end(ctx, offer, OfferTrigger.LINK_LOST, result)


def _invite(ctx: EngineContext, offer: Offer, link: Link) -> None:
    offer.destinations[link] = None
    link.pushes[offer.id] = offer
    rank, ranks = rank_among_all(offer.extents[0].cache.layout)
    ctx.send(link, Invite(offer.key, rank, ranks, offer.moves), offer.id)


def _revoke_served(ctx: EngineContext, offer: Offer) -> None:
    """They need nothing more, and may close."""
    for link in list(offer.destinations):
        if link.state in UP and link.peer and link.peer.incarnation in offer.read_by:
            _revoke(ctx, offer, link, failed=False)


def _revoke(ctx: EngineContext, offer: Offer, destination: Link, *, failed: bool) -> None:
    if destination.dial_failure:
        destination.unsent.pop(offer.id, None)  # nobody is there, and a newcomer need not know
    else:
        ctx.send(destination, Revoke(offer.key, failed))
    _leave_destination(ctx, offer, destination)


def _leave_destination(ctx: EngineContext, offer: Offer, destination: Link) -> None:
    del destination.pushes[offer.id], offer.destinations[destination]
    ctx.release(destination)


def _left_out(offer: Offer) -> Result:
    reader = next(iter(offer.peer_bytes), None) or next(each.link.address for each in offer.readers)
    return Result(
        Status.INVALID,
        f"the server of {reader} has taken the push, which is for one server unless it has keep=True",
    )


# Ending.


def end(ctx: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    """The first result is the one reported, once no send is running."""
    was = offer.state
    ctx.advance(offer, trigger)
    if was is OfferState.STOPPING:
        return
    offer.result = result
    ctx.core.timers.clear(offer)
    extents.drop_fences(ctx, offer)
    _dismiss_all(ctx, offer, result)
    for link in list(offer.destinations):
        _revoke(ctx, offer, link, failed=result.status is not Status.OK)
    _report_if_stopped(ctx, offer)


def on_due(ctx: EngineContext, offer: Offer) -> None:
    lease = ctx.core.settings.lease
    if offer.lease_ends_at != NEVER:
        renewals = (reader.link.heard_at + lease for reader in offer.readers)
        offer.lease_ends_at = max((offer.lease_ends_at, *renewals))
    _reconsider_contenders(ctx, offer)
    if offer.graces and ctx.now >= offer.due_at:
        _, result = next(iter(offer.graces.values()))
        _end_for_peer(ctx, offer, OfferTrigger.GRACE_OUT, result)
    elif ctx.now >= offer.deadline and offer.deadline <= offer.lease_ends_at:
        cause = f"{_lacking(offer)} within its timeout of {reasons.seconds(offer.deadline - offer.began_at)}"
        _time_out(ctx, offer, OfferTrigger.DEADLINE, Result(Status.TIMEOUT, cause))
    elif ctx.now >= offer.lease_ends_at:
        lapse = "its reader fell silent" if offer.readers else _lacking(offer)
        cause = f"its lease of {reasons.seconds(lease)} ran out, as {lapse}"
        _time_out(ctx, offer, OfferTrigger.LEASE_OUT, Result(Status.EXPIRED, cause))
    else:
        ctx.core.timers.set(offer, offer.due_at)


def _end_for_peer(ctx: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    if offer.state in OPEN:
        offer.peer = result.reader
    end(ctx, offer, trigger, result)


def _time_out(ctx: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    if link := next((link for link in offer.destinations if link.dial_failure), None):
        offer.peer = link.address
        cause = f"no link was made in time: {link.dial_failure}"
        result = Result(Status.PEER_LOST, reasons.after_loss(link, cause))
    end(ctx, offer, trigger, result)


def _lacking(offer: Offer) -> str:
    if offer.state is OfferState.WRITING:
        return "its event did not pass" if offer.held else "its last ready() did not come"
    if offer.keep:
        return "it was not cancelled"
    if offer.readers:
        return "its reader did not finish"
    if offer.released:
        return f"only {offer.released} of {offer.ranks} ranks pulled that key"
    return "nobody expected that key" if offer.kind == "push" else "nobody pulled that key"


def _report_if_stopped(ctx: EngineContext, offer: Offer) -> None:
    if offer.state is not OfferState.STOPPING or offer.sends:
        return
    ctx.advance(offer, OfferTrigger.STOPPED)
    del ctx.core.offers[offer.key]
    ok = offer.result.status is Status.OK
    granted_at = min(offer.granted_at, ctx.now)
    readers = len(offer.peer_bytes) if ok else 1
    outcome = Outcome(
        key=offer.key,
        kind=offer.kind,
        status=offer.result.status,
        reason=reasons.sentence(offer.kind, offer.key, offer.peer, offer.result, readers),
        peer=offer.peer,
        aux=offer.aux,
        ranges=tuple((extent.start, extent.stop) for extent in extents.declared(offer)),
        nbytes=offer.nbytes,
        waiting=granted_at - offer.began_at,
        copying=ctx.now - granted_at,
    )
    ctx.report(offer.id, outcome, offer.peer_bytes)
    if not ok:
        duration = max(ctx.core.settings.lease, limits.MEMORY_OF_A_FAILURE_SECONDS)
        _remember(ctx, _key(ctx, offer.key), KeyTrigger.OFFER_FAILED, offer.result, duration)


# Keys: a refusal or a decline may come before the offer, and so may readers.


def on_refuse_called(ctx: EngineContext, call: RefuseCalled) -> None:
    if offer := ctx.core.offers.get(call.key):
        end(ctx, offer, OfferTrigger.REFUSE, _REFUSED)
    elif (key := _key(ctx, call.key)).state is KeyState.DECLINED:
        ctx.advance(key, KeyTrigger.REFUSE)
    else:
        _remember(ctx, key, KeyTrigger.REFUSE, _REFUSED, ctx.core.settings.lease)


def on_decline(ctx: EngineContext, link: Link, decline: Decline) -> None:
    result = Result(Status.DECLINED, "at the receiver, its caller declined it", link.address)
    offer = ctx.core.offers.get(decline.key)
    if offer and offer.keep:
        for reader in [reader for reader in offer.readers if reader.link is link]:
            _turn_away(ctx, reader, result)
    elif offer:
        _end_for_peer(ctx, offer, OfferTrigger.DECLINE, result)
    elif not _was_declined_by_another(key := _key(ctx, decline.key), link):
        _remember(ctx, key, KeyTrigger.DECLINE, result, ctx.core.settings.lease)


def on_group_failed(ctx: EngineContext, name: str) -> None:
    """The offer that an early decline waits for will not be made, and the next is a retry."""
    key = ctx.core.keys.get(name)
    if key and key.state is KeyState.DECLINED:
        _forget(ctx, key, KeyTrigger.FORGET)


def on_key_due(ctx: EngineContext, key: Key) -> None:
    _forget(ctx, key, KeyTrigger.FORGET)


def on_drain(ctx: EngineContext) -> None:
    """No more will be offered, so readers that wait for that are told at once."""
    for reader in [reader for key in ctx.core.keys.values() for reader in key.readers]:
        _turn_away(ctx, reader, _CLOSING)


def _key(ctx: EngineContext, name: str) -> Key:
    """Its record, which is NEW if nothing was known of it."""
    key = ctx.core.keys.get(name)
    if key is None:
        key = ctx.core.keys[name] = Key(ctx.core.new_number(), name)
    return key


def _await_offer(ctx: EngineContext, reader: Reader) -> None:
    key = _key(ctx, reader.key)
    ctx.advance(key, KeyTrigger.WANT)
    ctx.advance(reader, ReaderTrigger.WAIT)
    key.readers[reader] = None
    if ctx.core.is_closing:
        _turn_away(ctx, reader, _CLOSING)


def _known_failure(ctx: EngineContext, name: str) -> Result | None:
    if stopping := ctx.core.offers.get(name):
        return None if stopping.result.status is Status.OK else stopping.result
    key = ctx.core.remembered.get(name)
    return key.failure if key else None


def _was_declined_by_another(key: Key, link: Link) -> bool:
    """Each rank of a server may decline a request. Only the first counts, or the rest would end a retry."""
    was_declined = key.state is KeyState.REMEMBERED and key.failure.status is Status.DECLINED
    return was_declined and key.failure.reader not in ("", link.address)


def _remember(ctx: EngineContext, key: Key, trigger: KeyTrigger, failure: Result, duration: float) -> None:
    ctx.advance(key, trigger)
    key.failure = failure
    _dismiss_all(ctx, key, failure)
    remembered = ctx.core.remembered
    remembered.pop(key.name, None)
    remembered[key.name] = key
    ctx.core.timers.set(key, ctx.now + duration)
    if len(remembered) > limits.MAX_REMEMBERED_KEYS:
        _forget(ctx, next(iter(remembered.values())), KeyTrigger.FORGET)


def _forget(ctx: EngineContext, key: Key, trigger: KeyTrigger) -> None:
    ctx.advance(key, trigger)
    del ctx.core.keys[key.name]
    ctx.core.remembered.pop(key.name, None)
    ctx.core.timers.clear(key)
