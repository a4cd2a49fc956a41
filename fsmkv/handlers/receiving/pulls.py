"""The receiving side: ask every source, copy what is written, then confirm with each.

`feeds` has what is read from whom, and `pull_endings` how a pull fails and ends.
"""

from collections.abc import Iterable

from fsmkv.entities import limits
from fsmkv.entities.effects import Read
from fsmkv.entities.events import DeclineCalled, JobEnded, PullCalled, ReadyCalled, SendNeeded
from fsmkv.entities.messages import Confirm, Confirmed, Decline, Ended, Fetch, Follow, Grant, Want
from fsmkv.entities.outcome import SUCCESS, Status, Verdict
from fsmkv.entities.records import Feed, Link, Pull
from fsmkv.errors import Error
from fsmkv.handlers import extents, gates, reasons
from fsmkv.handlers.links import caches, routes
from fsmkv.handlers.receiving import feeds
from fsmkv.handlers.receiving.pull_endings import fail, finish, let_go
from fsmkv.handlers.turn import Turn
from fsmkv.layout import plan, shares
from fsmkv.layout.layout import rank_among_all
from fsmkv.machines.link import LinkState
from fsmkv.machines.pull import PULL, PullState, PullTrigger

_CAN_COPY = (PullState.MATCHED, PullState.COPYING)


def on_pull_called(turn: Turn, call: PullCalled) -> None:
    pull = open_pull(turn, call)
    pull.sources = len(call.sources)
    links, unreached = routes.reach_all(turn, call.sources)
    for place, link in enumerate(links):
        ask(turn, pull, place, link)
    if unreached:
        pull.peer, verdict = unreached
        fail(turn, pull, PullTrigger.LINK_LOST, verdict)
    require_room(turn, pull)


def on_decline_called(turn: Turn, call: DeclineCalled) -> None:
    link = routes.reach(turn, call.source)
    if isinstance(link, Verdict):
        raise Error(f"source {call.source} cannot be told: {link.cause}")
    turn.tell(link, Decline(call.key, Status.DECLINED, "its caller declined it"))


def open_pull(turn: Turn, call: PullCalled) -> Pull:
    core = turn.core
    if call.key in core.pulls:
        raise Error(f"key {call.key!r} is still open: its {core.pulls[call.key].kind} has no outcome yet")
    timeout = core.settings.timeout if call.timeout is None else call.timeout
    pull = Pull(call.operation, call.key, call.kind, call.extents, turn.now, timeout)
    pull.gaps = [[shares.all_of(target.cache.layout)] for target in call.extents]
    core.operations[pull.id] = core.pulls[pull.key] = pull
    gates.begin(turn, pull, call.extents, call.gate)
    if call.extents[0].final:
        _start_the_clock(turn, pull)
    return pull


def ask(turn: Turn, pull: Pull, place: int, link: Link) -> None:
    pull.feeds[place] = Feed(pull, link, follows=pull.sources == 1)
    pull.peer = pull.peer or link.address
    _want(turn, pull.feeds[place])


def ask_again(turn: Turn, feed: Feed, link: Link) -> None:
    feed.link = link
    feed.moves += 1
    _want(turn, feed)


def require_room(turn: Turn, pull: Pull) -> None:
    """A pull that could never fit does not wait for its offer. An expect does, so that the push is told."""
    for target in gates.declared(pull):
        if target.end and pull.state is PullState.ASKING and (cause := plan.shortfall(target, target.end)):
            fail(turn, pull, PullTrigger.MISMATCH, Verdict(Status.INVALID, cause))


def on_ready(turn: Turn, pull: Pull, call: ReadyCalled) -> None:
    before = gates.declared(pull)
    if pull.state in (PullState.CONFIRMING, PullState.DRAINING) or extents.repeats_the_last(before, call):
        turn.advance(pull, PullTrigger.READY)
        return
    gates.require_room(pull)
    after = extents.advanced(before, call if call.final else extents.within(before, call))
    if not before[0].begun:
        _start_the_clock(turn, pull)
    gates.declare(turn, pull, after, call.gate)
    on_declared(turn, pull)


def on_declared(turn: Turn, pull: Pull) -> None:
    turn.advance(pull, PullTrigger.READY)
    require_room(turn, pull)
    _check_and_proceed(turn, pull, pull.feeds.values())


def on_grant(turn: Turn, link: Link, grant: Grant) -> None:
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


def on_send_needed(turn: Turn, event: SendNeeded) -> None:
    feed = turn.core.jobs.get(event.job)  # on a broken path it may have ended already
    if isinstance(feed, Feed) and feed.pull.state is PullState.COPYING:
        turn.tell(feed.link, Fetch(feed.pull.id, event.job, feed.jobs[event.job]))


def on_job_ended(turn: Turn, feed: Feed, event: JobEnded) -> None:
    pull = feed.pull
    del feed.jobs[event.job]
    pull.jobs -= 1
    if event.failure is not None and pull.state is PullState.COPYING:
        status = Status.FAILED if event.is_local else Status.PEER_LOST
        fail(turn, pull, PullTrigger.COPY_FAILED, Verdict(status, f"the copy broke: {event.failure}"), feed)
    turn.advance(pull, PullTrigger.PART_COPIED if pull.jobs else PullTrigger.COPIED)
    if not pull.jobs:
        pull.copying += turn.now - pull.phase_began_at
    if pull.state is PullState.ENDED:
        finish(turn, pull)
    elif pull.state in _CAN_COPY:
        if not feed.is_copied:
            _proceed(turn, feed)
        _confirm_if_copied(turn, pull)


def on_confirmed(turn: Turn, link: Link, message: Confirmed) -> None:
    if feed := _addressee(turn, link, message.pull, PullTrigger.CONFIRMED):
        pull = feed.pull
        is_last = pull.confirmed + 1 == pull.sources
        turn.advance_for_peer(pull, PullTrigger.CONFIRMED if is_last else PullTrigger.PART_CONFIRMED)
        pull.confirmed += 1
        let_go(turn, feed)  # it owes nothing more, and may close
        if is_last:
            pull.confirming = turn.now - pull.phase_began_at
            pull.verdict = SUCCESS
            finish(turn, pull)


def on_ended(turn: Turn, link: Link, message: Ended) -> None:
    if feed := _addressee(turn, link, message.pull, PullTrigger.OFFER_ENDED):
        verdict = Verdict(message.status, f"at the source, {reasons.printable(message.cause)}")
        fail(turn, feed.pull, PullTrigger.OFFER_ENDED, verdict, feed)


def _want(turn: Turn, feed: Feed) -> None:
    pull = feed.pull
    turn.advance(pull, PullTrigger.ASK)
    feed.link.feeds[pull.id] = feed
    rank, ranks = rank_among_all(pull.extents[0].cache.layout)
    turn.tell(feed.link, Want(pull.id, pull.key, rank, ranks, feed.follows, feed.moves), pull.id)


def _start_the_clock(turn: Turn, pull: Pull) -> None:
    pull.deadline = turn.now + pull.timeout
    turn.core.timers.set(pull, pull.deadline)


def _addressee(turn: Turn, link: Link, number: int, trigger: PullTrigger) -> Feed | None:
    feed = link.feeds.get(number)
    if feed is None:
        turn.late(PULL, PullState.ENDED, trigger, number)
    return feed


def _match(turn: Turn, feed: Feed) -> None:
    """A source's first grant shows what it holds."""
    pull = feed.pull
    if verdict := extents.disagreement(feed.extents, pull.extents):
        fail(turn, pull, PullTrigger.MISMATCH, verdict, feed)
        return
    feeds.claim_first_choices(feed)
    pull.granted += 1
    if pull.granted < pull.sources or not any(pull.gaps):
        _check_and_proceed(turn, pull, [feed])
    elif verdict := feeds.claim_the_rest(pull):
        fail(turn, pull, PullTrigger.MISMATCH, verdict)
    else:
        _check_and_proceed(turn, pull, pull.feeds.values())


def _check_and_proceed(turn: Turn, pull: Pull, changed: Iterable[Feed]) -> None:
    if pull.state not in _CAN_COPY:
        return
    granted = [feed for feed in changed if feed.extents]
    for feed in granted:
        if verdict := feeds.misfit(feed):
            fail(turn, pull, PullTrigger.MISMATCH, verdict, feed)
            return
    for feed in granted:
        if feed.claims and not (feed.follows or feed.extents[0].final):
            feed.follows = True
            turn.tell(feed.link, Follow(pull.id))
        feed.is_copied = False  # it may have been given more, or the range a later end
        _proceed(turn, feed)
    _confirm_if_copied(turn, pull)


def _proceed(turn: Turn, feed: Feed) -> None:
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


def _copy(turn: Turn, feed: Feed, batch: feeds.Batch) -> None:
    pull = feed.pull
    turn.advance(pull, PullTrigger.COPY)
    if not pull.jobs:
        pull.phase_began_at = turn.now
    job = turn.core.new_number()
    turn.core.jobs[job] = feed
    pull.jobs += 1
    feed.jobs[job], reads, writes = zip(*batch, strict=True)
    turn.emit(Read(job, pull.id, feed.link.id, reads, writes))


def _confirm_if_copied(turn: Turn, pull: Pull) -> None:
    """An offer may have ended, and its blocks been reused, at any time during the copy."""
    if pull.jobs or pull.held or pull.granted < pull.sources:
        return
    for feed in pull.feeds.values():
        if not feed.is_copied:
            return
    if pull.sources > 1 and (verdict := feeds.ends_differ(pull)):
        fail(turn, pull, PullTrigger.MISMATCH, verdict)
        return
    turn.advance(pull, PullTrigger.CONFIRM)
    pull.phase_began_at = turn.now
    for feed in pull.feeds.values():
        turn.tell(feed.link, Confirm(pull.id, feeds.payload_bytes(feed)))
