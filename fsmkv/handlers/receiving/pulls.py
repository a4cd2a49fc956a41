"""The receiving side: ask every source, copy what is written, then confirm with each.

`feeds` has what is read from whom, and `pull_endings` how a pull fails and ends.
"""

from collections.abc import Iterable

from fsmkv.entities import limits
from fsmkv.entities.effects import Read
from fsmkv.entities.events import DeclineCalled, JobEnded, PullCalled, ReadyCalled, SendNeeded
from fsmkv.entities.messages import Confirm, Confirmed, Decline, Ended, Fetch, Follow, Grant, Want
from fsmkv.entities.outcome import SUCCESS, Result, Status
from fsmkv.entities.records import Link, Pull, PullSource
from fsmkv.errors import Error
from fsmkv.handlers import extents, fences, reasons
from fsmkv.handlers.context import EngineContext
from fsmkv.handlers.links import caches, routes
from fsmkv.handlers.receiving import feeds
from fsmkv.handlers.receiving.pull_endings import fail, finish, let_go
from fsmkv.layout import plan
from fsmkv.layout.layout import rank_among_all
from fsmkv.machines.link import LinkState
from fsmkv.machines.pull import PULL, PullState, PullTrigger

_CAN_COPY = (PullState.MATCHED, PullState.COPYING)


def on_pull_called(turn: EngineContext, call: PullCalled) -> None:
    pull = open_pull(turn, call)
    pull.sources = len(call.sources)
    links, unreached = routes.reach_all(turn, call.sources)
    for place, link in enumerate(links):
        ask(turn, pull, place, link)
    if unreached:
        pull.peer, result = unreached
        fail(turn, pull, PullTrigger.LINK_LOST, result)
    require_room(turn, pull)


def on_decline_called(turn: EngineContext, call: DeclineCalled) -> None:
    link = routes.reach(turn, call.source)
    if isinstance(link, Result):
        raise Error(f"source {call.source} cannot be told: {link.cause}")
    turn.tell(link, Decline(call.key, Status.DECLINED, "its caller declined it"))


def open_pull(turn: EngineContext, call: PullCalled) -> Pull:
    core = turn.core
    if call.key in core.pulls:
        raise Error(f"key {call.key!r} is still open: its {core.pulls[call.key].kind} has no outcome yet")
    timeout = core.settings.timeout if call.timeout is None else call.timeout
    pull = Pull(call.operation, call.key, call.kind, call.extents, turn.now, timeout)
    pull.gaps = [[plan.all_of(target.cache.layout)] for target in call.extents]
    core.operations[pull.id] = core.pulls[pull.key] = pull
    fences.begin(turn, pull, call.extents, call.fence)
    if call.extents[0].final:
        _start_the_clock(turn, pull)
    return pull


def ask(turn: EngineContext, pull: Pull, place: int, link: Link) -> None:
    pull.feeds[place] = PullSource(pull, link, follows=pull.sources == 1)
    pull.peer = pull.peer or link.address
    _want(turn, pull.feeds[place])


def ask_again(turn: EngineContext, feed: PullSource, link: Link) -> None:
    feed.link = link
    feed.moves += 1
    _want(turn, feed)


def require_room(turn: EngineContext, pull: Pull) -> None:
    """A pull that could never fit does not wait for its offer. An expect does, so that the push is told."""
    for target in fences.declared(pull):
        if target.end and pull.state is PullState.ASKING and (cause := plan.shortfall(target, target.end)):
            fail(turn, pull, PullTrigger.MISMATCH, Result(Status.INVALID, cause))


def on_ready(turn: EngineContext, pull: Pull, call: ReadyCalled) -> None:
    before = fences.declared(pull)
    if pull.state in (PullState.CONFIRMING, PullState.DRAINING) or extents.repeats_the_last(before, call):
        turn.advance(pull, PullTrigger.READY)
        return
    fences.require_room(pull)
    after = extents.advanced(before, call if call.final else extents.within(before, call))
    if not before[0].begun:
        _start_the_clock(turn, pull)
    fences.declare(turn, pull, after, call.fence)
    on_declared(turn, pull)


def on_declared(turn: EngineContext, pull: Pull) -> None:
    turn.advance(pull, PullTrigger.READY)
    require_room(turn, pull)
    _check_and_proceed(turn, pull, pull.feeds.values())


def on_grant(turn: EngineContext, link: Link, grant: Grant) -> None:
    if feed := _addressee(turn, link, grant.pull, PullTrigger.GRANT):
        pull, before = feed.pull, feed.extents
        if not before and link.state is LinkState.FAILING:
            return  # it was retracted
        after = caches.granted_extents(link, before, grant)
        turn.advance_for_peer(pull, PullTrigger.GRANT)
        feed.extents, feed.aux = after, grant.aux
        if before:
            _check_and_proceed(turn, pull, [feed])
        elif pull.state in _CAN_COPY:
            _match(turn, feed)


def on_send_needed(turn: EngineContext, event: SendNeeded) -> None:
    feed = turn.core.jobs.get(event.job)  # on a broken path it may have ended already
    if isinstance(feed, PullSource) and feed.pull.state is PullState.COPYING:
        turn.tell(feed.link, Fetch(feed.pull.id, event.job, feed.jobs[event.job]))


def on_job_ended(turn: EngineContext, feed: PullSource, event: JobEnded) -> None:
    pull = feed.pull
    del feed.jobs[event.job]
    pull.jobs -= 1
    if event.failure is not None and pull.state is PullState.COPYING:
        status = Status.FAILED if event.is_local else Status.PEER_LOST
        fail(turn, pull, PullTrigger.COPY_FAILED, Result(status, f"the copy broke: {event.failure}"), feed)
    turn.advance(pull, PullTrigger.PART_COPIED if pull.jobs else PullTrigger.COPIED)
    if not pull.jobs:
        pull.copying += turn.now - pull.phase_began_at
    if pull.state is PullState.ENDED:
        finish(turn, pull)
    elif pull.state in _CAN_COPY:
        if not feed.is_copied:
            _proceed(turn, feed)
        _confirm_if_copied(turn, pull)


def on_confirmed(turn: EngineContext, link: Link, message: Confirmed) -> None:
    if feed := _addressee(turn, link, message.pull, PullTrigger.CONFIRMED):
        pull = feed.pull
        is_last = pull.confirmed + 1 == pull.sources
        turn.advance_for_peer(pull, PullTrigger.CONFIRMED if is_last else PullTrigger.PART_CONFIRMED)
        pull.confirmed += 1
        let_go(turn, feed)  # it owes nothing more, and may close
        if is_last:
            pull.confirming = turn.now - pull.phase_began_at
            pull.result = SUCCESS
            finish(turn, pull)


def on_ended(turn: EngineContext, link: Link, message: Ended) -> None:
    if feed := _addressee(turn, link, message.pull, PullTrigger.OFFER_ENDED):
        result = Result(message.status, f"at the source, {reasons.printable(message.cause)}")
        fail(turn, feed.pull, PullTrigger.OFFER_ENDED, result, feed)


def _want(turn: EngineContext, feed: PullSource) -> None:
    pull = feed.pull
    turn.advance(pull, PullTrigger.ASK)
    feed.link.feeds[pull.id] = feed
    rank, ranks = rank_among_all(pull.extents[0].cache.layout)
    turn.tell(feed.link, Want(pull.id, pull.key, rank, ranks, feed.follows, feed.moves), pull.id)


def _start_the_clock(turn: EngineContext, pull: Pull) -> None:
    pull.deadline = turn.now + pull.timeout
    turn.core.timers.set(pull, pull.deadline)


def _addressee(turn: EngineContext, link: Link, number: int, trigger: PullTrigger) -> PullSource | None:
    feed = link.feeds.get(number)
    if feed is None:
        turn.late(PULL, PullState.ENDED, trigger, number)
    return feed


def _match(turn: EngineContext, feed: PullSource) -> None:
    """A source's first grant shows what it holds."""
    pull = feed.pull
    if result := extents.disagreement(feed.extents, pull.extents):
        fail(turn, pull, PullTrigger.MISMATCH, result, feed)
        return
    feeds.claim_first_choices(feed)
    pull.granted += 1
    if pull.granted < pull.sources or not any(pull.gaps):
        _check_and_proceed(turn, pull, [feed])
    elif result := feeds.claim_the_rest(pull):
        fail(turn, pull, PullTrigger.MISMATCH, result)
    else:
        _check_and_proceed(turn, pull, pull.feeds.values())


def _check_and_proceed(turn: EngineContext, pull: Pull, changed: Iterable[PullSource]) -> None:
    if pull.state not in _CAN_COPY:
        return
    granted = [feed for feed in changed if feed.extents]
    for feed in granted:
        if result := feeds.misfit(feed):
            fail(turn, pull, PullTrigger.MISMATCH, result, feed)
            return
    for feed in granted:
        if feed.claims and not (feed.follows or feed.extents[0].final):
            feed.follows = True
            turn.tell(feed.link, Follow(pull.id))
        feed.is_copied = False  # it may have been given more, or the range a later end
        _proceed(turn, feed)
    _confirm_if_copied(turn, pull)


def _proceed(turn: EngineContext, feed: PullSource) -> None:
    """Copy from one source whatever the two sides' declarations now allow."""
    pull = feed.pull
    if not (feed.extents[0].begun and pull.extents[0].begun):
        return
    while len(feed.jobs) < limits.MAX_JOBS_A_SOURCE and not feed.is_copied:
        if batch := feeds.next_batch(feed):
            _copy(turn, feed, batch)
        feed.is_copied = feeds.has_nothing_left(feed)
        if not batch:
            break


def _copy(turn: EngineContext, feed: PullSource, batch: feeds.Batch) -> None:
    pull = feed.pull
    turn.advance(pull, PullTrigger.COPY)
    if not pull.jobs:
        pull.phase_began_at = turn.now
    job = turn.core.new_number()
    turn.core.jobs[job] = feed
    pull.jobs += 1
    feed.jobs[job], reads, writes = zip(*batch, strict=True)
    turn.emit(Read(job, pull.id, feed.link.id, reads, writes))


def _confirm_if_copied(turn: EngineContext, pull: Pull) -> None:
    """An offer may have ended, and its blocks been reused, at any time during the copy."""
    if pull.jobs or pull.held or pull.granted < pull.sources:
        return
    for feed in pull.feeds.values():
        if not feed.is_copied:
            return
    if pull.sources > 1 and (result := feeds.ends_differ(pull)):
        fail(turn, pull, PullTrigger.MISMATCH, result)
        return
    turn.advance(pull, PullTrigger.CONFIRM)
    pull.phase_began_at = turn.now
    for feed in pull.feeds.values():
        turn.tell(feed.link, Confirm(pull.id, feeds.payload_bytes(feed)))
