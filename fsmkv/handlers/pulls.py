"""The receiving side: ask every source, copy what is written, then confirm with each.

A pull that goes well passes through `on_pull_called`, `on_grant`, `on_job_ended` and `on_confirmed`. Every
way to fail leads to `fail`. An expect is a pull that learns its sources from their invitations.
"""

import zlib
from collections.abc import Collection

from fsmkv.entities import limits
from fsmkv.entities.effects import Attach, Detach, Read, Stop
from fsmkv.entities.events import DeclineCalled, JobEnded, PullCalled, ReadyCalled, SendNeeded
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
    GiveBack,
    Grant,
    GrantedExtent,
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
from fsmkv.entities.outcome import SUCCESS, Offered, Outcome, Result, Status
from fsmkv.entities.records import Claim, Invitation, Link, Pull, PullSource
from fsmkv.errors import Error
from fsmkv.handlers import extents, reasons, routes
from fsmkv.handlers.context import EngineContext
from fsmkv.layout import plan
from fsmkv.layout.extent import Extent, place
from fsmkv.layout.numbers import BLOCK_ID_BYTES, MAX_LISTED_BLOCKS, appended, highest_block
from fsmkv.machines.link import COMING_UP, LinkState
from fsmkv.machines.pull import (
    PULL,
    InvitationState,
    InvitationTrigger,
    PullState,
    PullTrigger,
    SourceState,
    SourceTrigger,
)

_CAN_COPY = (PullState.MATCHED, PullState.COPYING)
_OUTRUN = Result(Status.EXPIRED, "another reader has taken that offer at its first rank", spares_offers=True)
_PAST_COPYING = (PullState.CONFIRMING, PullState.DRAINING)


# Asking.


def on_pull_called(ctx: EngineContext, call: PullCalled) -> None:
    core = ctx.core
    if call.key in core.pulls:
        raise Error(f"key {call.key!r} is still open: its {core.pulls[call.key].kind} has no outcome yet")
    timeout = core.settings.timeout if call.timeout is None else call.timeout
    receiver = _receiver(ctx, call) if call.group else 0
    pull = Pull(call.operation, call.key, call.kind, call.extents, ctx.now, timeout, call.waits, receiver)
    for target in call.extents:
        pull.gaps.append([target.cache.share])
    core.operations[pull.id] = core.pulls[pull.key] = pull
    if call.fence:
        extents.hold_back(ctx, pull, call.fence)
    if call.extents[0].final:
        _start_the_clock(ctx, pull)
    if call.sources:
        _ask_all(ctx, pull, call.sources)
    else:
        _expect(ctx, pull)
    _require_room(ctx, pull)


def on_ready(ctx: EngineContext, pull: Pull, call: ReadyCalled) -> None:
    before = extents.declared(pull)
    if pull.state in _PAST_COPYING or extents.repeats_the_last(before, call):
        ctx.advance(pull, PullTrigger.READY)
        return
    extents.require_room(pull)
    after = extents.advanced(before, call, writes=True)
    if not before[0].begun:
        _start_the_clock(ctx, pull)
    extents.declare(ctx, pull, after, call.fence)
    on_declared(ctx, pull)


def on_declared(ctx: EngineContext, pull: Pull) -> None:
    ctx.advance(pull, PullTrigger.READY)
    _require_room(ctx, pull)
    _check_and_copy(ctx, pull, pull.sources.values())


def on_decline_called(ctx: EngineContext, call: DeclineCalled) -> None:
    link = routes.reach(ctx, call.source)
    if isinstance(link, Result):
        raise Error(f"source {call.source} cannot be told: {link.cause}")
    ctx.send(link, Decline(call.key, _name_of(call.group)))


def _receiver(ctx: EngineContext, call: PullCalled) -> int:
    """A group that is only a part of its server cannot speak for it."""
    _, ranks = place(call.extents)
    return _name_of(call.group) if ctx.core.groups[call.group].size == ranks else 0


def _name_of(group: str) -> int:
    return 1 + int(group[:15], 16) if group else 0


def _ask_all(ctx: EngineContext, pull: Pull, addresses: tuple[str, ...]) -> None:
    pull.source_count = len(addresses)
    links, unreached = routes.reach_all(ctx, addresses)
    for index, (link, identity) in enumerate(links):
        _add_source(ctx, pull, index, link, identity)
    if unreached:
        pull.peer, result = unreached
        fail(ctx, pull, PullTrigger.LINK_LOST, result)


def _add_source(ctx: EngineContext, pull: Pull, index: int, link: Link, identity: str = "") -> None:
    ctx.advance(pull, PullTrigger.ASK)
    source = PullSource(ctx.core.new_number(), pull, link, pull.source_count == 1, identity)
    pull.sources[index] = source
    pull.peer = pull.peer or link.address
    _ask(ctx, source)


def _ask(ctx: EngineContext, source: PullSource) -> None:
    pull, link = source.pull, source.link
    ctx.advance(source, SourceTrigger.AWAIT_LINK if link.state in COMING_UP else SourceTrigger.ASK)
    link.sources[pull.id] = source
    rank, ranks = place(pull.extents)
    want = Want(pull.id, pull.key, rank, ranks, source.follows, source.moves, pull.receiver, pull.waits)
    ctx.send(link, want, pull.id)


def _start_the_clock(ctx: EngineContext, pull: Pull) -> None:
    pull.deadline = ctx.now + pull.timeout
    ctx.core.timers.set(pull, pull.deadline)


def _require_room(ctx: EngineContext, pull: Pull) -> None:
    """A pull that could never fit does not wait for its offer. An expect does, so that the push is told."""
    for target in extents.declared(pull):
        if target.end and pull.state is PullState.ASKING and (cause := plan.shortfall(target, target.end)):
            fail(ctx, pull, PullTrigger.MISMATCH, Result(Status.INVALID, cause))


# Until a source has granted, the pull can ask it again on another link.


def on_link_up(ctx: EngineContext, link: Link) -> None:
    for source in link.sources.values():
        ctx.advance(source, SourceTrigger.ASK)


def movable(link: Link) -> list[PullSource]:
    """An expect has no address to dial."""
    ungranted = (SourceState.ASKING, SourceState.RETRACTED)
    sources = [each for each in link.sources.values() if each.state in ungranted and each.pull.kind == "pull"]
    return [source for source in sources if source.moves < limits.MAX_MOVES]


def retract(ctx: EngineContext, link: Link) -> None:
    """Have the peer let go of the pulls that will ask again, so that their offers outlast this link."""
    for source in movable(link):
        if source.state is SourceState.ASKING:
            ctx.advance(source, SourceTrigger.RETRACT)
            ctx.send(link, Retract(source.pull.id))


def move(ctx: EngineContext, source: PullSource, link: Link) -> None:
    if routes.is_stale(source.identity, link):
        fail(ctx, source.pull, PullTrigger.LINK_LOST, reasons.STALE_IDENTITY, source)
        return
    ctx.advance(source, SourceTrigger.MOVE)
    _leave_link(ctx, source)
    source.link = link
    source.moves += 1
    _ask(ctx, source)


# Grants, and the choice of what to read from whom.


def on_describe(ctx: EngineContext, link: Link, message: Describe) -> None:
    if message.cache.id in link.caches:
        raise ProtocolError(f"a second description of cache {message.cache.id}")
    if len(link.caches) >= limits.MAX_OPEN_CACHES:
        raise ProtocolError(f"more than {limits.MAX_OPEN_CACHES:,} caches")
    link.caches[message.cache.id] = message.cache
    ctx.emit(Attach(link.id, message.cache))


def on_forget(ctx: EngineContext, link: Link, message: Forget) -> None:
    reading = (source for source in link.sources.values() if source.state is not SourceState.STOPPING)
    if any(extent.cache.id == message.cache for source in reading for extent in source.extents):
        raise ProtocolError(f"the end of cache {message.cache}, which a pull still reads")
    if link.caches.pop(message.cache, None) is None:
        raise ProtocolError(f"the end of cache {message.cache}, which it never described")
    ctx.emit(Detach(link.id, message.cache))


def on_grant(ctx: EngineContext, link: Link, grant: Grant) -> None:
    if source := _addressee(ctx, link, grant.pull, PullTrigger.GRANT):
        pull, before = source.pull, source.extents
        if not before and link.state is LinkState.FAILING:
            return  # nothing could be read here
        source.extents = _granted_extents(link, before, grant)
        ctx.advance_for_peer(pull, PullTrigger.GRANT)
        source.aux = grant.aux if grant.final or not before else source.aux
        pull.granted += not before
        if before:
            _note_the_offer(source)
            _check_and_copy(ctx, pull, [source])
        else:
            ctx.advance(source, SourceTrigger.GRANT)
            _match(ctx, source)


def on_queued(ctx: EngineContext, link: Link, message: Queued) -> None:
    """Two pulls could each hold a turn at one source, and wait at another. The first rank's choice stands.

    One reminder may only have crossed the withdrawal that this pull is waiting for.
    """
    source = link.sources.get(message.pull)
    if source and source.state is SourceState.ASKING and source.pull.granted:
        source.pull.reminders += 1
        if source.pull.reminders > 1:
            withdraw(ctx, source.pull, _OUTRUN)


def _note_the_offer(source: PullSource) -> None:
    pull = source.pull
    if pull.source_count == 1 and not pull.extents[0].name:
        pull.offered, pull.aux = source.extents, source.aux
    elif pull.granted == pull.source_count:
        speakers = sorted(pull.sources.values(), key=_precedence)
        said = {position: each.extents[index] for each in speakers for position, index in each.pairs.items()}
        if len(said) == len(pull.extents):
            pull.offered, pull.aux = tuple(map(said.__getitem__, range(len(said)))), speakers[-1].aux


def _precedence(source: PullSource) -> tuple[int, bool, int]:
    """The last stage's first rank that has an `aux` speaks for all, so that every receiver gets the same."""
    return source.extents[0].cache.layout.pp_rank, bool(source.aux), -place(source.extents)[0]


def offered(pull: Pull) -> Offered | None:
    ranges = tuple((extent.start, extent.stop if extent.final else extent.end) for extent in pull.offered)
    return Offered(ranges, pull.aux) if ranges else None


def _addressee(ctx: EngineContext, link: Link, number: int, trigger: PullTrigger) -> PullSource | None:
    source = link.sources.get(number)
    if source is None:
        ctx.late(PULL, PullState.ENDED, trigger, number)
    return source


def _granted_extents(link: Link, before: tuple[Extent, ...], grant: Grant) -> tuple[Extent, ...]:
    """The source's extents after a grant. No block or range from a peer is used without passing here."""
    if before and (before[0].final or [e.cache.id for e in before] != [e.cache for e in grant.sources]):
        raise ProtocolError("a grant that contradicts an earlier one")
    after: list[Extent] = []
    listed = 0
    for position, granted in enumerate(grant.sources):
        extent = _granted_extent(link, before[position] if before else None, granted, grant.final)
        if position and extent.begun != after[0].begun:
            raise ProtocolError("marks for only some of an offer's caches")
        listed += len(extent.blocks)
        after.append(extent)
    if listed > MAX_LISTED_BLOCKS * BLOCK_ID_BYTES:
        raise ProtocolError(f"more than {MAX_LISTED_BLOCKS:,} blocks")
    return tuple(after)


def _granted_extent(link: Link, before: Extent | None, granted: GrantedExtent, final: bool) -> Extent:
    cache, blocks, start, marks = link.caches.get(granted.cache), granted.blocks, granted.start, granted.marks
    if cache is None:
        raise ProtocolError(f"a grant from cache {granted.cache}, which it never described")
    if len(blocks) % BLOCK_ID_BYTES:
        raise ProtocolError("a list of blocks that ends part-way through one")
    if highest_block(blocks) >= cache.blocks:
        raise ProtocolError(f"a block outside its cache of {cache.blocks:,}")
    if marks and (final or len(marks) != len(cache.views)):
        raise ProtocolError("marks that do not match its layers")
    blocks, name = (appended(before.blocks, blocks), before.name) if before else (blocks, granted.name)
    extent = Extent(cache, blocks, start, granted.end, final, marks, name)
    written = (granted.end,) if final and granted.end is not None else marks
    if cache.layout.shape:
        if extent.block_count > 1 or (final and not blocks):
            raise ProtocolError("state that is not one slot")
    elif written and not start <= min(written) <= max(written) <= extent.capacity:
        raise ProtocolError("a range outside the blocks that it lists")
    return extent


def _match(ctx: EngineContext, source: PullSource) -> None:
    """A source is chosen as soon as it is seen, so an early pipeline stage need not wait for a late one."""
    pull = source.pull
    pairs = extents.pair(source.extents, pull.extents)
    if isinstance(pairs, Result):
        fail(ctx, pull, PullTrigger.MISMATCH, pairs, source)
        return
    source.pairs = pairs
    _note_the_offer(source)
    for position in pairs:
        if pull.source_count == 1 or _is_first_choice(source, position):
            _claim(source, position)
    if pull.granted < pull.source_count or not any(pull.gaps):
        _check_and_copy(ctx, pull, [source])
    elif result := _claim_the_rest(pull):
        fail(ctx, pull, PullTrigger.MISMATCH, result)
    else:
        _check_and_copy(ctx, pull, pull.sources.values())


def _is_first_choice(source: PullSource, position: int) -> bool:
    held, wanted = source.extents[source.pairs[position]], source.pull.extents[position]
    # The shift spreads requests over a slice's holders, as readers are spread.
    return plan.is_first_choice(held.cache.layout, wanted.cache.layout, zlib.crc32(source.pull.key.encode()))


def _claim_the_rest(pull: Pull) -> Result | None:
    """Once every source has been seen, any holder will do."""
    for position in range(len(pull.gaps)):
        for source in pull.sources.values():
            if position in source.pairs:
                _claim(source, position)
        if pull.gaps[position]:
            offered = (extent for source in pull.sources.values() for extent in source.extents)
            return extents.uncovered(offered, pull.extents, position, pull.gaps[position][0])
    return None


def _claim(source: PullSource, position: int) -> None:
    pull, held = source.pull, source.extents[source.pairs[position]]
    found, pull.gaps[position] = plan.divide(pull.gaps[position], held.cache, pull.extents[position].cache)
    for share in found:
        source.claims.append(Claim(position, share))


# Copying.


def on_send_needed(ctx: EngineContext, event: SendNeeded) -> None:
    source = ctx.core.jobs.get(event.job)  # on a broken connection it may have ended already
    if isinstance(source, PullSource) and source.state is SourceState.COPYING:
        ctx.send(source.link, Fetch(source.pull.id, event.job, source.jobs[event.job]))


def on_job_ended(ctx: EngineContext, source: PullSource, event: JobEnded) -> None:
    pull = source.pull
    portions = source.jobs.pop(event.job)
    pull.jobs -= 1
    if event.failure is None:
        for each in portions:
            cells = len(each.views) * each.heads * plan.row_count(each.start, each.end, each.spacing)
            _count(source, cells * source.extents[each.position].cache.head_bytes)
    elif pull.state is PullState.COPYING:
        status = Status.FAILED if event.is_local else Status.PEER_LOST
        fail(ctx, pull, PullTrigger.COPY_FAILED, Result(status, f"the copy broke: {event.failure}"), source)
    if not source.jobs:
        _advance(ctx, source, SourceTrigger.JOBS_ENDED)
    if not pull.jobs:
        ctx.advance(pull, PullTrigger.COPIED)
        pull.copying += ctx.now - pull.phase_began_at
    if pull.state is PullState.ENDED:
        _report(ctx, pull)
    elif pull.state in _CAN_COPY:
        _copy_from(ctx, source)
        _confirm_if_copied(ctx, pull)


def _count(source: PullSource, nbytes: int) -> None:
    source.nbytes += nbytes
    source.pull.nbytes += nbytes


def _check_and_copy(ctx: EngineContext, pull: Pull, changed: Collection[PullSource]) -> None:
    if pull.state not in _CAN_COPY:
        return
    for source in changed:
        for claim in source.claims:  # Its range matters only where it is read.
            if result := extents.misfit(
                source.extents[source.pairs[claim.position]], pull.extents, claim.position
            ):
                fail(ctx, pull, PullTrigger.MISMATCH, result, source)
                return
    for source in changed:
        if not source.follows and source.claims and not source.extents[0].final:
            source.follows = True
            ctx.send(source.link, Follow(pull.id))
        if source.extents and source.extents[0].begun and pull.extents[0].begun:
            _copy_from(ctx, source)
    if not pull.jobs:
        _confirm_if_copied(ctx, pull)


def _copy_from(ctx: EngineContext, source: PullSource) -> None:
    """Start on whatever the two sides' declarations now allow."""
    if has_more := _has_more(source):
        if source.state is SourceState.COPIED:
            ctx.advance(source, SourceTrigger.MORE_WANTED)
        if not source.backlog and len(source.jobs) < limits.MAX_JOBS_A_SOURCE:
            _plan_more(source)
        while source.backlog and len(source.jobs) < limits.MAX_JOBS_A_SOURCE:
            _start_job(ctx, source)
        has_more = bool(source.jobs) or _has_more(source)  # It may hold none of the tokens that were left.
    if source.state is SourceState.GRANTED and not has_more:
        ctx.advance(source, SourceTrigger.NOTHING_LEFT)


def _has_more(source: PullSource) -> bool:
    """Whether it has, or may come to have, tokens on which no job has started."""
    if source.backlog or not source.extents[0].final:
        return True
    for claim in source.claims:
        granted, target = source.extents[source.pairs[claim.position]], source.pull.extents[claim.position]
        if plan.has_more(granted, target, claim.copied or plan.nothing_copied(target)):
            return True
    return False


def _plan_more(source: PullSource) -> None:
    """Move the frontiers forward, and put what they pass over in the backlog."""
    for claim in source.claims:
        index, target = source.pairs[claim.position], source.pull.extents[claim.position]
        granted, copied = source.extents[index], claim.copied or plan.nothing_copied(target)
        is_state = target.cache.layout.shape
        if is_state and source.jobs and plan.NO_STATE < max(copied) < granted.stop:
            continue  # The offer has grown since, and a copy of the older state must not land last.
        claim.copied = plan.frontier(granted, target, claim.share, copied)
        for part in plan.slices_between(claim.share, copied, claim.copied):
            if is_state and part.start != plan.NO_STATE:
                _count(source, -len(part.layers) * part.heads * target.cache.head_bytes)
            for read, write in plan.plans_for(granted, target, part):
                source.backlog.append((index, read, write))


def _start_job(ctx: EngineContext, source: PullSource) -> None:
    pull, portions = source.pull, []
    taken, source.backlog = (
        source.backlog[: limits.MAX_PLANS_A_FETCH],
        source.backlog[limits.MAX_PLANS_A_FETCH :],
    )
    for index, read, _ in taken:
        rows = read.start, read.end, read.grain, read.axes, read.spacing
        portions.append(Portion(index, read.views, read.head, read.heads, *rows))
    _, reads, writes = zip(*taken, strict=True)
    ctx.advance(source, SourceTrigger.COPY)
    ctx.advance(pull, PullTrigger.COPY)
    pull.phase_began_at = pull.phase_began_at if pull.jobs else ctx.now
    pull.jobs += 1
    job = ctx.core.new_number()
    ctx.core.jobs[job], source.jobs[job] = source, tuple(portions)
    ctx.emit(Read(job, pull.id, source.link.id, reads, writes))


# Confirming: an offer may have ended, and its blocks been reused, at any time during the copy.


def on_confirmed(ctx: EngineContext, link: Link, message: Confirmed) -> None:
    if source := _addressee(ctx, link, message.pull, PullTrigger.CONFIRMED):
        pull = source.pull
        ctx.advance_for_peer(source, SourceTrigger.CONFIRMED)
        _leave_link(ctx, source)  # which owes it nothing more, and may close
        pull.confirmed += 1
        if pull.confirmed == pull.source_count:
            ctx.advance(pull, PullTrigger.CONFIRMED)
            pull.confirming = ctx.now - pull.phase_began_at
            pull.result = SUCCESS
            _report(ctx, pull)


def _confirm_if_copied(ctx: EngineContext, pull: Pull) -> None:
    if pull.jobs or pull.held or pull.granted < pull.source_count:
        return
    for source in pull.sources.values():
        if source.state is not SourceState.COPIED:
            return
    if pull.source_count > 1 and (result := _ends_differ(pull)):
        fail(ctx, pull, PullTrigger.MISMATCH, result)
        return
    ctx.advance(pull, PullTrigger.CONFIRM)
    pull.phase_began_at = ctx.now
    for source in pull.sources.values():
        ctx.advance(source, SourceTrigger.CONFIRM)
        ctx.send(source.link, Confirm(pull.id, source.nbytes))


def _ends_differ(pull: Pull) -> Result | None:
    """With no `end` of its own a pull takes its sources', so all must have the same, read or not."""
    firsts: dict[int, tuple[PullSource, int]] = {}
    for source in pull.sources.values():
        for position, index in source.pairs.items():
            extent = source.extents[index]
            if extent.end is None and extent.cache.layout.shape:
                continue  # A stage that has only state cannot tell.
            first, stop = firsts.setdefault(position, (source, extent.stop))
            if pull.extents[position].end is None and extent.stop != stop:
                ends = f"ends at token {stop}, and {source.link.address} at {extent.stop}"
                return Result(Status.INVALID, f"{first.link.address} {ends}")
    return None


# Failing.


def fail(
    ctx: EngineContext, pull: Pull, trigger: PullTrigger, result: Result, culprit: PullSource | None = None
) -> None:
    """The first failure is the one reported, once no copy is running."""
    was = pull.state
    ctx.advance(pull, trigger)
    if was is PullState.DRAINING:
        return
    if was is PullState.CONFIRMING:
        pull.confirming = ctx.now - pull.phase_began_at
    pull.result = result
    pull.peer = culprit.link.address if culprit else pull.peer
    ctx.core.timers.clear(pull)
    extents.drop_fences(ctx, pull)
    culprit_knows = trigger in (PullTrigger.OFFER_ENDED, PullTrigger.LINK_LOST)
    for source in _unconfirmed(pull):
        if not (source is culprit and culprit_knows):
            _tell_source(ctx, source, culprit)
        _advance(ctx, source, SourceTrigger.PULL_FAILED)
        for job in source.jobs:
            ctx.emit(Stop(job))
    if pull.state is PullState.ENDED:
        _report(ctx, pull)


def withdraw(ctx: EngineContext, pull: Pull, result: Result) -> None:
    if pull.state in _PAST_COPYING:
        ctx.advance(pull, PullTrigger.WITHDRAW)
    else:
        fail(ctx, pull, PullTrigger.WITHDRAW, result)


def on_ended(ctx: EngineContext, link: Link, message: Ended) -> None:
    if source := _addressee(ctx, link, message.pull, PullTrigger.OFFER_ENDED):
        cause = f"at the source, {reasons.printable(message.cause)}"
        result = Result(message.status, cause, spares_offers=message.spares_offers)
        fail(ctx, source.pull, PullTrigger.OFFER_ENDED, result, source)


# What a pull lacks while its slowest source is in each state, the slowest first.
_LACKING = {
    SourceState.LINKING: "the source did not answer the request for a link",
    SourceState.RETRACTED: "the source did not offer that key",
    SourceState.ASKING: "the source did not offer that key, or had no turn free,",
    SourceState.COPYING: "the copy did not finish",
    SourceState.GRANTED: "the source's last ready() did not come",
    SourceState.COPIED: "the receiver's event did not pass",
    SourceState.CONFIRMING: "the source did not confirm the copy",
}


def on_due(ctx: EngineContext, pull: Pull) -> None:
    unconfirmed = _unconfirmed(pull)
    for source in unconfirmed:
        is_owed = source.state in (SourceState.COPYING, SourceState.CONFIRMING)
        if is_owed and source.link.heard_at <= pull.phase_began_at:
            source.link.is_suspect = True
    slowest = min(unconfirmed, key=_progress, default=None)
    within = f"within its timeout of {reasons.seconds(pull.timeout)}"
    if slowest and slowest.state is SourceState.LINKING and (slowest.link.dial_failure or slowest.link.loss):
        cause = f"no link was made {within}: {slowest.link.dial_failure or 'the peer did not answer'}"
        result = Result(Status.PEER_LOST, reasons.after_loss(slowest.link, cause))
    else:
        result = Result(Status.TIMEOUT, f"{_lacking(pull, slowest)} {within}{_misdirection(slowest)}")
    fail(ctx, pull, PullTrigger.DEADLINE, result, slowest)


def _progress(source: PullSource) -> tuple[int, bool, bool]:
    return list(_LACKING).index(source.state), not source.link.dial_failure, _is_written(source)


def _misdirection(source: PullSource | None) -> str:
    if not (source and source.state is SourceState.ASKING and source.link.peer and source.link.peer.aliases):
        return ""
    *found_at, own = source.link.peer.aliases
    if own in (source.link.address, *found_at):
        return ""
    return f"; it calls itself {reasons.printable(own)}, so a proxy or a load balancer may have chosen it"


def _lacking(pull: Pull, slowest: PullSource | None) -> str:
    if slowest is None:
        return "nobody pushed that key"
    if len(pull.sources) < pull.source_count:
        return f"only {len(pull.sources)} of {pull.source_count} ranks pushed that key"
    if slowest.state is SourceState.GRANTED and _is_written(slowest):
        return _LACKING[SourceState.COPIED] if pull.held else "the receiver's last ready() did not come"
    return _LACKING[slowest.state]


def _is_written(source: PullSource) -> bool:
    return bool(source.extents) and source.extents[0].final


def _tell_source(ctx: EngineContext, source: PullSource, culprit: PullSource | None) -> None:
    pull, link, result = source.pull, source.link, source.pull.result
    rank, ranks = place(pull.extents)
    cause = result.cause
    if culprit and culprit is not source:
        cause = f"the pull from {culprit.link.address} failed: {cause}"
    if source.state not in (SourceState.LINKING, SourceState.RETRACTED):
        failed = PullFailed(pull.id, result.status, cause, bool(source.extents))
        ctx.send(link, GiveBack(pull.id) if result.spares_offers else failed)
    elif not result.spares_offers or (ranks > 1 and not pull.receiver):  # A group gives its own turn back.
        status, server = reasons.without_decline(result.status), (ranks, pull.receiver)
        ctx.send(link, Abandon(pull.key, rank, status, cause, 0.0, *server, result.spares_offers))


def _unconfirmed(pull: Pull) -> list[PullSource]:
    return [source for source in pull.sources.values() if source.state is not SourceState.ENDED]


def _advance(ctx: EngineContext, source: PullSource, trigger: SourceTrigger) -> None:
    """For a trigger that may end the source."""
    ctx.advance(source, trigger)
    if source.state is SourceState.ENDED:
        _leave_link(ctx, source)


def _leave_link(ctx: EngineContext, source: PullSource) -> None:
    """An unsent Want is taken back, since by the time that the link is up it could match a later offer."""
    del source.link.sources[source.pull.id]
    source.link.unsent.pop(source.pull.id, None)
    ctx.release(source.link)


# The outcome.


def _report(ctx: EngineContext, pull: Pull) -> None:
    del ctx.core.pulls[pull.key]
    ctx.core.timers.clear(pull)
    ok = pull.result.status is Status.OK
    peer_bytes = _bytes_by_peer(pull) if ok and pull.source_count > 1 else {}
    outcome = Outcome(
        key=pull.key,
        kind=pull.kind,
        status=pull.result.status,
        reason=reasons.sentence(pull.kind, pull.key, pull.peer, pull.result, len(peer_bytes)),
        peer=pull.peer,
        aux=pull.aux if ok else b"",
        ranges=_ranges(pull) if ok else extents.asked(extents.declared(pull)),
        nbytes=pull.nbytes if ok else 0,
        waiting=max(0.0, ctx.now - pull.began_at - pull.copying - pull.confirming),
        copying=pull.copying,
        confirming=pull.confirming,
    )
    pull.sources.clear()  # they point back, and a server may have turned the garbage collector off
    ctx.report(pull.id, outcome, peer_bytes)


def _ranges(pull: Pull) -> tuple[tuple[int, int], ...]:
    found = [(0, 0)] * len(pull.extents)
    for source in pull.sources.values():
        for claim in source.claims:
            position = claim.position
            agreed = extents.agreed(source.extents[source.pairs[position]], pull.extents[position])
            found[position] = max(found[position], agreed)
    return tuple(found)


def _bytes_by_peer(pull: Pull) -> dict[str, int]:
    found: dict[str, int] = {}
    for source in pull.sources.values():
        found[source.link.address] = found.get(source.link.address, 0) + source.nbytes
    return found


# Invitations: each rank's push sends one, before the expect or after.


def on_invite(ctx: EngineContext, link: Link, invite: Invite) -> None:
    core = ctx.core
    if _has_moved_on(ctx, link, invite):
        return
    _drop_superseded(ctx, link, invite)
    pull = core.pulls.get(invite.key)
    if pull and _has_a_place_for(pull, link, invite):
        pull.source_count = invite.ranks
        _add_source(ctx, pull, invite.rank, link)
    elif core.is_closing and not pull:
        _reject_as_closing(ctx, link, invite.key)
    elif core.invited >= limits.MAX_INVITATIONS:
        cause = f"{limits.MAX_INVITATIONS:,} pushes already wait to be expected"
        ctx.send(link, Reject(invite.key, Status.LIMIT, cause))
    else:
        invitation = Invitation(core.new_number(), invite.key, link, invite.rank, invite.ranks, invite.moves)
        ctx.advance(invitation, InvitationTrigger.INVITE)
        core.invitations.setdefault(invite.key, {})[invite.rank] = link.invitations[invite.key] = invitation
        core.invited += 1


def on_revoke(ctx: EngineContext, link: Link, revoke: Revoke) -> None:
    invitation = link.invitations.get(revoke.key)
    if invitation is None:
        return
    has_room = ctx.core.invited <= limits.MAX_REMEMBERED_KEYS
    if revoke.failed and has_room and invitation.state is not InvitationState.REVOKED:
        ctx.core.timers.set(invitation, ctx.now + limits.MEMORY_OF_A_FAILURE_SECONDS)
        _advance_invitation(ctx, invitation, InvitationTrigger.PUSH_FAILED)
    else:
        drop_invitation(ctx, invitation)


def on_group_failed(ctx: EngineContext, key: str) -> None:
    """This rank never made its call, and no expect will now come for the pushes so far."""
    for invitation in _invitations(ctx, key):
        _advance_invitation(ctx, invitation, InvitationTrigger.GROUP_FAILED)


def on_drain(ctx: EngineContext) -> None:
    """No more will be expected, so pushes that wait for that are told at once."""
    for key, held in ctx.core.invitations.items():
        for invitation in held.values():
            if invitation.state is not InvitationState.REVOKED and key not in ctx.core.pulls:
                _reject_as_closing(ctx, invitation.link, key)


def drop_invitation(ctx: EngineContext, invitation: Invitation) -> None:
    _advance_invitation(ctx, invitation, InvitationTrigger.DROP)


def _expect(ctx: EngineContext, pull: Pull) -> None:
    if pull.key not in ctx.core.invitations:
        ctx.advance(pull, PullTrigger.EXPECT)
    for invitation in _invitations(ctx, pull.key):
        _advance_invitation(ctx, invitation, InvitationTrigger.EXPECT)
        pull.source_count = invitation.ranks
        _add_source(ctx, pull, invitation.rank, invitation.link)


def _invitations(ctx: EngineContext, key: str) -> list[Invitation]:
    return list(ctx.core.invitations.get(key, {}).values())


def _advance_invitation(ctx: EngineContext, invitation: Invitation, trigger: InvitationTrigger) -> None:
    core = ctx.core
    ctx.advance(invitation, trigger)
    ctx.release(invitation.link)
    if invitation.state is InvitationState.ENDED:
        siblings = core.invitations[invitation.key]
        del siblings[invitation.rank], invitation.link.invitations[invitation.key]
        if not siblings:
            del core.invitations[invitation.key]
        core.invited -= 1
        core.timers.clear(invitation)


def _has_moved_on(ctx: EngineContext, link: Link, invite: Invite) -> bool:
    """Whether it was held up on a link that its push has since left for another."""
    held = ctx.core.invitations.get(invite.key, {}).get(invite.rank)
    if held is None or held.state is InvitationState.REVOKED:
        return False
    return held.moves > invite.moves and held.link.leads_to_same(link)


def _drop_superseded(ctx: EngineContext, link: Link, invite: Invite) -> None:
    """What is held for a key is from one server, and one invitation from each of its ranks."""
    for earlier in _invitations(ctx, invite.key):
        if earlier.link is link or earlier.rank == invite.rank or earlier.ranks != invite.ranks:
            drop_invitation(ctx, earlier)


def _has_a_place_for(pull: Pull, link: Link, invite: Invite) -> bool:
    if pull.kind != "expect" or pull.state in _PAST_COPYING or pull.id in link.sources:
        return False
    return pull.source_count in (0, invite.ranks) and invite.rank not in pull.sources


def _reject_as_closing(ctx: EngineContext, link: Link, key: str) -> None:
    ctx.send(link, Reject(key, Status.PEER_LOST, "the engine is closing"))
