"""The sending side: the caller offers and declares what is written, and the core publishes that on the board.

The board answers readers by itself, so an offer that goes well passes only through `on_offer_called`,
`on_found` and `on_committed`. The core hears of each after the fact, and may meanwhile have dropped the
reader, its link or its turn. So the board's news says all that is needed to count it. Every early ending
leads to `end`.

A push is an offer that also invites its destinations to pull. Before a key is offered, and after its offer
has failed, a `Key` holds its readers or the reason.
"""

import zlib
from collections.abc import Iterable
from typing import cast

import attrs
from msgspec.structs import astuple

from fsmkv.entities import limits
from fsmkv.entities.effects import (
    Admit,
    CloseTurn,
    Dismiss,
    Expose,
    Extend,
    Forfeit,
    Publish,
    PublishedExtent,
    Send,
    Serve,
    Stop,
    Unpublish,
)
from fsmkv.entities.events import (
    CacheClosed,
    Committed,
    Forfeited,
    Found,
    JobEnded,
    OfferCalled,
    ReadyCalled,
    RefuseCalled,
    Sending,
    Unpublished,
)
from fsmkv.entities.messages import (
    Abandon,
    Confirm,
    Decline,
    Describe,
    Ended,
    Fetch,
    Follow,
    Forget,
    GiveBack,
    GroupFailed,
    Invite,
    Portion,
    ProtocolError,
    PullFailed,
    Queued,
    Reject,
    Retract,
    Revoke,
    Want,
)
from fsmkv.entities.outcome import SUCCESS, Outcome, Result, Status
from fsmkv.entities.records import NEVER, Absence, Grace, Key, Link, Offer, Reader, Turn
from fsmkv.errors import Error
from fsmkv.handlers import extents, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.layout.extent import Geometry, place
from fsmkv.machines.link import UP, LinkState
from fsmkv.machines.offer import (
    OPEN,
    READER,
    KeyState,
    KeyTrigger,
    OfferState,
    OfferTrigger,
    ReaderState,
    ReaderTrigger,
    TurnState,
    TurnTrigger,
)

_REFUSED = Result(Status.DECLINED, "its caller refused it")
_CLOSING = Result(Status.PEER_LOST, "the engine is closing, and will not offer that key")
_STRANGER = Result(Status.DENIED, reasons.ONLY_ITS_OWN_USER)
_TAKEN = Result(Status.EXPIRED, "another reader has taken that offer")
_NOT_FOUND = Result(Status.NOT_FOUND, "that key is not on offer", spares_offers=True)
_ITS_GROUP = 0  # among an offer's failures
_NO_PULL = 0  # in the place of a rank that never asked
_LINK_GONE = Result(Status.PEER_LOST, "its reader's link was closed")


# Offering.


def on_offer_called(ctx: EngineContext, call: OfferCalled) -> None:
    core = ctx.core
    if call.key in core.offers:
        raise Error(f"key {call.key!r} is still open: its {core.offers[call.key].kind} has no outcome yet")
    receivers, lease = 0 if call.keep else call.receivers, call.lease or core.settings.lease
    offer = Offer(call.operation, call.key, call.kind, call.extents, call.aux, receivers, lease, ctx.now)
    core.operations[offer.id] = core.offers[offer.key] = offer
    ctx.advance(offer, OfferTrigger.OFFER)
    if call.fence:
        extents.hold_back(ctx, offer, call.fence)
    if call.destinations:
        offer.peer = routes.without_incarnation(call.destinations[0])
    key = core.keys.get(offer.key)
    if key and not _take_over(ctx, offer, key):
        return
    offer.deadline = ctx.now + _timeout(offer, call)
    _note_progress(ctx, offer)
    for extent in offer.extents:
        if extent.cache.id not in core.offered_caches:
            core.offered_caches[extent.cache.id] = extent.cache
            _describe(ctx, extent.cache, _served_links(ctx))
    ctx.emit(Publish(offer.id, offer.key, receivers, _news(offer), offer.extents[0].final, offer.aux))
    declines = list(key.declines.values()) if key and receivers else []
    for absence in declines:
        _decline(ctx, offer, absence)
    _admit_contenders(ctx, offer)
    if call.destinations:
        _invite_all(ctx, offer, call.destinations, [each.result.reader for each in declines])


def on_ready(ctx: EngineContext, offer: Offer, call: ReadyCalled) -> None:
    before = extents.declared(offer)
    if offer.state not in OPEN or extents.repeats_the_last(before, call):
        ctx.advance(offer, OfferTrigger.READY)
        return
    extents.require_room(offer)
    after = extents.advanced(before, call, writes=False)
    if call.aux is not None:
        offer.aux = call.aux
    if extents.declare(ctx, offer, after, call.fence):
        on_declared(ctx, offer)


def on_declared(ctx: EngineContext, offer: Offer) -> None:
    ctx.advance(offer, OfferTrigger.READY)
    final = offer.extents[0].final
    if final:
        _note_progress(ctx, offer)
    ctx.emit(Extend(offer.id, _news(offer), final, offer.aux if final else b""))


def _timeout(offer: Offer, call: OfferCalled) -> float:
    if call.timeout is not None:
        return call.timeout
    return NEVER if call.keep else limits.LEASES_IN_A_TIMEOUT * offer.lease


def _note_progress(ctx: EngineContext, offer: Offer) -> None:
    if offer.extents[0].final:
        ctx.advance(offer, OfferTrigger.WRITTEN)
        if offer.readers:
            ctx.advance(offer, OfferTrigger.ATTENDED)
        if offer.receivers:
            offer.lease_ends_at = ctx.now + offer.lease
    ctx.core.timers.set(offer, offer.due_at)


def _news(offer: Offer) -> tuple[PublishedExtent, ...]:
    """How the offer stands, leaving out the blocks that the board has."""
    news, published = [], []
    for position, extent in enumerate(offer.extents):
        news.append(PublishedExtent.of(extent, offer.published[position] if offer.published else 0))
        published.append(len(extent.blocks))
    offer.published = tuple(published)
    return tuple(news)


# Every peer knows every cache that has been offered, so that the board can grant with no more ado.


def on_link_up(ctx: EngineContext, link: Link) -> None:
    if _may_read(link):
        for cache in ctx.core.offered_caches.values():
            _describe(ctx, cache, [link])
        ctx.emit(Serve(link.id, serves=True, peer=_peer_number(link.incarnation)))


def on_cache_closed(ctx: EngineContext, event: CacheClosed) -> None:
    if ctx.core.offered_caches.pop(event.cache, None):
        for link in _served_links(ctx):
            ctx.send(link, Forget(event.cache))


def _describe(ctx: EngineContext, cache: Geometry, links: Iterable[Link]) -> None:
    for link in links:
        ctx.emit(Expose(link.id, cache.id))
        ctx.send(link, Describe(cache))


def _served_links(ctx: EngineContext) -> list[Link]:
    return [link for links in ctx.core.peers.values() for link in links if _may_read(link)]


def _peer_number(incarnation: str) -> int:
    """The board's name for an engine. If two shared one, it would only leave more to the core."""
    return 1 + zlib.crc32(incarnation.encode())


def _may_read(link: Link) -> bool:
    return not (link.peer and link.peer.is_stranger)


# Readers for which the board had no place wait here, until it may have one.


def on_want(ctx: EngineContext, link: Link, want: Want) -> None:
    core = ctx.core
    _require_new(link, want.pull)
    if link.state is LinkState.FAILING or (want.moves and not _supersede(ctx, link, want)):
        return  # it is asking on another link, or soon will
    offer = core.offers.get(want.key)
    if not _may_read(link):
        _tell_ended(ctx, link, want.pull, _STRANGER)
        if offer and link in offer.destinations:
            _lose_destination(ctx, offer, link, OfferTrigger.REJECT, _STRANGER)
    elif core.readers >= limits.MAX_READERS or len(link.readers) >= limits.MAX_READERS_A_LINK:
        _tell_ended(ctx, link, want.pull, Result(Status.LIMIT, f"{core.readers:,} pulls are already open"))
    elif offer and offer.state in OPEN and (refusal := _why_no_turn(offer, link, want)):
        _tell_ended(ctx, link, want.pull, refusal)
    elif offer and offer.state in OPEN:
        _contend(ctx, offer, _new_reader(ctx, link, want))
        ctx.emit(Admit(link.id, want))
    elif not want.waits:
        _tell_ended(ctx, link, want.pull, _NOT_FOUND)
    elif failure := _known_failure(ctx, link, want):
        _tell_ended(ctx, link, want.pull, _for_others(failure))
    else:
        _await_offer(ctx, _new_reader(ctx, link, want))


def _require_new(link: Link, pull: int) -> None:
    if pull in link.readers:
        raise ProtocolError(f"a second pull numbered {pull}")


def _new_reader(ctx: EngineContext, link: Link, want: Want) -> Reader:
    reader = link.readers[want.pull] = Reader(ctx.core.new_number(), link, want)
    ctx.core.readers += 1
    return reader


def _supersede(ctx: EngineContext, link: Link, want: Want) -> bool:
    """The same pull may have come by a link that it has left, in either order. False if this is older."""
    for sibling in ctx.core.peers.get(link.incarnation, ()):
        if reader := sibling.readers.get(want.pull):
            if reader.want.moves > want.moves:
                return False
            if reader.want.moves < want.moves:
                _make_way(ctx, reader)
    return True


def _contend(ctx: EngineContext, offer: Offer, reader: Reader) -> None:
    ctx.advance(reader, ReaderTrigger.CONTEND)
    offer.contenders[reader] = None
    rank, ranks = place(offer.extents)
    if rank == 0 and ranks > 1 and offer.reminds_at == NEVER:
        offer.reminds_at = ctx.now + limits.GRACE_SECONDS
        ctx.core.timers.set(offer, offer.due_at)


def _remind_contenders(ctx: EngineContext, offer: Offer) -> None:
    offer.reminds_at = ctx.now + limits.GRACE_SECONDS if offer.contenders else NEVER
    for reader in offer.contenders:
        ctx.send(reader.link, Queued(reader.want.pull))


def _admit_contenders(ctx: EngineContext, offer: Offer) -> None:
    for reader in offer.contenders:
        ctx.emit(Admit(reader.link.id, reader.want))


# News from the board: readers are granted, fetch, and commit.


def on_found(ctx: EngineContext, link: Link | None, found: Found) -> None:
    offer = cast(Offer, ctx.core.operations[found.offer])
    reader = link.readers.get(found.pull) if link else None
    want = Want(found.pull, offer.key, found.rank, found.ranks, True, found.moves, found.receiver)
    if link and not found.is_admitted:
        routes.heard(ctx, link)
    if link is None or (reader not in offer.contenders if found.is_admitted else reader):
        _free_the_place(ctx, offer, link, found)
    elif refusal := _why_not(offer, found):
        turn = offer.turns.get(found.turn)
        if turn and (turn.state, turn.generation) == (TurnState.FAILED, found.generation):
            _take(ctx, offer, found, link.incarnation)  # It has had that turn all the same.
        if reader:
            _turn_away(ctx, reader, refusal)
        else:
            _tell_ended(ctx, link, found.pull, refusal)
    elif refusal := _why_no_turn(offer, link, want):
        ctx.emit(Dismiss(link.id, found.pull))
        _tell_ended(ctx, link, found.pull, refusal)
        if reader:
            _leave(ctx, reader, ReaderTrigger.DISMISS)
        _admit_contenders(ctx, offer)
    else:
        _attend(ctx, offer, reader or _new_reader(ctx, link, want), found)


def _free_the_place(ctx: EngineContext, offer: Offer, link: Link | None, found: Found) -> None:
    """The reader has left since, or its link has gone, or it has used a number twice."""
    ctx.emit(Dismiss(found.link, found.pull))
    _admit_contenders(ctx, offer)
    if link and not found.is_admitted:
        _require_new(link, found.pull)
    elif not found.is_admitted and offer.state in OPEN:
        _give_grace(ctx, offer, Absence(_LINK_GONE, "", found.rank, found.ranks, found.receiver))


def _why_not(offer: Offer, found: Found) -> Result | None:
    """What has become of its offer or its turn, which the board did not yet know."""
    if offer.state not in OPEN:
        return _for_others(offer.result)
    if (turn := offer.turns.get(found.turn)) is None:
        return None
    if turn.generation != found.generation:
        return reasons.GIVEN_BACK
    return _for_others(offer.failures[turn.id]) if turn.state is TurnState.FAILED else None


def _why_no_turn(offer: Offer, link: Link, want: Want) -> Result | None:
    """Why a pull may take no turn: its engine has declined, or it lost one on a link that it has left."""
    if link.incarnation in offer.decliners:
        return _for_others(_declined_by(link.address))
    for turn in offer.turns.values() if want.moves else ():
        if turn.state is TurnState.FAILED and turn.taken.get(want.rank) == (link.incarnation, want.pull):
            return _for_others(offer.failures[turn.id])
    return None


def _attend(ctx: EngineContext, offer: Offer, reader: Reader, found: Found) -> None:
    link = reader.link
    ctx.advance(reader, ReaderTrigger.GRANT)
    offer.contenders.pop(reader, None)
    offer.readers[reader] = None
    offer.granted_at = min(offer.granted_at, max(offer.began_at, ctx.now - found.ago))
    if offer.state is OfferState.OFFERED:
        ctx.advance(offer, OfferTrigger.ATTENDED)
    if offer.receivers:
        reader.turn = _take(ctx, offer, found, link.incarnation)
        reader.turn.receiver = found.receiver
        offer.peer = offer.peer or link.address
        if offer.graces:
            offer.graces = [grace for grace in offer.graces if not _is_retried(offer, grace.absence, reader)]
        if offer.lease < ctx.core.settings.lease:
            routes.ask_for_renewals(ctx, link, offer.lease)


def on_sending(ctx: EngineContext, event: Sending) -> None:
    offer, reader = cast(Offer, ctx.core.operations[event.offer]), _reader_in(ctx, event, ReaderTrigger.FETCH)
    _note_send(ctx, offer, reader, event.job)
    if reader is None:
        ctx.emit(Stop(event.job))


def on_committed(ctx: EngineContext, event: Committed) -> None:
    offer, reader = (
        cast(Offer, ctx.core.operations[event.offer]),
        _reader_in(ctx, event, ReaderTrigger.COMMIT),
    )
    ctx.advance(offer, OfferTrigger.COMMIT)
    offer.nbytes += event.nbytes
    if offer.receivers and event.generation == _turn(ctx, offer, event.turn).generation:
        _count_in(ctx, offer, ctx.core.links.get(event.link), event)
    if reader and _is_released(offer):
        _drop(ctx, reader, ReaderTrigger.COMMIT)
    elif reader:
        _leave(ctx, reader, ReaderTrigger.COMMIT)
    _end_if_settled(ctx, offer)


def _reader_in(ctx: EngineContext, news: Sending | Committed, trigger: ReaderTrigger) -> Reader | None:
    if link := ctx.core.links.get(news.link):
        routes.heard(ctx, link)
        if (reader := link.readers.get(news.pull)) and reader.state is ReaderState.READING:
            return reader
    ctx.late(READER, ReaderState.ENDED, trigger, news.pull)
    return None


# What a reader says that the board has not answered.


def on_follow(ctx: EngineContext, link: Link, follow: Follow) -> None:
    _sender(ctx, link, follow.pull, ReaderTrigger.FETCH)


def on_fetch(ctx: EngineContext, link: Link, fetch: Fetch) -> None:
    """The board sends only from host memory, and on the transports that are in C."""
    if reader := _sender(ctx, link, fetch.pull, ReaderTrigger.FETCH):
        offer = ctx.core.offers[reader.want.key]
        if len(reader.sends) >= limits.MAX_SENDS_A_READER:
            raise ProtocolError(f"more than {limits.MAX_SENDS_A_READER} fetches at once for one pull")
        plans, size = [], 0
        for portion in fetch.portions:
            plans.append(_checked_plan(offer, portion))
            if link.sending_bytes + (size := size + len(plans[-1].blocks)) > limits.MAX_SENDING_BYTES:
                raise ProtocolError("fetches of too many blocks at once")
        _note_send(ctx, offer, reader, job := ctx.core.new_number(), size)
        ctx.emit(Send(job, offer.id, link.id, fetch.tag, tuple(plans)))


def on_confirm(ctx: EngineContext, link: Link, confirm: Confirm) -> None:
    if _sender(ctx, link, confirm.pull, ReaderTrigger.COMMIT):
        raise ProtocolError("a Confirm before the last grant")


def on_send_ended(ctx: EngineContext, offer: Offer, event: JobEnded) -> None:
    """A send that failed, unless through this host, has broken its link, and the reader will see that."""
    ctx.advance(offer, OfferTrigger.SENT)
    if reader := offer.sends.pop(event.job):
        reader.link.sending_bytes -= reader.sends.pop(event.job)
    if event.is_local and offer.state in OPEN:
        end(ctx, offer, OfferTrigger.SEND_FAILED, Result(Status.FAILED, f"the copy broke: {event.failure}"))
    else:
        _report_if_stopped(ctx, offer)


def _sender(ctx: EngineContext, link: Link, number: int, trigger: ReaderTrigger) -> Reader | None:
    """The reader that has sent a message, provided that its table allows one like that now."""
    reader = link.readers.get(number)
    if reader is None:
        ctx.late(READER, ReaderState.ENDED, trigger, number)
    else:
        ctx.require_row(reader, trigger)
    return reader


def _checked_plan(offer: Offer, portion: Portion) -> plan.CopyPlan:
    position, *fields = astuple(portion)
    if position < len(offer.extents) and (checked := plan.plan_within(offer.extents[position], *fields)):
        return checked
    raise ProtocolError("a fetch of tokens that were not granted")


def _note_send(ctx: EngineContext, offer: Offer, reader: Reader | None, job: int, size: int = 0) -> None:
    ctx.core.jobs[job], offer.sends[job] = offer, reader
    if reader:
        ctx.advance(reader, ReaderTrigger.FETCH)
        reader.sends[job] = size
        reader.link.sending_bytes += size


# Turns. The board hands them out, and the core says when one has failed or is given back.


def _turn(ctx: EngineContext, offer: Offer, number: int) -> Turn:
    turn = offer.turns.get(number)
    if turn is None:
        turn = offer.turns[number] = Turn(ctx.core.new_number(), number)
    return turn


def _take(ctx: EngineContext, offer: Offer, news: Found | Committed, incarnation: str) -> Turn:
    turn = _turn(ctx, offer, news.turn)
    if turn.state is TurnState.VACANT:
        ctx.advance(turn, TurnTrigger.TAKE)
    turn.ranks = news.ranks
    turn.taken.setdefault(news.rank, (incarnation, news.pull))
    return turn


def _count_in(ctx: EngineContext, offer: Offer, link: Link | None, commit: Committed) -> None:
    incarnation = link.incarnation if link else ""
    turn = _take(ctx, offer, commit, incarnation)
    turn.committed[commit.rank] = incarnation
    if link:
        offer.peer_bytes[link.address] = offer.peer_bytes.get(link.address, 0) + commit.nbytes
        if offer.kind == "push":
            offer.read_by.add(incarnation)
            _revoke_served(ctx, offer, incarnation)
    if len(turn.committed) == turn.ranks:
        ctx.advance(turn, TurnTrigger.COMPLETE)
        offer.done += 1
        if offer.failures.pop(turn.id, None):
            offer.failed -= 1


def _fail_turn(ctx: EngineContext, offer: Offer, turn: Turn, trigger: OfferTrigger, result: Result) -> None:
    ctx.advance(turn, TurnTrigger.FAIL)
    offer.failures[turn.id] = result
    offer.failed += 1
    _end_if_settled(ctx, offer, trigger)
    if offer.state in OPEN:
        ctx.emit(CloseTurn(offer.id, turn.number, reopens=False))
        _clear(ctx, offer, turn, _for_others(result))
        _admit_contenders(ctx, offer)  # Its other ranks are to hear of this.
        _end_if_settled(ctx, offer, trigger)


def _give_back(ctx: EngineContext, offer: Offer, turn: Turn) -> None:
    ctx.advance(turn, TurnTrigger.GIVE_BACK)
    ctx.emit(CloseTurn(offer.id, turn.number, reopens=True))
    _clear(ctx, offer, turn, reasons.GIVEN_BACK)
    turn.generation += 1
    turn.taken, turn.committed = {}, {}
    offer.given_back += 1
    if offer.lease_ends_at != NEVER:
        offer.lease_ends_at = ctx.now + offer.lease
    _reopen(ctx, offer)
    _end_if_settled(ctx, offer)


def _clear(ctx: EngineContext, offer: Offer, turn: Turn, result: Result) -> None:
    for reader in [reader for reader in offer.readers if reader.turn is turn]:
        _tell_ended(ctx, reader.link, reader.want.pull, result)
        _leave(ctx, reader, ReaderTrigger.DISMISS)
        _uninvite(ctx, offer, reader.link)


def _reopen(ctx: EngineContext, offer: Offer) -> None:
    """A place has come free."""
    if all(turn.state is TurnState.VACANT for turn in offer.turns.values()):
        offer.granted_at = NEVER
        offer.peer = offer.peer if offer.destinations else ""
    _admit_contenders(ctx, offer)


def _decline(ctx: EngineContext, offer: Offer, absence: Absence) -> None:
    if len(offer.decliners) < limits.MAX_RECEIVERS:
        offer.decliners.add(absence.incarnation)
    its_own = [each for each in offer.contenders if each.link.incarnation == absence.incarnation]
    _turn_all_away(ctx, its_own, _for_others(absence.result))
    for turn in offer.turns.values():
        if turn.state is TurnState.TAKEN and turn.has_had(absence.incarnation):
            _fail_turn(ctx, offer, turn, OfferTrigger.DECLINE, absence.result)
            return
    _forfeit(ctx, offer, OfferTrigger.DECLINE, absence)


def _forfeit(ctx: EngineContext, offer: Offer, trigger: OfferTrigger, absence: Absence) -> None:
    """A receiver will not come. Only the board knows which of several turns is its own."""
    if offer.receivers == 1:
        _end_for_peer(ctx, offer, trigger, absence.result)
    elif not (absence.incarnation and _has_had_a_turn(offer, absence.incarnation)):
        offer.forfeits.append(absence)
        peer = _peer_number(absence.incarnation)
        ctx.emit(Forfeit(offer.id, absence.rank, absence.ranks, absence.receiver, peer))


def _has_had_a_turn(offer: Offer, incarnation: str) -> bool:
    """Or is about to lose one. An engine may back out twice, as by a cancel and then a decline."""
    absent = [each.incarnation for each in (*offer.forfeits, *(grace.absence for grace in offer.graces))]
    return incarnation in absent or any(turn.has_had(incarnation) for turn in offer.turns.values())


def on_forfeited(ctx: EngineContext, event: Forfeited) -> None:
    offer = ctx.core.operations.get(event.offer)
    if isinstance(offer, Offer) and offer.state in OPEN:
        absence = offer.forfeits.pop(0)
        if event.turn is None:
            return
        turn = _turn(ctx, offer, event.turn)
        if turn.generation != event.generation:  # It has been given back since, and may be another's.
            _forfeit(ctx, offer, OfferTrigger.READER_FAILED, absence)
        else:
            turn.taken.setdefault(absence.rank, (absence.incarnation, _NO_PULL))
            if turn.state is not TurnState.FAILED:
                _fail_turn(ctx, offer, turn, OfferTrigger.READER_FAILED, absence.result)


def _is_released(offer: Offer) -> bool:
    is_done = 0 < offer.receivers == offer.done
    return is_done and (not offer.destinations or all(link.state in UP for link in offer.destinations))


def _end_if_settled(
    ctx: EngineContext, offer: Offer, trigger: OfferTrigger = OfferTrigger.READER_FAILED
) -> None:
    if offer.state not in OPEN:
        return
    if _is_released(offer):
        offer.peer = next(iter(offer.destinations)).address if offer.destinations else offer.peer
        ctx.advance(offer, OfferTrigger.RELEASED)
        _wind_up(ctx, offer, _left_out(offer) if offer.destinations and not offer.given_back else SUCCESS)
        _report_if_stopped(ctx, offer)
    elif offer.failures:
        # A destination that is lost has no known size, and so no turn. Then the push ends with the last one.
        has_no_more_to_invite = offer.kind == "push" and not (offer.destinations or offer.given_back)
        has_nobody_left = not offer.readers and (has_no_more_to_invite or _ITS_GROUP in offer.failures)
        if has_nobody_left or offer.done + offer.failed == offer.receivers:
            first = next(iter(offer.failures.values()))
            _end_for_peer(ctx, offer, trigger, attrs.evolve(first, spares_offers=offer.receivers > 1))


def end_with_its_readers(ctx: EngineContext, offer: Offer, result: Result) -> None:
    """Another rank's turns are all used. The commits of those who read well there are on their way here."""
    offer.failures[_ITS_GROUP] = result
    _end_if_settled(ctx, offer, OfferTrigger.CANCEL)


# Readers fail, or leave.


def on_pull_failed(ctx: EngineContext, link: Link, message: PullFailed) -> None:
    if reader := _sender(ctx, link, message.pull, ReaderTrigger.LEAVE):
        want, result = reader.want, _result_from(link, message)
        if message.was_granted or reader.state is not ReaderState.READING:
            fail_reader(ctx, reader, result)
        else:
            absence = Absence(result, link.incarnation, want.rank, want.ranks, want.receiver)
            _give_grace(ctx, ctx.core.offers[want.key], absence)
            _make_way(ctx, reader)


def on_give_back(ctx: EngineContext, link: Link, message: GiveBack) -> None:
    if reader := _sender(ctx, link, message.pull, ReaderTrigger.LEAVE):
        if reader.turn:
            offer = ctx.core.offers[reader.want.key]
            _leave(ctx, reader, ReaderTrigger.LEAVE)
            _uninvite(ctx, offer, link)
            _give_back(ctx, offer, reader.turn)
        else:
            _remove(ctx, reader, ReaderTrigger.LEAVE)


def on_retract(ctx: EngineContext, link: Link, retract: Retract) -> None:
    if reader := _sender(ctx, link, retract.pull, ReaderTrigger.LEAVE):
        _make_way(ctx, reader)


def on_abandon(ctx: EngineContext, link: Link, abandon: Abandon) -> None:
    """It touches only an offer that the sender could have been a reader of."""
    offer = ctx.core.offers.get(abandon.key)
    if offer is None or offer.state not in OPEN or offer.began_at > ctx.now - abandon.ago:
        return
    only = offer.turns.get(0) if offer.receivers == 1 else None
    if abandon.spares_offers:
        for turn in offer.turns.values():
            is_its_servers = (turn.state, turn.ranks, turn.receiver) == (TurnState.TAKEN, abandon.ranks, 0)
            if is_its_servers and abandon.rank not in turn.taken:
                _give_back(ctx, offer, turn)
                break
    elif not (only and only.taken) or (abandon.rank < only.ranks and abandon.rank not in only.taken):
        result = _result_from(link, abandon)
        _give_grace(
            ctx, offer, Absence(result, link.incarnation, abandon.rank, abandon.ranks, abandon.receiver)
        )


def on_readers_failed(ctx: EngineContext, link: Link, message: GroupFailed) -> None:
    """It touches only a turn in which the sender has read, and that still waits for another rank to come."""
    offer = ctx.core.offers.get(message.key)
    if offer is None or offer.state not in OPEN:
        return
    for turn in offer.turns.values():
        is_waiting = turn.state is TurnState.TAKEN and len(turn.taken) < turn.ranks
        if is_waiting and link.incarnation in turn.committed.values():
            if message.spares_offers:
                _give_back(ctx, offer, turn)
            else:
                _fail_turn(ctx, offer, turn, OfferTrigger.READER_FAILED, _result_from(link, message))
            return


def on_data_lost(ctx: EngineContext, link: Link) -> None:
    """Readers that have no grant will ask again, and an offer granted to them here would be lost."""
    ctx.emit(Serve(link.id, serves=False))
    for reader in [reader for reader in link.readers.values() if reader.state is not ReaderState.READING]:
        _remove(ctx, reader, ReaderTrigger.LEAVE)


def fail_reader(ctx: EngineContext, reader: Reader, result: Result) -> None:
    """One reader's failure is that of its server's turn, if it has one."""
    if reader.turn:
        offer = ctx.core.offers[reader.want.key]
        if offer.receivers == 1:
            _drop(ctx, reader, ReaderTrigger.LEAVE)
        else:
            _leave(ctx, reader, ReaderTrigger.LEAVE)
            _uninvite(ctx, offer, reader.link)
        result = Result(result.status, result.cause, reader.link.address)
        _fail_turn(ctx, offer, reader.turn, OfferTrigger.READER_FAILED, result)
    else:
        _remove(ctx, reader, ReaderTrigger.LEAVE)


def _give_grace(ctx: EngineContext, offer: Offer, absence: Absence) -> None:
    """A pull that had no grant may have failed before this offer was made, and no clock could tell.

    If so the offer is a retry, and that rank is about to ask again. Otherwise the failure uses up its turn.
    """
    earlier = [(grace.absence.incarnation, grace.absence.rank) for grace in offer.graces]
    is_new = (absence.incarnation, absence.rank) not in earlier
    if offer.receivers and is_new and len(offer.graces) < limits.MAX_GROUP_RANKS:
        offer.graces.append(Grace(ctx.now + limits.GRACE_SECONDS, absence))
        ctx.core.timers.set(offer, offer.due_at)


def _is_retried(offer: Offer, absence: Absence, reader: Reader) -> bool:
    """With one turn, whoever takes that rank's place is the retry. With several, only the same engine."""
    if offer.receivers == 1:
        return absence.rank == reader.want.rank or absence.rank >= reader.want.ranks
    return absence.rank == reader.want.rank and absence.incarnation in ("", reader.link.incarnation)


def _make_way(ctx: EngineContext, reader: Reader) -> None:
    """It has read nothing, so its place can go to another."""
    _remove(ctx, reader, ReaderTrigger.LEAVE)
    if turn := reader.turn:
        turn.taken.pop(reader.want.rank, None)
        if not turn.taken:
            ctx.advance(turn, TurnTrigger.VACATE)
        _reopen(ctx, ctx.core.offers[reader.want.key])


def _turn_away(ctx: EngineContext, reader: Reader, result: Result) -> None:
    """Fail one reader that has no turn, and leave the rest as it is."""
    _remove(ctx, reader, ReaderTrigger.DISMISS)
    _tell_ended(ctx, reader.link, reader.want.pull, result)


def _remove(ctx: EngineContext, reader: Reader, trigger: ReaderTrigger) -> None:
    """From the board too, which may have just admitted a contender."""
    if reader.state is not ReaderState.WAITING:
        ctx.emit(Dismiss(reader.link.id, reader.want.pull))
    _leave(ctx, reader, trigger)


def _leave(ctx: EngineContext, reader: Reader, trigger: ReaderTrigger) -> None:
    """Drop a reader from an offer or a key that goes on without it."""
    was, holder = reader.state, _drop(ctx, reader, trigger)
    if isinstance(holder, Key):
        if not holder.readers and holder.state is KeyState.AWAITED:
            _forget(ctx, holder, KeyTrigger.UNATTENDED)
    elif was is ReaderState.READING:
        if holder.lease_ends_at != NEVER:
            holder.lease_ends_at = max(holder.lease_ends_at, reader.link.heard_at + holder.lease)
        if not holder.readers and holder.state is OfferState.SERVING:
            ctx.advance(holder, OfferTrigger.UNATTENDED)


def _drop(ctx: EngineContext, reader: Reader, trigger: ReaderTrigger) -> Offer | Key:
    core, link, key = ctx.core, reader.link, reader.want.key
    holder = core.keys[key] if reader.state is ReaderState.WAITING else core.offers[key]
    is_contending = reader.state is ReaderState.CONTENDING
    ctx.advance(reader, trigger)
    del (
        (core.offers[key].contenders if is_contending else holder.readers)[reader],
        link.readers[reader.want.pull],
    )
    if not link.readers:
        link.shortest_lease = NEVER
    core.readers -= 1
    ctx.release(link)
    for job in reader.sends:
        ctx.emit(Stop(job))
    return holder


def _dismiss_all(ctx: EngineContext, readers: Iterable[Reader], result: Result) -> None:
    for reader in list(readers):
        _tell_ended(ctx, reader.link, reader.want.pull, _for_others(result))
        _drop(ctx, reader, ReaderTrigger.DISMISS)


def _tell_ended(ctx: EngineContext, link: Link, pull: int, result: Result) -> None:
    ctx.send(link, Ended(pull, result.status, result.cause, result.spares_offers))


def _result_from(link: Link, message: PullFailed | Reject | Abandon | GroupFailed) -> Result:
    """To the source, a reader that ran out of time is one that gave up."""
    status = Status.CANCELLED if message.status is Status.TIMEOUT else message.status
    return Result(status, f"at the receiver, {reasons.printable(message.cause)}", link.address)


def _declined_by(address: str) -> Result:
    return Result(Status.DECLINED, "at the receiver, its caller declined it", address)


def _for_others(result: Result) -> Result:
    if result.reader:
        return Result(result.status, f"the reader at {result.reader} ended the offer ({result.cause})")
    return Result(result.status, result.cause)


# A push's destinations.


def on_reject(ctx: EngineContext, link: Link, reject: Reject) -> None:
    offer = ctx.core.offers.get(reject.key)
    if offer and link in offer.destinations and not offer.keep:
        _lose_destination(ctx, offer, link, OfferTrigger.REJECT, _result_from(link, reject))


def on_destination_up(ctx: EngineContext, offer: Offer, link: Link) -> None:
    """Only now is it known whether a reader that came by another link was this destination."""
    if offer.read_by:
        if link.incarnation in offer.read_by:
            _revoke_served(ctx, offer, link.incarnation)
        _end_if_settled(ctx, offer)


def on_destination_lost(ctx: EngineContext, offer: Offer, link: Link, result: Result) -> None:
    if _is_shared(offer):
        _leave_destination(ctx, offer, link)
    else:
        _lose_destination(ctx, offer, link, OfferTrigger.LINK_LOST, result)


def movable(link: Link) -> list[Offer]:
    """The pushes that this peer has not asked for."""
    asked_for = {reader.want.key for reader in link.readers.values()}
    pushes = [offer for offer in link.pushes.values() if offer.key not in asked_for and not _is_shared(offer)]
    return [push for push in pushes if push.moves < limits.MAX_MOVES * len(push.destinations)]


def move(ctx: EngineContext, offer: Offer, old: Link, new: Link) -> None:
    identity = offer.destinations[old]
    if routes.is_stale(identity, new):
        on_destination_lost(ctx, offer, old, reasons.STALE_IDENTITY)
        return
    _revoke(ctx, offer, old, failed=False)
    offer.moves += 1
    _invite(ctx, offer, new, identity)
    on_destination_up(ctx, offer, new)


def _is_shared(offer: Offer) -> bool:
    """A kept push that has been read, perhaps long ago, is a shared prefix like any other."""
    return offer.keep and offer.granted_at != NEVER


def _invite_all(
    ctx: EngineContext, offer: Offer, addresses: tuple[str, ...], declined: Iterable[str]
) -> None:
    links, unreached = routes.reach_all(ctx, addresses)
    for link, identity in links:
        if link.address not in declined:
            _invite(ctx, offer, link, identity)
    if unreached:
        address, result = unreached
        _count_loss(ctx, offer, offer.id, OfferTrigger.LINK_LOST, attrs.evolve(result, reader=address))


def _invite(ctx: EngineContext, offer: Offer, link: Link, identity: str) -> None:
    offer.destinations[link] = identity
    link.pushes[offer.id] = offer
    rank, ranks = place(offer.extents)
    ctx.send(link, Invite(offer.key, rank, ranks, offer.moves), offer.id)


def _lose_destination(
    ctx: EngineContext, offer: Offer, link: Link, trigger: OfferTrigger, result: Result
) -> None:
    if offer.receivers > 1:
        _revoke(ctx, offer, link, failed=False)
    _count_loss(ctx, offer, link.id, trigger, attrs.evolve(result, reader=link.address))


def _count_loss(ctx: EngineContext, offer: Offer, number: int, trigger: OfferTrigger, result: Result) -> None:
    if offer.receivers > 1:
        offer.failures[number] = result
        _end_if_settled(ctx, offer, trigger)
    else:
        _end_for_peer(ctx, offer, trigger, result)


def _uninvite(ctx: EngineContext, offer: Offer, link: Link) -> None:
    """That engine has had its turn."""
    for destination in [each for each in offer.destinations if each is link or each.leads_to_same(link)]:
        _revoke(ctx, offer, destination, failed=False)


def _revoke_served(ctx: EngineContext, offer: Offer, incarnation: str) -> None:
    """That engine needs nothing more, and may close."""
    for link in ctx.core.peers.get(incarnation, ()):
        if link in offer.destinations:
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
    taker = f"the server of {next(iter(offer.peer_bytes), 'another engine')}"
    if offer.receivers > 1:
        return Result(Status.INVALID, f"{offer.receivers} other servers have taken the push, and used it up")
    limit = "one server unless it has more receivers or keep=True"
    return Result(Status.INVALID, f"{taker} has taken the push, which is for {limit}")


# Ending.


def end(ctx: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    """The first result is the one reported, once the offer is off the board and no send is running."""
    was = offer.state
    ctx.advance(offer, trigger)
    if was in OPEN:
        ctx.emit(Unpublish(offer.id))
        offer.unserved = {link.incarnation for link in offer.destinations}
        _wind_up(ctx, offer, result)


def on_unpublished(ctx: EngineContext, event: Unpublished) -> None:
    """The board has settled the race: if the last commit came first, the offer has succeeded after all."""
    offer = cast(Offer, ctx.core.operations[event.offer])
    ctx.advance(offer, OfferTrigger.UNPUBLISHED)
    if 0 < offer.receivers == offer.done and offer.unserved <= offer.read_by:
        offer.result = SUCCESS
    _report_if_stopped(ctx, offer)


def on_due(ctx: EngineContext, offer: Offer) -> None:
    if ctx.now >= offer.reminds_at:
        _remind_contenders(ctx, offer)
    if offer.lease_ends_at != NEVER:
        renewals = (reader.link.heard_at + offer.lease for reader in offer.readers)
        offer.lease_ends_at = max((offer.lease_ends_at, *renewals))
    if offer.graces and ctx.now >= offer.due_at:
        _forfeit(ctx, offer, OfferTrigger.GRACE_OUT, offer.graces.pop(0).absence)
    elif ctx.now >= offer.deadline and offer.deadline <= offer.lease_ends_at:
        cause = f"{_lacking(offer)} within its timeout of {reasons.seconds(offer.deadline - offer.began_at)}"
        _time_out(ctx, offer, OfferTrigger.DEADLINE, Result(Status.TIMEOUT, cause))
    elif ctx.now >= offer.lease_ends_at:
        lapse = "its reader fell silent" if offer.readers else _lacking(offer)
        cause = f"its lease of {reasons.seconds(offer.lease)} ran out, as {lapse}"
        _time_out(ctx, offer, OfferTrigger.LEASE_OUT, Result(Status.EXPIRED, cause))
    if offer.state in OPEN:
        ctx.core.timers.set(offer, offer.due_at)


def _wind_up(ctx: EngineContext, offer: Offer, result: Result) -> None:
    offer.result = result
    ctx.core.timers.clear(offer)
    if offer.held:
        extents.drop_fences(ctx, offer)
    if offer.readers or offer.contenders:
        _dismiss_all(ctx, [*offer.readers, *offer.contenders], _TAKEN if result is SUCCESS else result)
    for link in list(offer.destinations):
        _revoke(ctx, offer, link, failed=result is not SUCCESS)


def _end_for_peer(ctx: EngineContext, offer: Offer, trigger: OfferTrigger, result: Result) -> None:
    if offer.state in OPEN:
        offer.peer = result.reader or offer.peer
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
    for turn in offer.turns.values():
        if turn.state is TurnState.TAKEN:
            return f"only {len(turn.committed)} of {turn.ranks} ranks pulled that key"
    if offer.done:
        return f"only {offer.done} of {offer.receivers} receivers pulled that key"
    return "nobody expected that key" if offer.kind == "push" else "nobody pulled that key"


def _report_if_stopped(ctx: EngineContext, offer: Offer) -> None:
    if offer.state is not OfferState.STOPPING or offer.sends:
        return
    for turn in offer.turns.values():
        ctx.advance(turn, TurnTrigger.OFFER_ENDED)
    ctx.advance(offer, OfferTrigger.STOPPED)
    del ctx.core.offers[offer.key]
    result = next(iter(offer.failures.values())) if offer.failures else offer.result
    ok, peer = result.status is Status.OK, result.reader or offer.peer
    granted_at = min(offer.granted_at, ctx.now)
    outcome = Outcome(
        key=offer.key,
        kind=offer.kind,
        status=result.status,
        reason=reasons.sentence(offer.kind, offer.key, peer, result, len(offer.peer_bytes) if ok else 1),
        peer=peer,
        aux=offer.aux,
        ranges=tuple([(extent.start, extent.stop) for extent in extents.declared(offer)]),
        nbytes=offer.nbytes,
        waiting=granted_at - offer.began_at,
        copying=ctx.now - granted_at,
    )
    ctx.report(offer.id, outcome, offer.peer_bytes)
    if offer.result.status is not Status.OK:
        duration = max(ctx.core.settings.lease, limits.MEMORY_OF_A_FAILURE_SECONDS)
        _remember(ctx, _key(ctx, offer.key), KeyTrigger.OFFER_FAILED, offer.result, duration)


# Keys: a refusal or a decline may come before the offer, and so may readers.


def on_refuse_called(ctx: EngineContext, call: RefuseCalled) -> None:
    if offer := ctx.core.offers.get(call.key):
        end(ctx, offer, OfferTrigger.REFUSE, _REFUSED)
    elif (key := _key(ctx, call.key)).state is KeyState.DECLINED:
        ctx.advance(key, KeyTrigger.REFUSE)
        key.failure = _REFUSED
        _dismiss_all(ctx, key.readers, _REFUSED)
    else:
        _remember(ctx, key, KeyTrigger.REFUSE, _REFUSED, ctx.core.settings.lease)


def on_decline(ctx: EngineContext, link: Link, decline: Decline) -> None:
    result, offer = _declined_by(link.address), ctx.core.offers.get(decline.key)
    absence = Absence(result, link.incarnation, receiver=decline.receiver)
    if offer and offer.keep:
        _turn_all_away(
            ctx, [each for each in (*offer.readers, *offer.contenders) if each.link is link], result
        )
    elif offer and offer.state not in OPEN:
        ctx.advance(offer, OfferTrigger.DECLINE)
    elif offer:
        _decline(ctx, offer, absence)
        _uninvite(ctx, offer, link)
    elif not _was_declined_by_another(key := _key(ctx, decline.key), link):
        if len(key.declines) < limits.MAX_RECEIVERS:
            key.declines[link.incarnation] = absence
        failure = _REFUSED if key.failure == _REFUSED else result
        _remember(ctx, key, KeyTrigger.DECLINE, failure, ctx.core.settings.lease)


def on_group_failed(ctx: EngineContext, name: str) -> None:
    """The offer that an early decline waits for will not be made, and the next is a retry."""
    key = ctx.core.keys.get(name)
    if key and key.state is KeyState.DECLINED:
        on_key_due(ctx, key)


def on_key_due(ctx: EngineContext, key: Key) -> None:
    _forget(ctx, key, KeyTrigger.OUTLIVED if key.readers else KeyTrigger.FORGET)


def on_drain(ctx: EngineContext) -> None:
    """No more will be offered, so readers that wait for that are told at once."""
    _turn_all_away(ctx, [reader for key in ctx.core.keys.values() for reader in key.readers], _CLOSING)


def _turn_all_away(ctx: EngineContext, readers: Iterable[Reader], result: Result) -> None:
    for reader in list(readers):
        _turn_away(ctx, reader, result)


def _key(ctx: EngineContext, name: str) -> Key:
    """Its record, which is NEW if nothing was known of it."""
    key = ctx.core.keys.get(name)
    if key is None:
        key = ctx.core.keys[name] = Key(ctx.core.new_number(), name)
    return key


def _take_over(ctx: EngineContext, offer: Offer, key: Key) -> bool:
    """The offer gets the key's readers. False if it was declined before it was made."""
    is_declined = key.state is KeyState.DECLINED and offer.receivers == 1
    _forget(ctx, key, KeyTrigger.OFFER)
    for reader in key.readers:
        _contend(ctx, offer, reader)
    if is_declined:
        _end_for_peer(ctx, offer, OfferTrigger.DECLINE, next(iter(key.declines.values())).result)
    return not is_declined


def _await_offer(ctx: EngineContext, reader: Reader) -> None:
    key = _key(ctx, reader.want.key)
    ctx.advance(key, KeyTrigger.WANT)
    ctx.advance(reader, ReaderTrigger.WAIT)
    key.readers[reader] = None
    if ctx.core.is_closing:
        _turn_away(ctx, reader, _CLOSING)


def _known_failure(ctx: EngineContext, link: Link, want: Want) -> Result | None:
    if ending := ctx.core.offers.get(want.key):
        return None if ending.result.status is Status.OK else ending.result
    key = ctx.core.remembered.get(want.key)
    return key.failure if key and _concerns(key, link, want) else None


def _concerns(key: Key, link: Link, want: Want) -> bool:
    """An early decline speaks for its own server alone, as the offer may prove to have several receivers."""
    if key.state is not KeyState.DECLINED or key.failure == _REFUSED or link.incarnation in key.declines:
        return True
    return bool(want.receiver) and any(each.receiver == want.receiver for each in key.declines.values())


def _was_declined_by_another(key: Key, link: Link) -> bool:
    """Each rank of a server may decline a request. Only the first counts, or the rest would end a retry."""
    was_declined = key.state is KeyState.REMEMBERED and key.failure.status is Status.DECLINED
    return was_declined and key.failure.reader not in ("", link.address)


def _remember(ctx: EngineContext, key: Key, trigger: KeyTrigger, failure: Result, duration: float) -> None:
    ctx.advance(key, trigger)
    key.failure = failure
    _dismiss_all(ctx, [each for each in key.readers if _concerns(key, each.link, each.want)], failure)
    remembered = ctx.core.remembered
    remembered.pop(key.name, None)
    remembered[key.name] = key
    ctx.core.timers.set(key, ctx.now + duration)
    if len(remembered) > limits.MAX_REMEMBERED_KEYS:
        on_key_due(ctx, next(iter(remembered.values())))


def _forget(ctx: EngineContext, key: Key, trigger: KeyTrigger) -> None:
    ctx.advance(key, trigger)
    ctx.core.remembered.pop(key.name, None)
    ctx.core.timers.clear(key)
    if key.state is KeyState.FORGOTTEN:
        del ctx.core.keys[key.name]
    else:
        key.declines = {}
